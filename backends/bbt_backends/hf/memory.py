"""Keeps the process's memory from growing with the rows that it has seen."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_free_memory() -> None:
    """Hand glibc's free pages back to the system.

    oneDNN keeps a small kernel for each new batch shape. Those land between the large tensors'
    blocks and split them, so without this the heap grows by megabytes a shape.
    """
    if _malloc_trim:
        _malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an exception class for it, and its message says the same.
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)
