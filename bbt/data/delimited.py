"""CSV and TSV files."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from bbt.data.grid import HEAD_LINES, LONGEST_CELL, Line, Numbered, header_width, named_rows
from bbt.errors import InputError

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read(opened: Callable[[], IO[str]], path: Path, wanted: Sequence[str]) -> Iterator[Numbered]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with opened() as file:
        head = list(islice(filter(str.strip, file), HEAD_LINES))
    delimiter, start = _delimiter(head, path, wanted)
    with opened() as file:
        # Tab-separated files are often written without quoting. When every line is a whole row,
        # a quote cannot be opening a cell that spans lines, so it must swallow nothing.
        body = islice(filter(str.strip, file), start, None)
        tabs = {line.count("\t") for line in body} if delimiter == "\t" else {0}
        unquoted = len(tabs) == 1 and 0 not in tabs
    with opened() as file:
        lines = _split(file) if unquoted else _parsed(file, delimiter, path)
        yield from named_rows(lines, wanted, f"{path}, line")


def _delimiter(head: list[str], path: Path, wanted: Sequence[str]) -> tuple[str, int]:
    """The one under which the first line with a wanted name is widest, and that line's place."""
    options = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    widths = {}
    for at, line in enumerate(head):
        for delimiter in options:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                widths[delimiter, at] = header_width(cells, wanted)
        if any(widths.values()):
            return max(widths, key=widths.__getitem__)
    return max(options, key=_QUOTED.sub("", "".join(head[:1])).count), 0


def _split(lines: Iterable[str]) -> Iterator[Line]:
    for number, line in enumerate(lines, 1):
        yield number, [_unquote(cell) for cell in line.removesuffix("\n").split("\t")]


def _parsed(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Line]:
    reader, number = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True), 1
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
