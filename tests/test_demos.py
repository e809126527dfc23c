"""Demonstrations: how they are shown, chosen and stored."""

import json

import numpy as np
import pytest

import bbt
from bbt.methods import selection
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import index_of
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import Verbalizer
from fakes import InstructedBackend, make_rows

TEXTS = ["my card is lost", "lost my card", "refund please", "a refund is late", "我的卡丢了"]
EXAMPLES = tuple(Demo({"text": text}, int("refund" in text)) for text in TEXTS)


def render(text, demos):
    verbalizer = Verbalizer(labels=("c", "r"), words=(("card",), ("refund",)))
    prompt = Prompt(Template("{text}\nTopic: {answer}."), verbalizer, "Sort.", demos=demos)
    return prompt.render([{"text": text}])[0]


def shown(text, *options):
    return [example.fields[0] for example, _ in render(text, Demos(EXAMPLES, *options)).shown]


def run(backend, out, **options):
    options = {"method": "demos", "max_queries": 2500, **options}
    return bbt.optimize(make_rows(300), model=backend, out=out, **options)


def test_the_formats():
    text = render("hi", Demos(EXAMPLES, 1))
    assert text.plain()[0] == "Sort.\nmy card is lost\nTopic: card.\n\nhi\nTopic: "
    begun, bare = (text.chat(prefill=prefill)[0] for prefill in (True, False))
    assert [m["content"] for m in begun] == ["Sort.", "my card is lost", "Topic: card", "hi"]
    assert [m["content"] for m in bare[1:]] == ["my card is lost\nTopic:", "card", "hi\nTopic:"]
    inline = render("hi", Demos(EXAMPLES, 1, inline=True)).chat()[0]
    assert [m["content"] for m in inline] == ["Sort.\n\nmy card is lost\nTopic: card.", "hi"]


def test_nearest_neighbours_in_either_order_and_any_script():
    assert shown("refund is late!", 2, "similar_last") == ["refund please", "a refund is late"]
    assert shown("refund is late!", 2, "similar_first") == ["a refund is late", "refund please"]
    assert shown("卡丢了", 1, "similar_last") == ["我的卡丢了"]


@pytest.mark.parametrize("order", ["given", "similar_last"])
def test_a_row_is_never_its_own_demonstration(order):
    assert sorted(shown("My  card is LOST", 5, order)) == sorted(TEXTS[1:])


def test_each_way_of_choosing_does_what_it_says():
    texts = ["aaaa bbbb", "aaaa bbbb!", "aaaa bbbb?", "cccc dddd", "cccc dddd!", "zq"]
    rows, targets = [{"text": text} for text in texts], np.zeros(6, int)
    similarity = index_of(rows).similarity(rows)
    for choose in (selection.by_overlap, selection.by_diversity):
        assert [texts[i][0] for i in choose(similarity, targets, 2)] == ["a", "c"]
    surprise, classes = np.arange(20.0), np.arange(20) % 2
    assert selection.by_perplexity(surprise, classes, 2, high=False) == [0, 1]
    assert selection.by_perplexity(surprise, classes, 2, high=True) == [17, 16]
    rare = np.array([0] * 50 + [1, 1, 2])
    assert sorted(rare[selection.at_random(rare, 5, np.random.default_rng(0))]) == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    "helps",
    [
        lambda text: text.shown_varies and len(text.shown) == 4,
        lambda text: bool(text.shown) and not text.shown_varies,
        lambda text: text.inline,
    ],
)
def test_the_search_finds_what_helps_and_predict_shows_the_same(helps, tmp_path):
    backend = InstructedBackend(lambda text: 0.95 if helps(text) else 0.5 + 0.1 * bool(text.shown))
    assert run(backend, tmp_path).verdict == "better"
    judged = backend.requests[-1].texts
    held = {text.fields for text in judged}
    for text in (text for request in backend.requests for text in request.texts):
        assert not any(e.fields == text.fields or e.fields in held for e, _ in text.shown)
    bbt.load(tmp_path, model=backend).predict([{"text": t.fields[0]} for t in judged])
    assert backend.requests[-1].texts == judged and helps(judged[0])


def test_orders_and_swaps_of_a_fixed_set_are_tried(tmp_path):
    backend = InstructedBackend(lambda text: 0.9 if text.shown else 0.5)
    run(backend, tmp_path, settings={"demos": {"sources": "overlap"}})
    sets = {t.shown for r in backend.requests for t in r.texts if len(t.shown) == 8}
    assert len(sets) > len({frozenset(one) for one in sets}) > 1


def test_demonstrations_that_do_not_help_are_left_out(tmp_path):
    backend = InstructedBackend(lambda text: 0.5 if text.shown else 0.9)
    assert run(backend, tmp_path).best.demos == 0
    assert "row 0" not in (tmp_path / "prompt.json").read_text()


@pytest.mark.parametrize("damage", [{"label": 7}, {"row": {"other": "x"}}])
def test_damaged_demonstrations_are_refused(damage, tmp_path):
    run(InstructedBackend(lambda text: 0.9 if text.shown else 0.5), tmp_path, max_queries=300)
    content = json.loads((tmp_path / "prompt.json").read_text())
    content["demos"]["examples"][0].update(damage)
    (tmp_path / "prompt.json").write_text(json.dumps(content))
    with pytest.raises(bbt.InputError, match="damaged"):
        bbt.load(tmp_path)
