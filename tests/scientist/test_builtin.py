"""The built-in scientist, on models whose circuits are known."""

import json
import random
from pathlib import Path

import pytest
from support.session import pairs

from glassbox.core.sites import Neuron
from glassbox.records.primitives import AttributionPatchingRecord
from glassbox.scientist.builtin import run
from glassbox.scientist.client import LabClient
from glassbox.scientist.request import Request
from glassbox.scientist.rules.search import Observation, search


@pytest.fixture
def investigate(lab, tmp_path):
    def investigate(model, rows, **options):
        (data := tmp_path / "rows.json").write_text(json.dumps(rows))
        outcome = run(lab, Request(str(model.folder), data=data, name="case", **options)).dump()
        return outcome, lab.notebook_read(investigation="case")

    return investigate


def test_where_no_rule_fits_it_says_so_and_still_finds_the_circuit(investigate, plant):
    model = plant("two_hops")
    outcome, _ = investigate(model, model.rows(160))
    assert (outcome["verdict"], sorted(outcome["circuit"])) == ("partial", sorted(model.circuit))
    assert "No rule in the search's language fits" in Path(outcome["report"]).read_text("utf-8")


@pytest.mark.parametrize(("task", "words"), [("pointer", "feed the queries of the mover"), ("adder", "MLPs mlp1 are")])
def test_it_recovers_a_planted_circuit_with_its_roles_and_steps(investigate, plant, task, words):
    model = plant(task)
    outcome, _ = investigate(model, model.rows(200))
    assert (outcome["verdict"], outcome["explains"], outcome["mechanism"]) == ("verified", "variables", "confirmed")
    assert "Not supported" not in Path(outcome["report"]).read_text("utf-8")
    assert sorted(outcome["circuit"]) == sorted(model.circuit)
    assert words in " ".join(Path(outcome["report"]).read_text("utf-8").split())


def test_it_stops_at_the_baseline_if_the_model_does_not_do_the_task(investigate, plant):
    model = plant("pointer")
    outcome, notebook = investigate(model, [r | {"answer": r["wrong"], "wrong": r["answer"]} for r in model.rows(60)])
    assert (outcome["verdict"], outcome["circuit"], notebook["budget"]["spent"]) == ("failed", [], 1)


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


NOUNS = [f" {noun}" for noun in ("key", "dog", "car", "book", "lamp", "tree", "door", "cup", "hat", "pen", "boat")]


def agreement(draw):
    subject, other = (noun + draw.choice(["", "s"]) for noun in draw.sample(NOUNS, 2))
    return ["The", subject, " near", " the", other], " are" if subject.endswith("s") else " is"


def addition(draw):
    a, b = draw.randrange(23), draw.randrange(23)
    return [str(a), str(b), "="], str((a + b) % 23)


def unrepeated(draw):
    a, b = draw.sample([" Ann", " Bob", " Cal", " Dee", " Eve", " Fay", " Gus", " Hal"], 2)
    return ["So", *[" then"] * draw.randrange(3), *draw.sample([a, b], 2), " met", b, " waved", " to"], a


def numbers(draw, count):
    return [str(number) for number in draw.sample(range(30), count)]


def pointer(draw):
    tokens = [*numbers(draw, 5), "="]
    return tokens, tokens[1 + int(tokens[0]) % 4]


def maximum(draw):
    tokens = numbers(draw, 5)
    return [*tokens, "="], max(tokens, key=int)


def lookup(draw):
    tokens, at = numbers(draw, 8), draw.randrange(0, 8, 2)
    return [*tokens, tokens[at], "="], tokens[at + 1]


@pytest.mark.parametrize("task", [agreement, addition, unrepeated, pointer, maximum, lookup])
def test_the_search_finds_a_rule_that_holds_on_new_rows(task):
    draw = random.Random(0)
    best = search([Observation(*task(draw)) for _ in range(128)], 0.9)[0]
    program = {}
    exec(best.rule.source(), program)
    assert all(program["predict"](tokens, "") == said for tokens, said in (task(draw) for _ in range(200)))


def test_a_table_that_only_memorises_does_not_fit():
    draw = random.Random(0)
    assert not search([Observation([f"w{n}", "="], draw.choice("abcdef")) for n in range(64)], 0.9)[0].fits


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
