"""Which of a template's own words get soft vectors."""

import re
from collections import Counter

from bbt.errors import InputError
from bbt.prompts.soft import MOST_WORDS
from bbt.prompts.template import TEMPLATE_WORD, Template

_SLOT = re.compile(r"(?P<joined>(?<=[\w}]))?\{\*(?P<word>\w*)\}(?P<followed>(?=\w|\{[^*]))?")
_PLAIN_WORD, _MARK = "the", "\0"


def find_slots(given: str, template: Template) -> tuple[Template, tuple[tuple[str, int], ...]]:
    """`given` is `all`, or a template with `{*}` or `{*word}` for each slot."""
    marked = template if given == "all" else Template(_SLOT.sub(_spelled, given))
    if {*marked.columns} != {*template.columns}:
        raise InputError(
            f"slots must be all, or a template with {{*}} and the run's columns: "
            f"{', '.join(template.columns)}."
        )
    seen, slots, before = Counter[str](), [], ""
    for word in (word for part in marked.parts[::2] for word in TEMPLATE_WORD.findall(part)):
        slots += [(word, seen[word])] * (given == "all" or before == _MARK)
        seen[before := word] += 1
    if not slots or (len(slots) > MOST_WORDS and given != "all"):
        raise InputError(f"slots needs a template with 1 to {MOST_WORDS} words of its own to tune.")
    return Template(marked.text.replace(_MARK, "")), tuple(slots[-MOST_WORDS:])


def _spelled(slot: re.Match[str]) -> str:
    before, after = (" " * (slot[name] is not None) for name in ("joined", "followed"))
    return f"{before}{_MARK}{slot['word'] or _PLAIN_WORD}{after}"
