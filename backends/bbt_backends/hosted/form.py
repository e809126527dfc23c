"""The body of a request to an OpenAI-compatible service, for any row."""

from dataclasses import dataclass, field
from typing import Any

from bbt.errors import InputError
from bbt.prompts.template import Rendered

_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


@dataclass(frozen=True)
class Form:
    """`fields` are the same for every row. Each of `echoed` ends a prompt of its own."""

    route: str
    prefill: str
    system: bool
    explicit_cache: bool
    hint: str = ""
    fields: dict[str, Any] = field(default_factory=dict)
    echoed: tuple[str, ...] = ()

    @property
    def is_chat(self) -> bool:
        return self.route == "chat/completions"

    def body(self, text: Rendered) -> dict[str, Any]:
        if self.is_chat:
            return self.fields | self._chat_fields(text, self._messages(text))
        prompts = self.contents(text)
        return self.fields | {"prompt": prompts if self.echoed else prompts[0]}

    def contents(self, text: Rendered) -> list[str]:
        if self.is_chat:
            return [message["content"] for message in self._messages(text)]
        plain = self._hinted(text).plain()[0]
        return [plain + answer for answer in self.echoed] or [plain.rstrip(" ")]

    def begun(self, text: Rendered) -> str:
        """The words that begin the reply. A final space belongs to the word that follows."""
        return text.lead.strip() if self.is_chat and self.prefill != "none" else ""

    def _hinted(self, text: Rendered) -> Rendered:
        if len(text.after) > 1:
            raise InputError(
                "This model reads left to right, so it cannot see a column that comes after "
                "{answer}. Move {answer} to the end of the template."
            )
        return text.instructed(self.hint)

    def _messages(self, text: Rendered) -> list[dict[str, Any]]:
        messages, lead = self._hinted(text).chat(prefill=self.prefill != "none")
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
