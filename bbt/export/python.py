"""`python`: one file that defines `predict(row)`, and runs without bbt."""

from dataclasses import asdict
from pprint import pformat
from typing import Any

from bbt.export.bundle import bundle
from bbt.export.program import Data, Program
from bbt.export.target import Target
from bbt.prompts.ensemble import TIE_SHARE, Answerer, Ensemble
from bbt.prompts.formats import Feature, features_of
from bbt.prompts.prompt import Prompt
from bbt.prompts.tagger import Tagger
from bbt.prompts.verbalizer import Verbalizer
from bbt.scoring.requests import requests_for, thinking
from bbt.service.protocol import Facts

# Long, and of no use to a reader, so they go to the end of the file.
_BULKY = ("demos", "rewriter", "readout", "asking")
_ONLY_FOR = {
    Feature.NEAREST: ("Nearest",),
    Feature.REASONING: ("Reasoning", "_thought"),
    Feature.ENSEMBLE: ("_pooled",),
    Feature.REWRITER: ("Rewriter",),
    Feature.SPANS: ("Spans", "_tagged"),
    Feature.READOUT: ("_read_out",),
}
_FILE = '''"""A tuned prompt. It needs {needs}.

    predict({{column: text}})  ->  {returns}

PROMPT says what is asked. The code after `predict` renders a row and reads the reply as the
optimizer did, and DETAILS at the end holds the demonstrations and what was fitted.
"""

{imports}

PROMPT = {prompt}
MODEL = {model}


def predict(row):
    return _program().predict(row)


@functools.cache
def _program():
    members = [own | more for own, more in zip(PROMPT["members"], DETAILS)]
    return Program(PROMPT | {{"members": members}}, {runner}(**MODEL))


{code}


DETAILS = {details}
'''


def python_file(answerer: Answerer, target: Target, facts: Facts) -> str:
    members = [_member(member, target, facts) for member in answerer.members]
    details = [{name: member.pop(name) for name in _BULKY} for member in members]
    writes, pooling = answerer.writes, Data()
    if isinstance(answerer, Ensemble):
        pooling = {"vote": answerer.vote, "weights": answerer.weights, "tie_share": TIE_SHARE}
        pooling |= {} if writes else {"rule": answerer.rule, **_fitted(answerer.verbalizer)}
    tagger = answerer if isinstance(answerer, Tagger) else None
    labels = () if writes and not tagger else answerer.verbalizer.labels
    prompt = {
        "columns": answerer.columns,
        "labels": labels,
        "members": members,
        "ensemble": pooling or None,
        "spans": tagger and asdict(tagger.spans),
    }
    runner, model = target.runner()
    imports, code = bundle(Program, runner, called="predict", needless=_needless(answerer))
    return _FILE.format(
        needs=target.needs,
        returns='{"output": text}' if writes else '{"label": label, "probabilities": {label: p}}',
        imports=f"import functools\n{imports}",
        runner=runner.__name__,
        code=code,
        prompt=_literal(prompt),
        model=_literal(model),
        details=_literal(details),
    )


def _needless(answerer: Answerer) -> set[str]:
    has, first = features_of(answerer), answerer.members[0]
    needless = {
        name for feature, names in _ONLY_FOR.items() if feature not in has for name in names
    }
    if first.writes:
        return needless | {"_label", "scores", "score"}
    writes = Feature.REASONING in has or first.verbalizer.from_text
    return needless | {"Parser", "output", "_written", *["write"] * (not writes)}


def _member(prompt: Prompt, target: Target, facts: Facts) -> Data:
    blank = [dict.fromkeys(prompt.columns, "")]
    data: Data = {
        "instruction": prompt.instruction,
        "template": prompt.template.text,
        "parser": asdict(prompt.parser) if prompt.writes else None,
        "reasoning": prompt.reasoning and asdict(prompt.reasoning),
        "demos": prompt.demos and asdict(prompt.demos),
        "rewriter": prompt.rewriter and asdict(prompt.rewriter),
        "readout": None,
        "asking": target.asking(requests_for(prompt, blank, facts)[-1]),
    }
    for demo in data["demos"]["examples"] if prompt.demos else ():
        demo["answer"] = prompt.reader.spell(demo["answer"])
    if reasoning := prompt.reasoning:
        for name, step in (("thoughts", False), ("steps", True)):
            asked = (
                thinking(prompt, prompt.render(blank), i, step=step)
                for i in range(reasoning.samples)
            )
            data[name] = [*map(target.asking, asked)]
    if not prompt.writes:
        readout = prompt.verbalizer.readout
        data |= {"words": prompt.verbalizer.words, **_fitted(prompt.verbalizer)}
        data["readout"] = readout and readout.model_dump(exclude={"cues"})
    return data


def _fitted(verbalizer: Verbalizer) -> Data:
    return verbalizer.model_dump(include={"calibration", "tilt"})


def _literal(value: Any) -> str:
    """The user's text only ever stands inside such a literal."""
    return pformat(value, width=92, compact=True, sort_dicts=False)
