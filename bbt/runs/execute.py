"""Carries out a plan: the stages, then the verdict, then the files."""

import logging
from collections.abc import Callable

from bbt.export.target import fitting_formats
from bbt.methods.board import Board
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import ModelName, Origin, prompt_digest, save_prompt
from bbt.prompts.formats import features_of
from bbt.report.evidence import EVIDENCE_FILE, gather
from bbt.report.page import write_page
from bbt.report.result import (
    RESULT_FILE,
    Bill,
    PerRow,
    Progress,
    Result,
    RowCounts,
    Scored,
    Seconds,
    StageResult,
    labels_of,
    scoring_of,
)
from bbt.runs.chains import uses_likelihood, verdict_queries
from bbt.runs.folder import Manifest, RunFolder
from bbt.runs.judge import Judgement, judge
from bbt.runs.models import Models
from bbt.runs.options import Options
from bbt.runs.sizing import Sizer
from bbt.runs.stages import Stages
from bbt.runs.task import Task
from bbt.scoring.memory import row_key
from bbt.scoring.referee import Referee
from bbt.scoring.requests import count_noted, usage_of
from bbt.scoring.text_examiners import LikelihoodExaminer, open_examiner
from bbt.service.budget import Role
from bbt.service.gateway import Gateway, open_gateway
from bbt.service.ledger import CapReached, Ledger
from bbt.service.protocol import Facts
from bbt.storage import digest, write_document

log = logging.getLogger(__name__)

_SIZED_ROWS = 64


class Execution:
    """A resume runs all of this again, and the journal answers what it already holds."""

    def __init__(self, folder: RunFolder, manifest: Manifest, task: Task, options: Options) -> None:
        self._folder, self._manifest, self._task, self._options = folder, manifest, task, options
        self._origin = Origin(
            model=_named(manifest.facts),
            label=task.label,
            metric=task.metric_name,
            judge=manifest.judge and _named(manifest.judge),
            rubric=options.rubric,
        )
        self._stage = ""

    def run(
        self, models: Models, ledger: Ledger, on_progress: Callable[[Progress], None] | None
    ) -> Result:
        sizer = Sizer(self._task, self._options, models, self._manifest.caps)
        plan, methods = self._manifest.plan, self._task.methods
        total = sum(stage.queries for stage in plan.stages)
        total += plan.holdout_rows * verdict_queries(
            self._task, map(methods.__getitem__, plan.chain)
        )
        probed = ledger.asked.queries

        def on_stage(stage: str) -> None:
            self._stage = stage

        def on_queries(queries: int) -> None:
            if on_progress:
                on_progress(Progress(self._stage, min(total, queries - probed), total))

        gateways = {
            role: open_gateway(
                backend, ledger, role=role, throttle=self._options.throttle(), on_queries=on_queries
            )
            for role, backend in models.by_role.items()
        }
        gateway, board = gateways["model"], self._board(gateways)
        writer = gateways[models.writer] if models.writer else None
        stages = Stages(self._manifest, self._task, self._options, board, writer, sizer)
        ledger.start_search()
        try:
            winner = stages.run(on_stage)
            judged = self._judge(winner, board)
            kept = self._task.baseline if judged.difference.verdict == "worse" else winner
            result = self._result(winner, kept, judged, stages.results, board)
        except CapReached:
            self._record(lost=ledger.lost)
            raise
        prints = tuple(sorted({fingerprint for _, fingerprint in gateway.served} - {""}))
        model = self._origin.model.model_copy(update={"fingerprints": prints})
        save_prompt(self._folder.path, kept, self._origin.model_copy(update={"model": model}))
        evidence = gather(self._task.baseline, winner, judged.cases, board.written)
        write_document(self._folder.path / EVIDENCE_FILE, evidence)
        write_document(self._folder.path / RESULT_FILE, result)
        write_page(self._folder.path, result, evidence)
        self._record(lost=ledger.lost, finished=True)
        return result

    def _board(self, gateways: dict[Role, Gateway]) -> Board:
        gateway, task, options = gateways["model"], self._task, self._options
        referee = Referee(gateways["judge"], options.rubric) if "judge" in gateways else None
        likely = uses_likelihood(task, options, gateway.backend.facts)
        examiner = open_examiner(gateway, task.metric, referee)
        return Board(gateway, examiner, LikelihoodExaminer(gateway) if likely else None)

    def _judge(self, winner: Answerer, board: Board) -> Judgement:
        rows = list(self._manifest.split.holdout[: self._manifest.plan.holdout_rows])
        if not rows:
            return Judgement()
        self._stage = "verdict"

        def count_look(judged: int) -> int:
            name = digest(prompt_digest(winner, self._origin), judged)
            if name not in self._manifest.looks:
                self._record(looks=(*self._manifest.looks, name))
            return len(self._manifest.looks)

        return judge(self._task, rows, winner, board.examiner, count_look)

    def _result(
        self,
        winner: Answerer,
        kept: Answerer,
        judged: Judgement,
        done: list[StageResult],
        board: Board,
    ) -> Result:
        manifest, stages, gateway = self._manifest, self._manifest.plan.stages, board.gateway
        cut, refused = (self._count(own, winner) for own in (gateway.cut, gateway.refused))
        if cut:
            log.warning("%d rows were cut to fit the model's context.", cut)
        if refused:
            log.warning("The service refused %d rows, which were left out.", refused)
        return Result(
            model=manifest.facts.name,
            engine=manifest.facts.engine,
            task="generate" if self._task.writes else "classify",
            scoring="logprobs" if board.likelihood else scoring_of(manifest.facts, winner),
            proposer=manifest.proposer and manifest.proposer.name,
            judge=manifest.judge and manifest.judge.name,
            metric=self._task.metric_name,
            methods=tuple(stage.method for stage in done if stage.outcome != "skipped"),
            stages=tuple(done),
            labels=labels_of(winner),
            verdict=judged.difference.verdict,
            baseline=Scored.of(self._task.baseline, judged.scores[0], judged.unread[0]),
            best=Scored.of(winner, judged.scores[1], judged.unread[1]),
            difference=judged.difference,
            looks=len(manifest.looks),
            rows=RowCounts(
                train=max((stage.train_rows for stage in stages), default=0),
                selection=max((stage.selection_rows for stage in stages), default=0),
                holdout=judged.rows,
                cut=cut,
                refused=refused,
                written=len(board.written),
            ),
            prediction=self._per_row(kept, gateway),
            baseline_prediction=self._per_row(self._task.baseline, gateway),
            formats=fitting_formats(gateway.backend, features_of(kept)),
            usage=Bill.of(gateway.ledger.spent, manifest.caps),
            seconds=Seconds(search=round(gateway.ledger.seconds, 3)),
        )

    def _count(self, noted: set[tuple[str, ...]], winner: Answerer) -> int:
        """The user's distinct rows among these. A model that also proposes gets other texts too."""
        plan, split = self._manifest.plan, self._manifest.split
        sent = [*split.holdout[: plan.holdout_rows]]
        sent += split.train[: max((s.train_rows for s in plan.stages), default=0)]
        sent += split.selection[: max((s.selection_rows for s in plan.stages), default=0)]
        rows = {row_key(row): row for row in self._task.examples.take(sent).rows}
        return count_noted((self._task.baseline, winner), [*rows.values()], noted)

    def _per_row(self, answerer: Answerer, gateway: Gateway) -> PerRow:
        caps = self._manifest.caps
        rows = self._task.examples.take(self._manifest.split.train[:_SIZED_ROWS]).rows
        usage = usage_of(gateway.backend, answerer, rows)
        return PerRow.of(Bill.of(caps.priced("model", usage), caps), len(rows), answerer)

    def _record(self, **changes: object) -> None:
        self._manifest = self._manifest.model_copy(update=changes)
        self._folder.write(self._manifest)


def _named(facts: Facts) -> ModelName:
    return ModelName(**facts.model_dump(include=set(ModelName.model_fields)))
