"""How one OpenAI-compatible service must be spoken to, and the calls that follow from that."""

from typing import Any, Literal

from pydantic import Field

from bbt.prompts.reply import names_all, reply_room
from bbt.prompts.template import Rendered
from bbt.prompts.verbalizer import LONGEST_LIST
from bbt.service.protocol import ScoreRequest
from bbt.service.remote import Call
from bbt_backends.hosted.base import Counting
from bbt_backends.hosted.form import Form

Prefill = Literal["none", "plain", "continued", "prefix"]
Quiet = Literal["none", "effort", "thinking", "template"]
_QUIET_FIELDS: dict[Quiet, dict[str, Any]] = {
    "none": {},
    "effort": {"reasoning_effort": "none"},
    "thinking": {"thinking": {"type": "disabled"}},
    "template": {"chat_template_kwargs": {"enable_thinking": False}},
}


class Dialect(Counting):
    """A stored dialect may come from someone else, so it chooses among fields and holds none."""

    route: Literal["chat/completions", "completions"] = "chat/completions"
    limit_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    least_output: int = Field(1, ge=1, le=256)
    quiet: Quiet = "none"  # the field that turns reasoning off
    thinking_room: int = Field(0, ge=0, le=8192)  # for reasoning that cannot be turned off
    temperature: bool = True
    seed: bool = True
    system: bool = True
    explicit_cache: bool = False
    prefill: Prefill = "none"
    restarts: bool = False  # a begun reply is not continued, but steers the new one
    top: int = Field(20, ge=0, le=100)  # candidates to ask for; 0 means no log-probabilities
    top_as_number: bool = False
    listed: int = 0  # the most candidates that a reply held
    echo: bool = False
    token_ids: tuple[int, ...] = ()
    hint: bool = False  # ask for the label alone
    # The fields below were fitted to these answers.
    answers: tuple[str, ...] = ()
    room: int = Field(0, ge=0, le=1024)  # output tokens for an answer; 0 means the default
    output_tokens: int = Field(8, ge=0)  # that an answer is expected to take
    readout_room: int = Field(0, ge=0, le=1024)  # for a readout after a begun reply; 0 means `room`

    @property
    def chat(self) -> bool:
        return self.route == "chat/completions"

    def but(self, **changes: Any) -> "Dialect":
        return self.model_copy(update=changes)

    def echoes(self, request: ScoreRequest) -> bool:
        return self.echo and not request.from_text and not request.top

    def room_for(self, request: ScoreRequest) -> int:
        return (self._is_fitted(request.answers) and self.room) or reply_room(request.answers)

    def limit(self, room: int) -> int:
        return max(room, self.least_output) + self.thinking_room

    def brief_room(self, text: Rendered, request: ScoreRequest) -> int:
        """A readout reads where the reply begins, so what the model would go on to say is waste."""
        suits = request.top and self.is_begun(text) and self._is_fitted(request.answers)
        return self.readout_room if suits else 0

    def answer_tokens(self, text: Rendered, request: ScoreRequest) -> int:
        return self.brief_room(text, request) or self.output_tokens

    def is_begun(self, text: Rendered) -> bool:
        return not self.chat or bool(self.lead(text))

    def parts(self, text: Rendered, answers: tuple[str, ...] = ()) -> list[str]:
        """The texts that a call carries."""
        return self._form(self._hint(text, answers)).contents(text)

    def lead(self, text: Rendered) -> str:
        return self._form().begun(text)

    def scoring_form(self, model: str, text: Rendered, request: ScoreRequest) -> Form:
        hint = self._hint(text, request.answers)
        if self.echoes(request):
            fields = {"model": model, "echo": True, "logprobs": 1, "max_tokens": 0}
            return self._form(hint, fields=fields, echoed=request.answers)
        fields = self._limited(model, self.brief_room(text, request) or self.room_for(request), 0)
        if self.top and not request.from_text:
            fields |= self._logprob_fields(request)
        return self._form(hint, fields=fields)

    def writing_form(self, model: str, room: int, temperature: float, sample: int) -> Form:
        seed = {"seed": sample} if self.seed and temperature else {}
        return self._form(fields=self._limited(model, room, temperature) | seed)

    def scoring_call(self, model: str, text: Rendered, request: ScoreRequest) -> Call:
        form = self.scoring_form(model, text, request)
        if count := len(form.echoed):
            return Call(self.route, form.body(text), self.most(form.contents(text), count, count))
        # The probe has seen longer answers than the limit, if the service ignores it.
        return self._call(
            form, text, self.answer_tokens(text, request) if request.answers else 0, 0
        )

    def writing_call(
        self, model: str, text: Rendered, room: int, temperature: float, sample: int
    ) -> Call:
        form = self.writing_form(model, room, temperature, sample)
        return self._call(form, text, 0, sample if temperature else 0)

    def _form(self, hint: str = "", **more: Any) -> Form:
        return Form(self.route, self.prefill, self.system, self.explicit_cache, hint, **more)

    def _limited(self, model: str, room: int, temperature: float) -> dict[str, Any]:
        fields = {"model": model, self.limit_field: self.limit(room), **_QUIET_FIELDS[self.quiet]}
        return fields | ({"temperature": temperature} if self.temperature else {})

    def _call(self, form: Form, text: Rendered, seen_output: int, sample: int) -> Call:
        output = max(form.fields[self.limit_field], seen_output)
        return Call(self.route, form.body(text), self.most(form.contents(text), output), sample)

    def _is_fitted(self, answers: tuple[str, ...]) -> bool:
        return set(answers) == set(self.answers)

    def _logprob_fields(self, request: ScoreRequest) -> dict[str, Any]:
        number = self.top_as_number or not self.chat
        if self.token_ids and self._is_fitted(request.answers) and not request.top:
            return {"logprobs": 1 if number else True, "logprob_token_ids": list(self.token_ids)}
        return {"logprobs": self.top} if number else {"logprobs": True, "top_logprobs": self.top}

    def _hint(self, text: Rendered, answers: tuple[str, ...]) -> str:
        """A list too long for the default prompt is given here, where contexts are large."""
        choices = ", ".join(answers)
        if not answers or not (self.hint or len(choices) > LONGEST_LIST):
            return ""
        if names_all(" ".join([text.instruction, *text.before[::2]]), answers):
            return "Reply with the label alone." if self.hint else ""
        return f"Reply with one of these alone: {choices}"
