"""Activations that are kept: of one sequence, or the mean over a group. Knows nothing of how they are computed."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from glassbox.core.architecture import Point
from glassbox.core.plan import Array, Donors, Plan
from glassbox.core.tokenizer import Tokens, shared_prefix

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

    def relatives(self, sequences: Iterable[Tokens], points: set[Point]) -> Iterator[tuple[int, Trace]]:
        """For each sequence, the trace of the one that shares the longest opening with it, and that length."""
        known = sorted(group[0] for group, trace in self._traces.items() if len(group) == 1 and points <= trace.keys())
        for sequence in sequences:
            at = bisect(known, sequence)
            shared = {shared_prefix(sequence, other): other for other in known[max(0, at - 1) : at + 1]}
            yield (max(shared), self._traces[shared[max(shared)],]) if shared else (0, {})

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
