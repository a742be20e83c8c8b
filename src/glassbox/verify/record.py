"""An attempt as it is stored: the verdict, all the numbers behind it, and its scope."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from glassbox.core import stats
from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds
from glassbox.data.dataset import INLINE
from glassbox.lab.ablations import COMPONENTS, PARTS_AND_WHOLES, kinds_of
from glassbox.lab.bench import Bench
from glassbox.lab.programs.source import Program
from glassbox.lab.records import plain
from glassbox.verify import mechanism
from glassbox.verify.circuit import ABLATED, ALONE, EMPTY, MODEL
from glassbox.verify.hypothesis import Hypothesis
from glassbox.verify.verdict import Evidence, checks, verdict


def record_of(
    bench: Bench,
    hypothesis: Hypothesis,
    program: Program,
    circuit: Sequence[Site],
    evidence: Evidence,
    earlier: Sequence[Json],
) -> Json:
    limits, measured, agreed = hypothesis.thresholds, evidence.circuit, evidence.agreement
    shown, templates = measured.shown, measured.by_template or {}
    values = dict(
        zip(("model", "empty", "alone", "ablated"), shown.metric[[MODEL, EMPTY, ALONE, ABLATED]], strict=True)
    )
    worst = max(templates, key=lambda name: abs(templates[name]["alone"].value - 1), default=None)
    means = {name: stats.mean(value) for name, value in values.items()}
    record: Json = plain(
        {
            "attempt": len(earlier) + 1,
            "verdict": verdict(evidence, limits),
            "mechanism": mechanism.overall(evidence.variables, limits.mechanism),
            "dataset": bench.dataset.name,
            "corruption": bench.corruption,
            "metric": bench.metric_name,
            "rows": len(bench.rows),
            **asdict(bench.backend.stamp),
            "predict": program.source,
            "program": program.identity(),
            "circuit": [site.name for site in circuit],
            "named": [end for site in circuit for end in site.name.split("->")],
            "ablation": hypothesis.ablation,
            "thresholds": limits.model_dump(),
            "checks": checks(evidence, limits),
            "variables": {each.name: each.json(limits.mechanism) for each in evidence.variables},
            "refuted": {each.name: each.claim for each in evidence.variables if each.is_refuted},
            "evidence": {
                **means,
                "model_top1": stats.proportion(shown.top1[MODEL]),
                "circuit_top1": stats.proportion(shown.top1[ALONE]),
                "circuit_kl": stats.mean(shown.kl[ALONE]),
                "other_ablation": measured.other_mode,
                "worst_template": worst and {"template": worst, **templates[worst]},
            },
            "members": measured.members,
            "templates": templates,
            "controls": list(measured.controls),
            "controls_ablated": list(measured.controls_ablated),
            "served": measured.served,
            "caveats": list(_caveats(bench, hypothesis, program, circuit, evidence, earlier)),
            "set_aside": [each.model_dump() for each in bench.set_aside],
            "per_row": {
                "row": [row.row for row in bench.rows],
                "text": [row.text for row in bench.rows],
                "said": agreed.said,
                "predicted": agreed.predicted,
                "agrees": agreed.hits,
                **values,
            },
            "examples": [row.model_dump() for row in bench.rows],
        }
    )
    return record


def _caveats(
    bench: Bench,
    hypothesis: Hypothesis,
    program: Program,
    circuit: Sequence[Site],
    evidence: Evidence,
    earlier: Sequence[Json],
) -> Iterator[str]:
    """The verdict's scope. These stand beside it everywhere."""
    limits, agreed = hypothesis.thresholds, evidence.agreement
    if not evidence.variables:
        yield "The mechanism is untested: the program matches outputs, but no step of it was tied to sites."
    elif untied := [step for step in program.steps if step not in hypothesis.variables]:
        yield f"These steps were not tied to sites, so they are untested: {', '.join(untied)}."
    for variable in evidence.variables:
        status, reason = variable.status(limits.mechanism)
        if status != "confirmed":
            yield f"Step {variable.name} is {status}: {reason}."
        elif variable.found.fixes_output:
            yield f"Step {variable.name} alone fixes the output, so its sites may carry nothing but the output."
    for entry in earlier:
        # Of any program, since one idle line would make this one another.
        if entry["refuted"]:
            whose = "this program's" if entry["program"] == program.identity() else "an earlier program's"
            yield f"In {entry['id']}, {whose} step {', '.join(entry['refuted'])} was refuted."
    for entry in earlier:
        if entry["program"] == program.identity() and entry["grade"] != bench.backend.stamp.grade:
            weights = f"{entry['provenance']}; {entry['backend']}, {entry['precision']}"
            yield f"In {entry['id']}, this program's verdict was {entry['verdict']}, on other weights: {weights}."
    if evidence.rows < FEWEST_ROWS:
        yield f"Only {evidence.rows} unseen rows could be used; fewer than {FEWEST_ROWS} cannot verify. Add rows."
    if evidence.circuit.alone is None:
        yield "Ablating all components of these kinds does not hurt the behavior, so they do not explain it."
    if (other := evidence.circuit.other_mode) and not limits.alone <= other["alone"].value <= limits.alone_max:
        yield f"Under {other['mode']} ablation the circuit alone keeps {other['alone'].value:.3f}, which would fail."
    if evidence.quantized:
        yield "The weights are quantized, so this is a screening result."
    if bench.dataset.spec.candidates:
        yield "The behavior is a choice between each row's answer and wrong answer, not the model's top token."
    if changed := [f"{name} {value}" for name, value in limits if value != getattr(Thresholds(), name)]:
        yield f"Thresholds were changed from the defaults: {', '.join(changed)}."
    yield from _left_on(bench, circuit)
    if bench.dataset.origin == INLINE:
        yield "The rows were given inline, so whoever wrote the program may have read the sealed ones."
    if groups := bench.dataset.spec.split_by:
        yield f"The split is by {' and '.join(groups)}: no working row of this dataset shares one with a sealed row."
    if agreed.constant >= Thresholds().agreement:
        yield f"A trivial rule solves this data: a constant guess scores {agreed.constant:.2f}."
    if agreed.position[1] >= Thresholds().agreement:
        yield f"A trivial rule solves this data: copying position {agreed.position[0]} scores {agreed.position[1]:.2f}."
    if agreed.failures:
        yield f"predict failed on {len(agreed.failures)} rows, which count as misses; first on {agreed.failures[0]}."
    yield from bench.notes


def _left_on(bench: Bench, circuit: Sequence[Site]) -> Iterator[str]:
    kinds = kinds_of(circuit)
    if sites := dict.fromkeys(Site.of(s.point).at(s.position).name for s in circuit if s.kind == "direction"):
        yield f"Around the directions, only the rest of {', '.join(sites)} was ablated."
    if "feature" in kinds:
        yield "The SAE's error term was left on, and the random sets were of features that fire on these rows."
    for part, whole in PARTS_AND_WHOLES:
        if not {part, whole, "edge"} & set(kinds) and bench.architecture.points(whole):
            ablated = " and ".join(COMPONENTS[kind] for kind in kinds)
            yield f"All {COMPONENTS[whole]} were left on: only {ablated} were ablated."
