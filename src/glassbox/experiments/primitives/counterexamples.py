"""The `counterexamples` primitive: looks for shifted prompts on which a program and the model disagree."""

from collections import Counter
from itertools import chain

from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Primitive, Result
from glassbox.experiments.program_params import EXAMPLE_PROGRAM, ProgramParams, program_on
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.shifted import ShiftedRow, shifted_series, with_predictions

_SHOWN = 8


class CounterexampleParams(ProgramParams):
    rival: str | None = Field(None, description="Another program, to be told apart from predict.")
    count: int = Field(24, ge=1, le=1000, description="About how many prompts of each kind to keep.")


def counterexamples(context: ExperimentContext, rows: Rows, params: CounterexampleParams) -> Result:
    """Searches for prompts on which the program and the model disagree, among other draws of verification's shifted
    rows: unseen values, look-alikes that break a spelling rule, other orders and lengths, openings and rewordings that
    the model writes, decoys, and the words that the program mentions.

    A prompt is kept only if it is natural and the model still shows the behavior. An effect is the agreement on one
    kind, where the program makes a prediction. In the record, disagreements has every miss, and apart every prompt on
    which the rival's output differs.
    """

    def shifted_by(runner: ProgramRunner) -> list[ShiftedRow]:
        series = shifted_series(context, scorable, runner, "working", "")
        counts = Counter(each.shift for each in series)
        prompts = (each.first(-(-params.count // counts[each.shift])) for each in series)
        return with_predictions(runner, list(chain(*prompts)))

    scorable = rows.scorable() if rows.dataset.spec.candidates else rows
    of_rival: list[ShiftedRow] = []
    with program_on(context, scorable, params) as (runner, _):
        shifted = shifted_by(runner)
        if params.rival:
            # The rival may read other places, so it gets prompts of its own.
            with program_on(context, scorable, ProgramParams(predict=params.rival)) as (rival, _):
                known = {row.example.prompt for row in shifted}
                shifted += with_predictions(
                    runner, [row for row in shifted_by(rival) if row.example.prompt not in known]
                )
                of_rival = with_predictions(rival, shifted)
    if not shifted:
        raise GlassboxError(
            "bad_dataset",
            "The model has low confidence on every prompt made from these rows. Add rows, or raise count.",
        )

    predicted = [row for row in shifted if row.predicted]
    effects: dict[str, Estimate] = {
        shift: stats.proportion([row.agrees for row in predicted if row.shift == shift])
        for shift in dict.fromkeys(row.shift for row in predicted)
    }
    disagreements = [_shown(row) for row in predicted if not row.agrees]
    summary: Json = {
        "agreement": stats.proportion([row.agrees for row in predicted or shifted]),
        "prompts": Counter(row.shift for row in shifted),
        "abstained": Counter(row.shift for row in shifted if not row.predicted),
        "examples": disagreements[:_SHOWN],
    }
    piece = context.tokenizer.piece
    details: Json = {
        "disagreements": disagreements,
        "shifted": [
            {
                "tokens": list(map(piece, row.example.prompt)),
                "model": row.said.text,
                "shift": row.shift,
                "agrees": row.agrees,
            }
            for row in shifted
        ],
    }
    if of_rival:
        differing = [
            (row, other) for row, other in zip(shifted, of_rival, strict=True) if row.predicted != other.predicted
        ]
        details["apart"] = [_shown(row) | {"rival": other.shown_prediction} for row, other in differing]
        summary |= {
            "rival_agreement": stats.proportion([row.agrees for row in of_rival if row.predicted] or [False]),
            "sides_with_predict": sum(row.agrees for row, _ in differing),
            "sides_with_rival": sum(other.agrees for _, other in differing),
            "apart": details["apart"][:_SHOWN],
        }
    chart = charts.bars("Agreement on new prompts", "share of prompts", effects or {"all": summary["agreement"]})
    spent = sorted(rows.dataset.keys(row.example for row in shifted))
    return Result(scorable, summary, chart, effects, details=details, spent=spent)


def _shown(row: ShiftedRow) -> Json:
    return {"shift": row.shift, "prompt": row.example.text, "model": row.said.text, "predict": row.shown_prediction}


PRIMITIVE = Primitive(
    counterexamples, CounterexampleParams, needs=(), example={"predict": EXAMPLE_PROGRAM}, spends_prompts=True
)
