"""The backend protocol over a transformers model."""

import threading
from collections.abc import Callable
from typing import Self

import numpy as np

from bbt.arrays import Floats
from bbt.errors import InputError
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
        def on_share(share: float) -> None:
            if on_done:
                on_done(int(share * request.queries))

        with self._lock:
            queries = [query for query, _ in self._encode(request)]
            reads = self.engine.run(
                [one for query in queries for one in query.passes],
                request.soft,
                # The normaliser cancels only between answers that are read at one position.
                relative=request.relative and all(q.answers.longest == 1 for q in queries),
                on_share=on_share,
            )
        ends = np.cumsum([sum(len(one.reads) for one in query.passes) for query in queries])
        parts = zip(queries, np.split(reads, ends[:-1], axis=1), strict=True)
        return np.stack([q.answers.combine(part).astype(np.float32) for q, part in parts], axis=1)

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
        return [
            self._encoder.query(text, request.answers, request.any_case, placement)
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
