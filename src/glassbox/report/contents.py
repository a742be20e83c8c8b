"""What a report says, gathered from the notebook as a list of blocks. Knows neither Markdown nor HTML.

The verdict is the last attempt's, never the best one's, and never the scientist's.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds, behavior_rate
from glassbox.notebook.claims import spelled, with_interval
from glassbox.notebook.investigation import Investigation
from glassbox.report.blocks import Block, Item

UNVERIFIED = "unverified"

_MEANING = {
    "verified": "Every check passed on unseen rows, at full precision.",
    "screening-pass": "Every check passed, on quantized weights.",
    "relaxed-pass": "The checks passed only because a threshold was loosened.",
    "partial": "Some checks passed, but this account is not verified.",
    "failed": "This is a negative result.",
    UNVERIFIED: "No hypothesis was put to the test.",
}
_DIAGRAM = (
    "The circuit by layer and token position. A site stands where patching it, exactly or by estimate, had most effect "
    "among the positions tried. The circuit loses more without a heavy box, and gains without a dashed one. Lines are "
    "patched paths and direct effects, dashed where they oppose the answer. q, k or v says which input a path reaches, "
    "of all the heads beyond it together"
)
_REQUIREMENTS = {
    "behavior": "the model prefers the answer on at least {threshold} of rows, and the empty circuit ({empty}) on less",
    "agreement": "the program matches the model on at least {threshold}, and beats a constant ({best_constant})",
    "alone": "the circuit alone keeps a share from {threshold} to {upper_threshold}",
    "ablated": "a share of at most {threshold} is left without the circuit",
    "control": "p at most {threshold} against {sets} random sets, whose median ({median}) fails alone",
    "mechanism": "the model follows every step on at least {threshold} of pairs",
}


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


def blocks(investigation: Investigation, title: str | None, records: Mapping[str, Json]) -> Iterator[Block]:
    last, experiments = verdict_of(investigation), investigation.entries("experiment")
    yield from opening(investigation, title)
    if "id" in last:
        yield from _steps(last, experiments)
        yield from _circuit(last)
        yield from _checks(last)
    yield from findings(investigation)
    yield from _main_figures([records[entry["id"]] for entry in experiments])
    if "id" in last:
        yield from _attempts(investigation.entries("verification"))
    yield from _limits(last, experiments)
    yield from _method(investigation)
    if experiments:
        yield Block("heading", "Appendix: every experiment", id="experiments")
        for entry in experiments:
            yield from _experiment(entry)


def opening(investigation: Investigation, title: str | None) -> Iterator[Block]:
    """The question, the verdict with its scope, and the program."""
    question, models, last = investigation.model()["question"], investigation.models(), verdict_of(investigation)
    yield Block("title", title or question or f"Investigation {investigation.name}")
    if title and question:
        yield Block("text", question)
    verdict = f"Verdict: {last['verdict']}. Mechanism: {last['mechanism']}."
    yield Block("verdict", verdict, id=last["verdict"])
    yield Block("text", _MEANING[last["verdict"]])
    scope = [f"Weights: {_weights(models.pop(last.get('model')))}"]
    scope += [f"Also studied, as {alias or 'the first model'}: {_weights(each)}" for alias, each in models.items()]
    if "id" in last:
        scope.append(f"Attempt {last['attempt']}, on {last['rows']} unseen rows of the dataset {last['dataset']}.")
    yield Block("items", items=[Item(line) for line in [*scope, *last["caveats"], *investigation.log.read().problems]])
    if "id" in last:
        links = {entry["id"]: entry["id"] for entry in investigation.entries("experiment", "verification")}
        links |= {site.partition("@")[0]: "circuit" for site in last["circuit"]}
        links |= {step: f"step-{number}" for number, step in enumerate(last["variables"], 1)}
        yield Block("heading", "The algorithm", id="algorithm")
        yield Block("code", last["predict"], links=links)


def findings(investigation: Investigation) -> Iterator[Block]:
    if entries := investigation.entries("finding"):
        yield Block("heading", "Findings", id="findings")
        yield Block("items", items=[Item(entry["text"], entry["cites"]) for entry in entries])


def _weights(model: Json) -> str:
    return "{provenance}; {backend}, {precision}, fingerprint {fingerprint}.".format_map(model)


def _estimate(estimate: Json | None) -> str:
    return with_interval(estimate["value"], estimate["interval"]) if estimate else "none"


def _setting(entry: Json) -> str:
    model = entry["model"] or "the first model"
    return f"{entry['rows']} rows of {entry['dataset']}, on {model} ({entry['backend']}, {entry['precision']})."


def _steps(record: Json, experiments: Sequence[Json]) -> Iterator[Block]:
    rows: list[list[str | Item]] = []
    for number, (name, step) in enumerate(record["variables"].items(), 1):
        tried = [e["id"] for e in experiments if e["primitive"] == "interchange" and e["params"]["step"] == name]
        shares = (_estimate(step[part]) for part in ("changed", "unchanged", "control"))
        sites = Item(", ".join(step["sites"]), link="circuit")
        rows.append([Item(name, anchor=f"step-{number}"), sites, *shares, Item(step["status"], [*tried, record["id"]])])
    if rows:
        yield Block("text", "Under interchange, the share of pairs on which the model follows each step:")
        yield Block("table", rows=[["Step", "Sites", "Should change", "Should not", "Other sites", "Status"], *rows])


def _circuit(record: Json) -> Iterator[Block]:
    yield Block("heading", "The circuit", id="circuit")
    yield Block("diagram", _DIAGRAM, id=record["id"])
    members = record["members"] or {}
    ranked = sorted(record["circuit"], key=lambda name: -members[name]["value"] if members else 0)
    listed = ", ".join(f"{name} ({spelled(members[name]['value'])})" if members else name for name in ranked)
    weighed = ", with the share that the circuit loses without each" * bool(members)
    yield Block("text", f"{len(ranked)} site{'s' * (len(ranked) > 1)}{weighed}: {listed}.")


def _checks(record: Json) -> Iterator[Block]:
    yield Block("heading", "The checks", id="checks")
    rows = [
        [name, _estimate(check), _requirement(name, check), "passed" if check["passed"] else "FAILED"]
        for name, check in record["checks"].items()
    ]
    yield Block("table", rows=[["Check", "Value [95% interval]", "Required", "Result"], *rows])
    yield Block("plot", "The checks against their thresholds and controls", id=record["id"])
    yield Block("items", items=[Item(line) for line in _evidence(record)])


def _main_figures(records: Sequence[Json]) -> Iterator[Block]:
    """The first map of every head, and the attention patterns. All plots stand in the appendix."""
    for record in [each for each in records if each["chart"].get("y") == "layer"][:1]:
        yield Block("plot", record["chart"]["title"], id=record["id"])
    for record in (each for each in records if "patterns" in each):
        yield Block(
            "attention", "Attention on the first row. Choose a head, and a token to attend from", id=record["id"]
        )


def _limits(last: Json, experiments: Sequence[Json]) -> Iterator[Block]:
    lines = [Item("The verdict is about these weights alone, and says nothing of a model that they were made from.")]
    if "id" in last:
        lines.append(Item(f"It holds for prompts like those of {last['dataset']}, under {last['ablation']} ablation."))
        lines.append(Item("Other circuits may do the task as well, and a site may have other jobs than this."))
    lines.append(Item("The findings rest on working rows, which the scientist saw. Only the checks used sealed ones."))
    if estimated := [entry["id"] for entry in experiments if entry["primitive"] == "attribution_patching"]:
        lines.append(Item("These are gradient estimates, not exact interventions:", estimated))
    if quantized := [entry["id"] for entry in experiments if entry["grade"] != "full"]:
        lines.append(Item("These ran on quantized weights:", quantized))
    yield Block("heading", "Limits", id="limits")
    yield Block("items", items=lines)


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
    yield Block("heading", "Every attempt", id="attempts")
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


def _method(investigation: Investigation) -> Iterator[Block]:
    yield Block("heading", "Data, and how to replay it", id="replay")
    lines = [
        f"Dataset {each['name']}, from {each['origin']}: {each['working']} working rows, {each['sealed']} sealed, "
        f"{each['set_aside']} set aside. {' '.join(each['notes'])}".strip()
        for each in investigation.entries("dataset")
    ]
    limits = [str(limit or "none") for limit in dict.fromkeys(m["budget"] for m in investigation.entries("model"))]
    lines.append(
        f"{investigation.budget()['spent']} experiments and attempts were run. Budget: {', then '.join(limits)}."
    )
    yield Block("items", items=[Item(line) for line in lines])
    yield Block(
        "text", "With the investigation's folder, this runs everything again and names each number that differs:"
    )
    yield Block("shell", f"glassbox replay {investigation.name}")
