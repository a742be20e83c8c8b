"""Only rows that nothing has used count as unseen, and each is spent once."""

import json

import pytest
from support.session import Session, record, refusal

TEMPLATES = {
    "name": "drawn",
    "templates": ["{a} {b} {c} {d} {e} 25", "{a} {b} {c} {d} {e} 24 25"],
    "slots": {"word": list(range(24))},
    "fill": {name: f"word{number}" for number, name in enumerate("abcde")},
    "answer": "{b}",
    "wrong": "{c}",
    "count": 40,
}


@pytest.fixture
def model(plant):
    return plant("pointer")


@pytest.fixture
def pointer(lab, model):
    return Session(lab, model.folder)


def prompts(reply):
    return set(record(reply)["per_row"]["text"])


def test_each_attempt_spends_fresh_rows_until_none_are_left(pointer, model):
    dataset = {"name": "rows", "rows": model.rows(300)}
    working = set(pointer.run("tokens", dataset)["per_row"]["text"])
    replies = [pointer.verify("rows", model.program, model.circuit) for _ in range(3)]
    assert [(r["attempt"], r["rows"], r["verdict"]) for r in replies] == [
        (1, 64, "verified"),
        (2, 64, "verified"),
        (3, 22, "partial"),
    ]
    assert len(working.union(*map(prompts, replies))) == 300
    error = refusal(pointer.verify, "rows", model.program, model.circuit)
    assert (error.code, "holdout 1" in error.message) == ("no_sealed_rows", True)


@pytest.mark.parametrize("side", ["prompt", "corrupt"])
def test_a_prompt_that_ran_under_another_name_is_not_unseen(pointer, model, side):
    rows = model.rows(100)
    pointer.run("baseline", [new | {side: old["prompt"]} for new, old in zip(model.rows(70, 1), rows, strict=False)])
    assert pointer.verify({"name": "again", "rows": rows, "holdout": 1}, model.program, model.circuit)["rows"] == 30


def test_templates_draw_fresh_rows_for_every_attempt(pointer, model):
    working = set(pointer.run("tokens", TEMPLATES)["per_row"]["text"])
    drawn = [prompts(pointer.verify("drawn", model.program, model.circuit)) for _ in range(2)]
    assert len(working.union(*drawn)) == 20 + 64 + 64


@pytest.mark.parametrize(("split_by", "group"), [("template", len), ("a", lambda words: words[0])])
def test_a_grouped_split_keeps_whole_groups_for_verification(pointer, model, split_by, group):
    working = pointer.run("tokens", TEMPLATES | {"split_by": split_by})["per_row"]["text"]
    reply = pointer.verify("drawn", model.program, model.circuit)
    assert reply["rows"] >= 64
    assert {group(text.split()) for text in working}.isdisjoint(group(text.split()) for text in prompts(reply))
    assert any(f"The split is by {split_by}" in caveat for caveat in reply["caveats"])


def test_the_notebook_never_shows_a_sealed_row(pointer, model):
    pointer.run("tokens", {"name": "rows", "rows": model.rows(128)})
    shown = [pointer.lab.notebook_read(id, "rows", investigation="test") for id in ("d1",)]
    shown = json.dumps([*shown, pointer.lab.notebook_read(investigation="test")])
    assert refusal(pointer.lab.notebook_read, "d1", "sealed[0]", investigation="test").code == "not_found"
    assert not any(f'"{text}"' in shown for text in prompts(pointer.verify("rows", model.program, model.circuit)))


def test_a_program_that_fails_on_working_rows_spends_nothing(pointer, model):
    dataset = {"name": "rows", "rows": model.rows(128)}
    error = refusal(pointer.verify, dataset, "def predict(tokens, prompt):\n    return tokens[99]", model.circuit)
    assert (error.code, "line 2" in error.message, "on row" in error.message) == ("bad_program", True, True)
    reply = pointer.verify(dataset, model.program, model.circuit)
    assert (reply["attempt"], reply["rows"], reply["budget"]["spent"]) == (1, 64, 1)


def test_a_failure_on_sealed_rows_is_a_miss_that_is_named(pointer, model):
    dataset = {"name": "rows", "rows": model.rows(64), "holdout": 1}
    reply = pointer.verify(dataset, "def predict(tokens, prompt):\n    return answer", model.circuit)
    assert reply["checks"]["agreement"]["value"] == 0
    assert any("failed on 64 rows" in caveat and "line 2" in caveat for caveat in reply["caveats"])


@pytest.mark.parametrize("options", [{"system": "Be brief."}, {"blank": "text"}, {"choices": "letters"}])
def test_a_row_that_has_been_open_stays_seen_under_options_that_change_its_tokens(gpt2, options):
    rows = [{"prompt": f"{number} or ___ sat", "choices": ["Mary", "John"], "answer": "A"} for number in range(40)]
    dataset = {"rows": rows, "choices": "text", "blank": "cut", "space": True}
    working = gpt2.run("tokens", dataset | {"name": "first"})["per_row"]["row"]
    again = dataset | {"name": "again", "holdout": 1, **options}
    reply = gpt2.verify(again, "def predict(tokens, prompt):\n    return ' Mary'", ["0.1"])
    assert sorted(record(reply)["per_row"]["row"] + working) == list(range(40))
