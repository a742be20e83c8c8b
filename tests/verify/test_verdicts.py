"""Each way in which a check can mislead, on models whose circuits are known."""

import random
import shutil
from pathlib import Path

import pytest
from support import clock, planted
from support.oracle import Oracle
from support.session import Session, close, record

from glassbox.core.estimate import Estimate
from glassbox.core.thresholds import Thresholds
from glassbox.methods.circuits import is_undecided, matched_sets
from glassbox.notebook.investigation import Investigation
from glassbox.tools.replay import replay


def failed(reply):
    return {name for name, check in reply["checks"].items() if not check["passed"]}


def says(reply, words):
    return any(words in caveat for caveat in reply["caveats"])


@pytest.fixture
def model(plant):
    return plant("pointer")


@pytest.fixture
def attempt(lab, model):
    """Verifies the pointer model's true hypothesis, or one that differs as given."""
    session, rows = Session(lab, model.folder), {"name": "rows", "rows": model.rows(600)}

    def attempt(dataset=rows, predict=model.program, circuit=model.circuit, **more):
        return session.verify(dataset, predict, circuit, **more)

    attempt.session = session
    return attempt


def test_every_check_has_its_numbers_and_the_evidence_stands_beside_them(attempt, model):
    reply = attempt(variables=model.variables, details=True)
    assert list(reply["checks"]) == ["behavior", "agreement", "shifted", "alone", "ablated", "control", "mechanism"]
    assert all(c["interval"][0] <= c["value"] <= c["interval"][1] and c["threshold"] for c in reply["checks"].values())
    control = reply["checks"]["control"]
    assert (reply["rows"], control["sets"]) == (64, 8 * 8 - 1)  # Those are all the other pairs of heads.
    close(control["value"], 1 / 64)
    evidence = reply["evidence"]
    assert (evidence["circuit_top1"]["value"], evidence["other_ablation"]["mode"]) == (1, "resample")
    assert evidence["circuit_kl"]["value"] < 0.01
    assert evidence["worst_template"]["template"] == "6 tokens"
    assert list(record(reply)["members"]) == model.circuit


def test_evidence_that_decides_nothing_is_measured_only_on_request(attempt, model):
    plain, detailed = (attempt(variables=model.variables, details=details) for details in (False, True))
    assert (plain.get("padding"), plain["evidence"]["other_ablation"], record(plain)["members"]) == (None, None, None)
    assert plain["explains"] == detailed["explains"] == "variables"


def test_the_shares_equal_the_oracles(gpt2, checkpoint):
    oracle, circuit = Oracle(checkpoint("gpt2")), ["0.1", "1.2@end", "2.0"]
    rows = []
    for number in range(12):
        prompt = [5 + number, 40 + number, 90 + number, *[7] * (number % 3), 3]
        ranked = oracle.run(prompt)[0][-1].argsort(descending=True).tolist()
        rows.append(
            {"prompt": prompt, "corrupt": [200 + number, *prompt[1:]], "answer": ranked[0], "wrong": ranked[-1]}
        )
    dataset = {"name": "rows", "rows": rows, "holdout": 1}
    reply = gpt2.verify(dataset, "def predict(tokens, prompt):\n    return 'a'", circuit, ablation="resample")

    def mean(ablated):
        values = []
        for row in rows:
            every = [f"{n}.{h}@{at}" for n in range(3) for h in range(4) for at in range(len(row["prompt"]))]
            last = len(row["prompt"]) - 1
            inside = {site: site[:3] in circuit or site == f"1.2@{last}" for site in every}
            change = oracle.replacing([s for s in every if ablated(inside[s])], oracle.run(row["corrupt"])[1])
            values.append(oracle.logit_diff(row["prompt"], row, change))
        return sum(values) / len(values)

    model, empty, alone, ablated = map(mean, (lambda _: False, lambda _: True, lambda own: not own, lambda own: own))
    found = {name: reply["checks"][name]["value"] for name in ("alone", "ablated")}
    close(found, {"alone": (alone - empty) / (model - empty), "ablated": (ablated - empty) / (model - empty)})


def test_a_circuit_that_overshoots_fails_alone(attempt):
    assert failed(attempt(thresholds={"alone_max": 0.9})) == {"alone"}


def test_a_loosened_threshold_gives_a_relaxed_pass_only_where_it_was_needed(attempt, model):
    mostly = model.program.replace("return tokens[1", "return None if int(tokens[0]) < 5 else tokens[1")
    assert attempt(predict=mostly)["verdict"] == "partial"
    relaxed = attempt(
        predict=mostly, thresholds={"agreement": 0.5}, dataset={"name": "more", "rows": model.rows(300, 1)}
    )
    assert (relaxed["verdict"], says(relaxed, "agreement 0.5")) == ("relaxed-pass", True)
    assert attempt(thresholds={"agreement": 0.5}, dataset="more")["verdict"] == "verified"


def test_too_few_rows_cannot_verify(attempt):
    assert (reply := attempt(rows=49))["verdict"] == "partial"
    assert (failed(reply), says(reply, "fewer than 50")) == (set(), True)
    assert attempt(rows=50)["verdict"] == "verified"


def test_too_few_rows_are_inconclusive_unless_even_they_show_that_the_model_fails(lab, attempt, model):
    def flipped(every):
        rows = model.rows(8, seed=every)
        turned = [row | {"answer": row["wrong"], "wrong": row["answer"]} for row in rows]
        return [turned[number] if number % every == 0 else row for number, row in enumerate(rows)]

    session = Session(lab, model.folder, "few")
    session.run("baseline", flipped(2))
    report = lab.write_report(investigation="few")
    assert (report["verdict"], says(report, "inconclusive")) == ("unverified", True)
    reply = attempt({"name": "half", "rows": flipped(2), "holdout": 1})
    assert (reply["verdict"], "behavior" in failed(reply), says(reply, "inconclusive")) == ("partial", True, True)
    assert attempt({"name": "all", "rows": flipped(1), "holdout": 1})["verdict"] == "failed"


def test_a_prior_for_the_answer_does_not_fail_a_real_effect(attempt, model):
    """The empty circuit copies the corrupt prompts' answers, and so always prefers a word to a token that is none."""
    rows = [row | {"wrong": planted.OPEN} for row in model.rows(200)]
    reply = attempt({"name": "prior", "rows": rows})
    assert (reply["verdict"], reply["checks"]["behavior"]["empty"] > 0.7) == ("verified", True)
    assert says(reply, "already prefers the answer")


def test_loosening_behavior_fails_nothing(attempt):
    assert attempt(thresholds={"behavior": 0.1})["verdict"] == "verified"


def test_attempts_at_one_program_are_pooled_however_it_is_written(attempt, model):
    mostly = model.program.replace("return tokens[1", "return '?' if int(tokens[2]) < 12 else tokens[1")
    replies = [attempt(predict=f"IDLE = {number}\n{mostly}", rows=50) for number in range(3)]
    hits = [hit for reply in replies for hit in record(reply)["per_row"]["agrees"]]
    close(replies[-1]["checks"]["agreement"]["value"], sum(hits) / 150)
    assert record(replies[-1])["pooled_with"] == {"program": ["v1", "v2"]}
    assert attempt()["verdict"] == "verified"


def test_another_program_takes_over_the_circuits_checks_and_a_repeat_adds_rows(attempt, model, monkeypatch):
    first = attempt()
    with monkeypatch.context() as patch:
        patch.setattr("glassbox.verify.attempt.measure_circuit", lambda *_: pytest.fail("it was measured again"))
        second = attempt(variables=model.variables)
        wrong = attempt(predict="def predict(tokens, prompt):\n    return tokens[0]")
    of_circuit = ("behavior", "alone", "ablated", "control")
    assert all(reply["checks"][name] == first["checks"][name] for reply in (second, wrong) for name in of_circuit)
    assert (second["verdict"], second["mechanism"], failed(wrong)) == ("verified", "confirmed", {"agreement"})
    assert says(second, "those of v1") and record(second)["members"] == record(first)["members"]
    assert set(record(second)["per_row"]["row"]).isdisjoint(record(first)["per_row"]["row"])
    assert set(record(second)["per_row"]["alone"]) == {None}

    again = record(attempt.session.lab.verify_hypothesis(repeat="v2", investigation="test"))
    assert again["pooled_with"]["circuit"] == ["v1"] and "circuit_measured_in" not in again
    folder = Path(first["record"]).parents[1]
    assert replay(Investigation(folder.parent, "test"), 1e-4, lambda *_: None).differing == {}


def test_a_circuit_is_measured_again_on_more_rows_or_under_another_ablation(attempt, model):
    attempt(rows=50)
    for number, changed in enumerate([{"rows": 64}, {"ablation": "resample"}]):
        assert "circuit_measured_in" not in record(attempt(predict=f"IDLE = {number}\n{model.program}", **changed))


def test_only_the_last_measurement_on_the_same_model_is_taken_over(attempt, model, tmp_path):
    lab = attempt.session.lab
    attempt()
    lab.verify_hypothesis(repeat="v1", rows=52, investigation="test")
    assert "circuit_measured_in" not in record(attempt(predict=f"IDLE = 1\n{model.program}"))
    lab.load_model(str(shutil.copytree(model.folder, tmp_path / "copy")), alias="other", investigation="test")
    assert "circuit_measured_in" not in record(attempt(predict=f"IDLE = 2\n{model.program}", model="other", rows=50))


def test_a_member_without_any_effect_so_far_gets_more_rows():
    assert is_undecided(Estimate(0, (0, 0))) and not is_undecided(Estimate(0.002, (0.001, 0.003)))


def test_a_circuit_at_a_position_that_a_step_names_is_measured_again(attempt, model):
    circuit = [f"{site.partition('@')[0]}@spot" for site in model.circuit]
    spots = (f"def spot(tokens, prompt):\n    return {index}\n{model.program}" for index in ("len(tokens) - 1", "1"))
    right, wrong = (attempt(predict=program, circuit=circuit) for program in spots)
    assert record(wrong)["evidence"]["alone"]["value"] < record(right)["evidence"]["alone"]["value"] / 2


def test_a_check_in_doubt_takes_more_rows_and_at_its_limit_is_inconclusive(lab, model):
    """The program misses one row in nine, which is just too many."""
    rows = model.rows(256)
    session, dataset = Session(lab, model.folder), {"name": "rows", "rows": rows, "holdout": 1}
    order = record(Session(lab, model.folder, "order").verify(dataset, model.program, model.circuit, rows=256))
    missed = order["per_row"]["text"][::9]
    source = model.program.replace("return tokens[1", f"return '?' if prompt in {missed} else tokens[1")
    reply = session.verify(dataset, source, model.circuit)
    agreement = reply["checks"]["agreement"]
    assert (reply["verdict"], record(reply)["looks"], agreement["inconclusive"]) == ("partial", [64, 128, 256], True)
    assert "agreement is inconclusive" in reply["next"]
    assert replay(Investigation(Path(reply["record"]).parents[2], "test"), 1e-4, lambda *_: None).differing == {}


def test_a_row_that_lacks_a_position_of_the_hypothesis_is_a_miss(attempt, model):
    rows = [row | {"positions": {"last": -1} if number % 3 else {}} for number, row in enumerate(model.rows(300))]
    dataset, at_last = {"name": "marked", "rows": rows}, [f"{head}@last" for head in model.stages[0]]
    for reply in (attempt(dataset, variables={"slot": at_last}), attempt(dataset, circuit=at_last + model.stages[1])):
        assert (reply["rows"], "agreement" in failed(reply), says(reply, "count as misses")) == (64, True, True)


def test_padding_is_reported(attempt, model):
    idle = [head for head in model.heads if head not in model.circuit][::4]
    reply = attempt(circuit=model.circuit + idle, details=True)
    assert (reply["padding"], says(reply, f"without {len(idle)} of its")) == (idle, True)
    assert attempt(details=True)["padding"] == []


def test_random_sets_have_the_circuits_layers(attempt, model, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "glassbox.verify.circuit.matched_sets", lambda *args, **more: drawn.extend(matched_sets(*args, **more)) or drawn
    )
    attempt()
    layers = sorted(int(head[0]) for head in model.circuit)
    assert [sorted(site.layer for site in sites) for sites in drawn] == [layers] * 63


def test_a_model_that_does_not_do_the_task_has_failed(attempt, model):
    flipped = [row | {"answer": row["wrong"], "wrong": row["answer"]} for row in model.rows(200)]
    assert attempt({"name": "flipped", "rows": flipped})["verdict"] == "failed"


def test_a_mean_that_still_carries_the_task_fails_behavior(attempt, model):
    same_answer = [r | {"corrupt": None} for r in model.rows(4000) if r["answer"] == 7]
    reply = attempt({"name": "sevens", "rows": same_answer})
    assert (reply["verdict"], reply["checks"]["behavior"]["empty"]) == ("failed", 1)
    assert {"behavior", "agreement"} <= failed(reply)
    assert says(reply, "a constant guess scores 1.00")


def test_a_template_with_one_answer_does_not_leak_it_into_the_mean(attempt, model):
    rows = [row | {"corrupt": None, "template": str(row["answer"])} for row in model.rows(1200)]
    reply = attempt({"name": "sorted", "rows": rows})
    assert (reply["verdict"], abs(reply["evidence"]["empty"]["value"]) < 1) == ("verified", True)


def test_a_cue_that_adds_a_token_does_not_leak_the_answer_into_the_mean(lab, tmp_path):
    """The model says whether a marker follows the first word, so a prompt's length gives the answer away."""
    builder = planted.Builder(0, 1)
    heads = builder.fetch(0, builder.read("position", lambda _: 1), lambda word: int(word == planted.OPEN), "output")
    draw, rows = random.Random(0), []
    for number in range(200):
        first, *rest = planted.words(4)(draw)
        sides, answer = [[first, *rest], [first, planted.OPEN, *rest]], number % 2
        rows.append({"prompt": sides[answer], "corrupt": sides[1 - answer], "answer": answer, "wrong": 1 - answer})
    source = f"def predict(tokens, prompt):\n    return str(int(tokens[1] == '{planted.OPEN}'))"
    session = Session(lab, builder.save(tmp_path / "model"))
    for name, of_rows in (("paired", rows[:100]), ("bare", [row | {"corrupt": None} for row in rows[100:]])):
        reply = session.verify({"name": name, "rows": of_rows, "holdout": 1}, source, planted.at_end(heads))
        assert (failed(reply), reply["evidence"]["empty"]["value"] < 1) == (set(), True)


def test_data_that_a_fixed_position_solves_is_flagged(attempt, model):
    one_order = [row for row in model.rows(800) if row["prompt"][0] % 4 == 2]
    assert says(attempt({"name": "one order", "rows": one_order}), "copying position 3 scores 1.00")
    assert not says(attempt(), "trivial")


def test_a_list_of_every_token_is_no_prediction(attempt):
    everything = "def predict(tokens, prompt):\n    return tokens[1:5]"
    assert attempt(predict=everything)["checks"]["agreement"]["value"] == 0


def test_the_scope_stands_beside_the_verdict(lab, plant):
    model = plant("adder")
    rows = {"name": "rows", "rows": model.rows(200), "candidates": True}
    reply = Session(lab, model.folder).verify(rows, model.program, [s for s in model.circuit if s in model.heads])
    assert reply["verdict"] == "verified"
    assert all(says(reply, words) for words in ("All MLPs were left on", "a choice between", "mechanism is untested"))
    assert "of unknown origin" in reply["provenance"]


def test_a_circuit_of_all_that_a_model_has_passes_only_if_it_needs_most_of_that(lab, plant):
    model = plant("adder")
    session, rows = Session(lab, model.folder), {"name": "rows", "rows": model.rows(300)}
    needed, padded = (session.verify(rows, model.program, sites) for sites in (["attn0", "attn1"], "heads"))
    assert (needed["checks"]["control"]["sets"], needed["verdict"]) == (0, "verified")
    assert (padded["checks"]["control"]["sets"], failed(padded)) == (0, {"control"})


def test_heads_at_positions(attempt, model):
    assert attempt(circuit=planted.at_end(model.circuit), variables=model.variables)["verdict"] == "verified"
    assert "alone" in failed(attempt(circuit=[f"{head}@0" for head in model.circuit]))


def test_edges(attempt, model):
    finders, movers = model.stages
    inputs = [f"embed->{head}.{kind}" for head in model.circuit for kind in "kv"]
    outputs = [f"{mover}->logits" for mover in movers]
    queries, keys = ([f"{finder}->{mover}.{kind}" for finder in finders for mover in movers] for kind in "qk")
    reply = attempt(circuit=inputs + queries + outputs, variables=model.variables)
    assert (reply["verdict"], reply["mechanism"]) == ("verified", "confirmed")
    assert "alone" in failed(attempt(circuit=inputs + keys + outputs))


def test_directions_are_checked_against_random_ones(lab, attempt, model):
    rows = [row | {"label": row["prompt"][0] % 4} for row in model.rows(100, seed=5)]
    for name, target in (("slot", "label"), ("word", "answer")):
        params = {"name": name, "sites": ["resid1"], "target": target, **({"positive": 3} if name == "word" else {})}
        lab.run_experiment("direction", {"name": "slots", "rows": rows, "holdout": 0}, params, investigation="test")
    rivals = [row | {"wrong": row["prompt"][1 + (row["prompt"][0] + 1) % 4]} for row in model.rows(300)]
    dataset = {"name": "rivals", "rows": rivals}
    reply = attempt(dataset, circuit=["resid1:slot@end"], variables={"slot": ["resid1:slot@end"]})
    assert (reply["verdict"], reply["mechanism"]) == ("verified", "confirmed")
    assert min(record(reply)["controls_ablated"]) > Thresholds().ablated
    assert {"alone", "ablated"} <= failed(attempt(dataset, circuit=["resid1:word@end"]))


@pytest.mark.parametrize(
    ("circuit", "verdict"),
    [
        ([f"freq{k}/{clock.PERIOD}" for k in clock.FREQUENCIES], "verified"),
        ([f"freq{k}/{clock.PERIOD}" for k in (2, 5)], "partial"),
    ],
)
def test_frequencies(lab, tmp_path, circuit, verdict):
    session = Session(lab, clock.save(tmp_path))
    assert session.verify({"name": "sums", "rows": clock.rows()}, clock.PROGRAM, circuit)["verdict"] == verdict


def test_neurons(lab, plant):
    """On rows whose left summand is 0 or 1, half of the table does the work."""
    model = plant("adder")
    rows = [row for row in model.rows(1600) if row["prompt"][0] % 4 < 2 and row["corrupt"][0] % 4 < 2]
    session, dataset = Session(lab, model.folder), {"name": "rows", "rows": rows}
    for first, verdict in ((0, "verified"), (8, "partial")):
        circuit = [f"mlp1.{first + neuron}" for neuron in range(8)]
        assert session.verify(dataset, model.program, circuit)["verdict"] == verdict


def test_prompts_of_any_length(attempt, model):
    def padded(prompt, count):
        return [*prompt[:-1], *[planted.OPEN] * count, prompt[-1]]

    rows = [
        row | {side: padded(row[side], number % 5) for side in ("prompt", "corrupt")}
        for number, row in enumerate(model.rows(200))
    ]
    reply = attempt({"name": "ragged", "rows": rows}, variables=model.variables)
    assert (reply["verdict"], reply["mechanism"], len(record(reply)["templates"])) == ("verified", "confirmed", 5)
