"""`DatasetSpec`, with which a caller describes a dataset, and the built-in tasks, which are stored descriptions."""

import hashlib
import json
from importlib.resources import files
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json
from glassbox.data.cells import Numbers
from glassbox.data.layouts import LayoutOptions
from glassbox.data.templates import TemplateOptions

MAX_ROWS = 200_000
_SOURCES = ("path", "rows", "templates", "task")


class DatasetSpec(TemplateOptions, LayoutOptions):
    """Where a dataset's rows come from, how they are read and tokenized, and which of them are held out."""

    name: str = Field(min_length=1, max_length=80, description="The dataset's name, by which later calls refer to it.")
    path: str | list[str] | None = Field(
        None,
        description="A JSON Lines, JSON, CSV, TSV, text, Parquet or xlsx file. With several files, each file's name "
        "is the class label of its rows.",
    )
    rows: list[Json] | None = Field(
        None, description="Rows, each with prompt and any of answer, wrong, corrupt, label, positions, template."
    )
    task: str | None = Field(
        None, description="A built-in task or a stored dataset, to be stored under this name with these options."
    )
    count: int = Field(128, ge=1, le=MAX_ROWS, description="How many rows to draw from templates.")
    seed: int = Field(0, description="The random seed.")
    holdout: float = Field(0.5, ge=0, le=1, description="The share of rows held out (sealed) for verification.")
    split_by: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = Field(
        [], description="Hold out whole groups of rows that share a template, answer, column or a position's token."
    )
    corruption: str | None = Field(None, description="The kind of counterfactual to use. By default the first.")
    candidates: bool = Field(False, description="True makes the task a forced choice between answer and wrong.")
    only_correct: bool = Field(False, description="True sets aside the rows that the model gets wrong.")
    bos: bool | None = Field(None, description="True or false forces exactly one BOS token or none.")
    columns: dict[str, str] = Field(
        {},
        description='Maps a field of a row to its column, as {"corrupt": "corrupted_hard"}. With "prompt": "", answer '
        "and wrong are whole sentences.",
    )
    mark: dict[str, str] = Field(
        {}, description='Maps a position\'s name to the column with its text, as {"subject": "noun"}.'
    )
    pair: str | None = Field(
        None,
        description='Take each counterfactual from another row: "rows" takes its whole prompt, and a position\'s name '
        "takes only its text there.",
    )
    chat: dict[str, bool | int | str] = Field({}, description="Options of the chat template, such as enable_thinking.")
    system: str | None = Field(None, description="A system prompt. It makes each text prompt a user's message.")
    prefill: str | None = Field(None, description="The start of the reply. It makes a text prompt a chat.")
    numbers: Numbers | None = Field(None, description="Whether answers that are bare numbers are text or ids.")
    encoding: str | None = Field(None, description="A text file's encoding, such as cp1252, if not UTF-8.")
    mend: bool = Field(True, description="False leaves the whitespace between prompt and answer as it is written.")
    space: bool | None = Field(
        None,
        description="Whether to add a space between a prompt and an answer that have none. By default, the spelling "
        "that the model finds more likely is used.",
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_null_sources(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None or name not in _SOURCES}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(self.sources) > 1:
            raise ValueError(f"A dataset has one source, but this has {' and '.join(self.sources)}")
        if self.space and not self.mend:
            raise ValueError("space adds spaces, and mend: false keeps them as they are written. Leave one out")
        return self

    @property
    def has_whole_sentences(self) -> bool:
        """Return whether the rows have no prompt column, so that `answer` and `wrong` are whole sentences."""
        return self.columns.get("prompt") == "" and not self.prompt_template

    @property
    def sources(self) -> list[str]:
        return [source for source in _SOURCES if source in self.model_fields_set]


def single_prompt_name(given: Json) -> str:
    """Return the name under which a single prompt is stored."""
    return f"prompt-{hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:8]}"


class Task(BaseModel):
    """A built-in task is a dataset's description, with what it is about."""

    area: str
    about: str
    question: str
    dataset: Json


def tasks() -> dict[str, Task]:
    paths = sorted((files("glassbox.data") / "tasks").iterdir(), key=lambda path: path.name)
    return {
        path.name.removesuffix(".json"): Task.model_validate_json(path.read_bytes())
        for path in paths
        if path.name.endswith(".json")
    }


def spec_from_task(spec: DatasetSpec, task: str) -> DatasetSpec:
    """Return a task's description, under the caller's name and options."""
    known = tasks()
    if task not in known:
        raise GlassboxError("bad_dataset", f"There is no built-in task '{task}'. {suggest(task, known)}")
    return DatasetSpec.model_validate({**known[task].dataset, **spec.model_dump(exclude_unset=True, exclude={"task"})})
