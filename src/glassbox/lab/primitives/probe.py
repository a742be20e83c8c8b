from collections import Counter, defaultdict
from typing import Any

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.sites import Site
from glassbox.lab import charts
from glassbox.lab.activations import token_means
from glassbox.lab.bench import Bench
from glassbox.lab.labels import TARGET_HELP, Labelled, column, folds, labelled
from glassbox.lab.primitive import Params, Positions, Primitive, Result, Sites

_MOST_SITES = 2000
_ROUNDING = 1e-4
"""A spread below this share of the activations' size is rounding, which standardising would blow up."""


class ProbeParams(Params):
    sites: Sites = Field("resid", description="Each is read at its position, or else at the last token.")
    positions: Positions = None
    target: str | None = Field(None, description=TARGET_HELP)
    group: str | None = Field(
        None,
        description="What a fold holds out whole: template, prompt, answer, or a position's token. By default "
        "template, if every class occurs in two or more, and else prompt.",
    )
    folds: int = Field(5, ge=2, le=20, description="At most one for each group.")


def probe(bench: Bench, params: ProbeParams) -> Result:
    """Whether a linear probe can read the target from a site, on groups of rows that it was not fitted on. The effect
    is the accuracy of a logistic regression; for labels with fractions, the R squared of a ridge regression. The
    controls are shuffled labels, the embedding at the same position, and the prompt's mean embedding (bag_of_words).
    A probe shows that information is there, not that the model uses it."""
    sites = bench.sites(params.sites, params.positions)
    if len(sites) > _MOST_SITES:
        raise GlassboxError("bad_argument", f"At most {_MOST_SITES:,} sites can be probed at once. Name fewer.")
    if params.group:
        column(bench, params.group)  # Rows are set aside before any are laid out.
    data = labelled(bench, params.target, [site.position for site in sites])
    group = params.group or _default_group(data)
    fit = _Fit(data, folds(column(bench, group) * len(data.sides), params.folds))

    embeddings = {site.position: Site.of(EMBEDDING).at(site.position) for site in sites}
    found = data.vectors(bench, [*sites, *embeddings.values()])
    effects, shuffled = {}, {}
    for number, (site, values) in enumerate(zip(sites, found, strict=False)):
        bench.progress("probing", number / len(sites))
        effects[site.name], shuffled[site.name] = fit.score(values), fit.score(values, shuffle=True)
    at_embedding = dict(zip(embeddings, map(fit.score, found[len(sites) :]), strict=True))
    best = max(sites, key=lambda site: effects[site.name].value)
    summary = {
        "target": data.target,
        "score": "r_squared" if fit.regresses else "accuracy",
        "grouped_by": group,
        "folds": len(fit.splits),
        "best_site": best.name,
        "best": effects[best.name],
        "shuffled": shuffled[best.name],
        "embedding": at_embedding[best.position],
        "bag_of_words": fit.score(np.concatenate([token_means(bench, s.prompts, EMBEDDING) for s in data.sides])),
        **({} if fit.regresses else {"commonest_class": max(Counter(data.labels).values()) / len(data.labels)}),
    }
    details = {"shuffled": shuffled, "embedding": {site.name: at_embedding[site.position] for site in sites}}
    if len(embeddings) == 1 and len(sites) > 1 and all(site.kind == "resid" for site in sites):
        series = {"probe": effects, "shuffled labels": shuffled, "embedding": details["embedding"]}
        lines = {name: {float(s.point.layer): each[s.name] for s in sites} for name, each in series.items()}
        chart = charts.lines(f"Probe for {data.target}", "stream entering layer", str(summary["score"]), lines)
    else:
        chart = charts.by_site(f"Probe for {data.target}", str(summary["score"]), sites, effects)
    return Result(summary, chart, effects, details=details)


def _default_group(data: Labelled) -> str:
    templates: dict[Any, set[str]] = defaultdict(set)
    for label, example in zip(data.labels, data.examples, strict=True):
        templates[None if _has_fractions(data.labels) else label].add(example.template)
    return "template" if min(map(len, templates.values())) > 1 else "prompt"


def _has_fractions(labels: list[Any]) -> bool:
    return all(isinstance(x, int | float) for x in labels) and not all(float(x).is_integer() for x in labels)


class _Fit:
    def __init__(self, data: Labelled, splits: list[tuple[Array, Array]]) -> None:
        self._data, self.splits, self.regresses = data, splits, _has_fractions(data.labels)
        classes = {label: number for number, label in enumerate(dict.fromkeys(data.labels))}
        if len(classes) < 2:
            raise GlassboxError("bad_dataset", f"Every row has the same {data.target}. Add rows of another class.")
        self._labels = np.array(data.labels if self.regresses else [classes[label] for label in data.labels])

    def score(self, values: Array, shuffle: bool = False) -> stats.Estimate:
        labels = np.random.default_rng(0).permutation(self._labels) if shuffle else self._labels
        predicted = np.zeros_like(labels)
        for train, test in self.splits:
            predicted[test] = self._predict(values[train].astype(np.float64), labels[train], values[test])
        if not self.regresses:
            return stats.proportion(self._data.by_row(predicted == labels))
        return stats.explained((labels - predicted) ** 2, (labels - labels.mean()) ** 2)

    def _predict(self, train: Array, labels: Array, test: Array) -> Array:
        from sklearn.linear_model import LogisticRegression, Ridge  # It takes a second to import.

        if len(set(labels.tolist())) == 1:
            return labels[:1]
        centre, spread = train.mean(0), train.std(0)
        spread[spread <= _ROUNDING * np.sqrt(np.square(train).mean())] = np.inf
        train, test = (train - centre) / spread, (test - centre) / spread
        # The weights lie in the span of the training rows, which are often far fewer than the dimensions.
        span = np.linalg.qr(train.T).Q if len(train) < train.shape[1] else np.eye(train.shape[1])
        model = Ridge() if self.regresses else LogisticRegression(max_iter=2000)
        return model.fit(train @ span, labels).predict(test @ span)


PRIMITIVE = Primitive(probe, ProbeParams, needs=("activations",), example={"sites": "resid", "target": "answer"})
