"""Optimize prompts for language models that can only be queried."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bbt.errors import BbtError, InputError, ServiceError
    from bbt.estimator import PromptClassifier
    from bbt.report.page import write_report
    from bbt.report.result import Estimate, Preview, Probed, Progress, Result
    from bbt.runs.exporting import export_prompt
    from bbt.runs.optimize import aoptimize, dry_run, optimize
    from bbt.runs.predictor import Predictor, load
    from bbt.runs.probe import probe
    from bbt.service.discovery import open_backend, serve

# Imported on use, so that `bbt --help` does not wait for SciPy.
_HOMES = {
    "errors": ("BbtError", "InputError", "ServiceError"),
    "estimator": ("PromptClassifier",),
    "report.page": ("write_report",),
    "report.result": ("Estimate", "Preview", "Probed", "Progress", "Result"),
    "runs.exporting": ("export_prompt",),
    "runs.optimize": ("aoptimize", "dry_run", "optimize"),
    "runs.predictor": ("Predictor", "load"),
    "runs.probe": ("probe",),
    "service.discovery": ("open_backend", "serve"),
}
__all__ = [
    "BbtError",
    "Estimate",
    "InputError",
    "Predictor",
    "Preview",
    "Probed",
    "Progress",
    "PromptClassifier",
    "Result",
    "ServiceError",
    "aoptimize",
    "dry_run",
    "export_prompt",
    "load",
    "open_backend",
    "optimize",
    "probe",
    "serve",
    "write_report",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"bbt.{module}"), name)
    raise AttributeError(f"module 'bbt' has no attribute {name!r}")
