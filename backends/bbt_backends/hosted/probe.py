"""Learns what an OpenAI-compatible service really does, by trying it."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bbt.prompts.reply import find_answer, names_all
from bbt.prompts.template import Rendered
from bbt.service.budget import Usage
from bbt.service.protocol import GenerateRequest, Request, ScoreRequest
from bbt.service.remote import (
    PROBE_QUERIES,
    WRITER_PROBE_QUERIES,
    Ask,
    Call,
    Failure,
    Rejected,
    Reply,
)
from bbt_backends.hosted.base import HostedBackend
from bbt_backends.hosted.dialect import Dialect, Prefill, Quiet
from bbt_backends.hosted.negotiation import mended
from bbt_backends.hosted.reading import read_scores, telling_length
from bbt_backends.hosted.replies import Completion

log = logging.getLogger(__name__)

TOKENIZE = "/tokenize"
# An open question, so that even a confident model lists several candidates.
_GREETING = Rendered("Reply briefly.", ("", "Name an animal.", "\n"))
_PANGRAM = "The quick brown fox jumps over the"
# A new reply would not open with the same words as this begun one.
_LEAD = f"Very well then: {_PANGRAM}"
_BEGUN = Rendered("Reply briefly.", ("", f"Repeat this: {_PANGRAM} lazy dog.", f"\n{_LEAD} "))
_QUIETERS: tuple[Quiet, ...] = ("effort", "thinking", "template")
_THINKING_ROOM, _WORDY_ROOM = 2048, 256
# Tokens for a space, a quote mark or asterisks before an answer.
_OPENING_ROOM = 2
_WIDE_TOP, _MOST_IDS, _MOST_ECHOED = 100, 256, 12


class _Spent(Exception):
    """The probe has used its queries, and keeps what it has learnt."""


@dataclass(frozen=True)
class _Trial:
    """The replies to the sample's rows under one dialect."""

    dialect: Dialect
    replies: list[Reply]
    named: int  # rows whose text gives an answer
    listed: int  # rows whose log-probabilities do

    @property
    def readable(self) -> int:
        return max(self.named, self.listed)

    @property
    def suffices(self) -> bool:
        return 2 * self.readable > len(self.replies) or not self.replies


class Probe:
    """`earlier` is how a saved prompt's run spoke to this model at another address."""

    def __init__(self, backend: HostedBackend[Dialect], ask: Ask, earlier: Dialect | None) -> None:
        self._backend, self._model, self._gateway = backend, backend.model, ask
        self._earlier = earlier
        self._dialect, self._left = Dialect(), 0
        self._completions: list[Completion] = []
        self._sized: list[tuple[list[str], int]] = []
        self.models: set[str] = set()

    def run(self, sample: Request | None) -> Dialect:
        self._left = PROBE_QUERIES if sample else WRITER_PROBE_QUERIES
        scores = isinstance(sample, ScoreRequest) and not sample.from_text
        self._dialect = Dialect() if scores else Dialect(top=0)
        with suppress(_Spent):
            first = self._greet()
            if first["thought"] or (first["cut_off"] and not first["text"].strip()):
                first = self._quieten(first)
            if self._dialect.chat and not self._dialect.thinking_room:
                self._find_prefill()
            if first["cache_writes"]:
                self._adopt(self._dialect.but(explicit_cache=True))
            if isinstance(sample, GenerateRequest):
                self._size(sample)
            elif sample:
                self._widen(first, sample)
                self._fit_to(sample)
        return self._concluded()

    def _ask(self, call: Call) -> Reply:
        if not self._left:
            raise _Spent
        reply = self._gateway(call)
        self._left -= 1
        self.models.add(reply.model)
        if isinstance(reply.content, dict):
            self._completions.append(reply.content)  # type: ignore[arg-type]
        return reply

    def _try(self, call: Call) -> Any:
        """The reply's content, or None if the service does not take the call."""
        with suppress(Rejected):
            return self._ask(replace(call, trial=True)).content
        return None

    def _greeting(self, dialect: Dialect) -> Call:
        call = dialect.but(answers=(), room=16).scoring_call(
            self._model, _GREETING, ScoreRequest((), ())
        )
        return replace(call, body=call.body | ({"seed": 0} if dialect.seed else {}))

    def _adopt(self, dialect: Dialect) -> None:
        if self._try(self._greeting(dialect)):
            self._dialect = dialect

    def _greet(self) -> Completion:
        """Find a request that the service takes."""
        history: list[tuple[Dialect, Rejected]] = []
        while True:
            try:
                reply = self._ask(self._greeting(self._dialect))
                break
            except Rejected as rejection:
                history.append((self._dialect, rejection))
            if not (other := mended(history)):
                # The completions route is a last resort, and its complaint would mislead.
                raise next(rejection for dialect, rejection in history[::-1] if dialect.chat)
            self._dialect = other
        if reply.problem:
            raise Failure(f"{self._backend.facts.name} turned down a harmless test question.")
        self._sized.append((self._dialect.parts(_GREETING), reply.usage.input_tokens))
        return self._completions[-1]

    def _quieten(self, first: Completion) -> Completion:
        """Turn reasoning off, or leave room for it."""
        loud = self._dialect
        self._dialect = loud.but(thinking_room=_THINKING_ROOM)
        for quiet in _QUIETERS if loud.chat else ():
            reply: Completion | None = self._try(self._greeting(loud.but(quiet=quiet)))
            if reply and reply["text"].strip() and not reply["thought"]:
                self._dialect = loud.but(quiet=quiet)
                return reply
        return first

    def _find_prefill(self) -> None:
        """Most services accept a begun reply, and many then start a new one."""
        forms: list[Prefill] = ["plain", "continued"]
        if self._backend.connection.endpoint.endswith("/beta"):
            forms = ["prefix", "plain"]
        for form in forms:
            dialect = self._dialect.but(prefill=form)
            reply = self._try(dialect.writing_call(self._model, _BEGUN, 3, 0, 0))
            if reply and reply["text"].removeprefix(_LEAD).lstrip().startswith("laz"):
                self._dialect = dialect
                return

    def _size(self, sample: GenerateRequest) -> None:
        """See how many tokens the user's own rows take."""
        dialect = self._dialect
        call_for = partial(dialect.writing_call, self._model, room=1, temperature=0, sample=0)
        for text in sample.texts:
            reply, sent = self._backend.fitting(self._ask, text, call_for)
            if not reply.problem:
                self._sized.append((dialect.parts(sent), reply.usage.input_tokens))

    def _widen(self, first: Completion, sample: ScoreRequest) -> None:
        """Look for more than the first reply listed: chosen tokens, or a longer list."""
        if not first["steps"]:
            return
        dialect = self._dialect
        if first["legacy"] and dialect.chat and _listed(first) <= 1:
            self._adopt(dialect.but(top_as_number=True))
        if _listed(first) < 20:
            return
        # An odd number of ids, which no list of the top tokens would have.
        ids = dialect.but(token_ids=tuple(range(1000, 1033)))
        reply = self._try(self._greeting(ids))
        if reply and _listed(reply) >= len(ids.token_ids) - 4:
            self._find_ids(sample.answers)
        if not self._dialect.token_ids and (dialect.prefill != "none" or not dialect.chat):
            self._adopt(dialect.but(top=_WIDE_TOP))

    def _find_ids(self, answers: tuple[str, ...]) -> None:
        forms = [form for a in answers for form in (a, a.lower(), a.capitalize())]
        prompt = "\n".join(f"{form}\n {form}" for form in dict.fromkeys(forms))
        body = {"model": self._model, "prompt": prompt, "add_special_tokens": False}
        # Free in tokens, since the model does not run.
        ids = self._try(Call(TOKENIZE, body, Usage(queries=1)))
        if ids and len(set(ids)) <= _MOST_IDS:
            self._dialect = self._dialect.but(token_ids=tuple(sorted(set(ids))), answers=answers)

    def _fit_to(self, sample: ScoreRequest) -> None:
        """Find the plainest way of asking under which the user's own rows can be read."""
        can_prefill, text = self._dialect.prefill, sample.texts[0]
        # Someone who reads text will ship the bare prompt, so it is measured so if it can be.
        dialect = self._dialect.but(answers=sample.answers)
        dialect = dialect.but(prefill="none") if sample.from_text else dialect
        told = text.instruction or names_all("".join(text.before[::2]), sample.answers)
        dialect = dialect.but(hint=not told and dialect.chat and not dialect.lead(text))
        if self._earlier:
            dialect = self._as_earlier(dialect.but(prefill=can_prefill), self._earlier, text)
        self._dialect = dialect
        best = self._trial(dialect, sample)
        if not dialect.chat and self._echo_works(sample):
            self._dialect = dialect.but(echo=True)
            return
        self._settle(best, sample)
        if self._earlier:
            return
        remedies = [dialect.but(hint=True, room=_WORDY_ROOM)]
        if dialect.chat and dialect.prefill == "none" and text.chat()[1]:
            restarts = can_prefill == "none"
            form = "plain" if restarts else can_prefill
            remedies.append(dialect.but(prefill=form, restarts=restarts))
        for remedy in remedies:
            if not best.suffices:
                with suppress(Rejected):
                    best = max(best, self._trial(remedy, sample), key=lambda t: t.readable)
                    self._settle(best, sample)
        if not best.suffices:
            log.warning(
                "The model's replies to a few rows named none of the labels. It said %r. Name "
                "them in --instruction, or give its own words with --label-words.",
                best.replies[0].content["text"][:80],
            )
        self._tighten(best, sample)

    @staticmethod
    def _as_earlier(dialect: Dialect, earlier: Dialect, text: Rendered) -> Dialect:
        """A prompt's score, and all that was fitted to its replies, hold only for the same text."""
        # A service that continues only when told to can still start anew, as the earlier one did.
        differs = dialect.prefill == "plain" if earlier.restarts else not dialect.is_begun(text)
        if earlier.lead(text) and differs:
            log.warning(
                "The run's service %s a begun reply, and this one does not. Evaluate the prompt "
                "again before you rely on it.",
                "started anew after" if earlier.restarts else "continued",
            )
        same = earlier.model_dump(include={"hint", "room", "readout_room"})
        if earlier.restarts:
            return dialect.but(**same, prefill="plain", restarts=not differs)
        return dialect.but(**same, prefill="none" if earlier.prefill == "none" else dialect.prefill)

    def _trial(self, dialect: Dialect, sample: ScoreRequest) -> _Trial:
        replies, named, listed = [], 0, 0
        for text in sample.texts:
            call_for = partial(dialect.scoring_call, self._model, request=sample)
            reply, sent = self._backend.fitting(self._ask, text, call_for)
            if not reply.problem:
                replies.append(reply)
                self._sized.append((dialect.parts(sent, sample.answers), reply.usage.input_tokens))
                written = reply.content["text"].removeprefix(dialect.lead(sent))
                named += find_answer(written, sample.answers) is not None
                listed += bool(np.ptp(read_scores("", reply.content["steps"], sample.answers)))
        return _Trial(dialect, replies, named, listed)

    def _settle(self, trial: _Trial, sample: ScoreRequest) -> None:
        output = max((reply.usage.output_tokens for reply in trial.replies), default=0)
        # Unless the service has shown that it ignores the limit, no reply is longer than that.
        limit, expected = trial.dialect.limit(trial.dialect.room_for(sample)), output * 3 // 2 + 2
        expected = expected if output > limit else min(expected, limit)
        self._dialect = trial.dialect.but(output_tokens=expected)
        if 2 * trial.listed < trial.named:
            self._dialect = self._dialect.but(top=0, token_ids=())

    def _tighten(self, trial: _Trial, sample: ScoreRequest) -> None:
        """After a begun answer, the first tokens may say all. Then buy no more.

        A short list may lack the label words, which only a readout can do without.
        """
        dialect, text = self._dialect, sample.texts[0]
        room = max(_OPENING_ROOM + telling_length(sample.answers), dialect.least_output)
        replies: list[Completion] = [reply.content for reply in trial.replies]
        if not (dialect.is_begun(text) and dialect.top and replies) or room >= dialect.room_for(
            sample
        ):
            return
        told = late = 0
        for reply in replies:
            short, whole = (
                read_scores("", reply["steps"][:n], sample.answers) for n in (room, None)
            )
            agree = bool(np.ptp(short) and short.argmax() == whole.argmax())
            told += agree and _listed(reply) >= 20
            late += bool(np.ptp(whole)) and not agree
        if 2 * late > len(replies):
            return
        tight = dialect.but(room=room, output_tokens=room)
        tried = self._try(tight.scoring_call(self._model, text, sample))
        if tried and 0 < len(tried["steps"]) <= room:
            self._dialect = tight if told == len(replies) else dialect.but(readout_room=room)

    def _echo_works(self, sample: ScoreRequest) -> bool:
        # Each answer is a prompt of its own, and is paid for.
        if sample.from_text or len(sample.answers) > _MOST_ECHOED:
            return False
        call = self._dialect.but(echo=True).scoring_call(self._model, sample.texts[0], sample)
        return len(set(self._try(call) or ())) > 1

    def _concluded(self) -> Dialect:
        dialect = self._dialect.fitted(self._sized[0], self._sized[1:])
        steps = (step for completion in self._completions for step in completion["steps"])
        # A service may accept the field and ignore it, or fill it with zeros.
        if not dialect.top or not any(value < 0 for _, listed in steps for _, value in listed):
            return dialect.but(top=0, token_ids=())
        return dialect.but(listed=min(dialect.top, max(map(_listed, self._completions))))


def _listed(completion: Completion) -> int:
    return max((len(listed) for _, listed in completion["steps"]), default=0)
