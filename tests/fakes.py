"""A scripted model, for faults and for tests that need many runs."""

import hashlib
import re
import zlib

import numpy as np

from bbt.prompts.listing import Replies
from bbt.prompts.verbalizer import log_softmax
from bbt.service.protocol import Capability, Facts, Generation, Sizes

WIDTH, LAYERS = 8, 3
TEMPLATE = "{text} It was {answer}."


def make_rows(count, shares=(0.5, 0.5), names=("bad", "good"), seed=0):
    """Rows whose text tells the scripted model their class."""
    classes = np.repeat(np.arange(len(shares)), np.round(np.array(shares) * count).astype(int))
    shuffled = np.random.default_rng(seed).permutation(classes)
    return [{"text": f"row {seed} {i} kind {c}", "label": names[c]} for i, c in enumerate(shuffled)]


def kind_of(row):
    """Calibration also sends rows that are empty or jumbled."""
    return int(found[1]) if (found := re.search(r"kind (\d+)$", row)) else 0


def noise(text, *shape):
    return np.random.default_rng(zlib.crc32(text.encode())).standard_normal(shape)


class ScriptedBackend:
    """Scores are a bias, `signal` for the right answer, noise, and a linear effect of the soft
    prompt, of which `learnable` parts follow the class."""

    def __init__(self, *, signal=1.0, bias=2.0, learnable=1.0, deep=True, soft=True, **facts):
        self.signal, self.bias, self.learnable = signal, bias, learnable
        self.requests = []
        self.before_score = lambda request: None
        capabilities = [Capability.CHOSEN_TOKENS]
        capabilities += [Capability.SOFT_INPUT] * soft + [Capability.LAYER_INPUT] * (soft and deep)
        self.facts = Facts(
            **{"name": "scripted:model", "revision": "1", **facts},
            capabilities=tuple(capabilities),
            vocabulary=5000,
            width=WIDTH,
            scales=(1.0,) * (LAYERS if deep else 1),
        )

    @property
    def queries(self):
        return sum(request.queries for request in self.requests)

    def tokenize(self, text):
        return tuple(zlib.crc32(word.encode()) % 5000 for word in text.split())

    def measure(self, request):
        added = len(request.soft.base.placement.tokens) if request.soft else 0
        tokens = [added + len(" ".join(text.plain()).split()) for text in request.texts]
        return Sizes(np.array(tokens), (False,) * len(tokens), getattr(request, "max_tokens", 0))

    def score(self, request, on_done=None):
        self.before_score(request)
        self.requests.append(request)
        answers = len(request.answers)
        rows = ["".join(text.before[1::2]) for text in request.texts]
        right = np.eye(answers)[[kind_of(row) % answers for row in rows]]
        scores = self.signal * right + np.array([noise(row, answers) for row in rows])
        scores[:, 0] += self.bias
        scores = np.repeat(scores[None], request.members, axis=0)
        if request.soft:
            effects = np.array([noise(f"soft {row}", answers, WIDTH) for row in rows])
            effects += self.learnable * right[:, :, None] * noise("direction", WIDTH)
            for layer in request.soft.layers():
                scores += np.einsum("mw,raw->mra", layer.mean(axis=1), effects)
        return scores.astype(np.float32)


def draw(*keys):
    """A number from 0 to 1 that these keys fix."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=6).digest()) / 2**48


def label_chances(prompt, row, labels, accuracy):
    """A reader that is right on this share of rows, and no surer when it is right.

    Each prompt errs on rows of its own, which is the hardest case for a race.
    """
    right = kind_of(row) % labels
    wrong = (right + 1 + int(draw(row, prompt, "which") * (labels - 1))) % labels
    top = 0.55 + 0.4 * draw(row, prompt, "sure")
    halves = 0.5 ** np.arange(1, labels)
    chances = np.r_[top, halves / halves.sum() * (0.98 - top)]
    return np.roll(chances, right if draw(row, prompt) < accuracy else wrong)


def proposal(seed, pool=12):
    return f"Read each row with care, in way {int(draw(seed) * pool)}."


class InstructedBackend(ScriptedBackend):
    """Its accuracy is `quality(rendered row)`, and it writes instructions from a small pool."""

    def __init__(self, quality=lambda text: 0.65, write=proposal, infills=False, **facts):
        super().__init__(soft=False, **facts)
        self.quality, self.write, self.written = quality, write, []
        more = (Capability.GENERATION, *[Capability.MASK_FILLING] * infills)
        self.facts = self.facts.model_copy(update={"capabilities": self.facts.capabilities + more})

    @property
    def queries(self):
        return super().queries + len(self.written)

    def score(self, request, on_done=None):
        self.before_score(request)
        self.requests.append(request)
        chances = [
            label_chances(t.preamble(), t.fields[0], len(request.answers), self.quality(t))
            for t in request.texts
        ]
        return np.log(chances)[None]

    def generate(self, request):
        self.written += request.texts
        sizes = enumerate(self.measure(request).tokens.tolist(), request.seed)
        return [Generation(self.write(seed), tokens, 8) for seed, tokens in sizes]


def name_of(number):
    return " " + "".join("klmnpqrstv"[int(digit)] for digit in f"{number:03}")


class ListingBackend(InstructedBackend):
    """A masked model of 120 tokens. Ten speak for each class, as loudly as `strength(template)`.

    The answers carry `signal` and a bias. Each template errs on rows of its own.
    """

    NAMES = np.array([*map(name_of, range(120))], object)

    def __init__(self, strength=lambda text: 0.5, signal=0.3, top=120, writes=False, **traits):
        super().__init__(infills=True, top_tokens=top, **traits)
        self.strength, self.signal, self.passes = strength, signal, 1
        offered = {*self.facts.capabilities, Capability.TOP_TOKENS}
        offered -= set() if writes else {Capability.GENERATION}
        self.facts = self.facts.model_copy(update={"capabilities": tuple(sorted(offered))})

    def measure(self, request):
        sizes = super().measure(request)
        passes = 1 if getattr(request, "top_only", True) else self.passes
        return Sizes(sizes.tokens * passes, sizes.cut, sizes.output_tokens)

    def score(self, request, on_done=None):
        return self.list_top(request).scores[None]

    def list_top(self, request, on_done=None):
        self.before_score(request)
        self.requests.append(request)
        count, scores, logits = len(request.answers), [], []
        for text in request.texts:
            frame = "_".join(text.before[::2] + text.after[::2])
            drawn = noise(f"{frame} {text.row}", 120 + count)
            kind = re.search(r"^row.* kind (\d+)$", " ".join(text.row))
            right = int(kind[1]) if kind else -1
            own = np.arange(120) // 10 == right
            logits.append(drawn[:120] + self.strength(frame) * own)
            words = [
                self.signal * (i == right) + self.bias * (i == 0) + drawn[120 + i]
                if f" {word}" not in self.NAMES
                else logits[-1][list(self.NAMES).index(f" {word}")]
                for i, word in enumerate(request.answers)
            ]
            scores.append(np.array(words) * (not request.top_only))
        logprobs = log_softmax(np.array(logits))
        order = np.argsort(-logprobs, axis=1)[:, : request.top]
        return Replies(np.array(scores), self.NAMES[order], np.take_along_axis(logprobs, order, 1))
