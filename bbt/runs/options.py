"""The options of a run, which the library and the command line share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, ValidationError, field_validator

from bbt.errors import InputError, explain
from bbt.service.budget import Caps
from bbt.storage import Record

DEFAULT_MAX_QUERIES = 10_000


class Options(Record):
    label: str | None = None
    task: Literal["classify", "generate"] | None = None
    template: str | None = None
    instruction: str | None = None
    label_words: dict[Any, tuple[str, ...] | str] | None = None
    method: tuple[str, ...] = Field(("auto",), min_length=1)
    settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    metric: str = "accuracy"
    shots: int | None = Field(None, ge=1)
    holdout: Annotated[float, Field(ge=0, lt=1)] | Path | list[dict[str, Any]] | None = None
    group_by: str | None = None
    max_queries: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    max_cost: float | None = Field(None, ge=0)
    price: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    seed: int = Field(0, ge=0)
    device: str | None = None
    dtype: str | None = None

    @field_validator("method", "price", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator("holdout", mode="before")
    @classmethod
    def _read_fraction(cls, value: Any) -> Any:
        if isinstance(value, str) and re.fullmatch(r"-?\d*\.?\d+", value):
            value = float(value)
        if isinstance(value, int | float) and not 0 <= value < 1:
            raise ValueError("give a fraction from 0 up to 1, such as 0.3, or a file")
        return value

    def caps(self, earlier: Caps | None) -> Caps:
        """The caps given now, over those of the run that is continued. One is always finite."""
        given = self.model_dump(include=set(Caps.model_fields), exclude_none=True)
        caps = (earlier or Caps()).model_copy(update=given)
        if caps.max_cost is not None and caps.price is None:
            raise InputError(
                "--max-cost needs the model's price, which is not known. Give --price IN,OUT in "
                "dollars a million tokens."
            )
        limits_cost = caps.max_cost is not None and caps.price is not None and caps.price[0] > 0
        if caps.max_queries is None and caps.max_tokens is None and not limits_cost:
            return caps.model_copy(update={"max_queries": DEFAULT_MAX_QUERIES})
        return caps


def read_options(given: dict[str, Any]) -> Options:
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        raise InputError(f"Bad option. {explain(error)}.") from error
