"""Loads a sparse autoencoder, saves a copy, and measures how well it fits the rows."""

import hashlib
from dataclasses import replace

import numpy as np
from pydantic import Field, field_serializer

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Intervention
from glassbox.core.sae import Sae
from glassbox.core.schema import Json
from glassbox.core.site_names import ARTIFACT_NAME
from glassbox.core.sites import ERROR, Site, component
from glassbox.core.trust import user_path
from glassbox.execution.artifact_files import as_sae_file, sae_path
from glassbox.execution.artifacts import Artifact
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.execution.site_kinds.features import sae_inputs
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result

_POOR_FIT = 0.5


class SaeParams(Params):
    name: str = Field(pattern=f"^{ARTIFACT_NAME}$", description="Its features then are sites, as resid8:NAME.123.")
    source: str | None = Field(
        None,
        min_length=1,
        description="A folder, OWNER/REPOSITORY/FOLDER on the Hub, or RELEASE/ID of sae-lens. Without it, the saved "
        "one is tried again.",
    )
    site: str | None = Field(None, description="What it reads, as resid8, attn8 or mlp8. By default as its files say.")
    centre: bool | None = Field(
        None, description="Whether it reads each vector minus its mean. By default as its files say."
    )

    @field_serializer("source")
    def _without_folders(self, source: str | None) -> str | None:
        """Store only a local folder's name, so that a record holds no path of the user's machine."""
        if source and user_path(source).exists():
            return user_path(source).resolve().name
        return source


def sae(context: ExperimentContext, rows: Rows, params: SaeParams) -> Result:
    """Loads a sparse autoencoder from SAELens, sparsify or Gemma Scope files, keeps a copy, and tries it on the clean
    prompts, less their first tokens. active is how many features fire on a token (L0), and explained the share of the
    variance that they reconstruct. spliced is the metric with the error term taken out, and kl how far that moves the
    next token. Features are then sites: SITE:NAME.123, SITE:NAME.error, and SITE:NAME.* for all."""
    if params.source is None and params.model_fields_set & {"site", "centre"}:
        raise GlassboxError("bad_argument", "A saved SAE stays as it is. Give source and a new name, to load it again.")
    loaded = _load(context, params, params.source) if params.source else context.artifacts.sae(params.name)
    if not any(row.answers for row in rows):
        rows = rows.with_metric("kl")
    rows = rows.scorable().where(lambda row: len(row.prompt) > 1, "the prompt is a single token", "Use longer prompts.")
    clean = Prompts.clean(rows)
    fit = _fit(context, rows, loaded)

    after_first = np.tile(np.arange(clean.longest) > 0, (len(clean.sequences), 1))
    without_error = (Intervention(loaded.point, None, where=after_first, features=loaded.select([ERROR])),)
    plain, spliced = context.measure(clean, [(), without_error], label="splicing")
    (kl,) = context.measure(Prompts.clean(rows.with_metric("kl")), [without_error], label="splicing")

    notes, files, details = [], {}, {}
    if fit["explained"].value < _POOR_FIT:
        notes.append("It reconstructs these rows poorly. Check its model and site, and try centre or bos.")
    if params.source:
        data = as_sae_file(loaded)
        files[sae_path(params.name)] = data
        details["sae"] = hashlib.sha256(data).hexdigest()
    site = component(loaded.point).name
    means = {"clean": stats.mean(plain), "spliced": stats.mean(spliced)}
    return Result(
        rows,
        summary={"site": site, "features": loaded.size, **fit, **means, "kl": stats.mean(kl)},
        chart=charts.bars(f"The SAE {params.name}, spliced in at {site}", rows.metric, means),
        per_row={"clean": plain, "spliced": spliced},
        details=details,
        notes=notes,
        files=files,
    )


def _load(context: ExperimentContext, params: SaeParams, source: str) -> Sae:
    from glassbox.backends.saes import read_sae

    context.artifacts.require_new(params.name)
    replayed = context.artifacts.sae_copy(params.name)
    if replayed:
        return replayed
    loaded, site_in_files = read_sae(source)
    site = _site_read(context, params.site or site_in_files)
    if len(loaded.offset) != context.architecture.d_model:
        raise GlassboxError(
            "bad_file",
            f"The SAE reads {len(loaded.offset)} numbers, and the residual stream has {context.architecture.d_model}. "
            "Use one that was trained on this model.",
        )
    if params.centre is not None:
        if loaded.norm not in ("none", "centre"):
            raise GlassboxError("bad_argument", "This SAE has a norm of its own. Leave out centre.")
        loaded = replace(loaded, norm="centre" if params.centre else "none")
    return replace(loaded, point=site.point)


def _site_read(context: ExperimentContext, name: object) -> Site:
    if not name:
        raise GlassboxError("bad_argument", "The SAE's files do not say what it reads. Give site, as resid8.")
    if "resid_mid" in str(name):
        raise GlassboxError(
            "bad_site",
            "This SAE reads the residual stream between attention and MLP, which is not a site. Use another.",
        )
    try:
        site, *others = resolve_sites(context, str(name))
    except GlassboxError as error:
        raise GlassboxError("bad_site", f"Give site, to say what the SAE reads. {error.message}") from None
    if others or not site.is_residual_vector or site.position is not None:
        raise GlassboxError(
            "bad_site", f"An SAE cannot read '{name}'. Use one of a residual stream, an attention layer or an MLP."
        )
    return site


def _fit(context: ExperimentContext, rows: Rows, loaded: Sae) -> Json:
    """Measure sparsity and reconstruction, one row at a time, so that only sums are held."""
    from glassbox.backends.saes import feature_values

    with_error = loaded.select([*range(loaded.size), ERROR])
    fires = np.zeros(loaded.size, bool)
    counts, input_sums = [], []
    for with_first_token in sae_inputs(context, loaded, [row.prompt for row in rows]):
        values = feature_values(with_error, with_first_token[1:])
        features, error_norms = values[:, :-1], values[:, -1]
        inputs = with_first_token[1:].astype(np.float64)
        if loaded.norm in ("centre", "layer_norm"):
            inputs -= inputs.mean(1, keepdims=True)
        fires |= features.any(0)
        input_sums.append(inputs.sum(0))
        counts.append([len(inputs), np.count_nonzero(features), np.square(error_norms).sum(), np.square(inputs).sum()])
    tokens, active, squared_errors, squared_inputs = np.array(counts, np.float64).T
    mean = np.sum(input_sums, 0) / tokens.sum()
    squared_deviations = squared_inputs - 2 * np.array(input_sums) @ mean + tokens * (mean @ mean)
    if squared_deviations.sum() <= 1e-9 * squared_inputs.sum():
        raise GlassboxError("bad_dataset", "The SAE's input is the same on every token. Add rows.")
    return {
        "active": stats.ratio(active, tokens),
        "ever_active": fires.sum(),
        "explained": stats.explained(squared_errors, squared_deviations),
    }


PRIMITIVE = Primitive(
    sae,
    SaeParams,
    needs=("activations", "interventions"),
    example={"name": "layer8", "source": "jbloom/GPT2-Small-SAEs-Reformatted/blocks.8.hook_resid_pre", "centre": True},
    saves=lambda params: Artifact("sae", params["name"]) if params.get("source") else None,
    # The saved copy serves, so it is not loaded again.
    on_other_model=lambda params: {key: params[key] for key in params if key not in ("source", "site", "centre")},
)
