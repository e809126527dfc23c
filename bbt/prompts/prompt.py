"""The thing that is optimized."""

from dataclasses import dataclass, replace

from bbt.prompts.demos import Demos
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import SoftPrompt
from bbt.prompts.template import Rendered, Template
from bbt.prompts.verbalizer import Calibration, Verbalizer


@dataclass(frozen=True)
class Prompt:
    """What is sent for a row, and how the answer is read."""

    template: Template
    verbalizer: Verbalizer
    instruction: str = ""
    soft: SoftPrompt | None = None
    demos: Demos | None = None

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

    def calibrated(self, calibration: Calibration | None) -> "Prompt":
        verbalizer = self.verbalizer.model_copy(update={"calibration": calibration})
        return replace(self, verbalizer=verbalizer)
