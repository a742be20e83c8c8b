import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field, field_serializer

from glassbox.core import stats
from glassbox.core.dictionary import ERROR, Dictionary
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Edit
from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.core.spelling import DIRECTION_NAME, IN_STREAM
from glassbox.lab import charts, exports
from glassbox.lab.bench import Bench
from glassbox.lab.features import token_activations
from glassbox.lab.primitive import Params, Primitive, Result

_POOR = 0.5


class SaeParams(Params):
    name: str = Field(pattern=f"^{DIRECTION_NAME}$", description="Its features then are sites, as resid8:NAME.123.")
    source: str | None = Field(
        None,
        min_length=1,
        description="A folder, or OWNER/REPOSITORY/FOLDER on the Hub. Without it, the saved one is tried again.",
    )
    site: str | None = Field(None, description="What it reads, as resid8, attn8 or mlp8. By default as its files say.")
    centre: bool | None = Field(None, description="Whether it reads each vector less its mean. Likewise.")

    @field_serializer("source")
    def _without_folders(self, source: str | None) -> str | None:
        return path.resolve().name if source and (path := Path(source).expanduser()).exists() else source


def sae(bench: Bench, params: SaeParams) -> Result:
    """Loads a sparse autoencoder from SAELens, sparsify or Gemma Scope files, keeps a copy, and tries it on the clean
    prompts, less their first tokens. active is how many features fire on a token, and explained the share of the
    variance that they reconstruct. spliced is the metric with the error term taken out, and kl how far that moves the
    next token. Features are then sites: SITE:NAME.123, SITE:NAME.error, and SITE:NAME.* for all."""
    if params.source is None and params.model_fields_set & {"site", "centre"}:
        raise GlassboxError("bad_argument", "A saved SAE stays as it is. Give source and a new name, to load it anew.")
    dictionary = _loaded(bench, params, params.source) if params.source else bench.saved.sae(params.name)
    if not any(row.answers for row in bench.rows):
        bench.metric_name = "kl"
    bench.require_metric()
    bench.require(lambda row: len(row.prompt) > 1, "the prompt is a single token", "Use longer prompts.")
    site, clean = Site.of(dictionary.point).name, bench.clean()
    fit = _fit(bench, dictionary)
    after_first = np.tile(np.arange(max(map(len, clean.sequences))) > 0, (len(clean.sequences), 1))
    spliced = (Edit(dictionary.point, None, where=after_first, features=dictionary.part([ERROR])),)
    plain, changed = bench.measure(clean, [(), spliced], label="splicing")
    (kl,) = replace(bench, metric_name="kl").measure(clean, [spliced], label="splicing")
    if fit["explained"].value < _POOR:
        bench.notes.append("It reconstructs these rows poorly. Check its model and site, and try centre or bos.")

    means = {"clean": stats.mean(plain), "spliced": stats.mean(changed)}
    summary = {"site": site, "features": dictionary.size, **fit, **means, "kl": stats.mean(kl)}
    chart = charts.bars(f"The SAE {params.name}, spliced in at {site}", bench.metric_name, means)
    result = Result(summary, chart, per_row={"clean": plain, "spliced": changed})
    if params.source:
        result.files = {exports.sae_path(params.name): (data := exports.as_sae_file(dictionary))}
        result.details = {"sae": hashlib.sha256(data).hexdigest()}
    return result


def _loaded(bench: Bench, params: SaeParams, source: str) -> Dictionary:
    from glassbox.backends.saes import read_sae

    bench.saved.require_new(params.name)
    if replayed := bench.saved.copy_of(params.name):
        return replayed
    dictionary, named = read_sae(source)
    if not (name := params.site or named):
        raise GlassboxError("bad_argument", "The SAE's files do not say what it reads. Give site, as resid8.")
    try:
        site, *others = bench.sites(str(name))
    except GlassboxError as error:
        raise GlassboxError("bad_site", f"Give site, to say what the SAE reads. {error.message}") from None
    if others or site.kind not in IN_STREAM or site.position is not None:
        raise GlassboxError(
            "bad_site", f"An SAE cannot read '{name}'. Use one of a stream, an attention layer or an MLP."
        )
    if len(dictionary.offset) != bench.architecture.width:
        raise GlassboxError(
            "bad_file",
            f"The SAE reads {len(dictionary.offset)} numbers, and the stream has {bench.architecture.width}. "
            "Use one that was trained on this model.",
        )
    if params.centre is not None:
        if dictionary.norm not in ("none", "centre"):
            raise GlassboxError("bad_argument", "This SAE has a norm of its own. Leave out centre.")
        dictionary = replace(dictionary, norm="centre" if params.centre else "none")
    return replace(dictionary, point=site.point)


def _fit(bench: Bench, dictionary: Dictionary) -> Json:
    from glassbox.backends.saes import feature_values

    every, fires = dictionary.part([*range(dictionary.size), ERROR]), np.zeros(dictionary.size, bool)
    by_row, sums = [], []
    for own in token_activations(bench, dictionary, [row.prompt for row in bench.rows]):
        values, read = feature_values(every, own[1:]), own[1:].astype(np.float64)
        read -= read.mean(1, keepdims=True) * (dictionary.norm in ("centre", "layer_norm"))
        fires |= values[:, :-1].any(0)
        sums.append(read.sum(0))
        by_row.append(
            [len(read), np.count_nonzero(values[:, :-1]), np.square(values[:, -1]).sum(), np.square(read).sum()]
        )
    tokens, active, left, squares = np.array(by_row, np.float64).T
    centre = np.sum(sums, 0) / tokens.sum()
    spread = squares - 2 * np.array(sums) @ centre + tokens * (centre @ centre)
    if spread.sum() <= 1e-9 * squares.sum():
        raise GlassboxError("bad_dataset", "The SAE's input is the same on every token. Add rows.")
    return {
        "active": stats.ratio(active, tokens),
        "ever_active": fires.sum(),
        "explained": stats.explained(left, spread),
    }


PRIMITIVE = Primitive(
    sae,
    SaeParams,
    needs=("activations", "edits"),
    example={"name": "layer8", "source": "jbloom/GPT2-Small-SAEs-Reformatted/blocks.8.hook_resid_pre", "centre": True},
)
