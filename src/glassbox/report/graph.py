"""Writes what a report says of one prompt alone: its attribution graph and its causal trace."""

import math
from collections.abc import Iterator, Sequence

from glassbox.core.text import counted, format_number
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.one_prompt import AttributionGraphRecord, CausalTracingRecord, FamilyRecord
from glassbox.report.blocks import Block, Item
from glassbox.report.opening import FAILED, SHOWN, UNDECIDED, UNTESTED, example
from glassbox.report.words import layers_of, percent, quoted

_TABLED_GROUPS = 16
_NOTABLE_SHARE = 0.1
_ESTIMATE = "estimate"
_LEGEND = (
    "Each box is a group of nodes, above its token, with its estimated influence on the answer's logit. A box with a "
    "dashed border was not borne out when the group was set to zero in the real model. Choose a box to see its inputs, "
    "its outputs and its members"
)


def opening(record: AttributionGraphRecord, experiments: Sequence[ExperimentRecord]) -> tuple[list[Block], Block]:
    """Return the first screen of an investigation that has a graph and no attempt: its top, and what to trust."""
    summary, graph = record.summary, record.graph
    alike = [other for other in experiments if _is_of_the_same_row(other, record)]
    families = (other for other in alike if isinstance(other, FamilyRecord))
    family = next((other for other in families if other.summary.answer == summary.answer), None)
    traces = (other for other in alike if isinstance(other, CausalTracingRecord) and other.rows == 1)
    trace = next((other for other in traces if _has_the_same_answer(other, record)), None)

    answer = f"The model says {summary.answer!r} ({percent(summary.probability)})."
    if summary.says != summary.answer:
        answer = f"The model says {summary.says!r}, and gives {summary.answer!r} {percent(summary.probability)}."
    lead = Block("lead", " ".join(_sentences(record, family, trace)), id="What happens in this one prompt")

    items = [
        Item(
            f"It has {len(graph.nodes)} parts of the model. {_accounts_for(record)} Its links are estimates.",
            link=f"{record.id}-graph",
            mark=_ESTIMATE,
            label="The graph",
        ),
        Item(
            f"Switched off in the real model, {summary.borne_out} of its {len(graph.groups)} groups of parts act "
            "roughly as estimated. Do not rely on the others, which have dashed borders below.",
            link=f"{record.id}-graph",
            mark="in part" if summary.borne_out else FAILED,
            label="Interventions",
        ),
    ]
    if trace:
        text = (
            f"Noise on {trace.summary.subject.strip()!r} takes the answer from {percent(trace.summary.clean)} to "
            f"{percent(trace.summary.noised)}."
        )
        text += "" if trace.summary.is_hurt else " That leaves little to trace."
        items.append(
            Item(
                text,
                link=f"{trace.id}-trace",
                mark=SHOWN if trace.summary.is_hurt else UNDECIDED,
                label="Causal trace",
            )
        )
    why = ""
    if family and family.summary.obstacle:
        why = f" No family of prompts could be grown: {family.summary.obstacle}."
    elif family:
        why = f" A family of {family.summary.grown} prompts was grown, but no program was put to the test on it."
    items.append(Item(f"Any other prompt, and any algorithm.{why}", mark=UNTESTED, label="Beyond"))
    return [example(graph.tokens, {}, answer), lead], Block("trust", items=items)


def _is_of_the_same_row(other: ExperimentRecord, record: ExperimentRecord) -> bool:
    return (other.dataset, other.model, other.per_row.row[0]) == (record.dataset, record.model, record.per_row.row[0])


def _has_the_same_answer(trace: CausalTracingRecord, record: AttributionGraphRecord) -> bool:
    """A trace scores a whole answer, and a graph one token of it, so their probabilities must agree."""
    is_same_token = trace.params.get("answer_token") == record.params.get("answer_token")
    is_by_token = "by" not in trace.params
    return is_same_token and is_by_token and math.isclose(trace.summary.clean, record.summary.probability, rel_tol=0.01)


def _accounts_for(record: AttributionGraphRecord) -> str:
    """Return how much of the logit the kept nodes write. A difference may be near zero, so it gets no shares."""
    summary = record.summary
    kept, biases = summary.scores["kept"], summary.scores["biases"]
    if summary.against is not None or summary.logit < 1:
        rival = "the average word's" if summary.against is None else f"that of {summary.against!r}"
        return (
            f"The logit of {summary.answer!r} less {rival} is {summary.logit:.2f}. They give {kept:.2f} of that, "
            f"constants {biases:.2f}, and weaker parts the rest."
        )
    return (
        f"They give {percent(kept / summary.logit)} of the answer's logit over the average word's. Constants give "
        f"{percent(biases / summary.logit)}, and weaker parts the rest."
    )


def _sentences(
    record: AttributionGraphRecord, family: FamilyRecord | None, trace: CausalTracingRecord | None
) -> Iterator[str]:
    """Tell what interventions have shown: the words that matter, where they arrive, and what writes the answer."""
    if family and family.summary.matter:
        yield f"The answer depends on the words {quoted(list(dict.fromkeys(family.summary.matter)))}."
    if trace:
        yield from _of_trace(trace, record.graph.tokens)
    sure = [group for group in record.graph.groups if group.is_borne_out and group.influence > 0]
    writing = max((group for group in sure if group.score > 0), key=lambda group: group.score, default=None)
    if writing:
        yield (
            f"The {writing.kind} of {layers_of(writing.layers)} add most to the answer's score. The words that "
            f"they favour most are {quoted(writing.promotes[:3])}."
        )
    if not sure:
        yield "No group of the graph was borne out by an intervention."


def _of_trace(trace: CausalTracingRecord, tokens: Sequence[str]) -> Iterator[str]:
    """Name the window of sublayers that restores most, if that is a notable share of what the noise took."""
    summary = trace.summary
    windows = {site: effect for site, effect in trace.effects.items() if not site.startswith("resid")}
    best = max(windows, key=windows.__getitem__, default=None)
    lost = summary.clean - summary.noised
    if best and summary.is_hurt and windows[best] >= _NOTABLE_SHARE * lost:
        stem, _, position = best.partition("@")
        kind, verb = ("MLPs", "pass") if stem.startswith("mlp") else ("attention", "passes")
        token = "the last token" if position == "end" else f"token {position} ({tokens[int(position)].strip()!r})"
        share = "all" if windows[best] >= lost else percent(windows[best] / lost)
        yield (
            f"The {kind} around layer {stem.lstrip('atnmlp')}, at {token}, {verb} on part of what "
            f"{summary.subject.strip()!r} tells: with those words drowned in noise, restoring that alone brings back "
            f"{share} of the loss."
        )


def sections(experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    for record in experiments:
        if isinstance(record, AttributionGraphRecord):
            yield from _graph(record)
    for record in experiments:
        if isinstance(record, CausalTracingRecord):
            yield Block("heading", f"Causal trace ({record.id})", id=f"{record.id}-trace")
            yield Block(
                "text",
                f"The subject, as {record.summary.subject.strip()!r}, gets noise. Each cell is the probability that "
                "the answer regains when that one place gets its clean activation back.",
            )
            yield Block("plot", record.chart.title, id=record.id)


def _graph(record: AttributionGraphRecord) -> Iterator[Block]:
    summary, graph = record.summary, record.graph
    yield Block("heading", f"The graph of one prompt ({record.id})", id=f"{record.id}-graph")
    yield Block(
        "text",
        f"This holds for {''.join(graph.tokens)[-200:]!r} alone. It keeps {counted(len(graph.nodes), 'node')}. "
        f"{_accounts_for(record)} Kept nodes supply {percent(summary.inputs_kept)} of the kept nodes' own input.",
    )
    yield Block("graph", _LEGEND, id=record.id)
    strongest = sorted(graph.groups, key=lambda group: -abs(group.influence))[:_TABLED_GROUPS]
    rows = [
        [
            group.name,
            format_number(group.influence),
            format_number(group.test.lost) + ("" if group.is_borne_out else " (not borne out)"),
            quoted(group.promotes[:3]),
        ]
        for group in strongest
    ]
    yield Block("table", rows=[["Group", "Estimated influence", "Logits lost at zero", "Raises"], *rows])
