from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Divergence, Donors, Edit, Plan, Top, Variant
from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.core.spelling import IN_STREAM
from glassbox.core.tokenizer import Tokens
from glassbox.data.encode import Encoder
from glassbox.data.rows import Label, Row, label_text
from glassbox.lab import charts
from glassbox.lab.activations import counted, sizes
from glassbox.lab.bench import Bench
from glassbox.lab.generation import Match, continuations, generate, matches
from glassbox.lab.primitive import Params, Primitive, Result, Sites
from glassbox.lab.prompts import Prompts
from glassbox.lab.saved import orthonormal

_STRENGTHS = {"add": [0.1, 0.2, 0.4, 0.8], "project_out": [1.0]}
_TOP_TOKENS = 5
_RANDOM_SEQUENCES, _RANDOM_LENGTH = 12, 16


class SteeringParams(Params):
    direction: str = Field(description="A saved direction's name, or a feature of an SAE, as NAME.123.")
    sites: Sites = Field(description="Where to steer, as resid6 or resid6@end. @end lasts through generation.")
    operation: Literal["add", "project_out"] = Field("add", description="project_out removes the direction.")
    strengths: list[float] | None = Field(
        None,
        min_length=1,
        max_length=16,
        description="What is added, as shares of the stream's mean norm there (0.1 to 0.8); negative subtracts. "
        "Or the share that is projected out (1).",
    )
    taken_at: str | None = Field(None, description="Use the vector of this site everywhere, not each site's own.")
    each: bool = Field(False, description="Steer at each site alone, to find the layer.")
    label: Label | None = Field(None, description="Steer only the rows with this label.")
    prompts: Literal["clean", "corrupt"] = Field("clean", description="Which of each row's prompts to steer.")
    generate: int = Field(12, ge=0, le=256, description="How many tokens to write, greedily.")
    match: Match = Field([])
    examples: int = Field(2, ge=1, le=64, description="For how many rows to show tokens and text.")
    neutral: list[str] | None = Field(
        None, min_length=1, description="Texts to measure damage on; by default the lab's."
    )


@dataclass(frozen=True)
class _Condition:
    sites: tuple[Site, ...]
    strength: float
    is_control: bool
    name: str


def steering(bench: Bench, params: SteeringParams) -> Result:
    """Adds a saved direction, or projects it out, at a sweep of strengths, with its control direction beside it. An
    effect is steered - before, in the metric (kl where rows have no answer). damage is the mean KL(before || steered)
    a token of neutral text, steered at every position. The record's examples has the likeliest tokens and the text.
    With match, summary.matching is the share of all rows whose text holds one of the phrases."""
    sites = bench.sites(params.sites)
    side = _side(bench, params, sites)
    steer = _Steer(bench, params, side, sites)
    groups = [(site,) for site in sites] if params.each else [tuple(sites)]
    conditions = [
        _Condition(
            group, strength, is_control, f"{'control ' * is_control}{f'{group[0].name} ' * params.each}{strength:+g}"
        )
        for group in groups
        for is_control in (False, True)
        for strength in dict.fromkeys(params.strengths or _STRENGTHS[params.operation])
    ]
    longest = max(map(len, side.sequences))
    variants = [(), *(steer.edits(condition, side.owner, longest) for condition in conditions)]
    values = bench.measure(side, variants, label="steering")
    names = [condition.name for condition in conditions]
    effects = dict(zip(names, stats.means(values[1:] - values[0]), strict=True))
    neutral = _neutral(bench, params)
    damage = dict(zip(names, _damage(bench, neutral, steer, conditions), strict=True))

    strongest = max((c for c in conditions if not c.is_control), key=lambda c: abs(effects[c.name].value))
    shown = [condition for condition in conditions if condition.sites == strongest.sites]
    examples = _examples(bench, params, steer, side, shown)
    summary: Json = {
        "before": stats.mean(values[0]),
        "strongest": strongest.name,
        "after": stats.mean(values[1 + conditions.index(strongest)]),
        "damage": {condition.name: damage[condition.name].value for condition in shown},
        "stream_norm": {site.name: steer.norms[site] for site in strongest.sites},
        "text": {name: text[:200] for name, text in examples[0]["text"].items()},
    }

    if params.match:
        rows, summary["matching"] = np.arange(len(side.prompts)), {}
        for condition in (_Condition((), 0, False, "before"), *shown):
            written = continuations(bench, side.prompts, partial(steer.edits, condition, rows), params.generate)
            summary["matching"][condition.name] = stats.proportion(matches(written, params.match))

    def panel(title: str, axis: str, found: dict[str, stats.Estimate]) -> Json:
        series: dict[str, dict[float, stats.Estimate]] = {}
        for each in conditions:
            name = each.name.rpartition(" ")[0] or params.direction
            series.setdefault(name, {0: stats.Estimate(0, None)})[each.strength] = found[each.name]
        return charts.lines(title, "strength", axis, series)

    chart = charts.panels(
        f"Steering with {params.direction} ({params.operation.replace('_', ' ')})",
        panel("Effect", f"change in {bench.metric_name}", effects),
        panel("Damage on neutral text", "KL a token, in nats", damage),
    )
    per_row = {"before": values[0], "after": dict(zip(names, values[1:], strict=True))}
    details = {"damage": damage, "examples": examples, "spent": [bench.dataset.key(text) for text in neutral]}
    return Result(summary, chart, effects, per_row, details)


def _side(bench: Bench, params: SteeringParams, sites: Sequence[Site]) -> Prompts:
    if params.label is not None:
        wanted = label_text(params.label)
        bench.rows = [row for row in bench.rows if row.label is not None and label_text(row.label) == wanted]
        if not bench.rows:
            raise GlassboxError("bad_dataset", f"No working row has the label '{wanted}'. tokens lists the labels.")
    if params.metric is None and not any(row.answers for row in bench.rows):
        bench.metric_name = "kl"
    bench.require_metric()
    positions = [site.position for site in sites if site.position is not None]
    (bench.require_pairs if params.prompts == "corrupt" else bench.require_positions)(positions)
    return bench.corrupt() if params.prompts == "corrupt" else bench.clean()


class _Steer:
    def __init__(self, bench: Bench, params: SteeringParams, side: Prompts, sites: Sequence[Site]) -> None:
        origins = bench.sites(params.taken_at)[:1] * len(sites) if params.taken_at else sites
        if other := [site.name for site in (*sites, *origins) if site.kind not in IN_STREAM]:
            raise GlassboxError(
                "bad_site", f"'{other[0]}' cannot be steered. Name a stream, an attention layer or an MLP."
            )
        self._side, self._adds = side, params.operation == "add"
        self._vectors = {
            (site, is_control): bench.saved.vectors(params.direction, origin.point, is_control)
            for site, origin in zip(sites, origins, strict=True)
            for is_control in (False, True)
        }
        if self._adds and any(len(own) > 1 for own in self._vectors.values()):
            raise GlassboxError(
                "bad_argument", "A subspace cannot be added. Project it out, or save one with positive."
            )
        # A sublayer's write joins the stream that entered its block.
        streams = [replace(site, point=site.point._replace(kind="resid")) for site in sites]
        found = zip(sites, sizes(bench, side, streams), strict=True)
        self.norms = {site: float(own[counted(side, site)].mean(dtype=np.float64)) for site, own in found}

    def edits(self, condition: _Condition, rows: Array | None, length: int, only: Array | None = None) -> Variant:
        """For sequences that continue these rows, or `only` some of them. Without rows, at every position."""
        edits = []
        for site in condition.sites:
            where = None if only is None else np.repeat(only[:, None], length, 1)
            if rows is not None and site.position is not None:
                offsets = np.arange(length) - self._side.indices(site.position)[rows, None]
                where = (offsets >= 0 if site.position == -1 else offsets == 0) & (True if where is None else where)
            vectors = self._vectors[site, condition.is_control]
            if self._adds:
                added = vectors[0] * self.norms[site] / max(float(np.linalg.norm(vectors)), 1e-30)
                edits.append(Edit(site.point, added, where=where, operation="add", weight=condition.strength))
            else:
                edits.append(Edit(site.point, None, where=where, weight=condition.strength, basis=orthonormal(vectors)))
        return tuple(edits)


def _damage(bench: Bench, texts: list[Tokens], steer: _Steer, conditions: list[_Condition]) -> list[stats.Estimate]:
    lengths = np.array([len(text) for text in texts])
    inside = np.arange(lengths.max()) < lengths[:, None]
    itself = Donors([(text,) for text in texts], range(len(texts)), np.where(inside, np.arange(lengths.max()), -1))
    variants = [steer.edits(condition, None, lengths.max()) for condition in conditions]
    rows, positions = np.nonzero(inside)
    (found,) = bench.run(Plan(texts, [Divergence(rows, positions, itself)], variants), "damage")
    return stats.ratios(np.add.reduceat(found, lengths.cumsum() - lengths, axis=1), lengths.astype(float))


def _neutral(bench: Bench, params: SteeringParams) -> list[Tokens]:
    tokenizer, architecture = bench.backend.tokenizer, bench.architecture
    if not (params.neutral or tokenizer.has_text):
        bench.notes.append("The model has no tokenizer, so damage was measured on random tokens.")
        shape = _RANDOM_SEQUENCES, min(_RANDOM_LENGTH, architecture.context)
        return list(map(tuple, np.random.default_rng(0).integers(architecture.vocabulary, size=shape).tolist()))
    texts = params.neutral or (files("glassbox.data") / "neutral.txt").read_text("utf-8").splitlines()
    plain = bench.dataset.spec.model_copy(update={"system": None, "prefill": None})
    encoder = Encoder(tokenizer, replace(architecture, context=2**30), plain)
    if not (examples := encoder.examples(Row(prompt=text) for text in texts)):
        raise GlassboxError("bad_argument", f"No neutral text can be used: {encoder.set_aside[0].reason}. Give others.")
    return [example.prompt[: architecture.context] for example in examples]


def _examples(
    bench: Bench, params: SteeringParams, steer: _Steer, side: Prompts, conditions: list[_Condition]
) -> list[Json]:
    """One sequence for each row and condition, so that they all decode in one batch."""
    tokenizer, names = bench.backend.tokenizer, ["before", *(condition.name for condition in conditions)]
    count = min(params.examples, len(side.prompts))
    rows, which = np.divmod(np.arange(count * len(names)), len(names))
    prompts = [side.prompts[row] for row in rows]

    def edits(length: int) -> Variant:
        return tuple(e for n, each in enumerate(conditions, 1) for e in steer.edits(each, rows, length, which == n))

    read = Top(np.arange(len(rows)), side.ends[rows], min(_TOP_TOKENS, bench.architecture.outputs))
    (top,) = bench.run(Plan(prompts, [read], held=edits(max(map(len, prompts)))), "top tokens")
    written = generate(bench, prompts, edits, params.generate)
    examples: list[Json] = [
        {"row": side.examples[row].row, "prompt": tokenizer.decode(side.prompts[row]), "text": {}, "ids": {}, "top": {}}
        for row in range(count)
    ]
    for row, index, ids, likeliest in zip(rows, which, written, top[0].tolist(), strict=True):
        example, name = examples[row], names[index]
        example["text"][name] = tokenizer.decode(side.prompts[row] + ids)[len(example["prompt"]) :]
        example["ids"][name] = ids
        example["top"][name] = [{"token": tokenizer.piece(token), "logprob": logprob} for token, logprob in likeliest]
    return examples


PRIMITIVE = Primitive(
    steering, SteeringParams, needs=("activations", "edits"), example={"direction": "contrast", "sites": ["resid1"]}
)
