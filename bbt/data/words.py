"""The words that first stand for a table's labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from bbt.data.cells import cell_text
from bbt.errors import InputError
from bbt.prompts.verbalizer import Label, Verbalizer
from bbt.text import fold


def choose_words(
    labels: tuple[Label, ...], names: Sequence[str], given: Mapping[Any, Sequence[str] | str]
) -> Verbalizer:
    """Words that the user gives count as written. Labels' own names count in any case.

    `names` are those that a dataset has for its numbered classes.
    """
    named: dict[object, str] = dict(enumerate(names))
    words: dict[str, tuple[str, ...]] = {
        fold(cell_text(label)): (named.get(label) or cell_text(label),) for label in labels
    }
    for label, own in given.items():
        if fold(cell_text(label)) not in words:
            raise InputError(
                f"--label-words names {label!r}, which is not a label. The labels are "
                f"{', '.join(map(repr, labels[:20]))}."
            )
        stripped = [word.strip() for word in ([own] if isinstance(own, str) else own)]
        if not stripped or not all(stripped):
            raise InputError(f"--label-words gives {label!r} no word, or an empty one.")
        words[fold(cell_text(label))] = tuple(dict.fromkeys(stripped))
    verbalizer = Verbalizer(labels=labels, words=tuple(words.values()), any_case=not given)
    if twice := [word for word in verbalizer.answers if verbalizer.answers.count(word) > 1]:
        raise InputError(f"--label-words makes {twice[0]!r} stand for two labels.")
    return verbalizer
