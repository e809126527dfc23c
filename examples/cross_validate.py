"""Compare a prompt with a classic classifier, on the same folds."""

import csv
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import bbt

rows = list(csv.DictReader(Path("examples/tickets.csv").read_text("utf-8").splitlines()))
texts, labels = [row["text"] for row in rows], [row["label"] for row in rows]
model = bbt.open_backend("hf:FacebookAI/roberta-base")  # loaded once, for all folds
classifiers = {
    "prompt": bbt.PromptClassifier(
        model, template="{text} This is about {answer}.", method="verbalizer"
    ),
    "tf-idf": make_pipeline(TfidfVectorizer(), LogisticRegression()),
}
for name, classifier in classifiers.items():
    print(name, cross_val_score(classifier, texts, labels, cv=2).mean().round(2))
