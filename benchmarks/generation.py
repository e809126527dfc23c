"""Writing against stock `generate` at the same dtype, and what 8-bit products would do to scores.

python benchmarks/generation.py DATA
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bbt.prompts.demos import Demo, Demos
from bbt.prompts.parser import Parser
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Template
from bbt.service.protocol import GenerateRequest, ScoreRequest
from bbt_backends.hf.backend import LocalBackend
from bbt_backends.hf.load import load_checkpoint
from bbt_backends.hf.modules import Dense
from engine import DEVICE, MODELS, TASK, timed
from measuring import read_rows

WRITER, ROWS, SHOWN, ROOM = "HuggingFaceTB/SmolLM2-135M", 16, 4, 32


def writing(data: Path) -> str:
    rows = read_rows(data / "e2e" / "train.jsonl")
    shown = tuple(Demo({"input": row["input"]}, row["output"][0]) for row in rows[:SHOWN])
    prompt = Prompt(
        Template("Input: {input}\nOutput: {answer}"), Parser(ROOM), demos=Demos(shown, SHOWN)
    )
    texts = prompt.render([{"input": row["input"]} for row in rows[-ROWS:]])
    backend, (model, tokenizer) = LocalBackend.load(WRITER), load_checkpoint(WRITER)
    model.to(DEVICE, backend.dtype)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    batch = tokenizer([t.plain()[0].rstrip() for t in texts], padding=True, return_tensors="pt").to(
        DEVICE
    )
    written = []

    def theirs() -> None:
        ids = model.generate(**batch, max_new_tokens=ROOM, do_sample=False, pad_token_id=0)
        written.append(
            tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        )

    def ours() -> None:
        written.append([one.text for one in backend.generate(GenerateRequest(texts, ROOM))])

    stock, own = timed(theirs), timed(ours)
    same = sum(map(str.__eq__, *written))
    speeds = f"stock {stock:.1f} s, bbt {own:.1f} s, {stock / own:.1f}x"
    return f"Writing: {speeds}; {same} of {ROWS} texts alike"


def in_eight_bits(product: Dense, weight: Tensor) -> None:
    """A scale for each output and each token, which is the finest that FBGEMM's kernels allow."""
    zeros, scales = torch.zeros(len(weight), dtype=torch.long), weight.abs().amax(1) / 127
    quantized = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(quantized, None)

    def multiplied(inputs: Tensor) -> Tensor:
        sizes = inputs.abs().amax(-1, keepdim=True) + 1e-12
        outputs: Tensor = torch.ops.quantized.linear_dynamic(inputs / sizes, packed, True) * sizes
        outputs = outputs if product.bias is None else outputs + product.bias
        return product.activation.in_place(outputs) if product.activation else outputs

    product._product = multiplied  # type: ignore[method-assign]


def eight_bits(name: str, data: Path) -> str:
    rows = read_rows(data / "sst2" / "train.jsonl")[:32]
    texts = tuple(map(Template(TASK["template"]).fill, rows))
    request, scores = ScoreRequest(texts, ("bad", "great", "terrible", "good")), []
    backend, stock = (
        LocalBackend.load(name, device="cpu", dtype="float32"),
        load_checkpoint(name)[0],
    )
    backend.score(request)
    full = timed(lambda: scores.append(backend.score(request)))
    for place, module in backend.engine.model.named_modules():
        if isinstance(module, Dense):
            in_eight_bits(module, stock.get_submodule(place).weight.detach().float())
    small = timed(lambda: scores.append(backend.score(request)))
    errors = np.abs(scores[0] - scores[1])
    moved = f"mean error {errors.mean():.2f}, largest {errors.max():.2f}"
    return f"{name} in 8 bits: {full / small:.2f}x, {moved}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    print(writing(data), flush=True)
    for name in MODELS:
        print(eight_bits(name, data), flush=True)


if __name__ == "__main__":
    main()
