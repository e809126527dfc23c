"""The errors that bbt raises. Each message names the cause and, where there is one, the fix."""

from pydantic import ValidationError


class BbtError(Exception):
    """Base of every error that bbt raises on purpose."""


class InputError(BbtError, ValueError):
    """Bad data or options. Nothing was spent on them."""


class TooLong(InputError):
    """A prompt does not fit the model's context, or a service's limits on a request."""


class ServiceError(BbtError):
    """The model or the disk failed. What was bought is kept, and the same call resumes."""


def explain(error: ValidationError, prefix: str = "") -> str:
    """Put a schema's complaints on one line."""
    return "; ".join(
        f"{prefix}{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
        for problem in error.errors()
    )
