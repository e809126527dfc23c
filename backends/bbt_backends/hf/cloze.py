"""A masked model's own answer at the slot."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bbt.arrays import Floats
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.text import Text, Tokens

# An answer of n tokens takes n passes, and every length is tried.
MOST_MASKS = 4
_LISTED = 16


def input_tokens(gaps: Sequence[Pass]) -> int:
    return sum(masks * len(one.ids) for masks, one in enumerate(gaps, 1))


def fill_masks(
    run: Callable[[Sequence[Pass]], Floats], text: Text, rows: Sequence[Sequence[Pass]]
) -> list[Tokens]:
    """Fills one mask, then two and so on, from the left. The best mean log-probability wins."""
    filled, means = [], []
    for masks, alike in enumerate(zip(*rows, strict=True), 1):
        passes, total = list(alike), np.zeros(len(rows))
        starts = [one.reads[0][0] for one in passes]
        for step in range(masks):
            asked = [
                replace(one, reads=((start + step, 0),), top=_LISTED)
                for one, start in zip(passes, starts, strict=True)
            ]
            lists = run(asked).reshape(len(rows), -1)[:, 1:].reshape(-1, 2, _LISTED)
            for i, (one, (logprobs, ids)) in enumerate(zip(asked, lists, strict=True)):
                # A model may rather close the sentence than answer.
                rank = next((r for r, token in enumerate(ids) if text.is_word(int(token))), 0)
                at, total[i] = one.reads[0][0], total[i] + logprobs[rank]
                passes[i] = replace(one, ids=(*one.ids[:at], int(ids[rank]), *one.ids[at + 1 :]))
        filled.append([one.ids[at : at + masks] for one, at in zip(passes, starts, strict=True)])
        means.append(total / masks)
    return [filled[best][i] for i, best in enumerate(np.argmax(means, axis=0))]
