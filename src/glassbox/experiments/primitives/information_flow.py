"""The `information_flow` primitive: finds the tokens that decide the output, and follows them to the logits."""

import random
from collections import Counter
from statistics import median

from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.flow.cues import Cues, find_cues
from glassbox.flow.stages import follow

_ROWS = 64
_SHOWN = 12


class CueParams(Params):
    places: int = Field(12, ge=1, le=64, description="At most how many of a prompt's tokens to replace, in turn.")


def cues_of(context: ExperimentContext, rows: Rows, params: CueParams) -> Cues:
    if params.metric not in (None, "logit_diff"):
        raise GlassboxError("bad_argument", "A cue is found by the logit difference. Leave out metric.")
    cues = find_cues(context, rows, params.places, random.Random(0))
    if not cues.pairs:
        raise GlassboxError(
            "bad_dataset",
            "No replacement of a few tokens makes the model prefer another answer. Add rows with other answers, or "
            "corrupt prompts that differ only in the cue, and check with baseline that the model does the task.",
        )
    return cues


def information_flow(context: ExperimentContext, rows: Rows, params: CueParams) -> Result:
    """Finds the tokens that decide the output, and the stages that carry them to the logits. It needs no corrupt
    prompts, templates or equal lengths.

    A row's cue is a few tokens whose replacement takes the model's preference away. A stage is the heads that move
    information from one role of position to another, or the MLPs in one role. Its effect is the share of the logit
    difference that is lost when it is patched from the counterfactual. share and left are the circuit's faithfulness
    and what remains without it, under resampling. All three are measured on pairs that did not choose the circuit. A
    member's effect is the faithfulness lost without it, which may be an estimate.
    """
    rows = rows.with_metric("logprob").scorable()
    if not params.rows:
        rows = rows.with_examples(rows.examples[:_ROWS])
    cues = cues_of(context, rows, params)
    pairs, piece, decode = cues.pairs, context.tokenizer.piece, context.tokenizer.decode
    flow = follow(context, rows, pairs)

    by_row = {pair.base.row: pair for pair in pairs}
    tokens = Counter(piece(pair.base.prompt[at]) for pair in pairs for at in pair.cue)
    summary = {
        "with_cue": stats.proportion([row.row in by_row for row in rows]),
        "cues": [token for token, _ in tokens.most_common(_SHOWN)],
        "cue_tokens": median(len(pair.cue) for pair in pairs),
        "counterfactuals": "made" if cues.tried else "given",
        "stages": [f"{stage.text}: {stage.effect.value:.2f}" for stage in flow.stages if stage.is_confirmed],
        "circuit": [site.name for site in flow.effects],
        "share": flow.share,
        "left": flow.left,
    }
    of_rows = [by_row.get(row.row) for row in rows]
    return Result(
        rows.with_metric("logit_diff"),
        summary,
        charts.bars("Stages", "share lost when patched", {stage.title: stage.effect for stage in flow.stages}),
        {site.name: effect for site, effect in flow.effects.items()},
        per_row={
            "cue": [pair.cue if pair else [] for pair in of_rows],
            "counterfactual": [decode(pair.counterfactual) if pair else None for pair in of_rows],
        },
        details={"stages": flow.stages, "cue_counts": tokens},
        notes=[] if flow.measured_on else ["There is only one pair, so it both chose the circuit and measured it."],
        spent=sorted({rows.dataset.key(pair.counterfactual) for pair in pairs}) if cues.tried else None,
    )


PRIMITIVE = Primitive(
    information_flow, CueParams, needs=("interventions", "activations"), example={"places": 4}, spends_prompts=True
)
