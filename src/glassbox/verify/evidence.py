"""The input and the measurements of an attempt: a `Hypothesis` and its `Evidence`, which `checks.py` judges."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from glassbox.core.stats import Ratio, Tally
from glassbox.core.thresholds import Thresholds
from glassbox.core.tokenizer import Tokens
from glassbox.records.verification import AblationMode, ReplacementResult, VerificationRecord
from glassbox.verify.agreement import Agreement
from glassbox.verify.circuit import CircuitEvidence
from glassbox.verify.mechanism import Step
from glassbox.verify.shifted import Shifted


@dataclass(frozen=True)
class Hypothesis:
    """A program, a circuit and the alignment between them, with the settings of the test."""

    predict: str
    circuit: list[str] | str
    variables: dict[str, list[str] | str]
    """Maps a step of the program to the sites that carry it."""
    selectors: dict[str, list[str] | str]
    """Maps a selector of the program to the heads that attend by it."""
    ignores: list[str]
    """The steps that the model is claimed to ignore."""
    ablation: AblationMode
    thresholds: Thresholds
    rows: int
    details: bool
    """Whether to measure the evidence that decides nothing too."""

    @classmethod
    def of_attempt(cls, record: VerificationRecord, thresholds: Thresholds, rows: int, details: bool) -> "Hypothesis":
        """Return the hypothesis of an earlier attempt."""
        variables: dict[str, list[str] | str] = {name: result.sites for name, result in record.variables.items()}
        compiled = record.causal_model.selectors
        selectors: dict[str, list[str] | str] = {name: selector.heads for name, selector in compiled.items()}
        claims = record.predict, record.circuit, variables, selectors, record.ignores
        return cls(*claims, record.ablation, thresholds, rows, details)


@dataclass(frozen=True)
class Evidence:
    circuit: CircuitEvidence
    agreement: Agreement
    from_the_cue: Tally | None
    """For a program with features, how often its answer comes from the token that changed."""
    steps: Sequence[Step]
    position_only_steps: Collection[str]
    """Steps that only return a site's position, and are not part of the algorithm."""
    ignored: Mapping[str, Ratio]
    shifted: Shifted | None
    replacement: ReplacementResult | None
    earlier_replacements: Sequence[ReplacementResult]
    pooled_with: Mapping[str, list[str]]
    made: frozenset[Tokens]
    """The edited prompts that were shown to the model."""
    rows: int
    reads_label: bool
    tables: Collection[str]
    """The names of the memorized tables that the program looks up."""
    quantized: bool

    @property
    def has_mechanism(self) -> bool:
        """Return whether any step is aligned with sites, or was refuted earlier."""
        return any(step.variable.sites or step.refuted_in for step in self.steps)
