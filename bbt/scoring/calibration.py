"""Fits the scale and biases that turn label scores into probabilities."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from bbt.arrays import Floats, Ints
from bbt.prompts.ties import TIE_BREAK
from bbt.prompts.verbalizer import Calibration, unread
from bbt.scoring.losses import cross_entropy, cross_entropy_gradient

# Precisions of Gaussian priors. They keep a few separable rows from giving certainty.
_LOG_SCALE_PRECISION = 1.0
_BIAS_PRECISION = 1.0
# Of the sum of a blend's weights, on parts of unit size.
_SUM_PRECISION = 0.05
# So that rows too few to vouch for any part still get the label that the parts lean to.
_LEAST_WEIGHT = 0.01


def least(
    objective: Callable[[Floats], tuple[float, Floats]], start: Floats, **more: Any
) -> Floats:
    """Where an objective that gives its gradient too is least."""
    # It takes a second, which a replay should not wait for.
    from scipy.optimize import minimize

    with one_thread():
        best: Floats = minimize(objective, start, jac=True, method="L-BFGS-B", **more).x
    return best


def one_thread() -> AbstractContextManager[object]:
    """For small products. Idle BLAS threads would spin against each other and the backend's."""
    limited: AbstractContextManager[object] = _pools().limit(limits=1, user_api="blas")
    return limited


_pools = cache(ThreadpoolController)


def centre(scores: Floats) -> Floats:
    """Remove each row's constant, which says nothing, and then each label's mean over the rows."""
    scores = scores - scores.mean(axis=-1, keepdims=True)
    centred: Floats = scores - scores.mean(axis=-2, keepdims=True)
    return centred


def log_prior(targets: Ints, labels: int) -> Floats:
    counts = np.maximum(np.bincount(targets, minlength=labels), 0.5)
    prior: Floats = np.log(counts / counts.sum())
    return prior


def fit_calibration(scores: Floats, targets: Ints, middle: Floats | None = None) -> Calibration:
    """Logistic regression on centred scores, shrunk towards the classes' own shares.

    `middle` is the scores of an input that favours no label. By default it is the rows' mean.
    """
    if (read := ~unread(scores)).any():
        scores, targets = scores[read], targets[read]
    rows, labels = scores.shape
    middle = scores.mean(axis=0) if middle is None else middle
    centred, prior = scores - middle, log_prior(targets, labels)
    centred -= centred.mean(axis=1, keepdims=True)
    precisions = np.array([_LOG_SCALE_PRECISION, *[_BIAS_PRECISION] * labels]) / rows

    def objective(theta: Floats) -> tuple[float, Floats]:
        scaled = np.exp(theta[0]) * centred
        logits = scaled + prior + theta[1:]
        slope = cross_entropy_gradient(logits, targets)
        loss = cross_entropy(logits, targets) + precisions @ theta**2 / 2
        return float(loss), np.r_[(slope * scaled).sum(), slope.sum(axis=0)] + precisions * theta

    theta = least(objective, np.zeros(labels + 1), bounds=[(-12, 6), *[(None, None)] * labels])
    scale = float(np.exp(theta[0]))
    bias = prior + theta[1:] - scale * middle
    return Calibration(scale=scale, bias=tuple((bias - bias.mean()).tolist()))


def fit_blend(parts: Sequence[Floats], targets: Ints, evenness: float) -> tuple[Floats, Floats]:
    """Positive weights and biases for a sum of label scores.

    `evenness` is the precision of the weights around their mean.
    """
    stacked = np.array(parts)
    means = stacked.mean(axis=1)
    stacked = centre(stacked)
    # A part that is all zeros, but for broken ties, must not be blown up to unit size.
    sizes = np.sqrt((stacked**2).mean(axis=(1, 2)))
    units = np.where(sizes > 10 * TIE_BREAK, 1 / np.maximum(sizes, TIE_BREAK), 0.0)
    stacked *= units[:, None, None]
    count, rows, labels = stacked.shape
    prior = log_prior(targets, labels)

    def objective(theta: Floats) -> tuple[float, Floats]:
        weights, bias = theta[:count], theta[count:]
        logits = np.tensordot(weights, stacked, axes=1) + prior + bias
        slope = rows * cross_entropy_gradient(logits, targets)
        pull = evenness * (weights - weights.mean()) + _SUM_PRECISION * weights.sum()
        pull = np.r_[pull, _BIAS_PRECISION * bias]
        loss = rows * cross_entropy(logits, targets) + theta @ pull / 2
        return float(loss), np.r_[np.tensordot(stacked, slope), slope.sum(axis=0)] + pull

    bounds = [(_LEAST_WEIGHT, None)] * count + [(None, None)] * labels
    start = np.r_[np.full(count, 1 / count), np.zeros(labels)]
    theta = least(objective, start, bounds=bounds)
    weights = theta[:count] * units
    return weights, prior + theta[count:] - weights @ means


def temper(calibration: Calibration, prior: Floats, scores: Floats, targets: Ints) -> Calibration:
    """Weaken a calibration, towards the log `prior`, as far as rows that it has not seen ask."""
    factors = np.geomspace(0.05, 1, 30)
    tempered = prior + factors[:, None, None] * (calibration.apply(scores) - prior)
    factor = float(factors[cross_entropy(tempered, targets).argmin()])
    bias = prior + factor * (np.array(calibration.bias) - prior)
    return Calibration(scale=factor * calibration.scale, bias=tuple(bias.tolist()))
