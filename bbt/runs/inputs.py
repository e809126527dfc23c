"""What makes a command the same run as an earlier one."""

from pydantic_core import to_jsonable_python

from bbt.runs.folder import METRIC_CODE
from bbt.runs.options import Options
from bbt.runs.task import Task
from bbt.scoring.choice import metric_code
from bbt.service.budget import Role
from bbt.service.protocol import Backend
from bbt.storage import digest


def run_inputs(
    task: Task, options: Options, models: dict[Role, str | Backend | None]
) -> dict[str, str]:
    """Digests, by the name that a user knows each by."""
    baseline = task.baseline
    share = options.holdout if isinstance(options.holdout, float | None) else "file"
    names = {role: m if isinstance(m, str | None) else m.facts.name for role, m in models.items()}
    # Only what the user changed, so that a later version's new methods do not make it another run.
    # A setting that names a file stands for its content.
    settings = {
        name: changed
        for name, given in options.settings.items()
        if name in task.methods and (name in options.method or options.method == ("auto",))
        if (
            changed := task.methods[name].model_dump(
                mode="json", include={*given}, exclude_defaults=True
            )
        )
    }
    return {
        "data": task.fingerprint,
        "prompt": digest(
            baseline.instruction, baseline.template.text, to_jsonable_python(baseline.reader)
        ),
        "methods": digest(options.method, options.export_as),
        "settings": digest(settings, task.writes and options.scoring == "text"),
        "proposer": digest(names["proposer"]),
        "judge": digest(names["judge"], options.rubric),
        "metric": digest(task.metric_name),
        METRIC_CODE: digest(metric_code(task.named_metric)),
        "seed": digest(options.seed),
        "split": digest(options.shots, share),
    }
