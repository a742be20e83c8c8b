"""Runs one attempt at verification, from the hypothesis to the notebook.

1. Try the program on working rows, so that a slip costs nothing.
2. Take held-out rows that nothing has used, drawing fresh ones from templates if they run short.
3. Measure the circuit, the program and the mechanism on them.
4. Record the verdict with its scope, and mark the rows as spent.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.experiments.inputs.datasets import resolve_dataset, store_dataset
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.kinds import resolve_sites
from glassbox.experiments.methods.ablation import ablatable
from glassbox.experiments.methods.circuits import ablated_positions, circuit_kinds
from glassbox.experiments.programs.sandbox import Sandbox, program_input, require_runs, sandboxed
from glassbox.experiments.programs.source import Program
from glassbox.experiments.runner import checkpoints_for, saved_artifacts
from glassbox.experiments.running.context import ExperimentContext, ModelContext
from glassbox.records.entries import VerificationEntry
from glassbox.records.verification import VerificationHeadline, VerificationRecord
from glassbox.verify.agreement import measure_agreement
from glassbox.verify.circuit import MODEL, measure_circuit
from glassbox.verify.held_out import fresh_rows, seen_prompts
from glassbox.verify.hypothesis import Hypothesis
from glassbox.verify.mechanism import measure_variables
from glassbox.verify.record import record_of
from glassbox.verify.verdict import Evidence

_TRIAL_ROWS = 256


def verify(
    model: ModelContext, given_dataset: str | Json, hypothesis: Hypothesis
) -> tuple[VerificationEntry, VerificationRecord]:
    """Run an attempt, and return its entry and its record as they were stored."""
    investigation = model.investigation
    program = Program(hypothesis.predict)
    resolved = resolve_dataset(investigation, model.backend, given_dataset)
    dataset = resolved.dataset
    working = resolved.working_rows()
    earlier = investigation.entries(VerificationEntry)
    context = ExperimentContext(model, saved_artifacts(investigation))
    _resolve(context, hypothesis, program)

    with sandboxed(program) as sandbox:
        trial_rows = working.examples[:_TRIAL_ROWS]
        require_runs(sandbox, {row.row: program_input(row, context.tokenizer) for row in trial_rows})
        held_out = working.with_examples(fresh_rows(model, dataset, hypothesis.rows, _seed(earlier)))
        call = repr(hypothesis), [row.model_dump() for row in held_out], len(earlier)
        context = replace(context, checkpoints=checkpoints_for(model, resolved, *call))
        record = judge(context, held_out, sandbox, hypothesis, earlier)
    context.checkpoints.discard()

    # Another process may have spent the budget or these rows meanwhile, so both are checked under the lock.
    with investigation.writing() as writer:
        investigation.require_budget()
        is_overtaken = len(investigation.entries(VerificationEntry)) != len(earlier)
        if is_overtaken or seen_prompts(investigation) & {dataset.key(row.prompt) for row in held_out}:
            raise GlassboxError("no_sealed_rows", "Another call used these held-out rows in the meantime. Try again.")
        if resolved.is_new:
            store_dataset(investigation, writer, dataset)
        headline = record.model_dump(include=set(VerificationHeadline.model_fields))
        entry = writer.commit(VerificationEntry(**headline, cost=1), record.dump())
    return entry, record.model_copy(update={"id": entry.id})


def judge(
    context: ExperimentContext,
    held_out: Rows,
    sandbox: Sandbox,
    hypothesis: Hypothesis,
    earlier: Sequence[VerificationEntry],
) -> VerificationRecord:
    """Measure a hypothesis on these rows, after the `earlier` attempts.

    This stores nothing, so a replay calls it too.
    """
    circuit, variables = _resolve(context, hypothesis, sandbox.program)
    rows = held_out.scorable().having(site.position for sites in variables.values() for site in sites)
    rows = ablatable(rows, hypothesis.ablation, ablated_positions(circuit))
    seed = _seed(earlier)

    of_circuit = measure_circuit(context, rows, circuit, hypothesis.ablation, random.Random(seed))
    if rows.dataset.spec.candidates:
        said = of_circuit.behavior.choices[MODEL]
    else:
        said = [(token,) for token in of_circuit.behavior.top[MODEL].tolist()]
    evidence = Evidence(
        circuit=of_circuit,
        agreement=measure_agreement(sandbox, rows, said, context.tokenizer),
        variables=measure_variables(context, rows, sandbox, variables, circuit, earlier, seed),
        rows=len(rows),
        quantized=context.backend.stamp.grade != "full",
    )
    return record_of(context.model, held_out, rows, hypothesis, sandbox.program, circuit, evidence, earlier)


def _seed(earlier: Sequence[VerificationEntry]) -> str:
    return f"attempt {len(earlier) + 1}"


def _resolve(
    context: ExperimentContext, hypothesis: Hypothesis, program: Program
) -> tuple[list[Site], dict[str, list[Site]]]:
    """Return the circuit and each variable's sites. A hypothesis that names what is not there is refused."""
    circuit = resolve_sites(context, hypothesis.circuit)
    circuit_kinds(circuit)
    for step in hypothesis.variables:
        program.require_step(step)
    return circuit, {step: resolve_sites(context, sites) for step, sites in hypothesis.variables.items()}
