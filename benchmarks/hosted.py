"""A search through an OpenAI-compatible server, against a one-line instruction.

    python tests/llama.py HuggingFaceTB/SmolLM2-135M-Instruct --port 8080 &
    python benchmarks/hosted.py DATA --base-url http://127.0.0.1:8080/v1

The verdict is on held-out rows of the training file. Resumable.
"""

import argparse
from pathlib import Path

import bbt
from tasks import ONE_LINERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/hosted"))
    parser.add_argument("--model", default="openai:smollm2")
    parser.add_argument("--tasks", nargs="+", default=["agnews", "trec"], choices=list(ONE_LINERS))
    parser.add_argument("--method", default="ape,demos")
    parser.add_argument("--scoring", default="auto")
    parser.add_argument("--max-queries", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, default=1)
    args = parser.parse_args()
    print(
        "| Task | Scoring | Rows | Baseline | Winner | Gain (95% interval) | Verdict | Queries "
        "| Tokens | Seconds |\n" + "|---" * 10 + "|"
    )
    for task in args.tasks:
        result = bbt.optimize(
            args.data / task / "train.jsonl",
            model=args.model,
            base_url=args.base_url,
            out=args.out / f"{task}-{args.method}-{args.scoring}",
            instruction=ONE_LINERS[task],
            method=args.method,
            scoring=args.scoring,
            max_queries=args.max_queries,
            concurrency=args.concurrency,
        )
        gain, usage = result.difference, result.usage
        print(
            f"| {task} | {result.scoring} | {result.rows.holdout} | {result.baseline.score:.1%} "
            f"| {result.best.score:.1%} | {gain.estimate:+.1%} ({gain.low:+.1%} to "
            f"{gain.high:+.1%}) | {result.verdict} | {usage.queries:,} "
            f"| {usage.input_tokens + usage.output_tokens:,} | {result.seconds.search:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
