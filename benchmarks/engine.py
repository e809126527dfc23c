"""Queries a second at the BBT paper's settings, against stock transformers on one padded batch.

    python benchmarks/engine.py DATA

One call is 32 SST-2 rows behind 50 prompt tokens. bbt's figure is a whole `bbt.optimize` of
method `bbt`, so it includes tokenizing, CMA-ES, the projection, the journal and selection.
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

import bbt
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt.prompts.template import Template
from bbt.service.protocol import ScoreRequest
from bbt_backends.hf.backend import LocalBackend
from bbt_backends.hf.kinds import Kind, kind_of
from bbt_backends.hf.load import load_checkpoint, pick_device
from bbt_backends.hf.modules import Dense, Focus
from bbt_backends.hf.tune import fast_dtypes, prefers_onednn
from tasks import TASKS

T = TypeVar("T")
MODELS = ["FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M"]
TASK = TASKS["sst2"]
FILLER = tuple(range(1000, 1050))
DEVICE = pick_device("auto")


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def peak_mib() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    # Linux counts in KiB, macOS in bytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        20 if sys.platform == "darwin" else 10
    )


def apart(work: Callable[..., T], *args: Any) -> T:
    """Run in a fresh process, whose peak memory is then this work's own."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


@torch.inference_mode()
def product_peak(dtype: torch.dtype) -> float:
    """The best GFLOP/s of a bare matrix product, over a few shapes and both CPU libraries."""
    rates = []
    size = 1 if DEVICE.type == "cpu" else 4
    for rows, inner, outer in size * np.array([(2048, 768, 3072), (2048, 3072, 768)]):
        inputs = torch.randn(1, rows, inner, device=DEVICE).to(dtype)
        for onednn in {False, prefers_onednn(DEVICE, dtype)}:
            weight = torch.randn(outer, inner, device=DEVICE).half().float()
            product = Dense(weight, None, Focus())
            product.dtype = dtype
            product.settle(onednn=onednn)
            best = min(timed(lambda: product(inputs)) for _ in range(12))  # noqa: B023
            rates.append(2 * rows * inner * outer / best / 1e9)
    return float(max(rates))


def tuned(name: str, data: Path, generations: int) -> dict[str, Any]:
    backend = LocalBackend.load(name)
    optimize = bbt.optimize  # Its imports, like model loading, are outside every figure here.
    products = [module for module in backend.engine.model.modules() if isinstance(module, Dense)]
    before = sum(product.flops for product in products)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        result = optimize(
            data,
            model=backend,
            out=out,
            method="bbt",
            settings={"bbt": {"calls": 20 * generations}},
            max_queries=10**7,
            shots=16,
            holdout=0,
            **TASK,
        )
        seconds = time.perf_counter() - start
        train = json.loads(Path(out, "run.json").read_text())["split"]["train"]
    return {
        "rate": result.usage.queries / seconds,
        "gflops": (sum(product.flops for product in products) - before) / seconds / 1e9,
        "memory": peak_mib(),
        "dtype": backend.dtype,
        "engine": backend.facts.engine,
        "train": train,
    }


@torch.inference_mode()
def stock(name: str, texts: list[str], dtype: torch.dtype, calls: int) -> tuple[float, float]:
    """Queries a second and peak memory, scoring as the paper's code does: a call a batch."""
    model, tokenizer = load_checkpoint(name)
    model.to(DEVICE, dtype)
    masked = kind_of(model.config) is Kind.MASKED
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    template = TASK["template"] if masked else TASK["template"].partition(" {answer}")[0]
    rows = tokenizer([template.format(text=t, answer=tokenizer.mask_token) for t in texts])
    ids = [[*row[: int(masked)], *FILLER, *row[int(masked) :]] for row in rows["input_ids"]]
    batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(DEVICE)
    extra = {} if masked else {"use_cache": False}
    model(**{key: value[:1] for key, value in batch.items()}, **extra)
    seconds = statistics.median(timed(lambda: model(**batch, **extra)) for _ in range(calls))
    return len(texts) / seconds, peak_mib()


def growth(name: str, texts: list[str], sizes: list[tuple[int, int]]) -> list[float]:
    """Peak memory after scoring each (members, rows) in turn. A peak never falls."""
    backend = LocalBackend.load(name)
    facts, template = backend.facts, Template(TASK["template"])
    base = SoftPrompt(Placement(FILLER, facts.start_tokens), np.zeros((1, 50, facts.width), "f4"))
    subspace = Subspace(0, 500, 50, facts.width, facts.scales[:1])
    peaks = []
    for members, rows in sizes:
        points = np.random.default_rng(0).standard_normal((members, 500))
        rendered = tuple(template.fill({"text": text}) for text in texts[:rows])
        soft = Population(base, subspace, points)
        backend.score(ScoreRequest(rendered, ("bad", "great"), soft, relative=True))
        peaks.append(peak_mib())
    return peaks


def rounding(name: str, texts: list[str]) -> tuple[float, float]:
    """The mean and the largest move of a word's log-probability, from float32 to bfloat16."""
    rendered = tuple(Template(TASK["template"]).fill({"text": text}) for text in texts)
    request = ScoreRequest(rendered, ("bad", "great", "terrible", "good"))
    full, half = (LocalBackend.load(name, dtype=d).score(request) for d in ("float32", "bfloat16"))
    return float(np.abs(full - half).mean()), float(np.abs(full - half).max())


def randomised(name: str, folder: str) -> str:
    config = transformers.AutoConfig.from_pretrained(name)
    masked = kind_of(config) is Kind.MASKED
    loader: Any = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    loader.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def report(name: str, data: Path, args: argparse.Namespace) -> None:
    texts = [json.loads(line)["text"] for line in data.read_text("utf-8").splitlines()]
    ours = apart(tuned, name, data, args.generations)
    call = [texts[i] for i in ours["train"]]
    full, full_memory = apart(stock, name, call, torch.float32, 3)
    # Without hardware for it, bfloat16 is emulated so slowly that a few rows must do.
    native = torch.bfloat16 in fast_dtypes(DEVICE)
    half, half_memory = apart(
        stock, name, call if native else call[:2], torch.bfloat16, 3 if native else 1
    )
    peak = product_peak(ours["dtype"])
    print(f"({ours['engine']})\n\n| | Queries/s | Ratio | Peak MiB |\n|---|---|---|---|")
    for label, rate, memory in (
        ("Stock float32", full, full_memory),
        ("Stock bfloat16" + ("" if native else " (emulated, 2 rows)"), half, half_memory),
        ("bbt", ours["rate"], ours["memory"]),
    ):
        print(f"| {label} | {rate:.1f} | {rate / full:.2f}x | {memory:,.0f} |")
    print(f"\nProducts: {ours['gflops']:.0f} of {peak:.0f} GFLOP/s, {ours['gflops'] / peak:.0%}")
    print("bfloat16 error: mean {:.3f}, largest {:.3f}".format(*apart(rounding, name, texts[:16])))
    sizes = [(32, 2), (128, 2), (1, 100), (1, 400)]
    peaks = apart(growth, name, texts, sizes)
    steps = (f"{mib:,.0f} after {m} x {n}" for (m, n), mib in zip(sizes, peaks, strict=True))
    print(f"Peak MiB by members x rows: {', '.join(steps)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--generations", type=int, default=2, help="of 20 calls each")
    parser.add_argument(
        "--random-weights", action="store_true", help="needs only a model's config and tokenizer"
    )
    args = parser.parse_args()
    print(
        f"torch {torch.__version__}, transformers {transformers.__version__}, {DEVICE}, "
        f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            model = apart(randomised, name, folder) if args.random_weights else name
            print(f"\n{name}{', random weights' * args.random_weights}", end=" ", flush=True)
            report(model, args.data / "sst2" / "train.jsonl", args)


if __name__ == "__main__":
    main()
