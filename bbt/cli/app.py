"""The commands and their options."""

import io
import json
import os
import sys
import tomllib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bbt
from bbt.cli import display

if TYPE_CHECKING:
    from bbt.runs.options import Access

app = typer.Typer(
    help="Optimize prompts for language models that can only be queried.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A .csv, .tsv, .json, .jsonl, .xlsx or .parquet file."),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A folder that optimize wrote.")]
Model = Annotated[
    str,
    _option("SCHEME:NAME", "The scheme is hf, openai, decisions, bbt, vllm or sglang.", "--model"),
]
OtherModel = Annotated[str | None, _option("SCHEME:NAME", "Default: the run's model.", "--model")]
LabelColumn = Annotated[
    str | None, _option("COLUMN", "The answer column. Default: label, else output.")
]
Metric = Annotated[
    str | None,
    _option(
        "NAME",
        "For labels: accuracy, macro_f1, mcc, log_loss. For text: exact_match, contains, token_f1, "
        "number_match, bleu, rouge_l, span_f1, judge, or your own as FILE.py:FUNCTION.",
    ),
]
Judge = Annotated[str | None, _option("SCHEME:NAME", "Marks free-text answers right or wrong.")]
OtherUrl = Annotated[str | None, _option("URL", "That model's address.")]
OtherKey = Annotated[str | None, _option("VARIABLE", "Holds that model's key.")]
Device = Annotated[str | None, _option("NAME", "For hf: models. Default: CUDA, MPS, else cpu.")]
Dtype = Annotated[str | None, _option("NAME", "For hf: models. auto, float32, bfloat16, float16.")]
BaseUrl = Annotated[str | None, _option("URL", "A service's address, as in http://HOST:8080/v1.")]
KeyEnv = Annotated[str | None, _option("VARIABLE", "Holds the key. Default: OPENAI_API_KEY.")]
MaxQueries = Annotated[int | None, _option("N", "A cap on queries.")]
MaxTokens = Annotated[int | None, _option("N", "A cap on input and output tokens.")]
MaxCost = Annotated[float | None, _option("USD", "A cap on dollars.")]
Price = Annotated[str | None, _option("IN,OUT", "Dollars a million tokens. Default: as listed.")]
Concurrency = Annotated[int | None, _option("N", "The most requests in flight. Default: 16.")]
MaxWait = Annotated[
    float | None, _option("SECONDS", "How long to sit out an outage. Default: 300.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and its cost, and stop.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@app.command()
def optimize(
    context: typer.Context,
    data: Data,
    model: Model,
    out: Annotated[Path, _option("RUN", "The run folder. The same command resumes it.")],
    label: LabelColumn = None,
    task: Annotated[
        str | None, _option("KIND", "classify or generate. Default: by the column.")
    ] = None,
    template: Annotated[str | None, _option("TEXT", 'As in "{text} It was {answer}."')] = None,
    instruction: Annotated[str | None, _option("TEXT", "Your present prompt.")] = None,
    label_words: Annotated[
        str | None, _option("JSON", '{"negative": ["bad"], ...}. Default: the label names.')
    ] = None,
    method: Annotated[
        str | None,
        _option(
            "NAMES",
            "auto, none, or a chain of calibrate, verbalizer, templates, ape, reflect, demos, "
            "reason, ensemble, soft, bbt, bbtv2, ptuning, mine, paraphrase, triggers, knowledge, "
            "keywords, rewrite, transfer, pretrain, share, synthesize, compose, spans.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None, _option("METHOD.KEY=VALUE", "A method's setting.", "--set")
    ] = None,
    config: Annotated[Path | None, _option("FILE.toml", "Settings, a table a method.")] = None,
    proposer: Annotated[
        str | None, _option("SCHEME:NAME", "Writes the candidates. Default: the model.")
    ] = None,
    proposer_base_url: OtherUrl = None,
    proposer_api_key_env: OtherKey = None,
    proposer_price: Price = None,
    metric: Metric = None,
    judge: Judge = None,
    rubric: Annotated[str | None, _option("TEXT", "Tells the judge when a reply is right.")] = None,
    judge_base_url: OtherUrl = None,
    judge_api_key_env: OtherKey = None,
    judge_price: Price = None,
    max_output_tokens: Annotated[
        int | None, _option("N", "Of a free-text reply. Default: by the longest answer.")
    ] = None,
    scoring: Annotated[str | None, _option("MODE", "auto, logprobs or text.")] = None,
    export_as: Annotated[
        str | None, _option("FORMAT", "Search only what messages, python or peft can hold.")
    ] = None,
    shots: Annotated[
        int | None, _option("K", "Use K rows a class for training and K for selection.")
    ] = None,
    holdout: Annotated[
        str | None, _option("FRACTION|FILE", "Rows for the verdict alone. Default: up to a third.")
    ] = None,
    group_by: Annotated[str | None, _option("COLUMN", "Keep related rows on one side.")] = None,
    max_queries: Annotated[int | None, _option("N", "Default: 10000, if no cap is given.")] = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    price: Price = None,
    base_url: BaseUrl = None,
    api_key_env: KeyEnv = None,
    concurrency: Concurrency = None,
    max_wait: MaxWait = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Annotated[int | None, _option("N", "Default: 0.")] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Search for a better prompt, and test it on held-out rows."""
    from bbt.runs.options import Options

    options = _given(context, Options) | {"proposer": proposer, "judge": judge}
    options["settings"] = _settings(config, assignments or [])
    if label_words is not None:
        options["label_words"] = _parse_json(label_words)
    if dry_run:
        preview = bbt.dry_run(data, model=model, out=out, **options)
        print(preview.model_dump_json() if as_json else display.describe_plan(preview))
        return
    with display.Bar("queries") as bar:
        result = bbt.optimize(
            data,
            model=model,
            out=out,
            on_plan=lambda preview: display.say(display.describe_plan(preview)),
            on_progress=lambda progress: bar.show(progress.stage, progress.queries, progress.total),
            **options,
        )
    print(result.model_dump_json() if as_json else display.describe_result(result, out))


@app.command()
def predict(
    context: typer.Context,
    run: Run,
    data: Data,
    out: Annotated[
        Path | None, _option("FILE", "A new .csv or .tsv, with your columns too, or a .jsonl.")
    ] = None,
    model: OtherModel = None,
    max_queries: MaxQueries = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    price: Price = None,
    base_url: BaseUrl = None,
    api_key_env: KeyEnv = None,
    concurrency: Concurrency = None,
    max_wait: MaxWait = None,
    device: Device = None,
    dtype: Dtype = None,
    dry_run: DryRun = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print --dry-run's plan as JSON.")
    ] = False,
) -> None:
    """Answer rows: one JSON line a row, in input order. The same command resumes."""
    predictor = bbt.load(run, model=model, **_given(context))
    if dry_run:
        _show_estimate(predictor.dry_run(data), as_json)
        return
    # On a terminal the lines themselves show progress, and a bar would be drawn through them.
    with display.Bar("rows", hidden=sys.stdout.isatty() and not out) as bar:
        on_rows = partial(bar.show, "predict")
        if out:
            predictor.predict_file(data, out, on_rows)
            return
        for prediction in predictor.stream(data, on_rows, resume=True):
            print(json.dumps(prediction), flush=True)


@app.command()
def evaluate(
    context: typer.Context,
    run: Run,
    data: Data,
    label: LabelColumn = None,
    metric: Metric = None,
    judge: Judge = None,
    judge_base_url: OtherUrl = None,
    judge_api_key_env: OtherKey = None,
    judge_price: Price = None,
    model: OtherModel = None,
    max_queries: MaxQueries = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    price: Price = None,
    base_url: BaseUrl = None,
    api_key_env: KeyEnv = None,
    concurrency: Concurrency = None,
    max_wait: MaxWait = None,
    device: Device = None,
    dtype: Dtype = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Score a run's prompt on rows whose answers are known."""
    predictor = bbt.load(run, model=model, judge=judge, **_given(context))
    if dry_run:
        estimate = predictor.dry_run(data, metric=metric or predictor.metric, label=label)
        _show_estimate(estimate, as_json)
        return
    with display.Bar("rows") as bar:
        result = predictor.evaluate(
            data, metric=metric, label=label, on_rows=partial(bar.show, "evaluate"), resume=True
        )
    summary = f"{result['metric']} {result['score']:.3f} on {result['rows']:,} rows"
    print(json.dumps(result) if as_json else summary)


@app.command()
def export(
    run: Run,
    name: Annotated[str, _option("NAME", "messages, python or peft.", "--format")],
    out: Annotated[Path, _option("PATH", "A new file, or for peft a folder.")],
    model: Annotated[
        str | None, _option("hf:NAME", "Where the weights are. Default: the run's.", "--model")
    ] = None,
) -> None:
    """Write a run's prompt in a form that works without bbt."""
    bbt.export_prompt(run, format=name, out=out, model=model)
    display.say(f"Wrote {out}")


@app.command()
def report(run: Run) -> None:
    """Write a run's report.html again, and print its path."""
    print(bbt.write_report(run))


@app.command()
def probe(
    context: typer.Context,
    model: Model,
    base_url: BaseUrl = None,
    api_key_env: KeyEnv = None,
    max_wait: MaxWait = None,
    device: Device = None,
    dtype: Dtype = None,
    as_json: Json = False,
) -> None:
    """Find out what a model can really do, with a few short requests."""
    found = bbt.probe(model, **_given(context))
    print(found.model_dump_json() if as_json else display.describe_probe(found))


@app.command()
def serve(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="HF_MODEL", help="A name on the hub, or a folder.")
    ],
    port: Annotated[int | None, _option("N", "Default: 8000. 0 picks a free one.")] = None,
    host: Annotated[
        str | None, _option("ADDRESS", "Default: 127.0.0.1. Others need a key.")
    ] = None,
    api_key_env: Annotated[str | None, _option("VARIABLE", "Holds the key to ask for.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    max_logprobs: Annotated[
        int | None,
        _option("K", "Mimic a hosted API: K logprobs, and no chosen tokens or soft input."),
    ] = None,
    no_prefill: Annotated[
        bool, typer.Option("--no-prefill", help="Continue no begun reply.")
    ] = False,
    replicas: Annotated[int | None, _option("N", "Run on Ray Serve, one replica a GPU.")] = None,
    ray_address: Annotated[str | None, _option("ADDRESS", "Default: a local cluster.")] = None,
    cache_mib: Annotated[int | None, _option("N", "For prefixes. Default: 1024.")] = None,
    max_body_mib: Annotated[int | None, _option("N", "Of a request. Default: 16.")] = None,
    max_rows: Annotated[int | None, _option("N", "Of a request. Default: 1024.")] = None,
    max_request_tokens: Annotated[int | None, _option("N", "Default: 1000000.")] = None,
    max_queue: Annotated[int | None, _option("N", "Requests at once. Default: 256.")] = None,
) -> None:
    """Serve a model as a black box, to bbt and to OpenAI's clients."""
    bbt.serve(**{name: value for name, value in context.params.items() if value is not None})


def _given(context: typer.Context, schema: "type[Access] | None" = None) -> dict[str, Any]:
    """The command's options that are set and that the library takes under the same name."""
    from bbt.runs.options import Access

    names = (schema or Access).model_fields
    return {k: value for k, value in context.params.items() if k in names and value is not None}


def _show_estimate(estimate: "bbt.Estimate", as_json: bool) -> None:
    print(estimate.model_dump_json() if as_json else display.describe_estimate(estimate))


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise bbt.InputError(
            f"--label-words is not JSON ({error}). Write it as "
            """'{"negative": ["bad"], "positive": ["great"]}'."""
        ) from error


def _settings(config: Path | None, assignments: list[str]) -> dict[str, Any]:
    try:
        settings = tomllib.loads(config.read_text("utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise bbt.InputError(f"Cannot read --config {config}: {error}") from error
    if loose := [name for name, table in settings.items() if not isinstance(table, dict)]:
        raise bbt.InputError(f"In {config}, put {loose[0]!r} under a method's table, like [soft].")
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        method, dot, key = name.partition(".")
        if not (equals and dot):
            raise bbt.InputError(f"--set {assignment} is not of the form METHOD.KEY=VALUE.")
        settings.setdefault(method, {})[key] = value
    return settings


def main() -> None:
    """Exit 2 for bad input and 3 for a failure that resumes. Typer gives 130 for Ctrl-C."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A paid result must not be lost to a terminal that cannot show one of its characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    display.show_logs()
    try:
        app()
    except bbt.BbtError as error:
        display.say(f"Error: {error}")
        sys.exit(2 if isinstance(error, bbt.InputError) else 3)
