"""A model in this process, as an export sees it."""

from base64 import b64encode
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from bbt.arrays import Floats
from bbt.export.target import Target
from bbt.prompts.soft import Population
from bbt.service.protocol import Facts, GenerateRequest, Request, ScoreRequest
from bbt_backends.hf.draft import Sampling
from bbt_backends.hf.encode import Encoder
from bbt_backends.hf.kinds import Kind, Model
from bbt_backends.hf.runner import LocalRunner

# transformers' class, and PEFT's task. It has none for masks, and the plain one keeps the head.
_NAMES = {
    Kind.MASKED: ("AutoModelForMaskedLM", "FEATURE_EXTRACTION"),
    Kind.CAUSAL: ("AutoModelForCausalLM", "CAUSAL_LM"),
    Kind.SEQ2SEQ: ("AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM"),
}
_PLACES = {
    Kind.MASKED: "between `prompt` and `suffix`, with one mask for each",
    Kind.CAUSAL: "as they continue the text",
    Kind.SEQ2SEQ: "as the decoder writes them, for a gap between `prompt` and `suffix`, which are "
    "tokenized apart",
}


class LocalTarget(Target):
    needs = "torch and transformers"

    def __init__(self, facts: Facts, model: Model, encoder: Encoder) -> None:
        self.name, self._model, self._encoder = facts.name.partition(":")[2], model, encoder
        self._revision = None if Path(self.name).is_dir() else facts.revision

    def sent(self, request: Request) -> dict[str, Any]:
        sent: dict[str, Any] = {"model": self.name}
        if isinstance(request, ScoreRequest) and request.from_text:
            request = request.as_written()
        if isinstance(request, GenerateRequest):
            sent |= {"max_tokens": request.max_tokens, "temperature": 0}
        (text,) = request.texts
        if self._encoder.chat:
            messages, lead = text.chat()
            begun = [{"role": "assistant", "content": lead.rstrip()}] * bool(lead.strip())
            return sent | {"messages": messages + begun, "continue_final_message": bool(begun)}
        before, after = text.plain()
        seen = self._encoder.kind is not Kind.CAUSAL
        return sent | {"prompt": before.rstrip(" ")} | ({"suffix": after} if seen else {})

    def scoring_rule(self, request: ScoreRequest) -> str:
        if request.from_text:
            return ""
        (text,) = request.texts
        before = text.chat()[1] if self._encoder.chat else text.plain()[0]
        # T5's decoder starts afresh, where BART's first copies the text.
        copies = self._encoder.text.tokenizer.mask_token_id is not None
        opens = before[-1:] in "\n" or (self._encoder.kind is Kind.SEQ2SEQ and not copies)
        spacing = "with a space before it and without" if opens else "after a space"
        spacing = spacing if opens or before.endswith(" ") else "with no space before it"
        cases = " Its lower-case and capitalised forms count too, those with the fewest tokens."
        return (
            f"Tokenize each word {spacing}. Its probability is that of its tokens, "
            f"{_PLACES[self._encoder.kind]}.{cases * (opens or request.any_case)}"
        )

    def runner(self) -> tuple[type, dict[str, Any]]:
        loader, _ = _NAMES[self._encoder.kind]
        return LocalRunner, {"name": self.name, "revision": self._revision, "loader": loader}

    def asking(self, request: Request) -> dict[str, Any]:
        asking: dict[str, Any] = {}
        if isinstance(request, ScoreRequest):
            asking = {
                name: getattr(request, name) for name in ("answers", "any_case", "top", "top_only")
            }
            request = request.as_written() if request.from_text else request
        if isinstance(request, GenerateRequest):
            asking |= {"sampling": asdict(Sampling.for_text(request, 0)), "stops": request.stops}
        soft = request.soft.base if isinstance(request.soft, Population) else request.soft
        return asking | {
            "soft": soft
            and {
                "placement": asdict(soft.placement),
                "shape": soft.offsets.shape,
                "base64": b64encode(soft.offsets.astype("<f4").tobytes()).decode(),
            }
        }

    @torch.inference_mode()
    def adapter(self, tokens: tuple[int, ...]) -> tuple[dict[str, Any], Floats]:
        embedded = self._model.get_input_embeddings()(
            torch.tensor(tokens, device=self._model.device)
        )
        config = {
            "base_model_name_or_path": self.name,
            "revision": self._revision,
            "task_type": _NAMES[self._encoder.kind][1],
        }
        return config, embedded.float().cpu().numpy()
