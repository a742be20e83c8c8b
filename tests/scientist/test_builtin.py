"""The built-in scientist, on models whose circuits are known."""

import json
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import clock, zoo
from support.planted import at_end
from support.session import pairs

from glassbox.core.sites import Neuron
from glassbox.records.primitives import AttributionPatchingRecord
from glassbox.scientist.builtin import run
from glassbox.scientist.client import LabClient
from glassbox.scientist.request import Request


@pytest.fixture
def investigate(lab, tmp_path):
    def investigate(model, rows, **options):
        (data := tmp_path / "rows.json").write_text(json.dumps(rows))
        outcome = run(lab, Request(str(model.folder), data=data, name="case", **options)).dump()
        return outcome, lab.notebook_read(investigation="case")

    return investigate


def report(outcome):
    return " ".join(Path(outcome["report"]).read_text("utf-8").split())


def members(outcome):
    return sorted({site.partition("@")[0] for site in outcome["circuit"]})


@pytest.mark.slow
def test_where_no_program_fits_the_flow_is_the_result(investigate, plant):
    model = plant("two_hops")
    outcome, _ = investigate(model, model.rows(160))
    assert (outcome["verdict"], outcome["circuit"]) == ("unverified", [])
    assert "The measured flow of information" in report(outcome)
    assert "move it from the cue to the last token" in report(outcome)
    assert model.stages[-1][0] in report(outcome).split("The flow of information")[1]
    assert "def predict" not in report(outcome)


@pytest.mark.parametrize(
    ("task", "words"), [("pointer", "feed the queries of the mover"), ("adder", "MLP mlp1 writes the answer")]
)
@pytest.mark.slow
def test_it_recovers_a_planted_circuit_with_its_roles_and_steps(investigate, plant, task, words):
    model = plant(task)
    outcome, _ = investigate(model, model.rows(200))
    assert (outcome["verdict"], outcome["mechanism"]) == ("verified", "confirmed")
    assert outcome["explains"] == {"pointer": "circuit", "adder": "variables"}[task]
    assert "Not supported" not in report(outcome)
    assert sorted(outcome["circuit"]) == sorted(at_end(model.circuit))
    assert words in report(outcome)


@pytest.mark.slow
def test_it_reads_a_class_off_a_real_model_and_the_program_holds_on_other_wordings(glassbox, tmp_path):
    partners = {"either": " or", "neither": " nor", "both": " and"}
    rows = [
        {
            "prompt": f"The {who} {verb} {cue} the {thing}",
            "answer": answer,
            "wrong": " or" if cue != "either" else " and",
        }
        for who in ("doctor", "pilot", "farmer", "singer")
        for verb in ("chose", "needed", "sold", "liked")
        for thing in ("map", "rice", "rope", "lamp", "soap", "bread")
        for cue, answer in partners.items()
    ]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    outcome = json.loads(
        glassbox("investigate", "EleutherAI/pythia-70m", "--data", data, "--name", "case", "--json").stdout
    )
    assert (outcome["verdict"], outcome["explains"]) == ("verified", "variables")
    assert "Not supported" not in report(outcome)
    prompts = [f"Both of us said that we would visit {cue} a very old city" for cue in partners]
    tried = json.loads(glassbox("try", "case", *prompts, "--json").stdout)
    assert [row["program"] for row in tried["rows"]] == list(partners.values())


def test_it_stops_at_the_baseline_if_the_model_does_not_do_the_task(investigate, plant):
    model = plant("pointer")
    outcome, notebook = investigate(model, [r | {"answer": r["wrong"], "wrong": r["answer"]} for r in model.rows(60)])
    assert (outcome["verdict"], outcome["circuit"], notebook["budget"]["spent"]) == ("failed", [], 1)


@pytest.mark.slow
def test_where_the_model_gets_only_some_rows_right_it_investigates_those_and_says_so(investigate, plant):
    model = plant("pointer")
    rows = [
        {"prompt": row["prompt"], "answer": row["wrong" if number % 2 else "answer"]}
        for number, row in enumerate(model.rows(400))
    ]
    outcome, _ = investigate(model, rows)
    assert (outcome["verdict"], members(outcome)) == ("verified", sorted(model.circuit))
    assert any(caveat.startswith("200 of the 400 rows were not investigated") for caveat in outcome["caveats"])


def test_an_answer_that_is_a_suffix_is_taken_as_it_was_written(investigate, tmp_path):
    model, tokenizer = zoo.build("gpt2"), zoo.tokenizer(adds_bos=False)
    prompts = [" ".join(words) for words in permutations(["the", "cat", "sat", "on", "mat", "park"], 3)]
    tops = [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].argmax() for prompt in prompts]
    rows = [{"prompt": prompt, "answer": tokenizer.decode(top)} for prompt, top in zip(prompts, tops, strict=True)]
    suffixes = [row for row in rows if row["answer"].isascii() and row["answer"].isalpha()]
    outcome, _ = investigate(SimpleNamespace(folder=zoo.save("gpt2", tmp_path / "model")), suffixes, budget=3)
    assert "no space was put before an answer" in report(outcome)
    assert "The model does the task" in report(outcome)
    assert outcome["verdict"] != "failed"


@pytest.mark.slow
def test_it_keeps_to_its_budget_and_continues_without_running_anything_twice(investigate, plant):
    model = plant("induction")
    _, notebook = investigate(model, model.rows(300), budget=3)
    assert notebook["budget"]["spent"] == 3
    outcome, notebook = investigate(model, model.rows(300))
    ran = [json.dumps([e["primitive"], e.get("params")]) for e in notebook["entries"] if e["kind"] == "experiment"]
    ran = [each for each in ran if "tokens" not in each]
    assert outcome["verdict"] == "verified"
    assert len(ran) == len(set(ran))
    assert investigate(model, model.rows(300))[1]["budget"] == notebook["budget"]


@pytest.mark.slow
def test_from_bare_rows_it_explains_the_circuit_and_its_program_holds_on_other_prompts(investigate, plant):
    model = plant("induction")
    outcome, _ = investigate(model, [{key: row[key] for key in ("prompt", "answer")} for row in model.rows(200)])
    assert (outcome["verdict"], outcome["explains"]) == ("verified", "circuit")
    assert members(outcome) == sorted(model.circuit)
    assert "feed the keys of the induction heads" in report(outcome)
    assert "Not supported" not in report(outcome)
    program = {}
    exec(Path(outcome["report"]).read_text("utf-8").split("```python")[1].split("```")[0], program)
    assert program["predict"](["7", "7", "3", "9", "1", "1", "4", "3"], "") == "9"


def test_its_client_gets_whole_records_by_site_and_runs_nothing_twice(gpt2, tmp_path):
    def ranked():
        client = LabClient(gpt2.lab, gpt2.name, gpt2.dataset(pairs()), say=print)
        record = client.run(AttributionPatchingRecord, sites="neurons")
        return record.id, client.effects(record)

    id, effects = ranked()
    stored = json.loads((tmp_path / f"home/test/records/{id}.json").read_bytes())["effects"]
    assert {site.name: effect for site, effect in effects.items() if isinstance(site, Neuron)} == stored
    assert len(stored) > 100
    assert ranked() == (id, effects)


@pytest.mark.slow
@pytest.mark.parametrize("companions", [False, True])
def test_it_tells_the_pizza_algorithm_from_the_clock(investigate, tmp_path, companions):
    """That model averages the operands' waves. With companions, its logits are nearly those of a clock."""
    (folder := tmp_path / "model").mkdir()
    outcome, _ = investigate(SimpleNamespace(folder=clock.save(folder, companions)), clock.rows())
    assert sorted(outcome["circuit"]) == [f"freq{k}/23" for k in ((3, 6, 7, 9) if companions else (3, 7))]
    tables = [name for name in ("CLOCK", "PIZZA", "COMPANION") if f"{name} = {{3: " in report(outcome)]
    assert tables == ["PIZZA", "COMPANION"][: 1 + companions]
