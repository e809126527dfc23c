"""A row's named entities as one line of text: `Paris (location); Ann Lee (person)`, or `none`."""

import re
from collections.abc import Iterable

NO_ENTITY = "none"
_ENTITY = re.compile(r"\s*(\S.*?)\s*\(([^()]+)\)\s*(?:[;,\n]|\.?\Z)")


def spell_entities(entities: Iterable[tuple[str, str]]) -> str:
    """Each is its text and its type."""
    spelled = (f"{' '.join(text.split())} ({kind})" for text, kind in entities)
    return "; ".join(spelled) or NO_ENTITY


def read_entities(line: str) -> list[tuple[str, str]]:
    found, at = [], 0
    while entity := _ENTITY.match(line, at):
        found.append((entity[1], entity[2].strip()))
        at = entity.end()
    return found


def listed_entities(line: str | None) -> list[dict[str, str]]:
    """As a prediction holds them."""
    return [{"text": text, "type": kind} for text, kind in read_entities(line or "")]
