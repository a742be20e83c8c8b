"""Investigations from one prompt or a handful."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from support.session import Session, pairs

from glassbox.notebook.investigation import Investigation
from glassbox.scientist.builtin import run
from glassbox.scientist.client import LabClient
from glassbox.scientist.one_prompt import covers
from glassbox.scientist.request import Request
from glassbox.scientist.study import Hypothesis
from glassbox.tools.side_by_side import side_by_side

NAMES = "When Mary and John went to the store, John gave a drink to"


def test_without_a_family_the_result_is_the_graph_of_that_prompt(glassbox, checkpoint):
    arguments = "investigate", str(checkpoint("llama")), "--prompt", "When Mary went to the", "--json"
    outcome = json.loads(glassbox(*arguments, "--answer", " park").stdout)
    assert (outcome["verdict"], outcome["caveats"]) == (
        "unverified",
        ["The attribution graph holds for its prompt alone."],
    )
    report = Path(outcome["report"]).read_text("utf-8")
    assert "user: When Mary went to the" in report and "and gives ' park'" in report and "Causal trace" in report

    # The graph and the trace of an answer of several tokens are of the same token.
    longer = json.loads(glassbox(*arguments, "--answer", " Paul and").stdout)
    assert "Noise on" in Path(longer["report"]).read_text("utf-8").partition("\n## ")[0]

    plain = json.loads(glassbox(*arguments, "--no-chat").stdout)
    assert plain["investigation"] != outcome["investigation"]
    assert "user:" not in Path(plain["report"]).read_text("utf-8")


def test_the_first_screen_joins_only_records_of_one_row_and_names_a_rival(gpt2):
    rows = [{"prompt": text, "answer": " Mary", "wrong": " John"} for text in ("the cat sat on the", "Tom went to the")]
    gpt2.run("causal_tracing", rows, rows=1, subject=[1, 1], samples=1, kinds=["resid"])
    traced = gpt2.run("tokens", rows, rows=1)["per_row"]["row"][0]
    screens = []
    for row in (traced, 1 - traced):
        gpt2.run("attribution_graph", rows, row=row, metric="logit_diff", nodes=8)
        report = Path(gpt2.lab.write_report(investigation=gpt2.name)["report"]).read_text("utf-8")
        screens.append(report.partition("\n## ")[0])
    assert ["Noise on" in screen for screen in screens] == [True, False]
    assert all("The logit of ' Mary' less that of ' John'" in screen for screen in screens)


def test_a_program_covers_the_users_prompt_only_if_it_gives_the_models_token(gpt2):
    said = gpt2.run("baseline", [{"prompt": NAMES, "answer": " Mary"}])["per_row"]["top"][0]
    client = LabClient(gpt2.lab, gpt2.name, gpt2.dataset(pairs()), say=print)
    for output, is_covered in ((said, True), (" park" if said != " park" else " cat", False)):
        hypothesis = Hypothesis(client, f"def predict(tokens, prompt):\n    return {output!r}", [], [], {})
        assert covers(hypothesis, {"prompt": NAMES, "answer": said}) == is_covered


def test_the_users_prompt_is_checked_when_only_the_budget_for_verifying_is_left(lab, checkpoint):
    session = Session(lab, checkpoint("gpt2"), budget=2)
    said = session.run("baseline", [{"prompt": NAMES, "answer": " Mary"}])["per_row"]["top"][0]
    client = LabClient(lab, session.name, session.dataset(pairs()), say=print)
    hypothesis = Hypothesis(client, f"def predict(tokens, prompt):\n    return {said!r}", [], [], {})
    assert covers(hypothesis, {"prompt": NAMES, "answer": said})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["Why does it rhyme?"], "--prompt .* --scientist claude"),
        (["--prompt", " "], "empty"),
        (["--prompt", "a b", "--task", "ioi"], "no dataset"),
        (["--task", "ioi", "--answer", "a"], "Add --prompt"),
    ],
)
def test_what_is_missing_is_named_before_a_model_is_loaded(glassbox, arguments, words):
    result = glassbox("investigate", "no/such-model", *arguments)
    assert result.exit_code == 1 and re.search(words, result.output)


@pytest.mark.slow
def test_a_familys_rows_have_the_models_own_answers_in_both_orders(lab):
    session = Session(lab, "openai-community/gpt2")
    reply = lab.run_experiment("family", NAMES, {"count": 100}, investigation=session.name)
    rows = [json.loads(line) for line in Path(reply["files"][0]).read_text("utf-8").splitlines()]
    assert len({row["prompt"] for row in rows}) == 100 and rows[0]["prompt"] == NAMES
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    for row in rows[::10]:
        with torch.no_grad():
            top = model(**tokenizer(row["prompt"], return_tensors="pt")).logits[0, -1].softmax(-1).max(-1)
        assert (tokenizer.decode(top.indices), top.values > 0.2) == (row["answer"], True)
        assert row["wrong"] in row["prompt"] and row["answer"] not in row["corrupt"].replace(row["answer"] + "a", "")
    assert 25 < sum(row["prompt"].split()[1] == row["answer"].strip() for row in rows) < 75
    assert session.run("tokens", "family")["summary"]["sealed"] == 50


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("prompt", "core"),
    [(NAMES, {"7.3", "7.9", "8.6", "8.10", "9.6", "9.9", "10.0"}), ("1, 2, 3, 4,", {"4.4", "7.11", "9.1", "mlp9"})],
)
def test_gpt2s_circuit_passes_and_has_the_published_core(lab, prompt, core):
    report = run(lab, Request("openai-community/gpt2", prompt=prompt)).report
    checks = json.loads((Path(report.report).parent / "records" / "v1.json").read_bytes())["checks"]
    assert all(checks[name]["passed"] for name in ("behavior", "agreement", "alone", "ablated", "control"))
    assert core <= {site.partition("@")[0] for site in report.circuit}
    assert any("by construction" in caveat for caveat in report.caveats)


@pytest.mark.slow
def test_a_word_that_the_prompt_repeats_is_copied_in_other_code_too(lab):
    model = "EleutherAI/pythia-70m"
    own = "class Person:\n    def __init__(self, name, age):\n        self.name = name\n        self.age ="
    outcome = run(lab, Request(model, prompt=own))
    assert outcome.report.explains == "variables"
    other = "class Car:\n    def __init__(self, brand, color):\n        self.brand = brand\n        self.color ="
    folder = Path(outcome.report.report).parent
    (row,) = side_by_side(Investigation(folder.parent, folder.name), [other], {}, lambda *progress: None).rows
    assert (row.program, row.model) == (" color", " color")
