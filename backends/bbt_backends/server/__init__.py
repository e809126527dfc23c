"""`bbt serve`: a model behind HTTP."""

from typing import Any

from bbt.extras import require
from bbt.runs.options import read_options
from bbt_backends.server.settings import Settings


def serve(model: str, **options: Any) -> None:
    """Serve until SIGTERM or Ctrl-C. `options` are those of `bbt serve`, with underscores."""
    settings = read_options(Settings, {"model": model.removeprefix("hf:"), **options})
    needs: dict[str, tuple[str, ...]] = {
        "serve": ("fastapi", "uvicorn", "prometheus_client", "cachetools", "torch")
    }
    needs |= {"ray": ("ray",)} if settings.clustered else {}
    for extra, modules in needs.items():
        require(extra, "bbt serve", *modules)
    from bbt_backends.server.process import run

    run(settings)
