"""Writes predictions to a file: JSON lines, or the user's own columns with the answers added."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from secrets import token_hex
from typing import IO

from bbt.data.cells import cell_text
from bbt.data.read import Parts
from bbt.errors import InputError, ServiceError
from bbt.runs.predictions import Prediction

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": ""}
# A spreadsheet would run such a cell as a formula.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?%?")


def write_predictions(
    out: Path, rows: Parts, lines: Iterable[Prediction], added: list[str]
) -> None:
    """`out` appears only once it is whole. `added` names the columns for a line's fields."""
    if (delimiter := _DELIMITERS.get(out.suffix.lower())) is None:
        raise InputError(f"--out {out} must end in .csv, .tsv or .jsonl.")
    if out.exists():
        raise InputError(f"--out {out} exists already. Name a new file, or delete that one.")
    draft = out.with_name(f"{out.name}.{token_hex(4)}.part")
    try:
        # Excel reads a CSV file as UTF-8 only if it has a byte-order mark.
        encoding = "utf-8-sig" if delimiter == "," else "utf-8"
        file = draft.open("w", encoding=encoding, errors="replace", newline="", buffering=1)
    except OSError as error:
        raise InputError(f"Cannot write --out {out}: {error.strerror}.") from error
    try:
        with file:
            if delimiter:
                _write_table(file, delimiter, rows, lines, added)
            else:
                file.writelines(f"{json.dumps(line)}\n" for line in lines)
        draft.replace(out)
    except OSError as error:
        raise ServiceError(
            f"Cannot write {draft}: {error.strerror}. The same command resumes."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _write_table(
    file: IO[str], delimiter: str, rows: Parts, lines: Iterable[Prediction], added: list[str]
) -> None:
    columns = list(dict.fromkeys(name for part in rows for name in part.columns))
    taken, names = {name.casefold() for name in columns}, added
    while not taken.isdisjoint(names):
        names = [f"bbt_{name}" for name in names]
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(map(as_text, columns + names))
    for line, row in zip(lines, (row for part in rows for row in part.rows), strict=True):
        chance = line.get("probabilities", {}).get(answer := line.get("label", line.get("output")))
        own = line | {"prediction": answer, "probability": chance and round(chance, 4)}
        cells = (*map(row.get, columns), *map(own.get, added))
        writer.writerow(as_text(cell_text(cell)) for cell in cells)
