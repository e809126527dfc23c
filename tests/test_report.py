"""The report, as a browser shows it."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright

import bbt
from fakes import InstructedBackend, ScriptedBackend, make_rows
from serving import BBT
from writers import WritingBackend, make_items

MARKUP = "<script>document.title='ran'</script><img src=//127.0.0.1:9/a>{{ 7 * 7 }}"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def show():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)

        def show(run):
            """Also checks what must hold of every report."""
            page, asked = browser.new_page(), []
            page.on("request", lambda request: asked.append(request.url))
            page.on("console", lambda message: asked.append(message.text))
            page.goto((run / "report.html").as_uri())
            for width in (340, 1300):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert (len(asked), page.locator("script, img").count()) == (1, 0)
            return page

        yield show
        browser.close()


def test_it_shows_the_run_as_result_json_has_it(show, tmp_path):
    backend = InstructedBackend(lambda text: 0.9 if text.shown else 0.55)
    rows = [
        row | {"text": f"{MARKUP} {row['text']}"} for row in make_rows(300, names=("<b>", "x" * 90))
    ]
    options = {
        "instruction": MARKUP,
        "price": (1, 2),
        "method": "calibrate,demos",
        "max_queries": 1500,
    }
    result = bbt.optimize(rows, model=backend, out=tmp_path, **options)
    page = show(tmp_path)
    assert page.inner_text("h1").startswith("Better. On 100 held-out rows, accuracy went from")
    assert f"{result.difference.low:+.3f} to {result.difference.high:+.3f}" in page.inner_text(
        "#verdict"
    )
    before, after = page.locator("#prompts pre").all_inner_texts()
    assert before.startswith(MARKUP) and after.count("kind") == result.best.demos
    assert page.locator("#stages circle").count() > 0
    assert page.locator("#reliability circle.new").count() > 0
    cells = [*map(int, page.locator(".matrix tbody td").all_inner_texts())]
    assert (sum(cells), cells[0] + cells[3]) == (100, round(100 * result.best.score))
    mended, broken = (
        int(page.inner_text(f"#{name} h3").split()[0]) for name in ("mended", "broken")
    )
    assert mended - broken == round(100 * result.difference.estimate)
    assert page.inner_text("#mended li").startswith(MARKUP)
    page.click("#mended summary")
    assert page.locator("#mended li").last.is_visible()
    assert f"${1000 * result.prediction.cost_usd:,.4f}" in page.inner_text("#cost")
    assert str(tmp_path.parent) not in page.content()


def test_free_text_many_labels_and_no_held_out_rows(show, tmp_path):
    backend = WritingBackend(lambda text: 0.9 if text.shown else 0.3)
    bbt.optimize(
        make_items(90), model=backend, out=tmp_path / "a", method="demos", metric="token_f1"
    )
    page = show(tmp_path / "a")
    assert "Before:" in page.inner_text("#mended") and not page.locator("#confusion").count()
    rows = make_rows(400, [1 / 40] * 40, [f"class_{i}" for i in range(40)])
    bbt.optimize(
        rows, model=ScriptedBackend(), out=tmp_path / "b", method="calibrate", metric="log_loss"
    )
    assert show(tmp_path / "b").locator("#confusion tbody tr").count() == 15
    bbt.optimize(rows, model=ScriptedBackend(), out=tmp_path / "c", method="none", holdout=0)
    assert show(tmp_path / "c").inner_text("h1").startswith("No rows were held out")


def test_the_command_writes_it_again_and_trusts_no_file(show, tmp_path):
    bbt.optimize(make_rows(60), model=ScriptedBackend(), out=tmp_path, method="calibrate")
    first = (tmp_path / "report.html").read_text()
    (tmp_path / "report.html").unlink()
    said = subprocess.run([*BBT, "report", tmp_path], capture_output=True, text=True, check=True)
    assert said.stdout == f"{tmp_path / 'report.html'}\n"
    assert (tmp_path / "report.html").read_text() == first
    result = json.loads((tmp_path / "result.json").read_text()) | {"checksum": None}
    (tmp_path / "result.json").write_text(json.dumps(result | {"model": MARKUP, "metric": MARKUP}))
    bbt.write_report(tmp_path)
    assert MARKUP in show(tmp_path).inner_text("header")
    with pytest.raises(bbt.InputError, match="repeat the optimize command"):
        bbt.write_report(tmp_path / "missing")
