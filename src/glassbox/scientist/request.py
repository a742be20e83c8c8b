"""The user's request to either scientist, and the setup and report that both share."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from glassbox.core.errors import GlassboxError, NameTaken, NoChatTemplate, suggest
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.records.primitives import TokensRecord
from glassbox.records.verification import UNVERIFIED
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import OBSERVED_ROWS
from glassbox.tools.lab import Lab
from glassbox.tools.replies import OverviewReply, ReportReply
from glassbox.tools.reply_dict import typed

_OPTIONS_OF_AN_ANSWER = {"mend", "space", "blank", "separator"}
"""These options of a dataset say how a prompt and its answer are read, so they apply to one prompt too."""


@dataclass(frozen=True)
class Request:
    model: str
    backend: str | None = None
    """By default, this is the investigation's own, or local-full for a new one."""
    task: str | None = None
    data: Path | Sequence[Path] | None = None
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
    dataset_options: Json = field(default_factory=dict)
    """A dataset's options, beside the three that have fields here."""

    @property
    def files(self) -> list[Path]:
        return [self.data] if isinstance(self.data, Path) else list(self.data or ())

    @property
    def of_dataset(self) -> Json:
        """Return all the dataset's options that were given."""
        given = {"candidates": self.candidates, "split_by": list(self.split_by), "pair": self.pair}
        return {name: value for name, value in given.items() if value} | self.dataset_options


@dataclass(frozen=True)
class Case:
    investigation: str
    question: str
    dataset: Json | None
    opened: tuple[LabClient, TokensRecord] | None = None
    """Where there is a dataset, this is a client for it, and its first experiment."""


@dataclass(frozen=True)
class Outcome:
    investigation: str
    report: ReportReply

    def dump(self) -> Json:
        return {"investigation": self.investigation, **self.report.dump()}


def investigation_name(request: Request) -> str:
    """Return the given name, or else one made of the model and the subject."""
    subject = request.task or _stem(request.files) or (request.question or "").lower()
    if request.prompt is not None:
        identity = request.prompt, request.answer, request.chat
        subject = f"{request.prompt.lower()[:32]}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:4]}"
    revision = f"-{request.options['revision'][:32]}" if request.options.get("revision") else ""
    words = f"{Path(request.model).resolve().name[-30:]}{revision}-{subject}"
    return request.name or re.sub(r"\W+", "-", words)[:80].strip("-")


def _stem(files: Sequence[Path]) -> str:
    return "-".join(file.stem for file in files)[:80]


def open_case(lab: Lab, request: Request, say: Say, needs_rows: bool) -> Case:
    """Name the investigation and its rows, load the model, and see how the rows are tokenized.

    If those names are taken by other rows or options, as after a file was edited, a number is added.
    """
    _require_one_subject(request, needs_rows)
    for number in count(1):
        case = _loaded(lab, request, say, f"-{number}" if number > 1 else "")
        if not case.dataset:
            break
        try:
            client = LabClient(lab, case.investigation, case.dataset, say)
            return replace(case, opened=(client, client.tokens(OBSERVED_ROWS, timed=True)))
        except NameTaken:
            say(
                f"  '{case.investigation}' has other rows or options as '{case.dataset['name']}'. These get a new name."
            )
    return case


def _loaded(lab: Lab, request: Request, say: Say, suffix: str) -> Case:
    dataset, question, name = None, request.question, investigation_name(request)
    if request.prompt is not None:
        question = question or f"How does the model answer {request.prompt[-300:]!r}?"
    elif request.task or request.data:
        dataset, default_question = _subject(lab, request)
        question = question or default_question
    assert question
    if suffix and dataset and request.name:
        dataset |= {"name": dataset["name"][:70] + suffix} | ({"task": request.task} if request.task else {})
    elif suffix:
        name = name[:70] + suffix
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
        if request.task or request.data or request.of_dataset.keys() - _OPTIONS_OF_AN_ANSWER:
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
    elif request.of_dataset and not (request.task or request.data):
        raise GlassboxError("bad_argument", "A dataset's options need its rows. Add --data FILE or --task NAME.")


def _store_prompt(lab: Lab, request: Request, investigation: str, say: Say) -> str:
    """Store the prompt with its answer, and return the dataset's name."""

    def stored(prompt: object) -> str:
        row = {"prompt": prompt} if request.answer is None else {"prompt": prompt, "answer": request.answer}
        return str(lab.run_experiment("tokens", row | request.of_dataset, investigation=investigation)["dataset"])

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


def close_on_own_attempt(lab: Lab, case: Case, client: LabClient) -> Outcome:
    """Write the report, whose verdict must not be of other rows or another model in the same investigation."""
    attempts = client.attempts()
    report = typed(lab.write_report(attempt=attempts[-1].id if attempts else None, investigation=case.investigation))
    if client.has_any_attempt and not attempts:
        caveat = "No attempt was made on these rows. The report's verdict is of an earlier one, on others."
        unverified: Json = {
            "verdict": UNVERIFIED,
            "explains": None,
            "steps": None,
            "mechanism": "untested",
            "circuit": [],
        }
        report = report.model_copy(update=unverified | {"caveats": [caveat]})
    return Outcome(case.investigation, report)


def _subject(lab: Lab, request: Request) -> tuple[Json, str]:
    """Return the dataset, and the question that goes with it."""
    options, files = request.of_dataset, request.files
    if files and not request.task:
        for file in files:
            if not os.path.isfile(file):  # noqa: PTH113  pathlib raises in a folder that is locked.
                raise GlassboxError("bad_file", f"There is no file '{file}'. Paths start from the working folder.")
        question = f"How does the model answer the prompts of {' and '.join(file.name for file in files)}?"
        path = str(files[0]) if len(files) == 1 else list(map(str, files))
        return {"name": _stem(files), "path": path, **options}, question
    tasks = typed(lab.backend_capabilities()).tasks or {}
    if request.data or request.task not in tasks:
        raise GlassboxError(
            "bad_argument", f"Give either --data FILE or --task NAME. {suggest(request.task or '', tasks)}"
        )
    return {"name": request.task, **options}, tasks[request.task].question
