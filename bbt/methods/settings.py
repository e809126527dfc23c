"""Kinds of setting. One that names a file is read when it is checked, so no search does I/O."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, InstanceOf, PlainSerializer

from bbt.data.files import DataFile
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import ModelName, load_prompt, prompt_digest


@dataclass(frozen=True)
class Saved:
    answerer: Answerer
    model: ModelName
    digest: str


def one_or_many(value: Any) -> Any:
    """A command line gives a single text."""
    return [value] if isinstance(value, str | os.PathLike) else value


def _read_corpus(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    if (path := Path(value)).suffix.lower() != ".txt":
        raise ValueError(f"{path} must be a .txt file, with one sentence a line")
    if not (lines := DataFile(path, ()).lines()):
        raise ValueError(f"{path} is empty")
    return lines


def _read_run(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    answerer, origin = load_prompt(Path(value))
    return Saved(answerer, origin.model, prompt_digest(answerer, origin))


Texts = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]
Corpus = Annotated[tuple[str, ...], BeforeValidator(_read_corpus)]
Run = Annotated[
    InstanceOf[Saved], BeforeValidator(_read_run), PlainSerializer(lambda saved: saved.digest)
]
