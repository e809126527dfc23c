"""The backend protocol over a transformers model."""

import threading
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.prompts.listing import Replies
from bbt.prompts.soft import Placement, Population, SoftPrompt
from bbt.prompts.template import Rendered
from bbt.service.protocol import (
    Capability,
    Facts,
    GenerateRequest,
    Generation,
    Request,
    ScoreRequest,
    Sizes,
)
from bbt_backends.hf import cloze
from bbt_backends.hf.draft import TOP_TOKENS
from bbt_backends.hf.encode import Pass, Query
from bbt_backends.hf.generate import generate
from bbt_backends.hf.kinds import Kind, Model, Tokenizer
from bbt_backends.hf.load import identify, load_checkpoint, make_encoder, pick_device
from bbt_backends.hf.memory import is_out_of_memory
from bbt_backends.hf.target import LocalTarget
from bbt_backends.hf.tune import tune


class LocalBackend:
    """Safe to share between threads. It takes the model over, and changes it in place.

    `stock=True` leaves the model's modules as they are, as for an architecture with no fast path.
    """

    formats = ("messages", "python", "peft")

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
        self.encoder = make_encoder(model, tokenizer)
        tuned = tune(model, self.encoder, pick_device(device), dtype, stock=stock)
        self.engine, self.dtype = tuned.engine, tuned.dtype
        # Apart, so that a server sizes one request while it runs another.
        self.encoding, self._running = threading.Lock(), threading.Lock()
        kind = self.encoder.kind
        offered = {
            Capability.CHOSEN_TOKENS: True,
            Capability.TOP_TOKENS: True,
            Capability.LIKELIHOOD: True,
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
            top_tokens=min(TOP_TOKENS, rows, len(tokenizer)),
            vocabulary=min(rows, len(tokenizer)),
            width=width,
            start_tokens=len(self.encoder.opening),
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

    def target(self) -> LocalTarget:
        return LocalTarget(self.facts, self.engine.model, self.encoder)

    def tokenize(self, text: str) -> tuple[int, ...]:
        with self.encoding:
            return self.encoder.text.encode(text)

    def measure(self, request: Request) -> Sizes:
        if isinstance(request, GenerateRequest) and self.encoder.kind is Kind.MASKED:
            gapped = self._gaps(request)
            inputs = np.array([cloze.input_tokens(passes) for passes, _ in gapped], np.int64)
            return Sizes(inputs, tuple(cut for _, cut in gapped), cloze.MOST_MASKS)
        if isinstance(request, GenerateRequest):
            opened = self.openers(request)
            inputs = np.array([len(one.ids) + len(one.decoder) for one, _ in opened], np.int64)
            return Sizes(inputs, tuple(cut for _, cut in opened), request.max_tokens)
        encoded = self._encode(request)
        tokens = np.array([query.tokens for query, _ in encoded], dtype=np.int64)
        return Sizes(tokens, tuple(cut for _, cut in encoded))

    def score(self, request: ScoreRequest, on_done: Callable[[int], None] | None = None) -> Floats:
        shape = (request.members, len(request.texts), -1)
        return self.list_top(request, on_done).scores.reshape(shape)

    def list_top(
        self, request: ScoreRequest, on_done: Callable[[int], None] | None = None
    ) -> Replies:
        def on_share(share: float) -> None:
            if on_done:
                on_done(int(share * request.queries))

        queries = self.prepare(request)
        passes = [one for query in queries for one in query.passes]
        reads = self.run(passes, request.soft, is_relative(request, queries), on_share)
        return self.finish(request, queries, reads)

    def prepare(self, request: ScoreRequest) -> list[Query]:
        return [query for query, _ in self._encode(request)]

    def run(
        self,
        passes: Sequence[Pass],
        soft: Population | None,
        relative: bool,
        on_share: Callable[[float], None] | None = None,
    ) -> Floats:
        with self._running:
            return self.engine.run(passes, soft, relative=relative, on_share=on_share)

    def finish(self, request: ScoreRequest, queries: Sequence[Query], reads: Floats) -> Replies:
        """From the engine's result. A population's rows come member by member."""
        ends = np.cumsum([sum(one.columns for one in query.passes) for query in queries])
        scores, lists = [], []
        for query, columns in zip(queries, np.split(reads, ends[:-1], axis=1), strict=True):
            if request.top:
                at = next(i for i, one in enumerate(query.passes) if one.top)
                end = sum(one.columns for one in query.passes[: at + 1])
                start = end - 2 * query.passes[at].top
                lists.append(columns[0, start:end].reshape(2, -1))
                columns = np.delete(columns, np.s_[start - 1 : end], 1)
            scores.append(_scores(query, columns, request))
        by_member = np.stack(scores, axis=1).reshape(request.queries, -1)
        if not request.top:
            return Replies.of(by_member)
        logprobs, ids = np.stack(lists, axis=1)
        distinct, places = np.unique(ids.astype(int), return_inverse=True)
        names = np.array([*map(self.encoder.text.spell, distinct.tolist())], object)
        return Replies(by_member, names[places], logprobs)

    def generate(self, request: GenerateRequest) -> list[Generation]:
        text = self.encoder.text
        if self.encoder.kind is Kind.MASKED:
            gaps = [passes for passes, _ in self._gaps(request)]
            soft = Population(request.soft) if request.soft else None
            filled = cloze.fill_masks(lambda passes: self.run(passes, soft, False), text, gaps)
            return [
                Generation(text.decode(tokens), cloze.input_tokens(own), len(tokens))
                for tokens, own in zip(filled, gaps, strict=True)
            ]
        passes = [one for one, _ in self.openers(request)]
        with self._running:
            return generate(self.engine, text, passes, request)

    def openers(self, request: GenerateRequest) -> list[tuple[Pass, bool]]:
        placement = self._placement(request.soft)
        with self.encoding:
            return [self.encoder.opener(t, placement, request.max_tokens) for t in request.texts]

    def _gaps(self, request: GenerateRequest) -> list[tuple[list[Pass], bool]]:
        placement, most = self._placement(request.soft), min(request.max_tokens, cloze.MOST_MASKS)
        with self.encoding:
            return [self.encoder.gaps(text, placement, most) for text in request.texts]

    def _encode(self, request: ScoreRequest) -> list[tuple[Query, bool]]:
        placement = self._placement(request.soft.base if request.soft else None)
        answers = () if request.top_only else request.answers
        top = min(request.top, self.facts.top_tokens)

        def encode(text: Rendered) -> tuple[Query, bool]:
            with self.encoding:
                return self.encoder.query(text, answers, request.any_case, placement, top)

        return [*map(encode, request.texts)]

    def _placement(self, soft: SoftPrompt | None) -> Placement | None:
        if soft is None:
            return None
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
        return soft.placement


def is_relative(request: ScoreRequest, queries: Sequence[Query]) -> bool:
    """The normaliser cancels only between answers that are read at one position."""
    single = all(query.answers and query.answers.longest == 1 for query in queries)
    return request.relative and not request.top and single and bool(request.answers)


def _scores(query: Query, reads: Floats, request: ScoreRequest) -> Floats:
    """(members, answers)."""
    if query.answers is None:
        return np.zeros((len(reads), len(request.answers)), np.float32)
    return query.answers.combine(reads).astype(np.float32)
