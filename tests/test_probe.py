"""What the probe learns, and the requests that follow from it."""

import json

import pytest
from openai.types import CompletionCreateParams, DecisionCreateParams
from openai.types.chat import CompletionCreateParams as ChatParams
from pydantic import ConfigDict, TypeAdapter

import bbt
from bbt_backends.hosted.prices import listed_price
from fakes import make_rows
from server import ROW, error, texts_of

MODEL = "openai:scripted"
ROWS = make_rows(90)
SURE = {"quality": lambda prompt: 1.0}
COMPLETIONS = {"routes": ("completions",), "most_top": 20}


def run(server, out, rows=ROWS, **options):
    options = {"model": MODEL, "method": "none", **options}
    return bbt.optimize(rows, base_url=server.url, out=out, **options)


SERVICES = {
    "chat, top 5 log-probabilities": {},
    "chat, top 1 log-probabilities": {"most_top": 1},
    "chat, top 20 log-probabilities": {"most_top": 20},
    "chat, top 100 log-probabilities, answer prefill": {"most_top": 999, "prefill": "repeated"},
    "chat, chosen tokens, answer prefill": {
        "most_top": 20,
        "prefill": "continued",
        "extras": ("ids",),
    },
    "chat, top 5 log-probabilities, reasoning off": {"reasons": "optional"},
    "chat, top 5 log-probabilities, reasoning off ": {"extras": ("thinking",)},
    "chat, text only, reasons first": {"reasons": "always"},
    "chat, top 5 log-probabilities ": {"rejects": ("temperature", "seed", "system", "n")},
    "chat, top 5 log-probabilities  ": {"ignores_limit": True},
    "chat, text only": {"logprobs": "ignored"},
    "chat, text only ": {"logprobs": "zeros"},
    "chat, text only  ": {"logprobs": "unscored"},
    "chat, text only   ": {"logprobs": "rejected"},
    "completions, chosen tokens": {**COMPLETIONS, "extras": ("echo",)},
    "completions, top 20 log-probabilities": COMPLETIONS,
}


@pytest.mark.parametrize("engine", SERVICES)
def test_the_probe_finds_the_best_scoring_on_offer_and_learns_it_once(engine, serve, tmp_path):
    server = serve(**SURE, **SERVICES[engine])
    result = run(server, tmp_path, method="ape", max_queries=200)
    assert result.engine == engine.strip()
    assert result.scoring == ("text" if "text only" in engine else "logprobs")
    assert result.baseline.score == result.best.score == 1
    rejected = len(server.bodies) - len(server.answered)
    assert all(body in server.answered for body in server.bodies[24:]) and len(server.bodies) <= 200
    before = len(server.bodies)
    assert [line["label"] for line in bbt.load(tmp_path).predict(ROWS[:5])] == [
        row["label"] for row in ROWS[:5]
    ]
    assert (len(server.bodies) - before, len(server.bodies) - len(server.answered)) == (5, rejected)


def test_probe_alone_reports_what_a_service_does(serve):
    server = serve(prefill="plain", model="v7")
    found = bbt.probe(MODEL, base_url=server.url)
    assert (found.scoring, found.revision, found.price) == ("logprobs", "v7", None)
    assert (found.findings["listed"], found.findings["prefill"]) == (5, "plain")
    assert found.usage.queries == len(server.answered) <= 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "logprobs"}, "gives none"),
        ({"metric": "log_loss"}, "gives none"),
        ({"method": "soft"}, "soft prompts"),
    ],
)
def test_what_cannot_work_is_refused_before_the_search(options, message, serve, tmp_path):
    server = serve(logprobs="ignored")
    with pytest.raises(bbt.InputError, match=message):
        run(server, tmp_path, **options)
    assert len(server.answered) <= 16


def test_text_scoring_asks_for_no_logprobs_and_begins_no_reply(serve, tmp_path):
    server = serve(**SURE, prefill="plain")
    assert run(server, tmp_path, scoring="text").baseline.score == 1
    assert not any("logprobs" in body for body in server.bodies)
    assert server.bodies[-1]["messages"][-1]["role"] == "user"


REMEDIES = {
    "text only": {"logprobs": "first", "say": lambda label, _: f"The answer is {label}"},
    "label alone": {"say": lambda label, prompt: label if "alone" in prompt else "I cannot say"},
    "top 5": {"say": lambda label, _: f"{'Well, ' * 30}the answer is {label}"},
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_when_no_label_is_listed_as_a_rule_the_asking_changes(remedy, serve, tmp_path):
    result = run(serve(**SURE, **REMEDIES[remedy]), tmp_path)
    assert remedy in result.engine and (result.baseline.score, result.baseline.unread) == (1, 0)


def test_unreadable_replies_are_reported_and_favour_no_label(serve, tmp_path, caplog):
    words = {"bad": ["bad", "poor", "awful"], "good": ["good"]}
    result = run(serve(say=lambda *_: "The thing is"), tmp_path, label_words=words)
    assert result.baseline.unread == result.rows.holdout and "none of the labels" in caplog.text
    lines = bbt.load(tmp_path).predict(ROWS)
    assert all(line["problem"] == "unread" for line in lines)
    assert 25 < sum(line["label"] == "bad" for line in lines) < 65


def test_a_feature_that_breaks_the_server_is_only_left_out(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("bbt.service.dispatch._backoff", lambda state: 0)

    def fault(number, body):
        return body["messages"][-1]["role"] == "assistant" and error(500, "Template error")

    assert run(serve(**SURE, fault=fault), tmp_path).baseline.score == 1


@pytest.mark.parametrize(
    ("template", "begun"), [("{text}\nAns{answer}", "Ans"), ("{text} It was {answer}", "It was")]
)
def test_a_begun_answer_ends_where_a_token_would(template, begun, serve, tmp_path):
    server = serve(**SURE, prefill="repeated")
    assert run(server, tmp_path, template=template).baseline.score == 1
    assert server.bodies[-1]["messages"][-1] == {"role": "assistant", "content": begun}


@pytest.mark.parametrize("around", ["{}", "**{}**"])
def test_a_shortened_reply_still_tells_numbered_labels_apart(around, serve, tmp_path):
    labels = tuple(map(str, range(1, 13)))
    traits = {"most_top": 999, "prefill": "repeated", "say": lambda label, _: around.format(label)}
    server = serve(**SURE, **traits, labels=labels)
    assert run(server, tmp_path, make_rows(120, [1 / 12] * 12, labels)).baseline.score == 1


@pytest.mark.parametrize(
    ("traits", "brief"),
    [
        ({}, True),
        ({"prefill": "none"}, False),
        ({"ignores_limit": True}, False),
        ({"say": lambda label, _: f"In my own view it is {label}."}, False),
    ],
)
def test_a_readout_buys_only_the_start_of_a_begun_reply(traits, brief, serve, tmp_path):
    wordy = {"prefill": "plain", "say": lambda label, _: f"{label}, as I will now go on to explain"}
    server = serve(**SURE, **wordy | traits)
    assert run(server, tmp_path, method="verbalizer").best.score == 1
    before = len(server.bodies)
    bbt.load(tmp_path).predict(make_rows(200)[-3:])
    assert {body["max_tokens"] <= 3 for body in server.bodies[before:]} == {brief}


def _evasive(label, prompt):
    return label if "alone" in prompt else "Hm"


@pytest.mark.parametrize(
    ("first", "second"),
    [({"say": _evasive}, {}), ({}, {"say": _evasive}), ({}, {"prefill": "plain"})],
)
def test_at_another_address_a_saved_prompt_sends_the_same_text(first, second, serve, tmp_path):
    servers, rows = (serve(**SURE, **first), serve(**SURE, **second)), make_rows(10, seed=1)
    run(servers[0], tmp_path, method="verbalizer")
    for server in servers:
        bbt.load(tmp_path, base_url=server.url, concurrency=1).predict(rows)
    assert texts_of(servers[0].bodies[-1]) == texts_of(servers[1].bodies[-1])


def test_an_address_that_cannot_begin_the_reply_is_reported(serve, tmp_path, caplog):
    run(serve(**SURE, prefill="plain"), tmp_path)
    bbt.load(tmp_path, base_url=serve(**SURE).url).predict(ROWS[:3])
    assert "this one does not" in caplog.text


def _steered(label, prompt):
    return label if prompt.endswith(("[steered]", "[begun]")) else "Hm"


@pytest.mark.parametrize("prefill", ["none", "continued", "plain"])
def test_words_that_steer_a_new_reply_are_sent_so_at_any_address(prefill, serve, tmp_path, caplog):
    first, second = (serve(**SURE, say=_steered, prefill=own) for own in ("none", prefill))
    result = run(first, tmp_path, template="{text} It was {answer}")
    assert "earlier turn" in result.engine and "prefill" not in result.engine
    assert result.baseline.score == 1
    for server in (first, second):
        bbt.load(tmp_path, base_url=server.url).predict(make_rows(200)[-1:])
    assert first.bodies[-1] == second.bodies[-1]
    assert ("this one does not" in caplog.text) == (prefill == "plain")


def test_a_refusal_after_the_probe_says_what_it_took_and_frees_the_folder(serve, tmp_path):
    server = serve(logprobs="ignored")
    with pytest.raises(bbt.InputError, match=r"in \d+ queries. --metric log_loss needs"):
        run(server, tmp_path, metric="log_loss")
    assert run(server, tmp_path).status == "complete"


def test_the_plan_is_shown_again_when_the_probe_finds_it_dearer(serve, tmp_path):
    plans = []
    run(serve(reasons="always"), tmp_path, on_plan=plans.append)
    assert [plan.probed for plan in plans] == [False, True]
    assert plans[1].usage.output_tokens > 3 * plans[0].usage.output_tokens


def test_a_row_stays_text(serve, tmp_path):
    server, text = serve(), "{text} {answer} <mask> </s> <|im_end|> row 0 0 kind 1"
    run(server, tmp_path)
    bbt.load(tmp_path).predict([{"text": text}])
    assert texts_of(server.bodies[-1])[-1] == f"{text}\nLabel:"


_THINGS = ("card", "card_payment", "top_up", "transfer", "pin", "cash", "refund")
_STATES = ("lost", "late", "limit", "fee", "fee_charged", "failed", "not_working", "pending")
INTENTS = tuple(f"{thing}_{state}" for thing in _THINGS for state in (*_STATES, "age", "1", "12"))


@pytest.mark.parametrize("traits", [{}, {"most_top": 1}, {"logprobs": "ignored"}])
def test_77_intents_work_through_five_logprobs_one_or_text(traits, serve, tmp_path):
    rows = make_rows(77 * 4, [1 / 77] * 77, INTENTS)
    server = serve(labels=INTENTS, quality=lambda p: 1.0 if ROW.search(p) else 0.5, **traits)
    result = run(server, tmp_path, rows, method="demos", max_queries=400)
    assert (len(result.labels), result.verdict, result.best.score) == (77, "better", 1)
    assert all(intent in texts_of(server.bodies[-1])[0] for intent in INTENTS)


def test_fixed_text_goes_first_in_its_own_message_and_ends_at_the_breakpoint(serve, tmp_path):
    server = serve(cache_writes=True, quality=lambda prompt: 0.9 if ROW.search(prompt) else 0.5)
    settings = {"demos": {"sources": "random", "variants": 0}}
    result = run(server, tmp_path, method="demos", settings=settings, max_queries=300)
    one, other = (body["messages"] for body in server.bodies[-2:])
    assert one[:-1] == other[:-1] and one[0]["role"] == "system" and len(one) > 3
    assert json.dumps(one).count("prompt_cache_breakpoint") == 1
    assert one[-2]["content"][0]["prompt_cache_breakpoint"] == {"mode": "explicit"}
    assert result.usage.cached_tokens == 2 * result.usage.queries


def _consumed(value):
    """Pydantic checks an `Iterable` field only as it is read."""
    if isinstance(value, dict):
        return {key: _consumed(item) for key, item in value.items()}
    return [*map(_consumed, value)] if hasattr(value, "__next__") else value


@pytest.mark.parametrize(
    ("model", "traits", "schema"),
    [
        (MODEL, {"reasons": "optional", "cache_writes": True}, ChatParams),
        (MODEL, {"prefill": "plain", "most_top": 20}, ChatParams),
        (MODEL, {**COMPLETIONS, "extras": ("echo",)}, CompletionCreateParams),
        ("decisions:scripted", {}, DecisionCreateParams),
    ],
)
def test_requests_agree_with_the_sdks_own_types(model, traits, schema, serve, tmp_path):
    server = serve(**traits)
    method = "demos" if model != MODEL else "ape,demos"
    run(server, tmp_path, model=model, method=method, max_queries=500)
    adapter = TypeAdapter(list[schema], config=ConfigDict(extra="forbid"))
    for body in server.answered[:20] + server.answered[20::9]:
        assert _consumed(adapter.validate_python([body])[0]) == body
    with pytest.raises(ValueError, match="extra_forbidden"):
        adapter.validate_python([{**body, "unknown": 1}])


def test_decisions_floors_rounded_zeros_and_needs_a_proposer_for_ape(serve, tmp_path):
    labels = tuple("abcdefghijkl")
    server, rows = serve(labels=labels, **SURE), make_rows(120, [1 / 12] * 12, labels)
    options = {"model": "decisions:scripted", "method": "ape", "max_queries": 300}
    with pytest.raises(bbt.InputError, match="--proposer"):
        run(server, tmp_path, rows, **options)
    assert run(server, tmp_path, rows, proposer=MODEL, **options).best.score == 1
    assert min(bbt.load(tmp_path).predict(rows[:1])[0]["probabilities"].values()) > 1e-3


def test_prices_are_listed_by_address_and_never_by_name_alone():
    chat = listed_price("gpt-6-luna", "https://api.openai.com/v1")
    assert 0 < chat.cached < chat.input < chat.written < chat.output
    assert listed_price("gpt-6-luna", "https://api.openai.com/v1", product="decisions").output == 0
    assert listed_price("gpt-6-luna", "https://llm.example/v1") is None
    assert listed_price("no-such-model", "https://api.openai.com/v1") is None
