"""How a race ends: a label prompt is fitted, and a free-text prompt must write its answers."""

from dataclasses import replace

from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.race import Race, Racing
from bbt.prompts.prompt import Prompt
from bbt.scoring.text_metrics import CLOSENESS
from bbt.scoring.trial import Trial, clear_lead, is_gain, paired

_CALIBRATION_ROWS = 128
# Of a stage that is steered by likelihood: the most rows that it writes for, and their share.
FINAL_ROWS, _FINAL_SHARE = 48, 0.2


def open_race(method: Racing, search: Search, prompt: Prompt) -> Race:
    if not prompt.writes:
        return LabelRace(method, search, prompt)
    return TextRace(method, search, prompt)


class LabelRace(Race):
    """If the first prompt is calibrated or has a readout, or with `fits`, each is judged as it
    would be once fitted so, and the winner is fitted.
    """

    def __init__(
        self, method: Racing, search: Search, prompt: Prompt, *, fits: bool = False
    ) -> None:
        fits = fits or prompt.is_calibrated or bool(prompt.verbalizer.readout)
        super().__init__(method, search, prompt, search.board.examiner, fits=fits)

    def winner(self) -> Prompt:
        leader, first, board = self.leader, self.entrants[0], self._search.board
        reader = self._first.verbalizer
        wanted = len(self.rows) if reader.readout else _CALIBRATION_ROWS * self.fits
        left = self._search.queries_left
        depth = self.extend([leader], min(max(0, wanted - len(leader.scores)), left))
        self._rank()
        if not board.trial(self._first) and self.fits == bool(reader.calibration):
            board.note(replace(self.trial(first, len(first.scores)), answerer=self._first))
        # What it came with may have been fitted on more rows than the race has seen.
        settled = reader.calibration and (reader.readout or depth < _CALIBRATION_ROWS // 2)
        if leader is first and (settled or not self.fits):
            return self._first
        held, trial = board.trial(self._first), self.trial(leader, depth)
        outgrown = reader.readout and held and len(held.rows) > depth
        if held and outgrown and not is_gain(held, trial, self._search.metric):
            return self._first
        return board.note(trial).members[0]


class TextRace(Race):
    """Runs on likelihood where that is on offer and suits the metric, else on written answers."""

    def __init__(self, method: Racing, search: Search, prompt: Prompt) -> None:
        board = search.board
        wanted = method.by == "likelihood" or (method.by == "both" and board.trusts_likelihood)
        likelihood = board.likelihood if wanted else None
        super().__init__(method, search, prompt, likelihood or board.examiner)
        if likelihood:
            most = final_queries(search, len(self.rows))
            search.held_back = min(most, int(_FINAL_SHARE * search.queries_left))

    def winner(self) -> Prompt:
        search, first = self._search, self.entrants[0]
        self._rank()
        finalists = dict.fromkeys([first, self.leader])
        trials = [self.trial(entrant, len(entrant.scores)) for entrant in finalists]
        trials[0] = replace(trials[0], answerer=self._first)
        if self._examiner is search.board.likelihood:
            return final(search, trials)
        return [search.board.note(trial) for trial in trials][-1].members[0]


def final_queries(search: Search, rows: int) -> int:
    return (
        2 * min(FINAL_ROWS, rows) * search.board.examiner.queries_a_row(search.incumbent.members[0])
    )


def final(search: Search, trials: list[Trial]) -> Prompt:
    """The last of these trials by likelihood wins, unless the first writes clearly better."""
    board, prompts = search.board, [trial.answerer.members[0] for trial in trials]
    search.held_back = 0

    def exams(depth: int) -> list[tuple[Prompt, Examples]]:
        return [(prompt, trials[0].rows.first(depth)) for prompt in prompts]

    most = min(FINAL_ROWS, *(len(trial.rows) for trial in trials))
    if not (depth := search.deepest(most, exams, board.examiner)):
        return prompts[-1]
    written = []
    for trial, marks in zip(trials, board.examiner.scores(exams(depth)), strict=True):
        marks[:, CLOSENESS] = trial.closeness[:depth]
        written.append(replace(trial, rows=trial.rows.first(depth), results=marks))
        board.note(written[-1])
    pair = paired(written[0], written[-1])
    return prompts[0 if pair and clear_lead(*pair, search.metric) < 0 else -1]
