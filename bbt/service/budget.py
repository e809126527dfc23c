"""What is spent, and how much may be."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field, NonNegativeFloat

from bbt.storage import Record

# The model whose prompt is optimized, another that writes candidates, and one that marks replies.
Role = Literal["model", "proposer", "judge"]


@dataclass(frozen=True)
class Usage:
    """`cached_tokens` and `written_tokens` are the parts of the input that a cache gave or took."""

    queries: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    written_tokens: int = 0
    cost_usd: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(
            *(a - b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def times(self, factor: float) -> "Usage":
        *counts, cost = vars(self).values()
        # Rounding first keeps 7 * (1 / 7) from becoming 2.
        whole = [math.ceil(round(count * factor, 6)) for count in counts]
        return replace(Usage(*whole), cost_usd=cost * factor)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Price(Record):
    """Dollars a million tokens. Input that a cache gave or took may have a price of its own."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached: NonNegativeFloat
    written: NonNegativeFloat

    @classmethod
    def flat(cls, input: float, output: float) -> "Price":
        return cls(input=input, output=output, cached=input, written=input)

    def cost_usd(self, usage: Usage) -> float:
        plain = usage.input_tokens - usage.cached_tokens - usage.written_tokens
        return (
            plain * self.input
            + usage.cached_tokens * self.cached
            + usage.written_tokens * self.written
            + usage.output_tokens * self.output
        ) / 1e6


class Caps(Record):
    """Hard limits on a whole run, and the price of each model in it. None is unknown, not free."""

    max_queries: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    prices: dict[Role, Price | None] = Field(default_factory=dict)

    @property
    def knows_cost(self) -> bool:
        return bool(self.prices) and all(self.prices.values())

    def priced(self, role: Role, usage: Usage) -> Usage:
        price = self.prices.get(role)
        return replace(usage, cost_usd=price.cost_usd(usage)) if price else usage

    def passed(self, usage: Usage) -> dict[str, float]:
        """The options whose cap this usage would pass, each with the value that it needs."""
        limits = {
            "--max-queries": (usage.queries, self.max_queries),
            "--max-tokens": (usage.tokens, self.max_tokens),
            "--max-cost": (usage.cost_usd, self.max_cost),
        }
        return {
            option: used for option, (used, cap) in limits.items() if cap is not None and used > cap
        }

    def within(self, usage: Usage, allowance: Usage) -> bool:
        """Dollars count only under a cap on them, so that a price alone steers no search."""
        cheap = self.max_cost is None or usage.cost_usd <= allowance.cost_usd + 1e-12
        return cheap and usage.queries <= allowance.queries and usage.tokens <= allowance.tokens

    def needed(self, usage: Usage) -> str:
        """The options that would let this usage through, as a user would type them."""
        return " and ".join(
            f"{option} {math.ceil(value * 1e6) / 1e6:.6f}".rstrip("0").rstrip(".")
            for option, value in self.passed(usage).items()
        )

    def raises(self, earlier: "Caps") -> bool:
        pairs = ((getattr(self, cap), getattr(earlier, cap)) for cap in LIMITS)
        return any(new is not None and old is not None and new > old for new, old in pairs)


LIMITS = ("max_queries", "max_tokens", "max_cost")
