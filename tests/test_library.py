"""The scikit-learn estimator, the async calls, and predictions to files."""

import asyncio
import csv
import json
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from platformdirs import user_state_path
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

import bbt
from fakes import ScriptedBackend, make_rows
from server import error
from serving import BBT

ROWS = make_rows(90, (0.4, 0.3, 0.3), (10, 9, 2))
TEXTS, LABELS = [row["text"] for row in ROWS], [row["label"] for row in ROWS]


class Ordered(ScriptedBackend):
    """Knows the classes by their names, in whatever order they are asked."""

    def score(self, request, on_done=None):
        return super().score(request)[..., [("10", "9", "2").index(a) for a in request.answers]]


@pytest.mark.parametrize("form", [list, np.array, pd.Series, lambda x: pd.DataFrame({"body": x})])
def test_the_estimator_works_in_cross_validation(form):
    estimator = bbt.PromptClassifier(backend := Ordered(signal=4), method="calibrate")
    for scoring in ("accuracy", "roc_auc_ovr"):
        assert cross_val_score(estimator, form(TEXTS), LABELS, cv=3, scoring=scoring).min() > 0.85
    assert backend.queries


def test_the_estimator_keeps_classes_in_order_and_its_runs_apart(tmp_path):
    stages = set()
    estimator = bbt.PromptClassifier(
        Ordered(signal=4), out=tmp_path, on_progress=lambda now: stages.add(now.stage)
    )
    with pytest.raises(NotFittedError):
        estimator.predict(TEXTS)
    search = GridSearchCV(estimator, {"method": ["none", "calibrate"]}, cv=2).fit(TEXTS, LABELS)
    best = search.best_estimator_.set_params(on_progress=None)
    assert (best.method, best.classes_.tolist(), stages) == ("calibrate", [2, 9, 10], {"calibrate"})
    assert (best.classes_[best.predict_proba(TEXTS).argmax(axis=1)] == best.predict(TEXTS)).all()
    assert len([*tmp_path.glob("*/report.html")]) == 5


def test_a_fitted_estimator_can_be_pickled(serve):
    rows = make_rows(40)
    texts, labels = [row["text"] for row in rows], [row["label"] for row in rows]
    estimator = bbt.PromptClassifier("openai:m", base_url=serve().url, method="verbalizer")
    chances = estimator.fit(texts, labels).predict_proba(texts)
    assert (pickle.loads(pickle.dumps(estimator)).predict_proba(texts) == chances).all()


def test_async_calls_overlap_and_cancelling_stops_the_spending(serve, tmp_path):
    server, rows = serve(delay=0.02), make_rows(300)
    options = {"model": "openai:m", "base_url": server.url, "out": tmp_path, "method": "calibrate"}

    async def main():
        running = asyncio.create_task(bbt.aoptimize(rows, concurrency=2, **options))
        while len(server.bodies) < 30:
            await asyncio.sleep(0.005)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert len(server.bodies) < 200 and not (tmp_path / "result.json").exists()
        result = await bbt.aoptimize(rows, **options)
        assert result.usage.queries == len(server.answered)
        predictor, server.most_in_flight, server.delay = bbt.load(tmp_path), 0, 0.5
        lines = await asyncio.gather(*(predictor.apredict([row]) for row in rows[:12]))
        assert server.most_in_flight > 6
        assert [line for (line,) in lines] == predictor.predict(rows[:12])
        assert (await predictor.aevaluate(rows[:12]))["rows"] == 12

    asyncio.run(main())


def test_cancelling_ends_the_retries_of_an_outage(run, tmp_path):
    server, folder = run
    server.fault = lambda *_: error(500, "Down.")
    options = {"model": "openai:m", "base_url": server.url, "out": tmp_path / "b", "max_wait": 600}

    async def main():
        for call in (
            bbt.load(folder).apredict(make_rows(4)),
            bbt.aoptimize(make_rows(90), **options),
        ):
            task, sent = asyncio.create_task(call), len(server.bodies)
            while len(server.bodies) < sent + 2:
                await asyncio.sleep(0.005)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    assert not (tmp_path / "b/result.json").exists()


@pytest.fixture
def run(serve, tmp_path):
    server = serve(quality=lambda prompt: 0.95 if "kind" in prompt else 0.5)
    reached = {"model": "openai:m", "base_url": server.url, "out": tmp_path / "run"}
    assert bbt.optimize(
        make_rows(90), method="verbalizer,demos", max_queries=400, **reached
    ).best.demos
    return server, tmp_path / "run"


def assert_alike(lines, others):
    for line, other in zip(lines, others, strict=True):
        assert line == other | {"probabilities": pytest.approx(other["probabilities"])}


def test_threads_share_a_loaded_prompt(run):
    predictor, rows = bbt.load(run[1]), make_rows(64, seed=3)
    with ThreadPoolExecutor(16) as pool:
        lines = [line for (line,) in pool.map(lambda row: predictor.predict([row]), rows)]
    assert_alike(lines, bbt.load(run[1]).predict(rows))


def test_a_csv_keeps_the_users_columns_and_runs_no_formula(run, write, tmp_path):
    notes = ["=1+1", "@SUM(A1)", "-5.5", "-cmd|x", "体育\nline", "001"]
    rows = [
        {"=id": note, "Prediction": "mine", **row}
        for note, row in zip(notes, make_rows(6), strict=True)
    ]
    data, out = write("in.csv", rows), tmp_path / "out.csv"
    subprocess.run([*BBT, "predict", run[1], data, "--out", out], check=True)
    written = [*csv.DictReader(out.open(encoding="utf-8-sig", newline=""))]
    assert [*written[0]] == [
        "'=id",
        "Prediction",
        "text",
        "label",
        "bbt_prediction",
        "bbt_probability",
        "bbt_problem",
    ]
    assert [row["'=id"] for row in written] == ["'=1+1", "'@SUM(A1)", "-5.5", "'-cmd|x", *notes[4:]]
    predictor = bbt.load(run[1])
    assert [row["bbt_prediction"] for row in written] == [
        line["label"] for line in predictor.predict(rows)
    ]
    for taken in (out, data):
        with pytest.raises(bbt.InputError, match="exists already"):
            predictor.predict_file(data, taken)


def test_predict_streams_and_a_repeat_buys_only_what_is_missing(run, write):
    (server, folder), rows = run, make_rows(600, seed=3)
    command, before = [*BBT, "predict", folder, write("in.jsonl", rows)], len(server.answered)
    server.fault = lambda *_: len(server.answered) - before >= 400 and error(401, "No.")
    stopped = subprocess.run(command, capture_output=True, text=True)
    assert stopped.returncode and 256 <= len(stopped.stdout.splitlines()) < 600
    server.fault = lambda *_: None
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(server.answered) - before == 600
    assert_alike(map(json.loads, lines), bbt.load(folder).predict(rows))
    assert not [*(user_state_path("bbt") / "pending").iterdir()]


def test_a_bad_last_row_is_found_before_anything_is_sent(run, write):
    server, folder = run
    before, data = len(server.bodies), write("in.jsonl", [*make_rows(300), {"other": "x"}])
    with pytest.raises(bbt.InputError, match="line 301, has no 'text'"):
        bbt.load(folder).predict(data)
    assert len(server.bodies) == before
