"""A linear model of every row's scores, learned from the candidates already paid for."""

from dataclasses import dataclass

import numpy as np

from bbt.arrays import Floats
from bbt.methods.aim import Aim
from bbt.scoring.calibration import least

# Of a candidate's change in scores, the share of variance that is not linear in z.
_NOISE = 0.1


@dataclass(frozen=True, eq=False)
class Objective:
    """An aim's loss of prepared scores, plus a penalty on z."""

    aim: Aim
    penalty: float

    def __call__(self, prepared: Floats, points: Floats) -> Floats:
        total: Floats = self.aim.loss(prepared) + self.penalty * (points**2).mean(axis=-1) / 2
        return total


class LinearScores:
    """Tracks the slope of all scores in z with a Kalman filter.

    All rows and labels were measured at the same points, so they share one covariance.
    """

    def __init__(self, dimension: int, rows: int, labels: int) -> None:
        self._shape = rows, labels
        self._slopes = np.zeros((dimension, rows * labels))
        self._covariance = np.eye(dimension)

    def observe(self, steps: Floats, changes: Floats) -> None:
        """Steps in z, (n, dimension), changed the scores by (n, rows, labels)."""
        spread = self._covariance @ steps.T
        noise = _NOISE * np.diag((steps**2).sum(axis=1) + 1e-12)
        gain = np.linalg.solve(steps @ spread + noise, spread.T).T
        self._slopes += gain @ (changes.reshape(len(steps), -1) - steps @ self._slopes)
        self._covariance -= gain @ spread.T

    def age(self, share: float) -> None:
        """Trust old slopes less, after a move away from where they were measured."""
        self._covariance += share * (np.eye(len(self._covariance)) - self._covariance)

    def best_point(self, objective: Objective, point: Floats, prepared: Floats) -> Floats:
        """Minimise the objective under the model, given the true scores at `point`."""

        def value(z: Floats) -> tuple[float, Floats]:
            scores = prepared + ((z - point) @ self._slopes).reshape(self._shape)
            gradient = self._slopes @ objective.aim.gradient(scores).ravel()
            return float(objective(scores, z)), gradient + objective.penalty * z / len(z)

        return least(value, point, options={"maxiter": 100, "gtol": 1e-8})
