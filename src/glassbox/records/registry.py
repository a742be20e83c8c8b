"""Finds the type of a stored experiment's record."""

from glassbox.core.schema import Json
from glassbox.records import flow, one_prompt, primitives
from glassbox.records.experiment import ExperimentRecord

_TYPES = {
    kind.PRIMITIVE: kind
    for module in (primitives, flow, one_prompt)
    for kind in vars(module).values()
    if kind in ExperimentRecord.__subclasses__()
}


def record_type(stored: Json) -> type[ExperimentRecord]:
    """Return the narrowest type of an experiment's record."""
    return _TYPES.get(stored.get("primitive", ""), ExperimentRecord)
