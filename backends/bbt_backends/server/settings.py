"""A server's options and limits."""

import os
from ipaddress import ip_address
from pathlib import Path

from pydantic import Field

from bbt.errors import InputError
from bbt.storage import Record

MIB = 1 << 20


class Settings(Record):
    model: str = Field(min_length=1)
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key_env: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    max_logprobs: int | None = Field(None, ge=0)
    no_prefill: bool = False
    replicas: int | None = Field(None, ge=1, le=1024)
    ray_address: str | None = None
    cache_mib: int = Field(1024, ge=0)
    max_body_mib: int = Field(16, ge=1)
    max_rows: int = Field(1024, ge=1, le=16_384)
    max_request_tokens: int = Field(1_000_000, ge=1)
    max_queue: int = Field(256, ge=1)

    @property
    def clustered(self) -> bool:
        return bool(self.replicas or self.ray_address)

    @property
    def public_name(self) -> str:
        """Clients have no business knowing where a folder lies."""
        return Path(self.model).resolve().name if Path(self.model).is_dir() else self.model

    def key(self) -> str:
        """Empty if none is asked for, which only a loopback address allows."""
        if self.api_key_env is None:
            if not is_loopback(self.host):
                raise InputError(
                    f"Other machines can reach --host {self.host}, so it needs a key. Put one in "
                    "a variable, and name that with --api-key-env."
                )
            return ""
        if not (key := os.environ.get(self.api_key_env, "").strip()):
            raise InputError("The variable that --api-key-env names is not set.")
        return key


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
