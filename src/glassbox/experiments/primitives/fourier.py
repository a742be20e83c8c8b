"""Looks for periodic structure over numbers, from the embedding to the logits."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Plan, Scores, Variant, Weights
from glassbox.core.site_names import parse_position
from glassbox.core.sites import FourierComponent, Mlp, every_frequency
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.execution.site_kinds.fourier import MIN_SPECTRUM_ROWS, fourier_basis, number_tokens, regress, spectrum
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.methods.ablation import Ablation
from glassbox.methods.activations import site_vectors
from glassbox.methods.circuits import matched_sets
from glassbox.methods.clock_pizza import Sums, doubled, read_circles
from glassbox.methods.model_output import measure_behavior

_KEY = 2
"""A key frequency holds this many times an even share of the variance."""
_TUNED = 0.85
"""A site is tuned to a frequency that explains this share of its variance."""
_CONTROLS = 5
_PRODUCTS = ("cos_cos", "sin_sin", "sin_cos", "cos_sin")
_SUMMARISED = 8


class FourierParams(Params):
    period: int = Field(ge=2, le=4096, description="The numbers below it must each be one token.")
    of: Literal[
        "embedding", "unembedding", "readout", "activations", "products", "logits", "circles", "keep", "remove"
    ] = Field(
        "embedding",
        description="A matrix's spectrum (readout: from an MLP's neurons to the logits); the activations' spectrum; "
        "the product test; the logits as cosines; each frequency's algorithm; or the behavior when the embedding keeps "
        "only some frequencies, or loses them.",
    )
    sites: Sites = Field("mlp0", description="For readout and products, an MLP. For activations, any, as neurons.")
    variables: list[int | str] = Field(
        [0, 1], min_length=1, max_length=2, description="The positions of one or two numbers, a and b."
    )
    frequencies: list[Annotated[int, Field(ge=1)]] | None = Field(
        None,
        min_length=1,
        description="For products, logits, circles, keep and remove. By default the embedding's key ones.",
    )


def fourier(context: ExperimentContext, rows: Rows, params: FourierParams) -> Result:
    """Finds periodic structure over numbers (Nanda et al. 2023), with w = 2 pi k / period for the site freqK/PERIOD. Of
    a matrix, an effect is a frequency's share of its variance; key ones hold twice an even share. Of activations, it is
    the share that cos and sin of wa and wb and their four products explain (adjusted R squared), and each site's tuning
    is given. Of products, it is the share of a site's output along a frequency's two readout directions that cos and
    sin of w(a+b) explain. Of logits, it is the share of their variance over the numbers c that cos w(a+b-c) explains.
    Of circles, the embedding keeps one frequency at a time, and it is the share of those logits that the best algorithm
    explains (Zhong et al. 2023): clock, cos w(a+b-c); pizza, that times |cos w(a-b)/2|; or companion, which helps the
    pizza at half its frequency.
    """
    if params.frequencies and max(params.frequencies) > params.period // 2:
        raise GlassboxError("bad_argument", f"A frequency is at most {params.period // 2}, half the period. Lower it.")
    match params.of:
        case "activations":
            return _activations(context, rows, params)
        case "products":
            return _products(context, rows, params)
        case "logits":
            return _logits(context, rows, params)
        case "circles":
            return _circles(context, rows, params)
        case "keep" | "remove":
            return _intervention(context, rows, params)
        case "readout":
            matrix = _readout(context, rows, params)
        case kind:
            matrix = _number_weights(context, rows, params.period, kind)
    shares = [Estimate(share, None) for share in spectrum(matrix).tolist()]
    return _spectrum_result(rows, f"Spectrum of the {params.of}", params.period, shares)


def _number_weights(
    context: ExperimentContext, rows: Rows, period: int, kind: Literal["embedding", "unembedding"]
) -> Array:
    """Return the numbers' embeddings or unembeddings, as `[number, d_model]`."""
    tokens = number_tokens(context, rows, period, as_output=kind == "unembedding")
    return context.backend.weights(Weights(kind, tokens=tokens))


def _readout(context: ExperimentContext, rows: Rows, params: FourierParams) -> Array:
    """Return the map from an MLP's neurons to the numbers' logits, as `[number, neuron]`."""
    unembedding = _number_weights(context, rows, params.period, "unembedding")
    site, *others = resolve_sites(context, params.sites)
    if others or not isinstance(site, Mlp) or not context.architecture.units(HookPoint("neuron", site.layer)):
        raise GlassboxError("bad_site", "A readout is from the neurons of one MLP. Name it, as mlp0.")
    return unembedding @ context.backend.weights(Weights("neuron", site.layer))[:, 0].T


def _key_frequencies(shares: Array) -> list[int]:
    return (1 + np.flatnonzero(shares > _KEY / len(shares))).tolist()


def _spectrum_result(rows: Rows, title: str, period: int, shares: list[Estimate]) -> Result:
    key = _key_frequencies(np.array([share.value for share in shares]))
    return Result(
        rows,
        summary={"key_frequencies": key, "key_share": sum(shares[frequency - 1].value for frequency in key)},
        chart=charts.lines(title, "frequency", "share of variance", {"share": dict(enumerate(shares, 1))}),
        effects=dict(zip((site.name for site in every_frequency(period)), shares, strict=True)),
    )


def _frequencies(context: ExperimentContext, rows: Rows, params: FourierParams) -> list[FourierComponent]:
    """Return the frequencies that were asked for, or else the embedding's key ones."""
    frequencies = params.frequencies
    if not frequencies:
        frequencies = _key_frequencies(spectrum(_number_weights(context, rows, params.period, "embedding")))
    if not frequencies:
        raise GlassboxError("bad_argument", "The embedding has no key frequencies. Name some, with frequencies.")
    return [FourierComponent.of(frequency, params.period) for frequency in sorted(set(frequencies))]


def _variables(context: ExperimentContext, rows: Rows, params: FourierParams) -> tuple[Rows, Array]:
    """Return the rows whose variables are numbers below the period, and those numbers as `[variable, row]`."""
    positions = [parse_position(position) for position in params.variables]
    number_of = {token: number for number, token in enumerate(number_tokens(context, rows, params.period))}
    rows = rows.having(positions).where(
        lambda row: all(row.prompt[row.index_of(position)] in number_of for position in positions),
        f"a variable is not a number below {params.period}",
        "Give the numbers' positions as variables.",
    )
    if len(rows) < MIN_SPECTRUM_ROWS:
        raise GlassboxError("bad_dataset", f"A Fourier regression needs {MIN_SPECTRUM_ROWS} rows. Add rows.")
    return rows, np.array([[number_of[row.prompt[row.index_of(position)]] for row in rows] for position in positions])


def _number_logits(context: ExperimentContext, clean: Prompts, period: int, variants: Sequence[Variant]) -> Array:
    """Return the numbers' logits less their mean, as `[variant, row, number]`."""
    outputs = np.tile(number_tokens(context, clean.rows, period, as_output=True), len(clean.rows))
    read = Scores(clean.first.repeat(period), clean.ends.repeat(period), outputs, normalized=False)
    logits = context.run(Plan(clean.sequences, [read], variants), "logits")[0].reshape(len(variants), -1, period)
    centred: Array = logits - logits.mean(2, keepdims=True)
    return centred


def _logits(context: ExperimentContext, rows: Rows, params: FourierParams) -> Result:
    rows, numbers = _variables(context, rows, params)
    period = params.period
    (logits,) = _number_logits(context, Prompts.clean(rows), period, [()])

    differences = numbers.sum(0)[:, None] - np.arange(period)  # This is a + b - c, as [row, c].
    fits = {}
    for site in _frequencies(context, rows, params):
        # Different frequencies are orthogonal over c, so each is fitted alone.
        wave = np.cos(2 * np.pi * site.frequency * differences / period)
        fits[site.name] = wave * (wave * logits).sum() / np.square(wave).sum()

    def explained(fit: Array) -> Estimate:
        return stats.explained(np.square(logits - fit).sum(1), np.square(logits).sum(1))

    effects = {name: explained(fit) for name, fit in fits.items()}
    chart = charts.bars("The logits as Fourier components", "share that cos w(a+b-c) explains", effects)
    return Result(rows, {"explained": explained(np.sum(list(fits.values()), 0))}, chart, effects)


def _circles(context: ExperimentContext, rows: Rows, params: FourierParams) -> Result:
    if len(params.variables) != 2:
        raise GlassboxError("bad_argument", "These algorithms add two numbers. Give both positions as variables.")
    rows, (a, b) = _variables(context, rows, params)
    period = params.period
    named = {site.frequency for site in _frequencies(context, rows, params)}
    frequencies = sorted((named | {doubled(frequency, period) for frequency in named}) - {0})
    sites = {frequency: FourierComponent.of(frequency, period) for frequency in frequencies}
    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, "zero")
    whole, *alone = _number_logits(context, clean, period, [(), *(ablate.around([site]) for site in sites.values())])
    circles, explained = read_circles(Sums(a, b, period), whole, dict(zip(frequencies, alone, strict=True)))

    effects = {sites[k].name: Estimate(circle.explained[circle.algorithm], None) for k, circle in circles.items()}
    summary = {"explained": explained, "algorithms": {sites[k].name: each.algorithm for k, each in circles.items()}}
    chart = charts.bars("Each frequency alone in the embedding", "share that its algorithm explains", effects)
    return Result(rows, summary, chart, effects, details={"circles": {k: c.model_dump() for k, c in circles.items()}})


def _activations(context: ExperimentContext, rows: Rows, params: FourierParams) -> Result:
    sites = resolve_sites(context, params.sites)
    rows, numbers = _variables(context, rows.having(site.position for site in sites), params)
    vectors = site_vectors(context, Prompts.clean(rows), sites)
    values = np.concatenate(vectors, 1, dtype=np.float64)
    starts = np.cumsum([0, *(vector.shape[1] for vector in vectors[:-1])])
    deviations = np.square(values - values.mean(0))
    variance_by_site = np.add.reduceat(deviations.sum(0), starts)
    varies = variance_by_site > 1e-10 * np.square(values).sum() / len(sites)
    if not varies.any():
        raise GlassboxError("bad_site", "These sites are the same on every row. Name a later site or position.")

    shares, shares_by_site = [], []
    for frequency in range(1, params.period // 2 + 1):
        context.model.progress("regressing", 2 * frequency / params.period)
        _, residuals = regress(fourier_basis(numbers, frequency, params.period), values)
        shares.append(stats.explained(residuals.sum(1), deviations.sum(1)))
        shares_by_site.append(1 - np.add.reduceat(residuals.sum(0), starts)[varies] / variance_by_site[varies])
    tuning = {
        site.name: {"frequency": 1 + spectrum.argmax(), "explained": spectrum.max()}
        for site, spectrum in zip(compress(sites, varies), np.array(shares_by_site).T, strict=True)
    }
    tuned = Counter(int(best["frequency"]) for best in tuning.values() if best["explained"] >= _TUNED)
    result = _spectrum_result(rows, "Spectrum of the activations", params.period, shares)
    counts = {"sites_that_vary": len(tuning), "tuned": tuned.total(), "tuned_by_frequency": dict(tuned.most_common(16))}
    return replace(result, summary={**result.summary, **counts}, details={"tuning": tuning})


def _products(context: ExperimentContext, rows: Rows, params: FourierParams) -> Result:
    site, *others = resolve_sites(context, params.sites)
    if len(params.variables) != 2 or others or not site.is_residual_vector:
        raise GlassboxError(
            "bad_argument", "The product test takes two variables and one MLP or residual stream, as mlp0."
        )
    rows, numbers = _variables(context, rows.having([site.position]), params)
    period = params.period
    (vectors,) = site_vectors(context, Prompts.clean(rows), [site])
    unembedding = _number_weights(context, rows, period, "unembedding")

    effects, coefficients = {}, {}
    for fourier_site in _frequencies(context, rows, params):
        basis_of = partial(fourier_basis, frequency=fourier_site.frequency, period=period)
        readout = basis_of(np.arange(period)[None]).T @ unembedding  # These are the cos and sin directions.
        along = vectors @ readout.T * 2 / period
        deviations = np.square(along - along.mean(0)).sum(1)
        if not deviations.any():
            raise GlassboxError("bad_site", f"'{site.name}' is the same on every row. Name a later site.")
        fitted, _ = regress(basis_of(numbers)[:, -len(_PRODUCTS) :], along)
        _, residuals = regress(basis_of(numbers.sum(0)[None]), along)
        effects[fourier_site.name] = stats.explained(residuals.sum(1), deviations)
        coefficients[fourier_site.name] = {
            "cos": dict(zip(_PRODUCTS, fitted[:, 0], strict=True)),
            "sin": dict(zip(_PRODUCTS, fitted[:, 1], strict=True)),
        }
    ranked = sorted(effects, key=lambda name: -effects[name].value)
    summary = {
        "least_explained": effects[ranked[-1]],
        "coefficients": {name: coefficients[name] for name in ranked[:_SUMMARISED]},
    }
    chart = charts.bars(f"The product test at {site.name}", "share that cos and sin of w(a+b) explain", effects)
    return Result(rows, summary, chart, effects, details={"coefficients": coefficients})


def _intervention(context: ExperimentContext, rows: Rows, params: FourierParams) -> Result:
    sites = _frequencies(context, rows, params)
    rows = rows.where(lambda row: row.answers, "there is no answer", "Add one.").scorable()
    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, "zero")
    variant_of = ablate.around if params.of == "keep" else ablate.of
    controls = matched_sets(context, rows, sites, _CONTROLS, random.Random(0), disjoint=True)
    behavior = measure_behavior(context, clean, [(), variant_of(sites), *map(variant_of, controls)], "frequencies")

    per_row = {"clean": behavior.metric[0], "ablated": behavior.metric[1]}
    means = {name: stats.mean(values) for name, values in per_row.items()}
    top1 = {"clean_top1": stats.proportion(behavior.top1[0]), "top1": stats.proportion(behavior.top1[1])}
    if controls:
        means["control"] = stats.mean(behavior.metric[2:].mean(0))
        top1["control_top1"] = stats.proportion(behavior.top1[2:].mean(0))
    summary = {"frequencies": [site.frequency for site in sites], **means, **top1}
    chart = charts.bars(f"{params.of.capitalize()} frequencies, beside other sets of as many", "top-1 accuracy", top1)
    return Result(rows, summary, chart, per_row=per_row)


PRIMITIVE = Primitive(
    fourier, FourierParams, needs=("activations", "interventions", "weights"), example={"period": 10, "of": "embedding"}
)
