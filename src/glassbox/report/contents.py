"""Gathers what a report says from the notebook, as a list of blocks. It knows neither Markdown nor HTML."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from glassbox.core.text import counted, format_number
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.sentences import SentenceChecker
from glassbox.records.charts import Heatmap
from glassbox.records.entries import DatasetEntry, ExperimentEntry, ModelEntry, NoteEntry, VerificationEntry
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.one_prompt import AttributionGraphRecord, FamilyRecord
from glassbox.records.primitives import AttentionRecord, AttributionPatchingRecord
from glassbox.records.verification import VerificationRecord, headline
from glassbox.report import algorithm, flow, graph, opening
from glassbox.report.appendix import appendix, ran_on
from glassbox.report.blocks import Block, Item
from glassbox.report.case import Case
from glassbox.report.checks import checks_of
from glassbox.report.conclusion import Conclusion, conclusion_of
from glassbox.report.groups import Group
from glassbox.report.subspaces import subspaces
from glassbox.report.walkthrough import walkthrough
from glassbox.report.words import estimate

_DIAGRAM = (
    "Each card is a group of sites with one step or role. Later layers are higher up. Choose a card to light up its "
    "step and its evidence. The thicker a site's border, the more the circuit loses without it, and a minus marks one "
    "that writes against the answer. A wire is a measured path into the card that it points at, with the input (q, k "
    "or v) that it reaches; a dashed one works against the answer. The roles' names are the scientist's own"
)
_ESTIMATES = AttributionPatchingRecord, AttributionGraphRecord

Groups = Mapping[str, Sequence[Group]]
"""Each attempt's groups of sites, by its id."""


def blocks(
    investigation: Investigation,
    title: str | None,
    experiments: Sequence[ExperimentRecord],
    cases: Sequence[Case],
    groups: Groups,
) -> Iterator[Block]:
    lead = next((case for case in cases if case.leads), None)
    attempt = lead.attempt if lead else None
    yield from _first_screen(investigation, title, experiments, lead)
    yield Block("contents")
    if lead:
        yield from _in_full(lead, groups)
    if measured := flow.last_flow(experiments):
        yield from flow.section(measured)
    yield from graph.sections(experiments)
    yield from subspaces(attempt, experiments)
    yield from _family(experiments)
    yield from findings(investigation)
    yield from _main_figures(experiments)
    if cases:
        yield from _attempts(investigation, cases, groups)
    yield from _limits(attempt, experiments)
    yield from _method(investigation)

    keys = defaultdict(list)
    for group in groups[attempt.id] if attempt else ():
        for id in group.cites:
            keys[id].append(group.key)
    yield from appendix(experiments, keys)


def summary(investigation: Investigation) -> Iterator[Block]:
    """Yield the question, the verdict with its scope, and the program, for a terminal."""
    conclusion = conclusion_of(investigation)
    yield from _title(investigation, None)
    yield from _verdict(conclusion)
    yield _scope(investigation, conclusion)
    if conclusion.attempt:
        case = Case(investigation, conclusion.attempt, (), leads=True)
        yield from algorithm.program(case)
        yield from algorithm.claims(case, ())


def _first_screen(
    investigation: Investigation, title: str | None, experiments: Sequence[ExperimentRecord], lead: Case | None
) -> Iterator[Block]:
    conclusion = conclusion_of(investigation, lead.attempt.id if lead else None)
    graphs = [experiment for experiment in experiments if isinstance(experiment, AttributionGraphRecord)]
    yield from _title(investigation, title, lead.attempt.model if lead else None)
    if lead:
        yield from opening.example_of(lead.attempt, experiments)
        yield from opening.in_words(lead)
        verdict, meaning = _verdict(conclusion)
        yield from (verdict, opening.trust(lead), meaning)
    elif graphs:
        top, trust = graph.opening(graphs[-1], experiments)
        verdict, meaning = _verdict(conclusion)
        yield from (*top, verdict, trust, meaning)
    else:
        yield from opening.example_of(None, experiments, has_failed=conclusion.verdict == "failed")
        if measured := flow.last_flow(experiments):
            yield flow.opening(measured)
        yield from _verdict(conclusion)
    yield _scope(investigation, conclusion)


def _title(investigation: Investigation, title: str | None, alias: str | None = None) -> Iterator[Block]:
    question = investigation.model().question
    yield Block(
        "title",
        title or question or f"Investigation {investigation.name}",
        id=PurePath(investigation.model(alias).model).name,
    )
    if title and question:
        yield Block("text", question)


def _verdict(conclusion: Conclusion) -> tuple[Block, Block]:
    text = headline(conclusion.verdict, conclusion.mechanism, conclusion.explains, conclusion.steps)
    text += f" {conclusion.label}" if conclusion.label else ""
    return Block("verdict", text, id=conclusion.verdict), Block("text", opening.meaning_of(conclusion))


def _scope(investigation: Investigation, conclusion: Conclusion) -> Block:
    attempt, models = conclusion.attempt, investigation.models()
    scope = [f"Weights: {_weights(models.pop(attempt.model if attempt else None))}"]
    scope += [f"Also studied, as {alias or 'the first model'}: {_weights(model)}" for alias, model in models.items()]
    if attempt:
        scope.append(f"Attempt {attempt.attempt}, on {attempt.rows} held-out rows of the dataset {attempt.dataset}.")
    return _items([*conclusion.caveats, *scope, *investigation.notebook().problems])


def _in_full(case: Case, groups: Groups) -> Iterator[Block]:
    yield from walkthrough(case)
    yield from algorithm.program(case)
    yield from algorithm.steps(case)
    yield from _circuit(case, groups[case.attempt.id])
    yield from checks_of(case)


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


def _circuit(case: Case, groups: Sequence[Group]) -> Iterator[Block]:
    attempt, members = case.attempt, case.attempt.members
    yield Block("heading" if case.leads else "subheading", "The circuit", id=case.anchor("circuit"))
    yield Block("diagram", _DIAGRAM, id=attempt.id)
    yield from algorithm.claims(case, groups)
    count = counted(len(attempt.circuit), "site")
    yield Block("fold", f"All {count}")
    if members:
        ranked = sorted(attempt.circuit, key=lambda name: -members[name].value)
        listed = ", ".join(f"{name} ({format_number(members[name].value)})" for name in ranked)
        yield Block("text", f"{count}, with the faithfulness that the circuit loses without each: {listed}.")
    else:
        yield Block("text", f"{count}: {', '.join(attempt.circuit)}.")
    yield Block("unfold")


def _family(experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    for record in experiments:
        if isinstance(record, FamilyRecord) and record.summary.found:
            path = f"families/{record.params.get('name', 'family')}.jsonl"
            yield Block("heading", f"The family of prompts ({record.id})", id=f"{record.id}-family")
            yield Block("text", f"{record.summary.grown} rows were grown around the prompt. They are in {path}.")
            slots = [
                [" ".join(slot.words), slot.in_words, str(slot.values), ", ".join(slot.such_as)]
                for slot in record.summary.slots
            ]
            yield Block("table", rows=[["Word", "Its part", "Values", "Such as"], *slots])
            rows = [[row.prompt, repr(row.answer), repr(row.wrong), row.corrupt] for row in record.summary.examples]
            yield Block("table", rows=[["Prompt", "Answer", "Wrong answer", "Counterfactual"], *rows])


def _main_figures(experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    """Yield the first map of every head, and the attention patterns. All plots stand in the appendix."""
    for experiment in experiments:
        if isinstance(experiment.chart, Heatmap) and experiment.chart.y == "layer":
            yield Block("plot", experiment.chart.title, id=experiment.id)
            break
    with_patterns = [each for each in experiments if isinstance(each, AttentionRecord) and each.patterns]
    if with_patterns:
        yield Block("heading", "Where the heads attend", id="attention")
    for experiment in with_patterns:
        kept, read = len(experiment.patterns.heads if experiment.patterns else ()), len(experiment.effects)
        which = f"all {read} heads that were read" if kept == read else f"the {kept} most focused of {read} heads"
        caption = f"Attention on the first row, for {which}. Choose a head, and a token to attend from"
        yield Block("attention", caption, id=experiment.id)


def _attempts(investigation: Investigation, cases: Sequence[Case], groups: Groups) -> Iterator[Block]:
    yield Block("heading", "Every attempt", id="attempts")
    for entry, case in zip(investigation.entries(VerificationEntry), cases, strict=True):
        checks = entry.checks.by_name()
        failed = [f"{name} ({estimate(checks[name])})" for name in entry.checks.failed()]
        refuted = f" Refuted: {', '.join(entry.refuted)}." if entry.refuted else ""
        leads = " The report leads with it." if case.leads else ""
        yield Block("subheading", f"{entry.id}: {entry.worded}, mechanism {entry.mechanism}", id=entry.id)
        yield Block("text", f"{ran_on(entry)} Failed checks: {', '.join(failed) or 'none'}.{refuted}{leads}")
        if not case.leads:
            yield Block("fold", f"Open {entry.id} in full")
            yield from opening.example_of(case.attempt, ())
            yield from opening.in_words(case)
            yield from (opening.trust(case), _items(entry.caveats))
            yield from _in_full(case, groups)
            yield Block("unfold")


def _limits(attempt: VerificationRecord | None, experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    items = [Item("The verdict is about these weights alone, and says nothing of a model that they were made from.")]
    if attempt:
        items.append(Item(f"It holds for prompts like those of {attempt.dataset}, under {attempt.ablation} ablation."))
        items.append(Item("A step is tested by its values. How the program's code arrives at them is not."))
        items.append(Item("Other circuits may do the task as well, and a site may have other functions than this."))
    items.append(
        Item("The findings rest on working rows, which the scientist saw. Only the checks used held-out ones.")
    )
    estimated = [experiment.id for experiment in experiments if isinstance(experiment, _ESTIMATES)]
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
    experiments, attempts = investigation.entries(ExperimentEntry), investigation.entries(VerificationEntry)
    count = (
        f"{counted(len(experiments), 'experiment')}, of which {sum(not entry.cost for entry in experiments)} "
        f"cost nothing, and {counted(len(attempts), 'attempt')} were run. "
        f"Budget: {budgets}; spent: {investigation.budget().spent}."
    )
    yield _items([*lines, count])
    yield Block(
        "text", "With the investigation's folder, this runs everything again and names each number that differs:"
    )
    yield Block("shell", f"glassbox replay {investigation.name}")
