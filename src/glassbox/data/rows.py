"""`Row` is a dataset row as the user wrote it, and `Example` is the same row tokenized."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from glassbox.core.schema import Schema
from glassbox.core.sites import position_index
from glassbox.core.tokenizer import Tokens

Message = dict[str, str]
Prompt = StrictStr | list[StrictInt] | list[Message]
Answer = StrictStr | StrictInt | list[StrictStr | StrictInt]
Label = StrictStr | bool | int | float
Span = tuple[int, int]
"""The start and the end of some characters in a text."""

DEFAULT_CORRUPTION = "corrupt"
"""The name of a row's corruption if it has only one."""


def is_ids(prompt: Prompt) -> bool:
    return isinstance(prompt, list) and not any(isinstance(item, dict) for item in prompt)


def members(answer: Answer | None) -> list[str | int]:
    return answer if isinstance(answer, list) else [] if answer is None else [answer]


def label_text(label: Label) -> str:
    """Spell a label so that one from a CSV file, which is text, equals one that is given as a number or a boolean."""
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return text.lower() if text.lower() in ("true", "false") else text


def label_texts(labels: Sequence[Label]) -> list[str]:
    """Spell a column's labels. Texts that differ stay distinct, even "True" and "TRUE"."""
    spellings = Counter(label_text(label) for label in set(labels) if isinstance(label, str))
    return [
        label if isinstance(label, str) and spellings[label_text(label)] > 1 else label_text(label) for label in labels
    ]


def label_among(label: Label, texts: Container[str]) -> str:
    """Spell a label that a caller names as `label_texts` spelled it."""
    return label if isinstance(label, str) and label in texts else label_text(label)


class Row(Schema):
    prompt: Prompt = Field(description="Text, chat messages, or token ids.")
    answer: Answer | None = Field(None, description="A text or a token id, or a list of either, meaning a set.")
    wrong: Answer | None = Field(None, description="What the answer is compared with, in the same form.")
    corrupt: Prompt | dict[str, Prompt] | None = Field(None, description="A prompt, or several by name.")
    label: Label | None = Field(None, description="The row's class.")
    positions: dict[str, StrictStr | StrictInt] = Field({}, description="A name for a text in the prompt, or an index.")
    template: str | int | None = Field(None, description="Rows with the same one share their means.")
    columns: dict[str, Label] = Field({}, description="The user's other columns, by which results can be split.")
    spans: dict[str, Span] = Field(
        default_factory=dict, description="Where the lab put a position's text.", exclude_if=lambda spans: not spans
    )

    original: str | None = Field(
        None, description="The prompt in the file, if a layout has changed it.", exclude_if=lambda text: text is None
    )

    @property
    def text_answers(self) -> list[str]:
        return [each for each in (*members(self.answer), *members(self.wrong)) if isinstance(each, str) and each]

    @property
    def corruptions(self) -> dict[str, Prompt]:
        if isinstance(self.corrupt, dict):
            return self.corrupt
        return {} if self.corrupt is None else {DEFAULT_CORRUPTION: self.corrupt}


class Marked(NamedTuple):
    """The tokens that spell the text of a named position."""

    first: int
    last: int
    opens_with_space: bool = False


class Example(BaseModel):
    """A tokenized row. Its ids are stored, so a later change to the tokenizer or template cannot alter them."""

    model_config = ConfigDict(frozen=True)

    row: int
    text: str
    prompt: Tokens
    corrupt: dict[str, Tokens] = {}
    answers: tuple[Tokens, ...] = ()
    wrongs: tuple[Tokens, ...] = ()
    label: Label | None = None
    positions: dict[str, int] = {}
    template: str
    columns: dict[str, Label] = Field(default_factory=dict, exclude_if=lambda columns: not columns)
    marked: dict[str, Marked] = Field(default_factory=dict, exclude=True)
    """Pairing replaces all of a position's text. This is known only while the dataset is built."""
    spans: dict[str, tuple[int, ...]] = Field(default_factory=dict, exclude=True)
    """A program's step may name several tokens. `positions` then has the last of them."""

    def index(self, position: int | str) -> int | None:
        """Return a position as an index into the prompt, or None if the row lacks it."""
        return position_index(position, self.positions, len(self.prompt))

    def index_of(self, position: int | str) -> int:
        """Return the index of a position that the row is known to have."""
        index = self.index(position)
        assert index is not None, f"rows without the position {position} must be dropped first"
        return index

    def span_of(self, position: int | str) -> tuple[int, ...]:
        """Return the indices of all the tokens at a position that the row is known to have."""
        last = self.index_of(position)
        span = self.spans.get(re.split("[+-]", str(position))[0], (last,))
        shifted = (index + last - span[-1] for index in span)
        return tuple(index for index in shifted if index >= 0)


class SetAside(BaseModel):
    row: int
    reason: str
