"""From the log-probabilities of words to the probabilities of labels."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictBool, StrictFloat, StrictInt, StrictStr, model_validator

from bbt.arrays import Floats
from bbt.prompts.readout import Readout
from bbt.prompts.ties import TIE_BREAK
from bbt.storage import Record

Label = StrictStr | StrictBool | StrictInt | StrictFloat
# A longer list of labels would crowd the row out of a small model's context.
LONGEST_LIST = 300


class Calibration(Record):
    """Label logits are `scale * score + bias`."""

    scale: float = Field(gt=0)
    bias: tuple[float, ...]

    def apply(self, scores: Floats) -> Floats:
        logits: Floats = self.scale * scores + np.array(self.bias)
        return logits

    def shifted(self, shift: Floats) -> "Calibration":
        return Calibration(scale=self.scale, bias=(self.bias + shift).tolist())


class Verbalizer(Record):
    """The words that stand for each label. With `any_case`, their usual spellings count too.

    `from_text` reads the words from a written reply, even where log-probabilities are on offer.
    `tilt` is added to the log-probabilities when a label is chosen, and changes none of them.
    """

    labels: tuple[Label, ...] = Field(min_length=2)
    words: tuple[tuple[str, ...], ...]
    any_case: bool = False
    from_text: bool = False
    calibration: Calibration | None = None
    tilt: tuple[float, ...] | None = None
    readout: Readout | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if len(self.words) != len(self.labels) or not all(self.words):
            raise ValueError("every label needs at least one word")
        if self.calibration and len(self.calibration.bias) != len(self.labels):
            raise ValueError("the calibration needs one bias for each label")
        rows = [self.tilt] if self.tilt is not None else []
        if readout := self.readout:
            rows += [*readout.tokens.values(), *(readout.words or ())]
            rows += [(0.0,) * len(readout.words)] if readout.words else []
        if any(len(row) != len(self.labels) for row in rows):
            raise ValueError("the tilt and the readout need one number for each label")
        return self

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def answers(self) -> tuple[str, ...]:
        return tuple(word for words in self.words for word in words)

    @property
    def choices(self) -> tuple[str, ...]:
        """One word for each label, to tell a model what it may answer."""
        return tuple(words[0] for words in self.words)

    def spell(self, answer: int | str) -> str:
        """A label, given by its place, as a demonstration shows it."""
        return self.words[int(answer)][0]

    @property
    def is_worded(self) -> bool:
        """Whether its words can mean anything to a model, as `0` and `1` do not."""
        return all(any(map(str.isalpha, word)) for word in self.answers)

    def scores(self, logprobs: Floats) -> Floats:
        """(..., answers) -> (..., labels): the log of each label's total probability."""
        starts = np.cumsum([0, *map(len, self.words[:-1])])
        with np.errstate(invalid="ignore"):  # a refused row is NaN, and stays so
            return np.logaddexp.reduceat(logprobs.astype(np.float64), starts, axis=-1)

    def read(self, scores: Floats) -> Floats:
        """Calibrate label scores and normalise them into log-probabilities."""
        if self.calibration is None:
            return log_softmax(scores)
        # Biases alone would pick the label that the model gives least.
        return log_softmax(
            np.where(unread(scores)[..., None], scores, self.calibration.apply(scores))
        )

    def tilted(self, logprobs: Floats) -> Floats:
        """The label to answer with is the largest of these."""
        return logprobs if self.tilt is None else logprobs + np.array(self.tilt)


def unread(scores: Floats) -> NDArray[np.bool_]:
    """For each row of uncalibrated scores, whether the reply told no label from another."""
    return np.asarray(np.ptp(scores, axis=-1) <= TIE_BREAK)


def log_softmax(logits: Floats) -> Floats:
    # SciPy has this too, but its import would double the start-up time of a prediction.
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(axis=-1, keepdims=True)
        normalised: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return normalised
