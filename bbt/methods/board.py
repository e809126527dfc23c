"""What the stages of one run hand on to each other."""

from collections.abc import Sequence

from bbt.lists import by_turns
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.scoring.examiner import AnswerExaminer
from bbt.scoring.text_examiners import LikelihoodExaminer
from bbt.scoring.text_metrics import TextMetric
from bbt.scoring.trial import Trial
from bbt.service.gateway import Gateway


class Board:
    """The replies so far, how each stage's result did, and the prompts that came close.

    `likelihood` is there for free text, if the model gives it and the run may use it.
    """

    def __init__(
        self, gateway: Gateway, examiner: AnswerExaminer, likelihood: LikelihoodExaminer | None
    ) -> None:
        self.gateway, self.examiner, self.likelihood = gateway, examiner, likelihood
        self.written: list[tuple[dict[str, str], str]] = []  # rows by a model, with their answers
        self._trials: list[Trial] = []
        self._standings: list[Sequence[Prompt]] = []

    @property
    def trusts_likelihood(self) -> bool:
        metric = self.examiner.metric
        return isinstance(metric, TextMetric) and not metric.lenient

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
