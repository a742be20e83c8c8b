from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.schema import Json
from glassbox.core.sites import Site, position_name
from glassbox.core.spelling import parse_position
from glassbox.lab import charts, head_scores
from glassbox.lab.activations import in_chunks
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result, Sites

_DESCRIBED, _RELATED = 12, 40
_NOTABLE = 0.1
_LONGEST_PATTERN = 64
_MOST_PAIRS = 10**6
_COMPOSITIONS: dict[str, Literal["q", "k", "v"]] = {"q_composition": "q", "k_composition": "k", "v_composition": "v"}


class AttentionParams(Params):
    sites: Sites = Field("heads", description="Heads. A head's own @position is its query.")
    query: int | str = Field("end", description="The position that attends, or all for the mean after the first.")
    key: int | str | None = Field(
        None, description="The position attended to, or whose token is copied. By default each head's favourite."
    )
    score: (
        Literal[head_scores.PatternScore, "copy", "negative_copy", "q_composition", "k_composition", "v_composition"]
        | None
    ) = Field(None, description="Score what kind of head each is, instead.")
    on: Literal["random", "rows"] = Field(
        "random", description="For previous_token, duplicate_token and induction: repeated random tokens, or the rows."
    )
    senders: Sites = Field("heads", description="For composition: the earlier heads. sites are those that read them.")


def attention(bench: Bench, params: AttentionParams) -> Result:
    """Where heads look, on the clean prompts. A head's effect is its mean attention from the query to the key; without
    a key, to its favourite position other than the first. The record's attends has the shared positions; relations the
    attention to the previous token, to earlier copies of the query's token (duplicate_token), to what follows them
    (induction), and to the answer's and the wrong answer's tokens; and patterns the first row's. Scores: the first
    three of those over whole prompts; how often the key's token is in the top five of the head's OV map, or of its
    negative; and composition, |OV . R| / (|OV| |R|). These show what a head can do, not that it matters."""
    heads = _heads(bench, params.sites)
    details = {}
    match params.score:
        case None:
            return _looking(bench, params, heads)
        case "q_composition" | "k_composition" | "v_composition":
            return _composition(bench, _heads(bench, params.senders), heads, _COMPOSITIONS[params.score])
        case "copy" | "negative_copy":
            bench.require_positions([key := parse_position("end" if params.key is None else params.key)])
            scores = head_scores.copy_scores(bench, heads, key, 1 if params.score == "copy" else -1)
            summary = {"key": position_name(key)}
        case score:
            sequences = [row.prompt for row in bench.rows]
            if params.on == "random":
                sequences = details["sequences"] = head_scores.repeated_tokens(bench)
            scores = head_scores.pattern_scores(bench, heads, score, sequences)
            summary = {"on": "the rows" if params.on == "rows" else f"{len(sequences)} runs of repeated random tokens"}
    effects = dict(zip((site.name for site in heads), scores, strict=True))
    title = params.score.replace("_", " ").capitalize()
    return Result(summary, charts.by_site(f"{title} score", "score", heads, effects), effects, details=details)


def _composition(bench: Bench, senders: list[Site], receivers: list[Site], kind: Literal["q", "k", "v"]) -> Result:
    if len(senders) * len(receivers) > _MOST_PAIRS:
        raise GlassboxError(
            "bad_argument", f"Those are over {_MOST_PAIRS:,} pairs of heads. Name fewer sites or senders."
        )
    if not (scores := head_scores.composition(bench, senders, receivers, kind)):
        raise GlassboxError("bad_site", "No sender is in an earlier layer than a site. Name later heads as sites.")
    effects = {edge.name: stats.Estimate(score, None) for edge, score in scores.items()}
    chart = charts.by_site(f"{kind.upper()} composition", "score", list(scores), effects)
    return Result({"pairs": len(scores), "random_matrices": bench.architecture.width**-0.5}, chart, effects)


def _looking(bench: Bench, params: AttentionParams, heads: list[Site]) -> Result:
    default = None if params.query == "all" else parse_position(params.query)
    queries = {site.name: default if site.position is None else site.position for site in heads}
    asked = [] if params.key is None else [parse_position(params.key)]
    bench.require_positions([*queries.values(), *asked])
    keys = list(dict.fromkeys([*asked, *bench.named_positions(), *bench.each_position(), 0]))
    weights: dict[str, list[Array]] = defaultdict(list)
    related: dict[str, Counter[str]] = defaultdict(Counter)
    example: dict[str, Array] = {}
    points = {site.point.layer: Point("pattern", site.point.layer) for site in heads}
    for rows, found in in_chunks(bench, [row.prompt for row in bench.rows], list(points.values())):
        for index, row in enumerate(bench.rows[rows]):
            columns, size = np.array([row.index(key) for key in keys]), len(row.prompt)
            relations = head_scores.relations(row)
            for site in heads:
                pattern = found[points[site.point.layer]][index, :size, site.units[0], :size]
                query = queries[site.name]
                at = list(range(min(1, size - 1), size)) if query is None else [row.index(query) or 0]
                weights[site.name].append(pattern[at].mean(0)[columns])
                shares = {name: (pattern[at] * mask[at]).sum() / len(at) for name, mask in relations.items()}
                related[site.name].update({name: share / len(bench.rows) for name, share in shares.items()})
                example.setdefault(site.name, pattern)

    names = [position_name(key) for key in keys]
    is_first = np.array([all(row.index(key) == 0 for row in bench.rows) for key in keys])
    table = {name: np.array(rows, np.float64) for name, rows in weights.items()}
    chosen = {name: 0 if asked else int((each.mean(0) - is_first).argmax()) for name, each in table.items()}
    effects = {name: stats.mean(each[:, chosen[name]]) for name, each in table.items()}
    attends = {name: dict(zip(names, each.mean(0).tolist(), strict=True)) for name, each in table.items()}
    strongest = sorted(effects, key=lambda name: -effects[name].value)[:_DESCRIBED]
    named = list(effects) if len(effects) <= _RELATED else strongest
    summary: dict[str, Any] = {
        "key": {name: names[chosen[name]] for name in strongest},
        "first_token": {name: attends[name]["0"] for name in strongest},
        "relation": {name: {r: x for r, x in related[name].most_common() if x >= _NOTABLE} for name in named},
    }

    tokens = [bench.backend.tokenizer.piece(token) for token in bench.rows[0].prompt]
    details: Json = {"attends": attends, "relations": related, "key": {name: names[at] for name, at in chosen.items()}}
    if len(tokens) <= _LONGEST_PATTERN:
        details["patterns"] = {"tokens": tokens, "heads": {name: example[name].round(4) for name in strongest}}
    per_row = {"attention": {name: table[name][:, chosen[name]] for name in strongest}}
    return Result(summary, _chart(heads, effects, details, bool(asked)), effects, per_row, details)


def _heads(bench: Bench, names: str | list[str]) -> list[Site]:
    """One site for each head. A group leaves out the heads that have no pattern; asking for one by name is an error."""
    heads = []
    for site in bench.sites(names):
        has_pattern = site.kind == "head" and bench.architecture.units(Point("pattern", site.point.layer))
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
