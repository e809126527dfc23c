"""Keeps a causal model's keys and values, so that a later request skips the text it has seen."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bbt_backends.hf.attention import attention_in_pieces, attention_of_one, to_device
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.text import Tokens

_ROOT, _GROWTH = -1, 1.25
# What fetching a key and making a call cost, in units of one query that meets one key.
_FETCH, _CPU_CALL, _ACCELERATOR_CALL = 10, 2_000, 200_000
_FEW_QUERIES, _LONG_RUN = 16, 128


class PrefixCache:
    """A trie of tokens, each with a slot in every layer's pool.

    When it is full it keeps the half that was used last, and all that the batch at hand reads.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = self._usual = capacity  # in tokens
        self.hits = 0  # tokens that were not read again
        self._slots: dict[tuple[int, int], int] = {}
        self._pools: dict[int, tuple[Tensor, Tensor]] = {}
        # Each slot's last batch. A batch gets its slots before others are dropped for it.
        self._used, self._batches = np.zeros(2 * capacity, np.int64), 0

    @classmethod
    def of_size(cls, config: Any, dtype: torch.dtype, size_bytes: int) -> Self:
        heads = config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        heads = getattr(config, "num_key_value_heads", None) or heads
        return cls(size_bytes // (2 * dtype.itemsize * config.num_hidden_layers * heads * width))

    def make_room(self, tokens: int) -> None:
        """Grows for a text that does not fit, which would be read again for each token written."""
        if tokens > self.capacity:
            self._resize(int(tokens * _GROWTH))

    def clear(self) -> None:
        self._resize(self._usual)

    def _resize(self, capacity: int) -> None:
        self._slots.clear()
        if capacity != self.capacity:
            self.capacity, self._pools = capacity, {}
            self._used = np.zeros(2 * capacity, np.int64)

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
        self._batches += 1
        for path in paths:
            self._used[path] = self._batches
        if len(self._slots) > self.capacity:
            self._evict()
            paths = [self._path(one.ids) for one in passes]
        self.hits += sum(known)
        return paths, known

    def pools(self, layer: int, like: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._pools:
            shape = (like.shape[2], self.capacity, like.shape[3])
            self._pools[layer] = like.new_empty(shape), like.new_empty(shape)
        return self._pools[layer]

    def _evict(self) -> None:
        """Closes the gaps. No token was used later than the one before it, so paths stay whole."""
        used = self._used[: len(self._slots)]
        last_dropped = min(np.sort(used)[-1 - self.capacity // 2], self._batches - 1)
        kept = np.flatnonzero(used > last_dropped)
        used[: len(kept)] = used[kept]
        moved = {_ROOT: _ROOT} | {old: new for new, old in enumerate(kept.tolist())}
        self._slots = {
            (moved[parent], token): moved[slot]
            for (parent, token), slot in self._slots.items()
            if slot in moved
        }
        written = torch.from_numpy(kept[kept < self.capacity])
        for pool in chain.from_iterable(self._pools.values()):
            pool[:, : len(written)] = pool[:, written]

    def _path(self, ids: Tokens) -> list[int]:
        slots, slot = self._slots, _ROOT
        return [slot := slots.setdefault((slot, token), len(slots)) for token in ids]


class _Call:
    """Neighbouring passes that attend together, so that the keys they share are fetched once."""

    def __init__(self) -> None:
        self._columns: dict[int, int] = {}
        self._passes: list[tuple[list[int], list[int]]] = []
        self._queries = 0

    def gains_by(self, path: list[int], queries: int, device: torch.device) -> bool:
        """Whether a pass costs less here than in a call of its own."""
        keys, added = len(self._columns), sum(slot not in self._columns for slot in path)
        if device.type == "cpu" and queries == 1 and added >= max(_LONG_RUN, len(path) - added):
            return False  # a writer with a long text of its own
        masked = self._queries * added + queries * (keys + added - len(path))
        call = _CPU_CALL if device.type == "cpu" else _ACCELERATOR_CALL
        return masked <= _FETCH * (len(path) - added) + call

    def add(self, path: list[int], depths: list[int]) -> None:
        columns = self._columns
        self._passes.append(([columns.setdefault(slot, len(columns)) for slot in path], depths))
        self._queries += len(depths)

    def tensors(self, device: torch.device) -> tuple[list[slice | Tensor], Tensor, Tensor]:
        """Where the keys lie, piece by piece and one by one, and which each query sees."""
        visible, row = np.zeros((self._queries, len(self._columns)), bool), 0
        for columns, depths in self._passes:
            visible[row : row + len(depths), columns] = np.c_[depths] >= np.arange(len(columns))
            row += len(depths)
        slots = np.array(list(self._columns))
        runs = np.split(np.arange(len(slots)), np.flatnonzero(np.diff(slots) != 1) + 1)
        # For a few queries, copying a long run of keys would cost more than attending to it.
        few = device.type == "cpu" and self._queries <= _FEW_QUERIES
        long = [run for run in runs if few and len(run) >= _LONG_RUN]
        rest = np.concatenate([runs[0][:0], *(r for r in runs if not few or len(r) < _LONG_RUN)])
        pieces = [slice(slots[run[0]], slots[run[-1]] + 1) for run in long]
        order = np.concatenate([*long, rest])
        others, every, seen = (
            to_device(x, device) for x in (slots[rest], slots[order], visible[:, order])
        )
        return [*pieces, others], every, seen


class Cached:
    """The layout of the tokens that the cache lacks. Each sees its path, wherever that lies."""

    def __init__(self, cache: PrefixCache, passes: Sequence[Pass], device: torch.device) -> None:
        self._cache, self._layer = cache, 0
        self.ids: list[int] = []
        self.depths: list[int] = []
        self.reads: list[tuple[int, int]] = []
        places: dict[int, int] = {}
        calls: list[_Call] = []
        for one, path, known in zip(passes, *cache.admit(passes), strict=True):
            new = [depth for depth in range(known, len(path)) if path[depth] not in places]
            places.update((path[depth], place) for place, depth in enumerate(new, len(places)))
            self.ids += [one.ids[depth] for depth in new]
            self.depths += new
            self.reads += [(places[path[at]], token) for at, token in one.reads]
            if new:
                if not calls or not calls[-1].gains_by(path, len(new), device):
                    calls.append(_Call())
                calls[-1].add(path, new)
        self._written = to_device(list(places), device)
        self._calls = [call.tensors(device) for call in calls]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = self._cache.pools(self._layer, key)
        self._layer += 1
        for pool, new in ((keys, key), (values, value)):
            pool.index_copy_(1, self._written, new[0].transpose(0, 1))
        sizes = [len(visible) for *_, visible in self._calls]
        outputs, parts = [], query.transpose(1, 2).split(sizes, dim=2)
        narrow = query.device.type == "cpu" and query.dtype == torch.bfloat16
        for q, (pieces, slots, visible) in zip(parts, self._calls, strict=True):
            k = _fetched(keys, pieces)
            if narrow and len(visible) == 1:
                outputs.append(attention_of_one(q, k, values, slots, scale))
            else:
                outputs.append(attention_in_pieces(q, k, _fetched(values, pieces), visible, scale))
        return torch.cat(outputs, dim=2).transpose(1, 2)


def _fetched(pool: Tensor, pieces: list[slice | Tensor]) -> list[Tensor]:
    return [pool[:, at] if isinstance(at, slice) else pool.index_select(1, at) for at in pieces]
