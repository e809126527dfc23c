"""From lines of cells to rows with names, for CSV files and sheets alike."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bbt.errors import InputError

log = logging.getLogger(__name__)

LARGEST_FILE, LONGEST_CELL = 1 << 30, 10_000_000
# A header may stand below a title and some notes.
HEAD_LINES = 30

Line = tuple[int, list[str]]
Numbered = tuple[int, dict[str, Any]]


def check_size(path: Path, size: int) -> None:
    if size > LARGEST_FILE:
        raise InputError(
            f"{path} holds {size / 2**30:.1f} GiB, and the limit is {LARGEST_FILE >> 30} GiB. "
            "Split it, or take a sample: a search uses a few thousand rows at most."
        )


def filled(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if "".join(line[1]).strip())


def header_width(cells: list[str], wanted: Sequence[str]) -> int:
    """How many columns the line would name, or zero if none of them is wanted."""
    names = {cell.strip().casefold() for cell in cells} - {""}
    return len(names) if names & {name.casefold() for name in wanted} else 0


def named_rows(lines: Iterable[Line], wanted: Sequence[str], place: str) -> Iterator[Numbered]:
    """`place` is what stands before a line's number in a message."""
    lines = filled(lines)
    if not (head := list(islice(lines, HEAD_LINES))):
        return
    at = _header_at(head, wanted)
    (header_line, header), body = head[at], chain(head[at + 1 :], lines)
    names = [name.strip() for name in header]
    if "\0" in "".join(names):
        raise InputError(f"{place} {header_line}, is not text. Save the file as UTF-8.")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(
            f"{place} {header_line}, has two columns named {repeated[0]!r}. Rename one."
        )
    if at:
        log.info("Reading the header at %s %d, and nothing above it.", place, header_line)
    width = max(i + 1 for i, name in enumerate(names) if name)
    used = {
        i for _, cells in head[at + 1 :] for i, cell in enumerate(cells[:width]) if cell.strip()
    }
    # As pandas calls the index that it saved.
    keys = [name or f"Unnamed: {i}" * (i in used) for i, name in enumerate(names)]
    for number, cells in body:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{place} {number}, has {_count(cells, width)} cells, but the header on "
                f"{place.split()[-1]} {header_line} names {width} columns. Check that this is the "
                "header, and in a CSV file that each cell with the separator in it is in quotes."
            )
        # Files that were joined repeat their header.
        if width == 1 or [cell.strip("\ufeff ") for cell in cells[:width]] != names[:width]:
            yield number, {name: cell for name, cell in zip(keys, cells, strict=False) if name}


def _header_at(head: list[Line], wanted: Sequence[str]) -> int:
    """The first line with a wanted name, unless the lines above it look like rows of its table."""
    at = next((i for i, (_, cells) in enumerate(head) if header_width(cells, wanted)), 0)
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in head[: at + 1]]
    set_apart = head[at][0] > head[at - 1][0] + 1
    return at if set_apart or widths[at - 1] < widths[at] or max(widths) == 1 else 0


def _count(cells: list[str], width: int) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip() or i < width), default=0)
