"""What a model returned for some rows under one prompt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any, Self, cast

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from bbt.arrays import Floats, Ints

Listed = Sequence[tuple[str, float]]


@dataclass(frozen=True, eq=False)
class Replies:
    """`scores` are log-probabilities, (rows, answers or labels). A refused row's are NaN.

    `tokens` and `logprobs`, both (rows, top), list the likeliest tokens at the answer's place. A
    shorter list is padded with empty tokens at minus infinity.
    """

    scores: Floats
    tokens: NDArray[Any]  # of strings
    logprobs: Floats

    @classmethod
    def of(cls, scores: Floats, lists: Sequence[Listed] = (), top: int = 0) -> Self:
        tokens = np.full((len(scores), top), "", object)
        logprobs = np.full(tokens.shape, -np.inf, np.float32)
        for row, listed in enumerate(lists if top else ()):
            for rank, entry in enumerate(sorted(listed, key=lambda entry: -entry[1])[:top]):
                tokens[row, rank], logprobs[row, rank] = entry
        return cls(scores, tokens, logprobs)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    @classmethod
    def unpacked(cls, data: bytes) -> Self:
        arrays = safetensors.numpy.load(data)
        names = np.array(json.loads(arrays["names"].tobytes()), object)
        return cls(arrays["scores"], names[arrays["places"]], arrays["logprobs"])

    def packed(self) -> bytes:
        names = self.numbering()
        places = self.places(names)
        arrays = {
            "scores": self.scores,
            "logprobs": self.logprobs,
            "places": places.astype(np.min_scalar_type(len(names))),
            "names": np.frombuffer(json.dumps(list(names)).encode(), np.uint8),
        }
        return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})

    def numbering(self) -> dict[str, int]:
        """Of the distinct tokens, as they first occur."""
        return dict(zip(dict.fromkeys(self._listed), count(), strict=False))

    def places(self, numbers: Mapping[str, int]) -> Ints:
        """Each token's number. One that has none gets the next."""
        found = map(numbers.get, self._listed, repeat(len(numbers)))
        return np.fromiter(found, np.intp, self.tokens.size).reshape(self.tokens.shape)

    @property
    def _listed(self) -> list[str]:
        return cast(list[str], self.tokens.ravel().tolist())

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: slice | list[int] | Ints) -> Self:
        return type(self)(self.scores[rows], self.tokens[rows], self.logprobs[rows])
