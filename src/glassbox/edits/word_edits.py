"""Splits a text or a chat into words, so that words can be replaced and the prompt put back together."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from glassbox.data.rows import Prompt

WordShape = Literal["number", "name", "word"]

_WORD = re.compile(r"(\w+)")


def word_shape(text: str) -> WordShape | None:
    """Classify a text as a number, a capitalized name or another word. Anything else gives None."""
    word = text.removeprefix(" ")
    if word.isdecimal():
        return "number"
    if not word.isalpha():
        return None
    return "name" if word[0].isupper() else "word"


@dataclass(frozen=True)
class WordSequence:
    """A text or a chat as a sequence of words. In a chat, the words of all messages are numbered consecutively."""

    words: tuple[str, ...]
    gaps: tuple[tuple[str, ...], ...]
    """For each message, the texts before, between and after its words."""
    roles: tuple[str, ...] | None
    """Each message's role, or None for plain text."""

    @classmethod
    def of(cls, prompt: Prompt) -> "WordSequence":
        messages = [message for message in prompt if isinstance(message, dict)]
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in messages]
        parts = [_WORD.split(text) for text in texts]
        return cls(
            words=tuple(word for of_text in parts for word in of_text[1::2]),
            gaps=tuple(tuple(of_text[::2]) for of_text in parts),
            roles=tuple(message["role"] for message in messages) or None,
        )

    @property
    def prompt(self) -> Prompt:
        words = iter(self.words)
        texts = [gaps[0] + "".join(next(words) + gap for gap in gaps[1:]) for gaps in self.gaps]
        if self.roles is None:
            return texts[0]
        return [{"role": role, "content": text} for role, text in zip(self.roles, texts, strict=True)]

    @property
    def text(self) -> str:
        """Return the prompt on one line, without a chat's template."""
        prompt = self.prompt
        if isinstance(prompt, str):
            return prompt
        return " | ".join(message["content"] for message in prompt if isinstance(message, dict))

    def continued(self, text: str) -> "WordSequence":
        """Return the prompt with a text after it. In a chat, that text is the assistant's."""
        prompt = self.prompt
        if isinstance(prompt, str):
            return WordSequence.of(prompt + text)
        messages = [message for message in prompt if isinstance(message, dict)]
        # The chat template writes any space that opens a reply.
        text = messages.pop()["content"] + text if messages[-1]["role"] == "assistant" else text.removeprefix(" ")
        return WordSequence.of([*messages, {"role": "assistant", "content": text}]) if text else self

    def behind(self, text: str) -> "WordSequence":
        """Return the prompt with a text before it. That text counts as no words, so the words keep their indices."""
        (first, *rest), *others = self.gaps
        return replace(self, gaps=((text + first, *rest), *others))

    def with_empty_reply(self) -> "WordSequence":
        return replace(self, gaps=(*self.gaps, ("",)), roles=(*(self.roles or ()), "assistant"))

    def with_words(self, words: Mapping[int, str]) -> "WordSequence":
        return replace(self, words=tuple(words.get(index, word) for index, word in enumerate(self.words)))

    def renamed(self, renaming: Mapping[str, str]) -> "WordSequence":
        """Replace some words everywhere in the prompt."""
        return replace(self, words=tuple(renaming.get(word, word) for word in self.words))
