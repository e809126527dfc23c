"""What `vllm:` and `sglang:` share: the client tokenizes, and the server scores chosen tokens."""

import logging
import threading
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.extras import require
from bbt.prompts.soft import Placement, Population, SoftPrompt
from bbt.prompts.template import Rendered
from bbt.service.budget import Usage
from bbt.service.protocol import Capability, Facts, GenerateRequest, Request, ScoreRequest, Sizes
from bbt.service.remote import Ask, Call, Failure, Rejected
from bbt_backends.hosted.base import Reading
from bbt_backends.hosted.connection import versioned
from bbt_backends.hosted.dialect import Dialect
from bbt_backends.hosted.openai import OpenAIBackend
from bbt_backends.hosted.proof import PROOF, differ
from bbt_backends.hosted.reading import read_scores

if TYPE_CHECKING:
    from bbt_backends.hf.encode import Encoder, Query
    from bbt_backends.hosted.embeddings import Embeddings

log = logging.getLogger(__name__)

# Between a token's own embedding and its id, beyond what 16-bit arithmetic explains.
_TOLERANCE = 0.3
_MODELS = "models"
_tokenizing = threading.Lock()


class Findings(Dialect):
    """`scale` is the embeddings' deviation, or zero where soft prompts cannot be sent."""

    context: int = Field(1 << 20, ge=8)
    top_tokens: int = Field(20, ge=0, le=4096)
    scale: float = Field(1.0, ge=0)
    width: int = Field(1, ge=1)
    vocabulary: int = Field(1 << 20, ge=1)
    start_tokens: int = Field(0, ge=0)


@dataclass(frozen=True)
class Next:
    """Asks what follows each of some token sequences: the `wanted` tokens, or else the `top`.

    The sequences begin alike, and `soft` holds the offsets of their first tokens.
    """

    wanted: dict[tuple[int, ...], list[int]]
    top: int = 0
    soft: SoftPrompt | None = None

    @property
    def most(self) -> Usage:
        return Usage(1, sum(map(len, self.wanted)), len(self.wanted))


class TokenBackend(OpenAIBackend):
    """The model's name is its id on the hub, or its folder. Text goes by OpenAI's routes."""

    default_url: ClassVar[str]
    findings: Findings = Findings()
    most_top: ClassVar[int]
    # A program would have to read a list as this server does, and write as its chat route does.
    formats = ("peft",)

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key_env: str | None = None
    ) -> None:
        require(self.scheme, f"The tokenizer of a {self.scheme}: model", "transformers")
        super().__init__(
            name, base_url=versioned(base_url or self.default_url), api_key_env=api_key_env
        )

    def _find_facts(self) -> Facts:
        found = self.findings
        own = found.model_dump(include={"top_tokens", "width", "vocabulary", "start_tokens"})
        return (
            super()
            ._find_facts()
            .model_copy(update={**own, "scales": (found.scale,) * bool(found.scale)})
        )

    @property
    def weights(self) -> str:
        return f"hf:{self.model}"

    def tokenize(self, text: str) -> tuple[int, ...]:
        with _tokenizing:
            return self._encoder.text.encode(text)

    def probe(self, ask: Ask, sample: Request | None) -> Facts:
        scores = isinstance(sample, ScoreRequest) and not sample.from_text
        writing = super().probe(ask, None if scores else sample)
        found = Findings.model_validate(writing.findings).model_copy(update={"scale": 0.0})
        if not scores:
            return self.knowing(writing.revision, found.model_dump(mode="json")).facts
        models = {writing.revision}

        def noting(call: Call) -> Any:
            models.add((reply := ask(replace(call, trial=True))).model)
            return reply

        with suppress(Rejected):
            # Room for the token that a server writes, and one that SGLang keeps.
            found = found.model_copy(
                update={"context": ask(Call(_MODELS, {}, Usage())).content - 2}
            )
        known = self.knowing("", found.model_dump())
        found = found.model_copy(update=known._tried(noting))
        return self.knowing(self.revision_of(models), found.model_dump(mode="json")).facts

    def measure(self, request: Request) -> Sizes:
        if isinstance(request, GenerateRequest) or request.from_text:
            return super().measure(request)
        queries = [self._query(text, request) for text in request.texts]
        mosts = [self._next(query, request).most for query, _ in queries]
        tokens = np.array([most.input_tokens for most in mosts], np.int64)
        output = max((most.output_tokens for most in mosts), default=0)
        return Sizes(tokens, tuple(cut for _, cut in queries), output)

    def score_text(self, ask: Ask, text: Rendered, request: ScoreRequest) -> Reading:
        if request.from_text:
            return super().score_text(ask, text, request)
        query, cut = self._query(text, request)
        asked = self._next(query, request)
        if request.soft:
            asked = replace(asked, soft=request.soft.member(0))
        reply = ask(self._call(asked))
        if reply.problem:
            raise Failure(f"{self.facts.name} turned down a row that fits its stated context.")
        sent = text.cut(text.longest_field - 1) if cut else text
        scored = [dict(pairs) for pairs in reply.content]
        if request.top:
            with _tokenizing:
                listed = [(self._encoder.text.spell(i), value) for i, value in scored[0].items()]
            first = max(listed, key=lambda entry: entry[1])[0]
            return Reading(read_scores(first, [(first, listed)], request.answers), sent, listed)
        found = dict(zip(asked.wanted, scored, strict=True))
        reads = [found[p.ids[: at + 1]].get(token) for p in query.passes for at, token in p.reads]
        if None in reads or not query.answers:
            raise InputError(
                f"{self.facts.name} does not score chosen tokens. Upgrade it, or write "
                f"openai:{self.model}."
            )
        return Reading(query.answers.combine(np.array([reads]))[0], sent)

    @property
    def _encoder(self) -> "Encoder":
        return _load_encoder(self.model, self.findings.context)

    @property
    def _embeddings(self) -> "Embeddings":
        from bbt_backends.hosted.embeddings import find_embeddings

        if not (found := find_embeddings(self.model)):
            raise InputError(
                f"Soft prompts on {self.facts.name} need its embeddings on this machine. Run: "
                f"hf download {self.model}"
            )
        return found

    def _query(self, text: Rendered, request: ScoreRequest) -> tuple["Query", bool]:
        soft = request.soft.base if request.soft else None
        if soft and (len(soft.offsets) > 1 or not soft.placement.is_prefix):
            raise InputError(f"{self.facts.name} takes soft prompts at the input's start only.")
        found = self.findings
        if soft and self._probed and not (found.scale and soft.offsets.shape[2] == found.width):
            raise InputError(f"{self.facts.name} cannot take this soft prompt.")
        # One request gives chosen tokens or a list, and not both.
        answers = () if request.top else request.answers
        with _tokenizing:
            placement = soft.placement if soft else None
            return self._encoder.query(text, answers, request.any_case, placement, request.top)

    def _next(self, query: "Query", request: ScoreRequest) -> Next:
        wanted: dict[tuple[int, ...], dict[int, None]] = {}
        for one in query.passes:
            for at, token in one.reads:
                wanted.setdefault(one.ids[: at + 1], {})[token] = None
        asked = Next({ids: list(tokens) for ids, tokens in wanted.items()}, request.top)
        self._check(asked, soft=request.soft is not None)
        return asked

    def _tried(self, ask: Ask) -> dict[str, Any]:
        """What the server does with chosen tokens, a list and embeddings."""
        score, encoder = partial(self.score_text, ask, PROOF.texts[0]), self._encoder
        score(PROOF)
        found: dict[str, Any] = {"top_tokens": 0, "start_tokens": len(encoder.opening)}
        with suppress(Rejected):
            found["top_tokens"] = min(
                self.most_top, len(score(replace(PROOF, top=self.most_top)).listed)
            )
        found["vocabulary"] = len(encoder.text.tokenizer)
        try:
            soft = {"scale": self._embeddings.scale, "width": self._embeddings.width}
            hopeful = self.knowing("", self.findings.model_dump() | soft)
            return found | soft if hopeful._heeds_soft(ask) else found
        except (InputError, Rejected) as error:
            log.info("No soft prompts: %s", error)
            return found

    def _heeds_soft(self, ask: Ask) -> bool:
        """Two embeddings must score apart, and the tokens' own must score as their ids do."""
        found, tokens = self.findings, self.tokenize("Read the following text.")
        blank = SoftPrompt.blank(Placement(tokens, len(self._encoder.opening)), found.width)
        noise = np.random.default_rng(0).normal(0, 2 * found.scale, blank.offsets.shape)
        request = replace(PROOF, soft=Population(blank))
        asked = self._next(self._query(PROOF.texts[0], request)[0], request)
        ids, wanted = next(iter(asked.wanted.items()))

        def scores(soft: SoftPrompt | None) -> Floats:
            scored = dict(ask(self._call(Next({ids: wanted}, soft=soft))).content[0])
            return np.array([scored[token] for token in wanted])

        by_id, own, moved = map(scores, (None, blank, replace(blank, offsets=noise.astype("f4"))))
        if (gap := float(np.abs(by_id - own).max())) > _TOLERANCE:
            log.warning(
                "%s does not score embeddings as it does ids, so it is sent none.", self.model
            )
            return False
        return differ(own, moved, self.facts, gap)

    def _describe(self) -> tuple[tuple[Capability, ...], str]:
        found = self.findings
        offered = {
            Capability.CHOSEN_TOKENS: True,
            Capability.TOP_TOKENS: found.top_tokens > 0,
            Capability.GENERATION: True,
            Capability.SOFT_INPUT: found.scale > 0,
        }
        words = ["chosen tokens", f"top {found.top_tokens}", *["embeddings"] * bool(found.scale)]
        return tuple(capability for capability, has in offered.items() if has), ", ".join(words)

    def _parse(self, call: Call, body: dict[str, Any]) -> Any:
        if call.route == _MODELS:
            return int(min(card.get("max_model_len") or 1 << 20 for card in body["data"]))
        scored = self._scored(call, body)
        if scored is None:
            return super()._parse(call, body)
        if not all(np.isfinite(value) for pairs in scored for _, value in pairs):
            raise ValueError("its log-probabilities are not numbers")
        return scored

    @abstractmethod
    def _check(self, asked: Next, *, soft: bool) -> None:
        """Raise `InputError` for what this kind of server cannot take."""

    @abstractmethod
    def _call(self, asked: Next) -> Call: ...

    @abstractmethod
    def _scored(self, call: Call, body: dict[str, Any]) -> list[list[tuple[int, float]]] | None:
        """(token, log-probability) pairs for each sequence, or None if the call was for text."""


@lru_cache(maxsize=4)
def _load_encoder(name: str, context: int) -> "Encoder":
    from transformers import AutoConfig, AutoTokenizer

    from bbt_backends.hf.encode import Encoder
    from bbt_backends.hf.kinds import Kind, context_length, kind_of

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the tokenizer of {name!r}: {cause} Name the model by its id on the hub "
            f"or its folder, or write openai:{name}."
        ) from error
    if kind_of(config) is not Kind.CAUSAL:
        raise InputError(f"{name} is not a causal model. Serve it with bbt serve.")
    return Encoder(tokenizer, Kind.CAUSAL, min(context, context_length(config, tokenizer)))
