"""Has the proposer write new rows with their answers."""

import re
from collections.abc import Sequence

import numpy as np

from bbt.data.cells import cell_text
from bbt.data.entities import as_list
from bbt.data.examples import Examples, Solution
from bbt.methods.base import Search
from bbt.methods.proposals import (
    EXAMPLE_LENGTH,
    Solved,
    draw_examples,
    longest_examples,
    solved_inputs,
    task_line,
)
from bbt.prompts.prompt import Prompt
from bbt.prompts.reply import without_thought
from bbt.prompts.template import Rendered
from bbt.scoring.text_metrics import token_f1
from bbt.service.protocol import GenerateRequest

_EXAMPLES = 4
# Of the words of a row that it has seen or written. Self-Instruct draws the line there too.
_MOST_OVERLAP = 0.7
_ANSWER = re.compile(r"\n\s*(?:Answer|Output):[ \t]*")


def write_rows(
    prompt: Prompt, search: Search, count: int, temperature: float, rng: np.random.Generator
) -> Examples:
    """For each label in turn. Copies of shown, written and held-out rows are dropped."""
    train, choices = search.train, prompt.reader.choices
    targets = [i % max(1, len(choices)) for i in range(count)]
    samples = []
    for target in targets:
        own = np.flatnonzero(train.targets == target).tolist()
        samples.append(draw_examples(prompt, train.take(own) if own else train, _EXAMPLES, rng))
    texts = [
        _request(prompt, shown, choices and choices[t])
        for shown, t in zip(samples, targets, strict=True)
    ]
    longest, seed = _longest(train), int(rng.integers(2**30))
    request = GenerateRequest(
        tuple(texts), _room(prompt, train), None, temperature, seed, ("\n\n",)
    )
    kept: list[tuple[dict[str, str], int, str]] = []
    for reply, shown, target in zip(search.propose(request), samples, targets, strict=False):
        row, answer = read_row(reply, tuple(train.rows[0]))
        text = " ".join(row.values())
        if not (row and len(text) <= longest and (answer or choices)) or search.is_held_out(
            *row.values()
        ):
            continue
        others = (
            " ".join(other.values()) for other in [r for r, _ in shown] + [r for r, *_ in kept]
        )
        if all(token_f1(text, other) <= _MOST_OVERLAP for other in others):
            kept.append((row, target, answer))
    return Examples(
        tuple(row for row, *_ in kept),
        np.array([target for _, target, _ in kept], int),
        -1 - np.arange(len(kept)),
        tuple(_solution(row, a, train.solutions[0]) for row, _, a in kept if not choices),
    )


def read_row(reply: str, columns: Sequence[str]) -> tuple[dict[str, str], str]:
    """The row is empty if the reply holds none. So is the answer."""
    text = without_thought(reply).encode(errors="ignore").decode().strip().removeprefix("Input:")
    text, *answers = _ANSWER.split(text)
    answer = answers[0].partition("\n")[0].strip() if answers else ""
    if len(columns) == 1:
        cells = [text.strip().partition("\n")[0]]
    else:
        found = (re.search(rf"^\s*{re.escape(name)}: *(.*)", text, re.M | re.I) for name in columns)
        cells = [cell[1] if cell else "" for cell in found]
    cells = [re.sub(r'\A"([^"]*)"\Z', r"\1", cell.strip()).strip() for cell in cells]
    return dict(zip(columns, cells, strict=True)) if all(cells) else {}, answer[:EXAMPLE_LENGTH]


def _solution(row: dict[str, str], answer: str, like: Solution) -> Solution:
    """The user's own metric looks the answer up under its column's name."""

    def cell(old: object) -> object:
        if listed := as_list(old):
            return [answer] if cell_text(listed[0]).strip() == like.answers[0] else old
        return answer if cell_text(old).strip() == like.answers[0] else old

    return Solution((answer,), {name: cell(old) for name, old in like.record.items()} | row)


def longest_row(prompt: Prompt, train: Examples) -> tuple[dict[str, str], int | str]:
    ((row, answer),) = longest_examples(prompt, train, 1)
    size = _longest(train) // len(row)
    filled = {name: (f"{cell} " * size)[:size] for name, cell in row.items()}
    return filled, answer if prompt.writes else prompt.reader.choices.index(answer)


def longest_request(prompt: Prompt, train: Examples) -> GenerateRequest:
    shown = longest_examples(prompt, train, _EXAMPLES)
    return GenerateRequest((_request(prompt, shown, shown[0][1]),), _room(prompt, train))


def _request(prompt: Prompt, shown: Sequence[Solved], wanted: object) -> Rendered:
    asked = "and then its answer" if prompt.writes else f"whose answer is {wanted}"
    closing = f"\n\nWrite one more input of this kind, on another subject, {asked}.\nInput: "
    opening = f"{task_line(prompt)}Here are some solved inputs.\n\n"
    return Rendered("", solved_inputs(opening, shown, closing))


def _longest(train: Examples) -> int:
    return min(2 * EXAMPLE_LENGTH, 2 * max(sum(map(len, row.values())) + 10 for row in train.rows))


def _room(prompt: Prompt, train: Examples) -> int:
    return 8 + _longest(train) // 6 + (prompt.parser.room if prompt.writes else 0)
