import random
from collections import Counter
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Plan, Scores, Weights
from glassbox.core.sites import Site, every_wave
from glassbox.core.spelling import IN_STREAM, parse_position
from glassbox.core.stats import Estimate
from glassbox.lab import charts, waves
from glassbox.lab.ablations import Ablation
from glassbox.lab.activations import vectors
from glassbox.lab.behavior import behavior
from glassbox.lab.bench import Bench
from glassbox.lab.controls import matched_sets
from glassbox.lab.primitive import Params, Primitive, Result, Sites

_KEY = 2
"""A key frequency holds this many times an even share."""
_TUNED = 0.85
_CONTROLS = 5
_PRODUCTS = ("cos_cos", "sin_sin", "sin_cos", "cos_sin")


class FourierParams(Params):
    period: int = Field(ge=2, le=4096, description="The numbers below it must each be one token.")
    of: Literal["embedding", "unembedding", "readout", "activations", "products", "logits", "keep", "remove"] = Field(
        "embedding",
        description="A matrix's spectrum (readout: from an MLP's neurons to the logits); the activations' spectrum; "
        "the product test; the logits as waves; or the behavior when the embedding keeps only some frequencies, or "
        "loses them.",
    )
    sites: Sites = Field("mlp0", description="For readout and products, an MLP. For activations, any, as neurons.")
    variables: list[int | str] = Field(
        [0, 1], min_length=1, max_length=2, description="The positions of one or two numbers, a and b."
    )
    frequencies: list[Annotated[int, Field(ge=1)]] | None = Field(
        None,
        min_length=1,
        description="For products, logits, keep and remove. By default the embedding's key ones.",
    )


def fourier(bench: Bench, params: FourierParams) -> Result:
    """Periodic structure over numbers (Nanda et al. 2023), with w = 2 pi k / period for the site freqK/PERIOD. Of a
    matrix: each frequency's share of its variance; key ones hold twice an even share. Of activations: the share that
    cos and sin of wa and wb and their four products explain (adjusted R squared), and each site's tuning. Of products:
    the share of a site's output along a frequency's two readout directions that cos and sin of w(a+b) explain. Of
    logits: the share of their variance over the numbers c that cos w(a+b-c) explains."""
    if params.frequencies and max(params.frequencies) > params.period // 2:
        raise GlassboxError("bad_argument", f"A frequency is at most {params.period // 2}, half the period. Lower it.")
    if params.of == "activations":
        return _activations(bench, params)
    if params.of == "products":
        return _products(bench, params)
    if params.of == "logits":
        return _logits(bench, params)
    if params.of in ("keep", "remove"):
        return _intervention(bench, params)
    shares = waves.spectrum(_matrix(bench, params, params.of))
    return _spectral(
        f"Spectrum of the {params.of}", params.period, [Estimate(share, None) for share in shares.tolist()]
    )


def _matrix(bench: Bench, params: FourierParams, name: str) -> Array:
    """`[number, ...]`."""
    tokens = waves.number_tokens(bench, params.period, said=name != "embedding")
    table = bench.backend.weights(Weights("embedding" if name == "embedding" else "unembedding", tokens=tokens))
    if name != "readout":
        return table
    site, *others = bench.sites(params.sites)
    if others or site.kind != "mlp" or not bench.architecture.units(site.point._replace(kind="neuron")):
        raise GlassboxError("bad_site", "A readout is from the neurons of one MLP. Name it, as mlp0.")
    return table @ bench.backend.weights(Weights("neuron", site.point.layer))[:, 0].T


def _key_frequencies(shares: Array) -> list[int]:
    return (1 + np.flatnonzero(shares > _KEY / len(shares))).tolist()


def _spectral(title: str, period: int, shares: list[Estimate]) -> Result:
    key = _key_frequencies(np.array([share.value for share in shares]))
    summary = {"key_frequencies": key, "key_share": sum(shares[k - 1].value for k in key)}
    chart = charts.lines(title, "frequency", "share of variance", {"share": dict(enumerate(shares, 1))})
    return Result(summary, chart, dict(zip((site.name for site in every_wave(period)), shares, strict=True)))


def _chosen(bench: Bench, params: FourierParams) -> list[int]:
    frequencies = params.frequencies or _key_frequencies(waves.spectrum(_matrix(bench, params, "embedding")))
    if not frequencies:
        raise GlassboxError("bad_argument", "The embedding has no key frequencies. Name some, with frequencies.")
    return sorted(set(frequencies))


def _numbers(bench: Bench, params: FourierParams) -> Array:
    """`[variable, row]`."""
    positions = [parse_position(position) for position in params.variables]
    number = {token: value for value, token in enumerate(waves.number_tokens(bench, params.period))}
    bench.require_positions(positions)
    bench.require(
        lambda row: all(row.prompt[row.index(at) or 0] in number for at in positions),
        f"a variable is not a number below {params.period}",
        "Give the numbers' positions as variables.",
    )
    if len(bench.rows) < waves.FEWEST_ROWS:
        raise GlassboxError("bad_dataset", f"A regression on waves needs {waves.FEWEST_ROWS} rows. Add rows.")
    return np.array([[number[row.prompt[row.index(at) or 0]] for row in bench.rows] for at in positions])


def _grid(bench: Bench, params: FourierParams) -> tuple[list[Site], Array, list[Array]]:
    """The sites, each row's numbers, and each site's activations."""
    sites = bench.sites(params.sites)
    bench.require_positions(site.position for site in sites)
    return sites, _numbers(bench, params), vectors(bench, bench.clean(), sites)


def _logits(bench: Bench, params: FourierParams) -> Result:
    sums, period, clean = _numbers(bench, params).sum(0), params.period, bench.clean()
    said = np.tile(waves.number_tokens(bench, period, said=True), len(sums))
    read = Scores(clean.first.repeat(period), clean.ends.repeat(period), said, normalized=False)
    logits = bench.run(Plan(clean.sequences, [read]), "logits")[0].reshape(-1, period)
    logits -= logits.mean(1, keepdims=True)
    total, parts = np.square(logits).sum(1), {}
    for frequency in _chosen(bench, params):
        wave = np.cos(2 * np.pi * frequency * (sums[:, None] - np.arange(period)) / period)
        parts[Site.wave(frequency, period).name] = wave * (wave * logits).sum() / np.square(wave).sum()

    def explained(fitted: Any) -> Estimate:
        return stats.explained(np.square(logits - fitted).sum(1), total)

    effects = {name: explained(part) for name, part in parts.items()}
    chart = charts.bars("The logits as waves", "share that cos w(a+b-c) explains", effects)
    return Result({"explained": explained(sum(parts.values()))}, chart, effects)


def _activations(bench: Bench, params: FourierParams) -> Result:
    sites, numbers, found = _grid(bench, params)
    values = np.concatenate(found, 1, dtype=np.float64)
    starts = np.cumsum([0, *(each.shape[1] for each in found[:-1])])
    total = np.square(values - values.mean(0))
    if not (varies := np.add.reduceat(total.sum(0), starts) > 1e-10 * np.square(values).sum() / len(sites)).any():
        raise GlassboxError("bad_site", "These sites are the same on every row. Name a later site or position.")
    shares, by_site = [], []
    for frequency in range(1, params.period // 2 + 1):
        bench.progress("regressing", 2 * frequency / params.period)
        _, left = waves.regress(waves.features(numbers, frequency, params.period), values)
        shares.append(stats.explained(left.sum(1), total.sum(1)))
        by_site.append(1 - np.add.reduceat(left.sum(0), starts)[varies] / np.add.reduceat(total.sum(0), starts)[varies])
    table, names = np.array(by_site), [site.name for site, own in zip(sites, varies, strict=True) if own]
    tuning = {
        name: {"frequency": 1 + own.argmax(), "explained": own.max()} for name, own in zip(names, table.T, strict=True)
    }
    tuned = Counter(int(each["frequency"]) for each in tuning.values() if each["explained"] >= _TUNED)
    result = _spectral("Spectrum of the activations", params.period, shares)
    more = {"sites_that_vary": len(names), "tuned": tuned.total(), "tuned_by_frequency": dict(tuned.most_common(16))}
    return Result({**result.summary, **more}, result.chart, result.effects, details={"tuning": tuning})


def _products(bench: Bench, params: FourierParams) -> Result:
    sites, numbers, found = _grid(bench, params)
    if len(numbers) != 2 or len(sites) != 1 or sites[0].kind not in IN_STREAM:
        raise GlassboxError("bad_argument", "The product test takes two variables and one MLP or stream, as mlp0.")
    unembedding, effects, coefficients = _matrix(bench, params, "unembedding"), {}, {}
    for frequency in _chosen(bench, params):
        wave = Site.wave(frequency, period := params.period)
        along = found[0] @ (waves.features(np.arange(period)[None], frequency, period).T @ unembedding).T * 2 / period
        if not (total := np.square(along - along.mean(0)).sum(1)).any():
            raise GlassboxError("bad_site", f"'{sites[0].name}' is the same on every row. Name a later site.")
        fitted, _ = waves.regress(waves.features(numbers, frequency, period)[:, -len(_PRODUCTS) :], along)
        _, left = waves.regress(waves.features(numbers.sum(0)[None], frequency, period), along)
        effects[wave.name] = stats.explained(left.sum(1), total)
        coefficients[wave.name] = {
            name: dict(zip(_PRODUCTS, own, strict=True)) for name, own in zip(("cos", "sin"), fitted.T, strict=True)
        }
    summary = {
        "least_explained": min(effects.values(), key=lambda each: each.value),
        "coefficients": {name: coefficients[name] for name in sorted(effects, key=lambda n: -effects[n].value)[:8]},
    }
    chart = charts.bars(f"The product test at {sites[0].name}", "share that waves of a+b explain", effects)
    return Result(summary, chart, effects, details={"coefficients": coefficients})


def _intervention(bench: Bench, params: FourierParams) -> Result:
    frequencies = _chosen(bench, params)
    chosen = [Site.wave(frequency, params.period) for frequency in frequencies]
    bench.require(lambda row: row.answers, "there is no answer", "Add one.")
    bench.require_metric()
    clean = bench.clean()
    ablate = Ablation(bench, clean, "zero")
    controls = matched_sets(bench, chosen, _CONTROLS, random.Random(0), apart=True)
    variants = [(), *map(ablate.around if params.of == "keep" else ablate.of, (chosen, *controls))]
    shown = behavior(bench, clean, variants, "frequencies")
    top1 = {"clean_top1": stats.proportion(shown.top1[0]), "top1": stats.proportion(shown.top1[1])}
    summary: dict[str, Any] = {"frequencies": frequencies}
    summary |= {"clean": stats.mean(shown.metric[0]), "ablated": stats.mean(shown.metric[1])}
    if controls:
        summary["control"], top1["control_top1"] = (
            stats.mean(shown.metric[2:].mean(0)),
            stats.proportion(shown.top1[2:].mean(0)),
        )
    chart = charts.bars(f"{params.of.capitalize()} frequencies, beside other sets of as many", "top-1 accuracy", top1)
    return Result(summary | top1, chart, per_row={"clean": shown.metric[0], "ablated": shown.metric[1]})


PRIMITIVE = Primitive(
    fourier, FourierParams, needs=("activations", "edits", "weights"), example={"period": 10, "of": "embedding"}
)
