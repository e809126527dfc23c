"""Excel workbooks. A cell becomes the text that a CSV file of its sheet would hold."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, time
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from bbt.data.grid import HEAD_LINES, Line, check_size, filled, header_width
from bbt.errors import InputError

# Such as 000, 0.0 or 0%.
_PLAIN_FORMAT = re.compile(r"(0+)(\.0+)?(%)?")


def read(path: Path, wanted: Sequence[str]) -> list[Line]:
    """The one visible sheet that has a wanted column."""
    import openpyxl

    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):

        @cache
        def book(*, values: bool) -> Any:
            opened = openpyxl.load_workbook(path, read_only=True, data_only=values)
            return stack.enter_context(closing(opened))

        @cache
        def computed(title: str) -> list[tuple[Any, ...]]:
            return list(_rows(book(values=True)[title]))

        def lines(sheet: Any) -> Iterator[Line]:
            for number, cells in enumerate(_rows(sheet), 1):
                texts = [*map(_text, cells)]
                for i in (i for i, cell in enumerate(cells) if cell.data_type == "f"):
                    # A script that writes "=1+1" makes a formula that was never computed.
                    stored = computed(sheet.title)[number - 1][i]
                    texts[i] = texts[i] if stored.value is None else _text(stored)
                yield number, texts

        try:
            with zipfile.ZipFile(path) as archive:
                check_size(path, sum(entry.file_size for entry in archive.infolist()))
            sheets = [own for own in book(values=False).worksheets if own.sheet_state == "visible"]
            heads = {sheet: list(islice(filled(lines(sheet)), HEAD_LINES)) for sheet in sheets}
            found = list(lines(_chosen(heads, wanted, path)))
        except (InputError, OSError):
            raise
        except Exception as error:  # openpyxl lets the errors of its parsers through
            raise InputError(
                f"{path} is not an .xlsx workbook that can be read ({error}). It may be damaged, "
                "locked with a password, or another kind of file under that name."
            ) from error
    # A sheet leaves out a row's empty last cells.
    width = max((len(cells) for _, cells in found), default=0)
    return [(number, cells + [""] * (width - len(cells))) for number, cells in found]


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    # Some programs state a size that is too small, which would lose rows without a sign.
    sheet.reset_dimensions()
    return sheet.iter_rows()  # type: ignore[no-any-return]


def _chosen(heads: dict[Any, list[Line]], wanted: Sequence[str], path: Path) -> Any:
    fitting = [s for s, head in heads.items() if any(header_width(c, wanted) for _, c in head)]
    if len(fitting) > 1:
        titles = " and ".join(repr(sheet.title) for sheet in fitting)
        raise InputError(
            f"{path} has rows on the sheets {titles}. Hide or delete all but one, or save that one "
            "as CSV."
        )
    return next(iter(fitting or [sheet for sheet, head in heads.items() if head] or heads))


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if not (shape := _PLAIN_FORMAT.fullmatch(cell.number_format)):
            return f"{value:.15g}"
        digits, decimals, percent = shape.groups("")
        return (
            f"{value * 100 ** len(percent):0{len(digits + decimals)}.{len(decimals[1:])}f}{percent}"
        )
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value)
