"""What is particular to each of the further methods. test_methods.py holds what they share."""

import json
import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bbt
from bbt import InputError
from bbt.data import syntax
from bbt.data.wordnet import find_wordnet
from bbt.methods.inventing import read_row
from bbt.methods.restating import sentence_of, template_of
from bbt.methods.slots import find_slots
from bbt.prompts.entities import read_entities, spell_entities
from bbt.prompts.rewriter import Rewriter
from bbt.prompts.spans import Spans
from bbt.prompts.template import Template
from bbt.service.protocol import Capability
from fakes import TEMPLATE, ScriptedBackend, kind_of, make_rows
from scenarios import (
    FOUR,
    PARTS,
    ReadingBackend,
    TaggingBackend,
    invented,
    make_tagged,
    scenario,
    when,
)
from writers import WritingBackend, make_items

needs_wordnet = pytest.mark.skipif(not find_wordnet(), reason="no WordNet: make english")
FACTS = [{"input": f"Acme {i}", "output": "Acme"} for i in range(30)]
QUICK = settings(derandomize=True, deadline=None, max_examples=60)


def run(backend, out, method, rows=None, **own):
    options = own.pop("options", {} if rows else {"template": TEMPLATE})
    options |= {"method": method, "settings": {method.split(",")[-1]: own}}
    return bbt.optimize(rows or make_rows(120), model=backend, out=out, **options)


def mined(folder, corpus, **own):
    backend = WritingBackend()
    backend._reply = lambda *_: "Acme"
    run(backend, folder, "mine", FACTS, corpus=corpus, **own)
    return {text.before[-1] for request in backend.requests for text in request.texts}


def test_mining_takes_the_words_between_a_row_and_another_mention_of_its_answer(tmp_path, write):
    lines = [f"The Acme {i} (a van) is sold by Acme today." for i in range(30)]
    lines += [f"Acme {i}, like every Acme car, is {{great}} for Acme." for i in range(30)]
    lines += [f"Acme {i} is alone here. Acme {i}0 was built by no one." for i in range(30)]
    path = write("corpus.txt", "\r\n".join(lines).encode("utf-16"))
    assert {" is sold by ", ", like every "} < mined(tmp_path / "run", path, sources="middle")
    path.write_text("Another corpus.")
    with pytest.raises(InputError, match="differs in its settings"):
        mined(tmp_path / "run", path, sources="middle")


@pytest.mark.skipif(bool(syntax.parser_lacking()), reason="no spaCy model: make english")
def test_a_dependency_path_leaves_out_what_does_not_link_them(tmp_path):
    lines = [f"The Acme {i} is a small red van produced in Ohio by Acme." for i in range(30)]
    assert " is a van produced by " in mined(tmp_path, lines, sources="path")


def test_missing_extras_are_skipped_with_a_notice(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path))
    monkeypatch.setattr(syntax, "parser_lacking", lambda: "install it")
    monkeypatch.setattr(logging.getLogger("bbt"), "propagate", True)
    assert " is by " in mined(tmp_path / "a", [f"Acme {i} is by Acme." for i in range(30)])
    run(ScriptedBackend(), tmp_path / "b", "paraphrase")
    assert "paths are skipped" in caplog.text and "without a thesaurus" in caplog.text
    with pytest.raises(InputError, match="knowledge needs WordNet"):
        run(ScriptedBackend(), tmp_path / "c", "knowledge")


@pytest.mark.parametrize(
    ("method", "own", "cause"),
    [
        ("mine", {}, "mine.corpus=FILE"),
        ("mine", {"corpus": "absent.txt"}, "Cannot read absent.txt"),
        ("mine", {"corpus": "rows.csv"}, "must be a .txt file"),
        ("pretrain", {"corpus": ["one line"]}, "at least 8 lines"),
        ("transfer", {}, "transfer.runs=RUN"),
        ("transfer", {"runs": "absent"}, "Cannot read absent"),
        ("share", {}, "needs other tasks"),
        ("share", {"tasks": "absent.csv"}, "Cannot read absent.csv"),
        ("compose", {}, "two or more"),
        ("compose", {"parts": PARTS}, "name each of these once: 'bad', 'good'"),
        ("spans", {}, "is for free text"),
        ("ptuning", {"slots": "{other} {*} {answer}"}, "the run's columns: text"),
        ("ptuning", {"slots": "{text} so {answer}"}, "words of its own"),
        ("synthesize", {}, "needs a model that writes"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_spent(method, own, cause, backend, tmp_path):
    with pytest.raises(InputError, match=cause):
        run(backend, tmp_path / "run", method, **own)
    assert not backend.queries and not (tmp_path / "run").exists()


@needs_wordnet
def test_a_synonym_keeps_the_words_form(tmp_path):
    assert {"made", "created"} <= {*find_wordnet().synonyms("produced")}
    options = {"template": "{text} It was produced {answer}."}
    result = run(when("made")(), tmp_path, "paraphrase", sources="thesaurus", options=options)
    assert result.best.template == "{text} It was made {answer}."


def test_a_round_trip_goes_there_and_back(tmp_path):
    backend = when("Truly")()
    backend.write = lambda _: "X Truly Y." if "to English" in backend.written[-1].before[0] else "Z"
    result = run(backend, tmp_path, "paraphrase", sources="translation", languages="Welsh")
    assert result.best.template == "{text} Truly {answer}."
    assert {text.before[:2] for text in backend.written} == {
        ("Translate English to Welsh: ", "X It was Y."),
        ("Translate Welsh to English: ", "Z"),
    }


def test_only_the_likeliest_paraphrases_meet_labelled_rows(tmp_path):
    def lean(text, answer):
        return -20.0 * ("odd" in answer)

    backend = ReadingBackend(
        lean, write=lambda n: f"X {'odd' if n % 2 else 'fine'} {'ab' * (n % 7)} Y."
    )
    own = {"sources": "rewrite,translation", "candidates": 4, "parents": 1}
    run(backend, tmp_path, "paraphrase", **own)
    ranked = [r.answers[0] for r in backend.requests if len(r.answers) == 1]
    raced = {r.texts[0].before[-1] for r in backend.requests if len(r.answers) == 2}
    fine = sum("fine" in phrase for phrase in ranked)
    assert len(ranked) > 4 and sum("fine" in text for text in raced) == min(4, fine) > 0


def test_a_restated_template_keeps_its_fields_and_holds_no_others():
    parent = Template("{a|bare}? {answer}, {b}")
    assert sentence_of(parent) == "X? Y, Z"
    assert template_of('"Z, so {X} is Y"\nMore.', parent).text == "{b}, so {{{a|bare}}} is {answer}"
    assert template_of("X and X are Y, Z", parent) is template_of("X is Y", parent) is None


def test_triggers_work_on_a_service_that_gives_only_text(serve, tmp_path):
    server, options = serve(logprobs="rejected"), {"template": TEMPLATE, "max_queries": 300}
    options |= {"base_url": server.url, "holdout": 0}
    result = run("openai:m", tmp_path, "triggers", words="zork", options=options)
    assert result.scoring == "text" and "zork" in str(server.answered)


@needs_wordnet
def test_words_that_the_model_seldom_gives_are_pruned(tmp_path):
    case = scenario("knowledge", tmp_path)
    lean = case.backend().lean
    backend = ReadingBackend(lambda text, word: lean(text, word) - 9 * (len(word) > 8))
    words = case.run(backend, tmp_path / "run").best.label_words
    assert [own[0] for own in words] == ["bad", "good"]
    assert all(own[1:] and max(map(len, own)) <= 8 for own in words)


def test_a_row_gets_the_keywords_that_its_words_occur_with(tmp_path):
    case = scenario("keywords", tmp_path)
    case.run(case.backend(), tmp_path / "run")
    rewriter = bbt.load(tmp_path / "run").prompt.rewriter
    assert rewriter.picked({"text": "Such GLOOM"})[0] == "gloom"
    assert rewriter.rewritten({"text": "nothing known"}, "text") == {"text": "nothing known"}


def test_a_rewriter_edits_and_swaps_but_never_empties_a_row():
    rewriter = Rewriter(("clean", "spaced", "last", "capital"), {"the": "", "film": "movie"})
    row = {"a": "Meh . it 's the <b>film</b> &amp; more !", "b": "the"}
    assert rewriter.rewritten(row, "a") == {"a": "It's movie & more!", "b": "the"}


def test_a_transfer_takes_the_prompt_but_none_of_its_rows(tmp_path):
    source, small = tmp_path / "source", {"dimension": 10, "patience": 1}
    run(ScriptedBackend(), source, "templates,soft", **small)
    rows = [{"body": r["text"], "label": r["label"]} for r in make_rows(120, seed=3)]
    run(ScriptedBackend(), tmp_path / "a", "transfer", rows, runs=source)
    old, new = (bbt.load(folder).prompt for folder in (source, tmp_path / "a"))
    assert np.array_equal(new.soft.offsets, old.soft.offsets) and not new.is_calibrated
    assert new.template.text == old.template.text.replace("{text", "{body")
    other = ScriptedBackend(name="scripted:other", revision="2")
    with pytest.raises(InputError, match="were made for scripted:model"):
        run(other, tmp_path / "b", "transfer", runs=source)
    assert not run(
        other, tmp_path / "b", "transfer", runs=source, parts="template"
    ).best.soft_vectors


def test_a_raised_cap_does_not_transfer_again(tmp_path):
    case = scenario("transfer", tmp_path)
    for cap in (800, 1200):
        options = {"method": "transfer,demos", "holdout": 0, "max_queries": cap}
        result = case.run(case.backend(), tmp_path / "run", **options)
    assert result.methods == ("transfer", "demos", "demos")


@pytest.mark.parametrize("kind", ["pair", "text"])
def test_pretraining_sends_no_real_row(kind, tmp_path):
    pairs = [row | {"more": "so"} for row in make_rows(60)]
    backend, rows = (
        (ScriptedBackend(), pairs) if kind == "pair" else (WritingBackend(), make_items(60))
    )
    backend._reply = lambda *_: "word"
    corpus = [f"line{i}\u4eca\u65e5\u306f\u6674\u308c" for i in range(40)]
    corpus += [next(iter(row.values())) for row in rows[:20]]
    options = {"holdout": rows[:20], "max_queries": 1100}
    run(backend, tmp_path, "pretrain", rows, corpus=corpus, dimension=10, options=options)
    searched = (request for request in backend.requests if request.members > 1)
    sent = {field for request in searched for text in request.texts for field in text.fields}
    assert sent and all(field.startswith("line") for field in sent)


def test_sharing_tunes_one_prompt_on_all_tasks_and_on_no_held_out_row(backend, tmp_path):
    held, other = make_rows(40, seed=1), make_rows(60, names=("no", "yes"), seed=2)
    task = {"data": other + make_rows(40, names=("no", "yes"), seed=1)}
    options = {"template": TEMPLATE, "holdout": held, "max_queries": 4000}
    run(backend, tmp_path, "share", tasks=[task], dimension=10, options=options)
    first, second = [request for request in backend.requests if request.members > 1][:2]
    assert (first.answers, second.answers) == (("bad", "good"), ("no", "yes"))
    assert np.array_equal(first.soft.points, second.soft.points)
    others = (r for r in backend.requests if r.answers == second.answers)
    assert all(text.fields[0].startswith("row 2") for r in others for text in r.texts)


def test_slots_may_stand_anywhere():
    template, words = find_slots("{*}{*Note}{a} the{*} {answer}{*}, {b}", Template("{a} {b}"))
    assert template.text == "the Note {a} the the {answer} the, {b}"
    assert words == (("the", 0), ("Note", 0), ("the", 2), ("the", 3))


class Inventor(ReadingBackend):
    """Every eighth row that it writes is of another label, and the first is a held-out one."""

    def __init__(self):
        super().__init__(lambda text, answer: 5.0 * (FOUR[kind_of(text.fields[0])] == answer))

    def generate(self, request):
        def write(seed):
            place = seed - request.seed
            text = f"{invented(seed)[:-7]} kind {(place + (place % 8 == 7)) % 3}"
            return text if place else "row 1 0 kind 0"

        self.write = write
        return super().generate(request)


def test_written_rows_teach_a_label_that_has_none_and_stay_out_of_the_verdict(tmp_path):
    rows, held = make_rows(90, names=FOUR), make_rows(90, [1 / 3] * 3, FOUR, seed=1)
    held[0] = {"text": "row 1 0 kind 0", "label": "ant"}
    options = {"template": TEMPLATE, "holdout": held}
    result = run(Inventor(), tmp_path, "verbalizer,synthesize", rows, labels="cat", options=options)
    assert result.labels == FOUR[:3] and result.rows.holdout == 90 and result.best.score > 0.95
    written = json.loads((tmp_path / "evidence.json").read_text())["written"]
    assert len(written) == result.rows.written > 30
    wrong = [FOUR[kind_of(row["inputs"]["text"])] != row["answer"] for row in written]
    assert sum(wrong) <= 1  # of twelve that were written
    assert not any(row["inputs"]["text"].startswith("row") for row in written)
    assert "model-written rows" in (tmp_path / "report.html").read_text()


def test_a_written_row_is_read_from_a_wordy_reply():
    assert read_row('"A new one."\nMore\nAnswer: yes\nInput: x', ["t"]) == (
        {"t": "A new one."},
        "yes",
    )
    assert read_row("Input: a: one\nB: two", ["a", "b"]) == ({"a": "one", "b": "two"}, "")
    assert read_row("a: one", ["a", "b"])[0] == {}


def test_parts_must_tell_every_label_apart(tmp_path):
    with pytest.raises(InputError, match="tells 'ant' from 'bee'"):
        run(
            ScriptedBackend(),
            tmp_path,
            "compose",
            make_rows(80, [0.25] * 4, FOUR),
            parts=PARTS[:1] * 2,
        )


@pytest.mark.parametrize("method", ["compose", "spans"])
def test_a_raised_cap_goes_on_from_a_prompt_of_several_parts(method, tmp_path):
    case = scenario(method, tmp_path)
    options = {"method": f"templates,{method}", "holdout": case.held[:20]}
    for cap in (400, 900):
        result = case.run(case.backend(), tmp_path / "run", max_queries=cap, **options)
    assert result.methods == ("templates", method) * 2 and result.best.score > 0.8


def test_entities_are_read_from_lists_tags_and_csv_alike(tmp_path, write):
    tokens = ["Bo", "Lee", "Ann", "in", "Paris"]
    entities = [("Bo Lee", "person"), ("Ann", "person"), ("Paris", "place")]
    row = {
        "text": " ".join(tokens),
        "tokens": tokens,
        "tags": ["B-person", "I-person", "B-person", "O", "I-place"],
    }
    row["entities"] = [{"text": text, "type": kind} for text, kind in entities]
    backend = TaggingBackend()
    result = run(backend, tmp_path / "run", "spans", make_tagged(90), spans=12)
    saved = bbt.load(tmp_path / "run", model=backend)
    assert result.metric == "span_f1"
    assert saved.predict([row, {"text": "?"}]) == [
        {"output": spell_entities(entities), "entities": row["entities"]},
        {"output": "none", "entities": []},
    ]
    sheet = write("one.csv", [{"text": row["text"], "entities": json.dumps(row["entities"][:1])}])
    assert saved.evaluate([row], label="tags")["score"] == 1
    assert saved.evaluate(sheet)["score"] == pytest.approx(2 * 1 / (3 + 1))
    rows = [row | {"text": f"{i} {row['text']}"} for i in range(9)]
    plan = bbt.dry_run(rows, model=backend, out=tmp_path / "other", label="tags", method="none")
    assert plan.data.inputs == ("text",)
    bare = [{"id": i, "tokens": [f"{i}", *tokens], "tags": ["O", *row["tags"]]} for i in range(30)]
    assert run(backend, tmp_path / "bare", "spans", bare, options={"label": "tags"}).best.score == 1
    with pytest.raises(InputError, match="numbers its tags"):
        saved.evaluate([row | {"tags": [1, 2, 1, 0, 3]}], label="tags")


def test_auto_mines_and_paraphrases_only_a_cloze():
    def planned(*, masked, **options):
        backend = WritingBackend(soft=False)
        offered = {*backend.facts.capabilities} ^ (
            {Capability.MASK_FILLING, Capability.GENERATION} if masked else set()
        )
        backend.facts = backend.facts.model_copy(update={"capabilities": tuple(offered)})
        plan = bbt.dry_run(make_items(90), model=backend, out="unused", **options)
        return {stage.method for stage in plan.stages} & {"mine", "paraphrase"}

    own = {"template": "{input} is half of {answer}."}
    assert planned(masked=True) == planned(masked=False, **own) == set()
    assert planned(masked=True, **own) == {"paraphrase"}
    assert planned(masked=True, settings={"mine": {"corpus": ["So."]}}) == {"mine", "paraphrase"}


def test_auto_tags_by_spans_on_a_model_that_cannot_write(tmp_path):
    backend = TaggingBackend()
    offered = {*backend.facts.capabilities, Capability.MASK_FILLING} - {Capability.GENERATION}
    backend.facts = backend.facts.model_copy(update={"capabilities": tuple(offered)})
    result = bbt.optimize(make_tagged(90), model=backend, out=tmp_path)
    assert (result.methods, result.verdict) == (("spans",), "better")


@QUICK
@given(st.text(max_size=40), st.integers(0, 99))
def test_tagged_spans_never_overlap_and_read_back(text, seed):
    spans, row = Spans("t", 6, 3), {"t": text}
    scores = np.random.default_rng(seed).random((len(spans.questions(row)), 3)).tolist()
    line = spans.tagged(row, ("()", "a", "b"), scores)
    names = [name for name, _ in read_entities(line)]
    assert sum(map(len, names)) <= len(text) and all(
        name in " ".join(text.split()) for name in names
    )


@QUICK
@given(
    st.lists(
        st.tuples(
            st.from_regex(r"\w[\w ;.,(]{0,8}\w", fullmatch=True), st.sampled_from(["a-b", "c d"])
        )
    )
)
def test_entities_survive_their_spelling(entities):
    entities = [(" ".join(name.split()), kind) for name, kind in entities]
    assert read_entities(spell_entities(entities)) == entities


@pytest.mark.parametrize(
    ("method", "damage", "cause"),
    [
        ("compose", lambda file: file["ensemble"]["rule"][0].__setitem__(0, 7), "the rule must"),
        ("compose", lambda file: file["ensemble"]["rule"].pop(), "damaged"),
        ("spans", lambda file: file["spans"].update(most=10**6), "out of its range"),
        ("spans", lambda file: file.update(template="{other}"), "spans need one prompt"),
    ],
)
def test_a_damaged_prompt_of_several_parts_is_refused(method, damage, cause, tmp_path):
    case = scenario(method, tmp_path)
    case.run(case.backend(), tmp_path, holdout=0, max_queries=300)
    damage(content := json.loads((tmp_path / "prompt.json").read_text()))
    (tmp_path / "prompt.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=cause):
        bbt.load(tmp_path)
