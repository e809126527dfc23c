"""`evidence.json`: what the report shows of the prompts and of the held-out rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bbt.data.cells import cell_text
from bbt.prompts.ensemble import Answerer
from bbt.scoring.examiner import Case
from bbt.storage import Document, Record

EVIDENCE_FILE = "evidence.json"
_SHOWN_ROWS, _SHOWN_LENGTH, _BINS = 20, 500, 10


class Change(Record):
    """A row whose answer became better or worse."""

    inputs: dict[str, str]
    right: str
    before: str
    after: str


class Written(Record):
    """A row that a model wrote, and that the search learned from."""

    inputs: dict[str, str]
    answer: str


class Changes(Record):
    count: int = 0
    shown: tuple[Change, ...] = ()


class Bin(Record):
    """Rows whose chosen label had about this probability, and the share that was right."""

    sureness: float
    right: float
    rows: int


class Evidence(Document):
    """The pairs are (baseline, winner). `confusion` holds the winner's (right, given, rows)."""

    prompts: tuple[tuple[str, ...], tuple[str, ...]]
    written: tuple[Written, ...] = ()
    mended: Changes = Changes()
    broken: Changes = Changes()
    confusion: tuple[tuple[str, str, int], ...] = ()
    reliability: tuple[tuple[Bin, ...], ...] = ()


def gather(
    baseline: Answerer,
    winner: Answerer,
    cases: Sequence[Sequence[Case]],
    written: Sequence[tuple[dict[str, str], str]],
) -> Evidence:
    """`cases` are both prompts', on the same rows, if any were held out."""
    prompts = _shown(baseline), _shown(winner)
    made = tuple(Written(inputs=row, answer=answer) for row, answer in written)
    if not cases:
        return Evidence(prompts=prompts, written=made)
    old, new = (
        [_by_label(case, one) for case in own]
        for one, own in zip((baseline, winner), cases, strict=True)
    )
    pairs = sorted(zip(old, new, strict=True), key=lambda pair: -abs(pair[1].merit - pair[0].merit))
    labelled = not baseline.writes
    counts = Counter((case.right, case.given) for case in new if labelled)
    return Evidence(
        prompts=prompts,
        written=made,
        mended=_changes([pair for pair in pairs if pair[1].merit > pair[0].merit]),
        broken=_changes([pair for pair in pairs if pair[1].merit < pair[0].merit]),
        confusion=tuple((*pair, rows) for pair, rows in counts.most_common()),
        reliability=(_bins(old), _bins(new)) if labelled else (),
    )


def _shown(answerer: Answerer) -> tuple[str, ...]:
    """Each member as plain text, with its columns' names in their places."""
    texts = []
    for member in answerer.members:
        member = replace(member, rewriter=None)
        (text,) = member.render([{name: f"{{{name}}}" for name in member.columns}])
        text = member.reasoning.concluding(text, "{thought}") if member.reasoning else text
        texts.append("{answer}".join(text.plain()))
    return tuple(texts)


def _by_label(case: Case, answerer: Answerer) -> Case:
    """A winner may have other words for the labels."""
    if answerer.writes:
        return case
    labels, words = answerer.verbalizer.labels, answerer.verbalizer.choices
    right, given = (cell_text(labels[words.index(word)]) for word in (case.right, case.given))
    return replace(case, right=right, given=given)


def _changes(pairs: list[tuple[Case, Case]]) -> Changes:
    shown = tuple(
        Change(
            inputs={name: _cut(cell) for name, cell in old.row.items()},
            right=_cut(old.right),
            before=_cut(old.given),
            after=_cut(new.given),
        )
        for old, new in pairs[:_SHOWN_ROWS]
    )
    return Changes(count=len(pairs), shown=shown)


def _cut(text: str) -> str:
    whole = text.encode(errors="replace").decode()
    return whole[:_SHOWN_LENGTH] + "\u2026" * (len(whole) > _SHOWN_LENGTH)


def _bins(cases: Sequence[Case]) -> tuple[Bin, ...]:
    sureness, right = np.array([(case.sureness, case.merit) for case in cases]).T
    places = np.minimum(sureness * _BINS, _BINS - 1).astype(int)
    members = (places == place for place in np.unique(places))
    return tuple(
        Bin(sureness=sureness[own].mean(), right=right[own].mean(), rows=own.sum())
        for own in members
    )
