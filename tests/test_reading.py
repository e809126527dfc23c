"""Reading the answer from a local model, against text tokenized and scored by hand."""

import numpy as np
import pytest
import torch

import tiny
from bbt import InputError
from bbt.prompts.template import Template
from bbt.service.protocol import ScoreRequest
from bbt_backends.hf.backend import LocalBackend
from bbt_backends.hf.load import make_encoder

KINDS = ["roberta", "bert", "gpt2", "llama", "qwen2", "t5", "bart"]


def local(architecture):
    return LocalBackend("tiny", *tiny.build(architecture), device="cpu", dtype="float32")


def ask(answers, template="{text} It was {answer}.", text="Fine.", instruction="", **options):
    rendered = Template(template).fill({"text": text}, instruction)
    return ScoreRequest((rendered,), tuple(answers), **options)


def score(architecture, *args, **options):
    return local(architecture).score(ask(*args, **options))[0, 0]


def whole(architecture, text):
    """The log-probability of a text, after its first token."""
    model, tokenizer = tiny.build(architecture)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return float(model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).sum())


def passes(architecture, request):
    encoder = make_encoder(*tiny.build(architecture))
    return encoder.query(request.texts[0], request.answers, False, None)[0].passes


@pytest.mark.parametrize("architecture", ["roberta", "bert"])
def test_masked_answers_are_read_at_their_masks(architecture):
    model, tokenizer = tiny.build(architecture)
    expected = []
    for answer in ("bad", "very good"):
        tokens = tokenizer(f" {answer}", add_special_tokens=False)["input_ids"]
        text = f"Fine. It was{tokenizer.mask_token * len(tokens)}."
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        logprobs = model(ids).logits[ids == tokenizer.mask_token_id].log_softmax(-1)
        expected.append(float(logprobs[range(len(tokens)), tokens].sum()))
    assert score(architecture, ["bad", "very good"]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("architecture", "template", "source", "begun"),
    [
        ("t5", "{text} It was {answer}.", "Fine. It was <extra_id_0>.", "<pad><extra_id_0>"),
        ("t5", "{text} It was {answer}", "Fine. It was", "<pad>"),
        ("bart", "{text} It was {answer}.", "Fine. It was<mask>.", "</s><s>Fine. It was"),
    ],
)
def test_encoder_decoders_get_the_input_that_they_were_trained_on(
    architecture, template, source, begun
):
    tokenizer = tiny.build(architecture)[1]
    (one,) = passes(architecture, ask(["1", "2"] if architecture == "t5" else ["bad"], template))
    assert list(one.ids) == tokenizer(source)["input_ids"]
    assert list(one.decoder) == tokenizer(begun, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("lead", "answers"),
    [
        ("Ans", ["wer", "xious"]),
        ("It was ", ["bad", "very good"]),
        ("Class: ", ["7", "lost"]),
        ('It was "', ["bad", "good"]),
        ("It was **", ["bad", "good"]),
        ("话题：", ["体育", "体检"]),  # noqa: RUF001
    ],
)
def test_answers_are_tokenized_as_the_joined_text(architecture, lead, answers):
    first, second = score(architecture, answers, f"{{text}} {lead}{{answer}}")
    joined = [whole(architecture, f"Fine. {lead}{answer}") for answer in answers]
    assert first - second == pytest.approx(joined[0] - joined[1], abs=1e-3)


@pytest.mark.parametrize("architecture", KINDS)
@pytest.mark.parametrize(
    "labels",
    [["very good", "very bad"], ["card_lost", "card_late"], [str(n) for n in range(1, 13)]],
)
def test_labels_with_one_first_token_are_told_apart_in_any_order(architecture, labels):
    backend = local(architecture)
    forward, backward = (backend.score(ask(order))[0, 0] for order in (labels, labels[::-1]))
    assert len(set(forward)) == len(labels)
    assert forward == pytest.approx(backward[::-1], abs=1e-4)


def test_a_label_does_not_claim_the_labels_that_it_begins():
    (alone, _), together = score("llama", ["1", "2"]), score("llama", ["1", "10", "11", "12"])
    assert together[0] < alone
    assert np.logaddexp.reduce(together.astype(float)) == pytest.approx(alone, abs=5e-6)


def test_labels_outside_the_vocabulary_are_told_apart_or_refused():
    assert len(set(score("roberta", ["体育", "体检"]))) == 2
    with pytest.raises(InputError, match=r"cannot tell '体检' from '体育'.*--label-words"):
        score("t5", ["体育", "体检"])


def test_all_spellings_of_a_label_count_where_a_reply_begins():
    total = score("gpt2", ["yes", "no"], "{text}\n{answer}")[0]
    forms = [whole("gpt2", f"Fine.\n{form}") for form in ("yes", "Yes", " yes", " Yes")]
    assert total == pytest.approx(np.logaddexp.reduce(forms) - whole("gpt2", "Fine.\n"), abs=1e-3)


def test_a_labels_name_counts_in_any_case():
    total = score("roberta", ["POSITIVE", "bad"], any_case=True)[0]
    assert total == pytest.approx(
        np.logaddexp(*score("roberta", ["positive", "Positive"])), abs=1e-4
    )


def test_labels_that_differ_in_case_alone_share_no_spelling():
    assert score("roberta", ["US", "us"], any_case=True)[0] == pytest.approx(
        score("roberta", ["US", "us"])[0], abs=1e-5
    )


def test_chat_models_get_their_own_template_with_the_answer_begun():
    (one,) = passes("qwen2", ask(["bad", "good"], instruction="Judge."))
    messages = [
        {"role": "system", "content": "Judge."},
        {"role": "user", "content": "Fine."},
        {"role": "assistant", "content": "It was"},
    ]
    expected = tiny.tokenizer(tiny.CHAT).apply_chat_template(messages, continue_final_message=True)
    assert list(one.ids) == expected["input_ids"]


@pytest.mark.parametrize("architecture", KINDS)
def test_special_tokens_and_braces_in_a_row_stay_text(architecture):
    tokenizer = tiny.build(architecture)[1]
    text = (
        "{text} {answer} <mask> [MASK] [SEP] </s> <extra_id_0> <|im_end|> <|endoftext|> \0" + "0\0"
    )
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    plain, hostile = (passes(architecture, ask(["bad"], text=t))[0].ids for t in ("Fine.", text))
    assert [i for i in hostile if i in special] == [i for i in plain if i in special]
    assert "mask" in tokenizer.decode(hostile, skip_special_tokens=True)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_long_row_is_cut_and_the_template_is_not(architecture):
    backend, tokenizer = local(architecture), tiny.build(architecture)[1]
    request = ask(["bad", "very good"], "review {text} it was {answer}.", "word " * 100_000)
    assert backend.measure(request).cut == (True,)
    assert backend.measure(ask(["bad", "good"])).cut == (False,)
    assert np.isfinite(backend.score(request)).all()
    longest = max(passes(architecture, request), key=lambda one: one.length)
    assert 0 <= make_encoder(*tiny.build(architecture)).limit - longest.length <= 1
    shown = tokenizer.decode(longest.ids)
    assert "review word" in shown and "it was" in shown


def test_a_prompt_that_fills_the_context_is_refused():
    with pytest.raises(InputError, match="leaves none for the row"):
        score("roberta", ["bad", "good"], instruction="word " * 200)


def test_a_causal_model_refuses_a_column_after_the_slot():
    with pytest.raises(InputError, match="left to right"):
        score("gpt2", ["bad", "good"], "{answer} News: {text}")


@pytest.mark.parametrize("architecture", KINDS)
def test_an_empty_row_is_scored(architecture):
    assert np.isfinite(score(architecture, ["bad", "good"], "{text}{answer}", "")).all()


def test_a_checkpoint_without_a_language_head_is_refused(tmp_path):
    model, tokenizer = tiny.build("roberta")
    for part in (model.base_model, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="scores would be random"):
        LocalBackend.load(str(tmp_path))


def test_a_folders_revision_follows_its_weights():
    model, tokenizer = tiny.build("roberta")
    with torch.no_grad():
        model.lm_head.dense.weight += 1
    assert local("roberta").facts.revision == local("roberta").facts.revision
    assert LocalBackend("tiny", model, tokenizer).facts.revision != local("roberta").facts.revision


def test_a_chat_frame_has_no_moving_date_and_is_followed_by_a_space(monkeypatch):
    frame = "{{ strftime_now('%Y') }} [INST] {{ messages[0].content }} [/INST]"
    monkeypatch.setattr(tiny.tokenizer(tiny.CHAT), "chat_template", frame)
    (one,) = passes("qwen2", ask(["bad", "good"]))
    assert tiny.tokenizer(tiny.CHAT).decode(one.ids) == "26 Jul 2024 [INST] Fine. [/INST] It was"
