"""Runs that are killed, that fill the disk, or whose files are damaged. `make stress` does many."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import bbt
from fakes import make_rows
from server import Server

TIMES = range(int(os.environ.get("BBT_STRESS", "2")))
ROWS, CONCURRENCY = make_rows(60), 4
OPTIONS = {"model": "openai:m", "method": "verbalizer,ape,demos", "concurrency": CONCURRENCY}
OPTIONS |= {"max_queries": 400, "settings": {"ape": {"candidates": 3, "rounds": 1}}}
OPTIONS["settings"] |= {"demos": {"candidates": 2, "variants": 0, "rows": 16}}
# Forks a run for each line, since a new Python would take longer to start than the run takes.
FORKER = """
import os, resource, sys, bbt, test_stress as t
bbt.optimize
for line in sys.stdin:
    url, out, limit = line.split()
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), resource.RLIM_INFINITY))
        print(os.getpid(), flush=True)
        try:
            bbt.optimize(t.ROWS, base_url=url, out=out, **t.OPTIONS)
        except bbt.BbtError:
            os._exit(3)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


class Rig:
    def __init__(self, server, forker, folder):
        self.server, self._forker, self.calm = server, forker, folder / "calm"
        self.expected, self.stopped = self.run(self.calm), folder / "stopped"
        self.queries = len(server.answered)
        self.server.fault = self._at(self.queries * 3 // 4, lambda: (401, {}, {}))
        with pytest.raises(bbt.BbtError):
            self.run(self.stopped)
        self.server.fault, self.bought = lambda *_: None, len(server.answered) - self.queries

    def run(self, out):
        return bbt.optimize(ROWS, base_url=self.server.url, out=out, **OPTIONS)

    def apart(self, out, *, limit=resource.RLIM_INFINITY, killed_at=None, delay=0.0):
        """The exit code of a run in another process."""
        print(self.server.url, out, limit, file=self._forker.stdin, flush=True)
        child = int(self._forker.stdout.readline())
        if killed_at is not None:
            kill = ["sh", "-c", f"sleep {delay:.4f}; kill -9 {child} 2>/dev/null"]
            self.server.fault = self._at(
                killed_at, lambda: killers.append(subprocess.Popen(kill)), once=True
            )
        killers = []
        code = int(self._forker.stdout.readline())
        self.server.fault = lambda *_: None
        for killer in killers:
            killer.wait()
        return code

    def finish(self, out, since):
        """Resumes. Returns how many more replies than a calm run's were given `since`."""
        result, given = self.run(out), len(self.server.answered) - since
        assert (result.best, result.difference) == (self.expected.best, self.expected.difference)
        assert (out / "prompt.json").read_text() == (self.calm / "prompt.json").read_text()
        assert given <= result.usage.queries <= given + CONCURRENCY
        return given - self.queries

    def _at(self, request, action, *, once=False):
        at = len(self.server.bodies) + 1 + request
        return lambda number, _: action() if number == at or (number > at and not once) else None


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stress")
    environment = {"XDG_STATE_HOME": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        pytest.MonkeyPatch.context() as patch,
        Server(quality=lambda prompt: 0.9 if "way" in prompt else 0.6) as server,
    ):
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.delenv("OPENAI_API_KEY", raising=False)
        with subprocess.Popen([sys.executable, "-c", FORKER], **pipes) as forker:
            yield Rig(server, forker, folder)


def damage(path, rng):
    """Cuts the file, flips a bit, or overwrites a stretch."""
    content = bytearray(path.read_bytes())
    at, kind = int(rng.integers(len(content))), rng.integers(3)
    if kind == 0:
        del content[at:]
    elif kind == 1:
        content[at] ^= 1 << int(rng.integers(8))
    else:
        content[at : at + 64] = rng.bytes(len(content[at : at + 64]))
    path.write_bytes(content)
    return bytes(content)


@pytest.mark.parametrize("seed", TIMES)
def test_a_kill_loses_only_what_was_in_flight(seed, rig, tmp_path):
    rng, since = np.random.default_rng(seed), len(rig.server.answered)
    # The delay moves the kill from the wait for a reply to whatever the run does next.
    when = {"killed_at": int(rng.integers(rig.queries)), "delay": rng.uniform(0, 0.03)}
    assert rig.apart(tmp_path, **when) in (-signal.SIGKILL, 0)
    assert 0 <= rig.finish(tmp_path, since) <= CONCURRENCY


@pytest.mark.parametrize("seed", TIMES)
def test_a_full_disk_is_a_clear_error_and_the_run_resumes(seed, rig, tmp_path):
    limit, since = int(2 ** np.random.default_rng(seed).uniform(9, 21)), len(rig.server.answered)
    assert rig.apart(tmp_path, limit=limit) in (3, 0)
    assert 0 <= rig.finish(tmp_path, since) <= CONCURRENCY


@pytest.mark.parametrize("seed", [*TIMES, *(1000 + seed for seed in TIMES)])
def test_a_damaged_journal_keeps_its_whole_replies_and_its_bill(seed, rig, tmp_path):
    path = shutil.copytree(rig.stopped, tmp_path / "run") / "journal.sqlite"
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT key, data, seal FROM entries WHERE role NOT NULL").fetchall()
    before, after = path.read_bytes(), damage(path, np.random.default_rng(seed))
    # A row is read through its page, so it counts as damaged with it.
    pages = [(before[at : at + 4096], after[at : at + 4096]) for at in range(0, len(before), 4096)]
    hurt = [old for old, new in pages if old != new]
    touched = sum(any(data + seal.encode() in page for page in hurt) for _, data, seal in rows)
    again = rig.finish(tmp_path / "run", len(rig.server.answered) - rig.bought)
    assert again <= touched


def test_a_journal_without_its_header_and_index_loses_nothing(rig, tmp_path):
    path = shutil.copytree(rig.stopped, tmp_path / "run") / "journal.sqlite"
    path.write_bytes(bytes(4 * 4096) + path.read_bytes()[4 * 4096 :])
    assert rig.finish(tmp_path / "run", len(rig.server.answered) - rig.bought) == 0


@pytest.mark.parametrize("seed", TIMES)
@pytest.mark.parametrize("name", ["prompt.json", "run.json", "result.json", "journal.tally"])
def test_a_damaged_file_gives_the_same_answers_or_a_clear_error(name, seed, rig, tmp_path):
    run = shutil.copytree(rig.calm, tmp_path / "run")
    damage(run / name, np.random.default_rng(seed))
    try:
        assert rig.run(run) == rig.expected
        said = [bbt.load(one, base_url=rig.server.url).predict(ROWS[:3]) for one in (run, rig.calm)]
        assert said[0] == said[1]
    except bbt.InputError as error:
        assert name in str(error) or "another model" in str(error) or "--base-url" in str(error)
