"""`optimize` and `dry_run`: check the inputs, plan, probe, and start or continue a run."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from bbt.data.read import Rows, read_table
from bbt.errors import BbtError, InputError
from bbt.export.target import fitting_formats
from bbt.methods import make_method
from bbt.prompts.file import PROMPT_FILE
from bbt.report.page import REPORT_FILE
from bbt.report.result import (
    RESULT_FILE,
    Bill,
    Gains,
    Preview,
    Progress,
    Result,
    Scored,
    Service,
    labels_of,
)
from bbt.runs.chains import check_methods, features_after, may_propose, methods_for
from bbt.runs.execute import Execution
from bbt.runs.folder import JOURNAL_FILE, METRIC_CODE, Manifest, RunFolder
from bbt.runs.models import Models, connect, open_models
from bbt.runs.options import Options, read_options
from bbt.runs.plan import Planner
from bbt.runs.task import Task, prepare_task
from bbt.runs.threads import in_thread
from bbt.scoring.choice import metric_code
from bbt.scoring.referee import marking_sample
from bbt.scoring.requests import requests_for
from bbt.scoring.verdict import detectable_gain
from bbt.service.budget import Caps, Role, Usage
from bbt.service.journal import Journal
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend, Facts, Request
from bbt.service.remote import SAMPLE_ROWS
from bbt.storage import digest, read_document

log = logging.getLogger(__name__)

# The share of rows that one of two prompts gets right and the other wrong, as a rule of thumb.
_USUAL_DISAGREEMENT = 0.2
_RIGHT_OR_WRONG = ("accuracy", "exact_match", "contains", "number_match", "judge")


def optimize(
    rows: Rows,
    *,
    model: str | Backend,
    out: str | os.PathLike[str],
    proposer: str | Backend | None = None,
    judge: str | Backend | None = None,
    on_plan: Callable[[Preview], None] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Result:
    """Search for a better prompt, test it on held-out rows, and write the run folder `out`.

    `options` are those of `bbt optimize`, with underscores; `--set` is `settings`, a dict by
    method. The same call resumes a stopped run, and a higher cap continues a finished one.
    """
    setup = _Setup(rows, {"model": model, "proposer": proposer, "judge": judge}, out, options)
    folder, show = setup.folder, on_plan or (lambda _: None)
    with ExitStack() as stack:
        earlier = folder.read(setup.inputs)
        if earlier:
            stack.enter_context(folder.locked())
            earlier = folder.read(setup.inputs)
        if earlier and setup.is_done(earlier):
            return read_document(folder.path / RESULT_FILE, Result)
        manifest, preview = setup.plan(earlier)
        connect(*setup.models.by_role.values())
        if not earlier:
            # Not made until now, so that a refusal leaves nothing behind.
            stack.enter_context(folder.locked())
            if folder.read(setup.inputs):
                raise InputError(f"Another run has just started in {folder.path}.")
        show(preview)
        folder.write(manifest)
        ledger = Ledger(manifest.caps, Journal(folder.path / JOURNAL_FILE), compares=True)
        stack.enter_context(closing(ledger))
        if manifest.unprobed:
            manifest, revised = setup.probe(manifest, ledger)
            if _outline(revised) != _outline(preview) or _is_dearer(revised.usage, preview.usage):
                show(revised)
            folder.write(manifest)
        execution = Execution(folder, manifest, setup.task, setup.options)
        return execution.run(setup.models, ledger, on_progress)


async def aoptimize(
    rows: Rows, *, on_progress: Callable[[Progress], None] | None = None, **options: Any
) -> Result:
    """`optimize` in a thread, from which the callbacks come. Cancelling stops it, resumable."""

    def work(check: Callable[[], None]) -> Result:
        def progress(now: Progress) -> None:
            check()
            if on_progress:
                on_progress(now)

        return optimize(rows, on_progress=progress, **options)

    return await in_thread(work, wait=True)


def dry_run(
    rows: Rows,
    *,
    model: str | Backend,
    out: str | os.PathLike[str],
    proposer: str | Backend | None = None,
    judge: str | Backend | None = None,
    **options: Any,
) -> Preview:
    """The plan that `optimize` would follow. It sends no query and writes nothing."""
    setup = _Setup(rows, {"model": model, "proposer": proposer, "judge": judge}, out, options)
    return setup.plan(setup.folder.read(setup.inputs))[1]


class _Setup:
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
        check_methods(self.options)
        _check_judge(self.options, judged=bool(models["judge"]))
        self.task = prepare_task(rows, self.options)
        self.folder = RunFolder(Path(out))
        self._given, self.inputs = models, _inputs(self.task, self.options, models)

    @cached_property
    def models(self) -> Models:
        models = open_models(self._given, self.options)
        return models if may_propose(self.options) else replace(models, proposer=None)

    def is_done(self, earlier: Manifest) -> bool:
        """Whether the stored result stands. If the name settles that, no model is loaded."""
        name = earlier.facts.name
        # A folder keeps its name when its weights are replaced, and a name at another address.
        if (
            self._given["model"] != name
            or earlier.facts.endpoint
            or Path(name.partition(":")[2]).is_dir()
        ):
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
            "facts": facts["model"],
            "proposer": facts.get("proposer"),
            "judge": facts.get("judge"),
        }

    def _preview(self, manifest: Manifest, planner: Planner) -> Preview:
        plan, rows = manifest.plan, manifest.plan.holdout_rows
        gains = rows and plan.stages and self.task.metric_name in _RIGHT_OR_WRONG
        methods = methods_for(self.task, self.options)
        features = features_after(self.task, (methods[name] for name in plan.chain))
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


def _outline(preview: Preview) -> list[object]:
    return [preview.holdout_rows, *((stage.method, stage.queries) for stage in preview.stages)]


def _is_dearer(new: Bill, old: Bill) -> bool:
    return new.input_tokens > 1.1 * old.input_tokens or new.output_tokens > 1.1 * old.output_tokens


def _check_judge(options: Options, *, judged: bool) -> None:
    if options.metric == "judge" and not judged:
        raise InputError("The judge metric needs a model. Name one with --judge.")
    if options.metric != "judge" and (judged or options.rubric):
        raise InputError("--judge and --rubric go together, and with no other --metric.")


def _inputs(
    task: Task, options: Options, models: dict[Role, str | Backend | None]
) -> dict[str, str]:
    baseline = task.baseline
    share = options.holdout if isinstance(options.holdout, float | None) else "file"
    names = {role: m if isinstance(m, str | None) else m.facts.name for role, m in models.items()}
    # Only what the user changed, so that a later version's new methods do not make it another run.
    settings = {
        name: changed
        for name in options.settings
        if name in options.method or options.method == ("auto",)
        if (changed := make_method(name, options.settings).model_dump(exclude_defaults=True))
    }
    return {
        "data": task.fingerprint,
        "prompt": digest(
            baseline.instruction, baseline.template.text, to_jsonable_python(baseline.reader)
        ),
        "methods": digest(options.method, options.export_as),
        "settings": digest(settings, task.writes and options.scoring == "text"),
        "proposer": digest(names["proposer"]),
        "judge": digest(names["judge"], options.rubric),
        "metric": digest(task.metric_name),
        METRIC_CODE: digest(metric_code(task.named_metric)),
        "seed": digest(options.seed),
        "split": digest(options.shots, share),
    }
