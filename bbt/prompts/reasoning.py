"""How a model is made to think before it answers."""

import re
from dataclasses import dataclass, replace

from bbt.prompts.parser import MOST_ROOM
from bbt.prompts.template import Rendered

CONCLUSION = "Therefore, the answer is "
_QUESTION = re.compile(r"[^\W\d_][^.:?\n\uff1f]{4,}[?\uff1f]")


@dataclass(frozen=True)
class Reasoning:
    """One query writes a thought after `trigger`, and a second the answer after `conclusion`
    (Kojima et al. 2022, arXiv:2205.11916).

    With `parts`, the first query lists up to so many simpler questions, and each is answered in
    turn (Zhou et al. 2022, arXiv:2205.10625). With several `samples`, the thoughts after the first
    are drawn at `temperature` and their answers vote (Wang et al. 2022, arXiv:2203.11171).
    """

    trigger: str
    conclusion: str = CONCLUSION
    room: int = 256
    parts: int = 0
    samples: int = 1
    temperature: float = 0.7

    def __post_init__(self) -> None:
        counts = 0 < self.room <= MOST_ROOM and 0 <= self.parts <= 8 and 0 < self.samples <= 40
        if not (counts and 0 < self.temperature <= 2):
            raise ValueError("a number is out of its range")

    @property
    def queries(self) -> int:
        """The most for one row."""
        return self.samples * (2 + self.parts)

    @property
    def step_room(self) -> int:
        return max(8, self.room // max(1, self.parts))

    def opening(self, text: Rendered) -> Rendered:
        *asked, last = text.before
        question = last.removesuffix(text.lead).rstrip()
        return replace(text, before=(*asked, f"{question}\n{self.trigger}\n"), after=("",))

    def worked(self, thought: str, answer: str) -> str:
        """What a demonstration shows after its opening."""
        return f"{thought}\n{self.conclusion}{answer}."

    def stops(self, opening: Rendered) -> tuple[str, ...]:
        return (f"\n{self.conclusion.rstrip()}", *opening.next_row)

    def questions(self, listed: str) -> list[str]:
        return list(dict.fromkeys(_QUESTION.findall(listed)))[: self.parts]

    @staticmethod
    def asking(opening: Rendered, thought: str, question: str) -> Rendered:
        # The thought takes a field's place, so that a short context cuts it and not the template.
        asked = f"{thought}\nQ: {question}".lstrip()
        return replace(opening, before=(*opening.before, asked, "\nA: "), thoughts=1)

    def concluding(self, opening: Rendered, thought: str) -> Rendered:
        before = (*opening.before, thought, f"\n{self.conclusion}")
        return replace(opening, before=before, after=(".",), thoughts=1)
