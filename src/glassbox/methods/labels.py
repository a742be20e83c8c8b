"""Labels prompts for a probe or a direction, and makes cross-validation folds that keep groups of rows together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import numpy as np

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.plan import Array
from glassbox.core.site_names import parse_position
from glassbox.core.sites import Site, position_name
from glassbox.core.tokenizer import Tokenizer
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.activations import site_vectors

_DECIMAL = r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?"

TARGET_HELP = (
    "What to tell apart: label; answer; corrupt, for clean against corrupt prompts; a column of the dataset; or a "
    "position, for its token. By default label, and without labels corrupt."
)


@dataclass(frozen=True)
class LabelledPrompts:
    rows: Rows
    target: str
    sides: list[Prompts]
    """The clean prompts, and after them the corrupt ones if those are a class."""
    labels: list[Any]

    @property
    def examples(self) -> list[Example]:
        """Give each labelled prompt its row."""
        return list(self.rows) * len(self.sides)

    def vectors(self, context: ExperimentContext, sites: Sequence[Site]) -> list[Array]:
        """Return each site's `[prompt, d]`."""
        by_side = [site_vectors(context, prompts, sites) for prompts in self.sides]
        return [np.concatenate(of_site) for of_site in zip(*by_side, strict=True)]

    def by_row(self, values: Array) -> Array:
        """Average over each row's prompts, since together they are one sample."""
        return values.reshape(len(self.sides), -1).mean(0)


def labelled(context: ExperimentContext, rows: Rows, target: str | None, sites: Sequence[Site]) -> LabelledPrompts:
    """Label the rows that have the target and the sites' positions."""
    target = target or ("label" if any(row.label is not None for row in rows) else "corrupt")
    positions = [-1 if site.position is None else site.position for site in sites]
    if target == "corrupt":
        rows = _away_from_first_token(rows.paired(positions), positions)
        labels = ["clean"] * len(rows) + ["corrupt"] * len(rows)
        return LabelledPrompts(rows, target, [Prompts.clean(rows), Prompts.corrupt(rows)], labels)
    rows = _away_from_first_token(having_column(rows.having(positions), target), positions)
    return LabelledPrompts(rows, target, [Prompts.clean(rows)], column(rows, target, context.tokenizer))


def _away_from_first_token(rows: Rows, positions: Sequence[int | str]) -> Rows:
    """Drop the rows in which a position falls on the first token, unless it does in every row.

    A first token's activation is many times as large as any other, so one such row would decide a mean or a fit.
    """
    for position in dict.fromkeys(positions):
        if any(row.index(position) for row in rows):
            rows = rows.where(
                methodcaller("index", position),
                f"{position_name(position)} is the prompt's first token, whose activation is outsized (bos: true "
                "keeps such rows)",
                "Set bos to true.",
            )
    return rows


def as_number(label: Any) -> float | None:
    """Return a label as a number if it is one, or the text of one, as a table's cell is."""
    return float(label) if re.fullmatch(_DECIMAL, str(label).strip(), re.ASCII) else None


def _is_the_users(rows: Rows, name: str) -> bool:
    """Return whether a name means one of the user's own columns. A position of that name comes first."""
    return any(name in row.columns for row in rows) and not any(name in row.positions for row in rows)


def having_column(rows: Rows, name: str) -> Rows:
    """Return the rows for which `column` has a value."""
    if name == "label":
        return rows.where(lambda row: row.label is not None, "there is no label", "Add a label column.")
    if name == "answer":
        return rows.where(lambda row: len(row.answers) == 1, "there is no single answer", "Add one, or use label.")
    if name in ("template", "prompt"):
        return rows
    if _is_the_users(rows, name):
        return rows.where(lambda row: name in row.columns, f"the column '{name}' is empty", "Fill it in.")
    columns = list(dict.fromkeys(other for row in rows for other in row.columns))
    is_a_position = re.fullmatch(r"-?\d+|end", name) or any(
        row.index(name) is not None for row in rows if name.isidentifier()
    )
    if columns and not is_a_position and not re.search(r"[+-]\d+$", name):
        known = ["label", "answer", "template", *columns, *rows.dataset.position_names]
        raise GlassboxError("bad_dataset", f"There is no column or position '{name}'. {suggest(name, known)}")
    return rows.having([parse_position(name)])


def column(rows: Rows, name: str, tokenizer: Tokenizer) -> list[Any]:
    """Return each row's label, answer, template or prompt, its cell in a user's column, or its token at a position."""
    if name == "answer":
        return [tokenizer.decode(row.answers[0]) for row in rows]
    if name in ("label", "template", "prompt"):
        return [getattr(row, name) for row in rows]
    if _is_the_users(rows, name):
        return [row.columns[name] for row in rows]
    position = parse_position(name)
    return [tokenizer.piece(row.prompt[row.index_of(position)]) for row in rows]


def folds(groups: Sequence[Any], count: int) -> list[tuple[Array, Array]]:
    """Return the indices to train on and to test on. No group lies on both sides."""
    from sklearn.model_selection import GroupKFold  # It takes a second to import.

    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    if len(numbers) < 2:
        raise GlassboxError("bad_dataset", "All rows are of one group, so none can be held out. Add rows or groups.")
    splitter = GroupKFold(min(count, len(numbers)), shuffle=True, random_state=0)
    return list(splitter.split(np.zeros(len(groups)), groups=[numbers[group] for group in groups]))
