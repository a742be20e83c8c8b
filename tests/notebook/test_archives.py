"""An archive stands for its investigation's folder, and the runs that this repository keeps are whole."""

import json
import runpy
import shutil
import zipfile
from pathlib import Path

import pytest
from support.session import Session, pairs, refusal

from glassbox import Lab
from glassbox.notebook.investigation import Investigation

ROOT = Path(__file__).parents[2]
KEPT = sorted(path for pattern in ("[!.]*/*.records.zip", "[!.]*/runs/*.records.zip") for path in ROOT.glob(pattern))
keep = runpy.run_path(str(ROOT / "benchmarks/archive.py"))["keep"]


@pytest.fixture
def archive(glassbox, checkpoint, tmp_path):
    session = Session(Lab(tmp_path / "live"), checkpoint("gpt2"))
    session.run("direction", pairs((7,) * 8), name="contrast", sites="resid1")
    session.run("steering", pairs(), direction="contrast", sites=["resid1"])
    keep(tmp_path / "live/test", tmp_path / "investigations/kept", with_report=False)
    shutil.rmtree(tmp_path / "live")
    return tmp_path / "investigations/kept.records.zip"


def test_it_is_listed_shown_and_replayed_in_place(glassbox, archive):
    assert json.loads(glassbox("list", "--json").stdout)["investigations"][0]["verdict"] == "unverified"
    assert glassbox("show", "kept").exit_code == 0
    for name in ("kept", "investigations/kept", str(archive)):
        assert "2 experiments and attempts were run again, and 0 differ" in glassbox("replay", name).stdout
    assert not (archive.parent / "kept/notebook.jsonl").exists()


def test_going_on_unpacks_it_and_leaves_the_archive_as_it_was(archive):
    before, lab = archive.read_bytes(), Lab()
    reply = lab.run_experiment(
        "steering", "rows1", {"direction": "contrast", "sites": ["resid1"]}, investigation="kept"
    )
    assert (reply["id"], archive.read_bytes()) == ("e3", before)
    archive.unlink()
    assert lab.notebook_read(investigation="kept")["problems"] == []
    assert (
        lab.notebook_read("e2", investigation="kept")["summary"]
        == lab.notebook_read("e3", investigation="kept")["summary"]
    )


def test_nothing_but_its_state_is_unpacked(archive, tmp_path):
    with zipfile.ZipFile(archive, "a") as opened:
        for name in ("../outside.json", "records/../../outside.json", "report.html"):
            opened.writestr(name, "{}")
    Lab().notebook_append("more", investigation="kept")
    assert not [*tmp_path.rglob("outside.json"), *tmp_path.rglob("report.html")]


def test_a_cut_archive_is_named_and_not_written_over(archive):
    archive.write_bytes(archive.read_bytes()[:-100])
    error = refusal(Lab().notebook_append, "more", investigation="kept")
    assert (error.code, archive.name in error.message) == ("damaged", True)
    assert not (archive.parent / "kept/notebook.jsonl").exists()


def opened(archive):
    return Investigation(archive.parent, archive.name.removesuffix(".records.zip"))


@pytest.mark.parametrize("archive", KEPT, ids=lambda path: path.name)
def test_a_kept_runs_typed_records_dump_to_what_was_stored(archive):
    investigation = opened(archive)
    assert investigation.notebook().problems == []
    assert investigation.results()
    for entry in investigation.results():
        stored, dumped = investigation.stored_json(entry), investigation.record(entry).dump()
        assert lost(stored, dumped) == []


def lost(stored, dumped, path=""):
    """The paths of the stored values that the dump lacks or changes. It may add the defaults of later fields."""
    if isinstance(stored, dict) and isinstance(dumped, dict):
        return [found for key in stored for found in lost(stored[key], dumped.get(key, ...), f"{path}.{key}")]
    if stored != dumped and isinstance(stored, list) and isinstance(dumped, list) and len(stored) == len(dumped):
        return [found for pair in zip(stored, dumped, strict=True) for found in lost(*pair, f"{path}[]")]
    return [] if stored == dumped else [path]


def test_the_atlas_is_that_of_its_kept_runs():
    entries = json.loads((ROOT / "atlas/atlas.json").read_bytes())["entries"]
    assert len(entries) == len([path for path in KEPT if path.parent == ROOT / "atlas/runs"]) > 0
    for entry in entries:
        investigation = Investigation(ROOT / "atlas/runs", entry["investigation"])
        assert investigation.model().fingerprint == entry["fingerprint"]
        last = [result for result in investigation.results() if result.kind == "verification"][-1:]
        found = [(attempt.verdict, investigation.record(attempt).circuit) for attempt in last] or [("failed", [])]
        assert found == [(entry["verdict"], entry["circuit"])]
