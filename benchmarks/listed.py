"""`auto` on a chat model that lists five log-probabilities, with a begun reply and without.

    python benchmarks/listed.py DATA --out runs/listed

It starts from a one-line instruction, and the model is its own proposer. Resumable.
"""

import argparse
from pathlib import Path

import numpy as np

import bbt
from measuring import measure, table
from servers import CHAT_MODEL, MAX_WAIT, serving
from tasks import ONE_LINERS

MAX_QUERIES, TEST_ROWS = 2600, 300
# A run folder is tied to its address, so each kind of server keeps its port.
SERVERS = {"prefill": ("--port", "8471"), "no-prefill": ("--port", "8472", "--no-prefill")}


def report(kind: str, args: argparse.Namespace) -> list[list[str]]:
    rows, scores = [], []
    with serving(args.model, "--max-logprobs", "5", *SERVERS[kind]) as url:
        model = bbt.open_backend(f"openai:{args.model}", base_url=f"{url}/v1")
        for task in args.tasks:
            start, auto = (
                measure(
                    model,
                    args.data / task,
                    args.out / f"{task}-{kind}-{method}",
                    TEST_ROWS,
                    method=method,
                    instruction=ONE_LINERS[task],
                    max_queries=MAX_QUERIES,
                    max_wait=MAX_WAIT,
                )
                for method in ("none", "auto")
            )
            scores.append((start["accuracy"], auto["accuracy"]))
            spent = (f"{auto[name]:,}" for name in ("queries", "tokens", "members"))
            rows.append([kind, task, *(f"{score:.1f}" for score in scores[-1]), *spent])
            print(*rows[-1], flush=True)
    return [*rows, [kind, "Mean", *(f"{score:.1f}" for score in np.mean(scores, 0)), "", "", ""]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/listed"))
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--tasks", nargs="+", default=list(ONE_LINERS), choices=list(ONE_LINERS))
    parser.add_argument("--servers", nargs="+", default=list(SERVERS), choices=list(SERVERS))
    args = parser.parse_args()
    rows = [row for kind in args.servers for row in report(kind, args)]
    header = ["Server", "Task", "Start", "`auto`", "Queries", "Tokens", "Queries a prediction"]
    print(f"\n{args.model}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
