"""Metrics, each a function of sums over rows, so that a permutation test can recompute it fast."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bbt.arrays import Floats, Ints


@dataclass(frozen=True)
class Metric:
    """Its `results` are (rows, labels) log-probabilities, or for free text the rows' marks."""

    tally: Callable[[Floats, Ints], Floats]  # results and targets -> (rows, k)
    finish: Callable[[Floats], Floats]  # (..., k) means of the tallies -> (...)
    higher_is_better: bool = True
    of_labels: bool = True  # it sees only the answer given for each row
    weighs_classes: bool = False  # a rare class counts for more than its share

    def score(self, results: Floats, targets: Ints) -> float:
        return float(self.finish(self.tally(results, targets).mean(axis=0)))


def _correct(logprobs: Floats, targets: Ints) -> Floats:
    correct: Floats = (logprobs.argmax(axis=1) == targets)[:, None].astype(float)
    return correct


def _surprise(logprobs: Floats, targets: Ints) -> Floats:
    return -logprobs[np.arange(len(targets)), targets][:, None]


def _counts(logprobs: Floats, targets: Ints) -> Floats:
    """By label: hits, then predictions, then true rows."""
    one_hot = np.eye(logprobs.shape[1])
    predicted, true = one_hot[logprobs.argmax(axis=1)], one_hot[targets]
    return np.concatenate([predicted * true, predicted, true], axis=1)


def first_mean(means: Floats) -> Floats:
    return means[..., 0]


def _macro_f1(means: Floats) -> Floats:
    hits, predicted, true = np.split(means, 3, axis=-1)
    present = predicted + true > 1e-12
    f1 = 2 * hits / np.where(present, predicted + true, 1)
    macro: Floats = f1.sum(axis=-1) / present.sum(axis=-1)
    return macro


def _mcc(means: Floats) -> Floats:
    hits, predicted, true = np.split(means, 3, axis=-1)
    covariance = hits.sum(axis=-1) - (predicted * true).sum(axis=-1)
    spread = (1 - (predicted**2).sum(axis=-1)) * (1 - (true**2).sum(axis=-1))
    mcc: Floats = np.where(spread > 1e-12, covariance / np.sqrt(np.maximum(spread, 1e-12)), 0.0)
    return mcc


METRICS = {
    "accuracy": Metric(_correct, first_mean),
    "macro_f1": Metric(_counts, _macro_f1, weighs_classes=True),
    "mcc": Metric(_counts, _mcc, weighs_classes=True),
    "log_loss": Metric(_surprise, first_mean, higher_is_better=False, of_labels=False),
}
