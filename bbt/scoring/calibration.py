"""Fits the scale and biases that turn label scores into probabilities."""

import numpy as np
from scipy.optimize import minimize

from bbt.arrays import Floats, Ints
from bbt.prompts.verbalizer import Calibration, unread
from bbt.scoring.losses import cross_entropy, cross_entropy_gradient

# Precisions of Gaussian priors. They keep a few separable rows from giving certainty.
_LOG_SCALE_PRECISION = 1.0
_BIAS_PRECISION = 1.0


def centre(scores: Floats) -> Floats:
    """Remove each row's constant, which says nothing, and then each label's mean over the rows."""
    scores = scores - scores.mean(axis=-1, keepdims=True)
    centred: Floats = scores - scores.mean(axis=-2, keepdims=True)
    return centred


def log_prior(targets: Ints, labels: int) -> Floats:
    counts = np.maximum(np.bincount(targets, minlength=labels), 0.5)
    prior: Floats = np.log(counts / counts.sum())
    return prior


def fit_calibration(scores: Floats, targets: Ints) -> Calibration:
    """Logistic regression on centred scores, shrunk towards the classes' own shares."""
    if (read := ~unread(scores)).any():
        scores, targets = scores[read], targets[read]
    rows, labels = scores.shape
    centred, prior = centre(scores), log_prior(targets, labels)
    precisions = np.array([_LOG_SCALE_PRECISION, *[_BIAS_PRECISION] * labels]) / rows

    def objective(theta: Floats) -> tuple[float, Floats]:
        scaled = np.exp(theta[0]) * centred
        logits = scaled + prior + theta[1:]
        slope = cross_entropy_gradient(logits, targets)
        loss = cross_entropy(logits, targets) + precisions @ theta**2 / 2
        return float(loss), np.r_[(slope * scaled).sum(), slope.sum(axis=0)] + precisions * theta

    bounds = [(-12, 6), *[(None, None)] * labels]
    theta = minimize(objective, np.zeros(labels + 1), jac=True, method="L-BFGS-B", bounds=bounds).x
    scale = float(np.exp(theta[0]))
    bias = prior + theta[1:] - scale * scores.mean(axis=0)
    return Calibration(scale=scale, bias=tuple((bias - bias.mean()).tolist()))


def temper(calibration: Calibration, prior: Floats, scores: Floats, targets: Ints) -> Calibration:
    """Weaken a calibration, towards the log `prior`, as far as rows that it has not seen ask."""
    factors = np.geomspace(0.05, 1, 30)
    tempered = prior + factors[:, None, None] * (calibration.apply(scores) - prior)
    factor = float(factors[cross_entropy(tempered, targets).argmin()])
    bias = prior + factor * (np.array(calibration.bias) - prior)
    return Calibration(scale=factor * calibration.scale, bias=tuple(bias.tolist()))
