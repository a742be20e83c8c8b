"""What a scientist claims."""

from dataclasses import dataclass
from typing import Literal

from glassbox.core.thresholds import Thresholds


@dataclass(frozen=True)
class Hypothesis:
    predict: str
    circuit: list[str] | str
    variables: dict[str, list[str] | str]
    ablation: Literal["mean", "resample"]
    thresholds: Thresholds
    rows: int
