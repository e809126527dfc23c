"""A soft prompt for free text on E2E, and the reasoning methods on GSM8K.

    python benchmarks/writing.py DATA soft --out runs/writing
    python benchmarks/writing.py DATA reason --out runs/writing

Each is judged on the first test rows. Resumable.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import bbt
from bbt.methods.reason import IN_PARTS, TRIGGERS
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.prompt import Prompt
from bbt.prompts.reasoning import Reasoning
from bbt.runs.options import Access
from bbt.scoring.text_metrics import final_number
from measuring import Figures, lead, read_rows, stored, table

TEST_ROWS = {"soft": 200, "reason": 50}
# Training rows in which worked examples are looked for.
_TRIED_ROWS = 32


def soft(args: argparse.Namespace) -> str:
    model, task = args.model, args.data / "e2e"
    result = bbt.optimize(
        task / "train.jsonl",
        model=model,
        out=args.out / f"e2e-{model.rpartition('/')[2]}",
        holdout=read_rows(task / "test.jsonl")[: args.rows or TEST_ROWS["soft"]],
        instruction="Describe the restaurant in a sentence.",
        method="soft",
        metric="rouge_l",
        max_queries=args.max_queries,
    )
    gain = result.difference
    return (
        f"{model}: ROUGE-L {result.baseline.score:.3f} to {result.best.score:.3f}, "
        f"{result.verdict} ({gain.low:+.3f} to {gain.high:+.3f}), "
        f"{result.usage.queries:,} queries, {result.seconds.search:,.0f} s"
    )


def reason(args: argparse.Namespace) -> str:
    """Each way by itself, since the method would return only the one that wins its race."""
    model, task = bbt.open_backend(args.model), args.data / "gsm8k"
    train = read_rows(task / "train.jsonl")
    test = read_rows(task / "test.jsonl")[: args.rows or TEST_ROWS["reason"]]
    options = {"method": "none", "metric": "number_match", "holdout": 0}
    bbt.optimize(train, model=model, out=args.out / "gsm8k", **options)  # type: ignore[arg-type]
    start = bbt.load(args.out / "gsm8k")
    plain = start.prompt.members[0]

    def answered(name: str, prompt: Prompt, rows: list[Figures]) -> Figures:
        def figures() -> Figures:
            lines = bbt.Predictor(prompt, start.origin, model, Access()).predict(rows)
            said = (final_number(line["output"]) for line in lines)
            hits = [n == final_number(row["output"][0]) for n, row in zip(said, rows, strict=True)]
            return {"lines": lines, "hits": hits}

        return stored(args.out / f"gsm8k-{name.lower().replace(' ', '-')}.json", figures)

    thinking, steps = partial(replace, plain), Reasoning(trigger=TRIGGERS[0])
    tried = answered("training", thinking(reasoning=steps), train[:_TRIED_ROWS])
    right = [
        Demo({"input": row["input"]}, row["output"][0], line["reasoning"])
        for row, line, hit in zip(train, tried["lines"], tried["hits"], strict=False)
        if hit and "reasoning" in line
    ][:3]
    ways = {
        "The default prompt": plain,
        "Step by step": thinking(reasoning=steps),
        "Least to most": thinking(reasoning=Reasoning(trigger=IN_PARTS, parts=3)),
        f"{len(right)} worked examples": thinking(
            reasoning=steps, demos=Demos(tuple(right), len(right))
        ),
        "A vote of three": thinking(reasoning=Reasoning(trigger=TRIGGERS[0], samples=3)),
    }
    hits = {name: answered(name, prompt, test)["hits"] for name, prompt in ways.items()}
    rows = [
        [
            name,
            f"{100 * np.mean(own):.0f}",
            lead(hits["The default prompt"], own),
            str(ways[name].queries),
        ]
        for name, own in hits.items()
    ]
    return table(["", "Right", "Lead, with its 95% interval", "Queries a row"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["soft", "reason"])
    parser.add_argument("--out", type=Path, default=Path("runs/writing"))
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, help="of the test file")
    parser.add_argument("--max-queries", type=int, default=4000)
    args = parser.parse_args()
    print((soft if args.part == "soft" else reason)(args))


if __name__ == "__main__":
    main()
