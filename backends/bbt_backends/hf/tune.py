"""Builds the fastest engine that stays accurate for this model on this hardware."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbt.errors import InputError
from bbt.prompts.template import Rendered
from bbt_backends.hf.encode import Encoder, Pass
from bbt_backends.hf.engine import Engine
from bbt_backends.hf.kinds import Kind, Model
from bbt_backends.hf.modules import Focus, swap_products
from bbt_backends.hf.packed import CausalEngine, MaskedEngine

log = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The most that a 16-bit dtype may move a label's log-probability.
TOLERANCE = 0.15

# The architectures whose tuned path the tests hold to the stock model.
_TUNED: dict[str, Callable[[Model, Focus], Engine]] = {
    **dict.fromkeys(["bert", "distilbert", "roberta", "xlm-roberta"], MaskedEngine),
    **dict.fromkeys(["gpt2", "llama", "mistral", "qwen2", "qwen3"], CausalEngine),
    **dict.fromkeys(["bart", "t5"], lambda model, _: Engine(model)),
}
_PROBES = (
    ("We waited an hour for a table, and the soup arrived cold. The evening was ", "bad"),
    ("The council voted on Tuesday to repair the old bridge before the end of the ", "year"),
    ("She tuned her violin, nodded to the pianist and began to ", "play"),
    ("Is water wet? My answer is ", "yes"),
)


@dataclass(frozen=True)
class Tuned:
    engine: Engine
    dtype: torch.dtype
    description: str
    scales: tuple[float, ...]


def tune(model: Model, encoder: Encoder, device: torch.device, dtype: str, *, stock: bool) -> Tuned:
    """Takes over the model: its modules are swapped and its weights converted in place."""
    if dtype != "auto" and dtype not in DTYPES:
        raise InputError(f"Unknown --dtype {dtype!r}. Choose auto, {', '.join(DTYPES)}.")
    model.eval().requires_grad_(False).to(device)
    build = None if stock else _tuned_engine(model.config, encoder.limit)
    if build:
        focus = Focus()
        products = swap_products(model, focus)
        engine = build(model, focus)
    else:
        products = []
        # On an accelerator, memory is scarce and a 16-bit checkpoint runs as it was published.
        engine = Engine(model.float() if device.type == "cpu" or dtype == "float32" else model)

    def use(candidate: torch.dtype) -> None:
        for product in products:
            product.dtype = candidate
        if not products:
            engine.autocast = None if candidate == torch.float32 else candidate

    probes = _probes(encoder)
    scales = _measure_scales(engine, probes)
    chosen = DTYPES.get(dtype) or _first_accurate(engine, probes, fast_dtypes(device), use)
    use(chosen)
    # A masked model never runs a few rows at a time, and on large batches MKL is 4% ahead.
    halves = encoder.kind is not Kind.MASKED
    for product in products:
        product.settle(onednn=prefers_onednn(device, chosen), halves=halves)
    if not products and chosen == torch.float32:
        chosen = model.dtype
    name = "tuned" if build and engine.name == "stock" else engine.name
    return Tuned(engine, chosen, f"{name}, {str(chosen).removeprefix('torch.')}, {device}", scales)


def fast_dtypes(device: torch.device) -> list[torch.dtype]:
    """The 16-bit types that this hardware multiplies natively, safest first."""
    if device.type == "cpu":
        flags = torch.cpu.get_capabilities()
        native = any(flags.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
        return [torch.bfloat16] if native and _onednn_has_bf16() else []
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return [torch.bfloat16, torch.float16]
    return [torch.float16]


def prefers_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Prepacked oneDNN products pay on AVX-512. With AVX2 alone, torch's default is faster."""
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if dtype == torch.float32:
        return bool(torch.backends.mkldnn.is_available())
    return dtype == torch.bfloat16 and _onednn_has_bf16()


def _onednn_has_bf16() -> bool:
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _tuned_engine(config: Any, context: int) -> Callable[[Model, Focus], Engine] | None:
    # Packed attention knows no window, and no positions that stretch with the batch's longest row.
    window = getattr(config, "sliding_window", None) or context
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if (
        window < context
        or rope in ("dynamic", "longrope")
        or hasattr(config, "quantization_config")
    ):
        return None
    return _TUNED.get(config.model_type)


def _probes(encoder: Encoder) -> list[Pass]:
    """A few sentences, read for a likely word and for unlikely ones, which rounding moves more."""
    passes: list[Pass] = []
    for text, word in _PROBES:
        row = Rendered("", ("", text.rstrip(), " "), (".",))
        passes += encoder.query(row, (word, "good", "no"), False, None)[0].passes
    return passes


def _first_accurate(
    engine: Engine,
    probes: Sequence[Pass],
    candidates: Sequence[torch.dtype],
    use: Callable[[torch.dtype], None],
) -> torch.dtype:
    exact = engine.run(probes) if candidates else np.empty(0)
    for candidate in candidates:
        use(candidate)
        error = np.abs(engine.run(probes) - exact).max()
        if error <= TOLERANCE:
            return candidate
        log.info("Not using %s: it moves log-probabilities by %.2f.", candidate, error)
    return torch.float32


def _measure_scales(engine: Engine, probes: Sequence[Pass]) -> tuple[float, ...]:
    """The deviation of the embeddings, then of each later layer's input if it can take offsets."""
    embed = engine.model.get_input_embeddings()
    with torch.inference_mode():
        rows = embed.weight.shape[0]
        sample = embed(torch.arange(0, rows, max(1, rows // 4096), device=engine.device))
    seen: list[Tensor] = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, args: seen.extend(args[:1]))
        for layer in engine.layers[1:]
    ]
    one = replace(probes[0], reads=probes[0].reads[:1])
    try:
        engine.run([one])
    finally:
        for hook in hooks:
            hook.remove()
    shape = (1, len(one.ids), sample.shape[-1])
    plain = len(seen) == len(hooks) and all(getattr(h, "shape", None) == shape for h in seen)
    scales = [float(sample.float().std()), *map(_clipped_deviation, seen if plain else [])]
    # Rounded so that the last bits of one machine's arithmetic do not enter a search.
    return tuple(float(f"{scale:.3g}") for scale in scales)


def _clipped_deviation(hidden: Tensor) -> float:
    """As in BBTv2: a few huge activations would otherwise set the scale."""
    # In causal models, the first position alone can hold most of the variance.
    values = hidden[:, 1:].float()
    for _ in range(5):
        values = values.clamp(values.mean() - 3 * values.std(), values.mean() + 3 * values.std())
    return float(values.std())
