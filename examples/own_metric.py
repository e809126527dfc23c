"""Free-text answers under a metric of your own, from async code."""

import asyncio
from datetime import date, timedelta

import bbt

days = [date(2020, 1, 5) + timedelta(days=67 * i) for i in range(30)]
rows = [{"input": f"{day.day} {day:%B %Y}", "output": day.isoformat()} for day in days]


def same_day(row, output):
    """A score from 0 to 1, and feedback that the method `reflect` would pass to its proposer."""
    try:
        return date.fromisoformat(output) == date.fromisoformat(row["output"]), ""
    except ValueError:
        return 0, "Write the date alone, as YYYY-MM-DD."


async def main():
    result = await bbt.aoptimize(
        rows,
        model="hf:HuggingFaceTB/SmolLM2-135M",
        out="runs/dates",
        method="demos",
        settings={"demos": {"count": 4}},
        metric=same_day,
        max_output_tokens=14,
        max_queries=50,
    )
    print(result.verdict, result.baseline.score, result.best.score)
    print(await bbt.load("runs/dates").apredict([{"input": "4 July 2031"}]))


asyncio.run(main())
