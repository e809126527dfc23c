"""Templates that suit many tasks, by the shape of the rows and the kind of model."""

import re
from collections.abc import Sequence

from bbt.lists import by_turns
from bbt.prompts.filters import BARE, bare
from bbt.prompts.similarity import Inputs
from bbt.prompts.template import Template, literal

# In these, <text> is the row as a sentence, <a> and <b> are a pair's columns, and <_> is the slot.
# Neighbours differ in what they ask about, since a small budget races only the first few.
_TEXT = (
    "<text> This is about <_>.",
    "<text> It was <_>.",
    "[Category: <_>] <text>",
    "<text> All in all, <_>.",
    'This text: "<text>" means <_>.',
    "<text> A truly <_> one.",
    "<_>: <text>",
    "<text> <_>.",
    "<text> I feel <_> about it.",
    "<text>\nTopic: <_>.",
    "<text> More <_> stories here.",
    "<text> I need help with <_>.",
)
_QUESTION = (
    "<text> The answer is a <_>.",
    "Q: <text> A: <_>.",
    "<text> I want to know the <_>.",
    "<text> Answer: the <_>.",
)
_PAIR = (
    "<a|bare>? <_>, <b|lower>",
    "<a|bare>. <_>, I think <b|lower>",
    "<a|bare>. This <_> means <b|lower>",
    "<b|bare>? <_>, <a|lower>",
    "<a|bare>. <_>, <b|lower>",
    "<a|bare>. So it is <_> that <b|lower>",
    "<a|bare>. <b|bare>? <_>.",
    "<a|bare>, <_> <b|lower>",
    "<a>\nQuestion: <b|bare>?\nAnswer: <_>.",
)
# Words that begin a model's reply, so that its next token is the answer.
_PREFILLS = ("The answer is", "The topic is", "The sentiment is", "It is about", "The category is")
_QUESTION_PREFILLS = ("The question asks for a", "I want to know the")
_PAIR_PREFILLS = ("Given the first, the second is", "The two texts are")
# For free text: what stands before the row, and between it and the answer.
_FRAMES = (
    ("Input: ", "\nOutput: "),
    ("", " -> "),
    ("Q: ", "\nA: "),
    ("", "\n"),
    ("", "\nThe answer is "),
    ("", " = "),
)


def frames(columns: Sequence[str], *, masked: bool) -> list[Template]:
    """The first is the default. Without a closing mark, a masked model would predict one."""
    named = "\n".join(f"{name}: {{{name}}}" for name in columns)
    lone, end = f"{{{columns[0]}}}", "{answer}" + "." * masked
    if len(columns) > 1:
        return [Template(f"{named}\n{after.lstrip()}{end}") for _, after in _FRAMES]
    return [Template(f"{before}{lone}{after}{end}") for before, after in _FRAMES]


def bank(given: Template, rows: Inputs, *, masked: bool, writes: bool) -> list[Template]:
    """Best first. A model that cannot fill a mask must see every column before the slot."""
    columns = given.columns
    asks = 2 * sum(row[columns[-1]].endswith(("?", "\uff1f")) for row in rows) > len(rows)
    forms = by_turns(_QUESTION, _TEXT) if asks else list(_TEXT)
    if len(columns) == 2:
        # Two columns may also be a title and a body.
        forms = [*_PAIR[:4], *by_turns(_TEXT[:1], _PAIR[4:]), *_TEXT[1:]]
    cloze = [Template(_spelled(form, columns, rows)) for form in forms]
    cloze = [template for template in cloze if masked or template.ends_in_slot]
    leads = _QUESTION_PREFILLS * asks + _PAIR_PREFILLS * (len(columns) == 2) + _PREFILLS
    if not writes:
        return cloze
    # A chat model would be sent the same for both.
    cloze = [
        one for one in cloze if not one.text.endswith(tuple(f" {x} {{answer}}." for x in leads))
    ]
    return by_turns([given.led_by(lead) for lead in leads], cloze)


def around(phrase: str, columns: tuple[str, ...], rows: Inputs, *, between: bool) -> Template:
    """The phrase leads up to the slot, after the row or between the columns of a pair."""
    start, end = ("<a|bare>. ", ", <b|lower>") if between else ("<text> ", ".")
    start, end = (_spelled(part, columns, rows) for part in (start, end))
    return Template(f"{start}{literal(phrase)} {{answer}}{end}")


def _spelled(form: str, columns: tuple[str, ...], rows: Inputs) -> str:
    def sentence(name: str) -> str:
        ended = 2 * sum(bare(row[name]) != row[name] for row in rows) > len(rows)
        return f"{{{name}}}" if ended else f"{{{name}{BARE}}}."

    text = " ".join(map(sentence, columns))
    if len(columns) > 2:
        text = "".join(f"{name}: {{{name}}}\n" for name in columns)
    names = {"a": columns[0], "b": columns[-1], "_": "answer"}

    def spell(mark: re.Match[str]) -> str:
        return text if mark[1] == "text" else f"{{{names[mark[1]]}{mark[2]}}}"

    return re.sub(r"<(\w+)([^>]*)>", spell, form)
