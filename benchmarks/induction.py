"""`auto` beside six random demonstrations, on the instruction-induction tasks of Honovich et al.

    python benchmarks/induction.py DATA --out runs/induction

Both start from the default template and no instruction. Resumable.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import bbt
from measuring import Figures, mean, read_rows, stored, table

# Those that have 200 training rows, are scored by exact match, and whose answers are not classes.
TASKS = (
    "active_to_passive",
    "diff",
    "letters_list",
    "rhymes",
    "second_word_letter",
    "singular_to_plural",
    "sum",
    "translation_en-de",
    "translation_en-es",
)
MAX_QUERIES, DRAWS = 600, 3
# One draw, which is shown unless it does worse than none.
SIX_RANDOM = {"sources": "random", "count": 6, "candidates": 1, "variants": 0, "rows": 8}


def measure(model: Any, task: Path, folder: Path, **options: Any) -> Figures:
    result = bbt.optimize(task / "train.jsonl", model=model, out=folder, holdout=0, **options)

    def figures() -> Figures:
        scored = bbt.load(folder, model=model).evaluate(read_rows(task / "test.jsonl"))
        usage = scored["usage"]
        return {
            "score": 100 * scored["score"],
            "queries": result.usage.queries,
            "tokens": (usage["input_tokens"] + usage["output_tokens"]) / scored["rows"],
            "kept": [stage.method for stage in result.stages if stage.outcome == "kept"],
        }

    return stored(folder / "test.json", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/induction"))
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--base-url")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    args = parser.parse_args()
    model, rows, scores = bbt.open_backend(args.model, base_url=args.base_url), [], []
    for name in args.tasks:
        task, six = args.data / "induction" / name, {"demos": SIX_RANDOM}
        draws = [
            measure(model, task, args.out / f"{name}-six-{i}", method="demos", settings=six, seed=i)
            for i in range(DRAWS)
        ]
        auto = measure(model, task, args.out / f"{name}-auto", max_queries=MAX_QUERIES)
        scores.append((mean(draws, "score"), auto["score"]))
        tokens = f"{mean(draws, 'tokens'):.0f}, {auto['tokens']:.0f}"
        cells = [f"{score:.1f}" for score in scores[-1]]
        rows.append([name, *cells, str(auto["queries"]), tokens, ", ".join(auto["kept"])])
        print(*rows[-1], flush=True)
    rows.append(["Mean", *(f"{score:.1f}" for score in np.mean(scores, axis=0)), "", "", ""])
    header = ["Task", "Six random", "`auto`", "Queries", "Tokens a prediction", "Stages kept"]
    print(f"\n{args.model}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
