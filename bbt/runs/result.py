"""What a run reports: before it starts, while it goes, and when it is done."""

from dataclasses import dataclass
from typing import Literal

from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Label
from bbt.runs.plan import Stage
from bbt.scoring.verdict import Difference, Verdict
from bbt.service.budget import Caps, Usage
from bbt.storage import Document, Record


@dataclass(frozen=True)
class Progress:
    """`queries` of at most `total` are done, counting those replayed from the journal."""

    stage: str
    queries: int
    total: int


class Bill(Record):
    """`cost_usd` is null when no price is known."""

    queries: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None

    @classmethod
    def of(cls, usage: Usage, caps: Caps) -> "Bill":
        return cls(**vars(usage), cost_usd=caps.cost_usd(usage))


class Scored(Record):
    """A prompt in brief, and its score on the held-out rows if there are any."""

    score: float | None
    instruction: str
    template: str
    label_words: tuple[tuple[str, ...], ...]
    calibrated: bool
    soft_vectors: int

    @classmethod
    def of(cls, prompt: Prompt, score: float | None) -> "Scored":
        return cls(
            score=score,
            instruction=prompt.instruction,
            template=prompt.template.text,
            label_words=prompt.verbalizer.words,
            calibrated=prompt.verbalizer.calibration is not None,
            soft_vectors=prompt.soft.offsets[..., 0].size if prompt.soft else 0,
        )


class RowCounts(Record):
    train: int
    selection: int
    holdout: int
    cut: int


class Seconds(Record):
    search: float


class Preview(Record):
    """The plan of a run. `usage` is the most that it can spend."""

    status: Literal["planned"] = "planned"
    model: str
    engine: str
    labels: tuple[Label, ...]
    baseline: Scored
    stages: tuple[Stage, ...]
    holdout_rows: int
    usage: Bill


class Result(Document):
    """`result.json`. `best` is the search's winner, even where the baseline is kept."""

    status: Literal["complete"] = "complete"
    model: str
    engine: str
    metric: str
    methods: tuple[str, ...]
    labels: tuple[Label, ...]
    verdict: Verdict
    baseline: Scored
    best: Scored
    difference: Difference
    looks: int
    rows: RowCounts
    usage: Bill
    seconds: Seconds
