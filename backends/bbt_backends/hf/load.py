"""Loads a checkpoint, and finds out what kind of model it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers.models.auto import modeling_auto

from bbt.errors import InputError
from bbt.storage import digest
from bbt_backends.hf.encode import Encoder
from bbt_backends.hf.kinds import Kind, Model, Tokenizer, context_length, kind_of


def pick_device(name: str) -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return found or torch.device("cpu")
    kind, _, index = name.partition(":")
    if name == "cpu" or (
        found
        and kind == found.type
        and (index or "0") in map(str, range(torch.accelerator.device_count()))
    ):
        return torch.device(name)
    raise InputError(f"This machine has no device {name!r}. Use --device {found or 'cpu'}.")


def load_checkpoint(name: str) -> tuple[Model, Tokenizer]:
    """Load weights in the checkpoint's own dtype. No code that comes with them is run."""
    try:
        with _quiet():
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            loader, classes = {
                Kind.MASKED: (transformers.AutoModelForMaskedLM, "MODEL_FOR_MASKED_LM_MAPPING"),
                Kind.CAUSAL: (transformers.AutoModelForCausalLM, "MODEL_FOR_CAUSAL_LM_MAPPING"),
                Kind.SEQ2SEQ: (
                    transformers.AutoModelForSeq2SeqLM,
                    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
                ),
            }[kind_of(config)]
            architecture = getattr(modeling_auto, classes).get(type(config), None)
            # Named here because a config may name a kernel that is fetched from the hub.
            attention = "sdpa" if getattr(architecture, "_supports_sdpa", False) else "eager"
            model, report = loader.from_pretrained(
                name,
                dtype="auto",
                attn_implementation=attention,
                trust_remote_code=False,
                output_loading_info=True,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the model {name!r}: {cause}") from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} lacks weights that a language model needs ({', '.join(missing[:3])}), so its "
            "scores would be random. Use the checkpoint that it was fine-tuned from."
        )
    return model, tokenizer


def identify(name: str, model: Model) -> tuple[str, str]:
    """A name that works from any directory, and a revision that changes with the weights."""
    local = Path(name).is_dir()
    cached = None if local else try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str):
        # The hub's cache names each snapshot's folder after its commit.
        revision = Path(cached).parent.name
    else:
        samples = (
            weight.detach().flatten()[:: max(1, weight.numel() // 509)].float().cpu()
            for weight in model.parameters()
        )
        revision = digest(*(sample.numpy().tobytes() for sample in samples))[:40]
    return f"hf:{Path(name).resolve() if local else name}", revision


def make_encoder(model: Model, tokenizer: Tokenizer) -> Encoder:
    limit = context_length(model.config, tokenizer, first_position(model))
    start = getattr(getattr(model, "generation_config", None), "decoder_start_token_id", None)
    return Encoder(tokenizer, kind_of(model.config), limit, start)


def first_position(model: Model) -> int:
    """RoBERTa numbers its positions from after its padding id."""
    return int(getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1)) + 1


def find_layers(model: Model) -> list[torch.nn.Module]:
    """The layers that read the input, in order. Empty if they are not a plain stack."""
    stack = model.get_encoder() if kind_of(model.config) is Kind.SEQ2SEQ else model.base_model
    depth = getattr(model.config.get_text_config(encoder=True), "num_hidden_layers", None)
    for module in stack.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth:
            return list(module)
    return []


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the report on unused weights. Missing ones, which matter, are an error above."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
