"""Which tokens spell each answer, and how their log-probabilities add up."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt_backends.hf.text import Text, Tokens


@dataclass(frozen=True)
class Branch:
    """Tokens to put at the slot in one pass, and the (offset, token) pairs to read there."""

    fill: Tokens
    reads: tuple[tuple[int, int], ...]


class Answers:
    """The answers as they are tokenized when they follow `window`, the end of a context.

    An answer can merge with the text before it ("Ans" + "wer", or a final space). `dropped` holds
    the window's tokens that so become part of the answers.
    """

    def __init__(self, dropped: Tokens, spelled: list[list[Tokens]], mask: int | None) -> None:
        """`spelled` holds each answer's spellings."""
        self.dropped = dropped
        self._starts = np.cumsum([0, *map(len, spelled[:-1])])
        spellings = [spelling for forms in spelled for spelling in forms]
        self.longest = max(map(len, spellings))
        self.branches, owners = _branch(spellings, mask)
        self._order = np.argsort(owners, kind="stable")
        self._first_reads = np.cumsum([0, *map(len, spellings[:-1])])
        # Masks fix an answer's length. Left to right, "1" also begins "12" and must not claim it.
        self._longer = {} if mask is not None else _extensions(spellings)
        self.added_tokens = len(
            {b.fill[: i + 1] for b in self.branches for i in range(len(b.fill))}
        )

    @classmethod
    def of_words(
        cls, text: Text, window: str, answers: Sequence[str], *, any_case: bool, mask: int | None
    ) -> Self:
        opens_line = not window or window.endswith("\n")
        alone = text.encode(window)
        joined = [
            [text.encode(window + form) for form in _forms(answer, any_case, opens_line)]
            for answer in answers
        ]
        kept = min(shared_length(alone, forms[0]) for forms in joined)
        forms = [[f[kept:] for f in fs if f[:kept] == alone[:kept]] for fs in joined]
        return cls(alone[kept:], _spellings(answers, forms), mask)

    @classmethod
    def of_expected(
        cls,
        text: Text,
        window: str,
        answers: Sequence[str],
        *,
        ended: Callable[[str], Tokens],
        mask: int | None,
    ) -> Self:
        """One answer that any of these spells. `ended` gives a text's tokens and what ends it."""
        alone, joined = text.encode(window), [ended(window + answer) for answer in answers]
        kept = min(shared_length(alone, spelling[:-1]) for spelling in joined)
        # A tokenizer can drop all of an answer's characters.
        spellings = dict.fromkeys(spelling[kept:] or (0,) for spelling in joined)
        return cls(alone[kept:], [list(spellings)], mask)

    def combine(self, reads: Floats) -> Floats:
        """(members, the branches' reads in order) -> (members, answers)."""
        begun = np.add.reduceat(reads[:, self._order].astype(float), self._first_reads, axis=1)
        whole = begun.copy()
        for short, longer in self._longer.items():
            share = np.exp(begun[:, longer] - begun[:, [short]]).sum(axis=1)
            whole[:, short] += np.log(np.maximum(1 - share, 1e-7))
        return np.logaddexp.reduceat(whole, self._starts, axis=1)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def _forms(answer: str, any_case: bool, opens_line: bool) -> list[str]:
    """The answer as written, then other spellings. A line's start fixes no case or spacing."""
    forms = [answer]
    if any_case or opens_line:
        forms += [answer.lower(), answer.capitalize()]
    if opens_line:
        forms += [f" {form}" for form in forms]
    return forms


def _spellings(answers: Sequence[str], forms: list[list[Tokens]]) -> list[list[Tokens]]:
    """Keep each answer's shortest spellings, which hold most of its mass and cost least."""
    written: dict[Tokens, str] = {}
    claims: dict[Tokens, set[int]] = defaultdict(set)
    for i, (answer, spelled) in enumerate(zip(answers, forms, strict=True)):
        if not spelled[0] or spelled[0] in written:
            other = f"from {written[spelled[0]]!r}" if spelled[0] else "from nothing"
            raise InputError(
                f"This model's tokenizer cannot tell {answer!r} {other}. "
                "Give other words with --label-words."
            )
        written[spelled[0]] = answer
        for spelling in spelled:
            claims[spelling].add(i)
    kept = []
    for spelled in forms:
        own = [s for s in dict.fromkeys(spelled) if s == spelled[0] or (s and len(claims[s]) == 1)]
        shortest = min(map(len, own))
        kept.append([spelling for spelling in own if len(spelling) == shortest])
    return kept


def _branch(spellings: list[Tokens], mask: int | None) -> tuple[list[Branch], list[int]]:
    """The fewest passes that score all spellings, and the spelling that each read belongs to."""
    fills = [s[:-1] if mask is None else (mask,) * len(s) for s in spellings]
    if mask is None:
        fills = [max(_starting_with(fill, fills), key=lambda f: (len(f), f)) for fill in fills]
    members: dict[Tokens, list[int]] = defaultdict(list)
    for i, fill in enumerate(fills):
        members[fill].append(i)
    branches = [
        Branch(fill, tuple(read for i in group for read in enumerate(spellings[i])))
        for fill, group in members.items()
    ]
    return branches, [i for group in members.values() for i in group for _ in spellings[i]]


def _starting_with(start: Tokens, others: Iterable[Tokens]) -> list[Tokens]:
    return [other for other in others if other[: len(start)] == start]


def _extensions(spellings: list[Tokens]) -> dict[int, list[int]]:
    """For each spelling that begins others, those that it is the longest beginning of."""
    index = {spelling: i for i, spelling in enumerate(spellings)}
    longer: dict[int, list[int]] = defaultdict(list)
    for i, spelling in enumerate(spellings):
        starts = (spelling[:n] for n in range(len(spelling) - 1, 0, -1))
        if (start := next((s for s in starts if s in index), None)) is not None:
            longer[index[start]].append(i)
    return longer
