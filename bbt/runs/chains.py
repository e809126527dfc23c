"""Which methods a run may chain, given its options and what its models can do."""

from collections.abc import Iterable, Iterator, Sequence

from bbt.errors import InputError
from bbt.export.target import formats_of
from bbt.methods.base import Method
from bbt.methods.race import RACE_ROWS
from bbt.prompts.formats import Feature, features_of, misfit
from bbt.runs.models import Models, check_answers
from bbt.runs.options import Options
from bbt.runs.task import Task
from bbt.scoring.text_metrics import TextMetric
from bbt.service.protocol import Capability, Facts

Chain = tuple[str, ...]
_SCORES = {Capability.CHOSEN_TOKENS, Capability.LIKELIHOOD}


def features_after(task: Task, methods: Iterable[Method]) -> set[Feature]:
    """All that the winner of these stages can have."""
    made = {feature for method in methods for feature in method.makes}
    unread = {Feature.CALIBRATION} if task.writes else set()
    return (features_of(task.baseline) | made) - unread


def _check_format(task: Task, options: Options, models: Models, methods: Iterable[Method]) -> None:
    if not (name := options.export_as):
        return
    if name not in formats_of(models.model):
        raise InputError(f"A prompt for {models.model.facts.name} cannot be exported as {name}.")
    if cause := misfit(name, features_after(task, methods)):
        raise InputError(
            f"--export-as {name} cannot hold what this --method and --template can give: {cause}."
        )


def verdict_queries(task: Task, methods: Iterable[Method]) -> int:
    """The most for one held-out row: the baseline's, the winner's, and a judge's for both."""
    width = max((method.queries_a_row for method in methods), default=0)
    return 1 + width + (task.metric_name == "judge") * (1 + bool(width))


def uses_likelihood(task: Task, options: Options, facts: Facts) -> bool:
    return task.writes and options.scoring != "text" and Capability.LIKELIHOOD in facts.capabilities


def may_propose(task: Task, options: Options) -> bool:
    named = (task.methods[name] for name in options.method if name in task.methods)
    return options.method == ("auto",) or any(m.needs_proposer or m.uses_proposer for m in named)


def allowed_chains(task: Task, options: Options, models: Models) -> list[Chain]:
    """Best first."""
    facts, methods = models.model.facts, task.methods
    check_answers(facts, task.baseline)
    probabilities = facts.gives_probabilities and options.scoring != "text"
    probabilities = uses_likelihood(task, options, facts) if task.writes else probabilities
    if not probabilities and (options.scoring == "logprobs" or task.metric_name == "log_loss"):
        asked = "--scoring logprobs" if options.scoring == "logprobs" else "--metric log_loss"
        cause = f"{facts.name} gives none" if options.scoring != "text" else "text has none"
        raise InputError(
            f"{asked} needs log-probabilities, and {cause}{' for free text' * task.writes}."
        )
    offered = set(facts.capabilities) - (set() if probabilities else _SCORES)
    # An adapter holds the vectors and nothing else.
    named = (
        ("soft",) if (options.method, options.export_as) == (("auto",), "peft") else options.method
    )
    if named == ("auto",):
        _check_format(task, options, models, ())
        suited = {
            name
            for name, method in methods.items()
            if method.needs <= offered and method.makes <= options.holds
            if method.is_ready and (models.writer or not method.needs_proposer)
        }
        tags = task.writes and task.baseline.parser.entities
        if tags and "spans" in suited and Capability.GENERATION not in offered:
            return [("spans",)]
        if isinstance(task.metric, TextMetric):
            suited -= {"soft"} if task.metric.lenient else set()
            # Other words have paid only for a sentence with a gap, on a model that fills it.
            cloze = Capability.GENERATION not in offered and (options.template or "mine" in suited)
            return _for_text(suited - (set() if cloze else {"paraphrase"}), offered)
        return _for_labels(task, options, facts, suited, probabilities=probabilities)
    chain = () if named == ("none",) else named
    for name in chain:
        if not (method := methods.get(name)):
            own, other = ("free text", "labels") if task.writes else ("labels", "free text")
            raise InputError(
                f"The method {name} is for {other}. For {own}, choose from {', '.join(methods)}."
            )
        if lacking := method.needs - offered:
            source = "--scoring text" if lacking <= set(facts.capabilities) else facts.name
            raise InputError(
                f"The method {name} needs {' and '.join(sorted(lacking))}, which {source} does "
                "not offer."
            )
        if method.needs_probabilities and not probabilities:
            source = "--scoring text" if facts.gives_probabilities else facts.name
            raise InputError(f"The method {name} needs log-probabilities, and {source} gives none.")
        if method.needs_proposer and not models.writer:
            raise InputError(
                f"The method {name} needs a model that writes text, and {facts.name} cannot. "
                "Name one with --proposer."
            )
    _check_format(task, options, models, map(methods.__getitem__, chain))
    return [chain]


def _for_text(suited: set[str], offered: set[Capability]) -> list[Chain]:
    # Demonstrations go first, so that the others are raced on answers of the right form.
    order = ("demos", "templates", "mine", "paraphrase", "ape", "reflect", "soft", "reason")
    # A model that only fills masks has more use for a template.
    last = ("templates", "demos") if Capability.GENERATION in offered else ("demos", "templates")
    dropped = ("soft", "reason", "reflect", last[0], "ape", last[1], "paraphrase", "mine")
    chains = (tuple(names) for names in _shrinking([n for n in order if n in suited], dropped))
    return [chain for chain in dict.fromkeys(chains) if chain]


def _shrinking(names: list[str], dropped: Sequence[str]) -> Iterator[list[str]]:
    """Every stage that suits the model, then without the one that a small budget misses least."""
    for count in range(len(dropped) + 1):
        yield [name for name in names if name not in dropped[:count]]


def _for_labels(
    task: Task, options: Options, facts: Facts, suited: set[str], *, probabilities: bool
) -> list[Chain]:
    offered, rows = facts.capabilities, len(task.split.train + task.split.selection)
    suits = {
        # The reading goes first, so that candidates are raced as they will be used.
        "verbalizer": probabilities,
        "templates": Capability.LABEL_PROBABILITIES not in offered,
        "ape": True,
        "reflect": True,
        "demos": Capability.MASK_FILLING not in offered or Capability.GENERATION in offered,
        "ensemble": options.scoring != "text",
        "soft": True,
        "reason": True,
    }
    chains, closing = [], ("ensemble", "soft", "reason")
    short, long = ("ensemble", "templates"), ("demos", "ape")
    # Where a template's last words steer a readout, they buy the most for a token.
    reads_out = probabilities and facts.top_tokens and Feature.READOUT in options.holds
    by_tokens = options.max_tokens is not None or options.max_cost is not None
    thrifty = by_tokens and reads_out and facts.begins_replies
    dropped = ("soft", "reason", "reflect", *(long + short if thrifty else short + long))
    for names in _shrinking([name for name in suits if suits[name] and name in suited], dropped):
        searches = [name for name in names if name not in ("verbalizer", *closing)]
        last = [name for name in names if name in closing]
        # A race sees only some rows, and its winner can then learn from the rest.
        again = bool(searches) and (rows > RACE_ROWS or "ensemble" not in last)
        reading = ["verbalizer"] * probabilities
        chains.append((*reading, *searches, *reading * again, *last))
    # A service may yet turn out to give text alone, and the least budget must hold then too.
    chosen = probabilities and Capability.CHOSEN_TOKENS in offered
    listed_only = Capability.TOP_TOKENS in offered and not chosen
    if listed_only and facts.endpoint and facts.findings is None:
        chains = [chain for chain in chains if set(chain) != {"verbalizer"}]
    elif probabilities:
        chains.append(("calibrate",))
    return [chain for chain in dict.fromkeys(chains) if chain]
