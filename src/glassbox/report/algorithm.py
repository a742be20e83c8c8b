"""Writes a report's section on the algorithm: the program, its steps and selectors, and the scientist's account."""

from collections.abc import Iterator, Sequence

from glassbox.core.text import format_number
from glassbox.notebook.sentences import Sentence
from glassbox.records.verification import VariableResult, VerificationRecord
from glassbox.report.blocks import Block, Item
from glassbox.report.case import Case
from glassbox.report.groups import Group
from glassbox.report.words import estimate, some_of

_INTRODUCTIONS = {
    "checked": "The lab found each of these effects of each site in the experiment cited. The roles' names are the "
    "scientist's own.",
    "unsupported": "The scientist also wrote this, which the experiments do not support:",
    "unchecked": "These are the scientist's unchecked words:",
}


def program(case: Case) -> Iterator[Block]:
    """Yield the program without its claims. Each step that was tested leads to its evidence."""
    links = {entry.id: Item(entry.id, link=entry.id) for entry in case.investigation.results()}
    for step in case.steps:
        key = case.step_key(step)
        links[step] = Item(step, link=key if step in case.attempt.variables else "", keys=[key])
    yield Block("heading" if case.leads else "subheading", "The algorithm", id=case.anchor("algorithm"))
    yield Block("text", "The lab ran this program. Its names and comments are the scientist's unchecked words.")
    yield Block("code", case.code, links=links)


def claims(case: Case, groups: Sequence[Group]) -> Iterator[Block]:
    """Yield the claims about sites that were written into the program, grouped by status."""
    for status, introduction in _INTRODUCTIONS.items():
        items = [_item(step, sentence, groups) for step, sentence in case.sentences if sentence.status == status]
        if items:
            yield Block("text", introduction)
            yield Block("items", items=items)


def _item(step: str | None, sentence: Sentence, groups: Sequence[Group]) -> Item:
    text = f"{step}: {sentence.text}" if step else sentence.text
    keys = [group.key for group in groups if sentence in group.sentences]
    return Item(with_problems(text, sentence.problems), sentence.cites, keys=keys)


def with_problems(text: str, problems: Sequence[str]) -> str:
    return f"{text} Not supported: {'; '.join(problems)}." if problems else text


def steps(case: Case) -> Iterator[Block]:
    attempt = case.attempt
    compiled = attempt.causal_model.steps
    rows: list[list[str | Item]] = []
    for name, step in attempt.variables.items():
        parents, key = compiled[name].parents if name in compiled else [], case.step_key(name)
        rows.append(
            [
                Item(f"{name}, from {', '.join(parents)}" if parents else name, anchor=key, keys=[key]),
                Item(some_of(step.sites), link=case.anchor("circuit"), keys=[key]),
                *map(estimate, (step.share, step.changed, step.unchanged, step.control)),
                Item(step.status, [*case.evidence_for(name), attempt.id], keys=[key]),
            ]
        )
    if rows or attempt.replacement or (attempt.shifted and attempt.shifted.agreement):
        yield Block("subheading", "How it was tested", id=case.anchor("steps"))
    if rows:
        yield Block(
            "text",
            "How much of its sites' effect each step accounts for under interchange interventions, and on what share "
            "of pairs the model follows it:",
        )
        header = [
            "Step",
            "Sites",
            "Accounts for",
            "Output should change",
            "Output should stay",
            "At other sites",
            "Status",
        ]
        yield Block("table", rows=[header, *rows])
    further = [Item(f"{name}: {line}.") for name, step in attempt.variables.items() for line in _further_tests(step)]
    if further:
        yield Block("items", items=further)
    yield from _shifted_rows(attempt)
    yield from _selectors(attempt)


def _further_tests(step: VariableResult) -> Iterator[str]:
    where = {
        "apart": "the model follows where a second input makes the output neither prompt's",
        "held": "holding the later steps undoes the change",
        "attention": "the heads that read it attend as predicted",
    }
    for kind, count in (step.counts or {}).items():
        if kind in where:
            yield f"{where[kind]}, on {count.hits} of {count.count} pairs"
    if step.size:
        yield f"the model's logits move {estimate(step.size)} times as far as the program's"
    if step.from_the_cue:
        yield f"its heads take {estimate(step.from_the_cue)} of their effect from the token that it reads"
    if step.finer:
        yield f"a finer variable, {step.finer.name}, accounts for about {format_number(step.finer.share)} of the effect"


def _shifted_rows(attempt: VerificationRecord) -> Iterator[Block]:
    shifted = attempt.shifted
    if shifted and shifted.agreement:
        counts = "; ".join(f"{shift} {each.hits} of {each.count}" for shift, each in shifted.by_shift.items())
        yield Block(
            "text", f"On shifted rows, the program agrees with the model on {estimate(shifted.agreement)}: {counts}."
        )
        if shifted.abstained:
            counts = "; ".join(f"{shift} {count}" for shift, count in shifted.abstained.items())
            yield Block("text", f"It abstains on these further rows, which are outside its scope: {counts}.")
        if shifted.first_misses:
            rows = [[miss.prompt, miss.model, format_number(miss.predict)] for miss in shifted.first_misses]
            yield Block("table", rows=[["A miss", "The model says", "The program says"], *rows])


def _selectors(attempt: VerificationRecord) -> Iterator[Block]:
    result, compiled = attempt.replacement, attempt.causal_model
    if not result:
        return
    rows = []
    for name, selector in compiled.selectors.items():
        gains = [f"{head} ({format_number(gains[name])})" for head, gains in result.gains.items() if name in gains]
        rows.append([name, ", ".join(selector.reads) or "tokens and positions", ", ".join(gains)])
    kl = {name: estimate(value) for name, value in result.kl.items()}
    yield Block(
        "text",
        f"With these selectors in place of the heads' attention, the KL from the model is {kl['program']} nats. It is "
        f"{kl['first_token']} with all attention on the first token, and {kl['mean_pattern']} with the mean pattern.",
    )
    yield Block("table", rows=[["Selector", "Reads", "Heads, with the share of attention that goes by it"], *rows])
    if result.tables:
        tables = "; ".join(f"{mlp} by {', '.join(keys) or 'nothing'}" for mlp, keys in result.table_keys.items())
        yield Block("text", f"Tables in place of the MLPs ({tables}) recover {estimate(result.tables)} of their KL.")
