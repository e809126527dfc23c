"""`prompt.json`, and the `.safetensors` file of soft vectors beside it."""

from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import Field, JsonValue, NonNegativeFloat, model_validator

from bbt.errors import InputError
from bbt.prompts.demos import Demos
from bbt.prompts.ensemble import MOST_MEMBERS, Answerer, Ensemble, Rule, Vote
from bbt.prompts.parser import Parser
from bbt.prompts.prompt import Prompt
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.rewriter import Rewriter
from bbt.prompts.soft import Placement, SoftPrompt
from bbt.prompts.spans import Spans
from bbt.prompts.tagger import Tagger
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import Label, Verbalizer
from bbt.storage import Document, Record, digest, read_document, write_document, write_whole

PROMPT_FILE = "prompt.json"
_MODELS = {"model", "judge"}


class ModelName(Record):
    """The fields after `revision` are a service's, as in `Facts`."""

    name: str
    revision: str
    endpoint: str = ""
    key_variable: str = ""
    findings: dict[str, JsonValue] | None = None
    fingerprints: tuple[str, ...] = ()


class Origin(Record):
    """The model that a prompt was tuned on, the column that it answers, and the run's metric."""

    model: ModelName
    label: str
    metric: str
    judge: ModelName | None = None
    rubric: str = ""


class _SoftEntry(Record):
    # The pattern keeps a prompt from elsewhere from naming a file outside its folder.
    file: str = Field(pattern=r"^soft-[0-9a-f]{16}\.safetensors$")
    placement: Placement


class _PromptEntry(Record):
    instruction: str
    template: str
    verbalizer: Verbalizer | None = None
    parser: Parser | None = None
    soft: _SoftEntry | None
    demos: Demos | None = None
    reasoning: Reasoning | None = None
    rewriter: Rewriter | None = None

    @property
    def reader(self) -> Verbalizer | Parser:
        reader = self.verbalizer or self.parser
        if reader is None or (self.verbalizer and self.parser):
            raise ValueError("a prompt needs either a verbalizer or a parser")
        return reader

    @property
    def labels(self) -> tuple[Label, ...]:
        return self.reader.labels if isinstance(self.reader, Verbalizer) else ()

    @model_validator(mode="after")
    def _check_readout(self) -> Self:
        readout = self.verbalizer and self.verbalizer.readout
        if readout and self.reasoning:
            raise ValueError("a prompt that reasons takes no readout")
        if readout and not (readout.words or (readout.top and readout.tokens)):
            raise ValueError("the readout has no weights")
        return self

    @model_validator(mode="after")
    def _check_demos(self) -> Self:
        columns, labels = set(Template(self.template).columns), range(len(self.labels))
        if self.demos and not 0 < self.demos.count <= len(self.demos.examples):
            raise ValueError("demos.count must be from 1 to the number of examples")
        for demo in self.demos.examples if self.demos else ():
            fits = demo.answer in labels if labels else isinstance(demo.answer, str)
            if set(demo.row) != columns or not fits:
                raise ValueError("a demonstration does not fit the template or the labels")
        return self


class _EnsembleEntry(Record):
    vote: Vote
    weights: tuple[NonNegativeFloat, ...]
    verbalizer: Verbalizer | None
    rule: Rule = ()
    others: tuple[_PromptEntry, ...] = Field(max_length=MOST_MEMBERS - 1)


class _PromptFile(_PromptEntry, Origin, Document):
    """An ensemble's first member stands where a single prompt does."""

    ensemble: _EnsembleEntry | None = None
    spans: Spans | None = None

    @property
    def members(self) -> tuple[_PromptEntry, ...]:
        return (self, *(self.ensemble.others if self.ensemble else ()))

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        if self.spans and (
            self.ensemble
            or not self.labels
            or {*Template(self.template).columns} - {"text", "span"}
        ):
            raise ValueError("spans need one prompt, which labels a {span} of a {text}")
        if not (pooling := self.ensemble):
            return self
        if len(pooling.weights) != len(self.members):
            raise ValueError("an ensemble needs one weight for each member")
        labels = pooling.verbalizer.labels if pooling.verbalizer else ()
        if not pooling.rule and any(member.labels != labels for member in self.members):
            raise ValueError("the members of an ensemble must have the same labels")
        for member, places in zip(self.members, pooling.rule, strict=bool(pooling.rule)):
            if not labels or len(places) != len(labels) or {*places} - {*range(len(member.labels))}:
                raise ValueError("the rule must give each label one of each member's")
        return self


def _vectors_name(vectors: bytes) -> str:
    # Named by content, so that no crash can pair new vectors with an old prompt.json.
    return f"soft-{digest(vectors)[:16]}.safetensors"


def _serialise(answerer: Answerer, origin: Origin) -> tuple[_PromptFile, dict[str, bytes]]:
    """The document, and the files of vectors by name."""
    files: dict[str, bytes] = {}

    def entry(prompt: Prompt) -> _PromptEntry:
        soft = None
        if prompt.soft:
            vectors = safetensors.numpy.save({"offsets": np.ascontiguousarray(prompt.soft.offsets)})
            soft = _SoftEntry(file=_vectors_name(vectors), placement=prompt.soft.placement)
            files[soft.file] = vectors
        return _PromptEntry(
            instruction=prompt.instruction,
            template=prompt.template.text,
            verbalizer=None if prompt.writes else prompt.verbalizer,
            parser=prompt.reader if isinstance(prompt.reader, Parser) else None,
            soft=soft,
            demos=prompt.demos,
            reasoning=prompt.reasoning,
            rewriter=prompt.rewriter,
        )

    first, *others = map(entry, answerer.members)
    ensemble = None
    if isinstance(answerer, Ensemble):
        ensemble = _EnsembleEntry(
            vote=answerer.vote,
            weights=answerer.weights,
            verbalizer=None if answerer.writes else answerer.verbalizer,
            rule=answerer.rule,
            others=tuple(others),
        )
    spans = answerer.spans if isinstance(answerer, Tagger) else None
    return _PromptFile(**dict(origin), **dict(first), ensemble=ensemble, spans=spans), files


def prompt_digest(answerer: Answerer, origin: Origin) -> str:
    return digest(_serialise(answerer, origin)[0].model_dump(mode="json", exclude=_MODELS))


def save_prompt(folder: Path, answerer: Answerer, origin: Origin) -> None:
    content, files = _serialise(answerer, origin)
    for name, vectors in files.items():
        write_whole(folder / name, vectors)
    write_document(folder / PROMPT_FILE, content)
    for path in folder.glob(f"soft-{'[0-9a-f]' * 16}.safetensors"):
        if path.name not in files:
            path.unlink()


def load_prompt(path: Path) -> tuple[Answerer, Origin]:
    """Read a run folder's prompt, or a prompt file."""
    if path.is_dir():
        path /= PROMPT_FILE
        if not path.exists():
            raise InputError(
                f"{path.parent} holds no {PROMPT_FILE}. If its run was stopped, repeat the "
                "optimize command to finish it."
            )
    content = read_document(path, _PromptFile)
    members = tuple(_load_member(path.parent, entry) for entry in content.members)
    origin = Origin(**{name: getattr(content, name) for name in Origin.model_fields})
    if pooling := content.ensemble:
        reader = pooling.verbalizer or members[0].reader
        return Ensemble(members, pooling.weights, pooling.vote, reader, pooling.rule), origin
    return Tagger(members, content.spans) if content.spans else members[0], origin


def _load_member(folder: Path, entry: _PromptEntry) -> Prompt:
    soft = _load_soft(folder, entry.soft) if entry.soft else None
    parts = entry.demos, entry.reasoning, entry.rewriter
    return Prompt(Template(entry.template), entry.reader, entry.instruction, soft, *parts)


def _load_soft(folder: Path, entry: _SoftEntry) -> SoftPrompt:
    path = folder / entry.file
    try:
        vectors = path.read_bytes()
        if _vectors_name(vectors) != entry.file:
            raise InputError(f"{path} is damaged: its content does not match its name.")
        offsets = safetensors.numpy.load(vectors).get("offsets")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read the prompt's soft vectors: {error}") from error
    if offsets is None or offsets.ndim != 3 or offsets.shape[1] != entry.placement.positions:
        raise InputError(f"{path} does not hold the vectors that {PROMPT_FILE} describes.")
    return SoftPrompt(entry.placement, offsets.astype(np.float32))
