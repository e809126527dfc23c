"""What is spent, and how much may be."""

from dataclasses import dataclass

from bbt.storage import Record


@dataclass(frozen=True)
class Usage:
    queries: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.queries + other.queries,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
        )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Caps(Record):
    """Hard limits on a whole run. `price` is dollars a million input and output tokens."""

    max_queries: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    price: tuple[float, float] | None = None

    def cost_usd(self, usage: Usage) -> float | None:
        """None without a price: unknown is not the same as free."""
        if self.price is None:
            return None
        return (usage.input_tokens * self.price[0] + usage.output_tokens * self.price[1]) / 1e6

    def passed(self, usage: Usage) -> dict[str, float]:
        """The options whose cap this usage would pass, each with the value that it needs."""
        limits = {
            "--max-queries": (usage.queries, self.max_queries),
            "--max-tokens": (usage.tokens, self.max_tokens),
            "--max-cost": (self.cost_usd(usage) or 0.0, self.max_cost),
        }
        return {
            option: used for option, (used, cap) in limits.items() if cap is not None and used > cap
        }
