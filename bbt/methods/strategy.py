"""CMA-ES from the `cma` package, seeded, silent and checkpointed."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from bbt.arrays import Floats
from bbt.errors import ServiceError
from bbt.methods.base import Search
from bbt.service.protocol import Capability

SOFT_NEEDS = frozenset({Capability.CHOSEN_TOKENS, Capability.SOFT_INPUT})

# cma warns of absent plotting and of flat generations, neither of which matters here.
_quiet = partial(warnings.catch_warnings, action="ignore")
SOFT_LIBRARIES = ("scipy.optimize", "cma")


class Strategy:
    """Starts at zero and never stops by itself, so a flat generation does not end a search."""

    def __init__(
        self,
        search: Search,
        rng: np.random.Generator,
        *,
        name: str,
        dimension: int,
        population: int,
        sigma: float,
        steered: bool = False,
    ) -> None:
        with _quiet():
            import cma

        self._search, self._name = search, name
        self._generation = 0
        own = rng.spawn(1)[0]
        options: dict[str, Any] = {
            "popsize": population,
            "randn": lambda *shape: own.standard_normal(shape),
            # NaN leaves NumPy's global generator unseeded, and -10 reads and writes no files.
            "seed": np.nan,
            "verbose": -10,
        }
        if steered:
            # The default in many dimensions spends two members on the mean's last move.
            options["AdaptSigma"] = cma.sigma_adaptation.CMAAdaptSigmaCSA
        with _quiet():
            self._cma = cma.CMAEvolutionStrategy(np.zeros(dimension), sigma, options)

    def ask(self) -> Floats:
        """(population, dimension)."""
        self._generation += 1
        with _quiet():
            points = np.array(self._cma.ask())
        return self._search.checkpoint(f"{self._name}/{self._generation}", points)

    def tell(self, points: Floats, losses: Floats) -> None:
        if not np.isfinite(losses).all():
            raise ServiceError(f"The loss is NaN in generation {self._generation} of the search.")
        with _quiet():
            self._cma.tell(list(points), losses.tolist())

    def move(self, mean: Floats) -> None:
        """Draw the next generation around this point."""
        self._cma.mean = mean.copy()
