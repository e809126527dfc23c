"""`compose`: a label follows by rule from the answers to simpler prompts.

After PTR (Han et al. 2022, arXiv:2105.11259), with fitted readings in the place of fine-tuning.
"""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from bbt.data.cells import cell_text
from bbt.data.examples import Examples
from bbt.errors import InputError
from bbt.methods.base import Method, Search
from bbt.methods.ensemble import pooled
from bbt.prompts.ensemble import MOST_MEMBERS, Answerer, Ensemble
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import Label, Verbalizer
from bbt.scoring.evaluator import answered
from bbt.scoring.examiner import Exam
from bbt.service.protocol import Backend
from bbt.storage import Record
from bbt.text import fold

_FEWEST_ROWS = 8


class Part(Record):
    """`answers` lists, for each word that the template may get, the labels that imply it."""

    template: str
    answers: dict[str, tuple[Label, ...]] = Field(min_length=2)
    instruction: str = ""

    def rule(self, labels: tuple[Label, ...]) -> tuple[int, ...]:
        given = [
            (fold(cell_text(one)), i) for i, own in enumerate(self.answers.values()) for one in own
        ]
        names = [fold(cell_text(label)) for label in labels]
        if sorted(name for name, _ in given) != sorted(names) or not all(self.answers.values()):
            raise InputError(
                f"In compose.parts, the answers to {self.template!r} must each have a label, and "
                f"name each of these once: {', '.join(map(repr, labels[:20]))}."
            )
        return tuple(map(dict(given).__getitem__, names))

    def prompt(self, whole: Prompt) -> Prompt:
        template, own = Template(self.template), whole.unfitted().verbalizer
        if {*template.columns} - {*whole.columns}:
            raise InputError(
                f"compose.parts holds {self.template!r}, but may name only the columns that the "
                f"run's template names: {', '.join(whole.columns)}."
            )
        words = tuple(self.answers)
        reader = Verbalizer(
            labels=words, words=tuple(zip(words)), from_text=own.from_text, readout=own.readout
        )
        return Prompt(template, reader, self.instruction, rewriter=whole.rewriter)


class Compose(Method):
    growth: ClassVar[Literal["repeats"]] = "repeats"
    ends_chain: ClassVar[bool] = True

    parts: tuple[Part, ...] = Field((), max_length=MOST_MEMBERS)
    rows: int = Field(3000, ge=8, le=10_000)

    @property
    def makes(self) -> Features:
        return {Feature.ENSEMBLE, Feature.CALIBRATION}

    @property
    def queries_a_row(self) -> int:
        return len(self.parts)

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if len(self.parts) < 2:
            raise InputError("compose needs two or more [[compose.parts]] in a --config file.")
        labels, seen = prompt.verbalizer.labels, dict[tuple[int, ...], Label]()
        for label, *answers in zip(labels, *self._unfitted(prompt).rule, strict=True):
            if (other := seen.setdefault(tuple(answers), label)) is not label:
                raise InputError(f"No part of compose tells {other!r} from {label!r}.")
        return prompt

    def largest(self, prompt: Prompt, train: Examples) -> Answerer:
        return self._unfitted(prompt)

    def wanted_rows(self, queries: int) -> int:
        return self.rows

    def least_queries(self, train: int, selection: int) -> int:
        return len(self.parts) * min(_FEWEST_ROWS, train + selection)

    def most_queries(self, train: int, selection: int) -> int:
        return len(self.parts) * min(self.rows, train + selection)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        whole, examiner = self._unfitted(prompt), search.board.examiner
        rows = (search.selection + search.train).first(self.rows)

        def exams(depth: int) -> list[Exam]:
            some = rows.first(depth)
            pairs = zip(whole.members, whole.rule, strict=True)
            return [
                (one, replace(some, targets=np.take(rule, some.targets))) for one, rule in pairs
            ]

        asked = exams(depth := search.deepest(len(rows), exams, examiner))
        if not (depth and answered(*(scores := examiner.scores(asked)))):
            return whole
        trials = [
            examiner.trial(*exam, own, fits=True) for exam, own in zip(asked, scores, strict=True)
        ]
        return search.board.note(
            pooled(trials, rows.first(depth), whole.verbalizer, "weighted", whole.rule)
        )

    def _unfitted(self, prompt: Prompt) -> Ensemble:
        reader = prompt.verbalizer.but(calibration=None, tilt=None, readout=None)
        members = tuple(part.prompt(prompt) for part in self.parts)
        rule = tuple(part.rule(reader.labels) for part in self.parts)
        return Ensemble(members, (1 / len(members),) * len(members), "weighted", reader, rule)
