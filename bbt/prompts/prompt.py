"""The thing that is optimized."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bbt.prompts.demos import Demo, Demos
from bbt.prompts.parser import Parser
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import SoftPrompt
from bbt.prompts.template import Rendered, Template
from bbt.prompts.verbalizer import Verbalizer


@dataclass(frozen=True)
class Prompt:
    """What is sent for a row, and how the answer is read."""

    template: Template
    reader: Verbalizer | Parser
    instruction: str = ""
    soft: SoftPrompt | None = None
    demos: Demos | None = None
    reasoning: Reasoning | None = None

    @property
    def verbalizer(self) -> Verbalizer:
        """The reader of a prompt that gives labels."""
        assert isinstance(self.reader, Verbalizer)
        return self.reader

    @property
    def parser(self) -> Parser:
        """The reader of a prompt that gives free text."""
        assert isinstance(self.reader, Parser)
        return self.reader

    @property
    def writes(self) -> bool:
        return isinstance(self.reader, Parser)

    @property
    def is_calibrated(self) -> bool:
        return not self.writes and self.verbalizer.calibration is not None

    @property
    def queries(self) -> int:
        """The most for one row."""
        return self.reasoning.queries if self.reasoning else 1

    @property
    def members(self) -> tuple["Prompt", ...]:
        return (self,)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.template.columns

    def render(self, rows: Inputs) -> tuple[Rendered, ...]:
        """The one rendering that search and prediction share. With reasoning, it opens that."""
        texts = tuple(self._filled(row, self.instruction) for row in rows)
        if self.demos is None:
            return texts
        return tuple(
            replace(
                text,
                shown=tuple(map(self._solved, picked)),
                inline=self.demos.inline,
                shown_varies=self.demos.order != "given",
            )
            for text, picked in zip(texts, self.demos.pick(rows), strict=True)
        )

    def _filled(self, row: Mapping[str, str], instruction: str = "") -> Rendered:
        text = self.template.fill(row, instruction)
        return self.reasoning.opening(text) if self.reasoning else text

    def _solved(self, demo: Demo) -> tuple[Rendered, str]:
        answer = self.reader.spell(demo.answer)
        worked = self.reasoning.worked(demo.thought, answer) if self.reasoning else answer
        return self._filled(demo.row), worked

    def reading(self, **changes: Any) -> "Prompt":
        """With these changes to its verbalizer."""
        return replace(self, reader=self.verbalizer.but(**changes))

    def unfitted(self) -> "Prompt":
        """Sends the same, and has learned nothing of how to read it."""
        if self.writes:
            return self
        readout = self.verbalizer.readout
        return self.reading(calibration=None, tilt=None, readout=readout and readout.blank)

    def direct(self) -> "Prompt":
        """Answers at once. What was fitted to answers after a thought no longer holds."""
        return replace(self.unfitted(), reasoning=None, demos=None) if self.reasoning else self

    def by_words(self) -> "Prompt":
        """Read by label words alone. A readout's strongest stand in for those it had no use for."""
        if self.writes or not (readout := self.verbalizer.readout):
            return self
        plain = self.reading(calibration=None, readout=None)
        cues = tuple(own[:1] for own in readout.cues)
        if (readout.words is None or not self.verbalizer.is_worded) and cues and all(cues):
            return plain.reading(words=cues, any_case=False)
        return plain
