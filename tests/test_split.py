import numpy as np
import pytest

from bbt import InputError
from bbt.runs.options import Options
from bbt.runs.task import prepare_task
from fakes import TEMPLATE, make_rows


def parts(rows, **options):
    split = prepare_task(rows, Options(template=TEMPLATE, **options)).split
    return split.train, split.selection, split.holdout


@pytest.mark.parametrize("seed", range(20))
def test_duplicates_and_groups_are_never_on_two_sides(seed):
    rng = np.random.default_rng(seed)
    rows = [
        {
            "text": rng.choice(["Row {}", "row  {} "]).format(rng.integers(400)),
            "user": f"u{rng.integers(300)}",
            "label": rng.choice(["a", "b", "c"]),
        }
        for _ in range(120)
    ]
    sides = parts(rows, group_by="user", seed=seed)
    assert sorted(i for side in sides for i in side) == list(range(120))
    for key in (lambda row: tuple(row["text"].lower().split()), lambda row: row["user"]):
        held = [{key(rows[i]) for i in side} for side in sides]
        assert sum(map(len, held)) == len(set().union(*held))
    assert {rows[i]["label"] for i in sides[0][:3]} == {"a", "b", "c"}


def test_a_third_is_held_out_and_first_rows_are_a_fair_sample():
    rows = make_rows(600, (0.9, 0.1))
    train, _, holdout = parts(rows)
    assert len(holdout) == 200
    assert sum(rows[i]["label"] == "good" for i in train[:50]) in (5, 6)


@pytest.mark.parametrize(("count", "held"), [(64, 0), (70, 6), (600, 200)])
def test_shots_come_before_the_default_holdout(count, held):
    rows = make_rows(count)
    train, selection, holdout = parts(rows, shots=16)
    for side in (train, selection):
        assert sorted(rows[i]["label"] for i in side) == ["bad"] * 16 + ["good"] * 16
    assert len(holdout) == held


def test_training_rows_that_are_in_the_held_out_file_are_left_out(write, caplog):
    rows = make_rows(40)
    train, selection, holdout = parts(rows, holdout=write("held.csv", rows[:10]))
    assert sorted(train + selection) == list(range(10, 40))
    assert holdout == tuple(range(40, 50))
    assert "Leaving out 10" in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (make_rows(20, (1.0,)), {}, "Every row has the label 'bad'"),
        (make_rows(20, (0.95, 0.05)), {}, "'good' has one row"),
        (make_rows(20), {"shots": 16}, "--shots 5 or fewer"),
        (make_rows(20), {"template": "{body} {answer}"}, "no column 'body'"),
        (make_rows(20), {"template": "{text} {Label}"}, "shows the model the answer"),
        (make_rows(20), {"label_words": {"fine": ["a"]}}, "'fine', which is not a label"),
        (make_rows(20), {"label_words": {"bad": ["good"]}}, "stand for two labels"),
        ([{**row, "text": ""} for row in make_rows(20)], {}, "'text' is empty in every row"),
        ([{"input": "a", "output": "b"}], {}, "at least two rows"),
    ],
)
def test_unusable_data_is_refused_with_the_mend(rows, options, message):
    with pytest.raises(InputError, match=message):
        prepare_task(rows, Options(**options))


def test_the_default_prompt_leaves_out_ids_and_the_label_under_another_name(caplog):
    rows = [{"id": f"T-{i}", **r, "mood": r["label"][0]} for i, r in enumerate(make_rows(40))]
    assert prepare_task(rows, Options()).baseline.template.columns == ("text",)
    assert "'id' looks like an id" in caplog.text and "'mood' gives the label away" in caplog.text


def test_groups_hold_across_a_held_out_file(write):
    rows = [{**row, "user": i % 10} for i, row in enumerate(make_rows(40))]
    held = write("held.csv", [{"text": "new", "label": "bad", "User": 3}])
    train, selection, _ = parts(rows, holdout=held, group_by="user")
    assert {rows[i]["user"] for i in train + selection} == set(range(10)) - {3}
