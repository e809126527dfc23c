"""What the stages of one run hand on to each other."""

from collections.abc import Sequence

from bbt.lists import by_turns
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.scoring.evaluator import Evaluator
from bbt.scoring.trial import Trial
from bbt.service.gateway import Gateway


class Board:
    """The replies so far, how each stage's result did, and the prompts that came close."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self.evaluator = gateway, Evaluator(gateway)
        self._trials: list[Trial] = []
        self._standings: list[Sequence[Prompt]] = []

    def note(self, trial: Trial) -> Answerer:
        """Returns the trial's answerer."""
        self._trials.append(trial)
        return trial.answerer

    def trial(self, answerer: Answerer) -> Trial | None:
        """The one on the most rows."""
        own = (trial for trial in self._trials if trial.answerer is answerer)
        return max(own, key=lambda trial: len(trial.rows), default=None)

    def rank(self, prompts: Sequence[Prompt]) -> None:
        self._standings.insert(0, prompts)

    @property
    def shortlist(self) -> list[Prompt]:
        return by_turns(*self._standings)
