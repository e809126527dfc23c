"""Budgets, resuming, and the run folder."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import bbt
from bbt.methods.strategy import Strategy
from bbt.prompts.soft import Subspace
from bbt.service.journal import Journal
from fakes import TEMPLATE, ScriptedBackend, make_rows, noise

SMALL = {name: {"dimension": 10, "population": 6} for name in ("bbt", "bbtv2", "soft")}


def run(backend, out, rows=None, **options):
    options = {"template": TEMPLATE, "settings": SMALL, **options}
    return bbt.optimize(rows or make_rows(240), model=backend, out=out, **options)


def prompt(out):
    # The vectors' file is named by its content, so this covers them too.
    return (out / "prompt.json").read_text()


def files(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.name != ".lock"}


def stopping(after, **facts):
    backend = ScriptedBackend(**facts)

    def stop(request):
        if len(backend.requests) == after:
            raise KeyboardInterrupt

    backend.before_score = stop
    return backend


@pytest.mark.parametrize("method", ["soft", "bbt", "bbtv2,calibrate"])
def test_a_run_stopped_at_any_request_resumes_to_the_same_prompt(method, tmp_path):
    whole, options = ScriptedBackend(), {"method": method, "max_queries": 1500}
    expected = run(whole, tmp_path / "whole", **options)
    for after in range(len(whole.requests)):
        out, first, second = tmp_path / str(after), stopping(after), ScriptedBackend()
        with pytest.raises(KeyboardInterrupt):
            run(first, out, **options)
        result = run(second, out, **options)
        assert prompt(out) == prompt(tmp_path / "whole")
        assert (result.usage, result.difference) == (expected.usage, expected.difference)
        assert first.queries + second.queries == whole.queries


@pytest.mark.parametrize("method", ["soft", "bbtv2"])
def test_a_resume_with_other_rounding_buys_nothing_twice(method, tmp_path, monkeypatch):
    first, second = stopping(6), ScriptedBackend()
    with pytest.raises(KeyboardInterrupt):
        run(first, tmp_path, method=method, max_queries=3000)
    start = Strategy.__init__

    def skewed(self, *args, sigma, **options):
        start(self, *args, sigma=sigma * (1 + 1e-12), **options)

    monkeypatch.setattr(Strategy, "__init__", skewed)
    assert run(second, tmp_path, method=method, max_queries=3000).usage.queries <= 3000
    sent = [r.soft.points for r in first.requests + second.requests if r.members > 1]
    assert not any(np.allclose(a, b) for i, a in enumerate(sent) for b in sent[:i])


def test_a_remote_service_is_billed_for_what_was_in_flight_within_the_cap(tmp_path):
    first, second = stopping(2, endpoint="a"), ScriptedBackend(endpoint="a")
    with pytest.raises(KeyboardInterrupt):
        run(first, tmp_path, method="soft", shots=4, max_queries=2000)
    result = run(second, tmp_path, method="soft", shots=4, max_queries=2000)
    assert first.queries + second.queries + 6 * 8 == result.usage.queries <= 2000


def test_a_full_disk_stops_the_run_and_it_resumes(tmp_path, monkeypatch):
    run(ScriptedBackend(), tmp_path / "whole", method="bbt", max_queries=3000)
    start = Journal.__init__

    def cramped(self, path):
        start(self, path)
        self._db.execute("PRAGMA max_page_count = 8")

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "__init__", cramped)
        with pytest.raises(bbt.ServiceError, match="disk is full"):
            run(ScriptedBackend(), tmp_path / "cut", method="bbt", max_queries=3000)
    run(ScriptedBackend(), tmp_path / "cut", method="bbt", max_queries=3000)
    assert prompt(tmp_path / "cut") == prompt(tmp_path / "whole")


def test_a_damaged_reply_is_bought_again_and_billed(tmp_path):
    whole, first, second = ScriptedBackend(), stopping(3), ScriptedBackend()
    run(whole, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        run(first, tmp_path / "cut")
    with closing(sqlite3.connect(tmp_path / "cut/journal.sqlite")) as db, db:
        first_reply = "SELECT min(rowid) FROM entries WHERE role NOT NULL"
        db.execute(
            f"UPDATE entries SET data = zeroblob(length(data)) WHERE rowid = ({first_reply})"
        )
    assert run(second, tmp_path / "cut").usage.queries == first.queries + second.queries
    assert second.queries == whole.queries - first.queries + first.requests[0].queries
    assert prompt(tmp_path / "cut") == prompt(tmp_path / "whole")


def test_nan_is_an_error_that_is_not_stored(backend, tmp_path):
    score = backend.score
    backend.score = lambda request, _: score(request) * np.nan
    with pytest.raises(bbt.ServiceError, match="NaN"):
        run(backend, tmp_path)
    assert run(ScriptedBackend(), tmp_path).status == "complete"


@pytest.mark.parametrize("seed", range(25))
def test_no_cap_is_ever_passed(seed, tmp_path):
    rng, backend = np.random.default_rng(seed), ScriptedBackend()
    rows = [{**r, "text": "so " * rng.integers(40) + r["text"]} for r in make_rows(240)]
    option, scale = [("max_queries", 1), ("max_tokens", 80), ("max_cost", 80e-6)][seed % 3]
    method = rng.choice(["auto", "calibrate", "soft", "bbt,calibrate", "bbtv2", "none"])
    for size in np.cumsum(rng.integers(150, 1500, 3)).tolist():
        cap = {option: size * scale, "price": (1, 2)}
        usage = run(backend, tmp_path, rows, method=str(method), **cap).usage
        tokens = sum(r.members * backend.measure(r).tokens.sum() for r in backend.requests)
        assert (usage.queries, usage.input_tokens) == (backend.queries, tokens)
        assert usage.cost_usd == pytest.approx(tokens / 1e6)
        spent = {"max_queries": usage.queries, "max_tokens": tokens, "max_cost": usage.cost_usd}
        assert spent[option] <= size * scale


@pytest.mark.parametrize("method", ["none", "calibrate", "soft", "bbt,soft"])
@pytest.mark.parametrize("option", ["max_queries", "max_tokens"])
def test_a_budget_too_small_names_the_least_that_would_do(method, option, backend, tmp_path):
    with pytest.raises(bbt.InputError, match="too small") as refusal:
        run(backend, tmp_path / "run", method=method, **{option: 3})
    least = int(re.search(r"--max-\w+ (\d+)", str(refusal.value))[1])
    with pytest.raises(bbt.InputError, match="too small"):
        run(backend, tmp_path / "run", method=method, **{option: least - 1})
    assert not backend.requests and not (tmp_path / "run").exists()
    assert run(backend, tmp_path / "run", method=method, **{option: least}).status == "complete"


def test_a_dollar_cap_needs_a_price(backend, tmp_path):
    with pytest.raises(bbt.InputError, match="--price"):
        run(backend, tmp_path, max_cost=2)
    assert run(backend, tmp_path).usage.cost_usd is None


def test_a_dry_run_sends_and_writes_nothing_and_bounds_the_bill(backend, tmp_path):
    options = {"template": TEMPLATE, "settings": SMALL, "max_queries": 900}
    plan = bbt.dry_run(make_rows(240), model=backend, out=tmp_path / "run", **options)
    assert not backend.requests and not (tmp_path / "run").exists()
    usage = run(backend, tmp_path / "run", **options).usage
    assert usage.queries <= plan.usage.queries <= 900
    assert usage.input_tokens <= plan.usage.input_tokens


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rows": make_rows(240, seed=1)}, "data"),
        ({"template": "{text} So {answer}"}, "prompt"),
        ({"label_words": {"bad": "poor"}}, "prompt"),
        ({"backend": ScriptedBackend(revision="2")}, "another model"),
        ({"backend": ScriptedBackend(endpoint="elsewhere")}, "another model"),
        ({"method": "bbt"}, "methods"),
        ({"settings": {}}, "settings"),
        ({"seed": 1}, "seed"),
        ({"max_queries": 300}, "higher caps"),
    ],
)
def test_another_run_on_the_same_folder_is_refused(change, named, backend, tmp_path):
    options = {"backend": backend, "out": tmp_path, "max_queries": 900}
    run(**options)
    before = files(tmp_path)
    with pytest.raises(bbt.InputError, match=named):
        run(**options | change)
    assert files(tmp_path) == before


def test_two_runs_at_once_are_refused(backend, tmp_path):
    def intrude(request):
        with pytest.raises(bbt.InputError, match="Another run"):
            run(ScriptedBackend(), tmp_path, method="calibrate")

    backend.before_score = intrude
    run(backend, tmp_path, method="calibrate")
    assert backend.requests


def test_a_folder_with_someone_elses_result_is_left_alone(backend, tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(bbt.InputError, match="not a run"):
        run(backend, tmp_path)
    assert files(tmp_path) == {"result.json": b"mine"}


def test_a_finished_run_is_read_back_without_its_model(backend, tmp_path):
    assert run(backend, tmp_path) == run("scripted:model", tmp_path)


def test_raising_a_cap_continues_the_path_and_pays_for_a_second_look(backend, tmp_path):
    first = run(backend, tmp_path, method="soft", max_queries=600)
    second = run(backend, tmp_path, method="soft", max_queries=3000)
    assert first.usage.queries < second.usage.queries == backend.queries <= 3000
    assert (first.looks, second.looks, second.rows.train) == (1, 2, first.rows.train)
    assert second.rows.holdout > first.rows.holdout
    populations = [r.soft.points.tobytes() for r in backend.requests if r.members > 1]
    assert len(set(populations)) == len(populations)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_a_raised_cap_lets_auto_add_the_search_that_it_could_not_afford(backend, tmp_path):
    assert run(backend, tmp_path, max_queries=25).methods == ("calibrate",)
    assert run(backend, tmp_path, max_queries=600).methods[:3] == (
        "calibrate",
        "verbalizer",
        "templates",
    )


@pytest.mark.parametrize("method", ["soft", "bbt"])
def test_a_seed_fixes_the_result_whatever_a_callback_draws(method, backend, tmp_path):
    options = {"method": method, "max_queries": 2000, "settings": {}}
    run(backend, tmp_path / "a", **options)
    run(backend, tmp_path / "b", on_progress=lambda _: np.random.rand(), **options)
    run(backend, tmp_path / "c", seed=1, **options)
    assert prompt(tmp_path / "a") == prompt(tmp_path / "b") != prompt(tmp_path / "c")


def test_equally_good_prompts_are_rarely_called_better(tmp_path):
    class Indifferent(ScriptedBackend):
        def score(self, request, on_done=None):
            layers = request.soft.layers()[0] if request.soft else np.zeros((1, 1))
            return np.array(
                [
                    [noise(f"{m.sum():.4f}{text.before}", 2) for text in request.texts]
                    for m in layers
                ]
            )

    options = {"method": "soft", "max_queries": 240, "holdout": 0.5}
    verdicts = [
        run(Indifferent(), tmp_path / str(seed), make_rows(120, seed=seed), seed=seed, **options)
        for seed in range(100)
    ]
    assert sum(result.verdict == "better" for result in verdicts) <= 5


def test_a_winner_that_is_worse_leaves_the_baseline(tmp_path, write):
    flipped = [
        {**r, "label": "good" if r["label"] == "bad" else "bad"} for r in make_rows(200, seed=1)
    ]
    held = write("held.csv", flipped)
    result = run(ScriptedBackend(), tmp_path / "run", method="soft", holdout=held)
    kept = bbt.load(tmp_path / "run").prompt
    assert result.verdict == "worse" and result.best.soft_vectors
    assert kept.soft is None and kept.verbalizer.calibration is None


def test_without_held_out_rows_no_score_is_shown(backend, tmp_path):
    run(backend, tmp_path, holdout=0)
    stored = json.loads((tmp_path / "result.json").read_text())
    assert stored["verdict"] == "untested"
    assert stored["baseline"]["score"] is stored["best"]["score"] is None


def test_the_search_never_sees_held_out_rows(backend, tmp_path):
    run(backend, tmp_path)
    *search, baseline, winner = ({text.before for text in r.texts} for r in backend.requests)
    assert baseline == winner and baseline.isdisjoint(set().union(*search))


def test_the_library_works_inside_an_event_loop_and_returns_labels_as_given(backend, tmp_path):
    rows = make_rows(600, names=(0, 1))

    async def notebook():
        run(backend, tmp_path, rows, method="calibrate")
        return await bbt.load(tmp_path, model=backend).apredict(rows)

    predictions = asyncio.run(notebook())
    predictor = bbt.load(tmp_path, model=backend)
    assert predictions[300] == predictor.predict(rows[300:301])[0]
    assert len(predictions) == 600 and predictor.predict([]) == []
    assert all(p["probabilities"][p["label"]] >= 0.5 and p["label"] in (0, 1) for p in predictions)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(format_version=99), "Upgrade bbt"),
        (lambda c: c["soft"].update(file="../elsewhere.safetensors"), "damaged"),
        (lambda c: c["soft"]["placement"].update(tokens=[1]), "does not hold the vectors"),
        (lambda c: c["model"].update(name="os.system:true"), "No installed backend"),
        (lambda c: c["model"].update(base_url="http://127.0.0.1:9"), "damaged"),
    ],
)
def test_a_prompt_file_from_elsewhere_is_only_data(edit, message, backend, tmp_path):
    run(backend, tmp_path)
    content = json.loads(prompt(tmp_path)) | {"checksum": None}
    edit(content)
    (tmp_path / "prompt.json").write_text(json.dumps(content))
    with pytest.raises(bbt.InputError, match=message):
        bbt.load(tmp_path).predict(make_rows(2))


def test_damaged_vectors_are_refused(backend, tmp_path):
    run(backend, tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(bbt.InputError, match="damaged"):
        bbt.load(tmp_path)


def test_a_replay_that_rounds_differently_keeps_the_winner(backend, tmp_path, monkeypatch):
    first, saved = run(backend, tmp_path), prompt(tmp_path)
    (tmp_path / "result.json").unlink()
    project = Subspace.project
    monkeypatch.setattr(Subspace, "project", lambda *args: project(*args) * np.float32(1.00001))
    second = run(backend, tmp_path)
    assert (second.usage, second.looks, prompt(tmp_path)) == (first.usage, 1, saved)
