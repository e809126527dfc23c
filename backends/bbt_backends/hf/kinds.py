"""What kind of model a config describes. It needs no torch, so a server's client can use it."""

from enum import Enum
from typing import Any

from transformers.models.auto import modeling_auto

# transformers picks classes at run time, so these have no useful static type.
Model = Any
Tokenizer = Any


class Kind(Enum):
    MASKED = "masked"
    CAUSAL = "causal"
    SEQ2SEQ = "encoder-decoder"


def kind_of(config: Any) -> Kind:
    if getattr(config, "is_encoder_decoder", False):
        return Kind.SEQ2SEQ
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return Kind.MASKED if masked and not getattr(config, "is_decoder", False) else Kind.CAUSAL


def context_length(config: Any, tokenizer: Tokenizer, first_position: int = 0) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    limit = min(tokenizer.model_max_length, 1 << 20)
    return int(min(limit, positions - first_position) if positions else limit)
