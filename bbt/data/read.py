"""Reads rows from a file or from objects in memory."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bbt.errors import InputError

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_LONGEST_CELL = 10_000_000
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]]
    source: str
    lines: list[int] | None = None

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def where(self, index: int) -> str:
        return f"{self.source}, " + (
            f"line {self.lines[index]}" if self.lines else f"row {index + 1}"
        )

    def find(self, name: str, mend: str) -> str:
        """The column of this name, or the only one that differs from it in case alone."""
        columns = self.columns
        alike = [column for column in columns if column.casefold() == name.casefold()]
        if name in alike or len(alike) == 1:
            return name if name in alike else alike[0]
        shown = ", ".join(repr(column[:40]) for column in columns[:12])
        if self.lines and any(len(column) > 60 or column.isdigit() for column in columns):
            mend = "It seems to have no header: add a first line that names the columns."
        raise InputError(f"{self.source} has no column {name!r}; it has {shown}. {mend}")


def read_table(rows: Rows) -> Table:
    """`rows` is a path, a list of dicts, a DataFrame or a Hugging Face dataset."""
    if isinstance(rows, str | os.PathLike):
        return _read_file(Path(rows))
    if isinstance(rows, Mapping):
        raise InputError("Rows must be a list of dicts. Put a single row in a list: [row].")
    # A DataFrame iterates over its column names.
    records = list(rows.to_dict("records") if hasattr(rows, "iloc") else rows)  # type: ignore[attr-defined]
    for i, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"Row {i + 1} is a {type(record).__name__}; each must be a dict.")
    return Table([{str(name): cell for name, cell in row.items()} for row in records], "The data")


def _read_file(path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson"):
        raise InputError(f"Cannot read {path}: bbt reads .csv, .tsv and .jsonl files.")
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(
            f'{path} is not UTF-8. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    numbered = list(_json_lines(text, path) if "json" in suffix else _delimited(text, path))
    if not numbered:
        raise InputError(f"{path} holds no rows.")
    return Table([row for _, row in numbered], str(path), [line for line, _ in numbered])


def _json_lines(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}, is not JSON: {error.msg}.") from error
        if not isinstance(row, dict):
            raise InputError(f'{path}, line {number}, is not an object like {{"text": ...}}.')
        yield number, row


def _delimited(text: str, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    first = text.lstrip().partition("\n")[0]
    outside = _QUOTED.sub("", first)
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=outside.count)
    records = ((n, cells) for n, cells in _records(text, delimiter, path) if "".join(cells).strip())
    header_line, header = next(records, (0, []))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    width = max((i + 1 for i, name in enumerate(names) if name), default=0)
    for number, cells in records:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, line {number}, has {len(cells)} cells, but the header on line "
                f"{header_line} names {width} columns. Check that this is the header, and that "
                f"every cell that holds {delimiter!r} is in double quotes."
            )
        yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    if delimiter == "\t":
        # Tab-separated files are often written without quoting. When every line is a whole row,
        # a quote cannot be opening a cell that spans lines, so it must swallow nothing.
        lines = [
            (n, line.split("\t")) for n, line in enumerate(text.split("\n"), 1) if line.strip()
        ]
        if len({len(cells) for _, cells in lines}) == 1:
            yield from ((n, [_unquote(cell) for cell in cells]) for n, cells in lines)
            return
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {number}: {error}. A quoted cell must end with ", and a " inside it '
            "must be doubled."
        ) from error


def _unquote(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell
