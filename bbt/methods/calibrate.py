"""`calibrate`: leaves the prompt's text alone and fits how its scores are read."""

from typing import ClassVar

import numpy as np

from bbt.methods.base import Method, Search
from bbt.prompts.prompt import Prompt
from bbt.scoring.calibration import fit_calibration

# A scale and a bias for each label are well settled by this many rows.
_ENOUGH_ROWS = 512


class Calibrate(Method):
    open_ended: ClassVar[bool] = False

    def least_calls(self) -> tuple[int, int]:
        return 1, 0

    def wanted_rows(self, queries: int) -> int:
        return min(queries, _ENOUGH_ROWS)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        scores = search.evaluator.scores(prompt, search.train.rows)
        return prompt.calibrated(fit_calibration(scores, search.train.targets))
