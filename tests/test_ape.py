"""Instruction search, and the race under it."""

import numpy as np
import pytest

import bbt
from bbt.methods.proposals import read_instruction
from fakes import InstructedBackend, make_rows, proposal

BASELINE = "Say bad or good."


def run(backend, out, rows=None, **options):
    options = {"method": "ape", "instruction": BASELINE, "max_queries": 800, **options}
    return bbt.optimize(rows or make_rows(300), model=backend, out=out, **options)


def planted(text):
    return 0.85 if "way 3." in text.instruction else 0.65


def test_equally_good_instructions_are_rarely_called_better(tmp_path):
    results = [
        run(InstructedBackend(), tmp_path / str(s), make_rows(300, seed=s), seed=s, max_queries=500)
        for s in range(200)
    ]
    assert sum(result.best.instruction != BASELINE for result in results) > 100
    assert sum(result.verdict == "better" for result in results) <= 10


def test_an_instruction_20_points_better_is_found_and_shown(tmp_path):
    found = 0
    for seed in range(50):
        backend, rows = InstructedBackend(planted), make_rows(900, seed=seed)
        result = run(backend, tmp_path / str(seed), rows, seed=seed, max_queries=4000)
        assert result.rows.holdout == 300
        found += "way 3." in result.best.instruction and result.verdict == "better"
    assert found >= 45


@pytest.mark.parametrize("by", ["both", "metric", "likelihood"])
@pytest.mark.parametrize("metric", ["accuracy", "macro_f1", "log_loss"])
def test_the_users_own_instructions_are_raced_without_a_proposer(by, metric, tmp_path):
    own = [f"Go in way {i}." for i in range(16)]
    backend = InstructedBackend(lambda text: 0.95 if "way 3." in text.instruction else 0.55)
    settings = {"ape": {"instructions": own, "candidates": 0, "rounds": 1, "by": by}}
    result = run(backend, tmp_path, settings=settings, metric=metric, max_queries=1500)
    assert result.best.instruction == own[3] and not backend.written
    sent = [text for request in backend.requests for text in request.texts]
    assert len(set(sent)) == len(sent) < 17 * 200 / 3 + 200


def test_duplicates_are_raced_once(tmp_path):
    spellings = ["Be brief: bad or good.", "be brief, BAD or good", '"Be  brief: bad or good!"']
    backend = InstructedBackend(write=lambda seed: spellings[seed % 3])
    run(backend, tmp_path)
    assert len({text.instruction for r in backend.requests for text in r.texts}) == 2


def test_later_rounds_reword_the_best_and_never_see_held_out_rows(tmp_path, write):
    backend = InstructedBackend(lambda t: 1.0 if "way 3." in t.instruction else 0.5, infills=True)
    held = make_rows(50, seed=1)
    run(backend, tmp_path / "run", holdout=write("held.csv", held), max_queries=3000)
    asked = [" ".join(text.plain()) for text in backend.written]
    assert any("way 3." in text for text in asked) and not any("row 1 " in text for text in asked)
    assert any(len(text.after) > 1 for text in backend.written)


def test_another_model_can_propose_and_is_counted(tmp_path):
    backend, writer = InstructedBackend(), InstructedBackend(name="scripted:writer")
    result = run(backend, tmp_path, proposer=writer)
    assert writer.written and not backend.written and not writer.requests
    assert result.usage.queries == backend.queries + writer.queries <= 800


def test_a_length_limit_holds_even_against_a_better_long_baseline(tmp_path):
    backend = InstructedBackend(
        lambda text: 0.9 if len(text.instruction) > 100 else 0.8,
        lambda seed: f"{proposal(seed)} {'And then some more. ' * (seed % 9)}",
    )
    settings = {"ape": {"max_length": 80}}
    result = run(backend, tmp_path, instruction=BASELINE * 10, settings=settings)
    assert len(result.best.instruction) <= 80 and "bad, good" in result.best.instruction


def test_a_calibrated_prompt_stays_calibrated(tmp_path):
    result = run(InstructedBackend(planted), tmp_path, method="calibrate,ape", max_queries=2500)
    assert result.best.calibrated and result.best.instruction != BASELINE


def test_a_calibrated_race_is_not_misled_by_a_sure_model_on_uneven_classes(tmp_path):
    class Sure(InstructedBackend):
        def score(self, request, on_done=None):
            def gap(text):
                _, _, number, _, kind = text.fields[0].split()
                right = -15 if kind == "1" else (5, 20)[int(number) % 2]
                return right if "Look" in text.instruction else 9 + int(number) % 3

            return np.array([[[0.0, -gap(text)] for text in request.texts]])

    settings = {"ape": {"instructions": ["Look."], "candidates": 0, "rounds": 1}}
    rows = make_rows(400, (0.9, 0.1))
    result = run(Sure(), tmp_path, rows, method="calibrate,ape", settings=settings)
    assert (result.best.instruction, result.best.score) == ("Look.", 1)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('Instruction: "Sort the tickets."', "Sort the tickets."),
        ("Sure! Here is one:\n\n**Instruction:** Sort the tickets.", "Sort the tickets."),
        ("<think>hm</think><instruction>Sort the tickets.</instruction>", "Sort the tickets."),
        ("```text\nSort the tickets.\n```", "Sort the tickets."),
        ("Sort the tickets.\n\nInput: a made-up one\nAnswer: bad", "Sort the tickets."),
        ('"Bad" means broken, and "good" works.', '"Bad" means broken, and "good" works.'),
        ("Sort the tickets. " + "It goes on and " * 20, "Sort the tickets."),
        ("Like this: My card was swallowed by the machine today", ""),
        ("bad", ""),
        ("", ""),
    ],
)
def test_a_reply_is_reduced_to_its_instruction(reply, expected):
    examples = [({"text": "My card was swallowed by the machine today"}, "bad")]
    assert read_instruction(reply, examples, 100) == expected


@pytest.mark.parametrize("seed", range(12))
def test_no_cap_is_ever_passed_by_a_race(seed, tmp_path):
    rng = np.random.default_rng(seed)
    backend = InstructedBackend(write=lambda s: f"{proposal(s)} {'a b c. ' * (s % 60)}")
    rows = [{**r, "text": "so " * rng.integers(40) + r["text"]} for r in make_rows(120)]
    option, scale = [("max_queries", 1), ("max_tokens", 500)][seed % 2]
    method = ["auto", "ape", "demos", "ape,demos,calibrate"][seed // 3]
    for size in np.cumsum(rng.integers(200, 600, 2)).tolist():
        cap = {"max_queries": None, option: size * scale}
        usage = run(backend, tmp_path, rows, method=method, **cap).usage
        spent = {
            "max_queries": usage.queries,
            "max_tokens": usage.input_tokens + usage.output_tokens,
        }
        assert usage.queries == backend.queries and spent[option] <= size * scale
