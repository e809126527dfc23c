"""Asks the task's model about the words of a template, with no labelled row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from bbt.methods.base import Search
from bbt.prompts.filters import read_field
from bbt.prompts.template import SLOT, Rendered, Template
from bbt.service.protocol import Capability, ScoreRequest

_LISTED = 50


def gap(
    template: Template,
    row: Mapping[str, str],
    place: int,
    span: tuple[int, int],
    search: Search,
    answer: str = "something",
) -> Rendered:
    """The filled template, with a gap for this span of its part `place`."""
    parts = [
        (answer if part == SLOT else read_field(part, row)) if i % 2 else part
        for i, part in enumerate(template.parts)
    ]
    own, fills = parts[place], search.fills_masks
    after = (own[span[1] :], *parts[place + 1 :]) if fills else ("",)
    return Rendered("", (*parts[:place], own[: span[0]]), after)


def lists_words(search: Search) -> bool:
    """A chat service lists the tokens of its reply, which do not go on with the text."""
    return bool(search.facts.top_tokens) and Capability.LIKELIHOOD in search.facts.capabilities


def likely_words(search: Search, gaps: Sequence[Rendered]) -> list[str]:
    """What the model would put into these gaps, likeliest first. It takes a query for each."""
    top, gateway = min(_LISTED, search.facts.top_tokens), search.board.gateway
    request = ScoreRequest(tuple(gaps), ("yes", "no"), top=top, top_only=True)
    if not (gaps and lists_words(search) and search.affords_request(gateway, request)):
        return []
    (replies,) = gateway.replies([request])
    totals: dict[str, float] = defaultdict(float)
    # Roots, so that a word which suits every row beats one that is sure in a single row.
    for token, weight in zip(replies.tokens.flat, np.exp(replies.logprobs / 2).flat, strict=True):
        if token.strip().isalpha():
            totals[token.strip()] += float(weight)
    return sorted(totals, key=lambda word: -round(totals[word], 4))
