"""Versioned files that are either whole or absent, and digests of their content."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from bbt.errors import InputError, explain

FORMAT_VERSION = 1


class Record(BaseModel):
    """Frozen, validated data that can be stored as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Record):
    """A record that is a file of its own. Its checksum shows damage that leaves it valid."""

    format_version: int = FORMAT_VERSION

    @model_serializer(mode="wrap", when_used="json")
    def _with_checksum(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        content: dict[str, Any] = dump(self)
        return content | {"checksum": _checksum(content)}

    @model_validator(mode="before")
    @classmethod
    def _without_checksum(cls, content: Any) -> Any:
        is_file = isinstance(content, dict) and "checksum" in content
        return {k: v for k, v in content.items() if k != "checksum"} if is_file else content


D = TypeVar("D", bound=Document)


def split_commas(value: object) -> object:
    """A list as a command line gives it."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def digest(*parts: object) -> str:
    """Hash bytes and JSON values. The result is the same in every process."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        hasher.update(len(data).to_bytes(8, "big"))
        hasher.update(data)
    return hasher.hexdigest()


def _checksum(content: dict[str, Any]) -> str:
    """Without models' addresses, which may move and have checks of their own, and without
    timings, so that two runs that went alike have one checksum.
    """

    def kept(value: Any) -> Any:
        is_model = isinstance(value, dict) and "key_variable" in value
        return value | {"endpoint": "", "key_variable": ""} if is_model else value

    return digest({name: kept(value) for name, value in content.items()} | {"seconds": 0})[:16]


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file so that a crash leaves the old content or the new, never a part."""
    draft = path.with_name(f".{path.name}.part")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_document(path: Path, document: Document) -> None:
    write_whole(path, document.model_dump_json(indent=1).encode() + b"\n")


def read_document(path: Path, schema: type[D]) -> D:
    try:
        content = json.loads(path.read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        if version == FORMAT_VERSION:
            document, stored = schema.model_validate(content), content.pop("checksum", None)
            if stored not in (None, _checksum(content)):
                raise ValueError(
                    "it has changed since bbt wrote it. If you edited it, delete its checksum field"
                )
            return document
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {explain(error)}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from error
    if version is None:
        raise InputError(f"{path} has no format_version, so bbt did not write it.")
    raise InputError(
        f"{path} has format version {version}, and this bbt reads {FORMAT_VERSION}. Upgrade bbt."
    )
