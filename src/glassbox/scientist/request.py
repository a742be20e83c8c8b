"""Holds what the user asks of either scientist, and the start and the end that both share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.tools.lab import Lab
from glassbox.tools.replies import ReportReply
from glassbox.tools.reply_dict import typed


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


@dataclass(frozen=True)
class Outcome:
    investigation: str
    report: ReportReply

    def dump(self) -> Json:
        return {"investigation": self.investigation, **self.report.dump()}


def open_case(lab: Lab, request: Request, say: Say, needs_rows: bool) -> Case:
    """Name the investigation and its rows, and load the model."""
    dataset, question = None, request.question
    if needs_rows or request.task or request.data:
        dataset, default_question = _subject(lab, request)
        question = question or default_question
    if not question:
        raise GlassboxError("bad_argument", "Give a question after the model, or --data FILE or --task NAME.")
    words = f"{Path(request.model).resolve().name[-30:]}-{dataset['name'] if dataset else question.lower()}"
    name = request.name or re.sub(r"\W+", "-", words)[:80].strip("-")
    say(f"Loading {request.model}")
    reply = lab.load_model(
        request.model, investigation=name, backend=request.backend, budget=request.budget, question=question
    )
    for note in typed(reply).entry.notes:
        say(f"  {note}")
    return Case(name, question, dataset)


def close_case(lab: Lab, case: Case) -> Outcome:
    """Write the report."""
    return Outcome(case.investigation, typed(lab.write_report(investigation=case.investigation)))


def _subject(lab: Lab, request: Request) -> tuple[Json, str]:
    """Return the dataset, and the question that goes with it."""
    given = {"candidates": request.candidates, "split_by": list(request.split_by), "pair": request.pair}
    options = {name: value for name, value in given.items() if value}
    if request.data and not request.task:
        if not request.data.is_file():
            raise GlassboxError("bad_file", f"There is no file '{request.data}'. Paths start from the working folder.")
        question = f"How does the model answer the prompts of {request.data.name}?"
        return {"name": request.data.stem[:80], "path": str(request.data), **options}, question
    tasks = typed(lab.backend_capabilities()).tasks or {}
    if request.data or request.task not in tasks:
        raise GlassboxError(
            "bad_argument", f"Give either --data FILE or --task NAME. {suggest(request.task or '', tasks)}"
        )
    return {"name": request.task, **options}, tasks[request.task].question
