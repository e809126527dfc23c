"""Finds the backend for a model's name, through the `bbt.backends` entry-point group."""

from importlib.metadata import entry_points

from bbt.errors import InputError
from bbt.service.protocol import Backend


def open_backend(model: str, **options: str | None) -> Backend:
    """Open `SCHEME:NAME`. The options that are not None go to the scheme's adapter."""
    scheme, _, name = model.partition(":")
    adapters = entry_points(group="bbt.backends")
    if not name or scheme not in adapters.names:
        known = ", ".join(f"{known}:NAME" for known in sorted(adapters.names))
        raise InputError(
            f"No installed backend takes the model {model!r}. Write it as {known}, "
            "for example hf:FacebookAI/roberta-base."
        )
    given = {key: value for key, value in options.items() if value is not None}
    backend: Backend = adapters[scheme].load()(name, **given)
    return backend
