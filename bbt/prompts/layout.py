"""The one rendering that search, prediction and exports share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from bbt.prompts.demos import Demo, Demos
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.rewriter import Rewriter
from bbt.prompts.template import Rendered, Template


@dataclass(frozen=True)
class Layout:
    template: Template
    instruction: str
    demos: Demos | None
    reasoning: Reasoning | None
    rewriter: Rewriter | None

    def render(
        self, row: Mapping[str, str], picked: Sequence[Demo], spell: Callable[[int | str], str]
    ) -> Rendered:
        text = self._filled(row, self.instruction)
        if self.demos is None:
            return text
        shown = tuple((self._filled(demo.row), self._answer(demo, spell)) for demo in picked)
        varies = self.demos.order != "given"
        return replace(text, shown=shown, inline=self.demos.inline, shown_varies=varies)

    def _filled(self, row: Mapping[str, str], instruction: str = "") -> Rendered:
        row = self.rewriter.rewritten(row, self.template.columns[0]) if self.rewriter else row
        text = self.template.fill(row, instruction)
        return self.reasoning.opening(text) if self.reasoning else text

    def _answer(self, demo: Demo, spell: Callable[[int | str], str]) -> str:
        answer = spell(demo.answer)
        return self.reasoning.worked(demo.thought, answer) if self.reasoning else answer
