"""How a prompt did on rows that it was not fitted to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bbt.arrays import Floats
from bbt.data.examples import Examples
from bbt.prompts.ensemble import Answerer
from bbt.prompts.listing import Replies
from bbt.prompts.prompt import Prompt
from bbt.scoring.calibration import fit_calibration, log_prior
from bbt.scoring.evaluator import answered, label_scores
from bbt.scoring.metrics import Metric
from bbt.scoring.readout import fit_readout
from bbt.scoring.text_metrics import CLOSENESS, MERIT

# One confident mistake must not outweigh many rows.
_LEAST_LOGPROB = -7.0
# Standard errors. A smaller difference in the metric says less than the loss does.
_CLEAR = 1.5
# Of the errors that guessing makes.
_ERRORS_LEFT = 0.06


@dataclass(frozen=True, eq=False)
class Trial(ABC):
    """`results` are NaN for a refused row. All of a run's trials begin with the same rows.

    Losses can be compared only between trials of one `signal`.
    """

    answerer: Answerer
    rows: Examples
    results: Floats
    signal: str = "probability"

    @property
    @abstractmethod
    def merits(self) -> Floats:
        """How right each row's answer is, from 0 to 1."""

    @property
    @abstractmethod
    def closeness(self) -> Floats:
        """The same, but smooth: it tells apart two answers that are both right or both wrong."""

    @property
    def loss(self) -> float:
        kept = answered(self.results)
        return float(self._losses[kept].mean()) if kept else np.inf

    def on(self, rows: list[int]) -> Self:
        return replace(self, rows=self.rows.take(rows), results=self.results[rows])

    def score(self, metric: Metric) -> float:
        """Higher is better."""
        kept = answered(self.results)
        score = metric.score(self.results[kept], self.rows.targets[kept])
        return score if metric.higher_is_better else -score

    def spread(self, other: "Trial") -> float:
        """The standard error of their difference in merit, on rows that both have answered."""
        return float(np.linalg.norm(self.merits - other.merits)) / len(self.rows)

    def margin(self, other: "Trial") -> float:
        """By how much its loss must be lower than the other's, on rows that both have answered."""
        return 0.0

    def is_saturated(self, metric: Metric) -> bool:
        """Whether too few errors are left for a search to tell its candidates apart."""
        if not (metric.of_labels and answered(self.results)):
            return False
        # Where one class has most rows, few errors are no achievement.
        return 1 - self.score(metric) <= _ERRORS_LEFT * min(0.5, 1 - self._guessed(metric))

    @property
    def _losses(self) -> Floats:
        return 1 - self.closeness

    def _guessed(self, metric: Metric) -> float:
        return 0.0


class TextTrial(Trial):
    """`results` are the rows' marks."""

    @property
    def merits(self) -> Floats:
        return self.results[:, MERIT]

    @property
    def closeness(self) -> Floats:
        return self.results[:, CLOSENESS]

    def margin(self, other: Trial) -> float:
        # The best of several likelihoods leads a little by chance, even under a senseless text.
        return float((self.closeness - other.closeness).std() / len(self.rows) ** 0.5)


class LabelTrial(Trial):
    """`results` are the labels' log-probabilities."""

    @classmethod
    def of(cls, prompt: Prompt, rows: Examples, replies: Replies) -> Self:
        """The prompt as it is."""
        return cls(prompt, rows, prompt.verbalizer.read(label_scores(prompt, replies)))

    @property
    def merits(self) -> Floats:
        merits: Floats = (self.results.argmax(axis=1) == self.rows.targets).astype(float)
        return merits

    @property
    def closeness(self) -> Floats:
        return np.exp(self._right)

    def spread(self, other: Trial) -> float:
        # Two wrong labels may also count differently, as in macro-F1.
        differing = (self.results.argmax(axis=1) != other.results.argmax(axis=1)).sum()
        return float(differing**0.5 / len(self.rows))

    @property
    def _right(self) -> Floats:
        return self.results[np.arange(len(self.rows)), self.rows.targets]

    @property
    def _losses(self) -> Floats:
        return -np.maximum(self._right, _LEAST_LOGPROB)

    def _guessed(self, metric: Metric) -> float:
        prior = log_prior(self.rows.targets, self.results.shape[1])
        return replace(self, results=np.tile(prior, (len(self.rows), 1))).score(metric)


def paired(first: Trial, second: Trial) -> tuple[Trial, Trial] | None:
    """Both, on the rows that both have answered."""
    pairs = list(zip(first.rows.rows, second.rows.rows, strict=False))
    shared = next((i for i, (a, b) in enumerate(pairs) if a is not b), len(pairs))
    kept = answered(first.results[:shared], second.results[:shared])
    return (first.on(kept), second.on(kept)) if kept else None


def clear_lead(old: Trial, new: Trial, metric: Metric) -> float:
    """Of paired trials: the new one's lead in the metric, or zero if chance would explain it."""
    lead = new.score(metric) - old.score(metric)
    # Rounded, so that a replay on another machine decides alike.
    return lead if round(abs(lead) - _CLEAR * old.spread(new), 9) > 0 else 0.0


def is_refit(old: Trial, new: Trial) -> bool:
    """Whether the same replies were fitted again, on more rows."""
    before, after = ([m.unfitted() for m in trial.answerer.members] for trial in (old, new))
    return (
        before == after and old.answerer.members[0].is_calibrated and len(new.rows) > len(old.rows)
    )


def is_gain(old: Trial, new: Trial, metric: Metric) -> bool:
    """The metric decides where its difference is clear, and otherwise the loss.

    Of two results, the one that rests on more rows gets the benefit of the doubt.
    """
    if is_refit(old, new) or not (pair := paired(old, new)):
        return True
    if metric.of_labels and (lead := clear_lead(*pair, metric)):
        return lead > 0
    if old.signal != new.signal:
        return pair[1].score(metric) > pair[0].score(metric)
    doubt = len(answered(new.results)) ** -0.5 - len(answered(old.results)) ** -0.5
    needed = (1 - doubt) * pair[0].loss - pair[1].margin(pair[0])
    return bool(round(pair[1].loss - needed, 9) < 0)


def fitted(prompt: Prompt, rows: Examples, replies: Replies) -> LabelTrial:
    """The prompt with its readout or, if it has none, its calibration fitted to these rows."""
    if not (kept := answered(replies.scores)):
        return LabelTrial.of(prompt.by_words(), rows, replies)
    if not prompt.verbalizer.readout:
        calibration = fit_calibration(replies.scores[kept], rows.targets[kept])
        return LabelTrial.of(prompt.reading(calibration=calibration), rows, replies)
    logprobs = np.full(replies.scores.shape, np.nan)
    verbalizer, logprobs[kept] = fit_readout(
        prompt.verbalizer, replies[kept], rows.targets[kept], rows.groups[kept]
    )
    return LabelTrial(prompt.reading(**dict(verbalizer)), rows, logprobs)
