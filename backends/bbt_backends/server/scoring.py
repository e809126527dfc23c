"""The `/v1/bbt` routes: many prompts by many rows, with soft prompts."""

from collections import ChainMap
from typing import Any

from cachetools import LRUCache
from fastapi import APIRouter

from bbt.errors import InputError
from bbt.prompts.soft import Population
from bbt.service.protocol import GenerateRequest, ScoreRequest, Sizes
from bbt.storage import digest
from bbt_backends.server import wire
from bbt_backends.server.guard import Metrics
from bbt_backends.server.jobs import Model
from bbt_backends.server.settings import MIB

_TENSOR_CACHE = 256 * MIB


def routes(model: Model, info: wire.Info, metrics: Metrics) -> APIRouter:
    router, facts = APIRouter(prefix="/v1/bbt", tags=["bbt"]), info.facts
    seen = LRUCache[str, bytes](_TENSOR_CACHE, len)

    def population(body: wire.Rows) -> Population | None:
        sent = {name: wire.from_text(text) for name, text in body.tensors.items()}
        # Under a false name, one client's tensor would be taken for another's.
        if any(digest(data) != name for name, data in sent.items()):
            raise InputError("A tensor does not have the digest that names it.")
        soft = body.soft.population(facts, ChainMap(sent, seen)) if body.soft else None
        seen.update((name, data) for name, data in sent.items() if len(data) <= seen.maxsize)
        return soft

    async def sized(request: ScoreRequest | GenerateRequest, *, dry_run: bool) -> Sizes:
        sizes = await model.measure(request)
        tokens = sizes.usage(getattr(request, "members", 1)).tokens
        if tokens > info.max_tokens and not dry_run:
            raise wire.TooLarge(
                f"This request holds {tokens:,} tokens, of {info.max_tokens:,} at most."
            )
        return sizes

    def answered(sizes: Sizes, **fields: Any) -> wire.Answered:
        tokens = tuple(sizes.tokens.tolist())
        return wire.Answered(revision=facts.revision, tokens=tokens, cut=sizes.cut, **fields)

    @router.get("/info")
    async def describe() -> wire.Info:
        return info

    @router.post("/tokenize")
    async def tokenize(body: wire.Tokenize) -> wire.Answered:
        """`tokens` are the ids, without special tokens."""
        return wire.Answered(revision=facts.revision, tokens=await model.tokenize(body.text))

    @router.post("/score")
    async def score(body: wire.Score) -> wire.Answered:
        options = body.model_dump(include={"any_case", "relative", "top", "top_only"})
        texts = body.texts(info, len(body.answers) or wire.MOST_EXPECTED)
        request = ScoreRequest(texts, body.answers, population(body), **options)
        if not body.answers and (body.top or not all(text.expected for text in texts)):
            raise InputError(
                "Without `answers`, each row needs `expected`, and `top` is not given."
            )
        if body.top > facts.top_tokens or (body.top and request.members > 1):
            raise InputError(f"`top` may be {facts.top_tokens} at most, and under one prompt only.")
        if body.top_only and not body.top:
            raise InputError("`top_only` needs `top`.")
        if request.queries * (request.columns + body.top) > wire.MOST_NUMBERS:
            raise wire.TooLarge(f"A reply may hold {wire.MOST_NUMBERS:,} log-probabilities.")
        sizes = await sized(request, dry_run=body.dry_run)
        if body.dry_run:
            return answered(sizes)
        replies = await model.score(request)
        metrics.count(request.queries, sizes.usage(request.members).input_tokens, 0)
        return answered(sizes, replies=wire.to_text(replies.packed()))

    @router.post("/generate")
    async def generate(body: wire.Generate) -> wire.Answered:
        if (soft := population(body)) and soft.subspace:
            raise InputError("Text is written under one soft prompt, and not a population.")
        request = GenerateRequest(
            body.texts(info),
            body.max_tokens,
            soft.base if soft else None,
            body.temperature,
            body.seed,
            body.stops,
        )
        sizes = await sized(request, dry_run=body.dry_run)
        if body.dry_run:
            return answered(sizes)
        written = await model.generate(request)
        output = sum(one.output_tokens for one in written)
        metrics.count(len(written), sizes.usage().input_tokens, output)
        texts, ended = [one.text for one in written], [one.ended for one in written]
        return answered(sizes, texts=texts, ended=ended, output_tokens=output)

    return router
