import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbt import InputError
from bbt.data.examples import find_labels, read_examples
from bbt.data.read import read_table
from bbt.prompts.template import Template

CLEAN = [{"text": "fine, really", "label": "good"}, {"text": 'a "dud"', "label": "bad"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"fine, really",good\n"a ""dud""",bad\n'),
        ("a.CSV", '\ufefftext,label\r\n"fine, really",good\r\n\r\n,\r\n"a ""dud""",bad'),
        ("a.csv", 'text;label;;\nfine, really;good;;\n"a ""dud""";bad;;\n'),
        ("a.csv", 'text, label\n"fine, really", good\n"a ""dud""", bad\n'),
        ("a.tsv", 'text\tlabel\nfine, really\tgood\na "dud"\tbad\n'),
        ("a.tsv", 'text\tlabel\n"fine, really"\tgood\n"a ""dud"""\tbad\n'),
        ("a.jsonl", CLEAN),
    ],
)
def test_files_as_they_are_saved_give_the_clean_rows(write, name, content):
    assert read_table(write(name, content)).rows == CLEAN


def test_a_stray_quote_swallows_nothing(write):
    path = write("a.tsv", 'text\tlabel\n"He said\tx\nplain\ty\nit ends"\tx\n')
    assert [row["text"] for row in read_table(path).rows] == ['"He said', "plain", 'it ends"']


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_awkward_text_survives(write, suffix):
    texts = ["two\nlines", "tab\there", '"quoted"', "a\u2028b", "=1+1", "体育", "x" * 200_000]
    rows = [{"text": text, "label": "NA"} for text in texts]
    assert read_table(write(f"a.{suffix}", rows)).rows == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,b,c\n", "line 2, has 3 cells"),
        ("a.csv", 'text,label\n"open,b\nc,d\n', "line 2.*quoted cell"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.jsonl", '{"text": "a"}\n{oops\n', "line 2, is not JSON"),
        ("a.jsonl", "[1]\n", "not an object"),
        ("a.pdf", "x", r"\.csv, \.tsv and \.jsonl"),
        ("a.csv", "text,label\ncafé,a\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(write, name, content, message):
    with pytest.raises(InputError, match=message):
        read_table(write(name, content))


def test_a_file_without_a_header_is_called_so(write):
    with pytest.raises(InputError, match="no header"):
        read_table(write("a.csv", "3,Stocks fall\n1,Talks resume\n")).find("label", "")


def labels_of(values):
    return find_labels(read_table([{"label": value} for value in values]), "label")


def test_labels_stay_as_typed():
    typed = ["NA", "None", "001", "1", "1.0", "true"]
    assert sorted(labels_of(typed)) == sorted(typed)
    assert labels_of([np.int64(1), 0]) == (0, 1)
    assert labels_of([1, 1.0, True]) == ("1", "1.0", "true")


def test_spellings_of_a_label_are_one_class_and_the_run_says_so(caplog):
    assert labels_of(["Billing", "billing ", "BILLING", "Billing", "Other"]) == ("Billing", "Other")
    assert "one class" in caplog.text
    assert labels_of(["caf\xe9", "cafe\u0301", "caf\xe9", "tea"]) == ("caf\xe9", "tea")


@pytest.mark.parametrize("gap", ["", " ", None, float("nan")])
def test_an_empty_label_names_its_row(gap):
    with pytest.raises(InputError, match="row 2, has an empty"):
        labels_of(["a", gap, "b"])


def test_an_unknown_label_names_its_row():
    with pytest.raises(InputError, match="row 1, has the label 'c'"):
        read_examples(read_table([{"text": "x", "label": "c"}]), ["text"], "label", ["a", "b"])


@settings(derandomize=True, database=None)
@given(st.text(), st.text(), st.text(min_size=1).filter(lambda n: not {"{", "}"} & set(n)))
def test_a_template_keeps_literals_and_rows_as_they_are(literal, cell, name):
    escaped = literal.replace("{", "{{").replace("}", "}}")
    rendered = Template(f"{escaped}{{x{name}}}{escaped}{{answer}}").fill({f"x{name}": cell})
    assert rendered.plain() == (literal + cell + literal, "")


@pytest.mark.parametrize(
    ("template", "message"),
    [("It was {answer}", "no input"), ("{a} {answer} {answer}", "more than one"), ("{a", "stray")],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        Template(template)


@pytest.mark.parametrize(
    ("template", "question", "reply"),
    [
        ("{text} It was {answer}.", "Row.", "It was "),
        ('"{text}"\nMood: {answer}', '"Row."', "Mood: "),
        ("{text} Good or bad? {answer}", "Row. Good or bad?", ""),
        ("{text}", "Row.", ""),
        ('The mood of "{text}" is {answer}.', 'The mood of "Row."', "is "),
    ],
)
def test_a_chat_reply_begins_with_the_unfinished_sentence(template, question, reply):
    messages, begun = Template(template).fill({"text": "Row."}).chat()
    assert (messages, begun) == ([{"role": "user", "content": question}], reply)
