"""Runs one verification attempt, from the hypothesis to the notebook entry.

1. Try the program on working rows, so that a typo costs nothing.
2. Take unused held-out rows, and sample new ones from templates if there are too few.
3. Measure the circuit, the program and its steps on them, pooled with earlier attempts at the same hypothesis. A
   circuit that was measured with another program is not measured again.
4. Test the program on shifted rows and, if it has selectors, in place of attention.
5. Record the verdict with its caveats, and mark the rows as spent.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from glassbox.core.errors import GlassboxError
from glassbox.core.notes import codes_of
from glassbox.core.schema import Json
from glassbox.core.sites import Site, named_anchors
from glassbox.core.thresholds import Thresholds
from glassbox.execution.context import ExperimentContext, ModelContext
from glassbox.execution.datasets import resolve_dataset, store_dataset
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.execution.sweeps import SweepCheckpoints
from glassbox.experiments.runner import checkpoints_for, saved_artifacts
from glassbox.methods.ablation import ablatable
from glassbox.methods.circuits import ablated_positions, circuit_kinds
from glassbox.programs.causal_model import CausalModel, compile_model
from glassbox.programs.replacement import circuit_heads, measure_replacement, unsupported_reads
from glassbox.programs.runner import ProgramRunner, running
from glassbox.programs.selectors import require_selectors_run
from glassbox.programs.shifted import shifted_rows
from glassbox.programs.source import Program
from glassbox.records.base import PROTOCOL
from glassbox.records.entries import VerificationEntry
from glassbox.records.primitives import SavedTable
from glassbox.records.verification import ReplacementResult, VerificationHeadline, VerificationRecord
from glassbox.verify.agreement import measure_agreement
from glassbox.verify.circuit import CircuitEvidence, measure_circuit, pooled_shares
from glassbox.verify.evidence import Evidence, Hypothesis
from glassbox.verify.explains import earlier_shortfalls, shifted_result
from glassbox.verify.held_out import fresh_rows, seen_prompts
from glassbox.verify.history import History
from glassbox.verify.mechanism import Step, measure_steps
from glassbox.verify.record import record_of
from glassbox.verify.walkthrough import walk_through

_TRIAL_ROWS = 256
_SHIFTED_ROWS = 32
"""At most this many rows of each kind are made."""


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

    with running(context, compiled(context, working, hypothesis, program)) as runner:
        runner.require_runs(working.examples[:_TRIAL_ROWS])
        require_selectors_run(runner, working.examples[:1])
        held_out = working.with_examples(fresh_rows(model, dataset, hypothesis.rows, _seed(earlier)))
        call = repr(hypothesis), [row.model_dump() for row in held_out], len(earlier)
        context = replace(context, checkpoints=checkpoints_for(model, resolved, *call))
        record = judge(context, held_out, runner, hypothesis, earlier)
        record = _with_walkthrough(replace(context, checkpoints=SweepCheckpoints()), record, working, runner)
    context.checkpoints.discard()

    # Another process may have spent the budget or these rows meanwhile, so both are checked under the lock.
    with investigation.writing() as writer:
        investigation.require_budget()
        is_overtaken = len(investigation.entries(VerificationEntry)) != len(earlier)
        if is_overtaken or seen_prompts(investigation) & {dataset.key(row.prompt) for row in held_out}:
            raise GlassboxError("no_sealed_rows", "Another call used these held-out rows in the meantime. Try again.")
        if resolved.is_new:
            store_dataset(investigation, writer, dataset)
        headline = record.model_dump(include={"note_codes", *VerificationHeadline.model_fields})
        entry = writer.commit(VerificationEntry(**headline, cost=1), record.dump())
    return entry, record.model_copy(update={"id": entry.id})


def compiled(context: ExperimentContext, rows: Rows, hypothesis: Hypothesis, program: Program) -> CausalModel:
    """Compile the hypothesis to a causal model, or raise if it names something that does not exist."""
    circuit = resolve_sites(context, hypothesis.circuit)
    circuit_kinds(circuit)
    names = rows.dataset.position_names
    model = compile_model(context, program, hypothesis.variables, hypothesis.selectors, circuit, names)
    if model.selectors:
        circuit_heads(context, model, circuit)
    return model


def judge(
    context: ExperimentContext,
    held_out: Rows,
    runner: ProgramRunner,
    hypothesis: Hypothesis,
    earlier: Sequence[VerificationEntry],
) -> VerificationRecord:
    """Measure a hypothesis on these rows, after the `earlier` attempts.

    This stores nothing, so a replay calls it too.
    """
    model = runner.model
    circuit = resolve_sites(context, hypothesis.circuit)
    rows, circuit_rows = _usable_rows(context, held_out, runner, circuit, hypothesis)
    history = History(context, rows, earlier)
    seed = _seed(earlier)

    same_circuit = history.of_circuit(circuit, hypothesis.ablation)
    measured = _measured_before(context, circuit_rows, model, circuit, same_circuit)
    of_circuit = measured or measure_circuit(context, circuit_rows, circuit, hypothesis.ablation, random.Random(seed))
    alone, ablated = pooled_shares(of_circuit, same_circuit)

    sites = [*circuit, *(site for variable in model.aligned for site in variable.sites)]
    positions = [site.position for site in sites if site.position is not None]
    same_program = history.of_program(model.program)
    working = [row for row in rows.dataset.working[:_TRIAL_ROWS] if row.answers]
    agreement = measure_agreement(rows, runner, positions, same_program, working)
    steps = measure_steps(context, rows, runner, history, seed)
    made = frozenset().union(*(step.own.made for step in steps))

    shifted = None
    if agreement.share.value >= min(hypothesis.thresholds.agreement, Thresholds().agreement):
        tried, shown = shifted_rows(context, rows, runner, "held out", _SHIFTED_ROWS)
        # A corrected program differs on these rows alone, and starts afresh.
        on_shifted = History(context, rows.with_examples(row.example for row in tried), earlier)
        unchanged = [attempt for attempt in on_shifted.of_program(model.program) if attempt in same_program]
        shifted = shifted_result(tried, [attempt.shifted for attempt in unchanged if attempt.shifted])
        made |= shown
    adding_rows = [each for each in same_circuit if not each.circuit_measured_in and each.id != of_circuit.measured_in]
    pooled_with = {"program": same_program, "circuit": adding_rows}
    evidence = Evidence(
        circuit=of_circuit,
        alone=alone,
        ablated=ablated,
        agreement=agreement,
        steps=steps,
        position_only_steps=model.position_only_steps,
        shifted=shifted,
        replacement=_replacement(context, circuit_rows, runner, circuit, steps, same_circuit),
        pooled_with={name: [attempt.id for attempt in attempts] for name, attempts in pooled_with.items() if attempts},
        made=made,
        rows=len(rows),
        reads_label=model.program.reads_label,
        tables=[name for name in model.program.lookups if isinstance(context.artifacts.lookup(name), SavedTable)],
        quantized=context.backend.stamp.grade != "full",
    )
    return record_of(context, held_out, rows, circuit_rows, hypothesis, model, circuit, evidence, earlier)


def _measured_before(
    context: ExperimentContext,
    rows: Rows,
    model: CausalModel,
    circuit: Sequence[Site],
    same_circuit: Sequence[VerificationRecord],
) -> CircuitEvidence | None:
    """Return the last measurement of this circuit, if only the program or its steps' sites are new.

    Repeating a hypothesis unchanged asks for more rows, and a position that a step returns may have moved, so both are
    measured again.
    """
    aligned = {variable.name: [site.name for site in variable.sites] for variable in model.aligned}
    for attempt in same_circuit:
        if (attempt.program, aligned) == (model.program.identity(), {n: v.sites for n, v in attempt.variables.items()}):
            return None
    last = next((attempt for attempt in reversed(same_circuit) if not attempt.circuit_measured_in), None)
    if last is None or last.protocol != PROTOCOL:
        return None
    if "hooks_changed" in (*codes_of(context.backend.notes), *last.note_codes):
        return None
    # The same weights may compute something else under another configuration.
    is_same_model = (last.model, last.backend) == (context.model.alias, context.backend.stamp.backend)
    is_spelled_alike = set(last.circuit) == {site.name for site in circuit}
    steps = {*model.variables, *last.causal_model.steps}
    evidence = CircuitEvidence.of_attempt(last)
    stays = steps.isdisjoint(named_anchors(circuit))
    return evidence if is_same_model and is_spelled_alike and stays and evidence.metric.shape[1] >= len(rows) else None


def _with_walkthrough(
    context: ExperimentContext, record: VerificationRecord, working: Rows, runner: ProgramRunner
) -> VerificationRecord:
    """Add the dataset's first row that is no longer held out. In a family, that is the prompt it was grown from."""
    dataset = working.dataset
    seen = seen_prompts(context.model.investigation) | set(map(tuple, record.spent))
    open_rows = [*dataset.working, *(row for row in dataset.sealed if dataset.key(row.prompt) in seen)]
    example = min((row for row in open_rows if row.answers), key=lambda row: row.row, default=record.examples[0])
    sources = working if len(working) else working.with_examples(record.examples)
    walkthrough, made = walk_through(context, sources, example, runner)
    spent = sorted({*map(tuple, record.spent), *made})
    return record.model_copy(update={"walkthrough": walkthrough, "spent": list(map(list, spent))})


def _seed(earlier: Sequence[VerificationEntry]) -> str:
    return f"attempt {len(earlier) + 1}"


def _usable_rows(
    context: ExperimentContext, held_out: Rows, runner: ProgramRunner, circuit: Sequence[Site], hypothesis: Hypothesis
) -> tuple[Rows, Rows]:
    """Return the rows that count, and those of them on which the circuit can be ablated.

    A row that lacks a position of the hypothesis still counts, as a miss. One that lacks an answer or a corrupt
    prompt is the dataset's fault, and is set aside.
    """
    rows = runner.located(held_out.scorable())
    rows.having(position for variable in runner.model.aligned for position in variable.positions)  # Raises if none has.
    addressed = rows.with_examples(rows.having(ablated_positions(circuit)))
    circuit_rows = ablatable(addressed, hypothesis.ablation, ablated_positions(circuit))
    set_aside = {row.row for row in circuit_rows.set_aside}
    return circuit_rows.with_examples(row for row in rows if row.row not in set_aside), circuit_rows


def _replacement(
    context: ExperimentContext,
    rows: Rows,
    runner: ProgramRunner,
    circuit: Sequence[Site],
    steps: Sequence[Step],
    same_circuit: Sequence[VerificationRecord],
) -> ReplacementResult | None:
    """Fit the gains on the working rows or, in a dataset that has none, on the rows that are measured."""
    if not runner.model.selectors:
        return None
    result = measure_replacement(context, rows, rows.dataset.working or rows.examples, runner, circuit)
    statuses = {step.name: step.judge(Thresholds().mechanism) for step in steps}
    # The gains are fitted on the same rows each time, so selectors that act alike have the same ones.
    same_selectors = [
        attempt for attempt in same_circuit if attempt.replacement and _are_alike(attempt.replacement, result)
    ]
    faults = [
        *unsupported_reads(context.architecture, rows, runner.model, statuses),
        *result.faults,
        *earlier_shortfalls(result, len(rows), same_selectors),
    ]
    return result.model_copy(update={"faults": faults})


def _are_alike(one: ReplacementResult, other: ReplacementResult) -> bool:
    totals = [{head: sum(gains.values()) for head, gains in result.gains.items()} for result in (one, other)]
    return all(math.isclose(total, totals[1].get(head, -1), abs_tol=1e-4) for head, total in totals[0].items())
