"""`optimize` and `dry_run`: check the inputs, plan, and start or continue a run."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from bbt.data.read import Rows, read_table
from bbt.errors import InputError
from bbt.methods import METHODS, make_method
from bbt.prompts.file import PROMPT_FILE
from bbt.runs.execute import Execution
from bbt.runs.folder import RESULT_FILE, Manifest, RunFolder
from bbt.runs.options import Options, read_options
from bbt.runs.plan import Planner, check_methods
from bbt.runs.result import Bill, Preview, Progress, Result, Scored
from bbt.runs.task import Task, prepare_task
from bbt.scoring.metrics import find_metric
from bbt.service.discovery import open_backend
from bbt.service.protocol import Backend
from bbt.storage import digest, read_document


def optimize(
    rows: Rows,
    *,
    model: str | Backend,
    out: str | os.PathLike[str],
    on_plan: Callable[[Preview], None] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Result:
    """Search for a better prompt, test it on held-out rows, and write the run folder `out`.

    `options` are those of `bbt optimize`, with underscores; `--set` is `settings`, a dict by
    method. The same call resumes a stopped run, and a higher cap continues a finished one.
    """
    setup = _Setup(rows, model, out, options)
    folder = setup.folder
    with ExitStack() as stack:
        earlier = folder.read(setup.inputs)
        if earlier:
            stack.enter_context(folder.locked())
            earlier = folder.read(setup.inputs)
        if earlier and setup.is_done(earlier):
            return read_document(folder.path / RESULT_FILE, Result)
        manifest, preview = setup.plan(earlier)
        if not earlier:
            # Not made until now, so that a refusal leaves nothing behind.
            stack.enter_context(folder.locked())
            if folder.read(setup.inputs):
                raise InputError(f"Another run has just started in {folder.path}.")
        if on_plan:
            on_plan(preview)
        folder.write(manifest)
        execution = Execution(folder, manifest, setup.task, setup.options)
        return execution.run(setup.backend, on_progress)


def dry_run(
    rows: Rows, *, model: str | Backend, out: str | os.PathLike[str], **options: Any
) -> Preview:
    """The plan that `optimize` would follow. It sends no query and writes nothing."""
    setup = _Setup(rows, model, out, options)
    return setup.plan(setup.folder.read(setup.inputs))[1]


class _Setup:
    def __init__(
        self, rows: Rows, model: str | Backend, out: str | os.PathLike[str], given: dict[str, Any]
    ) -> None:
        if not isinstance(given.get("holdout"), str | os.PathLike | int | float | None):
            given["holdout"] = read_table(given["holdout"]).rows
        self.options = read_options(given)
        check_methods(self.options)
        find_metric(self.options.metric)
        self.task = prepare_task(rows, self.options)
        self.folder = RunFolder(Path(out))
        self._model = model
        self.inputs = _inputs(self.task, self.options)

    @cached_property
    def backend(self) -> Backend:
        if isinstance(self._model, str):
            return open_backend(self._model, device=self.options.device, dtype=self.options.dtype)
        return self._model

    def is_done(self, earlier: Manifest) -> bool:
        """Whether the stored result stands. If the name settles that, no model is loaded."""
        name = earlier.facts.name
        # A folder keeps its name when its weights are replaced.
        if self._model != name or Path(name.partition(":")[2]).is_dir():
            self._check_model(earlier)
        return (
            earlier.finished
            and self.options.caps(earlier.caps) == earlier.caps
            and all((self.folder.path / file).exists() for file in (PROMPT_FILE, RESULT_FILE))
        )

    def plan(self, earlier: Manifest | None) -> tuple[Manifest, Preview]:
        caps = self.options.caps(earlier.caps if earlier else None)
        options, task, backend = self.options, self.task, self.backend
        planner = Planner(task, options, backend, caps)
        if earlier:
            self._check_model(earlier)
            plan = earlier.plan if caps == earlier.caps else planner.continued(earlier.plan)
            manifest = earlier.model_copy(update={"caps": caps, "plan": plan, "finished": False})
        else:
            plan = planner.first()
            manifest = Manifest(
                inputs=self.inputs, facts=backend.facts, caps=caps, plan=plan, split=task.split
            )
        preview = Preview(
            model=backend.facts.name,
            engine=backend.facts.engine,
            labels=task.baseline.verbalizer.labels,
            baseline=Scored.of(task.baseline, None),
            stages=plan.stages,
            holdout_rows=plan.holdout_rows,
            usage=Bill.of(planner.usage(plan), caps),
        )
        return manifest, preview

    def _check_model(self, earlier: Manifest) -> None:
        old, new = earlier.facts, self.backend.facts
        if (old.endpoint, old.name, old.revision) != (new.endpoint, new.name, new.revision):
            raise InputError(
                f"{self.folder.path} holds a run on another model: {old.name} at revision "
                f"{old.revision[:12]}. It is untouched. Use a new --out."
            )


def _inputs(task: Task, options: Options) -> dict[str, str]:
    baseline = task.baseline
    share = options.holdout if isinstance(options.holdout, float | None) else "file"
    return {
        "data": task.fingerprint,
        "prompt": digest(
            baseline.instruction, baseline.template.text, baseline.verbalizer.model_dump()
        ),
        "methods": digest(options.method),
        "settings": digest(
            {name: make_method(name, options.settings).model_dump() for name in _used(options)}
        ),
        "metric": digest(options.metric),
        "seed": digest(options.seed),
        "split": digest(options.shots, share),
    }


def _used(options: Options) -> list[str]:
    return [name for name in METHODS if name in options.method or options.method == ("auto",)]
