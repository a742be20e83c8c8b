"""Direct logit attribution: splits the logit difference into what each component writes."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING, Architecture, HookPoint, Kind
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, DirectLogitAttribution, Plan, Scores, Top
from glassbox.core.sites import Component, Site, every_component
from glassbox.execution.context import ExperimentContext
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.methods.ablation import Ablation, Mode, ablatable, held_sites
from glassbox.methods.circuits import PARTS_AND_WHOLES

_BIASES = {"head": "attention_biases", "neuron": "mlp_biases"}
_NO_WRONG_ANSWERS = "The rows have no wrong answers, so each answer is held against the model's likeliest other token."


class LogitAttributionParams(Params):
    sites: Sites | None = Field(
        None,
        description="By default every head and MLP. Where the sites cover the model, as heads and neurons also do, the "
        "effects gain the embedding and the biases, and sum to the total.",
    )
    held: Sites = Field([], description="Sites that stay ablated. What then writes more is their backup.")
    held_mode: Mode = Field("mean", description="How the held sites are ablated.")


def logit_attribution(context: ExperimentContext, rows: Rows, params: LogitAttributionParams) -> Result:
    """Gives the direct logit attribution: what each component adds to the logit difference, in logits, under the final
    norm's actual scale (Elhage et al. 2021).

    In the summary, embedding + attention + mlps + biases + soft_cap + sets = total. biases are those of the final norm
    and the unembedding, soft_cap is the effect of capping the logits, and sets is the nonlinear part in rows with
    several answers.
    """
    architecture = context.architecture
    if params.metric not in (None, "logit_diff"):
        raise GlassboxError("bad_argument", "Only logit_diff is a sum over components. Leave out metric.")
    sites = _sites(context, params)
    has_wrongs = any(row.wrongs for row in (*rows, *rows.spare))
    rows = rows.where(lambda row: row.answers, "there is no answer", "Add one, since a logit is that of an answer.")
    rows = rows.with_metric("logit_diff" if has_wrongs else "logprob").scorable()
    rows = rows.where(
        lambda row: all(len(member) == 1 for member in row.answers + row.wrongs),
        "an answer has several tokens",
        "Use activation_patching, which scores whole answers.",
    )
    held = held_sites(context, params.held)
    if held:
        rows = ablatable(rows, params.held_mode, [site.position for site in held])
    rows = rows if has_wrongs else _against_the_runner_up(context, rows)
    clean = Prompts.clean(rows)
    throughout = Ablation(context, clean, params.held_mode).of(held) if held else ()

    # Between sets of answers, the logit difference is not linear in the logits, so it is linearized first.
    metric = Metric("logit_diff", clean)
    assert isinstance(metric.read, Scores)
    (logits,) = context.run(Plan(clean.sequences, [metric.read], [throughout]), "baseline")
    total = metric.values(logits)[0]
    weights = metric.objective(logits).weights[0]
    linear = np.bincount(clean.row_of[metric.read.rows], weights * logits[0])

    points = list({*architecture.points("resid", "attn", "mlp"), *(site.point for site in sites)})
    reads = [DirectLogitAttribution(point, metric.read, weights) for point in points]
    results = context.run(Plan(clean.sequences, reads, [throughout]), "direct logit attribution")
    # Each is [row, unit + 1], and its last column is the bias.
    written = {point: result[0] for point, result in zip(points, results, strict=True)}

    def summed(points: Iterable[HookPoint], column: int) -> Array:
        return sum((written[point][:, column] for point in points), np.zeros_like(total))

    terms = {
        "embedding": summed([EMBEDDING], 0),
        "attention": summed(architecture.points("attn"), 0),
        "mlps": summed(architecture.points("mlp"), 0),
        "biases": summed([architecture.final], -1),
    }
    if architecture.soft_cap:
        terms["soft_cap"] = linear - written[architecture.final].sum(-1)
    if not metric.is_linear:
        terms["sets"] = total - linear

    values = {site.name: written[site.point][:, site.units].sum(-1) for site in sites}
    kinds = list(dict.fromkeys(site.point.kind for site in sites))
    if _cover_the_model(sites, kinds, architecture):
        values |= {_BIASES[kind]: summed(architecture.points(kind), -1) for kind in kinds if kind in _BIASES}
        values |= {name: term for name, term in terms.items() if name not in ("attention", "mlps")}
    effects = dict(zip(values, stats.means(np.array(list(values.values()))), strict=True))
    per_row = {"total": total, **terms}
    of_sites = {site.name: effects[site.name] for site in sites}
    return Result(
        rows,
        summary={name: stats.mean(term) for name, term in per_row.items()},
        chart=charts.by_site("Direct logit attribution", "logits", sites, of_sites),
        effects=effects,
        per_row=per_row,
        notes=[] if has_wrongs else [_NO_WRONG_ANSWERS],
    )


def _against_the_runner_up(context: ExperimentContext, rows: Rows) -> Rows:
    """Use the runner-up as each row's wrong answer, since a single logit has no meaningful zero."""
    prompts = Prompts.clean(rows, tails=False)
    count = min(context.architecture.d_vocab_out, 1 + max(len(row.answers) for row in rows))
    (top,) = context.run(Plan(prompts.sequences, [Top(prompts.first, prompts.ends, count)]), "top tokens")
    examples = []
    for row, tokens in zip(rows, top["token"][0].tolist(), strict=True):
        others = [(token,) for token in tokens if (token,) not in row.answers]
        examples.append(row.model_copy(update={"wrongs": tuple(others[:1])}))
    return rows.with_examples(examples).with_metric("logit_diff").scorable()


def _sites(context: ExperimentContext, params: LogitAttributionParams) -> list[Site]:
    architecture = context.architecture
    if "attn" in architecture.withdrawn:
        reason = architecture.withdrawn["attn"]
        raise GlassboxError("unsupported", f"This model's logits cannot be split: {reason}. Use logit_lens.")
    if not params.sites:
        return every_component(architecture, "head" if architecture.points("head") else "attn", "mlp")
    sites = resolve_sites(context, params.sites)
    for site in sites:
        if not (isinstance(site, Component) and site.has_activation and site.position in (None, -1)):
            raise GlassboxError(
                "bad_site", f"'{site.name}' writes nothing to the last token's residual stream. Use a head or MLP."
            )
    return sites


def _cover_the_model(sites: list[Site], kinds: list[Kind], architecture: Architecture) -> bool:
    """Return whether the sites cover everything that the blocks write, and nothing twice."""
    if "resid" in kinds:
        return False
    for part, whole in PARTS_AND_WHOLES:
        needed = 1 if architecture.points(whole) else 0
        if len({part, whole} & set(kinds)) != needed:
            return False
    named = Counter(single for site in sites for single in site.singles())
    return named == Counter(every_component(architecture, *kinds))


PRIMITIVE = Primitive(logit_attribution, LogitAttributionParams, needs=("activations",), example={"sites": "heads"})
