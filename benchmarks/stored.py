"""A local model whose replies are kept, so that seeds and kinds of access can share them."""

import sqlite3
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.listing import Replies
from bbt.service.protocol import Capability, Facts, ScoreRequest, Sizes
from bbt.storage import digest
from bbt_backends.hosted.reading import read_scores

OnDone = Callable[[int], None] | None
_ROWS_AT_ONCE = 64


class Stored:
    """A run is billed for every query as usual. Only the wait is saved."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._model, self.facts = model, model.facts
        self.tokenize, self.measure, self.generate = model.tokenize, model.measure, model.generate
        folder.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(folder / f"replies-{model.facts.revision[:12]}.sqlite", 60)
        self._db.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, data BLOB)")

    def score(self, request: ScoreRequest, on_done: OnDone = None) -> Floats:
        return self._model.score(request) if request.soft else self.list_top(request).scores[None]

    def list_top(self, request: ScoreRequest, on_done: OnDone = None) -> Replies:
        if request.soft:
            return self._model.list_top(request)  # type: ignore[no-any-return]
        texts, asked = request.texts, [request.answers, request.any_case]
        bare = [digest(text.plain()) for text in texts]
        keys = bare if request.top_only else [digest(key, asked) for key in bare]
        new = [i for i, key in enumerate(keys) if self._get(key) is None]
        for start in range(0, len(new), _ROWS_AT_ONCE):
            rows = new[start : start + _ROWS_AT_ONCE]
            part = replace(request, texts=tuple(texts[i] for i in rows), top=self.facts.top_tokens)
            replies = self._model.list_top(part)
            with self._db:
                self._db.executemany(
                    "INSERT OR IGNORE INTO replies VALUES (?, ?)",
                    [
                        (k, replies[[n]].packed())
                        for n, i in enumerate(rows)
                        for k in (keys[i], bare[i])
                    ],
                )
        found = [Replies.unpacked(self._get(key) or b"") for key in keys]
        blank = np.zeros((1, len(request.answers)), np.float32)
        whole = Replies.joined([replace(f, scores=blank) if request.top_only else f for f in found])
        return Replies(
            whole.scores, whole.tokens[:, : request.top], whole.logprobs[:, : request.top]
        )

    def _get(self, key: str) -> bytes | None:
        row = self._db.execute("SELECT data FROM replies WHERE key = ?", (key,)).fetchone()
        return bytes(row[0]) if row else None


class TopOnly:
    """The model as a hosted API would show it: a few listed tokens, read as bbt reads an API's."""

    def __init__(self, model: Stored, top: int) -> None:
        self._model, self._top, self.tokenize = model, top, model.tokenize
        self.facts = Facts(
            name=f"{model.facts.name}/top-{top}",
            revision=model.facts.revision,
            capabilities=(Capability.TOP_TOKENS, Capability.MASK_FILLING),
            top_tokens=top,
        )

    def measure(self, request: Any) -> Sizes:
        sizes: Sizes = self._model.measure(replace(request, top=self._top, top_only=True))
        return sizes

    def score(self, request: ScoreRequest, on_done: OnDone = None) -> Floats:
        return self.list_top(request).scores[None]

    def list_top(self, request: ScoreRequest, on_done: OnDone = None) -> Replies:
        whole = self._model.list_top(replace(request, top=self._top, top_only=True))
        lists = [
            list(zip(tokens[: self._top], logprobs[: self._top].tolist(), strict=True))
            for tokens, logprobs in zip(whole.tokens, whole.logprobs, strict=True)
        ]
        scores = [read_scores(own[0][0], [(own[0][0], own)], request.answers) for own in lists]
        return Replies.of(np.array(scores), lists, self._top)
