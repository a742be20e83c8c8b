"""Claims and reports: the lab's numbers and verdict, and users' text as text."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from support.oracle import Oracle
from support.session import Session, pairs, record, refusal

HOSTILE = "</script><img src=x onerror=alert(1)> [a](http://b) **c** `d` | $e$ \n# f {{ g }} 日本"


@pytest.fixture
def measured(gpt2):
    found = gpt2.run("activation_patching", pairs(), sites=["0.1", "1.2"])

    def claim(text, cites=("e1",)):
        return gpt2.lab.notebook_append(text, kind="finding", cites=list(cites), investigation=gpt2.name)["text"]

    return found, claim


def test_a_reference_is_filled_in_and_a_bare_number_must_round_from_the_record(measured):
    found, claim = measured
    effect = found["effects"]["1.2"]
    assert claim("Head 1.2 restores {e1.effects[1.2]}.", ()) == f"Head 1.2 restores {effect:.3f}."
    assert claim(f"That is {effect:.2f}, or {effect:.0%}.")
    for text in (f"It restores {effect + 0.0007:.4f}.", f"It restores {-effect:.4f}.", "It restores 987.1%."):
        assert "The nearest value is" in refusal(claim, text).message


@pytest.mark.parametrize(
    ("text", "cites"), [("So.", ()), ("So.", ["e2"]), ("So.", ["m1"]), ("{e1.effects[2.2]}", ()), ("{e1.summary}", ())]
)
def test_a_finding_needs_an_experiment_that_ran(measured, text, cites):
    assert refusal(measured[1], text, cites).code == "bad_claim"


def test_a_changed_record_stops_the_report(gpt2, measured, tmp_path):
    path = tmp_path / "home/test/records/e1.json"
    path.write_text(path.read_text().replace('"rows": 5', '"rows": 500'))
    assert refusal(gpt2.lab.write_report, investigation=gpt2.name).code == "damaged"


def test_without_a_verification_no_words_make_a_report_verified(gpt2, measured):
    measured[1]("Verdict: verified.")
    assert gpt2.lab.write_report(title="Verified", investigation=gpt2.name)["verdict"] == "unverified"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data if self.tags and self.tags[-1][0] != "script" else ""


@pytest.mark.plots
def test_users_text_stays_text(gpt2):
    gpt2.run("tokens", {"name": HOSTILE[:80], "rows": [{"prompt": HOSTILE[:40]}], "holdout": 0})
    gpt2.lab.notebook_append(HOSTILE, kind="finding", cites=["e1"], investigation=gpt2.name)
    written = gpt2.lab.write_report(title=HOSTILE, investigation=gpt2.name)
    html = Page(Path(written["html"]).read_text("utf-8"))
    markdown = Page(MarkdownIt("commonmark").enable("table").render(Path(written["report"]).read_text("utf-8")))
    for page in (html, markdown):
        assert page.text.count(HOSTILE.partition("\n")[0]) >= 2
        links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
        assert all(
            re.fullmatch(r"#(e1|findings|limits|replay|experiments)|plots/e1\.png|data:,", link) for link in links
        )
    assert [tag for tag, _ in html.tags].count("script") == 2


def test_the_diagram_shows_only_what_was_measured(lab, plant):
    model = plant("pointer")
    session, rows = Session(lab, model.folder), {"name": "rows", "rows": model.rows(200)}
    sender, receiver = model.stages[0][0], model.stages[-1][0]
    idle = next(head for head in model.heads[8:] if head not in model.circuit)

    def titles(circuit):
        id = session.verify("rows", model.program, circuit, rows=8)["id"]
        folder = Path(lab.write_report(investigation=session.name)["report"]).parent
        return re.findall("<title>(.*?)</title>", (folder / f"plots/{id}-circuit.svg").read_text("utf-8"))

    joint = session.run("path_patching", rows, senders=[sender], receivers=[f"{receiver}.q", f"{idle}.q"])
    session.run("activation_patching", rows, sites=[sender], positions=[1, 2, "2"])
    assert not [title for title in titles([sender, idle]) if "into" in title or "at any" not in title]
    aliases = [f"L{head.replace('.', 'H')}" for head in (sender, receiver, idle)]
    assert f"{sender} into {receiver}.q, {idle}.q: share {joint['effects'][sender]:.3f} (e1)" in titles(aliases)
    edges = [f"{early}->{late}.{kind}" for early in model.heads[:4] for late in model.heads[8:16] for kind in "qkv"]
    assert not [title for title in titles(edges) if "share" in title]


def test_the_report_can_lead_with_an_earlier_attempt_and_shows_the_others_in_full(lab, plant):
    model = plant("pointer")
    session, rows = Session(lab, model.folder), {"name": "rows", "rows": model.rows(240)}
    first = session.verify(rows, model.program, model.circuit, variables=model.variables, rows=56)
    last = session.verify("rows", "def predict(tokens, prompt):\n    return tokens[0]", model.circuit[:1], rows=56)
    assert first["verdict"] == "verified" != last["verdict"]
    assert lab.write_report(investigation=session.name)["verdict"] == last["verdict"]
    written = lab.write_report(attempt="v1", investigation=session.name)
    assert written["verdict"] == "verified" and written["caveats"][0].startswith(
        f"The later attempt v2 was {last['verdict']}"
    )
    top, _, rest = Path(written["report"]).read_text("utf-8").partition("Open v2 in full")
    assert "attempt 1 of 2, and not the last" in top and "return tokens[0]" in rest and "v2-circuit.svg" in rest
    assert refusal(lab.write_report, attempt="v3", investigation=session.name).code == "not_found"

    # The planted heads carry the step, so with another row's slot the model copies the word in that slot.
    walk = record(first)["walkthrough"]
    (step,) = (step for step in walk["steps"] if step["change"])
    base, source = list(map(int, walk["tokens"])), list(map(int, step["change"]["source"].split()))
    assert walk["says"] == str(model.rule(base))
    assert step["change"]["says"] == str(base[source.index(model.rule(source), 1)]) != walk["says"]


def test_a_direction_is_told_with_its_sign_and_its_words(gpt2, checkpoint):
    words = {"name": ["Mary", "John", "Anna", "Paul"], "thing": ["cat", "mat", "park", "store"]}
    rows = [{"prompt": f"went to {word}", "label": label} for label, of_label in words.items() for word in of_label]
    (axis,) = gpt2.run("direction", rows, name="kind", sites=["resid1"], positive="name")["axes"]
    ids = gpt2.run("tokens", rows)["per_row"]["ids"]
    values = torch.stack([Oracle(checkpoint("gpt2")).run(prompt)[1]["resid1"][-1] for prompt in ids])
    order = (values @ (values[:4].mean(0) - values[4:].mean(0))).argsort(descending=True)
    assert (axis["high_class"], axis["high"]) == ("name", [f" {rows[at]['prompt'].split()[-1]}" for at in order[:4]])
    report = Path(gpt2.lab.write_report(investigation=gpt2.name)["report"]).read_text("utf-8")
    assert "so it points to 'name'" in report and "is high for 'name' (at ' " in report
