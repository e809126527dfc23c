"""Finds the answer that a written reply gives."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from bbt.arrays import Floats

# What a model puts around an answer without changing it.
DECORATION = " \t\r\n*_`\"'#>:()[]{}<\u201c\u201d\u2018\u2019\u00ab\u00bb\u300c\u300d\uff1a"
# Letters and digits of the scripts that put spaces between words.
LETTER = "0-9A-Za-z\u00c0-\u1fff"
# A text gives no probabilities. This much doubt keeps the other answers' logarithms finite.
_DOUBT = 1e-3

_AROUND = f"[{re.escape(DECORATION)}]*"
_THOUGHT = re.compile(r".*</think>|\s*<think>.*", re.DOTALL)
_OPENS = re.compile(_AROUND)
_ENDS_LINE = re.compile(f"[{re.escape(DECORATION.replace(chr(10), ''))}.!\u3002]*(\n|\\Z)")
_ENDS_CLAUSE = re.compile(f"{_AROUND}[.,;:!(\u2013\u2014\u3002\uff0c-]")
_ANNOUNCED = re.compile(
    rf"(\b(answer|label|class|category)\b{_AROUND}(is|:)|\bclassified as){_AROUND}\Z", re.IGNORECASE
)
_DENIED = re.compile(
    rf"(\bnot|n't|\bnor|\bneither|\bthan|\bnon)[ -]+(an? )?{_AROUND}\Z", re.IGNORECASE
)


@dataclass(frozen=True)
class Mention:
    answer: int
    start: int
    end: int


def find_answer(reply: str, answers: tuple[str, ...]) -> Mention | None:
    """None when the reply names no answer, or several with nothing to choose between them."""
    thought = _THOUGHT.match(reply)
    begin = thought.end() if thought else 0
    pattern, order = _pattern(answers)
    mentions = [
        Mention(
            answers.index(found[0]) if found[0] in answers else order[(found.lastindex or 1) - 1],
            *found.span(),
        )
        for found in pattern.finditer(reply, begin)
    ]
    if not mentions:
        return None
    first = mentions[0]
    opens = _OPENS.fullmatch(reply, begin, first.start)
    # A model that goes on to make up further examples has answered on its first line.
    if opens and _ENDS_LINE.match(reply, first.end):
        return first
    if announced := [m for m in mentions if _follows(_ANNOUNCED, reply, m)]:
        return announced[-1]
    if opens and _ENDS_CLAUSE.match(reply, first.end):
        return first
    stated = [m for m in mentions if not _follows(_DENIED, reply, m)]
    return stated[0] if len({m.answer for m in stated}) == 1 else None


def without_thought(reply: str) -> str:
    thought = _THOUGHT.match(reply)
    return reply[thought.end() :] if thought else reply


def before_stop(reply: str, stops: tuple[str, ...]) -> tuple[str, bool]:
    """The reply up to the first stop that follows some text, and whether there is one."""
    start = len(reply) - len(reply.lstrip()) + 1
    ends = [at for stop in stops if (at := reply.find(stop, start)) >= 0]
    return reply[: min(ends, default=len(reply))], bool(ends)


def text_scores(reply: str, answers: tuple[str, ...]) -> Floats:
    return np.array(said_scores(reply, answers))


def said_scores(reply: str, answers: tuple[str, ...]) -> list[float]:
    """Log-probabilities of the answers. They are all equal when the reply gives none."""
    scores = [math.log(_DOUBT / len(answers))] * len(answers)
    if mention := find_answer(reply, answers):
        scores[mention.answer] = math.log1p(-_DOUBT)
    return scores


def reply_room(answers: tuple[str, ...]) -> int:
    """Output tokens for the longest answer and a short sentence around it."""
    return 24 + max(len(answer.encode()) for answer in answers) // 2


def names_all(text: str, answers: tuple[str, ...]) -> bool:
    pattern, _ = _pattern(answers)
    return len({found.lastindex for found in pattern.finditer(text)}) == len(answers)


def _follows(words: re.Pattern[str], reply: str, mention: Mention) -> bool:
    return bool(words.search(reply, max(0, mention.start - 40), mention.start))


@lru_cache(maxsize=64)
def _pattern(answers: tuple[str, ...]) -> tuple[re.Pattern[str], list[int]]:
    """One group an answer, and each group's answer. The longest go first, so `12` is not `1`."""
    order = sorted(range(len(answers)), key=lambda i: (-len(answers[i]), answers[i]))
    return re.compile("|".join(_group(answers[i]) for i in order)), order


def _group(answer: str) -> str:
    words = re.split(r"(?<=\w)[\s_-]+(?=\w)", answer)
    body = r"[\s_-]+".join(map(re.escape, words))
    # In any case, the label `A` would be found in "a good film".
    body = f"(?i:{body})" if len(answer) > 1 else body
    before = f"(?<![{LETTER}])" if re.match(f"[{LETTER}]", answer) else ""
    after = f"(?![{LETTER}])" if re.match(f"[{LETTER}]", answer[-1]) else ""
    return f"{before}({body}){after}"
