"""Metrics, each a function of sums over rows, so that a permutation test can recompute it fast."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bbt.arrays import Floats, Ints
from bbt.errors import InputError


@dataclass(frozen=True)
class Metric:
    tally: Callable[[Floats, Ints], Floats]  # (rows, labels) log-probabilities -> (rows, k)
    finish: Callable[[Floats], Floats]  # (..., k) means of the tallies -> (...)
    higher_is_better: bool = True
    of_labels: bool = True  # it sees only the label chosen for each row
    weighs_classes: bool = False  # a rare class counts for more than its share

    def score(self, logprobs: Floats, targets: Ints) -> float:
        return float(self.finish(self.tally(logprobs, targets).mean(axis=0)))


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


def _mean(means: Floats) -> Floats:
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
    "accuracy": Metric(_correct, _mean),
    "macro_f1": Metric(_counts, _macro_f1, weighs_classes=True),
    "mcc": Metric(_counts, _mcc, weighs_classes=True),
    "log_loss": Metric(_surprise, _mean, higher_is_better=False, of_labels=False),
}


def find_metric(name: str) -> Metric:
    if name not in METRICS:
        raise InputError(f"Unknown metric {name!r}. Choose from {', '.join(METRICS)}.")
    return METRICS[name]
