"""Related English words from WordNet's database files, in the format of wndb(5WN)."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from bbt.lists import by_turns

INSTALLING = (
    "Install Debian's wordnet-base, or set WNSEARCHDIR to the folder of WordNet's index.noun."
)
_PARTS = {"n": "noun", "v": "verb", "a": "adj", "s": "adj"}
# Similar to, see also, narrower, an instance, derived from one root, and a term of its topic.
_RELATIONS = ("&", "^", "~", "~i", "+", "-c")
# Later senses are rare, and their synonyms would mislead.
_SENSES = 3
_ENDINGS = {"noun": ("s",), "verb": ("ed", "ing", "s"), "adj": ()}


@dataclass(frozen=True)
class _Synset:
    words: list[str]
    related: list[tuple[str, int]]


class _Part:
    """The files of one part of speech."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    @cached_property
    def _index(self) -> dict[str, str]:
        lines = (self._folder / f"index.{self._name}").read_text("latin-1").splitlines()
        return dict(line.split(" ", 1) for line in lines)

    @cached_property
    def _irregular(self) -> dict[str, str]:
        lines = (self._folder / f"{self._name}.exc").read_text("latin-1").splitlines()
        return {line.split()[0]: line.split()[1] for line in lines}

    def senses(self, word: str) -> Iterator[tuple[_Synset, str]]:
        """The commonest, each with the ending that the word has."""
        for base, ending in self._bases(word.lower().replace(" ", "_")):
            if base and (fields := self._index.get(base, "").split()):
                offsets = fields[-int(fields[1]) :][:_SENSES]
                yield from ((self.synset(int(offset)), ending) for offset in offsets)
                return

    def synset(self, offset: int) -> _Synset:
        with (self._folder / f"data.{self._name}").open("rb") as file:
            file.seek(offset)
            fields = file.readline().decode("latin-1").split()
        end = 4 + 2 * int(fields[3], 16)
        words = [word.partition("(")[0].replace("_", " ") for word in fields[4:end:2]]
        pointers = (fields[end + 1 + 4 * i :][:3] for i in range(int(fields[end])))
        related = [
            (to, int(at)) for kind, at, to in pointers if kind in _RELATIONS and to in _PARTS
        ]
        return _Synset(words, related)

    def inflected(self, base: str, ending: str) -> str:
        head, *rest = base.split(" ")
        if not ending or (rest and self._name == "noun"):
            return base + ending
        forms = (form for form, root in self._irregular.items() if root == head)
        own = next((form for form in forms if self._ending(form) == ending), None)
        return " ".join([own or _regular(head, ending), *rest])

    def _bases(self, word: str) -> Iterator[tuple[str, str]]:
        if word in self._irregular and self._name != "adj":
            yield self._irregular[word], self._ending(word)
        yield word, ""
        for ending in _ENDINGS[self._name]:
            stem = word.removesuffix(ending)
            stems = (f"{stem}e", stem, stem[:-1], re.sub("ie?$", "y", stem))
            yield from ((one, ending) for one in stems if _regular(one, ending) == word)

    def _ending(self, form: str) -> str:
        endings = _ENDINGS[self._name]
        return next((ending for ending in endings if form.endswith(ending)), endings[0])


class WordNet:
    def __init__(self, folder: Path) -> None:
        self._parts = {name: _Part(folder, name) for name in dict.fromkeys(_PARTS.values())}

    def synonyms(self, word: str) -> list[str]:
        """In the word's own form, as `made` is for `produced`."""
        found = by_turns(
            *(
                [part.inflected(other, ending) for other in sense.words]
                for part in self._parts.values()
                for sense, ending in part.senses(word)
            )
        )
        return [other for other in dict.fromkeys(found) if other.lower() != word.lower()]

    def related(self, word: str, count: int) -> list[str]:
        """Synonyms, then words one relation away, then two."""
        ring = [sense for part in self._parts.values() for sense, _ in part.senses(word)]
        found = dict.fromkeys(by_turns(*(sense.words for sense in ring)))
        for _ in range(2):
            places = by_turns(*(sense.related for sense in ring))[:count]
            ring = [self._parts[_PARTS[part]].synset(at) for part, at in places]
            found |= dict.fromkeys(by_turns(*(sense.words for sense in ring)))
        return list(found)[:count]


def find_wordnet() -> WordNet | None:
    folder = Path(os.environ.get("WNSEARCHDIR") or "/usr/share/wordnet")
    return _opened(folder) if (folder / "index.noun").exists() else None


_opened = cache(WordNet)


def _regular(base: str, ending: str) -> str:
    if ending != "ing" and re.search("[^aeiou]y$", base):
        return base[:-1] + ("ies" if ending == "s" else "ied")
    if ending == "s":
        return base + ("es" if re.search("(s|x|z|ch|sh)$", base) else "s")
    return re.sub("e$" if ending == "ed" else "(?<!e)e$", "", base) + ending
