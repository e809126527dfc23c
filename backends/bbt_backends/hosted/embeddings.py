"""A checkpoint's input embeddings, read from disk without torch."""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np
from huggingface_hub import try_to_load_from_cache

from bbt.arrays import Floats

_NAMES = ("embed_tokens.weight", "wte.weight", "embed_in.weight", "word_embeddings.weight")
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Embeddings:
    def __init__(self, path: Path, start: int, dtype: str, shape: list[int]) -> None:
        self._table = np.memmap(path, _DTYPES[dtype], "r", start, tuple(shape))
        self.width: int = shape[1]

    def __getitem__(self, ids: list[int] | slice) -> Floats:
        rows = np.asarray(self._table[ids])
        # NumPy has no bfloat16, which is the upper half of a float32.
        return (rows.astype("<u4") << 16).view("<f4") if rows.dtype == "<u2" else rows.astype("<f4")

    @property
    def scale(self) -> float:
        return float(f"{self[:: max(1, len(self._table) // 4096)].std():.3g}")


@lru_cache(maxsize=4)
def find_embeddings(name: str) -> Embeddings | None:
    """In a folder, or among the hub's files that are on this machine. Nothing is downloaded."""
    config = Path(name, "config.json")
    found = config if config.exists() else try_to_load_from_cache(name, "config.json")
    for path in (
        sorted(Path(found).parent.glob("*.safetensors")) if isinstance(found, str | Path) else ()
    ):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
        for key, entry in header.items():
            if key.endswith(_NAMES) and entry["dtype"] in _DTYPES:
                return Embeddings(
                    path, data + entry["data_offsets"][0], entry["dtype"], entry["shape"]
                )
    return None
