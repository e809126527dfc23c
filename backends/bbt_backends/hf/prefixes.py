"""Keeps a causal model's keys and values, so that a later request skips the text it has seen."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bbt_backends.hf.attention import grouped_attention, to_device
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.text import Tokens

_ROOT = -1
# Each pass gets its own copy of its keys, so this bounds a call's memory.
_KEYS_A_CALL = 8192


class PrefixCache:
    """A trie of tokens, each with a slot in every layer's pool.

    When it is full it starts afresh. That costs one more reading of each prefix in use.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in tokens
        self.hits = 0  # tokens that were not read again
        self._slots: dict[tuple[int, int], int] = {}
        self._pools: dict[int, tuple[Tensor, Tensor]] = {}

    @classmethod
    def of_size(cls, config: Any, size_bytes: int) -> Self:
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        heads = getattr(config, "num_key_value_heads", None) or heads
        return cls(size_bytes // (2 * 4 * config.num_hidden_layers * heads * width))

    def clear(self) -> None:
        self._slots.clear()

    def known(self, ids: Tokens, reads: Sequence[tuple[int, int]] = ()) -> int:
        """How many of the first tokens need no work. A position that is read always does."""
        slot, limit = _ROOT, min((at for at, _ in reads), default=len(ids))
        for depth, token in enumerate(ids[:limit]):
            if (slot := self._slots.get((slot, token), _ROOT)) == _ROOT:
                return depth
        return limit

    def admit(self, passes: Sequence[Pass]) -> tuple[list[list[int]], list[int]]:
        """Each pass's slots, and how many of them hold their values. Together the passes fit."""
        known = [self.known(one.ids, one.reads) for one in passes]
        paths = [self._path(one.ids) for one in passes]
        if len(self._slots) > self.capacity:
            self.clear()
            known, paths = [0] * len(passes), [self._path(one.ids) for one in passes]
        self.hits += sum(known)
        return paths, known

    def pools(self, layer: int, like: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._pools:
            shape = (self.capacity, *like.shape[2:])
            self._pools[layer] = like.new_empty(shape), like.new_empty(shape)
        return self._pools[layer]

    def _path(self, ids: Tokens) -> list[int]:
        slots, slot = self._slots, _ROOT
        return [slot := slots.setdefault((slot, token), len(slots)) for token in ids]


class Cached:
    """The layout of the tokens that the cache lacks. Each sees its path, wherever that lies."""

    def __init__(self, cache: PrefixCache, passes: Sequence[Pass], device: torch.device) -> None:
        self._cache, self._layer = cache, 0
        self.ids: list[int] = []
        self.depths: list[int] = []
        self.reads: list[tuple[int, int]] = []
        places: dict[int, int] = {}
        by_count: dict[int, list[tuple[list[int], list[int]]]] = defaultdict(list)
        for one, path, known in zip(passes, *cache.admit(passes), strict=True):
            new = [depth for depth in range(known, len(path)) if path[depth] not in places]
            own = list(range(len(places), len(places) + len(new)))
            places.update(zip((path[depth] for depth in new), own, strict=True))
            self.ids += [one.ids[depth] for depth in new]
            self.depths += new
            self.reads += [(places[path[at]], token) for at, token in one.reads]
            by_count[len(new)].append((own, path))
        by_count.pop(0, None)
        self._written = to_device(list(places), device)
        # Passes with as many new tokens share a call, as all do while they are written.
        size = max(1, _KEYS_A_CALL // max(len(one.ids) for one in passes))
        self._calls = [
            self._call(alike[at : at + size], device)
            for alike in by_count.values()
            for at in range(0, len(alike), size)
        ]

    def _call(
        self, alike: list[tuple[list[int], list[int]]], device: torch.device
    ) -> tuple[Tensor, ...]:
        queries, longest = np.array([own for own, _ in alike]), max(len(path) for _, path in alike)
        keys = np.array([path + path[:1] * (longest - len(path)) for _, path in alike])
        visible = np.arange(longest) <= np.array(self.depths)[queries][:, None, :, None]
        return tuple(to_device(array, device) for array in (queries, keys, visible))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = self._cache.pools(self._layer, key)
        self._layer += 1
        keys[self._written], values[self._written] = key[0], value[0]
        output = query.new_empty(*query.shape[1:3], value.shape[-1])
        for queries, slots, visible in self._calls:
            q, k, v = (
                x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
                for x, index in ((query[0], queries), (keys, slots), (values, slots))
            )
            output[queries] = grouped_attention(q, k, v, visible, scale).transpose(1, 2)
        return output[None]
