"""Finds label words among the tokens that a model lists for labelled rows."""

from collections.abc import Sequence

import numpy as np

from bbt.arrays import Floats, Ints
from bbt.lists import by_turns

MOST_WORDS = 8
_FEWEST_BYTES = 2
# Of a related word with the label's best, over the rows.
_LEAST_CORRELATION = 0.6


def find_words(
    heights: Floats, tokens: Sequence[str], targets: Ints, labels: int
) -> tuple[tuple[str, ...], ...]:
    """Each label's words, best first. `tokens` name the columns, the likeliest first.

    Words that set the label's rows furthest apart from the others alternate with words related to
    the first: the model raises and lowers them together, so no embedding is needed.
    """
    if not (columns := _whole_words(tokens)):
        return ((),) * labels
    values = heights[:, columns] - heights.mean(axis=1, keepdims=True)
    values -= values.mean(axis=0)
    deviations = values.std(axis=0) + 1e-9
    members = np.eye(labels)[targets]
    gaps = members.T @ values / members.sum(axis=0).clip(1)[:, None]
    gaps = (gaps / (deviations + deviations.mean())).round(9)
    owners, found = gaps.argmax(axis=0), []
    for label, gap in enumerate(gaps):
        own = np.flatnonzero((owners == label) & (gap > 0))
        own = own[np.argsort(-gap[own], kind="stable")]
        alike = (values[:, own[:1]] * values[:, own]).mean(axis=0) if len(own) else gap[own]
        alike = (alike / (deviations[own[:1]] * deviations[own])).round(9)
        related = own[np.argsort(-alike, kind="stable")][: (alike >= _LEAST_CORRELATION).sum()]
        chosen = list(dict.fromkeys(by_turns(own.tolist(), related.tolist())))[:MOST_WORDS]
        found.append(tuple(tokens[columns[i]].strip() for i in chosen))
    return tuple(found)


def _whole_words(tokens: Sequence[str]) -> list[int]:
    """The places of the tokens that are words, each in its likeliest spelling."""
    places: dict[str, int] = {}
    for i, word in enumerate(map(str.strip, tokens)):
        if word.isalpha() and len(word.encode()) >= _FEWEST_BYTES:
            places.setdefault(word.casefold(), i)
    # Where words follow a space, a token without one only continues the word before.
    spaced = [i for i in places.values() if tokens[i].startswith(" ")]
    return spaced if 2 * len(spaced) > len(places) else list(places.values())
