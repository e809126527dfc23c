"""Times every command and method, on small and large inputs that nothing was tuned to.

    python benchmarks/sweep.py [methods commands slots local]

Rows are made up. All but `local` use a scripted model, so that the time is bbt's own.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import bbt
from bbt.methods import METHODS
from measuring import table
from scripted import WORDS, Scripted, endpoint, make_rows
from servers import serving

QUERIES, SLOTS, LATENCY = 2000, 32, 0.2
# Rows, labels and words a row. No labels means free text.
SIZES = {
    "30 rows": (30, 2, 8),
    "100,000 rows": (100_000, 2, 8),
    "77 labels, long rows": (3000, 77, 200),
    "Free text": (3000, 0, 8),
}
LOCAL = {"Masked": "FacebookAI/roberta-base", "Causal": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LOCAL["Encoder-decoder"] = "google/flan-t5-small"
_FOLDERS = count()
# In a small process of its own, since a child's peak begins at its parent's size.
_MEASURED = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@contextmanager
def clocked(owner: Any, *names: str) -> Iterator[list[float]]:
    """The seconds of each outermost call to these methods."""
    seconds: list[float] = []
    running: list[str] = []

    def timed(name: str, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        running.append(name)
        start = time.perf_counter()
        try:
            return method(*args, **options)
        finally:
            running.pop()
            seconds.extend([time.perf_counter() - start] * (not running))

    for name in names:
        setattr(owner, name, partial(timed, name, getattr(owner, name)))
    yield seconds
    for name in names:
        delattr(owner, name)


def fresh(folder: Path) -> Path:
    return folder / str(next(_FOLDERS))


def prepared(method: str, rows: list[dict[str, Any]], source: Path) -> tuple[Any, dict[str, Any]]:
    """The rows and settings that the method needs."""
    answers = [row.get("label") or row["output"] for row in rows]
    if method == "spans" and "output" in rows[0]:
        pairs = zip(rows, answers, strict=True)
        return [{"text": r["text"], "entities": [{"text": a, "type": a[:1]}]} for r, a in pairs], {}
    corpus = [f"{row['text']} is {WORDS[i % 40]} {answers[i]}." for i, row in enumerate(rows)]
    labels = list(dict.fromkeys(answers))
    groups = (
        [labels[i::9] for i in range(9)],
        [labels[i : i + 9] for i in range(0, len(labels), 9)],
    )
    groups = groups if len(labels) > 9 else ([labels[:1], labels[1:]],) * 2
    parts = [
        {
            "template": f"{{text}} {WORDS[i]} {{answer}}",
            "answers": dict(zip(WORDS, own, strict=False)),
        }
        for i, own in enumerate(groups)
    ]
    settings: dict[str, dict[str, Any]] = {
        "mine": {"corpus": corpus, "sources": "middle"},
        "pretrain": {"corpus": corpus},
        "transfer": {"runs": source},
        "share": {"tasks": [{"data": make_rows(60, 3, 8)}]},
        "compose": {"parts": parts},
    }
    return rows, {method: settings[method]} if method in settings else {}


def methods(folder: Path, args: argparse.Namespace) -> str:
    """Seconds of `bbt.optimize` without the model's, and in brackets those of the search alone."""
    model, cells = Scripted(), dict[str, list[str]]()
    run = partial(bbt.optimize, model=model)
    for size in SIZES.values():
        rows = make_rows(*size)
        run(rows[:300], out=(source := fresh(folder)), method="none")
        for method in args.methods:
            own, settings = prepared(method, rows, source)
            queries = QUERIES * (1 + size[1] // 16)
            start = time.perf_counter()
            try:
                with clocked(model, "score", "list_top", "generate", "measure") as theirs:
                    result = run(
                        own,
                        out=fresh(folder),
                        method=method,
                        settings=settings,
                        max_queries=queries,
                    )
                whole, search = time.perf_counter() - start, result.seconds.search
                cell = f"{whole - sum(theirs):.1f} ({max(0, search - sum(theirs)):.1f})"
            except bbt.InputError as error:
                cell = "" if " is for " in str(error) else "refused"
            cells.setdefault(f"`{method}`", []).append(cell)
            print(size, method, cell, file=sys.stderr, flush=True)
    return table(["Method", *SIZES], [[name, *own] for name, own in cells.items()])


def command(*words: object) -> tuple[float, float]:
    """Seconds, and peak MiB."""
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, *map(str, words)], capture_output=True, check=True
    )
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak


def commands(folder: Path, args: argparse.Namespace) -> str:
    """Through the command line and HTTP."""
    cells = dict[str, list[str]]()
    with endpoint(0) as url:
        reached = ("--model", "openai:scripted", "--base-url", url)
        # One prompt answers files of every size.
        options: dict[str, Any] = {
            "model": "openai:scripted",
            "base_url": url,
            "method": "verbalizer",
        }
        bbt.optimize(make_rows(30, 2, 8), out=(fixed := fresh(folder)), **options)
        for rows in args.rows:
            data, run = fresh(folder).with_suffix(".csv"), fresh(folder)
            with data.open("w", newline="") as file:
                csv.writer(file).writerows(
                    [("text", "label"), *(r.values() for r in make_rows(rows, 2, 8))]
                )
            optimize = ("optimize", data, *reached, "--out", run, "--max-queries", QUERIES)
            steps = {
                "`optimize --dry-run`": (*optimize, "--dry-run"),
                "`optimize`": optimize,
                "The same again": optimize,
                "`predict`": ("predict", fixed, data),
                "`evaluate`": ("evaluate", fixed, data),
                "`export`": ("export", run, "--format", "python", "--out", run / "tuned.py"),
                "`report`": ("report", run),
                "`probe`": ("probe", *reached),
            }
            for name, words in steps.items():
                cells.setdefault(name, []).append(
                    "{:.1f} s, {:.0f} MiB".format(*command("-m", "bbt", *words))
                )
                print(rows, name, cells[name][-1], file=sys.stderr, flush=True)
    helping, numpy = (
        min(command(*words)[0] for _ in range(5))
        for words in (("-m", "bbt", "--help"), ("-c", "import numpy"))
    )
    found = table(
        ["Command", *(f"{n:,} rows" for n in args.rows)], [[k, *v] for k, v in cells.items()]
    )
    return f"{found}\n\n`--help`: {helping:.3f} s, {helping / numpy:.1f} times an import of NumPy"


def slots(folder: Path, args: argparse.Namespace) -> str:
    """How busy `auto` keeps its request slots, probe and verdict included."""
    found = []
    with endpoint(LATENCY) as url:
        for name, rows in (
            ("2 labels", make_rows(3000, 2, 8)),
            ("Free text", make_rows(3000, 0, 8)),
        ):
            options = {"model": "openai:scripted", "base_url": url, "concurrency": SLOTS}
            result = bbt.optimize(rows, out=fresh(folder), **options)  # type: ignore[arg-type]
            queries, seconds = result.usage.queries, result.seconds.search
            found.append(
                [
                    name,
                    f"{queries:,}",
                    f"{seconds:.1f}",
                    f"{queries * LATENCY / SLOTS / seconds:.0%}",
                ]
            )
    return table(["Task", "Queries", "Seconds", "Slots busy"], found)


def local(folder: Path, args: argparse.Namespace) -> str:
    """Of `auto` on real models: the share outside the engine, a replay, and the same over HTTP."""
    from bbt_backends.hf.backend import LocalBackend

    found = []
    for kind, name in LOCAL.items():
        model = LocalBackend.load(name)
        with serving(name) as url:
            for task, labels in (("Labels", 2), ("Free text", 0)):
                rows, out = make_rows(300, labels, 8), fresh(folder)
                run = partial(bbt.optimize, rows, max_queries=args.local_queries)
                start = time.perf_counter()
                with clocked(model, "run", "generate") as theirs:
                    run(model=model, out=out)
                whole = (middle := time.perf_counter()) - start
                run(model=f"hf:{name}", out=out)
                replay = (end := time.perf_counter()) - middle
                run(model=f"bbt:{name}", base_url=url, out=fresh(folder))
                served = time.perf_counter() - end
                figures = (
                    f"{whole:.1f}",
                    f"{1 - sum(theirs) / whole:.1%}",
                    f"{replay:.2f}",
                    f"{served:.1f}",
                )
                found.append([kind, task, *figures])
                print(*found[-1], file=sys.stderr, flush=True)
    return table(["Model", "Task", "Seconds", "bbt's own", "Replay", "Over HTTP"], found)


def main() -> None:
    parts = {part.__name__: part for part in (methods, commands, slots, local)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--methods", nargs="+", default=["auto", *METHODS])
    parser.add_argument("--rows", nargs="+", type=int, default=[30, 10_000, 100_000])
    parser.add_argument("--local-queries", type=int, default=400)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        # The first run pays for the imports.
        bbt.optimize(
            make_rows(30, 2, 8), model=Scripted(), out=fresh(Path(folder)), max_queries=300
        )
        for name in args.parts:
            print(f"\n{parts[name].__doc__}\n\n{parts[name](Path(folder), args)}", flush=True)


if __name__ == "__main__":
    main()
