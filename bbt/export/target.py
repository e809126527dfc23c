"""What a backend tells an export of its model."""

from abc import ABC, abstractmethod
from typing import Any

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.prompts.formats import Features, Format, misfit
from bbt.service.protocol import Backend, Request, ScoreRequest


class Target(ABC):
    """A backend that can be exported has `formats`, and a method `target` that returns this."""

    name: str  # without a scheme
    needs: str  # the packages of an exported program, in words

    @abstractmethod
    def sent(self, request: Request) -> dict[str, Any]:
        """The request for its one text. The text stands under `messages`, `input`, or
        `prompt` and `suffix`.
        """

    @abstractmethod
    def scoring_rule(self, request: ScoreRequest) -> str:
        """How a word's probability is read from the reply. Empty if only its text is read."""

    @abstractmethod
    def runner(self) -> tuple[type, dict[str, Any]]:
        """The `Runner` of an exported program, and its arguments as plain data."""

    @abstractmethod
    def asking(self, request: Request) -> dict[str, Any]:
        """What that runner needs for requests like this one, as plain data."""

    def adapter(self, tokens: tuple[int, ...]) -> tuple[dict[str, Any], Floats]:
        """The model's part of a PEFT configuration, and these tokens' embeddings."""
        raise InputError(f"{self.name} takes no PEFT adapter.")


def formats_of(backend: Backend) -> tuple[Format, ...]:
    return tuple(getattr(backend, "formats", ()))


def fitting_formats(backend: Backend, features: Features) -> tuple[Format, ...]:
    return tuple(name for name in formats_of(backend) if not misfit(name, features))
