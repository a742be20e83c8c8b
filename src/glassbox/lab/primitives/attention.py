from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Activations, Array, Plan
from glassbox.core.schema import Json
from glassbox.core.sites import Site, parse_position, position_name
from glassbox.data.rows import Example
from glassbox.lab import charts
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result, Sites

_PATTERN_NUMBERS = 2**24
"""How many attention weights are held at once."""
_DESCRIBED = 12
_LONGEST_PATTERN = 64


class AttentionParams(Params):
    sites: Sites = Field("heads", description="Heads. A head's own @position is its query.")
    query: int | str = Field("end", description="The position that attends.")
    key: int | str | None = Field(None, description="The position attended to. By default each head's favourite.")


def attention(bench: Bench, params: AttentionParams) -> Result:
    """Where heads look, on the clean prompts. A head's effect is its mean attention from the query to the key; without
    a key, to its favourite position other than the first. The record's attends has every position, and patterns has
    the first row's whole pattern for the strongest heads. Attention shows what a head reads, not that it matters."""
    heads = _heads(bench, params.sites)
    queries = {site.name: parse_position(params.query) if site.position is None else site.position for site in heads}
    asked = [] if params.key is None else [parse_position(params.key)]
    bench.require_positions([*queries.values(), *asked])
    keys = list(dict.fromkeys([*asked, *bench.named_positions(), *bench.each_position(), 0]))

    weights: dict[str, list[Array]] = defaultdict(list)
    example: dict[str, Array] = {}
    for row, patterns in _patterns(bench, heads):
        columns = np.array([row.index(key) for key in keys])
        for site in heads:
            pattern = patterns[site.point.layer][:, site.units[0]]
            weights[site.name].append(pattern[row.index(queries[site.name])][columns])
            example.setdefault(site.name, pattern[: len(row.prompt), : len(row.prompt)])

    names = [position_name(key) for key in keys]
    is_first = np.array([all(row.index(key) == 0 for row in bench.rows) for key in keys])
    table = {name: np.array(rows, np.float64) for name, rows in weights.items()}
    chosen = {name: 0 if asked else int((each.mean(0) - is_first).argmax()) for name, each in table.items()}
    effects = {name: stats.mean(each[:, chosen[name]]) for name, each in table.items()}
    attends = {name: dict(zip(names, each.mean(0).tolist(), strict=True)) for name, each in table.items()}
    strongest = sorted(effects, key=lambda name: -effects[name].value)[:_DESCRIBED]
    summary: dict[str, Any] = {"key": {name: names[chosen[name]] for name in strongest}}

    tokens = [bench.backend.tokenizer.piece(token) for token in bench.rows[0].prompt]
    details: Json = {"attends": attends, "key": {name: names[index] for name, index in chosen.items()}}
    if len(tokens) <= _LONGEST_PATTERN:
        details["patterns"] = {"tokens": tokens, "heads": {name: example[name].round(4) for name in strongest}}
    per_row = {"attention": {name: table[name][:, chosen[name]] for name in strongest}}
    return Result(summary, _chart(heads, effects, details, bool(asked)), effects, per_row, details)


def _heads(bench: Bench, names: str | list[str]) -> list[Site]:
    """One site for each head. A group leaves out the heads that have no pattern; asking for one by name is an error."""
    heads = []
    for site in bench.sites(names):
        has_pattern = site.point.kind == "head" and bench.architecture.units(Point("pattern", site.point.layer))
        if has_pattern:
            heads += [site] if len(site.units) == 1 else [Site.of(site.point, u).at(site.position) for u in site.units]
        elif site.name in ([names] if isinstance(names, str) else names):
            raise GlassboxError(
                "bad_site", f"'{site.name}' has no attention pattern. Name a head of a full-attention layer."
            )
    if not heads:
        reason = bench.architecture.withdrawn.get("pattern", "those sites are not heads")
        raise GlassboxError("bad_site", f"There are no attention patterns to read: {reason}.")
    return heads


def _patterns(bench: Bench, heads: Sequence[Site]) -> Iterator[tuple[Example, dict[int, Array]]]:
    """Each row with its layers' patterns, `[query, head, key]`, a bounded number at a time."""
    layers = sorted({site.point.layer for site in heads})
    reads = [Activations(Point("pattern", layer)) for layer in layers]
    size = max(len(row.prompt) for row in bench.rows) ** 2 * sum(bench.architecture.units(read.point) for read in reads)
    step = max(1, _PATTERN_NUMBERS // size)
    for start in range(0, len(bench.rows), step):
        rows = bench.rows[start : start + step]
        found = bench.run(Plan([row.prompt for row in rows], reads), "attention")
        for index, row in enumerate(rows):
            yield row, {layer: each[0, index] for layer, each in zip(layers, found, strict=True)}


def _chart(heads: Sequence[Site], effects: dict[str, stats.Estimate], details: Json, has_key: bool) -> Json:
    if len(heads) == 1 and "patterns" in details:
        labels = [f"{index} {token}" for index, token in enumerate(details["patterns"]["tokens"])]
        pattern = details["patterns"]["heads"][heads[0].name].tolist()
        cells = {(query, key): pattern[q][k] for q, query in enumerate(labels) for k, key in enumerate(labels)}
        return charts.heatmap(f"Attention of {heads[0].stem} on the first row", "key", "query", "attention", cells)
    if has_key or len(heads) > 48:
        return charts.by_site("Attention", "attention", heads, effects)
    cells = {(name, key): weight for name, own in details["attends"].items() for key, weight in own.items()}
    return charts.heatmap("Where each head looks", "key", "head", "attention", cells)


PRIMITIVE = Primitive(
    attention, AttentionParams, needs=("patterns",), example={"sites": ["1.0", "1.1"], "query": "end"}
)
