"""What a model returned for some rows under one prompt."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat
from typing import Any, Self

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
        arrays = ((part.scores, part.tokens, part.logprobs) for part in parts)
        return cls(*map(np.concatenate, zip(*arrays, strict=True)))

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
        return self._numbered[0]

    def places(self, numbers: Mapping[str, int]) -> Ints:
        """Each token's number. One that has none gets the next."""
        own, places = self._numbered
        found = np.fromiter(map(numbers.get, own, repeat(len(numbers))), np.intp, len(own))
        return found[places]

    @cached_property
    def _numbered(self) -> tuple[dict[str, int], Ints]:
        """One pass over the strings, which is most of the cost of a long list."""
        numbers: dict[str, int] = defaultdict(count().__next__)
        found = map(numbers.__getitem__, self.tokens.ravel().tolist())
        places = np.fromiter(found, np.intp, self.tokens.size).reshape(self.tokens.shape)
        return dict(numbers), places

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: slice | list[int] | Ints) -> Self:
        return type(self)(self.scores[rows], self.tokens[rows], self.logprobs[rows])
