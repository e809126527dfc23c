"""`reflect`: a model reads a prompt's mistakes and rewrites its instruction.

Parents come from the Pareto front over rows, as in GEPA (Agrawal et al. 2025, arXiv:2507.19457).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from bbt.arrays import Floats
from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.instructing import TRIES, Brief, Instructing, Writer
from bbt.methods.proposals import EXAMPLE_LENGTH, longest_examples, shown_input, task_line
from bbt.methods.race import Entrant, Race, field_size, least_queries
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Rendered
from bbt.scoring.examiner import Case
from bbt.service.protocol import GenerateRequest

_FEWEST_ROWS, _WORTHWHILE_ROUNDS = 8, 4
_PAIRS, _UNSURE = 3, 2
_FEEDBACK_LENGTH = 400
# A right answer whose closeness is lower than this was a near miss.
_SURE = 0.8


class Reflect(Instructing):
    share: ClassVar[int] = 15

    rounds: int = Field(6, ge=1, le=100)
    children: int = Field(3, ge=1, le=50)
    batch: int = Field(24, ge=2, le=1000)

    @property
    def needs_proposer(self) -> bool:
        return True

    def least_queries(self, train: int, selection: int) -> int:
        return 2 * (min(self.batch, _FEWEST_ROWS) + TRIES + least_queries(1))

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return min(_WORTHWHILE_ROUNDS * self._round, self.most_queries(train, selection))

    def most_queries(self, train: int, selection: int) -> int:
        heat = self.race_queries(self.children, min(self.rows // 2, train + selection))
        each = min(self.batch, train) + TRIES * self.children + heat
        return max(self.least_queries(0, 0), self.rounds * each)

    def writing(self, prompt: Prompt, train: Examples, queries: int) -> tuple[GenerateRequest, int]:
        filler = "word " * (_FEEDBACK_LENGTH // 5) * prompt.writes
        solved = longest_examples(prompt, train, self.examples + _UNSURE)
        cases = [Case(row, right, filler or right, 0, 0, filler) for row, right in solved]
        text, _ = brief(self.largest(prompt, train), cases, len(cases))
        count = TRIES * self.children * self._rounds(queries)
        return GenerateRequest((text,), self.room(prompt)), count

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        race, writer = open_race(self, search, prompt), Writer(self, prompt, search, rng)
        parents = [race.leader]
        for rounds_left in range(self._rounds(search.queries_left), 0, -1):
            keep = search.queries_left - search.queries_left // rounds_left
            parent = _drawn_parent(race, parents, rng)
            cases = self._cases(race, parent, search, (search.queries_left - keep) // 3, rng)
            if all(case.merit == 1 and case.closeness >= _SURE for case in cases):
                continue
            left = search.queries_left - keep
            count = min(max(1, field_size(left, self.children)), left // TRIES)

            def asked(_: int, of: Prompt = parent.prompt, cases: list[Case] = cases) -> Brief:
                return brief(of, [cases[i] for i in rng.permutation(len(cases))], self.examples)

            children = (replace(prompt, instruction=text) for text in writer.write(count, asked))
            defended = self.is_short(race.leader.prompt.instruction)
            race.heat(race.enter(children), search.queries_left - keep, defended=defended)
            parents += [entrant for entrant in race.standings[:2] if entrant not in parents]
        return race.winner()

    @property
    def _round(self) -> int:
        return self.batch + TRIES * self.children + least_queries(self.children, 16)

    def _rounds(self, queries: int) -> int:
        return min(self.rounds, max(1, queries // self._round))

    def _cases(
        self, race: Race, parent: Entrant, search: Search, queries: int, rng: np.random.Generator
    ) -> list[Case]:
        """On training rows, since a race begins with the selection rows."""
        prompt, examiner = parent.prompt, search.board.examiner
        if race.fits:
            depth = max(len(parent.scores), race.extend([parent], queries))
            prompt = race.trial(parent, depth).answerer.members[0]
        rows = search.train.take(rng.permutation(len(search.train))[: self.batch].tolist())
        most = min(len(rows), queries // examiner.queries_a_row(prompt))
        depth = search.deepest(most, lambda count: [(prompt, rows.first(count))], examiner)
        return examiner.cases(prompt, rows.first(depth)) if depth else []


def _drawn_parent(race: Race, parents: list[Entrant], rng: np.random.Generator) -> Entrant:
    seen = [parent for parent in parents if len(parent.scores)]
    if len(seen) < 2:
        return race.leader
    depth = min(len(parent.scores) for parent in seen)
    wins = front(np.array([race.used(parent, depth).closeness for parent in seen]))
    return seen[rng.choice(len(seen), p=wins / wins.sum())] if wins.any() else race.leader


def front(closeness: Floats) -> Floats:
    """From (prompts, rows): the rows on which each is best, or zero if another is never worse."""
    # Rounded, so that rounding in the model makes no winner.
    scores = np.nan_to_num(closeness).round(2)
    gaps = scores[:, None] - scores[None]
    dominated = np.any((gaps.max(axis=2) <= 0) & (gaps.min(axis=2) < 0), axis=1)
    wins: Floats = (scores == scores.max(axis=0)).sum(axis=1) * ~dominated * 1.0
    return wins


def brief(prompt: Prompt, cases: Sequence[Case], most: int) -> Brief:
    """The worst mistakes, the labels that were confused, and the right answers that were unsure."""
    wrong = sorted((case for case in cases if case.merit < 1), key=lambda case: case.merit)
    unsure = [case for case in cases if case.merit == 1 and case.closeness < _SURE]
    unsure = sorted(unsure, key=lambda case: round(case.closeness, 6))[:_UNSURE]
    parts = [f"{task_line(prompt)}A model was given this instruction:\n", prompt.instruction, ""]
    parts[1] = parts[1] or "(none)"
    for title, shown in (
        ("It got these wrong.", wrong[:most]),
        ("It was unsure of these.", unsure),
    ):
        parts[-1] += f"\n\n{title}" * bool(shown)
        for case in shown:
            parts[-1] += "\n"
            for name, text in _fields(case).items():
                # In a field's place, so that a short context cuts it.
                parts[-1:] = [f"{parts[-1]}\n{name}: ", text, ""]
    pairs = Counter((case.given, case.right) for case in wrong if not prompt.writes)
    for (given, right), count in pairs.most_common(_PAIRS):
        parts[-1] += f"\n\nIt said {given} for {right} {count} times." * (count > 1)
    parts[-1] += (
        "\n\nWrite a better instruction, which states the rules that would have prevented these "
        "mistakes. Be brief, quote no input, and reply with the instruction alone.\nInstruction: "
    )
    return Rendered("", tuple(parts)), [(case.row, case.right) for case in (*wrong, *unsure)]


def _fields(case: Case) -> dict[str, str]:
    fields = {
        "Input": shown_input(case.row),
        "Its answer": case.given[:EXAMPLE_LENGTH] * (case.merit < 1),
        "Right answer": case.right[:EXAMPLE_LENGTH],
        "Feedback": case.feedback[:_FEEDBACK_LENGTH],
    }
    return {name: text for name, text in fields.items() if text}
