"""`hf:` runs a transformers model in this process."""

from importlib.util import find_spec

from bbt.errors import InputError
from bbt.service.protocol import Backend


def open_backend(name: str, *, device: str = "auto", dtype: str = "auto") -> Backend:
    if not (find_spec("torch") and find_spec("transformers")):
        raise InputError(
            "hf: models need torch and transformers. In bbt's folder, run: pip install '.[local]'"
        )
    from bbt_backends.hf.backend import LocalBackend

    return LocalBackend.load(name, device=device, dtype=dtype)
