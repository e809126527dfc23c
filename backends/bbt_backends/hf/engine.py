"""Runs passes through a model as transformers ships it. Faster engines refine this one."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from bbt.arrays import Floats, Ints
from bbt.errors import ServiceError
from bbt.prompts.soft import Population
from bbt_backends.hf.attention import to_device
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.kinds import Model
from bbt_backends.hf.load import find_layers
from bbt_backends.hf.memory import is_out_of_memory, release_after

log = logging.getLogger(__name__)
T = TypeVar("T")

# On a CPU, larger batches are no faster and scatter the heap. A GPU needs more to be kept busy.
_BATCH_TOKENS = {"cpu": 1024}
_ACCELERATOR_BATCH_TOKENS = 16384
# The most soft prompts whose vectors exist at once, so that memory does not follow the population.
_MEMBERS_AT_ONCE = 32
_MOST_PADDING = 0.1


@dataclass
class Batch:
    """Passes laid out for one forward call. Positions count through the flattened `ids`."""

    ids: Tensor  # (sequences, length)
    marked: Tensor  # the positions that take a soft vector
    vectors: Tensor  # which vector each of them takes
    slots: Tensor  # the distinct positions that are read
    read_slots: Tensor  # for each read, its index into `slots`
    read_tokens: Tensor
    wanted: Tensor  # the distinct tokens that are read
    read_wanted: Tensor  # for each read, its index into `wanted`
    tokens: int  # the size of the work, for one member
    extra: dict[str, Any] = field(default_factory=dict)
    listed: Tensor | None = None  # the reads at which tokens are listed
    tops: list[int] = field(default_factory=list)  # how many at each


class Engine:
    """Scores passes under a population of soft prompts, in batches of like length."""

    name = "stock"

    def __init__(self, model: Model) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.layers = find_layers(model)
        self.batch_tokens = _BATCH_TOKENS.get(self.device.type, _ACCELERATOR_BATCH_TOKENS)
        self.autocast: torch.dtype | None = None

    @torch.inference_mode()
    def run(
        self,
        passes: Sequence[Pass],
        soft: Population | None = None,
        *,
        relative: bool = False,
        on_share: Callable[[float], None] | None = None,
    ) -> Floats:
        """Log-probabilities, (members, every pass's columns in order).

        With `relative`, the reads of a position may all be off by one constant.
        """
        return self.shrinking(partial(self._run, passes, soft, relative, on_share))

    def shrinking(self, work: Callable[[], T]) -> T:
        """Do the work, halving the batch for as long as memory runs out."""
        usual = self.batch_tokens
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.batch_tokens == 1:
                    self.batch_tokens = usual  # the fault is this row's, and not the batch's
                    raise ServiceError(
                        f"Out of memory on {self.device}, even with one row at a time. "
                        "Free some, or use a smaller model or shorter rows."
                    ) from error
            # Outside the handler, whose traceback holds the failed batch's tensors.
            self.batch_tokens //= 2
            log.info("Out of memory; batches now hold %d tokens.", self.batch_tokens)

    def _run(
        self,
        passes: Sequence[Pass],
        soft: Population | None,
        relative: bool,
        on_share: Callable[[float], None] | None,
    ) -> Floats:
        members = len(soft) if soft else 1
        starts = np.cumsum([0, *(one.columns for one in passes)])
        result = np.empty((members, starts[-1]), np.float32)
        pending: list[tuple[Floats, Ints, Tensor]] = []
        done = 0
        for first in range(0, members, _MEMBERS_AT_ONCE):
            block = result[first : first + _MEMBERS_AT_ONCE]
            offsets = self.offsets(soft, slice(first, first + len(block)))
            for group in self._groups(passes, len(block)):
                together = [passes[i] for i in group]
                batch = self._lay_out(together)
                self._mark_lists(batch, together)
                spans = [(starts[i], starts[i] + len(passes[i].reads)) for i in group]
                spans += [(end, starts[i + 1]) for i, (_, end) in zip(group, spans, strict=True)]
                columns = np.concatenate([np.arange(*span) for span in spans])
                most = max(1, self.batch_tokens // batch.tokens)
                for part in np.array_split(np.arange(len(block)), -(-len(block) // most)):
                    some = slice(part[0], part[-1] + 1)
                    chosen = [layer if len(layer) == 1 else layer[some] for layer in offsets]
                    pending.append((block[some], columns, self._read(batch, chosen, relative)))
                    if self.device.type == "cpu":
                        _fetch(pending)
                        release_after((len(part), *(len(passes[i].ids) for i in group)))
                    done += len(part) * len(group)
                    if on_share:
                        on_share(done / (members * len(passes)))
        # Fetched only now, so that a GPU never waits for the host within a population.
        _fetch(pending)
        return result

    def _mark_lists(self, batch: Batch, passes: Sequence[Pass]) -> None:
        ends = zip(np.cumsum([len(one.reads) for one in passes]).tolist(), passes, strict=True)
        lists = [
            (at, one.top) for end, one in ends if one.top for at in range(end - one.lists, end)
        ]
        batch.listed, batch.tops = self.tensor([at for at, _ in lists]), [top for _, top in lists]

    def offsets(self, soft: Population | None, members: slice = slice(None)) -> list[Tensor]:
        layers = soft.layers(members) if soft else []
        queued = self.device.type == "cuda"
        return [torch.from_numpy(layer).to(self.device, non_blocking=queued) for layer in layers]

    def _groups(self, passes: Sequence[Pass], members: int) -> Iterator[list[int]]:
        """Split passes into those that are laid out together.

        A population fills a batch with one row or a few, so it needs little or no padding.
        """
        group: list[int] = []
        real = 0
        for i in sorted(range(len(passes)), key=lambda i: (len(passes[i].ids), passes[i].ids)):
            length = len(passes[i].ids) + len(passes[i].decoder)
            padded = (len(group) + 1) * length
            if group and (
                padded * members > self.batch_tokens
                or padded - real - length > _MOST_PADDING * padded
            ):
                yield group
                group, real = [], 0
            group.append(i)
            real += length
        yield group

    def _lay_out(self, passes: Sequence[Pass]) -> Batch:
        # An encoder reads a row once, however many answers the decoder then tries.
        inputs = {key: i for i, key in enumerate(dict.fromkeys((p.ids, p.marks) for p in passes))}
        owners = [inputs[one.ids, one.marks] for one in passes]
        ids, mask = self.pad([ids for ids, _ in inputs])
        extra = {"mask": mask}
        width = read_width = ids.shape[1]
        rows, tokens = owners, ids.numel()
        if passes[0].decoder:
            decoder, _ = self.pad([one.decoder for one in passes])
            extra |= {"decoder": decoder, "owners": self.tensor(owners)}
            rows, read_width = list(range(len(passes))), decoder.shape[1]
            tokens = len(passes) * (width + read_width)
        marks = [(i * width + at, vector) for (_, m), i in inputs.items() for at, vector in m]
        reads = [
            (row * read_width + at, token)
            for row, one in zip(rows, passes, strict=True)
            for at, token in one.reads
        ]
        return self._batch(ids, marks, reads, tokens, extra)

    def _batch(
        self,
        ids: Tensor,
        marks: list[tuple[int, int]],
        reads: list[tuple[int, int]],
        tokens: int,
        extra: dict[str, Any],
    ) -> Batch:
        marked, vectors = self.tensor(marks).reshape(-1, 2).T
        slots, read_slots = np.unique([at for at, _ in reads], return_inverse=True)
        tokens_read = [token for _, token in reads]
        wanted, read_wanted = np.unique(tokens_read, return_inverse=True)
        return Batch(
            ids=ids,
            marked=marked,
            vectors=vectors,
            slots=self.tensor(slots),
            read_slots=self.tensor(read_slots),
            read_tokens=self.tensor(tokens_read),
            wanted=self.tensor(wanted),
            read_wanted=self.tensor(read_wanted),
            tokens=tokens,
            extra=extra,
        )

    def _read(self, batch: Batch, offsets: list[Tensor], relative: bool) -> Tensor:
        """(members, the reads and then the lists)."""
        members = max(map(len, offsets), default=1)
        mask = batch.extra["mask"].repeat(members, 1)
        inputs = self.embed(batch.ids, batch.marked, batch.vectors, offsets)
        inputs = inputs.expand(members, -1, -1).reshape(*mask.shape, -1)
        with self.deep_offsets(batch.marked, batch.vectors, offsets, batch.ids.numel()):
            if "decoder" not in batch.extra:
                logits = self._logits(batch, members, inputs_embeds=inputs, attention_mask=mask)
                return self._normalise(batch, logits)
            with self.precision():
                encoded = self.model.get_encoder()(inputs_embeds=inputs, attention_mask=mask)[0]
        firsts = torch.arange(members, device=self.device) * len(batch.ids)
        owners = (firsts[:, None] + batch.extra["owners"]).flatten()
        logits = self._logits(
            batch,
            members,
            encoder_outputs=(encoded[owners],),
            attention_mask=mask[owners],
            decoder_input_ids=batch.extra["decoder"].repeat(members, 1),
        )
        return self._normalise(batch, logits)

    def _logits(self, batch: Batch, members: int, **inputs: Any) -> Tensor:
        """(members, slots, vocabulary), with the output layer run at the slots alone."""
        narrowed = False

        def at_slots(hidden: Tensor) -> Tensor:
            return hidden.reshape(members, -1, hidden.shape[-1])[:, batch.slots]

        def narrow(_: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            nonlocal narrowed
            narrowed = True
            return (at_slots(args[0]),)

        if getattr(self.model.config, "use_cache", False):
            inputs["use_cache"] = False
        with ExitStack() as stack:
            if (head := self.model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(narrow))
            stack.enter_context(self.precision())
            logits: Tensor = self.model(**inputs).logits
        # A few heads use the output layer's weights without calling it.
        return logits if narrowed else at_slots(logits)

    @staticmethod
    def _normalise(batch: Batch, logits: Tensor) -> Tensor:
        logits = logits.float()
        totals = logits.logsumexp(-1)
        reads = logits[:, batch.read_slots, batch.read_tokens] - totals[:, batch.read_slots]
        if not batch.tops:
            return reads
        slots = batch.read_slots[batch.listed]
        values, tokens = logits[:, slots].topk(max(batch.tops))
        # float32 holds every id of a vocabulary exactly.
        lists = torch.stack([values - totals[:, slots, None], tokens.float()], dim=2)
        own = (lists[:, i, :, :top].flatten(1) for i, top in enumerate(batch.tops))
        return torch.cat([reads, *own], dim=1)

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def embed(self, ids: Tensor, marked: Tensor, vectors: Tensor, offsets: list[Tensor]) -> Tensor:
        """(1 or members, positions, width)."""
        embedded: Tensor = self.model.get_input_embeddings()(ids.reshape(1, -1))
        return _add(embedded, marked, vectors, offsets[0]) if offsets else embedded

    @contextmanager
    def deep_offsets(
        self, marked: Tensor, vectors: Tensor, offsets: list[Tensor], positions: int
    ) -> Iterator[None]:
        """Add the offsets of the layers after the first, in the next forward call only."""
        pending = dict(zip(self.layers[1:], offsets[1:], strict=False))

        def add(layer: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if layer not in pending:
                return None
            hidden = args[0]
            moved = _add(
                hidden.reshape(-1, positions, hidden.shape[-1]), marked, vectors, pending.pop(layer)
            )
            return (moved.reshape(-1, *hidden.shape[1:]), *args[1:])

        with ExitStack() as stack:
            for layer in pending:
                stack.enter_context(layer.register_forward_pre_hook(add))
            yield

    def pad(self, rows: Sequence[Sequence[int]], *, left: bool = False) -> tuple[Tensor, Tensor]:
        """Ids and their attention mask."""
        ids = np.full((len(rows), max(map(len, rows))), -1)
        for padded, row in zip(ids, rows, strict=True):
            padded[slice(-len(row), None) if left else slice(len(row))] = row
        return self.tensor(ids.clip(0)), self.tensor(ids >= 0)

    def tensor(self, values: Any) -> Tensor:
        return to_device(np.array(values, dtype=np.int64), self.device)


def _fetch(pending: list[tuple[Floats, Ints, Tensor]]) -> None:
    while pending:
        rows, columns, reads = pending.pop()
        rows[:, columns] = reads.cpu().numpy()


def _add(hidden: Tensor, marked: Tensor, vectors: Tensor, offsets: Tensor) -> Tensor:
    """Add soft vectors. Members that shared one hidden state until now part here."""
    if len(offsets) > len(hidden):
        hidden = hidden.repeat(len(offsets), 1, 1)
    moves = offsets[:, vectors].to(hidden.dtype).expand(len(hidden), -1, -1)
    return hidden.index_add_(1, marked, moves)
