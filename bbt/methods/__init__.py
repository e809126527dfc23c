"""Search methods. A new one is a file here and a line in `METHODS`."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from bbt.errors import InputError, explain
from bbt.methods.ape import Ape
from bbt.methods.base import Method
from bbt.methods.calibrate import Calibrate
from bbt.methods.demos import Demonstrations
from bbt.methods.ensemble import Ensembling
from bbt.methods.papers import Bbt, BbtV2
from bbt.methods.reason import Reason
from bbt.methods.reflect import Reflect
from bbt.methods.soft import Soft
from bbt.methods.templates import Templates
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
