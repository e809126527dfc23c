"""A cell as text."""

import json
from contextlib import suppress
from typing import Any


def cell_text(cell: Any) -> str:
    """A cell as it was typed. A missing value is empty."""
    if isinstance(cell, str):
        return cell
    cell = cell.tolist() if type(cell).__module__ == "numpy" else cell
    # pandas marks a gap with NaN, or with values of its own.
    if cell is None or (isinstance(cell, float) and cell != cell) or str(cell) in ("<NA>", "NaT"):
        return ""
    if isinstance(cell, bool | list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def input_text(column: str, cell: Any) -> str:
    """As a model is shown it. A list of `tokens` is a sentence."""
    text = cell_text(cell).strip()
    if column.casefold() == "tokens" and text.startswith("["):
        with suppress(ValueError, TypeError, RecursionError):
            return " ".join(json.loads(text))
    return text
