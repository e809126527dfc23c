"""Templates, and the text that one gives for a row."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from bbt.errors import InputError
from bbt.prompts.filters import bare, read_field, split_filters

SLOT = "answer"
TEMPLATE_WORD = re.compile(r"\w+|[^\w\s]")
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
# A reply may begin after a line, a sentence, or what clings to the row, such as a closing quote.
_BREAK = re.compile(r"\n|[.?!]['\")]*\s|^\S*")


@dataclass(frozen=True)
class Rendered:
    """One row under one prompt.

    `before` and `after` lie either side of the answer. In both, the template's own text (even
    places) alternates with the row's (odd places), so that a backend can cut the row alone.
    `shown` holds the demonstrations, each with its answer. `expected` is never shown: it holds the
    right answers where their likelihood is asked for.
    """

    instruction: str
    before: tuple[str, ...]
    after: tuple[str, ...] = ("",)
    shown: tuple[tuple["Rendered", str], ...] = ()
    inline: bool = False
    shown_varies: bool = False  # from row to row, so that caching it would be wasted
    expected: tuple[str, ...] = ()
    thoughts: int = 0  # the last fields, which the model wrote

    @property
    def fields(self) -> tuple[str, ...]:
        return self.before[1::2] + self.after[1::2]

    @property
    def row(self) -> tuple[str, ...]:
        """Tells the row from others, under any template."""
        own = self.fields[: len(self.fields) - self.thoughts]
        return tuple(sorted({bare(field).lower() for field in own}))

    @property
    def characters(self) -> int:
        shown = sum(example.characters + len(answer) for example, answer in self.shown)
        own = (self.instruction, *self.before, *self.after, *self.expected)
        return sum(map(len, own)) + shown

    @property
    def lead(self) -> str:
        """The unfinished sentence before the answer: "It was " in "{text} It was {answer}"."""
        return self.before[-1][reply_start(self.before[-1]) :]

    @property
    def next_row(self) -> tuple[str, ...]:
        """How a further row would begin, if the template opens with words of its own."""
        opening = self.before[0].strip().partition("\n")[0]
        return (f"\n{opening}",) if opening else ()

    @property
    def longest_field(self) -> int:
        return max(map(len, self.fields), default=0)

    def cut(self, characters: int) -> "Rendered":
        """Shorten each of the row's fields to at most this length."""

        def shorten(parts: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(part[:characters] if i % 2 else part for i, part in enumerate(parts))

        return replace(self, before=shorten(self.before), after=shorten(self.after))

    def swapped(self, word: str, earlier: int, other: str) -> "Rendered":
        """With `other` where the template's own text has `word`, after `earlier` times of it."""
        halves = [list(self.before), list(self.after)]
        places = (
            (half, i, found)
            for half in halves
            for i in range(0, len(half), 2)
            for found in TEMPLATE_WORD.finditer(half[i])
            if found[0] == word
        )
        for half, i, found in list(places)[earlier : earlier + 1]:
            half[i] = half[i][: found.start()] + other + half[i][found.end() :]
        return replace(self, before=tuple(halves[0]), after=tuple(halves[1]))

    def instructed(self, more: str) -> "Rendered":
        """With a further line of instruction."""
        return replace(self, instruction=f"{self.instruction}\n{more}".strip()) if more else self

    def fewer_shown(self, count: int) -> "Rendered":
        """Keep the last `count` demonstrations."""
        return replace(self, shown=self.shown[len(self.shown) - count :])

    def plain(self) -> tuple[str, str]:
        """The text before and after the answer, for a model without chat roles."""
        opening = f"{self.instruction}\n" if self.instruction else ""
        solved = "".join(f"{example}\n\n" for example in self._solved())
        return opening + solved + "".join(self.before), "".join(self.after)

    def preamble(self) -> str:
        """The instruction and the demonstrations, as one text."""
        return "\n\n".join(filter(None, [self.instruction, *self._solved()]))

    def chat(self, *, prefill: bool = True) -> tuple[list[dict[str, str]], str]:
        """The messages, and the words that begin the reply.

        Without `prefill`, the `lead` ends the question instead.
        """
        system = self.preamble() if self.inline else self.instruction
        messages = [{"role": "system", "content": system}] if system else []
        for example, answer in () if self.inline else self.shown:
            question, lead = example._turn(prefill)
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": lead + answer})
        question, lead = self._turn(prefill)
        return [*messages, {"role": "user", "content": question}], lead

    def _turn(self, prefill: bool) -> tuple[str, str]:
        lead = self.lead if prefill else ""
        return "".join(self.before).removesuffix(lead).rstrip(), lead.lstrip()

    def _solved(self) -> list[str]:
        return ["".join((*text.before, answer, *text.after)) for text, answer in self.shown]


@dataclass(frozen=True)
class Template:
    """Text with `{column}` for inputs and `{answer}` for the slot. `{{` and `}}` are braces.

    Without a slot, the answer follows the text. A column may take filters: `{text|bare|lower}`.
    """

    text: str

    def __post_init__(self) -> None:
        if not self.columns:
            raise InputError(
                f"The template {self.text!r} names no input column. Add one, as in "
                '"{text} It was {answer}."'
            )

    @cached_property
    def _halves(self) -> tuple[list[str], list[str]]:
        parts = _parse(self.text)
        slots = [i for i in range(1, len(parts), 2) if parts[i] == SLOT]
        if len(slots) > 1:
            raise InputError(f"The template {self.text!r} has more than one {{answer}}.")
        if slots:
            return parts[: slots[0]], parts[slots[0] + 1 :]
        if not parts[-1][-1:].isspace():
            parts[-1] += " " if parts[-1] else "\n"
        return parts, [""]

    @property
    def columns(self) -> tuple[str, ...]:
        before, after = self._halves
        return tuple(dict.fromkeys(split_filters(name)[0] for name in before[1::2] + after[1::2]))

    @property
    def parts(self) -> list[str]:
        """Literals and names by turns. The slot is among the names."""
        before, after = self._halves
        return [*before, SLOT, *after]

    @property
    def ends_in_slot(self) -> bool:
        """Whether a model that reads left to right sees every column before it answers."""
        return len(self._halves[1]) == 1

    def led_by(self, words: str) -> "Template":
        """With these words, on a line of their own, in place of the slot's unfinished sentence."""
        *parts, lead = self._halves[0] if self.ends_in_slot else self._without_slot()
        return Template.of([*parts, f"{lead[: reply_start(lead)].rstrip()}\n{words} ", SLOT, "."])

    def with_text(self, place: int, text: str) -> "Template":
        """With this in the place of one of its `parts`."""
        return Template.of([text if i == place else part for i, part in enumerate(self.parts)])

    def unfiltered(self) -> "Template":
        return Template.of([split_filters(p)[0] if i % 2 else p for i, p in enumerate(self.parts)])

    def _without_slot(self) -> list[str]:
        return ["", *(part for name in self.columns for part in (name, "\n"))]

    @classmethod
    def of(cls, parts: Sequence[str]) -> "Template":
        return cls("".join(f"{{{p}}}" if i % 2 else literal(p) for i, p in enumerate(parts)))

    def fill(self, row: Mapping[str, str], instruction: str = "") -> Rendered:
        before, after = (
            tuple(read_field(part, row) if i % 2 else part for i, part in enumerate(half))
            for half in self._halves
        )
        return Rendered(instruction, before, after)


def reply_start(lead: str) -> int:
    return max(found.end() for found in _BREAK.finditer(lead))


def literal(text: str) -> str:
    """Text as a template must spell it."""
    return text.replace("{", "{{").replace("}", "}}")


def _parse(text: str) -> list[str]:
    """Split into literals and names, by turns.

    `str.format` would read the `.`, `:` and `[` of a column's name as syntax.
    """
    parts, done = [""], 0
    for found in _BRACES.finditer(text):
        parts[-1] += text[done : found.start()]
        done = found.end()
        if found[1]:
            parts += [found[1], ""]
        elif found[0] in ("{{", "}}"):
            parts[-1] += found[0][0]
        else:
            raise InputError(
                f"The template has a stray {found[0]!r} at character {found.start() + 1}. "
                "Write {column} for an input, and {{ or }} for a brace."
            )
    parts[-1] += text[done:]
    return parts
