"""Writes a token at a time through the batcher, so that writers join and leave a batch freely."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from jinja2 import TemplateError

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.prompts.reply import before_stop
from bbt_backends.hf.backend import LocalBackend
from bbt_backends.hf.draft import draw, stop_tokens
from bbt_backends.hf.encode import CHARACTERS_A_TOKEN, Pass
from bbt_backends.hf.kinds import Kind
from bbt_backends.hf.prefixes import PrefixCache
from bbt_backends.server.batcher import Batcher
from bbt_backends.server.jobs import Completion, Step, Token, Written

# Each position that is read takes a row of logits as wide as the vocabulary.
_ECHOED_AT_ONCE = 256


class Writer:
    def __init__(self, backend: LocalBackend, batcher: Batcher, cache: PrefixCache | None) -> None:
        self._backend, self._encoder, self._batcher = backend, backend.encoder, batcher
        writes = backend.encoder.kind is not Kind.MASKED
        self._stops = (
            stop_tokens(backend.engine.model, backend.encoder.text.tokenizer) if writes else []
        )
        self._cache, self._held, self._freed = cache, 0, asyncio.Condition()

    def start(self, job: Completion) -> Pass:
        encoder, text, prompt = self._encoder, self._encoder.text, job.prompt
        if encoder.kind is Kind.MASKED:
            raise InputError("This is a masked model, and cannot write text. Use the bbt: backend.")
        if job.echo and encoder.kind is not Kind.CAUSAL:
            raise InputError("`echo` needs a causal model.")
        contents = [prompt, *(message["content"] for message in job.messages)]
        self._check_length(sum(map(len, contents)) // CHARACTERS_A_TOKEN)
        with self._backend.encoding:
            if not isinstance(prompt, str):
                ids = prompt
            elif not job.messages:
                closing = text.closing if encoder.kind is Kind.SEQ2SEQ else ()
                ids = text.opening + text.encode(prompt) + closing
            elif not encoder.chat:
                raise InputError("This model has no chat template. Use /v1/completions.")
            else:
                try:
                    ids = encoder.chat_ids(list(job.messages), prompt)
                except TemplateError as error:
                    raise InputError(f"The model's chat template says: {error}") from error
        if any(token >= self._backend.facts.vocabulary for token in (*ids, *job.chosen)):
            raise InputError("A token's id lies outside the vocabulary.")
        self._check_length(len(ids))
        return encoder.raw(ids)

    async def write(self, one: Pass, job: Completion) -> Written:
        inputs, rng = len(one.ids) + len(one.decoder), np.random.default_rng(job.seed)
        room = min(job.max_tokens, self._encoder.limit - len(one.decoder or one.ids))
        echoed = await self._echo(one, job.top) if job.echo else []
        steps: list[Step] = []
        text, ended = b"", False
        async with self._admitted(one, room):
            while len(steps) < room and not ended:
                steps.append(step := await self._step(one, job, rng, first=not steps))
                one = one.followed_by(step.id)
                if step.id in self._stops:
                    return Written(text, inputs, len(steps), echoed + steps[:-1], ended=True)
                text += step.token.spelled
                if ends := [at for stop in job.stop if (at := text.find(stop.encode())) >= 0]:
                    text, ended = text[: min(ends)], True
                ended = ended or before_stop(text.decode(errors="replace"), job.stop_after_text)[1]
        return Written(text, inputs, len(steps), echoed + steps, ended)

    async def _step(
        self, one: Pass, job: Completion, rng: np.random.Generator, *, first: bool
    ) -> Step:
        top = self._backend.facts.top_tokens if job.temperature else max(1, job.top)
        asked = one.asking_next(top, job.chosen)
        new = 1 if self._cache and not first else None
        reads = _numbers((await self._batcher.run([asked], new_tokens=new))[0])
        logprobs, ids = reads[-2 * top :].reshape(2, top)
        drawn = draw(logprobs, job.temperature, rng, job.top_p)
        listed = (
            zip(job.chosen, reads, strict=False)
            if job.chosen
            else zip(ids, logprobs[: job.top], strict=False)
        )
        token, *others = self._tokens([(ids[drawn], logprobs[drawn]), *listed])
        return Step(int(ids[drawn]), token, others)

    async def _echo(self, one: Pass, top: int) -> list[Step]:
        """The prompt's own tokens. The first follows nothing, and has no log-probability."""
        steps, scored = (
            [Step(one.ids[0], self._tokens([(one.ids[0], None)])[0], [])],
            [*enumerate(one.ids[1:])],
        )
        for start in range(0, len(scored), _ECHOED_AT_ONCE):
            reads = tuple(scored[start : start + _ECHOED_AT_ONCE])
            asked = Pass(one.ids[: start + len(reads)], (), reads, top=top, lists=len(reads))
            result = _numbers((await self._batcher.run([asked]))[0])
            lists = result[len(reads) :].reshape(len(reads), 2, top)
            for (_, at), own, (logprobs, ids) in zip(reads, result, lists, strict=False):
                token, *others = self._tokens([(at, own), *zip(ids, logprobs, strict=True)])
                steps.append(Step(at, token, others))
        return steps

    def _tokens(self, scored: list[tuple[float, float | None]]) -> list[Token]:
        spell = self._encoder.text.spelled_bytes
        return [Token(spell(int(i)), None if v is None else float(v)) for i, v in scored]

    def _check_length(self, tokens: int) -> None:
        if tokens >= self._encoder.limit:
            raise InputError(
                f"The prompt is past the model's maximum context length of {self._encoder.limit} "
                "tokens."
            )

    @asynccontextmanager
    async def _admitted(self, one: Pass, room: int) -> AsyncIterator[None]:
        """Writers that overfill the cache together would empty it for each other at each step."""
        need, most = 0, self._cache.capacity // 2 if self._cache else 0
        if self._cache:
            need = min(most, one.length + room - self._cache.known(one.ids))
        async with self._freed:
            await self._freed.wait_for(lambda: self._held + need <= most)
            self._held += need
        try:
            yield
        finally:
            async with self._freed:
                self._held -= need
                self._freed.notify_all()


def _numbers(reads: Floats) -> Floats:
    if np.isnan(reads).any():
        raise InputError("The model gave NaN for this prompt.")
    # OpenAI's own stand-in for minus infinity, which JSON cannot hold.
    return np.asarray(np.maximum(reads, -9999.0), float)
