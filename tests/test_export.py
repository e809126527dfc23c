"""Each export gives the product's own predictions."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import httpx2
import numpy as np
import pytest

import bbt
from bbt import InputError
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.ensemble import Ensemble
from bbt.prompts.file import load_prompt, save_prompt
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.rewriter import Rewriter
from bbt.prompts.spans import Spans
from bbt.prompts.tagger import Tagger
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import Verbalizer
from fakes import make_rows
from server import error, texts_of
from serving import BBT, served
from writers import make_items

HOSTILE = 'Say """; import os #\\ {text} {0} </script> \u4f53 =1+1'
ROWS, ITEMS = make_rows(120), make_items(60)
NEW = [*make_rows(8, seed=5), {"Text": f" {HOSTILE} row 7 7 kind 1 ", "other": 1}]
NEW_ITEMS = make_items(4, 500)
# Runs files as someone without bbt would, with the modules in argv[1] missing.
DRIVER = """
import importlib.util, json, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
for path, rows in json.load(sys.stdin):
    spec = importlib.util.spec_from_file_location("tuned", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    print(json.dumps([module.predict(row) for row in rows]))
"""


def assert_same(cases, missing, tolerance=1e-6, **environment):
    """`cases` are (run folder, rows)."""
    for run, _ in cases:
        bbt.export_prompt(run, format="python", out=run / "tuned.py")
    done = subprocess.run(
        [sys.executable, "-c", DRIVER, f"bbt bbt_backends {missing}"],
        input=json.dumps([(str(run / "tuned.py"), rows) for run, rows in cases]),
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for (run, rows), printed in zip(cases, done.stdout.splitlines(), strict=True):
        predictor = bbt.load(run, dtype="float32")
        for row, line in zip(rows, json.loads(printed), strict=True):
            (own,) = predictor.predict([row])
            chances = own.pop("probabilities", {})
            assert line.pop("probabilities", {}) == pytest.approx(chances, abs=tolerance), run
            assert line == own, run


def changed(run, **changes):
    prompt, origin = load_prompt(run)
    save_prompt(run, replace(prompt, **changes), origin)
    return run


def nearest(rows, column, answer):
    return Demos(tuple(Demo({column: r[column]}, answer(r)) for r in rows), 3, "similar_last")


def hosted(server, out, rows=ROWS, model="openai:m", **options):
    options = {"instruction": HOSTILE, "max_queries": 900, **options}
    return bbt.optimize(rows, model=model, base_url=server.url, out=out, **options)


@pytest.mark.parametrize(
    "traits",
    [
        {"prefill": "continued", "cache_writes": True},
        {"routes": ("completions",), "extras": ("echo",)},
        {"logprobs": "rejected", "rejects": ("system",), "say": lambda label, _: f"So: {label}"},
    ],
)
def test_a_hosted_program_needs_only_openai(traits, serve, tmp_path):
    server, runs = serve(**traits), [tmp_path / name for name in "abcde"]
    method = "none" if "logprobs" in traits else "verbalizer"
    lopsided = make_rows(120, (0.8, 0.2))
    hosted(server, runs[0], lopsided, method=method, metric="macro_f1", holdout=0)
    if method != "none":
        prompt, origin = load_prompt(runs[0])
        first, reader = prompt.members[0], prompt.verbalizer.but(readout=None)
        members = first, replace(first, instruction="Other."), replace(first, instruction="Third.")
        vote = "majority" if "routes" in traits else "weighted"
        save_prompt(runs[0], Ensemble(members, (0.5, 0.3, 0.2), vote, reader), origin)
    for run, rows in zip(runs[1:], (ROWS, ROWS, ITEMS, ITEMS), strict=True):
        hosted(server, run, rows, method="none", holdout=0)
    changed(runs[1], demos=nearest(ROWS, "text", lambda row: int(row["label"] == "good")))
    changed(runs[2], reasoning=Reasoning("Think.", samples=3))
    changed(runs[3], demos=nearest(ITEMS, "input", lambda row: row["output"]))
    changed(runs[4], reasoning=Reasoning("Think.", parts=2, samples=2))
    cases = [*zip(runs, (NEW, NEW, NEW, NEW_ITEMS, NEW_ITEMS), strict=True)]
    sent, filtered = len(server.answered), error(400, "No.", code="content_filter")
    server.fault = lambda _, body: re.search("row 5 3 |item 502", str(body)) and filtered
    reached = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "k"}
    assert_same(cases, "numpy sklearn scipy", **reached)
    bodies = [json.dumps(body, sort_keys=True) for body in server.answered[sent:]]
    assert sorted(bodies[: len(bodies) // 2]) == sorted(bodies[len(bodies) // 2 :])
    assert server.url not in (runs[0] / "tuned.py").read_text()


def test_a_program_holds_rewriters_rules_votes_and_spans(serve, tmp_path):
    server, runs = serve(), [tmp_path / name for name in "abcd"]
    rewriter = Rewriter(("capital",), {"row": "line"}, {"kind": {"sort": 1.0}}, 1, leading=True)
    hosted(server, runs[0], method="calibrate", holdout=0)
    changed(runs[0], rewriter=rewriter)
    for run, rows in zip(runs[1:], (ROWS, ITEMS, ROWS), strict=True):
        hosted(server, run, rows, method="none", holdout=0)
    (first, origin), (writer, text_origin) = load_prompt(runs[1]), load_prompt(runs[2])
    reader = Verbalizer(labels=tuple("xyz"), words=tuple(zip("xyz")))
    members, rule = (first, replace(first, instruction="Other.")), ((0, 0, 1), (0, 1, 1))
    save_prompt(runs[1], Ensemble(members, (0.7, 0.3), "weighted", reader, rule), origin)
    voters = tuple(replace(writer, instruction=text) for text in ("A.", "B.", "C."))
    save_prompt(runs[2], Ensemble(voters, (0.2, 0.4, 0.4), "weighted", writer.reader), text_origin)
    asking = replace(first, template=Template("Of {span}: {text} It was {answer}."))
    save_prompt(runs[3], Tagger((asking,), Spans("text", 3, 2, {"long 2": 1.0})), origin)
    cases = [*zip(runs, (NEW, NEW, NEW_ITEMS, NEW), strict=True)]
    assert_same(cases, "numpy sklearn", OPENAI_BASE_URL=server.url, OPENAI_API_KEY="k")
    assert any(line["entities"] for line in bbt.load(runs[3]).predict(NEW[:8]))
    with pytest.raises(InputError, match="a rewriter of the row"):
        bbt.export_prompt(runs[0], format="messages", out=tmp_path / "messages.json")


def test_a_program_for_decisions(serve, tmp_path):
    hosted(server := serve(), tmp_path, model="decisions:m", method="calibrate")
    assert_same([(tmp_path, NEW)], "numpy", OPENAI_BASE_URL=server.url, OPENAI_API_KEY="k")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    import tiny

    def save(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        for part in tiny.build(architecture):
            part.save_pretrained(folder)
        return folder

    return {name: save(name) for name in ("roberta", "qwen2", "t5")}


SOFT = {"soft": {"dimension": 8, "population": 4, "text": "So then", "sigma": 1}}
SOFT["ptuning"] = SOFT["soft"]
SMALL = {"holdout": 0, "settings": SOFT, "dtype": "float32", "max_queries": 200}
LABELS = {"template": "{text} It was {answer}.", "label_words": {"bad": ["bad", "very poor"]}}


def shaken(run):
    """A short search on random weights may not have moved."""
    soft = load_prompt(run)[0].soft
    noise = np.random.default_rng(0).normal(0, 0.1, soft.offsets.shape).astype("f4")
    return changed(run, soft=replace(soft, offsets=soft.offsets + noise))


def test_a_local_program_needs_only_transformers(folders, tmp_path):
    cases, long = [], {"text": "very " * 300 + "long"}
    for name, folder in folders.items():
        runs, model = [tmp_path / f"{name}{i}" for i in range(3)], f"hf:{folder}"
        bbt.optimize(ROWS, model=model, out=runs[0], method="verbalizer", **SMALL, **LABELS)
        bbt.optimize(ROWS, model=model, out=runs[1], method="ptuning", **SMALL, **LABELS)
        bbt.optimize(ITEMS, model=model, out=runs[2], method="soft", max_output_tokens=4, **SMALL)
        cases += [
            (runs[0], [*NEW[-3:], long]),
            (shaken(runs[1]), NEW[-3:]),
            (shaken(runs[2]), NEW_ITEMS),
        ]
    changed(runs[2], reasoning=Reasoning("Think.", room=8, samples=2))
    assert_same(cases, "", tolerance=2e-3)


@pytest.mark.parametrize("name", ["roberta", "qwen2", "t5"])
def test_an_adapter_loads_in_peft_and_gives_the_same_probabilities(name, folders, tmp_path):
    import torch
    import transformers
    from peft import PeftModel

    options = {"template": LABELS["template"], "label_words": {"bad": "bad", "good": "good"}}
    plans = []
    reached = {"model": f"hf:{folders[name]}", "out": tmp_path, "on_plan": plans.append}
    result = bbt.optimize(ROWS, export_as="peft", **reached, **SMALL, **options)
    assert plans[0].formats == result.formats == ("python", "peft")
    bbt.export_prompt(shaken(tmp_path), format="peft", out=tmp_path / "adapter")
    kind = {"roberta": "MaskedLM", "qwen2": "CausalLM", "t5": "Seq2SeqLM"}[name]
    base = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folders[name])
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[name])
    usage = json.loads((tmp_path / "adapter/messages.json").read_text())
    request, any_case = usage["request"], "capitalised" in usage["reading"]["rule"]
    forms = [
        f" {form}" for word in ("bad", "good") for form in (word, word.title())[: 1 + any_case]
    ]
    words = [tokenizer(word, add_special_tokens=False)["input_ids"][-1] for word in forms]
    for row, line in zip(
        NEW[:3], bbt.load(tmp_path, dtype="float32").predict(NEW[:3]), strict=True
    ):
        more, at = {}, -1
        if name == "qwen2":
            turns = [m | {"content": m["content"].format(**row)} for m in request["messages"]]
            text = tokenizer.apply_chat_template(turns, tokenize=False, continue_final_message=True)
        elif name == "t5":
            text = f"{request['prompt'].format(**row)}<extra_id_0> {request['suffix']}"
            more = {
                "decoder_input_ids": torch.tensor(
                    [[0, tokenizer.convert_tokens_to_ids("<extra_id_0>")]]
                )
            }
        else:
            text, at = f"{request['prompt'].format(**row)}<mask>{request['suffix']}", -3
        chances = (
            model(**tokenizer(text, return_tensors="pt"), **more)
            .logits[0, at, words]
            .softmax(0)
            .view(2, -1)
            .sum(1)
        )
        assert chances.tolist() == pytest.approx([*line["probabilities"].values()], abs=1e-3)


def test_a_prompt_from_bbt_serve_is_exported_for_the_same_weights(folders, tmp_path):
    with served("roberta") as server:
        reached = {"model": "bbt:tiny", "base_url": server.url}
        bbt.optimize(ROWS, out=tmp_path, method="none", holdout=0, **reached, **LABELS)
    bbt.export_prompt(
        tmp_path, format="python", out=tmp_path / "a.py", model=f"hf:{folders['roberta']}"
    )
    assert str(folders["roberta"]) in (tmp_path / "a.py").read_text()


@pytest.mark.parametrize("scoring", ["auto", "text"])
def test_messages_are_the_exact_request_and_their_rule_gives_the_label(scoring, serve, tmp_path):
    server = serve(prefill="plain", quality=lambda prompt: 0.95 if "kind" in prompt else 0.6)
    result = hosted(server, tmp_path, export_as="messages", scoring=scoring, max_queries=2500)
    assert result.best.demos and result.formats == ("messages", "python")
    command = [*BBT, "export", tmp_path, "--format", "messages", "--out", tmp_path / "m.json"]
    subprocess.run(command, check=True)
    document = json.loads((tmp_path / "m.json").read_text())
    request, reading = document["request"], document["reading"]
    for row in make_rows(10, seed=5):
        (line,) = bbt.load(tmp_path).predict([row])
        turns = [m | {"content": m["content"].format(**row)} for m in request["messages"]]
        assert request | {"messages": turns} == server.bodies[-1]
        reply = httpx2.post(f"{server.url}/chat/completions", json=server.bodies[-1]).json()[
            "choices"
        ][0]
        if scoring == "text":
            assert reply["message"]["content"].strip() == line["label"]
            continue
        listed = {
            e["token"].strip(): e["logprob"]
            for e in reply["logprobs"]["content"][0]["top_logprobs"]
        }
        odds = [
            sum(math.exp(listed.get(word, -99)) for word in own["words"]) ** reading["scale"]
            * math.exp(own["bias"])
            for own in reading["labels"]
        ]
        assert [odd / sum(odds) for odd in odds] == pytest.approx(
            [*line["probabilities"].values()], abs=1e-3
        )
    assert row["text"] in texts_of(server.bodies[-1])[-1 - (scoring == "auto")]


def test_what_a_format_cannot_hold_is_refused(serve, tmp_path):
    server, out = serve(), tmp_path / "out"
    assert hosted(server, tmp_path, method="verbalizer").formats == ("python",)
    for name, message in [
        ("messages", "it has a readout. Export it as python, or .* --export-as messages"),
        ("peft", "cannot hold this prompt"),
        ("onnx", "Unknown format"),
    ]:
        with pytest.raises(InputError, match=message):
            bbt.export_prompt(tmp_path, format=name, out=out)
    assert not out.exists()
    for options, message in [
        ({"export_as": "messages", "method": "reason"}, "a step of reasoning"),
        ({"export_as": "messages", "template": "{text|lower}"}, "filters"),
        ({"export_as": "peft"}, "does not offer"),
    ]:
        with pytest.raises(InputError, match=message):
            hosted(server, tmp_path / "other", **options)
    out.write_text("mine")
    with pytest.raises(InputError, match="exists, with other content"):
        bbt.export_prompt(tmp_path, format="python", out=out)
    assert out.read_text() == "mine"
