"""Shows what the model writes."""

from collections.abc import Callable

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.data.rows import label_texts
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.generation import Match, contain_phrase, continuations

_SHOWN_ROWS = 4


class TextParams(Params):
    generate: int = Field(12, ge=1, le=256, description="How many tokens to write, greedily.")
    match: Match = Field([])


def text(context: ExperimentContext, rows: Rows, params: TextParams) -> Result:
    """Gives what the model writes after each prompt, greedily. With match, an effect is the share of a label's rows
    whose text holds one of the phrases. The record's per_row has every text."""
    texts = continuations(context, [row.prompt for row in rows], lambda length: (), params.generate)
    estimate: Callable[[Array], Estimate]
    if params.match:
        values, estimate, axis = contain_phrase(texts, params.match), stats.proportion, "share that matches"
    else:
        values, estimate, axis = np.array(list(map(len, texts))), stats.mean, "characters written"
    labels = label_texts(["all" if row.label is None else row.label for row in rows])
    effects = {label: estimate(values[np.array(labels) == label]) for label in sorted(set(labels))}

    # The reply shows the first few rows, and the first of each label.
    shown = sorted({*range(min(_SHOWN_ROWS, len(rows))), *map(labels.index, effects)})[: 2 * _SHOWN_ROWS]
    examples = [{"prompt": rows[index].text[-120:], "text": texts[index][:200]} for index in shown]
    return Result(
        rows,
        summary={"effect": axis, "overall": estimate(values), "texts": examples},
        chart=charts.bars("Generated text", axis, effects),
        effects=effects,
        per_row={"text": texts, "value": values},
    )


PRIMITIVE = Primitive(text, TextParams, needs=(), example={"generate": 8, "match": ["sorry", "cannot"]})
