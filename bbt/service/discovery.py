"""Finds the backend for a model's name, and the server, through entry points."""

import inspect
from importlib.metadata import entry_points
from typing import Any

from bbt.errors import InputError
from bbt.service.protocol import Backend


def serve(model: str, **options: Any) -> None:
    """Serve a Hugging Face model until SIGTERM. `options` are those of `bbt serve`."""
    entry_points(group="bbt.servers")["hf"].load()(model, **options)


def open_backend(
    model: str,
    *,
    base_url: str | None = None,
    api_key_env: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_wait: float | None = None,
    beside: str | None = None,
) -> Backend:
    """Open `SCHEME:NAME`. Its adapter gets the options that are given and that it takes.

    `beside` is the base URL to use if the adapter takes one and none is given.
    """
    scheme, _, name = model.partition(":")
    adapters = entry_points(group="bbt.backends")
    if not name or scheme not in adapters.names:
        known = ", ".join(f"{known}:NAME" for known in sorted(adapters.names))
        raise InputError(
            f"No installed backend takes the model {model!r}. Write it as {known}, "
            "for example hf:FacebookAI/roberta-base."
        )
    adapter = adapters[scheme].load()
    takes = inspect.signature(adapter).parameters
    if base_url is not None and "base_url" not in takes:
        raise InputError(
            f"{model} runs in this process, so it takes no base URL. For a server, write "
            f"openai:{name}."
        )
    url = beside if base_url is None else base_url
    options: dict[str, object] = {
        "base_url": url,
        "api_key_env": api_key_env,
        "device": device,
        "dtype": dtype,
        "max_wait": max_wait,
    }
    given = {key: value for key, value in options.items() if value is not None and key in takes}
    backend: Backend = adapter(name, **given)
    return backend
