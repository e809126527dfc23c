"""For each method, a scripted model and rows on which it should gain."""

import re
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pytest

import bbt
from bbt.data.wordnet import find_wordnet
from bbt.methods import METHODS
from bbt.methods.race import Racing
from bbt.prompts.listing import Replies
from fakes import (
    TEMPLATE,
    InstructedBackend,
    ListingBackend,
    ScriptedBackend,
    draw,
    kind_of,
    make_rows,
    name_of,
    noise,
)
from writers import WritingBackend, make_items

SMALL = {name: {"dimension": 10, "tokens": 2} for name in ("bbt", "bbtv2")}
SMALL |= {name: {"dimension": 30} for name in ("soft", "ptuning", "pretrain", "share")}
OTHERS = ["bbt,soft", "soft,bbtv2,calibrate", "ensemble for text", "synthesize for text"]
NAMES = {"Paris": "place", "New York": "place", "Ann": "person", "Bo Lee": "person"}
FOUR = ("ant", "bee", "cat", "dog")
PARTS = [
    {"template": "{text} It is {answer}.", "answers": {"small": FOUR[:2], "big": FOUR[2:]}},
    {"template": "{text} So {answer}.", "answers": {"even": FOUR[::2], "odd": FOUR[1::2]}},
]


@dataclass
class Scenario:
    method: str
    backend: object
    settings: dict = field(default_factory=dict)
    make: object = make_rows
    template: str | None = TEMPLATE
    queries: int = 5000

    @property
    def held(self):
        return self.make(200, seed=1)

    def run(self, backend, out, **options):
        own = {self.method: SMALL.get(self.method, {}) | self.settings} if self.settings else {}
        usual = {"holdout": self.held, "max_queries": self.queries, "settings": SMALL | own}
        usual |= {"template": self.template, "method": self.method}
        return bbt.optimize(self.make(240), model=backend, out=out, **usual | options)


class ReadingBackend(InstructedBackend):
    """`lean(text, answer)` is added to each answer's noise."""

    def __init__(self, lean, **traits):
        super().__init__(**traits)
        self.lean = lean

    def score(self, request, on_done=None):
        self.before_score(request)
        self.requests.append(request)
        answers = request.answers
        own = [[self.lean(t, a) + noise(f"{t.row} {a}") for a in answers] for t in request.texts]
        return np.array([own])


class TaggingBackend(WritingBackend):
    """It cannot list a row's entities, but knows a span's type when asked."""

    def __init__(self):
        super().__init__(soft=False)
        self._reply = lambda text, *_: self.written.append(text) or "none"

    def score(self, request, on_done=None):
        self.before_score(request)
        self.requests.append(request)
        if not request.answers:
            return np.zeros((1, len(request.texts), 1))
        types = [NAMES.get(text.fields[1], "word") for text in request.texts]
        return np.log([[[0.8 if a == kind else 0.1 for a in request.answers] for kind in types]])

    def list_top(self, request, on_done=None):
        return Replies.of(self.score(request)[0])


def make_tagged(count, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        names = rng.choice([*NAMES], i % 3, replace=False).tolist()
        text = f"On day {seed}x{i} we saw {' and '.join([*names, 'Nothing'])} there."
        rows.append({"text": text, "entities": [{"text": n, "type": NAMES[n]} for n in names]})
    return rows


def make_topics(count, seed=0):
    topics = {"bad": "gloom", "good": "cheer"}
    return [r | {"text": f"{topics[r['label']]} {r['text']}"} for r in make_rows(count, seed=seed)]


def items(count, seed=0):
    return make_items(count, 1000 * seed)


def when(pattern, **traits):
    """A model that is mostly right if its prompt has this."""

    def quality(text):
        return 0.95 if re.search(pattern, "".join(text.plain())) else 0.55

    return partial(InstructedBackend, quality, **traits)


def own_label(text, answer):
    return ("bad", "good")[kind_of(text.fields[0])] == answer


def invented(seed):
    """`synthesize` asks for the labels in turn, with seeds that count up."""
    return " ".join(name_of(int(draw(seed, i) * 999)) for i in range(8)) + f" kind {seed % 2}"


class InventingBackend(InstructedBackend):
    def generate(self, request):
        self.write = lambda seed: invented(seed - request.seed)
        return super().generate(request)


def inventing_writer():
    backend = WritingBackend(lambda text: 0.9 if text.shown else 0.5)
    reply = backend._reply

    def invent(text, request, place):
        if "one more input" not in text.before[-1]:
            return reply(text, request, place)
        backend.proposed.append(text)
        return f"{invented(place)[:20]} item {5000 + place}\nAnswer: {10_000 + 2 * place}"

    backend._reply = invent
    return backend


@cache
def related(kind):
    return find_wordnet().related(("bad", "good")[kind], 60)[4:]


def knows_related(text, answer):
    return 2.0 * (answer in related(kind_of(text.fields[0])))


def knows_parts(text, answer):
    kind = kind_of(text.fields[0])
    return 4.0 * (answer in (("small", "big")[kind // 2], ("even", "odd")[kind % 2]))


def scenario(name, folder):
    method = name.partition(" ")[0]
    if method == "knowledge" and not find_wordnet():
        pytest.skip("WordNet is not installed: make english")
    case = partial(Scenario, method)
    if name == "transfer":
        given = {"template": "{text} Truly {answer}.", "method": "none", "holdout": 0}
        bbt.optimize(make_rows(20), model=ScriptedBackend(), out=folder / "source", **given)
    corpus = [f"We know that {r['input']} is half of {r['output']}, you see." for r in items(99)]
    cases = {
        "verbalizer": case(partial(ListingBackend, signal=0.3)),
        "ensemble": case(partial(ListingBackend, signal=2.5)),
        "templates": case(when(r"The answer is")),
        "mine": case(
            partial(WritingBackend, lambda text: 0.9 if "half of" in text.before[-1] else 0.4),
            {"corpus": corpus, "sources": "middle"},
            items,
            None,
        ),
        "paraphrase": case(when("Truly", write=lambda _: "X Truly Y.")),
        "triggers": case(when("zork"), {"words": ["blip", "zork"], "rounds": 2}),
        "knowledge": case(partial(ReadingBackend, knows_related), {"candidates": 12}),
        "keywords": case(
            partial(
                ReadingBackend, lambda t, a: 3 * ("Keywords: " in t.fields[0]) * own_label(t, a)
            ),
            make=make_topics,
        ),
        "rewrite": case(when(r"\ARow"), {"rounds": 2}),
        "transfer": case(when("Truly"), {"runs": folder / "source"}),
        "pretrain": case(
            partial(ScriptedBackend, signal=2),
            {"corpus": [r["text"] for r in make_rows(400, seed=7)]},
        ),
        "share": case(
            ScriptedBackend, {"tasks": [{"data": make_rows(90, [1 / 3] * 3, "abc", seed=8)}]}
        ),
        "synthesize": case(partial(InventingBackend, lambda text: 0.95 if text.shown else 0.6)),
        "synthesize for text": case(inventing_writer, {"count": 24}, items, None),
        "ensemble for text": case(
            partial(WritingBackend, lambda _: 0.7), {"members": 5}, items, None
        ),
        "compose": case(
            partial(ReadingBackend, knows_parts),
            {"parts": PARTS},
            partial(make_rows, shares=[0.25] * 4, names=FOUR),
        ),
        "spans": case(TaggingBackend, {"spans": 4, "rows": 200}, make_tagged, None),
    }
    if name in cases:
        return cases[name]
    if name in METHODS and issubclass(METHODS[name], Racing):
        return case(partial(InstructedBackend, lambda text: 0.9 if text.preamble() else 0.6))
    return case(ScriptedBackend, queries=12_000)
