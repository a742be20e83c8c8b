"""The manual's examples run."""

import json
import re
from pathlib import Path

import pytest
from support.bench import Session

from glassbox.lab.primitives import PRIMITIVES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "open_cases" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def test_the_first_investigation(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GLASSBOX_HOME", str(tmp_path))
    exec(blocks("first-investigation.md", "python")[0], {})
    assert "The largest direct effect is head 9.9" in Path(capsys.readouterr().out.strip()).read_text("utf-8")


def test_the_templates(gpt2):
    assert gpt2.run("tokens", json.loads(blocks("datasets.md", "json")[0]))["summary"]["corruptions"] == ["swapped"]


@pytest.mark.plots
@pytest.mark.parametrize("source", ["manual", "backend_capabilities"])
def test_every_primitives_example_runs_and_is_drawn(lab, plant, source):
    model = plant("adder")
    session, rows = Session(lab, model.folder), model.rows(32)
    listed = re.findall(r"^\| `(\w+)` \|.*\| `(\{.*\})` \|$", (ROOT / "docs/primitives.md").read_text("utf-8"), re.M)
    examples = {name: json.loads(params) for name, params in listed}
    if source != "manual":
        examples = {name: each["example"] for name, each in lab.backend_capabilities()["primitives"].items()}
    for name in PRIMITIVES:
        if name not in ("interchange", "compare", "sae"):  # Those need a program, a second model, or a file.
            reply = lab.run_experiment(name, session.dataset(rows), examples[name], investigation=session.name)
            assert Path(reply["plot"]).read_bytes().startswith(b"\x89PNG")
            assert len(json.dumps(reply)) < 6000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
