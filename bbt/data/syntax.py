"""Dependency paths in English sentences, from spaCy."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from bbt.extras import install_command

Stretch = tuple[int, int]
_MODEL = "en_core_web_sm"
# A path's words need these of their children to make a sentence.
_HELPERS = {"aux", "auxpass", "det", "case", "neg", "prt"}


def parser_lacking() -> str:
    """What to install, or nothing if sentences can be parsed."""
    steps = {"spacy": install_command("syntax"), _MODEL: f"python -m spacy download {_MODEL}"}
    return " && ".join(step for module, step in steps.items() if not find_spec(module))


def path_words(sentences: Sequence[tuple[str, Sequence[Stretch]]]) -> Iterator[list[Stretch]]:
    """For each sentence, the words that link its stretches. Empty if nothing does."""
    import spacy

    language = spacy.load(_MODEL, enable=["tok2vec", "parser"])
    parsed = language.pipe(sentence for sentence, _ in sentences)
    for document, (_, stretches) in zip(parsed, sentences, strict=True):
        spans = [document.char_span(*own, alignment_mode="expand") for own in stretches]
        ends = {word for span in spans for word in span or ()}
        path = _path([span.root for span in spans if span]) - ends
        helpers = {child for word in path for child in word.children if child.dep_ in _HELPERS}
        yield sorted((word.idx, word.idx + len(word)) for word in (path | helpers) - ends)


def _path(words: list[Any]) -> set[Any]:
    """Up to their lowest common head."""
    lines = [[word, *word.ancestors] for word in words]
    shared = [word for word in lines[0] if all(word in line for line in lines)]
    if not shared:
        return set()
    return {word for line in lines for word in line if word not in shared[1:]}
