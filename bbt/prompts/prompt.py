"""The thing that is optimized."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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

    def render(self, row: Mapping[str, str]) -> Rendered:
        """The one rendering that search and prediction share."""
        return self.template.fill(row, self.instruction)

    def calibrated(self, calibration: Calibration) -> "Prompt":
        verbalizer = self.verbalizer.model_copy(update={"calibration": calibration})
        return replace(self, verbalizer=verbalizer)
