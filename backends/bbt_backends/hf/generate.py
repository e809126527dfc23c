"""Text generation, under a soft prompt if there is one."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from bbt.prompts.soft import Population
from bbt.service.protocol import GenerateRequest, Generation
from bbt_backends.hf.draft import TOP_TOKENS, Draft, Sampling, stop_tokens
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.engine import Engine
from bbt_backends.hf.packed import CausalEngine
from bbt_backends.hf.prefixes import PrefixCache
from bbt_backends.hf.text import Text

# A step reads all weights for one token a row, so writing needs more rows a batch than scoring.
_BATCHES_AT_ONCE = 8


@torch.inference_mode()
def generate(
    engine: Engine, text: Text, passes: Sequence[Pass], request: GenerateRequest
) -> list[Generation]:
    ends = stop_tokens(engine.model, text.tokenizer)
    top = min(TOP_TOKENS, len(text.tokenizer)) if request.temperature else 1
    write: Callable[[list[Draft], GenerateRequest, int], None] = partial(_write_padded, engine)
    if isinstance(engine, CausalEngine) and not request.soft:
        write = partial(_write_cached, engine)

    def work() -> list[Generation]:
        drafts = [
            Draft(one, Sampling.for_text(request, place), text, ends)
            for place, one in enumerate(passes)
        ]
        longest = max(one.length for one in passes) + request.max_tokens
        size = max(1, _BATCHES_AT_ONCE * engine.batch_tokens // longest)
        order = sorted(drafts, key=lambda draft: (len(draft.start.decoder), len(draft.start.ids)))
        # A decoder's start cannot be padded, so only starts of one length share a batch.
        for _, run in groupby(order, key=lambda draft: len(draft.start.decoder)):
            alike = list(run)
            for start in range(0, len(alike), size):
                write(alike[start : start + size], request, top)
        return [
            Generation(d.written, len(d.start.ids + d.start.decoder), len(d.tokens), d.ended)
            for d in drafts
        ]

    return engine.shrinking(work)


def _write_cached(
    engine: CausalEngine, drafts: list[Draft], request: GenerateRequest, top: int
) -> None:
    """What the rows share is read once, and a finished row costs nothing more."""
    tokens = sum(draft.start.length + request.max_tokens for draft in drafts)
    with engine.caching(PrefixCache(tokens)):
        while drafts := [draft for draft in drafts if draft.is_open]:
            reads = engine.run([draft.so_far.asking_next(top) for draft in drafts])
            for draft, own in zip(drafts, reads.reshape(len(drafts), -1), strict=True):
                draft.take(*own[1:].reshape(2, top))


def _write_padded(engine: Engine, drafts: list[Draft], request: GenerateRequest, top: int) -> None:
    """transformers runs the model and keeps its cache. The drafts choose the tokens."""
    passes, begun = [draft.start for draft in drafts], len(drafts[0].start.decoder)
    ids, mask = engine.pad([one.ids for one in passes], left=not begun)
    width = ids.shape[1]
    marks = [
        (i * width + at + (0 if begun else width - len(one.ids)), vector)
        for i, one in enumerate(passes)
        for at, vector in one.marks
    ]
    marked, vectors = engine.tensor(marks).reshape(-1, 2).T
    offsets = engine.offsets(Population(request.soft) if request.soft else None)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        values, tokens = (part.cpu().numpy() for part in logits.float().topk(top))
        chosen = engine.tensor([*map(Draft.take, drafts, values, tokens)])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def are_done(*_: object, **__: object) -> Tensor:
        return torch.tensor([not draft.is_open for draft in drafts], device=engine.device)

    # Spelled out, because a checkpoint's own defaults may ask for beams or penalties.
    options: dict[str, Any] = {
        "max_new_tokens": request.max_tokens,
        "do_sample": False,
        "num_beams": 1,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "pad_token_id": 0,
        "logits_processor": [choose],
        "stopping_criteria": [are_done],
    }
    if begun:
        options["decoder_input_ids"] = engine.tensor([one.decoder for one in passes])
    inputs = engine.embed(ids, marked, vectors, offsets).view(*ids.shape, -1)
    with engine.deep_offsets(marked, vectors, offsets, ids.numel()), engine.precision():
        engine.model.generate(inputs_embeds=inputs, attention_mask=mask, **options)
