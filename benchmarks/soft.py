"""Test accuracy of the soft-prompt methods beside calibration, at 16 shots.

    python benchmarks/soft.py DATA --out runs/soft

`start` is `calibrate` behind the words that `soft` starts from: the gain before any search.
Resumable: finished runs are read back, and a stopped one continues from its journal.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import bbt
from bbt.methods.soft import Soft
from bbt.service.protocol import Backend
from tasks import TASKS

SHOTS = 16
SOFT_QUERIES = 10_000
PAPER_METHODS = ("bbt", "bbtv2")


def measure(
    backend: Backend, data: Path, out: Path, task: str, method: str, seed: int, calls: int
) -> dict[str, Any]:
    paper = method in PAPER_METHODS
    folder = out / (f"{task}-{method}-{seed}" + (f"-{calls}" if paper else ""))
    record = folder / "test.json"
    if not record.exists():
        result = bbt.optimize(
            data / task / "train.jsonl",
            model=backend,
            out=folder,
            method="calibrate" if method == "start" else method,
            instruction=Soft().text.strip() if method == "start" else None,
            settings={method: {"calls": calls}} if paper else {},
            max_queries=10**7 if paper else SOFT_QUERIES,
            shots=SHOTS,
            holdout=0,
            seed=seed,
            **TASKS[task],
        )
        tested = bbt.load(folder, model=backend).evaluate(data / task / "test.jsonl")
        figures = {
            "accuracy": 100 * tested["score"],
            "queries": result.usage.queries,
            "tokens": result.usage.input_tokens,
            "seconds": result.seconds.search,
        }
        record.write_text(json.dumps(figures))
    stored: dict[str, Any] = json.loads(record.read_text())
    return stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/soft"))
    parser.add_argument("--model", default="hf:FacebookAI/roberta-base")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument(
        "--methods", nargs="+", default=["none", "calibrate", "start", "soft", *PAPER_METHODS]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--calls", type=int, default=1000, help="for the papers' methods")
    args = parser.parse_args()
    backend = bbt.open_backend(args.model)
    print(f"{backend.facts.name} ({backend.facts.engine})\n")
    print(
        "| Task | Method | Accuracy | By seed | Queries | Tokens | Seconds |\n" + "|---" * 7 + "|"
    )
    for task in args.tasks:
        for method in args.methods:
            runs = defaultdict(list)
            for seed in args.seeds[: 1 if method in ("none", *PAPER_METHODS) else None]:
                figures = measure(backend, args.data, args.out, task, method, seed, args.calls)
                for name, value in figures.items():
                    runs[name].append(value)
            mean = {name: statistics.mean(values) for name, values in runs.items()}
            each = ", ".join(f"{accuracy:.1f}" for accuracy in runs["accuracy"])
            print(
                f"| {task} | {method} | {mean['accuracy']:.1f} | {each} | {mean['queries']:,.0f} "
                f"| {mean['tokens']:,.0f} | {mean['seconds']:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
