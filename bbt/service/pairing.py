"""Which addresses this user has chosen to send which key to.

A run folder may come from someone else, so its word for that is never taken.
"""

import logging
from pathlib import Path
from urllib.parse import urlsplit

from platformdirs import user_state_path

from bbt.storage import digest

log = logging.getLogger(__name__)


def origin(endpoint: str) -> str:
    try:
        parts = urlsplit(endpoint)
    except ValueError:
        return endpoint
    return f"{parts.scheme}://{parts.netloc}".lower()


def is_paired(endpoint: str, key_variable: str) -> bool:
    return _file(endpoint, key_variable).is_file()


def pair(endpoint: str, key_variable: str) -> None:
    path = _file(endpoint, key_variable)
    try:
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{origin(endpoint)} {key_variable}\n", "utf-8")
    except OSError as error:
        log.warning("Cannot write %s (%s), so predict will need --base-url.", path, error.strerror)


def _file(endpoint: str, key_variable: str) -> Path:
    # A file a pair, so that processes need no lock between them.
    return user_state_path("bbt") / "pairs" / digest(origin(endpoint), key_variable)[:32]
