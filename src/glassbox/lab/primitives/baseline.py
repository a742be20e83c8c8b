from dataclasses import replace
from typing import Any

from glassbox.core import stats
from glassbox.core.stats import Estimate
from glassbox.lab import charts
from glassbox.lab.behavior import behavior
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result


def baseline(bench: Bench, params: Params) -> Result:
    """Whether the model does the task: the metric on the clean and corrupt prompts, both scored with the row's
    answer and wrong. top1 is the share of rows where greedy decoding writes the answer, prefers the share where the
    answer is likelier than wrong, and noise_floor how far rounding alone moves a row's metric."""
    bench.require_metric()
    clean, piece = bench.clean(), bench.backend.tokenizer.piece
    rates: dict[str, Estimate] = {}
    per_row: dict[str, Any] = {}
    if all(row.answers for row in bench.rows):
        shown = behavior(bench, clean)
        (values,), (top,) = shown.metric, shown.top
        per_row["top1"], rates["top1"] = shown.top1[0], stats.proportion(shown.top1[0])
        if shown.choices:
            per_row["choice"] = ["".join(map(piece, ids)) for ids in shown.choices[0]]
            rates["prefers"] = stats.proportion(shown.prefers[0])
    else:
        (values,), (top,) = bench.measure(clean), bench.top_tokens(clean)
    per_row |= {"clean": values, "top": list(map(piece, top.tolist()))}
    means = {"clean": stats.mean(values)}
    summary: dict[str, Any] = {"clean": None, "corrupt": None}

    if paired := [index for index, row in enumerate(bench.rows) if bench.has_corrupt(row)]:
        pairs = replace(bench, rows=[bench.rows[index] for index in paired])
        (corrupt,) = pairs.measure(pairs.corrupt())
        means["corrupt"] = stats.mean(corrupt)
        summary["gap"] = stats.mean(values[paired] - corrupt)
        found = dict(zip(paired, corrupt.tolist(), strict=True))
        per_row["corrupt"] = [found.get(index) for index in range(len(bench.rows))]
        if len(paired) < len(bench.rows):
            bench.notes.append(f"Only {len(paired)} rows have a corrupt prompt; corrupt and gap are over those.")

    summary |= {**means, **rates, "noise_floor": bench.noise_floor()}
    return Result(summary, charts.bars("Baseline", bench.metric_name, means), per_row=per_row)


PRIMITIVE = Primitive(baseline, Params, needs=(), example={})
