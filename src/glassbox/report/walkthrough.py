"""Writes the section that walks one example through the program: each value above its token, and each change."""

from collections.abc import Iterator

from glassbox.core.text import printable
from glassbox.records.verification import WalkedStep, Walkthrough
from glassbox.report.blocks import Block, Item, Token
from glassbox.report.case import Case
from glassbox.report.words import layers_of, percent

_MAX_TOKENS = 20
_GAP = -1


def walkthrough(case: Case) -> Iterator[Block]:
    walk = case.attempt.walkthrough
    steps = [step for step in walk.steps if step.name not in case.helpers] if walk else []
    if not walk or not steps:
        return
    yield Block("heading" if case.leads else "subheading", "The example, step by step", id=case.anchor("example"))
    located = [step for step in steps if step.tokens]
    if located:
        columns = _columns(walk, located)
        output: list[str | Item] = ["output", *("" for _ in columns[:-1]), Item(repr(walk.choice or walk.says))]
        lines = sorted(located, key=lambda step: -max(_layers(case, step)))
        yield Block(
            "walk",
            "Each of the program's values stands above its token, at the layers where it was sought",
            rows=[output, *(_line(case, step, columns) for step in lines)],
            tokens=[_token(walk, index) for index in columns],
        )
    yield Block("items", items=[_told(case, step) for step in steps])


def _layers(case: Case, step: WalkedStep) -> list[int]:
    return [site.layer for site in case.parsed(case.attempt.variables[step.name].needed)] or [0]


def _columns(walk: Walkthrough, steps: list[WalkedStep]) -> list[int]:
    """List the tokens to show. Of a long prompt, those are the last, the named ones and those with a value."""
    length = len(walk.tokens)
    marked = {index for step in steps for indices in step.tokens.values() if len(indices) < length for index in indices}
    marked = {*sorted(marked | set(walk.positions.values()))[-_MAX_TOKENS:], length - 1}
    shown = sorted(marked | set(range(length)[len(marked) - _MAX_TOKENS - 1 :]))
    columns = []
    for index in shown:
        columns += [index] if index == 0 or index - 1 in shown else [_GAP, index]
    return columns


def _token(walk: Walkthrough, index: int) -> Token:
    if index == _GAP:
        return Token("…")
    return Token(
        printable(walk.tokens[index]), " ".join([str(index), *(n for n, at in walk.positions.items() if at == index)])
    )


def _line(case: Case, step: WalkedStep, columns: list[int]) -> list[str | Item]:
    here = {index for indices in step.tokens.values() for index in indices}
    keys, status = [case.step_key(step.name)], case.attempt.variables[step.name].status
    where = layers_of(_layers(case, step)) + ("" if status == "confirmed" else f", {status}")
    return [
        Item(where, label=step.name, keys=keys),
        *(
            Item(step.values[index] if step.values else step.value or "", keys=keys, mark=status)
            if index in here
            else ""
            for index in columns
        ),
    ]


def _told(case: Case, step: WalkedStep) -> Item:
    text = f"It is {step.value} here." if step.value else "It has a value at every token."
    change, result = step.change, case.attempt.variables.get(step.name)
    if change and result:
        text += (
            f" Give its sites what they hold in {change.source!r}, which makes it "
            f"{change.value}. The program then says {change.predicted}. The model says {change.says!r} "
            f"({percent(change.probability)})"
        )
        if not change.follows:
            text += ", so it does not follow in this trial."
        else:
            text += "." if repr(change.says) == change.predicted else ", and moves as the program does."
    elif result:
        text += " No other prompt gives it a value that changes the program's answer here."
    else:
        text += " It was not located in the model, so it could not be changed."
    cites = [*case.evidence_for(step.name), case.attempt.id] if result else []
    return Item(text, cites, keys=[case.step_key(step.name)], label=step.name)
