"""Whole runs on tasks whose answers are free text."""

import json
import re

import numpy as np
import pytest

import bbt
from bbt import InputError, ServiceError
from bbt.methods.reflect import front
from bbt.prompts.reply import text_scores
from fakes import InstructedBackend, make_rows
from writers import WritingBackend, make_items

ITEMS, NEW = make_items(300), make_items(40, 1000)


def run(backend, out, rows=ITEMS, **options):
    return bbt.optimize(rows, model=backend, out=out, **{"max_queries": 1500, **options})


def helped_by(feature):
    return lambda text: 0.85 if feature(text) else 0.35


FEATURES = {
    "demos": lambda text: bool(text.shown),
    "templates": lambda text: " -> " in text.before[-1],
    "ape": lambda text: bool(re.search(r"way [0-5]\.", text.instruction)),
    "reflect": lambda text: bool(re.search(r"way [0-5]\.", text.instruction)),
    "reason": lambda text: "Twice the number" in text.fields[-1],
}


@pytest.mark.parametrize("likely", [True, False])
@pytest.mark.parametrize("method", FEATURES)
def test_a_method_finds_what_helps_and_its_prompt_predicts(method, likely, tmp_path):
    backend = WritingBackend(helped_by(FEATURES[method]), likely=likely)
    result = run(backend, tmp_path, method=method)
    assert (result.verdict, result.task, result.metric) == ("better", "generate", "exact_match")
    assert result.usage.queries == backend.queries <= 1500
    assert bool(backend.requests) == (likely and method != "reason")
    predictor = bbt.load(tmp_path, model=backend)
    lines = predictor.predict(NEW)
    hits = [line["output"] == row["output"] for line, row in zip(lines, NEW, strict=True)]
    assert predictor.evaluate(NEW)["score"] == sum(hits) / len(NEW) > 0.65
    assert predictor.predict(NEW[7:8]) == lines[7:8]


def test_a_soft_prompt_climbs_the_likelihood_and_then_writes_better(tmp_path):
    backend = WritingBackend(lambda text: 0.3)
    result = run(backend, tmp_path, method="soft", max_queries=2500)
    assert result.verdict == "better"
    assert len(backend.written) < result.usage.queries / 5
    assert bbt.load(tmp_path, model=backend).evaluate(NEW)["score"] > 0.6


def test_a_prompt_that_is_likelier_but_writes_worse_is_not_taken(tmp_path):
    backend = WritingBackend(lambda text: 0.95 if text.shown else 0.7)
    backend.say = lambda answer, text: "no idea" if text.shown else answer
    assert run(backend, tmp_path, method="demos").best.demos == 0


def test_auto_keeps_only_the_stages_that_gain(tmp_path):
    backend = WritingBackend(helped_by(FEATURES["demos"]), soft=False)
    result = run(backend, tmp_path, max_queries=7000)
    assert result.methods == ("demos", "templates", "ape", "reflect", "reason")
    assert result.verdict == "better"
    assert (result.stages[0].outcome, result.best.reasoning) == ("kept", None)


@pytest.mark.parametrize(("quality", "taken"), [(0.95, True), (0.52, False)])
def test_auto_takes_reasoning_only_where_it_pays(quality, taken, tmp_path):
    backend = WritingBackend(lambda t: quality if FEATURES["reason"](t) else 0.5, soft=False)
    result = run(backend, tmp_path, max_queries=6000)
    assert bool(result.best.reasoning) == taken
    assert (result.prediction.queries > 1) == taken


def test_worked_examples_are_the_models_own_right_thoughts(tmp_path):
    backend = WritingBackend(lambda t: 0.3 + FEATURES["reason"](t) * (0.65 if t.shown else 0.25))
    run(backend, tmp_path, method="reason", settings={"reason": {"samples": 1}})
    demos = bbt.load(tmp_path).prompt.demos.examples
    assert len(demos) == 3
    for demo in demos:
        assert demo.thought.startswith("Twice the number")
        assert demo.answer == str(2 * int(demo.row["input"].split()[1]))


def test_a_vote_mends_errors_that_differ(tmp_path):
    backend = WritingBackend(lambda text: 0.6 if FEATURES["reason"](text) else 0.2)
    settings = {"reason": {"samples": 7, "examples": 0, "parts": 0}}
    result = run(backend, tmp_path, method="reason", settings=settings, max_queries=8000)
    assert (result.best.reasoning.samples, result.prediction.queries) == (7, 14)
    assert result.best.score > 0.85


def test_simpler_questions_are_answered_in_turn(tmp_path):
    backend = WritingBackend(lambda text: 0.9 if "A: Two." in text.fields[-1] else 0.3)

    def think(text, seed):
        if "simpler questions" not in text.before[2]:
            return "Hm."
        listing = "1. What is the number?\n2. What is the factor?"
        return listing if len(text.fields) == 1 else "Two.\nQ: And so on?"

    backend.think = think
    run(backend, tmp_path, method="reason", settings={"reason": {"examples": 0}})
    (line,) = bbt.load(tmp_path, model=backend).predict(NEW[:1])
    assert line["reasoning"] == "Q: What is the number?\nA: Two.\nQ: What is the factor?\nA: Two."


def test_reasoning_also_gives_labels(tmp_path):
    backend = InstructedBackend(
        lambda t: 0.95 if len(t.fields) > 1 else 0.55, lambda _: "So it is."
    )
    result = run(backend, tmp_path, make_rows(300), method="calibrate,reason")
    (line,) = bbt.load(tmp_path, model=backend).predict([{"text": "row 9 9 kind 1"}])
    assert (result.verdict, line["reasoning"]) == ("better", "So it is.")
    assert sum(line["probabilities"].values()) == pytest.approx(1)


def test_a_raised_cap_keeps_a_winner_that_reasons(tmp_path):
    backend = InstructedBackend(
        lambda t: 0.85 if len(t.fields) > 1 else 0.55, lambda _: "So it is."
    )
    for cap in (10_000, 12_000):
        assert run(backend, tmp_path, make_rows(300), max_queries=cap).best.reasoning


def test_reflection_reads_errors_confusions_and_doubts_of_training_rows(tmp_path):
    backend = InstructedBackend(lambda text: 0.6)
    rows = make_rows(300)
    run(backend, tmp_path, rows, method="reflect")
    briefs = "\n".join(text.plain()[0] for text in backend.written)
    assert re.search(r"kind 0\nIts answer: good\nRight answer: bad", briefs)
    assert re.search(r"It said (good for bad|bad for good) \d+ times", briefs)
    assert re.search(r"unsure of these.\n\nInput: row .* kind \d\nRight answer", briefs)
    train = json.loads((tmp_path / "run.json").read_text())["split"]["train"]
    assert set(re.findall(r"row \d+ \d+ kind \d", briefs)) <= {rows[i]["text"] for i in train}


def test_parents_are_those_that_are_best_on_some_row():
    closeness = np.array([[1, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0.5, 0.5, 0.5, 0]])
    assert front(closeness).tolist() == [3, 2, 0, 1]


def test_the_users_metric_steers_and_its_feedback_reaches_the_proposer(tmp_path):
    def even(row, output):
        assert row["note"] == "mine"
        return output == row["output"], "" if output == row["output"] else "It must be even."

    backend = WritingBackend(helped_by(FEATURES["reflect"]))
    rows = [row | {"note": "mine"} for row in ITEMS]
    result = run(
        backend, tmp_path, rows, method="reflect", metric=even, template="{input} {answer}"
    )
    assert (result.verdict, result.metric, backend.requests) == ("better", "custom even", [])
    assert "Feedback: It must be even." in backend.proposed[0]
    predictor = bbt.load(tmp_path, model=backend)
    assert predictor.evaluate(rows[:50], metric=even)["score"] > 0.6
    with pytest.raises(InputError, match="holds no code"):
        predictor.evaluate(rows)


def test_a_run_folder_never_makes_bbt_import_code(tmp_path, write):
    code = write("evil.py", f"open({str(tmp_path / 'ran')!r}, 'w')\nf = lambda row, output: 1")
    run(WritingBackend(), tmp_path / "run", method="none")
    path = tmp_path / "run/prompt.json"
    edits = {"metric": f"{code}:f", "checksum": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))
    predictor = bbt.load(path, model=WritingBackend())
    with pytest.raises(InputError, match="Unknown metric"):
        predictor.evaluate(NEW)
    assert not (tmp_path / "ran").exists()
    assert predictor.evaluate(NEW, metric=f"{code}:f")["score"] == 1


def test_a_metric_that_fails_halfway_is_mended_and_nothing_is_bought_again(tmp_path, write):
    source = "def mark(row, output):\n    return {}output == row['output']\n"
    broken = write("a.py", source.format("1 / (int(output or 0) % 7 != 1) and "))
    backend, out = WritingBackend(), tmp_path / "run"
    with pytest.raises(InputError, match=r"ZeroDivisionError.*item \d+"):
        run(backend, out, method="none", metric=f"{broken}:mark")
    spent = backend.queries
    run(backend, out, method="none", metric=f"{write('b.py', source.format(''))}:mark")
    assert backend.queries == spent > 0
    with pytest.raises(InputError, match="metric's code"):
        run(backend, out, method="none", metric=f"{write('c.py', source.format('not '))}:mark")


def judge_backend(verdict=None):
    def same_number(text):
        _, right, reply = text.fields
        return "Yes." if right.removeprefix("- ") in reply.split() else "No."

    judge = WritingBackend(name="scripted:judge")
    judge._reply = lambda text, *_: judge.written.append(text) or (verdict or same_number(text))
    judge.score = lambda request, on_done=None: np.array(
        [[text_scores(judge._reply(text), request.answers) for text in request.texts]]
    )
    return judge


def test_a_judge_marks_replies_in_other_words_within_the_caps(tmp_path):
    backend, judge = WritingBackend(helped_by(FEATURES["demos"])), judge_backend()
    backend.say = lambda answer, text: f"It is {answer} here"
    result = run(backend, tmp_path, method="demos", judge=judge, max_queries=900)
    assert (result.verdict, result.metric, result.judge) == ("better", "judge", "scripted:judge")
    assert result.usage.queries == backend.queries + judge.queries <= 900
    assert len({text.fields for text in judge.written}) == len(judge.written) > 0
    predictor = bbt.load(tmp_path, model=backend, judge=judge)
    assert predictor.evaluate(NEW)["score"] > 0.65
    assert predictor.evaluate(NEW, metric="exact_match")["score"] == 0
    assert predictor.dry_run(NEW, metric="judge").usage.queries == 2 * len(NEW)


def test_a_judge_that_gives_no_verdict_gives_no_score(tmp_path):
    with pytest.raises(ServiceError, match="neither yes nor no"):
        run(WritingBackend(), tmp_path, method="none", judge=judge_backend("Hm."))


class Stopped(Exception):
    pass


@pytest.mark.parametrize("last", ["soft", "reason"])
def test_auto_resumes_from_any_request_to_the_same_files(last, tmp_path):
    def backend():
        def quality(text):
            return 0.3 + 0.1 * sum(feature(text) for feature in FEATURES.values())

        return WritingBackend(quality, soft=last == "soft")

    def files(out):
        result = json.loads((out / "result.json").read_text())
        return result | {"seconds": 0}, (out / "prompt.json").read_text()

    options = {"rows": ITEMS[:90], "max_queries": 9000}
    whole, calls = backend(), []
    whole.before_score = calls.append
    assert last in run(whole, tmp_path / "whole", **options).methods
    for stop in range(1, len(calls), len(calls) // 3):
        model, seen, out = backend(), iter(range(len(calls) * 2)), tmp_path / str(stop)

        def fail(request, seen=seen, stop=stop):
            if next(seen) == stop:
                raise Stopped

        model.before_score = fail
        with pytest.raises(Stopped):
            run(model, out, **options)
        run(model, out, **options)
        assert (files(out), model.queries) == (files(tmp_path / "whole"), whole.queries)


@pytest.mark.parametrize("method", ["auto", "soft", "reflect", "reason", "demos,ape"])
@pytest.mark.parametrize("cap", [{"max_queries": 500}, {"max_tokens": 900_000}])
def test_caps_hold_and_a_raised_one_continues(method, cap, tmp_path):
    backend = WritingBackend()
    for factor in (1, 2):
        raised = {name: factor * value for name, value in cap.items()}
        options = {"model": backend, "out": tmp_path, "method": method, **raised}
        planned, usage = bbt.dry_run(ITEMS, **options).usage, bbt.optimize(ITEMS, **options).usage
        assert usage.queries == backend.queries <= raised.get("max_queries", planned.queries)
        assert usage.input_tokens + usage.output_tokens <= raised.get("max_tokens", 10**9)


def test_equally_good_prompts_are_rarely_called_better(tmp_path):
    verdicts = [
        run(
            WritingBackend(), tmp_path / str(seed), method="ape", seed=seed, max_queries=400
        ).verdict
        for seed in range(30)
    ]
    assert verdicts.count("better") <= 2


def test_rows_with_one_input_accept_each_others_answers(tmp_path):
    backend = WritingBackend(lambda text: 1.0)
    run(backend, tmp_path, method="none")
    rows = [{"input": "item 4", "output": text} for text in ("eight", ["VIII", "8"])]
    assert bbt.load(tmp_path, model=backend).evaluate(rows)["score"] == 1


def test_a_worked_solution_or_a_copy_of_the_answer_is_not_shown(tmp_path, caplog):
    rows = [row | {"Rationale": f"So {row['output']}", "gold": row["output"]} for row in ITEMS]
    plan = bbt.dry_run(rows, model=WritingBackend(), out=tmp_path)
    assert plan.baseline.template == "Input: {input}\nOutput: {answer}"
    assert caplog.text.count("gives the answer away") == 2


def test_free_text_under_another_name_is_recognised(tmp_path):
    rows = [{"question": row["input"], "reply": row["output"]} for row in ITEMS]
    assert run(WritingBackend(), tmp_path, rows, label="reply", method="none").task == "generate"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "accuracy"}, "is for labels.*--task classify"),
        ({"method": "verbalizer"}, "is for labels. For free text, choose from templates"),
        ({"method": "reason,demos"}, "must end a chain"),
        ({"method": "soft", "scoring": "text"}, "--scoring text does not offer"),
        ({"metric": "judge"}, "Name one with --judge"),
        ({"rubric": "Be strict."}, "--judge and --rubric"),
        ({"label_words": {"a": "b"}}, "--label-words is for labels"),
        ({"metric": "missing.py:f"}, "Cannot load --metric"),
        ({"metric": lambda row, output: 7}, "score from 0 to 1"),
        ({"metric": lambda output: 1}, "raised TypeError"),
        ({"rows": [*ITEMS, {"input": "x", "output": []}]}, "row 301, has an empty 'output'"),
        ({"rows": [*ITEMS, {"input": "x", "output": "y"}], "metric": "number_match"}, "a number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(options, message, tmp_path):
    backend = WritingBackend()
    with pytest.raises(InputError, match=message):
        run(backend, tmp_path / "run", **options)
    assert (backend.queries, (tmp_path / "run").exists()) == (0, False)


def test_a_model_that_cannot_write_is_refused(backend, tmp_path):
    with pytest.raises(InputError, match="needs a model that writes text"):
        run(backend, tmp_path)
