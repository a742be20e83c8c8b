"""Tokenizes rows. A row that cannot be used is set aside with the reason."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial

from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError
from glassbox.core.text import counted
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data import joins, positions
from glassbox.data.chats import PromptText, as_chat, chat_text
from glassbox.data.joins import OpenJoin, Scorer, Spaces, Spellings
from glassbox.data.rows import Answer, Example, Prompt, Row, SetAside, is_ids, members
from glassbox.data.spec import DatasetSpec

MAX_CHARACTERS = 10**6
_JOIN_CONTEXT = 128
"""The model sees this many of a prompt's last tokens when it is asked about a join."""
_INVISIBLE = re.compile("[\0\x1b\xa0\xad\u200b\u202f\ufeff]")
"""Invisible characters that exports and pasting leave behind."""


class _Unusable(Exception):
    """Why one row cannot be used."""


class _CachingTokenizer:
    """A tokenizer with a cache, since a row's prompt is tokenized again for each of its answers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.bos, self.ends = tokenizer.bos, tokenizer.ends
        self.adds_bos, self.has_text = tokenizer.adds_bos, tokenizer.has_text
        self.decode, self.piece, self.render = tokenizer.decode, tokenizer.piece, tokenizer.render
        self.encode = lru_cache(256)(tokenizer.encode)


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, architecture: Architecture, spec: DatasetSpec, spaces: Spaces | None = None
    ) -> None:
        """`spaces` is what `choose_spaces` decided for the dataset."""
        if spec.bos and tokenizer.bos is None:
            raise GlassboxError("bad_dataset", "This model has no BOS token. Use bos: false.")
        self.tokenizer: Tokenizer = _CachingTokenizer(tokenizer)
        self._architecture, self._spec, self.spaces = architecture, spec, spaces or {}
        self._kind_at = cache(partial(joins.kind_of, self.tokenizer))
        self.set_aside: list[SetAside] = []
        self._counts: Counter[str] = Counter()
        self._remarks: set[str] = set()

    @property
    def notes(self) -> list[str]:
        return [f"In {counted(count, 'row')}, {remark}." for remark, count in sorted(self._counts.items())]

    def _as_chat(self, prompt: Prompt) -> Prompt:
        return as_chat(prompt, self._spec.system, self._spec.prefill)

    def examples(self, rows: Iterable[Row], first: int = 0) -> list[Example]:
        examples = []
        for number, row in enumerate(rows, first):
            self._remarks = set()
            try:
                examples.append(self._example(number, row))
                self._counts.update(self._remarks)
            except _Unusable as reason:
                self.set_aside.append(SetAside(row=number, reason=str(reason)))
        return examples

    def prompt_ids(self, prompt: Prompt, answer: str | None = None) -> Tokens:
        """Tokenize a prompt that this answer follows, as it is spelled. A prompt that cannot be used has no tokens."""
        try:
            ids = self._prompt(prompt, self._text(prompt, answer).text, answer)
        except _Unusable:
            return ()
        return ids if len(ids) <= self._architecture.n_ctx else ()

    # The space between a prompt and its answer

    def choose_spaces(self, rows: Sequence[Row], score: Scorer) -> None:
        """Ask the model about the joins that neither the rows nor the options settle."""
        if self._spec.mend and self._spec.space is None and self.tokenizer.has_text:
            self.spaces = joins.choose_spaces(
                self._open_joins(rows), self._kind_at, lambda asked: self._spellings(asked, score)
            )

    def _open_joins(self, rows: Sequence[Row]) -> Iterator[OpenJoin]:
        for number, row in enumerate(rows):
            answers = _in_one_spelling(row.text_answers)
            if all(answer[:1].isspace() for answer in answers):
                continue
            with suppress(_Unusable):
                text, reply_space, _ = self._text(row.prompt, answers[0])
                if reply_space is None:
                    yield from (OpenJoin(number, text, answer) for answer in answers if joins.is_open(text, answer))

    def _spellings(self, asked: Sequence[OpenJoin], score: Scorer) -> list[Spellings]:
        """Score each answer's first word in each of its spellings."""
        pairs: dict[tuple[OpenJoin, str], tuple[Tokens, Tokens]] = {}
        for join in asked:
            for name, (prompt, rest) in joins.continuations(self.tokenizer, join).items():
                room = max(1, min(_JOIN_CONTEXT, self._architecture.n_ctx - len(rest)))
                with suppress(_Unusable):
                    context = self._with_bos(prompt[-room:], self.tokenizer.adds_bos or None)
                    if context and rest and len(context + rest) <= self._architecture.n_ctx + 1:
                        pairs[join, name] = self._known(context), self._known(rest, self._sayable)
        logprobs: dict[OpenJoin, dict[str, float]] = {join: {} for join in asked}
        for (join, name), logprob in zip(pairs, score(list(pairs.values())), strict=True):
            logprobs[join][name] = logprob
        return [Spellings.of(logprobs[join]) for join in asked]

    def _spelled(self, prompt: PromptText, answer: str) -> str:
        """Return an answer with the space that belongs before it."""
        unspaced = re.sub(r"\A (?=\S)", "", answer)
        if prompt.reply_space is not None and unspaced.strip():
            if prompt.reply_space + unspaced != answer:
                self._remarks.add("the space before an answer was set as the chat template begins a reply")
            return prompt.reply_space + unspaced
        if re.search(r"\S \Z", prompt.text[-2:]):
            if unspaced != answer:
                self._remarks.add("the prompt and an answer each had a space at their join, and one was dropped")
            return unspaced
        if not joins.is_open(prompt.text, answer):
            return answer
        has_space = self._spec.space
        if has_space is None:
            kind = self._kind_at(*joins.ends_of(prompt.text, answer))
            has_space = self.spaces.get(kind, self.spaces.get(joins.ANY_KIND))
            if has_space is None:
                raise _Unusable("it is unclear whether a space belongs before an answer")
            spelling = "a missing space was put" if has_space else "no space was put"
            self._remarks.add(f"{spelling} before an answer, as the model expects")
        return " " * has_space + answer

    def _joined(self, row: Row) -> tuple[str, str, dict[str, str]]:
        """Return the prompt's text, the space that was moved from its end, and how each written answer is spelled."""
        written = row.text_answers if self.tokenizer.has_text else []
        prompt = self._text(row.prompt, next(iter(written), None))
        if prompt.has_opening:
            self._remarks.add(
                "the answer is scored where the chat template writes a reply, past any thought or channel (use "
                "mend: false to score it where the model starts to speak)"
            )
        spelled = {answer: answer for answer in written}
        if self._spec.mend:
            spelled |= {answer: self._spelled(prompt, answer) for answer in _in_one_spelling(written)}
        text, moved = prompt.text, ""
        if text.endswith(" ") and text.strip() and not is_ids(row.prompt):
            merges = any(joins.prompt_tokens(self.tokenizer, text, answer) is None for answer in spelled.values())
            if self._spec.mend and merges:
                self._remarks.add("the prompt's trailing space was moved to the answer, whose first token holds it")
                text, moved = text[:-1], " "
            else:
                self._remarks.add("the prompt ends with a space, which most models rarely see as a token of its own")
        return text, moved, {answer: moved + spelling for answer, spelling in spelled.items()}

    # One row

    def _example(self, number: int, row: Row) -> Example:
        text, moved, spelled = self._joined(row)
        following = _deciding(spelled.values())
        ids = self._prompt(row.prompt, text, following)
        if not is_ids(row.prompt):
            self._remark_on_characters("the prompt", text)
        answers, wrongs = (self._answers(text, spelled, answer) for answer in (row.answer, row.wrong))
        if wrongs and not answers:
            raise _Unusable("it has a wrong answer but no answer")
        if set(answers) & set(wrongs):
            raise _Unusable("the same tokens are both its answer and its wrong answer")
        corrupt = {
            name: self._prompt(prompt, self._text(prompt, following).text.removesuffix(moved), following)
            for name, prompt in row.corruptions.items()
        }
        longest = max(map(len, (ids, *corrupt.values()))) + max(map(len, answers + wrongs), default=1) - 1
        if longest > self._architecture.n_ctx:
            raise _Unusable(f"it is longer than the model's context of {self._architecture.n_ctx} tokens")
        marked = positions.locate(self.tokenizer, number, row, ids, self._spec.pair, self._remarks)
        return Example(
            row=number,
            text=text,
            prompt=ids,
            corrupt=corrupt,
            answers=answers,
            wrongs=wrongs,
            label=row.label,
            positions={name: tokens.last for name, tokens in marked.items()},
            marked=marked,
            template=f"{len(ids)} tokens" if row.template is None else str(row.template),
            columns=row.columns,
        )

    def _text(self, prompt: Prompt, answer: str | None) -> PromptText:
        """Return a text as it is, a chat as its template writes it, and ids as they decode."""
        if len(str(prompt)) > MAX_CHARACTERS:
            raise _Unusable(f"a prompt is longer than {MAX_CHARACTERS:,} characters")
        prompt = self._as_chat(prompt)
        if isinstance(prompt, str):
            return PromptText(prompt)
        if is_ids(prompt):
            return PromptText(self.tokenizer.decode(self._known(_ids_of(prompt))))
        messages = [message for message in prompt if isinstance(message, dict)]
        if not all({"role", "content"} <= message.keys() for message in messages):
            raise _Unusable("a chat message lacks its role or content")
        return chat_text(self.tokenizer, messages, self._spec.chat, bool(answer) and self._spec.mend)

    def _prompt(self, prompt: Prompt, text: str, answer: str | None) -> Tokens:
        """Return a prompt's ids. Those that the user gave are never changed."""
        ids = _ids_of(prompt) if is_ids(prompt) else self._tokens_before(text, answer)
        is_empty = not (without_bos(ids, self.tokenizer.bos) if self._spec.bos is False else ids)
        if is_empty and not (self._spec.has_whole_sentences and self._spec.bos and answer):
            raise _Unusable("a prompt is empty")
        is_plain_text = isinstance(self._as_chat(prompt), str)
        return self._known(self._with_bos(ids, (is_plain_text and self.tokenizer.adds_bos) or None))

    def _tokens_before(self, text: str, answer: str | None) -> Tokens:
        return (joins.prompt_tokens(self.tokenizer, text, answer) if answer else None) or self.tokenizer.encode(text)

    def _with_bos(self, ids: Tokens, by_default: bool | None) -> Tokens:
        """Give the ids exactly one BOS token or none. If neither the option nor the default says, leave them."""
        bos, wanted = self.tokenizer.bos, by_default if self._spec.bos is None else self._spec.bos
        return ids if wanted is None or bos is None else (bos,) * wanted + without_bos(ids, bos)

    def _answers(self, text: str, spelled: dict[str, str], given: Answer | None) -> tuple[Tokens, ...]:
        encoded: list[Tokens] = []
        prompt = self._tokens_before(text, _deciding(spelled.values())) if spelled else ()
        for answer in members(given):
            if isinstance(answer, int):
                encoded.append((answer,))
            elif not answer:
                raise _Unusable("an answer is empty")
            elif not self.tokenizer.has_text:
                encoded.append(self.tokenizer.encode(answer))
            else:
                ids, is_apart = joins.answer_tokens(self.tokenizer, text, prompt, spelled[answer])
                if not ids:
                    raise _Unusable("an answer merges with the prompt's last token")
                if is_apart:
                    self._remarks.add("an answer would merge with the prompt's last token, so it was tokenized apart")
                self._remark_on_characters("an answer", answer)
                encoded.append(ids)
        # A member that continues another is already counted in it.
        distinct = dict.fromkeys(self._known(ids, self._sayable) for ids in encoded)
        return tuple(ids for ids in distinct if not any(ids[:n] in distinct for n in range(1, len(ids))))

    def _remark_on_characters(self, part: str, text: str) -> None:
        """Name characters that look ordinary but have unusual tokens. They are scored as they were written."""
        if invisible := _INVISIBLE.search(text):
            self._remarks.add(f"{part} holds the invisible character {invisible[0]!a}, which changes its tokens")
        composed = unicodedata.normalize("NFC", text)
        if composed != text and self.tokenizer.encode(composed) != self.tokenizer.encode(text):
            self._remarks.add(
                f"{part} holds decomposed characters, such as combining accents (NFD), which change its tokens. "
                "For the usual tokens, normalize the text to NFC"
            )

    @property
    def _sayable(self) -> int:
        return min(self._architecture.d_vocab, self._architecture.d_vocab_out)

    def _known(self, ids: Tokens, size: int = 0) -> Tokens:
        size = size or self._architecture.d_vocab
        if not all(0 <= token < size for token in ids):
            raise _Unusable(f"a token id is outside the vocabulary, 0 to {size - 1}")
        return ids


def _in_one_spelling(answers: Sequence[str]) -> list[str]:
    """Leave out the answers that a row lists both with and without a space, since its author chose those spaces."""
    listed = set(answers)
    return [each for each in answers if " " + each not in listed and not (each[0] == " " and each[1:] in listed)]


def _deciding(answers: Iterable[str]) -> str | None:
    """Return the answer to tokenize the prompt with, independent of the answers' order.

    White space may merge with it.
    """
    return min(answers, key=lambda answer: (answer[0].isspace(), answer), default=None)


def _ids_of(prompt: Prompt) -> Tokens:
    return tuple(token for token in prompt if isinstance(token, int))


def without_bos(ids: Tokens, bos: int | None) -> Tokens:
    return ids[next((i for i, token in enumerate(ids) if token != bos), len(ids)) :]
