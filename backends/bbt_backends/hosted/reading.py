"""From the few candidates that a service lists to a log-probability for every answer."""

import math
import re
from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from os.path import commonprefix

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.listing import Listed
from bbt.prompts.reply import DECORATION, LETTER, find_answer, said_scores
from bbt_backends.hosted.replies import Step

_LEAST = 1e-9
# The share that goes to the answers which a reply began to spell and then left.
_NEAR_MISS = 0.1
# Some servers show a token's leading space as its vocabulary spells it.
_SPACES = str.maketrans("\u2581\u0120\u010a", "  \n")
_SEPARATORS = re.compile(r"(?<=\w)[ _-]+")
_CONTINUES = re.compile(f"[{LETTER}]")
# These begin some answers, but are far more often words of their own.
_SMALL_WORDS = re.compile(
    rb"[a-z]|a[mnst]|b[ey]|[dgnst]o|[hmw]e|i[fnst]|my|o[fnr]|u[ps]"
    rb"|the|for|and|not|you|can|her|his|are|was"
)


def read_scores(text: str, steps: list[Step], answers: tuple[str, ...]) -> Floats:
    return np.array(answer_scores(text, steps, answers))


def answer_scores(text: str, steps: list[Step], answers: tuple[str, ...]) -> list[float]:
    """Read at the answer's position. The scores are all equal when the reply shows no answer."""
    tokens = [token.translate(_SPACES) for token, _ in steps]
    ends = list(accumulate(len(_bytes(token)) for token in tokens))
    written = _whole("".join(tokens))
    mention, said = find_answer(written, answers), find_answer(text, answers)
    if said and (not mention or mention.answer != said.answer):
        return said_scores(text, answers)  # the log-probabilities end before the answer
    if mention:
        offset = len(_bytes(written[: mention.start]))
        start = next(i for i, end in enumerate(ends) if end > offset)
    else:
        start = _first_word(steps)
    spelling = _spelling(answers)
    seen, bounds = _follow(steps[start:], spelling, mention.answer if mention else None)
    if mention and not seen[mention.answer]:
        return said_scores(written, answers)
    if not any(seen):
        return [math.log(max(_LEAST, min(bounds)))] * len(answers)
    # An answer that was not listed is less likely than any that was.
    least = min(filter(None, seen))
    pairs = zip(seen, bounds, strict=True)
    return [math.log(own or min(max(bound, _LEAST), least) / 2) for own, bound in pairs]


def first_list(steps: list[Step]) -> Listed:
    """The tokens listed where the reply's first word begins, after any thought."""
    ends = (i + 1 for i, (token, _) in enumerate(steps) if "</think>" in token)
    steps = steps[max(ends, default=0) :]
    listed = steps[_first_word(steps)][1] if steps else []
    # A part of a character must become text that a file can hold.
    return [
        (_bytes(token.translate(_SPACES)).decode(errors="backslashreplace"), logprob)
        for token, logprob in listed
    ]


def echo_scores(echoed: list[list[tuple[str, float | None]]]) -> list[float]:
    """From one echoed prompt an answer. Raises `ValueError` if an answer's token has no score."""
    spelled = [[token for token, _ in tokens] for tokens in echoed]
    shared = len(commonprefix([tokens[:-1] for tokens in spelled]))  # noqa: RUF071
    values = [[value for _, value in tokens[shared:]] for tokens in echoed]
    if not shared or any(None in answer for answer in values):
        raise ValueError("its prompts were not scored")
    begun = [sum(value or 0.0 for value in answer) for answer in values]
    scores = begun.copy()
    for i, short in enumerate(spelled):
        # "1" also begins "12", and must not claim it.
        longer = [j for j, other in enumerate(spelled) if j != i and other[: len(short)] == short]
        scores[i] += math.log(max(1 - sum(math.exp(begun[j] - begun[i]) for j in longer), _LEAST))
    return scores


def telling_length(answers: tuple[str, ...]) -> int:
    """The bytes, and so the most tokens, that tell every answer from the others."""
    folded = sorted(set(map(_fold, answers)))
    pairs = zip(folded, folded[1:], strict=False)  # noqa: RUF007
    return 1 + max((len(commonprefix(pair)) for pair in pairs), default=0)  # noqa: RUF071


class _Spelling:
    """For any start of a reply: the answers that it spells whole, and those that it only begins."""

    def __init__(self, answers: tuple[str, ...]) -> None:
        self.answers = answers
        self._whole: dict[bytes, list[int]] = defaultdict(list)
        self._begun: dict[bytes, list[int]] = defaultdict(list)
        for i, folded in enumerate(map(_fold, answers)):
            self._whole[folded].append(i)
            for length in range(1, len(folded)):
                self._begun[folded[:length]].append(i)
        self.match = lru_cache(maxsize=1 << 14)(self._match)

    def _match(self, text: str) -> tuple[list[int], list[int], bool]:
        """Also whether the text is long enough to stand for what it begins."""
        text = text.translate(_SPACES)
        folded = _fold(text)
        whole, begun = self._whole.get(folded, []), self._begun.get(folded, [])
        if not whole and not begun:
            text = text.rstrip(f"{DECORATION}.,;!\u3002")
            whole = self._whole.get(_fold(text), [])
        bare = text.strip(DECORATION)
        exact = [i for i in whole if self.answers[i] == bare]
        if not exact and len(bare) == 1 and bare.isalpha():
            whole = []  # "a" is not the label A
        return exact or whole, begun, not _SMALL_WORDS.fullmatch(folded)


_spelling = lru_cache(maxsize=16)(_Spelling)


def _follow(
    steps: list[Step], spelling: _Spelling, said: int | None
) -> tuple[list[float], list[float]]:
    """Each answer's listed probability, and the bound on it if none is listed.

    Where the written token begins several answers, the next position shares its probability out.
    A token that was not written is shared evenly, since its next position is not known.
    """
    seen, bounds = [0.0] * len(spelling.answers), [0.0] * len(spelling.answers)
    start, mass = "", 1.0
    alive, ended, near = list(range(len(seen))), list[int](), list[int]()
    for depth, (written, listed) in enumerate(steps, 1):
        chances = [math.exp(logprob) for _, logprob in listed]
        bound = mass * min([max(0.0, 1 - sum(chances)) / len(alive), *chances])
        for answer in alive:
            bounds[answer] = bound
        onward = 0.0
        for (token, _), chance in zip(listed, chances, strict=True):
            whole, begun, telling = spelling.match(start + token)
            if token == written and begun and len(whole + begun) > 1 and depth < len(steps):
                onward += chance
                continue
            owners = whole or (begun if telling or (token == written and said in begun) else [])
            if not owners and not _CONTINUES.match(token):
                owners = ended
            if not owners and token == written:
                owners, chance = near, chance * _NEAR_MISS
            for owner in owners:
                seen[owner] += mass * chance / len(owners)
        if not onward:
            break
        start, mass = start + written, mass * onward
        ended, begun, telling = spelling.match(start)
        alive, near = ended + begun, begun if telling else []
    return seen, bounds


def _first_word(steps: list[Step]) -> int:
    tokens = (token.translate(_SPACES) for token, _ in steps)
    return next((i for i, token in enumerate(tokens) if token.strip(DECORATION)), 0)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _whole(text: str) -> str:
    """Join the parts of characters that tokens split."""
    return _bytes(text).decode("utf-8", "surrogateescape")


def _fold(text: str) -> bytes:
    return _bytes(_SEPARATORS.sub(" ", _whole(text).lstrip(DECORATION)).lower())
