"""Files that other projects wrote, with GPT-2's values from plain transformers, one prompt at a time.

`GLASSBOX_TEST_DATA` names a folder with the first 300 records of BLiMP's distractor_agreement_relational_noun
(Warstadt et al. 2020), feature-circuits' nounpp_test (Marks et al. 2024) and EAP-IG's greater_than_data (Hanna 2024).
"""

import csv
import os
from pathlib import Path

import pytest
from support.session import Session, close

from glassbox import Lab

FOLDER = Path(os.environ.get("GLASSBOX_TEST_DATA", ""))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("GLASSBOX_TEST_DATA" not in os.environ, reason="GLASSBOX_TEST_DATA names no folder"),
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("home")) as lab:
        yield Session(lab, "openai-community/gpt2", device="cpu")


def test_answers_without_their_space_and_of_several_tokens(real):
    path = FOLDER / "blimp_distractor_agreement_relational_noun.jsonl"
    found = real.run("baseline", {"name": "blimp", "path": str(path), "holdout": 0})
    assert found["rows"] == 300
    close(found["summary"], {"clean": 2.0590, "prefers": 268 / 300}, 1e-3)


def test_json_lines_under_another_name_with_unequal_pairs(real):
    found = real.run("baseline", {"name": "marks", "path": str(FOLDER / "marks_nounpp_test.json"), "holdout": 0})
    assert found["rows"] == 300
    close(found["summary"], {"clean": 3.2814, "corrupt": -3.1714}, 1e-3)


def test_answer_sets(real):
    years = [f"{year:02}" for year in range(100)]
    with (FOLDER / "eapig_greater_than_data.csv").open(newline="") as file:
        records = [(each, int(each["label"]) + 1) for each in csv.DictReader(file)]
    rows = [
        {"prompt": r["clean"], "corrupt": r["corrupted"], "answer": years[n:], "wrong": years[:n]} for r, n in records
    ]
    close(real.run("baseline", rows, metric="prob_diff")["summary"], {"clean": 0.8102, "corrupt": -0.3801}, 1e-3)
