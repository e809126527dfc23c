"""`messages`: the exact request as JSON, and the rule for reading its answer."""

import re
from typing import Any

from bbt.export.target import Target
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import literal
from bbt.scoring.requests import requests_for
from bbt.service.protocol import Facts, ScoreRequest
from bbt.storage import FORMAT_VERSION

_HOLD_TEXT = ("messages", "prompt", "suffix", "input")
# Half a character, which no saved prompt can hold.
_MARK = re.compile("\ud800(\\d+)\ud800")
_FILLING = (
    "In the request's {}, a column's name in braces stands for the row's text, without the space "
    "around it. Doubled braces are one brace."
)
_FROM_TEXT = (
    "The label is the one whose word the reply gives, as a whole word and in any case. If the "
    'reply names several, take the one that opens it or follows "answer:", and none after "not".'
)
_LABELS = "A label's score is the logarithm of the sum of its words' probabilities."
_CALIBRATED = "Multiply each score by `scale`, and add the label's `bias`."
_CHOICE = "The probabilities are the softmax of these. The label is the likeliest"
_TEXT = (
    "Drop any <think> block, the space that opens the reply, and a repeat of `repeated`. The "
    "answer is what comes before the first of `stops`, without the space around it or a "
    "final `closing`."
)


def messages_document(prompt: Prompt, target: Target, facts: Facts) -> dict[str, Any]:
    columns = prompt.columns
    marked = {name: f"\ud800{i}\ud800" for i, name in enumerate(columns)}
    (request,) = requests_for(prompt, [marked], facts)

    def with_gaps(value: Any) -> Any:
        if isinstance(value, str):
            return _MARK.sub(lambda found: f"{{{columns[int(found[1])]}}}", literal(value))
        if isinstance(value, dict):
            return {name: with_gaps(inner) for name, inner in value.items()}
        return [*map(with_gaps, value)] if isinstance(value, list) else value

    sent = target.sent(request)
    holders = [name for name in _HOLD_TEXT if name in sent]
    if isinstance(request, ScoreRequest):
        reading = _label_reading(prompt, target, request)
    else:
        (text,), parser = request.texts, prompt.parser
        repeated, closing = parser.repeated(text), text.after[0].strip()
        reading = {"rule": _TEXT, "repeated": repeated, "stops": request.stops, "closing": closing}
    return {
        "format_version": FORMAT_VERSION,
        "columns": columns,
        "filling": _FILLING.format(" and ".join(f"`{name}`" for name in holders)),
        "request": sent | {name: with_gaps(sent[name]) for name in holders},
        "reading": reading,
    }


def _label_reading(prompt: Prompt, target: Target, request: ScoreRequest) -> dict[str, Any]:
    verbalizer = prompt.verbalizer
    labels: list[dict[str, Any]] = [
        {"label": label, "words": words}
        for label, words in zip(verbalizer.labels, verbalizer.words, strict=True)
    ]
    if not (scoring := target.scoring_rule(request)):
        return {"rule": _FROM_TEXT, "labels": labels}
    calibration, tilt = verbalizer.calibration, verbalizer.tilt
    for name, values in (("bias", calibration.bias if calibration else ()), ("tilt", tilt or ())):
        for label, value in zip(labels, values, strict=False):
            label[name] = value
    choice = _CHOICE + (", once its `tilt` is added to its logarithm." if tilt else ".")
    rule = " ".join([scoring, _LABELS, *[_CALIBRATED] * bool(calibration), choice])
    return {"rule": rule, **({"scale": calibration.scale} if calibration else {}), "labels": labels}
