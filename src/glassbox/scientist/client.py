"""The built-in scientist's interface to the nine tools, with typed records and budget checks.

An experiment that the notebook already has is read back instead of run again, so an interrupted scientist can simply
start over.
"""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, Literal, TypeVar

from glassbox.core.architecture import Kind
from glassbox.core.errors import BackendLacks, GlassboxError
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.core.site_names import parse_sites
from glassbox.core.sites import Head, Site
from glassbox.core.thresholds import MIN_VERDICT_ROWS
from glassbox.records.claims import Statement
from glassbox.records.entries import ExperimentEntry, NoteEntry, NoteKind, VerificationEntry
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import ProgramRecord, TokensRecord
from glassbox.records.verification import VerificationRecord
from glassbox.scientist.constants import BRIEF_SHARE, MIN_EXPERIMENT_ROWS, MIN_SHARE, ROWS, SHORT_PROMPT, SHOWN_SITES
from glassbox.tools.lab import Lab
from glassbox.tools.replies import ExperimentReply, OverviewReply, RecordReply, VerificationReply
from glassbox.tools.reply_dict import typed

T = TypeVar("T")
R = TypeVar("R", bound=ExperimentRecord)

Alignments = Mapping[str, list[str]]
Mode = Literal["mean", "resample"]

_KEPT_FOR_VERIFYING = 1
_DOES_NOT_APPLY = ("bad_argument", "bad_dataset", "bad_site", "bad_program", "unsupported")


class LabClient:
    """Calls the tools for one dataset.

    An experiment is named by its record's type, and its sites are `Site` objects.
    """

    def __init__(self, lab: Lab, investigation: str, dataset: Json, say: Say) -> None:
        self.say = say
        self._lab = lab
        self._investigation = investigation
        self._dataset = dataset
        overview = typed(lab.notebook_read(investigation=investigation))
        assert isinstance(overview, OverviewReply)
        self._entries = list(overview.notebook.entries)
        self._budgets = [overview.budget]
        """The last is the present one. Clients for other options share this list, as they do the entries."""
        self._checked: set[str] = set()
        """The lab has these datasets, and was asked whether they are these rows. It need not build them again."""
        self._used: set[str] = set()
        """This run has worked on these datasets. The investigation may have others."""
        self.verified: list[VerificationRecord] = []
        """What `verify` has returned in this run. The notebook may hold later attempts of an interrupted one."""
        self.longest = 1
        self.is_brief = False
        """A brief investigation takes fewer rows, places sites only at the last token, and tries no selector."""
        self.folder = Path()
        """The investigation's, once an experiment has run."""
        self._has_pairs = False
        self._held_out: int | None = None
        """Templates draw as many held-out rows as are needed, and then this is None."""
        self.model = overview.models[None]
        capabilities = typed(lab.backend_capabilities(backend=self.model.backend))
        self._offered = set(capabilities.backends[self.model.backend].primitives)

    def with_options(self, suffix: str, **options: Any) -> "LabClient":
        """Return a client for the same rows with more options, which are stored under another name."""
        name = self._dataset["name"]
        source = {} if self._dataset.keys() & {"path", "rows"} else {"task": name}
        other = copy(self)
        other._dataset = source | self._dataset | options | {"name": f"{name[:60]}-{suffix}"}
        return other

    def on_rows(self, suffix: str, rows: list[Json]) -> "LabClient":
        """Return a client for some rows that are read as these are, with none held out."""
        other = self.with_options(suffix, rows=rows, holdout=0)
        other._dataset = {key: value for key, value in other._dataset.items() if key not in ("path", "task", "pair")}
        return other

    def briefly_on(self, dataset: Json) -> "LabClient":
        """Return a client for a brief investigation of other rows."""
        other = copy(self)
        other._dataset, other.is_brief = dataset, True
        return other

    @property
    def paired(self) -> "LabClient":
        """Return a client whose rows have corrupt prompts. If these have none, they are paired with each other."""
        return self if self._has_pairs else self.with_options("paired", pair="rows")

    @property
    def groups(self) -> list[str]:
        """List the groups of sites that a circuit is made of in this model."""
        kinds: dict[str, Kind] = {"heads": "head", "mlps": "mlp"}
        return [group for group, kind in kinds.items() if self.model.architecture.points(kind)]

    @property
    def is_large(self) -> bool:
        return self.model.architecture.is_large

    def rows(self, count: int, least: int = MIN_EXPERIMENT_ROWS) -> int:
        """Return how many rows to take where this many short prompts would do."""
        rows = min(count, max(least, int(count * MIN_SHARE), count * SHORT_PROMPT // self.longest))
        takes_fewer = self.is_brief or (self.is_large and count <= ROWS)
        return min(rows, max(least, int(count * BRIEF_SHARE))) if takes_fewer else rows

    def parsed(self, names: Sequence[str]) -> list[Site]:
        return parse_sites(names, self.model.architecture)

    def offers(self, kind: type[ExperimentRecord]) -> bool:
        """Return whether the backend has a primitive, and has not refused it."""
        return kind.PRIMITIVE in self._offered

    def affords(self, experiments: int) -> bool:
        left = self._budgets[-1].left
        return left is None or left - _KEPT_FOR_VERIFYING >= experiments

    # Experiments

    def tokens(self, rows: int, timed: bool = False) -> TokensRecord:
        """Run tokens, which is free. It is never read back, so the lab checks that the name still means these rows."""
        record = self._run(TokensRecord, {"rows": rows, "timed": True} if timed else {"rows": rows})
        self.longest = record.summary.lengths[1]
        self._has_pairs = bool(record.summary.corruptions)
        self._held_out = None if record.summary.draws_fresh_rows else record.summary.sealed
        return record

    def run(self, kind: type[R], *, reserve: int = 0, **params: Any) -> R | None:
        """Return an experiment's record, or None if the budget does not allow it and `reserve` more."""
        params = {name: _spelled(value) for name, value in params.items()}
        # What is saved needs a name that is not taken. Each time, the same call comes to the same one.
        stem, number = params.get("name"), 1
        while not (recalled := self.recalled(kind, params)) and stem and self._has_saved(params["name"]):
            number += 1
            params["name"] = f"{stem}_{number}"
        if recalled:
            return recalled
        is_free = kind is ProgramRecord
        return self._run(kind, params) if is_free or self.affords(1 + reserve) else None

    def try_to_run(self, kind: type[R], *, reserve: int = 0, **params: Any) -> R | None:
        """Do as `run` does, but also return None if these rows or this model do not allow the experiment."""
        try:
            return self.run(kind, reserve=reserve, **params)
        except GlassboxError as error:
            if error.code not in _DOES_NOT_APPLY:
                raise
            if isinstance(error, BackendLacks):
                self._offered.discard(kind.PRIMITIVE)
            self.say(f"  {kind.PRIMITIVE} does not apply: {error.message}")
            return None

    def recalled(self, kind: type[R], params: Json | None = None) -> R | None:
        """Return the first such experiment on this dataset and model. Without `params`, any will do."""
        for entry in self._entries:
            if not isinstance(entry, ExperimentEntry) or entry.dataset != self._dataset["name"]:
                continue
            if entry.model is None and entry.primitive == kind.PRIMITIVE and params in (None, entry.params):
                return self._read(entry.id, kind)
        return None

    def _has_saved(self, name: str) -> bool:
        saved = (entry.params.get("name") for entry in self._entries if isinstance(entry, ExperimentEntry))
        return name.lower() in (str(each).lower() for each in saved)

    def effects(self, record: ExperimentRecord) -> dict[Site, float]:
        """Return an experiment's effects by site. Those that are of no site, such as the biases', are left out."""
        effects = {}
        for name, effect in record.effects.items():
            with suppress(GlassboxError):
                (site,) = parse_sites(name, self.model.architecture)
                effects[site] = effect
        return effects

    def strongest(self, record: ExperimentRecord) -> dict[Site, float]:
        """Return the same, with the largest effects of either sign first."""
        return dict(sorted(self.effects(record).items(), key=lambda item: -abs(item[1])))

    def _run(self, kind: type[R], params: Json) -> R:
        name = self._dataset["name"]
        dataset = name if name in self._checked else self._dataset
        reply = typed(self._lab.run_experiment(kind.PRIMITIVE, dataset, params, investigation=self._investigation))
        assert isinstance(reply, ExperimentReply) and isinstance(reply.record, kind)
        self._checked.add(name)
        self._used.add(name)
        self.folder = Path(reply.receipt.record).parents[1]
        self._entries.append(reply.entry)
        self._budgets.append(reply.receipt.budget)
        return reply.record

    def _read(self, id: str, kind: type[T]) -> T:
        reply = typed(self._lab.notebook_read(id, investigation=self._investigation))
        assert isinstance(reply, RecordReply) and isinstance(reply.record, kind)
        return reply.record

    # Verification and the notebook

    @property
    def has_any_attempt(self) -> bool:
        return any(isinstance(entry, VerificationEntry) for entry in self._entries)

    def attempts(self) -> list[VerificationRecord]:
        """List this model's attempts so far, on the datasets that this run has used."""
        entries = [entry for entry in self._entries if isinstance(entry, VerificationEntry) and entry.model is None]
        return [self._read(entry.id, VerificationRecord) for entry in entries if entry.dataset in self._used]

    @property
    def has_rows_for_an_attempt(self) -> bool:
        """A first attempt is always made, since even too few rows can show something."""
        spent = sum(attempt.rows for attempt in self.attempts() if attempt.dataset == self._dataset["name"])
        return not spent or self._held_out is None or self._held_out - spent >= MIN_VERDICT_ROWS

    def verify(
        self, predict: str, circuit: Sequence[Site], variables: Alignments, selectors: Alignments, ablation: Mode
    ) -> VerificationRecord | None:
        """Return the attempt at this hypothesis, or None if there was none and the budget or the rows are spent."""
        self._used.add(self._dataset["name"])
        for attempt in self.attempts():
            tested = {step: result.sites for step, result in attempt.variables.items()}
            is_same = (_code(attempt.predict), attempt.circuit, tested) == (_code(predict), names(circuit), variables)
            if is_same and attempt.dataset == self._dataset["name"]:
                self.verified.append(attempt)
                return attempt
        if not self.has_rows_for_an_attempt:
            self.say("  Too few held-out rows are left for another attempt, so the last one stands. Add rows.")
            return None
        if self._budgets[-1].left == 0:
            return None
        reply = typed(
            self._lab.verify_hypothesis(
                self._dataset,
                predict,
                names(circuit),
                variables={**variables},
                selectors={**selectors},
                ablation=ablation,
                details=True,  # The report draws each member's importance.
                investigation=self._investigation,
                rows=MIN_VERDICT_ROWS if self.is_brief else ROWS,
            )
        )
        assert isinstance(reply, VerificationReply)
        self._budgets.append(reply.receipt.budget)
        self._entries.append(reply.entry)
        self.verified.append(reply.record)
        return reply.record

    def write(self, kind: NoteKind, text: str, cites: Sequence[str] = (), statements: Sequence[Statement] = ()) -> None:
        """Add a note, unless an earlier run did.

        A stored note has its references filled in, so its start and what it cites are compared.
        """
        start = text.partition("{")[0]
        cited = {*cites, *re.findall(r"\{([ev]\d+)\.", text)}
        notes = [entry for entry in self._entries if isinstance(entry, NoteEntry) and entry.kind == kind]
        note = next((note for note in notes if note.text.startswith(start) and cited <= set(note.cites)), None)
        if note is None:
            reply = self._lab.notebook_append(
                text, kind=kind, cites=list(cites), statements=list(statements), investigation=self._investigation
            )
            note = typed(reply).entry
        self.say(f"  {note.text.splitlines()[0]}")


def names(sites: Iterable[Site]) -> list[str]:
    return [site.name for site in sites]


def listed(sites: Sequence[Site]) -> str:
    """Name a few sites, or count many."""
    nouns = {site.plural for site in sites}
    noun = nouns.pop() if len(nouns) == 1 else "sites"
    return ", ".join(names(sites)) if len(sites) <= SHOWN_SITES else f"{len(sites)} {noun}"


def quoted(id: str, sites: Iterable[Site]) -> str:
    """Write sites for a finding, each with a reference to its effect in an experiment."""
    return ", ".join(
        f"{'head ' if isinstance(site, Head) else ''}{site.stem} ({{{id}.effects[{site.name}]}})" for site in sites
    )


def _code(source: str) -> str:
    """Return a program without its docstrings. Other words about the same program do not need another attempt."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(tree)


def _spelled(value: Any) -> Any:
    """Give a parameter as a tool takes it, with sites by their names."""
    if isinstance(value, list):
        return list(map(_spelled, value))
    return value.name if isinstance(value, Site) else value
