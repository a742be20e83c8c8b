"""The `attention` primitive: reads where heads attend, or scores what kind of head each one is."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.backends.registry import lacking
from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.schema import Json
from glassbox.core.site_names import parse_position
from glassbox.core.sites import Head, Position, Site, position_name, require_units
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.methods import head_scores
from glassbox.methods.head_scores import score_parts
from glassbox.records.charts import Chart

_DESCRIBED_HEADS = 12
_MAX_RELATED_HEADS = 40
_MAX_PLOTTED_HEADS = 48
_NOTABLE = 0.1
_LONGEST_PATTERN = 64
_MAX_PATTERN_CELLS = 2**15
_MAX_PAIRS = 10**6
_COMPOSITIONS: dict[str, head_scores.HeadInputKind] = {"q_composition": "q", "k_composition": "k", "v_composition": "v"}


class AttentionParams(Params):
    sites: Sites = Field("heads", description="Heads. A head's own @position is its query.")
    query: int | str = Field("end", description="The position that attends, or all for the mean after the first.")
    key: int | str | None = Field(
        None,
        description="The position attended to, by default each head's favourite. For the copy scores, the position "
        "whose token is copied, by default every distinct token.",
    )
    score: (
        Literal[
            head_scores.PatternScore,
            "copy",
            "negative_copy",
            "q_composition",
            "k_composition",
            "v_composition",
            "split",
        ]
        | None
    ) = Field(None, description="Score what kind of head each is, instead. split says why one head attends to key.")
    against: int | str | None = Field(
        None, description="For split: the position that key is compared with. By default, the mean of the others."
    )
    on: Literal["random", "rows"] = Field(
        "random", description="For previous_token, duplicate_token and induction: repeated random tokens, or the rows."
    )
    senders: Sites = Field("heads", description="For composition: the earlier heads. sites are those that read them.")


def attention(context: ExperimentContext, rows: Rows, params: AttentionParams) -> Result:
    """Shows where heads attend on the clean prompts.

    A head's effect is its mean attention from the query to the key or, without a key, to its most attended position
    other than the first. In the record, attends has the attention to each shared position, and patterns the first row's
    patterns. relations has the attention to the previous token, earlier copies of the query's token (duplicate_token),
    the tokens after those (induction), and the answer's and wrong answer's tokens. Scores: the first three relations
    over whole prompts; how often the key's token is in the top five of the head's OV circuit, or of its negative; and
    composition, |OV . R| / (|OV| |R|). They show what a head can do, not that it matters. split decomposes one head's
    QK score by earlier component, on each side, with norm scales frozen.
    """
    heads = _heads(context, params.sites)
    summary: Json
    details: Json = {}
    match params.score:
        case None:
            return _patterns(context, rows, params, heads)
        case "split":
            return _split(context, rows, params, heads)
        case "q_composition" | "k_composition" | "v_composition":
            return _composition(context, rows, _heads(context, params.senders), heads, _COMPOSITIONS[params.score])
        case "copy" | "negative_copy":
            key = None if params.key is None else parse_position(params.key)
            rows = rows.having([key])
            if key is None:
                places = head_scores.distinct_tokens(rows)
            else:
                places = [(number, row.index_of(key)) for number, row in enumerate(rows)]
            scores = head_scores.copy_scores(context, rows, heads, places, sign=1 if params.score == "copy" else -1)
            tokens = len({rows[row].prompt[index] for row, index in places})
            summary = {"key": "all" if key is None else position_name(key), "distinct_tokens": tokens}
        case score:
            sequences = [row.prompt for row in rows]
            summary = {"on": "the rows"}
            if params.on == "random":
                sequences = head_scores.repeated_tokens(context, rows)
                summary = {"on": f"{len(sequences)} runs of repeated random tokens"}
                details = {"sequences": sequences}
            scores = head_scores.pattern_scores(context, heads, score, sequences)
    effects = dict(zip((head.name for head in heads), scores, strict=True))
    title = f"{params.score.replace('_', ' ').capitalize()} score"
    return Result(rows, summary, charts.by_site(title, "score", heads, effects), effects, details=details)


def _heads(context: ExperimentContext, names: str | list[str]) -> list[Site]:
    """Return one site for each head. A group leaves out the heads that have no pattern; naming one is an error."""
    named = [names] if isinstance(names, str) else names
    heads: list[Site] = []
    for site in resolve_sites(context, names):
        if isinstance(site, Head) and context.architecture.units(HookPoint("pattern", site.layer)):
            heads += [site] if len(site.units) == 1 else [single.at(site.position) for single in site.singles()]
        elif site.name in named:
            raise GlassboxError(
                "bad_site", f"'{site.name}' has no attention pattern. Name a head of a full-attention layer."
            )
    if not heads:
        reason = context.architecture.withdrawn.get("pattern", "those sites are not heads")
        raise GlassboxError("bad_site", f"There are no attention patterns to read: {reason}.")
    return heads


def _split(context: ExperimentContext, rows: Rows, params: AttentionParams, heads: list[Site]) -> Result:
    if "head inputs" not in context.backend.offers:
        raise lacking(context.backend.stamp.backend, "split a score", ["head inputs"])
    if len(heads) > 1 or params.key is None or params.query == "all":
        raise GlassboxError("bad_argument", "split takes one head, one query and a key. Name them.")
    (head,) = heads
    require_units(f"{head.stem}.q", HookPoint("q", head.layer), context.architecture)
    query = parse_position(params.query) if head.position is None else head.position
    key = parse_position(params.key)
    against = None if params.against is None else parse_position(params.against)

    def can_compare(row: Example) -> bool:
        seen = range(row.index_of(query) + 1)
        others = set(seen[1:]) if against is None else {row.index_of(against)}
        return row.index_of(key) in seen and bool(others.intersection(seen) - {row.index_of(key)})

    rows = rows.having([query, key, against]).where(
        can_compare, "the query does not see the key and another to compare it with", "Name keys before the query."
    )
    parts = score_parts(context, rows, head, query, key, against)
    effects = {name: stats.mean(part) for name, part in parts.items()}
    score = sum(part for name, part in parts.items() if name.endswith(".q"))
    strongest = sorted(effects, key=lambda name: -abs(effects[name].value))[: 2 * _DESCRIBED_HEADS]
    title = f"Why {head.stem} attends to {position_name(key)}"
    chart = charts.bars(title, "part of the score", {name: effects[name] for name in strongest})
    return Result(rows, {"score": stats.mean(score)}, chart, effects, {"score": score})


def _composition(
    context: ExperimentContext, rows: Rows, senders: list[Site], receivers: list[Site], kind: head_scores.HeadInputKind
) -> Result:
    senders_in = Counter(sender.layer for sender in senders)
    pairs = sum(count for receiver in receivers for layer, count in senders_in.items() if layer < receiver.layer)
    if pairs > _MAX_PAIRS:
        raise GlassboxError(
            "bad_argument", f"Those are over {_MAX_PAIRS:,} pairs of heads. Name fewer sites or senders."
        )
    scores = head_scores.composition(context, senders, receivers, kind)
    if not scores:
        raise GlassboxError("bad_site", "No sender is in an earlier layer than a site. Name later heads as sites.")
    effects = {edge.name: Estimate(score, None) for edge, score in scores.items()}
    summary = {"pairs": len(scores), "random_matrices": context.architecture.d_model**-0.5}
    return Result(rows, summary, charts.by_site(f"{kind.upper()} composition", "score", list(scores), effects), effects)


@dataclass(frozen=True)
class _Attended:
    """Where each head attends, by the head's name."""

    by_key: dict[str, Array]
    """Shaped `[row, key]`."""
    by_relation: dict[str, Counter[str]]
    first_row: dict[str, Array]
    """The whole pattern, `[query, key]`."""


def _patterns(context: ExperimentContext, rows: Rows, params: AttentionParams, heads: list[Site]) -> Result:
    default_query = None if params.query == "all" else parse_position(params.query)
    queries = {head.name: default_query if head.position is None else head.position for head in heads}
    asked_keys = [] if params.key is None else [parse_position(params.key)]
    rows = rows.having([*queries.values(), *asked_keys])
    keys = list(dict.fromkeys([*asked_keys, *rows.named_positions(), *rows.each_position(), 0]))
    key_names = [position_name(key) for key in keys]
    attended = _read_attention(context, rows, heads, queries, keys)

    means = {name: weights.mean(0) for name, weights in attended.by_key.items()}
    # Idle heads rest on the first token, so it is a head's favourite only if there is no other key.
    is_first = np.array([all(row.index(key) == 0 for row in rows) for key in keys])
    key_of = {name: 0 if asked_keys else int((mean - is_first).argmax()) for name, mean in means.items()}
    by_row = {name: weights[:, key_of[name]] for name, weights in attended.by_key.items()}
    effects = {name: stats.mean(weights) for name, weights in by_row.items()}
    attends = {name: dict(zip(key_names, mean.tolist(), strict=True)) for name, mean in means.items()}
    strongest = sorted(effects, key=lambda name: -effects[name].value)[:_DESCRIBED_HEADS]
    related = list(effects) if len(effects) <= _MAX_RELATED_HEADS else strongest
    summary = {
        "key": {name: key_names[key_of[name]] for name in strongest},
        "first_token": {name: attends[name]["0"] for name in strongest},
        "relation": {name: _notable(attended.by_relation[name]) for name in related},
    }

    details: Json = {
        "attends": attends,
        "relations": attended.by_relation,
        "key": {name: key_names[key] for name, key in key_of.items()},
    }
    tokens = [context.tokenizer.piece(token) for token in rows[0].prompt]
    if len(tokens) <= _LONGEST_PATTERN:
        room = max(_DESCRIBED_HEADS, _MAX_PATTERN_CELLS // len(tokens) ** 2)
        kept = sorted(effects, key=lambda name: -effects[name].value)[:room]
        details["patterns"] = {
            "tokens": tokens,
            "heads": {name: attended.first_row[name].round(4) for name in kept},
            "queries": {name: rows[0].index_of(query) for name, query in queries.items() if query is not None},
        }

    if len(heads) == 1 and "patterns" in details:
        chart = _pattern_chart(heads[0], tokens, details["patterns"]["heads"][heads[0].name])
    elif asked_keys or len(heads) > _MAX_PLOTTED_HEADS:
        chart = charts.by_site("Attention", "attention", heads, effects)
    else:
        cells = {(name, key): weight for name in attends for key, weight in attends[name].items()}
        chart = charts.heatmap("Where each head attends", "key", "head", "attention", cells)
    return Result(rows, summary, chart, effects, {"attention": {name: by_row[name] for name in strongest}}, details)


def _read_attention(
    context: ExperimentContext, rows: Rows, heads: list[Site], queries: Mapping[str, Position], keys: list[int | str]
) -> _Attended:
    by_key: dict[str, list[Array]] = defaultdict(list)
    by_relation: dict[str, Counter[str]] = defaultdict(Counter)
    first_row: dict[str, Array] = {}
    points = {head.layer: HookPoint("pattern", head.layer) for head in heads}
    for chunk, patterns in context.activations([row.prompt for row in rows], list(points.values())):
        for index, row in enumerate(rows.examples[chunk]):
            length = len(row.prompt)
            key_indices = np.array([row.index_of(key) for key in keys])
            after_first = list(range(min(1, length - 1), length))
            relations = head_scores.relations(row)
            for head in heads:
                pattern = patterns[points[head.layer]][index, :length, head.units[0], :length]
                query = queries[head.name]
                at = after_first if query is None else [row.index_of(query)]
                by_key[head.name].append(pattern[at].mean(0)[key_indices])
                for relation, mask in relations.items():
                    by_relation[head.name][relation] += (pattern[at] * mask[at]).sum() / len(at) / len(rows)
                first_row.setdefault(head.name, pattern)
    return _Attended({name: np.array(weights, np.float64) for name, weights in by_key.items()}, by_relation, first_row)


def _notable(by_relation: Counter[str]) -> dict[str, float]:
    return {relation: weight for relation, weight in by_relation.most_common() if weight >= _NOTABLE}


def _pattern_chart(head: Site, tokens: list[str], pattern: Array) -> Chart:
    labels = [f"{index} {token}" for index, token in enumerate(tokens)]
    cells = {(labels[query], labels[key]): float(weight) for (query, key), weight in np.ndenumerate(pattern)}
    return charts.heatmap(f"Attention of {head.stem} on the first row", "key", "query", "attention", cells)


PRIMITIVE = Primitive(
    attention, AttentionParams, needs=("patterns",), example={"sites": ["1.0", "1.1"], "query": "end"}
)
