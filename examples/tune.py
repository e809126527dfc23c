"""Tune a prompt on the bundled tickets, label a new one, and export the prompt as one file."""

import bbt

result = bbt.optimize(
    "examples/tickets.csv",
    model="hf:FacebookAI/roberta-base",
    out="runs/demo",
    max_queries=600,
)
print(result.verdict, result.baseline.score, result.best.score)
print(bbt.load("runs/demo").predict([{"text": "I was charged twice"}]))
bbt.export_prompt("runs/demo", format="python", out="runs/demo/tickets.py")
