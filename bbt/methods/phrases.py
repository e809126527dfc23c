"""Has a model write the words that lead from a row to its answer."""

import re
from collections.abc import Sequence

import numpy as np

from bbt.methods.base import Search
from bbt.methods.proposals import EXAMPLE_LENGTH, Solved, gist, solved_inputs
from bbt.prompts.reply import DECORATION
from bbt.prompts.template import Rendered
from bbt.service.gateway import Gateway
from bbt.service.protocol import Capability, GenerateRequest, ScoreRequest

# In bytes. The plan keeps room for a phrase of this length.
LONGEST_PHRASE = 40
ROOM = 16
# Requests for each phrase that is wanted.
TRIES = 4
_QUOTED_WORDS = 4
_BLANK = re.compile(r"_{2,}|\.{3}|\u2026|[\[<{]")


def request(examples: Sequence[Solved]) -> Rendered:
    closing = (
        "\n\nOne short sentence is to follow each input and end with its answer, as in "
        '"It is about ___". Write such a sentence that suits these inputs, with ___ for the '
        "answer, and reply with it alone.\nSentence: "
    )
    return Rendered("", solved_inputs("Here are some solved inputs.\n\n", examples, closing))


def fills_gaps(writer: Gateway) -> bool:
    return {Capability.MASK_FILLING, Capability.CHOSEN_TOKENS} <= {
        *writer.backend.facts.capabilities
    }


def write(
    search: Search,
    samples: Sequence[Sequence[Solved]],
    answers: tuple[str, ...],
    rng: np.random.Generator,
    *,
    between: bool,
) -> list[str]:
    """Distinct phrases, best first. It sends at most one request for each sample.

    With `between`, a writer that fills gaps puts the answer between the columns of a pair.
    """
    if search.proposer and fills_gaps(search.proposer):
        examples = [sample[i % len(sample)] for i, sample in enumerate(samples)]
        return _infill(search, examples, [_gap(*one, between) for one in examples], answers)
    samples = samples[: len(samples) // 2]
    texts = tuple(map(request, samples))
    asked = GenerateRequest(texts, ROOM, temperature=0.9, seed=int(rng.integers(2**30)))
    return _distinct(search.propose(asked), samples, answers)


def _infill(
    search: Search, examples: Sequence[Solved], gaps: list[Rendered], answers: tuple[str, ...]
) -> list[str]:
    """As in LM-BFF (Gao et al. 2021, arXiv:2012.15723): fill the gap between a row and its answer,
    and rank the fillings by their likelihood over other rows.
    """
    filled = len(gaps) * 3 // 4
    replies = search.propose(GenerateRequest(tuple(gaps[:filled]), ROOM // 2))
    phrases = _distinct(replies, [[example] for example in examples], answers)
    writer, ranking = search.proposer, ScoreRequest(tuple(gaps[filled:]), tuple(phrases))
    if len(phrases) < 2 or not (writer and search.affords_request(writer, ranking)):
        return phrases
    (logprobs,) = writer.score([ranking])
    # By the word, or the shortest would always win.
    means = logprobs[0].mean(axis=0) / [len(phrase.split()) for phrase in phrases]
    return [phrases[i] for i in np.argsort(-means.round(4), kind="stable")]


def _gap(row: dict[str, str], word: str, between: bool) -> Rendered:
    cells = [cell[: EXAMPLE_LENGTH // len(row)] for cell in row.values()]
    if between:
        return Rendered("", ("", cells[0], " "), (f" {word}, ", cells[-1], ""))
    return Rendered("", ("", " ".join(cells), " "), (f" {word}.",))


def _distinct(
    replies: Sequence[str], samples: Sequence[Sequence[Solved]], answers: tuple[str, ...]
) -> list[str]:
    found: dict[str, str] = {}
    for reply, sample in zip(replies, samples, strict=False):
        if phrase := read_phrase(reply, sample, answers):
            found.setdefault(gist(phrase), phrase)
    return list(found.values())


def read_phrase(reply: str, examples: Sequence[Solved], answers: tuple[str, ...]) -> str:
    """The words before the blank or an answer. Empty if they are too many, or copy a row."""
    line = reply.rpartition("</think>")[2].strip().partition("\n")[0]
    line = _BLANK.split(line.removeprefix("Sentence:").lstrip(f"{DECORATION}.,"))[0]
    # A template that names an answer would favour it.
    named = "|".join(map(re.escape, answers))
    phrase = re.split(rf"\b(?:{named})\b", line, flags=re.IGNORECASE)[0]
    phrase = phrase.rstrip(f"{DECORATION.replace(':', '')}.,").encode(errors="ignore").decode()
    words = gist(phrase)
    cells = (gist(cell) for row, _ in examples for cell in row.values())
    copied = len(words.split()) >= _QUOTED_WORDS and any(words in cell for cell in cells)
    return phrase if words and not copied and len(phrase.encode()) <= LONGEST_PHRASE else ""
