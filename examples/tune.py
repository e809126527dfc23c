"""Tune a soft prompt on the bundled tickets, then label a new one."""

import bbt

result = bbt.optimize(
    "examples/tickets.csv",
    model="hf:FacebookAI/roberta-base",
    out="runs/demo",
    template="{text} This is about {answer}.",
    method="soft",
    shots=6,
    max_queries=1600,
)
print(result.verdict, result.baseline.score, result.best.score)
print(bbt.load("runs/demo").predict([{"text": "I was charged twice"}]))
