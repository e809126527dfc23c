"""A scripted model for free text, and rows for it."""

import re

import numpy as np

from bbt.service.protocol import Capability, Generation, Sizes
from fakes import WIDTH, ScriptedBackend, draw, noise, proposal

ITEM = re.compile(r"item (\d+)")


def make_items(count, start=0):
    """The right answer is twice the item's number."""
    return [{"input": f"item {i}", "output": str(2 * i)} for i in range(start, start + count)]


def reply_to(prompt, quality, sample=0):
    """To a whole prompt as text: right on `quality` of the rows, and else wrong in its own way."""
    number = int(ITEM.findall(prompt)[-1])
    return str(2 * number if draw(prompt, sample) < quality else 2 * number + 1 + 2 * sample)


class WritingBackend(ScriptedBackend):
    """`quality(text)` is the share of rows that it gets right. It also proposes and thinks."""

    def __init__(self, quality=lambda text: 0.5, *, likely=True, write=proposal, **traits):
        super().__init__(**traits)
        self.quality, self.write, self.written, self.proposed = quality, write, [], []
        self.say = lambda answer, text: answer
        self.think = lambda text, seed: f"Twice the number is what is wanted here, try {seed}."
        more = (Capability.GENERATION, *[Capability.LIKELIHOOD] * likely)
        self.facts = self.facts.model_copy(update={"capabilities": self.facts.capabilities + more})

    @property
    def queries(self):
        return super().queries + len(self.written) + len(self.proposed)

    def measure(self, request):
        tokens = [4 + text.characters // 4 for text in request.texts]
        return Sizes(np.array(tokens), (False,) * len(tokens), getattr(request, "max_tokens", 0))

    def score(self, request, on_done=None):
        self.before_score(request)
        self.requests.append(request)
        chances = np.array([[self.quality(text)] for text in request.texts])
        jitter = 0.2 * np.array([noise(text.plain()[0], 1) for text in request.texts])
        logits = np.repeat((np.log(chances / (1 - chances)) + jitter)[None], request.members, 0)
        if request.soft:
            logits += self._lift(request.soft.layers())[:, None, None]
        return -np.logaddexp(0, -logits)

    def generate(self, request):
        self.before_score(request)
        sizes = enumerate(zip(request.texts, self.measure(request).tokens.tolist(), strict=True))
        return [Generation(self._reply(text, request, i), size, 4) for i, (text, size) in sizes]

    def _lift(self, layers):
        return sum(4 * layer.mean(axis=1) @ noise("direction", WIDTH) for layer in layers)

    def _reply(self, text, request, place):
        prompt, seed = text.plain()[0], request.seed_of(place)
        if prompt.endswith("Instruction: "):
            self.proposed.append(prompt)
            return self.write(seed)
        self.written.append(text)
        if request.one_seed:
            return self.think(text, seed)
        quality = self.quality(text)
        if request.soft:
            lift = self._lift([layer[None] for layer in request.soft.offsets])[0]
            quality = 1 / (1 + (1 / quality - 1) * np.exp(-lift))
        tried = re.findall(r"try (\d+)\.\nTherefore, the answer is $", prompt)
        return self.say(reply_to(prompt, quality, int(tried[0]) if tried else 0), text)
