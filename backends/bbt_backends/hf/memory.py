"""Keeps the process's memory from growing with the rows that it has seen."""

import ctypes
import os
import sys
from functools import lru_cache

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None

# oneDNN and torch's wrapper of it each keep the kernels of 1,024 shapes, over 100 MB in all, though
# a batch uses only a few. Both read this at their first product.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "32")


@lru_cache(maxsize=1024)
def release_after(shape: tuple[int, ...]) -> None:
    """Hand glibc's free pages back to the system, if a batch's shape is new.

    oneDNN's kernels land between the large tensors' blocks and split them, so without this the
    heap grows by megabytes a shape. It costs 3% in page faults, which a search, repeating its
    shapes, pays in its first generation only.
    """
    if _malloc_trim:
        _malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an exception class for it, and its message says the same.
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)
