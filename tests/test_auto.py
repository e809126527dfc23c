"""Ensembles, and how `auto` plans, keeps, drops and skips its stages."""

import json

import numpy as np
import pytest

import bbt
from bbt.cli.display import describe_result
from fakes import TEMPLATE, InstructedBackend, ListingBackend, ScriptedBackend, make_rows


def run(backend, out, rows=None, **options):
    options = {"template": TEMPLATE, **options}
    return bbt.optimize(rows or make_rows(900), model=backend, out=out, **options)


def outcomes(result):
    return [(stage.method, stage.outcome) for stage in result.stages]


def planned(backend, rows=240, **options):
    plan = bbt.dry_run(make_rows(rows), model=backend, out="unused", template=TEMPLATE, **options)
    return ",".join(stage.method for stage in plan.stages)


@pytest.mark.parametrize("vote", ["uniform", "weighted", "majority"])
def test_members_that_err_apart_are_joined_saved_and_billed(vote, tmp_path, write):
    backend, held = ListingBackend(lambda _: 0.35), write("held.jsonl", make_rows(400, seed=1))
    options = {"holdout": held, "settings": {"ensemble": {"vote": vote}}}
    single = run(backend, tmp_path / "one", make_rows(200), method="verbalizer", **options)
    result = run(backend, tmp_path / "run", make_rows(200), method="verbalizer,ensemble", **options)
    assert result.best.score > single.best.score + 0.05
    assert (result.best.vote, len(result.best.members), result.prediction.queries) == (vote, 3, 3)
    assert (len({member.weight for member in result.best.members}) > 1) == (vote == "weighted")
    saved = bbt.load(tmp_path / "run", model=backend)
    scored = saved.evaluate(held)
    assert scored["score"] == result.best.score
    assert scored["usage"]["queries"] == saved.dry_run(held).usage.queries == 1200
    assert scored["usage"]["input_tokens"] == 400 * result.prediction.tokens
    with pytest.raises(bbt.InputError, match="--max-queries 1200"):
        bbt.load(tmp_path / "run", model=backend, max_queries=1000).predict(held)


def test_a_member_must_pay_its_way(tmp_path):
    alike = run(ScriptedBackend(), tmp_path / "a", method="ensemble")
    dear = {"method": "verbalizer,ensemble", "settings": {"ensemble": {"gain": 0.9}}}
    apart = run(ListingBackend(lambda _: 0.2), tmp_path / "b", make_rows(240), **dear)
    assert alike.prediction.queries == apart.prediction.queries == 1


def test_no_method_may_follow_an_ensemble(tmp_path):
    with pytest.raises(bbt.InputError, match="must end a chain"):
        run(ListingBackend(), tmp_path, method="ensemble,calibrate")


@pytest.mark.parametrize("seed", range(3))
def test_a_raised_cap_keeps_the_readout_that_more_rows_give(seed, tmp_path):
    backend = ListingBackend(lambda _: 0.4)
    assert run(backend, tmp_path, max_queries=20, holdout=0, seed=seed).methods == ("verbalizer",)
    assert outcomes(run(backend, tmp_path, max_queries=500, holdout=0, seed=seed))[1][1] == "kept"


def test_a_damaged_ensemble_is_refused(tmp_path):
    run(ListingBackend(lambda _: 0.3), tmp_path, method="verbalizer,ensemble", shots=16)
    content = json.loads((tmp_path / "prompt.json").read_text())
    content["ensemble"]["weights"].pop()
    (tmp_path / "prompt.json").write_text(json.dumps(content))
    with pytest.raises(bbt.InputError, match="one weight for each member"):
        bbt.load(tmp_path)


def test_the_plan_follows_the_capabilities_the_rows_and_the_budget():
    assert planned(ListingBackend()) == "verbalizer,templates,ensemble"
    assert planned(ListingBackend(), 3000) == "verbalizer,templates,verbalizer,ensemble"
    assert planned(ListingBackend(), proposer=InstructedBackend()).count("ape") == 1
    searches = "templates,ape,reflect,demos"
    assert planned(InstructedBackend()) == f"verbalizer,{searches},ensemble,reason"
    assert planned(InstructedBackend(), scoring="text") == f"{searches},reason"
    assert (
        planned(InstructedBackend(), max_queries=2000) == "verbalizer,templates,ape,demos,ensemble"
    )
    assert planned(InstructedBackend(), max_queries=200) == "verbalizer,ape,demos,verbalizer"
    assert planned(ScriptedBackend(), max_queries=60_000).endswith("ensemble,soft")
    assert planned(ScriptedBackend(), max_queries=5000).endswith("ensemble")
    assert planned(ScriptedBackend(), max_queries=25) == "calibrate"


@pytest.mark.parametrize(
    ("begun", "scoring", "kept"),
    [(True, "auto", "templates"), (False, "auto", "demos"), (True, "text", "demos")],
)
def test_few_tokens_go_to_templates_where_they_begin_a_fitted_reply(begun, scoring, kept):
    backend = ListingBackend(writes=True, begins_replies=begun)
    stages = planned(backend, max_tokens=16_000, holdout=0, scoring=scoring).split(",")
    assert {"templates", "demos"} & set(stages) == {kept}


def test_an_ensemble_tries_other_templates_before_other_instructions(tmp_path):
    backend = ListingBackend(lambda _: 0.35, writes=True)
    options = {
        "method": "verbalizer,templates,ape,ensemble",
        "settings": {"ensemble": {"candidates": 2}},
    }
    members = run(backend, tmp_path, make_rows(200), holdout=0, **options).best.members
    assert len({member.template for member in members}) == 3


def test_each_stage_shows_its_gain_and_cost(tmp_path):
    backend = ListingBackend(lambda frame: 0.45 if "about" in frame or "all" in frame else 0.25)
    result = run(backend, tmp_path, make_rows(420), holdout=0.3)
    assert outcomes(result) == [(name, "kept") for name in ("verbalizer", "templates", "ensemble")]
    assert all(stage.gain > 0 and stage.log_loss_gain > 0 for stage in result.stages)
    verdict = result.rows.holdout * (1 + result.prediction.queries)
    assert sum(stage.usage.queries for stage in result.stages) + verdict == backend.queries
    shown = describe_result(result, tmp_path)
    assert "ensemble    kept" in shown and "1,000 predictions take 3,000 queries" in shown


def test_no_row_is_bought_twice_under_one_prompt(tmp_path):
    backend = ListingBackend(lambda _: 0.3)
    run(backend, tmp_path, holdout=0)
    sent = [text for request in backend.requests for text in request.texts]
    assert len(set(sent)) == len(sent) > 2000


def test_it_stops_when_no_error_is_left_to_mend(tmp_path):
    result = run(ListingBackend(lambda _: 3.0), tmp_path, holdout=0)
    assert [outcome for _, outcome in outcomes(result)] == ["kept", *["skipped"] * 3]
    assert result.usage.queries == 300 and result.methods == ("verbalizer",)


def test_few_errors_on_a_lopsided_task_are_no_reason_to_stop(tmp_path):
    backend = ListingBackend(lambda frame: 1.5 * ("about" in frame), signal=0)
    result = run(backend, tmp_path, make_rows(400, (0.975, 0.025)), holdout=0)
    assert outcomes(result)[1] == ("templates", "kept")


def test_a_soft_search_that_falls_behind_gives_up_and_is_dropped(tmp_path):
    backend = ScriptedBackend(learnable=0)
    score = backend.score
    backend.score = lambda r, _: np.abs(score(r)) ** (0.1 if r.soft else 1) * (1 - 2 * bool(r.soft))
    result = run(backend, tmp_path, shots=16, settings={"soft": {"dimension": 10}})
    assert outcomes(result)[-1] == ("soft", "dropped") and not result.best.soft_vectors
    assert result.stages[-1].usage.queries < 4 * 24 * 32


def test_a_soft_search_that_gains_is_kept(tmp_path):
    result = run(
        ScriptedBackend(learnable=3), tmp_path, shots=16, settings={"soft": {"dimension": 30}}
    )
    assert outcomes(result)[-1] == ("soft", "kept") and result.best.score > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_auto_keeps_a_start_that_nothing_beats(seed, tmp_path):
    backend = ListingBackend(lambda _: 0, signal=2.0)
    backend.bias = 0
    result = run(backend, tmp_path, make_rows(1200), shots=8, seed=seed)
    assert result.best.score > result.baseline.score - 0.04


def test_auto_resumes_from_any_request_to_the_same_files(tmp_path):
    def model(stop_at=None):
        backend = ListingBackend(lambda _: 0.3)

        def stop(_):
            if len(backend.requests) == stop_at:
                raise KeyboardInterrupt

        backend.before_score = stop
        return backend

    whole = model()
    expected = run(whole, tmp_path / "whole", shots=16)
    assert expected.prediction.queries > 1
    for after in range(0, len(whole.requests), 5):
        out, first, second = tmp_path / str(after), model(after), model()
        with pytest.raises(KeyboardInterrupt):
            run(first, out, shots=16)
        assert run(second, out, shots=16).stages == expected.stages
        assert (out / "prompt.json").read_text() == (tmp_path / "whole/prompt.json").read_text()
        assert first.queries + second.queries == whole.queries


@pytest.mark.parametrize("seed", range(10))
def test_no_cap_is_passed_as_it_is_raised(seed, tmp_path):
    rng, backend = np.random.default_rng(seed), ListingBackend(lambda _: 0.3, writes=seed % 5 == 0)
    option, scale = [("max_queries", 1), ("max_tokens", 30)][seed % 2]
    for size in np.cumsum(rng.integers(100, 900, 3)).tolist():
        usage = run(backend, tmp_path, make_rows(240), **{option: size * scale}).usage
        assert usage.queries == backend.queries
        assert (
            usage.input_tokens + usage.output_tokens if seed % 2 else usage.queries
        ) <= size * scale


@pytest.mark.parametrize("cap", [10_000, 30_000])
@pytest.mark.parametrize("option", ["max_tokens", "max_cost"])
def test_a_cap_on_tokens_or_dollars_is_mostly_spent(option, cap, tmp_path):
    backend = InstructedBackend(lambda text: 0.8 if text.shown else 0.6)
    options = {option: cap, "price": (1e6, 1e6), "holdout": 0}
    result = run(backend, tmp_path, make_rows(200), **options)
    assert result.best.demos and 0.7 * cap < result.usage.cost_usd <= cap


def test_what_a_free_proposer_leaves_does_not_pass_a_cap_on_dollars(tmp_path):
    options = {"price": (1e6, 1e6), "proposer_price": (0, 0), "max_cost": 12_000}
    backend = InstructedBackend(lambda text: 0.8 if text.shown else 0.6)
    result = run(backend, tmp_path, proposer=InstructedBackend(name="other"), **options)
    assert "ape" in result.methods and result.usage.cost_usd <= 12_000
