"""The metric that a user names: one of bbt's, or a Python function of their own."""

import inspect
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from bbt.data.examples import Solution
from bbt.errors import InputError
from bbt.scoring.metrics import METRICS, Metric
from bbt.scoring.text_metrics import TEXT_METRICS, Grade, TextMetric

# (row, output) -> a score from 0 to 1, or the score and feedback in words.
Function = Callable[[dict[str, Any], str], Any]
Named = str | Function
# How a run folder records a function. It is a name to show, and is never imported.
CUSTOM = "custom "


def load_metric(given: Named) -> Named:
    """Imports `FILE.py:NAME` or `MODULE:NAME`. Only what the user has just typed may come here."""
    if callable(given) or ":" not in given:
        return given
    source, _, name = given.rpartition(":")
    # As `python FILE` and `python -m` do, so that the code finds its neighbours.
    sys.path.append(os.fspath(Path(source).resolve().parent))
    try:
        is_file = source.endswith(".py")
        function = runpy.run_path(source)[name] if is_file else pkgutil.resolve_name(given)
    except Exception as error:
        raise InputError(f"Cannot load --metric {given}: {error!r}.") from error
    if not callable(function):
        raise InputError(f"--metric {given} is not a function.")
    return function  # type: ignore[no-any-return]


def metric_name(metric: Named) -> str:
    if isinstance(metric, str):
        return metric
    return CUSTOM + getattr(metric, "__name__", type(metric).__name__)


def metric_code(metric: Named) -> str:
    """Empty where Python does not have it."""
    with suppress(OSError, TypeError):
        return inspect.getsource(metric) if callable(metric) else ""
    return ""


def is_for_text(metric: Named) -> bool:
    return callable(metric) or metric in TEXT_METRICS


def find_metric(metric: Named, *, text: bool) -> Metric:
    known: Mapping[str, Metric] = TEXT_METRICS if text else METRICS
    if callable(metric) and text:
        return TextMetric(grade=lambda output, right: _call(metric, output, right), lenient=True)
    if isinstance(metric, str) and metric in known:
        return known[metric]
    name = metric_name(metric)
    if isinstance(metric, str) and metric.startswith(CUSTOM):
        raise InputError(
            f"This run's metric is your function {name.removeprefix(CUSTOM)!r}, and a run folder "
            "holds no code. Name it with --metric FILE.py:FUNCTION, or name another metric."
        )
    if is_for_text(metric) or metric in METRICS:
        kind, task = ("labels", "classify") if text else ("free text", "generate")
        raise InputError(
            f"The metric {name} is for {kind}. Choose from {', '.join(known)}, or optimize with "
            f"--task {task}."
        )
    raise InputError(f"Unknown metric {name!r}. Choose from {', '.join(known)}.")


def _call(function: Function, output: str, right: Solution) -> Grade:
    where = f"for the output {output[:60]!r} on the row {dict(right.record)!r:.200}"
    try:
        result = function(dict(right.record), output)
    except Exception as error:
        raise InputError(f"Your metric raised {error!r} {where}.") from error
    score, feedback = result if isinstance(result, tuple) and len(result) == 2 else (result, "")
    if isinstance(result, Mapping):
        score, feedback = result.get("score"), result.get("feedback")
    if not isinstance(score, Real | np.bool_) or not 0 <= float(score) <= 1:
        raise InputError(
            f"Your metric returned {result!r:.80} {where}. It must return a score from 0 to 1, or "
            "(score, feedback)."
        )
    return Grade(float(score), str(feedback or "").encode(errors="ignore").decode())
