"""Typographic variants of a template. A model is far more sensitive to them than a reader is."""

import re
from collections.abc import Iterator

from bbt.prompts.filters import BARE, LOWER, split_filters
from bbt.prompts.template import SLOT, Template

_LOOSE_SPACE = re.compile(r" +(?=[.,?!:;)\]])|(?<=[(\[]) +")
_MARK = re.compile(r" ?[.,?!:;]")
_MID_SENTENCE = re.compile(r"([,;]|\b[a-z]+) \Z")
_FINAL_MARK = re.compile(r"\s*[.!]\s*\Z")


def variants(template: Template) -> list[Template]:
    """Those likeliest to help come first. Some may equal the template."""
    return [Template.of(parts) for parts in _variants(template.parts)]


def tidied(template: Template) -> Template:
    """With natural spacing."""
    return Template.of(_spaced(template.parts))


def _spaced(parts: list[str]) -> list[str]:
    return [part if i % 2 else _LOOSE_SPACE.sub("", part) for i, part in enumerate(parts)]


def _variants(parts: list[str]) -> Iterator[list[str]]:
    spaced = _spaced(parts)
    tidy = _fitted_in(spaced)
    yield tidy
    yield from _reordered(spaced)
    yield spaced
    if tidy[-2] == SLOT:
        yield [*tidy[:-1], _FINAL_MARK.sub("", tidy[-1]) if tidy[-1].strip() else "."]
    for case in (str.lower, _capitalised):
        yield [part if i % 2 else case(part) for i, part in enumerate(tidy)]
    yield [part if i % 2 else re.sub(r"\s+", " ", part) for i, part in enumerate(tidy)]


def _fitted_in(parts: list[str]) -> list[str]:
    """A column loses its final mark before the template's own, and its capital in mid-sentence."""
    fitted = list(parts)
    for i in range(1, len(parts), 2):
        name, filters = split_filters(parts[i])
        if name != SLOT and not filters:
            ends, follows = _MARK.match(parts[i + 1]), _MID_SENTENCE.search(parts[i - 1])
            fitted[i] += BARE * bool(ends) + LOWER * bool(follows and i > 1)
    return fitted


def _reordered(parts: list[str]) -> Iterator[list[str]]:
    """With the first and last columns swapped, or a lone column on the slot's other side."""
    first, *others = (i for i in range(1, len(parts), 2) if parts[i] != SLOT)
    if others:
        swapped, last = list(parts), others[-1]
        swapped[first], swapped[last] = parts[last], parts[first]
        # "name: {name}" keeps its name.
        if all(parts[i - 1].endswith(f"{parts[i]}: ") for i in (first, last)):
            for i, j in ((first, last), (last, first)):
                swapped[i - 1] = parts[i - 1].removesuffix(f"{parts[i]}: ") + f"{parts[j]}: "
        yield _fitted_in(swapped)
    elif first == 1:
        lead = re.sub(r"\A[\s.,?!:;]+", "", parts[2])
        yield [lead, SLOT, f"{parts[4].rstrip()} {parts[0]}", parts[1], ""]
    else:
        yield ["", parts[3], f" {parts[0]}", SLOT, parts[2].rstrip(" :") + parts[4]]


def _capitalised(text: str) -> str:
    return re.sub(r"(\A\s*|[.?!]\s+|\n)([a-z])", lambda at: at[1] + at[2].upper(), text)
