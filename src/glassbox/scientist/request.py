"""What the user asks of either scientist, and the start that they share: the model loaded and the rows named."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.tools.lab import Lab


@dataclass(frozen=True)
class Request:
    model: str
    backend: str = "local-full"
    task: str | None = None
    data: Path | None = None
    candidates: bool = False
    split_by: Sequence[str] = ()
    pair: str | None = None
    question: str | None = None
    name: str | None = None
    budget: int = 40


@dataclass(frozen=True)
class Case:
    investigation: str
    question: str
    dataset: Json | None


def open_case(lab: Lab, request: Request, say: Say, needs_rows: bool) -> Case:
    dataset, question = _subject(lab, request) if needs_rows or request.task or request.data else (None, None)
    if not (question := request.question or question):
        raise GlassboxError("bad_argument", "Give a question after the model, or --data FILE or --task NAME.")
    words = f"{Path(request.model).resolve().name[-30:]}-{dataset['name'] if dataset else question.lower()}"
    name = request.name or re.sub(r"\W+", "-", words)[:80].strip("-")
    say(f"Loading {request.model}")
    options: Json = {"backend": request.backend, "budget": request.budget, "question": question}
    for note in lab.load_model(request.model, investigation=name, **options)["notes"]:
        say(f"  {note}")
    return Case(name, question, dataset)


def _subject(lab: Lab, request: Request) -> tuple[Json, str]:
    """The dataset, and the question that goes with it."""
    given = {"candidates": request.candidates, "split_by": list(request.split_by), "pair": request.pair}
    options = {name: value for name, value in given.items() if value}
    if request.data and not request.task:
        if not request.data.is_file():
            raise GlassboxError("bad_file", f"There is no file '{request.data}'. Paths start from the working folder.")
        question = f"How does the model answer the prompts of {request.data.name}?"
        return {"name": request.data.stem[:80], "path": str(request.data), **options}, question
    tasks = lab.backend_capabilities()["tasks"]
    if request.data or request.task not in tasks:
        raise GlassboxError(
            "bad_argument", f"Give either --data FILE or --task NAME. {suggest(request.task or '', tasks)}"
        )
    return {"name": request.task, **options}, tasks[request.task]["question"]
