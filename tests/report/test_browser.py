"""The report and the atlas in Chromium, with the network off; and a result in Jupyter."""

import json
import shutil
from pathlib import Path

import pytest
from support.session import Session

from glassbox import Lab

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
HOSTILE = "</script><img src=x onerror=alert(1)>"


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


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    shutil.unpack_archive(ROOT / "benchmarks/runs/ioi.builtin.records.zip", home / "ioi")
    return Path(Lab(home).write_report(investigation="ioi")["html"])


def record(report, id):
    return json.loads((report.parent / f"records/{id}.json").read_bytes())


def test_links_tooltips_and_attention(visit, report):
    page = visit(report)
    targets = page.eval_on_selector_all("a", "links => links.map(link => link.getAttribute('href'))")
    assert [target for target in set(targets) if page.locator(f'[id="{target[1:]}"]').count() != 1] == []
    assert page.locator(".plot svg").count() == page.locator(".plot").count() > 20
    page.locator("pre a[href^='#step']").first.click()
    assert page.locator(":target").inner_text() in record(report, "v1")["variables"]

    heat = page.locator(".plot").nth(1)
    effects = record(report, heat.get_attribute("data-id"))["effects"]
    heat.locator(".mark-rect path[aria-label*='layer: 9;'][aria-label*='head: 9;']").first.hover()
    assert f"{effects['9.9']:.3f}".rstrip("0") in page.locator("#vg-tooltip-element.visible").inner_text()

    attention = page.locator(".attention").first
    head, pattern = list(record(report, attention.get_attribute("data-id"))["patterns"]["heads"].items())[3]
    attention.locator("select").select_option(head)
    attention.locator("button").nth(9).hover()
    shown = [float(text) for text in attention.locator("small").all_inner_texts() if text]
    assert shown == pytest.approx(pattern[9][:10], abs=0.0051)


def test_the_diagram_is_laid_out_by_layer_and_position(visit, report):
    page = visit(report)

    def at(text):
        box = page.locator(".circuit").get_by_text(text, exact=True).bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    columns = {name: at(name)[0] for name in ("S1+1", "S2", "end")}
    for head, position in {"4.11": "S1+1", "5.5": "S2", "3.0": "S2", "8.6": "end", "9.9": "end"}.items():
        x, y = at(head)
        assert min(columns, key=lambda name, x=x: abs(columns[name] - x)) == position
        assert y == pytest.approx(at(f"layer {head.partition('.')[0]}")[1], abs=2)


def test_dark_print_and_a_phone(visit, report):
    page = visit(report, color_scheme="dark", viewport={"width": 375, "height": 700})

    def lightness(selector, style):
        return page.eval_on_selector(selector, f"each => +getComputedStyle(each).{style}.match(/\\d+/)[0]")

    assert page.evaluate("document.documentElement.scrollWidth") == 375
    inks = ".plot .role-axis text", ".circuit text"
    assert lightness("body", "backgroundColor") < 64 < 192 < min(lightness(each, "fill") for each in inks)
    page.emulate_media(media="print")
    assert lightness("body", "backgroundColor") > 192 > 64 > max(lightness(each, "fill") for each in inks)


def test_users_text_stays_text_in_the_live_page(visit, lab, checkpoint):
    session = Session(lab, checkpoint("gpt2"), question=HOSTILE)
    for primitive in ("tokens", "attention"):
        session.run(primitive, [{"prompt": HOSTILE}])
    page = visit(lab.write_report(investigation=session.name)["html"])
    assert (page.title(), page.locator("img").count()) == (HOSTILE, 0)
    assert "".join(page.eval_on_selector_all(".attention button", "all => all.map(x => x.firstChild.data)")) == HOSTILE


def test_the_atlas(visit, glassbox, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda address: None)
    stored = json.loads((ROOT / "atlas/atlas.json").read_bytes())
    stored["entries"][0]["about"] = HOSTILE
    Path("atlas.json").write_text(json.dumps(stored))
    page = visit(
        glassbox("atlas", "open", "--index", "atlas.json").stdout.strip(), viewport={"width": 375, "height": 700}
    )
    assert page.locator("summary").count() == len(stored["entries"])
    assert (page.evaluate("document.documentElement.scrollWidth"), HOSTILE in page.text_content("#models")) == (
        375,
        True,
    )
    page.locator("button[title^='9.9:']").click()
    users = [entry["behavior"] for entry in stored["entries"] if {"9.9", "9.9@end"} & set(entry["circuit"])]
    assert page.locator("summary strong").all_inner_texts() == users != []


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
