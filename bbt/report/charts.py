"""Where things go in the report's charts. The page's template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_TICKS = 4


@dataclass(frozen=True)
class Axis:
    """Maps values to the page, with round numbers at both ends."""

    ticks: tuple[float, ...]
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float) -> "Axis":
        low, high = min(values), max(values)
        rough = (round(high - low, 9) or abs(high) / 10 or 1) / _TICKS
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * size for size in (1, 2, 2.5, 5, 10) if power * size >= rough)
        first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
        return cls(
            tuple(round(step * i, 12) for i in range(first, max(last, first + 1) + 1)), start, end
        )

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


def brief(number: float) -> str:
    """As in 12k or 1.5M."""
    size, mark = next(((s, m) for s, m in ((1e6, "M"), (1e3, "k")) if abs(number) >= s), (1, ""))
    return f"{number / size:.3g}{mark}"
