"""`spans`: finds entities by asking about each likely span.

After template-based entity recognition (Cui et al. 2021, arXiv:2106.01760), with a fitted reading
in the place of fine-tuning.
"""

import logging
import re
from collections import Counter
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from bbt.arrays import Floats, Ints
from bbt.data.examples import Examples
from bbt.errors import InputError
from bbt.methods.base import Search
from bbt.methods.finals import LabelRace
from bbt.methods.race import Racing, least_queries
from bbt.methods.settings import Texts
from bbt.prompts.ensemble import Answerer
from bbt.prompts.entities import read_entities
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.readout import Readout
from bbt.prompts.spans import LONGEST_SPAN, MOST_SPANS, Spans
from bbt.prompts.tagger import Tagger
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import Verbalizer
from bbt.scoring.evaluator import answered
from bbt.service.protocol import Backend, Capability

log = logging.getLogger(__name__)

TEMPLATES = (
    '{text}\nIn this text, "{span}" is the name of a {answer}.',
    "{text}\n{span} is a {answer}.",
    '{text}\nThe type of "{span}" is: {answer}.',
)
# Its label, which no type can have, and its word.
_NO_TYPE, _NO_TYPE_WORD = "()", "word"
_RACE_SHARE, _FEATURE_ROWS, _LEAST_SPANS = 0.25, 2000, 20
# With so many tokens listed, scoring the types adds passes and little else.
_LIST_ENOUGH = 100
# Added to the log-probability of no entity. The first of equals wins.
_TILTS = (0.0, -0.5, 0.5, -1.0, 1.0, -1.5, -2.0, -2.5, -3.0)


class SpanSearch(Racing):
    ends_chain: ClassVar[bool] = True
    libraries: ClassVar[tuple[str, ...]] = ("sklearn.linear_model",)
    by: Literal["both", "metric", "likelihood"] = "likelihood"

    rows: int = Field(3000, ge=8, le=10_000)
    spans: int = Field(8, ge=1, le=MOST_SPANS)
    longest: int = Field(5, ge=1, le=LONGEST_SPAN)
    templates: Texts = Field(TEMPLATES, min_length=1)

    def for_text(self) -> Self:
        return self

    def for_labels(self) -> None:
        return None

    @property
    def makes(self) -> Features:
        return {Feature.SPANS, Feature.READOUT, Feature.CALIBRATION}

    @property
    def queries_a_row(self) -> int:
        return self.spans

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if not prompt.parser.entities or len(prompt.columns) > 1:
            raise InputError("spans needs one input column, and answers that list its entities.")
        for text in self.templates:
            if {*Template(text).columns} != {"text", "span"}:
                raise InputError(
                    f"spans.templates holds {text!r}, but must name {{text}} and {{span}}."
                )
        return prompt

    def largest(self, prompt: Prompt, train: Examples) -> Answerer:
        member = Prompt(Template(max(self.templates, key=len)), _verbalizer(train))
        longest = Spans(prompt.columns[0], self.spans, self.longest, {f"long {self.longest}": 1})
        return Tagger((member,), longest)

    def wanted_rows(self, queries: int) -> int:
        return _FEATURE_ROWS

    def least_queries(self, train: int, selection: int) -> int:
        return int(least_queries(len(self.templates), 8) / _RACE_SHARE)

    def most_queries(self, train: int, selection: int) -> int:
        asked = min(self.rows, self.spans * (train + selection))
        return max(self.least_queries(0, 0), int(asked / (1 - _RACE_SHARE)))

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        rows, facts = search.selection + search.train, search.facts
        spans, reader = self._finder(prompt.columns[0], rows), _verbalizer(rows)
        writes = Capability.GENERATION in facts.capabilities
        # Free text is searched by likelihood wherever log-probabilities may be used.
        if fits := bool(search.board.likelihood) or not writes:
            words = None if facts.top_tokens >= _LIST_ENOUGH else ()
            reader = reader.but(readout=Readout(top=facts.top_tokens, words=words))
        first, *others = (
            Prompt(Template(t), reader.but(from_text=not fits)) for t in self.templates
        )
        asked = _questions(spans, rows, reader)
        aside = search.aside(first, asked.first(0), asked)
        race = LabelRace(self, aside, first, fits=fits)
        race.heat(race.enter(others), int(aside.queries_left * (_RACE_SHARE if fits else 1)))
        member = race.winner()
        if fits and not member.is_calibrated:  # no span could be asked about
            member = replace(member, reader=_verbalizer(rows))
        elif fits and (trial := aside.board.trial(member)):
            kept = answered(trial.results)
            member = member.reading(tilt=_best_tilt(trial.results[kept], trial.rows.targets[kept]))
        return Tagger((member,), spans)

    def _finder(self, column: str, rows: Examples) -> Spans:
        """Learns from the rows' shapes alone which spans are worth a query."""
        from sklearn.feature_extraction import DictVectorizer
        from sklearn.linear_model import LogisticRegression

        spans, features, named = Spans(column, self.spans, self.longest), [], []
        for row, right in zip(rows.rows, rows.solutions, strict=True):
            names = {name for name, _ in read_entities(right.answers[0])}
            for (start, end), own in spans.candidates(row[column]):
                features.append(own)
                named.append(" ".join(row[column][start:end].split()) in names)
        if len({*named}) < 2:
            return spans
        # A feature of a few entities would only remember them.
        counts = Counter(one for own in features for one in own)
        table = DictVectorizer()
        held = table.fit_transform(
            [{f: 1 for f in own if counts[f] >= _LEAST_SPANS} | {"": 0} for own in features]
        )
        held.indices, held.indptr = held.indices.astype(np.int32), held.indptr.astype(np.int32)
        weights = LogisticRegression(max_iter=300).fit(held, named).coef_[0].round(2).tolist()
        found = {name: w for name, w in zip(table.feature_names_, weights, strict=True) if w}
        return replace(spans, weights=found)


def _verbalizer(rows: Examples) -> Verbalizer:
    types = sorted({kind for own in rows.solutions for _, kind in read_entities(own.answers[0])})
    if not types:
        raise InputError("No training row has an entity, so spans has nothing to learn from.")
    words = [re.sub(r"[-_]", " ", kind) for kind in types]
    none = _NO_TYPE_WORD if _NO_TYPE_WORD not in map(str.lower, words) else "nothing"
    return Verbalizer(labels=(_NO_TYPE, *types), words=tuple(zip((none, *words))), any_case=True)


def _questions(spans: Spans, rows: Examples, reader: Verbalizer) -> Examples:
    """A row's spans are one group, so that a fit is checked on whole rows that it has not seen."""
    asked, targets, groups, known = list[dict[str, str]](), [], list[int](), 0
    for row, right, group in zip(rows.rows, rows.solutions, rows.groups, strict=True):
        types = dict(read_entities(right.answers[0]))
        own = list({question["span"]: question for question in spans.questions(row)}.values())
        kinds = (types.get(" ".join(question["span"].split()), _NO_TYPE) for question in own)
        targets += [*map(reader.labels.index, kinds)]
        asked += own
        groups += [group] * len(own)
        known += len(types)
    covered = np.count_nonzero(targets) / known
    log.info(
        "%.0f%% of the known entities are among the spans that are asked about.", 100 * covered
    )
    return Examples(tuple(asked), np.array(targets, int), np.array(groups, int))


def _best_tilt(logprobs: Floats, targets: Ints) -> tuple[float, ...]:
    """Most spans are no entity, so the likeliest label would seldom be one."""

    def f1(tilt: tuple[float, ...]) -> float:
        said = (logprobs + tilt).argmax(axis=1)
        total = int(np.count_nonzero(said) + np.count_nonzero(targets))
        return round(2 * int(np.count_nonzero(said[said == targets])) / max(1, total), 9)

    return max(((tilt, *[0.0] * (logprobs.shape[1] - 1)) for tilt in _TILTS), key=f1)
