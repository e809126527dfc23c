"""The backend protocol over a transformers model."""

import threading
from collections.abc import Callable
from typing import Self

import numpy as np

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.prompts.listing import Replies
from bbt.prompts.soft import SoftPrompt
from bbt.service.protocol import (
    Capability,
    Facts,
    GenerateRequest,
    Generation,
    ScoreRequest,
    Sizes,
)
from bbt_backends.hf.encode import Encoder, Pass, Query
from bbt_backends.hf.generate import generate
from bbt_backends.hf.load import Kind, Model, Tokenizer, identify, load_checkpoint, pick_device
from bbt_backends.hf.memory import is_out_of_memory
from bbt_backends.hf.tune import tune

# Longer lists gave a readout no more accuracy, and each token takes six bytes of a journal.
_TOP_TOKENS = 1024


class LocalBackend:
    """Safe to share between threads. It takes the model over, and changes it in place.

    `stock=True` leaves the model's modules as they are, as for an architecture with no fast path.
    """

    def __init__(
        self,
        name: str,
        model: Model,
        tokenizer: Tokenizer,
        *,
        device: str = "auto",
        dtype: str = "auto",
        stock: bool = False,
    ) -> None:
        name, revision = identify(name, model)
        self._encoder = Encoder(model, tokenizer)
        tuned = tune(model, self._encoder, pick_device(device), dtype, stock=stock)
        self.engine, self.dtype = tuned.engine, tuned.dtype
        self._lock = threading.Lock()
        kind = self._encoder.kind
        offered = {
            Capability.CHOSEN_TOKENS: True,
            Capability.TOP_TOKENS: True,
            Capability.MASK_FILLING: kind is not Kind.CAUSAL,
            Capability.GENERATION: kind is not Kind.MASKED,
            Capability.SOFT_INPUT: True,
            Capability.LAYER_INPUT: len(tuned.scales) > 1,
        }
        rows, width = model.get_input_embeddings().weight.shape
        self.facts = Facts(
            name=name,
            revision=revision,
            capabilities=tuple(capability for capability, has in offered.items() if has),
            engine=tuned.description,
            top_tokens=min(_TOP_TOKENS, rows, len(tokenizer)),
            vocabulary=min(rows, len(tokenizer)),
            width=width,
            start_tokens=len(self._encoder.opening),
            scales=tuned.scales,
        )

    @classmethod
    def load(
        cls, name: str, *, device: str = "auto", dtype: str = "auto", stock: bool = False
    ) -> Self:
        try:
            return cls(name, *load_checkpoint(name), device=device, dtype=dtype, stock=stock)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"{name} does not fit in memory. Try --dtype bfloat16, another --device, or a "
                "smaller model."
            ) from error

    def tokenize(self, text: str) -> tuple[int, ...]:
        with self._lock:
            return self._encoder.text.encode(text)

    def measure(self, request: ScoreRequest | GenerateRequest) -> Sizes:
        if isinstance(request, GenerateRequest):
            with self._lock:
                opened = self._open(request)
            inputs = np.array([len(one.ids) + len(one.decoder) for one, _ in opened], np.int64)
            return Sizes(inputs, tuple(cut for _, cut in opened), request.max_tokens)
        with self._lock:
            encoded = self._encode(request)
        tokens = np.array([query.tokens for query, _ in encoded], dtype=np.int64)
        return Sizes(tokens, tuple(cut for _, cut in encoded))

    def score(self, request: ScoreRequest, on_done: Callable[[int], None] | None = None) -> Floats:
        return np.stack([_scores(*run, request) for run in self._run(request, on_done)], axis=1)

    def list_top(
        self, request: ScoreRequest, on_done: Callable[[int], None] | None = None
    ) -> Replies:
        scores, lists = [], []
        for query, columns in self._run(request, on_done):
            at = next(i for i, one in enumerate(query.passes) if one.top)
            end = sum(one.columns for one in query.passes[: at + 1])
            start = end - 2 * query.passes[at].top
            lists.append(columns[0, start:end].reshape(2, -1))
            scores.append(_scores(query, np.delete(columns, np.s_[start - 1 : end], 1), request)[0])
        logprobs, ids = np.stack(lists, axis=1)
        distinct, places = np.unique(ids.astype(int), return_inverse=True)
        with self._lock:
            names = np.array([*map(self._encoder.text.spell, distinct.tolist())], object)
        return Replies(np.stack(scores), names[places], logprobs)

    def _run(
        self, request: ScoreRequest, on_done: Callable[[int], None] | None
    ) -> list[tuple[Query, Floats]]:
        """Each row's query, and its (members, columns) of the engine's result."""

        def on_share(share: float) -> None:
            if on_done:
                on_done(int(share * request.queries))

        with self._lock:
            queries = [query for query, _ in self._encode(request)]
            reads = self.engine.run(
                [one for query in queries for one in query.passes],
                request.soft,
                # The normaliser cancels only between answers that are read at one position.
                relative=request.relative
                and not request.top
                and all(q.answers and q.answers.longest == 1 for q in queries),
                on_share=on_share,
            )
        ends = np.cumsum([sum(one.columns for one in query.passes) for query in queries])
        return list(zip(queries, np.split(reads, ends[:-1], axis=1), strict=True))

    def generate(self, request: GenerateRequest) -> list[Generation]:
        with self._lock:
            passes = [one for one, _ in self._open(request)]
            tokenizer = self._encoder.text.tokenizer
            return self.engine.shrinking(lambda: generate(self.engine, tokenizer, passes, request))

    def _open(self, request: GenerateRequest) -> list[tuple[Pass, bool]]:
        if Capability.GENERATION not in self.facts.capabilities:
            raise InputError(f"{self.facts.name} is a masked model, and cannot generate text.")
        self._check(request.soft)
        placement = request.soft.placement if request.soft else None
        return [self._encoder.opener(text, placement, request.max_tokens) for text in request.texts]

    def _encode(self, request: ScoreRequest) -> list[tuple[Query, bool]]:
        soft = request.soft.base if request.soft else None
        self._check(soft)
        placement = soft.placement if soft else None
        answers = () if request.top_only else request.answers
        top = min(request.top, self.facts.top_tokens)
        return [
            self._encoder.query(text, answers, request.any_case, placement, top)
            for text in request.texts
        ]

    def _check(self, soft: SoftPrompt | None) -> None:
        if soft is None:
            return
        facts, (layers, _, width) = self.facts, soft.offsets.shape
        if (
            width != facts.width
            or not 0 < layers <= len(facts.scales)
            or not 0 <= soft.placement.after <= facts.start_tokens
            or not all(0 <= token < facts.vocabulary for token in soft.placement.tokens)
        ):
            raise InputError(
                f"This soft prompt ({layers} layers, width {width}) was not made for {facts.name} "
                f"({len(facts.scales)} layers, width {facts.width}). Use the model of its run."
            )


def _scores(query: Query, reads: Floats, request: ScoreRequest) -> Floats:
    """(members, answers)."""
    if query.answers is None:
        return np.zeros((len(reads), len(request.answers)), np.float32)
    return query.answers.combine(reads).astype(np.float32)
