"""Reads rows from a file or from objects in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from bbt.data.files import DataFile
from bbt.errors import InputError

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Table:
    """`lines` places each row in its file. `class_names` are a dataset's own, by column."""

    rows: list[dict[str, Any]]
    source: str
    lines: list[int] | None = None
    unit: str = "row"
    form: str = ""  # how the file was read, in words
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def where(self, index: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[index] if self.lines else index + 1}"

    def find(self, name: str, mend: str) -> str:
        """The column of this name, or the only one that differs from it in case alone."""
        columns = self.columns
        alike = [column for column in columns if column.casefold() == name.casefold()]
        if name in alike or len(alike) == 1:
            return name if name in alike else alike[0]
        shown = ", ".join(repr(column[:40]) for column in columns[:12])
        if self.lines and any(map(_looks_like_data, columns)):
            mend = (
                "It seems to have no header: add a first line that names the columns, such as "
                "text,label."
            )
        raise InputError(f"{self.source} has no column {name!r}; it has {shown}. {mend}")


def read_table(rows: Rows, wanted: Sequence[str] = ()) -> Table:
    """`rows` is a path, a list of dicts, a DataFrame or a Hugging Face dataset.

    A file's header is the line with one of the `wanted` names, so a title above it is skipped.
    """
    if isinstance(rows, str | os.PathLike):
        return next(_file_parts(DataFile(Path(rows), wanted), None))
    if isinstance(rows, Mapping) or not isinstance(found := _records(rows), Iterable):
        raise InputError(
            "Rows must be a list of dicts. Put a single row in a list, as in [row], or pick one "
            'split of a dataset, as in dataset["train"].'
        )
    records = list(found)
    for i, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"Row {i + 1} is a {type(record).__name__}; each must be a dict.")
    features = getattr(rows, "features", None)
    named = features.items() if isinstance(features, Mapping) else ()
    return Table(
        [{str(name): cell for name, cell in row.items()} for row in records],
        "The data",
        class_names={name: kind.names for name, kind in named if hasattr(kind, "int2str")},
    )


class Parts:
    """Rows in tables of `size`, which can be gone through again. A file is never held whole."""

    def __init__(self, rows: Rows, wanted: Sequence[str], size: int) -> None:
        is_file = isinstance(rows, str | os.PathLike)
        self._source = DataFile(Path(rows), wanted) if is_file else read_table(rows)  # type: ignore[arg-type]
        self._size = size

    def __iter__(self) -> Iterator[Table]:
        if isinstance(source := self._source, DataFile):
            yield from _file_parts(source, self._size)
            return
        for start in range(0, len(source.rows), self._size):
            rows = source.rows[start : start + self._size]
            yield replace(source, rows=rows, lines=[*range(start + 1, start + 1 + len(rows))])


def _records(rows: Any) -> Iterable[Any]:
    """A DataFrame iterates over its columns."""
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return rows.to_dict("records")  # type: ignore[no-any-return]
    for method in ("to_dicts", "to_pylist"):  # Polars and Arrow
        if hasattr(rows, method):
            return getattr(rows, method)()  # type: ignore[no-any-return]
    return rows  # type: ignore[no-any-return]


def _file_parts(file: DataFile, size: int | None) -> Iterator[Table]:
    numbered, empty = file.rows(), True
    while part := list(islice(numbered, size)):
        empty, lines = False, [line for line, _ in part]
        yield Table([row for _, row in part], str(file.path), lines, file.unit, file.form)
    if empty:
        raise InputError(f"{file.path} holds no rows.")


def _looks_like_data(name: str) -> bool:
    return len(name) > 60 or name.isdigit() or (name.count(" ") > 2 and name[-1] in ".?!")
