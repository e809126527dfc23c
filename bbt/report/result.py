"""What a run reports: before it starts, while it goes, and when it is done."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import JsonValue

from bbt.prompts.ensemble import Answerer, Ensemble, Vote
from bbt.prompts.formats import Format
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.tagger import Tagger
from bbt.prompts.verbalizer import Label, Verbalizer
from bbt.scoring.verdict import Difference, Verdict
from bbt.service.budget import Caps, Price, Role, Usage
from bbt.service.protocol import Capability, Facts
from bbt.storage import Document, Record

RESULT_FILE = "result.json"
Scoring = Literal["logprobs", "text"]
Outcome = Literal["kept", "dropped", "unchanged", "skipped"]


def scoring_of(facts: Facts, prompt: Answerer) -> Scoring:
    reads = isinstance(prompt.reader, Verbalizer) and not prompt.reader.from_text
    return "logprobs" if facts.gives_probabilities and reads else "text"


def labels_of(prompt: Answerer) -> tuple[Label, ...]:
    return prompt.reader.labels if isinstance(prompt.reader, Verbalizer) else ()


@dataclass(frozen=True)
class Progress:
    """`queries` of at most `total` are done, counting those replayed from the journal."""

    stage: str
    queries: int
    total: int


class Bill(Record):
    """`cost_usd` is null when no price is known. `cached_tokens` is a part of the input."""

    queries: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cost_usd: float | None

    @classmethod
    def of(cls, usage: Usage, caps: Caps) -> "Bill":
        counts = {name: getattr(usage, name) for name in cls.model_fields}
        return cls(**counts | {"cost_usd": round(usage.cost_usd, 12) if caps.knows_cost else None})


class PerRow(Record):
    """What one prediction takes, as a mean over some training rows."""

    queries: int
    tokens: int
    cost_usd: float | None
    is_bound: bool  # the reply is written, and counts at its limit

    @classmethod
    def of(cls, bill: Bill, rows: int, answerer: Answerer) -> "PerRow":
        tokens, cost = bill.input_tokens + bill.output_tokens, bill.cost_usd
        return cls(
            queries=-(-bill.queries // rows),
            tokens=round(tokens / rows),
            cost_usd=cost and cost / rows,
            is_bound=any(m.writes or m.reasoning for m in answerer.members),
        )


class Member(Record):
    instruction: str
    template: str
    weight: float


class Scored(Record):
    """A prompt in brief, and its score on the held-out rows if there are any.

    Of an ensemble, the fields before `vote` describe the first member.
    """

    score: float | None
    unread: int  # held-out rows whose reply showed no whole answer
    instruction: str
    template: str
    label_words: tuple[tuple[str, ...], ...]
    demos: int  # shown with each row
    demos_stored: int
    demos_written: int  # by a model
    rewriting: str  # what is done to a row first, in words
    spans: int  # the most that are asked about in a row
    calibrated: bool
    soft_vectors: int
    readout_tokens: int
    cues: tuple[tuple[str, ...], ...]  # the words that tell a readout most of each label
    reasoning: Reasoning | None
    vote: Vote | Literal["rule"] | None = None
    members: tuple[Member, ...] = ()

    @classmethod
    def of(cls, answerer: Answerer, score: float | None = None, unread: int = 0) -> "Scored":
        prompt, pooling = answerer.members[0], dict[str, Any]()
        reader = (answerer.lead or answerer).reader
        words, readout = (
            (reader.words, reader.readout) if isinstance(reader, Verbalizer) else ((), None)
        )
        if isinstance(answerer, Ensemble):
            members = [
                Member(instruction=one.instruction, template=one.template.text, weight=weight)
                for one, weight in zip(answerer.members, answerer.weights, strict=True)
            ]
            pooling = {"vote": "rule" if answerer.rule else answerer.vote, "members": members}
        return cls(
            score=score,
            unread=unread,
            instruction=prompt.instruction,
            template=prompt.template.text,
            label_words=words,
            demos=prompt.demos.count if prompt.demos else 0,
            demos_stored=len(prompt.demos.examples) if prompt.demos else 0,
            demos_written=sum(d.written for d in prompt.demos.examples) if prompt.demos else 0,
            rewriting=prompt.rewriter.summary if prompt.rewriter else "",
            spans=answerer.queries if isinstance(answerer, Tagger) else 0,
            calibrated=prompt.is_calibrated,
            soft_vectors=prompt.soft.offsets[..., 0].size if prompt.soft else 0,
            readout_tokens=len(readout.tokens) if readout else 0,
            cues=readout.cues if readout else (),
            reasoning=prompt.reasoning,
            **pooling,
        )


class RowCounts(Record):
    train: int
    selection: int
    holdout: int
    cut: int
    refused: int
    written: int  # by a model


class Seconds(Record):
    search: float


class Stage(Record):
    """`room` runs from 0, for prompts of the usual length, to 1, for the longest in every query."""

    method: str
    queries: int
    train_rows: int
    selection_rows: int
    room: float = 0.0


class StageResult(Record):
    """`gain` is in the run's metric. Both gains lean high, since these `rows` chose the prompt.

    They are null where the stage did not score both its start and its result on such rows.
    """

    method: str
    outcome: Outcome
    start_score: float | None
    score: float | None  # of the prompt that the run goes on with
    gain: float | None
    log_loss_gain: float | None
    rows: int
    usage: Bill


class Service(Record):
    """A service that will see the user's rows."""

    role: Role
    model: str
    endpoint: str


class Summary(Record):
    """What was read. `classes` counts each label's rows. `duplicates` repeat an earlier input."""

    source: str
    form: str
    rows: int
    inputs: tuple[str, ...]
    answer: str
    unused: tuple[str, ...]
    classes: tuple[int, ...]
    duplicates: int
    empty: int  # rows with no input
    conflicts: int  # inputs that occur under several labels


class Gains(Record):
    """The gain that the verdict must pass: at best, and when prompts differ on a fifth of rows."""

    least: float
    usual: float


class Preview(Record):
    """The plan of a run. `usage` is the most that it spends; a service's tokens are estimates."""

    status: Literal["planned"] = "planned"
    model: str
    engine: str
    data: Summary
    services: tuple[Service, ...]
    probed: bool  # whether the estimates rest on the services' own counts
    labels: tuple[Label, ...]
    baseline: Scored
    stages: tuple[Stage, ...]
    holdout_rows: int
    detectable: Gains | None
    formats: tuple[Format, ...]  # that the winner is sure to fit
    usage: Bill


class Estimate(Record):
    """What `predict` or `evaluate` would spend."""

    status: Literal["planned"] = "planned"
    model: str
    endpoint: str
    rows: int
    usage: Bill


class Probed(Record):
    """What a model can do. `findings` are in its adapter's own terms."""

    model: str
    endpoint: str
    revision: str
    engine: str
    scoring: Scoring
    capabilities: tuple[Capability, ...]
    findings: dict[str, JsonValue]
    price: Price | None
    usage: Bill


class Result(Document):
    """`result.json`. `best` is the search's winner, even where the baseline is kept."""

    status: Literal["complete"] = "complete"
    model: str
    engine: str
    task: Literal["classify", "generate"]
    scoring: Scoring
    proposer: str | None
    judge: str | None
    metric: str
    methods: tuple[str, ...]
    stages: tuple[StageResult, ...]
    labels: tuple[Label, ...]
    verdict: Verdict
    baseline: Scored
    best: Scored
    difference: Difference
    looks: int
    rows: RowCounts
    prediction: PerRow  # with the prompt that is kept
    baseline_prediction: PerRow
    formats: tuple[Format, ...]  # that the kept prompt fits
    usage: Bill
    seconds: Seconds
