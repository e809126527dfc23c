"""`calibrate`: leaves the prompt's text alone and fits how its scores are read."""

from typing import ClassVar, Literal

import numpy as np

from bbt.methods.base import Method, Search
from bbt.prompts.prompt import Prompt
from bbt.scoring.calibration import fit_calibration
from bbt.scoring.evaluator import answered

# A scale and a bias for each label are well settled by this many rows.
_ENOUGH_ROWS = 512


class Calibrate(Method):
    growth: ClassVar[Literal["none"]] = "none"

    def least_queries(self, train: int, selection: int) -> int:
        return train

    def most_queries(self, train: int, selection: int) -> int:
        return train

    def wanted_rows(self, queries: int) -> int:
        return min(queries, _ENOUGH_ROWS)

    def selection_rows(self, wanted_rows: int) -> int:
        return 0

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        scores = search.evaluator.scores(prompt, search.train.rows)
        if not (rows := answered(scores)):
            return prompt
        return prompt.calibrated(fit_calibration(scores[rows], search.train.targets[rows]))
