"""The README's code and the examples, run as they are printed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bbt
from serving import serve_command

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


def run(command, folder, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | environment | {"PATH": path}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readme(clone, serve):
    """A scripted service stands in for OpenAI. `make` and `pip` are what ran this test."""
    service, said = serve(labels=("account", "billing", "delivery")), ""
    reached = {"OPENAI_BASE_URL": service.url, "OPENAI_API_KEY": "key"}
    for language, code in BLOCKS:
        code = re.sub(r"(?m)^(make|pip) .*\n", "", code)
        if server := re.search(r"(?m)^bbt serve (\S+) --port (\d+) &\n", code):
            with serve_command(server[1]) as (_, url):
                code = code.replace(server[0], "").replace(f"http://127.0.0.1:{server[2]}", url)
                said += run(["bash", "-ec", code], clone)
        else:
            command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            said += run(command, clone, **reached)
    assert said.count("Verdict: ") == sum(code.count("bbt optimize") for _, code in BLOCKS)
    assert "Verdict: better" in said and '{"label": "billing"' in said


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("tune", "'label': 'billing'"),
        ("cross_validate", r"prompt 0\.[89]"),
        ("own_metric", "'output': '.*2031"),
    ],
)
def test_an_example(name, printed, clone):
    assert re.search(printed, run([sys.executable, f"examples/{name}.py"], clone))


def test_the_manual_links_only_to_what_exists():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
                slugs = (
                    re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles
                )
                assert anchor in slugs, (page, anchor)


def test_every_public_name_resolves_and_is_typed():
    assert all(getattr(bbt, name) for name in bbt.__all__)
    assert Path(bbt.__file__).with_name("py.typed").exists()
