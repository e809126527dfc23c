"""Which methods a run may chain, given its options and what its models can do."""

from bbt.errors import InputError
from bbt.methods import make_method
from bbt.runs.models import Models
from bbt.runs.options import Options
from bbt.service.protocol import Capability

Chain = tuple[str, ...]


def check_methods(options: Options) -> None:
    """Refuse unknown methods and settings before a model is loaded."""
    named = () if options.method in (("auto",), ("none",)) else options.method
    for name in (*named, *options.settings):
        make_method(name, options.settings)


def may_propose(options: Options) -> bool:
    if options.method in (("auto",), ("none",)):
        return options.method == ("auto",)
    return any(make_method(name, options.settings).needs_proposer for name in options.method)


def allowed_chains(options: Options, models: Models) -> list[Chain]:
    """Best first. The plan takes the first that the caps can pay for."""
    facts = models.model.facts
    probabilities = facts.gives_probabilities and options.scoring != "text"
    if not probabilities and (options.scoring == "logprobs" or options.metric == "log_loss"):
        asked = "--scoring logprobs" if options.scoring == "logprobs" else "--metric log_loss"
        cause = f"{facts.name} gives none" if options.scoring != "text" else "text has none"
        raise InputError(f"{asked} needs log-probabilities, and {cause}.")
    offered = set(facts.capabilities) - (set() if probabilities else {Capability.CHOSEN_TOKENS})
    if options.method == ("auto",):
        return _automatic(options, models, offered, probabilities=probabilities)
    chain = () if options.method == ("none",) else options.method
    for name in chain:
        method = make_method(name, options.settings)
        if lacking := method.needs - offered:
            source = "--scoring text" if lacking <= set(facts.capabilities) else facts.name
            raise InputError(
                f"The method {name} needs {' and '.join(sorted(lacking))}, which {source} does "
                "not offer."
            )
        if method.needs_proposer and not models.writer:
            raise InputError(
                f"The method {name} needs a model that writes text, and {facts.name} cannot. "
                "Name one with --proposer."
            )
    return [chain]


def _automatic(
    options: Options, models: Models, offered: set[Capability], *, probabilities: bool
) -> list[Chain]:
    if make_method("soft", options.settings).needs <= offered:
        return [("ape", "soft")] * bool(models.proposer) + [("soft",), ("calibrate",)]
    # Calibration goes first, so that candidates are raced as they will be used.
    first: Chain = ("calibrate",) if probabilities else ()
    searches: list[Chain] = [("ape", "demos"), ("ape",)] if models.writer else [("demos",)]
    # A service may yet turn out to give text alone, and the least budget must hold then too.
    facts = models.model.facts
    doubtful = Capability.TOP_TOKENS in offered and facts.endpoint and facts.findings is None
    return [first + search for search in searches] + [first] * (probabilities and not doubtful)
