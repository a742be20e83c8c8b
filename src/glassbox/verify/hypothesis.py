"""Holds what a scientist claims."""

from dataclasses import dataclass

from glassbox.core.thresholds import Thresholds
from glassbox.records.verification import AblationMode, VerificationRecord


@dataclass(frozen=True)
class Hypothesis:
    """A hypothesis is a program, a circuit and the link between them, with how they are to be tested."""

    predict: str
    circuit: list[str] | str
    variables: dict[str, list[str] | str]
    """This maps a step of the program to the sites that carry it."""
    selectors: dict[str, list[str] | str]
    """This maps a selector of the program to the heads that attend by it."""
    ablation: AblationMode
    thresholds: Thresholds
    rows: int

    @classmethod
    def of_attempt(cls, record: VerificationRecord, thresholds: Thresholds, rows: int) -> "Hypothesis":
        """Return the hypothesis of an earlier attempt."""
        variables: dict[str, list[str] | str] = {name: result.sites for name, result in record.variables.items()}
        compiled = record.causal_model.selectors
        selectors: dict[str, list[str] | str] = {name: selector.heads for name, selector in compiled.items()}
        return cls(record.predict, record.circuit, variables, selectors, record.ablation, thresholds, rows)
