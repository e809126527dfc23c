"""`auto` on the seven tasks of the BBT paper, given only the paper's template and label words.

    python benchmarks/paper.py DATA --out runs/paper

With --hub, tasks that DATA lacks are first fetched into it. Writes table.md and accuracy.svg.
Resumable: finished runs are read back, and every reply is stored for all runs to share.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

import bbt
from hub import download
from measuring import SHOTS, Figures, mean, measure, read_rows, table
from stored import Stored, TopOnly
from tasks import PAPER

CALLS = 80
SIX = ("sst2", "yelp", "agnews", "dbpedia", "snli", "rte")
ROWS = {
    "start": "The paper's prompt",
    "verbalizer": "The same, with a readout",
    "words": "The best single template, plain label words",
    "single": "`auto`'s first template, with a readout",
    "auto": "`auto`",
    "top20": "`auto`, top 20 only",
    "top5": "`auto`, top 5 only",
}
# Accuracy on SIX, from the README of QiushiSun/BBT-RGB. Each took about 8,000 calls.
PUBLISHED = {
    "BBT": (89.56, 91.50, 81.51, 79.99, 46.58, 52.59),
    "BBTv2": (90.33, 92.86, 85.28, 93.64, 57.27, 56.68),
    "BBT-RGB": (92.89, 94.20, 85.60, 94.41, 60.71, 61.82),
}
PUBLISHED_CALLS = 8000
Runs = dict[str, list[Figures]]


def run_task(model: Stored, task: str, args: argparse.Namespace) -> Runs:
    labels = {row["label"] for row in read_rows(args.data / task / "train.jsonl")}
    runs: Runs = defaultdict(list)

    def run(name: str, seed: int, backend: Any = model, **options: Any) -> Figures:
        options = PAPER[task] | {"seed": seed, "max_queries": CALLS * SHOTS * len(labels)} | options
        folder = args.out / f"{task}-{name}-{seed}"
        runs[name].append(measure(backend, args.data / task, folder, **options))
        print(f"{folder.name}: {runs[name][-1]['accuracy']:.1f}", flush=True)
        return runs[name][-1]

    run("start", 0, method="none")
    for seed in args.seeds:
        run("verbalizer", seed, method="verbalizer")
        best, *_ = run("auto", seed)["templates"]
        run("single", seed, method="verbalizer", template=best)
    found = dict.fromkeys(template for run in runs["auto"] for template in run["templates"])
    settings = {} if args.search_again else {"templates": {"candidates": 0, "templates": [*found]}}
    run("words", args.seeds[0], method="templates", settings=settings)
    for top in (20, 5):
        run(f"top{top}", args.seeds[0], TopOnly(model, top), settings=settings)
    return runs


def accuracy_table(results: dict[str, Runs]) -> str:
    six = [task for task in SIX if task in results]
    rows = []
    for name, title in ROWS.items():
        means = [mean(results[task][name], "accuracy") for task in six]
        cells = [f"{value:.1f}" for value in (*means, np.mean(means or [np.nan]))]
        if runs := results.get("mrpc", {}).get(name):
            f1 = np.mean([run["f1"]["equivalent"] for run in runs])
            cells.append(f"{mean(runs, 'accuracy'):.1f}, {f1:.1f}, {mean(runs, 'mcc'):.1f}")
        rows.append([title, *cells])
    return table(["", *six, "Mean", *["mrpc: accuracy, F1, MCC"] * ("mrpc" in results)], rows)


def auto_table(results: dict[str, Runs]) -> str:
    rows = [
        [
            task,
            ", ".join(f"{run['accuracy']:.1f}" for run in runs["auto"]),
            ", ".join(f"{run['calls']:.0f}" for run in runs["auto"]),
            f"{mean(runs['auto'], 'queries'):,.0f}",
            ", ".join(str(run["members"]) for run in runs["auto"]),
            f"{mean(runs['start'], 'ece'):.3f}",
            f"{mean(runs['auto'], 'ece'):.3f}",
        ]
        for task, runs in results.items()
    ]
    return table(["Task", "By seed", "Calls", "Queries", "Members", "Start's ECE", "ECE"], rows)


def plot(results: dict[str, Runs], path: Path) -> None:
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    panels = iter(figure.subplots(2, 4, sharex=True).flat)
    for (task, runs), panel in zip(results.items(), panels, strict=False):
        steps = [runs[name] for name in ("verbalizer", "auto")]
        points = [[mean(own, name) for own in steps] for name in ("queries", "accuracy")]
        panel.axhline(mean(runs["start"], "accuracy"), color="grey", ls=":", label="Start")
        panel.plot(*points, "o-", label="bbt: verbalizer, then auto")
        call = runs["auto"][0]["queries"] / runs["auto"][0]["calls"]
        for (name, scores), mark in zip(PUBLISHED.items(), "s^D", strict=True):
            if task in SIX:
                panel.plot(call * PUBLISHED_CALLS, scores[SIX.index(task)], mark, label=name)
        panel.set(title=task, xscale="log")
        panel.tick_params(labelbottom=True)
    for unused in panels:
        unused.axis("off")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc=(0.78, 0.18))
    figure.supxlabel("Queries")
    figure.supylabel("Test accuracy")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bbt"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--hub", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--model", default="hf:FacebookAI/roberta-large")
    parser.add_argument("--tasks", nargs="+", default=list(PAPER), choices=list(PAPER))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--search-again",
        action="store_true",
        help="with plain words and top-k access, race the whole bank and not only auto's templates",
    )
    args = parser.parse_args()
    for task in args.tasks if args.hub else ():
        download(task, args.data)
    model = Stored(bbt.open_backend(args.model), args.out)
    results = {task: run_task(model, task, args) for task in args.tasks}
    text = f"{accuracy_table(results)}\n\n{auto_table(results)}\n"
    (args.out / "table.md").write_text(text)
    plot(results, args.out / "accuracy.svg")
    print(f"\n{model.facts.name} ({model.facts.engine})\n\n{text}")


if __name__ == "__main__":
    main()
