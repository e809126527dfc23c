"""The readout, label words, and calibration from few labels."""

import json
from dataclasses import replace

import numpy as np
import pytest

import bbt
from bbt.prompts.listing import Replies
from bbt.prompts.readout import Readout, heights
from bbt.prompts.verbalizer import Verbalizer
from bbt.scoring import readout
from fakes import TEMPLATE, InstructedBackend, ListingBackend, make_rows, name_of


def run(backend, out, rows=None, **options):
    options = {"template": TEMPLATE, "method": "verbalizer", **options}
    return bbt.optimize(rows or make_rows(600), model=backend, out=out, **options)


def chances(out, backend, rows):
    lines = bbt.load(out, model=backend).predict(rows)
    return lines, np.array([list(line["probabilities"].values()) for line in lines])


@pytest.mark.parametrize("seed", range(6))
def test_left_out_predictions_are_those_of_a_fit_without_the_rows_group(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(8, 30, 2)
    features, targets = rng.normal(size=(rows, columns)), np.arange(rows) % 3
    features -= features.mean(axis=0)
    groups = rng.integers(rows // 2, size=rows) if seed % 2 else np.arange(rows)
    ((weights, left_out),) = readout._ridges(features, columns, targets, groups, [0.5])
    wanted = np.eye(columns)[targets] - np.eye(columns)[targets].mean(axis=0)
    deviations = features.std(axis=0)
    scaled = features / np.sqrt(deviations + deviations.mean() / 2)
    scaled /= np.sqrt(scaled.var(axis=0).sum())

    def fit(kept):
        own = scaled - scaled[kept].mean(axis=0)
        gram = own[kept].T @ own[kept] + 0.5 * np.eye(columns)
        return own @ np.linalg.solve(gram, own[kept].T @ wanted[kept])

    assert features @ weights == pytest.approx(fit(np.arange(rows)), abs=1e-6)
    for row in range(rows):
        assert left_out[row] == pytest.approx(fit(groups != groups[row])[row], abs=1e-6)


def test_a_token_counts_by_its_lead_over_the_last_listed():
    lists = [[("x", -3.0), ("y", -1.0), ("x", -2.0)], [("z", -0.5)], []]
    replies = Replies.unpacked(Replies.of(np.zeros((3, 2)), lists, 4).packed())
    assert heights(replies, {"x": 0, "z": 1}).tolist() == [[2, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize("rows", [8, 64])
def test_noise_is_not_mistaken_for_signal(rows):
    rng, words, targets = np.random.default_rng(0), (("a",), ("b",)), np.arange(rows) % 2
    blank = Verbalizer(labels=("a", "b"), words=words, readout=Readout(top=200))
    tokens = np.tile(np.array([*map(name_of, range(200))], object), (rows, 1))
    hits = []
    for _ in range(30):
        replies = Replies(rng.normal(size=(rows, 2)), tokens, rng.normal(size=(rows, 200)) - 9)
        _, logprobs = readout.fit_readout(blank, replies, targets, np.arange(rows))
        hits.append((logprobs.argmax(axis=1) == targets).mean())
    assert np.mean(hits) < 0.5 + 0.4 / rows**0.5


def test_copies_of_a_row_do_not_vouch_for_each_other(tmp_path):
    backend = ListingBackend(lambda _: 0, signal=0)
    result = run(backend, tmp_path, make_rows(60) * 3, holdout=0)
    assert result.stages[0].gain < 0.2
    assert chances(tmp_path, backend, make_rows(100, seed=1))[1].max(axis=1).mean() < 0.7


@pytest.mark.parametrize(("top", "least"), [(120, 0.9), (20, 0.8), (5, 0.66)])
def test_it_reads_what_the_label_words_miss_and_is_calibrated(top, least, tmp_path):
    backend, rows = ListingBackend(lambda _: 0.9, top=top), make_rows(1500, seed=1)
    result = run(backend, tmp_path, holdout=0)
    assert result.usage.queries == 600
    lines, probabilities = chances(tmp_path, backend, rows)
    accuracy = np.mean(
        [line["label"] == row["label"] for line, row in zip(lines, rows, strict=True)]
    )
    assert accuracy > least
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.04)


def test_chosen_tokens_alone_suffice_to_untangle_swapped_labels(tmp_path):
    backend = InstructedBackend(lambda _: 0.9)
    result = run(backend, tmp_path, make_rows(600, (1 / 3,) * 3, names=("b", "c", "a")))
    assert result.baseline.score < 0.1 and result.best.score > 0.8


@pytest.mark.parametrize(("strength", "signal", "tokens"), [(1.0, 0.3, 8), (0.0, 2.5, 24)])
def test_dear_label_words_are_scored_only_if_they_beat_the_list(strength, signal, tokens, tmp_path):
    backend = ListingBackend(lambda _: strength, signal=signal)
    backend.passes = 3
    result = run(backend, tmp_path)
    assert result.prediction.tokens == tokens and result.best.score > 0.9
    assert result.stages[0].gain > 0


def test_found_words_fit_a_token_cap_where_each_costs_a_pass(tmp_path):
    backend = ListingBackend(lambda _: 1.0, signal=0)
    measure = backend.measure
    backend.measure = lambda r: replace(measure(r), tokens=measure(r).tokens * len(r.answers))
    result = run(backend, tmp_path, settings={"verbalizer": {"readout": False}}, max_tokens=20_000)
    assert len(result.best.label_words[0]) > 1 and result.usage.input_tokens <= 20_000


def test_a_race_on_few_rows_does_not_replace_a_readout_from_many(tmp_path):
    options = {"rows": make_rows(1800), "settings": {"templates": {"candidates": 3}}}
    result = run(ListingBackend(lambda _: 0.2), tmp_path, method="verbalizer,templates", **options)
    assert result.stages[1].outcome == "unchanged"


def test_parts_of_the_labels_names_serve_when_rows_are_few(tmp_path):
    names = [f"{name_of(10 * c).strip()}_{name_of(10 * c + 1).strip()}" for c in range(4)]
    scores = {}
    for kind, own in (("named", names), ("numbered", ["1_1", "2_2", "3_3", "4_4"])):
        backend = ListingBackend(lambda _: 1.0)
        backend.passes = 3
        rows = make_rows(900, (0.25,) * 4, names=own)
        scores[kind] = run(backend, tmp_path / kind, rows, shots=1).best.score
    assert scores["named"] > scores["numbered"] + 0.03


def test_numbered_labels_get_words_from_the_data(tmp_path):
    backend, settings = ListingBackend(lambda _: 1.0, signal=0), {"verbalizer": {"readout": False}}
    result = run(backend, tmp_path, make_rows(600, names=(0, 1)), settings=settings)
    assert result.verdict == "better" and not result.best.readout_tokens
    for label, words in enumerate(result.best.label_words):
        own = {name_of(10 * label + i).strip() for i in range(10)}
        assert len(own & set(words)) >= 5


@pytest.mark.parametrize("shots", [None, 16])
def test_probabilities_keep_the_datas_class_balance(shots, tmp_path):
    backend, shares = ListingBackend(lambda _: 0.2), (0.9, 0.1)
    run(backend, tmp_path, make_rows(900, shares), shots=shots)
    _, probabilities = chances(tmp_path, backend, make_rows(600, shares, seed=1))
    assert probabilities[:, 0].mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("method", ["verbalizer", "calibrate"])
def test_macro_f1_tilts_the_label_and_leaves_the_probabilities(method, tmp_path):
    backend, rows = ListingBackend(lambda _: 0.1, signal=1.0), make_rows(2000, (0.93, 0.07), seed=1)
    found = {}
    for metric in ("accuracy", "macro_f1"):
        options = {"method": method, "metric": metric, "holdout": 0}
        run(backend, tmp_path / metric, make_rows(1200, (0.93, 0.07)), **options)
        saved = bbt.load(tmp_path / metric, model=backend)
        found[metric] = [saved.evaluate(rows, metric=m)["score"] for m in ("macro_f1", "log_loss")]
    assert found["macro_f1"][0] > found["accuracy"][0] + 0.02
    assert found["macro_f1"][1] == pytest.approx(found["accuracy"][1])


@pytest.mark.parametrize(("by", "blanks"), [("contextual", 3), ("domain", 20), ("auto", 20)])
def test_inputs_without_content_calibrate_from_one_row_a_class(by, blanks, tmp_path):
    backend, settings = ListingBackend(signal=3.0), {"calibrate": {"by": by}}
    backend.bias = 6.0
    result = run(backend, tmp_path, method="calibrate", shots=1, settings=settings)
    assert result.stages[0].usage.queries == 2 + blanks
    assert result.best.score > max(0.85, result.baseline.score + 0.1)


def test_the_verbalizer_calibrates_instead_when_labels_are_very_few(tmp_path):
    result = run(ListingBackend(signal=3.0), tmp_path, shots=1)
    assert result.best.calibrated and not result.best.readout_tokens
    assert result.best.score > 0.85 and result.stages[0].usage.queries == 4 + 20


def test_a_model_that_lists_fewer_tokens_is_refused_and_not_misread(tmp_path):
    run(ListingBackend(top=20), tmp_path)
    for other in (ListingBackend(top=5), InstructedBackend()):
        with pytest.raises(bbt.InputError, match="reads the 20 likeliest tokens"):
            bbt.load(tmp_path, model=other).predict(make_rows(2))


def test_a_readout_that_is_damaged_is_refused(tmp_path):
    run(ListingBackend(), tmp_path)
    content = json.loads((tmp_path / "prompt.json").read_text())
    for damage, cause in (
        ({"tokens": {"a": [1.0]}}, "one number for each label"),
        ({"tokens": {"a": [1e308, 0]}}, "less than or equal"),
        ({"words": None}, "no weights"),
    ):
        content["verbalizer"]["readout"] = {"top": 5, **damage}
        (tmp_path / "prompt.json").write_text(json.dumps(content))
        with pytest.raises(bbt.InputError, match=cause):
            bbt.load(tmp_path)


def test_a_reply_that_lists_nothing_is_marked_as_a_guess(tmp_path):
    backend = ListingBackend()
    run(backend, tmp_path)
    backend.list_top = lambda request, _: Replies.of(np.zeros((2, 2)), (), request.top)
    assert [line["problem"] for line in chances(tmp_path, backend, make_rows(2))[0]] == [
        "unread"
    ] * 2


def test_a_service_whose_replies_never_name_a_label_is_read_all_the_same(serve, tmp_path):
    server = serve(say=lambda label, _: {"bad": "Awful", "good": "Lovely"}[label])
    server.quality = lambda _: 0.9
    options = {"base_url": server.url, "max_queries": 400}
    result = run("openai:m", tmp_path, **options)
    assert result.best.score > 0.8 and not result.best.unread
    assert [cues[0] for cues in result.best.cues] == ["Awful", "Lovely"]
    assert bbt.load(tmp_path).evaluate(make_rows(100, seed=1))["score"] > 0.8
