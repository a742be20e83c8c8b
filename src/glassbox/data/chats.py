"""Renders a chat as text with the model's chat template, up to the point where the answer starts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from glassbox.core.errors import GlassboxError
from glassbox.core.tokenizer import Tokenizer
from glassbox.data.rows import Message, Prompt

_REPLY = "GlassboxReply"
"""Stands for the answer, so that the rendered text can be cut where the answer would begin."""
_END_OF_TURN = "GlassboxEndOfTurn"


class PromptText(NamedTuple):
    text: str
    reply_space: str | None = None
    """If the answer opens a reply, this is the space that the template puts before it, which may be empty."""
    has_opening: bool = False
    """Whether the text ends differently from the template's generation prompt."""


def as_chat(prompt: Prompt, system: str | None, prefill: str | None) -> Prompt:
    """Add a dataset's system prompt and prefill, unless the row has its own."""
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


def chat_text(
    tokenizer: Tokenizer, messages: Sequence[Message], options: Mapping[str, object], before_an_answer: bool
) -> PromptText:
    """Render a chat up to where the model speaks or, before an answer, up to where the template writes a reply.

    The two differ in a space, or in what a reasoning model's template writes first, such as an empty thought.
    """
    has_prefill = messages[-1]["role"] == "assistant"
    earlier, prefill = (messages[:-1], messages[-1]["content"]) if has_prefill else (messages, "")
    asked = tokenizer.render(messages, options)
    before_reply = ""
    if before_an_answer:
        with suppress(GlassboxError):  # Some templates cannot write an assistant's message.
            replied = tokenizer.render([*earlier, {"role": "assistant", "content": prefill + _REPLY}], options)
            before_reply = replied.rpartition(_REPLY)[0]
    if not before_reply:
        return PromptText(asked)
    if prefill:  # Many templates trim a message, which drops the white space that ends a prefill on its own.
        return PromptText(before_reply)
    if earlier and not before_reply.startswith(asked.rstrip()):
        # Take only what follows the last turn. Mistral's template, for one, drops the system prompt before a reply.
        marked = [*earlier[:-1], earlier[-1] | {"content": earlier[-1]["content"] + _END_OF_TURN}]
        after_turn = [
            tokenizer.render([*marked, *reply], options).rpartition(_END_OF_TURN)[2].partition(_REPLY)[0]
            for reply in (messages[len(earlier) :], [{"role": "assistant", "content": _REPLY}])
        ]
        before_reply = (
            asked.removesuffix(after_turn[0]) + after_turn[1] if asked.endswith(after_turn[0]) else before_reply
        )
    text = before_reply.removesuffix(" ")
    return PromptText(text, before_reply[len(text) :], has_opening=text.strip() != asked.strip())
