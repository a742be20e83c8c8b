"""Explains a behavior as the measured flow suggests: select the cue, and answer with its class or its own entry.

Where the evidence is spread, the classes' values are summed over all tokens, with weights. The features come from
`cue_features`. The step at the cue is sought in a subspace there, and its copy at the last token in the mover heads.
"""

from collections.abc import Iterable, Iterator

from glassbox.core.sites import Head, Site, Subspace
from glassbox.core.thresholds import SHIFTED_AGREEMENT, Thresholds
from glassbox.records.claims import Claim, Statement
from glassbox.records.flow import CUE, CueFeaturesRecord, InformationFlowRecord
from glassbox.records.primitives import ProgramRecord, TableRecord
from glassbox.scientist.circuits import circuits_to_try, is_faithful
from glassbox.scientist.client import LabClient, Mode, names
from glassbox.scientist.constants import (
    CUE_PAIRS,
    EDITED_POSITIONS,
    MAJORITY,
    OBSERVED_ROWS,
    RESERVE_AFTER_SITES,
    ROWS,
)
from glassbox.scientist.cue_program import AT_CUE, AT_END, TOKEN_AT_END, ClassProgram, CueProgram, EntryProgram
from glassbox.scientist.flow import statement_of
from glassbox.scientist.lexicon import state_table
from glassbox.scientist.rules.outputs import COPIES
from glassbox.scientist.sites import (
    StepAlignment,
    confirmed,
    find_at_the_end,
    find_subspaces,
    find_together,
    layers_for_tokens,
)
from glassbox.scientist.study import Hypothesis, Study


def class_of_the_cue(study: Study) -> Iterator[Hypothesis]:
    client, flow = study.client, study.flow
    features = _fitting_features(client, score_only=False) if flow else None
    if not flow or not features:
        return
    is_choice = study.tokens.summary.candidates or all(study.tokens.per_row.wrong)
    if is_choice and not study.tokens.summary.candidates:
        text = "The program ranks classes of answers, so it is tested on the model's choice between answer and wrong."
        client.write("finding", text, [features.id])
        client = client.with_options("candidates", candidates=True)
    program = ClassProgram(features, is_choice)
    client.say("Looking for the steps")
    rank, steps = len(features.summary.classes) - 1, {}
    if program.selects:
        steps = _first_confirmed(client, program, AT_CUE, _in_subspaces(client, program, AT_CUE, CUE, rank))
    steps |= _first_confirmed(client, program, AT_END, _class_at_the_end(client, program, flow, rank, bool(steps)))
    yield from _hypotheses(client, program, flow, steps)


def entry_like_the_cue(study: Study) -> Iterator[Hypothesis]:
    """Where the answer may be a copy of the cue, classes of answers would only list the rows' cues."""
    if study.answers_are_like_cues:
        yield from _entry_of_the_cue(study)


def other_entry(study: Study) -> Iterator[Hypothesis]:
    if not study.answers_are_like_cues:
        yield from _entry_of_the_cue(study)


def _entry_of_the_cue(study: Study) -> Iterator[Hypothesis]:
    """Explain answers that one word decides: a copy of it, or a memorised association."""
    client, flow = study.client, study.flow
    may_fit = flow and (flow.summary.cue_tokens == 1 or study.answers_are_like_cues)
    features = _fitting_features(client, score_only=True) if may_fit else None
    program = features and (_copying(study, features) or _looking_up(client, features))
    if flow and program:
        client.say("Looking for the steps")
        steps = _first_confirmed(client, program, TOKEN_AT_END, _in_movers(client, program, flow, TOKEN_AT_END))
        yield from _hypotheses(client, program, flow, steps)


def _copying(study: Study, features: CueFeaturesRecord) -> EntryProgram | None:
    """Return the program that copies the cue, spelled as the answers are, if that gives the model's output."""
    if not study.flow or not study.answers_are_like_cues:
        return None
    cues, answers = study.flow.cue_counts, {answers[0][0] for answers in study.tokens.per_row.answer if answers}
    copy = max(COPIES, key=lambda copy: sum(count for cue, count in cues.items() if copy.function(cue) in answers))
    program, client = EntryProgram(features, copy), study.client
    record = client.try_to_run(ProgramRecord, predict=program.source(), rows=client.rows(OBSERVED_ROWS))
    return program if record and (record.summary.agreement or 0) >= Thresholds().agreement else None


def _looking_up(client: LabClient, features: CueFeaturesRecord) -> EntryProgram | None:
    """Return the program that looks the cue up in a table from the model, if that gives the model's output."""
    locator = EntryProgram(features)
    at = {"at": CUE, "locate": locator.source()} if locator.selects else {"at": -1}
    # The last token may say which of the cue's entries is asked for, as a fact's relation does.
    for keys in [at, at | {"by": -1}] if locator.selects else [at]:
        table = client.try_to_run(
            TableRecord, reserve=RESERVE_AFTER_SITES, name="table", rows=client.rows(OBSERVED_ROWS), **keys
        )
        if not table:
            break
        state_table(client, table)
        if table.summary.agreement >= Thresholds().agreement:
            return EntryProgram(features, table)
    return None


def _hypotheses(
    client: LabClient, program: CueProgram, flow: InformationFlowRecord, steps: dict[str, StepAlignment]
) -> Iterator[Hypothesis]:
    variables = {name: names(alignment.sites) for name, alignment in steps.items()}
    account = _account(flow, steps)

    mode: Mode = "resample" if flow.summary.counterfactuals == "given" else "mean"
    params = {"mode": mode, **({"locate": program.source()} if program.selects else {})}
    positions: list[int | str] = [-1, CUE] if program.selects else [-1]
    subspaces: list[Site] = [site for each in steps.values() for site in each.sites if isinstance(site, Subspace)]
    # Where no head moves anything, nearly every MLP takes part, and a subspace says more than a list of them.
    if subspaces and not _movers(client, flow) and is_faithful(client, subspaces, **params):
        yield Hypothesis(client, program.source(), subspaces, account, variables, ablation=mode)
    staged = {name for stage in flow.stages if stage.is_confirmed for name in stage.sites}
    measured = [site for site in client.parsed(flow.summary.circuit) if site.stem in staged]
    spared = [site if site.position in positions else site.at(None) for site in measured]
    spared += [site for alignment in steps.values() for site in alignment.members]
    for pruned in circuits_to_try(client, positions, spared, ROWS, **params):
        if pruned.has_edges:
            client, mode = client.paired, "resample"
        yield Hypothesis(client, program.source(), pruned.sites, account, variables, ablation=mode)


def _fitting_features(client: LabClient, score_only: bool) -> CueFeaturesRecord | None:
    """Return the features if they give the model's class on the rows, and on most of the rows' variations."""
    client.say("Fitting features to what the model reads")
    features = client.try_to_run(
        CueFeaturesRecord,
        reserve=RESERVE_AFTER_SITES,
        name=CUE,
        score_only=score_only,
        rows=client.rows(OBSERVED_ROWS),
        pairs=client.rows(CUE_PAIRS),
        places=client.rows(EDITED_POSITIONS),
    )
    if not features:
        return None
    id, summary = features.id, features.summary
    fits = features.effects.get("rows", 0) >= Thresholds().agreement and summary.accuracy >= SHIFTED_AGREEMENT
    # A feature at another token than the cue is a stand-in: it only reads off what the model has already computed.
    fits = fits and (summary.averages or summary.finds_cue > MAJORITY)
    text = f"Linear features select the measured cue on {{{id}.summary.finds_cue:%}} of the rows and their variations"
    text += "." if score_only else f", and give the model's class of answer on {{{id}.summary.accuracy:%}}."
    client.write("finding", text if fits else f"{text} That is too little for a program.")
    return features if fits else None


def _movers(client: LabClient, flow: InformationFlowRecord) -> list[Site]:
    """List the heads that bring something to the last token, if any such stage is confirmed."""
    stages = [stage for stage in flow.stages if stage.at == "end" and stage.source not in (None, "end")]
    heads = [site.at(-1) for stage in stages for site in client.parsed(stage.sites)]
    return heads if any(stage.is_confirmed for stage in stages) else []


def _first_confirmed(
    client: LabClient, program: CueProgram, step: str, candidates: Iterable[StepAlignment | None]
) -> dict[str, StepAlignment]:
    """Return the step with the first of its candidate sites that an interchange confirms, or nothing."""
    tested = (confirmed(client, program.source(), step, each) for each in candidates if each)
    found = next((each for each in tested if each and each.is_confirmed), None)
    return {step: found} if found else {}


def _in_subspaces(
    client: LabClient, program: CueProgram, step: str, position: int | str, rank: int
) -> list[StepAlignment]:
    sites = [layer.at(position) for layer in layers_for_tokens(client)]
    return find_subspaces(client, program.source, step, sites, rank)


def _in_movers(
    client: LabClient, program: CueProgram, flow: InformationFlowRecord, step: str
) -> Iterator[StepAlignment | None]:
    if movers := _movers(client, flow):
        yield StepAlignment(movers, flow.id, is_assumed=True)
        yield find_together(client, program.source, step, "head", -1)


def _class_at_the_end(
    client: LabClient, program: CueProgram, flow: InformationFlowRecord, rank: int, has_a_step: bool
) -> Iterator[StepAlignment | None]:
    yield from _in_movers(client, program, flow, AT_END)
    if not program.selects and not _movers(client, flow):
        yield from _in_subspaces(client, program, AT_END, -1, rank)
    if not has_a_step:
        yield find_at_the_end(client, program.source, AT_END)


def _account(flow: InformationFlowRecord, steps: dict[str, StepAlignment]) -> list[Statement]:
    statements = [statement_of(stage, flow) for stage in flow.stages if stage.is_confirmed]
    for name, alignment in steps.items():
        role = "heads" if isinstance(alignment.members[0], Head) else "subspaces"
        claim = Claim(kind="carries", step=name, cites=[alignment.evidence])
        statements.append(Statement(role=role, sites=names(alignment.members), claims=[claim]))
    return statements
