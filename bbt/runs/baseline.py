"""The prompt that a run starts from: the user's own, or a plain default."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from bbt.data.cells import cell_text
from bbt.data.entities import as_list, holds_entities
from bbt.data.read import Table
from bbt.errors import InputError
from bbt.methods.bank import frames
from bbt.prompts.template import SLOT, Template
from bbt.prompts.verbalizer import LONGEST_LIST
from bbt.runs.options import Options
from bbt.text import fold

log = logging.getLogger(__name__)

_CODE = re.compile(r"[\w.:/#@+-]+( \d\d?:\d\d\S*)?", re.ASCII)
# With a digit, and no plain decimal such as an amount.
_NUMBERED = re.compile(r"\A(?!-?\d+\.\d+\Z).*\d")
_ID_NAME = re.compile(r"(?i:(\A|[\W_])(id|idx|index|[gu]uid)\Z|\Aunnamed: )|[a-z]I[Dd]\Z")
_ROWS_A_VALUE, _LONGEST_CATEGORY, _NEARLY_ALL = 4, 30, 0.97
# By its cells alone, a worked solution cannot be told from a passage that holds the answer.
_WORKING = {"rationale", "explanation", "reasoning", "solution"}


def choose_template(
    table: Table, options: Options, answers: Sequence[str], *, label: str, group: str | None
) -> Template:
    if options.template is not None:
        template = Template(options.template)
    else:
        text = options.task == "generate"
        columns = [name for name in table.columns if name not in (label, group)]
        if holds_entities(table, label):
            # Tokens repeat the text, and tags the answer.
            plain = [c for c in columns if any(as_list(r.get(c)) is None for r in table.rows)]
            columns = _shown_columns(table, plain, answers, text=True) if plain else []
            if "tokens" in table.columns and all(map(_ID_NAME.search, columns)):
                columns = ["tokens"]
        template = _plain_template(_shown_columns(table, columns, answers, text=text), text=text)
    mend = "Change the template, or rename the column."
    if any(table.find(column, mend) == label for column in template.columns):
        raise InputError(
            f"The template shows the model the answer column {label!r}. Write {{answer}} where "
            "the answer goes."
        )
    return template


def choose_instruction(options: Options, choices: Sequence[str], types: Sequence[str]) -> str:
    """`types` are those of entities, if the answers list such."""
    if types and options.template is None and options.instruction is None:
        return (
            'List the named entities as "name (type); name (type)", or write "none". The types '
            f"are: {', '.join(types)}."
        )
    listed = ", ".join(choices)
    if options.template is None and options.instruction is None and 0 < len(listed) <= LONGEST_LIST:
        return f"Classify the text as one of: {listed}."
    return options.instruction or ""


def _shown_columns(
    table: Table, columns: list[str], answers: Sequence[str], *, text: bool
) -> list[str]:
    """Not ids, which hide duplicates, nor the answer under another name. One always stays."""
    cells = {name: [cell_text(row.get(name)).strip() for row in table.rows] for name in columns}
    answers = [*map(fold, answers)]
    reasons = {name: _unfit(name, own, answers, text=text) for name, own in cells.items()}
    if columns and all(reasons.values()):
        reasons[max(columns, key=lambda name: sum(map(len, cells[name])))] = ""
    for name, reason in reasons.items():
        if reason:
            log.warning("Column %r %s, so it is not shown. --template can add it.", name, reason)
    return [name for name, reason in reasons.items() if not reason]


def _unfit(name: str, cells: list[str], answers: list[str], *, text: bool) -> str:
    if not (pairs := [pair for pair in zip(cells, answers, strict=True) if pair[0]]):
        return "is empty"
    values, most = {cell for cell, _ in pairs}, _NEARLY_ALL * len(pairs)
    short = max(map(len, values)) <= _LONGEST_CATEGORY
    codes = all(map(_CODE.fullmatch, values))
    # A sum's terms look like ids too, so for free text only the name tells.
    unique = not text and codes and len(values) >= most and all(map(_NUMBERED.search, values))
    if unique or (_ID_NAME.search(name) and (short or codes)):
        return "looks like an id"
    if text:
        copies = sum(fold(cell) == answer for cell, answer in pairs)
        return "gives the answer away" * (name.casefold() in _WORKING or copies >= most)
    # Such as a rating beside a sentiment, or a finer category. Longer cells are the input itself.
    few = len(values) == len(set(answers)) or (short and len(values) <= len(pairs) / _ROWS_A_VALUE)
    commonest = {cell: rows for (cell, _), rows in reversed(Counter(pairs).most_common())}
    telling = sum(commonest.values())
    # Where one class has nearly all rows, so has every value of any column.
    left = len(pairs) - max(Counter(answer for _, answer in pairs).values())
    return "gives the label away" * (few and len(pairs) - telling < (1 - _NEARLY_ALL) * 2 * left)


def _plain_template(columns: Sequence[str], *, text: bool) -> Template:
    if not columns:
        raise InputError("The data has no column of text beside its answers.")
    if bad := [name for name in columns if name == SLOT or not name or {"{", "}"} & set(name)]:
        raise InputError(
            f"A template cannot name the column {bad[0]!r}. Rename it, or leave it out with "
            "--template."
        )
    if text:
        return frames(columns, masked=False)[0]
    lines = [f"{name}: {{{name}}}" if len(columns) > 1 else f"{{{name}}}" for name in columns]
    return Template("\n".join([*lines, "Label: {answer}."]))
