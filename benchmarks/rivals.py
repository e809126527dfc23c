"""One step of DSPy's MIPROv2 or of gepa, for peers.py. It runs in the peers' own environment.

    python rivals.py dspy|gepa choose|optimize|test FOLDER TASK_URL PROPOSER_URL

FOLDER/../job.json holds the task. Both peers' replies are read with bbt's own readers, which is
more lenient than their defaults. Replies are kept on disk, so a stopped step buys none again.
"""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any

import diskcache
import dspy
import gepa
import requests
from dspy.adapters.base import Prompt, user_message
from dspy.lm15 import Message
from dspy.utils.exceptions import AdapterParseError
from gepa.adapters.default_adapter.default_adapter import DefaultAdapter, EvaluationResult

from bbt.prompts.reply import find_answer
from bbt.text import normal_answer

Row = dict[str, Any]
Messages = list[dict[str, str]]
THREADS, PROPOSER_ROOM = 16, 256
# The words that begin the reply, for a set-up that has some.
LEADS = {"plain": "", "begun": "Answer:", "sentence": "The answer is", "label": "Label:"}
FENCE = "```"


class Task:
    def __init__(self, folder: Path, task_url: str, proposer_url: str) -> None:
        self.job = json.loads((folder.parent / "job.json").read_text())
        self.folder, self.urls = folder, {"model": task_url, "proposer": proposer_url}

    def read(self, reply: str) -> str | None:
        """None if the reply gives no answer."""
        if labels := tuple(self.job["labels"]):
            found = find_answer(reply, labels)
            return labels[found.answer] if found else None
        return reply.strip().partition("\n")[0] or None

    def score(self, right: list[str], reply: str) -> float:
        said = self.read(reply)
        return float(said is not None and normal_answer(said) in map(normal_answer, right))

    def mean(self, rows: list[Row], replies: list[str]) -> float:
        return sum(map(self.score, (row["right"] for row in rows), replies)) / len(rows)


class Lenient(dspy.ChatAdapter):  # type: ignore[misc]
    """For the proposer, whose reply is taken whole where it lacks DSPy's field markers."""

    def __init__(self) -> None:
        super().__init__(use_json_adapter_fallback=False)

    def parse(self, signature: Any, completion: str) -> Any:
        try:
            return super().parse(signature, completion)
        except AdapterParseError:
            last = completion.partition("[[ ## completed")[0].rpartition("## ]]")[2]
            return dict.fromkeys(signature.output_fields, last.strip())


class Bare(Lenient):
    """The task's instruction, inputs and answers as plain turns, with no field markers."""

    def __init__(self, lead: str) -> None:
        super().__init__()
        self.lead = lead

    def format(self, signature: Any, demos: list[Row], inputs: Row) -> Any:
        if "text" not in signature.input_fields:
            return super().format(signature, demos, inputs)
        turns = []
        for demo in demos:
            reply = f"{self.lead} {demo['answer']}".strip()
            turns += [user_message(demo["text"]), Message.assistant(reply)]
        turns += [
            user_message(inputs["text"]),
            *([Message.assistant(self.lead)] if self.lead else []),
        ]
        return Prompt(system=signature.instructions, messages=tuple(turns))


class Dspy:
    setups = ("chat adapter", *LEADS)

    def __init__(self, task: Task, setup: str) -> None:
        self._task, job = task, task.job
        dspy.configure_cache(disk_cache_dir=str(task.folder / "cache"))

        def model(role: str, **options: Any) -> Any:
            reached = {"api_base": f"{task.urls[role]}/v1", "api_key": "none", "timeout": 3600}
            return dspy.LM(f"openai/{job[role]}", model_type="chat", **reached, **options)

        self._model = model("model", temperature=0.0, max_tokens=job["room"] + 16)
        self._proposer = model("proposer", temperature=1.0, max_tokens=PROPOSER_ROOM)
        dspy.configure(lm=self._model, adapter=Bare(LEADS[setup]) if setup in LEADS else Lenient())
        self._program = dspy.Predict(dspy.Signature("text -> answer", job["instruction"]))

    def trial(self) -> list[str]:
        """With four demonstrations, as MIPROv2 will show some."""
        self._program.demos = self._examples("train")[:4]
        return self._replies(self._task.job["validation"])

    def optimize(self) -> None:
        def metric(example: Any, prediction: Any, trace: Any = None) -> bool:
            return bool(self._task.score(example.right, prediction.answer))

        optimizer = dspy.MIPROv2(
            metric, self._proposer, self._model, auto="light", num_threads=THREADS, max_errors=10**6
        )
        sets = {"trainset": self._examples("train"), "valset": self._examples("validation")}
        # The program is one predictor, so a description of its code would only cost tokens.
        tuned = optimizer.compile(self._program, **sets, program_aware_proposer=False)
        tuned.save(str(self._task.folder / "program.json"))

    def test(self) -> list[str]:
        self._program.load(str(self._task.folder / "program.json"))
        return self._replies(self._task.job["test"])

    def _examples(self, part: str) -> list[Any]:
        rows = self._task.job[part]
        return [dspy.Example(**row, answer=row["right"][0]).with_inputs("text") for row in rows]

    def _replies(self, rows: list[Row]) -> list[str]:
        def reply(row: Row) -> str:
            try:
                return str(self._program(text=row["text"]).answer)
            except AdapterParseError:
                return ""

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(reply, rows))


class Batched(DefaultAdapter):  # type: ignore[misc]
    """gepa calls a function row by row, so a batch's replies are first fetched together."""

    def __init__(self, peer: "Gepa") -> None:
        super().__init__(peer.answer, peer.mark)
        self._peer = peer

    def evaluate(
        self, batch: list[Row], candidate: dict[str, str], capture_traces: bool = False
    ) -> Any:
        self._peer.replies(candidate["instruction"], batch)
        return super().evaluate(batch, candidate, capture_traces)


class Gepa:
    setups = tuple(LEADS)

    def __init__(self, task: Task, setup: str) -> None:
        self._task, self._lead = task, LEADS[setup]
        self._cache, self._reflections = diskcache.Cache(task.folder / "cache"), count()

    def trial(self) -> list[str]:
        return self.replies(self._task.job["instruction"], self._task.job["validation"])

    def optimize(self) -> None:
        job = self._task.job
        train, validation = (
            [{**row, "input": row["text"]} for row in job[part]] for part in ("train", "validation")
        )
        # gepa has no presets. This is what dspy.GEPA calls light, for one predictor.
        trials = int(4 * math.log2(6))
        budget = 6 * 5 + trials * 35 + (2 + (trials + 1) // 5) * len(validation)
        result = gepa.optimize(
            {"instruction": job["instruction"]},
            train,
            validation,
            adapter=Batched(self),
            reflection_lm=self._reflect,
            max_metric_calls=budget,
        )
        (self._task.folder / "program.json").write_text(json.dumps(result.best_candidate))

    def test(self) -> list[str]:
        best = json.loads((self._task.folder / "program.json").read_text())
        return self.replies(best["instruction"], self._task.job["test"])

    def replies(self, instruction: str, rows: list[Row]) -> list[str]:
        system = {"role": "system", "content": instruction}
        asked = ([system, {"role": "user", "content": row["text"]}] for row in rows)
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(self.answer, asked))

    def answer(self, messages: Messages) -> str:
        begun = [{"role": "assistant", "content": self._lead}] * bool(self._lead)
        return self._chat(
            "model", messages + begun, temperature=0, max_tokens=self._task.job["room"]
        )

    def mark(self, row: Row, reply: str) -> Any:
        score = self._task.score(row["right"], reply)
        said = "Correct." if score else "Incorrect."
        return EvaluationResult(score, f"{said} The right answer is {row['right'][0]!r}.")

    def _reflect(self, prompt: str) -> str:
        """A small model leaves out the fence, and all its musing would become the instruction."""
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": FENCE}]
        options = {"seed": next(self._reflections), "max_tokens": PROPOSER_ROOM, "stop": FENCE}
        return FENCE + self._chat("proposer", messages, temperature=1.0, **options) + FENCE

    def _chat(self, role: str, messages: Messages, **options: Any) -> str:
        body = {"model": self._task.job[role], "messages": messages, **options}
        if (key := json.dumps(body)) not in self._cache:
            url = f"{self._task.urls[role]}/v1/chat/completions"
            response = requests.post(url, json=body, timeout=3600)
            response.raise_for_status()
            self._cache[key] = response.json()["choices"][0]["message"]["content"]
        return str(self._cache[key])


def main(name: str, step: str, path: str, task_url: str, proposer_url: str) -> None:
    task = Task(Path(path), task_url, proposer_url)
    peer: type[Dspy | Gepa] = Dspy if name == "dspy" else Gepa
    found: Row = {}
    if step == "choose":
        rows = task.job["validation"]
        scores = {setup: task.mean(rows, peer(task, setup).trial()) for setup in peer.setups}
        found = {"setup": max(scores, key=scores.__getitem__), "scores": scores}
    else:
        chosen = peer(task, json.loads((task.folder / "choose.json").read_text())["setup"])
        if step == "optimize":
            chosen.optimize()
        else:
            replies, right = chosen.test(), (row["right"] for row in task.job["test"])
            unread = sum(task.read(reply) is None for reply in replies)
            found = {"hits": [*map(task.score, right, replies)], "unread": unread}
    (task.folder / f"{step}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
