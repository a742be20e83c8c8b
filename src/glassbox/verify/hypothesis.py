"""What a scientist claims."""

from dataclasses import dataclass
from typing import Literal

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds


@dataclass(frozen=True)
class Hypothesis:
    predict: str
    circuit: list[str] | str
    variables: dict[str, list[str] | str]
    ablation: Literal["mean", "resample"]
    thresholds: Thresholds
    rows: int


def repeated(record: Json, thresholds: Thresholds, rows: int) -> Hypothesis:
    """The hypothesis of an earlier attempt."""
    if "verdict" not in record:
        raise GlassboxError("bad_argument", f"{record['id']} is no attempt at verification. Give an id such as v1.")
    variables = {name: each["sites"] for name, each in record["variables"].items()}
    return Hypothesis(record["predict"], record["circuit"], variables, record["ablation"], thresholds, rows)
