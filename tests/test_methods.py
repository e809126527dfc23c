from itertools import pairwise

import numpy as np
import pytest

import bbt
from bbt.cli.display import describe_result
from bbt.methods import METHODS
from bbt.methods.race import Racing
from bbt.methods.surrogate import LinearScores
from fakes import (
    LAYERS,
    TEMPLATE,
    WIDTH,
    InstructedBackend,
    ScriptedBackend,
    make_rows,
)
from scenarios import OTHERS, SMALL, scenario


def run(backend, out, rows=None, **options):
    options = {"template": TEMPLATE, "settings": SMALL, **options}
    return bbt.optimize(rows or make_rows(900), model=backend, out=out, **options)


@pytest.mark.parametrize("method", [*METHODS, *OTHERS])
def test_each_method_gains_and_its_saved_prompt_scores_as_reported(method, tmp_path):
    case = scenario(method, tmp_path)
    backend = case.backend()
    result = case.run(backend, tmp_path / "run")
    assert (result.verdict, ",".join(result.methods)) == ("better", case.method)
    assert result.usage.queries == backend.queries <= case.queries
    saved = bbt.load(tmp_path / "run", model=backend)
    assert saved.evaluate(case.held)["score"] == pytest.approx(result.best.score)
    column = "label" if result.labels else "output"
    assert saved.predict(case.held[:5])[3][column] == saved.predict(case.held[3:4])[0][column]
    assert describe_result(result, tmp_path)


@pytest.mark.parametrize("method", [*METHODS, *OTHERS])
def test_each_method_resumes_to_the_same_prompt_within_a_cap_on_tokens(method, tmp_path):
    case = scenario(method, tmp_path)
    small = {"holdout": case.held[:10], "max_queries": 700, "max_tokens": 70_000, "shots": 8}
    small |= (
        {"max_queries": 1500} if method in ("share", "soft,bbtv2,calibrate", "bbt,soft") else {}
    )
    whole, first, second = (case.backend() for _ in range(3))
    expected = case.run(whole, tmp_path / "whole", **small)

    def stop(_):
        if first.queries >= whole.queries // 3:
            raise KeyboardInterrupt

    first.before_score = stop
    with pytest.raises(KeyboardInterrupt):
        case.run(first, tmp_path / "run", **small)
    assert case.run(second, tmp_path / "run", **small).stages == expected.stages
    assert len({(tmp_path / run / "prompt.json").read_text() for run in ("whole", "run")}) == 1
    assert first.queries + second.queries == whole.queries


@pytest.mark.parametrize("deep", [True, False])
def test_soft_beats_calibration_with_or_without_layers(deep, tmp_path):
    backend = ScriptedBackend(deep=deep)
    soft, calibrated = (run(backend, tmp_path / m, method=m) for m in ("soft", "calibrate"))
    assert soft.best.score > calibrated.best.score + 0.05
    saved = bbt.load(tmp_path / "soft").prompt.soft
    assert (len(saved.offsets), saved.placement.at_slot) == (LAYERS if deep else 1, deep)


def test_soft_stops_when_the_selection_rows_stop_gaining(tmp_path):
    backend = ScriptedBackend(learnable=0)
    result = run(backend, tmp_path, method="soft", shots=16, max_queries=10**6)
    assert result.usage.queries < 30_000


def test_the_papers_settings(backend, tmp_path):
    for method, sigma, alpha in (("bbt", 1, 1), ("bbtv2", 0.2, 0.2)):
        backend.requests.clear()
        settings = {method: {"calls": 120}}
        run(backend, tmp_path / method, method=method, settings=settings, shots=16, holdout=0)
        searches = [r.soft for r in backend.requests if r.members > 1]
        first = searches[0]
        assert first.base.placement.tokens == tuple(range(1000, 1050))
        assert first.points.shape == (20, 500)
        assert first.points.std() == pytest.approx(sigma, rel=0.05)
        assert first.layers()[0].std() == pytest.approx(alpha, rel=0.05)
        turns = [soft.subspace.first_layer for soft in searches]
        assert turns == ([0] * 6 if method == "bbt" else [0, 1, 2] * 2)
        # Selection comes after call 100 and at the end, unless the best is the same by then.
        assert [r.members for r in backend.requests][:7] == [20] * 5 + [1, 20]


def test_a_flat_generation_does_not_end_the_search(backend, tmp_path):
    score = backend.score
    backend.score = lambda request, _: score(request) * (len(backend.requests) > 5)
    assert run(backend, tmp_path, method="bbt", shots=16, max_queries=20_000).verdict == "better"


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("mine", "spans")])
def test_a_model_that_says_nothing_gives_a_valid_prompt(method, tmp_path):
    case = scenario(method, tmp_path)
    backend = InstructedBackend() if issubclass(METHODS[method], Racing) else ScriptedBackend()
    score = backend.score
    backend.score = lambda request, _: score(request) * 0
    result = case.run(backend, tmp_path / "run", max_queries=2500)
    assert result.verdict != "worse"
    (prediction,) = bbt.load(tmp_path / "run", model=backend).predict(make_rows(2)[:1])
    assert [*prediction["probabilities"].values()] == pytest.approx(
        [1 / len(result.labels)] * len(result.labels), abs=0.02
    )


@pytest.mark.parametrize("method", ["calibrate", "soft", "verbalizer"])
def test_probabilities_keep_a_lopsided_prior(method, tmp_path):
    backend = ScriptedBackend(bias=-2, learnable=0)
    run(backend, tmp_path, make_rows(900, (0.95, 0.05)), method=method)
    predictions = bbt.load(tmp_path, model=backend).predict(make_rows(400, (0.95, 0.05), seed=1))
    assert np.mean([p["probabilities"]["bad"] for p in predictions]) == pytest.approx(
        0.95, abs=0.03
    )


def test_a_method_that_the_model_cannot_serve_is_refused(tmp_path):
    with pytest.raises(bbt.InputError, match="verbalizer needs log-probabilities"):
        run(InstructedBackend(), tmp_path, method="verbalizer", scoring="text")
    with pytest.raises(bbt.InputError, match="bbtv2 needs soft prompts at every layer"):
        run(ScriptedBackend(deep=False), tmp_path / "d", method="bbtv2")


def test_the_linear_model_learns_true_slopes():
    rng = np.random.default_rng(0)
    slopes, model = rng.normal(size=(WIDTH, 5, 2)), LinearScores(WIDTH, 5, 2)
    errors = []
    for _ in range(4):
        steps = rng.normal(size=(6, WIDTH))
        model.observe(steps, np.tensordot(steps, slopes, 1))
        errors.append(np.linalg.norm(model._slopes - slopes.reshape(WIDTH, -1)))
    assert all(later < earlier for earlier, later in pairwise(errors))
    assert errors[-1] < 0.2 * np.linalg.norm(slopes)
