"""What a probe or a direction tells apart, and folds that keep a group of rows together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.sites import Position, Site
from glassbox.core.spelling import parse_position
from glassbox.data.rows import Example
from glassbox.lab.activations import vectors
from glassbox.lab.bench import Bench
from glassbox.lab.prompts import Prompts

TARGET_HELP = (
    "What to tell apart: label; answer; corrupt, for clean against corrupt prompts; or a position, for its token. "
    "By default label, and without labels corrupt."
)


@dataclass(frozen=True)
class Labelled:
    target: str
    sides: list[Prompts]
    """The clean prompts, and after them the corrupt ones if those are a class."""
    labels: list[Any]

    @property
    def examples(self) -> list[Example]:
        return [example for side in self.sides for example in side.examples]

    def vectors(self, bench: Bench, sites: Sequence[Site]) -> list[Array]:
        return [np.concatenate(own) for own in zip(*(vectors(bench, side, sites) for side in self.sides), strict=True)]

    def by_row(self, values: Array) -> Array:
        """A row's two prompts are one sample."""
        return values.reshape(len(self.sides), -1).mean(0)


def labelled(bench: Bench, target: str | None, positions: Sequence[Position]) -> Labelled:
    target = target or ("label" if any(row.label is not None for row in bench.rows) else "corrupt")
    places = [-1 if position is None else position for position in positions]
    if target == "corrupt":
        bench.require_pairs(places)
        return Labelled(
            target, [bench.clean(), bench.corrupt()], ["clean"] * len(bench.rows) + ["corrupt"] * len(bench.rows)
        )
    bench.require_positions(places)
    labels = column(bench, target)
    return Labelled(target, [bench.clean()], labels)


def column(bench: Bench, name: str) -> list[Any]:
    """Each row's label, answer, template or prompt, or its token at a position. Sets aside rows that have none."""
    tokenizer = bench.backend.tokenizer
    if name == "label":
        bench.require(lambda row: row.label is not None, "there is no label", "Add a label column.")
    elif name == "answer":
        bench.require(lambda row: len(row.answers) == 1, "there is no single answer", "Add one, or use label.")
        return [tokenizer.decode(row.answers[0]) for row in bench.rows]
    if name in ("label", "template", "prompt"):
        return [getattr(row, name) for row in bench.rows]
    bench.require_positions([at := parse_position(name)])
    return [tokenizer.piece(row.prompt[row.index(at) or 0]) for row in bench.rows]


def folds(groups: Sequence[Any], count: int) -> list[tuple[Array, Array]]:
    """The indices to train on and to test on. No group lies on both sides."""
    from sklearn.model_selection import GroupKFold  # It takes a second to import.

    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    if len(numbers) < 2:
        raise GlassboxError("bad_dataset", "All rows are of one group, so none can be held out. Add rows or groups.")
    splitter = GroupKFold(min(count, len(numbers)), shuffle=True, random_state=0)
    return list(splitter.split(np.zeros(len(groups)), groups=[numbers[group] for group in groups]))
