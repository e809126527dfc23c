"""`bbt serve` on loopback, for as long as a benchmark needs it."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2

from bbt.storage import write_whole

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# On a CPU that several runs share, a reply can take many minutes.
MAX_WAIT = 18_000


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


@contextmanager
def metered(urls: list[str], tally: Path, port: int) -> Iterator[list[str]]:
    """Other addresses for these servers. What they bill there is added up in a file.

    Each contestant has its own, so that several can run at once and share the servers' batches.
    """
    adding = threading.Lock()

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            _, server, route = self.path.split("/", 2)
            sent = self.rfile.read(int(self.headers["Content-Length"]))
            headers = {"Content-Type": "application/json"}
            reply = client.post(f"{urls[int(server)]}/{route}", content=sent, headers=headers)
            tokens = reply.json().get("usage", {}).get("total_tokens", 0)
            with adding:
                write_whole(tally, b"%d" % (tokens + billed(tally)))
            self.send_response(reply.status_code)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with httpx2.Client(timeout=None) as client, Server(("127.0.0.1", port), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield [f"http://127.0.0.1:{relay.server_port}/{i}" for i in range(len(urls))]
        finally:
            relay.shutdown()


def billed(tally: Path) -> int:
    return int(tally.read_text()) if tally.exists() else 0
