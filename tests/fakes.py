"""A scripted model, for faults and for tests that need many runs."""

import zlib

import numpy as np

from bbt.service.protocol import Capability, Facts, Sizes

WIDTH, LAYERS = 8, 3
TEMPLATE = "{text} It was {answer}."


def make_rows(count, shares=(0.5, 0.5), names=("bad", "good"), seed=0):
    """Rows whose text tells the scripted model their class."""
    classes = np.repeat(np.arange(len(shares)), np.round(np.array(shares) * count).astype(int))
    shuffled = np.random.default_rng(seed).permutation(classes)
    return [{"text": f"row {seed} {i} kind {c}", "label": names[c]} for i, c in enumerate(shuffled)]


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
        return Sizes(np.array(tokens), (False,) * len(tokens))

    def score(self, request, on_done=None):
        self.before_score(request)
        self.requests.append(request)
        answers = len(request.answers)
        rows = ["".join(text.before[1::2]) for text in request.texts]
        right = np.eye(answers)[[int(row.split()[-1]) for row in rows]]
        scores = self.signal * right + np.array([noise(row, answers) for row in rows])
        scores[:, 0] += self.bias
        scores = np.repeat(scores[None], request.members, axis=0)
        if request.soft:
            effects = np.array([noise(f"soft {row}", answers, WIDTH) for row in rows])
            effects += self.learnable * right[:, :, None] * noise("direction", WIDTH)
            for layer in request.soft.layers():
                scores += np.einsum("mw,raw->mra", layer.mean(axis=1), effects)
        return scores.astype(np.float32)
