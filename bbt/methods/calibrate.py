"""`calibrate`: leaves the prompt's text alone and fits how its scores are read."""

from typing import ClassVar, Literal

import numpy as np

from bbt.arrays import Floats
from bbt.data.examples import Examples
from bbt.methods.base import Method, Search
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.scoring.calibration import fit_calibration
from bbt.scoring.evaluator import answered

# A scale and a bias for each label are well settled by this many rows.
_ENOUGH_ROWS = 512
# The mean of fewer rows is too noisy to stand for an input that favours no label.
FEW_ROWS = 12
_CONTENT_FREE = ("N/A", "[MASK]", "")
BLANK_ROWS = 20
_BLANKS_COUNT_AS = 4


class Calibrate(Method):
    """`by` says what a neutral input scores: the labelled rows' mean; inputs without content
    (Zhao et al. 2021, arXiv:2102.09690); or the rows' words at random (Fei et al. 2023).
    """

    growth: ClassVar[Literal["none"]] = "none"
    share: ClassVar[int] = 1

    by: Literal["auto", "rows", "contextual", "domain"] = "auto"

    @property
    def makes(self) -> Features:
        return {Feature.CALIBRATION}

    def least_queries(self, train: int, selection: int) -> int:
        return train + {"contextual": len(_CONTENT_FREE), "domain": BLANK_ROWS}.get(self.by, 0)

    def most_queries(self, train: int, selection: int) -> int:
        few = self.by == "auto" and train < FEW_ROWS
        return self.least_queries(train, selection) + BLANK_ROWS * few

    def wanted_rows(self, queries: int) -> int:
        return min(queries, _ENOUGH_ROWS)

    def selection_rows(self, wanted_rows: int) -> int:
        return 0

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        # A readout is calibrated on rows left out, which these would not be.
        if prompt.verbalizer.readout:
            return prompt
        scores = search.evaluator.scores(prompt, search.train.rows)
        return self.fit(prompt, search.train, search, rng, scores)

    def fit(
        self,
        prompt: Prompt,
        rows: Examples,
        search: Search,
        rng: np.random.Generator,
        scores: Floats,
    ) -> Prompt:
        if not (kept := answered(scores)):
            return prompt
        middle = self._neutral(prompt, rows, search, rng)
        if middle is not None and self.by == "auto":
            middle = np.vstack([scores[kept], *[middle] * _BLANKS_COUNT_AS]).mean(axis=0)
        return prompt.reading(calibration=fit_calibration(scores[kept], rows.targets[kept], middle))

    def _neutral(
        self, prompt: Prompt, rows: Examples, search: Search, rng: np.random.Generator
    ) -> Floats | None:
        if self.by == "rows" or (self.by == "auto" and len(rows) >= FEW_ROWS):
            return None
        blanks: Inputs = [dict.fromkeys(prompt.columns, text) for text in _CONTENT_FREE]
        jumbled = _jumbled(rows, rng)
        if self.by != "contextual" and search.affords_scoring(prompt, jumbled):
            blanks = jumbled
        if not search.affords_scoring(prompt, blanks):
            return None
        scores = search.evaluator.scores(prompt, blanks)
        return scores[kept].mean(axis=0) if (kept := answered(scores)) else None


def _jumbled(rows: Examples, rng: np.random.Generator) -> Inputs:
    """Rows of the usual length, made of each column's words at random."""
    words = {name: " ".join(row[name] for row in rows.rows).split() for name in rows.rows[0]}

    def drawn(own: list[str]) -> str:
        count = len(own) // len(rows) or min(1, len(own))
        return " ".join(own[i] for i in rng.integers(max(1, len(own)), size=count))

    return [{name: drawn(own) for name, own in words.items()} for _ in range(BLANK_ROWS)]
