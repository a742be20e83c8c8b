"""What the release 16d60cc stored still opens, reports, replays and goes on. `pin.py` made it, with that code."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from support.session import close, record

from glassbox import Lab
from glassbox.records.migrations import migrate

VERDICTS = {"scientist": "verified", "planted": "verified", "by-hand": "failed"}


@pytest.fixture(autouse=True)
def working_folder(glassbox):
    with zipfile.ZipFile(Path(__file__).with_name("16d60cc.zip")) as archive:
        archive.extractall()


def stored_entries(name):
    lines = Path("investigations", name, "notebook.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def stored_record(name, entry):
    return json.loads(Path("investigations", name, entry["record"]).read_bytes())


def shape(value, path=""):
    """Every path into a JSON value, with the kind of value that ends it. A list's items count as one."""
    if isinstance(value, dict):
        return {found for key, child in value.items() for found in shape(child, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for child in value for found in shape(child, f"{path}[]")}
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def lost(old, new):
    """The paths of a value that a later one lacks. What was null for want of a measurement may be measured now."""
    paths = shape(new)
    filled = {path for path in shape(old) if path.endswith(": NoneType")}
    filled = {path for path in filled if any(re.match(rf"{re.escape(path[:-10])}[.:[]", other) for other in paths)}
    return shape(old) - paths - filled


@pytest.mark.parametrize("name", VERDICTS)
def test_it_opens_whole(name):
    lab = Lab()
    assert lab.notebook_read(investigation=name)["problems"] == []
    for entry in stored_entries(name):
        opened = lab.notebook_read(entry["id"], investigation=name)
        if entry["kind"] in ("experiment", "verification"):
            stored = stored_record(name, entry)
            assert opened.keys() >= stored.keys()
            rows = lab.notebook_read(entry["id"], "per_row.row", investigation=name)["value"]
            assert rows == stored["per_row"]["row"]
        else:
            assert opened["kind"] == entry["kind"]


@pytest.mark.parametrize(("name", "verdict"), VERDICTS.items())
def test_it_reports(glassbox, name, verdict):
    reply = Lab().write_report(investigation=name)
    assert (reply["verdict"], reply["explains"]) == (verdict, "outputs" if verdict == "verified" else None)
    page = Path(reply["html"]).read_text("utf-8")
    for entry in stored_entries(name):
        if entry["kind"] in ("experiment", "verification"):
            assert f'id="{entry["id"]}"' in page
        if entry["kind"] == "finding":
            assert entry["text"] in glassbox("show", name).stdout


@pytest.mark.parametrize("name", [*VERDICTS, "ladder/runs/first"])
def test_it_replays_by_the_current_method_and_says_so(glassbox, name):
    outcome = json.loads(glassbox("replay", name, "--json").stdout)
    assert len(outcome["older_method"]) == outcome["replayed"] >= 2 and outcome["problems"] == []
    assert "older version of the method" in glassbox("replay", name).stdout
    # The method now draws other pairs, weighs a probe's classes and spells out parts of characters. Nothing else moved.
    for id, differences in outcome["differing"].items():
        if id.startswith("v"):
            assert not any(difference.startswith("verdict") for difference in differences)
        elif Lab().notebook_read(id, investigation=name)["primitive"] not in ("interchange", "probe"):
            assert all("\ufffd" in difference for difference in differences)


def test_the_migration_completes_an_attempt_and_leaves_a_current_one_unchanged():
    lab = Lab()
    old = stored_record("scientist", next(entry for entry in stored_entries("scientist") if entry["id"] == "v1"))
    assert not old.keys() & {"protocol", "explains", "steps", "causal_model"}
    opened = lab.notebook_read("v1", investigation="scientist")
    assert (opened["protocol"], opened["explains"]) == (1, "outputs")
    assert opened["steps"] == {"confirmed": len(old["variables"]), "total": len(old["variables"])}
    for name, step in old["variables"].items():
        assert opened["causal_model"]["steps"][name]["sites"] == step["sites"]
        changed = opened["variables"][name]["counts"]["changed"]
        assert (changed["hits"] / changed["count"], changed["count"]) == (step["changed"]["value"], step["pairs"][0])

    current = record(lab.verify_hypothesis(repeat="v1", investigation="scientist"))
    assert migrate(current) == current


def test_a_verified_investigation_goes_on_with_rows_that_it_has_not_spent(glassbox):
    before = Path("investigations/scientist/notebook.jsonl").read_bytes()
    first = stored_record("scientist", next(entry for entry in stored_entries("scientist") if entry["id"] == "v1"))
    second = record(Lab().verify_hypothesis(repeat="v1", investigation="scientist"))
    assert (second["id"], second["verdict"], second["mechanism"]) == ("v2", "verified", "confirmed")
    assert not set(first["per_row"]["row"]) & set(second["per_row"]["row"])

    result = glassbox("investigate", "models/pointer", "--data", "pointer.json", "--name", "scientist", "--json")
    assert json.loads(result.stdout)["verdict"] == "verified"
    assert Path("investigations/scientist/notebook.jsonl").read_bytes().startswith(before)
    assert Lab().notebook_read(investigation="scientist")["problems"] == []


def test_its_direction_and_its_sae_are_still_sites():
    shutil.rmtree("models/sae")
    patching = next(entry for entry in stored_entries("by-hand") if entry.get("primitive") == "activation_patching")
    sites = ["resid1:contrast", "resid1:small.3"]
    reply = Lab().run_experiment("activation_patching", "rows", {"sites": sites}, investigation="by-hand")
    stored = stored_record("by-hand", patching)["effects"]
    close(record(reply)["effects"], {site: stored[site] for site in sites})


def test_the_same_calls_give_replies_entries_and_records_with_every_field_that_they_had():
    stored = {name: stored_entries(name) for name in ("by-hand", "planted")}
    records = {(name, e["id"]): stored_record(name, e) for name in stored for e in stored[name] if "record" in e}
    shutil.rmtree("investigations")
    lab = Lab()
    for call in json.loads(Path("calls.json").read_bytes()):
        upgrade = {"details": True} if call["tool"] == "verify_hypothesis" else {}
        reply = getattr(lab, call["tool"])(**call["arguments"], **upgrade)
        if "entries" in reply and reply["pages"] > 1:  # Entries have more fields now, so fewer fit on a page.
            reply["entries"] += lab.notebook_read(**call["arguments"], page=2)["entries"]
        assert lost(call["reply"], reply) == set(), call["tool"]
    for name, entries in stored.items():
        for old, new in zip(entries, stored_entries(name), strict=True):
            assert lost(old, new) == set()
            if "record" in old:
                assert lost(records[name, old["id"]], stored_record(name, new)) == set()


def test_the_ladder_keeps_its_results_and_goes_on(glassbox):
    def results(rung):
        lines = Path("ladder/LADDER.md").read_text("utf-8").splitlines()
        return next(line for line in lines if line.startswith(f"| {rung} |")).removeprefix(f"| {rung} |")

    released = results("first")
    assert "holds" in released
    assert glassbox("ladder", "ladder/pointer.toml", "--rung", "first", "--rung", "later").exit_code == 0
    assert results("first") == results("later") == released


def test_the_atlas_opens_and_goes_on(glassbox, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda url: True)
    published = json.loads(Path("published-atlas.json").read_bytes())["entries"]
    opened = json.loads(glassbox("atlas", "search", "--index", "published-atlas.json", "--json").stdout)["entries"]
    assert [{key: new[key] for key in old} for old, new in zip(published, opened, strict=True)] == published
    assert {entry["explains"] for entry in opened if entry["verdict"] == "verified"} == {"outputs"}
    assert Path(glassbox("atlas", "open", "--index", "published-atlas.json").stdout.strip()).is_file()

    (old,) = json.loads(Path("investigations/atlas.json").read_bytes())["entries"]
    assert glassbox("atlas", "build", "models/tiny", "--task", "bracket").exit_code == 0
    entries = json.loads(Path("investigations/atlas.json").read_bytes())["entries"]
    assert [entry["behavior"] for entry in entries] == ["bracket", "ioi"]
    assert {key: entries[1][key] for key in old} == old
