"""Changes to a row's own text, made before the template takes it."""

import html
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Edit = Literal["spaced", "clean", "capital", "lower", "first", "last"]
TERM = re.compile(r"[^\W_]+(?:'[^\W_]+)?")
_SPACE_TOO_MANY = re.compile(r" +(?=[.,?!:;)\]%]|n't\b|'(?:s|re|ve|ll|d|m)\b)|(?<=[(\[$]) +")
_CLUTTER = re.compile(r"https?://\S+|</?[a-zA-Z][^<>]{0,200}>|\\n|\\")
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+(?=\w)")


@dataclass(frozen=True)
class Rewriter:
    """`edits` are made in turn, and then `swaps` replace words, or drop them.

    Each word of the row then gives weight to the keywords that it `evokes`. The best `keywords` of
    them follow the row's first column, or with `leading` go before it.
    """

    edits: tuple[Edit, ...] = ()
    swaps: dict[str, str] = field(default_factory=dict)
    evokes: dict[str, dict[str, float]] = field(default_factory=dict)
    keywords: int = 0
    leading: bool = False

    @property
    def summary(self) -> str:
        swaps = (
            f"{old!r} becomes {new!r}" if new else f"{old!r} goes"
            for old, new in self.swaps.items()
        )
        added = [f"{self.keywords} keywords are added"] * bool(self.keywords)
        return ", ".join([*self.edits, *swaps, *added])

    def rewritten(self, row: Mapping[str, str], first: str) -> dict[str, str]:
        new = {name: self._edited(text) or text for name, text in row.items()}
        if picked := ", ".join(self.picked(row)):
            parts = new[first], f"Keywords: {picked}."
            new[first] = " ".join(parts[::-1] if self.leading else parts)
        return new

    def picked(self, row: Mapping[str, str]) -> list[str]:
        weights: dict[str, float] = defaultdict(float)
        for term in terms_of(row) if self.keywords else ():
            for keyword, weight in self.evokes.get(term, {}).items():
                weights[keyword] += weight
        return sorted(weights, key=lambda one: (-round(weights[one], 6), one))[: self.keywords]

    def _edited(self, text: str) -> str:
        for edit in self.edits:
            text = edited(text, edit)
        swapped = TERM.sub(lambda found: self.swaps.get(found[0].lower(), found[0]), text)
        return text if swapped == text else re.sub("  +", " ", swapped).strip()


def edited(text: str, edit: str) -> str:
    if edit == "spaced":
        return _SPACE_TOO_MANY.sub("", text)
    if edit == "clean":
        return " ".join(_CLUTTER.sub(" ", html.unescape(text)).split())
    if edit in ("first", "last"):
        return _SENTENCE_END.split(text)[-(edit == "last")]
    return text.lower() if edit == "lower" else text[:1].upper() + text[1:]


def terms_of(row: Mapping[str, str]) -> list[str]:
    """Its distinct words, in lower case."""
    return sorted({term for text in row.values() for term in TERM.findall(text.lower())})
