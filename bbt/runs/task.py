"""From the user's rows and options to examples, a baseline prompt and a split."""

import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bbt.data.cells import cell_text
from bbt.data.entities import holds_entities
from bbt.data.examples import (
    Examples,
    accepted_answers,
    find_labels,
    read_examples,
    read_solved,
)
from bbt.data.read import Rows, Table, read_table
from bbt.data.split import Split, link, split_rows, text_keys
from bbt.data.words import choose_words
from bbt.errors import InputError
from bbt.methods import METHODS, make_method
from bbt.methods.base import Method
from bbt.prompts.entities import NO_ENTITY, read_entities
from bbt.prompts.parser import Parser
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Label, Verbalizer
from bbt.report.result import Summary
from bbt.runs.baseline import choose_instruction, choose_template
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
    methods: Mapping[str, Method]  # those that work on this kind of task, with the user's settings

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
    methods = read_methods(options)
    table = read_table(rows, [options.label] if options.label else ["label", "output", "entities"])
    if not table.rows:
        raise InputError("The data holds no rows.")
    named = load_metric(options.metric) if options.metric else None
    label = _answer_column(table, options)
    options = options.model_copy(update={"task": options.task or _guess(table, label, named)})
    text = options.task == "generate"
    _check_options(options)
    tagged = text and (named == "span_f1" or holds_entities(table, label))
    named = named or ("span_f1" if tagged else "exact_match" if text else "accuracy")
    metric, own_labels = find_metric(named, text=text), () if text else find_labels(table, label)
    labels = _with_added(own_labels, [methods[n] for n in options.method if n in methods])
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
    split = _split(examples, linked, len(table.rows), own_labels, options)
    seen = examples.take(split.train + split.selection)
    reader = _reader(seen, labels, table.class_names.get(label, ()), metric, options)
    types = sorted(
        {t for own in seen.solutions for _, t in read_entities(own.answers[0]) if tagged}
    )
    if isinstance(reader, Parser):
        reader = replace(reader, entities=tagged)
        _check_metric(examples, named, metric)
    solutions = [
        (own.answers, [*map(cell_text, own.record.values())] * callable(named))
        for own in examples.solutions
    ]
    known = solutions or examples.targets.tolist()
    return Task(
        replace(examples, groups=groups),
        split,
        Prompt(template, reader, choose_instruction(options, reader.choices, types)),
        label,
        digest(examples.rows, known, keys[1:], len(table.rows)),
        named,
        metric,
        _summary(table, examples.first(len(table.rows)), label, len(labels)),
        _suited(methods, options, text=text),
    )


def read_methods(options: Options) -> dict[str, Method]:
    """Refuses unknown methods and settings, and reads the files that settings name."""
    named = () if options.method in (("auto",), ("none",)) else options.method
    names = dict.fromkeys((*named, *options.settings, *METHODS))
    methods = {name: make_method(name, options.settings) for name in names}
    for name in named[:-1]:
        if methods[name].ends_chain:
            raise InputError(f"{name} must end a chain, since a later method would undo it.")
    return {name: methods[name] for name in METHODS}


def _suited(methods: Mapping[str, Method], options: Options, *, text: bool) -> dict[str, Method]:
    suited = {name: one.for_text() if text else one.for_labels() for name, one in methods.items()}
    return {name: method.within(options.holds) for name, method in suited.items() if method}


def _with_added(labels: tuple[Label, ...], methods: Sequence[Method]) -> tuple[Label, ...]:
    """Labels that have no rows go last. Free text has none."""
    known = {fold(cell_text(label)): label for label in labels}
    for label in (label for method in methods for label in method.added_labels if labels):
        known.setdefault(fold(label), label)
    return tuple(known.values())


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
    order.append("entities")
    guess = next((name for name in order if name in names), order[0])
    return table.find(options.label or guess, "Name the answer column with --label.")


def _guess(table: Table, column: str, metric: Named | None) -> Literal["classify", "generate"]:
    """Under a name that settles nothing, answers that mostly occur once cannot be classes."""
    named = column.casefold() == "output" or (metric and is_for_text(metric))
    if named or holds_entities(table, column):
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
    for right in examples.solutions if named == "span_f1" else ():
        if not read_entities(right.answers[0]) and fold(right.answers[0]) != NO_ENTITY:
            raise InputError(
                'span_f1 needs answers like "Paris (location); Ann (person)" or "none", or lists '
                f"of entities: {right.answers[0]!r:.80}."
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
