"""A step counts only if the model carries it where the hypothesis says."""

from pathlib import Path

import pytest
from support import planted
from support.accounts import PYTHIA, vote
from support.session import Session, close, record

from glassbox.core.stats import Ratio, Tally
from glassbox.programs.step_status import Interchanges, StepEvidence, step_status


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


COPIED = "tokens[1 + int(tokens[0]) % 4]"


def with_step(step, used):
    return f"def step(tokens, prompt):\n    return {step}\ndef predict(tokens, prompt):\n    return {used}\n"


@pytest.mark.parametrize(
    ("step", "used", "site", "reason"),
    [
        ("int(tokens[0]) % 4", COPIED, "attn0@end", "predict does not use it"),
        ("int(tokens[0]) % 4", f"[step(tokens, prompt), {COPIED}][1]", "attn0@end", "does not use it"),
        ("int(tokens[0]) % 4", "tokens[1 + step(tokens, prompt)]", "resid0@0", "hold all of an input token"),
        (COPIED, "step(tokens, prompt)", "resid2@end", "simply write the output"),
        (f"int({COPIED}) + 100", "str(step(tokens, prompt) - 100)", "resid2@end", "simply write the output"),
    ],
)
def test_a_step_that_tests_nothing_confirms_nothing_and_costs_nothing(attempt, step, used, site, reason):
    reply = attempt(with_step(step, used), {"step": [site]})
    assert (reply["verdict"], reply["explains"], reply["mechanism"]) == ("verified", "outputs", "untested")
    assert reason in reply["variables"]["step"]["reason"] and reason in reply["next"]


def test_copying_is_confirmed_at_the_heads_that_read_the_token(attempt, model):
    reply = attempt(with_step(COPIED, "step(tokens, prompt)"), {"step": planted.at_end(model.stages[1])})
    assert (reply["explains"], reply["variables"]["step"]["from_the_cue"]["value"] > 0.9) == ("variables", True)


def test_heads_that_pass_the_answer_on_are_not_said_to_read_it_from_the_cue(lab, tmp_path):
    """One head brings the first word's remainder to position 3, and the next takes it from there to the output."""
    builder = planted.Builder(0, 2, slot=4)
    early = builder.fetch(0, builder.read("position", lambda _: 0), lambda word: word % 4, "slot")
    late = builder.heads(
        1, builder.read("position", lambda _: 3), builder.read("position"), builder.read("slot"), "output"
    )
    rows = [
        row | {"answer": row["prompt"][0] % 4, "wrong": (row["prompt"][0] + 1) % 4, "corrupt": None}
        for row in planted.pointer(tmp_path / "rows").rows(200)
    ]
    source = with_step("int(tokens[0]) % 4", "str(step(tokens, prompt))")
    session = Session(lab, builder.save(tmp_path / "model"))
    reply = session.verify(
        {"name": "rows", "rows": rows}, source, early + late, variables={"step": planted.at_end(late)}
    )
    step = reply["variables"]["step"]
    assert (reply["explains"], step["share"]["value"] > 0.9, step["from_the_cue"]["value"] < 0.1) == (
        "outputs",
        True,
        True,
    )


def test_a_table_of_the_models_own_answers_confirms_nothing(lab, model):
    rows = [
        {"prompt": [first, 12, 13, 14, 15, filler, planted.EQUALS], "answer": 12 + first % 4, "wrong": 0}
        for first in range(12)
        for filler in range(16, 24)
    ]
    session = Session(lab, model.folder)
    session.run("table", rows, at=0, name="said")

    def tested(step):
        params = {"predict": with_step(step, "step(tokens, prompt)"), "step": "step", "sites": model.variables["slot"]}
        return session.run("interchange", rows, **params)

    assert tested("str(12 + int(tokens[0]) % 4)")["summary"]["status"] == "confirmed"
    assert "table of the model's own answers" in tested("lookup('said', tokens[0])")["notes"][0]


def test_a_program_with_a_table_is_verified_only_once_a_step_is_confirmed(lab, plant):
    model = plant("adder")
    session = Session(lab, model.folder)
    rows = {"name": "rows", "rows": [row for row in model.rows(3000) if row["prompt"][2] < 8]}
    session.run("table", rows, at=0, by=2, name="sums")
    program = (
        "def right(tokens, prompt):\n    return int(tokens[2]) % 4\n"
        "def predict(tokens, prompt):\n    return lookup('sums', tokens[0])[str(right(tokens, prompt))]\n"
    )
    alone = session.verify(rows, program, model.circuit)
    assert (alone["verdict"], alone["circuit_passed"]) == ("partial", True)
    assert [name for name, check in alone["checks"].items() if not check["passed"]] == ["table"]
    assert "circular" in alone["next"]
    report = Path(lab.write_report(investigation="test")["report"]).read_text("utf-8")
    assert "none of its steps is confirmed" in report

    with_step = session.verify(rows, program, model.circuit, variables={"right": model.variables["right"]})
    assert (with_step["verdict"], with_step["explains"]) == ("verified", "variables")
    assert with_step["checks"]["table"]["value"] == with_step["variables"]["right"]["share"]["value"]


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
    assert 0.3 < part["variables"]["words"]["changed"]["value"] < 0.7


def test_a_step_may_be_the_rows_label(lab, model):
    rows = {"name": "rows", "rows": [row | {"label": row["prompt"][0] % 4} for row in model.rows(200)]}
    source = "def predict(tokens, prompt):\n    return tokens[1 + label(tokens, prompt)]\n"
    reply = Session(lab, model.folder).verify(rows, source, model.circuit, variables={"label": model.variables["slot"]})
    assert (reply["explains"], any("each row's label" in caveat for caveat in reply["caveats"])) == ("variables", True)


def test_a_coarse_step_whose_pairs_all_agree_is_not_confirmed_and_a_finer_one_is_named(lab, model):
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
    assert [found["summary"][key] for key in ("changed", "unchanged", "status")] == [1, 1, "untested"]
    assert "a finer variable, the token at -6" in found["notes"][0]


@pytest.mark.parametrize(("logits", "verdict"), [(10, "verified"), (2, "partial"), (40, "partial")])
def test_a_graded_program_must_have_the_size_of_the_logits_right(attempt, model, logits, verdict):
    source = model.program.replace(
        "return tokens[1 + slot(tokens, prompt)]",
        f"return {{tokens[1 + at]: {logits} * (at == slot(tokens, prompt)) for at in range(4)}}",
    )
    reply = attempt(source, model.variables)
    assert (reply["verdict"], reply["checks"]["agreement"]["value"]) == (verdict, 1)
    close(reply["checks"]["size"]["scale"], planted.LOUD / logits, 0.1)
    close(reply["variables"]["slot"]["size"]["value"], planted.LOUD / logits, 0.1)


@pytest.mark.parametrize(
    ("share", "rows", "status", "is_in_doubt"),
    [
        (0.92, 64, "confirmed", False),
        (0.78, 16, "untested", True),
        (0.65, 256, "untested", False),
        (0.48, 16, "untested", True),
        (0.3, 64, "refuted", False),
    ],
)
def test_only_a_step_that_surely_misses_most_of_the_effect_is_refuted(share, rows, status, is_in_doubt):
    accounted = Ratio.of([share - 0.08, share + 0.08] * (rows // 2), [1] * rows)
    pairs = Interchanges(accounted, {"changed": Tally(64, 64), "unchanged": Tally(64, 64)})
    judged = step_status(StepEvidence(pairs), 0.8)
    assert (judged.status, judged.is_in_doubt) == (status, is_in_doubt)


@pytest.mark.parametrize("has_wrong_answers", [True, False])
def test_a_claim_that_the_model_ignores_something_is_checked(lab, tmp_path, has_wrong_answers):
    """The first word's parity decides the output. The second's adds a third as much, and the third's nothing."""
    builder = planted.Builder(0, 1)
    heads = builder.fetch(0, builder.read("position", lambda _: 0), lambda word: word % 2, "output")
    weaker = builder.read("token", lambda word: word % 2) / 3
    heads += builder.heads(0, builder.read("position", lambda _: 1), builder.read("position"), weaker, "output")
    rows = [
        row | {"answer": row["prompt"][0] % 2, "wrong": 1 - row["prompt"][0] % 2, "corrupt": None}
        for row in planted.pointer(tmp_path / "rows").rows(500)
    ]
    rows = rows if has_wrong_answers else [{key: row[key] for key in ("prompt", "answer")} for row in rows]
    session = Session(lab, builder.save(tmp_path / "model"))

    def ignoring(position):
        source = with_step(f"int(tokens[{position}]) % 2", "str(int(tokens[0]) % 2)")
        return session.verify({"name": "rows", "rows": rows}, source, heads, ignores=["step"])

    true, false = ignoring(2), ignoring(1)
    assert (true["checks"]["ignores"]["passed"], true["checks"]["ignores"]["value"] < 0.05) == (True, True)
    assert (false["verdict"], false["checks"]["ignores"]["passed"]) == ("partial", False)
    if has_wrong_answers:
        assert "does not ignore step" in false["next"]
        close(false["checks"]["ignores"]["value"], 2 / 3, 0.1)

    # Words of equal parity have the same effect, but the first word contains its parity.
    source = with_step("tokens[0]", "str(int(tokens[0]) % 2)")
    whole = session.verify({"name": "rows", "rows": rows}, source, heads, ignores=["step"])
    assert (whole["verdict"], whole["checks"]["ignores"]["inconclusive"]) == ("partial", True)


def test_dropping_a_refuted_step_earns_nothing_until_it_is_confirmed_elsewhere(lab, attempt, model):
    misplaced = {"slot": planted.at_end(model.stages[1])}
    assert attempt(model.program, misplaced)["mechanism"] == "refuted"

    renamed = "IDLE = 1\n" + model.program.replace("slot", "where")
    again = attempt(renamed, {"where": misplaced["slot"]}, thresholds={"mechanism": 0}, rows=50)
    assert (again["verdict"], again["variables"]["where"]["status"]) == ("partial", "refuted")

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
    assert "a linear probe cannot read it" in found["notes"][0]


@pytest.mark.slow
def test_a_property_of_each_token_need_not_be_readable_at_the_last_one(lab):
    """On these rows, a probe at the closing comma does not tell the language of the words."""
    session = Session(lab, PYTHIA, device="cpu")
    assert session.verify(**vote.in_subspace(session, seed=6))["explains"] == "variables"


@pytest.mark.parametrize(
    ("value", "used", "reason"),
    [
        ("tuple(tokens)", "int(step(tokens, prompt)[0]) % 4", "holds more than predict uses"),
        ("range(int(tokens[0]) % 4 + 1)", "step(tokens, prompt)[-1] + 0", "cannot leave the sandbox"),
    ],
)
def test_a_value_that_an_interchange_cannot_show_is_not_confirmed(attempt, model, value, used, reason):
    reply = attempt(with_step(value, f"tokens[1 + {used}]"), {"step": model.variables["slot"]})
    assert (reply["explains"], reason in reply["variables"]["step"]["reason"]) == ("outputs", True)


def test_a_steps_idle_sites_are_reported(attempt, model):
    reply = attempt(model.program, {"slot": planted.at_end(model.heads[:8])}, details=True)
    assert set(reply["variables"]["slot"]["idle"]) == set(planted.at_end(model.heads[:8])) - set(
        model.variables["slot"]
    )


def test_an_earlier_attempts_missing_position_is_not_held_against_the_program(attempt, model):
    source = model.program + "def at(tokens, prompt):\n    return -1 if int(tokens[1]) % 2 else None\n"
    assert attempt(source, {"slot": [f"{head}@at" for head in model.stages[0]]})["verdict"] == "partial"
    assert attempt(model.program, model.variables)["explains"] == "variables"
