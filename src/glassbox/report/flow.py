"""Writes what `information_flow` measured: as a section, and as the result of an investigation without a program."""

from collections.abc import Iterator, Sequence

from glassbox.core.text import counted
from glassbox.records.claims import flow_in_words
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.flow import FlowStage, InformationFlowRecord
from glassbox.report.blocks import Block, Item
from glassbox.report.words import estimate, percent, quoted, some_of

_SHOWN_CUES = 6
_SHOWN_STAGES = 4


def last_flow(experiments: Sequence[ExperimentRecord]) -> InformationFlowRecord | None:
    return next((each for each in reversed(experiments) if isinstance(each, InformationFlowRecord)), None)


def opening(record: InformationFlowRecord) -> Block:
    confirmed = [stage for stage in record.stages if stage.is_confirmed]
    strongest = sorted(confirmed, key=lambda stage: -abs(stage.effect.value))[:_SHOWN_STAGES]
    stages = [
        f"{_who(stage)} {_does(stage)} ({percent(stage.effect.value)})" for stage in confirmed if stage in strongest
    ]
    text = f"{_cues(record)} " + (f"{'; '.join(stages)}." if stages else "No stage was confirmed.")
    return Block("lead", text, id="The measured flow of information. No program was verified")


def section(record: InformationFlowRecord) -> Iterator[Block]:
    yield Block("heading", "The flow of information", id="flow")
    yield Block(
        "text",
        f"{_cues(record)} A stage's effect is the share of the cue's effect that is lost when the stage is patched "
        "from a prompt with another cue. Stages in a row each carry the same information, so the effects do not sum "
        f"to 1. Together and alone, the stages keep {percent(record.summary.share)}.",
    )
    rows: list[list[str | Item]] = [
        [
            f"{_who(stage)} that {_does(stage)}",
            some_of(stage.sites),
            estimate(stage.effect),
            Item("confirmed" if stage.is_confirmed else "not confirmed", [record.id]),
        ]
        for stage in record.stages
    ]
    yield Block("table", rows=[["Stage", "Sites", "Effect", "Status"], *rows])


def _cues(record: InformationFlowRecord) -> str:
    size, cues = round(record.summary.cue_tokens), quoted(record.summary.cues[:_SHOWN_CUES])
    effect = "changes the model's answer" if record.summary.counterfactuals == "made" else "lowers the answer's lead"
    return f"Replacing a cue of typically {counted(size, 'token')}, such as {cues}, {effect}."


def _who(stage: FlowStage) -> str:
    first, last = stage.layers
    layers = f"layer {first}" if first == last else f"layers {first} to {last}"
    return f"{'Heads' if stage.source else 'MLPs'} of {layers}"


def _does(stage: FlowStage) -> str:
    return flow_in_words("it", stage.source, stage.at)
