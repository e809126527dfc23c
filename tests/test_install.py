"""bbt installed away from its checkout. These build environments, so `make installs` runs them."""

import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from fakes import make_rows

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.install


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_without_torch_and_then_with_the_local_extra(
    source, serve, write, tiny_folder, tmp_path
):
    location = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT],
            check=True,
        )
        location = next(tmp_path.glob("*.whl")).as_uri()
    venv.create(tmp_path / "env")
    data, program = write("rows.csv", make_rows(90)), tmp_path / "env/bin/bbt"

    def install(requirement):
        pip = [sys.executable, "-m", "pip", "--python", program.with_name("python"), "install"]
        options = ["-q", "--no-compile", "-c", ROOT / "constraints.txt"]
        subprocess.run([*pip, *options, requirement], check=True)

    def bbt(*words):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(
            [program, *words], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    def main_job(out, *model):
        done = bbt("optimize", data, *model, "--out", out, "--max-queries", "300", "--json")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["status"] == "complete"
        assert (tmp_path / out / "report.html").exists()
        assert len(bbt("predict", out, data).stdout.splitlines()) == 90
        assert not bbt("export", out, "--format", "python", "--out", f"{out}.py").returncode

    install(location)
    assert not [*(tmp_path / "env").glob("lib/*/site-packages/torch")]
    main_job("hosted", "--model", "openai:m", "--base-url", serve().url)
    for words, extra in ((("serve", "m"), "serve"), (("probe", "--model", "hf:m"), "local")):
        refused = bbt(*words)
        named = re.search(rf"pip install '(bbt\[{extra}\] @ \S+)'", refused.stderr)
        assert refused.returncode == 2 and named
    install(named[1])
    main_job("local", "--model", f"hf:{tiny_folder}")
