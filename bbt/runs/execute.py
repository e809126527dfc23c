"""Carries out a plan: the stages, then the verdict, then the files."""

import logging
from collections.abc import Callable

from bbt.methods import make_method
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import ModelName, Origin, prompt_digest, save_prompt
from bbt.runs.folder import RESULT_FILE, Manifest, RunFolder
from bbt.runs.judge import Judgement, judge
from bbt.runs.models import Models
from bbt.runs.options import Options
from bbt.runs.result import (
    Bill,
    PerRow,
    Progress,
    Result,
    RowCounts,
    Scored,
    Seconds,
    StageResult,
    scoring_of,
)
from bbt.runs.stages import Stages
from bbt.runs.task import Task
from bbt.scoring.evaluator import Evaluator, request_for
from bbt.scoring.metrics import find_metric
from bbt.service.budget import Usage
from bbt.service.gateway import Gateway, estimate, open_gateway
from bbt.service.ledger import CapReached, Ledger
from bbt.storage import digest, write_document

log = logging.getLogger(__name__)

_SIZED_ROWS = 64


class Execution:
    """A resume runs all of this again, and the journal answers what it already holds."""

    def __init__(self, folder: RunFolder, manifest: Manifest, task: Task, options: Options) -> None:
        self._folder, self._manifest, self._task, self._options = folder, manifest, task, options
        self._metric = find_metric(options.metric)
        model = ModelName(**manifest.facts.model_dump(include=set(ModelName.model_fields)))
        self._origin = Origin(model=model, label=task.label, metric=options.metric)
        self._stage = ""

    def run(
        self, models: Models, ledger: Ledger, on_progress: Callable[[Progress], None] | None
    ) -> Result:
        plan = self._manifest.plan
        widths = (make_method(name, self._options.settings).queries_a_row for name in plan.chain)
        total = sum(s.queries for s in plan.stages)
        total += plan.holdout_rows * (1 + max(widths, default=0))
        probed = ledger.asked.queries

        def on_queries(queries: int) -> None:
            if on_progress:
                on_progress(Progress(self._stage, min(total, queries - probed), total))

        gateways = {
            role: open_gateway(
                backend, ledger, role=role, throttle=self._options.throttle(), on_queries=on_queries
            )
            for role, backend in models.by_role.items()
        }
        gateway = gateways["model"]
        writer = gateways[models.writer] if models.writer else None
        stages = Stages(self._manifest, self._task, self._options, gateway, writer)
        ledger.start_search()
        try:
            winner = stages.run(self._enter)
            result = self._result(winner, self._judge(winner, gateway), stages.results, gateway)
        except CapReached:
            self._record(lost=ledger.lost)
            raise
        prints = tuple(sorted({fingerprint for _, fingerprint in gateway.served} - {""}))
        model = self._origin.model.model_copy(update={"fingerprints": prints})
        kept = self._task.baseline if result.verdict == "worse" else winner
        save_prompt(self._folder.path, kept, self._origin.model_copy(update={"model": model}))
        write_document(self._folder.path / RESULT_FILE, result)
        self._record(lost=ledger.lost, finished=True)
        return result

    def _enter(self, stage: str) -> None:
        self._stage = stage

    def _judge(self, winner: Answerer, gateway: Gateway) -> Judgement:
        rows = list(self._manifest.split.holdout[: self._manifest.plan.holdout_rows])
        if not rows:
            return Judgement()
        self._stage = "verdict"

        def count_look(judged: int) -> int:
            name = digest(prompt_digest(winner, self._origin), judged)
            if name not in self._manifest.looks:
                self._record(looks=(*self._manifest.looks, name))
            return len(self._manifest.looks)

        return judge(self._task, rows, winner, Evaluator(gateway), self._metric, count_look)

    def _result(
        self, winner: Answerer, judged: Judgement, done: list[StageResult], gateway: Gateway
    ) -> Result:
        manifest, stages = self._manifest, self._manifest.plan.stages
        if gateway.cut:
            log.warning("%d rows were cut to fit the model's context.", len(gateway.cut))
        if gateway.refused:
            log.warning("The service refused %d rows, which were left out.", len(gateway.refused))
        kept = self._task.baseline if judged.difference.verdict == "worse" else winner
        rows = self._task.examples.take(manifest.split.train[:_SIZED_ROWS]).rows
        usages = (estimate(gateway.backend, request_for(member, rows)) for member in kept.members)
        usage = manifest.caps.priced("model", sum(usages, Usage()))
        return Result(
            model=manifest.facts.name,
            engine=manifest.facts.engine,
            scoring=scoring_of(manifest.facts, winner),
            proposer=manifest.proposer and manifest.proposer.name,
            metric=self._options.metric,
            methods=tuple(stage.method for stage in done if stage.outcome != "skipped"),
            stages=tuple(done),
            labels=winner.verbalizer.labels,
            verdict=judged.difference.verdict,
            baseline=Scored.of(self._task.baseline, judged.scores[0], judged.unread[0]),
            best=Scored.of(winner, judged.scores[1], judged.unread[1]),
            difference=judged.difference,
            looks=len(manifest.looks),
            rows=RowCounts(
                train=max((stage.train_rows for stage in stages), default=0),
                selection=max((stage.selection_rows for stage in stages), default=0),
                holdout=judged.rows,
                cut=len(gateway.cut),
                refused=len(gateway.refused),
            ),
            prediction=PerRow.of(Bill.of(usage, manifest.caps), len(rows)),
            usage=Bill.of(gateway.ledger.spent, manifest.caps),
            seconds=Seconds(search=round(gateway.ledger.seconds, 3)),
        )

    def _record(self, **changes: object) -> None:
        self._manifest = self._manifest.model_copy(update=changes)
        self._folder.write(self._manifest)
