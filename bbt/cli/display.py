"""What the command line shows. Progress and notices go to stderr."""

import logging
import shlex
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from bbt.report.wording import findings, headline, spent, thousand_predictions

if TYPE_CHECKING:
    from rich.progress import Progress

    from bbt.report.result import Estimate, Preview, Probed, Result

_SECONDS_BETWEEN_LINES = 30
_SHOWN_LABELS = 8
_SEEN = {
    "model": "your rows",
    "proposer": "some training rows, as the proposer",
    "judge": "your rows and the replies, as the judge",
}


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks stderr up each time, since a live bar replaces it to print above itself.
        say(record.getMessage())


def show_logs() -> None:
    for package in ("bbt", "bbt_backends"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Notices()], False
        logger.setLevel(logging.INFO)


class Bar:
    """A progress bar on a terminal. In a log, a line now and then."""

    def __init__(self, unit: str, *, hidden: bool = False) -> None:
        self._unit, self._hidden = unit, hidden
        self._live: Progress | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, stage: str, done: int, total: int) -> None:
        if self._hidden:
            return
        if self._live is None and sys.stderr.isatty():
            self._live = self._start()
        if self._live:
            task = self._live.task_ids[0]
            self._live.update(task, description=stage, completed=done, total=total)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{stage}: {done:,} of {total:,} {self._unit}")

    def _start(self) -> "Progress":
        from rich import console, progress

        live = progress.Progress(
            "{task.description}",
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            self._unit,
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        live.add_task("")
        live.start()
        return live


def describe_plan(plan: "Preview") -> str:
    answers = f"{len(plan.labels)} labels" if plan.labels else "free text"
    lines = [
        *_describe_data(plan),
        f"Model     {plan.model} ({plan.engine})",
        f"Baseline  {plan.baseline.template!r}, {answers}",
    ]
    if plan.baseline.instruction:
        lines.append(f"          after {plan.baseline.instruction!r}")
    lines += [
        f"Stage     {stage.method}: up to {stage.queries:,} queries, on {stage.train_rows:,} "
        f"training and {stage.selection_rows:,} selection rows"
        for stage in plan.stages
    ]
    lines.append(f"Verdict   on {plan.holdout_rows:,} held-out rows")
    if gains := plan.detectable:
        lines[-1] += f". The smallest gain that they could show is above {gains.least:.3f}"
        lines[-1] += f", and more likely {gains.usual:.3f}" * (gains.usual > gains.least)
    if plan.formats:
        lines.append(f"Export    The winner will fit {' and '.join(plan.formats)}")
    for service in plan.services:
        seen = _SEEN[service.role]
        lines.append(f"Data      {service.endpoint} ({service.model}) will see {seen}")
    lines.append(
        "Data      The run folder can keep rows verbatim: in demonstrations, the report and replies"
    )
    bill = spent(plan.usage, estimated=bool(plan.services))
    lines.append(f"At most   {bill}")
    if not plan.probed:
        lines.append(
            "          A model that must reason takes many more tokens. The probe finds that out, "
            "and the caps hold either way"
        )
    return "\n".join(lines)


def _describe_data(plan: "Preview") -> list[str]:
    data = plan.data
    form, unused = f" ({data.form})" * bool(data.form), _listed(map(repr, data.unused))
    lines = [
        f"Read      {data.rows:,} rows from {data.source}{form}, "
        f"{data.duplicates:,} of them duplicates",
        f"Columns   {_listed(map(repr, data.inputs))} in, {data.answer!r} out"
        + f"; not shown: {unused}" * bool(unused),
    ]
    lines[0] += f" and {data.empty:,} without text" * bool(data.empty)
    if data.conflicts:
        lines[0] += f". {data.conflicts:,} texts occur under several labels"
    if data.classes:
        sizes = sorted(zip(plan.labels, data.classes, strict=True), key=lambda pair: -pair[1])
        lines.append(f"Classes   {_listed(f'{label!r} {rows:,}' for label, rows in sizes)}")
    return lines


def _listed(items: Iterable[str]) -> str:
    shown = list(items)
    more = len(shown) - _SHOWN_LABELS
    return ", ".join(shown[:_SHOWN_LABELS]) + f" and {more:,} more" * (more > 0)


def describe_estimate(estimate: "Estimate") -> str:
    where = f" at {estimate.endpoint}" if estimate.endpoint else ""
    bill = spent(estimate.usage, estimated=bool(estimate.endpoint))
    return f"{estimate.rows:,} rows would go to {estimate.model}{where}: {bill}"


def describe_probe(found: "Probed") -> str:
    where, price = f" at {found.endpoint}" if found.endpoint else "", found.price
    lines = [
        f"Model     {found.model}{where}, revision {found.revision or 'unknown'}",
        f"Scoring   {found.scoring} ({found.engine})",
        f"Offers    {', '.join(found.capabilities)}",
    ]
    if found.endpoint:
        listed = price and f"${price.input:g} in and ${price.output:g} out, a million tokens"
        lines.append(f"Price     {listed or 'not listed, so --max-cost needs --price'}")
        lines.append(f"Spent     {spent(found.usage)}")
    return "\n".join(lines)


def describe_result(result: "Result", out: Path) -> str:
    verdict = f"Verdict: {result.verdict}. " * bool(result.methods or result.verdict == "untested")
    lines = [verdict + headline(result), *findings(result)]
    lines += _describe_stages(result) * (len(result.stages) > 1)
    if result.verdict != "worse":
        lines += _describe_changes(result)
    run = shlex.quote(str(out))
    lines += [
        f"1,000 predictions take {thousand_predictions(result.prediction)}.",
        f"Spent {spent(result.usage)} in {result.seconds.search:,.1f} s.",
        f"Report: {out / 'report.html'}",
    ]
    if result.formats:
        lines.append(f"Export: bbt export {run} --format {'|'.join(result.formats)} --out PATH")
    return "\n".join([*lines, f"Next: bbt predict {run} DATA"])


def _describe_stages(result: "Result") -> list[str]:
    gains = result.metric + " and log loss" * bool(result.labels)
    lines = [f"Stages, with their gains in {gains} on the selection rows:"]
    for stage in result.stages:
        gain = " ".join(f"{g:+.3f}" for g in (stage.gain, stage.log_loss_gain) if g is not None)
        idle = stage.outcome == "skipped"
        cost = "too few errors were left" if idle else spent(stage.usage)
        lines.append(f"  {stage.method:<11} {stage.outcome:<9} {gain:>13}  {cost}")
    return lines


def _describe_changes(result: "Result") -> list[str]:
    best, lines = result.best, []
    if best.members:
        lines.append(
            "Parts, joined by rule:" if best.vote == "rule" else f"Ensemble, by {best.vote} vote:"
        )
        lines += [f"  {member.weight:.2f}  {member.template!r}" for member in best.members]
    elif best.template != result.baseline.template:
        lines.append(f"Template: {best.template!r}")
    if best.cues or best.label_words != result.baseline.label_words:
        read = f"Read from {best.readout_tokens} tokens, chiefly:" if best.cues else "Label words:"
        words = list(zip(result.labels, best.cues or best.label_words, strict=True))
        lines += [read, *(f"  {label}: {', '.join(own)}" for label, own in words[:_SHOWN_LABELS])]
        lines += [f"  and {len(words) - _SHOWN_LABELS} more labels"] * (len(words) > _SHOWN_LABELS)
    if best.instruction != result.baseline.instruction:
        lines.append(
            f"Instruction: {best.instruction!r}" if best.instruction else "No instruction."
        )
    if best.demos:
        picked = f", the nearest of {best.demos_stored:,}" * (best.demos_stored > best.demos)
        lines.append(f"Demonstrations: {best.demos} with each row{picked}.")
    lines += [f"Rows are rewritten: {best.rewriting}."] * bool(best.rewriting)
    lines += [f"It is put to up to {best.spans} spans of each row."] * bool(best.spans)
    if reasoning := best.reasoning:
        votes = f", by a vote of {reasoning.samples}" * (reasoning.samples > 1)
        lines.append(f"Reasoning: after {reasoning.trigger!r}{votes}.")
    return lines
