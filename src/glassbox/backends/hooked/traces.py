"""Activations that are kept: of one sequence, or the mean over a group. Knows nothing of how they are computed."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from glassbox.core.architecture import Point
from glassbox.core.plan import Array, Donors, Plan
from glassbox.core.tokenizer import Tokens

Trace = dict[Point, Tensor]
"""Each point's value, `[pos, ...]`."""

Group = tuple[Tokens, ...]


class TraceCache:
    """The most recently used traces that fit in a number of bytes."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._traces: OrderedDict[Group, Trace] = OrderedDict()
        self.size = 0

    def get(self, group: Group, points: set[Point]) -> Trace | None:
        if group not in self._traces or not points <= self._traces[group].keys():
            return None
        self._traces.move_to_end(group)
        return self._traces[group]

    def put(self, group: Group, trace: Trace) -> None:
        old = self._traces.pop(group, {})
        self._traces[group] = trace = {**old, **trace}
        self.size += _bytes(trace) - _bytes(old)
        while self.size > self._budget:
            self.size -= _bytes(self._traces.popitem(last=False)[1])

    def clear(self) -> None:
        self._traces.clear()
        self.size = 0


def _bytes(trace: Trace) -> int:
    return sum(value.nbytes for value in trace.values())


@dataclass(frozen=True)
class Scene:
    """A plan, with the traces that some of its rows need, by row."""

    plan: Plan
    own: Mapping[int, Trace] = field(default_factory=dict)
    donated: Mapping[Donors, Mapping[int, Trace]] = field(default_factory=dict)

    def stack(self, source: Donors | None, point: Point, rows: Array) -> Tensor:
        """`[line, pos, ...]`, from the donors, or from the rows' own unedited runs."""
        traces = self.donated[source] if source else self.own
        return pad_sequence([traces[row][point] for row in rows.tolist()], batch_first=True)
