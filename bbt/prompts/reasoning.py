"""How a model is made to think before it answers."""

import re
from dataclasses import replace

from pydantic import Field

from bbt.prompts.parser import MOST_ROOM
from bbt.prompts.template import Rendered
from bbt.storage import Record

CONCLUSION = "Therefore, the answer is "
_QUESTION = re.compile(r"[^\W\d_][^.:?\n\uff1f]{4,}[?\uff1f]")


class Reasoning(Record):
    """One query writes a thought after `trigger`, and a second the answer after `conclusion`
    (Kojima et al. 2022, arXiv:2205.11916).

    With `parts`, the first query lists up to so many simpler questions, and each is answered in
    turn (Zhou et al. 2022, arXiv:2205.10625). With several `samples`, the thoughts after the first
    are drawn at `temperature` and their answers vote (Wang et al. 2022, arXiv:2203.11171).
    """

    trigger: str = Field(min_length=1)
    conclusion: str = Field(CONCLUSION, min_length=1)
    room: int = Field(256, ge=8, le=MOST_ROOM)
    parts: int = Field(0, ge=0, le=8)
    samples: int = Field(1, ge=1, le=40)
    temperature: float = Field(0.7, gt=0, le=2)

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
        return replace(opening, before=(*opening.before, asked, "\nA: "))

    def concluding(self, opening: Rendered, thought: str) -> Rendered:
        before = (*opening.before, thought, f"\n{self.conclusion}")
        return replace(opening, before=before, after=(".",))
