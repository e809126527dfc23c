"""Every fast path against the stock model, called one unpadded sequence at a time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from bbt import InputError, ServiceError
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import log_softmax
from bbt.service.protocol import Capability, ScoreRequest
from bbt_backends.hf import tune
from bbt_backends.hf.backend import LocalBackend
from bbt_backends.hf.load import find_layers, load_checkpoint, make_encoder
from bbt_backends.hf.prefixes import PrefixCache

TEXTS = ["fine", "a dull film", "a dull film with one fine scene near the end", "long " * 60, "odd"]
WORDS = ("bad", "great")
PHRASES = ("bad", "very good", "very bad indeed", "not so very good")


def render(texts, template="{text} It was {answer}."):
    return tuple(Template(template).fill({"text": text}) for text in texts)


def population(facts, members=3, layers=None, first_layer=0, size=0.3):
    rng = np.random.default_rng(0)
    placement = Placement((1000, 1001, 1002, 1003), facts.start_tokens, at_slot=True)
    scales = np.array(facts.scales[:layers], np.float32)
    offsets = rng.standard_normal((len(scales), 7, facts.width), np.float32)
    base = SoftPrompt(placement, size * scales[:, None, None] * offsets)
    subspace = Subspace(1, 6, 7, facts.width, facts.scales[first_layer:layers], first_layer)
    return Population(base, subspace, size * rng.standard_normal((members, 6)))


@torch.inference_mode()
def stock_reads(model, one, soft):
    def add(hidden, layer):
        hidden = hidden.clone()
        for position, vector in one.marks:
            hidden[0, position] += torch.from_numpy(soft.offsets[layer, vector])
        return hidden

    hooks = [
        layer.register_forward_pre_hook(lambda _, args, i=i: (add(args[0], i), *args[1:]))
        for i, layer in enumerate(find_layers(model))
        if soft and 0 < i < len(soft.offsets)
    ]
    inputs = {"inputs_embeds": add(model.get_input_embeddings()(torch.tensor([one.ids])), 0)}
    if one.decoder:
        inputs["decoder_input_ids"] = torch.tensor([one.decoder])
    logits = model(**inputs).logits[0]
    for hook in hooks:
        hook.remove()
    return [float(logits[position].log_softmax(-1)[token]) for position, token in one.reads]


def stock_scores(model, tokenizer, request):
    encoder, soft = make_encoder(model, tokenizer), request.soft
    members = [soft.member(i) for i in range(len(soft))] if soft else [None]
    columns = []
    for text in request.texts:
        query, _ = encoder.query(text, request.answers, False, soft and soft.base.placement)
        reads = [[x for p in query.passes for x in stock_reads(model, p, m)] for m in members]
        columns.append(query.answers.combine(np.array(reads)))
    return np.stack(columns, axis=1)


@pytest.mark.parametrize("architecture", [*tiny.TUNED, *tiny.OTHERS])
def test_scores_match_the_stock_model(architecture):
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")
    facts, reference = backend.facts, tiny.build(architecture)
    assert facts.engine.startswith("stock") == (architecture in tiny.OTHERS)
    assert (Capability.LAYER_INPUT in facts.capabilities) == (architecture != "albert")
    softs = [None, population(facts, layers=1), population(facts)]
    if architecture != "albert":
        softs.append(population(facts, first_layer=2))
    for soft in softs:
        request = ScoreRequest(render(TEXTS), PHRASES, soft)
        assert backend.score(request) == pytest.approx(stock_scores(*reference, request), abs=1e-3)
    request = ScoreRequest(render(TEXTS), WORDS, softs[-1], relative=True)
    expected = log_softmax(stock_scores(*reference, request))
    assert log_softmax(backend.score(request)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("architecture", ["roberta", "bert", "llama", "t5", "bart", "gpt_neox"])
def test_listed_tokens_are_the_stock_models_and_leave_the_scores_alone(architecture):
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")
    model, tokenizer = tiny.build(architecture)
    texts, encoder = render(TEXTS), make_encoder(model, tokenizer)
    bare = backend.list_top(ScoreRequest(texts, WORDS, top=7, top_only=True))
    (one,) = encoder.query(texts[1], (), False, None, 7)[0].passes
    inputs = {"decoder_input_ids": torch.tensor([one.decoder])} if one.decoder else {}
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([one.ids]), **inputs).logits[0, one.reads[0][0]]
    values, ids = logits.log_softmax(-1).topk(7)
    assert bare.logprobs[1] == pytest.approx(values.numpy(), abs=1e-3)
    assert [t.strip() for t in bare.tokens[1]] == [
        tokenizer.decode([i]).strip().removeprefix("##") for i in ids
    ]
    for answers in (WORDS, PHRASES, PHRASES[1:]):
        replies = backend.list_top(ScoreRequest(texts, answers, top=7))
        assert replies.logprobs == pytest.approx(bare.logprobs, abs=1e-3)
        assert replies.scores == pytest.approx(
            backend.score(ScoreRequest(texts, answers))[0], abs=1e-3
        )
    sizes = [backend.measure(ScoreRequest(texts, WORDS, top=top)).tokens for top in (0, 7)]
    assert sizes[0].tolist() == sizes[1].tolist()


def test_attention_padded_as_on_a_gpu_gives_the_same_scores():
    backend = LocalBackend("tiny", *tiny.build("roberta"), device="cpu", dtype="float32")
    request = ScoreRequest(render(TEXTS), PHRASES, population(backend.facts))
    expected = backend.score(request)
    backend.engine.pads_attention = True
    assert backend.score(request) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["roberta", "bert", "llama", "qwen3", "gpt2"])
def test_a_population_runs_no_operation_that_would_make_a_gpu_wait(architecture):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            # Indexing has a shape that depends on the data only when it is by a mask.
            indexes = operation == torch.ops.aten.index.Tensor
            if not indexes or any(one is not None and one.dtype == torch.bool for one in args[1]):
                seen.update(operation.tags)
            return operation(*args, **kwargs or {})

    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")
    backend.engine.pads_attention, seen = True, set()
    with Operations():
        backend.score(ScoreRequest(render(TEXTS), WORDS, population(backend.facts), relative=True))
    assert seen and not seen & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3"])
@pytest.mark.parametrize("capacity", [5, 100, 5000])
def test_the_prefix_cache_changes_no_score_however_often_it_fills(
    architecture, capacity, monkeypatch
):
    monkeypatch.setattr("bbt_backends.hf.prefixes._LONG_RUN", 4)
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")
    rng, template = np.random.default_rng(0), "Read this with care: {text} It was {answer}."
    requests = [
        ScoreRequest(render(rng.choice(TEXTS, rng.integers(1, 5)).tolist(), template), PHRASES)
        for _ in range(8)
    ]
    expected = [backend.score(request) for request in requests]
    cache = backend.engine.prefixes = PrefixCache(capacity)
    for request, scores in zip(requests, expected, strict=True):
        assert backend.score(request) == pytest.approx(scores, abs=1e-4)
    assert cache.hits


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_writers_with_texts_of_their_own_read_the_cache_in_bfloat16(architecture):
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="bfloat16")
    engine, rng = backend.engine, np.random.default_rng(0)
    texts = [(5, 6, *rng.integers(10, 900, size).tolist()) for size in (135, 150, 20)]

    def written():
        steps = (
            [backend.encoder.raw(ids[:end]).asking_next(1, tuple(range(50))) for ids in texts]
            for end in range(-4, 0)
        )
        return np.array([engine.run(step).reshape(3, -1)[:, :50] for step in steps])

    expected, engine.prefixes = written(), PrefixCache(1000)
    assert written() == pytest.approx(expected, abs=tune.TOLERANCE / 2)


def test_a_full_cache_keeps_the_text_of_a_writer_between_other_requests():
    backend = LocalBackend("tiny", *tiny.build("llama"), device="cpu", dtype="float32")
    engine, rng = backend.engine, np.random.default_rng(0)
    own = (5, *rng.integers(10, 900, 39).tolist())
    steps = [
        backend.encoder.raw(ids).asking_next(1, tuple(range(50)))
        for end in range(20, 40)
        for ids in (own[:end], (10 + end, *rng.integers(10, 900, 14).tolist()))
    ]
    expected = np.array([engine.run([step]) for step in steps])
    cache = engine.prefixes = PrefixCache(120)
    assert np.array([engine.run([step]) for step in steps]) == pytest.approx(expected, abs=1e-4)
    assert cache.hits == sum(range(20, 39))


def test_a_text_longer_than_the_cache_is_not_read_again_for_each_token():
    backend = LocalBackend("tiny", *tiny.build("llama"), device="cpu", dtype="float32")
    cache = backend.engine.prefixes = PrefixCache(20)
    for length in range(100, 110):
        backend.engine.run([backend.encoder.raw(tuple(range(length))).asking_next(1)])
    assert cache.hits == sum(range(100, 109))


@pytest.mark.parametrize("architecture", ["roberta", "gpt2", "llama", "t5"])
def test_weights_that_fit_16_bits_give_float32_scores(architecture):
    def build():
        model, tokenizer = tiny.build(architecture)
        return model.bfloat16().float(), tokenizer

    backend = LocalBackend("tiny", *build(), device="cpu", dtype="float32")
    request = ScoreRequest(render(TEXTS[:3]), PHRASES, population(backend.facts))
    assert backend.score(request) == pytest.approx(stock_scores(*build(), request), abs=1e-3)


@pytest.mark.parametrize("architecture", ["roberta", "bert", "gpt2", "qwen2", "t5", "bart"])
def test_soft_words_sit_on_their_tokens(architecture):
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")
    texts = render(["it was so", "film"], "Note: {text} and it was so {answer}, it is.")
    words = ("Note", 0), ("it", 0), ("so", 0), ("it", 1), ("absent", 0)
    placement = Placement((1000,), backend.facts.start_tokens, words=words)
    offsets = np.random.default_rng(0).normal(0, 0.1, (2, 6, backend.facts.width)).astype("f4")
    request = ScoreRequest(texts, PHRASES, Population(SoftPrompt(placement, offsets)))
    assert backend.score(request) == pytest.approx(
        stock_scores(*tiny.build(architecture), request), abs=1e-3
    )
    one = backend.prepare(request)[0].passes[0]
    marked = [
        backend.encoder.text.decode(one.ids[at : at + 1]).strip().lower() for at, _ in one.marks[1:]
    ]
    assert marked == ["note", "it", "so", "it"][: 3 if architecture in ("gpt2", "qwen2") else 4]
    assert one.marks[2][0] > one.marks[1][0] + 4  # the template's word, and not the row's


def test_every_tuned_architecture_is_tested():
    assert set(tiny.TUNED) == set(tune._TUNED)


@pytest.mark.parametrize("architecture", [*tiny.TUNED, "gpt_neox"])
def test_bfloat16_stays_close(architecture):
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="bfloat16")
    request = ScoreRequest(render(TEXTS[:3]), WORDS, population(backend.facts))
    error = np.abs(backend.score(request) - stock_scores(*tiny.build(architecture), request))
    assert 0 < error.max() < 0.15


@pytest.mark.parametrize("name", [tiny.ROBERTA, tiny.CHAT, tiny.GPT2, tiny.T5])
def test_trained_models_match_stock_in_both_dtypes(name):
    model, tokenizer = load_checkpoint(name)
    expected = None
    for dtype, tolerance in (("float32", 1e-3), ("bfloat16", 0.15)):
        backend = LocalBackend.load(name, device="cpu", dtype=dtype)
        request = ScoreRequest(render(TEXTS[1:3]), WORDS, population(backend.facts, 2, size=0.1))
        if expected is None:
            expected = stock_scores(model.float(), tokenizer, request)
        assert backend.score(request) == pytest.approx(expected, abs=tolerance)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("architecture", ["roberta", "gpt2", "llama", "t5"])
def test_prepacked_products_match(architecture, monkeypatch):
    monkeypatch.setattr(tune, "prefers_onednn", lambda device, dtype: True)
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")
    request = ScoreRequest(render(TEXTS), PHRASES, population(backend.facts))
    expected = stock_scores(*tiny.build(architecture), request)
    assert backend.score(request) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("tolerance", "chosen"), [(0.15, "bfloat16"), (1e-6, "float32")])
def test_a_fast_dtype_is_taken_only_if_accurate(tolerance, chosen, monkeypatch):
    monkeypatch.setattr(tune, "fast_dtypes", lambda device: [torch.bfloat16])
    monkeypatch.setattr(tune, "TOLERANCE", tolerance)
    backend = LocalBackend("tiny", *tiny.build("roberta"), device="cpu")
    assert chosen in backend.facts.engine
    request = ScoreRequest(render(TEXTS), WORDS)
    expected = stock_scores(*tiny.build("roberta"), request)
    assert backend.score(request) == pytest.approx(expected, abs=max(tolerance, 1e-3))


def test_a_sliding_window_takes_the_stock_path():
    model, tokenizer = tiny.build("mistral", sliding_window=8)
    backend = LocalBackend("tiny", model, tokenizer, device="cpu", dtype="float32")
    request = ScoreRequest(render(TEXTS), WORDS)
    expected = stock_scores(*tiny.build("mistral", sliding_window=8), request)
    assert backend.score(request) == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module", params=["roberta", "llama", "t5", "gpt_neox"])
def local(request):
    return LocalBackend("tiny", *tiny.build(request.param), device="cpu", dtype="float32")


def test_a_rows_scores_do_not_depend_on_its_neighbours_or_the_batch(local, monkeypatch):
    rng = np.random.default_rng(0)
    words = ["a", "the", "film", "dull", "fine"]
    texts = render([" ".join(rng.choice(words, n)) for n in (1, 3, 60, 3, 2, 9, 2, 30, 5)])
    soft = population(local.facts, members=34)
    alone = np.concatenate([local.score(ScoreRequest((t,), WORDS, soft)) for t in texts], axis=1)
    for tokens in (90, 400, 50_000):
        monkeypatch.setattr(local.engine, "batch_tokens", tokens)
        assert local.score(ScoreRequest(texts, WORDS, soft)) == pytest.approx(alone, abs=1e-4)


def test_out_of_memory_halves_the_batch(local, monkeypatch):
    request = ScoreRequest(render(TEXTS), WORDS, population(local.facts))
    expected, read, room = local.score(request), local.engine._read, 100

    def cramped(batch, offsets, relative):
        if batch.tokens * max(map(len, offsets)) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return read(batch, offsets, relative)

    monkeypatch.setattr(local.engine, "_read", cramped)
    monkeypatch.setattr(local.engine, "batch_tokens", 2048)
    assert local.score(request) == pytest.approx(expected, abs=1e-4)
    assert 32 <= local.engine.batch_tokens < 256
    room = 0
    with pytest.raises(ServiceError, match="one row at a time"):
        local.score(request)


def test_threads_share_a_backend(local):
    requests = [ScoreRequest(render([text]), WORDS, population(local.facts)) for text in TEXTS]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(local.score, requests))
    assert np.array_equal(together, [local.score(request) for request in requests])


def test_another_models_soft_prompt_is_refused(local):
    soft = SoftPrompt(Placement((5,)), np.zeros((1, 1, 7), np.float32))
    with pytest.raises(InputError, match="was not made for"):
        local.score(ScoreRequest(render(TEXTS), WORDS, Population(soft)))


def positions_by_layer(backend, request):
    seen = []
    hooks = [
        layer.register_forward_hook(lambda _, args, out: seen.append(args[0][..., 0].numel()))
        for layer in backend.engine.layers
    ]
    backend.score(request)
    for hook in hooks:
        hook.remove()
    return seen


def test_masked_models_do_no_padding_and_share_the_layers_that_members_agree_on():
    backend = LocalBackend("tiny", *tiny.build("roberta"), device="cpu")
    request = ScoreRequest(render(TEXTS), WORDS, population(backend.facts, first_layer=2))
    tokens = backend.measure(request).tokens.sum()
    assert positions_by_layer(backend, request) == [tokens, tokens, 3 * tokens]


def test_causal_models_read_a_shared_prefix_once():
    backend = LocalBackend("tiny", *tiny.build("llama"), device="cpu")
    request = ScoreRequest(
        render(["red", "blue", "green"], "one two three {text}:{answer}"), ("a", "b")
    )
    assert positions_by_layer(backend, request) == [3 + 3 * 2] * 3
