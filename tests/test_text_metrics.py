import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from bbt.data.examples import Solution
from bbt.prompts.parser import Parser
from bbt.prompts.template import Template
from bbt.scoring.text_metrics import TEXT_METRICS
from bbt.scoring.verdict import compare

SAID = ["The cat sat on the mat.", "A dog, by the river!", "It's 5 o'clock in the old town now"]
RIGHT = [
    ("The cat sat on a mat.", "A cat is on the mat."),
    ("A dog ran by the river.", "By the river, a dog."),
    ("It is 5 o'clock in the old town.", "Five, now."),
]


def grade(name, output, *answers):
    return TEXT_METRICS[name].grade(output, Solution(answers, {}))


def marks(name, outputs):
    grades = [grade(name, output, *own) for output, own in zip(outputs, RIGHT, strict=True)]
    return np.array([[0, 0, one.merit, *one.counts] for one in grades])


@pytest.mark.parametrize(
    ("name", "output", "answers", "merit"),
    [
        ("exact_match", '**"Paris."**', ["paris"], 1),
        ("exact_match", "Firma", ["Gesellschaft", "Firma"], 1),
        ("exact_match", "-5", ["5"], 0),
        ("exact_match", "3.5", ["35"], 0),
        ("exact_match", "C", ["C++"], 0),
        ("exact_match", "?", ["."], 0),
        ("exact_match", "cafe\u0301", ["café"], 1),
        ("contains", "I know", ["no"], 0),
        ("contains", "It is New  York, I think", ["new york"], 1),
        ("contains", "about -5 or 1.5 or 5.2 or 15", ["5"], 0),
        ("contains", "That makes 5.", ["5"], 1),
        ("contains", "答案是北京市", ["北京"], 1),
        ("token_f1", "red red car", ["a red car"], 2 / 3),
        ("token_f1", "北京", ["北海"], 0.5),
        ("token_f1", "किताब", ["कातिब"], 0),
        ("number_match", "48 + 24 = 72 clips.", ["72"], 1),
        ("number_match", "The answer is $1,200.00, for 3 days", ["1200"], 1),
        ("number_match", "It falls to -$4", ["-4"], 1),
        ("number_match", "Between 3-5", ["-5"], 0),
        ("number_match", "Take 1,2,3", ["3"], 1),
        ("number_match", "3/2", ["1/2"], 0),
        ("number_match", "The answer is 1/2", ["0,5"], 1),
        ("number_match", "7,5", ["3,5"], 0),
        ("number_match", "0.00001", ["1e-05"], 1),
        ("number_match", "The answer is 6 * 7 = 42 in 2 steps", ["42"], 1),
        ("number_match", "No idea", ["0"], 0),
        ("rouge_l", "Привет мир", ["привет, мир"], 1),
        ("rouge_l", "año", ["aún o"], 0),
    ],
)
def test_a_reply_gets_its_merit(name, output, answers, merit):
    assert grade(name, output, *answers).merit == pytest.approx(merit)


def test_bleu_and_rouge_l_are_those_of_the_usual_libraries():
    targets = np.zeros(3, int)
    bleu = sacrebleu.corpus_bleu(SAID, list(zip(*RIGHT, strict=True))).score / 100
    assert 0 < TEXT_METRICS["bleu"].score(marks("bleu", SAID), targets) == pytest.approx(bleu)
    scorer = RougeScorer(["rougeL"])
    rouge = [scorer.score_multi(*pair)["rougeL"].fmeasure for pair in zip(RIGHT, SAID, strict=True)]
    assert marks("rouge_l", SAID)[:, 2] == pytest.approx(rouge)


@pytest.mark.parametrize("name", ["bleu", "rouge_l"])
def test_the_verdict_needs_enough_rows_and_then_sees_a_gain(name):
    old, new = marks(name, SAID), marks(name, [own[0] for own in RIGHT])
    for copies, verdict in ((1, "unclear"), (10, "better")):
        pair = (np.tile(own, (copies, 1)) for own in (old, new))
        assert compare(TEXT_METRICS[name], *pair, np.zeros(3 * copies, int)).verdict == verdict


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text(max_size=30), st.text(min_size=1, max_size=30).filter(str.strip))
def test_merits_are_rates_and_the_right_answer_matches(output, answer):
    for name, metric in TEXT_METRICS.items():
        assert not metric.grade or 0 <= grade(name, output, answer).merit <= 1
    for name in ("exact_match", "token_f1", "contains"):
        assert grade(name, answer, answer).merit == 1


@pytest.mark.parametrize(
    ("template", "known", "whole", "reply", "answer"),
    [
        ("In: {x}\nOut: {answer}", "a", False, " Jahr\n\nIn: dog\nOut: Hund", "Jahr"),
        ("In: {x}\nOut: {answer}", "a", False, "\n\nJahr\nmore", "Jahr"),
        ("In: {x}\nOut: {answer}", "a", False, "<think>so\nthen</think>\nOut: Jahr", "Jahr"),
        ("In: {x}\nOut: {answer}", "a\nb", False, "one\n\ntwo\n\nIn: next", "one\n\ntwo"),
        ("In: {x}\nOut: {answer}", "7", True, "First 3.\nThen 7.\nIn: next 9", "First 3.\nThen 7."),
        ("Translate {x} to {answer}", "a", False, " to be", "to be"),
        ("{x} - {answer}", "4", False, "-5", "-5"),
        ("{x} is in {answer}.", "Rome", False, " Italy. It is old.", "Italy"),
        ("{x} is {answer}.", "4", False, " 3.5.", "3.5"),
        ("{x} is in {answer}.", "St. Paul", False, " St. Louis.\nAnd", "St. Louis"),
    ],
)
def test_the_answer_is_taken_out_of_the_reply(template, known, whole, reply, answer):
    text = Template(template).fill({"x": "row"})
    assert Parser.suiting([known], whole=whole).read(reply, text) == answer
