"""A table's input texts, and their classes or right answers."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbt.arrays import Ints
from bbt.data.cells import cell_text, input_text
from bbt.data.entities import entity_answer, holds_entities
from bbt.data.read import Table
from bbt.errors import InputError
from bbt.prompts.verbalizer import Label
from bbt.text import fold

log = logging.getLogger(__name__)

MOST_CLASSES = 1000
_MOST_POOLED = 100
_LAST_CELL = re.compile(r"[,;\t]([^,;\t\n]+)\n")


@dataclass(frozen=True, eq=False)
class Solution:
    """A row's accepted answers, its own first, and the row as the user gave it."""

    answers: tuple[str, ...]
    record: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows of input text, and the index of each row's label. Related rows share a group.

    Rows whose answer is free text have `solutions`, and are all of one class.
    """

    rows: tuple[dict[str, str], ...]
    targets: Ints
    groups: Ints
    solutions: tuple[Solution, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> "Examples":
        places = list(indices)
        solutions = tuple(self.solutions[i] for i in places) if self.solutions else ()
        rows = tuple(self.rows[i] for i in places)
        return Examples(rows, self.targets[places], self.groups[places], solutions)

    def __add__(self, other: "Examples") -> "Examples":
        targets, groups = np.r_[self.targets, other.targets], np.r_[self.groups, other.groups]
        return Examples(self.rows + other.rows, targets, groups, self.solutions + other.solutions)

    def first(self, count: int) -> "Examples":
        return Examples(*(part[:count] for part in vars(self).values()))

    def answer(self, index: int) -> int | str:
        """As a demonstration holds it."""
        return self.solutions[index].answers[0] if self.solutions else int(self.targets[index])


def read_inputs(table: Table, names: Sequence[str]) -> tuple[dict[str, str], ...]:
    if not table.rows:
        return ()
    mend = "The template needs it: rename the column, or change the template."
    columns = {name: table.find(name, mend) for name in names}
    inputs = []
    for i, row in enumerate(table.rows):
        if missing := [column for column in columns.values() if column not in row]:
            raise InputError(f"{table.where(i)}, has no {missing[0]!r}. {mend}")
        texts = {name: input_text(name, row[column]) for name, column in columns.items()}
        _check_unicode(texts.values(), table, i)
        inputs.append(texts)
    return tuple(inputs)


def find_labels(table: Table, column: str) -> tuple[Label, ...]:
    """The classes, each in its commonest spelling. Their order does not follow the rows'."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    values: dict[str, Label] = {}
    for text, row in zip(_label_texts(table, column), table.rows, strict=True):
        spellings[fold(text)][text] += 1
        cell = row[column].item() if isinstance(row[column], np.generic) else row[column]
        values.setdefault(text, cell if isinstance(cell, bool | int | float) else text)
    if len(spellings) < 2:
        raise InputError(
            f"Every row has the label {next(iter(values))!r:.80}. Add rows of another class, or "
            "name another column with --label."
        )
    if len(spellings) > MOST_CLASSES:
        raise InputError(
            f"Column {column!r} holds {len(spellings)} different labels, and the limit is "
            f"{MOST_CLASSES}. If it is free text, add --task generate."
        )
    names = []
    for _, counts in sorted(spellings.items()):
        names.append(max(sorted(counts), key=counts.__getitem__))
        if len(counts) > 1:
            log.warning("Reading %s as one class, %r.", " and ".join(map(repr, counts)), names[-1])
    labels = tuple(values[name] for name in names)
    # 1, 1.0 and true differ as typed but are one key in a dict.
    return labels if len(set(labels)) == len(labels) else tuple(names)


def read_examples(
    table: Table, inputs: Sequence[str], column: str, labels: Sequence[Label]
) -> Examples:
    index = {fold(cell_text(label)): i for i, label in enumerate(labels)}
    targets = []
    for i, text in enumerate(_label_texts(table, column)):
        if fold(text) not in index:
            raise InputError(
                f"{table.where(i)}, has the label {text!r}, which the training rows do not. "
                f"Their labels are {', '.join(map(repr, labels[:20]))}."
            )
        targets.append(index[fold(text)])
    rows = read_inputs(table, inputs)
    _check_swallowed(table, rows, index)
    return Examples(rows, np.array(targets), np.arange(len(targets)))


def _check_swallowed(table: Table, rows: Sequence[dict[str, str]], labels: Container[str]) -> None:
    """Two stray quotes make one valid cell of all the rows between them."""
    for i, row in enumerate(rows if table.unit == "line" else ()):
        ends = (fold(end) for cell in row.values() for end in _LAST_CELL.findall(cell))
        if any(end in labels for end in ends):
            log.warning(
                "%s, has a cell whose lines end in labels. If they are rows of their own, a stray "
                "quote has joined them.",
                table.where(i),
            )
            return


def read_solved(table: Table, inputs: Sequence[str], column: str) -> Examples:
    """A list in a cell holds accepted answers. Rows with one input accept each other's too."""
    rows, own = read_inputs(table, inputs), accepted_answers(table, column)
    pooled: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for row, answers in zip(rows, own, strict=True):
        if len(alike := pooled[tuple(row.values())]) < _MOST_POOLED:
            alike.update(dict.fromkeys(answers))
    solutions = tuple(
        Solution(tuple(dict.fromkeys((*answers, *pooled[tuple(row.values())]))), record)
        for row, answers, record in zip(rows, own, table.rows, strict=True)
    )
    return Examples(rows, np.zeros(len(rows), int), np.arange(len(rows)), solutions)


def accepted_answers(table: Table, column: str) -> list[list[str]]:
    found, tagged = [], holds_entities(table, column)
    for i, row in enumerate(table.rows):
        cell = entity_answer(table, i, column) if tagged else row.get(column)
        cells = cell if isinstance(cell, list | tuple | np.ndarray) else [cell]
        if not (answers := [text for one in cells if (text := cell_text(one).strip())]):
            raise InputError(
                f"{table.where(i)}, has an empty {column!r}. Give the row an answer or remove it."
            )
        _check_unicode(answers, table, i)
        found.append(answers)
    return found


def _check_unicode(texts: Iterable[str], table: Table, row: int) -> None:
    try:
        "".join(texts).encode()
    except UnicodeError as error:
        raise InputError(f"{table.where(row)}, holds half of a Unicode character.") from error


def _label_texts(table: Table, column: str) -> list[str]:
    texts = [cell_text(row.get(column)).strip() for row in table.rows]
    if "" in texts:
        raise InputError(
            f"{table.where(texts.index(''))}, has an empty {column!r}. Label the row or remove it."
        )
    return texts
