"""Implements the tokenizer protocol for transformers' tokenizers, and for models that have none."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from typing import Any

import jinja2

from glassbox.backends.identity import digest
from glassbox.core.errors import GlassboxError, NoChatTemplate
from glassbox.core.tokenizer import STRAY_BYTE, Tokenizer, Tokens, spelled

_OURS = ("messages", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize", "strftime_now")
_DATE = datetime(2024, 7, 26)
"""A chat template that prints the date gets this one, so that a row has the same tokens on every day.

It is the date that Llama 3's templates fall back on.
"""
_SAMPLE_TEXT = " It's 12,345.6, ISN'T it?\n\n\tcamelCase  x_1/y=(\"Ünï\u0301\") 北京 🍕 "
"""A tokenizer's normalizer, its splitting pattern and its added special tokens all show in this text's ids."""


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
        raise GlassboxError("bad_dataset", f"The chat template refuses a row: {error!s:.200}. Fix it.") from None


@cache
def with_fixed_date(template: str) -> str:
    """Shadow the function that gives a template the present time. transformers lets no callable into a template."""
    if "strftime_now" not in template:
        return template
    values = {f"%{code}": _DATE.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpRSTuwxXyYzZ"}
    values |= {f"%-{code}": values[f"%{code}"].lstrip("0") or "0" for code in "dHIjmMS"}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def end_ids(settings: object) -> frozenset[int]:
    """Return the ids at which a tokenizer or a generation config stops. A chat model has several."""
    ids = getattr(settings, "eos_token_id", None)
    return frozenset([] if ids is None else [ids] if isinstance(ids, int) else ids)


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    if not isinstance(tokenizer, HubTokenizer):
        return digest(None)
    inner = tokenizer.inner
    ids = [inner(text).input_ids for text in (_SAMPLE_TEXT, _SAMPLE_TEXT.strip(), f"a {inner.eos_token} b")]
    added = sorted(inner.get_added_vocab().items())
    return digest(
        [tokenizer.vocabulary_digest, added, inner.bos_token_id, inner.eos_token_id, inner.chat_template, ids]
    )


class HubTokenizer:
    has_text = True

    def __init__(self, tokenizer: Any) -> None:
        self.inner = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.ends = end_ids(tokenizer)
        self.adds_bos = self.bos is not None and tokenizer("a").input_ids[:1] == [self.bos]
        self._anchor = self.encode("a")

    @cached_property
    def vocabulary_digest(self) -> str:
        """Hash the tokens, with their merges or scores."""
        if not hasattr(self.inner, "backend_tokenizer"):
            return digest(self.inner.get_vocab())
        model = json.loads(self.inner.backend_tokenizer.to_str())["model"]
        return digest([model.get("vocab"), model.get("merges")])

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
        def render(chat: list[dict[str, str]], **more: Any) -> object:
            template = with_fixed_date(self.inner.get_chat_template())
            return self.inner.apply_chat_template(chat, chat_template=template, tokenize=False, **more)

        return rendered(self.inner.chat_template, messages, options, render)


class NumberTokenizer:
    """The tokenizer of a model that has none. A token's text is its id, and a text is ids separated by spaces."""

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
