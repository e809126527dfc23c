"""How a prompt did on rows that it was not fitted to."""

from dataclasses import dataclass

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

# One confident mistake must not outweigh many rows.
_LEAST_LOGPROB = -7.0
# Standard errors. A smaller difference in the metric says less than the log loss does.
_CLEAR = 1.5
# Of the errors that guessing makes.
_ERRORS_LEFT = 0.06


@dataclass(frozen=True, eq=False)
class Trial:
    """`logprobs` are NaN for a refused row. All of a run's trials begin with the same rows."""

    answerer: Answerer
    rows: Examples
    logprobs: Floats

    @classmethod
    def of(cls, prompt: Prompt, rows: Examples, replies: Replies) -> "Trial":
        """The prompt as it is."""
        return cls(prompt, rows, prompt.verbalizer.read(label_scores(prompt, replies)))

    @property
    def loss(self) -> float:
        kept = answered(self.logprobs)
        right = self.logprobs[kept, self.rows.targets[kept]]
        return -float(np.maximum(right, _LEAST_LOGPROB).mean()) if kept else np.inf

    def on(self, rows: list[int]) -> "Trial":
        return Trial(self.answerer, self.rows.take(rows), self.logprobs[rows])

    def score(self, metric: Metric) -> float:
        """Higher is better."""
        kept = answered(self.logprobs)
        score = metric.score(self.logprobs[kept], self.rows.targets[kept])
        return score if metric.higher_is_better else -score

    def is_saturated(self, metric: Metric) -> bool:
        """Whether too few errors are left for a search to tell its candidates apart."""
        if not (metric.of_labels and answered(self.logprobs)):
            return False
        prior = log_prior(self.rows.targets, self.logprobs.shape[1])
        guess = Trial(self.answerer, self.rows, np.tile(prior, (len(self.rows), 1)))
        # Where one class has most rows, few errors are no achievement.
        return 1 - self.score(metric) <= _ERRORS_LEFT * min(0.5, 1 - guess.score(metric))


def paired(first: Trial, second: Trial) -> tuple[Trial, Trial] | None:
    """Both, on the rows that both have answered."""
    pairs = list(zip(first.rows.rows, second.rows.rows, strict=False))
    shared = next((i for i, (a, b) in enumerate(pairs) if a is not b), len(pairs))
    kept = answered(first.logprobs[:shared], second.logprobs[:shared])
    return (first.on(kept), second.on(kept)) if kept else None


def is_gain(old: Trial, new: Trial, metric: Metric) -> bool:
    """The metric decides where its difference is clear, and otherwise the log loss.

    Of two results, the one that rests on more rows gets the benefit of the doubt.
    """
    before, after = ([m.unfitted() for m in trial.answerer.members] for trial in (old, new))
    refitted = before == after and old.answerer.verbalizer.calibration is not None
    if (refitted and len(new.rows) > len(old.rows)) or not (pair := paired(old, new)):
        return True
    rows = len(pair[0].rows)
    doubt = len(answered(new.logprobs)) ** -0.5 - len(answered(old.logprobs)) ** -0.5
    differing = (pair[0].logprobs.argmax(axis=1) != pair[1].logprobs.argmax(axis=1)).sum()
    lead = pair[1].score(metric) - pair[0].score(metric)
    # Rounded, so that a replay on another machine decides alike.
    if metric.of_labels and round(abs(lead) - _CLEAR * differing**0.5 / rows, 9) > 0:
        return lead > 0
    return bool(round(pair[1].loss - (1 - doubt) * pair[0].loss, 9) < 0)


def fitted(prompt: Prompt, rows: Examples, replies: Replies) -> Trial:
    """The prompt with its readout or, if it has none, its calibration fitted to these rows."""
    if not (kept := answered(replies.scores)):
        return Trial.of(prompt.by_words(), rows, replies)
    if not prompt.verbalizer.readout:
        calibration = fit_calibration(replies.scores[kept], rows.targets[kept])
        return Trial.of(prompt.reading(calibration=calibration), rows, replies)
    logprobs = np.full(replies.scores.shape, np.nan)
    verbalizer, logprobs[kept] = fit_readout(
        prompt.verbalizer, replies[kept], rows.targets[kept], rows.groups[kept]
    )
    return Trial(prompt.reading(**dict(verbalizer)), rows, logprobs)
