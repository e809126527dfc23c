"""Takes a free-text answer out of a written reply."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bbt.prompts.reply import before_stop, without_thought
from bbt.prompts.template import Rendered
from bbt.text import normal_answer

MOST_ROOM = 4096
# For a model that explains itself around its answer.
_WORDY_ROOM = 256
_INNER_MARK = re.compile(r"[^\w\s](?= )")


@dataclass(frozen=True)
class Output:
    """`problem` is `refused`, `unfinished` if the reply ran out of room, or `unread` if empty."""

    text: str
    problem: str | None = None
    thought: str = ""


@dataclass(frozen=True)
class Parser:
    """`room` limits a reply's tokens, and `masks` those that a masked model fills in.

    The answer is the reply's first line, unless known answers have several `lines` or the `whole`
    reply is wanted. `marks` occur inside known answers, so they cannot show where one ends.
    """

    room: int
    masks: int = 1
    lines: bool = False
    whole: bool = False
    marks: str = ""
    entities: bool = False  # the answer lists them

    def __post_init__(self) -> None:
        if not (0 < self.room <= MOST_ROOM and self.masks > 0):
            raise ValueError(f"room must be from 1 to {MOST_ROOM}, and masks at least 1")

    @classmethod
    def suiting(cls, answers: Sequence[str], *, whole: bool, room: int | None = None) -> Self:
        # English takes a token for four bytes, and digits take one each.
        needed = 16 + 3 * max(len(answer.encode()) for answer in answers) // 4
        return cls(
            room=room or min(MOST_ROOM, needed + _WORDY_ROOM * whole),
            lines=any("\n" in answer for answer in answers),
            whole=whole,
            marks="".join(sorted(set(_INNER_MARK.findall("\n".join(answers))))),
        )

    @property
    def choices(self) -> tuple[str, ...]:
        return ()

    def spell(self, answer: int | str) -> str:
        return str(answer)

    def stops(self, text: Rendered) -> tuple[str, ...]:
        """What shows that the answer is over. A base model goes on to make up further rows."""
        if self.lines or (self.whole and not text.shown):
            return text.next_row
        closing = text.after[0].strip()
        return ("\n", f"{closing} ") if closing and closing not in self.marks else ("\n",)

    def repeated(self, text: Rendered) -> str:
        """A model whose reply could not be begun for it often begins it alike.

        A single word or sign may be the answer's own.
        """
        lead = text.lead.strip()
        return lead if lead.endswith(":") else f"{lead} " * (" " in lead)

    def read(self, reply: str, text: Rendered) -> str:
        reply = without_thought(reply).lstrip().removeprefix(self.repeated(text))
        answer, _ = before_stop(reply, self.stops(text))
        return answer.strip().removesuffix(text.after[0].strip()).strip()

    def output(self, reply: str, text: Rendered, problem: str | None) -> Output:
        answer, thought = self.read(reply, text), text.fields[-1] * text.thoughts
        return Output(answer, problem or (None if answer else "unread"), thought)


def commonest(outputs: Sequence[Output], weights: Sequence[float] = ()) -> Output:
    """The answer with the most weight. The first output, which is the likeliest, settles a tie."""
    if len(outputs) == 1:
        return outputs[0]
    votes: dict[str, float] = defaultdict(float)
    for output, weight in zip(outputs, weights or [1] * len(outputs), strict=True):
        votes[normal_answer(output.text)] += weight * bool(output.text)
    return max(outputs, key=lambda output: round(votes[normal_answer(output.text)], 9))
