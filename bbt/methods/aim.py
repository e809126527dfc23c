"""What a soft search for labels measures. Scores are (..., training rows, labels)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

from bbt.arrays import Floats
from bbt.methods.base import Search
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Population
from bbt.scoring.calibration import centre, fit_calibration, log_prior, temper
from bbt.scoring.losses import cross_entropy, cross_entropy_gradient
from bbt.scoring.trial import LabelTrial, Trial


class Aim(ABC):
    @abstractmethod
    def queries(self, train: int, selection: int) -> int:
        """Of this many calls on the training and selection rows."""

    @abstractmethod
    def scores(self, soft: Population) -> Floats: ...

    @abstractmethod
    def start(self) -> Floats: ...

    @abstractmethod
    def prepared(self, scores: Floats) -> Floats:
        """Without what a fit can mend afterwards. It is linear, so it also takes differences."""

    @abstractmethod
    def loss(self, prepared: Floats) -> Floats: ...

    @abstractmethod
    def gradient(self, prepared: Floats) -> Floats: ...

    @abstractmethod
    def check(self, soft: Population, scores: Floats) -> tuple[float, Trial]:
        """The selection loss and trial of one member, which had these training scores."""


@dataclass(frozen=True)
class TaskAim(Aim):
    """Cross-entropy of scores that are softened by `sharpness`. If it `calibrates`, no query is
    spent on learning a bias.
    """

    prompt: Prompt
    search: Search
    sharpness: float
    calibrates: bool

    def queries(self, train: int, selection: int) -> int:
        return self.search.queries(train, selection)

    def scores(self, soft: Population) -> Floats:
        return self.search.evaluator.population(self.prompt, soft, self.search.train.rows)

    def start(self) -> Floats:
        return self.search.evaluator.scores(self.prompt, self.search.train.rows)

    def prepared(self, scores: Floats) -> Floats:
        return centre(scores) if self.calibrates else scores

    def loss(self, prepared: Floats) -> Floats:
        return cross_entropy(self._logits(prepared), self.search.train.targets)

    def gradient(self, prepared: Floats) -> Floats:
        targets = self.search.train.targets
        return self.sharpness * cross_entropy_gradient(self._logits(prepared), targets)

    def check(self, soft: Population, scores: Floats) -> tuple[float, Trial]:
        train, selection = self.search.train, self.search.selection
        found = self.search.evaluator.population(self.prompt, soft, selection.rows)[0]
        prompt, logits = replace(self.prompt, soft=soft.member(0)), found
        if self.calibrates:
            # The search has fitted the training rows, so they overstate how sure it can be.
            fitted = fit_calibration(scores, train.targets)
            calibration = temper(fitted, self._prior, found, selection.targets)
            prompt, logits = prompt.reading(calibration=calibration), calibration.apply(found)
        loss = float(cross_entropy(logits, selection.targets))
        return loss, LabelTrial(prompt, selection, prompt.verbalizer.read(found))

    @cached_property
    def _prior(self) -> Floats:
        return log_prior(self.search.train.targets, len(self.prompt.verbalizer.labels))

    def _logits(self, prepared: Floats) -> Floats:
        return self.sharpness * prepared + self._prior * self.calibrates
