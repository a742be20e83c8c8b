"""Finds a direction or a subspace as a difference of class means, and saves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.plan import Array
from glassbox.core.site_names import ARTIFACT_NAME
from glassbox.core.sites import Site, component
from glassbox.data.rows import Label, label_among, label_texts
from glassbox.execution.artifact_files import as_control_vector, as_safetensors, direction_path
from glassbox.execution.artifacts import Artifact
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.methods.activations import axes_of
from glassbox.methods.labels import TARGET_HELP, folds, labelled

_FOLDS = 5
_MAX_CLASSES = 64
_ROUNDING = 2e-6
"""A difference below this share of the activations' size is float32's rounding."""


class DirectionParams(Params):
    name: str = Field(pattern=f"^{ARTIFACT_NAME}$", description="It then is a site, as resid6:NAME, and can steer.")
    sites: Sites = Field(
        "resid", description="The residual stream, attention layers or MLPs, at a position or the last token."
    )
    target: str | None = Field(None, description=TARGET_HELP)
    positive: Label | None = Field(None, description="The class that it points to. Of two, by default the later.")
    negative: Label | None = Field(None, description="The class that it points away from. By default all others.")


@dataclass(frozen=True)
class _Difference:
    """The difference of means at one site, and its control. Both are `[rank, d_model]`."""

    vectors: Array
    controls: Array
    has_random_control: bool
    sizes: dict[str, float]


def direction(context: ExperimentContext, rows: Rows, params: DirectionParams) -> Result:
    """Saves a difference of means at each site (Turner et al. 2023): the positive class's mean activation minus the
    negative's.

    It also saves a control of equal norm, from two class-balanced halves of the same prompts. With more than two
    classes and no positive, it saves the subspace that their means span. The effect is how often a held-out row is
    nearest to its own class's mean.
    """
    context.artifacts.require_new(params.name)
    sites = resolve_sites(context, params.sites)
    if not all(site.is_residual_vector for site in sites) or len({site.point for site in sites}) < len(sites):
        raise GlassboxError(
            "bad_site", "A direction is taken at residual streams, attention layers or MLPs. Name each once."
        )
    data = labelled(context, rows, params.target, sites)
    labels = label_texts(data.labels)
    names, classes = _classes(labels, params, data.target)
    is_used = classes >= 0
    classes = classes[is_used]
    splits = folds([example.prompt for example in compress(data.examples, is_used)], _FOLDS)
    control_weights = _balanced_weights(classes)

    differences: dict[Site, _Difference] = {}
    effects = {}
    values_at = dict(zip(sites, data.vectors(context, sites), strict=True))
    for site, vectors in values_at.items():
        values = vectors[is_used].astype(np.float64)
        difference = _difference(values, classes, len(names), control_weights)
        if difference:
            differences[site] = difference
            hits = _is_nearest_its_mean(values, classes, splits, len(names))
            effects[site.name] = stats.proportion(data.by_row(hits) if is_used.all() else hits)
    if not differences:
        raise GlassboxError(
            "bad_dataset", "The classes have the same mean at every site. Try a later layer or position."
        )

    sizes = {site.name: difference.sizes for site, difference in differences.items()}
    vectors_at = {site.point: difference.vectors for site, difference in differences.items()}
    controls_at = {site.point: difference.controls for site, difference in differences.items()}
    best = max(effects, key=lambda name: (effects[name].value, sizes[name]["share_of_stream"]))
    site = next(site for site in differences if site.name == best)
    upto = [ids for prompts in data.sides for ids in prompts.up_to(site.position)]
    axes = axes_of(context, site, differences[site].vectors, values_at[site], upto, labels)
    sense = {"positive": names[1], "negative": names[0]} if len(names) == 2 else {"classes": names}
    return Result(
        data.rows,
        summary={"name": params.name, **sense, "rank": len(names) - 1, "best_site": best, **sizes[best]},
        chart=charts.by_site(f"Direction {params.name}", "held-out accuracy", list(differences), effects),
        effects=effects,
        details={
            "sizes": sizes,
            "axes": axes,
            "vectors": {component(point).name: vectors for point, vectors in vectors_at.items()},
            "controls": {component(point).name: controls for point, controls in controls_at.items()},
        },
        notes=_notes(sites, differences),
        files=_files(params.name, vectors_at, controls_at, context.backend.stamp.fingerprint),
    )


def _classes(labels: list[str], params: DirectionParams, target: str) -> tuple[list[str], Array]:
    """Return the classes' names, with the negative one first, and each prompt's index among them, or -1."""
    names = ["corrupt", "clean"] if target == "corrupt" else sorted(set(labels))
    positive = None if params.positive is None else label_among(params.positive, names)
    negative = None if params.negative is None else label_among(params.negative, names)
    asked = [label for label in (positive, negative) if label is not None]
    for label in asked:
        if label not in names:
            raise GlassboxError("bad_argument", f"No row's {target} is '{label}'. {suggest(label, names)}")
    if asked:
        others = [name for name in names if name not in asked]
        rest = others[0] if len(others) == 1 else "all others"
        names = [rest if negative is None else negative, rest if positive is None else positive]
        if len(asked) == 1:
            labels = [label if label in asked else rest for label in labels]
    classes = np.array([names.index(label) if label in names else -1 for label in labels])
    smallest = np.bincount(classes[classes >= 0], minlength=len(names)).min()
    if not 2 <= len(set(names)) <= _MAX_CLASSES or smallest < 2:
        raise GlassboxError(
            "bad_dataset",
            f"A direction needs 2 to {_MAX_CLASSES} classes of two or more rows each. Add rows, or set positive.",
        )
    return names, classes


def _difference(values: Array, classes: Array, n_classes: int, control_weights: Array) -> _Difference | None:
    """Return each class's mean less the first's, or None if they differ by rounding alone."""
    means = _class_means(values, classes, n_classes)
    vectors = means[1:] - means[0]
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    typical_norm = np.linalg.norm(values, axis=1).mean()
    if norms.max() <= _ROUNDING * typical_norm:
        return None
    controls = control_weights @ values
    is_random = bool(np.linalg.norm(controls, axis=1).min() <= _ROUNDING * typical_norm)
    if is_random:
        controls = np.random.default_rng(0).normal(size=vectors.shape)
    controls = controls * norms / np.linalg.norm(controls, axis=1, keepdims=True)
    sizes = {
        "norm": norms.mean(),
        "share_of_stream": norms.mean() / typical_norm,
        "control_cosine": (vectors * controls).sum() / np.square(norms).sum(),
    }
    return _Difference(vectors, controls, is_random, sizes)


def _class_means(values: Array, classes: Array, n_classes: int) -> Array:
    members = classes == np.arange(n_classes)[:, None]
    return members @ values / members.sum(1, keepdims=True).clip(1)


def _balanced_weights(classes: Array) -> Array:
    """Return weights `[rank, prompt]` that take a random half of each class from its other half, so it cancels."""
    generator = np.random.default_rng(0)
    n_classes = classes.max() + 1
    weights = np.zeros((n_classes - 1, len(classes)))
    for of_control in weights:
        for index in range(n_classes):
            first, second = np.array_split(generator.permutation(np.flatnonzero(classes == index)), 2)
            of_control[first] = 1 / len(first)
            of_control[second] = -1 / len(second)
    return weights


def _is_nearest_its_mean(values: Array, classes: Array, splits: list[tuple[Array, Array]], n_classes: int) -> Array:
    hits = np.zeros(len(classes), bool)
    for train, test in splits:
        means = _class_means(values[train], classes[train], n_classes)
        closeness = 2 * values[test] @ means.T - np.square(means).sum(1)
        hits[test] = closeness.argmax(1) == classes[test]
    return hits


def _notes(sites: Sequence[Site], differences: Mapping[Site, _Difference]) -> list[str]:
    notes = [
        f"At {site.name}, nothing varies within a class, so the control is a random direction."
        for site, difference in differences.items()
        if difference.has_random_control
    ]
    unsaved = [site.name for site in sites if site not in differences]
    if unsaved:
        notes.append(f"Nothing was saved at {listed(unsaved)}, where the classes have the same mean.")
    return notes


def _files(
    name: str, vectors: Mapping[HookPoint, Array], controls: Mapping[HookPoint, Array], fingerprint: str
) -> dict[str, bytes]:
    files = {direction_path(name): as_safetensors(vectors, controls, fingerprint)}
    for_llama_cpp = as_control_vector(vectors)
    if for_llama_cpp:
        files[f"directions/{name}.gguf"] = for_llama_cpp
    return files


PRIMITIVE = Primitive(
    direction,
    DirectionParams,
    needs=("activations",),
    example={"name": "contrast", "sites": "resid"},
    saves=lambda params: Artifact("direction", params["name"]),
    # The earlier call has taken its name, and a repetition saves nothing.
    on_other_model=lambda params: params | {"name": "compared"},
)
