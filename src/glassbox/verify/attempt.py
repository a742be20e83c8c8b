"""Runs one verification attempt, from the hypothesis to the notebook entry.

1. Try the program on working rows, so that a typo costs nothing.
2. Take unused held-out rows, and sample new ones from templates if there are too few.
3. Measure the program, the circuit and the steps on them, pooled with earlier attempts at the same hypothesis. A check
   that is in doubt takes more rows. A circuit that was measured with another program is not measured again.
4. Test the program on shifted rows and, if it has selectors, in place of attention.
5. Record the verdict with its caveats, and mark the rows that were used as spent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from glassbox.core.errors import GlassboxError
from glassbox.core.notes import codes_of
from glassbox.core.schema import Json
from glassbox.core.sequential import decide, gather, look_sizes
from glassbox.core.sites import Site, named_anchors
from glassbox.core.thresholds import FROM_THE_CUE, MAX_IGNORED_EFFECT, MIN_VERDICT_ROWS, Thresholds
from glassbox.execution.context import ExperimentContext, ModelContext
from glassbox.execution.datasets import resolve_dataset, store_dataset
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.execution.sweeps import SweepCheckpoints
from glassbox.experiments.runner import checkpoints_for, saved_artifacts
from glassbox.methods.ablation import ablatable
from glassbox.methods.circuits import ablated_positions, circuit_kinds
from glassbox.programs.causal_model import CausalModel, compile_model
from glassbox.programs.cues import answer_enters_at_the_cue, effect_of_ignored
from glassbox.programs.interchange import StepTest
from glassbox.programs.replacement import circuit_heads, measure_replacement, unsupported_reads
from glassbox.programs.runner import ProgramRunner, running
from glassbox.programs.selectors import require_selectors_run
from glassbox.programs.source import Program
from glassbox.records.base import PROTOCOL
from glassbox.records.entries import VerificationEntry
from glassbox.records.primitives import SavedTable
from glassbox.records.verification import AblationMode, ReplacementResult, VerificationHeadline, VerificationRecord
from glassbox.verify.agreement import measure_agreement
from glassbox.verify.circuit import CircuitEvidence, CircuitTest, measure_circuit
from glassbox.verify.evidence import Evidence, Hypothesis
from glassbox.verify.held_out import HeldOut, fresh_rows, seen_prompts
from glassbox.verify.history import History
from glassbox.verify.mechanism import Step, measure_steps
from glassbox.verify.record import record_of
from glassbox.verify.replacement import replacement_check
from glassbox.verify.shifted import measure_shifted
from glassbox.verify.walkthrough import walk_through

_TRIAL_ROWS = 64
_MAX_ROWS = 100_000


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
        most = look_sizes(hypothesis.rows, _MAX_ROWS)[-1] if hypothesis.rows >= MIN_VERDICT_ROWS else 0
        held_out = working.with_examples(fresh_rows(model, dataset, max(most, hypothesis.rows), _seed(earlier)))
        call = repr(hypothesis), [row.model_dump() for row in held_out], len(earlier)
        context = replace(context, checkpoints=checkpoints_for(model, resolved, *call))
        record = judge(context, held_out, look_sizes(hypothesis.rows, len(held_out)), runner, hypothesis, earlier)
        record = _with_walkthrough(replace(context, checkpoints=SweepCheckpoints()), record, working, runner)
    context.checkpoints.discard()

    # Another process may have spent the budget or these rows meanwhile, so both are checked under the lock.
    with investigation.writing() as writer:
        investigation.require_budget()
        is_overtaken = len(investigation.entries(VerificationEntry)) != len(earlier)
        if is_overtaken or seen_prompts(investigation) & {dataset.key(row.prompt) for row in record.examples}:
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
    model = compile_model(
        context, program, hypothesis.variables, hypothesis.selectors, circuit, names, hypothesis.ignores
    )
    if model.selectors:
        circuit_heads(context, model, circuit)
    return model


def judge(
    context: ExperimentContext,
    fresh: Rows,
    sizes: Sequence[int],
    runner: ProgramRunner,
    hypothesis: Hypothesis,
    earlier: Sequence[VerificationEntry],
) -> VerificationRecord:
    """Measure a hypothesis on as many of the `fresh` rows as its checks need, after the `earlier` attempts.

    `sizes` has the number of rows in each look. This stores nothing, so a replay calls it too.
    """
    model, thresholds, seed = runner.model, hypothesis.thresholds, _seed(earlier)
    circuit = resolve_sites(context, hypothesis.circuit)
    held_out = HeldOut(fresh, sizes, partial(_usable_rows, runner, circuit, hypothesis.ablation))
    first = next(iter(held_out))
    history = History(context, first, earlier)

    sites = [*circuit, *(site for variable in model.aligned for site in variable.sites)]
    positions = [site.position for site in sites if site.position is not None]
    same_program = history.of_program(model.program)
    agreement_on = partial(measure_agreement, context, runner=runner, positions=positions, earlier=same_program)
    agreement = gather(held_out, agreement_on, lambda found: found.overall(thresholds.agreement) == "inconclusive")
    if agreement.overall(thresholds.agreement) == "failed":
        held_out.close()

    def with_circuit() -> Iterator[Rows]:
        return (rows.with_examples(rows.having(ablated_positions(circuit))) for rows in held_out)

    same_circuit = history.of_circuit(circuit, hypothesis.ablation)
    test = CircuitTest(hypothesis.ablation, thresholds, same_circuit, seed, bool(model.selectors), hypothesis.details)
    of_circuit = _measured_before(context, next(with_circuit()), model, circuit, test)
    of_circuit = of_circuit or measure_circuit(context, with_circuit(), circuit, test)
    if "failed" in of_circuit.outcomes(thresholds):
        held_out.close()

    steps = measure_steps(
        context, held_out, runner, history, StepTest(seed, thresholds.mechanism, details=hypothesis.details)
    )
    ignored = {
        name: gather(
            held_out,
            partial(effect_of_ignored, context, runner=runner, step=name),
            lambda effect: decide(effect, high=MAX_IGNORED_EFFECT) == "inconclusive",
        )
        for name in model.ignored
    }
    from_the_cue = None
    if model.program.features:
        measure = partial(answer_enters_at_the_cue, context, runner=runner)
        from_the_cue = gather(held_out, measure, lambda tally: decide(tally, FROM_THE_CUE) == "inconclusive")
    replacements = [attempt.replacement for attempt in same_circuit if attempt.replacement]
    replacement = None
    if model.selectors:
        replace_on = partial(_replacement, context, runner, circuit, steps, hypothesis.details)
        replacement = gather(
            with_circuit(), replace_on, lambda found: replacement_check(found, replacements).inconclusive
        )

    rows = held_out.taken[-1]
    if len(rows) > len(agreement.hits):
        agreement = agreement_on(rows)
    shifted = None
    if agreement.outcome(thresholds.agreement) != "failed":
        shifted = measure_shifted(context, first, runner, seed)
        # A corrected program differs on these rows alone, and starts afresh.
        on_shifted = History(context, rows.with_examples(row.example for row in shifted.rows), earlier)
        unchanged = [attempt for attempt in on_shifted.of_program(model.program) if attempt in same_program]
        shifted = replace(shifted, earlier=[attempt.shifted for attempt in unchanged if attempt.shifted])
        # A part that this draw lacks keeps its earlier rows, so that asking again cannot lose a failure.
        identical = [each.shifted for each in unchanged if each.shifted and each.program == model.program.identity()]
        shifted = replace(shifted, parts={**{part: () for each in identical for part in each.parts}, **shifted.parts})

    adding_rows = [each for each in same_circuit if not each.circuit_measured_in and each.id != of_circuit.measured_in]
    pooled_with = {"program": same_program, "circuit": adding_rows}
    shown = rows.dataset.keys(row.example for row in (shifted.rows if shifted else ()))
    evidence = Evidence(
        circuit=of_circuit,
        agreement=agreement,
        from_the_cue=from_the_cue,
        steps=steps,
        position_only_steps=model.position_only_steps,
        ignored=ignored,
        shifted=shifted,
        replacement=replacement,
        earlier_replacements=replacements,
        pooled_with={name: [attempt.id for attempt in attempts] for name, attempts in pooled_with.items() if attempts},
        made=frozenset(shown).union(*(step.evidence.made for step in steps)),
        rows=len(rows),
        reads_label=model.program.reads_label,
        tables=[name for name in model.program.lookups if isinstance(context.artifacts.lookup(name), SavedTable)],
        quantized=context.backend.stamp.grade != "full",
    )
    return record_of(context, held_out, hypothesis, model, circuit, evidence, earlier)


def _measured_before(
    context: ExperimentContext, rows: Rows, model: CausalModel, circuit: Sequence[Site], test: CircuitTest
) -> CircuitEvidence | None:
    """Return the last measurement of this circuit, if only the program or its steps' sites are new.

    Repeating a hypothesis unchanged asks for more rows, and a position that a step returns may have moved, so both are
    measured again. So is a circuit that was left in doubt, or that lacks something which this attempt needs.
    """
    aligned = {variable.name: [site.name for site in variable.sites] for variable in model.aligned}
    for attempt in test.earlier:
        if (attempt.program, aligned) == (model.program.identity(), {n: v.sites for n, v in attempt.variables.items()}):
            return None
    last = next((attempt for attempt in reversed(test.earlier) if not attempt.circuit_measured_in), None)
    if last is None or last.protocol != PROTOCOL or last.thresholds.control != test.thresholds.control:
        return None
    if "hooks_changed" in (*codes_of(context.backend.notes), *last.note_codes):
        return None
    evidence = CircuitEvidence.of_attempt(last, test.earlier)
    lacks = (test.details and not last.details) or (test.needs_padding and last.padding is None)
    if lacks or "inconclusive" in evidence.outcomes(test.thresholds) or evidence.metric.shape[1] < len(rows):
        return None
    # The same weights may compute something else under another configuration.
    is_same_model = (last.model, last.backend) == (context.model.alias, context.backend.stamp.backend)
    is_spelled_alike = set(last.circuit) == {site.name for site in circuit}
    stays = {*model.variables, *last.causal_model.steps}.isdisjoint(named_anchors(circuit))
    return evidence if is_same_model and is_spelled_alike and stays else None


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


def _usable_rows(runner: ProgramRunner, circuit: Sequence[Site], ablation: AblationMode, held_out: Rows) -> Rows:
    """Return the rows that count.

    A row that lacks a position of the hypothesis still counts, as a miss. One that lacks an answer or a corrupt
    prompt is the dataset's fault, and is set aside.
    """
    rows = runner.located(held_out.scorable())
    rows.having(position for variable in runner.model.aligned for position in variable.positions)  # Raises if none has.
    rows.having(ablated_positions(circuit))
    return ablatable(rows, ablation, ())


def _replacement(
    context: ExperimentContext,
    runner: ProgramRunner,
    circuit: Sequence[Site],
    steps: Sequence[Step],
    with_tables: bool,
    rows: Rows,
) -> ReplacementResult:
    """Fit the gains on the working rows or, in a dataset that has none, on the rows that are measured."""
    result = measure_replacement(context, rows, rows.dataset.working or rows.examples, runner, circuit, with_tables)
    statuses = {step.name: step.judge(Thresholds().mechanism) for step in steps}
    unsupported = unsupported_reads(context.architecture, rows, runner.model, statuses)
    return result.model_copy(update={"faults": [*unsupported, *result.faults]})
