"""Divides rows between training, selection and the verdict."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from bbt.arrays import Ints
from bbt.data.examples import Examples
from bbt.errors import InputError
from bbt.prompts.verbalizer import Label
from bbt.storage import Record
from bbt.text import fold

_DEFAULT_HOLDOUT = 1 / 3
_SELECTION_SHARE = 1 / 3


class Split(Record):
    """Row numbers, ordered so that the first n of a part are a fair sample of it."""

    train: tuple[int, ...]
    selection: tuple[int, ...]
    holdout: tuple[int, ...]


def text_keys(examples: Examples) -> list[tuple[str, ...]]:
    return [tuple(fold(text) for text in row.values()) for row in examples.rows]


def link(*keys: Sequence[Hashable]) -> list[list[int]]:
    """Group rows that agree on any one key, directly or through other rows. None links nothing."""
    parents = list(range(len(keys[0])))

    def root(i: int) -> int:
        while parents[i] != i:
            parents[i] = parents[parents[i]]
            i = parents[i]
        return i

    for column in keys:
        first: dict[Hashable, int] = {}
        for i, key in enumerate(column):
            if key is not None:
                parents[root(i)] = root(first.setdefault(key, i))
    groups = defaultdict(list)
    for i in range(len(parents)):
        groups[root(i)].append(i)
    return list(groups.values())


def split_rows(
    targets: Ints,
    groups: Sequence[list[int]],
    labels: Sequence[Label],
    rng: np.random.Generator,
    *,
    holdout: float | None,
    shots: int | None,
) -> Split:
    """Split by class, never parting a group. `holdout=None` holds out up to a third.

    Without `labels`, the answers are free text and all rows are of one class.
    """
    counts = np.bincount(targets[[i for own in groups for i in own]], minlength=len(labels) or 1)
    if not labels and counts[0] < 2:
        raise InputError("The data needs at least two rows to learn from.")
    for label, count in zip(labels, counts, strict=False):
        if count < 2:
            raise InputError(
                f"The class {label!r} has {'one row' if count else 'no rows'} to learn from, and "
                "needs at least two. Add rows, or merge it with another class. If the answers are "
                "free text, add --task generate."
            )
    # As lists, since NumPy's calls would take most of a large file's time.
    wanted, sizes, own = (
        a.tolist() for a in (_quotas(counts, labels, holdout, shots).T, counts, targets)
    )
    have = [[0, 0, 0] for _ in sizes]
    parts: list[list[int]] = [[], [], []]
    for g in rng.permutation(len(groups)).tolist():
        classes = [own[i] for i in groups[g]]
        rarest = min(classes, key=sizes.__getitem__)
        # Training, then selection, must first get a row of each class. Then the emptiest fills.
        filled = [
            n / most if most else np.inf
            for n, most in zip(have[rarest], wanted[rarest], strict=True)
        ]
        part = filled.index(min(filled)) if all(have[c][0] for c in classes) else 0
        parts[part] += groups[g]
        for label in classes:
            have[label][part] += 1
    if not parts[1]:
        raise InputError(
            "No rows are left for selection once duplicates and groups are kept together. "
            "Add more distinct rows."
        )
    train, selection = (_stratify(part, own, rng, shots) for part in parts[:2])
    # The verdict stands for the data as it is, so rare classes get no head start there.
    return Split(train=train, selection=selection, holdout=rng.permutation(parts[2]).tolist())


def _quotas(
    counts: Ints, labels: Sequence[Label], holdout: float | None, shots: int | None
) -> Ints:
    """(training, selection, held out) by class."""
    share = _DEFAULT_HOLDOUT if holdout is None else holdout
    held = np.minimum(np.round(counts * share).astype(int), counts - 2)
    if shots and holdout is None:
        held = np.clip(counts - 2 * shots, 0, held)
    rest = counts - held
    if not shots:
        selection = np.maximum(1, np.round(rest * _SELECTION_SHARE).astype(int))
        return np.stack([rest - selection, selection, held])
    if (fewest := int(rest.min())) < 2 * shots:
        each, owner = (
            (" of each class", repr(labels[int(rest.argmin())])) if labels else ("", "the data")
        )
        raise InputError(
            f"--shots {shots} needs {2 * shots} rows{each} that are not held out, and "
            f"{owner} has {fewest}. Use --shots {fewest // 2} or fewer."
        )
    return np.stack([rest - rest // 2, rest // 2, held])


def _stratify(
    rows: list[int], targets: list[int], rng: np.random.Generator, most: int | None
) -> tuple[int, ...]:
    """One row of each class, then the classes interleaved in their proportions."""
    by_class = defaultdict(list)
    for i in rng.permutation(rows).tolist():
        by_class[targets[i]].append(i)
    ranked = [
        (rank / len(kept), target, i)
        for target, members in by_class.items()
        for kept in [members[:most]]
        for rank, i in enumerate(kept)
    ]
    return tuple(i for *_, i in sorted(ranked))
