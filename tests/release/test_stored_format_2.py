"""Investigations that the release 11fdaf5 stored still open, report and continue. `pin.py` made them."""

import json
import zipfile
from pathlib import Path

import pytest
from release.test_stored import stored_entries, stored_record
from support.session import close, record, refusal

from glassbox import Lab

VERDICTS = {"lookup": "verified", "grown": "partial", "graph": "unverified", "arrays": "unverified"}


@pytest.fixture(autouse=True)
def working_folder(glassbox):
    with zipfile.ZipFile(Path(__file__).with_name("11fdaf5.zip")) as archive:
        archive.extractall()


def stored(name, id):
    return stored_record(name, next(entry for entry in stored_entries(name) if entry["id"] == id))


@pytest.mark.parametrize(("name", "verdict"), VERDICTS.items())
def test_it_opens_and_reports(name, verdict):
    lab = Lab()
    assert lab.notebook_read(investigation=name)["problems"] == []
    reply = lab.write_report(investigation=name)
    assert reply["verdict"] == verdict
    page = Path(reply["html"]).read_text("utf-8")
    for entry in stored_entries(name):
        if entry["kind"] in ("experiment", "verification"):
            rows = lab.notebook_read(entry["id"], "per_row.row", investigation=name)["value"]
            assert rows == stored_record(name, entry)["per_row"]["row"][: len(rows)]
            assert f'id="{entry["id"]}"' in page


@pytest.mark.parametrize("name", ["lookup", "arrays", "chats", pytest.param("grown", marks=pytest.mark.slow)])
def test_it_replays(glassbox, name):
    outcome = json.loads(glassbox("replay", name, "--json").stdout)
    assert len(outcome["older_method"]) == outcome["replayed"] >= 1 and outcome["problems"] == []
    # The tests of a program draw other prompts and controls, a family slides a whole run, and pruning keeps more.
    moved = ("counterexamples", "interchange", "family", "pruning")
    for id in outcome["differing"]:
        assert id.startswith("v") or stored(name, id)["primitive"] in moved, id
        assert not any(difference.startswith("verdict") for difference in outcome["differing"][id])


def test_a_subspace_and_its_lookup_continue():
    lab = Lab()
    again = lab.run_experiment("activation_patching", "rows", {"sites": ["resid0:slot@1"]}, investigation="lookup")
    close(record(again)["effects"], stored("lookup", "e3")["effects"])
    second = record(lab.verify_hypothesis(repeat="v1", investigation="lookup"))
    assert (second["verdict"], second["mechanism"]) == ("verified", "confirmed")
    assert not set(second["per_row"]["row"]) & set(stored("lookup", "v1")["per_row"]["row"])
    assert all(attempts == ["v1"] for attempts in second["pooled_with"].values())  # The earlier attempt still counts.


def test_a_records_arrays_are_read_and_it_continues():
    lab, name = Lab(), "0.1@end"
    assert stored("arrays", "e1")["format"] == 2 and stored("arrays", "e1")["per_row"]["change"] is None
    old = lab.notebook_read("e1", f"per_row.change[{name}]", investigation="arrays")["value"]
    new = record(lab.run_experiment("activation_patching", "rows", {"sites": [name]}, investigation="arrays"))
    assert any(old)
    close(new["per_row"]["change"][name][: len(old)], old, 1e-3)


def test_an_investigation_of_one_prompt_continues(glassbox):
    before = Path("investigations/graph/notebook.jsonl").read_bytes()
    prompt = "--prompt", "When Mary went to the", "--answer", " park"
    outcome = json.loads(glassbox("investigate", "models/llama", *prompt, "--name", "graph", "--json").stdout)
    assert outcome["caveats"] == ["The attribution graph holds for its prompt alone."]
    assert Path("investigations/graph/notebook.jsonl").read_bytes().startswith(before)


@pytest.mark.slow
def test_a_grown_family_continues():
    old = stored("grown", "e5")
    new = record(Lab().run_experiment("baseline", old["dataset"], old["params"], investigation="grown"))
    close(new["per_row"]["clean"], old["per_row"]["clean"], 1e-3)
    assert Lab().run_experiment("tokens", "family", investigation="grown")["summary"]["working"] > 50


def test_a_graph_and_its_trace_replay(glassbox):
    """Its `family` experiment wrote new chats with that day's date, so that one cannot be repeated."""
    outcome = json.loads(glassbox("replay", "graph", "--json").stdout)
    assert (outcome["replayed"], list(outcome["differing"])) == (5, ["e3"])


def test_a_config_that_was_edited_since_is_noticed_by_the_stored_results():
    path = Path("models/llama/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "relu"}))
    assert "other results in e1" in refusal(Lab().run_experiment, "baseline", "rows", investigation="chats").message


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_settings_that_were_assumed_continue_only_if_they_were_right(activation):
    assert "config.json" in refusal(Lab().run_experiment, "baseline", "rows", investigation="assumed").message
    config = {"n_layers": 2, "normalization_type": None, "act_fn": activation}
    Path("models/bare/config.json").write_text(json.dumps(config))
    if activation == "relu":
        found = record(Lab().run_experiment("baseline", "rows", investigation="assumed"))
        close(found["per_row"]["clean"], stored("assumed", "e1")["per_row"]["clean"])
    else:
        assert "other results in e1" in refusal(Lab().load_model, "models/bare", investigation="assumed").message
        assert "assumed to have" in Lab().write_report(investigation="assumed")["provenance"]


def test_chats_that_were_stored_with_another_date_are_still_seen():
    dataset = {"name": "again", "path": "chats.json", "prefill": "to", "space": True, "holdout": 1}
    program = "def predict(tokens, prompt):\n    return ' Mary'"
    attempt = record(Lab().verify_hypothesis(dataset, program, ["0.1"], investigation="chats"))
    assert sorted(attempt["per_row"]["row"] + stored("chats", "e1")["per_row"]["row"]) == list(range(64))
