"""Writes the paper's tasks from the Hugging Face hub into a data folder. Needs `datasets`."""

import json
from pathlib import Path

_ROWS = {"train": 3000, "test": 2000}
_SENTIMENT = ("negative", "positive")
_SENTENCES = {"text_a": "sentence1", "text_b": "sentence2"}
# The data set, its split with public labels, its columns, and its labels if they need other names.
_SOURCES: dict[str, tuple[tuple[str, ...], str, dict[str, str], tuple[str, ...]]] = {
    "sst2": (("nyu-mll/glue", "sst2"), "validation", {"text": "sentence"}, _SENTIMENT),
    "yelp": (("fancyzhx/yelp_polarity",), "test", {"text": "text"}, _SENTIMENT),
    "agnews": (
        ("fancyzhx/ag_news",),
        "test",
        {"text": "text"},
        ("World", "Sports", "Business", "Tech"),
    ),
    "dbpedia": (("fancyzhx/dbpedia_14",), "test", {"text": "content"}, ()),
    "snli": (("stanfordnlp/snli",), "test", {"text_a": "premise", "text_b": "hypothesis"}, ()),
    "rte": (("nyu-mll/glue", "rte"), "validation", _SENTENCES, ()),
    "mrpc": (("nyu-mll/glue", "mrpc"), "validation", _SENTENCES, ()),
}


def download(task: str, data: Path) -> None:
    from datasets import load_dataset

    source, test, columns, names = _SOURCES[task]
    (data / task).mkdir(parents=True, exist_ok=True)
    for part, split in (("train", "train"), ("test", test)):
        if (path := data / task / f"{part}.jsonl").exists():
            continue
        # SNLI gives -1 to pairs on which its annotators did not agree.
        rows = load_dataset(*source, split=split).filter(lambda row: row["label"] >= 0)
        labels = names or rows.features["label"].names
        lines = [
            {name: row[column].replace("\\n", " ") for name, column in columns.items()}
            | {"label": labels[row["label"]]}
            for row in rows.shuffle(seed=0).select(range(min(len(rows), _ROWS[part])))
        ]
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
