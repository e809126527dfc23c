"""From the user's rows and options to examples, a baseline prompt and a split."""

import logging
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbt.data.examples import Examples, cell_text, find_labels, read_examples
from bbt.data.read import Rows, Table, read_table
from bbt.data.split import Split, link, split_rows, text_keys
from bbt.errors import InputError
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import SLOT, Template
from bbt.prompts.verbalizer import LONGEST_LIST, Label, Verbalizer
from bbt.runs.options import Options
from bbt.storage import digest
from bbt.text import fold

log = logging.getLogger(__name__)

_IDENTIFIER = re.compile(r"(?=\D*\d)[\w.:/#-]+", re.ASCII)


@dataclass(frozen=True)
class Task:
    """`examples` holds the user's rows, then those of a separate held-out file.

    Rows with one text or one --group-by value are one group.
    """

    examples: Examples
    split: Split
    baseline: Prompt
    label: str
    fingerprint: str


def prepare_task(rows: Rows, options: Options) -> Task:
    table = read_table(rows)
    if not table.rows:
        raise InputError("The data holds no rows.")
    label = _label_column(table, options)
    labels = find_labels(table, label)
    group = table.find(options.group_by, "Check --group-by.") if options.group_by else None
    baseline = _baseline(table, options, labels, label=label, group=group)
    tables = [table]
    if not isinstance(options.holdout, float | None):
        tables.append(read_table(options.holdout))
    parts = [
        read_examples(t, baseline.template.columns, t.find(label, "It needs labels."), labels)
        for t in tables
    ]
    examples = sum(parts[1:], parts[0])
    for name in baseline.template.columns:
        if not any(row[name] for row in examples.rows):
            raise InputError(f"Column {name!r} is empty in every row. Name another in --template.")
    keys: list[Sequence[Hashable]] = [text_keys(examples)]
    if group:
        named = [(t, t.find(group, "--group-by needs it.")) for t in tables]
        keys.append([cell_text(r.get(name)).strip() or None for t, name in named for r in t.rows])
    linked = link(*keys)
    groups = np.empty(len(examples), int)
    for number, members in enumerate(linked):
        groups[members] = number
    split = _split(examples, linked, len(table.rows), labels, options)
    fingerprint = digest(examples.rows, examples.targets.tolist(), keys[1:], len(table.rows))
    return Task(replace(examples, groups=groups), split, baseline, label, fingerprint)


def _label_column(table: Table, options: Options) -> str:
    names = {column.casefold() for column in table.columns}
    guess = "output" if "output" in names and "label" not in names else "label"
    column = table.find(options.label or guess, "Name the answer column with --label.")
    if (options.task or ("generate" if column.casefold() == "output" else "")) == "generate":
        raise InputError(
            f"bbt cannot yet optimize free-text answers. If {column!r} holds classes, add "
            "--task classify."
        )
    return column


def _baseline(
    table: Table, options: Options, labels: tuple[Label, ...], *, label: str, group: str | None
) -> Prompt:
    verbalizer = _verbalizer(labels, options.label_words or {})
    verbalizer = verbalizer.model_copy(update={"from_text": options.scoring == "text"})
    instruction = options.instruction or ""
    if options.template is not None:
        template = Template(options.template)
    else:
        template = _plain_template(_input_columns(table, label, group))
        choices = ", ".join(verbalizer.choices)
        if options.instruction is None and len(choices) <= LONGEST_LIST:
            instruction = f"Classify the text as one of: {choices}."
    mend = "Change the template, or rename the column."
    if any(table.find(column, mend) == label for column in template.columns):
        raise InputError(
            f"The template shows the model the answer column {label!r}. Write {{answer}} where "
            "the answer goes."
        )
    return Prompt(template, verbalizer, instruction)


def _input_columns(table: Table, label: str, group: str | None) -> list[str]:
    """The columns of the default prompt: not ids, which hide duplicates, nor the label renamed."""
    labels = [fold(cell_text(row.get(label))) for row in table.rows]
    columns = [name for name in table.columns if name not in (label, group)]
    for name in list(columns):
        cells = [cell_text(row.get(name)).strip() for row in table.rows]
        if not any(cells):
            reason = "is empty"
        elif len(set(cells)) == len(set(labels)) == len(set(zip(cells, labels, strict=True))):
            reason = "gives the label away"
        elif len(set(cells)) == len(cells) and all(map(_IDENTIFIER.fullmatch, cells)):
            reason = "looks like an id"
        else:
            continue
        if len(columns) > 1:
            columns.remove(name)
            log.warning("Column %r %s, so it is not shown. --template can add it.", name, reason)
    return columns


def _plain_template(columns: Sequence[str]) -> Template:
    if not columns:
        raise InputError("The data has no column of text beside its labels.")
    if bad := [name for name in columns if name == SLOT or not name or {"{", "}"} & set(name)]:
        raise InputError(
            f"A template cannot name the column {bad[0]!r}. Rename it, or leave it out with "
            "--template."
        )
    lines = [f"{name}: {{{name}}}" if len(columns) > 1 else f"{{{name}}}" for name in columns]
    return Template("\n".join([*lines, "Label: {answer}."]))


def _verbalizer(labels: tuple[Label, ...], given: Mapping[Any, Sequence[str] | str]) -> Verbalizer:
    """Words that the user gives count as written. Labels' own names count in any case."""
    words: dict[str, tuple[str, ...]] = {
        fold(cell_text(label)): (cell_text(label),) for label in labels
    }
    for label, own in given.items():
        if fold(cell_text(label)) not in words:
            raise InputError(
                f"--label-words names {label!r}, which is not a label. The labels are "
                f"{', '.join(map(repr, labels[:20]))}."
            )
        stripped = [word.strip() for word in ([own] if isinstance(own, str) else own)]
        if not stripped or not all(stripped):
            raise InputError(f"--label-words gives {label!r} no word, or an empty one.")
        words[fold(cell_text(label))] = tuple(dict.fromkeys(stripped))
    verbalizer = Verbalizer(labels=labels, words=tuple(words.values()), any_case=not given)
    if twice := [word for word in verbalizer.answers if verbalizer.answers.count(word) > 1]:
        raise InputError(f"--label-words makes {twice[0]!r} stand for two labels.")
    return verbalizer


def _split(
    examples: Examples,
    groups: list[list[int]],
    own_rows: int,
    labels: tuple[Label, ...],
    options: Options,
) -> Split:
    separate = tuple(range(own_rows, len(examples)))
    usable = [group for group in groups if group[-1] < own_rows]
    if dropped := own_rows - sum(map(len, usable)):
        log.warning(
            "Leaving out %d training rows whose text or group is also in the held-out file.",
            dropped,
        )
    share = options.holdout if isinstance(options.holdout, float | None) else 0.0
    rng = np.random.default_rng([options.seed, 0])
    split = split_rows(examples.targets, usable, labels, rng, holdout=share, shots=options.shots)
    return split.model_copy(update={"holdout": separate}) if separate else split
