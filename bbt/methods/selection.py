"""Ways to choose a fixed set of demonstrations. Each keeps the classes as even as it can."""

from collections.abc import Callable

import numpy as np

from bbt.arrays import Floats, Ints

# The rows that a model finds hardest of all are often mislabelled.
_DOUBTFUL_SHARE = 0.1


def at_random(targets: Ints, count: int, rng: np.random.Generator) -> list[int]:
    draws = rng.random(len(targets))
    return _greedy(lambda _: draws, targets, count)


def by_diversity(similarity: Floats, targets: Ints, count: int) -> list[int]:
    """Far from those already chosen, but like other rows, which keeps oddities out."""
    typical = similarity.mean(axis=1)

    def gains(chosen: list[int]) -> Floats:
        gain: Floats = typical - similarity[:, chosen].max(axis=1, initial=0)
        return gain

    return _greedy(gains, targets, count)


def by_overlap(similarity: Floats, targets: Ints, count: int) -> list[int]:
    """Shares the most with rows of its class that those already chosen do not cover."""
    shared = similarity * (targets[:, None] == targets)

    def gains(chosen: list[int]) -> Floats:
        gain: Floats = np.maximum(0, shared - shared[chosen].max(axis=0, initial=0)).sum(axis=1)
        return gain

    return _greedy(gains, targets, count)


def by_perplexity(surprise: Floats, targets: Ints, count: int, *, high: bool) -> list[int]:
    """By how far the model is from each row's right answer."""
    doubtful = surprise > np.quantile(surprise, 1 - _DOUBTFUL_SHARE)
    gains = np.where(doubtful, -surprise, surprise) if high else -surprise
    return _greedy(lambda _: gains, targets, count)


def _greedy(gains: Callable[[list[int]], Floats], targets: Ints, count: int) -> list[int]:
    chosen: list[int] = []
    for _ in range(min(count, len(targets))):
        taken = np.bincount(targets[chosen], minlength=targets.max() + 1)[targets].astype(float)
        taken[chosen] = np.inf
        # Rounded, so that a replay on another machine chooses alike.
        chosen.append(int(np.where(taken == taken.min(), gains(chosen).round(9), -np.inf).argmax()))
    return chosen
