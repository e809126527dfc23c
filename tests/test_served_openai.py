"""The server's OpenAI routes, through the official client and bbt's own `openai:` backend."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import schemathesis
import torch
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error

import bbt
import tiny
from serving import served

ASKED = [{"role": "user", "content": "Name a colour."}]


def official(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def server():
    with served("qwen2") as running:
        yield running


@pytest.fixture(scope="module")
def chat(server):
    create = official(server).chat.completions.create
    return lambda messages=ASKED, **options: create(
        model="any", messages=messages, **{"max_tokens": 5, "temperature": 0, **options}
    )


@torch.inference_mode()
def test_greedy_text_and_logprobs_are_the_stock_models(chat):
    model, tokenizer = tiny.build("qwen2")
    begun = [*ASKED, {"role": "assistant", "content": "It is"}]
    for messages, option in ((ASKED, "add_generation_prompt"), (begun, "continue_final_message")):
        ids = tokenizer.apply_chat_template(messages, **{option: True})["input_ids"]
        options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        expected = model.generate(torch.tensor([ids]), do_sample=False, **options)
        reply = chat(messages, logprobs=True, top_logprobs=3)
        (choice,) = reply.choices
        assert choice.message.content == tokenizer.decode(expected.sequences[0, len(ids) :])
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 5)
        listed = [[top.logprob for top in step.top_logprobs] for step in choice.logprobs.content]
        values = torch.cat(expected.logits).log_softmax(-1).topk(3).values
        assert np.array(listed) == pytest.approx(values.numpy(), abs=1e-3)


def test_sampling_follows_its_seed_whoever_shares_the_batch(chat):
    def sample(seed):
        return [choice.message.content for choice in chat(temperature=1, seed=seed, n=2).choices]

    alone = [sample(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(sample, range(6))) == alone
    assert len({text for pair in alone for text in pair}) == 12
    assert chat(temperature=2, top_p=0).choices[0].message == chat().choices[0].message


def test_stop_strings_streams_and_the_list_of_models(chat, server):
    text = chat().choices[0].message.content
    (stopped,) = chat(stop=text[4:]).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[:4], "stop")
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert last.usage.completion_tokens == 5
    assert [model.id for model in official(server).models.list()] == ["tiny"]


@torch.inference_mode()
def test_echo_and_chosen_tokens(server):
    (model, tokenizer), create = tiny.build("qwen2"), official(server).completions.create
    ids = tokenizer("It was \u4f53 good")["input_ids"]
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    (echoed,) = create(model="any", prompt=ids, echo=True, logprobs=1, max_tokens=0).choices
    assert echoed.text == "It was \u4f53 good" and echoed.logprobs.token_logprobs[0] is None
    own = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert echoed.logprobs.token_logprobs[1:] == pytest.approx(own, abs=1e-3)
    best = [max(listed.values()) for listed in echoed.logprobs.top_logprobs[1:]]
    assert best == pytest.approx(expected[:-1].max(dim=1).values.tolist(), abs=1e-3)
    chosen = {"extra_body": {"logprob_token_ids": ids[-1:]}, "logprobs": 1, "max_tokens": 1}
    (listed,) = create(model="any", prompt=[ids], **chosen).choices[0].logprobs.top_logprobs
    assert listed[" good"] == pytest.approx(float(expected[-1, ids[-1]]), abs=1e-3)


def test_what_cannot_be_honoured_is_refused(chat):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        chat([{"role": "user", "content": "so " * 200}])
    with (
        served("qwen2", max_request_tokens=150) as small,
        pytest.raises(openai.APIStatusError, match="413"),
    ):
        official(small).completions.create(model="any", prompt=[[7] * 90] * 2, max_tokens=1)
    for field in ({"logit_bias": {"1": 5}}, {"response_format": {"type": "json_object"}}):
        with pytest.raises(openai.UnprocessableEntityError, match=next(iter(field))):
            chat(**field)
    with served("roberta") as masked, pytest.raises(openai.BadRequestError, match="masked"):
        official(masked).completions.create(model="any", prompt="a")


@pytest.mark.parametrize("architecture", ["t5", "gpt_neox"])
@torch.inference_mode()
def test_models_without_a_prefix_cache_write_too(architecture):
    model, tokenizer = tiny.build(architecture)
    ids = torch.tensor([tokenizer("It was")["input_ids"]])
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)[0, -3:]
    with served(architecture) as server:
        options = {"prompt": "It was", "max_tokens": 3, "temperature": 0}
        (choice,) = official(server).completions.create(model="any", **options).choices
    assert choice.text.strip() == tokenizer.decode(expected).strip()


def test_it_mimics_a_hosted_api_and_the_probe_sees_just_that():
    model = bbt.open_backend(f"hf:{tiny.CHAT}", dtype="float32")
    with served(model, max_logprobs=5, no_prefill=True) as server:
        found = bbt.probe("openai:m", base_url=f"{server.url}/v1").findings
        with pytest.raises(bbt.InputError, match="--max-logprobs"):
            bbt.probe("bbt:m", base_url=server.url)
    assert (found["listed"], found["prefill"], found["token_ids"]) == (5, "none", [])
    with served(model) as server:
        found = bbt.probe("openai:m", base_url=f"{server.url}/v1").findings
    assert found["prefill"] == "plain" and found["token_ids"]


@pytest.mark.parametrize("route", ["bbt/score", "bbt/generate", "chat/completions", "completions"])
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_generated_request_gets_a_500(route, mode):
    with served("qwen2", max_request_tokens=300) as server:
        operation = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[f"/v1/{route}"]

        @given(operation["POST"].as_strategy(generation_mode=mode))
        @settings(
            max_examples=20,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        def check(case):
            case.call_and_validate(checks=[not_a_server_error])

        check()
