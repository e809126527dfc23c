"""Search methods. A new one is a file here and a line in `METHODS`."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from bbt.errors import InputError, explain
from bbt.methods.ape import Ape
from bbt.methods.base import Method
from bbt.methods.calibrate import Calibrate
from bbt.methods.compose import Compose
from bbt.methods.demos import Demonstrations
from bbt.methods.ensemble import Ensembling
from bbt.methods.keywords import Keywords
from bbt.methods.knowledge import Knowledge
from bbt.methods.mine import Mine
from bbt.methods.papers import Bbt, BbtV2
from bbt.methods.paraphrase import Paraphrase
from bbt.methods.pretrain import Pretrain
from bbt.methods.reason import Reason
from bbt.methods.reflect import Reflect
from bbt.methods.rewrite import Rewrite
from bbt.methods.share import Share
from bbt.methods.soft import PTuning, Soft
from bbt.methods.spans import SpanSearch
from bbt.methods.synthesize import Synthesize
from bbt.methods.templates import Templates
from bbt.methods.transfer import Transfer
from bbt.methods.triggers import Triggers
from bbt.methods.verbalizer import Verbalize

METHODS: dict[str, type[Method]] = {
    "calibrate": Calibrate,
    "verbalizer": Verbalize,
    "templates": Templates,
    "ape": Ape,
    "reflect": Reflect,
    "reason": Reason,
    "demos": Demonstrations,
    "ensemble": Ensembling,
    "bbt": Bbt,
    "bbtv2": BbtV2,
    "soft": Soft,
    "ptuning": PTuning,
    "mine": Mine,
    "paraphrase": Paraphrase,
    "triggers": Triggers,
    "knowledge": Knowledge,
    "keywords": Keywords,
    "rewrite": Rewrite,
    "transfer": Transfer,
    "pretrain": Pretrain,
    "share": Share,
    "synthesize": Synthesize,
    "compose": Compose,
    "spans": SpanSearch,
}


def make_method(name: str, settings: Mapping[str, Mapping[str, Any]]) -> Method:
    if name not in METHODS:
        raise InputError(
            f"Unknown method {name!r}. Choose auto, none, or a chain of {', '.join(METHODS)}."
        )
    try:
        return METHODS[name].model_validate(settings.get(name, {}))
    except ValidationError as error:
        known = ", ".join(METHODS[name].model_fields) or "none"
        raise InputError(f"{explain(error, f'{name}.')}. Its settings: {known}.") from error
