"""What each export format can hold of a prompt."""

from collections.abc import Set
from enum import StrEnum
from typing import Literal

from bbt.prompts.ensemble import Answerer, Ensemble
from bbt.prompts.filters import split_filters
from bbt.prompts.prompt import Prompt
from bbt.prompts.tagger import Tagger

Format = Literal["messages", "python", "peft"]


class Feature(StrEnum):
    CALIBRATION = "a calibration"
    READOUT = "a readout"
    ENSEMBLE = "several members"
    NEAREST = "demonstrations that vary with the row"
    FILTERS = "filters in its template"
    REASONING = "a step of reasoning"
    REWRITER = "a rewriter of the row"
    SPANS = "a query for each span"
    SOFT = "soft vectors"
    INNER_SOFT = "soft vectors in later layers, in the template or after a start token"


Features = Set[Feature]
HOLDS: dict[Format, Features] = {
    "messages": {Feature.CALIBRATION},
    "python": set(Feature),
    "peft": {Feature.SOFT},
}


def features_of(answerer: Answerer) -> set[Feature]:
    found = {feature for member in answerer.members for feature in _features(member)}
    whole = {Feature.ENSEMBLE: Ensemble, Feature.SPANS: Tagger}
    return found | {feature for feature, kind in whole.items() if isinstance(answerer, kind)}


def misfit(name: Format, features: Features) -> str:
    """Why the format cannot hold such a prompt, or nothing if it can."""
    if extra := sorted(features - HOLDS[name]):
        return f"it has {' and '.join(extra)}"
    return "it has no soft vectors" if name == "peft" and Feature.SOFT not in features else ""


def _features(prompt: Prompt) -> set[Feature]:
    soft = prompt.soft
    has = {
        Feature.CALIBRATION: prompt.is_calibrated,
        Feature.READOUT: not prompt.writes and prompt.verbalizer.readout,
        Feature.NEAREST: prompt.demos and prompt.demos.order != "given",
        Feature.FILTERS: any(split_filters(name)[1] for name in prompt.template.parts[1::2]),
        Feature.REASONING: prompt.reasoning,
        Feature.REWRITER: prompt.rewriter,
        Feature.SOFT: soft,
        Feature.INNER_SOFT: soft
        and (len(soft.offsets) > 1 or not soft.placement.is_prefix or soft.placement.after),
    }
    return {feature for feature, present in has.items() if present}
