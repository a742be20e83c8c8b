"""A row as its author wrote it, and as the model will see it."""

import re

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from glassbox.core.schema import Schema
from glassbox.core.tokenizer import Tokens

Message = dict[str, str]
Prompt = StrictStr | list[StrictInt] | list[Message]
Answer = StrictStr | StrictInt | list[StrictStr | StrictInt]
Label = StrictStr | bool | int | float

DEFAULT_CORRUPTION = "corrupt"
"""The name of a row's corruption where it has just one."""


def label_text(label: Label) -> str:
    """So that a label from a CSV file, which is text, equals the one that a caller gives as a number or a truth."""
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return text.lower() if text.lower() in ("true", "false") else text


class Row(Schema):
    prompt: Prompt = Field(description="Text, chat messages, or token ids.")
    answer: Answer | None = Field(None, description="A text or a token id, or a list of either, meaning a set.")
    wrong: Answer | None = Field(None, description="What the answer is compared with, in the same form.")
    corrupt: Prompt | dict[str, Prompt] | None = Field(None, description="A prompt, or several by name.")
    label: Label | None = Field(None, description="The row's class.")
    positions: dict[str, StrictStr | StrictInt] = Field({}, description="A name for a text in the prompt, or an index.")
    template: str | int | None = Field(None, description="Rows with the same one share their means.")

    @property
    def corruptions(self) -> dict[str, Prompt]:
        if isinstance(self.corrupt, dict):
            return self.corrupt
        return {} if self.corrupt is None else {DEFAULT_CORRUPTION: self.corrupt}


class Example(BaseModel):
    """A tokenized row. These ids are stored, so a template that inserts today's date cannot change them later."""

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

    def index(self, position: int | str) -> int | None:
        """A position as an index into the prompt, if the row has it."""
        if isinstance(position, str):
            name, *offset = re.split(r"(?=[+-])", position)
            at = {"end": len(self.prompt) - 1, **self.positions}.get(name)
            return at if at is not None and 0 <= (at := at + sum(map(int, offset))) < len(self.prompt) else None
        return position % len(self.prompt) if -len(self.prompt) <= position < len(self.prompt) else None


class SetAside(BaseModel):
    row: int
    reason: str
