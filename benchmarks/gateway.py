"""What bbt itself adds to a service's time, through the library and the command line.

    python benchmarks/gateway.py DATA

The service is on loopback, in another process, and gives one fixed reply after `--latency`.
The bare client posts the same number of requests with as many threads, and reads no reply.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx2
import numpy as np

import bbt
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.file import load_prompt
from bbt.runs.options import Access
from measuring import read_rows
from scripted import endpoint
from tasks import ONE_LINERS

TASK, CONCURRENCY, QUERIES = "agnews", 16, 3000
_TOP = [
    {"token": token, "logprob": -0.7 * rank}
    for rank, token in enumerate(["World", "Sports", "Business", "Tech", "The"], 1)
]
_CHOICE = {
    "message": {"role": "assistant", "content": "World"},
    "logprobs": {"content": [{**_TOP[0], "top_logprobs": _TOP}]},
}
REPLY = json.dumps({"choices": [_CHOICE], "usage": {"prompt_tokens": 99, "completion_tokens": 1}})


def fixed_reply(_: bytes) -> str:
    return REPLY


def bare(url: str, requests: int) -> None:
    body = {"messages": [{"role": "user", "content": "word " * 60}]}
    with httpx2.Client() as client, ThreadPoolExecutor(CONCURRENCY) as pool:
        list(pool.map(lambda _: client.post(url, json=body), range(requests)))


def report(data: Path, url: str, folder: Path) -> None:
    def show(name: str, queries: int, start: float) -> None:
        seconds = time.perf_counter() - start
        print(f"| {name} | {queries:,} | {seconds:.2f} | {queries / seconds:,.0f} |", flush=True)

    test, one, run = data / "test.jsonl", folder / "one.jsonl", folder / "run"
    one.write_text(test.read_text("utf-8").partition("\n")[0], "utf-8")
    optimize = partial(bbt.optimize, model="openai:fixed", base_url=url, max_queries=QUERIES)
    print("| Path | Queries | Seconds | Queries a second |\n|---|---|---|---|")
    start = time.perf_counter()
    bare(f"{url}/chat/completions", QUERIES)
    show("Bare httpx2 client", QUERIES, start)
    start = time.perf_counter()
    result = optimize(data / "train.jsonl", out=run, instruction=ONE_LINERS[TASK])
    show("`bbt.optimize`", result.usage.queries, start)
    start = time.perf_counter()
    show("`Predictor.predict`", len(bbt.load(run).predict(test)), start)
    for rows in (test, one):
        start = time.perf_counter()
        lines = subprocess.check_output([sys.executable, "-m", "bbt", "predict", run, rows])
        show("`bbt predict`", lines.count(b"\n"), start)


def added_time(data: Path, url: str, folder: Path) -> None:
    """Milliseconds that a loaded prompt adds to a bare client's call, one row at a time."""
    rows = read_rows(data / "test.jsonl")[:500]
    train = read_rows(data / "train.jsonl")
    options = {"model": "openai:fixed", "base_url": url, "holdout": 0, "max_queries": 400}
    bbt.optimize(train, out=folder / "readout", method="verbalizer", **options)  # type: ignore[arg-type]
    prompt, origin = load_prompt(folder / "readout")
    pool = tuple(Demo({"text": row["text"]}, 0) for row in train[:2000])
    kinds = {
        "A readout": prompt,
        "A readout and 8 fixed demonstrations": replace(
            prompt.members[0], demos=Demos(pool[:8], 8)
        ),
        "A readout and the nearest 8 of 2,000": replace(
            prompt.members[0], demos=Demos(pool, 8, "similar_last")
        ),
    }
    print("\n| Prompt | Bare call, ms | `predict`, ms | Added |\n|---|---|---|---|")
    with httpx2.Client() as client:
        for name, kind in kinds.items():
            predictor, times = bbt.Predictor(kind, origin, None, Access()), []
            for row in rows:
                body = {"messages": kind.members[0].render([row])[0].chat()[0]}
                start = time.perf_counter()
                client.post(f"{url}/chat/completions", json=body).json()
                middle = time.perf_counter()
                predictor.predict([row])
                times.append((middle - start, time.perf_counter() - middle))
            bare_ms, own_ms = 1000 * np.median(times, axis=0)
            print(f"| {name} | {bare_ms:.2f} | {own_ms:.2f} | {own_ms - bare_ms:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--latency", type=float, default=0.0, help="seconds")
    parser.add_argument("--parts", nargs="+", default=["throughput", "added"])
    args = parser.parse_args()
    with endpoint(args.latency, fixed_reply) as url, tempfile.TemporaryDirectory() as out:
        for part in args.parts:
            {"throughput": report, "added": added_time}[part](args.data / TASK, url, Path(out))


if __name__ == "__main__":
    main()
