"""Tokenizes text so that it stays text."""

import re
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache

from transformers.convert_slow_tokenizer import bytes_to_unicode

from bbt_backends.hf.kinds import Tokenizer

Tokens = tuple[int, ...]
# A byte-level vocabulary spells each byte as a printable character.
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
# Some chat templates print today's date, which would make a tuned prompt change every day.
_FIXED_DATE = "{% macro strftime_now(format) %}26 Jul 2024{% endmacro %}"


class Text:
    """A tokenizer for which `<mask>` or `</s>` in a row is a few ordinary characters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
        self._special = {
            i: tokenizer.convert_ids_to_tokens(i) for i in special - {tokenizer.unk_token_id}
        }
        self._ids = {name: i for i, name in self._special.items()}
        if tokenizer.unk_token_id is not None:
            self._ids[tokenizer.unk_token] = tokenizer.unk_token_id
        names = sorted(self._ids, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self.encode = lru_cache(maxsize=256)(self._encode)
        self.spell = cache(self._spell)
        bare, wrapped = self._raw("a"), tokenizer("a")["input_ids"]
        self._word, self._size = bare, len(tokenizer)
        start = wrapped.index(bare[0])
        self.opening: Tokens = tuple(wrapped[:start])
        self.closing: Tokens = tuple(wrapped[start + len(bare) :])

    def _raw(self, text: str) -> list[int]:
        encoded = self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return list(encoded["input_ids"])

    def _encode(self, text: str) -> Tokens:
        ids = self._raw(text)
        if self._special.keys().isdisjoint(ids):
            return tuple(ids)
        # SentencePiece keeps special tokens among its ordinary pieces, and finds them anyway.
        spelled = (
            self._raw(" ".join(self._special[i])) if i in self._special else [i] for i in ids
        )
        return tuple(i for part in spelled for i in part)

    def _spell(self, token: int) -> str:
        """A token as a service would list it, with its leading space."""
        if token >= self._size:  # an output layer may be padded
            return ""
        # Decoded after a word, since a text's first token loses its space.
        spelled = self.tokenizer.decode([*self._word, token], clean_up_tokenization_spaces=False)
        return str(spelled).lstrip().removeprefix("a")

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def is_word(self, token: int) -> bool:
        return token not in self._ids.values() and any(map(str.isalnum, self.spell(token)))

    def spelled_bytes(self, token: int) -> bytes:
        """Also of a token that is only a part of a character."""
        if "\ufffd" not in (spelled := self.spell(token)):
            return spelled.encode()
        piece = self.tokenizer.convert_ids_to_tokens(token)
        if re.fullmatch(r"<0x\w\w>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTES.__getitem__, piece)) if {*piece} <= {*_BYTES} else spelled.encode()

    def chat(self, messages: list[dict[str, str]]) -> tuple[Tokens, str]:
        """Apply the chat template: the ids up to its last special token, and the text after."""
        frame = self._frame([message["role"] for message in messages])

        def fill(part: str) -> str:
            return re.sub(r"\0(\d+)\0", lambda found: messages[int(found[1])]["content"], part)

        *parts, rest = self._markers.split(frame)
        ids: list[int] = []
        for i, part in enumerate(parts):
            ids += [self._ids[part]] if i % 2 else self.encode(fill(part))
        return tuple(ids), fill(rest)

    @cached_property
    def turn_end(self) -> int:
        """The token that follows a reply in the chat template."""
        after = self._frame(["user", "assistant", "user"]).partition("\x001\0")[2]
        found = self._markers.search(after)
        return int(self._ids[found[0]] if found else self.tokenizer.eos_token_id)

    def _frame(self, roles: list[str]) -> str:
        frame: str = self.tokenizer.apply_chat_template(
            [{"role": role, "content": f"\0{i}\0"} for i, role in enumerate(roles)],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=_FIXED_DATE + self.tokenizer.get_chat_template(),
        )
        return frame
