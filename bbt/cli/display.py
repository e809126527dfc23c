"""What the command line shows. Progress and notices go to stderr."""

import logging
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

    from bbt.runs.result import Bill, Estimate, Preview, Probed, Result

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
        lines[-1] += (
            f". The smallest gain that they could show is above {gains.least:.3f}, and more "
            f"likely {gains.usual:.3f}"
        )
    for service in plan.services:
        seen = _SEEN[service.role]
        lines.append(f"Data      {service.endpoint} ({service.model}) will see {seen}")
    if plan.services or {"ape", "reflect", "demos", "reason"} & {
        stage.method for stage in plan.stages
    }:
        lines.append(
            "Data      Demonstrations keep rows verbatim in prompt.json. The journal keeps replies "
            "verbatim, and they can quote rows"
        )
    bill = _describe_bill(plan.usage, estimated=bool(plan.services))
    lines.append(f"At most   {bill}")
    if not plan.probed:
        lines.append(
            "          A model that must reason takes many more tokens. The probe finds that out, "
            "and the caps hold either way"
        )
    return "\n".join(lines)


def describe_estimate(estimate: "Estimate") -> str:
    where = f" at {estimate.endpoint}" if estimate.endpoint else ""
    bill = _describe_bill(estimate.usage, estimated=bool(estimate.endpoint))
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
        lines.append(f"Spent     {_describe_bill(found.usage)}")
    return "\n".join(lines)


def describe_result(result: "Result", out: Path) -> str:
    difference = result.difference
    if result.verdict == "untested":
        lines = ["Verdict: untested. No rows were held out, so there is no score to show."]
    elif not result.methods:
        lines = [
            f"The baseline's {result.metric} is {result.baseline.score:.3f} on "
            f"{result.rows.holdout:,} held-out rows."
        ]
    else:
        lines = [
            f"Verdict: {result.verdict}. On {result.rows.holdout:,} held-out rows, {result.metric} "
            f"went from {result.baseline.score:.3f} to {result.best.score:.3f}.",
            f"The gain is {difference.estimate:+.3f} (95% interval {difference.low:+.3f} to "
            f"{difference.high:+.3f}).",
        ]
        if result.verdict == "unclear":
            lines.append(f"These rows could only show a gain above {difference.detectable:.3f}.")
        if result.verdict == "worse":
            lines.append("The baseline is kept.")
        if result.looks > 1:
            lines.append(
                f"The interval is wider because this is look {result.looks} at these rows."
            )
    if result.baseline.unread or result.best.unread:
        some = (
            f"{result.baseline.unread:,} of the baseline's replies and {result.best.unread:,} of "
            "the winner's"
        )
        lines.append(
            f"No label could be read in {some}. Those rows got a guess."
            if result.labels
            else f"{some} were empty or reached --max-output-tokens. They count as written."
        )
    lines += _describe_stages(result) * (len(result.stages) > 1)
    if result.verdict != "worse":
        lines += _describe_changes(result)
    each = result.prediction
    cost = f", ${1000 * each.cost_usd:,.4f} a thousand" if each.cost_usd else ""
    queries = "1 query" if each.queries == 1 else f"{each.queries} queries"
    about = "about" if result.labels and not result.best.reasoning else "up to"
    lines.append(f"A prediction takes {queries} and {about} {each.tokens:,} tokens{cost}.")
    lines.append(f"Spent {_describe_bill(result.usage)} in {result.seconds.search:,.1f} s.")
    return "\n".join([*lines, f"Next: bbt predict {shlex.quote(str(out))} DATA"])


def _describe_stages(result: "Result") -> list[str]:
    gains = result.metric + " and log loss" * bool(result.labels)
    lines = [f"Stages, with their gains in {gains} on the selection rows:"]
    for stage in result.stages:
        gain = " ".join(f"{g:+.3f}" for g in (stage.gain, stage.log_loss_gain) if g is not None)
        idle = stage.outcome == "skipped"
        cost = "too few errors were left" if idle else _describe_bill(stage.usage)
        lines.append(f"  {stage.method:<11} {stage.outcome:<9} {gain:>13}  {cost}")
    return lines


def _describe_changes(result: "Result") -> list[str]:
    best, lines = result.best, []
    if best.members:
        lines.append(f"Ensemble, by {best.vote} vote:")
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
    if reasoning := best.reasoning:
        votes = f", by a vote of {reasoning.samples}" * (reasoning.samples > 1)
        lines.append(f"Reasoning: after {reasoning.trigger!r}{votes}.")
    return lines


def _describe_bill(bill: "Bill", *, estimated: bool = False) -> str:
    about, tokens = "about " * estimated, bill.input_tokens + bill.output_tokens
    cost = "" if bill.cost_usd is None else f", {about}${bill.cost_usd:,.4f}"
    return f"{bill.queries:,} queries, {about}{tokens:,} tokens{cost}"
