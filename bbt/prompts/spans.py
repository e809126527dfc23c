"""Which stretches of a text are asked about, and how their answers become entities."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bbt.prompts.entities import spell_entities
from bbt.text import UNSPACED

Span = tuple[int, int]
MOST_SPANS, LONGEST_SPAN = 200, 16
_PIECE = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+|\S")


@dataclass(frozen=True)
class Spans:
    """Runs of up to `longest` words and marks in `column` are ranked by the `weights` of their
    shapes. The first `most` are asked about.
    """

    column: str
    most: int
    longest: int
    weights: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (0 < self.most <= MOST_SPANS and 0 < self.longest <= LONGEST_SPAN):
            raise ValueError("a number is out of its range")

    def candidates(self, text: str) -> Iterator[tuple[Span, list[str]]]:
        """Each with its features."""
        pieces = list(_PIECE.finditer(text))
        shapes = ["^", *(shape_of(piece[0]) for piece in pieces), "$"]
        wordy = [i for i, piece in enumerate(pieces) if piece[0][0].isalnum()]
        for n, i in enumerate(wordy):
            for j in (j for j in wordy[n : n + self.longest] if j - i < self.longest):
                before, *own, after = shapes[i : j + 3]
                features = [f"is {' '.join(own)}", f"long {len(own)}", *(f"has {s}" for s in own)]
                features += [f"opens {before} {own[0]}", f"closes {own[-1]} {after}"]
                features += [f"first {pieces[i][0].lower()}", f"last {pieces[j][0].lower()}"]
                features += [f"after {pieces[i - 1][0].lower() * (i > 0)}"]
                yield (pieces[i].start(), pieces[j].end()), sorted(set(features))

    def chosen(self, text: str) -> list[Span]:
        ranked = sorted(
            (-round(sum(self.weights.get(one, 0.0) for one in features), 6), span)
            for span, features in self.candidates(text)
        )
        return [span for _, span in ranked[: self.most]]

    def questions(self, row: Mapping[str, str]) -> list[dict[str, str]]:
        text = row[self.column]
        return [{"text": text, "span": text[start:end]} for start, end in self.chosen(text)]

    def tagged(
        self, row: Mapping[str, str], types: Sequence[object], scores: Sequence[Sequence[float]]
    ) -> str:
        """`scores` are the questions', by type. The first type is that of no entity.

        Of spans that overlap, the one that is most surely an entity stays.
        """
        text, kept = row[self.column], dict[Span, str]()
        answered = zip(self.chosen(text), map(list, scores), strict=True)
        for (start, end), own in sorted(answered, key=lambda one: one[1][0] - max(one[1][1:])):
            if max(own) > own[0] and all(end <= other[0] or other[1] <= start for other in kept):
                kept[start, end] = str(types[own.index(max(own))])
        return spell_entities((text[a:b], kind) for (a, b), kind in sorted(kept.items()))


def shape_of(piece: str) -> str:
    """`McCoy` is `AaAa`, and `R2` is `A0`."""
    kinds = (
        "A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in piece
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))[:4]
