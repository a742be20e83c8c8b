"""The manual's examples run."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from huggingface_hub.errors import EntryNotFoundError
from support.oracle import Oracle
from support.saes import Sae
from support.session import Session, pairs

from glassbox.cli import app
from glassbox.core.schema import parse
from glassbox.experiments.runner import PRIMITIVES
from glassbox.tools.lab import TOOLS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("[!.]*/README.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def test_the_first_investigation(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GLASSBOX_HOME", str(tmp_path))
    exec(blocks("first-investigation.md", "python")[0], {})
    assert "The largest direct effect is head 9.9" in Path(capsys.readouterr().out.strip()).read_text("utf-8")


@pytest.mark.slow
def test_the_flow_of_a_bracket(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GLASSBOX_HOME", str(tmp_path))
    exec(blocks("flow.md", "python")[0], {})
    (movers,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("heads from cue to end")]
    assert "3.2" in movers


def test_the_capability_table_is_the_generated_one(lab):
    found = lab.backend_capabilities()
    lines = [
        f"| `{name}` | {each['about']} | {', '.join(f'`{p}`' for p in PRIMITIVES if p not in each['primitives'])} |"
        for name, each in found["backends"].items()
    ]
    assert "\n".join(lines) in (ROOT / "docs/backends.md").read_text("utf-8"), "\n".join(["Paste this:", *lines])


def test_every_task_is_listed(lab):
    page = (ROOT / "docs/datasets.md").read_text("utf-8")
    assert [task for task in lab.backend_capabilities()["tasks"] if f"`{task}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_parse(page):
    """The manual's jobs and the scorecard run those that need a real model."""
    for line in re.findall(r"^glassbox ((?:.|\n )*)", "".join(blocks(page, "sh")), re.M):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        given = command.make_context("glassbox", words).params
        if command.name == "tool":
            parse(TOOLS[given["name"]].arguments, json.loads(given["arguments"]), given["name"])


def test_the_sae_from_the_hub(gpt2, tmp_path, monkeypatch):
    """The hub is a folder here."""
    call = json.loads(blocks("features.md", "json")[0])
    Sae.random(32, k=4).save(tmp_path / call["params"]["source"])

    def download(repository, name):
        if not (path := tmp_path / repository / name).exists():
            raise EntryNotFoundError(name)
        return path

    monkeypatch.setattr("glassbox.backends.saes.hf_hub_download", download)
    monkeypatch.setattr("glassbox.backends.sae_registry.is_installed", lambda: False)
    assert gpt2.run(call["primitive"], pairs(), **call["params"], site="resid1")["summary"]["features"] == 48


def test_the_templates(gpt2):
    assert gpt2.run("tokens", json.loads(blocks("datasets.md", "json")[0]))["summary"]["corruptions"] == ["swapped"]


@pytest.mark.plots
@pytest.mark.parametrize("source", ["manual", "backend_capabilities"])
def test_every_primitives_example_runs_and_is_drawn(lab, plant, source):
    model = plant("adder")
    session, rows = Session(lab, model.folder), model.rows(32)
    listed = re.findall(r"^\| `(\w+)` \|.*\| `(\{.*\})` \|$", (ROOT / "docs/primitives.md").read_text("utf-8"), re.M)
    examples = {name: json.loads(params) for name, params in listed}
    assert set(re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/primitives.md").read_text("utf-8"), re.M)) >= set(PRIMITIVES)
    if source != "manual":
        examples = {name: each["example"] for name, each in lab.backend_capabilities()["primitives"].items()}
    for name in PRIMITIVES:
        # Those need a program that suits the rows, a second model, a file, or words.
        if name in examples and name not in ("interchange", "alignment", "compare", "sae", "family"):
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


def test_the_architecture_pages_primitive_passes_its_test(gpt2, checkpoint, monkeypatch):
    page = {}
    for block in blocks("architecture.md", "python")[-2:]:
        exec(block, page)
    monkeypatch.setitem(PRIMITIVES, page["PRIMITIVE"].name, page["PRIMITIVE"])
    page["test_scaling"](gpt2, Oracle(checkpoint("gpt2")))


@pytest.mark.slow
def test_the_architecture_pages_experiment_and_verification(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSBOX_HOME", str(tmp_path))
    page = {}
    exec("\n".join(blocks("architecture.md", "python")[:2]), page)
    assert page["lab"].notebook_read("e1")["strongest"][0]["site"] == "9.9"
    checks = page["lab"].notebook_read("v1")["checks"]
    assert (checks["agreement"]["passed"], checks["alone"]["passed"]) == (True, False)


@pytest.mark.slow
def test_the_verification_pages_example(glassbox):
    page = {}
    exec("\n".join(blocks("verification.md", "python")), page)
    first, second = page["first"], page["second"]
    assert (first["verdict"], first["checks"]["agreement"]["value"], first["circuit_passed"]) == ("partial", 1, True)
    assert (second["explains"], second["variables"]["bracket"]["share"]["value"] > 0.9) == ("variables", True)
    tried = glassbox(*shlex.split(blocks("verification.md", "sh")[0])[1:], "--json")
    assert [(row["program"], row["model"]) for row in json.loads(tried.stdout)["rows"]] == [("]", "]"), (")", ")")]


def test_the_architecture_page_names_files_and_functions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    source = ROOT / "src/glassbox"
    paths = {path for path in re.findall(r"`(\w+/[\w/.]*)`", page) if "scaling" not in path and ".json" not in path}
    assert [path for path in paths if not (source / path).exists() and not (ROOT / path).exists()] == []
    placed = re.findall(r"`(?:\w+\.)?(\w+)`\**(?: \(| \| )`(\w+/[\w/]+\.py)`", page)
    assert len(placed) > 20
    for name, path in placed:
        assert re.search(rf"(def|class) {name}\b", (source / path).read_text("utf-8")), (name, path)
