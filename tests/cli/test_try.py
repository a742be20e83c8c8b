"""`glassbox try` runs the reported program beside the model, on the user's own prompts."""

import json
import re
from pathlib import Path

import pytest
import transformers
from support.oracle import Oracle
from support.session import Session

from glassbox import Lab

PROGRAM = """\
def predict(tokens, prompt):
    if "park" in prompt:
        return None
    assert "mat" not in prompt, "no mats"
    return " Mary" if "Mary" in prompt else " John"
"""
PROMPTS = ["When Mary went to the", "John went to the park", "the cat sat on the", "When Mary went to the"]


@pytest.fixture
def tried(glassbox, checkpoint):
    rows = [{"prompt": f"{number} Mary sat", "answer": " Mary", "wrong": " John"} for number in range(12)]
    Session(Lab(), checkpoint("gpt2")).verify({"name": "rows", "rows": rows}, PROGRAM, ["0.1"])
    return lambda *arguments: json.loads(glassbox("try", "test", *arguments, "--json").stdout)


@pytest.fixture
def logits(checkpoint):
    """The model's logit for each token's text, by the oracle."""
    oracle, tokenizer = Oracle(checkpoint("gpt2")), transformers.AutoTokenizer.from_pretrained(checkpoint("gpt2"))

    def logits(prompt):
        last = oracle.run(tokenizer.encode(prompt))[0][-1]
        return {tokenizer.decode(token): float(last[token]) for token in last[: len(tokenizer)].argsort().tolist()}

    return logits


def test_each_prompt_gets_an_entry_in_order_and_nothing_is_stored(tried, logits):
    before = {path: path.read_bytes() for path in Path("investigations").rglob("*") if path.is_file()}
    found = tried(*PROMPTS)
    assert [(row["prompt"], row["program"]) for row in found["rows"]] == list(
        zip(PROMPTS, [" Mary", None, " John", " Mary"], strict=True)
    )
    said = [re.sub("<0x..>", "\ufffd", row["model"]) for row in found["rows"]]
    assert said == [max(of_row, key=of_row.get) for of_row in map(logits, PROMPTS)]
    assert before == {path: path.read_bytes() for path in Path("investigations").rglob("*") if path.is_file()}


def test_a_row_with_two_answers_is_a_choice_between_them(tried, logits):
    Path("rows.csv").write_text("prompt,answer,wrong\n" + "".join(f"{prompt}, Mary, John\n" for prompt in PROMPTS))
    found = tried("--data", "rows.csv")
    preferred = [max([" Mary", " John"], key=of_row.get) for of_row in map(logits, PROMPTS)]
    assert [row["model"] for row in found["rows"]] == preferred
    assert found["agreement"] == sum(row["program"] == row["model"] for row in found["rows"]) / len(PROMPTS)


def test_a_row_that_cannot_run_keeps_its_place(tried):
    rows = tried(PROMPTS[0], "the cat " * 400, PROMPTS[2])["rows"]
    assert [(row["program"], "problem" in row) for row in rows] == [(" Mary", False), (None, True), (" John", False)]


def test_the_text_marks_each_row(tried, glassbox):
    lines = glassbox("try", "test", *PROMPTS[1:3]).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["abstains", "DIFFERS", "The"]


def test_an_exception_is_an_abstention_and_is_shown(tried):
    (row,) = tried("the cat sat on the mat")["rows"]
    assert (row["program"], "no mats" in row["exception"]) == (None, True)


def test_what_is_missing_is_named(glassbox, checkpoint):
    Session(Lab(), checkpoint("gpt2"))
    assert "no program yet" in glassbox("try", "test", "a b").output
    assert "Give prompts" in glassbox("try", "test").output
