"""The `probe` primitive: fits linear probes and their controls."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.sites import ResidualStream, component
from glassbox.data.rows import label_texts
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import at_positions, resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Positions, Primitive, Result, Sites
from glassbox.methods.activations import token_means
from glassbox.methods.labels import (
    TARGET_HELP,
    LabelledPrompts,
    as_number,
    column,
    folds,
    having_column,
    labelled,
)
from glassbox.records.charts import Chart

_MAX_SITES = 2000
_FEW_CLASSES = 10
_MIN_ROWS_PER_CLASS = 5
"""Whole numbers are classes if there are only a few, or if they have this many rows each on average."""
_ROUNDING = 1e-4
"""A spread below this share of the activations' size is rounding, which standardising would blow up."""


class ProbeParams(Params):
    sites: Sites = Field("resid", description="Each is read at its position, or else at the last token.")
    positions: Positions = None
    target: str | None = Field(None, description=TARGET_HELP)
    group: str | None = Field(
        None,
        description="What a fold holds out whole: template, prompt, answer, a column, or a position's token. By "
        "default template, if every class occurs in two or more, and else prompt.",
    )
    folds: int = Field(5, ge=2, le=20, description="At most one for each group.")
    kind: Literal["classification", "regression"] | None = Field(
        None, description="By default regression for numbers that have fractions or seldom repeat."
    )


def probe(context: ExperimentContext, rows: Rows, params: ProbeParams) -> Result:
    """Shows whether a linear probe can read the target from a site, on groups of rows that it was not fitted on. The
    effect is the accuracy of a logistic regression; for a quantity, the R squared of a ridge regression. The
    controls are shuffled labels, the embedding at the same position, and the prompt's mean embedding (bag_of_words).
    A probe shows that information is there, not that the model uses it."""
    sites = at_positions(resolve_sites(context, params.sites), params.positions, rows)
    if len(sites) > _MAX_SITES:
        raise GlassboxError("bad_argument", f"At most {_MAX_SITES:,} sites can be probed at once. Name fewer.")
    if params.group:
        rows = having_column(rows, params.group)
    data = labelled(context, rows, params.target, sites)
    parsed = list(map(as_number, data.labels))
    regresses = _regresses(data, parsed, params.kind)
    data = replace(data, labels=label_texts(data.labels) if None in parsed else parsed)
    group = params.group or _default_group(data, is_continuous=regresses)
    groups = column(data.rows, group, context.tokenizer) * len(data.sides)
    linear_probe = _LinearProbe(data, folds(groups, params.folds), regresses)

    embeddings = {site.position: component(EMBEDDING).at(site.position) for site in sites}
    vectors = data.vectors(context, [*sites, *embeddings.values()])
    effects, shuffled = {}, {}
    for number, site in enumerate(sites):
        context.model.progress("probing", number / len(sites))
        effects[site.name] = linear_probe.score(vectors[number])
        shuffled[site.name] = linear_probe.score(vectors[number], shuffle=True)
    embedding_at = dict(zip(embeddings, map(linear_probe.score, vectors[len(sites) :]), strict=True))
    embedding = {site.name: embedding_at[site.position] for site in sites}
    bag_of_words = np.concatenate([token_means(context, side.prompts, EMBEDDING) for side in data.sides])

    best = max(effects, key=lambda name: effects[name].value)
    score_name = "r_squared" if linear_probe.regresses else "accuracy"
    summary = {
        "target": data.target,
        "score": score_name,
        "grouped_by": group,
        "folds": len(linear_probe.splits),
        "best_site": best,
        "best": effects[best],
        "shuffled": shuffled[best],
        "embedding": embedding[best],
        "bag_of_words": linear_probe.score(bag_of_words),
    }
    if not linear_probe.regresses:
        summary["commonest_class"] = max(Counter(data.labels).values()) / len(data.labels)

    title = f"Probe for {data.target}"
    chart: Chart
    if len(embeddings) == 1 and len(sites) > 1 and all(isinstance(site, ResidualStream) for site in sites):
        series = {"probe": effects, "shuffled labels": shuffled, "embedding": embedding}
        by_layer = {name: {float(site.layer): scores[site.name] for site in sites} for name, scores in series.items()}
        chart = charts.lines(title, "residual stream entering layer", score_name, by_layer)
    else:
        chart = charts.by_site(title, score_name, sites, effects)
    return Result(data.rows, summary, chart, effects, details={"shuffled": shuffled, "embedding": embedding})


def _regresses(data: LabelledPrompts, parsed: list[float | None], kind: str | None) -> bool:
    """Return whether the labels are quantities, and not classes. `parsed` has each label's number, if it has one."""
    if kind == "classification":
        return False
    numbers = [each for each in parsed if each is not None]
    distinct = len(set(numbers))
    are_rare = distinct == len(numbers) or distinct > max(_FEW_CLASSES, len(numbers) / _MIN_ROWS_PER_CLASS)
    are_quantities = 2 * len(numbers) > len(parsed) and (are_rare or not all(map(float.is_integer, numbers)))
    if not (kind or are_quantities):
        return False
    if None in parsed:
        raise GlassboxError(
            "bad_dataset",
            f"The {data.target} {data.labels[parsed.index(None)]!r} is not a number, so regression fails. Leave "
            "such cells empty, or set kind to classification.",
        )
    return True


def _default_group(data: LabelledPrompts, is_continuous: bool) -> str:
    templates_of: dict[Any, set[str]] = defaultdict(set)
    for label, example in zip(data.labels, data.examples, strict=True):
        templates_of[None if is_continuous else label].add(example.template)
    return "template" if min(map(len, templates_of.values())) > 1 else "prompt"


class _LinearProbe:
    """Scores activations by cross-validation, on fixed labels and folds."""

    def __init__(self, data: LabelledPrompts, splits: list[tuple[Array, Array]], regresses: bool) -> None:
        self.splits = splits
        self.regresses = regresses
        self._data = data
        classes = {label: number for number, label in enumerate(dict.fromkeys(data.labels))}
        if len(classes) < 2:
            raise GlassboxError("bad_dataset", f"Every row has the same {data.target}. Add rows of another class.")
        self._labels = np.array(data.labels if self.regresses else [classes[label] for label in data.labels])
        unlearnable = sum(np.isin(self._labels[test], self._labels[train], invert=True).sum() for train, test in splits)
        if not regresses and 2 * unlearnable > len(self._labels):
            raise GlassboxError(
                "bad_dataset",
                f"In {unlearnable} of {len(self._labels)} rows, the {data.target} is a class that the training folds "
                "lack, so no probe could get it right. Add rows of each class, choose another target or group, or for "
                "numbers set kind to regression.",
            )

    def score(self, values: Array, shuffle: bool = False) -> Estimate:
        labels = np.random.default_rng(0).permutation(self._labels) if shuffle else self._labels
        predicted = np.zeros_like(labels)
        for train, test in self.splits:
            predicted[test] = self._predict(values[train].astype(np.float64), labels[train], values[test])
        if self.regresses:
            return stats.explained((labels - predicted) ** 2, (labels - labels.mean()) ** 2)
        return stats.proportion(self._data.by_row(predicted == labels))

    def _predict(self, train: Array, labels: Array, test: Array) -> Array:
        from sklearn.linear_model import LogisticRegression, Ridge  # It takes a second to import.

        if len(set(labels.tolist())) == 1:
            return labels[:1]
        centre, spread = train.mean(0), train.std(0)
        spread[spread <= _ROUNDING * np.sqrt(np.square(train).mean())] = np.inf
        train = (train - centre) / spread
        test = (test - centre) / spread
        # The weights lie in the span of the training rows, which are often far fewer than the dimensions.
        span = np.linalg.qr(train.T).Q if len(train) < train.shape[1] else np.eye(train.shape[1])
        model = Ridge() if self.regresses else LogisticRegression(max_iter=2000)
        return model.fit(train @ span, labels, self._weights(labels)).predict(test @ span)

    def _weights(self, labels: Array) -> Array | None:
        """Weigh a fold's classes as they are in all the rows.

        Otherwise a class is rare in training just when it is common in the test, and a probe that reads nothing
        scores far below chance.
        """
        if self.regresses:
            return None
        weights = np.bincount(self._labels)[labels] / np.bincount(labels)[labels]
        return weights / weights.mean()


PRIMITIVE = Primitive(probe, ProbeParams, needs=("activations",), example={"sites": "resid", "target": "answer"})
