"""All that a run settles before it searches: its task, models and plan."""

import logging
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bbt.data.read import Rows, read_table
from bbt.errors import BbtError, InputError
from bbt.export.target import fitting_formats
from bbt.prompts.file import PROMPT_FILE
from bbt.report.page import REPORT_FILE
from bbt.report.result import (
    RESULT_FILE,
    Bill,
    Gains,
    Preview,
    Scored,
    Service,
    labels_of,
)
from bbt.runs.chains import features_after, may_propose
from bbt.runs.folder import Manifest, RunFolder
from bbt.runs.inputs import run_inputs
from bbt.runs.models import Models, open_models
from bbt.runs.options import Options, read_options
from bbt.runs.plan import Planner
from bbt.runs.task import prepare_task
from bbt.scoring.referee import marking_sample
from bbt.scoring.requests import requests_for
from bbt.scoring.verdict import detectable_gain
from bbt.service.budget import Caps, Role, Usage
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend, Facts, Request
from bbt.service.remote import SAMPLE_ROWS
from bbt.storage import digest

log = logging.getLogger(__name__)

# The share of rows that one of two prompts gets right and the other wrong, as a rule of thumb.
_USUAL_DISAGREEMENT = 0.2
_RIGHT_OR_WRONG = ("accuracy", "exact_match", "contains", "number_match", "judge")


class Setup:
    def __init__(
        self,
        rows: Rows,
        models: dict[Role, str | Backend | None],
        out: str | os.PathLike[str],
        given: dict[str, Any],
    ) -> None:
        if not isinstance(given.get("holdout"), str | os.PathLike | int | float | None):
            given["holdout"] = read_table(given["holdout"]).rows
        if models["judge"] and not given.get("metric"):
            given["metric"] = "judge"
        self.options = read_options(Options, given)
        _check_judge(self.options, judged=bool(models["judge"]))
        self.task = prepare_task(rows, self.options)
        self.folder = RunFolder(Path(out))
        self._given, self.inputs = models, run_inputs(self.task, self.options, models)

    @cached_property
    def models(self) -> Models:
        models = open_models(self._given, self.options)
        return models if may_propose(self.task, self.options) else replace(models, proposer=None)

    @cached_property
    def _stamp(self) -> str:
        """A folder keeps its name when its weights are replaced."""
        model = self._given["model"]
        name = model if isinstance(model, str) else self.models.model.facts.name
        folder = Path(name.partition(":")[2])
        files = {str(path.resolve()): path.stat() for path in folder.glob("*") if path.is_file()}
        return digest(name, {path: (own.st_size, own.st_mtime_ns) for path, own in files.items()})

    def is_done(self, earlier: Manifest) -> bool:
        """Whether the stored result stands. If the stamp settles that, no model is loaded."""
        # A service keeps its name at another address.
        named = isinstance(self._given["model"], str) and not earlier.facts.endpoint
        if not named or self._stamp != earlier.stamp:
            self._check_models(earlier)
        return (
            earlier.finished
            and self.options.caps(earlier.caps) == earlier.caps
            and all(
                (self.folder.path / file).exists()
                for file in (PROMPT_FILE, RESULT_FILE, REPORT_FILE)
            )
        )

    def plan(self, earlier: Manifest | None) -> tuple[Manifest, Preview]:
        caps = self.options.caps(earlier.caps if earlier else self.models.priced(self.options))
        if earlier:
            self._check_models(earlier)
        if earlier and not earlier.unprobed:
            self.models = self.models.knowing(earlier.by_role)
            planner = self._planner(caps, earlier.lost)
            plan = earlier.plan
            if caps != earlier.caps:
                plan = planner.continued(plan, raised=caps.raises(earlier.caps))
            changes = {"caps": caps, "plan": plan, "finished": False, "inputs": self.inputs}
            manifest = earlier.model_copy(update=changes | self._facts())
        else:
            planner = self._planner(caps)
            plan, split = planner.first(), self.task.split
            manifest = Manifest(
                inputs=self.inputs, caps=caps, plan=plan, split=split, **self._facts()
            )
        return manifest, self._preview(manifest, planner)

    def probe(self, manifest: Manifest, ledger: Ledger) -> tuple[Manifest, Preview]:
        """Learn what the services do, and plan again with that."""
        rows = self.task.examples.take(manifest.split.train[:SAMPLE_ROWS]).rows
        try:
            (sample,) = requests_for(self.task.baseline, rows, self.models.model.facts)
            samples: dict[Role, Request] = {
                "model": sample,
                "judge": marking_sample(self.options.rubric),
            }
            self.models = self.models.probed(samples, ledger, self.options.throttle())
        except BbtError:
            if not ledger.spent.queries:
                ledger.close()
                self.folder.clear()
            raise
        for backend in self.models.remote.values():
            log.info("Probed    %s: %s", backend.facts.name, backend.facts.engine)
        try:
            planner = self._planner(manifest.caps)
            # Queries that the probe did not need are left as room for lost requests.
            plan = planner.first(replace(ledger.asked, queries=manifest.plan.sunk.queries))
        except InputError as error:
            ledger.close()
            self.folder.clear()
            spent = f"The probe found this out in {ledger.spent.queries} queries."
            raise InputError(f"{spent} {error}") from error
        manifest = manifest.model_copy(update={"plan": plan, **self._facts()})
        return manifest, self._preview(manifest, planner)

    def _planner(self, caps: Caps, lost: Usage | None = None) -> Planner:
        self.task = self.task.on(self.models.model)
        return Planner(self.task, self.options, self.models, caps, lost)

    def _facts(self) -> dict[str, Any]:
        facts = self.models.facts
        return {
            "stamp": self._stamp,
            "facts": facts["model"],
            "proposer": facts.get("proposer"),
            "judge": facts.get("judge"),
        }

    def _preview(self, manifest: Manifest, planner: Planner) -> Preview:
        plan, rows = manifest.plan, manifest.plan.holdout_rows
        gains = rows and plan.stages and self.task.metric_name in _RIGHT_OR_WRONG
        features = features_after(self.task, (self.task.methods[name] for name in plan.chain))
        return Preview(
            model=manifest.facts.name,
            engine=manifest.facts.engine,
            data=self.task.summary,
            services=tuple(
                Service(role=role, model=facts.name, endpoint=facts.endpoint)
                for role, facts in manifest.by_role.items()
                if facts.endpoint
            ),
            probed=not manifest.unprobed,
            labels=labels_of(self.task.baseline),
            baseline=Scored.of(self.task.baseline),
            stages=plan.stages,
            holdout_rows=rows,
            detectable=Gains(
                least=detectable_gain(rows, 0), usual=detectable_gain(rows, _USUAL_DISAGREEMENT)
            )
            if gains
            else None,
            formats=fitting_formats(self.models.model, features),
            usage=Bill.of(planner.usage(plan), manifest.caps),
        )

    def _check_models(self, earlier: Manifest) -> None:
        for role, old in earlier.by_role.items():
            new = self.models.facts.get(role)
            if _identity(old) != (new and _identity(new)):
                where = old.endpoint or f"revision {old.revision[:12]}"
                raise InputError(
                    f"{self.folder.path} holds a run on another model: {old.name} at {where}. "
                    "It is untouched. Use a new --out."
                )


def _identity(facts: Facts) -> tuple[str, str]:
    """A service's revision shows only in its replies, where the gateway checks it."""
    return facts.name, facts.endpoint if facts.key_variable else facts.endpoint + facts.revision


def _check_judge(options: Options, *, judged: bool) -> None:
    if options.metric == "judge" and not judged:
        raise InputError("The judge metric needs a model. Name one with --judge.")
    if options.metric != "judge" and (judged or options.rubric):
        raise InputError("--judge and --rubric go together, and with no other --metric.")
