"""Measures whether the model does the task."""

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.model_output import measure_behavior
from glassbox.methods.rounding import noise_floor


def baseline(context: ExperimentContext, rows: Rows, params: Params) -> Result:
    """Shows whether the model does the task: the metric on the clean and corrupt prompts, both scored with the row's
    answer and wrong. top1 is the share of rows where greedy decoding writes the answer, prefers the share where the
    answer is likelier than wrong, and noise_floor how far rounding alone moves a row's metric."""
    rows = rows.scorable()
    clean = Prompts.clean(rows)
    piece = context.tokenizer.piece
    rates: dict[str, Estimate] = {}
    per_row: Json = {}
    if all(row.answers for row in rows):
        behavior = measure_behavior(context, clean)
        values, top = behavior.metric[0], behavior.top[0]
        per_row["top1"] = behavior.top1[0]
        rates["top1"] = stats.proportion(behavior.top1[0])
        if behavior.choices:
            per_row["choice"] = ["".join(map(piece, ids)) for ids in behavior.choices[0]]
            rates["prefers"] = stats.proportion(behavior.prefers[0])
    else:
        values, top = context.measure(clean)[0], context.top_tokens(clean)[0]
    per_row["clean"] = values
    per_row["top"] = list(map(piece, top.tolist()))

    means = {"clean": stats.mean(values)}
    summary: Json = {"clean": means["clean"], "corrupt": None}
    notes = []
    paired = [index for index, row in enumerate(rows) if rows.has_corrupt(row)]
    if paired:
        (corrupt,) = context.measure(Prompts.corrupt(rows.with_examples(rows[index] for index in paired)))
        means["corrupt"] = stats.mean(corrupt)
        summary |= {"corrupt": means["corrupt"], "gap": stats.mean(values[paired] - corrupt)}
        corrupt_of = dict(zip(paired, corrupt.tolist(), strict=True))
        per_row["corrupt"] = [corrupt_of.get(index) for index in range(len(rows))]
        if len(paired) < len(rows):
            notes.append(f"Only {len(paired)} rows have a corrupt prompt; corrupt and gap are over those.")

    summary |= {**rates, "noise_floor": noise_floor(context, rows)}
    return Result(rows, summary, charts.bars("Baseline", rows.metric, means), per_row=per_row, notes=notes)


PRIMITIVE = Primitive(baseline, Params, needs=(), example={})
