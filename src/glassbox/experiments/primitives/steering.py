"""The `steering` primitive: steers along a saved direction and its control, and measures the damage to other text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Divergence, Intervention, Plan, SourceRuns, Top, Variant
from glassbox.core.schema import Json
from glassbox.core.sites import Site, component
from glassbox.core.tokenizer import Tokens
from glassbox.data.encode import Encoder
from glassbox.data.rows import Label, Row, label_among, label_texts
from glassbox.edits.naturalness import neutral_lines
from glassbox.execution.artifacts import orthonormal
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.methods.activations import site_sizes, typical_tokens
from glassbox.methods.generation import Match, contain_phrase, continuation, continuations, generate

_STRENGTHS = {"add": [0.1, 0.2, 0.4, 0.8], "project_out": [1.0]}
_TOP_TOKENS = 5
_RANDOM_SEQUENCES = 12
_RANDOM_LENGTH = 16


class SteeringParams(Params):
    direction: str = Field(description="A saved direction's name, or a feature of an SAE, as NAME.123.")
    sites: Sites = Field(description="Where to steer, as resid6 or resid6@end. @end lasts through generation.")
    operation: Literal["add", "project_out"] = Field("add", description="project_out removes the direction.")
    strengths: list[float] | None = Field(
        None,
        min_length=1,
        max_length=16,
        description="What is added, as shares of the residual stream's mean norm there (0.1 to 0.8); negative "
        "subtracts. Or the share that is projected out (1).",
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
    """A condition steers some sites at one strength, with the direction or its control."""

    sites: tuple[Site, ...]
    strength: float
    is_control: bool
    name: str


_UNSTEERED = _Condition((), 0, is_control=False, name="before")


def steering(context: ExperimentContext, rows: Rows, params: SteeringParams) -> Result:
    """Adds a saved direction, or projects it out, at a sweep of strengths, with its control direction beside it. An
    effect is steered - before, in the metric (kl where rows have no answer). damage is the mean KL(before || steered)
    a token of neutral text, steered at every position. The record's examples has the likeliest tokens and the text.
    With match, summary.matching is the share of all rows whose text holds one of the phrases."""
    sites = resolve_sites(context, params.sites)
    prompts = _prompts(rows, params, sites)
    rows = prompts.rows
    steerer = _Steerer(context, params, prompts, sites)
    conditions = _conditions(params, sites)
    names = [condition.name for condition in conditions]

    variants = [steerer.variant(condition, prompts.row_of, prompts.longest) for condition in conditions]
    before, *steered = context.measure(prompts, [(), *variants], label="steering")
    after = dict(zip(names, steered, strict=True))
    effects = dict(zip(names, stats.means(np.array(steered) - before), strict=True))
    neutral, notes = _neutral_texts(context, rows, params)
    damage = dict(zip(names, _damage(context, neutral, steerer, conditions), strict=True))

    real = [condition for condition in conditions if not condition.is_control]
    strongest = max(real, key=lambda condition: abs(effects[condition.name].value))
    at_its_sites = [condition for condition in conditions if condition.sites == strongest.sites]
    examples = _examples(context, params, steerer, prompts, [_UNSTEERED, *at_its_sites])
    summary: Json = {
        "before": stats.mean(before),
        "strongest": strongest.name,
        "after": stats.mean(after[strongest.name]),
        "damage": {condition.name: damage[condition.name].value for condition in at_its_sites},
        "stream_norm": {site.name: steerer.norms[site] for site in strongest.sites},
        "text": {name: text[:200] for name, text in examples[0]["text"].items()},
    }
    if params.match:
        summary["matching"] = {}
        for condition in (_UNSTEERED, *at_its_sites):
            variant_at = partial(steerer.variant, condition, np.arange(len(rows)))
            texts = continuations(context, prompts.prompts, variant_at, params.generate)
            summary["matching"][condition.name] = stats.proportion(contain_phrase(texts, params.match))

    def by_strength(estimates: dict[str, Estimate]) -> dict[str, dict[float, Estimate]]:
        series: dict[str, dict[float, Estimate]] = {}
        for condition in conditions:
            name = condition.name.rpartition(" ")[0] or params.direction
            series.setdefault(name, {0: Estimate(0, None)})[condition.strength] = estimates[condition.name]
        return series

    return Result(
        rows,
        summary,
        chart=charts.panels(
            f"Steering with {params.direction} ({params.operation.replace('_', ' ')})",
            charts.lines("Effect", "strength", f"change in {rows.metric}", by_strength(effects)),
            charts.lines("Damage on neutral text", "strength", "KL a token, in nats", by_strength(damage)),
        ),
        effects=effects,
        per_row={"before": before, "after": after},
        details={"damage": damage, "examples": examples},
        notes=notes,
        spent=[rows.dataset.key(text) for text in neutral],
    )


def _prompts(rows: Rows, params: SteeringParams, sites: Sequence[Site]) -> Prompts:
    if params.label is not None:
        with_label = [(row, row.label) for row in rows if row.label is not None]
        labels = label_texts([label for _, label in with_label])
        wanted = label_among(params.label, labels)
        rows = rows.with_examples(row for (row, _), label in zip(with_label, labels, strict=True) if label == wanted)
        if not rows:
            raise GlassboxError("bad_dataset", f"No working row has the label '{wanted}'. tokens lists the labels.")
    if params.metric is None and not any(row.answers for row in rows):
        rows = rows.with_metric("kl")
    rows = rows.scorable()
    positions = [site.position for site in sites if site.position is not None]
    if params.prompts == "corrupt":
        return Prompts.corrupt(rows.paired(positions))
    return Prompts.clean(rows.having(positions))


def _conditions(params: SteeringParams, sites: list[Site]) -> list[_Condition]:
    groups = [(site,) for site in sites] if params.each else [tuple(sites)]
    strengths = dict.fromkeys(params.strengths or _STRENGTHS[params.operation])
    conditions = []
    for group, is_control, strength in product(groups, (False, True), strengths):
        name = f"{group[0].name} {strength:+g}" if params.each else f"{strength:+g}"
        conditions.append(_Condition(group, strength, is_control, f"control {name}" if is_control else name))
    return conditions


def _typical_size(sizes: Array, marked: Array) -> float:
    """Leave out first tokens unless there are no others. In a prompt of one token, the end is such a one."""
    later = sizes[:, 1:][marked[:, 1:]]
    return float((later if later.size else sizes[marked]).mean(dtype=np.float64))


class _Steerer:
    """Turns a condition into interventions."""

    def __init__(self, context: ExperimentContext, params: SteeringParams, prompts: Prompts, sites: list[Site]) -> None:
        origins = resolve_sites(context, params.taken_at)[:1] * len(sites) if params.taken_at else sites
        for site in (*sites, *origins):
            if not site.is_residual_vector:
                raise GlassboxError(
                    "bad_site",
                    f"'{site.name}' cannot be steered. Name a residual stream, an attention layer or an MLP.",
                )
        self._prompts = prompts
        self._adds = params.operation == "add"
        self._vectors = {
            (site, is_control): context.artifacts.vectors(params.direction, origin.point, is_control)
            for site, origin in zip(sites, origins, strict=True)
            for is_control in (False, True)
        }
        if self._adds and any(len(vectors) > 1 for vectors in self._vectors.values()):
            raise GlassboxError(
                "bad_argument", "A subspace cannot be added. Project it out, or save one with positive."
            )
        # A sublayer's output joins the residual stream that entered its block, so that norm is its scale.
        entering = [component(HookPoint("resid", site.layer)).at(site.position) for site in sites]
        self.norms = {
            site: _typical_size(sizes, typical_tokens(prompts, site))
            for site, sizes in zip(sites, site_sizes(context, prompts, entering), strict=True)
        }

    def variant(self, condition: _Condition, rows: Array | None, length: int, only: Array | None = None) -> Variant:
        """Steer sequences that continue these rows, or `only` the marked ones. Without rows, steer every position."""
        interventions = []
        for site in condition.sites:
            where = self._where(site, rows, length, only)
            vectors = self._vectors[site, condition.is_control]
            if self._adds:
                added = vectors[0] * self.norms[site] / max(float(np.linalg.norm(vectors)), 1e-30)
                steer = Intervention(site.point, added, where=where, operation="add", weight=condition.strength)
            else:
                steer = Intervention(
                    site.point, None, where=where, weight=condition.strength, basis=orthonormal(vectors)
                )
            interventions.append(steer)
        return tuple(interventions)

    def _where(self, site: Site, rows: Array | None, length: int, only: Array | None) -> Array | None:
        if rows is None or site.position is None:
            return None if only is None else np.repeat(only[:, None], length, 1)
        offsets = np.arange(length) - self._prompts.indices(site.position)[rows, None]
        # Steering at the last token lasts through generation.
        where = offsets >= 0 if site.position == -1 else offsets == 0
        return where if only is None else where & only[:, None]


def _damage(
    context: ExperimentContext, texts: list[Tokens], steerer: _Steerer, conditions: list[_Condition]
) -> list[Estimate]:
    """Return each condition's mean KL from the unsteered model, over the tokens of some texts."""
    lengths = np.array([len(text) for text in texts])
    positions = np.arange(lengths.max())
    inside = positions < lengths[:, None]
    unsteered = SourceRuns([(text,) for text in texts], range(len(texts)), np.where(inside, positions, -1))
    variants = [steerer.variant(condition, None, lengths.max()) for condition in conditions]
    read_rows, read_positions = np.nonzero(inside)
    (kl,) = context.run(Plan(texts, [Divergence(read_rows, read_positions, unsteered)], variants), "damage")
    return stats.ratios(np.add.reduceat(kl, lengths.cumsum() - lengths, axis=1), lengths.astype(float))


def _neutral_texts(context: ExperimentContext, rows: Rows, params: SteeringParams) -> tuple[list[Tokens], list[str]]:
    """Return the texts on which damage is measured, and a note if they are not real text."""
    tokenizer, architecture = context.tokenizer, context.architecture
    if not (params.neutral or tokenizer.has_text):
        shape = _RANDOM_SEQUENCES, min(_RANDOM_LENGTH, architecture.n_ctx)
        ids = np.random.default_rng(0).integers(architecture.d_vocab, size=shape)
        return list(map(tuple, ids.tolist())), ["The model has no tokenizer, so damage was measured on random tokens."]
    texts = params.neutral or neutral_lines()
    without_chat = rows.dataset.spec.model_copy(update={"system": None, "prefill": None})
    # A text that is too long is cut short, where a row would be set aside.
    encoder = Encoder(tokenizer, replace(architecture, n_ctx=2**30), without_chat)
    examples = encoder.examples(Row(prompt=text) for text in texts)
    if not examples:
        raise GlassboxError("bad_argument", f"No neutral text can be used: {encoder.set_aside[0].reason}. Give others.")
    return [example.prompt[: architecture.n_ctx] for example in examples], []


def _examples(
    context: ExperimentContext,
    params: SteeringParams,
    steerer: _Steerer,
    prompts: Prompts,
    conditions: list[_Condition],
) -> list[Json]:
    """Show the first rows' top tokens and text. Each row and condition is a sequence, so all decode in one batch."""
    tokenizer = context.tokenizer
    count = min(params.examples, len(prompts.rows))
    row_of, condition_of = np.divmod(np.arange(count * len(conditions)), len(conditions))
    sequences = [prompts.prompts[row] for row in row_of]

    def variant_at(length: int) -> Variant:
        return tuple(
            intervention
            for number, condition in enumerate(conditions)
            for intervention in steerer.variant(condition, row_of, length, only=condition_of == number)
        )

    read = Top(np.arange(len(sequences)), prompts.ends[row_of], min(_TOP_TOKENS, context.architecture.d_vocab_out))
    (top,) = context.run(Plan(sequences, [read], background=variant_at(max(map(len, sequences)))), "top tokens")
    generated = generate(context, sequences, variant_at, params.generate)
    examples: list[Json] = [
        {
            "row": prompts.rows[row].row,
            "prompt": tokenizer.decode(prompts.prompts[row]),
            "text": {},
            "ids": {},
            "top": {},
        }
        for row in range(count)
    ]
    for row, number, ids, likeliest in zip(row_of, condition_of, generated, top[0].tolist(), strict=True):
        example, name = examples[row], conditions[number].name
        example["text"][name] = continuation(tokenizer, prompts.prompts[row], ids)
        example["ids"][name] = ids
        example["top"][name] = [{"token": tokenizer.piece(token), "logprob": logprob} for token, logprob in likeliest]
    return examples


PRIMITIVE = Primitive(
    steering,
    SteeringParams,
    needs=("activations", "interventions"),
    example={"direction": "contrast", "sites": ["resid1"]},
    spends_prompts=True,
)
