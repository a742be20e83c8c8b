"""Measures the flow of information, and states its confirmed stages as findings."""

from glassbox.records.claims import Claim, Statement
from glassbox.records.flow import FlowStage, InformationFlowRecord
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import EDITED_POSITIONS, RESERVE_AFTER_RULE, ROWS, SHOWN_TOKENS


def measure_flow(client: LabClient) -> InformationFlowRecord | None:
    client.say("Following the information from the prompt to the logits")
    flow = client.try_to_run(
        InformationFlowRecord, reserve=RESERVE_AFTER_RULE, rows=client.rows(ROWS), places=client.rows(EDITED_POSITIONS)
    )
    if flow:
        # Braces in a finding would be read as references.
        cues = ", ".join(map(repr, flow.summary.cues[:SHOWN_TOKENS])).replace("{", "(").replace("}", ")")
        client.write(
            "finding",
            f"The cue is most often one of {cues}. Its median length in tokens is {{{flow.id}.summary.cue_tokens}}, "
            f"and the stages alone keep {{{flow.id}.summary.share:%}} of its effect under resampling.",
        )
        for stage in flow.stages:
            if stage.is_confirmed:
                client.say(f"  {stage.text}: {stage.effect.value:.2f}")
    return flow


def statement_of(stage: FlowStage, flow: InformationFlowRecord) -> Statement:
    is_negative = stage.effect.value < 0
    claim = Claim(
        kind="flows",
        position=stage.at,
        keys=[stage.source] if stage.source else [],
        is_negative=is_negative,
        cites=[flow.id],
    )
    role = "MLPs"
    if stage.source:
        role = "heads" if stage.source == stage.at else "mover heads" if stage.at == "end" else "relay heads"
    return Statement(role=f"negative {role}" if is_negative else role, sites=stage.sites, claims=[claim])
