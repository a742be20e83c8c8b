"""A step counts only if the model carries it where the hypothesis says."""

from pathlib import Path

import pytest
from support import planted
from support.session import Session


@pytest.fixture
def model(plant):
    return plant("pointer")


@pytest.fixture
def attempt(lab, model):
    session, rows = Session(lab, model.folder), {"name": "rows", "rows": model.rows(600)}
    return lambda predict, variables, **more: session.verify(rows, predict, model.circuit, variables=variables, **more)


def test_of_two_programs_with_equal_outputs_only_the_models_own_is_confirmed(attempt, model):
    by_halves = (
        "def half(tokens, prompt):\n    return int(tokens[0]) % 2\n"
        "def predict(tokens, prompt):\n    return tokens[1 + half(tokens, prompt) + int(tokens[0]) % 4 // 2 * 2]\n"
    )
    right, wrong = attempt(model.program, model.variables), attempt(by_halves, {"half": model.variables["slot"]})
    assert [reply["checks"]["agreement"]["value"] for reply in (right, wrong)] == [1, 1]
    assert [(r["verdict"], r["mechanism"]) for r in (right, wrong)] == [
        ("verified", "confirmed"),
        ("partial", "refuted"),
    ]
    assert right["variables"]["slot"]["control"]["value"] < 0.2


@pytest.mark.parametrize(
    ("step", "used", "stage", "reason"),
    [
        ("int(tokens[0]) % 4", "tokens[1 + int(tokens[0]) % 4]", 0, "predict does not use it"),
        ("int(tokens[0]) % 4", "[step(tokens, prompt), tokens[1 + int(tokens[0]) % 4]][1]", 0, "does not use it"),
        ("tokens[1 + int(tokens[0]) % 4]", "step(tokens, prompt)", 1, "simply the output"),
        ("int(tokens[1 + int(tokens[0]) % 4]) + 100", "str(step(tokens, prompt) - 100)", 1, "simply the output"),
    ],
)
def test_a_step_that_tests_nothing_confirms_nothing(attempt, model, step, used, stage, reason):
    source = f"def step(tokens, prompt):\n    return {step}\ndef predict(tokens, prompt):\n    return {used}\n"
    reply = attempt(source, {"step": planted.at_end(model.stages[stage])})
    assert (reply["verdict"], reply["mechanism"]) == ("partial", "untested")
    assert reason in reply["variables"]["step"]["reason"]


def test_where_outputs_are_few_a_step_that_fixes_the_output_is_said_to(lab, plant):
    model = plant("adder")
    source = (
        "def step(tokens, prompt):\n    return 'abcd'[(int(tokens[0]) + int(tokens[2])) % 4]\n"
        "def predict(tokens, prompt):\n    return str('abcd'.index(step(tokens, prompt)))\n"
    )
    rows = {"name": "rows", "rows": model.rows(200)}
    reply = Session(lab, model.folder).verify(rows, source, model.circuit, variables={"step": ["mlp1@end"]})
    assert any("alone fixes the output" in caveat for caveat in reply["caveats"])


def test_a_steps_sites_must_lie_in_the_circuit(attempt, model):
    reply = attempt(model.program, {"slot": ["resid1@end"]})
    assert reply["verdict"] == "partial"
    assert reply["variables"]["slot"]["reason"].startswith("resid1@end is not in the circuit")


def test_a_refutation_stays_beside_later_verdicts(lab, attempt, model):
    misplaced = {"slot": planted.at_end(model.stages[1])}
    assert attempt(model.program, misplaced)["mechanism"] == "refuted"

    renamed = "# Another try.\n" + model.program.replace("slot", "where")
    again = attempt(renamed, {"where": misplaced["slot"]}, thresholds={"mechanism": 0})
    assert (again["verdict"], again["variables"]["where"]["reason"]) == ("partial", "it was refuted in v1")

    silent = attempt(model.program, {})
    assert "In v1, this program's step slot was refuted." in silent["caveats"]
    report = Path(lab.write_report(investigation="test")["report"]).read_text("utf-8")
    assert "Mechanism: untested" in report.split("##")[0]
    assert "step slot was refuted" in report.split("##")[0]
    assert all(f"v{number}: " in report for number in (1, 2, 3))
