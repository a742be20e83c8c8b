"""Turns rows into token ids. What can be mended is mended and counted; any other row is set aside with the reason."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError
from glassbox.core.text import counted
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.joins import lacks_space
from glassbox.data.rows import Answer, Example, Marked, Prompt, Row, SetAside
from glassbox.data.spec import DatasetSpec
from glassbox.data.templates import slot_texts

MOST_CHARACTERS = 10**6
_INVISIBLE = re.compile("[\0\x1b\xa0\xad\u200b\u202f\ufeff]")
"""Exports and pasting leave these behind."""


class _Unusable(Exception):
    """This says why one row cannot be used."""


class Encoder:
    def __init__(self, tokenizer: Tokenizer, architecture: Architecture, spec: DatasetSpec) -> None:
        if spec.bos and tokenizer.bos is None:
            raise GlassboxError("bad_dataset", "This model has no BOS token. Leave out bos, or set it to false.")
        self.tokenizer, self._architecture, self._spec = tokenizer, architecture, spec
        self._bos, self._mend = spec.bos, spec.mend
        self._encode_prompt = lru_cache(1)(tokenizer.encode)  # A row may have a hundred answers.
        self.set_aside: list[SetAside] = []
        self._counts: Counter[str] = Counter()
        self._remarks: set[str] = set()

    @property
    def notes(self) -> list[str]:
        return [f"In {counted(count, 'row')}, {remark}." for remark, count in sorted(self._counts.items())]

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

    def _example(self, number: int, row: Row) -> Example:
        if max(len(str(prompt)) for prompt in (row.prompt, *row.corruptions.values())) > MOST_CHARACTERS:
            raise _Unusable(f"a prompt is longer than {MOST_CHARACTERS:,} characters")
        corruptions = {name: self.as_chat(prompt) for name, prompt in row.corruptions.items()}
        row = row.model_copy(update={"prompt": self.as_chat(row.prompt), "corrupt": corruptions})
        moved = self._trailing_spaces(row)
        text, ids = self._prompt(row.prompt, moved)
        if isinstance(row.prompt, str) and (unseen := _INVISIBLE.search(text)):
            self._remarks.add(f"the prompt holds the invisible character {unseen[0]!a}, which changes its tokens")
        answers, wrongs = (self._answers(text, moved, answer) for answer in (row.answer, row.wrong))
        if wrongs and not answers:
            raise _Unusable("it has a wrong answer but no answer")
        if set(answers) & set(wrongs):
            raise _Unusable("the same tokens are both its answer and its wrong answer")
        corrupt = {name: self._prompt(prompt, moved)[1] for name, prompt in row.corruptions.items()}
        longest = max(map(len, (ids, *corrupt.values()))) + max(map(len, answers + wrongs), default=1) - 1
        if longest > self._architecture.n_ctx:
            raise _Unusable(f"it is longer than the model's context of {self._architecture.n_ctx} tokens")
        found = {name: self._marked(name, marker, ids) for name, marker in row.positions.items()}
        marked = {name: tokens for name, tokens in found.items() if tokens}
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

    def as_chat(self, prompt: Prompt) -> Prompt:
        """Add the dataset's system prompt and prefill, unless the row has its own."""
        system, prefill = self._spec.system, self._spec.prefill
        if isinstance(prompt, str) and (system is not None or prefill is not None):
            prompt = [{"role": "user", "content": prompt}]
        messages = [message for message in prompt if isinstance(message, dict)]
        if not messages:
            return prompt
        if system and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": system})
        if prefill and messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant", "content": prefill})
        return messages

    def _trailing_spaces(self, row: Row) -> str:
        """Return the spaces that end the prompt but belong to the answer's first token."""
        text = self._text_of(row.prompt)
        if not (text and text.endswith(" ") and text.strip()):
            return ""
        whole = self.tokenizer.encode(text)
        answers = (
            answer for side in (row.answer, row.wrong) for answer in (side if isinstance(side, list) else [side])
        )
        joins = any(
            self.tokenizer.encode(text + answer.lstrip(" "))[: len(whole)] != whole
            for answer in answers
            if isinstance(answer, str)
        )
        if self._mend and joins:
            self._remarks.add("the prompt's trailing space was moved to the answer, whose first token holds it")
            return " "
        self._remarks.add("the prompt ends with a space, which most models rarely see as a token of its own")
        return ""

    def _text_of(self, prompt: Prompt) -> str | None:
        """Return a text as it is, a chat as its template writes it, and None for ids, which nothing may change."""
        if isinstance(prompt, str):
            return prompt
        messages = [message for message in prompt if isinstance(message, dict)]
        if not all({"role", "content"} <= message.keys() for message in messages):
            raise _Unusable("a chat message lacks its role or content")
        return self.tokenizer.render(messages, self._spec.chat) if messages else None

    def _prompt(self, prompt: Prompt, moved: str) -> tuple[str, Tokens]:
        bos, text = self.tokenizer.bos, self._text_of(prompt)
        wanted: bool | None
        if text is not None:
            text = text.removesuffix(moved)
            ids, wanted = self.tokenizer.encode(text), (isinstance(prompt, str) and self.tokenizer.adds_bos) or None
        else:
            ids, wanted = self._known(tuple(token for token in prompt if isinstance(token, int))), None
            text = self.tokenizer.decode(ids)
        if not (without_bos(ids, bos) if self._bos is False else ids):
            raise _Unusable("a prompt is empty")
        wanted = wanted if self._bos is None else self._bos
        if wanted is not None and bos is not None:
            ids = without_bos(ids, bos)
            if wanted:
                ids = (bos, *ids)
        return text, self._known(ids)

    def _answers(self, text: str, moved: str, given: Answer | None) -> tuple[Tokens, ...]:
        encoded: list[Tokens] = []
        for answer in given if isinstance(given, list) else [] if given is None else [given]:
            if isinstance(answer, int):
                encoded.append((answer,))
            elif not answer:
                raise _Unusable("an answer is empty")
            elif not self.tokenizer.has_text:
                encoded.append(self.tokenizer.encode(answer))
            else:
                encoded.append(self._suffix(text, moved + answer.removeprefix(moved)))
        # A member that continues another is already counted in it.
        sayable = min(self._architecture.d_vocab, self._architecture.d_vocab_out)
        distinct = dict.fromkeys(self._known(ids, sayable) for ids in encoded)
        return tuple(ids for ids in distinct if not any(ids[:n] in distinct for n in range(1, len(ids))))

    def _suffix(self, text: str, answer: str) -> Tokens:
        """Return the answer's ids, which follow the prompt's when the two are tokenized together."""
        if self._mend and lacks_space(text, answer):
            self._remarks.add("a missing space was put before an answer (set mend to false to keep it as written)")
            answer = " " + answer
        alone, joined = self._encode_prompt(text), self.tokenizer.encode(text + answer)
        if joined[: len(alone)] == alone and len(joined) > len(alone):
            return joined[len(alone) :]
        apart = self.tokenizer.encode(answer)
        if not apart or self.tokenizer.decode(alone + apart) != self.tokenizer.decode(joined):
            raise _Unusable("an answer merges with the prompt's last token")
        self._remarks.add("an answer would merge with the prompt's last token, so it was tokenized apart")
        return apart

    def _known(self, ids: Tokens, size: int = 0) -> Tokens:
        size = size or self._architecture.d_vocab
        if not all(0 <= token < size for token in ids):
            raise _Unusable(f"a token id is outside the vocabulary, 0 to {size - 1}")
        return ids

    def find(self, name: str, marker: str | int, ids: Tokens) -> int:
        """Return the index of a named position, or -1. A text stands for its last token."""
        marked = self._marked(name, marker, ids)
        return marked.last if marked else -1

    def _marked(self, name: str, marker: str | int, ids: Tokens) -> Marked | None:
        if not name.isidentifier() or name.lower() == "end":
            raise GlassboxError(
                "bad_dataset", f"A position cannot be called '{name}'. Use letters and digits, not 'end'."
            )
        if isinstance(marker, int):
            if -len(ids) <= marker < len(ids):
                return Marked(marker % len(ids), marker % len(ids))
        elif marker.strip():
            text, pattern = self.tokenizer.decode(ids), re.escape(marker.strip())
            matches = list(re.finditer(rf"(?<!\w){pattern}(?!\w)", text)) or list(re.finditer(pattern, text))
            if len(matches) > 1:
                self._remarks.add(f"the text of position {name} occurs more than once, and the last was taken")
            if matches:
                start, end = matches[-1].span()
                last = self._token_ending(text[:end], ids)
                if name != self._spec.pair:
                    return Marked(last, last)
                # A template marks a position by all the text up to it, which ends with a slot's value.
                filled = (end - len(value) for value in slot_texts(self._spec) if text.endswith(value, 0, end))
                start = min(filled, default=start)
                first = min(last, self._token_ending(text[:start].rstrip(" "), ids) + 1) if text[:start].strip() else 0
                return Marked(first, last, self.tokenizer.piece(ids[first]).startswith(" "))
        self._remarks.add(f"position {name} is not in the prompt")
        return None

    def _token_ending(self, start_of_text: str, ids: Tokens) -> int:
        def is_written(index: int) -> bool:
            return self.tokenizer.decode(ids[: index + 1]).startswith(start_of_text)

        return bisect_left(range(len(ids)), True, key=is_written)


def without_bos(ids: Tokens, bos: int | None) -> Tokens:
    return ids[next((i for i, token in enumerate(ids) if token != bos), len(ids)) :]
