"""`prompt.json`, and the `.safetensors` file of soft vectors beside it."""

from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import Field, JsonValue, model_validator

from bbt.errors import InputError
from bbt.prompts.demos import Demos
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Placement, SoftPrompt
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import Verbalizer
from bbt.storage import Document, Record, digest, read_document, write_document, write_whole

PROMPT_FILE = "prompt.json"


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


class _SoftEntry(Record):
    # The pattern keeps a prompt from elsewhere from naming a file outside its folder.
    file: str = Field(pattern=r"^soft-[0-9a-f]{16}\.safetensors$")
    placement: Placement


class _PromptFile(Origin, Document):
    instruction: str
    template: str
    verbalizer: Verbalizer
    soft: _SoftEntry | None
    demos: Demos | None = None

    @model_validator(mode="after")
    def _check_demos(self) -> Self:
        columns, labels = set(Template(self.template).columns), len(self.verbalizer.labels)
        if self.demos and not 0 < self.demos.count <= len(self.demos.examples):
            raise ValueError("demos.count must be from 1 to the number of examples")
        for demo in self.demos.examples if self.demos else ():
            if set(demo.row) != columns or not 0 <= demo.label < labels:
                raise ValueError("a demonstration does not fit the template or the labels")
        return self


def _vectors_name(vectors: bytes) -> str:
    # Named by content, so that no crash can pair new vectors with an old prompt.json.
    return f"soft-{digest(vectors)[:16]}.safetensors"


def _serialise(prompt: Prompt, origin: Origin) -> tuple[_PromptFile, bytes]:
    vectors, entry = b"", None
    if prompt.soft:
        vectors = safetensors.numpy.save({"offsets": np.ascontiguousarray(prompt.soft.offsets)})
        entry = _SoftEntry(file=_vectors_name(vectors), placement=prompt.soft.placement)
    content = _PromptFile(
        **dict(origin),
        instruction=prompt.instruction,
        template=prompt.template.text,
        verbalizer=prompt.verbalizer,
        soft=entry,
        demos=prompt.demos,
    )
    return content, vectors


def prompt_digest(prompt: Prompt, origin: Origin) -> str:
    return digest(_serialise(prompt, origin)[0].model_dump(mode="json", exclude={"model"}))


def save_prompt(folder: Path, prompt: Prompt, origin: Origin) -> None:
    content, vectors = _serialise(prompt, origin)
    if content.soft:
        write_whole(folder / content.soft.file, vectors)
    write_document(folder / PROMPT_FILE, content)
    for path in folder.glob(f"soft-{'[0-9a-f]' * 16}.safetensors"):
        if not content.soft or path.name != content.soft.file:
            path.unlink()


def load_prompt(path: Path) -> tuple[Prompt, Origin]:
    """Read a run folder's prompt, or a prompt file."""
    if path.is_dir():
        path /= PROMPT_FILE
        if not path.exists():
            raise InputError(
                f"{path.parent} holds no {PROMPT_FILE}. If its run was stopped, repeat the "
                "optimize command to finish it."
            )
    content = read_document(path, _PromptFile)
    soft = _load_soft(path.parent, content.soft) if content.soft else None
    template = Template(content.template)
    prompt = Prompt(template, content.verbalizer, content.instruction, soft, content.demos)
    return prompt, Origin(model=content.model, label=content.label, metric=content.metric)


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
