"""Writes a report's section on directions and subspaces: how each was made, its sign, and the words along it."""

from collections.abc import Iterator, Sequence

from glassbox.core.text import format_number
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import AlignmentRecord, Axis, DirectionRecord
from glassbox.records.verification import VerificationRecord
from glassbox.report.blocks import Block, Item
from glassbox.report.words import quoted


def subspaces(attempt: VerificationRecord | None, experiments: Sequence[ExperimentRecord]) -> Iterator[Block]:
    """Describe every saved direction, and those subspaces of `alignment` that the attempt uses."""
    sites = [*attempt.circuit, *(site for step in attempt.variables.values() for site in step.sites)] if attempt else []
    used = {name for site in sites for name in site.partition("@")[0].partition(":")[2].split("+")}
    items = []
    for record in experiments:
        name = str(record.params.get("name"))
        if isinstance(record, DirectionRecord):
            text = _of_direction(record)
        elif isinstance(record, AlignmentRecord) and record.subspace and (name in used or not attempt):
            text = _of_alignment(record)
        else:
            continue
        axes = [_of_axis(axis, number, len(record.axes or ())) for number, axis in enumerate(record.axes or (), 1)]
        items.append(Item(" ".join([text, *axes]), [record.id], label=name))
    if items:
        yield Block("heading", "Directions", id="directions")
        yield Block("items", items=items)


def _of_direction(record: DirectionRecord) -> str:
    summary = dict(record.summary)
    rows = f"{record.rows} rows of {record.dataset}"
    if "positive" in summary:
        return (
            f"It is the mean activation of the class {summary['positive']!r} less that of {summary['negative']!r}, "
            f"over {rows}, so it points to {summary['positive']!r}. It separates them best at "
            f"{summary['best_site']}."
        )
    return f"It is spanned by the mean activations of {quoted(summary['classes'][:8])}, less the first's, over {rows}."


def _of_alignment(record: AlignmentRecord) -> str:
    summary = dict(record.summary)
    where = ", ".join(record.summary.carriers or [record.summary.site or ""])
    text = (
        f"This subspace of rank {summary.get('rank')}, at {where}, was fitted to carry the step "
        f"{record.params['step']} (method: {summary.get('method')}). "
        "Its interchange accuracy on pairs that it was not fitted on is "
        f"{format_number(record.summary.accuracy)}, and {format_number(summary.get('shuffled'))} with shuffled labels. "
        "The fit leaves its sign open."
    )
    if record.lookup and not record.axes:
        ordered = [value for _, value in sorted(zip(record.lookup.means, map(str, record.lookup.values), strict=True))]
        text += f" As saved, its first axis runs from {ordered[0]!r} to {ordered[-1]!r}."
    return text


def _of_axis(axis: Axis, number: int, count: int) -> str:
    text = f"{'As saved, it' if count == 1 else f'Its axis {number}'} is high for {axis.high_class!r}"
    text += f" (at {quoted(axis.high)})" if axis.high else ""
    text += f" and low for {axis.low_class!r}" + (f" (at {quoted(axis.low)})." if axis.low else ".")
    if axis.promotes:
        text += f" Read as logits, it raises {quoted(axis.promotes)} and lowers {quoted(axis.suppresses)}."
    return text
