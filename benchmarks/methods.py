"""Each method of the toolbox on data that suits it, beside the prompt that it starts from.

    python benchmarks/methods.py DATA --out runs/methods

Scores are on rows of the training pool that no run has seen, since they decide what `auto` uses.
Two cells say that they are on test rows. Resumable.
"""

import argparse
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import bbt
from bbt.data.examples import read_solved
from bbt.data.read import read_table
from bbt.scoring.text_metrics import TEXT_METRICS
from measuring import Figures, lead, read_rows, stored, table
from servers import CHAT_MODEL
from tasks import PAPER, TASKS

MODEL = "FacebookAI/roberta-base"
SCORED_ROWS, LAMA_ROWS = 300, 200
LAMA = {
    "P176": "{subject} is produced by {answer} .",
    "P19": "{subject} was born in {answer} .",
    "P106": "{subject} is a {answer} by profession .",
}
QUESTION = {
    "template": "{text} The answer is a {answer}.",
    "label_words": TASKS["trec"]["label_words"],
}
TREC_PARTS = [
    {
        "template": "{text} The answer is a {answer}.",
        "answers": {
            "name": ["Human", "Location", "Entity"],
            "number": ["Number"],
            "definition": ["Description", "Abbreviation"],
        },
    },
    {
        "template": "{text} I want to know the {answer}.",
        "answers": {
            "person": ["Human"],
            "place": ["Location"],
            "thing": ["Entity", "Description", "Number"],
            "meaning": ["Abbreviation"],
        },
    },
]


@dataclass(frozen=True)
class Cell:
    """`method` is set against `baseline`, on the same rows and under the same cap."""

    task: str
    method: str
    baseline: str
    options: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    queries: int = 2500
    note: str = ""
    unseen: str = ""  # a label whose training rows are removed
    on_test: bool = False
    proposes: bool = False

    @property
    def name(self) -> str:
        return "-".join(filter(None, (Path(self.task).name, self.method, self.note))).replace(
            " ", "-"
        )


def cells(data: Path, out: Path) -> list[Cell]:
    def lama(relation: str, method: str, **more: Any) -> Cell:
        options = {"label": "object", "task": "generate", "template": LAMA[relation]}
        settings = {"mine": {"corpus": data / "lama" / relation / "corpus.txt"}}
        settings = more.pop("settings", settings)
        return Cell(f"lama/{relation}", method, "none", options, settings, **more)

    def paraphrase(note: str, **settings: Any) -> Cell:
        cell = lama("P176", "paraphrase", settings={"paraphrase": settings}, note=note, queries=600)
        return replace(cell, proposes="sources" in settings)

    review, news, trec = (
        {**one, "shots": 16} for one in (PAPER["sst2"], PAPER["agnews"], QUESTION)
    )
    reviews = read_rows(data / "sst2" / "train.jsonl")[SCORED_ROWS:]
    questions = {"data": read_rows(data / "trec" / "train.jsonl")[SCORED_ROWS:], **QUESTION}
    few = {**trec, "shots": 2}
    chain, source = "mine,paraphrase,ensemble", out / "sst2-soft-as-baseline"
    return [
        lama("P176", "mine"),
        lama("P176", "paraphrase"),
        paraphrase("best 4 by likelihood", candidates=4),
        paraphrase("first 4", candidates=4, rank=False),
        paraphrase("translated and rewritten", candidates=12, sources="translation,rewrite"),
        lama("P176", "triggers"),
        lama("P176", chain, queries=9000, on_test=True),
        lama("P19", chain, queries=3000),
        lama("P106", chain, queries=3000),
        Cell("wnut17", "spans", "none", {"label": "entities"}, on_test=True),
        Cell("agnews", "knowledge", "calibrate", news),
        Cell("trec", "verbalizer,keywords", "verbalizer", {**trec, "shots": 32}),
        Cell("trec", "verbalizer,compose", "verbalizer", trec, {"compose": {"parts": TREC_PARTS}}),
        Cell("trec", "verbalizer,triggers", "verbalizer", trec),
        Cell("sst2", "calibrate,rewrite", "calibrate", review, queries=1000),
        Cell("sst2", "ptuning", "soft", review),
        Cell(
            "sst2",
            "pretrain,soft",
            "soft",
            review,
            {"pretrain": {"corpus": [r["text"] for r in reviews]}},
        ),
        Cell("sst2", "share", "soft", review, {"share": {"tasks": [questions]}}),
        Cell("yelp", "transfer,calibrate", "calibrate", review, {"transfer": {"runs": source}}),
        Cell("trec", "verbalizer,synthesize", "verbalizer", few, note="2 shots", proposes=True),
        Cell(
            "trec",
            "verbalizer,synthesize",
            "verbalizer",
            {**few, "shots": 16},
            {"synthesize": {"labels": "Location"}},
            note="no Location rows",
            unseen="Location",
            proposes=True,
        ),
    ]


def measure(cell: Cell, method: str, folder: Path, args: argparse.Namespace) -> Figures:
    rows = read_rows(args.data / cell.task / "train.jsonl")
    if cell.task.startswith("lama"):
        scored, rows = rows[-SCORED_ROWS:], rows[:LAMA_ROWS]
    elif not cell.on_test:
        scored, rows = rows[: SCORED_ROWS // (1 + (cell.task == "yelp"))], rows[SCORED_ROWS:]
    if cell.on_test:
        scored = read_rows(args.data / cell.task / "test.jsonl")
    options = {**cell.options, "method": method, "holdout": 0, "max_queries": cell.queries}
    if cell.proposes and method == cell.method:
        options["proposer"] = opened(f"hf:{CHAT_MODEL}")
    rows = [row for row in rows if not cell.unseen or row["label"] != cell.unseen]
    result = bbt.optimize(
        rows, model=opened(args.model), out=folder, settings=cell.settings, **options
    )
    lines = bbt.load(folder, model=opened(args.model)).predict(scored)
    return {
        "queries": result.usage.queries,
        "tokens": result.usage.input_tokens + result.usage.output_tokens,
        "each": result.prediction.queries,
        **_scores(result.metric, scored, lines, options.get("label", "label")),
    }


def _scores(name: str, rows: list[Figures], lines: list[Figures], column: str) -> Figures:
    if not (metric := TEXT_METRICS.get(name)):
        hits = [line["label"] == row[column] for line, row in zip(lines, rows, strict=True)]
        return {"score": 100 * np.mean(hits), "hits": hits}
    assert metric.grade
    rights = (read_solved(read_table([row]), [], column).solutions[0] for row in rows)
    grades = [*map(metric.grade, (line["output"] for line in lines), rights)]
    score = metric.finish(np.mean([[grade.merit, *grade.counts] for grade in grades], axis=0))
    hits = [] if metric.counts else [grade.merit == 1 for grade in grades]
    return {"score": 100 * float(score), "hits": hits}


@cache
def opened(name: str) -> Any:
    return bbt.open_backend(name)


def report(cell: Cell, args: argparse.Namespace) -> list[str]:
    def run(method: str, name: str) -> Figures:
        folder = args.out / name
        return stored(folder / "scored.json", lambda: measure(cell, method, folder, args))

    shared = [Path(cell.task).name, cell.baseline, "as-baseline"]
    shared += [str(cell.options.get("shots"))] * (cell.options.get("shots", 16) != 16)
    shared += [cell.unseen, "test" * cell.on_test]
    old, new = run(cell.baseline, "-".join(filter(None, shared))), run(cell.method, cell.name)
    gain = lead(old["hits"], new["hits"]) if old["hits"] else f"{new['score'] - old['score']:+.1f}"
    task = ", ".join(filter(None, (cell.task, cell.note, "test rows" * cell.on_test)))
    scores = (f"`{cell.baseline}` {old['score']:.1f}", f"{new['score']:.1f}", gain)
    row = [
        f"`{cell.method}`",
        task,
        *scores,
        *(f"{new[k]:,}" for k in ("queries", "tokens", "each")),
    ]
    print(*row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    parser.add_argument("--model", default=f"hf:{MODEL}")
    parser.add_argument("--only", nargs="+", help="the cells whose names hold one of these")
    args = parser.parse_args()
    chosen = (c for c in cells(args.data, args.out) if any(o in c.name for o in args.only or [""]))
    header = ["Method", "Data", "Baseline", "Score", "Gain (95% interval)", "Queries", "Tokens"]
    rows = [report(cell, args) for cell in chosen]
    print(f"\n{args.model}\n\n{table([*header, 'Queries a prediction'], rows)}")


if __name__ == "__main__":
    main()
