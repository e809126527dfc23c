"""`report.html`: one file, with no script and nothing to fetch."""

import os
from itertools import accumulate
from pathlib import Path

from bbt.data.cells import cell_text
from bbt.errors import InputError
from bbt.report import charts, wording
from bbt.report.evidence import EVIDENCE_FILE, Evidence
from bbt.report.result import RESULT_FILE, Result
from bbt.storage import read_document, write_whole

REPORT_FILE = "report.html"
# A larger matrix cannot be read, so its commonest confusions are listed instead.
_MATRIX_LABELS, _LISTED_CONFUSIONS = 16, 15


def write_report(run: str | os.PathLike[str]) -> Path:
    """Write a finished run's `report.html` again, from its files alone. Returns its path."""
    folder = Path(run)
    if not (folder / RESULT_FILE).exists():
        raise InputError(
            f"{folder} holds no {RESULT_FILE}. If its run was stopped, repeat the optimize command "
            "to finish it."
        )
    result = read_document(folder / RESULT_FILE, Result)
    try:
        return write_page(folder, result, read_document(folder / EVIDENCE_FILE, Evidence))
    except OSError as error:
        raise InputError(f"Cannot write {folder / REPORT_FILE}: {error.strerror}.") from error


def write_page(folder: Path, result: Result, evidence: Evidence) -> Path:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("bbt.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"brief": charts.brief, "text": cell_text}
    errors = [entry for entry in evidence.confusion if entry[0] != entry[1]]
    page = pages.get_template("page.html").render(
        result=result,
        evidence=evidence,
        wording=wording,
        Axis=charts.Axis,
        # Only the folder's name, since the page may be passed on.
        name=folder.resolve().name,
        steps=_steps(result),
        labels=[*map(cell_text, result.labels)] * (len(result.labels) <= _MATRIX_LABELS),
        cells={(right, given): rows for right, given, rows in evidence.confusion},
        confusions=errors[:_LISTED_CONFUSIONS],
    )
    write_whole(folder / REPORT_FILE, page.encode(errors="replace"))
    return folder / REPORT_FILE


def _steps(result: Result) -> list[tuple[str, int, float]]:
    """The mark, the tokens so far and the score: at the start, and after each paid stage."""
    costs = accumulate(
        stage.usage.input_tokens + stage.usage.output_tokens for stage in result.stages
    )
    steps = [
        (str(number), tokens, stage.score)
        for number, (stage, tokens) in enumerate(zip(result.stages, costs, strict=True), 1)
        if stage.score is not None and stage.usage.queries
    ]
    start = result.stages[0].start_score if result.stages else None
    return steps if start is None else [("0", 0, start), *steps]
