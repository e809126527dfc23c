"""The parsers that bbt has of its own give a result or a clear error, whatever they are fed."""

import json
import os
from contextlib import suppress

import httpx2
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from bbt import InputError
from bbt.methods import inventing, phrases, proposals, restating
from bbt.methods.slots import find_slots
from bbt.methods.variants import variants
from bbt.prompts.entities import read_entities
from bbt.prompts.parser import Parser
from bbt.prompts.reasoning import Reasoning
from bbt.prompts.reply import find_answer
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt.prompts.template import Template
from bbt.scoring.text_metrics import final_number
from bbt.service.budget import Usage
from bbt.service.discovery import open_backend
from bbt.service.remote import Call, Failure
from bbt_backends.server import wire
from fakes import WIDTH, ScriptedBackend

FUZZ = settings(
    derandomize=True, deadline=None, max_examples=25 * int(os.environ.get("BBT_STRESS", "2"))
)
TEMPLATE = Template("Q: {text} It was {answer}.")
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
JSON = st.recursive(
    LEAVES,
    lambda x: st.lists(x, max_size=2) | st.dictionaries(st.text(max_size=3), x, max_size=2),
    max_leaves=4,
)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


@st.composite
def mutated(draw, value):
    """With one part replaced or removed, at any depth."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 9))):
        return draw(JSON)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)):
        copy[key] = draw(mutated(value[key]))
    else:
        del copy[key]
    return copy


@FUZZ
@given(
    made_of(
        "{", "}", "{{", "}}", "{a}", "{b|bare|lower}", "{answer}", "{*}", "|", " ", "\n", ".", "so"
    )
)
def test_templates(text):
    with suppress(InputError):
        template = Template(text)
        row = dict.fromkeys(template.columns, "Some {text}.")
        assert Template.of(template.parts).fill(row) == template.fill(row)
        for other in (*variants(template), template.led_by("So"), template.unfiltered()):
            assert other.fill(row).chat() and {*other.columns} == {*template.columns}
        find_slots(text, Template("{a} {b}"))


@FUZZ
@given(
    made_of(
        "<think>",
        "</think>",
        "good",
        "not ",
        "Answer:",
        "\n",
        '"',
        "X ",
        "Y ",
        "(",
        ")",
        ";",
        "1",
        "e9",
        "/0",
        ",",
        "```",
        "___",
        "\ud800",
        "?",
    )
)
def test_replies(reply):
    text = TEMPLATE.fill({"text": "a"})
    if found := find_answer(reply, ("good", "not good", "1")):
        assert 0 <= found.start < found.end <= len(reply)
    assert Parser(8).read(reply, text) in reply
    final_number(reply), read_entities(reply), Reasoning("So.", parts=2).questions(reply)
    restated = restating.template_of(reply, TEMPLATE)
    assert restated is None or restated.columns == ("text",)
    # What enters a prompt must survive its file.
    kept = proposals.read_instruction(reply, (), 40), phrases.read_phrase(reply, (), ("good",))
    json.dumps(
        [kept, inventing.read_row(reply, ["a"]), restated and restated.text], ensure_ascii=False
    ).encode()


def _body():
    base = SoftPrompt(Placement((1, 2), words=(("It", 0),)), np.ones((1, 3, WIDTH), "f4"))
    soft, layers = wire.Soft.of(Population(base, Subspace(1, 2, 2, WIDTH, (1.0,)), np.ones((2, 2))))
    tensors = {name: wire.to_text(layer) for name, layer in layers.items()}
    framed = wire.Rows.framed([TEMPLATE.fill({"text": "a"})])
    return wire.Score(**framed, soft=soft, tensors=tensors, answers=("x", "y")).model_dump(
        mode="json"
    )


@FUZZ
@given(mutated(_body()))
def test_requests_to_the_server(body):
    facts, limits = ScriptedBackend().facts, dict.fromkeys(wire.Info.model_fields, 1000)
    with suppress(ValidationError, InputError):
        request = wire.Score.model_validate(body)
        assert all(text.plain() for text in request.texts(wire.Info(**limits | {"facts": facts})))
        tensors = {name: wire.from_text(text) for name, text in request.tensors.items()}
        layers = request.soft.population(facts, tensors).layers() if request.soft else []
        assert all(np.isfinite(layer).all() for layer in layers)


_TOKEN = {"token": "good", "logprob": -0.1, "bytes": [103]}
_CHOICE = {"message": {"content": "good"}, "finish_reason": "stop"}
_CHOICE["logprobs"] = {"content": [_TOKEN | {"top_logprobs": [_TOKEN]}]}
_USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}


@FUZZ
@given(mutated({"choices": [_CHOICE], "usage": _USAGE, "model": "m"}))
def test_replies_of_a_service(body):
    backend = open_backend("openai:m", base_url="http://127.0.0.1:9/v1")
    backend.connection.post = lambda *_: httpx2.Response(200, content=json.dumps(body))
    with suppress(Failure):
        reply = backend.send(Call("chat/completions", {"logprobs": True}, Usage(1, 99, 9)), 1)
        assert all(0 <= count < 2**40 for count in vars(reply.usage).values())
        json.dumps(reply.content)
