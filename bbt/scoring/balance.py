"""Fits a finished prompt to the classes' true shares, and its choice of label to the metric."""

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.ensemble import Answerer, Ensemble
from bbt.prompts.prompt import Prompt
from bbt.scoring.calibration import log_prior
from bbt.scoring.evaluator import answered
from bbt.scoring.metrics import Metric
from bbt.scoring.trial import Trial

# How far a tilt undoes the classes' shares. The first of equals wins.
_STRENGTHS = (0.5, 0.25, 0.75, 0.0, 1.0)


def balanced(
    answerer: Prompt | Ensemble, trial: Trial | None, shares: Floats, metric: Metric
) -> Answerer:
    """`shares` are logarithms. They differ from those of the trial's rows under `--shots`."""
    verbalizer, strength = answerer.verbalizer, _STRENGTHS[0]
    if not (calibration := verbalizer.calibration):
        return answerer
    if trial and (kept := answered(trial.results)):
        targets = trial.rows.targets[kept]
        shift = shares - log_prior(targets, len(shares))
        calibration = calibration.shifted(shift)
        logits, weights = trial.results[kept] + shift, np.exp(shift[targets])

        def score(strength: float) -> float:
            tallies = metric.tally(logits - strength * shares, targets)
            return round(float(metric.finish(np.average(tallies, 0, weights))), 9)

        strength = max(_STRENGTHS, key=score)
    tilted = metric.weighs_classes and np.ptp(shares) > 0
    tilt = tuple((-strength * shares).tolist()) if tilted else None
    return answerer.reading(calibration=calibration, tilt=tilt)
