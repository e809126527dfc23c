"""`optimize` and `dry_run`: check the inputs, plan, probe, and start or continue a run."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from importlib import import_module
from typing import Any

from bbt.data.read import Rows
from bbt.errors import InputError
from bbt.methods.base import Method
from bbt.report.result import (
    RESULT_FILE,
    Bill,
    Preview,
    Progress,
    Result,
)
from bbt.runs.execute import Execution
from bbt.runs.folder import JOURNAL_FILE
from bbt.runs.models import connect
from bbt.runs.setup import Setup
from bbt.runs.threads import in_thread
from bbt.service.journal import Journal
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend
from bbt.storage import read_document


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
    setup = Setup(rows, {"model": model, "proposer": proposer, "judge": judge}, out, options)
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
            folder.clear()  # of a deleted run's tally
        show(preview)
        folder.write(manifest)
        _load_libraries(setup.task.methods[name] for name in manifest.plan.chain)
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
    setup = Setup(rows, {"model": model, "proposer": proposer, "judge": judge}, out, options)
    return setup.plan(setup.folder.read(setup.inputs))[1]


def _load_libraries(methods: Iterable[Method]) -> None:
    # cma warns that it cannot plot.
    with warnings.catch_warnings(action="ignore"):
        for name in (name for method in methods for name in method.libraries):
            import_module(name)


def _outline(preview: Preview) -> list[object]:
    return [preview.holdout_rows, *((stage.method, stage.queries) for stage in preview.stages)]


def _is_dearer(new: Bill, old: Bill) -> bool:
    return new.input_tokens > 1.1 * old.input_tokens or new.output_tokens > 1.1 * old.output_tokens
