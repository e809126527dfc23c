"""The kinds of data file, and the limits on them."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

from bbt.data import delimited, workbook
from bbt.data.grid import LONGEST_CELL, Numbered, check_size, header_width, named_rows
from bbt.errors import InputError

log = logging.getLogger(__name__)

_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".xlsx", ".xlsm"), "Excel"),
    ".parquet": "Parquet",
}
# The first that fits is taken. Left to itself, the detector takes one European code page for
# another, and at times for UTF-8.
_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "utf_32": "UTF-32", "cp1252": "Windows-1252"}
# Any bytes fit a code page, but another one's text looks jumbled in it.
_MOST_CHAOS, _SAMPLE_BYTES = 0.2, 1 << 20


class DataFile:
    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.path, self._wanted = path, wanted
        if not (kind := _KINDS.get(path.suffix.lower())):
            raise InputError(
                f"Cannot read {path}: bbt reads .csv, .tsv, .json, .jsonl, .xlsx and .parquet "
                "files. Save it as one of those."
            )
        self._kind = kind
        self.unit = "line" if kind in ("CSV", "JSON") else "row"

    @property
    def form(self) -> str:
        is_text = self._kind in ("CSV", "JSON")
        return f"{_ENCODINGS[self._encoding]} text" if is_text else self._kind

    def rows(self) -> Iterator[Numbered]:
        read = {
            "CSV": self._csv,
            "JSON": self._json,
            "Excel": self._excel,
            "Parquet": self._parquet,
        }
        with self._reading():
            for number, row in read[self._kind]():
                if any(isinstance(cell, str) and len(cell) > LONGEST_CELL for cell in row.values()):
                    raise InputError(
                        f"{self.path}, {self.unit} {number}, has a cell past the limit of "
                        f"{LONGEST_CELL:,} characters."
                    )
                yield number, row

    def lines(self) -> list[str]:
        """Of a plain text file, without the empty ones."""
        with self._reading(), self._open() as file:
            return [*filter(None, map(str.strip, file))]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            check_size(self.path, self.path.stat().st_size)
            yield
        except UnicodeError as error:
            raise self._unknown_encoding() from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror or error}.") from error

    @cached_property
    def _encoding(self) -> str:
        from charset_normalizer import from_bytes

        options = {"cp_isolation": [*_ENCODINGS], "preemptive_behaviour": False, "threshold": 99}
        with self.path.open("rb") as file:
            # A sample, for memory's sake. After its start, only lines that are not ASCII can tell.
            if b"\0" not in (sample := file.read(_SAMPLE_BYTES)):
                telling = (line for line in file if not line.isascii())
                sample += file.readline() + b"".join(islice(telling, 1000))
        matches = from_bytes(sample, **options)  # type: ignore[arg-type]
        chaos = {name: match.chaos for match in matches for name in match.could_be_from_charset}
        name = next((name for name in _ENCODINGS if name in chaos), "")
        if not name or (name == "cp1252" and chaos[name] > _MOST_CHAOS):
            raise self._unknown_encoding()
        if name == "cp1252":
            log.warning("Reading %s as Windows-1252. If it is not, save it as UTF-8.", self.path)
        return name

    def _unknown_encoding(self) -> InputError:
        return InputError(
            f"{self.path} is not text in {', '.join(_ENCODINGS.values())}. Save it as UTF-8 "
            '("CSV UTF-8" in Excel).'
        )

    def _open(self) -> IO[str]:
        return self.path.open(encoding=self._encoding.replace("utf_8", "utf_8_sig"))

    def _csv(self) -> Iterator[Numbered]:
        return delimited.read(self._open, self.path, self._wanted)

    def _excel(self) -> Iterator[Numbered]:
        return named_rows(workbook.read(self.path, self._wanted), self._wanted, f"{self.path}, row")

    def _json(self) -> Iterator[Numbered]:
        with self._open() as file:
            first = list(islice(filter(str.strip, file), 2))
            file.seek(0)
            numbered: Iterator[tuple[int, Any]]
            if not first or (_is_row(first[0]) and (first[1:] or self.path.suffix != ".json")):
                lines = ((n, line) for n, line in enumerate(file, 1) if line.strip())
                numbered = ((n, self._parsed(line, n - 1)) for n, line in lines)
            else:
                self.unit = "row"
                numbered = enumerate(self._listed(self._parsed(file.read(), 0)), 1)
            for number, row in numbered:
                if not isinstance(row, dict):
                    raise InputError(
                        f'{self.path}, {self.unit} {number}, is not an object like {{"text": ...}}.'
                    )
                yield number, row

    def _parsed(self, text: str, lines_before: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except json.JSONDecodeError as error:
            where = f"{self.path}, line {lines_before + error.lineno}"
            raise InputError(f"{where}, is not JSON: {error.msg}.") from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{self.path} holds JSON that cannot be read: {error}.") from error

    def _listed(self, document: Any) -> list[Any]:
        """An array of rows, alone or under one key, or a table by columns as pandas saves it."""
        if not isinstance(document, dict):
            return document if isinstance(document, list) else [document]
        if len(arrays := [name for name, value in document.items() if _holds_rows(value)]) > 1:
            raise InputError(f"{self.path} holds rows under {' and '.join(arrays)}. Keep one list.")
        if arrays:
            return list(document[arrays[0]])
        if not all(isinstance(value, list | dict) for value in document.values()):
            return [document]
        if self._wanted and not header_width(list(document), self._wanted):
            return list(document.values())
        rows: dict[object, dict[str, Any]] = defaultdict(dict)
        for name, cells in document.items():
            for key, cell in cells.items() if isinstance(cells, dict) else enumerate(cells):
                rows[key][name] = cell
        return list(rows.values())

    def _parquet(self) -> Iterator[Numbered]:
        import pyarrow
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(self.path) as file:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                check_size(self.path, sum(group.total_byte_size for group in groups))
                batches = (batch.to_pylist() for batch in file.iter_batches(1024))
                yield from enumerate((row for batch in batches for row in batch), 1)
        except pyarrow.ArrowException as error:
            raise InputError(f"{self.path} is not a Parquet file: {error}") from error


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _is_row(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
