"""What an exported program uses to run a model: transformers as it ships, a row at a time."""

import threading
from base64 import b64decode
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from bbt.arrays import Floats
from bbt.prompts.reply import said_scores
from bbt.prompts.soft import Placement
from bbt.prompts.template import Rendered
from bbt_backends.hf.cloze import MOST_MASKS, fill_masks
from bbt_backends.hf.draft import TOP_TOKENS, Draft, Sampling, stop_tokens
from bbt_backends.hf.encode import Pass
from bbt_backends.hf.kinds import Kind
from bbt_backends.hf.load import find_layers, make_encoder


class LocalRunner:
    """It runs in float32, on a GPU if there is one."""

    def __init__(self, name: str, revision: str | None, loader: str) -> None:
        source = {"revision": revision, "trust_remote_code": False}
        model = getattr(transformers, loader).from_pretrained(name, dtype="float32", **source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self._encoder, self._lock = make_encoder(model, tokenizer), threading.RLock()

    def score(
        self, asking: dict[str, Any], text: Rendered
    ) -> tuple[list[float], list[tuple[str, float]]]:
        answers, top = asking["answers"], asking.get("top", 0)
        if "sampling" in asking:
            return said_scores(self.write(asking, text)[0], answers), []
        placement, offsets = _soft(asking)
        with self._lock:
            scored = () if asking["top_only"] else answers
            query, _ = self._encoder.query(text, scored, asking["any_case"], placement, top)
            reads, listed = [], []
            for one in query.passes:
                own = self._run(offsets, [one])[0]
                reads += own[: len(one.reads) - bool(one.top)].tolist()
                if one.top:
                    logprobs, ids = own[len(one.reads) :].reshape(2, -1).tolist()
                    listed = [
                        *zip(map(self._encoder.text.spell, map(int, ids)), logprobs, strict=True)
                    ]
        if not query.answers:
            return [0.0] * len(answers), listed
        return query.answers.combine(np.array([reads]))[0].tolist(), listed

    def write(self, asking: dict[str, Any], text: Rendered) -> tuple[str, bool]:
        sampling, (placement, offsets) = Sampling(**asking["sampling"]), _soft(asking)
        encoder = self._encoder
        with self._lock:
            if encoder.kind is Kind.MASKED:
                gaps, _ = encoder.gaps(text, placement, min(sampling.room, MOST_MASKS))
                (tokens,) = fill_masks(partial(self._run, offsets), encoder.text, [gaps])
                return encoder.text.decode(tokens), True
            one, _ = encoder.opener(text, placement, sampling.room)
            draft = Draft(
                one, sampling, encoder.text, stop_tokens(self._model, encoder.text.tokenizer)
            )
            top = min(TOP_TOKENS, len(encoder.text.tokenizer))
            output = self._forward(one, offsets)
            state = {"encoder_outputs": (output.encoder_last_hidden_state,)} if one.decoder else {}
            while True:
                values, ids = output.logits[0, -1].topk(top)
                token = self._tensor([draft.take(values.cpu().numpy(), ids.cpu().numpy())])
                if not draft.is_open:
                    return draft.written, draft.ended
                new = {"decoder_input_ids" if one.decoder else "input_ids": token}
                with torch.inference_mode():
                    output = self._model(**new, **state, past_key_values=output.past_key_values)

    def _run(self, offsets: torch.Tensor | None, passes: Sequence[Pass]) -> Floats:
        """Each pass's reads, then the log-probabilities and ids that it lists."""
        columns: list[float] = []
        for one in passes:
            logits = self._forward(one, offsets).logits[0]
            logprobs = {at: logits[at].log_softmax(-1) for at, _ in one.reads}
            columns += [float(logprobs[at][token]) for at, token in one.reads]
            for part in logprobs[one.reads[-1][0]].topk(one.top):
                columns += part.tolist()
        return np.array([columns])

    @torch.inference_mode()
    def _forward(self, one: Pass, offsets: torch.Tensor | None) -> Any:
        """Soft vectors are added to the embeddings, and to the input of each later layer."""
        model, layers = self._model, [] if offsets is None else list(offsets.to(self._model.device))

        def moved(hidden: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
            for position, vector in one.marks:
                hidden[0, position] += vectors[vector]
            return hidden

        def before_layer(vectors: torch.Tensor, _: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return (moved(inputs[0].clone(), vectors), *inputs[1:])

        embedded = model.get_input_embeddings()(self._tensor(one.ids))
        inputs = {"inputs_embeds": moved(embedded, layers[0]) if layers else embedded}
        inputs |= {"decoder_input_ids": self._tensor(one.decoder)} if one.decoder else {}
        with ExitStack() as stack:
            for layer, vectors in zip(find_layers(model)[1:], layers[1:], strict=False):
                stack.enter_context(layer.register_forward_pre_hook(partial(before_layer, vectors)))
            caching = {} if self._encoder.kind is Kind.MASKED else {"use_cache": True}
            return model(**inputs, **caching)

    def _tensor(self, ids: Sequence[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self._model.device)


def _soft(asking: dict[str, Any]) -> tuple[Placement | None, torch.Tensor | None]:
    if not (soft := asking["soft"]):
        return None, None
    offsets = np.frombuffer(b64decode(soft["base64"]), "<f4").reshape(soft["shape"])
    return Placement(**soft["placement"]), torch.tensor(offsets)
