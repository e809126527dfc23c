"""The thing that is optimized."""

from dataclasses import dataclass, replace
from typing import Any

from bbt.prompts.demos import Demos
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import SoftPrompt
from bbt.prompts.template import Rendered, Template
from bbt.prompts.verbalizer import Verbalizer


@dataclass(frozen=True)
class Prompt:
    """What is sent for a row, and how the answer is read."""

    template: Template
    verbalizer: Verbalizer
    instruction: str = ""
    soft: SoftPrompt | None = None
    demos: Demos | None = None

    @property
    def members(self) -> tuple["Prompt", ...]:
        return (self,)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.template.columns

    def render(self, rows: Inputs) -> tuple[Rendered, ...]:
        """The one rendering that search and prediction share."""
        fill, words = self.template.fill, self.verbalizer.words
        texts = tuple(fill(row, self.instruction) for row in rows)
        if self.demos is None:
            return texts
        return tuple(
            replace(
                text,
                shown=tuple((fill(demo.row), words[demo.label][0]) for demo in picked),
                inline=self.demos.inline,
                shown_varies=self.demos.order != "given",
            )
            for text, picked in zip(texts, self.demos.pick(rows), strict=True)
        )

    def reading(self, **changes: Any) -> "Prompt":
        """With these changes to its verbalizer."""
        return replace(self, verbalizer=self.verbalizer.but(**changes))

    def unfitted(self) -> "Prompt":
        """Sends the same, and has learned nothing of how to read it."""
        readout = self.verbalizer.readout
        return self.reading(calibration=None, tilt=None, readout=readout and readout.blank)

    def by_words(self) -> "Prompt":
        """Read by label words alone. A readout's strongest stand in for those it had no use for."""
        if not (readout := self.verbalizer.readout):
            return self
        plain = self.reading(calibration=None, readout=None)
        cues = tuple(own[:1] for own in readout.cues)
        if (readout.words is None or not self.verbalizer.is_worded) and cues and all(cues):
            return plain.reading(words=cues, any_case=False)
        return plain
