"""Decides the level that a passing hypothesis explains: the outputs, the variables or the circuit.

It always uses the default thresholds, so that `explains` means the same in every report.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from glassbox.core.stats import Tally
from glassbox.core.thresholds import BEYOND_MEAN_PATTERN, RECOVERED_KL, SAME_OUTPUT, SHIFTED_AGREEMENT, Thresholds
from glassbox.programs.shifted import ShiftedRow
from glassbox.records.verification import (
    PASSES,
    Count,
    Explains,
    ReplacementCheck,
    ReplacementResult,
    ShiftedMiss,
    ShiftedResult,
    Verdict,
    VerificationRecord,
)
from glassbox.verify.evidence import Evidence
from glassbox.verify.mechanism import overall_status

_ENOUGH_ROWS = 16
_SHOWN_MISSES = 8


def explains(evidence: Evidence, verdict: Verdict) -> Explains | None:
    if verdict not in PASSES:
        return None
    if any(short_of_variables(evidence)):
        return "outputs"
    return "variables" if any(short_of_circuit(evidence)) else "circuit"


def short_of_variables(evidence: Evidence) -> Iterator[str]:
    """Yield each reason for which a pass does not explain the variables."""
    status = overall_status(evidence.steps, Thresholds().mechanism)
    if status != "confirmed":
        yield "a step is refuted" if status == "refuted" else "no informative step is confirmed"
    if evidence.shifted is None or not evidence.shifted.passed:
        yield "the program does not hold on shifted rows"


def short_of_circuit(evidence: Evidence) -> Iterator[str]:
    """Yield each further reason for which a pass does not explain the circuit."""
    if evidence.reads_label:
        yield "the program reads each row's label, where the model reads the tokens"
    between = (step for step in evidence.steps if step.name not in evidence.position_only_steps)
    unshown = [step.name for step in between if not step.judge(Thresholds().mechanism).holds]
    if unshown:
        yield f"the model was not shown to follow {', '.join(unshown)}"
    if evidence.replacement is None:
        yield "no selectors stand in for the circuit's attention"
    elif not replacement_check(evidence.replacement).passed:
        yield "the replacement check fails"
    if evidence.circuit.is_mostly_redundant:
        yield "the circuit was not shown to need half of its members"


def replacement_check(result: ReplacementResult) -> ReplacementCheck:
    faults = list(result.faults)
    if result.beyond_mean_pattern.value < BEYOND_MEAN_PATTERN:
        faults.append("the template's mean pattern does about as well, so these rows cannot show the selectors")
    is_close = result.recovered.value >= RECOVERED_KL and result.same_output.value >= SAME_OUTPUT
    return ReplacementCheck(
        value=result.recovered.value,
        interval=result.recovered.interval,
        threshold=RECOVERED_KL,
        passed=is_close and not faults,
        same_output=result.same_output.value,
        same_output_threshold=SAME_OUTPUT,
        beyond_mean_pattern=result.beyond_mean_pattern.value,
        faults=faults,
    )


def shifted_result(rows: Sequence[ShiftedRow], earlier: Sequence[ShiftedResult]) -> ShiftedResult:
    """Judge the shifted rows overall and by shift, slot and output. A small subset fails only if its interval does."""
    by_shift: dict[str, Tally] = defaultdict(Tally)
    by_slot: dict[str, Tally] = defaultdict(Tally)
    for row in rows:
        by_shift[row.shift] += Tally.of([row.agrees])
        if row.slot:
            by_slot[row.slot] += Tally.of([row.agrees])
    overall = sum(by_shift.values(), Tally())
    parts = [*by_shift.values(), *by_slot.values()]
    parts += _pooled(by_shift, [result.by_shift for result in earlier])
    parts += _pooled(by_slot, [result.by_slot for result in earlier])
    decisive = [overall, *(tally for tally in parts if tally.count >= _ENOUGH_ROWS)]
    failing_outputs = _failing_outputs(rows, earlier)
    surely_fails = bool(failing_outputs) or any(tally.is_surely_below(SHIFTED_AGREEMENT) for tally in parts)
    misses = [
        ShiftedMiss(shift=row.shift, prompt=row.example.text[-200:], model=row.said.text, predict=row.shown_prediction)
        for row in rows
        if not row.agrees
    ]
    return ShiftedResult(
        agreement=overall.share if rows else None,
        threshold=SHIFTED_AGREEMENT,
        passed=not rows or (all(tally.reaches(SHIFTED_AGREEMENT) for tally in decisive) and not surely_fails),
        by_shift={shift: Count(hits=tally.hits, count=tally.count) for shift, tally in by_shift.items()},
        by_slot={slot: Count(hits=tally.hits, count=tally.count) for slot, tally in by_slot.items()},
        failing_outputs=failing_outputs or None,
        first_misses=misses[:_SHOWN_MISSES],
    )


def _failing_outputs(rows: Sequence[ShiftedRow], earlier: Sequence[ShiftedResult]) -> dict[str, Count]:
    """Find the outputs that the program gives wrongly for unseen values, alone or with the attempts that they failed.

    Most unseen values may get the model's default answer. Those hits would hide that the program's other cases fail.
    """
    by_output: dict[str, Tally] = defaultdict(Tally)
    for row in rows:
        if row.slot:
            output = "nothing" if row.predicted is None else repr(row.shown_prediction)
            by_output[output] += Tally.of([row.agrees])
    pooled = _pooled(by_output, [result.failing_outputs or {} for result in earlier])
    return {
        output: Count(hits=own.hits, count=own.count)
        for (output, own), with_earlier in zip(by_output.items(), pooled, strict=True)
        if any(tally.is_significantly_below(SHIFTED_AGREEMENT, len(by_output)) for tally in (own, with_earlier))
    }


def _pooled(own: Mapping[str, Tally], earlier: Sequence[Mapping[str, Count]]) -> list[Tally]:
    return [
        sum((Tally(counts[name].hits, counts[name].count) for counts in earlier if name in counts), tally)
        for name, tally in own.items()
    ]


def earlier_shortfalls(result: ReplacementResult, rows: int, earlier: Sequence[VerificationRecord]) -> Iterator[str]:
    """Yield a fault if the replacement falls short when pooled with earlier attempts at the same selectors."""
    results = [(result, rows), *((attempt.replacement, attempt.rows) for attempt in earlier if attempt.replacement)]
    total = sum(count for _, count in results)
    recovered = sum(each.recovered.value * count for each, count in results) / total
    same_output = sum(each.same_output.value * count for each, count in results) / total
    if len(results) > 1 and (recovered < RECOVERED_KL or same_output < SAME_OUTPUT):
        yield f"with the earlier attempts, it recovers {recovered:.2f} and gives the same output on {same_output:.2f}"
