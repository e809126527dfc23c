"""Optimize prompts for language models that can only be queried."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bbt.errors import BbtError, InputError, ServiceError
    from bbt.runs.optimize import dry_run, optimize
    from bbt.runs.predictor import Predictor, load
    from bbt.runs.probe import probe
    from bbt.runs.result import Estimate, Preview, Probed, Progress, Result
    from bbt.service.discovery import open_backend, serve

__all__ = [
    "BbtError",
    "Estimate",
    "InputError",
    "Predictor",
    "Preview",
    "Probed",
    "Progress",
    "Result",
    "ServiceError",
    "dry_run",
    "load",
    "open_backend",
    "optimize",
    "probe",
    "serve",
]

# Imported on use, so that `bbt --help` does not wait for SciPy.
_MODULES = (
    "errors",
    "service.discovery",
    "runs.result",
    "runs.predictor",
    "runs.probe",
    "runs.optimize",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        modules = (import_module(f"bbt.{module}") for module in _MODULES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module 'bbt' has no attribute {name!r}")
