"""A second copy of a journal's totals, so that the bill outlives damage to the journal."""

import json
from pathlib import Path
from zlib import crc32

from bbt.service.budget import Role, Usage

# Fixed, so that a write replaces all of the last one and needs no more room on the disk.
_SIZE = 512


class Tally:
    """`attempts` and `totals` start as they were last stored, or as nothing if that is damaged."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._file = path.open("r+b", buffering=0)
        self.attempts, self.totals = 0, dict[Role, Usage]()
        check, _, stored = self._file.read(_SIZE).rstrip().partition(b" ")
        if stored and check == b"%d" % crc32(stored):
            self.attempts, totals = json.loads(stored)
            self.totals = {role: Usage(*counts) for role, counts in totals.items()}

    def add(self, role: Role, attempts: int, usage: Usage) -> None:
        self.attempts += attempts
        self.totals[role] = self.totals.get(role, Usage()) + usage
        self.store()

    def store(self) -> None:
        totals = {role: [*vars(usage).values()] for role, usage in self.totals.items()}
        stored = json.dumps([self.attempts, totals]).encode()
        self._file.seek(0)
        self._file.write((b"%d %s" % (crc32(stored), stored)).ljust(_SIZE))

    def close(self) -> None:
        self._file.close()
