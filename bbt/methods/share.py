"""`share`: one soft prompt for this task and others, tuned on the mean of their losses."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, InstanceOf, PlainSerializer

from bbt.arrays import Floats
from bbt.data.examples import Examples, find_labels, read_examples
from bbt.data.read import read_table
from bbt.data.split import link, split_rows, text_keys
from bbt.data.words import choose_words
from bbt.errors import InputError
from bbt.methods.aim import Aim, TaskAim
from bbt.methods.base import Search
from bbt.methods.settings import one_or_many
from bbt.methods.soft import Soft
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Population
from bbt.prompts.template import Template
from bbt.scoring.trial import Trial
from bbt.service.protocol import Backend
from bbt.storage import Record, digest, split_commas

log = logging.getLogger(__name__)


class _Given(Record):
    data: Any
    template: str = "{text}\nLabel: {answer}."
    instruction: str = ""
    label: str = "label"
    label_words: dict[Any, tuple[str, ...] | str] | None = None


@dataclass(frozen=True)
class _Other:
    prompt: Prompt
    train: Examples
    selection: Examples


def _read_task(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike | Mapping):
        return value
    given = _Given.model_validate(value if isinstance(value, Mapping) else {"data": value})
    table, template = read_table(given.data, [given.label]), Template(given.template)
    labels = find_labels(table, column := table.find(given.label, "Name it as `label`."))
    rows, rng = read_examples(table, template.columns, column, labels), np.random.default_rng(0)
    split = split_rows(rows.targets, link(text_keys(rows)), labels, rng, holdout=0.0, shots=None)
    prompt = Prompt(template, choose_words(labels, (), given.label_words or {}), given.instruction)
    return _Other(prompt, rows.take(split.train), rows.take(split.selection))


def _task_digest(task: _Other) -> str:
    rows = task.train + task.selection
    return digest(repr(task.prompt), rows.rows, rows.targets.tolist())


_Task = Annotated[InstanceOf[_Other], BeforeValidator(_read_task), PlainSerializer(_task_digest)]


class Share(Soft):
    # Other tasks' rows may be longer than those that the plan has sized, so it watches its tokens.
    growth: ClassVar[Literal["repeats"]] = "repeats"

    tasks: Annotated[
        tuple[_Task, ...], BeforeValidator(one_or_many), BeforeValidator(split_commas)
    ] = ()

    def for_text(self) -> None:
        return None

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if not self.tasks:
            raise InputError("share needs other tasks: --set share.tasks=FILE,FILE.")
        return super().start(prompt, backend)

    def least_queries(self, train: int, selection: int) -> int:
        return (1 + len(self.tasks)) * super().least_queries(train, selection)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        def part(rows: Examples, like: Examples) -> Examples:
            kept = [i for i, row in enumerate(rows.rows) if not search.is_held_out(*row.values())]
            return rows.take(kept[: len(like)])

        aims = [self.aim(prompt, search)]
        for task in self.tasks:
            other = replace(task.prompt, soft=prompt.soft)
            rows = part(task.train, search.train), part(task.selection, search.selection)
            if all(map(len, rows)):
                aims.append(self.aim(other, search.aside(other, *rows)))
        for aim in aims:
            search.pace(aim.prompt, aim.search.train.rows)
        joint = _JointAim(aims)
        if search.queries_left < joint.queries(1, 1):
            log.warning("The other tasks' rows leave share too few tokens, so nothing is tuned.")
            return prompt
        return self.walk(joint, prompt, search, rng)


@dataclass(frozen=True)
class _JointAim(Aim):
    """All tasks' scores stand in one column. The first task is the run's own."""

    aims: Sequence[TaskAim]

    def queries(self, train: int, selection: int) -> int:
        return sum(aim.queries(train, selection) for aim in self.aims)

    def scores(self, soft: Population) -> Floats:
        return self._joined([aim.scores(soft) for aim in self.aims])

    def start(self) -> Floats:
        return self._joined([aim.start() for aim in self.aims])

    def prepared(self, scores: Floats) -> Floats:
        return self._joined([aim.prepared(own) for aim, own in self._parted(scores)])

    def loss(self, prepared: Floats) -> Floats:
        return np.asarray(np.mean([aim.loss(own) for aim, own in self._parted(prepared)], axis=0))

    def gradient(self, prepared: Floats) -> Floats:
        slopes = [aim.gradient(own) for aim, own in self._parted(prepared)]
        return self._joined(slopes) / len(slopes)

    def check(self, soft: Population, scores: Floats) -> tuple[float, Trial]:
        checks = [aim.check(soft, own) for aim, own in self._parted(scores)]
        return float(np.mean([loss for loss, _ in checks])), checks[0][1]

    @cached_property
    def _shapes(self) -> list[tuple[int, int]]:
        return [(len(aim.search.train), len(aim.prompt.verbalizer.labels)) for aim in self.aims]

    @staticmethod
    def _joined(parts: list[Floats]) -> Floats:
        return np.concatenate([own.reshape(*own.shape[:-2], -1, 1) for own in parts], axis=-2)

    def _parted(self, scores: Floats) -> list[tuple[TaskAim, Floats]]:
        parts = np.split(scores, np.cumsum(np.prod(self._shapes, axis=1))[:-1], axis=-2)
        return [
            (aim, own.reshape(*own.shape[:-2], *shape))
            for aim, own, shape in zip(self.aims, parts, self._shapes, strict=True)
        ]
