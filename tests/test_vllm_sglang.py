"""`vllm:` and `sglang:`, against a stand-in that scores their requests with stock transformers."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch

import bbt
import tiny
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt.prompts.template import Template
from bbt.runs.models import Models
from bbt.service.budget import Caps
from bbt.service.gateway import open_gateway
from bbt.service.ledger import Ledger
from bbt.service.protocol import Capability, ScoreRequest
from bbt.service.throttle import Throttle
from bbt_backends.hosted.vllm import as_torch_saves
from fakes import TEMPLATE, make_rows
from serving import standing_in

pytestmark = pytest.mark.parametrize("scheme", ["vllm", "sglang"])
TEXTS = tuple(Template(TEMPLATE).fill({"text": text}) for text in ("Superb.", "A <|im_end|> bore."))
REQUEST = ScoreRequest(TEXTS, ("bad", "very good", "very bad"))


def probed(scheme, name, url):
    backend = bbt.open_backend(f"{scheme}:{name}", base_url=url)
    return Models(backend).probed({"model": REQUEST}, Ledger(Caps()), Throttle()).model


@pytest.fixture(scope="module")
def trained():
    with standing_in(tiny.CHAT) as server:
        yield server, bbt.open_backend(f"hf:{tiny.CHAT}", dtype="float32")


def test_a_trained_model_scores_as_it_does_in_this_process(scheme, trained):
    server, local = trained
    remote = probed(scheme, tiny.CHAT, server.url)
    facts = remote.facts
    assert (facts.width, facts.scales[0]) == (local.facts.width, local.facts.scales[0])
    base = SoftPrompt.blank(Placement(remote.tokenize("Read:"), facts.start_tokens), facts.width)
    points = np.random.default_rng(0).normal(size=(2, 4))
    soft = Population(base, Subspace(0, 4, 2, facts.width, facts.scales), points)
    for request in (REQUEST, replace(REQUEST, texts=TEXTS[:1], soft=soft)):
        assert open_gateway(remote).score([request])[0] == pytest.approx(
            local.score(request), abs=1e-3
        )
    (listed,) = open_gateway(remote).replies([replace(REQUEST, top=20)])
    assert listed.tokens.tolist() == local.list_top(replace(REQUEST, top=20)).tokens.tolist()


@pytest.mark.parametrize("embeds", ["refused", "ignored", "foreign"])
def test_no_soft_search_starts_where_embeddings_do_not_work(scheme, embeds, chat_folder, tmp_path):
    with standing_in(chat_folder, embeds) as server:
        assert (
            Capability.SOFT_INPUT not in probed(scheme, chat_folder, server.url).facts.capabilities
        )
        options = {"model": f"{scheme}:{chat_folder}", "base_url": server.url, "method": "soft"}
        with pytest.raises(bbt.InputError, match="needs soft prompts"):
            bbt.optimize(make_rows(24), out=tmp_path, template=TEMPLATE, **options)


def test_a_soft_search_is_billed_replayed_and_predicts(scheme, chat_folder, tmp_path):
    with standing_in(chat_folder) as server:
        options = {"model": f"{scheme}:{chat_folder}", "base_url": server.url, "method": "soft"}
        options |= {"settings": {"soft": {"dimension": 4, "population": 4}}, "max_queries": 75}
        options |= {"template": TEMPLATE, "shots": 2, "holdout": make_rows(4, seed=1)}
        result = bbt.optimize(make_rows(24), out=tmp_path, **options)
        assert result.best.soft_vectors and len(server.bodies) <= result.usage.queries <= 75
        (tmp_path / "result.json").unlink()
        sent = len(server.bodies)
        assert bbt.optimize(make_rows(24), out=tmp_path, **options).usage == result.usage
        assert len(server.bodies) == sent
        assert bbt.load(tmp_path).evaluate(options["holdout"])["score"] == result.best.score


def test_a_model_that_cannot_be_tokenized_here_is_refused(scheme, tiny_folder, tmp_path):
    for name, cause in ((tmp_path, "Cannot load the tokenizer"), (tiny_folder, "not a causal")):
        with pytest.raises(bbt.InputError, match=cause):
            bbt.dry_run(make_rows(24), model=f"{scheme}:{name}", out=tmp_path / "run")


def test_torch_reads_the_embeddings_that_are_written_without_it(scheme):
    matrix = np.random.default_rng(len(scheme)).normal(size=(300, 70)).astype(np.float32)
    assert torch.load(io.BytesIO(as_torch_saves(matrix)), weights_only=True).equal(
        torch.tensor(matrix)
    )
