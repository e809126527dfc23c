"""Fits a finished prompt to the classes' true shares, and its choice of label to the metric."""

from dataclasses import replace

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.ensemble import Answerer
from bbt.prompts.verbalizer import Calibration
from bbt.scoring.calibration import log_prior
from bbt.scoring.evaluator import answered
from bbt.scoring.metrics import Metric
from bbt.scoring.trial import Trial

# How far a tilt undoes the classes' shares. The first of equals wins.
_STRENGTHS = (0.5, 0.25, 0.75, 0.0, 1.0)


def balanced(trial: Trial, shares: Floats, metric: Metric) -> Answerer:
    """`shares` are logarithms. They differ from those of the trial's rows under `--shots`."""
    verbalizer, kept = trial.answerer.verbalizer, answered(trial.logprobs)
    if not (kept and (calibration := verbalizer.calibration)):
        return trial.answerer
    targets = trial.rows.targets[kept]
    shift = shares - log_prior(targets, len(shares))
    calibration = Calibration(scale=calibration.scale, bias=(calibration.bias + shift).tolist())
    tilt = None
    if metric.weighs_classes and np.ptp(shares) > 0:
        logits, weights = trial.logprobs[kept] + shift, np.exp(shift[targets])

        def score(strength: float) -> float:
            tallies = metric.tally(logits - strength * shares, targets)
            return round(float(metric.finish(np.average(tallies, 0, weights))), 9)

        tilt = tuple((-max(_STRENGTHS, key=score) * shares).tolist())
    return replace(trial.answerer, verbalizer=verbalizer.but(calibration=calibration, tilt=tilt))
