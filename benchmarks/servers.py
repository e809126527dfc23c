"""`bbt serve` on loopback, for as long as a benchmark needs it."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@contextmanager
def serving(model: str, *options: str, **environment: str) -> Iterator[str]:
    command = [sys.executable, "-m", "bbt", "serve", model, "--port", "0", *options]
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | environment)
        try:
            while not (found := re.search(r"Serving .* at (\S+)/v1", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()
            process.wait()


def billed_tokens(url: str) -> int:
    """Input and output, since the server started."""
    page = httpx2.get(f"{url}/metrics", timeout=60).text
    return sum(int(float(n)) for n in re.findall(r"^bbt_tokens_total\S* (\S+)", page, re.M))
