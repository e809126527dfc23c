"""Filters, variants, the bank, written phrases and their race."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bbt
from bbt.methods.bank import bank
from bbt.methods.phrases import read_phrase
from bbt.methods.variants import variants
from bbt.prompts.template import Template, literal
from fakes import TEMPLATE, InstructedBackend, ListingBackend, make_rows


def run(backend, out, rows=None, **options):
    options = {"template": TEMPLATE, "method": "templates", **options}
    return bbt.optimize(rows or make_rows(600), model=backend, out=out, **options)


def texts(templates):
    return [template.text for template in templates]


@pytest.mark.parametrize(
    ("second", "shown"),
    [
        ("The dog is wet.", "the dog is wet."),
        ("A dog is wet.", "a dog is wet."),
        ("Dogs swim.", "dogs swim."),
        ("Rex swims.", "Rex swims."),
        ("New York is near.", "New York is near."),
        ("NASA knows.", "NASA knows."),
        ("I swim.", "I swim."),
        ("", ""),
    ],
)
def test_filters_fit_a_column_into_a_sentence_and_spare_names(second, shown):
    row = {"a": "We saw Rex in the lake .", "b": second}
    template = Template("{a|bare}? {answer}, {b|lower}")
    assert template.columns == ("a", "b")
    assert template.fill(row).plain() == ("We saw Rex in the lake? ", f", {shown}")


def test_a_column_with_a_bar_in_its_name_is_no_filter():
    assert Template("{a|b} {a|b|bare}").fill({"a|b": "x."}).plain()[0] == "x. x\n"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("{a} ? {answer} , {b}", "{a|bare}? {answer}, {b|lower}"),
        ("{a} ? {answer} , {b}", "{b|bare}? {answer}, {a|lower}"),
        ("{t} . It was {answer} .", "{t|bare}. It was {answer}."),
        ("{t} . It was {answer} .", "{t|bare}. It was {answer}"),
        ("{t} . It was {answer} .", "{t|bare}. it was {answer}."),
        ("{t} . It was {answer} .", "It was {answer}. {t}"),
        ("[ Kind: {answer} ] {t}", "[Kind: {answer}] {t}"),
        ("{answer} News: {t}", "{t} {answer} News"),
        ("a: {a}\nb: {b}\nLabel: {answer}", "b: {b}\na: {a}\nLabel: {answer}"),
    ],
)
def test_variants(given, expected):
    assert expected in texts(variants(Template(given)))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.text(" .,?:{}<>|\nIa", max_size=5), min_size=5, max_size=5),
    st.lists(st.sampled_from(["t", "<a>", "x|y", "t|bare", "_"]), min_size=1, max_size=3),
    st.integers(0, 4),
    st.booleans(),
)
def test_every_candidate_shows_the_same_columns_and_one_slot(literals, names, at, masked):
    names = [*names[:at], *["answer"] * (at <= len(names)), *names[at:]]
    template = Template(
        "".join(f"{literal(a)}{{{n}}}" for a, n in zip(literals, names, strict=False))
    )
    rows = [dict.fromkeys(template.columns, "Is {it} so?")]
    stock = bank(template, rows, masked=masked, writes=True)
    for candidate in (*variants(template), *stock):
        assert set(candidate.columns) == set(template.columns)
        assert candidate.parts[1::2].count("answer") == 1
        assert "{it} so" in "".join(candidate.fill(rows[0]).plain())
    assert masked or all(candidate.ends_in_slot for candidate in stock)


def test_the_bank_follows_the_shape_of_the_rows():
    def first(template, row):
        return texts(bank(Template(template), [row], masked=True, writes=False))

    assert first("{t}", {"t": "Who?"})[0] == "{t} The answer is a {answer}."
    assert "{t} {answer}." in first("{t}", {"t": "Fine."})
    assert "{t|bare}. {answer}." in first("{t}", {"t": "no full stop"})
    assert first("{a} {b}", {"a": "A.", "b": "B."})[0] == "{a|bare}? {answer}, {b|lower}"


def test_a_prefill_begins_the_reply_and_keeps_the_users_question():
    given = Template('Review: "{t}"\nHow is it? It is {answer}')
    template = bank(given, [{"t": "x"}], masked=False, writes=True)[0]
    messages, lead = template.fill({"t": "x"}).chat()
    assert (messages[-1]["content"], lead) == ('Review: "x"\nHow is it?', "The answer is ")


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [
        ('"The review is ___."', "The review is"),
        ("Sentence: **It felt** good to me\nMore", "It felt"),
        ("<think>hm</think>Verdict: [answer]", "Verdict:"),
        ("the soup was far too cold ___", ""),
        ("word " * 20, ""),
        ("___", ""),
    ],
)
def test_phrases_are_read_from_replies(reply, phrase):
    examples = [({"text": "Sadly the soup was far too cold."}, "bad")]
    assert read_phrase(reply, examples, ("bad", "good")) == phrase


def test_the_race_finds_the_template_under_which_a_readout_does_best(tmp_path):
    backend = ListingBackend(lambda frame: 0.9 if "All in all" in frame else 0.2)
    result = run(backend, tmp_path, method="verbalizer,templates", shots=16)
    assert result.best.template == "{text|bare}. All in all, {answer}."
    assert result.best.score > 0.85 and result.stages[1].usage.queries < 7 * 64


@pytest.mark.parametrize("infills", [False, True])
def test_a_proposers_phrase_can_win(infills, tmp_path):
    backend = ListingBackend(lambda frame: 0.9 if "In short" in frame else 0.1)
    phrases = ("In short ___", "It seems", "So good", "Really")
    writer = InstructedBackend(write=lambda seed: phrases[seed % 4], infills=infills)
    writer.score = ListingBackend().score
    result = run(backend, tmp_path, method="verbalizer,templates", proposer=writer, shots=16)
    assert result.best.template == "{text|bare}. In short {answer}."
    assert all(len(text.after[0]) > 1 for text in writer.written) == infills


def test_a_service_finds_its_prefill(serve, tmp_path):
    server = serve(prefill="plain")
    server.say = lambda label, prompt: label if "[begun]" in prompt else "Well"
    options = {"template": "{text}", "base_url": server.url, "max_queries": 500}
    result = run("openai:m", tmp_path, **options)
    assert result.verdict == "better" and result.baseline.unread and not result.best.unread


def test_own_templates_race_and_bad_ones_are_refused_before_spending(tmp_path):
    backend = InstructedBackend(lambda text: 0.95 if "Mine" in text.before[-1] else 0.6)
    for bad, cause in (
        ("{other} {answer}", "columns"),
        ("{answer} {text}", "after"),
        ("{", "stray"),
    ):
        with pytest.raises(bbt.InputError, match=cause):
            run(backend, tmp_path, settings={"templates": {"templates": bad}})
    assert not backend.queries
    own = {"templates": {"templates": "{text} Mine: {answer}", "candidates": 0}}
    assert run(backend, tmp_path, settings=own).best.template == "{text} Mine: {answer}"
