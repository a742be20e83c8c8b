"""Holds what the user asks of either scientist, and the start and the end that both share."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from glassbox.core.errors import GlassboxError, NoChatTemplate, suggest
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.tools.lab import Lab
from glassbox.tools.replies import OverviewReply, ReportReply
from glassbox.tools.reply_dict import typed


@dataclass(frozen=True)
class Request:
    model: str
    backend: str | None = None
    """By default, this is the investigation's own, or local-full for a new one."""
    task: str | None = None
    data: Path | None = None
    candidates: bool = False
    split_by: Sequence[str] = ()
    pair: str | None = None
    question: str | None = None
    name: str | None = None
    budget: int = 40
    prompt: str | None = None
    answer: str | None = None
    chat: bool | None = None
    """By default, the prompt is a user's message if the model has a chat template."""
    options: Json = field(default_factory=dict)
    """These are more arguments of load_model. A continued investigation keeps those that are not given."""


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
    _require_one_subject(request, needs_rows)
    if request.prompt is not None:
        question = question or f"How does the model answer {request.prompt[-300:]!r}?"
    elif request.task or request.data:
        dataset, default_question = _subject(lab, request)
        question = question or default_question
    assert question
    subject = dataset["name"] if dataset else question.lower()
    if request.prompt is not None:
        digest = hashlib.sha256(ascii((request.prompt, request.answer, request.chat)).encode()).hexdigest()[:4]
        subject = f"{request.prompt.lower()[:32]}-{digest}"
    revision = f"-{request.options['revision'][:32]}" if request.options.get("revision") else ""
    words = f"{Path(request.model).resolve().name[-30:]}{revision}-{subject}"
    name = request.name or re.sub(r"\W+", "-", words)[:80].strip("-")
    say(f"Loading {request.model}")
    options = _load_options(lab, request, name)
    model = typed(
        lab.load_model(request.model, investigation=name, budget=request.budget, question=question, **options)
    )
    for note in model.entry.notes:
        say(f"  {note}")
    if request.prompt is not None:
        dataset = {"name": _store_prompt(lab, request, name, say)}
    return Case(name, question, dataset)


def _load_options(lab: Lab, request: Request, investigation: str) -> Json:
    """Lay the request's options over the investigation's own. A device replaces a layout, and the reverse."""
    try:
        overview = typed(lab.notebook_read(investigation=investigation))
        assert isinstance(overview, OverviewReply)
        earlier = overview.models.get(None)
    except GlassboxError as error:
        if error.code != "not_found":
            raise
        earlier = None
    if earlier is None:
        return {"backend": request.backend or "local-full", **request.options}
    backend = request.backend or earlier.backend
    kept = dict(earlier.options) if backend == earlier.backend else {}
    if request.options.keys() & {"device", "layout"}:
        kept = {name: value for name, value in kept.items() if name not in ("device", "layout")}
    return {"backend": backend, **kept, **request.options}


def _require_one_subject(request: Request, needs_rows: bool) -> None:
    if request.prompt is not None:
        if request.task or request.data or request.candidates or request.split_by or request.pair:
            raise GlassboxError("bad_argument", "--prompt takes no dataset, and none of its options. Leave one out.")
        if not request.prompt.strip():
            raise GlassboxError("bad_argument", "The prompt is empty. Give the text that the model goes on from.")
    elif request.answer is not None or request.chat is not None:
        raise GlassboxError("bad_argument", "--answer and --chat belong to a prompt. Add --prompt TEXT.")
    elif not (request.task or request.data) and (needs_rows or not request.question):
        raise GlassboxError(
            "bad_argument",
            'Give an example of the behavior with --prompt "TEXT", or rows with --data FILE or --task NAME. A question '
            "in words alone needs --scientist claude, which writes the rows itself.",
        )


def _store_prompt(lab: Lab, request: Request, investigation: str, say: Say) -> str:
    """Store the prompt with its answer, and return the dataset's name."""

    def stored(prompt: object) -> str:
        row = {"prompt": prompt} if request.answer is None else {"prompt": prompt, "answer": request.answer}
        return str(lab.run_experiment("tokens", row, investigation=investigation)["dataset"])

    if request.chat is False:
        return stored(request.prompt)
    try:
        name = stored([{"role": "user", "content": request.prompt}])
    except NoChatTemplate:
        if request.chat:
            raise GlassboxError("bad_argument", "This model has no chat template. Leave out --chat.") from None
        return stored(request.prompt)
    say("  The prompt is taken as a user's message. For plain text, add --no-chat.")
    return name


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
