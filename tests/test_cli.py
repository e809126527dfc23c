"""The command line, on a real checkpoint in a folder and on a scripted service."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from bbt.cli.app import main
from fakes import TEMPLATE, make_rows

BBT = [sys.executable, "-m", "bbt"]


@pytest.fixture
def bbt(monkeypatch, capsys):
    monkeypatch.setattr("bbt.cli.display.show_logs", lambda: None)

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["bbt", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def optimize(write, tiny_folder):
    data = write("rows.csv", make_rows(90))
    return ["optimize", str(data), "--model", f"hf:{tiny_folder}", "--template", TEMPLATE]


def test_optimize_then_predict_and_evaluate(bbt, optimize, write, tmp_path):
    held = make_rows(9, (1 / 3, 2 / 3), seed=1)
    held[0]["text"] = "long " * 500
    data, out = write("held.tsv", held), tmp_path / "run"
    config = write("settings.toml", "[soft]\ndimension = 20\npopulation = 50\n")
    options = ["--method", "soft", "--config", config, "--set", "soft.population=4"]
    options += ["--holdout", data]
    code, printed, _ = bbt(*optimize, *options, "--out", out, "--max-queries", 150, "--json")
    result = json.loads(printed)
    assert code == 0 and result == json.loads((out / "result.json").read_text())
    assert result["methods"] == ["soft"] and result["usage"]["queries"] <= 150
    assert result["rows"]["cut"] == 1

    lines = bbt("predict", out, write("new.jsonl", [{"text": r["text"]} for r in held]))[1]
    labels = [json.loads(line)["label"] for line in lines.splitlines()]
    accuracy = sum(a == row["label"] for a, row in zip(labels, held, strict=True)) / 9
    assert accuracy == result["best"]["score"]
    tested = json.loads(bbt("evaluate", out, data, "--json")[1])
    expected = {"metric": "accuracy", "score": accuracy, "rows": 9, "rows_cut": 1}
    assert tested.items() >= expected.items() and tested["usage"]["queries"] == 9
    assert f"Verdict: {result['verdict']}" in bbt(*optimize, *options, "--out", out)[1]


def test_without_a_template_the_plan_shows_the_default_prompt(bbt, optimize, tmp_path):
    code, printed, _ = bbt(*optimize[:4], "--out", tmp_path / "run", "--dry-run")
    assert code == 0 and "one of: bad, good" in printed and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "magic"], "Unknown method 'magic'"),
        (["--metric", "joy"], "Unknown metric"),
        (["--set", "soft.size=3"], "soft.size"),
        (["--set", "soft.sigma=-1"], "greater than 0"),
        (["--set", "sigma"], "METHOD.KEY=VALUE"),
        (["--label-words", "{bad"], "not JSON"),
        (["--holdout", "20"], "fraction"),
        (["--holdout", "absent.csv"], "absent.csv"),
        (["--price", "3"], "price"),
        (["--max-cost", "1"], "--price"),
        (["--model", "roberta-base"], "hf:NAME"),
        (["--model", "hf:/no/such/folder"], "Cannot load the model"),
        (["--device", "abacus"], "no device 'abacus'"),
        (["--dtype", "int3"], "Unknown --dtype"),
    ],
)
def test_bad_options_exit_2_and_leave_nothing(options, message, bbt, optimize, tmp_path):
    code, printed, errors = bbt(*optimize, "--out", tmp_path / "run", *options)
    assert (code, printed) == (2, "") and message in errors
    assert not (tmp_path / "run").exists()


def test_a_service_is_probed_planned_searched_and_used(bbt, serve, write, tmp_path):
    server, data, out = serve(), write("rows.csv", make_rows(150)), tmp_path / "run"
    model = ["--model", "openai:scripted", "--base-url", server.url]
    command = ["optimize", data, *model, "--out", out, "--max-cost", "0.05", "--price", "1,2"]
    plan = bbt(*command, "--dry-run")[1]
    assert f"{server.url} (openai:scripted) will see your rows" in plan and "verbatim" in plan
    assert "smallest gain" in plan and "$0.0" in plan and not server.bodies

    code, printed, notices = bbt(*command, "--json")
    usage = json.loads(printed)["usage"]
    assert code == 0 and "will see your rows" in notices
    assert usage["queries"] == len(server.answered) and 0 < usage["cost_usd"] <= 0.05

    assert "150 rows would go to" in bbt("predict", out, data, "--dry-run")[1]
    assert bbt("evaluate", out, data, "--max-queries", 149)[0] == 2
    assert usage["queries"] == len(server.answered)
    assert len(bbt("predict", out, data)[1].splitlines()) == 150
    assert "top 5 log-probabilities" in bbt("probe", *model)[1]
    assert json.loads(bbt("probe", *model, "--json")[1])["scoring"] == "logprobs"


def logged(out):
    """The size of the journal's log. A running process holds the database itself locked."""
    with suppress(FileNotFoundError):
        return (out / "journal.sqlite-wal").stat().st_size
    return 0


def test_a_killed_process_resumes_to_the_same_prompt(bbt, optimize, tmp_path):
    command = [*optimize, "--method", "soft,bbtv2", "--max-queries", "6000", "--shots", "4"]
    out = tmp_path / "killed"
    for stop, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        after = logged(out) + 300_000
        with subprocess.Popen([*BBT, *command, "--out", out], stderr=subprocess.DEVNULL) as process:
            while logged(out) < after and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(stop)
        assert process.returncode == code
    whole, resumed = (
        json.loads(bbt(*command, "--out", folder, "--json")[1])
        for folder in (tmp_path / "whole", out)
    )
    assert (out / "prompt.json").read_text() == (tmp_path / "whole" / "prompt.json").read_text()
    assert resumed["usage"] == whole["usage"]


def test_a_prediction_loads_no_scipy():
    code = "import sys, bbt.runs.predictor; assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_core_loads_no_torch():
    code = "import sys, bbt, bbt.cli.app; bbt.optimize, bbt.load; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
