"""Gathers what a report says from the notebook, as a list of blocks. It knows neither Markdown nor HTML."""

import json
from collections.abc import Iterator, Sequence

from glassbox.core.estimate import Estimate
from glassbox.core.text import counted, format_number
from glassbox.core.thresholds import FEWEST_ROWS
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.sentences import SentenceChecker
from glassbox.records.charts import Heatmap
from glassbox.records.entries import DatasetEntry, ModelEntry, NoteEntry, VerificationEntry
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import AttentionRecord, AttributionPatchingRecord
from glassbox.records.verification import Checks, VerificationRecord, headline
from glassbox.report import algorithm
from glassbox.report.algorithm import estimate
from glassbox.report.blocks import Block, Item
from glassbox.report.conclusion import UNVERIFIED, conclusion_of

_MEANING = {
    "verified": "Every check passed on held-out rows, at full precision.",
    "screening-pass": "Every check passed, on quantized weights.",
    "relaxed-pass": "The checks passed only because a threshold was loosened.",
    "partial": "Some checks passed, but this account is not verified.",
    "failed": "This is a negative result.",
    UNVERIFIED: "No hypothesis was put to the test.",
}
_EXPLAINS = {
    "outputs": "The program gives the model's outputs and the circuit is faithful. It was not shown that the model "
    "works as the program does.",
    "variables": "The model computes the confirmed steps at their sites, and the program holds on shifted rows. It was "
    "not shown how the circuit gets from one step to the next.",
    "circuit": "Every step is tied to sites, and the program stands in for the attention of the circuit's heads.",
}
_DIAGRAM = (
    "The circuit, by layer and token position. Each site is drawn at the position where patching it, exactly or by "
    "estimate, had the largest effect. The thicker a box's border, the more faithfulness the circuit loses without "
    "that site; a dashed border means that it gains. Lines are patched paths and direct logit attributions, and are "
    "dashed where they work against the answer. A circle marked q, k or v shows which input a path reaches; it was "
    "patched into all the heads beyond that circle together"
)


def blocks(investigation: Investigation, title: str | None, experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    attempt = conclusion_of(investigation).attempt
    yield from summary(investigation, title)
    if attempt:
        yield from algorithm.steps(attempt, experiments)
        yield from _circuit(attempt)
        yield from _checks(attempt)
    yield from findings(investigation)
    yield from _main_figures(experiments)
    if attempt:
        yield from _attempts(investigation.entries(VerificationEntry))
    yield from _limits(attempt, experiments)
    yield from _method(investigation)
    if experiments:
        yield Block("heading", "Appendix: every experiment", id="experiments")
        for experiment in experiments:
            yield from _experiment(experiment)


def summary(investigation: Investigation, title: str | None) -> Iterator[Block]:
    """Yield the question, the verdict with its scope, and the program."""
    question = investigation.model().question
    conclusion = conclusion_of(investigation)
    attempt = conclusion.attempt
    yield Block("title", title or question or f"Investigation {investigation.name}")
    if title and question:
        yield Block("text", question)
    verdict = headline(conclusion.verdict, conclusion.mechanism, conclusion.explains, conclusion.steps)
    yield Block("verdict", verdict, id=conclusion.verdict)
    meaning = _MEANING[conclusion.verdict]
    if attempt and attempt.rows < FEWEST_ROWS and attempt.verdict == "partial":
        meaning = "The rows were too few to decide."
    yield Block("text", f"{meaning} {_EXPLAINS[conclusion.explains]}" if conclusion.explains else meaning)

    models = investigation.models()
    scope = [f"Weights: {_weights(models.pop(attempt.model if attempt else None))}"]
    scope += [f"Also studied, as {alias or 'the first model'}: {_weights(model)}" for alias, model in models.items()]
    if attempt:
        scope.append(f"Attempt {attempt.attempt}, on {attempt.rows} held-out rows of the dataset {attempt.dataset}.")
    yield _items([*scope, *conclusion.caveats, *investigation.notebook().problems])

    if attempt:
        yield from algorithm.program(investigation, attempt)


def findings(investigation: Investigation) -> Iterator[Block]:
    notes = [note for note in investigation.entries(NoteEntry) if note.kind == "finding"]
    checker = SentenceChecker(investigation)
    items = [
        Item(algorithm.with_problems(note.text, checker.problems(note.text, note.cites)), note.cites) for note in notes
    ]
    if items:
        yield Block("heading", "Findings", id="findings")
        yield Block("items", items=items)


def _items(lines: Sequence[str]) -> Block:
    return Block("items", items=[Item(line) for line in lines])


def _weights(model: ModelEntry) -> str:
    return f"{model.provenance}; {model.backend}, {model.precision}, fingerprint {model.fingerprint}."


def _ran_on(result: ExperimentRecord | VerificationEntry) -> str:
    model = result.model or "the first model"
    return f"{result.rows} rows of {result.dataset}, on {model} ({result.backend}, {result.precision})."


def _circuit(attempt: VerificationRecord) -> Iterator[Block]:
    yield Block("heading", "The circuit", id="circuit")
    yield Block("diagram", _DIAGRAM, id=attempt.id)
    count = counted(len(attempt.circuit), "site")
    members = attempt.members
    if not members:
        yield Block("text", f"{count}: {', '.join(attempt.circuit)}.")
        return
    ranked = sorted(attempt.circuit, key=lambda name: -members[name].value)
    listed = ", ".join(f"{name} ({format_number(members[name].value)})" for name in ranked)
    yield Block("text", f"{count}, with the faithfulness that the circuit loses without each: {listed}.")


def _checks(attempt: VerificationRecord) -> Iterator[Block]:
    yield Block("heading", "The checks", id="checks")
    requirements = _requirements(attempt.checks)
    rows = [
        [name, estimate(check), requirements[name], "passed" if check.passed else "FAILED"]
        for name, check in attempt.checks.by_name().items()
    ]
    yield Block("table", rows=[["Check", "Value [95% interval]", "Required", "Result"], *rows])
    yield Block("plot", "The checks against their thresholds and controls", id=attempt.id)
    yield _items(list(_evidence(attempt)))


def _requirements(checks: Checks) -> dict[str, str]:
    behavior, agreement, alone, control = checks.behavior, checks.agreement, checks.alone, checks.control
    requirements = {
        "behavior": f"the model prefers the answer on at least {behavior.threshold} of rows, and the empty circuit "
        f"({format_number(behavior.empty)}) does so seldom or clearly less strongly",
        "agreement": f"the program matches the model on at least {agreement.threshold}, and beats a constant "
        f"({format_number(agreement.best_constant)})",
        "alone": f"faithfulness, the share that the circuit keeps alone, is {alone.threshold} to "
        f"{alone.upper_threshold}",
        "ablated": f"a share of at most {checks.ablated.threshold} is left when the circuit is ablated",
        "control": f"p is at most {control.threshold} against {control.sets} random sets, whose median faithfulness "
        f"({format_number(control.median)}) would fail",
    }
    if checks.mechanism:
        requirements["mechanism"] = f"no step is shown to fall short of {checks.mechanism.threshold} of pairs"
    if checks.replacement:
        replacement = checks.replacement
        requirements["replacement"] = (
            f"for explains alone: the selectors recover {replacement.threshold} of the KL, beat the mean pattern, and "
            f"give the same output on {replacement.same_output_threshold} ({format_number(replacement.same_output)})"
        )
    return requirements


def _evidence(attempt: VerificationRecord) -> Iterator[str]:
    evidence = attempt.evidence
    means = {"model": evidence.model, "alone": evidence.alone, "ablated": evidence.ablated, "empty": evidence.empty}
    yield f"Ablation: {attempt.served} (corruption: {attempt.corruption or 'none'})."
    yield f"{attempt.metric}: {_listed_estimates(means)}."
    yield (
        f"Top-1 accuracy: the model {estimate(evidence.model_top1)}, "
        f"the circuit alone {estimate(evidence.circuit_top1)}."
    )
    yield f"KL from the model to the circuit alone: {estimate(evidence.circuit_kl)} nats."
    other, worst = evidence.other_ablation, evidence.worst_template
    if other:
        shares = f"alone {estimate(other.alone)}, ablated {estimate(other.ablated)}"
        yield f"Under {other.mode} ablation, the shares are: {shares}."
    if worst:
        yield f"The worst template, with faithfulness {estimate(worst.alone)} on {worst.rows} rows: {worst.template}"


def _listed_estimates(estimates: dict[str, Estimate]) -> str:
    return "; ".join(f"{name} {estimate(value)}" for name, value in estimates.items())


def _main_figures(experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    """Yield the first map of every head, and the attention patterns. All plots stand in the appendix."""
    for experiment in experiments:
        if isinstance(experiment.chart, Heatmap) and experiment.chart.y == "layer":
            yield Block("plot", experiment.chart.title, id=experiment.id)
            break
    for experiment in experiments:
        if isinstance(experiment, AttentionRecord) and experiment.patterns:
            caption = "Attention on the first row. Choose a head, and a token to attend from"
            yield Block("attention", caption, id=experiment.id)


def _attempts(attempts: Sequence[VerificationEntry]) -> Iterator[Block]:
    yield Block("heading", "Every attempt", id="attempts")
    for attempt in attempts:
        checks = attempt.checks.by_name()
        failed = [f"{name} ({estimate(checks[name])})" for name in attempt.checks.failed()]
        refuted = f" Refuted: {', '.join(attempt.refuted)}." if attempt.refuted else ""
        yield Block("subheading", f"{attempt.id}: {attempt.worded}, mechanism {attempt.mechanism}", id=attempt.id)
        yield Block("text", f"{_ran_on(attempt)} Failed checks: {', '.join(failed) or 'none'}.{refuted}")


def _limits(attempt: VerificationRecord | None, experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    items = [Item("The verdict is about these weights alone, and says nothing of a model that they were made from.")]
    if attempt:
        items.append(Item(f"It holds for prompts like those of {attempt.dataset}, under {attempt.ablation} ablation."))
        items.append(Item("A step is tested by its values. How the program's code arrives at them is not."))
        items.append(Item("Other circuits may do the task as well, and a site may have other functions than this."))
    items.append(
        Item("The findings rest on working rows, which the scientist saw. Only the checks used held-out ones.")
    )
    estimated = [experiment.id for experiment in experiments if isinstance(experiment, AttributionPatchingRecord)]
    if estimated:
        items.append(Item("These are gradient estimates, not exact interventions:", estimated))
    quantized = [experiment.id for experiment in experiments if experiment.grade != "full"]
    if quantized:
        items.append(Item("These ran on quantized weights:", quantized))
    yield Block("heading", "Limits", id="limits")
    yield Block("items", items=items)


def _method(investigation: Investigation) -> Iterator[Block]:
    yield Block("heading", "Data, and how to replay it", id="replay")
    lines = [
        f"Dataset {dataset.name}, from {dataset.origin}: {dataset.working} working rows, {dataset.sealed} held out, "
        f"{dataset.set_aside} set aside. {' '.join(dataset.notes)}".strip()
        for dataset in investigation.entries(DatasetEntry)
    ]
    limits = dict.fromkeys(model.budget for model in investigation.entries(ModelEntry))
    budgets = ", then ".join(str(limit or "none") for limit in limits)
    yield _items([*lines, f"{investigation.budget().spent} experiments and attempts were run. Budget: {budgets}."])
    yield Block(
        "text", "With the investigation's folder, this runs everything again and names each number that differs:"
    )
    yield Block("shell", f"glassbox replay {investigation.name}")


def _experiment(experiment: ExperimentRecord) -> Iterator[Block]:
    yield Block("subheading", f"{experiment.id}: {experiment.primitive}", id=experiment.id)
    params = {name: value for name, value in experiment.params.items() if name != "predict"}
    lines = [f"{_ran_on(experiment)} Parameters: {json.dumps(params, ensure_ascii=False)}"]
    if experiment.intervals:
        lines.append(_listed_estimates(experiment.summary_estimates()))
    yield _items(lines + experiment.notes)
    yield Block("plot", experiment.primitive, id=experiment.id)
