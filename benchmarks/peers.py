"""bbt beside DSPy's MIPROv2 and gepa: one endpoint, one proposer, the same rows and instruction.

    python benchmarks/peers.py DATA --out runs/peers

The peers are installed into OUT/env and run to the end of their light budgets. bbt then gets half
of the tokens that the thriftier one took. The servers count the tokens. Resumable.
"""

import argparse
import json
import os
import subprocess
import venv
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import bbt
from bbt.text import normal_answer
from measuring import Figures, lead, mean, read_rows, stored, table
from servers import CHAT_MODEL, MAX_WAIT, billed, metered, serving
from tasks import ONE_LINERS

PACKAGES = ("dspy[optuna]==3.5.1", "gepa==0.1.4")
PEERS = {"dspy": "DSPy MIPROv2", "gepa": "gepa"}
# The induction task was named before any contestant had been run on one.
INSTRUCTIONS = {
    "sst2": ONE_LINERS["sst2"],
    "trec": ONE_LINERS["trec"],
    "induction/translation_en-es": "Translate the word into Spanish.",
}
ANSWER_ROOM = 32
# bbt's stored replies are tied to an address, so each of its runs keeps a port.
_FIRST_PORT = 8480


def make_job(name: str, args: argparse.Namespace) -> Figures:
    def shaped(row: Figures) -> Figures:
        return {
            "text": row.get("text") or row["input"],
            "right": row.get("output") or [row["label"]],
        }

    pool = read_rows(args.data / name / "train.jsonl")
    rows = [shaped(pool[i]) for i in np.random.default_rng(0).permutation(len(pool))[: args.rows]]
    return {
        "model": args.model,
        "proposer": args.proposer,
        "instruction": INSTRUCTIONS[name],
        "labels": sorted({row["label"] for row in pool if "label" in row}),
        "room": ANSWER_ROOM,
        "train": rows[: len(rows) // 2],
        "validation": rows[len(rows) // 2 :],
        "test": [*map(shaped, read_rows(args.data / name / "test.jsonl")[: args.tested])],
    }


def install(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
        (folder / "installed").touch()
    return python


def run_peer(name: str, folder: Path, python: Path, urls: list[str]) -> Figures:
    """Choosing its set-up and the test are not on its bill, nor are replies that it has kept."""
    folder.mkdir(exist_ok=True)
    # For bbt's readers of replies, which need only NumPy.
    environment = os.environ | {"PYTHONPATH": str(Path(bbt.__file__).parents[1])}
    environment["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or DSPy fetches a price list

    def step(step: str, urls: list[str]) -> Figures:
        if not (record := folder / f"{step}.json").exists():
            script = Path(__file__).with_name("rivals.py")
            command = [*map(str, (python, script, name, step, folder, *urls))]
            with (folder / f"{step}.log").open("a") as log:
                subprocess.run(command, env=environment, stdout=log, stderr=log, check=True)
        return dict(json.loads(record.read_text()))

    setup = step("choose", urls)["setup"]
    with metered(urls, tally := folder / "tokens", 0) as counted:
        step("optimize", counted)
    return step("test", urls) | {"setup": setup, "tokens": billed(tally)}


def run_bbt(job: Figures, folder: Path, urls: list[str], port: int, **options: Any) -> Figures:
    column = "label" if job["labels"] else "output"
    rows = [
        {"text": row["text"], column: row["right"][0] if job["labels"] else row["right"]}
        for row in job["train"] + job["validation"]
    ]
    options |= {"instruction": job["instruction"], "holdout": 0, "max_wait": MAX_WAIT}
    with metered(urls, tally := folder.with_suffix(".tokens"), port) as (model, proposer):
        options |= {"model": f"openai:{job['model']}", "base_url": f"{model}/v1"}
        options |= {"proposer": f"openai:{job['proposer']}", "proposer_base_url": f"{proposer}/v1"}
        result = bbt.optimize(rows, out=folder, **options)

    def tested() -> Figures:
        lines = bbt.load(folder, base_url=f"{urls[0]}/v1", max_wait=MAX_WAIT).predict(job["test"])
        hits = [
            line.get("problem") != "unread"
            and normal_answer(line[column]) in map(normal_answer, row["right"])
            for line, row in zip(lines, job["test"], strict=True)
        ]
        return {"hits": hits, "unread": sum(line.get("problem") == "unread" for line in lines)}

    kept = ", ".join(stage.method for stage in result.stages if stage.outcome == "kept")
    return stored(folder / "test.json", tested) | {"setup": kept, "tokens": billed(tally)}


def contest(
    name: str, args: argparse.Namespace, python: Path, urls: list[str]
) -> dict[str, Figures]:
    (folder := args.out / Path(name).name).mkdir(exist_ok=True)
    job = stored(folder / "job.json", partial(make_job, name, args))
    with ThreadPoolExecutor() as pool:
        peers = pool.map(lambda peer: run_peer(peer, folder / peer, python, urls), PEERS)
        found = dict(zip(PEERS.values(), peers, strict=True))
        cap = min(peer["tokens"] for peer in found.values()) // 2
        port = _FIRST_PORT + 2 * list(INSTRUCTIONS).index(name)
        run = partial(run_bbt, job, urls=urls, max_tokens=cap)
        best = text = pool.submit(run, folder / "bbt", port=port)
        if job["labels"]:  # free text is read from text either way
            text = pool.submit(run, folder / "bbt-text", port=port + 1, scoring="text")
        found |= {"bbt": best.result(), "bbt, `--scoring text`": text.result()}
    return found


def mean_lead(old: list[Figures], new: list[Figures]) -> str:
    """Tasks count alike, whatever their rows, so the interval is a normal one over their means."""
    gains = [100.0 * np.subtract(b["hits"], a["hits"]) for a, b in zip(old, new, strict=True)]
    gain = np.mean([own.mean() for own in gains])
    margin = 1.96 * np.sqrt(sum(own.var(ddof=1) / len(own) for own in gains)) / len(gains)
    return f"{gain:+.1f} ({gain - margin:+.1f} to {gain + margin:+.1f})"


def report(results: dict[str, dict[str, Figures]]) -> str:
    rows, runs = [], defaultdict[str, list[Figures]](list)
    for task, found in results.items():
        best = max((found[title] for title in PEERS.values()), key=lambda peer: sum(peer["hits"]))
        for title, own in found.items():
            ahead = lead(best["hits"], own["hits"]) if title.startswith("bbt") else ""
            figures = [f"{100 * np.mean(own['hits']):.1f}", ahead, str(own["unread"])]
            rows.append([task, title, *figures, f"{own['tokens']:,}", own["setup"]])
            runs[title].append(own)
    scores = {title: np.mean([np.mean(run["hits"]) for run in runs[title]]) for title in runs}
    better = runs[max(PEERS.values(), key=scores.__getitem__)]
    for title, every in runs.items():
        ahead = mean_lead(better, every) if title.startswith("bbt") else ""
        tokens = f"{mean(every, 'tokens'):,.0f}"
        rows.append(["Mean", title, f"{100 * scores[title]:.1f}", ahead, "", tokens, ""])
    header = ["Task", "", "Score", "Lead over the better peer", "Unparseable", "Tokens", "Set-up"]
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/peers"))
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--proposer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument(
        "--tasks", nargs="+", default=list(INSTRUCTIONS), choices=list(INSTRUCTIONS)
    )
    parser.add_argument("--rows", type=int, default=200, help="to learn from")
    parser.add_argument("--tested", type=int, default=300)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    python = install(args.out.resolve() / "env")
    with (
        serving(args.model, "--max-logprobs", "5") as model,
        serving(args.proposer, "--max-logprobs", "5", "--cache-mib", "6000") as proposer,
        ThreadPoolExecutor() as pool,
    ):
        found = pool.map(lambda task: contest(task, args, python, [model, proposer]), args.tasks)
        results = dict(zip(args.tasks, found, strict=True))
    print(f"{args.model}, with {args.proposer} as the proposer\n\n{report(results)}")


if __name__ == "__main__":
    main()
