"""A scikit-learn classifier whose `fit` optimizes a prompt."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from bbt.arrays import Floats
from bbt.data.cells import cell_text
from bbt.data.read import read_table
from bbt.errors import InputError, ServiceError
from bbt.prompts.file import load_prompt
from bbt.report.result import Progress
from bbt.runs.optimize import optimize
from bbt.runs.options import Access, read_options
from bbt.runs.predictor import Predictor
from bbt.service.budget import LIMITS
from bbt.service.protocol import Backend
from bbt.storage import digest
from bbt.text import fold

# No column of the user's is likely to have this name.
_LABEL = "(label)"


class PromptClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`X` holds texts, which a template calls `{text}`, or dicts, or is a DataFrame.

    `options` are any others of `bbt.optimize`. The caps hold for each fit. With `out`, each fit
    keeps a run folder there, named by its rows and settings, and so resumes.
    """

    def __init__(
        self,
        model: str | Backend,
        *,
        template: str | None = None,
        instruction: str | None = None,
        label_words: Mapping[Any, Any] | None = None,
        method: str = "auto",
        metric: str = "accuracy",
        max_queries: int | None = None,
        base_url: str | None = None,
        holdout: float = 0.0,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.template, self.instruction = model, template, instruction
        self.label_words, self.method, self.metric = label_words, method, metric
        self.max_queries, self.base_url, self.holdout = max_queries, base_url, holdout
        self.seed, self.out, self.on_progress, self.options = seed, out, on_progress, options

    def fit(self, X: Any, y: Any) -> Self:
        rows, targets = _rows(X), np.asarray(y)
        if targets.shape != (len(rows),):
            raise InputError(f"y must hold one label for each of the {len(rows)} rows.")
        classes, self._columns = np.unique(targets), list(rows[0]) if rows else []
        labelled = [
            row | {_LABEL: label} for row, label in zip(rows, targets.tolist(), strict=True)
        ]
        options = self._options()
        with tempfile.TemporaryDirectory() as scratch:
            # Without the caps, so that a raised one continues the run.
            settings = {name: value for name, value in options.items() if name not in LIMITS}
            name = digest(self._model_name, repr(settings), cell_text(labelled))[:12]
            folder = Path(self.out, name) if self.out else Path(scratch)
            self.result_ = optimize(
                labelled, model=self.model, out=folder, on_progress=self.on_progress, **options
            )
            self.prompt_, self.origin_ = load_prompt(folder)
        self.classes_, self.run_ = classes, folder if self.out else None
        self._predictor: Predictor | None = None
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        lines = self._lines(X)
        places = {fold(cell_text(label)): i for i, label in reversed([*enumerate(self.classes_)])}
        chosen: NDArray[Any] = self.classes_[
            [places[fold(cell_text(line["label"]))] for line in lines]
        ]
        return chosen

    def predict_proba(self, X: Any) -> Floats:
        """Of two classes that differ only in case or spacing, the first gets all."""
        lines, names = self._lines(X), [fold(cell_text(label)) for label in self.classes_]
        chances = np.zeros((len(lines), len(names)))
        columns = [names.index(fold(cell_text(label))) for label in self.prompt_.verbalizer.labels]
        for own, line in zip(chances, lines, strict=True):
            own[columns] = [*line["probabilities"].values()]
        return chances

    @property
    def _model_name(self) -> str:
        return self.model if isinstance(self.model, str) else self.model.facts.name

    def _options(self) -> dict[str, Any]:
        own = self.get_params(deep=False)
        given = {
            k: v for k, v in own.items() if k not in ("model", "out", "on_progress", "options")
        }
        return given | {"label": _LABEL, "task": "classify", **(self.options or {})}

    def _lines(self, X: Any) -> list[dict[str, Any]]:
        check_is_fitted(self)
        if self._predictor is None:
            reach = Access.model_fields.keys() - set(LIMITS)
            access = read_options(Access, {k: v for k, v in self._options().items() if k in reach})
            self._predictor = Predictor(self.prompt_, self.origin_, self.model, access)
        lines = self._predictor.predict(_rows(X, self._columns))
        if refused := [i for i, line in enumerate(lines) if line["label"] is None]:
            raise ServiceError(
                f"The service refused {len(refused)} rows, first row {refused[0] + 1}."
            )
        return lines

    def __sklearn_clone__(self) -> Self:
        # scikit-learn would copy a loaded model, and a callback with what it has gathered.
        own = self.get_params(deep=False)
        return type(self)(
            **{k: v if k in ("model", "on_progress") else copy(v) for k, v in own.items()}
        )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | ({"_predictor": None} if "_predictor" in state else {})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = True
        return tags


def _rows(X: Any, columns: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Cells without names take those of the fit."""
    if isinstance(X, str | Mapping) or issparse(X):
        raise InputError(f"X must hold a text or a dict for each row, and is a {type(X).__name__}.")
    return read_table(X).rows if hasattr(X, "columns") else [_row(item, columns) for item in X]


def _row(item: Any, columns: Sequence[str]) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    cells = list(item) if isinstance(item, list | tuple | np.ndarray) else [item]
    if len(columns) != len(cells):
        columns = [f"text{i + 1}" for i in range(len(cells))] if cells[1:] else ["text"]
    return dict(zip(columns, cells, strict=False))
