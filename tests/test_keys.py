"""Where keys and rows may go, and a saved prompt on a service."""

import json
import logging

import pytest

import bbt
from fakes import make_rows
from server import error

MODEL = "openai:scripted"
KEY = "sk-test-0123456789"
ROWS = make_rows(60)


def run(server, out, **options):
    return bbt.optimize(ROWS, model=MODEL, base_url=server.url, out=out, method="none", **options)


def edit_model(out, **changes):
    content = json.loads((out / "prompt.json").read_text())
    content["model"].update(changes)
    (out / "prompt.json").write_text(json.dumps(content))


def test_the_key_is_sent_but_never_written_or_shown(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    server = serve()
    run(server, tmp_path / "run", api_key_env="MY_KEY")
    bbt.load(tmp_path / "run").predict(ROWS[:1])
    assert server.keys == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())
    server.fault = lambda *_: error(401, f"Incorrect API key provided: {KEY}")
    with pytest.raises(bbt.ServiceError, match="MY_KEY") as failure:
        bbt.load(tmp_path / "run").predict(ROWS[:1])
    assert KEY not in str(failure.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
        ({"api_key_env": KEY}, "name of a variable"),
        ({"api_key_env": KEY.replace("-", "_")}, "is not set"),
        ({"base_url": f"http://me:{KEY}@127.0.0.1:9/v1"}, "no password"),
        ({"base_url": f"http://127.0.0.1:9/v1?key={KEY}"}, "no password"),
        ({"base_url": "localhost:9"}, "http://"),
        ({"base_url": ""}, "http://"),
        ({"model": "hf:some/model"}, "no base URL"),
    ],
)
def test_a_bad_key_or_address_is_refused_without_quoting_secrets(options, message, serve, tmp_path):
    server = serve()
    options = {"model": MODEL, "base_url": server.url, **options}
    with pytest.raises(bbt.InputError, match=message) as refusal:
        bbt.optimize(ROWS, out=tmp_path / "run", **options)
    assert "0123456789" not in str(refusal.value)
    assert not server.bodies and not (tmp_path / "run").exists()


@pytest.mark.parametrize("change", ["endpoint", "key_variable"])
def test_a_folder_from_elsewhere_sends_nothing_where_it_says(change, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OTHER_SECRET", "secret")
    own, strange = serve(), serve()
    run(own, tmp_path)
    edit_model(tmp_path, **{change: strange.url if change == "endpoint" else "OTHER_SECRET"})
    for options in ({}, {"model": "openai:another"}):
        with pytest.raises(bbt.InputError, match="--base-url"):
            bbt.load(tmp_path, **options).predict(ROWS[:1])
    if change == "key_variable":
        with pytest.raises(bbt.InputError, match="--api-key-env"):
            bbt.load(tmp_path, base_url=own.url).predict(ROWS[:1])
    assert bbt.load(tmp_path, base_url=own.url, api_key_env="OPENAI_API_KEY").predict(ROWS[:1])
    assert not strange.bodies and own.keys == {f"Bearer {KEY}"}


def test_another_user_names_the_address_once(serve, tmp_path, monkeypatch):
    server = serve()
    run(server, tmp_path / "run")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "theirs"))
    with pytest.raises(bbt.InputError, match="--base-url"):
        bbt.load(tmp_path / "run").predict(ROWS[:1])
    named = bbt.load(tmp_path / "run", base_url=server.url).predict(ROWS[:1])
    assert bbt.load(tmp_path / "run").predict(ROWS[:1]) == named


def test_a_proposer_elsewhere_does_not_get_the_models_key(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server, writer = serve(), serve()
    options = {"api_key_env": "MY_KEY", "proposer": "openai:w", "proposer_base_url": writer.url}
    options |= {"model": MODEL, "base_url": server.url, "method": "ape", "max_queries": 150}
    assert len(bbt.dry_run(ROWS, out=tmp_path, **options).services) == 2
    bbt.optimize(ROWS, out=tmp_path, **options)
    assert writer.keys == {None}


def test_stored_findings_cannot_add_fields_to_a_request(serve, tmp_path):
    run(serve(), tmp_path)
    edit_model(tmp_path, findings={"route": "../admin"})
    with pytest.raises(bbt.InputError, match="damaged"):
        bbt.load(tmp_path).predict(ROWS[:1])


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ({}, ""),
        ({"model": "scripted-2"}, "has changed"),
        ({"fingerprint": "b"}, "may have changed"),
    ],
)
def test_predict_and_evaluate_say_when_the_model_has_changed(
    change, notice, serve, tmp_path, caplog
):
    server = serve()
    run(server, tmp_path)
    vars(server).update(change)
    for use in ("predict", "evaluate"):
        caplog.clear()
        getattr(bbt.load(tmp_path), use)(ROWS)
        notices = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
        assert len(notices) == bool(notice) and all(notice in text for text in notices)


@pytest.mark.parametrize("model", ["openai:other", None])
def test_another_model_or_address_is_probed_before_it_predicts(model, serve, tmp_path):
    run(serve(), tmp_path)
    other = serve(reasons="always", quality=lambda prompt: 1.0)
    assert bbt.load(tmp_path, model=model, base_url=other.url).evaluate(ROWS)["score"] == 1


def test_the_cap_that_predict_names_is_enough_for_one_row(serve, tmp_path):
    run(serve(), tmp_path)
    with pytest.raises(bbt.InputError, match="--max-tokens") as refusal:
        bbt.load(tmp_path, max_tokens=1).predict(ROWS[:1])
    named = int(str(refusal.value).partition("--max-tokens ")[2].partition(".")[0])
    assert len(bbt.load(tmp_path, max_tokens=named).predict(ROWS[:1])) == 1


@pytest.mark.parametrize("use", ["predict", "evaluate"])
@pytest.mark.parametrize("cap", ["max_queries", "max_tokens", "max_cost"])
def test_predict_and_evaluate_hold_caps_and_have_a_dry_run(use, cap, serve, tmp_path):
    server = serve()
    run(server, tmp_path)
    sent, tokens = len(server.bodies), server.tokens
    plan = bbt.load(tmp_path, price=(1, 1)).dry_run(ROWS).usage
    total = plan.input_tokens + plan.output_tokens
    enough = {"max_queries": plan.queries, "max_tokens": total, "max_cost": plan.cost_usd}[cap]
    with pytest.raises(bbt.InputError, match=cap.replace("_", "-")):
        getattr(bbt.load(tmp_path, price=(1, 1), **{cap: type(enough)(enough * 0.9)}), use)(ROWS)
    assert len(server.bodies) == sent
    getattr(bbt.load(tmp_path, price=(1, 1), **{cap: enough}), use)(ROWS)
    assert len(server.bodies) - sent == plan.queries and server.tokens - tokens <= total
