"""From the user's rows and options to examples, a baseline prompt and a split."""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bbt.data.cells import cell_text
from bbt.data.examples import (
    Examples,
    accepted_answers,
    find_labels,
    read_examples,
    read_solved,
)
from bbt.data.read import Rows, Table, read_table
from bbt.data.split import Split, link, split_rows, text_keys
from bbt.errors import InputError
from bbt.prompts.parser import Parser
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Label, Verbalizer
from bbt.report.result import Summary
from bbt.runs.baseline import choose_instruction, choose_template, choose_words
from bbt.runs.options import Options
from bbt.scoring.choice import Named, find_metric, is_for_text, load_metric, metric_name
from bbt.scoring.metrics import Metric
from bbt.scoring.text_metrics import TextMetric, final_number
from bbt.service.protocol import Backend, Capability
from bbt.storage import digest
from bbt.text import fold

log = logging.getLogger(__name__)

_MEASURED_ANSWERS = 100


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
    named_metric: Named
    metric: Metric
    summary: Summary

    @property
    def metric_name(self) -> str:
        return metric_name(self.named_metric)

    @property
    def writes(self) -> bool:
        return self.baseline.writes

    def on(self, model: Backend) -> "Task":
        """A masked model gets as many masks as nearly all known answers have tokens."""
        offered = model.facts.capabilities
        if (
            not self.writes
            or Capability.GENERATION in offered
            or Capability.MASK_FILLING not in offered
        ):
            return self
        rows = self.split.train[:_MEASURED_ANSWERS]
        lengths = [len(model.tokenize(f" {self.examples.answer(i)}")) for i in rows]
        parser = replace(self.baseline.parser, masks=max(1, int(np.quantile(lengths, 0.95))))
        return replace(self, baseline=replace(self.baseline, reader=parser))


def prepare_task(rows: Rows, options: Options) -> Task:
    table = read_table(rows, [options.label] if options.label else ["label", "output"])
    if not table.rows:
        raise InputError("The data holds no rows.")
    named = load_metric(options.metric) if options.metric else None
    label = _answer_column(table, options)
    options = options.model_copy(update={"task": options.task or _guess(table, label, named)})
    text = options.task == "generate"
    _check_options(options)
    named = named or ("exact_match" if text else "accuracy")
    metric, labels = find_metric(named, text=text), () if text else find_labels(table, label)
    group = table.find(options.group_by, "Check --group-by.") if options.group_by else None
    if text:
        answers = [own[0] for own in accepted_answers(table, label)]
    else:
        answers = [cell_text(row.get(label)) for row in table.rows]
    template = choose_template(table, options, answers, label=label, group=group)
    tables = [table]
    if not isinstance(options.holdout, float | None):
        tables.append(read_table(options.holdout, [label]))
    examples = _read(tables, template.columns, label, labels)
    keys: list[Sequence[Hashable]] = [text_keys(examples)]
    if group:
        found = [(t, t.find(group, "--group-by needs it.")) for t in tables]
        keys.append([cell_text(r.get(name)).strip() or None for t, name in found for r in t.rows])
    linked, groups = link(*keys), np.empty(len(examples), int)
    for number, members in enumerate(linked):
        groups[members] = number
    split = _split(examples, linked, len(table.rows), labels, options)
    seen = examples.take(split.train + split.selection)
    reader = _reader(seen, labels, table.class_names.get(label, ()), metric, options)
    if text:
        _check_metric(examples, named, metric)
    solutions = [
        (own.answers, [*map(cell_text, own.record.values())] * callable(named))
        for own in examples.solutions
    ]
    known = solutions or examples.targets.tolist()
    return Task(
        replace(examples, groups=groups),
        split,
        Prompt(template, reader, choose_instruction(options, reader.choices)),
        label,
        digest(examples.rows, known, keys[1:], len(table.rows)),
        named,
        metric,
        _summary(table, examples.first(len(table.rows)), label, len(labels)),
    )


def _summary(table: Table, examples: Examples, label: str, labels: int) -> Summary:
    keys, inputs = text_keys(examples), [table.find(name, "") for name in examples.rows[0]]
    labelled = Counter(key for key, _ in {*zip(keys, examples.targets.tolist(), strict=True)})
    return Summary(
        source=table.source,
        form=table.form,
        rows=len(examples),
        inputs=inputs,
        answer=label,
        unused=[name for name in table.columns if name not in (*inputs, label)],
        classes=np.bincount(examples.targets, minlength=labels).tolist()[:labels],
        duplicates=len(keys) - len(labelled),
        empty=sum(not any(key) for key in keys),
        conflicts=sum(count > 1 for count in labelled.values()),
    )


def _answer_column(table: Table, options: Options) -> str:
    names = {column.casefold() for column in table.columns}
    order = ["output", "label"] if options.task == "generate" else ["label", "output"]
    guess = next((name for name in order if name in names), order[0])
    return table.find(options.label or guess, "Name the answer column with --label.")


def _guess(table: Table, column: str, metric: Named | None) -> Literal["classify", "generate"]:
    """Under a name that settles nothing, answers that mostly occur once cannot be classes."""
    if column.casefold() == "output" or (metric and is_for_text(metric)):
        return "generate"
    counts = Counter(fold(cell_text(row.get(column))) for row in table.rows)
    lone = 2 * sum(count == 1 for count in counts.values()) > len(table.rows)
    return "generate" if lone and column.casefold() != "label" else "classify"


def _check_options(options: Options) -> None:
    if options.task == "generate" and options.label_words:
        raise InputError("--label-words is for labels. If these are classes, add --task classify.")
    if options.task == "classify" and options.max_output_tokens:
        raise InputError("--max-output-tokens is for free text. Add --task generate, or drop it.")


def _read(
    tables: list[Table], columns: Sequence[str], label: str, labels: tuple[Label, ...]
) -> Examples:
    found = ((table, table.find(label, "It needs the answers.")) for table in tables)
    first, *others = (
        read_examples(table, columns, name, labels) if labels else read_solved(table, columns, name)
        for table, name in found
    )
    examples = sum(others, first)
    for name in columns:
        if not any(row[name] for row in examples.rows):
            raise InputError(f"Column {name!r} is empty in every row. Name another in --template.")
    return examples


def _reader(
    seen: Examples,
    labels: tuple[Label, ...],
    names: Sequence[str],
    metric: Metric,
    options: Options,
) -> Verbalizer | Parser:
    if isinstance(metric, TextMetric):
        answers = [answer for solution in seen.solutions for answer in solution.answers]
        return Parser.suiting(answers, whole=metric.lenient, room=options.max_output_tokens)
    return choose_words(labels, names, options.label_words or {}).but(
        from_text=options.scoring == "text"
    )


def _check_metric(examples: Examples, named: Named, metric: Metric) -> None:
    """Find what would fail halfway, while nothing is spent."""
    for right in examples.solutions if named == "number_match" else ():
        if all(final_number(answer) is None for answer in right.answers):
            raise InputError(
                f"number_match needs a number in each answer: {right.answers[0]!r:.80}."
            )
    if callable(named) and isinstance(metric, TextMetric) and metric.grade:
        for output in (examples.solutions[0].answers[0], ""):
            metric.grade(output, examples.solutions[0])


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
