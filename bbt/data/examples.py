"""A table's input texts and classes."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbt.arrays import Ints
from bbt.data.read import Table
from bbt.errors import InputError
from bbt.prompts.verbalizer import Label
from bbt.text import fold

log = logging.getLogger(__name__)

MOST_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows of input text, and the index of each row's label. Related rows share a group."""

    rows: tuple[dict[str, str], ...]
    targets: Ints
    groups: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> "Examples":
        places = list(indices)
        return Examples(
            tuple(self.rows[i] for i in places), self.targets[places], self.groups[places]
        )

    def __add__(self, other: "Examples") -> "Examples":
        targets, groups = np.r_[self.targets, other.targets], np.r_[self.groups, other.groups]
        return Examples(self.rows + other.rows, targets, groups)

    def first(self, count: int) -> "Examples":
        return Examples(self.rows[:count], self.targets[:count], self.groups[:count])


def cell_text(cell: Any) -> str:
    """A cell as it was typed. A missing value is empty."""
    if isinstance(cell, str):
        return cell
    cell = cell.item() if isinstance(cell, np.generic) else cell
    # pandas marks a gap with NaN or with its own NA.
    if cell is None or (isinstance(cell, float) and cell != cell) or str(cell) == "<NA>":
        return ""
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def read_inputs(table: Table, names: Sequence[str]) -> tuple[dict[str, str], ...]:
    if not table.rows:
        return ()
    mend = "The template needs it: rename the column, or change the template."
    columns = {name: table.find(name, mend) for name in names}
    inputs = []
    for i, row in enumerate(table.rows):
        if missing := [column for column in columns.values() if column not in row]:
            raise InputError(f"{table.where(i)}, has no {missing[0]!r}. {mend}")
        texts = {name: cell_text(row[column]).strip() for name, column in columns.items()}
        try:
            "".join(texts.values()).encode()
        except UnicodeError as error:
            raise InputError(f"{table.where(i)}, holds half of a Unicode character.") from error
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
            f"Every row has the label {next(iter(values))!r}. Add rows of another class, or name "
            "another column with --label."
        )
    if len(spellings) > MOST_CLASSES:
        raise InputError(
            f"Column {column!r} holds {len(spellings)} different labels, and the limit is "
            f"{MOST_CLASSES}. If it is free text, name the column of classes with --label."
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
    return Examples(read_inputs(table, inputs), np.array(targets), np.arange(len(targets)))


def _label_texts(table: Table, column: str) -> list[str]:
    texts = [cell_text(row.get(column)).strip() for row in table.rows]
    if "" in texts:
        raise InputError(
            f"{table.where(texts.index(''))}, has an empty {column!r}. Label the row or remove it."
        )
    return texts
