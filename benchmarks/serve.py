"""`bbt serve`: a search over HTTP, eight clients at once, replicas, and a long mixed load.

python benchmarks/serve.py DATA search --client-python VENV_WITHOUT_TORCH/bin/python
python benchmarks/serve.py DATA clients replicas load
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2
import numpy as np

from bbt.prompts.listing import Replies
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt_backends.server import wire
from servers import serving
from tasks import TASKS

CLIENTS = 8
FRAME = {"instruction": "Say how the reviewer felt about the film.", "before": ["", " It was "]}


def soft_search(
    args: argparse.Namespace, python: str, *model: str, tested: int = 0
) -> dict[str, Any]:
    """Through the command line, as a user would. It ends after `--generations`."""
    task, bbt = TASKS["sst2"], [python, "-m", "bbt"]
    with tempfile.TemporaryDirectory() as out:
        command = [*bbt, "optimize", str(args.data / "sst2/train.jsonl"), *model, "--out", out]
        command += [
            "--template",
            task["template"],
            "--label-words",
            json.dumps(task["label_words"]),
        ]
        command += ["--method", "soft", "--shots", "16", "--holdout", "0", "--json"]
        # Room for the probe and a service's headroom, and for no further generation.
        command += ["--max-queries", str(int(1.06 * (80 + 736 * args.generations)) + 10)]
        result = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        figures = {"queries": result["usage"]["queries"], "seconds": result["seconds"]["search"]}
        if tested:
            lines = (args.data / "sst2/test.jsonl").read_text("utf-8").splitlines()[:tested]
            (rows := Path(out, "test.jsonl")).write_text("\n".join(lines))
            scored = subprocess.check_output(
                [*bbt, "evaluate", out, rows, "--json"], stderr=subprocess.DEVNULL
            )
            figures["accuracy"] = json.loads(scored)["score"]
    return figures | {"queries a second": round(figures["queries"] / figures["seconds"], 2)}


def search(args: argparse.Namespace) -> None:
    print(
        "In process:", soft_search(args, sys.executable, "--model", f"hf:{args.model}", tested=200)
    )
    with serving(args.model) as url:
        model = ("--model", f"bbt:{args.model}", "--base-url", url)
        print("Over HTTP: ", soft_search(args, args.client_python, *model, tested=200))


def replicas(args: argparse.Namespace) -> None:
    for count in ("1", "2"):
        with serving(args.model, "--replicas", count, OMP_NUM_THREADS="1") as url:
            model = ("--model", f"bbt:{args.model}", "--base-url", url)
            print(f"{count} of one thread:", soft_search(args, sys.executable, *model))


def scoring(texts: list[str], soft: Population | None = None) -> dict[str, Any]:
    body: dict[str, Any] = {"frames": [FRAME], "rows": [{"fields": [text]} for text in texts]}
    if soft:
        sent, layers = wire.Soft.of(soft)
        body |= {
            "soft": sent.model_dump(),
            "tensors": {k: wire.to_text(v) for k, v in layers.items()},
        }
    return body | {"answers": ["bad", "great"]}


def reviews(args: argparse.Namespace) -> list[str]:
    lines = (args.data / "sst2/train.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line)["text"] for line in lines]


def clients(args: argparse.Namespace) -> None:
    texts, results = reviews(args), dict[int, Any]()
    for workers in (1, CLIENTS):
        # A fresh server, whose caches have seen none of the rows.
        with (
            serving(args.model) as url,
            httpx2.Client(base_url=url, timeout=600) as http,
            ThreadPoolExecutor(workers) as pool,
        ):

            def scores(body: dict[str, Any], http: httpx2.Client = http) -> Any:
                content = http.post("/v1/bbt/score", json=body).raise_for_status().json()
                return Replies.unpacked(wire.from_text(content["replies"])).scores

            scores(scoring(texts[-32:]))
            for rows, own in ((1, texts[:128]), (16, texts[128:384])):
                bodies = [scoring(own[at : at + rows]) for at in range(0, len(own), rows)]
                start = time.perf_counter()
                found = np.concatenate(list(pool.map(scores, bodies)))
                rate = len(own) / (time.perf_counter() - start)
                moved = np.abs(results.setdefault(rows, found) - found).max()
                print(
                    f"{workers} clients, {rows} rows each: {rate:.1f} queries/s, moved {moved:.1e}"
                )


def load(args: argparse.Namespace) -> None:
    """Scoring, populations and writing, with as many bad requests as good ones."""
    texts, until = reviews(args), float("inf")
    with (
        serving(args.load_model, "--max-body-mib", "2", "--cache-mib", "64") as url,
        httpx2.Client(base_url=url, timeout=600) as http,
    ):
        facts = wire.Info.model_validate(http.get("/v1/bbt/info").json()).facts
        subspace = Subspace(0, 100, 2, facts.width, facts.scales[:1])

        def good(rng: np.random.Generator) -> tuple[str, dict[str, Any]]:
            some = [f"{texts[i]} {rng.random()}" for i in rng.integers(len(texts), size=4)]
            base = SoftPrompt(Placement((100, 101)), np.full((1, 2, facts.width), 0.01, "f4"))
            choices = [
                ("bbt/score", scoring(some) | {"top": 20}),
                (
                    "bbt/score",
                    scoring(some[:1], Population(base, subspace, rng.normal(size=(4, 100)))),
                ),
                ("completions", {"prompt": some[0], "max_tokens": 3, "logprobs": 5}),
            ]
            return choices[rng.integers(len(choices))]

        def spoiled(body: dict[str, Any], rng: np.random.Generator) -> bytes:
            nan = Population(
                SoftPrompt(Placement((1,)), np.full((1, 1, facts.width), np.nan, "f4"))
            )
            whole = [scoring(["a"] * 2000), scoring(["a"], nan), {"prompt": "so " * 9000}]
            choices = [
                json.dumps(body).encode()[:-9],
                b" " * (3 << 20),
                *(json.dumps(b).encode() for b in whole),
            ]
            return choices[rng.integers(len(choices))]

        def client(seed: int) -> Counter[str]:
            rng, counts = np.random.default_rng(seed), Counter[str]()
            while time.monotonic() < until:
                route, body = good(rng)
                counts[f"good {http.post(f'/v1/{route}', json=body).status_code}"] += 1
                headers = {"content-type": "application/json"}
                status = http.post(
                    f"/v1/{route}", content=spoiled(body, rng), headers=headers
                ).status_code
                counts[f"bad {status}"] += 1
                time.sleep(rng.exponential(args.pause))
            return counts

        until, memory = time.monotonic() + 60 * args.minutes, []
        with ThreadPoolExecutor(CLIENTS) as pool:
            running = pool.map(client, range(CLIENTS))
            for _ in range(args.minutes):
                time.sleep(60)
                found = re.search(
                    r"\nprocess_resident_memory_bytes (\S+)", http.get("/metrics").text
                )
                memory.append(f"{float(found[1]) / 2**20:,.0f}" if found else "?")
            print(dict(sorted(sum(running, Counter[str]()).items())))
        print("MiB after each minute:", " ".join(memory))


def main() -> None:
    parts = {part.__name__: part for part in (search, clients, replicas, load)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--client-python", default=sys.executable)
    parser.add_argument("--generations", type=int, default=2)
    parser.add_argument("--load-model", default="distilbert/distilgpt2")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--pause", type=float, default=0.0, help="a client's mean, in seconds")
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
