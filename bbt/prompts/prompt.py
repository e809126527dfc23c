"""The thing that is optimized."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from typing import Any

from bbt.prompts.demos import Demos
from bbt.prompts.layout import Layout
from bbt.prompts.parser import Parser
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.rewriter import Rewriter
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
    rewriter: Rewriter | None = None

    @property
    def verbalizer(self) -> Verbalizer:
        """The reader of a prompt that gives labels."""
        assert isinstance(self.reader, Verbalizer)
        return self.reader

    @property
    def parser(self) -> Parser:
        """The reader of a prompt that gives free text. After a thought, the answer stands alone."""
        assert isinstance(self.reader, Parser)
        return replace(self.reader, whole=False) if self.reasoning else self.reader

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
    def lead(self) -> "Prompt | None":
        """The member from which a further search can go on, if one answers the task alone."""
        return self

    def jobs(self, rows: Inputs) -> list["Job"]:
        """What each member is asked, to answer these rows."""
        return [(self, rows)]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.template.columns

    def render(self, rows: Inputs) -> tuple[Rendered, ...]:
        """For a prompt that reasons, these texts open the thought."""
        layout = Layout(self.template, self.instruction, self.demos, self.reasoning, self.rewriter)
        picks = self.demos.pick(rows) if self.demos else repeat(())
        return tuple(map(partial(layout.render, spell=self.reader.spell), rows, picks))

    def reading(self, **changes: Any) -> "Prompt":
        """With these changes to its verbalizer."""
        return replace(self, reader=self.verbalizer.but(**changes))

    def unfitted(self) -> "Prompt":
        """Sends the same, and has learned nothing of how to read it."""
        return self if self.writes else self._unfitted

    @cached_property
    def _unfitted(self) -> "Prompt":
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


Job = tuple[Prompt, Inputs]
