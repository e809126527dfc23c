"""The line that `predict` gives for each row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bbt.prompts.ensemble import Answerer
from bbt.prompts.entities import listed_entities
from bbt.prompts.parser import Parser
from bbt.prompts.similarity import Inputs
from bbt.prompts.verbalizer import unread
from bbt.scoring.author import Author
from bbt.scoring.evaluator import Evaluator
from bbt.service.gateway import Gateway

Prediction = dict[str, Any]


def predictions(gateway: Gateway, answerer: Answerer, rows: Inputs) -> list[Prediction]:
    lines = (_outputs if answerer.writes else _labels)(gateway, answerer, rows)
    return [line | {name: text for name, text in more.items() if text} for line, more in lines]


def _outputs(
    gateway: Gateway, answerer: Answerer, rows: Inputs
) -> Iterator[tuple[Prediction, Any]]:
    for output in Author(gateway).outputs([(answerer, rows)])[0]:
        line: Prediction = {"output": None if output.problem == "refused" else output.text}
        if isinstance(answerer.reader, Parser) and answerer.reader.entities:
            line["entities"] = listed_entities(line["output"])
        yield line, {"reasoning": output.thought, "problem": output.problem}


def _labels(gateway: Gateway, answerer: Answerer, rows: Inputs) -> Iterator[tuple[Prediction, Any]]:
    verbalizer, evaluator = answerer.verbalizer, Evaluator(gateway)
    scores = evaluator.scores(answerer, rows)
    thoughts = evaluator.thinker.thoughts(answerer.members[0], rows)
    for row, guessed, thought in zip(
        verbalizer.read(scores), unread(scores), thoughts, strict=True
    ):
        if np.isnan(row[0]):
            yield {"label": None, "probabilities": {}}, {"problem": "refused"}
            continue
        probabilities = dict(zip(verbalizer.labels, np.exp(row).tolist(), strict=True))
        label = verbalizer.labels[verbalizer.tilted(row).argmax()]
        more = {"reasoning": thought, "problem": "unread" if guessed else None}
        yield {"label": label, "probabilities": probabilities}, more
