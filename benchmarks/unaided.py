"""`auto` with no template and no label words, beside two classifiers that use no prompt.

    python benchmarks/unaided.py DATA --out runs/unaided

All three learn from the same 32 rows a class. Resumable, as paper.py is.
"""

import argparse
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_union
from transformers import AutoModel, AutoTokenizer

import bbt
from bbt.arrays import Floats
from measuring import TEST_ROWS, Figures, mean, measure, pool, read_rows, stored, table
from stored import Stored

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Reading banking77's 2,464 rows twice would take all of the smaller cap.
CAPS = {"sst2": 5000, "agnews": 5000, "trec": 5000, "banking77": 10_000}


@cache
def encoder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER).eval()


@torch.inference_mode()
def embed(texts: list[str]) -> Floats:
    """Mean-pooled and of length one, as the model's card prescribes."""
    tokenizer, model = encoder()
    order, pooled = np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), 64):
        some = [texts[i] for i in order[start : start + 64]]
        batch = tokenizer(some, padding=True, truncation=True, max_length=256, return_tensors="pt")
        pooled.append((model(**batch)[0] * batch["attention_mask"][..., None]).sum(dim=1))
    return torch.nn.functional.normalize(torch.cat(pooled)).numpy()[np.argsort(order)]


def classifiers(task: Path, folder: Path) -> Figures:
    """Each one's penalty is chosen by cross-validation on the rows that the run had."""

    def scores() -> Figures:
        split, rows = (
            json.loads((folder / "run.json").read_text())["split"],
            pool(task),
        )
        train = [rows[i] for i in split["train"] + split["selection"]]
        test = read_rows(task / "test.jsonl")[:TEST_ROWS]
        texts = [[row["text"] for row in part] for part in (train, test)]
        labels = [[row["label"] for row in part] for part in (train, test)]
        tfidf = make_union(
            TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+"),
            TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, min_df=2),
        ).fit(texts[0])
        figures = {}
        for name, features in (("tfidf", tfidf.transform), ("minilm", embed)):
            search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [1, 10, 100]}, cv=3)
            search.fit(features(texts[0]), labels[0])
            figures[name] = 100 * search.score(features(texts[1]), labels[1])
        return figures

    return stored(folder / "classifiers.json", scores)


def report(model: Stored, task: str, args: argparse.Namespace) -> list[str]:
    data, runs = args.data / task, []
    start = measure(model, data, args.out / f"{task}-start", method="none")
    for seed in args.seeds:
        folder = args.out / f"{task}-auto-{seed}"
        figures = measure(model, data, folder, seed=seed, max_queries=CAPS[task])
        runs.append(figures | classifiers(data, folder))
        print(f"{folder.name}: {figures['accuracy']:.1f}", flush=True)
    return [
        task,
        f"{start['accuracy']:.1f}",
        f"{mean(runs, 'accuracy'):.1f}",
        ", ".join(f"{run['accuracy']:.1f}" for run in runs),
        f"{mean(runs, 'queries'):,.0f}",
        f"{mean(runs, 'ece'):.3f}",
        *(f"{mean(runs, name):.1f}" for name in ("tfidf", "minilm")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/unaided"))
    parser.add_argument("--model", default="hf:FacebookAI/roberta-base")
    parser.add_argument("--tasks", nargs="+", default=list(CAPS), choices=list(CAPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    model = Stored(bbt.open_backend(args.model), args.out)
    rows = [report(model, task, args) for task in args.tasks]
    header = ["Task", "Start", "`auto`", "By seed", "Queries", "ECE", "TF-IDF", "MiniLM"]
    print(f"\n{model.facts.name} ({model.facts.engine})\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
