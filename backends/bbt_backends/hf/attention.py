"""Attention over many sequences that lie end to end, with no padding between them."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from bbt.arrays import Ints

PACKED, PADDED = "bbt_packed", "bbt_padded"


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All tensors are (members, positions, heads, head width)."""


def to_device(values: Any, device: torch.device) -> Tensor:
    """Indices or a mask. A blocking copy would wait for all the work that is queued on a GPU."""
    array = np.asarray(values)
    array = array if array.dtype == bool else array.astype(np.int64, copy=False)
    return torch.from_numpy(np.ascontiguousarray(array)).to(
        device, non_blocking=device.type == "cuda"
    )


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """All are (batch, heads, positions, head width). Keys may have fewer heads than queries."""
    heads = q.shape[1]
    if q.device.type != "cpu":
        # CUDA's fused kernels take a mask or grouped keys, but not both.
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=heads != k.shape[1])


def attention_in_pieces(
    q: Tensor, keys: list[Tensor], values: list[Tensor], mask: Tensor, scale: float | None
) -> Tensor:
    """For one sequence, whose pieces of keys are each (heads, positions, head width)."""
    if len(keys) == 1:
        return grouped_attention(q, keys[0][None], values[0][None], mask, scale)
    grouped = q.reshape(len(keys[0]), -1, q.shape[-1]) * (scale or q.shape[-1] ** -0.5)
    scores = torch.cat([(k @ grouped.mT).mT for k in keys], dim=-1).float()
    scores.view(-1, *mask.shape).masked_fill_(~mask, -torch.inf)
    weights = scores.softmax(-1).to(q.dtype).split([k.shape[1] for k in keys], dim=-1)
    return torch.stack([*map(torch.bmm, weights, values)]).sum(0).view(*q.shape[:3], -1)


def attention_of_one(
    q: Tensor, keys: list[Tensor], pool: Tensor, slots: Tensor, scale: float | None
) -> Tensor:
    """For one token, which sees all these keys. Their values lie at `slots` of the `pool`.

    In 16 bits, a matrix product would copy them all, and compile a kernel for each new length.
    """
    shared, capacity, width = pool.shape
    grouped = q.reshape(shared, -1, 1, width) * (scale or width**-0.5)
    scores = torch.cat([(k[:, None] * grouped).sum(-1) for k in keys], dim=-1).flatten(0, 1)
    starts = torch.arange(shared).repeat_interleave(grouped.shape[1]) * capacity
    return embedding_bag(
        starts[:, None] + slots,
        pool.view(-1, width),
        mode="sum",
        per_sample_weights=scores.softmax(-1),
    ).view(q.shape)


class PaddedRows:
    """As `Rows`, in one call. On a GPU, a call for each length costs more than some padding."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        self._spread = to_device((real.cumsum() - 1), device)
        self._real = to_device(np.flatnonzero(real), device)
        self._visible = to_device(real[:, None, None], device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        members, longest = len(query), self._visible.shape[-1]
        q, k, v = (
            x.index_select(1, self._spread).view(-1, longest, *x.shape[2:]).transpose(1, 2)
            for x in (query, key, value)
        )
        output = grouped_attention(q, k, v, self._visible.repeat(members, 1, 1, 1), scale)
        return output.transpose(1, 2).reshape(members, -1, *query.shape[2:])[:, self._real]


class Rows:
    """Separate sequences in which every token sees all others. Equal lengths share one call."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._runs = [(length, length * len(list(run))) for length, run in groupby(lengths)]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs, start = [], 0
        for length, span in self._runs:
            q, k, v = (
                x[:, start : start + span].reshape(-1, length, *x.shape[2:]).transpose(1, 2)
                for x in (query, key, value)
            )
            output = scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)
            outputs.append(output.reshape(len(query), span, *query.shape[2:]))
            start += span
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class Tree:
    """Sequences that share their beginnings: a token sees itself and its ancestors.

    Tokens lie in depth-first order, and `ends[j]` is where the descendants of j end. A block of
    consecutive tokens can then see only itself and the ancestors of its first token, so the
    work follows the depth of the tree and not its size.
    """

    def __init__(self, ends: Ints, depth: int, device: torch.device) -> None:
        size = len(ends)
        # Longer blocks for deep trees, since each block copies its ancestors' keys.
        self._block = block = min(size, max(32, depth // 4))
        queries = np.arange(-(-size // block) * block).clip(max=size - 1).reshape(-1, block)
        seen = [
            np.concatenate([np.flatnonzero(ends[:start] > start), np.arange(start, start + block)])
            for start in range(0, size, block)
        ]
        keys = np.full((len(seen), max(map(len, seen))), size)
        for padded, row in zip(keys, seen, strict=True):
            padded[: len(row)] = row
        held = keys.clip(max=size - 1)
        each = queries[:, :, None]
        visible = (keys[:, None] <= each) & (each < ends[held][:, None])
        self._queries = to_device(queries.ravel(), device)
        self._keys = to_device(held.ravel(), device)
        self._visible = to_device(visible[:, None], device)
        self._bias = torch.empty(0)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        members, size, heads, _ = query.shape
        blocks = members * len(self._visible)
        if len(self._bias) != blocks or self._bias.dtype != value.dtype:
            bias = torch.where(self._visible, 0.0, -torch.inf).to(value.dtype)
            self._bias = bias.repeat(members, 1, 1, 1)
        q, k, v = (
            x.index_select(1, index).view(blocks, -1, *x.shape[2:]).transpose(1, 2)
            for x, index in ((query, self._queries), (key, self._keys), (value, self._keys))
        )
        output = grouped_attention(q, k, v, self._bias, scale)
        return output.transpose(1, 2).reshape(members, -1, heads, value.shape[-1])[:, :size]


def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    on_attended: Callable[[], None],
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    # Rotary embeddings leave queries and keys in float32.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    output = layout.attend(q, k, v, scaling)
    on_attended()
    return output, None


def _padded_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """The stock attention, for generation, after the same cast."""
    q, k = query.to(value.dtype), key.to(value.dtype)
    return sdpa_attention_forward(module, q, k, value, *args, **kwargs)


AttentionInterface.register(PACKED, _packed_attention)
AttentionInterface.register(PADDED, _padded_attention)
AttentionMaskInterface.register(PADDED, sdpa_mask)
