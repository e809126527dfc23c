"""Answer cells that hold a row's named entities."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from bbt.data.read import Table
from bbt.errors import InputError
from bbt.prompts.entities import spell_entities

_TAG = re.compile(r"O|[BI]-.+")


def holds_entities(table: Table, column: str) -> bool:
    """Whether its cells are lists of `{"text", "type"}`, or of BIO tags beside `tokens`."""
    if any(as_list(row.get(column)) is None for row in table.rows):
        return False
    items = [item for row in table.rows for item in as_list(row[column]) or ()]
    if "tokens" in table.columns and items and all(str(item).isdigit() for item in items):
        raise InputError(f"Column {column!r} numbers its tags. Give their names, such as B-person.")
    tags = "tokens" in table.columns and all(_TAG.fullmatch(str(item)) for item in items)
    return tags or all(isinstance(item, Mapping) and "text" in item for item in items)


def entity_answer(table: Table, index: int, column: str) -> str:
    row = table.rows[index]
    items = as_list(row[column]) or []
    if items and not isinstance(items[0], Mapping):
        if len(tokens := as_list(row.get("tokens")) or []) != len(items):
            raise InputError(f"{table.where(index)}, does not have one tag for each token.")
        entities = _from_tags([*map(str, tokens)], items)
    else:
        entities = [(item["text"], item.get("type", item.get("label"))) for item in items]
    for text, kind in entities:
        if not (
            isinstance(text, str) and text.strip() and re.fullmatch(r"[^()]+", f"{kind or ''}")
        ):
            raise InputError(
                f"{table.where(index)}, has an entity without a `text`, or without a `type` that "
                "is free of brackets."
            )
    return spell_entities(entities)


def as_list(cell: Any) -> list[Any] | None:
    """A CSV file holds a list as JSON."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else None


def _from_tags(tokens: Sequence[str], tags: Sequence[str]) -> list[tuple[str, str]]:
    entities: list[tuple[str, str]] = []
    for token, tag, before in zip(tokens, tags, ["O", *tags], strict=False):
        if tag[0] == "I" and tag[2:] == before[2:]:
            entities[-1] = f"{entities[-1][0]} {token}", tag[2:]
        elif tag != "O":
            entities.append((token, tag[2:]))
    return entities
