"""Search losses. Each takes logits (..., rows, labels) and gives the mean over the rows."""

import numpy as np

from bbt.arrays import Floats, Ints
from bbt.prompts.verbalizer import log_softmax


def cross_entropy(logits: Floats, targets: Ints) -> Floats:
    losses: Floats = -log_softmax(logits)[..., np.arange(len(targets)), targets].mean(axis=-1)
    return losses


def cross_entropy_gradient(logits: Floats, targets: Ints) -> Floats:
    """Of one (rows, labels) array's loss, by its logits."""
    gradient = np.exp(log_softmax(logits))
    gradient[np.arange(len(targets)), targets] -= 1
    return gradient / len(targets)


def hinge(logits: Floats, targets: Ints, margin: float = 2.0) -> Floats:
    """How far each wrong label comes within `margin` of the right one, summed over labels."""
    right = logits[..., np.arange(len(targets)), targets]
    # The right label adds exactly one margin to the sum.
    by_row = np.maximum(0, margin + logits - right[..., None]).sum(axis=-1) - margin
    losses: Floats = by_row.mean(axis=-1)
    return losses
