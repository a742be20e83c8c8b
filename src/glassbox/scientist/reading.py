"""Explains a behavior as the measured flow suggests: select the cue, map it to a class, and answer with that class.

Where the evidence is spread, the classes' values are summed over all tokens, with weights. The features come from
`cue_features`. The step at the cue is sought in a subspace there, and its copy at the last token in the mover heads.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from glassbox.core.sites import Head, Site, Subspace
from glassbox.core.thresholds import SHIFTED_AGREEMENT, Thresholds
from glassbox.records.claims import Claim, Statement
from glassbox.records.primitives import CUE, AnswerClass, CueFeaturesRecord, InformationFlowRecord
from glassbox.scientist.circuits import is_faithful, larger_circuits
from glassbox.scientist.client import LabClient, Mode, names
from glassbox.scientist.constants import (
    CUE_PAIRS,
    EDITED_POSITIONS,
    OBSERVED_ROWS,
    RESERVE_AFTER_SITES,
    ROWS,
    SHOWN_ENTRIES,
)
from glassbox.scientist.flow import statement_of
from glassbox.scientist.rules.printing import function
from glassbox.scientist.sites import (
    StepAlignment,
    alignment_of,
    confirmed,
    find_at_the_end,
    find_subspace,
    find_together,
    layers_for_tokens,
)
from glassbox.scientist.study import Hypothesis, Study

_AT_CUE, _AT_END = "cue_class", "answer_class"


@dataclass(frozen=True)
class _Program:
    features: CueFeaturesRecord
    is_choice: bool
    """Whether the model chooses between each row's candidates, and so need only rank the words."""

    @property
    def _classes(self) -> list[AnswerClass]:
        return self.features.summary.classes

    @property
    def selects(self) -> bool:
        """Return whether it selects one token, and that may be another than the last."""
        return not self.features.summary.averages and bool(self._readout("score"))

    def source(self, sites: Sequence[Site] = (), step: str = "") -> str:
        if self.features.summary.averages:
            functions = ["import math", *self._summing()]
        else:
            functions = (
                [*self._selecting(), self._moving()] if self.selects else [self._mapping(_AT_END, "len(tokens) - 1")]
            )
        return "\n\n\n".join([*functions, function("predict", self._summary(), [self._output()])]) + "\n"

    def _selecting(self) -> list[str]:
        select = f"return max(range(len(tokens)), key=lambda at: {self._score()})"
        about = f"The position that the model reads. {self._score_in_words()}"
        return [function(CUE, about, [select]), self._mapping(_AT_CUE, f"{CUE}(tokens, prompt)")]

    def _mapping(self, step: str, position: str) -> str:
        first, second, *others = self._classes
        lines = [f"return {_quoted(first.name)} if {self._readout(first.name)} > 0 else {_quoted(second.name)}"]
        if others:
            values = (f"    {_quoted(each.name)}: {self._readout(each.name)}," for each in self._classes)
            lines = ["values = {", *values, "}", "return max(values, key=values.get)"]
        return function(step, self._values_in_words(), [f"at = {position}", *lines])

    def _moving(self) -> str:
        return function(_AT_END, "The same class, as the last token holds it.", [f"return {_AT_CUE}(tokens, prompt)"])

    def _summing(self) -> list[str]:
        weights = [
            f"scores = [{self._score()} for at in range(len(tokens))]",
            "return list(enumerate(math.exp(score - max(scores)) for score in scores))",
        ]
        first, second, *others = self._classes
        totals = {}
        for each in self._classes:
            value = self._readout(each.name)
            totals[_quoted(each.name)] = (
                f"sum(weight * {f'({value})' if ' + ' in value else value} for at, weight in read)"
            )
        lines = [
            f"total = {totals[_quoted(first.name)]}",
            f"return {_quoted(first.name)} if total > 0 else {_quoted(second.name)}",
        ]
        if others:
            lines = ["totals = {", *(f"    {name}: {total}," for name, total in totals.items()), "}"]
            lines.append("return max(totals, key=totals.get)")
        return [
            function(
                "attention", f"How much the model reads each position. {self._score_in_words()}", weights, "tokens"
            ),
            function(
                _AT_END,
                f"The class with the most evidence. {self._values_in_words()}",
                ["read = attention(tokens)", *lines],
            ),
        ]

    def _output(self) -> str:
        value = f"{_AT_END}(tokens, prompt)"
        if self.is_choice and sum(each.size for each in self._classes) > 2:
            return f"return promote({_quoted(self.features.params['name'])}, {value})"
        words = ", ".join(f"{_quoted(each.name)}: {_quoted(each.words[0])}" for each in self._classes)
        return f"words = {{{words}}}\n    return words[{value}]"

    def _readout(self, name: str) -> str:
        """Write the code for a readout at the position `at`. It may have a part from the token and one from context."""
        saved = _quoted(f"{self.features.params['name']}.{name}")
        parts = (each for each in self.features.summary.readouts if each.name == name)
        return " + ".join(
            f"feature({saved}, at)" if each.in_context else f"lookup({saved}, tokens[at])" for each in parts
        )

    def _score(self) -> str:
        recency = self.features.summary.recency
        return f"{self._readout('score')} {'-' if recency < 0 else '+'} {abs(recency):.3f} * at"

    def _score_in_words(self) -> str:
        cues = [cue for each in self._classes for cue in each.cues[: max(1, SHOWN_ENTRIES // len(self._classes))]]
        passed = self.features.summary.passes_over
        return f"The score is high on {_listed(cues)}" + (f", and low on {_listed(passed)}." if passed else ".")

    def _values_in_words(self) -> str:
        examples = "; ".join(f"{each.name!r} for {_listed(each.cues)}" for each in self._classes if each.cues)
        return f"It is {examples}."

    def _summary(self) -> str:
        how = "Find the token that decides the answer" if self.selects else "Take the last token"
        if self.features.summary.averages:
            how = "Add up the evidence of the tokens, each by how much it is read"
        cases = "; ".join([_case(each) for each in self._classes if each.cues][:SHOWN_ENTRIES])
        return (
            f"{how}, and answer by its class: {cases}. The classes and scores are linear features of the model's "
            "activations, so they cover other words too. How the model computes them is not explained."
        )


def _case(answers: AnswerClass) -> str:
    words = _listed([word.strip() or word for word in answers.words[:2]])
    return f"{_listed(answers.cues[:2], 'or')} calls for {f'words like {words}' if answers.size > 1 else words}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _listed(tokens: Sequence[str], conjunction: str = "and") -> str:
    *others, last = (repr(token) for token in tokens[:SHOWN_ENTRIES])
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def class_of_the_cue(study: Study) -> Iterator[Hypothesis]:
    client, flow = study.client, study.flow
    features = _fitting_features(client) if flow else None
    if not flow or not features:
        return
    is_choice = study.tokens.summary.candidates or all(study.tokens.per_row.wrong)
    if is_choice and not study.tokens.summary.candidates:
        text = "The program ranks classes of answers, so it is tested on the model's choice between answer and wrong."
        client.write("finding", text, [features.id])
        client = client.with_options("candidates", candidates=True)
    program = _Program(features, is_choice)
    steps = _align(client, program, flow)
    variables = {name: names(alignment.sites) for name, alignment in steps.items()}
    account = _account(flow, steps)

    mode: Mode = "resample" if flow.summary.counterfactuals == "given" else "mean"
    params = {"mode": mode, **({"locate": program.source()} if program.selects else {})}
    positions: list[int | str] = [-1, CUE] if program.selects else [-1]
    subspaces = [site for alignment in steps.values() for site in alignment.sites if isinstance(site, Subspace)]
    # Where no head moves anything, nearly every MLP takes part, and a subspace says more than a list of them.
    if subspaces and not _movers(client, flow) and is_faithful(client, subspaces, **params):
        yield Hypothesis(client, program.source(), subspaces, account, variables, ablation=mode)
    staged = {name for stage in flow.stages if stage.is_confirmed for name in stage.sites}
    measured = [site for site in client.parsed(flow.summary.circuit) if site.stem in staged]
    spared = [site if site.position in positions else site.at(None) for site in measured]
    spared += [site for alignment in steps.values() for site in alignment.members]
    for pruned in larger_circuits(client, positions, spared, rows=client.rows(ROWS), **params):
        yield Hypothesis(client, program.source(), pruned.sites, account, variables, ablation=mode)


def _fitting_features(client: LabClient) -> CueFeaturesRecord | None:
    """Return the features if they give the model's class on the rows, and on most of the rows' variations."""
    client.say("Fitting features to what the model reads")
    features = client.try_to_run(
        CueFeaturesRecord,
        reserve=RESERVE_AFTER_SITES,
        name=CUE,
        rows=client.rows(OBSERVED_ROWS),
        pairs=client.rows(CUE_PAIRS),
        places=client.rows(EDITED_POSITIONS),
    )
    if not features:
        return None
    id = features.id
    fits = features.effects.get("rows", 0) >= Thresholds().agreement and features.summary.accuracy >= SHIFTED_AGREEMENT
    client.write(
        "finding",
        f"Linear features of the cue give the model's class of answer on {{{id}.summary.accuracy:%}} of the rows and "
        f"their variations, and select the measured cue on {{{id}.summary.finds_cue:%}}."
        + ("" if fits else " That is too little for a program."),
    )
    return features if fits else None


def _movers(client: LabClient, flow: InformationFlowRecord) -> list[Site]:
    """List the heads that bring something to the last token, if any such stage is confirmed."""
    stages = [stage for stage in flow.stages if stage.at == "end" and stage.source not in (None, "end")]
    heads = [site.at(-1) for stage in stages for site in client.parsed(stage.sites)]
    return heads if any(stage.is_confirmed for stage in stages) else []


def _align(client: LabClient, program: _Program, flow: InformationFlowRecord) -> dict[str, StepAlignment]:
    """Return the steps that an interchange confirms, each at the first of its candidate sites where it does."""
    summary, movers = program.features.summary, _movers(client, flow)

    def in_a_subspace(step: str, position: int | str) -> StepAlignment | None:
        sites = [layer.at(position) for layer in layers_for_tokens(client)]
        return alignment_of(client, find_subspace(client, program.source, step, sites, len(summary.classes) - 1))

    def at_the_end() -> Iterator[StepAlignment | None]:
        if movers:
            yield StepAlignment(movers, flow.id, is_assumed=True)
            yield find_together(client, program.source, _AT_END, "head", -1)
        elif not program.selects:
            yield in_a_subspace(_AT_END, -1)
        if not steps:
            yield find_at_the_end(client, program.source, _AT_END)

    def confirm(step: str, candidates: Iterable[StepAlignment | None]) -> None:
        tested = (confirmed(client, program.source(), step, each) for each in candidates if each)
        if found := next((each for each in tested if each and each.is_confirmed), None):
            steps[step] = found

    client.say("Looking for the steps")
    steps: dict[str, StepAlignment] = {}
    if program.selects:
        confirm(_AT_CUE, [in_a_subspace(_AT_CUE, CUE)])
    confirm(_AT_END, at_the_end())
    return steps


def _account(flow: InformationFlowRecord, steps: dict[str, StepAlignment]) -> list[Statement]:
    statements = [statement_of(stage, flow) for stage in flow.stages if stage.is_confirmed]
    for name, alignment in steps.items():
        role = "heads" if isinstance(alignment.members[0], Head) else "subspaces"
        claim = Claim(kind="carries", step=name, cites=[alignment.evidence])
        statements.append(Statement(role=role, sites=names(alignment.members), claims=[claim]))
    return statements
