"""`Lab`, whose methods are the nine tools.

Each tool imports slow modules itself, so that a server starts at once.
"""

import os
import threading
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, InstanceOf, NonNegativeFloat
from pydantic.json_schema import SkipJsonSchema

from glassbox.backends.protocol import InMemory, ModelSource, Precision
from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress, silent
from glassbox.core.schema import Json, parse
from glassbox.core.thresholds import Thresholds
from glassbox.core.trust import user_path
from glassbox.notebook.folder import home_folder
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.references import check_references
from glassbox.notebook.sentences import SentenceChecker
from glassbox.records.base import Record
from glassbox.records.claims import Statement
from glassbox.records.entries import DatasetEntry, ExperimentEntry, NoteEntry, NoteKind, ResultEntry, VerificationEntry
from glassbox.records.verification import AblationMode
from glassbox.report.exports import Format, export_path, exported
from glassbox.tools.background import BackgroundCalls
from glassbox.tools.declare import tool, tools_of
from glassbox.tools.models import Models
from glassbox.tools.replies import (
    ExperimentReply,
    LoadReply,
    ModelsReply,
    NoteReply,
    OverviewReply,
    PlotReply,
    Receipt,
    RecordReply,
    ReportReply,
    RunningReply,
    VerificationReply,
    model_shape,
    readable_dataset,
)

if TYPE_CHECKING:
    from glassbox.tools.capabilities import CapabilitiesReply

Name = Annotated[str, Field(description="The investigation: a folder that holds all of its state.")]
_DATASET = Field(
    description="A stored dataset's name, a built-in task's name, or an object with name and one of path, rows and "
    "templates. A row has prompt and any of answer, wrong, corrupt, label, positions. One row alone, or a prompt, "
    "works too; its answer is by default the model's own. See backend_capabilities."
)
Wait = Annotated[
    float | None, Field(ge=0, description="Seconds after which to reply that it is running. The same call collects it.")
]
Cites = Annotated[list[str], Field(description='Ids of experiments or verifications, as ["e1", "v1"].')]


class Lab:
    """A lab runs investigations through nine tools.

    Every tool returns a dict of plain JSON, or raises `GlassboxError`.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None, *, progress: Progress = silent) -> None:
        """Open a lab whose investigations are in `home`: by default `$GLASSBOX_HOME`, else `./investigations`.

        `progress` hears what is running and the share of it done. If it raises, the call ends and records nothing.
        """
        self._home = home_folder(home)
        self._progress = progress
        self._models = Models()
        self._model_lock = threading.Lock()
        self._background = BackgroundCalls(progress)

    def close(self) -> None:
        """Stop any calls that are still running, and free the model. A later call loads it again."""
        self._background.close()
        with self._model_lock:
            self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @tool
    def list_models(
        self, *, folder: Annotated[str, Field(description="Where to look for model folders, two levels deep.")] = "."
    ) -> ModelsReply:
        """List language models in the local cache and in folders, GGUF files, and small ones to start with.

        If NDIF_API_KEY or NDIF_HOST is set, it also lists what NDIF hosts now. Otherwise nothing is contacted.
        """
        from glassbox.backends.catalog import SUGGESTIONS, local_models
        from glassbox.backends.ndif.service import Service

        service = Service.configured()
        return ModelsReply(
            models=local_models(user_path(folder)),
            suggestions=[{"model": name, "about": about} for name, about in SUGGESTIONS.items()],
            ndif=service.overview() if service else None,
        )

    @tool
    def load_model(
        self,
        model: Annotated[
            Annotated[str, Field(min_length=1)] | SkipJsonSchema[InstanceOf[InMemory]],
            Field(description="A name on the Hugging Face Hub, a local folder, or a GGUF file."),
        ],
        *,
        investigation: Name = "default",
        backend: Annotated[str, Field(description="local-full, local-gguf, local-4bit or ndif.")] = "local-full",
        budget: Annotated[
            int | None, Field(ge=0, description="How many experiments and verification attempts may run in all.")
        ] = None,
        question: Annotated[str | None, Field(max_length=2000, description="What is being investigated.")] = None,
        device: Annotated[str, Field(description="auto, cpu, cuda, cuda:1 or mps.")] = "auto",
        precision: Annotated[
            Precision,
            Field(description="auto is float32 where that fits, else the checkpoint's own 16 bits, which add noise."),
        ] = "auto",
        alias: Annotated[
            str | None,
            Field(min_length=1, max_length=200, description="Add it beside the first model, under this name."),
        ] = None,
        revision: Annotated[str | None, Field(description="A branch, tag or commit on the Hub.")] = None,
        layout: Annotated[
            Json | None,
            Field(description='As {"layers": {"cuda:0": 30, "cuda:1": 34}}, with embedding and unembedding.'),
        ] = None,
        gpu_layers: Annotated[
            int | None, Field(ge=-1, le=10_000, description="For local-gguf: layers on the GPU.")
        ] = None,
        tensor_split: Annotated[
            list[NonNegativeFloat], Field(max_length=16, description="For local-gguf: each GPU's share.")
        ] = [],
        timeout: Annotated[float, Field(gt=0, description="For ndif: the seconds that a job may wait and run.")] = 900,
        memory: Annotated[
            float | None, Field(gt=0, description="Gigabytes for activations, beside the weights.")
        ] = None,
        tokenizer: SkipJsonSchema[Any] = None,
    ) -> LoadReply:
        """Start an investigation of a model, or change its budget. Returns the model's shape.

        Later calls find the model by themselves, in a new process too. From Python, model may also be a model in
        memory (from transformers, or TransformerLens's bridge), with its tokenizer.
        """
        opened = Investigation(self._home, investigation)
        source = ModelSource(
            model=model,
            device=device,
            precision=precision,
            tokenizer=tokenizer,
            revision=revision,
            layout=layout,
            gpu_layers=gpu_layers,
            tensor_split=tuple(tensor_split),
            timeout=timeout,
            memory=memory,
        )
        with self._model_lock:
            self._progress("loading the model", 0)
            entry = self._models.load(opened, backend, source, alias, self._progress, budget, question)
        return LoadReply(opened.name, entry, model if isinstance(model, str) else entry.model, opened.budget())

    @tool
    def backend_capabilities(
        self,
        *,
        backend: Annotated[str | None, Field(description="Only this backend.")] = None,
        primitive: Annotated[str | None, Field(description="Only this primitive.")] = None,
        investigation: Annotated[str | None, Field(description="Add the shape of this investigation's model.")] = None,
    ) -> "CapabilitiesReply":
        """Describe what each backend runs, each primitive's parameters and example, and how to write sites and data."""
        from glassbox.tools.capabilities import capabilities

        first_model = Investigation(self._home, investigation).models().get(None) if investigation else None
        return capabilities(backend, primitive, TOOLS, model_shape(first_model) if first_model else None)

    @tool
    def run_experiment(
        self,
        primitive: Annotated[str, Field(description="tokens, baseline, or another that backend_capabilities lists.")],
        dataset: Annotated[str | Json, _DATASET],
        params: Annotated[Json, Field(description='Its parameters, as {"sites": "heads", "rows": 32}.')] = {},
        *,
        model: Annotated[str | None, Field(description="Another model of the investigation, by its alias.")] = None,
        wait: Wait = None,
        investigation: Name = "default",
    ) -> ExperimentReply | RunningReply:
        """Run one experiment on a dataset's working rows, and record it. Costs 1 of the budget; tokens is free.

        The reply has the summary and the strongest effects, with 95% intervals. notebook_read gives the rest of the
        record, and get_plot its plot. A refused call costs nothing.
        """
        from glassbox.experiments import runner

        opened = Investigation(self._home, investigation)

        def work(progress: Progress) -> ExperimentReply:
            # A slip is refused before a model is loaded.
            declared = runner.primitive_named(primitive)
            declared.parse(params)
            if declared.cost:
                opened.require_budget()
            with self._model_lock:
                loaded = self._models.context(opened, model, progress)
                entry, record = runner.run_experiment(loaded, declared, dataset, params)
            return ExperimentReply(entry, record, _receipt(opened, entry), partial(exported, opened, entry, "png"))

        return self._background.run((investigation, model, primitive, dataset, params), wait, work)

    @tool
    def get_plot(
        self,
        id: Annotated[str, Field(description="An experiment's or a verification's id, as e3.")],
        *,
        format: Annotated[Format, Field(description="svg and pdf export the figure, and csv its table.")] = "png",
        investigation: Name = "default",
    ) -> PlotReply:
        """Get the plot of an experiment or a verification: a PNG to look at, or a file to publish."""
        opened = Investigation(self._home, investigation).require()
        entry = opened.entry(id)
        if not isinstance(entry, ResultEntry):
            raise GlassboxError("not_found", f"{id} has no plot. Give the id of an experiment or a verification.")
        return PlotReply(id=id, path=str(exported(opened, entry, format)))

    @tool
    def notebook_append(
        self,
        text: Annotated[str, Field(min_length=1, max_length=20_000, description="What to record.")],
        *,
        kind: Annotated[NoteKind, Field(description="Findings go in the report.")] = "note",
        cites: Cites = [],
        statements: SkipJsonSchema[list[InstanceOf[Statement]]] = [],
        investigation: Name = "default",
    ) -> NoteReply:
        """Add a note, a hypothesis or a finding to the notebook.

        A finding must cite experiments. Write its numbers as references, which the lab fills in: {e2.summary.clean},
        {e7.effects[1.2]}, or {e2.summary.top1:%} for a percentage. A decimal or percentage typed bare must round from
        a cited result. Write a head as 'head 1.2', so that it is not taken for a number. If the cited experiments
        did not test a named site, or show another effect, the reply says so under unsupported, and so does the report.
        """
        opened = Investigation(self._home, investigation)
        checked = check_references(opened, text, cites, finding=kind == "finding")
        unsupported = SentenceChecker(opened).problems(checked.text, checked.cites) if checked.cites else []
        with opened.writing() as writer:
            entry = NoteEntry(kind=kind, text=checked.text, cites=checked.cites, statements=statements or None)
            return NoteReply(writer.append(entry), unsupported)

    @tool
    def notebook_read(
        self,
        id: Annotated[str | None, Field(description="An entry's id. Without it, the overview.")] = None,
        field: Annotated[str | None, Field(description="A part of its record, as effects or per_row.clean.")] = None,
        *,
        page: Annotated[int, Field(ge=1, description="Which page, where the reply says that there are more.")] = 1,
        investigation: Name = "default",
    ) -> OverviewReply | RecordReply:
        """Without id, read all that a newcomer needs to go on: the model, budget, datasets, experiments and notes.

        With id, read that entry's record, or one field of it, per-row results included.
        """
        opened = Investigation(self._home, investigation).require()
        if id:
            return RecordReply(id, _readable_record(opened, id), field, page)
        if field:
            raise GlassboxError(
                "bad_argument", "field needs the id of an entry. Give both, or neither for the overview."
            )
        return OverviewReply(opened.name, opened.notebook(), page)

    @tool
    def verify_hypothesis(
        self,
        dataset: Annotated[str | Json | None, _DATASET] = None,
        predict: Annotated[
            str | None,
            Field(
                description="Python source that defines predict(tokens, prompt), which returns the next token as text, "
                "with its leading space. Other functions of (tokens, prompt) are the algorithm's steps."
            ),
        ] = None,
        circuit: Annotated[
            list[str] | str | None, Field(description="The sites that carry the behavior, as strings.")
        ] = None,
        *,
        variables: Annotated[
            dict[str, list[str] | str], Field(description="A step's name to the sites that carry its value.")
        ] = {},
        selectors: Annotated[
            dict[str, list[str] | str],
            Field(description="The name of a function of (query, key) to the circuit's heads that attend by it."),
        ] = {},
        ignores: Annotated[
            list[str], Field(description="Steps that predict does not use, and that the model is claimed to ignore.")
        ] = [],
        ablation: Annotated[AblationMode, Field(description="Which kind of ablation decides.")] = "mean",
        thresholds: Annotated[dict[str, float], Field(description='Overrides, as {"alone": 0.8}.')] = {},
        rows: Annotated[
            int, Field(ge=2, le=100_000, description="Held-out rows to spend. In doubt, up to 4 times that.")
        ] = 64,
        details: Annotated[
            bool, Field(description="Also measure what decides nothing: each member, idle sites, the other ablation.")
        ] = False,
        repeat: Annotated[
            str | None, Field(description="An earlier attempt, as v1, whose hypothesis and dataset are reused.")
        ] = None,
        model: Annotated[
            str | None, Field(description="Other weights to verify on: an alias, or with backend, a model to load.")
        ] = None,
        backend: Annotated[str | None, Field(description="What runs that model.")] = None,
        wait: Wait = None,
        investigation: Name = "default",
    ) -> VerificationReply | RunningReply:
        """Test a hypothesis on held-out (sealed) rows, and get the lab's verdict.

        Costs 1, and every attempt is reported. The reply's next says what blocks the next level. It asks:

        1. Does predict give the model's output on 0.9 of the rows where the model has a clear preference (agreement)?
        2. Does it still, on prompts built to break it: unseen words, rewordings, decoys and its own words (shifted)?
        It may return None there.
        3. Given variables, does each step account for its sites' effect under interchange interventions (mechanism)?
        4. Does the circuit keep 0.7 to 1.3 of the behavior alone, leave at most 0.5 when ablated, and beat random sets?

        Beside a pass, explains says what was shown. outputs: no more than that. variables: an informative step is
        confirmed, and the program predicts on most shifted rows. circuit: every step is aligned with sites, and the
        selectors stand in for the attention of all the circuit's heads.

        Find a circuit with pruning, and try a step with program (free), alignment and interchange.
        backend_capabilities has the language of programs. They run in a sandbox, without files, numpy or yield.
        """
        from glassbox.verify.attempt import verify
        from glassbox.verify.evidence import Hypothesis

        opened = Investigation(self._home, investigation)
        parsed_thresholds = parse(Thresholds, thresholds, "thresholds")
        if repeat and not (predict or circuit or variables or selectors or ignores):
            repeated = opened.entry(repeat)
            if not isinstance(repeated, VerificationEntry):
                raise GlassboxError(
                    "bad_argument", f"{repeat} is not an attempt at verification. Give an id such as v1."
                )
            earlier = opened.record(repeated)
            hypothesis = Hypothesis.of_attempt(earlier, parsed_thresholds, rows, details)
            dataset = dataset or {"name": earlier.dataset, "corruption": earlier.corruption}
        elif not repeat and dataset is not None and predict is not None and circuit is not None:
            hypothesis = Hypothesis(
                predict, circuit, variables, selectors, ignores, ablation, parsed_thresholds, rows, details
            )
        else:
            raise GlassboxError(
                "bad_argument",
                "verify_hypothesis: give dataset, predict and circuit, or else repeat an earlier attempt.",
            )

        def work(progress: Progress) -> VerificationReply:
            opened.require_budget()
            with self._model_lock:
                alias = self._models.add(opened, backend, model, progress) if backend else model
                entry, record = verify(self._models.context(opened, alias, progress), dataset, hypothesis)
            return VerificationReply(entry, record, _receipt(opened, entry), partial(exported, opened, entry, "png"))

        return self._background.run((investigation, model, backend, dataset, hypothesis), wait, work)

    @tool
    def write_report(
        self,
        *,
        title: Annotated[str | None, Field(max_length=300, description="By default, the question.")] = None,
        attempt: Annotated[
            str | None,
            Field(description="The attempt to lead with, as v1. By default the last. All are in the report."),
        ] = None,
        investigation: Name = "default",
    ) -> ReportReply:
        """Write report.md and report.html from the notebook: an example, predict's docstring, the verdict with its
        scope, the program, the circuit, the checks, the findings and every experiment. Add findings first."""
        from glassbox.report.write import Report

        opened = Investigation(self._home, investigation).require()
        report = Report(opened, title, attempt)
        (markdown, html), conclusion = report.write(), report.conclusion
        return ReportReply(
            verdict=conclusion.verdict,
            explains=conclusion.explains,
            steps=conclusion.steps,
            mechanism=conclusion.mechanism,
            circuit=conclusion.circuit,
            caveats=conclusion.caveats,
            next=conclusion.attempt.next if conclusion.attempt else None,
            provenance=conclusion.attempt.provenance if conclusion.attempt else opened.model().provenance,
            report=str(markdown),
            html=str(html),
        )


def stop_background_calls(lab: Lab) -> None:
    """Stop what is still running, and keep the model."""
    lab._background.close()


def _receipt(investigation: Investigation, entry: ResultEntry) -> Receipt:
    files = entry.files if isinstance(entry, ExperimentEntry) else None
    return Receipt(
        files=[str(investigation.folder / path) for path in files] if files else None,
        record=str(investigation.folder / entry.record),
        plot=str(investigation.folder / export_path(entry, "png")),
        budget=investigation.budget(),
    )


def _readable_record(investigation: Investigation, id: str) -> Record:
    entry = investigation.entry(id)
    if isinstance(entry, DatasetEntry):
        return readable_dataset(entry, investigation.stored_json(entry))
    return investigation.record(entry) if isinstance(entry, ResultEntry) else entry


TOOLS = tools_of(Lab)
