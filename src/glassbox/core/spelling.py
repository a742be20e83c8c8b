"""Site names: how people and agents spell a place in a model."""

import re
from collections.abc import Sequence
from dataclasses import replace

from glassbox.core.architecture import EMBEDDING, QKV, Architecture, Kind, Point
from glassbox.core.dictionary import ERROR
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.sites import Feature, Site, Span, every_site

DIRECTION_NAME = r"[A-Za-z][A-Za-z0-9_]{0,59}"
IN_STREAM: tuple[Kind, ...] = ("resid", "attn", "mlp")
"""The kinds of point whose values are vectors of the stream."""

GROUPS: dict[str, Kind] = {"heads": "head", "mlps": "mlp", "attn": "attn", "resid": "resid", "neurons": "neuron"}

_L, _U = r"(?P<layer>\d{1,9})", r"(?P<unit>\d{1,9})"
_HOOK_UNIT = rf"(?:[.\[]{_U}\]?)?"
_SPELLINGS: tuple[tuple[str, Kind], ...] = (
    (rf"{_L}\.{_U}", "head"),
    (rf"L{_L}H{_U}", "head"),
    (rf"attn{_L}", "attn"),
    (rf"mlp{_L}", "mlp"),
    (rf"mlp{_L}\.{_U}", "neuron"),
    (rf"mlp{_L}\.in", "mlp_in"),
    (rf"resid{_L}", "resid"),
    *((rf"L?{_L}[.H]{_U}\.{kind}", kind) for kind in QKV),
    # TransformerLens's hook names
    (rf"blocks\.{_L}\.hook_(?:resid_pre|in)", "resid"),
    (rf"blocks\.{_L}\.hook_(?P<after>resid_post|out)", "resid"),
    (rf"blocks\.{_L}\.(?:hook_attn_out|attn\.hook_out)", "attn"),
    (rf"blocks\.{_L}\.(?:hook_mlp_out|mlp\.hook_out)", "mlp"),
    (rf"blocks\.{_L}\.hook_mlp_in", "mlp_in"),
    (rf"blocks\.{_L}\.attn\.hook_(?:z|result){_HOOK_UNIT}", "head"),
    (rf"blocks\.{_L}\.mlp\.hook_post{_HOOK_UNIT}", "neuron"),
    *((rf"blocks\.{_L}\.hook_{kind}_input", kind) for kind in QKV),
)
_DIVIDED = ("head", "neuron", *QKV)


def parse_position(text: int | str) -> int | str:
    if isinstance(text, int) or re.fullmatch(r"-?\d{1,9}", text, re.ASCII):
        return int(text)
    if not re.sub(r"[+-][0-9]{1,9}$", "", text).isidentifier():
        raise GlassboxError(
            "bad_site", f"'{text}' is not a position. Use end, an index such as 9 or -2, or a name, as S1 or S1+1."
        )
    return -1 if text.lower() == "end" else text


def parse_sites(names: str | Sequence[str], architecture: Architecture) -> list[Site]:
    """Sites and groups, checked against the model. A site that is named twice counts once."""
    sites = [site for name in ([names] if isinstance(names, str) else names) for site in _expand(name, architecture)]
    if not sites:
        raise GlassboxError(
            "bad_site", f"No site was named. Give sites such as '0.1', or a group: {', '.join(GROUPS)}."
        )
    return distinct(sites)


def distinct(sites: Sequence[Site]) -> list[Site]:
    return list({site.name: site for site in sites}.values())


def _expand(name: str, architecture: Architecture) -> list[Site]:
    stem, at, where = name.strip().partition("@")
    position = parse_position(where) if at else None
    if stem not in GROUPS:
        return [replace(_parse(stem, architecture), position=position, name=name.strip())]
    if sites := every_site(architecture, GROUPS[stem]):
        return [site.at(position) for site in sites]
    reason = architecture.withdrawn.get(GROUPS[stem], "the model has none")
    raise GlassboxError("bad_site", f"'{stem}' is not offered: {reason}. Use another group.")


def as_sender(site: Site) -> Site:
    if site.kind not in ("head", "attn", "mlp") and (site.part or site.point != EMBEDDING):
        raise GlassboxError("bad_site", f"'{site.name}' cannot send. Name a head, an attention layer, an MLP or embed.")
    return site


def as_receiver(site: Site, architecture: Architecture) -> Site:
    if site.kind == "mlp":
        _count(site.stem, point := Point("mlp_in", site.point.layer), architecture)
        return replace(site, point=point)
    if site.kind not in (*QKV, "mlp_in") and (site.part or site.point != architecture.final):
        raise GlassboxError(
            "bad_site",
            f"'{site.name}' cannot receive. Name a head's input, as 1.2.q, 1.2.k or 1.2.v, an MLP or logits.",
        )
    return site


def _parse(stem: str, architecture: Architecture) -> Site:
    if "->" in stem:
        start, end = (replace(_plain(n, architecture), name=n) for n in map(str.strip, stem.split("->", 1)))
        sender, receiver = as_sender(start), as_receiver(end, architecture)
        if not architecture.feeds(sender.point, receiver.point):
            raise GlassboxError(
                "bad_site", f"No edge '{stem}': {end.name} reads the stream before {start.name} writes."
            )
        return Site.edge(sender, receiver)
    if span := re.fullmatch(rf"([^:]+):({DIRECTION_NAME}(?:\+{DIRECTION_NAME})*)", stem):
        if (site := _plain(span[1], architecture)).kind not in IN_STREAM:
            raise GlassboxError("bad_site", f"'{stem}': a direction lies in the stream. Use resid1, attn1 or mlp1.")
        return replace(site, part=Span(tuple(span[2].split("+"))))
    if feature := re.fullmatch(rf"([^:]+):({DIRECTION_NAME})\.(\d{{1,9}}|error|\*)", stem, re.ASCII):
        index = None if feature[3] == "*" else ERROR if feature[3] == "error" else int(feature[3])
        return replace(_plain(feature[1], architecture), part=Feature(feature[2], index))
    if wave := re.fullmatch(r"freq(\d{1,6})/(\d{1,6})", stem, re.ASCII):
        frequency, period = map(int, wave.groups())
        if not 1 <= frequency <= period // 2:
            raise GlassboxError("bad_site", f"No site '{stem}': a frequency is from 1 to half of its period.")
        return Site.wave(frequency, period)
    return _plain(stem, architecture)


def _plain(stem: str, architecture: Architecture) -> Site:
    if stem in ("embed", "logits"):
        return Site(EMBEDDING if stem == "embed" else architecture.final, (0,))
    if shared := re.fullmatch(rf"{_L}\.kv{_U}\.(?P<kind>[kv])", stem, re.ASCII):
        point = Point("k" if shared["kind"] == "k" else "v", int(shared["layer"]))
        return _kv_head(stem, point, int(shared["unit"]), architecture)
    for pattern, kind in _SPELLINGS:
        if match := re.fullmatch(pattern, stem, re.ASCII | re.IGNORECASE):
            parts = match.groupdict()
            point = Point(kind, int(parts["layer"]) + bool(parts.get("after")))
            count = _count(stem, point, architecture)
            if parts.get("unit") is None:
                return Site(point, tuple(range(count)))
            if int(parts["unit"]) >= count:
                noun = "neurons" if kind == "neuron" else "heads"
                raise GlassboxError("bad_site", f"No site '{stem}': layer {point.layer} has {noun} 0 to {count - 1}.")
            return Site(point, (int(parts["unit"]),))
    raise GlassboxError(
        "bad_site",
        f"'{stem}' is not a site. Write a head as '0.1', or attn0, mlp0, mlp0.5, resid0, each with an optional "
        f"@position. Or name a group. {suggest(stem, GROUPS)}",
    )


def _kv_head(stem: str, point: Point, index: int, architecture: Architecture) -> Site:
    """A grouped-query model's shared key or value head: the inputs of all the query heads that read it."""
    heads = _count(stem, point, architecture)
    shared = architecture.layers[point.layer].kv_heads
    if index >= shared:
        raise GlassboxError("bad_site", f"No site '{stem}': layer {point.layer} has KV heads 0 to {shared - 1}.")
    return Site(point, tuple(head for head in range(heads) if head * shared // heads == index))


def _count(stem: str, point: Point, architecture: Architecture) -> int:
    if count := architecture.units(point):
        return count
    last = architecture.depth - (point.kind != "resid")
    if point.layer > last:
        raise GlassboxError("bad_site", f"No site '{stem}': its layer must be from 0 to {last} in this model.")
    reason = architecture.withdrawn.get(point.kind, f"layer {point.layer} has no such part")
    remedy = "the whole sublayer or the stream" if point.kind in _DIVIDED else "the stream"
    raise GlassboxError("bad_site", f"'{stem}' is not offered: {reason}. Use {remedy} instead.")
