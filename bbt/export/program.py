"""The heart of an exported Python file. It answers one row, with the standard library alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from bbt.data.cells import input_text
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.entities import listed_entities
from bbt.prompts.layout import Layout
from bbt.prompts.parser import Output, Parser, commonest
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.reply import before_stop, without_thought
from bbt.prompts.rewriter import Rewriter
from bbt.prompts.similarity import grams, row_text
from bbt.prompts.spans import Spans
from bbt.prompts.template import Rendered, Template
from bbt.prompts.ties import TIE_BREAK, drawn_label

Data = dict[str, Any]
Scores = list[float]


class Runner(Protocol):
    """Both methods give None for a row that the service refuses."""

    def score(self, asking: Data, text: Rendered) -> tuple[Scores, list[tuple[str, float]]] | None:
        """Each answer's log-probability, and the tokens that the reply lists."""

    def write(self, asking: Data, text: Rendered) -> tuple[str, bool] | None:
        """The reply, and whether it ended before its room did."""


class Program:
    def __init__(self, prompt: Data, runner: Runner) -> None:
        self._members = [Member(member, runner) for member in prompt["members"]]
        self._prompt, self._columns = prompt, prompt["columns"]

    def predict(self, row: Mapping[str, Any]) -> Data:
        spelled = {str(name).casefold(): name for name in row}
        names = {name: name if name in row else spelled[name.casefold()] for name in self._columns}
        inputs = {name: input_text(name, row[own]) for name, own in names.items()}
        first = self._members[0]
        if first.parser or self._prompt["spans"]:
            output = self._written(inputs) if first.parser else self._tagged(inputs)
            line: Data = {"output": None if output.problem == "refused" else output.text}
            if not first.parser or first.parser.entities:
                line["entities"] = listed_entities(line["output"])
            thought, problem = output.thought, output.problem
        else:
            texts = [member.texts(inputs) for member in self._members]
            line, problem = self._label(inputs, texts)
            thought = (
                texts[0][0].fields[-1]
                if first.layout.reasoning and line["label"] is not None
                else ""
            )
        more = {"reasoning": thought, "problem": problem}
        return line | {name: text for name, text in more.items() if text}

    def _written(self, row: dict[str, str]) -> Output:
        weights = self._prompt["ensemble"]["weights"] if self._prompt["ensemble"] else ()
        return commonest([member.output(row) for member in self._members], weights)

    def _tagged(self, row: dict[str, str]) -> Output:
        spans, (member,) = Spans(**self._prompt["spans"]), self._members
        each = [member.scores(asked, member.texts(asked)) for asked in spans.questions(row)]
        if not all(each):
            return Output("", "refused")
        # A reply with nothing to read shows no entity.
        logits = [
            [0.0] * len(own) if is_flat(own) else tilted(calibrated(own, member.data), member.data)
            for own in each
        ]
        return Output(spans.tagged(row, self._prompt["labels"], logits))

    def _label(self, row: dict[str, str], texts: list[list[Rendered]]) -> tuple[Data, str | None]:
        each = [member.scores(row, own) for member, own in zip(self._members, texts, strict=True)]
        if not all(each):
            return {"label": None, "probabilities": {}}, "refused"
        pooling, labels = self._prompt["ensemble"], self._prompt["labels"]
        reader = pooling or self._members[0].data
        scores = self._pooled(each) if pooling else each[0]
        logprobs = calibrated(scores, reader)
        choices = tilted(logprobs, reader)
        probabilities = dict(zip(labels, map(math.exp, logprobs), strict=True))
        line = {"label": labels[choices.index(max(choices))], "probabilities": probabilities}
        return line, "unread" if is_flat(scores) else None

    def _pooled(self, each: list[Scores]) -> Scores:
        pooling, pooled = self._prompt["ensemble"], [0.0] * len(self._prompt["labels"])
        rule = pooling["rule"] or [range(len(pooled))] * len(each)
        if all(map(is_flat, each)):
            return [each[0][place] for place in rule[0]]
        voters = zip(self._members, each, pooling["weights"], rule, strict=True)
        for member, scores, weight, places in voters:
            ballot = calibrated(scores, member.data)
            if pooling["vote"] == "majority":
                top = math.nan if is_flat(ballot) else max(ballot)
                ballot = [
                    (value == top) + pooling["tie_share"] * math.exp(value) for value in ballot
                ]
            pooled = added(pooled, [ballot[place] for place in places], weight)
        return pooled


class Member:
    """One prompt. An ensemble has several."""

    def __init__(self, data: Data, runner: Runner) -> None:
        self.data, self._runner = data, runner
        demos, reasoning, parser = data["demos"], data["reasoning"], data["parser"]
        if demos:
            demos = Demos(**demos | {"examples": tuple(Demo(**one) for one in demos["examples"])})
        reasoning = reasoning and Reasoning(**reasoning)
        parts = demos, reasoning, data["rewriter"] and Rewriter(**data["rewriter"])
        self.layout = Layout(Template(data["template"]), data["instruction"], *parts)
        self.parser = parser and Parser(**parser)
        varies = demos and demos.order != "given"
        self._nearest = Nearest([demo.row for demo in demos.examples]) if varies else None

    def texts(self, row: dict[str, str]) -> list[Rendered]:
        """What the answer is read from: the row as it is, or after each sample's thought."""
        demos, reasoning, picked = self.layout.demos, self.layout.reasoning, []
        if demos:
            ranking = self._nearest.ranking(row) if self._nearest else range(len(demos.examples))
            picked = demos.chosen(row, ranking)
        text = self.layout.render(row, picked, str)
        if not reasoning:
            return [text]
        samples = zip(self.data["thoughts"], self.data["steps"], strict=True)
        return [reasoning.concluding(text, self._thought(reasoning, text, *one)) for one in samples]

    def output(self, row: dict[str, str]) -> Output:
        outputs = []
        for text in self.texts(row):
            reply, ended = self._runner.write(self.data["asking"], text) or ("", None)
            problem = None if ended else "refused" if ended is None else "unfinished"
            outputs.append(self.parser.output(reply, text, problem))
        return commonest(outputs)

    def scores(self, row: dict[str, str], texts: list[Rendered]) -> Scores:
        """Uncalibrated, by label. Empty for a refused row."""
        replies = [self._runner.score(self.data["asking"], text) for text in texts]
        samples = [self._by_label(row, reply[0]) if reply else [] for reply in replies]
        votes = [normalised(own) for own in samples if own and not is_flat(own)]
        if len(samples) > 1 and votes:
            return normalised([log_sum(label) for label in zip(*votes, strict=True)])
        if replies[0] and self.data["readout"]:
            return self._read_out(samples[0], replies[0][1])
        return samples[0]

    def _thought(self, reasoning: Reasoning, text: Rendered, first: Data, step: Data) -> str:
        def written(asking: Data, text: Rendered) -> str:
            reply, _ = self._runner.write(asking, text) or ("", False)
            return before_stop(without_thought(reply), asking["stops"])[0].strip()

        listed, solved = written(first, text), ""
        for question in reasoning.questions(listed):
            asked = reasoning.asking(text, solved, question)
            solved = "".join((*asked.before[-2:], written(step, asked)))
        return solved or listed

    def _by_label(self, row: dict[str, str], logprobs: Scores) -> Scores:
        words, rest = self.data["words"], iter(logprobs)
        scores = [log_sum([next(rest) for _ in own]) for own in words]
        # Having more words is no evidence for a label.
        scores = [0.0] * len(words) if max(logprobs) == min(logprobs) else scores
        if len(tied := [i for i, score in enumerate(scores) if score == max(scores)]) > 1:
            scores[drawn_label(row, tied, words)] += TIE_BREAK
        return scores

    def _read_out(self, words: Scores, listed: list[tuple[str, float]]) -> Scores:
        """The label words' scores and each listed token's height, times their weights."""
        readout, scores = self.data["readout"], [0.0] * len(words)
        for score, weights in zip(words, readout["words"] or (), strict=False):
            scores = added(scores, weights, score - sum(words) / len(words))
        listed = sorted(listed, key=lambda entry: -entry[1])[: readout["top"]]
        # Reversed, so that the likelier of two tokens with one spelling stays.
        for token, logprob in dict(reversed(listed)).items():
            if token in readout["tokens"]:
                scores = added(scores, readout["tokens"][token], logprob - listed[-1][1] + 1)
        return words if is_flat(words) and (is_flat(scores) or not listed) else scores


class Nearest:
    """Ranks rows by the cosine of TF-IDF over their character n-grams."""

    def __init__(self, rows: Sequence[Mapping[str, str]]) -> None:
        counts = [grams(row_text(row)) for row in rows]
        holders = Counter(gram for own in counts for gram in own)
        self._rarity = {
            gram: 1 + math.log((1 + len(rows)) / (1 + n)) for gram, n in holders.items()
        }
        self._vectors = [*map(self._vector, counts)]

    def ranking(self, row: Mapping[str, str]) -> list[int]:
        own = self._vector(grams(row_text(row)))
        cosines = [
            sum(own[g] * other[g] for g in own.keys() & other.keys()) for other in self._vectors
        ]
        return sorted(range(len(cosines)), key=lambda i: -round(cosines[i], 9))

    def _vector(self, counts: Counter[str]) -> dict[str, float]:
        known = counts.keys() & self._rarity.keys()
        weights = {gram: (1 + math.log(counts[gram])) * self._rarity[gram] for gram in known}
        length = math.hypot(*weights.values())
        return {gram: weight / length for gram, weight in weights.items()}


def calibrated(scores: Scores, reader: Data) -> Scores:
    if reader["calibration"] and not is_flat(scores):
        scores = added(reader["calibration"]["bias"], scores, reader["calibration"]["scale"])
    return normalised(scores)


def tilted(logprobs: Scores, reader: Data) -> Scores:
    return added(logprobs, reader["tilt"]) if reader["tilt"] else logprobs


def added(first: Sequence[float], second: Sequence[float], times: float = 1.0) -> Scores:
    return [a + times * b for a, b in zip(first, second, strict=True)]


def is_flat(scores: Scores) -> bool:
    """Whether the reply told no label from another."""
    return max(scores) - min(scores) <= TIE_BREAK


def normalised(scores: Scores) -> Scores:
    total = log_sum(scores)
    return [score - total for score in scores]


def log_sum(values: Sequence[float]) -> float:
    top = max(values)
    return top + math.log(sum(math.exp(value - top) for value in values))
