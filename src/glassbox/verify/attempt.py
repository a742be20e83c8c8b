"""One attempt at verification, from the hypothesis to the notebook.

1. Try the hypothesis on working rows, so that a slip costs nothing.
2. Take sealed rows that nothing has used, drawing fresh ones from templates if they run short.
3. Measure the program, the circuit and the mechanism on them.
4. Record the verdict with its scope, and mark the rows as spent.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from glassbox.backends.protocol import Backend
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.core.tokenizer import Tokens
from glassbox.data.dataset import Dataset
from glassbox.data.rows import Example
from glassbox.lab import datasets
from glassbox.lab.ablations import ablated_positions, kinds_of, require_ablation
from glassbox.lab.bench import Bench
from glassbox.lab.programs.interchange import program_input
from glassbox.lab.programs.sandbox import Sandbox, require_runs, sandboxed
from glassbox.lab.programs.source import Program
from glassbox.lab.runner import Setting, open_bench, parts_for
from glassbox.lab.saved import Saved
from glassbox.notebook.investigation import Investigation, require_budget
from glassbox.verify import mechanism
from glassbox.verify.agreement import agreement
from glassbox.verify.circuit import MODEL, circuit_evidence
from glassbox.verify.hypothesis import Hypothesis
from glassbox.verify.record import record_of
from glassbox.verify.verdict import Evidence

_TRIAL_ROWS = 256
_OUTCOME = ("attempt", "verdict", "mechanism", "dataset", "rows", "backend", "precision", "grade", "provenance")
_BRIEF = (*_OUTCOME, "model", "checks", "caveats", "program", "refuted")


def verify(setting: Setting, given: str | Json, hypothesis: Hypothesis) -> Json:
    """Returns the notebook's entry."""
    investigation, backend = setting.investigation, setting.backend
    program, chosen = Program(hypothesis.predict), datasets.choose(investigation, backend, given)
    dataset, earlier = chosen.dataset, investigation.entries("verification")
    bench = open_bench(setting, chosen, Saved(investigation))
    _sites(bench, hypothesis, program)
    with sandboxed(program) as sandbox:
        require_runs(sandbox, {r.row: program_input(r, backend.tokenizer) for r in dataset.working[:_TRIAL_ROWS]})
        drawn = _fresh_rows(investigation, backend, dataset, hypothesis.rows, _seed(earlier))
        parts = parts_for(setting, chosen, repr(hypothesis), [row.model_dump() for row in drawn], len(earlier))
        record = judge(replace(bench, rows=drawn, parts=parts), sandbox, hypothesis, earlier)
    parts.discard()
    provenance = investigation.model(setting.alias)["provenance"]
    record |= {"model": setting.alias, "provenance": provenance, "spent": sorted(dataset.keys(drawn))}
    with investigation.log.writing() as writer:
        require_budget(writer.entries)
        is_overtaken = earlier != [entry for entry in writer.entries if entry["kind"] == "verification"]
        if is_overtaken or datasets.seen_prompts(investigation) & {dataset.key(row.prompt) for row in drawn}:
            raise GlassboxError("no_sealed_rows", "Another call used these sealed rows in the meantime. Try again.")
        if chosen.is_new:
            datasets.store(investigation, writer, dataset)
        return investigation.commit(writer, "verification", {**{key: record[key] for key in _BRIEF}, "cost": 1}, record)


def judge(bench: Bench, sandbox: Sandbox, hypothesis: Hypothesis, earlier: Sequence[Json]) -> Json:
    """The record of an attempt on the bench's rows, after the `earlier` attempts. Writes nothing."""
    circuit, variables = _sites(bench, hypothesis, sandbox.program)
    bench.require_metric()
    bench.require_positions(site.position for sites in variables.values() for site in sites)
    require_ablation(bench, hypothesis.ablation, ablated_positions(circuit))
    measured = circuit_evidence(bench, circuit, hypothesis.ablation, random.Random(_seed(earlier)))
    tops: list[Tokens] = [(token,) for token in measured.shown.top[MODEL].tolist()]
    said = measured.shown.choices[MODEL] if bench.dataset.spec.candidates else tops
    evidence = Evidence(
        measured,
        agreement(sandbox, bench.rows, said, bench.backend.tokenizer),
        mechanism.examine(bench, sandbox, variables, circuit, earlier, _seed(earlier)),
        rows=len(bench.rows),
        quantized=bench.backend.stamp.grade != "full",
    )
    return record_of(bench, hypothesis, sandbox.program, circuit, evidence, earlier)


def _seed(earlier: Sequence[Json]) -> str:
    return f"attempt {len(earlier) + 1}"


def _sites(bench: Bench, hypothesis: Hypothesis, program: Program) -> tuple[list[Site], dict[str, list[Site]]]:
    """The circuit, and each variable's sites. Refuses a hypothesis that names what is not there."""
    circuit = bench.sites(hypothesis.circuit)
    kinds_of(circuit)
    for name in hypothesis.variables:
        program.require_step(name)
    return circuit, {name: bench.sites(sites) for name, sites in hypothesis.variables.items()}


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
