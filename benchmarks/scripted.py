"""A model that takes next to no time, in this process and on loopback, and rows of any size."""

import asyncio
import json
import re
import socket
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Process
from typing import Any

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.listing import Replies
from bbt.prompts.verbalizer import log_softmax
from bbt.service.protocol import (
    Capability,
    Facts,
    GenerateRequest,
    Generation,
    Request,
    ScoreRequest,
    Sizes,
)

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
WORDS = np.array([first + second for first in _SYLLABLES for second in _SYLLABLES], object)
_TOKENS = " " + WORDS
_KIND = re.compile(r"about (\w+)")


def make_rows(count: int, labels: int, words: int) -> list[dict[str, str]]:
    """Each text names its answer. Without `labels`, the answers are free text."""
    rng, column = np.random.default_rng(0), "label" if labels else "output"
    texts = WORDS[(rng.zipf(1.2, (count, words)) + 100) % len(WORDS)].tolist()
    answers = WORDS[np.arange(count) % (labels or len(WORDS))]
    pairs = enumerate(zip(texts, answers, strict=True))
    return [{"text": f"{' '.join(own)} {i} about {a}", column: a} for i, (own, a) in pairs]


def _drawn(prompt: str) -> tuple[np.random.Generator, str]:
    """The noise that a prompt gets, and the answer that its last row names."""
    named = _KIND.findall(prompt[-400:])
    return np.random.default_rng(zlib.crc32(prompt.encode())), named[-1] if named else ""


def reply_to(prompt: str, seed: object) -> str:
    rng, right = _drawn(f"{seed} {prompt}")
    if prompt.rstrip().endswith(("Instruction:", "Input:", "Sentence:")):
        return " ".join(rng.choice(WORDS, 8)) + f" about {rng.choice(WORDS[:2])}"
    return right if rng.random() < 0.6 else str(rng.choice(WORDS[:2]))


class Scripted:
    """It can do all that a model can, and is right on about 70% of rows under any prompt."""

    facts = Facts(
        name="scripted:model",
        revision="1",
        capabilities=tuple(one for one in Capability if one != Capability.LABEL_PROBABILITIES),
        top_tokens=1024,
        vocabulary=len(WORDS),
        width=768,
        scales=(1.0,) * 12,
    )

    def tokenize(self, text: str) -> tuple[int, ...]:
        return tuple(map(len, text.split()))

    def measure(self, request: Request) -> Sizes:
        tokens = np.array([4 + text.characters // 4 for text in request.texts])
        return Sizes(tokens, (False,) * len(tokens), getattr(request, "max_tokens", 0))

    def score(self, request: ScoreRequest, on_done: Any = None) -> Floats:
        scores = np.empty((request.members, len(request.texts), request.columns))
        for own, text in zip(scores.swapaxes(0, 1), request.texts, strict=True):
            rng, right = _drawn(text.plain()[0])
            own[:] = rng.gumbel(size=own.shape) - 9
            own += np.log(2.3 * request.columns) * (np.array(request.answers or [right]) == right)
        return scores

    def list_top(self, request: ScoreRequest, on_done: Any = None) -> Replies:
        rng, _ = _drawn(request.texts[0].plain()[0])
        logprobs = log_softmax(rng.gumbel(size=(len(request.texts), 2048)) - np.arange(2048) / 300)
        order = np.argsort(-logprobs)[:, : request.top]
        listed = np.take_along_axis(logprobs, order, 1).astype(np.float32)
        return Replies(self.score(request)[0], _TOKENS[order], listed)

    def generate(self, request: GenerateRequest) -> list[Generation]:
        pairs = enumerate(zip(request.texts, self.measure(request).tokens.tolist(), strict=True))
        return [Generation(reply_to(t.plain()[0], request.seed_of(i)), n, 4) for i, (t, n) in pairs]


def chat_reply(sent: bytes) -> str:
    body = json.loads(sent)
    prompt = "\n".join(message["content"] for message in body["messages"])
    text, (rng, _) = reply_to(prompt, body.get("seed")), _drawn(prompt)
    listed = list(dict.fromkeys([text.split()[0] if text else "so", *WORDS[:5]]))
    logprobs = np.sort(np.log(rng.dirichlet([1] * 7)))[::-1].tolist()
    top = [{"token": t, "logprob": p} for t, p in zip(listed[:5], logprobs, strict=False)]
    choice: dict[str, Any] = {"message": {"content": text}, "finish_reason": "stop"}
    choice["logprobs"] = {"content": [{**top[0], "top_logprobs": top}]}
    usage = {"prompt_tokens": 9 + len(prompt) // 4, "completion_tokens": 2}
    return json.dumps({"choices": [choice], "usage": usage})


@contextmanager
def endpoint(latency: float, reply: Callable[[bytes], str] = chat_reply) -> Iterator[str]:
    """An OpenAI-compatible base URL, served by another process."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        process = Process(target=_serve, args=(listener, latency, reply), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()


def _serve(listener: socket.socket, latency: float, reply: Callable[[bytes], str]) -> None:
    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                size = int(head.partition(b"content-length:")[2].split()[0])
                sent, waiting = (
                    await reader.readexactly(size),
                    asyncio.create_task(asyncio.sleep(latency)),
                )
                status, body = (
                    ("200 OK", reply(sent)) if b"/chat/" in head else ("404 Not Found", "")
                )
                await waiting
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
                )

    async def run() -> None:
        await (await asyncio.start_server(talk, sock=listener)).serve_forever()

    asyncio.run(run())
