"""Whether held-out rows show that one prompt beats another."""

import math
from typing import Literal

import numpy as np

from bbt.arrays import Floats, Ints
from bbt.scoring.metrics import Metric
from bbt.storage import Record

Verdict = Literal["better", "unclear", "worse", "untested"]
ONE_SIDED_ERROR = 0.025
_PERMUTATIONS = 9999


class Difference(Record):
    """Positive is an improvement. `detectable` is the gain that these rows would have to pass."""

    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    detectable: float | None = None

    @property
    def verdict(self) -> Verdict:
        if self.low is None or self.high is None:
            return "untested"
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"


def compare(
    metric: Metric,
    baseline: Floats,
    winner: Floats,
    targets: Ints,
    *,
    groups: Ints | None = None,
    look: int = 1,
) -> Difference:
    """A paired permutation test, and the interval that agrees with it.

    If the prompts were equally good, each row's two results could as well be swapped. The
    interval's half-width is the difference that such swaps pass 2.5% of the time, so it excludes
    zero only when the test rejects. The n-th `look` at the same rows is allowed 2.5% / n.
    Rows of one group, such as copies of a text, are one piece of evidence and swap together.
    """
    error, rows = ONE_SIDED_ERROR / look, len(targets)
    old, new = metric.tally(baseline, targets), metric.tally(winner, targets)
    units = np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    changes = np.zeros((units.max() + 1, old.shape[1]))
    np.add.at(changes, units, new - old)
    unseen, too_few = _floors(len(changes), error)
    changes = changes[changes.any(axis=1)]
    if changes.shape[1] == 1 and (np.abs(changes) == 1).all():
        gain, chance = changes.sum() / rows, _sign_test_bound(len(changes), error) / rows
    else:
        gain = metric.score(winner, targets) - metric.score(baseline, targets)
        chance = _permutation_bound(metric, old.mean(0), new.mean(0), changes / rows, error)
    half_width = max(chance, unseen)
    estimate = float(gain if metric.higher_is_better else -gain) + 0.0
    # No two rates differ by more than one, nor two correlations by more than two.
    widest = 1 + metric.weighs_classes if metric.of_labels else math.inf
    return Difference(
        estimate=estimate,
        low=max(-widest, estimate - half_width),
        high=min(widest, estimate + half_width),
        detectable=max(half_width, too_few),
    )


def detectable_gain(rows: int, disagreement: float) -> float:
    """The gain in accuracy to pass, if two prompts differ on this share of the rows."""
    chance = _sign_test_bound(round(rows * disagreement), ONE_SIDED_ERROR) / rows
    return max(chance, *_floors(rows, ONE_SIDED_ERROR))


def _floors(pieces: int, error: float) -> tuple[float, float]:
    """What this many pieces of evidence cannot resolve.

    Prompts that never disagreed on them may still disagree on the first share of other rows.
    Winning no more than the second share outright proves nothing.
    """
    return 1 - error ** (1 / pieces), math.floor(-math.log2(error)) / pieces


def _sign_test_bound(changed: int, error: float) -> int:
    """The least lead of wins over losses that chance passes with probability `error` at most."""
    # A prediction imports this module for its types, and should not wait for SciPy.
    from scipy.special import bdtrc

    wins = np.arange(changed + 1)
    return int(2 * wins[bdtrc(wins, changed, 0.5) <= error][0] - changed)


def _permutation_bound(
    metric: Metric, old: Floats, new: Floats, changes: Floats, error: float
) -> float:
    rng = np.random.default_rng(0)
    blocks = np.array_split(np.arange(_PERMUTATIONS), 1 + len(changes) // 200)
    gaps = []
    for block in blocks:
        moved = rng.integers(0, 2, (len(block), len(changes))) @ changes
        gaps.append(np.abs(metric.finish(new - moved) - metric.finish(old + moved)))
    # Swaps are symmetric, so one tail of the gaps is half of both.
    allowed = max(1, math.floor(2 * error * (_PERMUTATIONS + 1)))
    # The factor keeps a tie with the bound, in floating point, on the side of no verdict.
    return float(np.sort(np.concatenate(gaps))[-allowed]) * (1 + 1e-9)
