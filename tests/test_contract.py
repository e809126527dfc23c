"""What holds on every backend. llama-server is the real one."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

import bbt
import llama
from bbt.prompts.template import Template
from bbt.runs.models import Models
from bbt.service.budget import Caps
from bbt.service.gateway import estimate, open_gateway
from bbt.service.ledger import Ledger
from bbt.service.protocol import Capability, GenerateRequest, ScoreRequest
from bbt.service.throttle import Throttle
from fakes import make_rows
from server import Server
from serving import served, standing_in

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE, INSTRUCTION = "{text}\nIt is {answer}", "Say bad or good."
ROWS = [
    {**row, "text": f"{'Awful' if row['label'] == 'bad' else 'Lovely'}: {row['text']}"}
    for row in make_rows(24)
]
SCRIPTED = {
    "top 5": {},
    "text": {"logprobs": "ignored"},
    "reasoning": {"reasons": "optional", "most_top": 1},
    "chosen tokens": {"most_top": 20, "prefill": "continued", "extras": ("ids",)},
    "completions": {"routes": ("completions",), "extras": ("echo",)},
    "decisions": {},
}
LOCAL = {"hf masked": "roberta", "hf causal": "llama", "hf seq2seq": "t5"}
SERVED = {"bbt masked": "roberta", "bbt causal": "llama", "bbt seq2seq": "t5"}


@pytest.fixture(
    scope="module", params=[*LOCAL, *SERVED, *SCRIPTED, "vllm", "sglang", "llama-server"]
)
def backend(request, chat_folder):
    with ExitStack() as stack:
        if request.param in LOCAL:
            from bbt_backends.hf.backend import LocalBackend
            from tiny import build

            yield LocalBackend("tiny", *build(LOCAL[request.param]), dtype="float32")
        elif request.param in SERVED:
            url = stack.enter_context(served(SERVED[request.param])).url
            yield bbt.open_backend("bbt:tiny", base_url=url)
        elif request.param in ("vllm", "sglang"):
            url = stack.enter_context(standing_in(chat_folder)).url
            yield bbt.open_backend(f"{request.param}:{chat_folder}", base_url=url)
        elif request.param in SCRIPTED:
            server = stack.enter_context(Server(context=400, **SCRIPTED[request.param]))
            scheme = "decisions" if request.param == "decisions" else "openai"
            yield bbt.open_backend(f"{scheme}:scripted", base_url=server.url)
        elif llama.PROGRAM:
            url = stack.enter_context(llama.serve(SMOLLM, context=256))
            yield bbt.open_backend("openai:smollm", base_url=url)
        else:
            pytest.skip("llama-server is not installed; `make llama` installs it")


def asking(rows, answers=("bad", "good")):
    texts = tuple(Template(TEMPLATE).fill(row, INSTRUCTION) for row in rows)
    return ScoreRequest(texts, answers, any_case=True)


@pytest.fixture(scope="module")
def ready(backend):
    return Models(backend).probed({"model": asking(ROWS[:3])}, Ledger(Caps()), Throttle()).model


def score(backend, request):
    return open_gateway(backend).score([request])[0][0]


def test_scores_are_log_probabilities_that_differ_between_rows(ready):
    scores = score(ready, asking(ROWS[:12]))
    assert scores.shape == (12, 2) and np.isfinite(scores).all()
    assert (np.exp(scores).sum(axis=1) < 1.01).all() and np.ptp(scores, axis=0).all()


def test_a_row_depends_neither_on_its_neighbours_nor_on_the_order_of_labels(ready):
    together = score(ready, asking(ROWS[:3]))
    assert score(ready, asking(ROWS[1:2]))[0] == pytest.approx(together[1], abs=0.05)
    swapped = score(ready, asking(ROWS[:3], ("good", "bad")))
    assert swapped[:, ::-1] == pytest.approx(together, abs=0.05)


def test_listed_tokens_are_ordered_spelled_and_agree_with_the_scores(ready):
    top = ready.facts.top_tokens
    assert bool(top) == (Capability.TOP_TOKENS in ready.facts.capabilities)
    (replies,) = open_gateway(ready).replies([replace(asking(ROWS[:3]), top=top)])
    assert replies.tokens.shape == replies.logprobs.shape == (3, top)
    assert np.isfinite(replies.scores).all()
    if not ready.facts.name.startswith(("vllm", "sglang")):  # whose list replaces chosen tokens
        assert replies.scores == pytest.approx(score(ready, asking(ROWS[:3])), abs=0.05)
    if top:
        assert (replies.logprobs[:, :-1] >= replies.logprobs[:, 1:]).all()
        assert (np.exp(replies.logprobs).sum(axis=1) < 1.01).all() and replies.tokens[:, 0].all()


def test_the_estimate_covers_the_bill(ready):
    gateway, request = open_gateway(ready), asking(ROWS[4:9])
    gateway.score([request])
    spent, expected = gateway.ledger.spent, estimate(ready, request)
    assert spent.queries == expected.queries == 5
    assert expected.input_tokens / 2 < spent.input_tokens <= expected.input_tokens


def test_a_row_past_the_context_is_cut(ready):
    gateway = open_gateway(ready)
    (scores,) = gateway.score([asking([{"text": ROWS[0]["text"] + " and so on" * 900}])])
    assert np.isfinite(scores).all() and len(gateway.cut) == 1


def test_it_writes_within_the_limit_and_by_the_seed_or_says_that_it_cannot(ready):
    text = Template("{text}\nInstruction: ").fill({"text": "Write an instruction."})
    request = GenerateRequest((text,), 6, temperature=0.9, seed=3)
    gateway = open_gateway(ready)
    if {Capability.GENERATION, Capability.MASK_FILLING}.isdisjoint(ready.facts.capabilities):
        with pytest.raises(bbt.InputError, match="cannot"):
            gateway.generate(request)
        return
    assert gateway.generate(request) == gateway.generate(request) != [""]
    assert 0 < gateway.ledger.spent.output_tokens <= 12


@pytest.mark.parametrize(("method", "cap"), [("demos", 70), ("auto", 110)])
def test_a_run_holds_its_cap_replays_for_nothing_and_predicts_its_own_score(
    method, cap, backend, tmp_path
):
    options = {"template": TEMPLATE, "instruction": INSTRUCTION, "holdout": ROWS[18:]}
    options |= {"method": method, "settings": {"demos": {"count": 2, "rows": 8}}}
    options |= {"model": backend, "max_queries": cap}
    result = bbt.optimize(ROWS[:18], out=tmp_path / "run", **options)
    assert 0 < result.usage.queries <= cap
    shutil.copytree(tmp_path / "run", tmp_path / "again")
    (tmp_path / "again" / "result.json").unlink()
    again = bbt.optimize(ROWS[:18], out=tmp_path / "again", **options)
    assert (again.usage, again.best) == (result.usage, result.best)
    kept = result.baseline if result.verdict == "worse" else result.best
    assert bbt.load(tmp_path / "run", model=backend).evaluate(ROWS[18:])["score"] == kept.score
