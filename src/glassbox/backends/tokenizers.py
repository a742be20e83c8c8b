"""The tokenizer protocol, over a transformers tokenizer or over none."""

from collections.abc import Mapping, Sequence
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.tokenizer import Tokens


def chat_options(template: object, messages: Sequence[Mapping[str, str]]) -> dict[str, Any]:
    """A last message by the assistant is a prefill, which the model continues."""
    if not template:
        raise GlassboxError("bad_dataset", "This model has no chat template. Give the prompts as text.")
    prefill = messages[-1]["role"] == "assistant"
    return {"add_generation_prompt": not prefill, "continue_final_message": prefill}


class HubTokenizer:
    has_text = True

    def __init__(self, tokenizer: Any) -> None:
        self.inner = tokenizer
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self.adds_bos = self.bos is not None and tokenizer("a").input_ids[:1] == [self.bos]
        self._anchor = self.encode("a")

    def encode(self, text: str) -> Tokens:
        return tuple(self.inner.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(list(ids), clean_up_tokenization_spaces=False))

    def piece(self, token: int) -> str:
        # SentencePiece drops the space that opens a text, so decode the token behind another.
        return self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        options = chat_options(self.inner.chat_template, messages)
        return str(self.inner.apply_chat_template(list(map(dict, messages)), tokenize=False, **options))


class NumberTokenizer:
    """For a model without a tokenizer: a token's text is its id, and a text is ids with spaces between."""

    bos: int | None = None
    eos: int | None = None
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

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        raise GlassboxError("bad_dataset", "This model has no tokenizer, so no chat template. Give token ids.")
