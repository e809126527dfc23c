"""What each prompt gave for each row, so that no row is asked about twice."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from bbt.prompts.prompt import Job, Prompt
from bbt.prompts.similarity import Inputs

T = TypeVar("T")
_ByRow = dict[tuple[str, ...], T]


def row_key(row: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(row[name] for name in sorted(row))


class Memory(Generic[T]):
    """Prompts that differ only in what was fitted to their replies share them."""

    def __init__(self, buy: Callable[[list[Job]], Iterable[Iterable[T]]]) -> None:
        self._buy = buy
        self._prompts: dict[tuple[str, str], list[tuple[Prompt, _ByRow[T]]]] = defaultdict(list)

    def get(self, jobs: Sequence[Job]) -> list[list[T]]:
        new = [(prompt, some) for prompt, rows in jobs if (some := self.unasked(prompt, rows))]
        for (prompt, rows), bought in zip(new, self._buy(new), strict=True):
            self._known(prompt).update(zip(map(row_key, rows), bought, strict=True))
        wanted = ((self._known(prompt), rows) for prompt, rows in jobs)
        return [[known[row_key(row)] for row in rows] for known, rows in wanted]

    def unasked(self, prompt: Prompt, rows: Inputs) -> Inputs:
        """Those of the rows that have no reply yet, each once."""
        known = self._known(prompt)
        return list({key: row for row in rows if (key := row_key(row)) not in known}.values())

    def remembered(self, prompt: Prompt, rows: Inputs) -> int:
        """How many of the first rows have replies."""
        known = self._known(prompt)
        return next((i for i, row in enumerate(rows) if row_key(row) not in known), len(rows))

    def _known(self, prompt: Prompt) -> _ByRow[T]:
        # A prompt has no hash, since its demonstrations' rows have none.
        sent, alike = prompt.unfitted(), self._prompts[prompt.template.text, prompt.instruction]
        if (
            known := next((known for other, known in alike if other is sent or other == sent), None)
        ) is None:
            alike.append((sent, known := {}))
        return known
