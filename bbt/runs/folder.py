"""The run folder: its files, its lock, and whether a command may continue it."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import Field

from bbt.data.split import Split
from bbt.errors import InputError, ServiceError
from bbt.prompts.file import PROMPT_FILE
from bbt.report.result import RESULT_FILE
from bbt.runs.plan import Plan
from bbt.service.budget import Caps, Role, Usage
from bbt.service.journal import delete_journal
from bbt.service.protocol import Facts
from bbt.storage import Document, read_document, write_document

MANIFEST_FILE = "run.json"
JOURNAL_FILE = "journal.sqlite"
METRIC_CODE = "metric's code"


class Manifest(Document):
    """All that was decided before spending, so that a resume decides nothing anew."""

    inputs: dict[str, str]  # digests of what must not change, by the name that a user knows
    facts: Facts
    proposer: Facts | None = None  # when it is another model
    judge: Facts | None = None
    caps: Caps
    plan: Plan
    split: Split
    looks: tuple[str, ...] = ()  # the winners that the held-out rows have judged
    lost: Usage = Field(default_factory=Usage)  # billed without a reply, when the run last ended
    finished: bool = False
    stamp: str = ""  # of the model's name as given, and of the files in its folder if it has one

    @property
    def unprobed(self) -> bool:
        return any(facts.endpoint and facts.findings is None for facts in self.by_role.values())

    @property
    def by_role(self) -> dict[Role, Facts]:
        named: dict[Role, Facts | None] = {
            "model": self.facts,
            "proposer": self.proposer,
            "judge": self.judge,
        }
        return {role: facts for role, facts in named.items() if facts}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, inputs: Mapping[str, str]) -> Manifest | None:
        """The run that is here, if any. Refuses one that had other inputs."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Name a folder.")
        if not (self.path / MANIFEST_FILE).exists():
            for name in (PROMPT_FILE, RESULT_FILE, JOURNAL_FILE):
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path} holds a {name} but no {MANIFEST_FILE}, so it is not a run "
                        "that can be continued. Use a new --out."
                    )
            return None
        manifest = read_document(self.path / MANIFEST_FILE, Manifest)
        # A metric that stopped a run may be mended, and the run then keeps its replies.
        fixed = (name for name in inputs if manifest.finished or name != METRIC_CODE)
        if changed := [name for name in fixed if manifest.inputs.get(name) != inputs[name]]:
            raise InputError(
                f"{self.path} holds a run that differs in its {', '.join(changed)}. It is "
                "untouched. Use a new --out."
            )
        return manifest

    def write(self, manifest: Manifest) -> None:
        write_document(self.path / MANIFEST_FILE, manifest)

    def clear(self) -> None:
        """Forget a run that has not searched, so that a corrected command can use the folder."""
        delete_journal(self.path / JOURNAL_FILE)
        (self.path / MANIFEST_FILE).unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system frees the lock when its process dies, however it dies."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, or use a new --out."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot write to --out {self.path}: {error.strerror}.") from error
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise ServiceError(
                f"Cannot use the run folder {self.path}: {error}. Once that is mended, the same "
                "command resumes."
            ) from error
        finally:
            lock.release()
