"""Real GPT-2 against values that TransformerLens 4.5 gave on the same 16 prompts."""

import json
from pathlib import Path

import pytest
from support.session import Session, close

from glassbox import Lab

FOLDER = Path(__file__).parents[1] / "reference"
EXPECTED = json.loads((FOLDER / "ioi-16.gpt2.json").read_text())
PAIRS = {"name": "pairs", "path": str(FOLDER / "ioi-16.jsonl"), "holdout": 0}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("home")) as lab:
        yield Session(lab, "openai-community/gpt2", device="cpu")


def test_baseline(real):
    close(real.run("baseline", PAIRS)["summary"], EXPECTED["baseline"], 1e-3)


@pytest.mark.parametrize("primitive", ["activation_patching", "logit_attribution", "logit_lens"])
def test_effects(real, primitive):
    close(real.run(primitive, PAIRS, sites=list(EXPECTED[primitive]))["effects"], EXPECTED[primitive], 1e-3)


@pytest.mark.parametrize("mode", ["zero", "mean", "resample"])
def test_ablation(real, mode):
    expected = EXPECTED["ablated_logit_diff"][mode]
    found = {site: real.run("ablation", PAIRS, sites=[site], mode=mode)["summary"]["ablated"] for site in expected}
    close(found, expected, 1e-3)
