"""The tuned engines for masked and causal models: no padding, and no work done twice."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbt.arrays import Floats
from bbt.prompts.soft import Population
from bbt_backends.hf.answers import shared_length
from bbt_backends.hf.attention import PACKED, PADDED, Layout, PaddedRows, Rows, Tree
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.engine import Batch, Engine
from bbt_backends.hf.kinds import Model
from bbt_backends.hf.load import first_position
from bbt_backends.hf.modules import Focus, Head
from bbt_backends.hf.prefixes import Cached, PrefixCache


class PackedEngine(Engine, ABC):
    """Lays a group's passes end to end as one sequence, with the population as the batch.

    The batch holds one member up to the first layer at which members differ.
    """

    def __init__(self, model: Model, focus: Focus) -> None:
        super().__init__(model)
        self._focus = focus
        model.config._attn_implementation = PADDED
        model.set_output_embeddings(Head(model.get_output_embeddings(), focus))

    @abstractmethod
    def _lay_out(self, passes: Sequence[Pass]) -> Batch: ...

    def _read(self, batch: Batch, offsets: list[Tensor], relative: bool) -> Tensor:
        members = max(map(len, offsets), default=1)
        layers_left = len(self.layers)

        def on_attended() -> None:
            # After the last attention, positions no longer affect one another.
            nonlocal layers_left
            layers_left -= 1
            if not layers_left:
                self._focus.positions = batch.slots

        if relative:
            self._focus.tokens = batch.wanted
        self.model.config._attn_implementation = PACKED
        try:
            with self.deep_offsets(batch.marked, batch.vectors, offsets, batch.tokens):
                logits = self._logits(
                    batch,
                    members,
                    inputs_embeds=self.embed(batch.ids, batch.marked, batch.vectors, offsets),
                    on_attended=on_attended,
                    **batch.extra,
                )
        finally:
            self.model.config._attn_implementation = PADDED
            self._focus.positions = self._focus.tokens = None
        if relative:
            return logits[:, batch.read_slots, batch.read_wanted]
        return self._normalise(batch, logits)


class MaskedEngine(PackedEngine):
    name = "packed"

    @cached_property
    def pads_attention(self) -> bool:
        return self.device.type != "cpu"

    def _groups(self, passes: Sequence[Pass], members: int) -> Iterator[list[int]]:
        order = sorted(range(len(passes)), key=lambda i: len(passes[i].ids))
        group: list[int] = []
        tokens = 0
        for i in order:
            if group and (tokens + len(passes[i].ids)) * members > self.batch_tokens:
                yield group
                group, tokens = [], 0
            group.append(i)
            tokens += len(passes[i].ids)
        yield group

    def _lay_out(self, passes: Sequence[Pass]) -> Batch:
        lengths = [len(one.ids) for one in passes]
        placed = list(zip(np.cumsum([0, *lengths]).tolist(), passes, strict=False))
        positions = np.concatenate([np.arange(n) for n in lengths]) + first_position(self.model)
        layout = PaddedRows(lengths, self.device) if self.pads_attention else Rows(lengths)
        return self._batch(
            self.tensor([[token for one in passes for token in one.ids]]),
            [(start + at, vector) for start, one in placed for at, vector in one.marks],
            [(start + at, token) for start, one in placed for at, token in one.reads],
            sum(lengths),
            {"layout": layout, "position_ids": self.tensor([positions])},
        )


class CausalEngine(PackedEngine):
    """Merges passes into a tree: a prompt is read once for all rows, a row for all answers."""

    name = "prefix tree"
    prefixes: PrefixCache | None = None

    @contextmanager
    def caching(self, prefixes: PrefixCache | None) -> Iterator[None]:
        usual, self.prefixes = self.prefixes, prefixes
        try:
            yield
        finally:
            self.prefixes = usual

    def _run(
        self,
        passes: Sequence[Pass],
        soft: Population | None,
        relative: bool,
        on_share: Callable[[float], None] | None,
    ) -> Floats:
        if cache := None if soft else self.prefixes:
            cache.make_room(max(one.length for one in passes))
        try:
            with self.caching(cache):
                return super()._run(passes, soft, relative, on_share)
        except BaseException:
            if cache:
                cache.clear()  # it names tokens whose values were never written
            raise

    def _cached_groups(self, passes: Sequence[Pass], cache: PrefixCache) -> Iterator[list[int]]:
        group: list[int] = []
        work = held = 0
        for i in sorted(range(len(passes)), key=lambda i: passes[i].ids):
            ids, known = passes[i].ids, cache.known(passes[i].ids, passes[i].reads)
            shared = shared_length(passes[group[-1]].ids, ids) if group else 0
            work, held = work + len(ids) - max(shared, known), held + len(ids) - shared
            if group and (work > self.batch_tokens or held > cache.capacity):
                yield group
                group, work, held = [], len(ids) - cache.known(ids, passes[i].reads), len(ids)
            group.append(i)
        yield group

    def _groups(self, passes: Sequence[Pass], members: int) -> Iterator[list[int]]:
        if self.prefixes:
            yield from self._cached_groups(passes, self.prefixes)
            return
        paths = [_path(one) for one in passes]
        order = sorted(range(len(passes)), key=paths.__getitem__)
        # The common prefix is read again for each group, so a long one must not crowd rows out.
        common = shared_length(paths[order[0]], paths[order[-1]])
        most = self.batch_tokens + min(common, 4 * self.batch_tokens)
        group: list[int] = []
        tokens = 0
        for i in order:
            added = len(paths[i]) - (shared_length(paths[group[-1]], paths[i]) if group else 0)
            if group and tokens + added > most:
                yield group
                group, tokens, added = [], 0, len(paths[i])
            group.append(i)
            tokens += added
        yield group

    def _lay_out(self, passes: Sequence[Pass]) -> Batch:
        """Passes come sorted, so each shares most with the one before and nodes lie depth-first."""
        if self.prefixes:
            new = Cached(self.prefixes, passes, self.device)
            extra = self._extra(new, new.depths)
            return self._batch(self.tensor([new.ids]), [], new.reads, len(new.ids), extra)
        nodes: list[tuple[int, int]] = []
        depths: list[int] = []
        reads: list[tuple[int, int]] = []
        ends = np.zeros(sum(len(one.ids) for one in passes), np.int64)
        previous: list[tuple[int, int]] = []
        spine: list[int] = []
        for one in passes:
            path = _path(one)
            shared = shared_length(previous, path)
            spine[shared:] = range(len(nodes), len(nodes) + len(path) - shared)
            nodes += path[shared:]
            depths += range(shared, len(path))
            ends[spine] = len(nodes)
            reads += [(spine[at], token) for at, token in one.reads]
            previous = path
        extra = self._extra(Tree(ends[: len(nodes)], max(depths), self.device), depths)
        ids = self.tensor([[token for token, _ in nodes]])
        marks = [(i, vector) for i, (_, vector) in enumerate(nodes) if vector >= 0]
        return self._batch(ids, marks, reads, len(nodes), extra)

    def _extra(self, layout: Layout, depths: list[int]) -> dict[str, Any]:
        return {
            "layout": layout,
            "position_ids": self.tensor([depths]),
            # A four-dimensional mask tells transformers to build none of its own.
            "attention_mask": torch.empty(1, 1, 0, 0, device=self.device),
        }


def _path(one: Pass) -> list[tuple[int, int]]:
    """Tokens with their soft vectors: two passes share a node only where both agree."""
    marks = dict(one.marks)
    return [(token, marks.get(at, -1)) for at, token in enumerate(one.ids)]
