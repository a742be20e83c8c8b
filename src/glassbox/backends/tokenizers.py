"""Implements the tokenizer protocol, over a transformers tokenizer or over none."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jinja2

from glassbox.core.errors import GlassboxError, NoChatTemplate
from glassbox.core.tokenizer import STRAY_BYTE, Tokens, spelled

_OURS = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")


def rendered(
    template: object,
    messages: Sequence[Mapping[str, str]],
    options: Mapping[str, object],
    render: Callable[..., object],
) -> str:
    """Render a chat. A last message by the assistant is a prefill, which the model continues."""
    if not template:
        raise NoChatTemplate("bad_dataset", "This model has no chat template. Give the prompts as text.")
    for name in options:
        if name in _OURS or not re.search(rf"\b{re.escape(name)}\b", str(template)):
            raise GlassboxError("bad_dataset", f"chat: this model's template has no option '{name}'. Leave it out.")
    prefill = messages[-1]["role"] == "assistant"
    modes = {"add_generation_prompt": not prefill, "continue_final_message": prefill}
    try:
        return str(render(list(map(dict, messages)), **options, **modes))
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        raise GlassboxError("bad_dataset", f"The chat template refuses a row: {error!s:.200}. Mend it.") from None


def end_ids(settings: object) -> frozenset[int]:
    """Return the ids at which a tokenizer or a generation config stops. A chat model has several."""
    ids = getattr(settings, "eos_token_id", None)
    return frozenset([] if ids is None else [ids] if isinstance(ids, int) else ids)


class HubTokenizer:
    has_text = True

    def __init__(self, tokenizer: Any) -> None:
        self.inner = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.ends = end_ids(tokenizer)
        self.adds_bos = self.bos is not None and tokenizer("a").input_ids[:1] == [self.bos]
        self._anchor = self.encode("a")

    def encode(self, text: str) -> Tokens:
        return tuple(self.inner.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(list(ids), clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        # SentencePiece drops the space that opens a text, so decode the token behind another.
        text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
        return ("\ufffd" in text and self._with_stray_bytes(token)) or text

    def _with_stray_bytes(self, token: int) -> str | None:
        """A vocabulary has either a token for each byte, or an alphabet in which each letter stands for one."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        name = self.inner.convert_ids_to_tokens(token)
        if STRAY_BYTE.fullmatch(name):
            return str(name)
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        return spelled(bytes(map(byte_of.__getitem__, name))) if byte_of.keys() >= set(name) else None

    def render(self, messages: Sequence[Mapping[str, str]], options: Mapping[str, object]) -> str:
        render = partial(self.inner.apply_chat_template, tokenize=False)
        return rendered(self.inner.chat_template, messages, options, render)


class NumberTokenizer:
    """Serves a model without a tokenizer. A token's text is its id, and a text is ids with spaces between."""

    bos: int | None = None
    ends: frozenset[int] = frozenset()
    adds_bos = False
    has_text = False

    def encode(self, text: str) -> Tokens:
        if not all(word.isascii() and word.isdigit() for word in text.split()):
            raise GlassboxError(
                "bad_dataset", "This model has no tokenizer. Give token ids, or put its tokenizer's files beside it."
            )
        return tuple(map(int, text.split()))

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def piece(self, token: int) -> str:
        return str(token)

    def render(self, messages: Sequence[Mapping[str, str]], options: Mapping[str, object]) -> str:
        raise NoChatTemplate("bad_dataset", "This model has no tokenizer, so no chat template. Give token ids.")
