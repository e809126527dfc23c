"""`hf:` runs a transformers model in this process."""

from bbt.extras import require
from bbt.service.protocol import Backend


def open_backend(name: str, *, device: str = "auto", dtype: str = "auto") -> Backend:
    require("local", "An hf: model", "torch", "transformers")
    from bbt_backends.hf.backend import LocalBackend

    return LocalBackend.load(name, device=device, dtype=dtype)
