from dataclasses import replace

import numpy as np
import pytest
import torch

import tiny
from bbt.prompts.soft import Population
from bbt.service.protocol import GenerateRequest, ScoreRequest
from bbt_backends.hf.backend import LocalBackend
from test_engine import population, render

TEXTS = ["Short.", "A rather longer row of text.", "Another one."]


def local(architecture):
    return LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "t5", "gpt_neox"])
def test_greedy_text_is_the_stock_models(architecture):
    model, tokenizer = tiny.build(architecture)
    written = local(architecture).generate(GenerateRequest(render(TEXTS, "{text} So {answer}"), 4))
    for text, generation in zip(TEXTS, written, strict=True):
        inputs = tokenizer(f"{text} So", return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:]
        assert generation.text == tokenizer.decode(tokens, skip_special_tokens=True)
        assert generation.output_tokens == 4


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "t5", "bart"])
def test_a_soft_prompt_acts_alike_alone_and_in_a_batch(architecture):
    backend, texts = local(architecture), render(TEXTS)
    soft = population(backend.facts, size=3).member(0)
    together = backend.generate(GenerateRequest(texts, 4, soft))
    assert together == [backend.generate(GenerateRequest((t,), 4, soft))[0] for t in texts]
    plain = backend.generate(GenerateRequest(texts, 4))
    assert [g.text for g in together] != [g.text for g in plain]


def test_generation_and_scoring_see_the_same_soft_prompt():
    backend, texts = local("llama"), render(TEXTS[:1], "{text} So:{answer}")
    soft = population(backend.facts, size=1).member(0)
    word = backend.generate(GenerateRequest(texts, 1, soft))[0].text
    others = [tiny.tokenizer(tiny.SMOL).decode(i) for i in range(3000, 3300)]
    answers = (word, *(other for other in others if other.strip().isalpha() and other != word))
    assert np.argmax(backend.score(ScoreRequest(texts, answers, Population(soft)))) == 0


def test_sampling_follows_its_seed_and_leaves_torchs_generator_alone():
    backend = local("gpt2")
    state = torch.get_rng_state()
    first, again, other = (
        backend.generate(GenerateRequest(render(TEXTS), 4, temperature=1.0, seed=seed))
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_a_chat_model_answers():
    texts = render(["What is the capital of France?"], "{text} The capital is {answer}")
    assert "Paris" in LocalBackend.load(tiny.CHAT).generate(GenerateRequest(texts, 3))[0].text


def test_a_masked_model_fills_as_many_masks_as_suit_the_answer():
    texts = render(["France"], "The capital of {text} is {answer}.")
    backend = LocalBackend.load(tiny.ROBERTA, dtype="float32")
    texts += render(["Golden Gate Bridge"], "The {text} is in the city of {answer}, California.")
    request = GenerateRequest(texts, 2)
    written = backend.generate(request)
    assert [one.text.strip() for one in written] == ["Paris", "San Francisco"]
    assert [one.input_tokens for one in written] == backend.measure(request).tokens.tolist()


@pytest.mark.parametrize("architecture", ["llama", "t5", "gpt_neox"])
def test_a_sample_does_not_depend_on_other_rows_and_writing_ends_at_a_stop(architecture):
    backend, texts = local(architecture), render(TEXTS)
    request = GenerateRequest(texts, 6, temperature=1.0, seed=3, one_seed=True)
    whole = backend.generate(request)
    assert whole[1:2] == backend.generate(replace(request, texts=texts[1:2]))
    stop = whole[0].text.strip()[3:5]
    stopped = backend.generate(replace(request, stops=(stop,)))[0]
    assert (stopped.ended, whole[0].ended) == (True, False)
    assert whole[0].text.startswith(stopped.text) and stopped.output_tokens < 6


@pytest.mark.parametrize(
    ("architecture", "end"), [("gpt2", "\n"), ("qwen2", "<|im_end|>"), ("t5", "</s>")]
)
def test_the_likelihood_is_that_of_writing_an_accepted_answer_and_stopping(architecture, end):
    model, tokenizer = tiny.build(architecture)
    answers, backend = ("a red car", "a red", "bicycle"), local(architecture)
    (text,) = render(["Name a thing."], "{text}\nIt is {answer}")
    start = backend.openers(GenerateRequest((text,), 8))[0][0]
    chances = []
    for answer in answers:
        spelled = tokenizer(f" {answer}{end}", add_special_tokens=False)["input_ids"]
        inputs = {"input_ids": torch.tensor([[*start.ids, *spelled[:-1]]])}
        if start.decoder:
            inputs["input_ids"] = torch.tensor([start.ids])
            inputs["decoder_input_ids"] = torch.tensor([[*start.decoder, *spelled[:-1]]])
        logprobs = model(**inputs).logits[0, -len(spelled) :].log_softmax(-1)
        chances.append(float(logprobs[range(len(spelled)), spelled].sum()))
    request = ScoreRequest(tuple(replace(text, expected=own) for own in (answers, answers[:1])), ())
    expected = [np.logaddexp.reduce(chances), chances[0]]
    assert backend.score(request).ravel() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "t5", "bart", "gpt_neox"])
def test_generation_works_in_bfloat16(architecture):
    backend = LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="bfloat16")
    request = GenerateRequest(render(TEXTS), 2, population(backend.facts).member(0))
    exact = local(architecture).generate(request)
    # Rounding may flip a near tie.
    assert sum(a == b for a, b in zip(backend.generate(request), exact, strict=True)) >= 2
