"""How far `ape`'s race falls short of scoring every instruction on every row.

    python benchmarks/racing.py DATA --out runs/racing

A proposer writes the candidates and a real model scores them all, once. Each race then replays
those scores under its own seed, with a third of the queries. Resumable.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import bbt
from bbt.arrays import Floats
from bbt.service.protocol import Backend, Capability, Facts, ScoreRequest, Sizes
from tasks import ONE_LINERS

ROWS, CANDIDATES = 300, 35
open_once = cache(bbt.open_backend)


class Remembering:
    """A model that scores a row under an instruction only once."""

    def __init__(self, model: str, path: Path) -> None:
        self._model, self._path = model, path
        self.scores: dict[str, dict[str, list[float]]] = {}
        if path.exists():
            self.scores = json.loads(path.read_text())
        self.facts = Facts(name=model, revision="", capabilities=(Capability.CHOSEN_TOKENS,))

    def save(self) -> None:
        self._path.write_text(json.dumps(self.scores))

    def tokenize(self, text: str) -> tuple[int, ...]:
        return ()

    def measure(self, request: Any) -> Sizes:
        return Sizes(np.ones(len(request.texts), np.int64), (False,) * len(request.texts))

    def score(self, request: ScoreRequest, on_done: Callable[[int], None] | None = None) -> Floats:
        known = self.scores.setdefault(request.texts[0].instruction, {})
        if new := tuple(text for text in request.texts if text.fields[0] not in known):
            model: Any = open_once(self._model)
            scores = model.score(replace(request, texts=new))[0].tolist()
            known.update(zip((text.fields[0] for text in new), scores, strict=True))
        return np.array([[known[text.fields[0]] for text in request.texts]])


def search(backend: Backend, rows: list[Any], instruction: str, **options: Any) -> bbt.Result:
    with tempfile.TemporaryDirectory() as out:
        return bbt.optimize(rows, model=backend, out=out, instruction=instruction, **options)


def propose(task: str, rows: list[Any], args: argparse.Namespace) -> list[str]:
    """The one-line instruction, then those that `ape` has the proposer write."""
    path = args.out / f"{task}-candidates.json"
    if not path.exists():
        backend = remembering(task, args)
        search(
            backend,
            rows,
            ONE_LINERS[task],
            proposer=open_once(args.proposer),
            method="ape",
            settings={"ape": {"candidates": CANDIDATES, "rounds": 1}},
            holdout=0,
        )
        backend.save()
        path.write_text(json.dumps(list(dict.fromkeys([ONE_LINERS[task], *backend.scores]))))
    return list(json.loads(path.read_text()))


def remembering(task: str, args: argparse.Namespace) -> Remembering:
    return Remembering(args.model, args.out / f"{task}-{args.model.rpartition('/')[2]}.json")


def exhaustive(backend: Remembering, rows: list[Any], instruction: str) -> Floats:
    """1 for each row that the instruction gets right."""
    with tempfile.TemporaryDirectory() as out:
        bbt.optimize(
            rows, model=backend, out=out, instruction=instruction, method="none", holdout=0
        )
        predictions = bbt.load(out, model=backend).predict(rows)
    return np.array([p["label"] == r["label"] for p, r in zip(predictions, rows, strict=True)])


def report(task: str, args: argparse.Namespace) -> None:
    lines = (args.data / task / "train.jsonl").read_text("utf-8").splitlines()
    rows = [json.loads(lines[i]) for i in np.random.default_rng(0).permutation(len(lines))[:ROWS]]
    first, *others = candidates = propose(task, rows, args)
    backend = remembering(task, args)
    hits = np.array([exhaustive(backend, rows, instruction) for instruction in candidates])
    backend.save()
    accuracy = 100 * hits.mean(axis=1)
    raced, even, queries = [], [], []
    for seed in range(args.seeds):
        result = search(
            backend,
            rows,
            first,
            method="ape",
            settings={"ape": {"instructions": others, "candidates": 0, "rounds": 1}},
            max_queries=hits.size // 3,
            holdout=0,
            seed=seed,
        )
        raced.append(accuracy.max() - accuracy[candidates.index(result.best.instruction)])
        queries.append(result.usage.queries)
        third = np.random.default_rng(seed).permutation(ROWS)[: ROWS // 3]
        even.append(accuracy.max() - accuracy[hits[:, third].sum(axis=1).argmax()])
    cells = [
        f"{np.mean(lost):.2f} | {np.mean(np.round(lost, 6) <= 1):.0%}" for lost in (raced, even)
    ]
    spread = ", ".join(f"{value:.1f}" for value in np.percentile(accuracy, [0, 50, 100]))
    print(
        f"| {task} | {len(candidates)} | {spread} | {np.mean(queries) / hits.size:.0%} "
        f"| {' | '.join(cells)} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/racing"))
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--proposer", default="hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tasks", nargs="+", default=["sst2", "trec"])
    parser.add_argument("--seeds", type=int, default=50)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    print(
        "| Task | Candidates | Worst, median, best | Queries | Race: points lost | Within 1 "
        "| Even: points lost | Within 1 |\n" + "|---" * 8 + "|"
    )
    for task in args.tasks:
        report(task, args)


if __name__ == "__main__":
    main()
