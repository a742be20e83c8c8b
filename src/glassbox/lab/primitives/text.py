import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.data.rows import label_text
from glassbox.lab import charts
from glassbox.lab.bench import Bench
from glassbox.lab.generation import Match, continuations, matches
from glassbox.lab.primitive import Params, Primitive, Result

_SHOWN = 4


class TextParams(Params):
    generate: int = Field(12, ge=1, le=256, description="How many tokens to write, greedily.")
    match: Match = Field([])


def text(bench: Bench, params: TextParams) -> Result:
    """What the model writes after each prompt, greedily. With match, an effect is the share of a label's rows whose
    text holds one of the phrases. The record's per_row has every text."""
    written = continuations(bench, bench.clean().prompts, lambda length: (), params.generate)
    labels = np.array(["all" if row.label is None else label_text(row.label) for row in bench.rows])
    firsts = {label: index for index, label in reversed(list(enumerate(labels.tolist())))}
    shown = sorted({*firsts.values(), *range(min(_SHOWN, len(labels)))})[: 2 * _SHOWN]
    examples = [{"prompt": bench.rows[index].text[-120:], "text": written[index][:200]} for index in shown]
    values = matches(written, params.match) if params.match else np.array(list(map(len, written)))
    measure, axis = (stats.proportion, "share that matches") if params.match else (stats.mean, "characters written")
    effects = {label: measure(values[labels == label]) for label in sorted(firsts)}
    summary = {"effect": axis, "overall": measure(values), "texts": examples}
    return Result(summary, charts.bars("Generated text", axis, effects), effects, {"text": written, "value": values})


PRIMITIVE = Primitive(text, TextParams, needs=(), example={"generate": 8, "match": ["sorry", "cannot"]})
