"""Finds a row's entities with one query for each span that may be one."""

from dataclasses import dataclass

from bbt.prompts.parser import Parser
from bbt.prompts.prompt import Job, Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.spans import Spans
from bbt.prompts.verbalizer import Verbalizer


@dataclass(frozen=True)
class Tagger:
    """Its one member labels a `{span}` of a `{text}`. The first label is that of no entity."""

    members: tuple[Prompt, ...]
    spans: Spans

    reader = Parser(room=256, entities=True)
    writes, lead = True, None

    @property
    def verbalizer(self) -> Verbalizer:
        return self.members[0].verbalizer

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.spans.column,)

    @property
    def queries(self) -> int:
        return self.spans.most

    def jobs(self, rows: Inputs) -> list[Job]:
        return [(self.members[0], [one for row in rows for one in self.spans.questions(row)])]
