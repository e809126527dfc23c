"""Carries out a plan: the stages, then the verdict, then the files."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from bbt.methods import make_method
from bbt.methods.base import Search
from bbt.prompts.file import ModelName, Origin, prompt_digest, save_prompt
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Calibration
from bbt.runs.folder import JOURNAL_FILE, RESULT_FILE, Manifest, RunFolder
from bbt.runs.options import Options
from bbt.runs.result import Bill, Progress, Result, RowCounts, Scored, Seconds
from bbt.runs.task import Task
from bbt.scoring.evaluator import Evaluator
from bbt.scoring.metrics import find_metric
from bbt.scoring.verdict import Difference, compare
from bbt.service.gateway import Gateway
from bbt.service.journal import Journal
from bbt.service.protocol import Backend
from bbt.storage import digest, write_document

log = logging.getLogger(__name__)


class Execution:
    """A resume runs all of this again, and the journal answers what it already holds."""

    def __init__(self, folder: RunFolder, manifest: Manifest, task: Task, options: Options) -> None:
        self._folder, self._manifest, self._task, self._options = folder, manifest, task, options
        self._metric = find_metric(options.metric)
        model = ModelName(name=manifest.facts.name, revision=manifest.facts.revision)
        self._origin = Origin(model=model, label=task.label, metric=options.metric)
        self._stage = ""

    def run(self, backend: Backend, on_progress: Callable[[Progress], None] | None) -> Result:
        plan, caps = self._manifest.plan, self._manifest.caps
        total = sum(s.queries for s in plan.stages) + plan.holdout_rows * (1 + bool(plan.stages))

        def on_queries(queries: int) -> None:
            if on_progress:
                on_progress(Progress(self._stage, queries, total))

        with closing(Journal(self._folder.path / JOURNAL_FILE)) as journal:
            gateway = Gateway(backend, journal=journal, caps=caps, on_queries=on_queries)
            winner = self._search(gateway)
            before, after, difference = self._judge(winner, Evaluator(gateway))
            seconds = journal.seconds
        if gateway.cut:
            log.warning("%d rows were cut to fit the model's context.", len(gateway.cut))
        result = Result(
            model=backend.facts.name,
            engine=backend.facts.engine,
            metric=self._options.metric,
            methods=tuple(stage.method for stage in plan.stages),
            labels=winner.verbalizer.labels,
            verdict=difference.verdict,
            baseline=Scored.of(self._task.baseline, before),
            best=Scored.of(winner, after),
            difference=difference,
            looks=len(self._manifest.looks),
            rows=RowCounts(
                train=max((stage.train_rows for stage in plan.stages), default=0),
                selection=max((stage.selection_rows for stage in plan.stages), default=0),
                holdout=plan.holdout_rows,
                cut=len(gateway.cut),
            ),
            usage=Bill.of(gateway.spent, caps),
            seconds=Seconds(search=round(seconds, 3)),
        )
        kept = self._task.baseline if result.verdict == "worse" else winner
        save_prompt(self._folder.path, kept, self._origin)
        write_document(self._folder.path / RESULT_FILE, result)
        self._record(finished=True)
        return result

    def _search(self, gateway: Gateway) -> Prompt:
        prompt, examples, split = self._task.baseline, self._task.examples, self._manifest.split
        for index, stage in enumerate(self._manifest.plan.stages):
            self._stage = stage.method
            method = make_method(stage.method, self._options.settings)
            search = Search(
                gateway,
                examples.take(split.train[: stage.train_rows]),
                examples.take(split.selection[: stage.selection_rows]),
                metric=self._metric,
                facts=self._manifest.facts,
                queries=stage.queries,
                stage=index,
            )
            rng = np.random.default_rng([self._options.seed, index + 1])
            prompt = method.run(method.start(prompt, gateway.backend), search, rng)
            path = [earlier.model_dump() for earlier in self._manifest.plan.stages[: index + 1]]
            prompt = _as_first_found(prompt, gateway, digest(path))
        return prompt

    def _judge(
        self, winner: Prompt, evaluator: Evaluator
    ) -> tuple[float | None, float | None, Difference]:
        """The baseline's and the winner's scores on the held-out rows, and their difference."""
        manifest, baseline = self._manifest, self._task.baseline
        rows = list(manifest.split.holdout[: manifest.plan.holdout_rows])
        held = self._task.examples.take(rows)
        if not len(held):
            return None, None, Difference()
        self._stage = "verdict"
        if (name := prompt_digest(winner, self._origin)) not in manifest.looks:
            self._record(looks=(*manifest.looks, name))
        old, new = (evaluator.logprobs(prompt, held.rows) for prompt in (baseline, winner))
        difference = compare(
            self._metric,
            old,
            new,
            held.targets,
            groups=self._task.groups[rows],
            look=len(self._manifest.looks),
        )
        before, after = (self._metric.score(logprobs, held.targets) for logprobs in (old, new))
        return before, after, difference

    def _record(self, **changes: object) -> None:
        self._manifest = self._manifest.model_copy(update=changes)
        self._folder.write(self._manifest)


def _as_first_found(prompt: Prompt, gateway: Gateway, key: str) -> Prompt:
    """A replay that rounds differently must not make a stage's winner a new prompt to pay for."""
    if soft := prompt.soft:
        offsets = gateway.checkpoint(f"{key}/offsets", soft.offsets)
        prompt = replace(prompt, soft=replace(soft, offsets=offsets))
    if fitted := prompt.verbalizer.calibration:
        numbers = gateway.checkpoint(f"{key}/calibration", np.array([fitted.scale, *fitted.bias]))
        scale, *bias = numbers.tolist()
        prompt = prompt.calibrated(Calibration(scale=scale, bias=tuple(bias)))
    return prompt
