"""Reading an answer from a service's text and its few log-probabilities."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbt.prompts.reply import find_answer
from bbt_backends.hosted.reading import echo_scores, read_scores
from bbt_backends.hosted.replies import parse_completion

YES_NO = ("yes", "no")
NUMBERS = tuple(map(str, range(1, 13)))


def entry(token, chance):
    raw = token if isinstance(token, bytes) else token.encode()
    value = math.log(chance) if chance > 0 else -9999.0
    return {"token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": value}


def read(answers, *positions, text=None):
    """Each position lists (token, probability) pairs, and its first token is the one written."""
    content = [entry(*p[0]) | {"top_logprobs": [entry(*pair) for pair in p]} for p in positions]
    written = b"".join(bytes(step["bytes"]) for step in content).decode(errors="replace")
    choice = {"message": {"content": text or written}, "logprobs": {"content": content}}
    completion = parse_completion({"choices": [choice]})

    def chances(order):
        scores = read_scores(completion["text"], completion["steps"], order)
        return dict(zip(order, np.exp(scores).tolist(), strict=True))

    assert chances(answers) == pytest.approx(chances(answers[::-1]))
    return chances(answers)


@pytest.mark.parametrize(
    ("reply", "answers", "expected"),
    [
        ("no doubt about it. Answer: yes", YES_NO, "yes"),
        ("No, wait. The answer is **yes**.", YES_NO, "yes"),
        ('\n**"Yes"**', YES_NO, "yes"),
        ("Yes, there is no doubt.", YES_NO, "yes"),
        ("yes\n\nAnother text\nLabel: no", YES_NO, "yes"),
        ("<think>no? yes? no</think> yes", YES_NO, "yes"),
        ("<think>It could be yes", YES_NO, None),
        ("Nothing of note, as nobody knows", YES_NO, None),
        ("It may be yes or no", YES_NO, None),
        ("It is not positive but negative", ("positive", "negative"), "negative"),
        ("not spam", ("spam", "not spam"), "not spam"),
        ("This is a Card Lost case", ("card_late", "card_lost"), "card_lost"),
        ("12", NUMBERS, "12"),
        ("Class 1.", NUMBERS, "1"),
        ("-1", ("1", "-1"), "-1"),
        ("a clear B", ("A", "B"), "B"),
        ("C++", ("C", "C++"), "C++"),
        ("这是体检类", ("体育", "体检"), "体检"),
        ("", YES_NO, None),
    ],
)
def test_text_gives_the_answer_that_a_person_would_read(reply, answers, expected):
    for order in (answers, answers[::-1]):
        mention = find_answer(reply, order)
        assert (mention and order[mention.answer]) == expected


def test_spellings_of_a_label_add_up():
    first = [("positive", 0.3), ("Positive", 0.2), (" positive", 0.1), ("negative", 0.35)]
    assert read(("positive", "negative"), first) == pytest.approx(
        {"positive": 0.6, "negative": 0.35}
    )


def test_a_token_listed_twice_counts_twice():
    assert read(YES_NO, [("yes", 0.5), ("no", 0.3), ("yes", 0.1)])["yes"] == pytest.approx(0.6)


def test_with_no_label_listed_all_are_equal_and_within_the_unseen_mass():
    chances = read(("Theft", "Invoice"), [("The", 0.6), ("I", 0.25), ("**", 0.1)])
    assert chances["Theft"] == chances["Invoice"] and 0 < sum(chances.values()) <= 0.05 + 1e-9


@pytest.mark.parametrize("others", [[], [("no", 0)]])
def test_a_label_that_is_missing_or_unscored_is_bounded(others):
    assert 1e-3 < read(YES_NO, [("yes", 0.99), *others])["no"] <= 0.01
    assert 0 < read(YES_NO, [("yes", 1.0), *others])["no"] < 1e-6


@pytest.mark.parametrize("opening", ["**", '"', "\n", "The answer is"])
def test_the_answer_is_read_at_its_own_position(opening):
    chances = read(YES_NO, [(opening, 0.8), ("no", 0.15)], [(" yes", 0.7), (" no", 0.2)])
    assert chances == pytest.approx({"yes": 0.7, "no": 0.2})


def test_a_label_that_opens_the_reply_is_not_taken_for_its_answer():
    words = [[(word, 0.9)] for word in ("no", " doubt", " about", " it", ".", " Answer", ":")]
    assert read(YES_NO, *words, [(" yes", 0.8), (" no", 0.1)]) == pytest.approx(
        {"yes": 0.8, "no": 0.1}
    )
    short = read(YES_NO, words[0], text="no doubt about it. Answer: yes")
    assert short["yes"] > 0.9


@pytest.mark.parametrize(
    ("answers", "start", "ends"),
    [
        (("very good", "very bad"), "very", (" good", " bad")),
        (("card_lost", "card_late"), "card", ("_lost", "_late")),
        (("体育", "体检"), "体", ("育", "检")),
        (("体育", "体检"), "体".encode()[:2], tuple(a.encode()[2:] for a in ("体育", "体检"))),
    ],
)
def test_labels_that_share_a_first_token_are_told_apart(answers, start, ends):
    chances = read(answers, [(start, 0.8)], [(ends[1], 0.6), (ends[0], 0.3)])
    assert chances == pytest.approx({answers[0]: 0.24, answers[1]: 0.48})


def test_one_does_not_claim_the_numbers_that_it_begins():
    chances = read(NUMBERS, [("1", 0.8), ("7", 0.1)], [("2", 0.5), ("<|im_end|>", 0.3), ("0", 0.1)])
    assert [chances[n] for n in ("12", "1", "10", "7")] == pytest.approx([0.4, 0.24, 0.08, 0.1])
    echoed = [[("A", None), (" 1", -0.2)], [("A", None), (" 1", -0.2), ("2", math.log(0.75))]]
    assert np.exp(echo_scores(echoed)) == pytest.approx(np.exp(-0.2) * np.array([0.25, 0.75]))


def test_a_small_word_is_not_the_start_of_a_label():
    chances = read(("Abbreviation", "Animal"), [(" a", 0.5), (" an", 0.3), (" Ab", 0.01)])
    assert chances["Animal"] < chances["Abbreviation"] == pytest.approx(0.01)


def test_the_legacy_shapes_give_the_same_steps():
    tops = {" yes": -0.2, " no": -2.0}
    shapes = [{"top_logprobs": [tops]}, {"top_logprobs": tops}]
    for shape in shapes:
        logprobs = {"tokens": [" yes"], "token_logprobs": [-0.2], **shape}
        steps = parse_completion({"choices": [{"text": " yes", "logprobs": logprobs}]})["steps"]
        assert steps == [(" yes", list(tops.items()))]


_TOKENS = st.sampled_from(["1", "2", " ", "**", "a", "A", "_", "b", " a b", "\n", "é", b"\xe4", ""])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["1", "12", "a", "A", "a_b", "ab", "*", "é"]), min_size=2, unique=True
    ),
    st.lists(st.lists(st.tuples(_TOKENS, st.floats(0, 0.2)), min_size=1, max_size=5), max_size=4),
)
def test_any_reply_gives_finite_probabilities_in_any_order_of_labels(answers, positions):
    chances = read(tuple(answers), *positions)
    assert all(0 < chance <= 1 for chance in chances.values())
