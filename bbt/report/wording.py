"""Sentences that the terminal and the report share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bbt.report.result import Bill, PerRow, Result


def headline(result: "Result") -> str:
    if result.verdict == "untested":
        return "No rows were held out, so there is no score to show."
    rows, before, after = (
        f"{result.rows.holdout:,} held-out rows",
        result.baseline.score,
        result.best.score,
    )
    if not result.methods:
        return f"The baseline's {result.metric} is {before:.3f} on {rows}."
    return f"On {rows}, {result.metric} went from {before:.3f} to {after:.3f}."


def findings(result: "Result") -> list[str]:
    """What must be known beside the headline."""
    gain, lines = result.difference, []
    if result.methods and gain.estimate is not None:
        lines.append(
            f"The gain is {gain.estimate:+.3f} (95% interval {gain.low:+.3f} to {gain.high:+.3f})."
        )
        if result.verdict == "unclear" and (gain.detectable or 0) >= 1:
            lines.append("These rows are too few to show any gain.")
        elif result.verdict == "unclear":
            lines.append(f"These rows could only show a gain above {gain.detectable:.3f}.")
        if result.verdict == "worse":
            lines.append("The baseline is kept.")
        if result.looks > 1:
            lines.append(
                f"The interval is wider because this is look {result.looks} at these rows."
            )
    if result.rows.written:
        lines.append(
            f"The search also learned from {result.rows.written:,} model-written rows. None was "
            "held out."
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
    return lines


def spent(bill: "Bill", *, estimated: bool = False) -> str:
    about, tokens = "about " * estimated, bill.input_tokens + bill.output_tokens
    cost = "" if bill.cost_usd is None else f", {about}${bill.cost_usd:,.4f}"
    return f"{bill.queries:,} queries, {about}{tokens:,} tokens{cost}"


def thousand_predictions(each: "PerRow") -> str:
    about = "up to" if each.is_bound else "about"
    cost = f", ${1000 * each.cost_usd:,.4f}" if each.cost_usd else ""
    return f"{1000 * each.queries:,} queries and {about} {1000 * each.tokens:,} tokens{cost}"
