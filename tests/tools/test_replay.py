"""`glassbox replay` runs what was recorded again."""

import hashlib
import json

import pytest
from support.session import Session
from typer.testing import CliRunner

from glassbox.cli import app


@pytest.fixture
def folder(lab, plant, tmp_path):
    model = plant("pointer")
    session, rows = Session(lab, model.folder), {"name": "rows", "rows": model.rows(260)}
    session.run("activation_patching", rows, sites="heads", rows=20)
    session.run("direction", rows, name="d", sites=["resid2"])
    session.run("steering", rows, direction="d", sites=["resid2"], generate=2)
    session.verify(rows, model.program, model.circuit, variables={"slot": model.stages[1]})
    session.verify(rows, model.program, model.circuit, variables=model.variables)
    return tmp_path / "home" / "test"


def replay(folder):
    result = CliRunner().invoke(app, ["replay", str(folder), "--json"])
    return result.exit_code, json.loads(result.stdout)


def test_an_honest_investigation_replays_and_is_left_as_it_was(folder):
    before = (folder / "notebook.jsonl").read_bytes()
    assert replay(folder) == (0, {"investigation": "test", "replayed": 5, "differing": {}, "problems": []})
    assert (folder / "notebook.jsonl").read_bytes() == before


def test_a_forged_number_shows_even_if_every_hash_was_forged_with_it(folder):
    forged = json.loads((path := folder / "records" / "e1.json").read_text())
    forged["effects"]["0.0"] += 0.5
    path.write_text(json.dumps(forged))
    assert "was changed" in replay(folder)[1]["differing"]["e1"][0]

    lines, previous = [], None
    for entry in map(json.loads, (folder / "notebook.jsonl").read_text().splitlines()):
        del entry["hash"]
        entry["previous"] = previous
        if entry["id"] == "e1":
            entry["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
        previous = hashlib.sha256(json.dumps(entry, sort_keys=True).encode()).hexdigest()
        lines.append(json.dumps(entry | {"hash": previous}) + "\n")
    (folder / "notebook.jsonl").write_text("".join(lines))
    status, outcome = replay(folder)
    assert (status, outcome["problems"], list(outcome["differing"])) == (1, [], ["e1"])
    assert outcome["differing"]["e1"][0].startswith("effects[0.0] was")
