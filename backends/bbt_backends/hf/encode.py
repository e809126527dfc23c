"""Turns a rendered row into the token sequences that score its answers."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeVar

from jinja2 import TemplateError

from bbt.errors import InputError, TooLong
from bbt.prompts.soft import Placement
from bbt.prompts.template import Rendered
from bbt_backends.hf.answers import Answers, shared_length
from bbt_backends.hf.kinds import Kind, Tokenizer
from bbt_backends.hf.text import Text, Tokens

T = TypeVar("T")
_LAST_WORD = re.compile(r"\s*\S*\s*\Z")
# No token is this long on average, so text beyond it need not be tokenized to know it is cut.
CHARACTERS_A_TOKEN = 32
# Characters times answers, up to which a query is remembered. Each answer can copy the row.
_SMALL_QUERY = 1 << 15


@dataclass(frozen=True)
class Pass:
    """One sequence through the model."""

    ids: Tokens
    marks: tuple[tuple[int, int], ...]  # (position, the soft vector that is added there)
    reads: tuple[tuple[int, int], ...] = ()  # (position, token); in the decoder, if there is one
    decoder: Tokens = ()
    top: int = 0  # how many of the likeliest tokens are listed at the last reads' positions
    lists: int = 1  # at how many of them

    @property
    def columns(self) -> int:
        """Of the result: the reads, then each list's log-probabilities and tokens."""
        return len(self.reads) + 2 * self.top * self.lists

    @property
    def length(self) -> int:
        return max(len(self.ids), len(self.decoder))

    def asking_next(self, top: int, chosen: Tokens = ()) -> "Pass":
        """Reads the `chosen` tokens and one more after its end, and lists the `top` there."""
        at = len(self.decoder or self.ids) - 1
        return replace(self, reads=tuple((at, token) for token in (*chosen, 0)), top=top)

    def followed_by(self, token: int) -> "Pass":
        if self.decoder:
            return replace(self, decoder=(*self.decoder, token))
        return replace(self, ids=(*self.ids, token))


@dataclass(frozen=True)
class Query:
    passes: tuple[Pass, ...]
    answers: Answers | None
    tokens: int


@dataclass(frozen=True)
class _Context:
    """A row's input: fixed ids, then text that the answer may merge with, then what follows."""

    head: Tokens
    open_text: str
    tail: Tokens = ()
    infill: bool = False
    # Each soft word's vector, whether it lies in the tail, and its place in that half.
    words: tuple[tuple[int, bool, int], ...] = ()


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, kind: Kind, limit: int, start: int | None = None
    ) -> None:
        """`limit` is the context's length, and `start` the token that opens a decoder."""
        self.text, self.kind, self.limit = Text(tokenizer), kind, limit
        self.chat = self.kind is Kind.CAUSAL and bool(tokenizer.chat_template)
        self.opening = self.text.opening
        self._mask: int | None = tokenizer.mask_token_id
        self._sentinel: int | None = tokenizer.get_added_vocab().get("<extra_id_0>")
        self._next_sentinel: int | None = tokenizer.get_added_vocab().get("<extra_id_1>")
        self._decoder_start: Tokens = ()
        if self.kind is Kind.MASKED and self._mask is None:
            raise InputError("This masked model's tokenizer has no mask token.")
        if self.kind is Kind.SEQ2SEQ:
            self._decoder_start = (
                tokenizer.pad_token_id if start is None else start,
                *self.opening,
            )
        if self.chat and self.text.chat([{"role": "user", "content": ""}])[0][:1] != self.opening:
            self.opening = ()
        # A search asks for the same rows in every generation.
        self._small_query = lru_cache(maxsize=2048)(self._query)
        self._answers = lru_cache(maxsize=256)(self._find_answers)

    def query(
        self,
        text: Rendered,
        answers: tuple[str, ...],
        any_case: bool,
        soft: Placement | None,
        top: int = 0,
    ) -> tuple[Query, bool]:
        """The passes that score a row's answers and list its top tokens, and whether it was cut."""
        small = text.characters * max(1, len(answers or text.expected)) <= _SMALL_QUERY
        return (self._small_query if small else self._query)(text, answers, any_case, soft, top)

    def _query(
        self,
        text: Rendered,
        answers: tuple[str, ...],
        any_case: bool,
        soft: Placement | None,
        top: int,
    ) -> tuple[Query, bool]:
        def build(shown: Rendered) -> Query:
            context = self._context(shown, soft)
            spell = partial(self._answers, answers=answers, any_case=any_case)
            if text.expected and not answers:
                spell = partial(self._expected, text=text, context=context)
            query = self._build(context, spell, soft) if answers or not top else Query((), None, 0)
            return self._listing(query, context, soft, top) if top else query

        return self._fit(text, build, lambda query: max(one.length for one in query.passes))

    def opener(self, text: Rendered, soft: Placement | None, room: int) -> tuple[Pass, bool]:
        """The pass from which a model writes its own answer of up to `room` tokens."""

        def build(shown: Rendered) -> Pass:
            context = self._context(shown, soft)
            return self._pass(context, self._open_lead(context), (), (), soft)

        def length(one: Pass) -> int:
            return max(len(one.ids), len(one.decoder or one.ids) + room)

        return self._fit(text, build, length)

    def gaps(self, text: Rendered, soft: Placement | None, most: int) -> tuple[list[Pass], bool]:
        """A masked model's passes with one mask at the slot, then two, up to `most`."""

        def build(shown: Rendered) -> list[Pass]:
            assert self._mask is not None
            context = self._context(shown, soft)
            lead, fills = self._open_lead(context), ((self._mask,) * n for n in range(1, most + 1))
            return [self._pass(context, lead, fill, ((0, 0),), soft) for fill in fills]

        return self._fit(text, build, lambda passes: passes[-1].length)

    def chat_ids(self, messages: list[dict[str, str]], reply: str) -> Tokens:
        """The messages, and the words that begin the reply."""
        context = self._chat_context(messages, reply)
        return context.head + self.text.encode(
            context.open_text if reply else context.open_text.rstrip(" ")
        )

    def raw(self, ids: Tokens) -> Pass:
        """The pass from which a model continues these tokens, or writes its reply to them."""
        return Pass(ids or (self.text.tokenizer.eos_token_id,), (), (), self._decoder_start)

    def _fit(
        self, text: Rendered, build: Callable[[Rendered], T], length: Callable[[T], int]
    ) -> tuple[T, bool]:
        """Build from as much of the row as the context holds. Demonstrations give way first."""
        too_long = min(text.longest_field, self.limit * CHARACTERS_A_TOKEN)
        built = build(text.cut(too_long))
        if (shown := text).shown and length(built) > self.limit:

            def overflows(count: int) -> bool:
                return length(build(shown.fewer_shown(count).cut(too_long))) > self.limit

            text = shown.fewer_shown(bisect_left(range(1, len(shown.shown)), True, key=overflows))
            built = build(text.cut(too_long))
        if length(built) <= self.limit:
            return built, too_long < text.longest_field
        fitting, built = 0, build(text.cut(0))
        if length(built) >= self.limit:
            raise TooLong(
                f"The prompt and its answer take {length(built)} of the model's {self.limit} "
                "tokens, which leaves none for the row. Shorten the instruction or the template, "
                "or lower --max-output-tokens for free text."
            )
        while too_long - fitting > 1:
            middle = (fitting + too_long) // 2
            if length(attempt := build(text.cut(middle))) <= self.limit:
                fitting, built = middle, attempt
            else:
                too_long = middle
        return built, True

    def _context(self, text: Rendered, soft: Placement | None) -> _Context:
        """A soft word's token is the first that changes when another word takes its place."""
        context, words = self._plain_context(text), []
        if not (soft and soft.words):
            return context

        def halves(own: _Context) -> tuple[Tokens, Tokens]:
            return own.head + self._open_lead(own), own.tail

        for vector, (word, earlier) in enumerate(soft.words, len(soft.tokens)):
            other = text.swapped(word, earlier, _other_than(word))
            pairs = zip(halves(context), halves(self._plain_context(other)), strict=True)
            for in_tail, (own, changed) in enumerate(pairs):
                if (at := shared_length(own, changed)) < len(own):
                    words.append((vector, bool(in_tail), at))
                    break
        return replace(context, words=tuple(words))

    def _plain_context(self, text: Rendered) -> _Context:
        if self.kind is Kind.CAUSAL and len(text.after) > 1:
            raise InputError(
                "A causal model reads left to right, so it cannot see a column that comes after "
                "{answer}. Move {answer} to the end of the template."
            )
        if self.chat:
            messages, reply = text.chat()
            try:
                return self._chat_context(messages, reply)
            except TemplateError:
                # Some chat templates refuse a system role.
                content = "\n\n".join(message["content"] for message in messages)
                return self._chat_context([{"role": "user", "content": content}], reply)
        before, after = text.plain()
        if self.kind is Kind.CAUSAL:
            return _Context(self.opening, before)
        tail = self.text.encode(after) + self.text.closing
        if self._mask is not None:
            return _Context(self.opening, before, tail)
        head = self.opening + self.text.encode(before.rstrip())
        if after.strip() and self._sentinel is not None:
            return _Context(head, "", tail, infill=True)
        return _Context(head, "", tail)

    def _chat_context(self, messages: list[dict[str, str]], reply: str) -> _Context:
        head, rest = self.text.chat(messages)
        # A frame that ends in plain text, like "[/INST]", is followed by a space.
        gap = " " if rest[-1:].strip() else ""
        return _Context(head, rest + gap + reply)

    def _find_answers(self, window: str, answers: tuple[str, ...], any_case: bool) -> Answers:
        return Answers.of_words(self.text, window, answers, any_case=any_case, mask=self._blank)

    def _expected(self, window: str, text: Rendered, context: _Context) -> Answers:
        def ended(written: str) -> Tokens:
            tokens = self.text.encode(written)
            if self.kind is Kind.MASKED:
                return tokens
            if self.chat:
                return (*tokens, self.text.turn_end)
            if context.infill:
                return (*tokens, self._next_sentinel or self.text.tokenizer.eos_token_id)
            if self.kind is Kind.SEQ2SEQ and not text.after[0].strip():
                return (*tokens, self.text.tokenizer.eos_token_id)
            # As a demonstration ends, since a mark can merge with the line break after it.
            followed = self.text.encode(f"{written}{text.after[0]}\n\nA")
            return followed[: shared_length(tokens, followed) + 1]

        return Answers.of_expected(self.text, window, text.expected, ended=ended, mask=self._blank)

    @property
    def _blank(self) -> int | None:
        """What stands in for each token of an answer that is being scored."""
        return self._mask if self.kind is Kind.MASKED else None

    def _open_lead(self, context: _Context) -> Tokens:
        # A final space belongs to the word that the model is about to write.
        return self.text.encode(context.open_text.rstrip(" "))

    def _listing(self, query: Query, context: _Context, soft: Placement | None, top: int) -> Query:
        """The query with a list of the slot's tokens, read in one of its passes if that can be."""
        fill = () if self._blank is None else (self._blank,)
        own = self._pass(context, self._open_lead(context), fill, ((0, 0),), soft)
        for i, one in enumerate(query.passes):
            ids = one.ids[: len(own.ids)] if self.kind is Kind.CAUSAL else one.ids
            if ids == own.ids and one.decoder[: len(own.decoder)] == own.decoder:
                shared = replace(one, reads=one.reads + own.reads, top=top)
                return replace(query, passes=(*query.passes[:i], shared, *query.passes[i + 1 :]))
        tokens = query.tokens + len(own.ids) + len(own.decoder)
        return Query((*query.passes, replace(own, top=top)), query.answers, tokens)

    def _build(
        self, context: _Context, spell: Callable[[str], Answers], soft: Placement | None
    ) -> Query:
        lead = self.text.encode(context.open_text)
        # Only the last word can merge with an answer, and rows mostly share it.
        window = next(_LAST_WORD.finditer(context.open_text[-64:]))[0]
        answers = spell(window)
        if answers.dropped and lead[-len(answers.dropped) :] != answers.dropped:
            answers = spell(context.open_text)
        lead = lead[: len(lead) - len(answers.dropped)]
        passes = tuple(self._pass(context, lead, b.fill, b.reads, soft) for b in answers.branches)
        if self.kind is Kind.MASKED:
            return Query(passes, answers, sum(len(one.ids) for one in passes))
        shared = len(passes[0].ids) + len(passes[0].decoder) - len(answers.branches[0].fill)
        return Query(passes, answers, shared + answers.added_tokens)

    def _pass(
        self,
        context: _Context,
        lead: Tokens,
        fill: Tokens,
        reads: tuple[tuple[int, int], ...],
        soft: Placement | None,
    ) -> Pass:
        before = context.head + lead
        if soft:
            before = before[: soft.after] + soft.tokens + before[soft.after :]
        decoder: Tokens = ()
        if self.kind is Kind.CAUSAL:
            before = before or (self.text.tokenizer.eos_token_id,)
            ids, first = before + fill, len(before) - 1
            around = (first - 2, first - 1, first)
        elif self.kind is Kind.MASKED:
            ids, first = before + fill + context.tail, len(before)
            around = (first - 1, first, first + len(fill))
        else:
            # T5 names the gap and then fills it. BART copies its input up to the gap.
            gap = self._sentinel if context.infill else self._mask
            hole = () if gap is None else (gap,)
            begun = self._decoder_start + (hole if context.infill else lead)
            ids, decoder, first = before + hole + context.tail, begun + fill, len(begun) - 1
            around = (len(before) - 1, len(before), len(before) + 1)
        marks: dict[int, int] = {}
        if soft:
            added = len(soft.tokens)
            marks = {soft.after + i: i for i in range(added)}
            tail = len(ids) - len(context.tail)
            for vector, in_tail, at in context.words:
                if in_tail or added + at < len(before):
                    marks.setdefault(at + (tail if in_tail else added), vector)
            # Each position takes one vector, so the slot's give way on a very short row.
            for vector, at in enumerate(around if soft.at_slot else (), added + len(soft.words)):
                if soft.after + added <= at < len(ids):
                    marks.setdefault(at, vector)
        read = tuple((first + at, token) for at, token in reads)
        return Pass(ids, tuple(marks.items()), read, decoder)


def _other_than(word: str) -> str:
    """Of its kind, so that a sentence ends and a reply begins where they did."""
    if word in ".?!":
        return "?" if word == "." else "."
    return "z" if word[0] in "qQ" else "q"
