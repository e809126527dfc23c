import json
import os
from datetime import date

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bbt
from bbt import InputError
from bbt.cli.display import describe_plan
from bbt.data.examples import find_labels, read_examples
from bbt.data.read import read_table
from bbt.prompts.template import Template
from fakes import ScriptedBackend, make_rows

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
        ("a.csv", 'Tickets, Q3\n\nsep=;\ntext;label\nfine, really;good\n"a ""dud""";bad\n'),
        ("a.csv", 'Sent,today\n\ntext,label\n"fine, really",good\ntext,label\n"a ""dud""",bad\n'),
        ("a.txt", 'Title\ntext\tlabel\r\nfine, really\tgood\r\na "dud"\tbad'.encode("utf-16")),
        ("a.jsonl", CLEAN),
        ("a.json", json.dumps(CLEAN, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": CLEAN}, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": CLEAN})),
        ("a.json", json.dumps({name: [row[name] for row in CLEAN] for name in CLEAN[0]})),
        ("a.json", json.dumps({k: {i: r[k] for i, r in enumerate(CLEAN)} for k in CLEAN[0]})),
        ("a.json", json.dumps(dict(enumerate(CLEAN)))),
        ("a.json", "\n".join(map(json.dumps, CLEAN))),
    ],
)
def test_files_as_they_are_saved_give_the_clean_rows(write, name, content):
    assert read_table(write(name, content), ["label"]).rows == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("plain_rows", [0, 3000])
def test_accents_survive_in_every_usual_encoding(write, encoding, plain_rows):
    texts = ["just a row"] * plain_rows + ["Un café à 3 €, s\u2019il vous plaît", "Grüße, señor"]
    content = "text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts)
    assert [
        row["text"] for row in read_table(write("a.tsv", content.encode(encoding))).rows
    ] == texts


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=30), min_size=1))
def test_utf_8_is_never_taken_for_anything_else(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text(
        "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts), "utf-8"
    )
    assert [row["text"] for row in read_table(path).rows] == texts


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.csv", "text\nhi\na|text|b\nc\n", [{"text": t} for t in ("hi", "a|text|b", "c")]),
        ("a.csv", "body,kind\na,text\n", [{"body": "a", "kind": "text"}]),
        ("a.tsv", 'text\n"one\ntwo"\nb\n', [{"text": "one\ntwo"}, {"text": "b"}]),
        ("a.csv", ",text\n7,a\n", [{"Unnamed: 0": "7", "text": "a"}]),
        ("a.jsonl", [{"text": [{"a": 1}]}] * 2, [{"text": [{"a": 1}]}] * 2),
    ],
)
def test_no_row_or_column_is_lost(write, name, content, rows):
    assert read_table(write(name, content), ["text"]).rows == rows


def test_rows_that_stray_quotes_have_joined_are_pointed_out(write, caplog):
    table = read_table(write("a.csv", 'text,label\n"He said,x\nplain,y\nit ends",x\nb,y\n'))
    read_examples(table, ["text"], "label", ["x", "y"])
    assert "line 2, has a cell whose lines end in labels" in caplog.text


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_sheet_gives_the_text_that_it_shows(tmp_path):
    rows = [["Q3"], [], [None, "text", "Label", "day"], [None, "=1+1", 1, date(2027, 1, 2)]]
    rows += [[None, 2.5, "001"], [None, "a\nb", True], [None, "padded", 7]]
    book = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows)
    book["data"]["C7"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx", ["label"])
    shown = [
        ("=1+1", "1", "2027-01-02"),
        ("2.5", "001", ""),
        ("a\nb", "TRUE", ""),
        ("padded", "007", ""),
    ]
    assert [tuple(row.values()) for row in table.rows] == shown
    assert table.where(0).endswith("row 4")


def test_two_sheets_of_rows_are_not_guessed_between(tmp_path):
    rows = [["text", "label"], ["a", "b"]]
    workbook(tmp_path / "a.xlsx", train=rows, test=rows)
    with pytest.raises(InputError, match="'train' and 'test'"):
        read_table(tmp_path / "a.xlsx", ["label"])


def test_frames_parquet_and_datasets_give_the_same_rows(tmp_path):
    import datasets
    import pandas as pd
    import pyarrow

    pd.DataFrame(CLEAN).to_parquet(tmp_path / "a.parquet")
    sources = [tmp_path / "a.parquet", pd.DataFrame(CLEAN), pyarrow.Table.from_pylist(CLEAN)]
    assert all(
        read_table(own).rows == CLEAN for own in [*sources, datasets.Dataset.from_list(CLEAN)]
    )
    numbered = datasets.Dataset.from_list(make_rows(20)).class_encode_column("label")
    plan = bbt.dry_run(numbered, model=ScriptedBackend(), out=tmp_path / "run")
    assert (plan.labels, plan.baseline.label_words) == ((0, 1), (("bad",), ("good",)))


def test_a_file_or_cell_past_its_limit_is_refused(write):
    with pytest.raises(InputError, match="line 1, has a cell past the limit of 10,000,000"):
        read_table(write("a.jsonl", [{"text": "x" * 10_000_001}]))
    os.truncate(path := write("b.csv", "text\n"), 3 << 30)
    with pytest.raises(InputError, match=r"3\.0 GiB, and the limit is 1 GiB"):
        read_table(path)


def test_the_plan_says_what_was_read_and_hides_ids_and_giveaways(write, tmp_path):
    rows = [
        {"#1 ID": i // 2, "sent": f"2027-01-02 10:{i:02}", **row, "channel": "ab"[i % 2]}
        | {"stars": 1 + 3 * (row["label"] == "good") + i % 2}
        for i, row in enumerate(make_rows(40))
    ]
    rows[5]["stars"] = rows[6]["stars"] = ""
    rows[1] = rows[0] | {"sent": "2027-01-03 11:00"}
    plan = bbt.dry_run(write("a.csv", rows), model=ScriptedBackend(), out=tmp_path / "run")
    assert (plan.data.inputs, plan.data.unused) == (("text", "channel"), ("#1 ID", "sent", "stars"))
    assert (plan.data.rows, plan.data.duplicates, sum(plan.data.classes)) == (40, 1, 40)
    assert "40 rows from" in describe_plan(plan) and "(UTF-8 text)" in describe_plan(plan)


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
        ("a.pdf", "x", r"\.csv, \.tsv, \.json"),
        ("a.xlsx", "text,label\n", "not an .xlsx workbook"),
        ("a.parquet", "text,label\n", "not a Parquet file"),
        ("a.json", json.dumps({"train": CLEAN, "test": CLEAN}), "train and test"),
        (
            "a.csv",
            ("text,label\n" + "Очень хороший фильм,a\n" * 9).encode("cp1251"),
            "Save it as UTF-8",
        ),
        (
            "a.csv",
            ("text,label\n" + "この映画は面白い,a\n" * 9).encode("shift_jis"),
            "Save it as UTF-8",
        ),
        ("a.csv", "text,label\na,b\n".encode("utf-16-le"), "UTF-8"),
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
