"""Whether the program predicts the model: on which rows that is asked, and what a program may read to do it."""

import random

import pytest
import transformers
from support import planted
from support.oracle import Oracle
from support.session import Session, refusal

EVEN, ODD = range(0, planted.WORDS, 2), range(1, planted.WORDS, 2)


def parity_model(folder, strength=lambda word: 1):
    """One head writes the first word's parity, which is also a direction in the embeddings."""
    builder = planted.Builder(0, 2, parity=2)
    signs = builder.read("token", lambda word: word % 2)
    signs *= builder.spaces["token"] @ signs.new_tensor(list(map(strength, range(planted.VOCABULARY))))[:, None]
    heads = builder.heads(0, builder.read("position", lambda _: 0), builder.read("position"), signs, "output")
    return builder.save(folder), planted.at_end(heads)


def parity_rows(count, first_words=range(planted.WORDS)):
    draw, rows = random.Random(0), []
    for _ in range(count):
        first, rest = draw.choice(first_words), planted.words(4)(draw)
        corrupt = [draw.choice(EVEN if first % 2 else ODD), *rest]
        rows.append({"prompt": [first, *rest], "corrupt": corrupt, "answer": first % 2, "wrong": 1 - first % 2})
    return [row | {"label": row["answer"]} for row in rows]


def program(output):
    return f"def predict(tokens, prompt):\n    return {output}\n"


def test_rows_on_which_the_model_is_indifferent_are_left_out_and_counted(lab, tmp_path):
    """On a quarter of the words the model has almost no preference, and the program says the opposite."""
    folder, heads = parity_model(tmp_path / "model", lambda word: 0.03 if word < 6 else 1)
    rows = parity_rows(64)
    source = program("str((int(tokens[0]) + (int(tokens[0]) < 6)) % 2)")
    dataset = {"name": "rows", "rows": rows, "holdout": 1, "candidates": True}
    reply = Session(lab, folder).verify(dataset, source, heads)
    agreement = reply["checks"]["agreement"]
    assert (agreement["value"], agreement["passed"], reply["first_misses"]) == (1, True, [])
    assert agreement["unclear_rows"] == sum(row["prompt"][0] < 6 for row in rows) > 8


@pytest.mark.parametrize(("output", "verdict"), [("str(int(tokens[0]) % 2)", "verified"), ("'1'", "partial")])
def test_a_single_answer_is_tested_against_its_counterfactuals(lab, tmp_path, output, verdict):
    folder, heads = parity_model(tmp_path / "model")
    reply = Session(lab, folder).verify({"name": "odd", "rows": parity_rows(200, ODD)}, program(output), heads)
    assert (reply["verdict"], reply["checks"]["agreement"]["on_counterfactuals"]) == (verdict, True)


def test_programs_that_differ_only_on_the_counterfactuals_are_not_pooled(lab, tmp_path):
    folder, heads = parity_model(tmp_path / "model")
    session, dataset = Session(lab, folder), {"name": "odd", "rows": parity_rows(800, ODD)}
    outputs = "'1'", "str(int(tokens[0]) % 2)", "'1'"
    replies = [session.verify(dataset, program(output), heads) for output in outputs]
    assert [reply["checks"]["agreement"]["value"] for reply in replies] == [0, 1, 0]


def test_the_best_constant_is_the_best_on_the_clear_rows(lab, tmp_path):
    """Most rows are even, but most of the clear ones are odd."""
    folder, heads = parity_model(tmp_path / "model", lambda word: 0.03 if word == 0 else 1)
    rows = parity_rows(20, [0]) + parity_rows(16, [2]) + parity_rows(28, ODD)
    dataset = {"name": "rows", "rows": rows, "holdout": 1, "candidates": True}
    reply = Session(lab, folder).verify(dataset, program("str(int(tokens[0]) % 2)"), heads)
    assert reply["checks"]["agreement"]["best_constant"] == pytest.approx(28 / (16 + 28), abs=1e-5)


def test_a_step_that_returns_a_token_for_a_lookup_can_be_interchanged(lab, tmp_path):
    folder, heads = parity_model(tmp_path / "model")
    session, dataset = Session(lab, folder), {"name": "rows", "rows": parity_rows(400)}
    session.run("direction", dataset, name="odd", sites=["resid0@0"], target="label", positive=1)
    source = "def word(tokens, prompt):\n    return tokens[0]\n"
    source += program("str(int(lookup('odd', word(tokens, prompt)) > 0))")
    word = session.verify(dataset, source, heads, variables={"word": heads})["variables"]["word"]
    assert (word["changed"]["value"], word["pairs"]) == (1, [64, 64])


@pytest.fixture
def with_direction(lab, tmp_path):
    """Saves the direction of parity at a site, and verifies a program that reads it at a position."""
    folder, heads = parity_model(tmp_path / "model")
    session, dataset = Session(lab, folder), {"name": "rows", "rows": parity_rows(400)}

    def attempt(site, position):
        session.run("direction", dataset, name="odd", sites=[site], target="label", positive=1)
        source = program(f"str(int(feature('odd', {position}) > 0))")
        return session.verify(dataset, source, heads)

    return attempt


def test_a_feature_may_be_read_at_the_cue(with_direction):
    reply = with_direction("resid0@0", 0)
    assert (reply["verdict"], reply["checks"]["features"]["value"]) == ("verified", 1)


@pytest.mark.parametrize(("site", "position"), [("resid2@end", -1), ("resid1@end", -1), ("resid1@end", 2)])
def test_a_feature_cannot_supply_the_answer_from_where_the_model_has_worked_it_out(with_direction, site, position):
    reply = with_direction(site, position)
    assert (reply["verdict"], reply["checks"]["agreement"]["value"]) == ("partial", 1)
    assert (reply["checks"]["features"]["value"] < 0.1, "off a feature" in reply["next"]) == (True, True)


def test_features_and_numeric_lookups_are_the_oracles_projections(gpt2, checkpoint):
    oracle = Oracle(checkpoint("gpt2"))
    rows = [{"prompt": [7, 270 + number, 300], "answer": 5, "label": number % 2} for number in range(12)]
    gpt2.run("direction", rows, name="mine", sites=["resid2@1"], target="label", positive=1)

    def stream(prompt):
        return oracle.run(prompt)[1]["resid2"][1]

    difference = sum((2 * row["label"] - 1) * stream(row["prompt"]) for row in rows)
    direction = difference / difference.norm()
    source = "def read(tokens, prompt):\n    return [feature('mine', 1), lookup('mine', tokens[1])]\n" + program("'a'")
    numbers = gpt2.run("program", rows, predict=source)["summary"]["numbers"]
    opening = transformers.AutoTokenizer.from_pretrained(checkpoint("gpt2")).bos_token_id or 0
    for name, first in (("feature", 7), ("lookup", opening)):
        expected = [float(stream([first, row["prompt"][1]]) @ direction) for row in rows]
        assert any(abs(value - max(expected)) < 1e-3 for value in numbers[f"{name} mine"]["highest"].values()), name


def test_a_feature_that_was_never_saved_is_refused_with_the_remedy(gpt2):
    rows = [{"prompt": [7, 8], "answer": 5}]
    assert "direction" in refusal(gpt2.run, "program", rows, predict=program("feature('none', 0)")).message
