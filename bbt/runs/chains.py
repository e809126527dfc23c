"""Which methods a run may chain, given its options and what its models can do."""

from bbt.errors import InputError
from bbt.methods import make_method
from bbt.methods.race import RACE_ROWS
from bbt.runs.models import Models
from bbt.runs.options import Options
from bbt.service.protocol import Capability

Chain = tuple[str, ...]


def check_methods(options: Options) -> None:
    """Refuse unknown methods and settings before a model is loaded."""
    named = () if options.method in (("auto",), ("none",)) else options.method
    for name in (*named, *options.settings):
        make_method(name, options.settings)
    if "ensemble" in named[:-1]:
        raise InputError("ensemble must end a chain, since a later method would undo it.")


def may_propose(options: Options) -> bool:
    if options.method in (("auto",), ("none",)):
        return options.method == ("auto",)
    methods = (make_method(name, options.settings) for name in options.method)
    return any(method.needs_proposer or method.uses_proposer for method in methods)


def allowed_chains(options: Options, models: Models, rows: int) -> list[Chain]:
    """Best first, given how many rows a search may use."""
    facts = models.model.facts
    probabilities = facts.gives_probabilities and options.scoring != "text"
    if not probabilities and (options.scoring == "logprobs" or options.metric == "log_loss"):
        asked = "--scoring logprobs" if options.scoring == "logprobs" else "--metric log_loss"
        cause = f"{facts.name} gives none" if options.scoring != "text" else "text has none"
        raise InputError(f"{asked} needs log-probabilities, and {cause}.")
    offered = set(facts.capabilities) - (set() if probabilities else {Capability.CHOSEN_TOKENS})
    if options.method == ("auto",):
        return _automatic(options, models, offered, rows, probabilities=probabilities)
    chain = () if options.method == ("none",) else options.method
    for name in chain:
        method = make_method(name, options.settings)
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
    return [chain]


def _automatic(
    options: Options, models: Models, offered: set[Capability], rows: int, *, probabilities: bool
) -> list[Chain]:
    """Every stage that suits the model, then without the one that a small budget misses least."""
    follows = Capability.MASK_FILLING not in offered or Capability.GENERATION in offered
    suits = {
        # The reading goes first, so that candidates are raced as they will be used.
        "verbalizer": probabilities,
        "templates": Capability.LABEL_PROBABILITIES not in offered,
        "ape": bool(models.writer),
        "demos": follows,
        "ensemble": options.scoring != "text",
        "soft": make_method("soft", options.settings).needs <= offered,
    }
    names = [name for name, suited in suits.items() if suited]
    chains = []
    for dropped in ("soft", "ensemble", "templates", "demos", "ape", ""):
        searches = [name for name in names if name not in ("verbalizer", "ensemble", "soft")]
        last = [name for name in names if name in ("ensemble", "soft")]
        # A race sees only some rows, and its winner can then learn from the rest.
        again = bool(searches) and (rows > RACE_ROWS or "ensemble" not in last)
        reading = ["verbalizer"] * probabilities
        chains.append((*reading, *searches, *reading * again, *last))
        names = [name for name in names if name != dropped]
    # A service may yet turn out to give text alone, and the least budget must hold then too.
    facts = models.model.facts
    listed_only = Capability.TOP_TOKENS in offered and Capability.CHOSEN_TOKENS not in offered
    if listed_only and facts.endpoint and facts.findings is None:
        chains = [chain for chain in chains if set(chain) != {"verbalizer"}]
    elif probabilities:
        chains.append(("calibrate",))
    return [chain for chain in dict.fromkeys(chains) if chain]
