"""Finds the earlier attempts to pool with this one, so that repeating an attempt until it passes does not help.

Programs and steps count as the same if they behave identically on this attempt's rows, however they are written.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import pairwise

from glassbox.core.errors import GlassboxError
from glassbox.core.site_names import parse_sites
from glassbox.core.sites import Site, positions_by_single
from glassbox.data.dataset import Dataset
from glassbox.edits.token_edits import TokenEditor
from glassbox.execution.context import ExperimentContext
from glassbox.execution.datasets import load_dataset
from glassbox.execution.rows import Rows
from glassbox.programs.causal_model import compile_model
from glassbox.programs.outputs import Output
from glassbox.programs.runner import ProgramRunner, Run, running
from glassbox.programs.sandbox import Trace
from glassbox.programs.source import Program
from glassbox.records.entries import DatasetEntry, VerificationEntry
from glassbox.records.verification import AblationMode, VerificationRecord

_SAMPLING_OPTIONS = {"name", "seed", "count", "holdout", "corruption", "mend"}
"""Datasets of templates that differ only in these fields hold rows of the same kind."""


class History:
    def __init__(self, context: ExperimentContext, rows: Rows, earlier: Sequence[VerificationEntry]) -> None:
        self._context = context
        self._rows = rows
        records = map(context.model.investigation.record, earlier)
        self._attempts = [record for record in records if context.backend.identity.matches(record.fingerprint)]
        self._outputs = cache(self._read_outputs)
        self._behavior = cache(self._read_behavior)

    def of_program(self, program: Program) -> list[VerificationRecord]:
        """List the attempts on the same kind of rows whose program gave the same outputs, wherever it was judged."""
        return [
            attempt
            for attempt in self._on_such_rows
            for on_corrupt in [attempt.checks.agreement.on_counterfactuals]
            if self._outputs(attempt.predict, on_corrupt) == self._outputs(program.source, on_corrupt)
        ]

    def of_circuit(self, circuit: Sequence[Site], ablation: AblationMode) -> list[VerificationRecord]:
        """List the attempts on the same kind of rows that measured the same circuit in the same way."""
        method = ablation, self._rows.metric, self._rows.corruption
        return [
            attempt
            for attempt in self._on_such_rows
            if (attempt.ablation, attempt.metric, attempt.corruption) == method
            and self._are_the_same(attempt.circuit, circuit)
        ]

    def of_step(self, program: Program, step: str, sites: Sequence[Site]) -> list[tuple[VerificationRecord, str]]:
        """List the attempts that tested this step at these sites, each with its name for the step.

        On other kinds of row, only a refutation counts.
        """
        names = tuple(site.name for site in sites)
        return [
            (attempt, name)
            for attempt in self._attempts
            for name, result in attempt.variables.items()
            if (name in attempt.refuted or attempt in self._on_such_rows)
            and self._are_the_same(result.sites, sites)
            and self._behavior(attempt.predict, name, names) == self._behavior(program.source, step, names)
        ]

    def open_refutation(self, program: Program, step: str) -> VerificationRecord | None:
        """Return the attempt that refuted a step, unless a later one has confirmed it at other sites."""
        if not any(attempt.refuted for attempt in self._attempts):
            return None
        for attempt in reversed(self._attempts):
            for name, result in attempt.variables.items():
                is_decided = name in attempt.refuted or result.status == "confirmed"
                if is_decided and self._behavior(attempt.predict, name) == self._behavior(program.source, step):
                    return attempt if name in attempt.refuted else None
        return None

    @cached_property
    def _on_such_rows(self) -> list[VerificationRecord]:
        investigation, dataset = self._context.model.investigation, self._rows.dataset
        names = {dataset.name}
        if dataset.spec.templates and self._attempts:
            stored = (load_dataset(investigation, entry) for entry in investigation.entries(DatasetEntry))
            names.update(other.name for other in stored if _recipe(other) == _recipe(dataset))
        return [attempt for attempt in self._attempts if attempt.dataset in names]

    def _are_the_same(self, names: Sequence[str], sites: Sequence[Site]) -> bool:
        with suppress(GlassboxError):  # The same weights may offer fewer sites on another backend.
            return positions_by_single(parse_sites(names, self._context.architecture)) == positions_by_single(sites)
        return False

    def _read_outputs(self, source: str, on_corrupt: bool) -> list[Output | None]:
        """Return a program's outputs on the rows and, if asked, on their corrupt prompts too."""
        rows, editor = self._rows, TokenEditor(self._rows, self._context.tokenizer)
        corrupt = [editor.corrupted(row, rows.corruption or "") for row in rows if on_corrupt and rows.has_corrupt(row)]
        with running(self._context, compile_model(self._context, Program(source), {})) as runner:
            return runner.outputs([*rows, *corrupt])

    def _read_behavior(self, source: str, step: str, sites: Sequence[str] = ("embed",)) -> list[object]:
        """Return a program's outputs, where a step's sites stand, and the outputs with another row's value of it."""
        named = self._rows.dataset.position_names
        model = compile_model(self._context, Program(source), {step: sites}, named_positions=named)
        with running(self._context, model) as runner:
            runs = [run for run in runner.runs(self._rows.examples) if step in run.values]
            runs.sort(key=lambda run: len(run.example.prompt))
            return [
                *runner.outputs(self._rows.examples),
                *(run.example.spans for run in runs),
                *(_interchanged(runner, step, base, other) for base, other in pairwise(runs)),
            ]


def _interchanged(runner: ProgramRunner, step: str, base: Run, source: Run) -> object:
    value = source.values[step]
    forced = dict(enumerate(value)) if runner.model.variables[step].at_every_position else value
    trace = runner.forced(base.example, {step: forced})
    return (trace.output, trace.output.logits) if isinstance(trace, Trace) else None


def _recipe(dataset: Dataset) -> object:
    return dataset.spec.model_dump(exclude=_SAMPLING_OPTIONS)
