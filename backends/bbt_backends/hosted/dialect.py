"""How one OpenAI-compatible service must be spoken to, and the calls that follow from that."""

from typing import Any, Literal

from pydantic import Field

from bbt.errors import InputError
from bbt.prompts.reply import names_all, reply_room
from bbt.prompts.template import Rendered
from bbt.prompts.verbalizer import LONGEST_LIST
from bbt.service.protocol import ScoreRequest
from bbt.service.remote import Call
from bbt_backends.hosted.base import Counting

Prefill = Literal["none", "plain", "continued", "prefix"]
Quiet = Literal["none", "effort", "thinking", "template"]
_QUIET_FIELDS: dict[Quiet, dict[str, Any]] = {
    "none": {},
    "effort": {"reasoning_effort": "none"},
    "thinking": {"thinking": {"type": "disabled"}},
    "template": {"chat_template_kwargs": {"enable_thinking": False}},
}
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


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

    @property
    def chat(self) -> bool:
        return self.route == "chat/completions"

    def but(self, **changes: Any) -> "Dialect":
        return self.model_copy(update=changes)

    def echoes(self, request: ScoreRequest) -> bool:
        return self.echo and not request.from_text and not request.top

    def room_for(self, request: ScoreRequest) -> int:
        return (self._is_fitted(request.answers) and self.room) or reply_room(request.answers)

    def parts(self, text: Rendered, answers: tuple[str, ...] = ()) -> list[str]:
        """The texts that a call carries."""
        if not self.chat:
            return [self._plain(text, answers).rstrip(" ")]
        return [message["content"] for message in self._messages(text, answers)]

    def lead(self, text: Rendered) -> str:
        """The words that begin the reply. A final space belongs to the word that follows."""
        return text.chat()[1].rstrip() if self.chat and self.prefill != "none" else ""

    def scoring_call(self, model: str, text: Rendered, request: ScoreRequest) -> Call:
        if self.echoes(request):
            prompts = [self._plain(text, request.answers) + answer for answer in request.answers]
            body = {"model": model, "prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
            return Call(self.route, body, self.most(prompts, len(prompts), len(prompts)))
        fields: dict[str, Any] = {"temperature": 0} if self.temperature else {}
        if self.top and not request.from_text:
            fields |= self._logprob_fields(request)
        return self.call(model, text, self.room_for(request), fields, answers=request.answers)

    def writing_call(
        self, model: str, text: Rendered, room: int, temperature: float, sample: int
    ) -> Call:
        fields: dict[str, Any] = {"temperature": temperature} if self.temperature else {}
        fields |= {"seed": sample} if self.seed and temperature else {}
        return self.call(model, text, room, fields, sample=sample if temperature else 0)

    def call(
        self,
        model: str,
        text: Rendered,
        room: int,
        fields: dict[str, Any],
        *,
        answers: tuple[str, ...] = (),
        sample: int = 0,
    ) -> Call:
        limit = max(room, self.least_output) + self.thinking_room
        body = {"model": model, self.limit_field: limit, **_QUIET_FIELDS[self.quiet], **fields}
        if self.chat:
            messages = self._messages(text, answers)
            parts = [message["content"] for message in messages]
            body |= self._chat_fields(text, messages)
        else:
            parts = self.parts(text, answers)
            body["prompt"] = parts[0]
        # The probe has seen longer answers than the limit, if the service ignores it.
        most = max(limit, self.output_tokens if answers else 0)
        return Call(self.route, body, self.most(parts, most), sample)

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

    def _hinted(self, text: Rendered, answers: tuple[str, ...]) -> Rendered:
        if len(text.after) > 1:
            raise InputError(
                "This model reads left to right, so it cannot see a column that comes after "
                "{answer}. Move {answer} to the end of the template."
            )
        return text.instructed(self._hint(text, answers))

    def _plain(self, text: Rendered, answers: tuple[str, ...]) -> str:
        return self._hinted(text, answers).plain()[0]

    def _messages(self, text: Rendered, answers: tuple[str, ...]) -> list[dict[str, Any]]:
        messages, lead = self._hinted(text, answers).chat(prefill=self.prefill != "none")
        if not self.system and messages[0]["role"] == "system":
            joined = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages[:2] = [{"role": "user", "content": joined}]
        return messages + [{"role": "assistant", "content": lead.rstrip()}] * bool(lead.strip())

    def _chat_fields(self, text: Rendered, messages: list[dict[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {"messages": messages}
        begun = messages[-1]["role"] == "assistant"
        if begun and self.prefill == "continued":
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        if begun and self.prefill == "prefix":
            messages[-1]["prefix"] = True
        if self.explicit_cache:
            # Left to itself, the service would charge for caching every row's own text.
            fields["prompt_cache_options"] = {"mode": "explicit"}
            _mark_fixed(text, messages[: len(messages) - begun])
        return fields


def _mark_fixed(text: Rendered, messages: list[dict[str, Any]]) -> None:
    """Put the cache's breakpoint after the last text that all rows share."""
    last, opening = messages[-1], text.before[0]
    if text.shown and text.shown_varies:
        last, opening = messages[0], text.instruction
    elif not opening.strip() and len(messages) > 1:
        last, opening = messages[-2], messages[-2]["content"]
    if opening and last["content"].startswith(opening):
        rest = last["content"].removeprefix(opening)
        last["content"] = [{"type": "text", "text": opening, **_BREAKPOINT}]
        last["content"] += [{"type": "text", "text": rest}] * bool(rest)
