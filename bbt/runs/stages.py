"""Runs a plan's stages in turn, and records what each added and cost."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from bbt.methods.base import Search
from bbt.methods.board import Board
from bbt.prompts.ensemble import Answerer, Ensemble
from bbt.prompts.prompt import Prompt
from bbt.prompts.tagger import Tagger
from bbt.report.result import Bill, Outcome, StageResult
from bbt.runs.folder import Manifest
from bbt.runs.options import Options
from bbt.runs.sizing import Sizer
from bbt.runs.task import Task
from bbt.scoring.balance import balanced
from bbt.scoring.evaluator import answered
from bbt.scoring.trial import Trial, is_gain, paired
from bbt.service.budget import Usage
from bbt.service.gateway import Gateway
from bbt.storage import digest
from bbt.text import fold


class Stages:
    """Under `auto`, a stage must gain to be kept, and none runs once nothing is left to gain."""

    def __init__(
        self,
        manifest: Manifest,
        task: Task,
        options: Options,
        board: Board,
        proposer: Gateway | None,
        sizer: Sizer,
    ) -> None:
        self._manifest, self._task, self._options = manifest, task, options
        self._gateway, self._proposer, self._board = board.gateway, proposer, board
        self._metric, self._auto = task.metric, options.method == ("auto",)
        self._methods, self._sizer = task.methods, sizer
        self._spare, self._lead = Usage(), task.baseline
        self.results: list[StageResult] = []

    def run(self, on_stage: Callable[[str], None]) -> Answerer:
        best: Answerer = self._task.baseline
        ledger, plan = self._gateway.ledger, self._manifest.plan
        for index, stage in enumerate(plan.stages):
            on_stage(stage.method)
            asked, held = ledger.asked, self._board.trial(best)
            outcome: Outcome = "skipped"
            pair = None
            if not (self._auto and held and held.is_saturated(self._metric)):
                found = self._run_stage(index, best)
                held, trial = self._board.trial(best), self._board.trial(found)
                pair = paired(held, trial) if held and trial else None
                outcome = "unchanged" if found == best else "kept"
                if self._auto and outcome == "kept" and held and trial:
                    outcome = "kept" if is_gain(held, trial, self._metric) else "dropped"
                best = self._as_first_found(found, index) if outcome == "kept" else best
            result = StageResult(
                method=stage.method,
                outcome=outcome,
                start_score=self._score(pair[0] if pair else held),
                score=None if outcome == "skipped" else self._score(self._board.trial(best)),
                gain=pair and pair[1].score(self._metric) - pair[0].score(self._metric),
                log_loss_gain=None if self._task.writes else pair and pair[0].loss - pair[1].loss,
                rows=len(pair[0].rows) if pair else 0,
                usage=Bill.of(ledger.asked - asked, self._manifest.caps),
            )
            self.results.append(result)
        return best if isinstance(best, Tagger) or best.writes else self._balanced(best)

    def _score(self, trial: Trial | None) -> float | None:
        if not (trial and answered(trial.results)):
            return None
        return trial.score(self._metric) * (1 if self._metric.higher_is_better else -1)

    def _balanced(self, best: Prompt | Ensemble) -> Answerer:
        split, targets = self._manifest.split, self._task.examples.targets
        # The papers' methods know only their shots, in which the classes are even.
        own_shares = "verbalizer" in self._manifest.plan.chain or not self._options.shots
        seen = np.delete(targets, list(split.holdout)) if own_shares else targets[list(split.train)]
        counts = np.bincount(seen, minlength=len(best.verbalizer.labels))
        # A label without rows was added by the user, who expects it to occur.
        counts = np.where(counts, counts, counts[counts > 0].mean())
        shares = np.log(counts / counts.sum())
        return balanced(best, self._board.trial(best), shares, self._metric)

    def _run_stage(self, index: int, best: Answerer) -> Answerer:
        stage, examples = self._manifest.plan.stages[index], self._task.examples
        method, ledger = self._methods[stage.method], self._gateway.ledger
        self._lead = best.lead or self._lead
        prompt = method.start(self._lead.direct(), self._gateway.backend)
        # What one race leaves goes to the next. A search that continues must not steer by it.
        spare = self._spare.times(method.growth == "repeats")
        allowance = self._sizer.stage(self._manifest.plan.chain[: index + 1], stage) + spare
        allowance = replace(allowance, queries=self._sizer.affordable(stage, prompt, allowance))
        search = Search(
            self._board,
            examples.take(self._manifest.split.train[: stage.train_rows]),
            examples.take(self._manifest.split.selection[: stage.selection_rows]),
            incumbent=best if best.lead else self._lead,
            must_gain=self._auto,
            proposer=self._proposer,
            allowance=allowance,
            name=str(index),
            is_held_out=self._is_held_out,
        )
        end = ledger.asked + allowance
        found = method.run(prompt, search, np.random.default_rng([self._options.seed, index + 1]))
        self._spare = replace(end - ledger.asked, queries=0).times(method.growth == "repeats")
        return found

    def _is_held_out(self, *texts: str) -> bool:
        return all(fold(text) in self._held_out for text in texts)

    @cached_property
    def _held_out(self) -> set[str]:
        rows = self._task.examples.take(self._manifest.split.holdout).rows
        return {fold(text) for row in rows for text in row.values()}

    def _as_first_found(self, found: Answerer, index: int) -> Answerer:
        """A replay that rounds differently must not make a winner a new prompt to pay for."""
        path = [stage.model_dump() for stage in self._manifest.plan.stages[: index + 1]]
        path += [{m.template.text: [m.instruction, _words(m)]} for m in found.members]
        gateway, trial = self._gateway, self._board.trial(found)

        def member(number: int, prompt: Prompt) -> Prompt:
            parts = prompt.demos, prompt.reasoning, prompt.rewriter
            key, soft = digest(path, number, repr(parts)), prompt.soft
            if soft and not np.array_equal(
                offsets := gateway.checkpoint(f"{key}/offsets", soft.offsets), soft.offsets
            ):
                soft = replace(soft, offsets=offsets)
            reader = prompt.reader
            if not prompt.writes:
                reader = gateway.checkpoint_record(f"{key}/verbalizer", prompt.verbalizer)
            return replace(prompt, soft=soft, reader=reader)

        members = tuple(member(number, prompt) for number, prompt in enumerate(found.members))
        first = members[0] if isinstance(found, Prompt) else replace(found, members=members)
        if isinstance(first, Ensemble) and not first.writes:
            weights = gateway.checkpoint(f"{digest(path)}/weights", np.array(first.weights))
            reader = gateway.checkpoint_record(f"{digest(path)}/pool", first.verbalizer)
            first = replace(first, weights=tuple(weights.tolist()), reader=reader)
        return self._board.note(replace(trial, answerer=first)) if trial else first


def _words(prompt: Prompt) -> object:
    return () if prompt.writes else prompt.verbalizer.words
