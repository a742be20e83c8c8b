"""Among candidates, a program may name a class of words. This model raises all words of its first word's parity."""

import json
import random
from types import SimpleNamespace

import pytest
from support.planted import VOCABULARY, WORDS, Builder, at_end, words
from support.session import Session

from glassbox.methods.model_output import forced_choice
from glassbox.programs.outputs import SetOutput, chosen_candidate
from glassbox.scientist.builtin import run
from glassbox.scientist.request import Request

PROGRAM = (
    "def parity(tokens, prompt):\n    return int(tokens[{at}]) % 2\n\n"
    "def predict(tokens, prompt):\n    return [str(word) for word in range({words}) if {test}]\n"
)
SAME = "word % 2 == parity(tokens, prompt)"


@pytest.fixture
def planted(tmp_path):
    model = Builder(0, 2, parity=2)
    heads = model.fetch(0, model.read("position", lambda _: 0), lambda word: word % 2, "parity")
    mlp = model.table(1, "parity", "position", lambda parity, _: parity)
    model.state["unembed.W_U"] = model.state["unembed.W_U"][:, [word % 2 for word in range(VOCABULARY)]]
    draw, rows = random.Random(0), []
    for _ in range(500):
        prompt = words(4)(draw)
        answer, wrong = (draw.choice(range(parity % 2, WORDS, 2)) for parity in (prompt[0], prompt[0] + 1))
        rows.append({"prompt": prompt, "answer": answer, "wrong": wrong})
    return model.save(tmp_path / "model"), rows, at_end(heads), at_end(mlp)


@pytest.fixture
def attempt(lab, planted):
    folder, rows, heads, mlp = planted
    session = Session(lab, folder)

    def attempt(test=SAME, at=0, sites=None, candidates=True, rows=rows):
        dataset, predict = (
            {"name": "rows", "rows": rows, "candidates": candidates},
            PROGRAM.format(at=at, words=WORDS, test=test),
        )
        return session.verify(dataset, predict, heads + mlp, variables={"parity": sites} if sites else {})

    return attempt


def test_the_true_class_is_verified_and_its_step_confirmed_only_where_it_lives(attempt, planted):
    heads = planted[2]
    idle = next(f"0.{head}@end" for head in range(8) if f"0.{head}@end" not in heads)
    right, misplaced = attempt(sites=heads), attempt(sites=[idle])
    assert (right["verdict"], right["explains"]) == ("verified", "variables")
    assert (misplaced["verdict"], misplaced["mechanism"]) == ("partial", "refuted")


@pytest.mark.parametrize(
    ("fault", "most"),
    [({"test": "True"}, 0), ({"test": f"not {SAME}"}, 0), ({"at": 1}, 0.7), ({"candidates": False}, 0)],
    ids=["every word", "the other class", "another cue", "no candidates"],
)
def test_a_class_that_is_not_the_models_misses(attempt, fault, most):
    assert attempt(**fault)["checks"]["agreement"]["value"] <= most


def test_a_list_of_the_words_that_are_always_right_is_no_better_than_a_constant(attempt, planted):
    even = [row for row in planted[1] if row["answer"] % 2 == 0]
    agreement = attempt(rows=even)["checks"]["agreement"]
    assert (agreement["value"], agreement["passed"]) == (1, False)


@pytest.mark.slow
def test_the_built_in_scientist_finds_the_classes_from_bare_rows(lab, planted, tmp_path):
    folder, rows, heads, _ = planted
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    outcome = run(lab, Request(str(folder), data=data, name="case")).dump()
    assert (outcome["verdict"], outcome["mechanism"]) == ("verified", "confirmed")
    assert set(heads) <= set(outcome["circuit"])


def test_a_program_of_texts_is_not_held_against_a_class_that_memorizes_the_answers(lab, plant):
    model = plant("pointer")
    rows = [row for row in model.rows(1500) if row["answer"] < WORDS // 2 <= row["wrong"]][:300]
    dataset = {"name": "rows", "rows": rows, "candidates": True}
    found = Session(lab, model.folder).verify(dataset, model.program, model.circuit)
    assert found["verdict"] == "verified" and found["checks"]["agreement"]["best_constant"] < 0.3


def test_a_class_selects_a_candidate_by_its_first_token_unless_another_starts_alike():
    def chosen(answer, wrong, words):
        rows = SimpleNamespace(dataset=SimpleNamespace(spec=SimpleNamespace(candidates=True)))
        row, tokenizer = SimpleNamespace(answers=(answer,), wrongs=(wrong,)), SimpleNamespace(piece="abcd".__getitem__)
        return chosen_candidate(SetOutput(words), forced_choice(rows, row, tokenizer))

    assert chosen((0, 2), (1, 2), ("a", "d")) == chosen((0, 2), (1, 2), ("a", "ac")) == (0, 2)
    assert chosen((0, 2), (0, 3), ("a", "d")) is None
