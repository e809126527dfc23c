"""Changes that a template can make to a column's text, so that it reads as part of a sentence."""

import re
from collections.abc import Mapping

BARE, LOWER = "|bare", "|lower"
_FINAL_MARKS = " \t\r\n.?!,;:\u3002\uff01\uff1f"
_FILTERED = re.compile(r"(.+?)((?:\|bare|\|lower)*)", re.DOTALL)


def split_filters(name: str) -> tuple[str, str]:
    """The column, and the filters that follow it."""
    found = _FILTERED.fullmatch(name)
    return (found[1], found[2]) if found else (name, "")


def read_field(name: str, row: Mapping[str, str]) -> str:
    column, filters = split_filters(name)
    text = bare(row[column]) if BARE in filters else row[column]
    return _lower(text, row) if LOWER in filters else text


def bare(text: str) -> str:
    """Without its final punctuation."""
    return text.rstrip(_FINAL_MARKS) or text


def _lower(text: str, row: Mapping[str, str]) -> str:
    """With a small first letter, unless the first word looks like a name."""
    first, second, *_ = [*text.split(maxsplit=2), "", ""]
    if first not in ("A", "An", "The"):
        inside = re.compile(rf"[a-z,] {re.escape(first)}\b")
        if not first[1:].islower() or second[:1].isupper() or any(map(inside.search, row.values())):
            return text
    return text[:1].lower() + text[1:]
