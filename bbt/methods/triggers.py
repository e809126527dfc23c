"""`triggers`: single words, put into the template because they help and not for their sense.

AutoPrompt (Shin et al. 2020, arXiv:2010.15980) ranks its candidates by a gradient. These come from
the model's own lists and from the rows.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from bbt.data.examples import Examples
from bbt.lists import by_turns
from bbt.methods.base import Search
from bbt.methods.climbing import Climbing
from bbt.methods.gaps import gap, likely_words
from bbt.methods.rewording import padded
from bbt.prompts.prompt import Prompt
from bbt.prompts.rewriter import terms_of
from bbt.prompts.template import SLOT, Template, reply_start
from bbt.storage import split_commas

_LONGEST_WORD, _GAP_ROWS, _ROW_WORDS = 15, 2, 300


@dataclass(frozen=True)
class _Trigger:
    """Words that go into the template's text before the slot, at this character."""

    at: int
    words: tuple[str, ...] = ()

    def text(self, own: str) -> str:
        before, after = own[: self.at], own[self.at :]
        return (
            f"{before}{' ' * bool(before[-1:].strip() or not before)}{' '.join(self.words)} {after}"
        )


class Triggers(Climbing):
    length: int = Field(4, ge=1, le=20)
    words: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = ()

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        longest = max((_LONGEST_WORD, *(len(word.encode()) for word in self.words)))
        return replace(prompt, template=padded(prompt.template, self.length * (longest + 1)))

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        template, train = prompt.template, search.train
        place = 2 * template.parts[1::2].index(SLOT)
        own, made = template.parts[place], dict[Template, _Trigger]()
        # Right before the slot, or before the sentence that leads up to it.
        lead = len(own) - len(own[reply_start(own) :].lstrip())
        starts = [_Trigger(at) for at in dict.fromkeys((len(own), lead))]
        # A trigger that is an answer would favour it.
        answers = {prompt.reader.spell(train.answer(i)).casefold() for i in range(len(train))}
        common = Counter(term for row in train.rows for term in terms_of(row) if term.isalpha())

        def with_trigger(trigger: _Trigger) -> Template:
            made[new := template.with_text(place, trigger.text(own))] = trigger
            return new

        def tried(trigger: _Trigger, at: int, replaced: int) -> Iterator[Template]:
            def putting(word: str) -> _Trigger:
                words = (*trigger.words[:at], word, *trigger.words[at + replaced :])
                return replace(trigger, words=words)

            marked = template.with_text(place, text := putting("\0").text(own))
            span = text.index("\0"), text.index("\0") + 1
            gaps = [gap(marked, row, place, span, search) for row in train.rows[:_GAP_ROWS]]
            drawn = rng.permutation([term for term, _ in common.most_common(_ROW_WORDS)]).tolist()
            found = by_turns(likely_words(search, gaps), drawn)
            fit = (
                w for w in found if w.casefold() not in answers and len(w.encode()) <= _LONGEST_WORD
            )
            return (with_trigger(putting(word)) for word in (*self.words, *fit))

        def changes(leader: Prompt) -> Iterator[Prompt]:
            if now := made.get(leader.template):
                count = len(now.words)
                ways = [tried(now, int(rng.integers(count + 1)), 0)] if count < self.length else []
                ways.append(tried(now, int(rng.integers(count)), 1))
            else:
                ways = [tried(start, 0, 0) for start in starts]
            return (replace(leader, template=one) for one in by_turns(*ways))

        return self.climb(prompt, search, changes)
