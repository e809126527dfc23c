"""The check that a server heeds soft vectors. Some accept them with a 200, and ignore them."""

import logging

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.template import Rendered
from bbt.service.protocol import Facts, ScoreRequest

log = logging.getLogger(__name__)

PROOF = ScoreRequest((Rendered("", ("", "A fine day.", " It was "), (".",)),), ("good", "bad"))
# Above what a server's batching moves a log-probability by in float32.
_LEAST_CHANGE = 2e-3


def differ(first: Floats, second: Floats, facts: Facts, noise: float = 0.0) -> bool:
    """Given the scores under two embeddings, and how far those of one input lay apart."""
    if not (moved := bool(np.abs(first - second).max() > max(_LEAST_CHANGE, 2 * noise))):
        log.warning("%s scores two soft prompts alike, so it is sent none.", facts.name)
    return moved
