"""Parses site names such as `9.6@end`, `mlp3`, `resid8:NAME` and `0.1->1.2.q`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from glassbox.core.architecture import EMBEDDING, QKV, Architecture, HookPoint, Kind
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.sites import (
    COMPONENT_CLASSES,
    ERROR,
    EVERY_FEATURE,
    Edge,
    FourierComponent,
    ResidualStream,
    SaeFeature,
    Site,
    Subspace,
    every_component,
    require_units,
)

ARTIFACT_NAME = r"[A-Za-z][A-Za-z0-9_]{0,59}"
"""A saved direction or SAE has a name of this form."""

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
_KV_HEAD = re.compile(rf"{_L}\.kv{_U}\.(?P<kind>[kv])", re.ASCII)
_SUBSPACE = re.compile(rf"(?P<site>[^:]+):(?P<names>{ARTIFACT_NAME}(?:\+{ARTIFACT_NAME})*)")
_FEATURE = re.compile(rf"(?P<site>[^:]+):(?P<sae>{ARTIFACT_NAME})\.(?P<index>\d{{1,9}}|error|\*)", re.ASCII)
_FREQUENCY = re.compile(r"freq(?P<frequency>\d{1,6})/(?P<period>\d{1,6})", re.ASCII)
_NAMED_INDICES = {"error": ERROR, "*": EVERY_FEATURE}


def parse_position(text: int | str) -> int | str:
    if isinstance(text, int) or re.fullmatch(r"-?\d{1,9}", text, re.ASCII):
        return int(text)
    if not re.sub(r"[+-][0-9]{1,9}$", "", text).isidentifier():
        raise GlassboxError(
            "bad_site", f"'{text}' is not a position. Use end, an index such as 9 or -2, or a name, as S1 or S1+1."
        )
    return -1 if text.lower() == "end" else text


def parse_sites(names: str | Sequence[str], architecture: Architecture) -> list[Site]:
    """Parse sites and groups, and check them against the model. A site that is named twice counts once."""
    names = [names] if isinstance(names, str) else names
    sites = [site for name in names for site in _expand(name, architecture)]
    if not sites:
        raise GlassboxError(
            "bad_site", f"No site was named. Give sites such as '0.1', or a group: {', '.join(GROUPS)}."
        )
    return distinct(sites)


def without_input(name: str) -> str:
    """Return the name of the head or MLP whose input a name means, as 9.6 for 9.6.q. Other names stay as they are."""
    return re.sub(r"\.([qkv]|in)$", "", name)


def distinct(sites: Iterable[Site]) -> list[Site]:
    return list({site.name: site for site in sites}.values())


def _expand(name: str, architecture: Architecture) -> list[Site]:
    stem, has_position, position_text = name.strip().partition("@")
    position = parse_position(position_text) if has_position else None
    if stem not in GROUPS:
        return [replace(_parse(stem, architecture), position=position, name=name.strip())]
    sites = every_component(architecture, GROUPS[stem])
    if not sites:
        reason = architecture.withdrawn.get(GROUPS[stem], "the model has none")
        raise GlassboxError("bad_site", f"'{stem}' is not offered: {reason}. Use another group.")
    return [site.at(position) for site in sites]


def _parse(stem: str, architecture: Architecture) -> Site:
    if "->" in stem:
        return _edge(stem, architecture)
    if match := _SUBSPACE.fullmatch(stem):
        whole = _component(match["site"], architecture)
        if not whole.is_residual_vector:
            raise GlassboxError(
                "bad_site", f"'{stem}': a direction lies in the residual stream. Use resid1, attn1 or mlp1."
            )
        return Subspace(whole.point, whole.units, tuple(match["names"].split("+")))
    if match := _FEATURE.fullmatch(stem):
        whole = _component(match["site"], architecture)
        index = _NAMED_INDICES.get(match["index"]) or int(match["index"])
        return SaeFeature(whole.point, whole.units, match["sae"], index)
    if match := _FREQUENCY.fullmatch(stem):
        frequency, period = int(match["frequency"]), int(match["period"])
        if not 1 <= frequency <= period // 2:
            raise GlassboxError("bad_site", f"No site '{stem}': a frequency is from 1 to half of its period.")
        return FourierComponent.of(frequency, period)
    return _component(stem, architecture)


def _edge(stem: str, architecture: Architecture) -> Edge:
    first, second = (name.strip() for name in stem.split("->", 1))
    start, end = replace(_parse(first, architecture), name=first), _component(second, architecture)
    sender = start.as_sender()
    receiver = end.as_receiver(architecture)
    if not architecture.feeds(sender.point, receiver.point):
        raise GlassboxError(
            "bad_site", f"No edge '{stem}': {end.name} reads the residual stream before {start.name} writes."
        )
    return Edge.between(sender, receiver)


def _component(stem: str, architecture: Architecture) -> Site:
    if stem in ("embed", "logits"):
        return ResidualStream(EMBEDDING if stem == "embed" else architecture.final, (0,), name=stem)
    if match := _KV_HEAD.fullmatch(stem):
        point = HookPoint("k" if match["kind"] == "k" else "v", int(match["layer"]))
        heads = _heads_sharing(stem, point, int(match["unit"]), architecture)
        return COMPONENT_CLASSES[point.kind](point, heads, name=stem)
    for pattern, kind in _SPELLINGS:
        if match := re.fullmatch(pattern, stem, re.ASCII | re.IGNORECASE):
            parts = match.groupdict()
            layer = int(parts["layer"])
            point = HookPoint(kind, layer + 1 if parts.get("after") else layer)
            return COMPONENT_CLASSES[kind](point, _units(stem, point, parts.get("unit"), architecture), name=stem)
    raise GlassboxError(
        "bad_site",
        f"'{stem}' is not a site. Write a head as '0.1', or attn0, mlp0, mlp0.5, resid0, each with an optional "
        f"@position. Or name a group. {suggest(stem, GROUPS)}",
    )


def _units(stem: str, point: HookPoint, unit: str | None, architecture: Architecture) -> tuple[int, ...]:
    """Return the unit that a name gives, or all of the hook point's if it gives none."""
    count = require_units(stem, point, architecture)
    if unit is None:
        return tuple(range(count))
    if int(unit) >= count:
        noun = "neurons" if point.kind == "neuron" else "heads"
        raise GlassboxError("bad_site", f"No site '{stem}': layer {point.layer} has {noun} 0 to {count - 1}.")
    return (int(unit),)


def _heads_sharing(stem: str, point: HookPoint, kv_head: int, architecture: Architecture) -> tuple[int, ...]:
    """Return the query heads that read one shared key or value head of a grouped-query model."""
    n_heads = require_units(stem, point, architecture)
    n_kv_heads = architecture.layers[point.layer].n_kv_heads
    if kv_head >= n_kv_heads:
        raise GlassboxError("bad_site", f"No site '{stem}': layer {point.layer} has KV heads 0 to {n_kv_heads - 1}.")
    return tuple(head for head in range(n_heads) if head * n_kv_heads // n_heads == kv_head)
