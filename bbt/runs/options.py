"""The options of a run, which the library and the command line share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeFloat, ValidationError, field_validator

from bbt.errors import InputError, explain
from bbt.prompts.formats import HOLDS, Features, Format
from bbt.prompts.parser import MOST_ROOM
from bbt.service.budget import LIMITS, Caps, Price, Role
from bbt.service.throttle import Throttle
from bbt.storage import Record, split_commas

DEFAULT_MAX_QUERIES = 10_000

InOut = Annotated[tuple[NonNegativeFloat, NonNegativeFloat] | None, BeforeValidator(split_commas)]


def option_of(role: Role, name: str) -> str:
    return f"--{name}" if role == "model" else f"--{role}-{name}"


class Access(Record):
    """How a model is reached, and what may be spent on it."""

    base_url: str | None = None
    api_key_env: str | None = None
    device: str | None = None
    dtype: str | None = None
    concurrency: int | None = Field(None, ge=1, le=512)
    max_wait: float | None = Field(None, ge=0, le=10**7)
    max_queries: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    max_cost: float | None = Field(None, ge=0)
    price: InOut = None
    judge_base_url: str | None = None
    judge_api_key_env: str | None = None
    judge_price: InOut = None

    def of_judge(self) -> "Access":
        own = {"base_url": self.judge_base_url, "api_key_env": self.judge_api_key_env}
        return self.model_copy(update=own)

    def throttle(self) -> Throttle:
        return Throttle(self.concurrency, self.max_wait)

    def given_prices(self) -> dict[Role, Price]:
        given: dict[Role, InOut] = {"model": self.price, "judge": self.judge_price}
        return {role: Price.flat(*price) for role, price in given.items() if price}

    def caps(self, base: Caps) -> Caps:
        """The caps and prices given now, over those of `base`."""
        given = self.given_prices()
        prices = {role: given.get(role, price) for role, price in base.prices.items()}
        limits = self.model_dump(include=set(LIMITS), exclude_none=True)
        caps = base.model_copy(update={**limits, "prices": prices})
        for role, price in prices.items():
            if caps.max_cost is not None and price is None:
                raise InputError(
                    f"--max-cost needs the {role}'s price, which is not known. Give "
                    f"{option_of(role, 'price')} IN,OUT in dollars a million tokens."
                )
        return caps


class Options(Access):
    label: str | None = None
    task: Literal["classify", "generate"] | None = None
    template: str | None = None
    instruction: str | None = None
    label_words: dict[Any, tuple[str, ...] | str] | None = None
    method: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = Field(
        ("auto",), min_length=1
    )
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    metric: str | Callable[..., Any] | None = None
    rubric: str = ""
    max_output_tokens: int | None = Field(None, ge=1, le=MOST_ROOM)
    scoring: Literal["auto", "logprobs", "text"] = "auto"
    export_as: Format | None = None
    shots: int | None = Field(None, ge=1)
    holdout: Annotated[float, Field(ge=0, lt=1)] | Path | list[dict[str, Any]] | None = None
    group_by: str | None = None
    seed: int = Field(0, ge=0)
    proposer_base_url: str | None = None
    proposer_api_key_env: str | None = None
    proposer_price: InOut = None

    @field_validator("holdout", mode="before")
    @classmethod
    def _read_fraction(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"-?\d*\.?\d+", value):
            value = float(value)
        if isinstance(value, int | float) and not 0 <= value < 1:
            raise ValueError("give a fraction from 0 up to 1, such as 0.3, or a file")
        return value

    @property
    def holds(self) -> Features:
        """What the winner may have."""
        return HOLDS[self.export_as or "python"]

    def given_prices(self) -> dict[Role, Price]:
        prices = super().given_prices()
        if self.proposer_price:
            prices["proposer"] = Price.flat(*self.proposer_price)
        return prices

    def caps(self, base: Caps) -> Caps:
        """A search has no end of its own, so one cap is always finite."""
        caps = super().caps(base)
        price = caps.prices["model"]
        limits_cost = caps.max_cost is not None and price is not None and price.input > 0
        if caps.max_queries is None and caps.max_tokens is None and not limits_cost:
            return caps.model_copy(update={"max_queries": DEFAULT_MAX_QUERIES})
        return caps


A = TypeVar("A", bound=Record)


def read_options(schema: type[A], given: dict[str, Any]) -> A:
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        raise InputError(f"Bad option. {explain(error)}.") from error
