"""The `counterexamples` primitive: looks for shifted prompts on which a program and the model disagree."""

from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Primitive, Result
from glassbox.experiments.program_params import EXAMPLE_PROGRAM, ProgramParams, program_on
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.shifted import ShiftedRow, shifted_rows, with_predictions

_SHOWN = 8


class CounterexampleParams(ProgramParams):
    rival: str | None = Field(None, description="Another program, to be told apart from predict.")
    count: int = Field(48, ge=1, le=1000, description="At most how many prompts of each kind to keep.")


def counterexamples(context: ExperimentContext, rows: Rows, params: CounterexampleParams) -> Result:
    """Searches for prompts on which the program and the model disagree: unseen values in the slots that the program
    reads, look-alikes that break a spelling rule of the rows, and other lengths and orders.

    A prompt is kept only if the model is about as confident as on the task. An effect is the agreement on one kind. In
    the record, disagreements has every miss, and apart every prompt on which the rival's output differs.
    """
    made: set[Tokens] = set()

    def shifted_by(runner: ProgramRunner) -> list[ShiftedRow]:
        shifted, shown = shifted_rows(context, scorable, runner, "working", params.count, reorders=True)
        made.update(shown)
        return shifted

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

    shifts: list[str] = list(dict.fromkeys(row.shift for row in shifted))
    effects = {shift: stats.proportion([row.agrees for row in shifted if row.shift == shift]) for shift in shifts}
    disagreements = [_shown(row) for row in shifted if not row.agrees]
    summary: Json = {
        "agreement": stats.proportion([row.agrees for row in shifted]),
        "prompts": {shift: sum(row.shift == shift for row in shifted) for shift in shifts},
        "examples": disagreements[:_SHOWN],
    }
    piece = context.tokenizer.piece
    details: Json = {
        "disagreements": disagreements,
        "shifted": [
            {"tokens": list(map(piece, row.example.prompt)), "model": row.said.text, "shift": row.shift}
            for row in shifted
        ],
    }
    if of_rival:
        differing = [
            (row, other) for row, other in zip(shifted, of_rival, strict=True) if row.predicted != other.predicted
        ]
        details["apart"] = [_shown(row) | {"rival": other.shown_prediction} for row, other in differing]
        summary |= {
            "rival_agreement": stats.proportion([row.agrees for row in of_rival]),
            "sides_with_predict": sum(row.agrees for row, _ in differing),
            "sides_with_rival": sum(other.agrees for _, other in differing),
            "apart": details["apart"][:_SHOWN],
        }
    chart = charts.bars("Agreement on new prompts", "share of prompts", effects)
    return Result(scorable, summary, chart, effects, details=details, spent=sorted(made))


def _shown(row: ShiftedRow) -> Json:
    return {"shift": row.shift, "prompt": row.example.text, "model": row.said.text, "predict": row.shown_prediction}


PRIMITIVE = Primitive(
    counterexamples, CounterexampleParams, needs=(), example={"predict": EXAMPLE_PROGRAM}, spends_prompts=True
)
