"""A program that is right on the dataset for the wrong reason fails on prompts that are built to break it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import planted
from support.accounts import PYTHIA, pronoun
from support.hypotheses import pretrained
from support.hypotheses.trials import outcomes
from support.session import Session, record

from glassbox.records.verification import Count
from glassbox.verify.checks import _shifted
from glassbox.verify.shifted import Shifted


@pytest.fixture
def model(plant):
    return plant("pointer")


@pytest.fixture
def attempt(lab, model):
    """The first word of these rows is always below 8."""
    session = Session(lab, model.folder)
    rows = {"name": "rows", "rows": [row for row in model.rows(1500) if row["prompt"][0] < 8]}

    def attempt(condition, instead):
        source = model.program.replace(
            "    return tokens[1 +", f"    if {condition}:\n        {instead}\n    return tokens[1 +"
        )
        return session.verify(rows, source, model.circuit, variables=model.variables)

    return attempt


def test_a_program_that_is_shown_wrong_is_partial_with_true_counterexamples(attempt, model):
    reply = attempt("int(tokens[0]) >= 8", "return tokens[0]")
    assert (reply["verdict"], reply["explains"], reply["circuit_passed"]) == ("partial", None, True)
    assert (reply["checks"]["agreement"]["value"], reply["checks"]["shifted"]["value"] < 0.2) == (1, True)
    assert reply["next"].startswith("The circuit passed, but") and reply["counterexamples"]
    for miss in reply["counterexamples"]:
        assert miss["model"] == str(model.rule(list(map(int, miss["prompt"].split())))) != miss["predict"]


@pytest.mark.parametrize("instead", ["return None", "raise ValueError"])
def test_abstaining_on_shifted_rows_is_no_miss_but_limits_what_is_explained(attempt, instead):
    reply = attempt("int(tokens[0]) >= 8 or len(set(tokens) & {'0', '1'}) == 2 and len(tokens) > 6", instead)
    assert (reply["verdict"], reply["shifted"]["agreement"]["value"], reply["counterexamples"]) == ("verified", 1, [])
    assert reply["shifted"]["abstained"]["unseen values"] >= 16


def test_abstaining_on_most_of_a_kind_leaves_the_outputs_alone_explained(attempt):
    reply = attempt("len(tokens) > 6", "return None")
    assert (reply["explains"], reply["mechanism"]) == ("outputs", "confirmed")
    assert "abstains on most shifted rows with other lengths" in reply["next"]


def test_abstaining_on_a_held_out_row_is_a_miss(attempt):
    reply = attempt("int(tokens[0]) >= 4", "return None")
    assert (reply["verdict"], 0.3 < reply["checks"]["agreement"]["value"] < 0.7) == ("partial", True)


def test_a_branch_that_no_row_takes_is_run(lab, model):
    source = model.program.replace("return tokens[1", f"return tokens[0] if '{planted.OPEN}' in tokens else tokens[1")
    reply = Session(lab, model.folder).verify({"name": "rows", "rows": model.rows(200)}, source, model.circuit)
    assert (reply["verdict"], reply["checks"]["agreement"]["value"]) == ("partial", 1)
    assert reply["checks"]["shifted"]["part"] == f"program's words ('{planted.OPEN}')"


def test_a_branch_that_decides_only_in_one_place_and_on_some_rows_is_run(lab, model):
    """Anywhere else, and on the other rows, the word leaves the program right."""
    branch = f"return tokens[0] if tokens[4] == '{planted.OPEN}' and int(tokens[0]) % 4 < 2 else tokens[1"
    source = model.program.replace("return tokens[1", branch)
    reply = Session(lab, model.folder).verify({"name": "rows", "rows": model.rows(200)}, source, model.circuit)
    shifted = reply["checks"]["shifted"]
    assert (reply["verdict"], shifted["part"]) == ("partial", f"program's words ('{planted.OPEN}')")
    assert shifted["value"] < 0.2


def test_a_branch_with_too_few_prompts_is_named_in_a_caveat(lab, model, monkeypatch):
    monkeypatch.setattr("glassbox.edits.shifts.ShiftGenerator._with_word", lambda *_: [])
    source = model.program.replace("return tokens[1", f"return tokens[0] if '{planted.OPEN}' in tokens else tokens[1")
    reply = Session(lab, model.folder).verify({"name": "rows", "rows": model.rows(200)}, source, model.circuit)
    assert any(f"0 of 0 with program's words ('{planted.OPEN}')" in caveat for caveat in reply["caveats"])


@pytest.mark.parametrize("hits", range(13))
def test_the_interval_of_shifted_excludes_its_threshold_just_when_it_fails(hits):
    parts = {f"part {number}": () for number in range(20)}
    earlier = SimpleNamespace(parts={"part 0": Count(hits=hits, count=12)})
    check = _shifted(Shifted(parts, [], earlier=[earlier]))
    assert check.passed == (check.interval[1] >= check.threshold)


def test_attempts_at_one_program_pool_their_shifted_rows(attempt):
    first, second = (attempt("int(tokens[0]) >= 8", "return tokens[0]") for _ in range(2))
    assert second["checks"]["shifted"]["interval"][1] < first["checks"]["shifted"]["interval"][1]


def test_a_failure_is_not_lost_when_the_next_draw_lacks_its_kind(attempt, monkeypatch):
    attempt("int(tokens[0]) >= 8", "return tokens[0]")
    monkeypatch.setattr("glassbox.edits.shifts.ShiftGenerator._unseen_values", lambda _: iter(()))
    monkeypatch.setattr("glassbox.edits.token_edits.TokenEditor.reorderings", lambda *_: [])
    again = attempt("int(tokens[0]) >= 8", "return tokens[0]")
    assert ("unseen values" in again["shifted"]["by_shift"], again["verdict"]) == (False, "partial")


@pytest.mark.slow
def test_in_a_real_model_a_wrong_pointer_and_a_false_branch_are_caught(lab, tmp_path):
    ((label, subject),) = pretrained.subjects(lab, tmp_path / "home", ["pythia_pronoun"])
    kinds = {"true": subject.kinds["true"]} | {
        kind: subject.kinds[kind][:1] for kind in ("wrong pointer", "false branch")
    }
    true, alphabetical, negated = (
        outcome.reply for outcome in outcomes(lab, tmp_path / "home", replace(subject, kinds=kinds), label, 1)
    )
    assert (true["explains"], alphabetical["verdict"], negated["verdict"]) == ("variables", "partial", "partial")
    assert true["shifted"]["by_shift"].keys() >= {"unseen values", "openings", "rewordings", "decoys"}
    assert alphabetical["checks"]["agreement"]["value"] == negated["checks"]["agreement"]["value"] == 1
    assert negated["checks"]["shifted"]["part"].startswith("program's words ('n")


@pytest.mark.slow
def test_counterexamples_and_verification_draw_different_prompts_of_the_same_kinds(lab):
    session = Session(lab, PYTHIA)
    claimed = pronoun.at_heads(session)
    found = session.run("counterexamples", claimed["dataset"], predict=claimed["predict"], count=16)
    attempt = record(lab.verify_hypothesis(**claimed, investigation=session.name))
    assert found["effects"].keys() == attempt["shifted"]["by_shift"].keys()
    assert set(map(tuple, found["spent"])).isdisjoint(map(tuple, attempt["spent"]))
