"""The nine tools. What takes long to import is imported by the tool that needs it, so that a server starts at once."""

import os
import threading
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, NonNegativeFloat
from pydantic.json_schema import SkipJsonSchema

from glassbox.backends.protocol import InMemory, Precision, Source
from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress, silent
from glassbox.core.schema import Json, parse
from glassbox.core.thresholds import Thresholds
from glassbox.notebook.claims import check_claim
from glassbox.notebook.investigation import Investigation, home_folder, require_budget
from glassbox.report.exports import Format, exported
from glassbox.tools import briefs
from glassbox.tools.declare import tool, tools_of
from glassbox.tools.jobs import Jobs
from glassbox.tools.models import Models

Name = Annotated[str, Field(description="The investigation: a folder that holds all of its state.")]
_DATASET = Field(
    description="A stored dataset's name, a built-in task's name, or an object with name and one of path, rows and "
    "templates. A row has prompt and any of answer, wrong, corrupt, label, positions. See backend_capabilities."
)
Wait = Annotated[
    float | None, Field(ge=0, description="Seconds after which to reply that it is running. The same call collects it.")
]
Cites = Annotated[list[str], Field(description='Ids of experiments or verifications, as ["e1", "v1"].')]


class Lab:
    """An interpretability lab. Every tool returns a dict of plain JSON, or raises `GlassboxError`."""

    def __init__(self, home: str | os.PathLike[str] | None = None, *, progress: Progress = silent) -> None:
        """`home` holds the investigations: by default `$GLASSBOX_HOME`, else `./investigations`.

        `progress` hears what is running and the share of it done. If it raises, the call ends and records nothing.
        """
        self._home = home_folder(home)
        self._progress = progress
        self._models = Models()
        self._model_lock = threading.Lock()
        self._jobs = Jobs(progress)

    def close(self) -> None:
        """Stop what is still running, and free the model. A later call loads it again."""
        self._jobs.close()
        with self._model_lock:
            self._models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @tool
    def list_models(
        self, *, folder: Annotated[str, Field(description="Where to look for model folders, two levels deep.")] = "."
    ) -> Json:
        """Language models in the local cache and in folders, GGUF files, and small ones to start with.

        If NDIF_API_KEY or NDIF_HOST is set, also what NDIF hosts now. Otherwise nothing is contacted.
        """
        from glassbox.backends.catalog import SUGGESTIONS, local_models
        from glassbox.backends.ndif.service import Service

        suggestions = [{"model": name, "about": about} for name, about in SUGGESTIONS.items()]
        reply = {"models": local_models(Path(folder).expanduser()), "suggestions": suggestions}
        return reply | ({"ndif": service.overview()} if (service := Service.configured()) else {})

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
        precision: Annotated[Precision, Field(description="16 bits halve the memory, and add noise.")] = "float32",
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
    ) -> Json:
        """Start an investigation of a model, or change its budget. Returns the model's shape.

        Later calls find the model by themselves, in a new process too. From Python, model may also be a model in
        memory (from transformers, or TransformerLens's bridge), with its tokenizer.
        """
        found = Investigation(self._home, investigation)
        with self._model_lock:
            self._progress("loading the model", 0)
            source = Source(
                model, device, precision, tokenizer, revision, layout, gpu_layers, tuple(tensor_split), timeout, memory
            )
            entry = self._models.load(found, backend, source, alias, {"budget": budget, "question": question})
        name = model if isinstance(model, str) else entry["model"]
        return {"investigation": found.name, **briefs.model_brief(entry), "model": name, "budget": found.budget()}

    @tool
    def backend_capabilities(
        self,
        *,
        backend: Annotated[str | None, Field(description="Only this backend.")] = None,
        primitive: Annotated[str | None, Field(description="Only this primitive.")] = None,
        investigation: Annotated[str | None, Field(description="Add the shape of this investigation's model.")] = None,
    ) -> Json:
        """What each backend can run, each primitive's parameters with an example, and how to write sites and data."""
        from glassbox.tools.capabilities import capabilities

        reply = capabilities(backend, primitive, TOOLS)
        if investigation and (first := Investigation(self._home, investigation).models().get(None)):
            reply["model"] = briefs.model_brief(first)
        return reply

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
    ) -> Json:
        """Run one experiment on a dataset's working rows, and record it. Costs 1 of the budget; tokens is free.

        The reply has the summary and the strongest effects, with 95% intervals. notebook_read gives the rest of the
        record, and get_plot its plot. A refused call costs nothing.
        """
        from glassbox.lab import runner

        found = Investigation(self._home, investigation)

        def work(progress: Progress) -> Json:
            if runner.checked(primitive, params)[0].cost:
                require_budget(found.entries())
            with self._model_lock:
                entry = runner.run_experiment(self._models.setting(found, model, progress), primitive, dataset, params)
            return briefs.brief(entry, "kind", "params") | _files(found, entry)

        return self._jobs.run((investigation, model, primitive, dataset, params), wait, work)

    @tool
    def get_plot(
        self,
        id: Annotated[str, Field(description="An experiment's or a verification's id, as e3.")],
        *,
        format: Annotated[Format, Field(description="svg and pdf export the figure, and csv its table.")] = "png",
        investigation: Name = "default",
    ) -> Json:
        """The plot of an experiment or a verification: a PNG to look at, or a file to publish."""
        found = Investigation(self._home, investigation).require()
        return {"id": id, "path": str(found.folder / exported(found, found.entry(id), format))}

    @tool
    def notebook_append(
        self,
        text: Annotated[str, Field(min_length=1, max_length=20_000, description="What to record.")],
        *,
        kind: Annotated[
            Literal["note", "hypothesis", "finding"], Field(description="Findings go in the report.")
        ] = "note",
        cites: Cites = [],
        investigation: Name = "default",
    ) -> Json:
        """Add a note, a hypothesis or a finding to the notebook.

        A finding must cite experiments. Write its numbers as references, which the lab fills in: {e2.summary.clean},
        {e7.effects[1.2]}, or {e2.summary.top1:%} for a percentage. A decimal or percentage typed bare must round from
        a cited result. Write a head as 'head 1.2', so that it is not taken for a number.
        """
        found = Investigation(self._home, investigation)
        claim = check_claim(found, text, cites, finding=kind == "finding")
        with found.log.writing() as writer:
            return briefs.brief(writer.append(kind, {"text": claim.text, "cites": claim.cites}))

    @tool
    def notebook_read(
        self,
        id: Annotated[str | None, Field(description="An entry's id. Without it, the overview.")] = None,
        field: Annotated[str | None, Field(description="A part of its record, as effects or per_row.clean.")] = None,
        *,
        page: Annotated[int, Field(ge=1, description="Which page, where the reply says that there are more.")] = 1,
        investigation: Name = "default",
    ) -> Json:
        """Without id, all that a newcomer needs to go on: the model, budget, datasets, experiments and notes so far.

        With id, that entry's record, or one field of it, per-row results included.
        """
        found = Investigation(self._home, investigation).require()
        return briefs.read(found, id, field, page)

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
            dict[str, list[str] | str], Field(description="A step's name to the circuit's sites that carry its value.")
        ] = {},
        ablation: Annotated[Literal["mean", "resample"], Field(description="Which kind decides.")] = "mean",
        thresholds: Annotated[dict[str, float], Field(description='Overrides, as {"alone": 0.8}.')] = {},
        rows: Annotated[int, Field(ge=2, le=100_000, description="How many sealed rows to spend.")] = 64,
        repeat: Annotated[
            str | None, Field(description="An earlier attempt, as v1, whose hypothesis and dataset serve again.")
        ] = None,
        model: Annotated[
            str | None, Field(description="Other weights to verify on: an alias, or with backend, a model to load.")
        ] = None,
        backend: Annotated[str | None, Field(description="What runs that model.")] = None,
        wait: Wait = None,
        investigation: Name = "default",
    ) -> Json:
        """Test a hypothesis on sealed rows, and get the lab's verdict. Costs 1, and every attempt is reported.

        behavior: the model does the task. agreement: predict gives the model's top token on 0.9 of rows. alone: with
        all else of its kinds ablated, the circuit keeps 0.7 to 1.3 of the behavior. ablated: without it, at most 0.5
        is left. control: it beats 19 random sets of its size. mechanism, given variables: when a step and its sites
        both take their values from another prompt, the model follows the program on 0.8 of pairs.

        Try a circuit first with ablation's keep, and a step with interchange. predict runs in a sandbox, without
        files, numpy or yield.
        """
        from glassbox.verify.attempt import verify
        from glassbox.verify.hypothesis import Hypothesis, repeated

        found = Investigation(self._home, investigation)
        limits = parse(Thresholds, thresholds, "thresholds")
        if repeat and not (predict or circuit or variables):
            record = found.record(found.entry(repeat))
            hypothesis = repeated(record, limits, rows)
            dataset = dataset or {"name": record["dataset"], "corruption": record["corruption"]}
        elif not repeat and dataset is not None and predict is not None and circuit is not None:
            hypothesis = Hypothesis(predict, circuit, variables, ablation, limits, rows)
        else:
            raise GlassboxError(
                "bad_argument",
                "verify_hypothesis: give dataset, predict and circuit, or else repeat an earlier attempt.",
            )

        def work(progress: Progress) -> Json:
            require_budget(found.entries())
            with self._model_lock:
                alias = self._models.add(found, backend, model) if backend else model
                entry = verify(self._models.setting(found, alias, progress), dataset, hypothesis)
            return briefs.attempt(found, entry) | _files(found, entry)

        return self._jobs.run((investigation, model, backend, dataset, hypothesis), wait, work)

    @tool
    def write_report(
        self,
        *,
        title: Annotated[str | None, Field(max_length=300, description="By default, the question.")] = None,
        investigation: Name = "default",
    ) -> Json:
        """Write report.md and report.html from the notebook: the last verdict with its scope, the findings, the
        pseudocode, the circuit, the checks and every experiment. Add findings with notebook_append first."""
        from glassbox.report.contents import verdict_of
        from glassbox.report.write import HTML, MARKDOWN, write_reports

        found = Investigation(self._home, investigation).require()
        write_reports(found, title)
        last = verdict_of(found)
        outcome = {key: last[key] for key in ("verdict", "mechanism", "circuit", "caveats")}
        return {
            **outcome,
            "provenance": last.get("provenance") or found.model()["provenance"],
            "report": str(found.folder / MARKDOWN),
            "html": str(found.folder / HTML),
        }


def _files(investigation: Investigation, entry: Json) -> Json:
    exports = {"files": [str(investigation.folder / path) for path in entry["files"]]} if "files" in entry else {}
    return {
        **exports,
        "record": str(investigation.folder / entry["record"]),
        "plot": str(investigation.folder / exported(investigation, entry, "png")),
        "budget": investigation.budget(),
    }


TOOLS = tools_of(Lab)
