"""OpenAI's chat and completions routes, with log-probabilities."""

import json
import time
import uuid
from dataclasses import replace
from itertools import accumulate
from typing import Any

from fastapi import APIRouter, HTTPException
from fastapi.responses import JSONResponse, Response

from bbt.errors import InputError
from bbt_backends.server import openai_bodies as bodies
from bbt_backends.server.guard import Metrics
from bbt_backends.server.jobs import Completion, Model, Step, Token, Written
from bbt_backends.server.settings import Settings
from bbt_backends.server.wire import Info, TooLarge

Json = dict[str, Any]
_CHAT_ROOM, _COMPLETION_ROOM = 1024, 16


def routes(model: Model, info: Info, settings: Settings, metrics: Metrics) -> APIRouter:
    router, facts = APIRouter(tags=["OpenAI"]), info.facts
    narrowed = settings.max_logprobs is not None

    def sampled(body: bodies.Sampling, job: Completion) -> Completion:
        most = min(facts.top_tokens, settings.max_logprobs or 0) if narrowed else facts.top_tokens
        if job.top > most:
            raise HTTPException(400, f"top_logprobs must be less than or equal to {most}.")
        if narrowed and (body.logprob_token_ids or job.echo):
            raise HTTPException(400, "This server takes neither logprob_token_ids nor echo.")
        return replace(
            job,
            temperature=1.0 if body.temperature is None else body.temperature,
            top_p=1.0 if body.top_p is None else body.top_p,
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
            chosen=body.logprob_token_ids or (),
        )

    async def complete(body: bodies.Sampling, jobs: list[Completion]) -> tuple[list[Written], Json]:
        copies = body.n or 1
        count = len(jobs) * copies
        if count > bodies.MOST_CHOICES:
            raise TooLarge(f"A request may ask for {bodies.MOST_CHOICES} choices.")
        seeds = [None if body.seed is None else (body.seed % (1 << 64), i) for i in range(copies)]
        try:
            written = await model.complete([replace(j, seed=s) for j in jobs for s in seeds])
        except TooLarge:
            raise
        except InputError as error:
            raise HTTPException(400, str(error)) from error
        inputs = sum(one.input_tokens for one in written[::copies])
        outputs = sum(one.output_tokens for one in written)
        metrics.count(count, inputs, outputs)
        usage = {"prompt_tokens": inputs, "completion_tokens": outputs}
        return written, usage | {"total_tokens": inputs + outputs}

    def reply(body: bodies.Sampling, kind: str, choices: list[Json], usage: Json) -> Response:
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        head |= {"model": facts.name, "system_fingerprint": facts.revision[:12]}
        if not body.stream:
            return JSONResponse(head | {"choices": choices, "usage": usage})
        head["object"] = kind.replace("chat.completion", "chat.completion.chunk")
        deltas = ({k.replace("message", "delta"): v for k, v in c.items()} for c in choices)
        chunks = [head | {"choices": [delta]} for delta in deltas]
        if body.stream_options and body.stream_options.include_usage:
            chunks.append(head | {"choices": [], "usage": usage})
        events = (f"data: {event}\n\n" for event in (*map(json.dumps, chunks), "[DONE]"))
        return Response("".join(events), media_type="text/event-stream")

    @router.get("/v1/models")
    async def models() -> Json:
        card = {"id": facts.name, "object": "model", "created": 0, "owned_by": "bbt"}
        return {"object": "list", "data": [card | {"max_model_len": info.context}]}

    @router.post("/v1/chat/completions")
    async def chat(body: bodies.Chat) -> Response:
        messages, lead = [message.plain() for message in body.messages], ""
        if settings.no_prefill and body.continue_final_message:
            raise HTTPException(400, "This server does not take continue_final_message.")
        begun = len(messages) > 1 and messages[-1]["role"] == "assistant"
        if begun and not settings.no_prefill and body.continue_final_message is not False:
            lead = messages.pop()["content"]
        body.max_tokens = body.max_completion_tokens or body.max_tokens
        job = Completion(lead, tuple(messages), body.room(_CHAT_ROOM), top=body.top_logprobs or 0)
        written, usage = await complete(body, [sampled(body, job)])
        choices = [
            _choice(i, one, _chat_logprobs(one.steps) if body.logprobs else None)
            | {"message": {"role": "assistant", "content": _text(one.text)}}
            for i, one in enumerate(written)
        ]
        return reply(body, "chat.completion", choices, usage)

    @router.post("/v1/completions")
    async def completions(body: bodies.Completions) -> Response:
        prompts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        job = Completion("", (), body.room(_COMPLETION_ROOM), top=body.logprobs or 0)
        job = sampled(body, replace(job, echo=bool(body.echo)))
        written, usage = await complete(body, [replace(job, prompt=prompt) for prompt in prompts])
        choices = []
        for i, one in enumerate(written):
            echoed = b"".join(
                step.token.spelled for step in one.steps[: one.input_tokens * job.echo]
            )
            logprobs = None if body.logprobs is None else _legacy_logprobs(one.steps)
            choices.append(_choice(i, one, logprobs) | {"text": _text(echoed + one.text)})
        return reply(body, "text_completion", choices, usage)

    async def tokenize(body: bodies.Tokenize) -> Json:
        tokens = await model.tokenize(body.prompt)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": info.context}

    if not narrowed:
        router.post("/tokenize")(tokenize)
    return router


def _text(spelled: bytes) -> str:
    return spelled.decode(errors="replace")


def _choice(index: int, written: Written, logprobs: Json | None) -> Json:
    reason = "stop" if written.ended else "length"
    return {"index": index, "finish_reason": reason, "logprobs": logprobs}


def _chat_logprobs(steps: list[Step]) -> Json:
    def entry(token: Token) -> Json:
        return {"token": _text(token.spelled), "logprob": token.logprob, "bytes": [*token.spelled]}

    return {"content": [entry(s.token) | {"top_logprobs": [*map(entry, s.listed)]} for s in steps]}


def _legacy_logprobs(steps: list[Step]) -> Json:
    def listed(step: Step) -> Json | None:
        # Reversed, so that the likelier of two tokens with one spelling stays.
        tokens = reversed([*step.listed, step.token])
        return None if step.token.logprob is None else {_text(t.spelled): t.logprob for t in tokens}

    texts = [_text(step.token.spelled) for step in steps]
    return {
        "tokens": texts,
        "token_logprobs": [step.token.logprob for step in steps],
        "top_logprobs": [*map(listed, steps)],
        "text_offset": [*accumulate(map(len, texts), initial=0)][:-1],
    }
