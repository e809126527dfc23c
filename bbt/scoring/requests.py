"""The requests that put a prompt to some rows, and what they can cost."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from itertools import accumulate

from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import Population
from bbt.prompts.template import Rendered
from bbt.service.budget import Usage
from bbt.service.gateway import estimate
from bbt.service.protocol import Backend, Capability, Facts, GenerateRequest, Request, ScoreRequest

Texts = tuple[Rendered, ...]
# Further accepted answers count towards a likelihood while they are few and short.
_MOST_EXPECTED, _EXPECTED_BYTES = 8, 64


def scoring(prompt: Prompt, texts: Texts, soft: Population | None = None) -> ScoreRequest:
    words, readout = prompt.verbalizer, prompt.verbalizer.readout
    return ScoreRequest(
        texts,
        words.answers,
        _population(prompt, soft),
        words.any_case,
        relative=True,
        from_text=words.from_text,
        top=readout.top if readout else 0,
        top_only=bool(readout and readout.words is None),
    )


def writing(prompt: Prompt, texts: Texts, facts: Facts) -> GenerateRequest:
    parser, masked = prompt.parser, Capability.GENERATION not in facts.capabilities
    stops = parser.stops(texts[0]) if texts else ()
    return GenerateRequest(texts, parser.masks if masked else parser.room, prompt.soft, stops=stops)


def thinking(
    prompt: Prompt, texts: Texts, sample: int = 0, *, step: bool = False
) -> GenerateRequest:
    """The first sample is the likeliest. A `step` answers one of the simpler questions."""
    reasoning = prompt.reasoning
    assert reasoning
    stops = ("\n",) if step or not texts else reasoning.stops(texts[0])
    room = reasoning.step_room if step else reasoning.room
    temperature = reasoning.temperature if sample else 0.0
    return GenerateRequest(texts, room, prompt.soft, temperature, sample, stops, one_seed=True)


def likelihood(
    prompt: Prompt, rows: Inputs, answers: Sequence[Sequence[str]], soft: Population | None = None
) -> ScoreRequest:
    pairs = zip(prompt.render(rows), answers, strict=True)
    texts = tuple(replace(text, expected=_expected(own)) for text, own in pairs)
    return ScoreRequest(texts, (), _population(prompt, soft))


def requests_for(prompt: Prompt, rows: Inputs, facts: Facts) -> list[Request]:
    """The largest that answering can take. Each has one query a row."""
    texts, reasoning = prompt.render(rows), prompt.reasoning
    thoughts: list[Request] = []
    if reasoning:
        # A listed question may be carried on as well as its answer.
        filler = "word " * reasoning.room * (2 if reasoning.parts else 1)
        steps = tuple(reasoning.asking(text, filler, "") for text in texts if reasoning.parts)
        thoughts = [
            thinking(prompt, texts),
            *[thinking(prompt, steps, step=True)] * reasoning.parts,
        ]
        texts = tuple(reasoning.concluding(text, filler) for text in texts)
    last = writing(prompt, texts, facts) if prompt.writes else scoring(prompt, texts)
    return [*thoughts, last] * (reasoning.samples if reasoning else 1)


def all_requests(answerer: Answerer, rows: Inputs, facts: Facts) -> list[Request]:
    jobs = (job for job in answerer.jobs(rows) if job[1])
    return [request for job in jobs for request in requests_for(*job, facts)]


def usage_of(backend: Backend, answerer: Answerer, rows: Inputs) -> Usage:
    requests = all_requests(answerer, rows, backend.facts)
    return sum((estimate(backend, request) for request in requests), Usage())


def count_noted(answerers: Sequence[Answerer], rows: Inputs, noted: Set[tuple[str, ...]]) -> int:
    """How many of the rows gave one of the texts that a gateway has `noted`."""

    def is_noted(row: Mapping[str, str]) -> bool:
        jobs = (job for answerer in answerers for job in answerer.jobs([row]))
        bare = ((replace(member, demos=None), asked) for member, asked in jobs)
        return any(text.row in noted for member, asked in bare for text in member.render(asked))

    return sum(map(is_noted, rows)) if noted else 0


def _population(prompt: Prompt, soft: Population | None) -> Population | None:
    return Population(prompt.soft) if soft is None and prompt.soft else soft


def _expected(answers: Sequence[str]) -> tuple[str, ...]:
    sizes = accumulate(len(answer.encode()) for answer in answers[:_MOST_EXPECTED])
    return tuple(answers[: max(1, sum(size <= _EXPECTED_BYTES for size in sizes))])
