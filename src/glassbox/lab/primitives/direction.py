import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.plan import Array
from glassbox.core.sites import Site
from glassbox.core.spelling import DIRECTION_NAME, IN_STREAM
from glassbox.data.rows import Label, label_text
from glassbox.lab import charts, exports
from glassbox.lab.bench import Bench
from glassbox.lab.labels import TARGET_HELP, folds, labelled
from glassbox.lab.primitive import Params, Primitive, Result, Sites

_FOLDS = 5
_MOST_CLASSES = 64
_ROUNDING = 2e-6
"""A difference below this share of the activations' size is float32's rounding."""


class DirectionParams(Params):
    name: str = Field(pattern=f"^{DIRECTION_NAME}$", description="It then is a site, as resid6:NAME, and can steer.")
    sites: Sites = Field("resid", description="Streams, attention layers or MLPs, at a position or the last token.")
    target: str | None = Field(None, description=TARGET_HELP)
    positive: Label | None = Field(None, description="The class that it points to. Of two, by default the later.")
    negative: Label | None = Field(None, description="The class that it points away from. By default all others.")


def direction(bench: Bench, params: DirectionParams) -> Result:
    """Saves the positive class's mean activation less the negative's, at each site (Turner et al. 2023), and a control
    of equal norm, from halves of the same prompts that are balanced in class. Of more than two classes and no positive,
    it saves the subspace that their means span. The effect is how often a held-out row is nearest its class's mean."""
    bench.saved.require_new(params.name)
    sites = bench.sites(params.sites)
    if any(site.kind not in IN_STREAM for site in sites) or len({site.point for site in sites}) < len(sites):
        raise GlassboxError("bad_site", "A direction is taken at streams, attention layers or MLPs. Name each once.")
    data = labelled(bench, params.target, [site.position for site in sites])
    names, classes = _classes([label_text(label) for label in data.labels], params, data.target)
    used = classes >= 0
    prompts = [example.prompt for example, is_used in zip(data.examples, used, strict=True) if is_used]
    classes, splits = classes[used], folds(prompts, _FOLDS)
    balanced = _balanced(classes)

    vectors, controls, effects, sizes = {}, {}, {}, {}
    for site, every in zip(sites, data.vectors(bench, sites), strict=True):
        values = every[used].astype(np.float64)
        means = _means(values, classes, len(names))
        own, control = means[1:] - means[0], balanced @ values
        norms, typical = np.linalg.norm(own, axis=1, keepdims=True), np.linalg.norm(values, axis=1).mean()
        if norms.max() <= (rounding := _ROUNDING * typical):
            continue
        if np.linalg.norm(control, axis=1).min() <= rounding:
            bench.notes.append(f"At {site.name}, nothing varies within a class, so the control is a random direction.")
            control = np.random.default_rng(0).normal(size=own.shape)
        vectors[site.point] = own
        controls[site.point] = control * norms / np.linalg.norm(control, axis=1, keepdims=True)
        hits = _nearest(values, classes, splits, len(names))
        effects[site.name] = stats.proportion(data.by_row(hits) if used.all() else hits)
        cosine = (own * controls[site.point]).sum() / np.square(norms).sum()
        sizes[site.name] = {"norm": norms.mean(), "share_of_stream": norms.mean() / typical, "control_cosine": cosine}
    if not vectors:
        raise GlassboxError(
            "bad_dataset", "The classes have the same mean at every site. Try a later layer or position."
        )
    if alike := [site.name for site in sites if site.point not in vectors]:
        bench.notes.append(f"Nothing was saved at {listed(alike)}, where the classes have the same mean.")

    best = max(effects, key=lambda name: (effects[name].value, sizes[name]["share_of_stream"]))
    sense = {"positive": names[1], "negative": names[0]} if len(names) == 2 else {"classes": names}
    summary = {"name": params.name, **sense, "rank": len(names) - 1, "best_site": best, **sizes[best]}
    details = {
        "sizes": sizes,
        "vectors": {Site.of(point).name: own for point, own in vectors.items()},
        "controls": {Site.of(point).name: own for point, own in controls.items()},
    }
    files = {
        f"directions/{params.name}.safetensors": exports.as_safetensors(
            vectors, controls, bench.backend.stamp.fingerprint
        )
    }
    if for_llama := exports.as_control_vector(vectors):
        files[f"directions/{params.name}.gguf"] = for_llama
    chart = charts.by_site(
        f"Direction {params.name}", "held-out accuracy", [s for s in sites if s.name in effects], effects
    )
    return Result(summary, chart, effects, details=details, files=files)


def _classes(labels: list[str], params: DirectionParams, target: str) -> tuple[list[str], Array]:
    """The classes' names, the negative one first, and each prompt's index among them, or -1."""
    names = ["corrupt", "clean"] if target == "corrupt" else sorted(set(labels))
    positive, negative = (None if each is None else label_text(each) for each in (params.positive, params.negative))
    for asked in (positive, negative):
        if asked is not None and asked not in names:
            raise GlassboxError("bad_argument", f"No row's {target} is '{asked}'. {suggest(asked, names)}")
    if positive is not None or negative is not None:
        others = [name for name in names if name not in (positive, negative)]
        rest = others[0] if len(others) == 1 else "all others"
        names = [rest if negative is None else negative, rest if positive is None else positive]
        labels = [
            label if label in (positive, negative) else rest if None in (positive, negative) else "" for label in labels
        ]
    classes = np.array([names.index(label) if label in names else -1 for label in labels])
    if not 2 <= len(set(names)) <= _MOST_CLASSES or np.bincount(classes[classes >= 0], minlength=len(names)).min() < 2:
        raise GlassboxError(
            "bad_dataset",
            f"A direction needs 2 to {_MOST_CLASSES} classes of two or more rows each. Add rows, or set positive.",
        )
    return names, classes


def _means(values: Array, classes: Array, count: int) -> Array:
    members = classes == np.arange(count)[:, None]
    return members @ values / members.sum(1, keepdims=True).clip(1)


def _balanced(classes: Array) -> Array:
    """`[rank, prompt]`: weights that take a random half of each class from its other half, so the class cancels."""
    generator, count = np.random.default_rng(0), classes.max() + 1
    weights = np.zeros((count - 1, len(classes)))
    for line in weights:
        for index in range(count):
            first, second = np.array_split(generator.permutation(np.flatnonzero(classes == index)), 2)
            line[first], line[second] = 1 / len(first), -1 / len(second)
    return weights


def _nearest(values: Array, classes: Array, splits: list[tuple[Array, Array]], count: int) -> Array:
    hits = np.zeros(len(classes), bool)
    for train, test in splits:
        means = _means(values[train], classes[train], count)
        hits[test] = (2 * values[test] @ means.T - np.square(means).sum(1)).argmax(1) == classes[test]
    return hits


PRIMITIVE = Primitive(
    direction, DirectionParams, needs=("activations",), example={"name": "contrast", "sites": "resid"}
)
