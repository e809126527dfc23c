"""Failures, caps and resuming, against a scripted service on loopback."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import bbt
from bbt.service.budget import Usage
from bbt.service.throttle import Throttle
from fakes import make_rows
from server import ROW, error, texts_of

MODEL = "openai:scripted"
OPTIONS = {"method": "ape,demos", "max_queries": 420, "instruction": "Say bad or good."}
ROWS = make_rows(150)


def run(server, out, rows=ROWS, **options):
    return bbt.optimize(rows, model=MODEL, base_url=server.url, out=out, **OPTIONS | options)


def outcome(result):
    return result.best, result.baseline, result.difference


def by_way(prompt):
    return 0.9 if "way" in prompt else 0.6


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("bbt.service.dispatch._backoff", lambda state: 0.005)


@pytest.fixture
def calm(serve, tmp_path):
    """The result of an undisturbed run."""
    return run(serve(quality=by_way), tmp_path / "calm")


def test_the_bill_is_what_the_service_counted(serve, tmp_path):
    server = serve(quality=by_way)
    result = run(server, tmp_path, price=(2, 10))
    usage = result.usage
    assert usage.queries == len(server.answered) and len(server.bodies) <= 420
    assert usage.input_tokens + usage.output_tokens == server.tokens
    assert usage.cost_usd == pytest.approx(
        (2 * usage.input_tokens + 10 * usage.output_tokens) / 1e6
    )
    assert result.scoring == "logprobs" and "way" in result.best.instruction


FAULTS = {
    "429": error(429, "Slow down", {"retry-after-ms": "5"}, code="rate_limit_exceeded"),
    "500": error(500, "Oops"),
    "503 as an array": (503, [{"error": {"code": 503, "message": "Overloaded"}}], {}),
    "500 for a full cache": error(500, "Context size has been exceeded."),
    "402 with a delay": error(402, "In flight", {"Retry-After": "0"}),
    "200 with an error": error(200, "Upstream failed", code=502),
    "200 with a page": (200, b"<html>Bad gateway</html>", {}),
    "200 with blank lines": (200, b"\n\n\n", {}),
    "200 with no choices": (200, {"choices": []}, {}),
    "200 with null content": (200, {"choices": [{"message": {"content": None}}]}, {}),
    "200 with a failed choice": (200, {"choices": [{"text": "", "finish_reason": "error"}]}, {}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_is_retried_and_is_never_a_score(fault, calm, serve, tmp_path):
    failed = set()

    def once_for_each_candidates_row(number, body):
        if "way" in (key := json.dumps(body)) and key not in failed:
            failed.add(key)
            return FAULTS[fault]
        return None

    result = run(serve(quality=by_way, fault=once_for_each_candidates_row), tmp_path / "run")
    assert len(failed) > 100
    assert (outcome(result), result.usage) == (outcome(calm), calm.usage)


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"retry-after-ms": "1000"}])
def test_retry_after_holds_back_every_request(header, serve, tmp_path):
    times = []

    def fault(number, body):
        times.append(time.monotonic())
        return error(429, "Wait", header) if number == 30 else None

    run(serve(fault=fault), tmp_path, method="none", concurrency=1)
    assert times[30] - times[29] >= 1


def test_concurrency_falls_to_what_the_service_takes(serve, tmp_path):
    server = serve(delay=0.01)
    server.fault = lambda *_: error(429, "Too many") if server.in_flight > 3 else None
    run(server, tmp_path, rows=make_rows(900), method="none", concurrency=32)
    assert len(server.bodies) < 1.5 * len(server.answered)


@pytest.mark.parametrize("fault", [error(503, "Down"), FAULTS["200 with a page"], "drop"])
def test_an_outage_stops_the_run_and_it_ends_as_if_undisturbed(fault, calm, serve, tmp_path):
    server = serve(quality=by_way, fault=lambda number, _: number > 120 and fault)
    with pytest.raises(bbt.ServiceError):
        run(server, tmp_path / "run", max_wait=0.2, concurrency=4)
    assert not (tmp_path / "run" / "result.json").exists()
    server.fault = lambda *_: None
    assert outcome(run(server, tmp_path / "run")) == outcome(calm)
    assert len(server.answered) == calm.usage.queries


@pytest.mark.parametrize("fault", ["drop", error(504, "Gateway timeout")])
def test_an_outage_that_may_be_billed_is_sat_out_with_few_requests(fault, calm, serve, tmp_path):
    began = []

    def for_a_while(number, body):
        began.extend([time.monotonic()] * (number == 120))
        return began and time.monotonic() < began[0] + 1.5 and fault

    result = run(serve(quality=by_way, fault=for_a_while), tmp_path / "run", concurrency=4)
    assert outcome(result) == outcome(calm) and result.usage.queries <= calm.usage.queries + 12


@pytest.mark.parametrize("cap", range(700, 712, 3))
def test_a_resume_without_the_probe_counts_as_the_first_run_did(cap, serve, tmp_path):
    server = serve()
    first = run(server, tmp_path, make_rows(60), method="demos", max_queries=cap // 3)
    (tmp_path / "result.json").unlink()
    again = run(server, tmp_path, make_rows(60), method="demos", max_queries=cap // 3)
    assert (outcome(again), again.usage) == (outcome(first), first.usage)


def test_a_pause_longer_than_the_wait_stops_at_once(serve, tmp_path):
    server = serve(fault=lambda *_: error(429, "Daily limit", {"Retry-After": "9000"}))
    with pytest.raises(bbt.ServiceError, match="9000 s"):
        run(server, tmp_path)
    assert len(server.bodies) == 1


def test_a_reply_that_trickles_for_ever_meets_its_deadline(serve, tmp_path, monkeypatch):
    def trickle():
        while True:
            time.sleep(0.02)
            yield b"\n"

    monkeypatch.setattr(Throttle, "deadline", lambda *_: 1.0)
    server = serve(fault=lambda number, _: number == 20 and (200, trickle, {}))
    # It may have been billed, so it counts.
    assert run(server, tmp_path, method="none").usage.queries == len(server.answered) + 1


def test_a_long_max_wait_lets_a_slow_server_finish():
    usual, patient = (Throttle(4, wait).deadline(Usage(1, 100, 10), 0) for wait in (None, 3000))
    assert (usual, patient) == (61, 601)


LASTING = {
    "Check the key": error(401, "Incorrect API key provided", code="invalid_api_key"),
    "has been deprecated": error(404, "The model has been deprecated", code="model_not_found"),
    "out of credit": error(429, "You exceeded your quota", type="insufficient_quota"),
    "spending limit": error(402, "Insufficient Balance"),
    "no longer taken": error(400, "Requests are no longer taken"),
    "redirects": (307, b"", {"Location": "http://127.0.0.1:9/"}),
}


@pytest.mark.parametrize("cause", LASTING)
@pytest.mark.parametrize("after", [0, 60])
def test_a_lasting_failure_stops_at_once_and_is_named(cause, after, serve, tmp_path):
    server = serve(fault=lambda number, _: number > after and LASTING[cause])
    with pytest.raises(bbt.ServiceError, match=cause):
        run(server, tmp_path, concurrency=4)
    assert len(server.bodies) <= after + 8 and not (tmp_path / "result.json").exists()
    server.fault = lambda *_: None
    assert run(server, tmp_path).status == "complete"


@pytest.mark.parametrize("after", [0, 4])
def test_a_proposer_that_fails_stops_the_run(after, serve, tmp_path):
    writer = serve(fault=lambda number, _: number > after and LASTING["out of credit"])
    with pytest.raises(bbt.ServiceError, match="out of credit"):
        run(serve(), tmp_path, proposer="openai:writer", proposer_base_url=writer.url)
    assert not (tmp_path / "result.json").exists()


def test_a_mistyped_model_leaves_the_folder_free(serve, tmp_path):
    with pytest.raises(bbt.ServiceError):
        run(serve(fault=lambda *_: LASTING["has been deprecated"]), tmp_path)
    assert run(serve(), tmp_path, method="none").status == "complete"


REFUSALS = [
    error(400, "We do not care for this input"),
    error(400, "The prompt was filtered", code="content_filter"),
    (200, {"choices": [{"finish_reason": "content_filter", "message": {"content": None}}]}, {}),
    (200, {"choices": [{"message": {"content": None, "refusal": "I cannot help."}}]}, {}),
]


@pytest.mark.parametrize("refusal", REFUSALS)
def test_refused_rows_are_left_out_for_every_prompt_and_reported(refusal, serve, tmp_path):
    banned = {row["text"] for row in ROWS[::15]}

    def fault(number, body):
        return refusal if banned & set(ROW.findall(" ".join(texts_of(body)))) else None

    server = serve(quality=lambda prompt: 1.0, fault=fault)
    result = run(server, tmp_path, method="calibrate,ape,demos", max_queries=700)
    assert result.baseline.score == result.best.score == 1
    assert result.rows.holdout < 50 and 0 < result.rows.refused <= len(banned)
    predictor = bbt.load(tmp_path)
    assert [line["label"] for line in predictor.predict(ROWS[:2])] == [None, ROWS[1]["label"]]
    scored = predictor.evaluate(ROWS[:30])
    assert (scored["score"], scored["rows"], scored["rows_refused"]) == (1, 28, 2)


def test_a_row_past_the_context_is_cut_and_counted(serve, tmp_path):
    rows = [
        {**row, "text": row["text"] + " and so on" * 200 * (i < 9)} for i, row in enumerate(ROWS)
    ]
    server = serve(context=150, quality=lambda prompt: 1.0)
    result = run(
        server, tmp_path, rows, method="none", holdout=0.9, template="{text}\nSo: {answer}"
    )
    assert result.baseline.score == 1 and 0 < result.rows.cut <= 9
    asked = [texts_of(body) for body in server.answered if ROW.search(texts_of(body)[-1])]
    assert all(texts[0] == "Say bad or good." and texts[1].endswith("\nSo:") for texts in asked)


def test_a_noisy_rerun_of_the_baseline_is_no_gain(serve, tmp_path):
    server = serve(jitter=True, write=lambda seed: "SAY bad, or good!")
    result = run(server, tmp_path, method="ape")
    assert (result.best.instruction, result.difference.estimate) == ("Say bad or good.", 0)


def test_two_endpoints_with_one_name_share_nothing(serve, tmp_path):
    first, second = serve(), serve(write=lambda seed: f"The other's way, number {seed}.")
    run(first, tmp_path / "a")
    with pytest.raises(bbt.InputError, match="another model"):
        run(second, tmp_path / "a")
    assert not second.bodies
    result = run(first, tmp_path / "b", proposer=MODEL, proposer_base_url=second.url)
    greeting = second.answered[0]
    assert (
        result.proposer == MODEL
        and sum(texts_of(b) == texts_of(greeting) for b in first.answered) == 2
    )


def test_a_model_that_changes_during_a_run_stops_it(serve, tmp_path):
    server = serve()
    server.fault = lambda number, _: setattr(server, "model", "v2" if number > 80 else "v1")
    with pytest.raises(bbt.ServiceError, match="from v1 to v2"):
        run(server, tmp_path)


@pytest.mark.parametrize("method", ["auto", "ape", "ape,demos"])
def test_a_cap_of_150_holds_with_16_in_flight(method, serve, tmp_path):
    server = serve(delay=0.01, reasons="optional")
    result = run(server, tmp_path, method=method, max_queries=150, concurrency=16)
    assert len(server.bodies) <= 150 and result.verdict != "untested"
    assert 4 < server.most_in_flight <= 16


@pytest.mark.parametrize("seed", range(6))
def test_token_and_dollar_caps_hold_whatever_the_script(seed, serve, tmp_path):
    filler = ["so ", "7", "\u4f53", "!?", "word ", "\U0001f600"][seed]
    rows = [{**r, "text": f"{filler * (i * 7 % 60)} {r['text']}"} for i, r in enumerate(ROWS)]
    server, tokens = serve(quality=by_way, reports_usage=seed != 4), 60_000 + 9000 * seed
    cap = {"max_tokens": tokens} if seed % 2 else {"max_cost": tokens * 3e-6, "price": (3, 3)}
    result = run(server, tmp_path, rows, method="auto", max_queries=None, seed=seed, **cap)
    assert server.tokens <= result.usage.input_tokens + result.usage.output_tokens <= tokens
    assert result.verdict != "untested" and "ape" in result.methods


def test_lost_requests_shorten_the_verdict_and_never_pass_the_cap(serve, tmp_path):
    server = serve(fault=lambda number, _: number % 4 == 0 and "drop")
    result = run(server, tmp_path, make_rows(900), method="none", max_queries=250, concurrency=1)
    assert len(server.bodies) <= 250 + 3 and result.usage.queries == 250
    assert 150 < result.rows.holdout < 200


def test_each_model_needs_a_price_and_is_billed_at_its_own(serve, tmp_path):
    server, writer = serve(), serve()
    options = {"proposer": "openai:w", "proposer_base_url": writer.url, "max_cost": 2}
    with pytest.raises(bbt.InputError, match="--price"):
        run(server, tmp_path, **options)
    with pytest.raises(bbt.InputError, match="--proposer-price"):
        run(server, tmp_path, price="1,1", **options)
    assert not server.bodies and not writer.bodies
    result = run(server, tmp_path, price="1,1", proposer_price="9,9", **options)
    assert result.usage.cost_usd == pytest.approx((server.tokens + 9 * writer.tokens) / 1e6)


@pytest.mark.parametrize("method", ["auto", "ape,demos"])
@pytest.mark.parametrize("logprobs", ["real", "ignored"])
def test_a_budget_too_small_is_refused_before_the_probe(method, logprobs, serve, tmp_path):
    server = serve(logprobs=logprobs)
    with pytest.raises(bbt.InputError, match="too small") as refusal:
        run(server, tmp_path, method=method, max_queries=20)
    least = int(str(refusal.value).split()[-1].rstrip("."))
    assert not server.bodies
    assert run(server, tmp_path, method=method, max_queries=least).usage.queries <= least


def test_a_cap_raised_after_lost_requests_pays_for_them_first(serve, tmp_path):
    server = serve(fault=lambda number, _: number % 3 == 0 and "drop")
    with pytest.raises(bbt.ServiceError, match="Raise the cap"):
        run(server, tmp_path, concurrency=1)
    server.fault = lambda *_: None
    plan = bbt.dry_run(ROWS, model=MODEL, base_url=server.url, out=tmp_path, **OPTIONS)
    assert run(server, tmp_path, max_queries=700).rows.holdout >= plan.holdout_rows


def test_a_dry_run_sends_nothing_and_shows_cost_reach_and_who_sees_the_rows(serve, tmp_path):
    server = serve()
    options = {"model": MODEL, "base_url": server.url, "out": tmp_path / "run", "price": (1, 2)}
    plan = bbt.dry_run(ROWS, **OPTIONS, **options)
    assert not server.bodies and not (tmp_path / "run").exists()
    assert [service.endpoint for service in plan.services] == [server.url]
    assert 5 / plan.holdout_rows == plan.detectable.least < plan.detectable.usual
    usage = bbt.optimize(ROWS, **OPTIONS, **options).usage
    assert usage.queries <= plan.usage.queries and usage.cost_usd <= plan.usage.cost_usd


def test_a_raised_cap_appends_stages_and_buys_nothing_twice(serve, tmp_path):
    server = serve(quality=by_way)
    first = run(server, tmp_path, max_queries=150)
    result = run(server, tmp_path, max_queries=900)
    assert result.rows.holdout == 50 > 2 * first.rows.holdout
    assert result.methods == ("ape", "demos", "ape", "demos")
    sent = [json.dumps(body) for body in server.answered]
    assert 420 < len(set(sent)) == len(sent) == result.usage.queries <= 900


def test_concurrency_does_not_change_the_result(calm, serve, tmp_path):
    assert outcome(run(serve(quality=by_way), tmp_path / "run", concurrency=1)) == outcome(calm)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_buys_again_only_what_was_in_flight(stop, calm, serve, tmp_path, write):
    server = serve(quality=by_way, delay=0.005)
    command = [sys.executable, "-m", "bbt", "optimize", write("rows.csv", ROWS), "--model", MODEL]
    command += ["--base-url", server.url, "--out", tmp_path / "run", "--concurrency", "4"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        server.fault = lambda number, _: os.kill(process.pid, stop) if number == 150 else None
        shown = process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert f"{server.url} ({MODEL}) will see your rows" in shown and "verbatim" in shown
    result = run(server, tmp_path / "run")
    assert outcome(result) == outcome(calm)
    # Ctrl-C waits for the replies that are on their way.
    again = 0 if stop == signal.SIGINT else 4
    assert len(server.answered) <= result.usage.queries <= calm.usage.queries + again
