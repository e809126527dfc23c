"""`export`: a run's prompt in a form that works without bbt."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from bbt.errors import InputError
from bbt.export.messages import messages_document
from bbt.export.peft import adapter_files, as_json
from bbt.export.python import python_file
from bbt.export.target import Target, formats_of
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import ModelName, load_prompt
from bbt.prompts.formats import HOLDS, Format, features_of, misfit
from bbt.scoring.requests import requests_for
from bbt.service.discovery import open_backend
from bbt.service.gateway import measure
from bbt.service.protocol import Backend
from bbt.service.remote import RemoteBackend
from bbt.storage import write_whole


def export_prompt(
    run: str | os.PathLike[str],
    *,
    format: str,
    out: str | os.PathLike[str],
    model: str | Backend | None = None,
) -> None:
    """Write a file, or for `peft` a folder. It sends no query, and replaces no other content.

    `model` says where the weights are, if the run's name for them does not work here.
    """
    if format not in HOLDS:
        raise InputError(f"Unknown format {format!r}. Choose from {', '.join(HOLDS)}.")
    answerer, origin = load_prompt(Path(run))
    if cause := misfit(format, features := features_of(answerer)):
        others = [name for name in HOLDS if not misfit(name, features)]
        mend = f"optimize again with --export-as {format}"
        if format == "peft" and not features:
            mend = f"{mend} and more queries. If the verdict was worse, this is the baseline"
        raise InputError(
            f"The {format} format cannot hold this prompt: {cause}. Export it as "
            f"{' or '.join(others)}, or {mend}."
        )
    backend = _exported_backend(origin.model, model, format)
    files = _files(answerer, backend, format, Path(out))
    try:
        if taken := [
            path for path, data in files.items() if path.exists() and path.read_bytes() != data
        ]:
            raise InputError(f"{taken[0]} exists, with other content. Delete it, or change --out.")
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, data)
    except OSError as error:
        raise InputError(f"Cannot write --out {out}: {error.strerror}.") from error


def _exported_backend(stored: ModelName, model: str | Backend | None, name: Format) -> Backend:
    own = None
    if stored.endpoint or not model:
        own = open_backend(stored.name)
        own = (
            own.knowing(stored.revision, stored.findings) if isinstance(own, RemoteBackend) else own
        )
        if name not in formats_of(own):
            raise InputError(f"A prompt for {stored.name} cannot be exported as {name}.")
        if model and not hasattr(own, "weights"):
            raise InputError(f"This prompt was tuned on {stored.name}, so --model has no use here.")
    # A server of one's own runs weights that an export can load by itself.
    model = model or getattr(own, "weights", None) or own
    try:
        backend = open_backend(model) if isinstance(model, str) else cast(Backend, model)
    except InputError as error:
        raise InputError(f"{error} Say where its weights are with --model hf:NAME.") from error
    if not hasattr(backend, "target") or (backend is not own and backend.facts.endpoint):
        raise InputError("--model must be a model in this process: hf:NAME or hf:FOLDER.")
    return backend


def _files(answerer: Answerer, backend: Any, name: Format, out: Path) -> dict[Path, bytes]:
    target: Target = backend.target()
    for member in answerer.members:
        # Refuses what this model cannot answer, such as another model's soft vectors.
        blank = [dict.fromkeys(member.columns, "")]
        measure(backend, requests_for(member, blank, backend.facts)[-1])
    if name == "python":
        return {out: python_file(answerer, target, backend.facts).encode()}
    (prompt,) = answerer.members
    document = messages_document(replace(prompt, soft=None), target, backend.facts)
    if not prompt.soft:
        return {out: as_json(document)}
    return {out / file: data for file, data in adapter_files(prompt.soft, target, document).items()}
