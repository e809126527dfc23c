"""Soft prompts, and populations of them in a random subspace."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bbt.arrays import Floats

SLOT_POSITIONS, MOST_WORDS = 3, 32


@dataclass(frozen=True)
class Placement:
    """Where soft vectors sit.

    `tokens` are put into the input after its first `after` tokens, and each has a vector. So has
    each of `words` in the template's own text: a word, and how often it has occurred before. With
    `at_slot`, three more vectors go to the answer's slot and its neighbours.
    """

    tokens: tuple[int, ...]
    after: int = 0
    at_slot: bool = False
    words: tuple[tuple[str, int], ...] = ()

    @property
    def positions(self) -> int:
        return len(self.tokens) + len(self.words) + SLOT_POSITIONS * self.at_slot

    @property
    def is_prefix(self) -> bool:
        return not (self.at_slot or self.words)


@dataclass(frozen=True, eq=False)
class SoftPrompt:
    """`offsets[layer, position]` is added to the token embeddings (layer 0) or a layer's input."""

    placement: Placement
    offsets: Floats  # (layers, positions, width), float32

    @classmethod
    def blank(cls, placement: Placement, width: int) -> "SoftPrompt":
        """The placement's tokens as they are."""
        return cls(placement, np.zeros((1, placement.positions, width), np.float32))

    def on_words(self, words: tuple[tuple[str, int], ...]) -> "SoftPrompt":
        """With vectors for these words of the template. New ones get zeros."""
        first, had = len(self.placement.tokens), self.placement.words
        places = [first + had.index(word) if word in had else -1 for word in words]
        places = [*range(first), *places, *range(first + len(had), self.placement.positions)]
        spare = np.pad(self.offsets, ((0, 0), (0, 1), (0, 0)))
        return SoftPrompt(replace(self.placement, words=words), spare[:, places])

    def grown(self, layers: int, *, at_slot: bool = False) -> "SoftPrompt":
        """The same prompt with room, filled with zeros, for more layers or the slot."""
        placement = replace(self.placement, at_slot=at_slot or self.placement.at_slot)
        had_layers, had_positions, _ = self.offsets.shape
        room = (0, max(0, layers - had_layers)), (0, placement.positions - had_positions), (0, 0)
        return SoftPrompt(placement, np.pad(self.offsets, room))


@dataclass(frozen=True)
class Subspace:
    """The matrix A of p = p0 + Az (Sun et al. 2022), given by its seed.

    It moves the first `positions` vectors of `len(scales)` layers from `first_layer` on. When z is
    standard normal, the entries of Az in each layer have that layer's scale as their deviation.
    """

    seed: int
    dimension: int
    positions: int
    width: int
    scales: tuple[float, ...]
    first_layer: int = 0

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.first_layer + len(self.scales))

    @property
    def size(self) -> int:
        """The entries of A."""
        return self.dimension * len(self.scales) * self.positions * self.width

    @property
    def check(self) -> int:
        """Differs between versions of NumPy that would draw another A from the seed."""
        return zlib.crc32(
            np.random.default_rng(self.seed).standard_normal(16, np.float32).tobytes()
        )

    @cached_property
    def _matrix(self) -> Floats:
        shape = (self.dimension, len(self.scales), self.positions * self.width)
        matrix = np.random.default_rng(self.seed).standard_normal(shape, dtype=np.float32)
        matrix *= np.array(self.scales, np.float32)[:, None] / np.float32(self.dimension**0.5)
        return matrix.reshape(self.dimension, -1)

    def project(self, points: Floats) -> Floats:
        """(count, dimension) -> (count, layers, positions, width)."""
        flat = points.astype(np.float32) @ self._matrix
        return flat.reshape(len(points), len(self.scales), self.positions, self.width)


@dataclass(frozen=True, eq=False)
class Population:
    """Soft prompts `base + A z`, one for each z in `points`; with no subspace, `base` alone."""

    base: SoftPrompt
    subspace: Subspace | None = None
    points: Floats | None = None

    def __len__(self) -> int:
        return 1 if self.points is None else len(self.points)

    def layers(self, members: slice = slice(None)) -> list[Floats]:
        """Offsets by layer, each (members, positions, width).

        A layer on which all members agree has one entry, so that a backend can share its work.
        """
        layers = [offsets[None] for offsets in self.base.offsets]
        if self.subspace is not None and self.points is not None:
            moves = self.subspace.project(self.points[members])
            for i, layer in enumerate(self.subspace.layers):
                layers[layer] = layers[layer].repeat(len(moves), axis=0)
                layers[layer][:, : self.subspace.positions] += moves[:, i]
        return layers

    def member(self, index: int) -> SoftPrompt:
        return replace(self.base, offsets=np.concatenate(self.layers(slice(index, index + 1))))
