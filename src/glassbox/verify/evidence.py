"""Declares all that an attempt measures. `verdict.py` and `explains.py` judge it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from glassbox.core.estimate import Estimate
from glassbox.core.tokenizer import Tokens
from glassbox.records.verification import ReplacementResult, ShiftedResult
from glassbox.verify.agreement import Agreement
from glassbox.verify.circuit import CircuitEvidence
from glassbox.verify.mechanism import Step


@dataclass(frozen=True)
class Evidence:
    circuit: CircuitEvidence
    alone: Estimate | None
    """This and `ablated` are the circuit's shares, over the rows of this attempt and of those `pooled_with`."""
    ablated: Estimate | None
    agreement: Agreement
    steps: Sequence[Step]
    mere_locators: Collection[str]
    """These steps only say where some site stands, and are no part of the algorithm."""
    shifted: ShiftedResult | None
    replacement: ReplacementResult | None
    pooled_with: Mapping[str, list[str]]
    made: frozenset[Tokens]
    """The lab made these prompts and showed them to the model."""
    rows: int
    reads_label: bool
    tables: Collection[str]
    """The program looks up these memorised tables."""
    quantized: bool

    @property
    def has_mechanism(self) -> bool:
        """Say whether any step is tied to sites, or stands refuted."""
        return any(step.variable.sites or step.refuted_in for step in self.steps)
