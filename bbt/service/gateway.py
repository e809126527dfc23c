"""The one place that every request passes: journal, caps, progress."""

from collections.abc import Callable
from dataclasses import astuple, replace

import numpy as np

from bbt.arrays import Floats
from bbt.errors import ServiceError
from bbt.prompts.template import Rendered
from bbt.service.budget import Caps, Usage
from bbt.service.journal import Journal
from bbt.service.protocol import Backend, ScoreRequest
from bbt.storage import digest

# Bounds the work that one kill can lose, and the memory that one request holds.
_TEXTS_A_REQUEST = 256
# Stands in for log(0), so that sums and differences of scores stay numbers.
_FLOOR = -1e4


class Gateway:
    """Sends requests to a backend, or answers them from the journal.

    `asked` counts the queries of distinct requests, whether bought now or replayed. A search
    plans on it, and so takes the same path when it is resumed.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        journal: Journal | None = None,
        caps: Caps | None = None,
        on_queries: Callable[[int], None] | None = None,
    ) -> None:
        self.backend = backend
        self.asked = 0
        self.cut: set[Rendered] = set()
        self._journal = journal
        self._caps = caps or Caps()
        self._on_queries = on_queries or (lambda _: None)
        self._seen: set[str] = set()
        if journal and not backend.facts.endpoint:
            # Work that died with this process reached no service, so nobody was billed for it.
            journal.forget_unanswered()
        self.spent = journal.usage() if journal else Usage()

    def score(self, request: ScoreRequest) -> Floats:
        """Log-probabilities, (members, texts, answers)."""
        parts = (
            replace(request, texts=request.texts[start : start + _TEXTS_A_REQUEST])
            for start in range(0, len(request.texts), _TEXTS_A_REQUEST)
        )
        return np.concatenate([self._score_part(part) for part in parts], axis=1)

    def checkpoint(self, key: str, array: Floats) -> Floats:
        return self._journal.checkpoint(key, array) if self._journal else array

    def _score_part(self, request: ScoreRequest) -> Floats:
        sizes = self.backend.measure(request)
        self.cut.update(text for text, cut in zip(request.texts, sizes.cut, strict=True) if cut)
        usage = Usage(request.queries, request.members * int(sizes.tokens.sum()))
        if self._journal is None:
            reply = self._buy(request, self._reserve(usage))
            self.asked += request.queries
        else:
            reply = self._replay_or_buy(self._journal, request, usage)
        self._on_queries(self.asked)
        return reply

    def _replay_or_buy(self, journal: Journal, request: ScoreRequest, usage: Usage) -> Floats:
        key = self._key(request)
        reply = journal.get(key)
        if reply is None:
            attempt = journal.attempt(self._reserve(usage))
            reply = self._buy(request, usage)
            journal.answer(attempt, key, reply)
        if key not in self._seen:
            self._seen.add(key)
            self.asked += request.queries
        return reply

    def _reserve(self, usage: Usage) -> Usage:
        if passed := self._caps.passed(self.spent + usage):
            raise ServiceError(
                f"The next request would pass {' and '.join(passed)}, because earlier requests "
                "were paid for but lost. Raise the cap to continue."
            )
        self.spent += usage
        return usage

    def _buy(self, request: ScoreRequest, usage: Usage) -> Floats:
        reply = self.backend.score(request, lambda done: self._on_queries(self.asked + done))
        if broken := int((np.isnan(reply) | np.isposinf(reply)).any(axis=-1).sum()):
            raise ServiceError(
                f"{self.backend.facts.name} returned NaN for {broken} of {usage.queries} queries. "
                "They were not scored. Check the model's weights, or try --dtype float32."
            )
        return np.maximum(reply, _FLOOR, dtype=np.float32)

    def _key(self, request: ScoreRequest) -> str:
        facts, soft = self.backend.facts, request.soft
        parts: list[object] = [
            [facts.endpoint, facts.name, facts.revision],
            [(text.instruction, text.before, text.after) for text in request.texts],
            [request.answers, request.any_case, request.relative],
        ]
        if soft:
            offsets = soft.base.offsets
            parts += [astuple(soft.base.placement), offsets.shape, offsets.tobytes()]
            if soft.subspace is not None and soft.points is not None:
                parts += [astuple(soft.subspace), soft.points.tobytes()]
        return digest(*parts)
