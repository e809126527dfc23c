import csv
import json
import os
from contextlib import ExitStack

import pytest

from fakes import ScriptedBackend, make_rows
from server import Server

# Each core has a worker of its own. This also reaches the commands that tests start.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _own_user(tmp_path_factory, monkeypatch):
    """No test sees the developer's keys, default address or remembered pairs."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def serve():
    """Starts scripted services, which end with the test."""
    with ExitStack() as stack:
        yield lambda **traits: stack.enter_context(Server(**traits))


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
def rows():
    return make_rows(240)


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes or rows to a file in the test's folder."""

    def write(name, content):
        path = tmp_path / name
        if isinstance(content, list) and path.suffix == ".jsonl":
            content = "".join(json.dumps(row) + "\n" for row in content)
        if isinstance(content, list):
            with path.open("w", newline="", encoding="utf-8") as file:
                delimiter = "\t" if path.suffix == ".tsv" else ","
                writer = csv.DictWriter(file, list(content[0]), delimiter=delimiter)
                writer.writeheader()
                writer.writerows(content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A small RoBERTa with random weights, saved as a user's own checkpoint would be."""
    from tiny import build

    folder = tmp_path_factory.mktemp("model")
    for part in build("roberta"):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A small chat model with random weights, in bfloat16 as most are published."""
    from tiny import build

    folder, (model, tokenizer) = tmp_path_factory.mktemp("chat"), build("qwen2")
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
