"""One reply while it is written."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bbt.arrays import Floats
from bbt.errors import ServiceError
from bbt.prompts.reply import before_stop
from bbt.service.protocol import GenerateRequest
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.kinds import Model, Tokenizer
from bbt_backends.hf.text import Text

# Listed in a reply, and drawn from for a sample. Longer lists gave a readout no more accuracy.
TOP_TOKENS = 1024


@dataclass(frozen=True)
class Sampling:
    room: int
    temperature: float
    seed: int
    stops: tuple[str, ...]

    @classmethod
    def for_text(cls, request: GenerateRequest, place: int) -> Self:
        return cls(request.max_tokens, request.temperature, request.seed_of(place), request.stops)


class Draft:
    """Its own generator keeps it independent of other rows. `ends` are the tokens that end it."""

    def __init__(self, one: Pass, sampling: Sampling, text: Text, ends: list[int]) -> None:
        self.start = self.so_far = one
        self.is_open, self.ended = True, False
        self.tokens: list[int] = []
        self._sampling, self._text, self._ends = sampling, text, ends
        self._rng = np.random.default_rng(sampling.seed)

    def take(self, logprobs: Floats, ids: Floats) -> int:
        """Chooses among the likeliest next tokens."""
        if not self.is_open:
            return self._ends[0]
        if np.isnan(logprobs[0]):
            raise ServiceError("The model gave NaN while it wrote. Try --dtype float32.")
        sampling = self._sampling
        self.tokens.append(token := int(ids[draw(logprobs, sampling.temperature, self._rng)]))
        self.so_far = self.so_far.followed_by(token)
        self.ended = token in self._ends or (
            bool(sampling.stops) and before_stop(self.written, sampling.stops)[1]
        )
        self.is_open = not self.ended and len(self.tokens) < sampling.room
        return token

    @property
    def written(self) -> str:
        return self._text.decode([token for token in self.tokens if token not in self._ends])


def draw(logprobs: Floats, temperature: float, rng: np.random.Generator, top_p: float = 1.0) -> int:
    """The place of the token to write, in a list that begins with the likeliest."""
    if not temperature:
        return 0
    chances = np.exp((logprobs.astype(float) - logprobs[0]) / max(temperature, 1e-6))
    chances /= chances.sum()
    chances[1:][chances.cumsum()[:-1] >= top_p] = 0
    return int(rng.choice(len(chances), p=chances / chances.sum()))


def stop_tokens(model: Model, tokenizer: Tokenizer) -> list[int]:
    configured = model.generation_config.eos_token_id
    stops = [
        tokenizer.eos_token_id,
        *(configured if isinstance(configured, list) else [configured]),
    ]
    # T5 ends the filling of one gap by naming the next.
    stops.append(tokenizer.get_added_vocab().get("<extra_id_1>"))
    return [token for token in dict.fromkeys(stops) if token is not None]
