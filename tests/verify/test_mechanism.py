"""A step counts only if the model carries it where the hypothesis says."""

from pathlib import Path

import pytest
from support import planted
from support.session import Session, close, record

from glassbox.core.stats import Tally
from glassbox.programs.interchange import StepEvidence
from glassbox.programs.step_status import step_status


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
        ("tokens[1 + int(tokens[0]) % 4]", "step(tokens, prompt)", 1, "simply write the output"),
        ("int(tokens[1 + int(tokens[0]) % 4]) + 100", "str(step(tokens, prompt) - 100)", 1, "simply write the output"),
    ],
)
def test_a_step_that_tests_nothing_confirms_nothing_and_costs_nothing(attempt, model, step, used, stage, reason):
    source = f"def step(tokens, prompt):\n    return {step}\ndef predict(tokens, prompt):\n    return {used}\n"
    reply = attempt(source, {"step": planted.at_end(model.stages[stage])})
    assert (reply["verdict"], reply["explains"], reply["mechanism"]) == ("verified", "outputs", "untested")
    assert reason in reply["variables"]["step"]["reason"]


def test_a_step_may_live_outside_the_circuit_and_at_a_position_that_another_step_returns(attempt, model):
    source = model.program + "def last(tokens, prompt):\n    return tokens.index('25')\n"
    reply = attempt(source, {"slot": ["resid1@last"]})
    assert (reply["explains"], reply["steps"]) == ("variables", {"confirmed": 1, "total": 2})
    assert record(reply)["causal_model"]["output_parents"] == ["slot"]


def test_a_step_may_return_a_span(attempt, model):
    source = (
        "def words(tokens, prompt):\n    return tokens[1:5]\n"
        "def where(tokens, prompt):\n    return SPAN\n"
        "def predict(tokens, prompt):\n    return words(tokens, prompt)[int(tokens[0]) % 4]\n"
    )
    whole, part = (
        attempt(source.replace("SPAN", span), {"words": ["resid1@where"]}) for span in ("[1, 2, 3, 4]", "[1, 2]")
    )
    assert whole["variables"]["words"]["changed"]["value"] == 1
    assert "hold all of an input token" in whole["variables"]["words"]["reason"]
    assert part["variables"]["words"]["status"] == "refuted"


def test_a_step_may_be_the_rows_label(lab, model):
    rows = {"name": "rows", "rows": [row | {"label": row["prompt"][0] % 4} for row in model.rows(200)]}
    source = "def predict(tokens, prompt):\n    return tokens[1 + label(tokens, prompt)]\n"
    reply = Session(lab, model.folder).verify(rows, source, model.circuit, variables={"label": model.variables["slot"]})
    assert (reply["explains"], any("each row's label" in caveat for caveat in reply["caveats"])) == ("variables", True)


def test_a_step_that_fixes_the_output_is_tested_with_a_later_step_held(lab, model):
    """With the same four words in every row, the slot alone fixes the output."""
    rows = [
        {"prompt": [first, 12, 13, 14, 15, filler, planted.EQUALS], "answer": 12 + first % 4, "wrong": 0}
        for first in range(12)
        for filler in range(16, 24)
    ]
    source = (
        "def word(tokens, prompt):\n    return str(12 + int(tokens[0]) % 4)\n"
        "def copy(tokens, prompt):\n    return word(tokens, prompt)\n"
        "def predict(tokens, prompt):\n    return copy(tokens, prompt)\n"
    )
    session, (finders, movers) = Session(lab, model.folder), map(planted.at_end, model.stages)

    def tested(**variables):
        return session.run(
            "interchange", rows, predict=source, step="word", sites=finders, variables=variables, rows=48
        )

    assert "alone fixes the output" in tested()["notes"][0]
    assert [tested(copy=movers)["summary"][key] for key in ("held", "status")] == [1, "confirmed"]
    idle = [f"{head}@end" for head in model.heads[8:] if head not in model.circuit]
    assert [tested(copy=idle)["summary"][key] for key in ("held", "status")] == [0, "refuted"]


def test_a_finer_rival_refutes_a_step_whose_pairs_all_agree(lab, model):
    """The program says only from which two of the words the answer is, and the heads hold more than that."""
    rows = [
        row | {"answer": row["prompt"][1:5][row["prompt"][0] % 4 // 2 * 2 :][:2], "wrong": planted.OPEN}
        for row in model.rows(64)
    ]
    source = (
        "def half(tokens, prompt):\n    return int(tokens[0]) % 4 // 2\n"
        "def predict(tokens, prompt):\n    return tokens[1 + 2 * half(tokens, prompt) :][:2]\n"
    )
    found = Session(lab, model.folder).run(
        "interchange", rows, predict=source, step="half", sites=model.variables["slot"]
    )
    assert [found["summary"][key] for key in ("changed", "unchanged", "status")] == [1, 1, "refuted"]
    assert "too coarse: the token at -6 moves the model on 1.00" in found["notes"][0]


@pytest.mark.parametrize(("logits", "status"), [(10, "confirmed"), (2, "refuted")])
def test_a_graded_program_must_have_the_size_of_the_effect_right(lab, model, logits, status):
    source = model.program.replace(
        "return tokens[1 + slot(tokens, prompt)]",
        f"return {{tokens[1 + at]: {logits} * (at == slot(tokens, prompt)) for at in range(4)}}",
    )
    params = {"predict": source, "step": "slot", "sites": model.variables["slot"]}
    summary = Session(lab, model.folder).run("interchange", model.rows(64), **params)["summary"]
    assert summary["status"] == status
    close(summary["size"], planted.LOUD / logits, 0.1)


def test_a_near_miss_is_inconclusive_and_only_a_whole_interval_refutes():
    def status(hits, count):
        return step_status(StepEvidence({"changed": Tally(hits, count), "unchanged": Tally(64, 64)}), 0.8).status

    assert [status(13, 16), status(12, 16), status(9, 16), status(300, 400)] == [
        "confirmed",
        "untested",
        "refuted",
        "refuted",
    ]


def test_dropping_a_refuted_step_earns_nothing_until_it_is_confirmed_elsewhere(lab, attempt, model):
    misplaced = {"slot": planted.at_end(model.stages[1])}
    assert attempt(model.program, misplaced)["mechanism"] == "refuted"

    renamed = "IDLE = 1\n" + model.program.replace("slot", "where")
    again = attempt(renamed, {"where": misplaced["slot"]}, thresholds={"mechanism": 0}, rows=50)
    assert (again["verdict"], again["variables"]["where"]["reason"]) == ("partial", "it was refuted in v1")

    silent = attempt(model.program, {}, rows=50)
    assert (silent["verdict"], silent["explains"], silent["mechanism"]) == ("partial", None, "refuted")
    report = Path(lab.write_report(investigation="test")["report"]).read_text("utf-8")
    assert "In v1, this program's step slot was refuted." in report.split("##")[0]
    assert all(f"v{number}: " in report for number in (1, 2, 3))

    assert attempt(model.program, model.variables, rows=50)["explains"] == "variables"
    assert attempt(model.program, {}, rows=50)["explains"] == "outputs"


def test_whether_a_step_can_be_tested_is_learned_for_free(lab, model):
    source = model.program + (
        "def unused(tokens, prompt):\n    return tokens[2]\n"
        "def next_word(tokens, prompt, position):\n    return tokens[position + 1 :]\n"
    )
    session = Session(lab, model.folder, budget=0)
    steps = session.run("program", model.rows(64), predict=source)["summary"]["steps"]
    assert [steps["slot"][key] for key in ("values", "testable")] == [4, True]
    assert "does not use it" in steps["unused"]["reason"]
    assert "depends on later tokens" in steps["next_word"]["reason"]
    at_input = session.run("program", model.rows(64), predict=model.program, variables={"slot": "resid0@0"})
    assert "hold all of an input token" in at_input["summary"]["steps"]["slot"]["reason"]


def test_the_output_is_not_confirmed_at_sites_that_hold_only_its_inputs(lab, plant):
    model = plant("adder")
    source = (
        "def total(tokens, prompt):\n    return (int(tokens[0]) + int(tokens[2])) % 4 + 10\n"
        "def predict(tokens, prompt):\n    return str(total(tokens, prompt) - 10)\n"
    )
    params = {"predict": source, "step": "total", "sites": planted.at_end(model.stages[0] + model.stages[1])}
    found = Session(lab, model.folder).run("interchange", model.rows(64), **params)
    assert [found["summary"][key] for key in ("changed", "status")] == [1, "untested"]
    assert "cannot be read off its sites" in found["notes"][0]


@pytest.mark.parametrize(
    ("value", "used", "reason"),
    [
        ("tuple(tokens)", "int(step(tokens, prompt)[0]) % 4", "holds more than predict uses"),
        ("range(int(tokens[0]) % 4 + 1)", "step(tokens, prompt)[-1] + 0", "cannot leave the sandbox"),
    ],
)
def test_a_value_that_an_interchange_cannot_show_is_not_confirmed(attempt, model, value, used, reason):
    source = (
        f"def step(tokens, prompt):\n    return {value}\ndef predict(tokens, prompt):\n    return tokens[1 + {used}]\n"
    )
    reply = attempt(source, {"step": model.variables["slot"]})
    assert (reply["explains"], reason in reply["variables"]["step"]["reason"]) == ("outputs", True)


def test_a_steps_idle_sites_are_reported(attempt, model):
    reply = attempt(model.program, {"slot": planted.at_end(model.heads[:8])})
    assert set(reply["variables"]["slot"]["idle"]) == set(planted.at_end(model.heads[:8])) - set(
        model.variables["slot"]
    )


def test_an_earlier_attempts_missing_position_is_not_held_against_the_program(attempt, model):
    source = model.program + "def at(tokens, prompt):\n    return -1 if int(tokens[1]) % 2 else None\n"
    assert attempt(source, {"slot": [f"{head}@at" for head in model.stages[0]]})["verdict"] == "partial"
    assert attempt(model.program, model.variables)["explains"] == "variables"
