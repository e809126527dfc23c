"""Text generation, under a soft prompt if there is one."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from bbt.prompts.soft import Population
from bbt.service.protocol import GenerateRequest, Generation
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.engine import Engine
from bbt_backends.hf.kinds import Tokenizer


@torch.inference_mode()
def generate(
    engine: Engine, tokenizer: Tokenizer, passes: Sequence[Pass], request: GenerateRequest
) -> list[Generation]:
    order = sorted(range(len(passes)), key=lambda i: (len(passes[i].decoder), len(passes[i].ids)))
    size = max(1, engine.batch_tokens // (max(p.length for p in passes) + request.max_tokens))
    results: dict[int, Generation] = {}
    # Sampling draws from torch's global generator, which is not ours to disturb.
    with torch.random.fork_rng():
        torch.manual_seed(request.seed)
        # A decoder's start cannot be padded, so only starts of one length share a batch.
        for _, run in groupby(order, key=lambda i: len(passes[i].decoder)):
            alike = list(run)
            for start in range(0, len(alike), size):
                group = alike[start : start + size]
                written = _generate_batch(engine, tokenizer, [passes[i] for i in group], request)
                results.update(zip(group, written, strict=True))
    return [results[i] for i in range(len(passes))]


def _generate_batch(
    engine: Engine, tokenizer: Tokenizer, passes: Sequence[Pass], request: GenerateRequest
) -> list[Generation]:
    begun = len(passes[0].decoder)
    ids, mask = engine.pad([one.ids for one in passes], left=not begun)
    width = ids.shape[1]
    marks = [
        (i * width + at + (0 if begun else width - len(one.ids)), vector)
        for i, one in enumerate(passes)
        for at, vector in one.marks
    ]
    marked, vectors = engine.tensor(marks).reshape(-1, 2).T
    offsets = engine.offsets(Population(request.soft) if request.soft else None)
    stops = stop_tokens(engine, tokenizer)
    sampling = request.temperature > 1e-5  # dividing by less would overflow
    # Spelled out, because a checkpoint's own defaults may ask for beams or penalties.
    options: dict[str, Any] = {
        "max_new_tokens": request.max_tokens,
        "do_sample": sampling,
        "remove_invalid_values": sampling,
        "num_beams": 1,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "eos_token_id": stops,
        "pad_token_id": stops[0],
    }
    if sampling:
        options |= {"temperature": request.temperature, "top_k": 0, "top_p": 1.0}
    if begun:
        options["decoder_input_ids"] = engine.tensor([one.decoder for one in passes])
    inputs = engine.embed(ids, marked, vectors, offsets).view(*ids.shape, -1)
    with engine.deep_offsets(marked, vectors, offsets, ids.numel()), engine.precision():
        outputs = engine.model.generate(inputs_embeds=inputs, attention_mask=mask, **options)
    generations = []
    for one, tokens in zip(passes, outputs[:, begun:].tolist(), strict=True):
        end = next((i for i, token in enumerate(tokens) if token in stops), len(tokens))
        text = tokenizer.decode(tokens[:end], skip_special_tokens=True)
        generations.append(Generation(text, len(one.ids) + begun, min(end + 1, len(tokens))))
    return generations


def stop_tokens(engine: Engine, tokenizer: Tokenizer) -> list[int]:
    configured = engine.model.generation_config.eos_token_id
    stops = [
        tokenizer.eos_token_id,
        *(configured if isinstance(configured, list) else [configured]),
    ]
    # T5 ends the filling of one gap by naming the next.
    stops.append(tokenizer.get_added_vocab().get("<extra_id_1>"))
    return [token for token in dict.fromkeys(stops) if token is not None]
