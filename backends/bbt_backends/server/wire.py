"""The bodies of the `/v1/bbt` routes, which the server and its client share."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import chain, zip_longest
from typing import Annotated, Any, Self

import numpy as np
import safetensors.numpy
from pydantic import BeforeValidator, Field, model_validator

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.prompts.soft import MOST_WORDS, Placement, Population, SoftPrompt, Subspace
from bbt.prompts.template import Rendered
from bbt.service.protocol import Facts
from bbt.storage import Record, digest

LONGEST_TEXT, MOST_MEMBERS, MOST_ANSWERS, MOST_OUTPUT = 1 << 20, 1024, 4096, 4096
# The entries of a subspace's matrix, at four bytes each.
LARGEST_SUBSPACE = 1 << 28
# Of one reply: its queries, times their answers and listed tokens.
MOST_NUMBERS = 1 << 22
# A request's characters times its answers, since each answer can take a pass over its row.
MOST_PASSED = 1 << 26
MOST_ROWS, MOST_EXPECTED, _MOST_KEYS = 16_384, 16, 256
Words = Annotated[str, Field(max_length=LONGEST_TEXT)]
Answer = Annotated[str, Field(min_length=1, max_length=512)]
Filled = Annotated[str, Field(min_length=1, max_length=LONGEST_TEXT)]
Count = Annotated[int, Field(ge=0, le=1 << 31)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Tensor = Annotated[str, Field(description="Base64 of safetensors, with one float32 `array`")]


class TooLarge(InputError):
    """A request is past one of the server's limits."""


class Unseen(InputError):
    """A request names a tensor that it does not carry, and that the server does not have."""


def few_keys(data: Any) -> Any:
    """Pydantic would build an error for each of a million bad keys before it refused them."""
    if isinstance(data, dict) and len(data) > _MOST_KEYS:
        raise ValueError(f"an object may have {_MOST_KEYS} keys")
    return data


class Body(Record):
    _check_keys = model_validator(mode="before")(few_keys)


class Info(Record):
    """The model, and the server's limits on one request."""

    facts: Facts
    context: int = Field(ge=1)
    longest_field: int = Field(ge=1, description="No more of a row's field can fit the context")
    max_body: int = Field(ge=1)
    max_characters: int = Field(ge=1, description="Of all rows, each with its whole frame")
    max_rows: int = Field(ge=1)
    max_tokens: int = Field(ge=1)


class Example(Body):
    """A demonstration. A template's text and the row's alternate either side of the answer."""

    before: tuple[Words, ...] = Field(min_length=1, max_length=257)
    after: tuple[Words, ...] = Field(min_length=1, max_length=257)
    answer: Filled

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        if not len(self.before) % 2 or not len(self.after) % 2:
            raise ValueError("a template's text must stand first and last")
        return self


class Frame(Body):
    """What rows share. A row's fields go between the parts of `before`, then those of `after`."""

    instruction: Words = ""
    before: tuple[Words, ...] = Field(min_length=1, max_length=129)
    after: tuple[Words, ...] = Field(("",), min_length=1, max_length=129)
    shown: tuple[Example, ...] = Field((), max_length=200, fail_fast=True)
    inline: bool = False

    @classmethod
    def of(cls, text: Rendered) -> Self:
        shown = [{"before": t.before, "after": t.after, "answer": a} for t, a in text.shown]
        fields = {"before": text.before[::2], "after": text.after[::2], "shown": shown}
        return cls.model_validate(
            {"instruction": text.instruction, "inline": text.inline, **fields}
        )

    def fill(self, row: "Row") -> Rendered:
        fields, cut = row.fields, len(self.before) - 1
        if len(fields) != cut + len(self.after) - 1:
            raise InputError("A row's fields do not match the gaps of its frame.")
        before, after = (
            tuple(chain.from_iterable(zip_longest(own, between, fillvalue="")))[:-1]
            for own, between in ((self.before, fields[:cut]), (self.after, fields[cut:]))
        )
        shown = tuple((Rendered("", one.before, one.after), one.answer) for one in self.shown)
        return Rendered(self.instruction, before, after, shown, self.inline, expected=row.expected)


class Row(Body):
    frame: Count = 0
    fields: tuple[Words, ...] = Field(max_length=256)
    expected: tuple[Filled, ...] = Field((), max_length=MOST_EXPECTED)


class Seeded(Body):
    """The matrix A of `base + A z`. `check` shows that both sides draw it alike."""

    seed: int = Field(ge=0, lt=1 << 64)
    dimension: int = Field(ge=1, le=1 << 16)
    positions: int = Field(ge=1, le=1024)
    scales: tuple[Annotated[float, Field(ge=0, le=1e6)], ...] = Field(min_length=1, max_length=256)
    first_layer: Count = 0
    check: int


class Soft(Body):
    """`layers` names each layer's offsets, (positions, width), by digest. Null is all zeros."""

    tokens: tuple[Count, ...] = Field(max_length=1020)
    after: Count = 0
    at_slot: bool = False
    words: tuple[tuple[Answer, Count], ...] = Field((), max_length=MOST_WORDS)
    layers: tuple[Digest | None, ...] = Field(min_length=1, max_length=256)
    subspace: Seeded | None = None
    points: Tensor | None = Field(None, description="One z a member, (members, dimension)")

    @classmethod
    def of(cls, soft: Population) -> tuple[Self, dict[str, bytes]]:
        """Also the layers, by digest."""
        layers = [pack(layer) if layer.any() else None for layer in soft.base.offsets]
        names = [layer and digest(layer) for layer in layers]
        fields = {**asdict(soft.base.placement), "layers": names}
        if soft.subspace and soft.points is not None:
            fields["subspace"] = {**asdict(soft.subspace), "check": soft.subspace.check}
            del fields["subspace"]["width"]
            fields["points"] = to_text(pack(soft.points))
        attached = {
            name: layer for name, layer in zip(names, layers, strict=True) if name and layer
        }
        return cls.model_validate(fields), attached

    def population(self, facts: Facts, tensors: Mapping[str, bytes]) -> Population:
        placement = Placement(self.tokens, self.after, self.at_slot, self.words)
        if not placement.positions or len(self.layers) > len(facts.scales):
            raise InputError(
                f"A soft prompt needs a position, and at most {len(facts.scales)} layers."
            )
        offsets = np.zeros((len(self.layers), placement.positions, facts.width), np.float32)
        for layer, name in zip(offsets, self.layers, strict=True):
            if name and name not in tensors:
                raise Unseen(f"Send the tensor {name} under `tensors`.")
            if name:
                layer[:] = unpack(tensors[name], *layer.shape, least=len(layer))
        base, seeded = SoftPrompt(placement, offsets), self.subspace
        if seeded is None and self.points is None:
            return Population(base)
        if seeded is None or self.points is None:
            raise InputError("`subspace` and `points` must come together.")
        subspace = Subspace(width=facts.width, **seeded.model_dump(exclude={"check"}))
        if subspace.layers.stop > len(offsets) or subspace.positions > placement.positions:
            raise InputError("The subspace moves layers or positions that the soft prompt lacks.")
        if subspace.size > LARGEST_SUBSPACE:
            raise TooLarge(
                f"A subspace may have {LARGEST_SUBSPACE:,} entries. Lower its dimension."
            )
        if subspace.check != seeded.check:
            raise InputError(
                "This server's NumPy draws another subspace from that seed than yours."
            )
        points = unpack(from_text(self.points), MOST_MEMBERS, subspace.dimension, least=1)
        return Population(base, subspace, points)


class Rows(Body):
    """With `dry_run`, the reply has the sizes alone and the model does not run."""

    frames: tuple[Frame, ...] = Field(min_length=1, max_length=MOST_ROWS, fail_fast=True)
    rows: tuple[Row, ...] = Field(min_length=1, max_length=MOST_ROWS, fail_fast=True)
    soft: Soft | None = None
    tensors: Annotated[dict[Digest, Tensor], BeforeValidator(few_keys)] = Field(
        default_factory=dict
    )
    dry_run: bool = False

    @staticmethod
    def framed(texts: Sequence[Rendered]) -> dict[str, object]:
        frames: dict[Frame, int] = {}
        places = [frames.setdefault(Frame.of(text), len(frames)) for text in texts]
        rows = [
            Row(frame=at, fields=text.fields, expected=text.expected)
            for at, text in zip(places, texts, strict=True)
        ]
        return {"frames": tuple(frames), "rows": rows}

    def texts(self, info: Info, answers: int = 1) -> tuple[Rendered, ...]:
        if len(self.rows) > info.max_rows:
            raise TooLarge(f"A request may hold {info.max_rows:,} rows.")
        if any(row.frame >= len(self.frames) for row in self.rows):
            raise InputError("A row names a frame that the request lacks.")
        texts, characters, most = [], 0, min(info.max_characters, MOST_PASSED // answers)
        for row in self.rows:
            texts.append(self.frames[row.frame].fill(row))
            if (characters := characters + texts[-1].characters) > most:
                raise TooLarge(f"This request's prompts may hold {most:,} characters.")
        return tuple(texts)


class Score(Rows):
    """Every row under every member of the population.

    Without `answers`, a query's one score is that of writing one of the row's `expected` answers.
    """

    answers: tuple[Answer, ...] = Field((), max_length=MOST_ANSWERS)
    any_case: bool = False
    relative: bool = Field(False, description="A query's scores may be off by one constant")
    top: Count = Field(0, description="Also list this many tokens. Not with a population")
    top_only: bool = Field(False, description="List them, and leave the answers unscored")


class Generate(Rows):
    max_tokens: int = Field(ge=1, le=MOST_OUTPUT)
    temperature: float = Field(0.0, ge=0, le=10)
    seed: int = Field(0, ge=0, lt=1 << 63)
    stops: tuple[Filled, ...] = Field((), max_length=16)


class Tokenize(Body):
    text: Words


class Answered(Record):
    """`tokens` and `cut` are by row. `replies` is base64 of safetensors, with `scores` by query."""

    revision: str
    tokens: tuple[int, ...]
    cut: tuple[bool, ...] = ()
    replies: str = ""
    texts: tuple[str, ...] = ()
    ended: tuple[bool, ...] = Field((), description="False where `max_tokens` cut a text off")
    output_tokens: int = 0


def pack(array: Floats) -> bytes:
    return safetensors.numpy.save({"array": np.ascontiguousarray(array, np.float32)})


def unpack(data: bytes, rows: int, columns: int, *, least: int) -> Floats:
    """A finite float32 matrix of `least` to `rows` rows."""
    try:
        array: Floats = safetensors.numpy.load(data)["array"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError("A tensor is not safetensors with a float32 `array`.") from error
    fits = array.ndim == 2 and least <= len(array) <= rows and array.shape[1] == columns
    if array.dtype != np.float32 or not fits:
        wanted = rows if least == rows else f"up to {rows}"
        raise InputError(
            f"A tensor is {array.dtype} {array.shape}, and must be float32 ({wanted}, {columns})."
        )
    if not np.isfinite(array).all():
        raise InputError("A tensor holds NaN or infinity.")
    return array


def to_text(data: bytes) -> str:
    return b64encode(data).decode()


def from_text(text: str) -> bytes:
    try:
        return b64decode(text, validate=True)
    except ValueError as error:
        raise InputError("A tensor is not base64.") from error
