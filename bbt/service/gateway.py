"""The one place that every request passes, on its way to the journal or to a backend."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import partial
from itertools import compress, islice
from typing import TypeVar, cast

import numpy as np
import safetensors.numpy

from bbt.arrays import Floats
from bbt.errors import ServiceError
from bbt.prompts.listing import Replies
from bbt.prompts.reply import text_scores
from bbt.prompts.template import Rendered
from bbt.service.budget import Caps, Role, Usage
from bbt.service.dispatch import Dispatcher
from bbt.service.ledger import Ledger
from bbt.service.protocol import (
    Backend,
    BatchBackend,
    Facts,
    GenerateRequest,
    Request,
    ScoreRequest,
    Sizes,
    Written,
)
from bbt.service.remote import RemoteBackend
from bbt.service.throttle import Throttle
from bbt.storage import Record, digest

R = TypeVar("R", bound=Record)

# Bounds the work that one kill can lose, and the memory that one request holds.
_TEXTS_A_REQUEST, _WRITTEN_A_REQUEST = 256, 64
# Stands in for log(0), so that sums and differences of scores stay numbers.
_FLOOR = -1e4


class Gateway(ABC):
    """One model's way in. `open_gateway` picks the kind.

    `refused` and `cut` gather the fields of such rows, and `trimmed` the texts that a service
    answered only with fewer demonstrations.
    """

    def __init__(
        self, backend: Backend, ledger: Ledger, role: Role, on_queries: Callable[[int], None]
    ) -> None:
        self.backend, self.ledger = backend, ledger
        self.refused: set[tuple[str, ...]] = set()
        self.cut: set[tuple[str, ...]] = set()
        self.trimmed: set[Rendered] = set()
        self.served: set[tuple[str, str]] = set()
        self._role: Role = role
        self._on_queries = on_queries

    @abstractmethod
    def score(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        """For each request, log-probabilities (members, texts, answers). NaN is a refused row."""

    @abstractmethod
    def replies(self, requests: Sequence[ScoreRequest]) -> list[Replies]:
        """For requests of one member each, the scores and the listed tokens."""

    @abstractmethod
    def write(self, requests: Sequence[GenerateRequest]) -> list[list[Written]]: ...

    def generate(self, request: GenerateRequest) -> list[str]:
        return [written.text for written in self.write([request])[0]]

    def priced(self, usage: Usage) -> Usage:
        return self.ledger.caps.priced(self._role, usage)

    def checkpoint(self, key: str, array: Floats) -> Floats:
        """The array that was first stored under this key."""
        return _unpack(self.ledger.checkpoint(key, _pack(array)))

    def checkpoint_record(self, key: str, record: R) -> R:
        stored = self.ledger.checkpoint(key, record.model_dump_json().encode())
        return record.model_validate_json(stored)

    def _report(self, more: int = 0) -> None:
        self._on_queries(self.ledger.asked.queries + more)


def open_gateway(
    backend: Backend,
    ledger: Ledger | None = None,
    *,
    role: Role = "model",
    throttle: Throttle | None = None,
    on_queries: Callable[[int], None] = lambda _: None,
) -> Gateway:
    ledger = ledger or Ledger(Caps())
    if isinstance(backend, RemoteBackend):
        return _RemoteGateway(backend, ledger, role, on_queries, throttle or Throttle())
    return _BatchGateway(backend, ledger, role, on_queries)


def measure(backend: Backend, request: Request) -> Sizes:
    """The sizes of a request in the form in which a gateway would send it."""
    if isinstance(request, ScoreRequest) and request.from_text:
        request = request if isinstance(backend, RemoteBackend) else request.as_written()
    return backend.measure(request)


def estimate(backend: Backend, request: Request) -> Usage:
    return measure(backend, request).usage(getattr(request, "members", 1))


def run_probe(
    backend: RemoteBackend,
    sample: Request | None,
    ledger: Ledger,
    role: Role,
    throttle: Throttle,
) -> Facts:
    blank = backend.knowing("", None)
    dispatcher = Dispatcher(blank, ledger, role, throttle)
    return dispatcher.run([partial(blank.probe, sample=sample)])[0]


class _RemoteGateway(Gateway):
    """A request goes in the parts that its backend asks for, each stored as it arrives."""

    def __init__(
        self,
        backend: RemoteBackend,
        ledger: Ledger,
        role: Role,
        on_queries: Callable[[int], None],
        throttle: Throttle,
    ) -> None:
        super().__init__(backend, ledger, role, on_queries)
        self._remote, self._dispatcher = backend, Dispatcher(backend, ledger, role, throttle)
        self.served = self._dispatcher.served

    def score(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        def block(parts: list[Replies], members: int) -> Floats:
            return np.hstack([p.scores.reshape(members, len(p) // members, -1) for p in parts])

        return [np.vstack([block(*own) for own in blocks]) for blocks in self._read(requests)]

    def replies(self, requests: Sequence[ScoreRequest]) -> list[Replies]:
        return [Replies.joined(parts) for ((parts, _),) in self._read(requests)]

    def _read(self, requests: Sequence[ScoreRequest]) -> list[list[tuple[list[Replies], int]]]:
        """For each request and each block of its members: the replies by part, and the members."""
        grids = [request.split(*self._remote.part_size(request)) for request in requests]
        # One prompt's rows go together, so that they find its start in the service's cache.
        parts = [part for grid in grids for block in grid for part in block]
        jobs = [partial(self._remote.answer, request=part) for part in parts]
        answers = dict(zip(parts, self._dispatcher.run(jobs, self._report), strict=True))
        for part, answer in answers.items():
            refused = np.isnan(answer.replies.scores[: len(part.texts), 0])
            self.refused.update(text.row for text in compress(part.texts, refused.tolist()))
            self.cut.update(text.row for text in compress(part.texts, answer.cut))
            self.trimmed.update(compress(part.texts, answer.trimmed))
        return [
            [([answers[part].replies for part in block], block[0].members) for block in grid]
            for grid in grids
        ]

    def write(self, requests: Sequence[GenerateRequest]) -> list[list[Written]]:
        asked = [(text, r, r.seed_of(i)) for r in requests for i, text in enumerate(r.texts)]
        jobs = [partial(self._remote.write, text=t, request=r, sample=seed) for t, r, seed in asked]
        written = self._dispatcher.run(jobs, self._report)
        for (text, *_), one in zip(asked, written, strict=True):
            self.refused.update([text.row] * (one.problem == "refused"))
            self.cut.update([text.row] * one.cut)
            self.trimmed.update([text] * one.trimmed)
        replies = iter(written)
        return [list(islice(replies, len(request.texts))) for request in requests]


class _BatchGateway(Gateway):
    """A batch is stored whole, because 16-bit scores shift with its make-up."""

    def score(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        return [np.concatenate([*map(self._score_part, _parts(r))], axis=1) for r in requests]

    def replies(self, requests: Sequence[ScoreRequest]) -> list[Replies]:
        return [Replies.joined([*map(self._list_part, _parts(r))]) for r in requests]

    def write(self, requests: Sequence[GenerateRequest]) -> list[list[Written]]:
        parts = (request.split(_WRITTEN_A_REQUEST) for request in requests)
        return [[one for part in own for one in self._write_part(part)] for own in parts]

    def _write_part(self, request: GenerateRequest) -> list[Written]:
        backend = cast(BatchBackend, self.backend)

        def buy(_: Usage) -> tuple[bytes, Usage]:
            written = backend.generate(request)
            usages = (Usage(1, one.input_tokens, one.output_tokens) for one in written)
            return json.dumps([(w.text, w.ended) for w in written]).encode(), sum(usages, Usage())

        stored = json.loads(self._replay_or_buy(request, 1, buy))
        return [Written(text, None if ended else "unfinished") for text, ended in stored]

    def _score_part(self, request: ScoreRequest) -> Floats:
        if request.from_text:
            replies = self.generate(request.as_written())
            return np.array([[text_scores(reply, request.answers) for reply in replies]])
        backend = cast(BatchBackend, self.backend)

        def buy(usage: Usage) -> tuple[bytes, Usage]:
            return _pack(self._checked(backend.score(request, self._report))), usage

        return _unpack(self._replay_or_buy(request, request.members, buy))

    def _list_part(self, request: ScoreRequest) -> Replies:
        if not request.top:
            return Replies.of(self._score_part(request)[0])

        def buy(usage: Usage) -> tuple[bytes, Usage]:
            replies = cast(BatchBackend, self.backend).list_top(request, self._report)
            self._checked(replies.logprobs)
            return replace(replies, scores=self._checked(replies.scores)).packed(), usage

        return Replies.unpacked(self._replay_or_buy(request, 1, buy))

    def _checked(self, logprobs: Floats) -> Floats:
        broken = (np.isnan(logprobs) | np.isposinf(logprobs)).any(axis=-1)
        if broken.any():
            raise ServiceError(
                f"{self.backend.facts.name} returned NaN for {broken.sum()} of {broken.size} "
                "queries. They were not scored. Check the model's weights, or try --dtype float32."
            )
        return np.maximum(logprobs, _FLOOR, dtype=np.float32)

    def _replay_or_buy(
        self,
        request: Request,
        members: int,
        buy: Callable[[Usage], tuple[bytes, Usage]],
    ) -> bytes:
        facts, sizes = self.backend.facts, self.backend.measure(request)
        self.cut.update(t.row for t, cut in zip(request.texts, sizes.cut, strict=True) if cut)
        key = _key(facts, request) if self.ledger.replays else ""
        reply = self.ledger.recall(self._role, key)
        if reply is None:
            most = sizes.usage(members)
            with self.ledger.attempt(self._role, key, most, remote=bool(facts.endpoint)) as attempt:
                reply, attempt.usage = buy(most)
                attempt.reply = reply
        self._report()
        return reply


def _parts(request: ScoreRequest) -> list[ScoreRequest]:
    return request.split(request.members, _TEXTS_A_REQUEST)[0]


def _key(facts: Facts, request: Request) -> str:
    parts: list[object] = [
        [facts.endpoint, facts.name, facts.revision],
        json.dumps(request.texts, default=vars).encode(),
    ]
    if isinstance(request, GenerateRequest):
        soft = request.soft
        parts.append([request.max_tokens, request.temperature, request.seed])
        parts.append([request.stops, request.one_seed])
    else:
        soft = request.soft.base if request.soft else None
        parts.append([request.answers, request.any_case, request.relative])
        parts.append([request.top, request.top_only])
        if request.soft and request.soft.subspace and request.soft.points is not None:
            parts += [astuple(request.soft.subspace), request.soft.points.tobytes()]
    if soft:
        parts += [astuple(soft.placement), soft.offsets.shape, soft.offsets.tobytes()]
    return digest(*parts)


def _pack(array: Floats) -> bytes:
    return safetensors.numpy.save({"array": np.ascontiguousarray(array)})


def _unpack(data: bytes) -> Floats:
    return safetensors.numpy.load(data)["array"]
