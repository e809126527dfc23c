"""One run at 16 shots and its figures on the first test rows, stored so that a pass can resume."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import f1_score, matthews_corrcoef

import bbt
from bbt.scoring.metrics import METRICS
from bbt.scoring.verdict import compare
from bbt.service.protocol import Backend
from bbt.storage import write_whole

SHOTS, TEST_ROWS = 16, 500
_BINS = 10
_LOPSIDED = 1.2
Figures = dict[str, Any]


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def pool(task: Path) -> list[dict[str, Any]]:
    """bbt takes the classes' shares from all the rows, so lopsided classes are cut to one size."""
    rows = read_rows(task / "train.jsonl")
    sizes, seen = Counter(row["label"] for row in rows).values(), Counter[str]()
    most = min(sizes) if max(sizes) > _LOPSIDED * min(sizes) else len(rows)
    kept = []
    for row in rows:
        seen[row["label"]] += 1
        kept += [row] * (seen[row["label"]] <= most)
    return kept


def measure(
    backend: Backend, task: Path, folder: Path, tested: int = TEST_ROWS, **options: Any
) -> Figures:
    # A finished run returns at once, and one with another model or other options is refused.
    result = bbt.optimize(pool(task), model=backend, out=folder, shots=SHOTS, holdout=0, **options)

    def figures() -> Figures:
        rows = read_rows(task / "test.jsonl")[:tested]
        lines = bbt.load(folder, model=backend, max_wait=options.get("max_wait")).predict(rows)
        truth, said = [row["label"] for row in rows], [line["label"] for line in lines]
        hits = np.array(truth) == np.array(said)
        sureness = np.array([max(line["probabilities"].values()) for line in lines])
        bins = np.minimum(sureness * _BINS, _BINS - 1).astype(int)
        f1 = f1_score(truth, said, labels=result.labels, average=None, zero_division=0)
        return {
            "accuracy": 100 * hits.mean(),
            "f1": dict(zip(result.labels, 100 * f1, strict=True)),
            "mcc": 100 * matthews_corrcoef(truth, said),
            "ece": np.abs(np.bincount(bins, sureness - hits)).sum() / len(rows),
            "queries": result.usage.queries,
            "calls": result.usage.queries / SHOTS / len(result.labels),
            "tokens": result.usage.input_tokens + result.usage.output_tokens,
            "members": result.prediction.queries,
            "templates": [one.template for one in result.best.members or [result.best]],
        }

    return stored(folder / "test.json", figures)


def stored(record: Path, figures: Callable[[], Figures]) -> Figures:
    if not record.exists():
        write_whole(record, json.dumps(figures()).encode())
    found: Figures = json.loads(record.read_text())
    return found


def mean(runs: list[Figures], name: str) -> float:
    return float(np.mean([run[name] for run in runs]))


def lead(old: list[bool], new: list[bool]) -> str:
    """In points, with the paired 95% interval that bbt's verdict uses."""
    first, second = (np.eye(2)[np.array(hits, int)] for hits in (old, new))
    gain = compare(METRICS["accuracy"], first, second, np.ones(len(old), int))
    points = (100 * (value or 0) for value in (gain.estimate, gain.low, gain.high))
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*points)


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
