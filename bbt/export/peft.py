"""`peft`: a soft prompt as an adapter for prompt tuning."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from bbt.export.target import Target
from bbt.prompts.soft import SoftPrompt


def adapter_files(soft: SoftPrompt, target: Target, usage: dict[str, Any]) -> dict[str, bytes]:
    """PEFT keeps whole embeddings, where a soft prompt keeps offsets from its tokens' own."""
    config, embeddings = target.adapter(soft.placement.tokens)
    vectors = np.ascontiguousarray(embeddings + soft.offsets[0], np.float32)
    config |= {
        "peft_type": "PROMPT_TUNING",
        "inference_mode": True,
        "num_virtual_tokens": len(vectors),
        "token_dim": vectors.shape[1],
        "num_transformer_submodules": 1,
    }
    return {
        "adapter_config.json": as_json(config),
        "adapter_model.safetensors": safetensors.numpy.save({"prompt_embeddings": vectors}),
        "messages.json": as_json(usage),
    }


def as_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n"
