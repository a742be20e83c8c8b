"""What a report says, gathered from the notebook as a list of blocks. Knows neither Markdown nor HTML.

The verdict is the last attempt's, never the best one's, and never the scientist's.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds, behavior_rate
from glassbox.notebook.claims import spelled
from glassbox.notebook.investigation import Investigation, budget

UNVERIFIED = "unverified"

_MEANING = {
    "verified": "Every check passed on unseen rows, at full precision.",
    "screening-pass": "Every check passed, on quantized weights.",
    "relaxed-pass": "The checks passed only because a threshold was loosened.",
    "partial": "Some checks passed, but this account is not verified.",
    "failed": "This is a negative result.",
    UNVERIFIED: "No hypothesis was put to the test.",
}
_REQUIREMENTS = {
    "behavior": "the model prefers the answer on at least {threshold} of rows, and the empty circuit ({empty}) on less",
    "agreement": "the program matches the model on at least {threshold}, and beats a constant ({best_constant})",
    "alone": "the circuit alone keeps a share from {threshold} to {upper_threshold}",
    "ablated": "a share of at most {threshold} is left without the circuit",
    "control": "p at most {threshold} against {sets} random sets, whose median ({median}) fails alone",
    "mechanism": "the model follows every step on at least {threshold} of pairs",
}


@dataclass(frozen=True)
class Item:
    text: str
    cites: Sequence[str] = ()


@dataclass(frozen=True)
class Block:
    """All of a block's text is plain text, whoever wrote it."""

    kind: Literal["title", "heading", "subheading", "verdict", "text", "items", "code", "table", "plot"]
    text: str = ""
    id: str = ""
    """The entry that a heading is the anchor of, or that a plot shows."""
    items: Sequence[Item] = ()
    rows: Sequence[Sequence[str]] = field(default=())
    """A table's, the header first."""


def verdict_of(investigation: Investigation) -> Json:
    """The last attempt's record. Without one, an investigation has failed if no baseline shows the behavior."""
    if attempts := investigation.entries("verification"):
        return investigation.record(attempts[-1])
    summaries = [entry["summary"] for entry in investigation.entries("experiment") if entry["primitive"] == "baseline"]
    rates = [rate for summary in summaries if (rate := behavior_rate(summary)) is not None]
    if rates and max(rates) < Thresholds().behavior:
        caveat = f"The model does not do the task: it prefers the answer on {spelled(max(rates))} of rows."
        return {"verdict": "failed", "mechanism": "untested", "circuit": [], "caveats": [caveat]}
    return {"verdict": UNVERIFIED, "mechanism": "untested", "circuit": [], "caveats": []}


def blocks(investigation: Investigation, title: str | None) -> Iterator[Block]:
    contents, model, models = investigation.log.read(), investigation.model(), investigation.models()
    entries, last = contents.entries, verdict_of(investigation)

    def of(*kinds: str) -> list[Json]:
        return [entry for entry in entries if entry["kind"] in kinds]

    yield Block("title", title or model["question"] or f"Investigation {investigation.name}")
    if title and model["question"]:
        yield Block("text", model["question"])
    yield Block("verdict", f"Verdict: {last['verdict']}. Mechanism: {last['mechanism']}.", id=last["verdict"])
    yield Block("text", _MEANING[last["verdict"]])
    scope = [
        f"Weights: {_weights(models.pop(last.get('model')))}",
        "The verdict is about these weights alone, and says nothing of a model that they were made from.",
    ]
    scope += [f"Also studied, as {alias or 'the first model'}: {_weights(each)}" for alias, each in models.items()]
    if "id" in last:
        scope.append(f"Attempt {last['attempt']}, on {last['rows']} unseen rows of the dataset {last['dataset']}.")
    yield Block("items", items=[Item(line) for line in [*scope, *last["caveats"], *contents.problems]])

    if findings := of("finding"):
        yield Block("heading", "Findings", id="findings")
        yield Block("items", items=[Item(entry["text"], entry["cites"]) for entry in findings])
    if "id" in last:
        yield from _hypothesis(last)
        yield from _attempts(of("verification"))
    if experiments := of("experiment"):
        yield Block("heading", "Experiments")
        for entry in experiments:
            yield from _experiment(entry)
    yield from _method(of("dataset"), of("model"), budget(entries))


def _weights(model: Json) -> str:
    return "{provenance}; {backend}, {precision}, fingerprint {fingerprint}.".format_map(model)


def _estimate(estimate: Json | None) -> str:
    if not estimate or estimate["value"] is None:
        return "none"
    return spelled(estimate["value"]) + (f" {spelled(estimate['interval'])}" if estimate["interval"] else "")


def _setting(entry: Json) -> str:
    model = entry["model"] or "the first model"
    return f"{entry['rows']} rows of {entry['dataset']}, on {model} ({entry['backend']}, {entry['precision']})."


def _hypothesis(record: Json) -> Iterator[Block]:
    yield Block("heading", "The algorithm", id="algorithm")
    yield Block("code", record["predict"])
    if record["variables"]:
        yield Block("text", "Under interchange, the share of pairs on which the model follows each step:")
        header = ["Step", "Sites", "Should change", "Should not", "Other sites", "Status"]
        steps = [
            [
                name,
                ", ".join(v["sites"]),
                *(_estimate(v[part]) for part in ("changed", "unchanged", "control")),
                v["status"],
            ]
            for name, v in record["variables"].items()
        ]
        yield Block("table", rows=[header, *steps])

    yield Block("heading", "The circuit")
    yield Block("text", f"{len(record['circuit'])} sites: {', '.join(record['circuit'])}.")
    if members := record["members"]:
        ranked = sorted(members, key=lambda name: -members[name]["value"])
        rows = [[name, _estimate(members[name])] for name in ranked]
        yield Block("table", rows=[["Site", "Share that the circuit loses without it"], *rows])

    yield Block("heading", "The checks")
    rows = [
        [name, _estimate(check), _requirement(name, check), "passed" if check["passed"] else "FAILED"]
        for name, check in record["checks"].items()
    ]
    yield Block("table", rows=[["Check", "Value [95% interval]", "Required", "Result"], *rows])
    yield Block("items", items=[Item(line) for line in _evidence(record)])
    yield Block("plot", record["chart"]["title"], id=record["id"])


def _requirement(name: str, check: Json) -> str:
    shown = {key: value if key.endswith("threshold") else spelled(value) for key, value in check.items()}
    return _REQUIREMENTS[name].format(**shown)


def _evidence(record: Json) -> Iterator[str]:
    shown = record["evidence"]
    text = {name: _estimate(value) for name, value in shown.items() if value and "interval" in value}
    yield f"Ablation: {record['served']} (corruption: {record['corruption'] or 'none'})."
    yield f"{record['metric']}: " + "; ".join(f"{n} {text[n]}" for n in ("model", "alone", "ablated", "empty")) + "."
    yield f"Top-1 accuracy: the model {text['model_top1']}, the circuit alone {text['circuit_top1']}."
    yield f"KL from the model to the circuit alone: {text['circuit_kl']} nats."
    if other := shown["other_ablation"]:
        alone, ablated = _estimate(other["alone"]), _estimate(other["ablated"])
        yield f"Under {other['mode']} ablation, the shares are: alone {alone}, ablated {ablated}."
    if worst := shown["worst_template"]:
        yield f"The worst template, at {_estimate(worst['alone'])} alone on {worst['rows']} rows: {worst['template']}"


def _attempts(attempts: Sequence[Json]) -> Iterator[Block]:
    yield Block("heading", "Every attempt")
    for entry in attempts:
        failed = [f"{name} ({_estimate(check)})" for name, check in entry["checks"].items() if not check["passed"]]
        refuted = f" Refuted: {', '.join(entry['refuted'])}." if entry["refuted"] else ""
        yield Block("subheading", f"{entry['id']}: {entry['verdict']}, mechanism {entry['mechanism']}", id=entry["id"])
        yield Block("text", f"{_setting(entry)} Failed checks: {', '.join(failed) or 'none'}.{refuted}")


def _experiment(entry: Json) -> Iterator[Block]:
    yield Block("subheading", f"{entry['id']}: {entry['primitive']}", id=entry["id"])
    params = {name: value for name, value in entry["params"].items() if name != "predict"}
    lines = [f"{_setting(entry)} Parameters: {json.dumps(params, ensure_ascii=False)}"]
    measured = [
        {"name": name, "value": entry["summary"][name], "interval": at} for name, at in entry["intervals"].items()
    ]
    if measured:
        lines.append("; ".join(f"{each['name']} {_estimate(each)}" for each in measured))
    yield Block("items", items=[Item(line) for line in lines + entry["notes"]])
    yield Block("plot", entry["primitive"], id=entry["id"])


def _method(datasets: Sequence[Json], loads: Sequence[Json], spent: Json) -> Iterator[Block]:
    yield Block("heading", "Data and budget")
    lines = [
        f"Dataset {each['name']}, from {each['origin']}: {each['working']} working rows, {each['sealed']} sealed, "
        f"{each['set_aside']} set aside. {' '.join(each['notes'])}".strip()
        for each in datasets
    ]
    limits = [str(limit or "none") for limit in dict.fromkeys(load["budget"] for load in loads)]
    lines.append(f"{spent['spent']} experiments and attempts were run. Budget: {', then '.join(limits)}.")
    yield Block("items", items=[Item(line) for line in lines])
