"""What every kind of explanation starts from, and what it proposes."""

from dataclasses import dataclass, field
from functools import cached_property

from glassbox.core.sites import Site
from glassbox.records.claims import Statement
from glassbox.records.flow import InformationFlowRecord
from glassbox.records.primitives import BaselineRecord, TokensRecord
from glassbox.scientist.client import Alignments, LabClient, Mode
from glassbox.scientist.constants import MAJORITY
from glassbox.scientist.rivals import Rivals, find_rivals


@dataclass(frozen=True)
class Study:
    client: LabClient
    tokens: TokensRecord
    baseline: BaselineRecord
    flow: InformationFlowRecord | None
    """None if no cue was found, or the budget did not allow the search."""

    @cached_property
    def rivals(self) -> Rivals:
        """Search for symbolic rules, once. That is slow where none fits."""
        return find_rivals(self.client, self.tokens, self.baseline)

    @property
    def answers_are_like_cues(self) -> bool:
        """Return whether most answers are numbers or some row's cue, as in copying, sequences and arithmetic."""
        cues = {cue.strip().casefold() for cue in self.flow.cue_counts} if self.flow else set()
        answers = [answers[0][0].strip().casefold() for answers in self.tokens.per_row.answer if answers]
        return sum(answer in cues or answer.isdecimal() for answer in answers if answer) > MAJORITY * len(answers)


@dataclass(frozen=True)
class Hypothesis:
    client: LabClient
    """It has the dataset on which the hypothesis is to be verified."""
    program: str
    circuit: list[Site]
    account: list[Statement]
    """What the circuit's members do. It opens the printed program."""
    variables: Alignments
    selectors: Alignments = field(default_factory=dict)
    ablation: Mode = "mean"
