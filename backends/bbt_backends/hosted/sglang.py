"""`sglang:` scores through `/v1/score`, which takes the soft vectors alone."""

from itertools import count
from typing import Any

from bbt.errors import InputError
from bbt.service.remote import Call
from bbt_backends.hosted.tokens import Next, TokenBackend

_SCORE, _GENERATE = "score", "/generate"


class SglangBackend(TokenBackend):
    scheme, default_url, most_top = "sglang", "http://127.0.0.1:30000", 256

    def _check(self, asked: Next, *, soft: bool) -> None:
        if soft and asked.top:
            raise InputError("SGLang lists no top tokens under a soft prompt. Put soft last.")

    def _call(self, asked: Next) -> Call:
        if asked.top:
            # At any other temperature, SGLang's log-probabilities come after it is applied.
            sampling = {"max_new_tokens": 1, "temperature": 0}
            listing = {"return_logprob": True, "top_logprobs_num": asked.top}
            body = {
                "input_ids": [*next(iter(asked.wanted))],
                "sampling_params": sampling,
                **listing,
            }
            return Call(_GENERATE, body, asked.most)
        body = {"model": self.model, "query": [], "return_token_logprobs": True}
        shared = 0
        if soft := asked.soft:
            after, tokens = soft.placement.after, list(soft.placement.tokens)
            opening, shared = next(iter(asked.wanted))[:after], after + len(tokens)
            stand_in = next(token for token in count() if token not in opening)
            body["query"] = [*opening, *[stand_in] * len(tokens)]
            body["embed_override_token_id"] = stand_in
            body["query_embed_overrides"] = (self._embeddings[tokens] + soft.offsets[0]).tolist()
        body["items"] = [list(ids[shared:]) for ids in asked.wanted]
        return Call(_SCORE, body | {"label_token_ids": [*asked.wanted.values()]}, asked.most)

    def _scored(self, call: Call, body: dict[str, Any]) -> list[list[tuple[int, float]]] | None:
        if call.route == _GENERATE:
            listed = body["meta_info"]["output_top_logprobs"][0]
            return [[(int(token), float(value)) for value, token, _ in listed]]
        if call.route != _SCORE:
            return None
        pairs = zip(call.body["label_token_ids"], body["token_logprobs"], strict=True)
        return [list(zip(tokens, map(float, values), strict=True)) for tokens, values in pairs]
