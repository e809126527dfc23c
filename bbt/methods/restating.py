"""Has the proposer say a template in other words, with letters in the places of its fields."""

import re
from collections.abc import Sequence

import numpy as np

from bbt.methods.base import Search
from bbt.prompts.reply import without_thought
from bbt.prompts.template import Rendered, Template
from bbt.service.protocol import GenerateRequest

_LETTERS = "XYZWVU"
_LETTER = re.compile(rf"\b([{_LETTERS}])\b")
_REWRITING = "Say this in other words, and keep the capital letters that stand alone"
_TEMPERATURE = 0.8


def sentence_of(template: Template) -> str:
    """Empty if the letters would not tell its fields."""
    parts = template.parts
    if len(parts) // 2 > len(_LETTERS) or any(map(_LETTER.search, parts[::2])):
        return ""
    return " ".join("".join(_LETTERS[i // 2] if i % 2 else p for i, p in enumerate(parts)).split())


def template_of(reply: str, parent: Template) -> Template | None:
    """None unless the reply has each of the parent's letters once."""
    names = dict(zip(_LETTERS, parent.parts[1::2], strict=False))
    parts = _LETTER.split(_first_line(reply))
    if sorted(parts[1::2]) != sorted(names):
        return None
    return Template.of([names[part] if i % 2 else part for i, part in enumerate(parts)])


def longest_request(template: Template) -> GenerateRequest:
    return _request([(_REWRITING, template.text * 2)], 0)


def rewrites(
    parents: Sequence[Template], search: Search, rng: np.random.Generator
) -> list[Template]:
    parents = [*filter(sentence_of, parents)]
    replies = _ask([(_REWRITING, sentence_of(parent)) for parent in parents], search, rng)
    return [*filter(None, map(template_of, replies, parents))]


def round_trips(
    parents: Sequence[Template],
    routes: Sequence[str],
    home: str,
    search: Search,
    rng: np.random.Generator,
) -> list[Template]:
    """Each parent goes into the language of its route, and back."""
    parents = [*filter(sentence_of, parents)]
    asked = zip(routes, map(sentence_of, parents), strict=False)
    there = _ask([(f"Translate {home} to {route}", text) for route, text in asked], search, rng)
    asked = zip(routes, map(_first_line, there), strict=False)
    back = _ask([(f"Translate {route} to {home}", text) for route, text in asked], search, rng)
    return [*filter(None, map(template_of, back, parents))]


def _ask(tasks: list[tuple[str, str]], search: Search, rng: np.random.Generator) -> list[str]:
    return search.propose(_request(tasks, int(rng.integers(2**30)))) if tasks else []


def _request(tasks: list[tuple[str, str]], seed: int) -> GenerateRequest:
    texts = tuple(
        Rendered("Reply with the new sentence alone.", (f"{task}: ", text, "\n"))
        for task, text in tasks
    )
    room = 16 + max(len(text.encode()) for _, text in tasks) // 2
    return GenerateRequest(texts, room, temperature=_TEMPERATURE, seed=seed, stops=("\n",))


def _first_line(reply: str) -> str:
    line = without_thought(reply).strip().partition("\n")[0]
    return line.strip(' *`"\u201c\u201d').encode(errors="ignore").decode()
