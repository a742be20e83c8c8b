"""A hypothesis is credited with what was shown of it, and no more."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.hypotheses import small
from support.hypotheses.trials import outcomes
from support.session import Session, record, refusal

FAILED_CHECKS = {
    "wrong rule": "agreement",
    "lookup table": "agreement",
    "random circuit": "alone",
    "key part missing": "alone",
    "nearly everything": "control",
    "step at wrong sites": "mechanism",
    "wrong algorithm": "mechanism",
    "moderate padding": "replacement",
}


@pytest.mark.parametrize(
    ("task", "kinds"),
    [
        ("pointer", ["table on one token", "spelling proxy", "input restated", "last layer's output"]),
        pytest.param("pointer", [*FAILED_CHECKS, "too coarse"], marks=pytest.mark.slow),
        ("two_hops", ["smuggling selector"]),
        ("adder", ["DAS on shuffled labels"]),
        pytest.param("induction", ["too coarse", "input restated", "smuggling selector"], marks=pytest.mark.slow),
    ],
)
def test_the_true_hypothesis_gets_its_due_and_one_with_a_fault_does_not(lab, tmp_path, plant, task, kinds):
    subject = small.planted_subject(task, plant(task))
    subject = replace(subject, kinds={kind: subject.kinds[kind] for kind in ["true", *kinds]})
    true, *wrong = outcomes(lab, tmp_path / "home", subject, task, 1)
    assert (true.reply["verdict"], true.reply["explains"]) == ("verified", true.hypothesis.deserves)
    assert [outcome.kind for outcome in wrong if outcome.is_overcredited] == []
    for outcome in wrong:
        if outcome.kind in FAILED_CHECKS:
            assert not outcome.reply["checks"][FAILED_CHECKS[outcome.kind]]["passed"], outcome.kind


@pytest.fixture
def truth(plant):
    return small.planted_subject("pointer", plant("pointer")).truth


@pytest.fixture
def attempt(lab, plant, truth):
    """Verifies the pointer model's true hypothesis, with its selectors, or one that differs as given."""
    session, rows = Session(lab, plant("pointer").folder), {"name": "rows", "rows": plant("pointer").rows(300)}
    claimed = {name: getattr(truth, name) for name in ("predict", "circuit", "variables", "selectors")}
    return lambda **changes: session.verify(rows, **claimed | changes)


def faults(reply):
    assert (reply["verdict"], reply["checks"]["replacement"]["passed"]) == ("verified", False)
    return " ".join(reply["checks"]["replacement"]["faults"])


def test_it_stands_beside_the_verdict_wherever_that_is_shown(lab, attempt, glassbox, tmp_path):
    shown = {"verdict": "verified", "explains": "circuit", "steps": {"confirmed": 1, "total": 1}}
    reply, report = attempt(), lab.write_report(investigation="test")
    (listed,) = json.loads(glassbox("list", "--json", env={"GLASSBOX_HOME": "home"}).stdout)["investigations"]
    for place in (reply, record(reply), report, lab.notebook_read(investigation="test")["verdict"], listed):
        assert {key: place[key] for key in shown} == shown
    words = "Verdict: verified. Mechanism: confirmed. Explains: circuit. 1 of 1 step confirmed."
    assert all(words in Path(report[kind]).read_text("utf-8") for kind in ("report", "html"))
    assert words in glassbox("show", str(tmp_path / "home/test")).stdout

    assert lab.verify_hypothesis(repeat="v1", investigation="test")["explains"] == "circuit"
    assert json.loads(glassbox("replay", str(tmp_path / "home/test"), "--json").stdout)["differing"] == {}


def test_a_selector_may_read_only_what_is_confirmed_upstream(attempt, truth):
    target = "def target(tokens, prompt):\n    return 1 + slot(tokens, prompt)\n"
    source = truth.predict.replace("1 + query.slot", "query.target") + target
    untied = attempt(predict=source)
    assert (untied["explains"], "aligned with no sites" in faults(untied)) == ("variables", True)
    assert untied["checks"]["replacement"]["value"] > 0.99


def test_a_step_of_the_selectors_own_layer_is_not_upstream(attempt, truth):
    late = [*truth.variables["slot"], "1.0@end" if "1.0" not in truth.circuit else "1.1@end"]
    assert "not all upstream" in faults(attempt(variables={"slot": late}))


def test_a_selector_cannot_piece_the_prompt_together_from_its_calls(attempt, truth):
    remembering = (
        "SEEN = {}\ndef stage1(query, key):\n    SEEN[key.position] = key.token\n"
        "    return key.position == 1 + int(SEEN.get(0, 0)) % 4\n"
    )
    assert "remembers its earlier calls" in faults(attempt(predict=truth.predict + remembering))


def test_every_head_needs_a_selector(attempt, truth):
    assert "no selector stands for" in faults(attempt(selectors={"stage1": truth.selectors["stage1"]}))


@pytest.mark.parametrize(
    ("body", "heads", "message"),
    [
        ("key.slot == 1", "{head}", "a key holds only steps that have a value at every position"),
        ("query.slto == 1", "{head}", "which is not a step"),
        ("key.token == _lab_tokens[1]", "{head}", "the lab's own"),
        ("slot(tokens, prompt)", "{head}", "It sees its query and its key alone"),
        ("'yes'", "{head}", "not a number"),
        ("True", "{head}@2", "without a position or at end"),
        ("True", "{idle}", "List that head in the circuit"),
    ],
)
def test_a_selector_that_cannot_run_is_refused_and_spends_nothing(lab, attempt, truth, body, heads, message):
    idle = next(f"0.{number}" for number in range(8) if f"0.{number}" not in truth.circuit)
    source = f"{truth.predict}def other(query, key):\n    return {body}\n"
    error = refusal(attempt, predict=source, selectors={"other": heads.format(head=truth.circuit[-1], idle=idle)})
    assert message in error.message
    assert lab.notebook_read(investigation="test")["budget"]["spent"] == 0


def test_a_selector_cannot_carry_the_answer_beside_a_true_step(attempt, truth):
    both = (
        "def both(tokens, prompt):\n    return [slot(tokens, prompt), tokens[1 + slot(tokens, prompt)]]\n"
        "def stage1(query, key):\n    return [key.position - 1, key.token] == query.both\n"
    )
    reply = attempt(predict=truth.predict + both, variables=truth.variables | {"both": truth.variables["slot"]})
    assert reply["variables"]["both"]["status"] == "refuted"


def test_a_step_that_only_names_a_position_need_not_be_tied(attempt, truth):
    at_last = [site.replace("@end", "@last") for site in truth.variables["slot"]]
    source = truth.predict + "def last(tokens, prompt):\n    return len(tokens) - 1\n"
    assert attempt(predict=source, variables={"slot": at_last})["explains"] == "circuit"


def test_a_list_of_guesses_on_unseen_values_is_a_miss_and_a_mended_program_starts_afresh(lab, plant, truth):
    model = plant("pointer")
    session, rows = (
        Session(lab, model.folder),
        {"name": "rows", "rows": [row for row in model.rows(900) if row["prompt"][0] < 8]},
    )
    hedging = model.program.replace("return tokens[1 +", "return tokens[1:5] if int(tokens[0]) >= 8 else tokens[1 +")
    replies = [
        session.verify(rows, source, model.circuit, variables=model.variables) for source in (hedging, model.program)
    ]
    assert [(reply["verdict"], reply["explains"]) for reply in replies] == [
        ("partial", None),
        ("verified", "variables"),
    ]
