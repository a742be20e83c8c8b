"""One attempt at verification, from the hypothesis to the notebook.

1. Try the hypothesis on working rows, so that a slip costs nothing.
2. Take sealed rows that nothing has used, drawing fresh ones from templates if they run short.
3. Measure the program, the circuit and the mechanism on them.
4. Record the verdict with its scope, and mark the rows as spent.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from glassbox.backends.protocol import Backend
from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.core.sites import Site, parse_sites
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds
from glassbox.core.tokenizer import Tokens
from glassbox.data.dataset import Dataset
from glassbox.data.rows import Example
from glassbox.lab import charts, datasets
from glassbox.lab.ablations import COMPONENTS, PARTS_AND_WHOLES, kinds_of, require_ablation
from glassbox.lab.bench import Bench
from glassbox.lab.programs.interchange import program_input
from glassbox.lab.programs.sandbox import require_runs, sandboxed
from glassbox.lab.programs.source import Program
from glassbox.lab.records import plain
from glassbox.lab.runner import default_metric
from glassbox.notebook.investigation import Investigation, require_budget
from glassbox.verify import mechanism
from glassbox.verify.agreement import agreement
from glassbox.verify.circuit import ABLATED, ALONE, EMPTY, MODEL, circuit_evidence
from glassbox.verify.hypothesis import Hypothesis
from glassbox.verify.verdict import Evidence, checks, verdict

_TRIAL_ROWS = 256
_BRIEF = ("attempt", "verdict", "mechanism", "dataset", "rows", "backend", "precision", "grade", "checks", "caveats")


def verify(
    investigation: Investigation, backend: Backend, given: str | Json, hypothesis: Hypothesis, progress: Progress
) -> Json:
    """Returns the notebook's entry."""
    program = Program(hypothesis.predict)
    circuit = parse_sites(hypothesis.circuit, backend.architecture)
    kinds_of(circuit)
    variables = {name: parse_sites(sites, backend.architecture) for name, sites in hypothesis.variables.items()}
    for name in variables:
        program.require_step(name)
    chosen = datasets.choose(investigation, backend, given)
    dataset, earlier = chosen.dataset, investigation.entries("verification")
    seed = f"attempt {len(earlier) + 1}"

    with sandboxed(program) as sandbox:
        require_runs(sandbox, {r.row: program_input(r, backend.tokenizer) for r in dataset.working[:_TRIAL_ROWS]})
        drawn = _fresh_rows(investigation, backend, dataset, hypothesis.rows, seed)
        bench = Bench(backend, dataset, drawn, dataset.corruption(chosen.corruption), default_metric(dataset), progress)
        bench.require_metric()
        bench.require_positions(site.position for sites in variables.values() for site in sites)
        require_ablation(bench, hypothesis.ablation, [None, *(site.position for site in circuit)])

        measured = circuit_evidence(bench, circuit, hypothesis.ablation, random.Random(seed))
        tops: list[Tokens] = [(token,) for token in measured.shown.top[MODEL].tolist()]
        said = measured.shown.choices[MODEL] if dataset.spec.candidates else tops
        evidence = Evidence(
            measured,
            agreement(sandbox, bench.rows, said, backend.tokenizer),
            mechanism.examine(bench, sandbox, variables, circuit, earlier, seed),
            rows=len(bench.rows),
            quantized=backend.stamp.grade != "full",
        )

    record = _record(bench, hypothesis, program, circuit, evidence, earlier)
    record["provenance"] = investigation.model()["provenance"]
    record["spent"] = sorted(dataset.keys(drawn))
    refuted = {name: each["claim"] for name, each in record["variables"].items() if each["status"] == "refuted"}
    body = {**{key: record[key] for key in _BRIEF}, "program": record["program"], "refuted": refuted, "cost": 1}
    with investigation.log.writing() as writer:
        require_budget(writer.entries)
        if datasets.seen_prompts(investigation) & {dataset.key(row.prompt) for row in drawn} or earlier != [
            entry for entry in writer.entries if entry["kind"] == "verification"
        ]:
            raise GlassboxError("no_sealed_rows", "Another call used these sealed rows in the meantime. Try again.")
        if chosen.is_new:
            datasets.store(investigation, writer, dataset)
        return investigation.commit(writer, "verification", body, record)


def _fresh_rows(
    investigation: Investigation, backend: Backend, dataset: Dataset, count: int, seed: str
) -> list[Example]:
    seen = datasets.seen_prompts(investigation) | dataset.keys(dataset.working)
    left = dataset.unseen(seen)
    # At random, because a file's order often follows its templates or its labels.
    rows = sorted(random.Random(seed).sample(left, min(count, len(left))), key=lambda row: row.row)
    encoder = dataset.encoder(backend.tokenizer, backend.architecture)
    rows += dataset.draw(count - len(rows), seen | dataset.keys(dataset.sealed), seed, encoder)
    if not rows:
        raise GlassboxError(
            "no_sealed_rows",
            f"'{dataset.name}' has no unseen rows left. Give new prompts as a dataset with another name and holdout 1, "
            "or use templates, which draw fresh ones.",
        )
    return rows


def _record(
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
            "named": [site.name for site in circuit],
            "ablation": hypothesis.ablation,
            "thresholds": limits.model_dump(),
            "checks": checks(evidence, limits),
            "variables": {each.name: each.json(limits.mechanism) for each in evidence.variables},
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
            "chart": _chart(bench, evidence, means),
        }
    )
    return record


def _chart(bench: Bench, evidence: Evidence, means: dict[str, stats.Estimate]) -> Json:
    measured = evidence.circuit
    if measured.alone is None or measured.ablated is None:
        return charts.bars("The circuit", bench.metric_name, means)
    shares = {"circuit alone": measured.alone, "circuit ablated": measured.ablated}
    for number, share in enumerate(sorted(measured.controls, reverse=True), 1):
        shares[f"random set {number}"] = stats.Estimate(share, None)
    return charts.bars("The circuit against random sets", f"share of {bench.metric_name}", shares)


def _caveats(
    bench: Bench,
    hypothesis: Hypothesis,
    program: Program,
    circuit: Sequence[Site],
    evidence: Evidence,
    earlier: Sequence[Json],
) -> Iterator[str]:
    """The verdict's scope. These stand beside it everywhere."""
    limits, agreed, kinds = hypothesis.thresholds, evidence.agreement, kinds_of(circuit)
    if not evidence.variables:
        yield "The mechanism is untested: the program matches outputs, but no step of it was tied to sites."
    for variable in evidence.variables:
        status, reason = variable.status(limits.mechanism)
        if status != "confirmed":
            yield f"Step {variable.name} is {status}: {reason}."
    for entry in earlier:
        if entry["refuted"] and entry["program"] == program.identity():
            yield f"In {entry['id']}, this program's step {', '.join(entry['refuted'])} was refuted."
    if evidence.rows < FEWEST_ROWS:
        yield f"Only {evidence.rows} unseen rows could be used; fewer than {FEWEST_ROWS} cannot verify. Add rows."
    if evidence.circuit.alone is None:
        yield "Ablating all components of these kinds does not hurt the behavior, so they do not explain it."
    if evidence.quantized:
        yield "The weights are quantized, so this is a screening result."
    if bench.dataset.spec.candidates:
        yield "The behavior is a choice between each row's answer and wrong answer, not the model's top token."
    if changed := [f"{name} {value}" for name, value in limits if value != getattr(Thresholds(), name)]:
        yield f"Thresholds were changed from the defaults: {', '.join(changed)}."
    for part, whole in PARTS_AND_WHOLES:
        if not {part, whole} & set(kinds) and bench.architecture.points(whole):
            ablated = " and ".join(COMPONENTS[kind] for kind in kinds)
            yield f"All {COMPONENTS[whole]} were left on: only {ablated} were ablated."
    if agreed.constant >= Thresholds().agreement:
        yield f"A trivial rule solves this data: a constant guess scores {agreed.constant:.2f}."
    if agreed.position[1] >= Thresholds().agreement:
        yield f"A trivial rule solves this data: copying position {agreed.position[0]} scores {agreed.position[1]:.2f}."
    if agreed.failures:
        yield f"predict failed on {len(agreed.failures)} rows, which count as misses; first on {agreed.failures[0]}."
    yield from bench.notes
