"""Free-text tasks on real models, and over HTTP."""

import json
import subprocess

import pytest

import bbt
import tiny
from server import error, texts_of
from serving import BBT, served
from writers import make_items

CAPITALS = (
    "France Paris, Germany Berlin, Italy Rome, Spain Madrid, Japan Tokyo, Russia Moscow, "
    "China Beijing, Egypt Cairo, Greece Athens, Austria Vienna, Poland Warsaw, Norway Oslo, "
    "Ireland Dublin, Cuba Havana, Iran Tehran, Iraq Baghdad, Portugal Lisbon, Sweden Stockholm, "
    "Hungary Budapest, Finland Helsinki, Denmark Copenhagen, Belgium Brussels, Peru Lima, "
    "Thailand Bangkok"
)
ROWS = [dict(zip(("input", "output"), pair.split(), strict=True)) for pair in CAPITALS.split(", ")]


@pytest.mark.parametrize(
    ("model", "template", "method"),
    [
        (tiny.ROBERTA, "The capital of {input} is {answer}.", "templates"),
        (tiny.SMOL, None, "demos"),
    ],
)
def test_a_real_model_learns_the_capitals(model, template, method, tmp_path):
    backend = bbt.open_backend(f"hf:{model}")
    options = {"template": template, "method": method, "max_queries": 90, "holdout": ROWS[:6]}
    result = bbt.optimize(ROWS[6:], model=backend, out=tmp_path, **options)
    assert result.best.score >= 4 / 6
    assert bbt.load(tmp_path, model=backend).predict(ROWS[:1]) == [{"output": "Paris"}]


@pytest.mark.parametrize("architecture", ["qwen2", "t5", "roberta"])
def test_a_soft_prompt_is_searched_and_used_alike_in_process_and_over_http(architecture, tmp_path):
    settings = {"soft": {"dimension": 8, "population": 4, "text": "So"}}
    options = {"method": "soft", "settings": settings, "holdout": 0, "max_output_tokens": 3}
    with served(architecture) as server:
        remote = {"model": "bbt:tiny", "base_url": server.url}
        result = bbt.optimize(ROWS, out=tmp_path, max_queries=260, **remote, **options)
        predictor = bbt.load(tmp_path, **remote)
        assert result.scoring == "logprobs" and predictor.prompt.soft
        assert predictor.predict(ROWS[:4]) == bbt.load(tmp_path, model=server.backend).predict(
            ROWS[:4]
        )


def test_a_hosted_model_is_optimized_judged_and_used_from_the_command_line(serve, write, tmp_path):
    def filtered(number, body):
        return "item 1003" in texts_of(body)[-1] and error(400, "No.", code="content_filter")

    model = serve(quality=lambda text: 0.9 if text.count("item") > 1 else 0.3, fault=filtered)
    model.say = lambda answer, text: f"Output: {answer}\nAnything else?"
    data, new = write("a.csv", make_items(200)), write("b.jsonl", make_items(5, 1000))

    def command(*words):
        return subprocess.run([*BBT, *map(str, words)], capture_output=True, text=True, check=True)

    reached = ["--model", "openai:m", "--base-url", model.url]
    said = command("optimize", data, *reached, "--out", tmp_path / "r", "--max-queries", 700)
    assert "Verdict: better" in said.stdout and "free text" in said.stderr
    usage = json.loads((tmp_path / "r/result.json").read_text())["usage"]
    assert usage["input_tokens"] + usage["output_tokens"] == model.tokens
    lines = [*map(json.loads, command("predict", tmp_path / "r", new).stdout.splitlines())]
    assert lines[3] == {"output": None, "problem": "refused"}
    assert {line["output"] for line in lines} & {"2000", "2002", "2004"}
    metric = write("m.py", "def short(row, output):\n    return len(output) == 4\n")
    for more in (
        ["--metric", f"{metric}:short"],
        ["--judge", "openai:j", "--judge-base-url", model.url],
    ):
        scored = json.loads(command("evaluate", tmp_path / "r", new, "--json", *more).stdout)
        assert (scored["rows"], scored["rows_refused"]) == (4, 1)
        assert scored["score"] > 0.5


def test_a_reply_that_runs_out_of_room_says_so(serve, tmp_path):
    model = serve(say=lambda answer, text: f"{answer} and so on and on and on")
    options = {"model": "openai:m", "base_url": model.url, "method": "none"}
    result = bbt.optimize(make_items(30), out=tmp_path, max_output_tokens=6, **options)
    assert result.baseline.unread == result.rows.holdout == 10
    assert bbt.load(tmp_path).predict(make_items(1))[0]["problem"] == "unfinished"
