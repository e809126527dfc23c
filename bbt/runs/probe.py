"""`probe`: what a model can really do."""

from typing import Any

from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Template
from bbt.prompts.verbalizer import Verbalizer
from bbt.report.result import Bill, Probed, scoring_of
from bbt.runs.models import Models, connect, open_model
from bbt.runs.options import Access, read_options
from bbt.scoring.requests import scoring
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend

# A run probes with the user's own prompt and rows. Without a run, these stand in for them.
_PROMPT = Prompt(
    Template("{text}\nAnswer: {answer}"),
    Verbalizer(labels=("yes", "no"), words=(("yes",), ("no",)), any_case=True),
    "Answer the question with yes or no.",
)
_ROWS = [{"text": text} for text in ("Is ice cold?", "Can a fish walk?", "Is a tomato a fruit?")]


def probe(model: str | Backend, **options: Any) -> Probed:
    """Try a service with a few short requests. A model in this process is only loaded."""
    access = read_options(Access, options)
    models = Models(open_model(model, access))
    ledger = Ledger(access.caps(models.priced(access)))
    connect(models.model)
    sample = scoring(_PROMPT, _PROMPT.render(_ROWS))
    facts = models.probed({"model": sample}, ledger, access.throttle()).model.facts
    return Probed(
        model=facts.name,
        endpoint=facts.endpoint,
        revision=facts.revision,
        engine=facts.engine,
        scoring=scoring_of(facts, _PROMPT),
        capabilities=facts.capabilities,
        findings=facts.findings or {},
        price=ledger.caps.prices["model"],
        usage=Bill.of(ledger.spent, ledger.caps),
    )
