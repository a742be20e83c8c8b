"""The report and the atlas in Chromium, with the network off; and a result in Jupyter.

GLASSBOX_TEST_SCREENSHOTS names a folder for a picture of each report's first screen.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.session import Session

from glassbox import Lab

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
HOSTILE = "</script><img src=x onerror=alert(1)>"
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "color_scheme": "dark"}
ARCHIVES = {
    "verified": "demos/runs/prompt-names",
    "graph": "demos/runs/prompt-tower",
    "partial": "atlas/runs/EleutherAI-pythia-70m-capital",
    "failed": "atlas/runs/gpt2-addition",
    "subspace": "atlas/runs/gpt2-pronoun",
    "full": "atlas/runs/gpt2-ioi",
}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a file. Any message in the console, error or request fails the test."""
    heard, contexts = [], []

    def opened(path, **settings):
        contexts.append(browser.new_context(offline=True, **settings))
        page = contexts[-1].new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, heard.append)
        page.on("request", lambda request: request.is_navigation_request() or heard.append(request.url))
        page.goto(Path(path).resolve().as_uri())
        if Path(path).name == "report.html":
            page.wait_for_selector("body[data-drawn]")
        return page

    yield opened
    for context in contexts:
        context.close()
    assert heard == []


@pytest.fixture
def report(tmp_path):
    def written(kind):
        shutil.unpack_archive(ROOT / f"{ARCHIVES[kind]}.records.zip", tmp_path / kind)
        return Path(Lab(tmp_path).write_report(investigation=kind)["html"])

    return written


def record(report, id):
    return json.loads((report.parent / f"records/{id}.json").read_bytes())


def marks(page):
    return {line.split("\n")[0] for line in page.locator(".trust").first.locator(".mark").all_inner_texts()}


@pytest.mark.parametrize(
    ("kind", "verdict", "shown", "words"),
    [
        ("verified", "verified", {"shown", "not tested"}, "Find the earlier copy of the last capitalised word"),
        ("partial", "partial", {"shown", "failed", "not tested"}, "The model"),
        ("failed", "failed", set(), "The model does not do the task"),
        ("subspace", "verified", {"shown", "not shown", "not tested"}, "subspace"),
        ("graph", "unverified", {"estimate", "in part", "shown", "not tested"}, "this prompt alone"),
    ],
)
def test_the_first_screen(visit, report, kind, verdict, shown, words):
    path = report(kind)
    for size, settings in {"desktop": DESKTOP, "phone": PHONE}.items():
        page, screen = visit(path, **settings), settings["viewport"]
        if folder := os.environ.get("GLASSBOX_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{kind}-{size}.png")
        assert page.evaluate("document.documentElement.scrollWidth") == screen["width"]
        visible = page.eval_on_selector_all(
            "body > *:not(script)",
            "all => all.filter(x => x.getBoundingClientRect().bottom <= innerHeight).map(x => x.innerText)",
        )
        assert f"Verdict: {verdict}." in " ".join(visible) and words in " ".join(visible)
        for part in page.locator(".example, .lead, .trust").all()[: 3 if shown else 1]:
            box = part.bounding_box()
            assert box["y"] + box["height"] <= screen["height"]
        assert "The model" in page.locator(".example").first.inner_text()
        assert marks(page) == shown

        targets = page.eval_on_selector_all("a", "links => links.map(link => link.getAttribute('href'))")
        ids = page.eval_on_selector_all("[id]", "all => all.map(each => `#${each.id}`)")
        assert [target for target in set(targets) if ids.count(target) != 1] == []
        assert page.locator(".plot svg").count() == page.locator(".plot").count() > 0
        smallest = "all => Math.min(...all.map(x => x.getBoundingClientRect().height).filter(Boolean))"
        assert page.eval_on_selector_all(".plot .role-axis-label text, .circuit text", smallest) >= 5


def test_the_example_is_walked_through_the_program(visit, report):
    path = report("verified")
    page, (step,) = visit(path), record(path, "v1")["walkthrough"]["steps"]
    value, token = page.locator(".walk td > span.confirmed"), page.locator(".walk tfoot th").last
    assert (value.inner_text(), token.inner_text().split()[0]) == (step["value"], "to")
    centres = [box["x"] + box["width"] / 2 for box in (value.bounding_box(), token.bounding_box())]
    assert centres[0] == pytest.approx(centres[1], abs=2)
    assert f"The model says {step['change']['says']!r}" in page.locator(".walk + ul").inner_text()


@pytest.mark.parametrize("settings", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_step_its_sites_and_its_evidence_light_up_together(visit, report, settings):
    path = report("full")
    page = visit(path, **settings)
    page.locator("pre a[href^='#step']", has_text="S1_position").first.click()
    card = page.locator(".card.lit:visible")
    assert card.locator(".chip").evaluate_all("all => all.map(x => x.dataset.site)") == ["7.3", "7.9", "8.6", "8.10"]
    cited = [text.split(": ") for text in page.locator("h3.lit").all_inner_texts()]
    tests = [record(path, id)["params"] for id, primitive in cited if primitive == "interchange"]
    assert [params["step"] for params in tests] == ["S1_position"]
    assert "S1_position" in page.locator(".trust .lit").inner_text()

    page.locator("td a[href='#circuit'].lit, td .lit a[href='#circuit']").first.click()
    assert 0 < card.bounding_box()["y"] < settings["viewport"]["height"]
    boxes = page.locator(".card:visible > rect").evaluate_all("all => all.map(x => x.getBoundingClientRect().toJSON())")
    assert all(box["left"] >= 0 and box["right"] <= settings["viewport"]["width"] for box in boxes)
    crossings = """wires => wires.filter(wire => {
        const cards = [...wire.ownerSVGElement.querySelectorAll('.card > rect')].map(card => card.getBBox());
        const points = [...Array(100).keys()].map(at => wire.getPointAtLength(wire.getTotalLength() * at / 100));
        const hides = (c, {x, y}) => x > c.x + 1 && x < c.x + c.width - 1 && y > c.y && y < c.y + c.height;
        return points.some(point => cards.some(card => hides(card, point)));
    }).length"""
    wires = page.locator(".circuit:visible .wire")
    assert (wires.count() > 3, wires.evaluate_all(crossings)) == (True, 0)
    opposing = page.locator(".circuit:visible .chip.opposes").evaluate_all("all => all.map(x => x.dataset.site)")
    assert {"10.7", "11.10"} <= set(opposing) and "9.6" not in opposing


def test_heat_maps_and_attention(visit, report):
    path = report("full")
    page = visit(path, **PHONE)
    heat = page.locator(".plot:has(.mark-rect path[aria-label*='layer: 9;'])").first
    found = record(path, heat.get_attribute("data-id"))
    name = next(name for name in found["effects"] if name.partition("@")[0] == "8.6")
    heat.locator(".mark-rect path[aria-label*='layer: 8;'][aria-label*='head: 6;']").first.tap()
    low, high = found["effect_intervals"][name]
    assert f"95% interval: [{low:.3f}, {high:.3f}]" in heat.locator("xpath=../../output").inner_text()

    def lightness(selector, style):
        return page.eval_on_selector(selector, f"each => +getComputedStyle(each).{style}.match(/\\d+/)[0]")

    inks = ".plot .role-axis text", ".circuit text"
    assert lightness("body", "backgroundColor") < 64 < 192 < min(lightness(each, "fill") for each in inks)
    assert heat.locator(".mark-rect path[fill^='rgba']").count() > 100
    page.emulate_media(media="print")
    assert lightness("body", "backgroundColor") > 192 > 64 > max(lightness(each, "fill") for each in inks)

    path = report("verified")
    attention = visit(path).locator(".attention").first
    patterns = record(path, attention.get_attribute("data-id"))["patterns"]
    heads = attention.locator("option").all_inner_texts()
    assert len(heads) > 30
    assert heads == sorted(patterns["heads"], key=lambda head: ([*map(int, head.split("@")[0].split("."))], head))
    attention.locator("select").select_option("3.0")
    attention.locator("button").nth(9).click()
    attention.locator("button").nth(4).hover()
    shown = [float(text) for text in attention.locator("small").all_inner_texts() if text]
    assert shown == pytest.approx(patterns["heads"]["3.0"][9][:10], abs=0.0051)


@pytest.mark.parametrize("settings", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_graph_can_be_explored(visit, report, settings):
    path = report("graph")
    figure = visit(path, **settings).locator(".graph")
    graph = record(path, figure.get_attribute("data-id"))["graph"]
    assert figure.locator("td button").count() == len(graph["groups"])
    link = graph["group_edges"][0]
    sender, receiver = (graph["groups"][link[end]] for end in ("sender", "receiver"))
    figure.get_by_title(receiver["name"], exact=True).click()
    figure.locator("section").get_by_role("button", name=sender["name"], exact=True).first.click()
    assert figure.locator("h3").inner_text() == sender["name"]
    assert f"{abs(sender['test']['lost']):.2f}" in figure.locator("section").inner_text()
    assert (figure.locator("mark").count(), figure.locator("line").count() > 0) == (3, True)


def test_users_text_stays_text_in_the_live_page(visit, lab, checkpoint):
    session = Session(lab, checkpoint("gpt2"), question=HOSTILE)
    for primitive in ("tokens", "attention", "logit_lens", "attribution_graph"):
        session.run(primitive, {"prompt": HOSTILE})
    page = visit(lab.write_report(investigation=session.name)["html"])
    assert (page.title(), page.locator("img").count(), page.inner_text(".example .tokens")) == (HOSTILE, 0, HOSTILE)
    assert "".join(page.eval_on_selector_all(".attention button", "all => all.map(x => x.firstChild.data)")) == HOSTILE


def test_the_atlas(visit, glassbox, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda address: None)
    stored = json.loads((ROOT / "atlas/atlas.json").read_bytes())
    stored["entries"][0]["about"] = HOSTILE
    Path("atlas.json").write_text(json.dumps(stored))
    Path("runs").mkdir()
    shutil.copy(ROOT / "atlas/runs/gpt2-ioi.records.zip", "runs")
    page = visit(glassbox("atlas", "open", "--index", "atlas.json").stdout.strip(), **PHONE)
    assert page.locator("summary").count() == len(stored["entries"])
    assert (page.evaluate("document.documentElement.scrollWidth"), HOSTILE in page.text_content("#models")) == (
        390,
        True,
    )

    page.locator("section", has_text="gpt2").locator("button[title^='9.9:']").click()
    users = [entry["behavior"] for entry in stored["entries"] if {"9.9", "9.9@end"} & set(entry["circuit"])]
    assert page.locator("summary strong").all_inner_texts() == users != []
    page.fill("[name=site]", "9.9.q")
    assert (page.locator("summary strong").all_inner_texts(), page.url.partition("#")[2]) == (users, "site=9.9.q")
    ioi = next(entry for entry in stored["entries"] if entry["investigation"] == "gpt2-ioi")
    assert f"{ioi['checks']['alone']['value']:.3f}" in page.locator("details:has(a)").text_content()
    page.get_by_role("link", name="The report").click()
    assert "Verdict: verified." in page.inner_text(".verdict")
    page.wait_for_selector("body[data-drawn]")
    page.go_back()
    assert (page.input_value("[name=site]"), page.locator("summary strong").all_inner_texts()) == ("9.9.q", users)


def test_jupyter(plant, tmp_path):
    import nbclient
    import nbformat

    model = plant("pointer")
    dataset = {"name": "rows", "rows": model.rows(8), "holdout": 0}
    sources = [
        f"from glassbox import Lab; lab = Lab('home'); lab.load_model({str(model.folder)!r})",
        f"(result := lab.run_experiment('activation_patching', {dataset}))",
        "result.to_frame().set_index('name')['value'].to_dict()",
        "result.to_frame('row')",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=120)
    _, result, effects, rows = (cell.outputs[-1].data for cell in notebook.cells)
    assert "image/png" in result
    assert (
        eval(effects["text/plain"]) == json.loads((tmp_path / "home/default/records/e1.json").read_bytes())["effects"]
    )
    assert rows["text/html"].count("<tr>") == 8
