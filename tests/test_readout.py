"""The readout, label words, and calibration from few labels."""

import json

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
def test_left_out_predictions_are_those_of_a_fit_without_the_row(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(8, 30, 2)
    features, targets = rng.normal(size=(rows, columns)), np.arange(rows) % 3
    features -= features.mean(axis=0)
    ((weights, left_out),) = readout._ridges(features, columns, targets, [0.5])
    wanted = np.eye(columns)[targets] - np.eye(columns)[targets].mean(axis=0)
    deviations = features.std(axis=0)
    scaled = features / np.sqrt(deviations + deviations.mean() / 2)
    scaled /= np.sqrt(scaled.var(axis=0).sum())

    def fit(kept):
        gram = scaled[kept].T @ scaled[kept] + 0.5 * np.eye(columns)
        return scaled @ np.linalg.solve(gram, scaled[kept].T @ wanted[kept])

    assert features @ weights == pytest.approx(fit(np.arange(rows)), abs=1e-6)
    for row in range(rows):
        assert left_out[row] == pytest.approx(fit(np.arange(rows) != row)[row], abs=1e-6)


def test_a_token_counts_by_its_lead_over_the_last_listed():
    lists = [[("x", -3.0), ("y", -1.0), ("x", -2.0)], [("z", -0.5)], []]
    replies = Replies.unpacked(Replies.of(np.zeros((3, 2)), lists, 4).packed())
    assert heights(replies, {"x": 0, "z": 1}).tolist() == [[2, 0], [0, 1], [0, 0]]


def test_noise_is_not_mistaken_for_signal():
    rng, words = np.random.default_rng(0), (("a",), ("b",))
    blank = Verbalizer(labels=("a", "b"), words=words, readout=Readout(top=200))
    tokens = np.tile(np.array([*map(name_of, range(200))], object), (64, 1))
    sureness = []
    for _ in range(20):
        replies = Replies(rng.normal(size=(64, 2)), tokens, rng.normal(size=(64, 200)) - 9)
        _, logprobs = readout.fit_readout(blank, replies, np.arange(64) % 2)
        sureness.append(np.exp(logprobs.max(axis=1)).mean())
    assert np.mean(sureness) < 0.57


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


def test_label_words_that_cost_further_passes_are_not_scored(tmp_path):
    backend = ListingBackend(lambda _: 1.0)
    backend.passes = 3
    result = run(backend, tmp_path, holdout=0)
    assert all(request.top_only for request in backend.requests)
    assert result.prediction.tokens == 8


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


def test_macro_f1_tilts_the_label_and_leaves_the_probabilities(tmp_path):
    backend, rows = ListingBackend(lambda _: 0.3), make_rows(2000, (0.93, 0.07), seed=1)
    found = {}
    for metric in ("accuracy", "macro_f1"):
        run(backend, tmp_path / metric, make_rows(1200, (0.93, 0.07)), metric=metric, holdout=0)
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


def test_a_readout_that_does_not_fit_the_labels_is_refused(tmp_path):
    run(ListingBackend(), tmp_path)
    content = json.loads((tmp_path / "prompt.json").read_text())
    content["verbalizer"]["readout"]["tokens"][" aaa"] = [1.0]
    (tmp_path / "prompt.json").write_text(json.dumps(content))
    with pytest.raises(bbt.InputError, match="one number for each label"):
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
