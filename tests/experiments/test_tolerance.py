"""A sweep with a tolerance is exact. In a 16-bit model, it computes in float32."""

import numpy as np
import pytest
from support import zoo
from support.oracle import Oracle
from support.session import Session, close, pairs, refusal

ROWS = pairs((7, 7, 9, 9, 12, 12))
SWEEP = {"sites": "heads", "positions": [-3, -2, -1]}


@pytest.mark.parametrize(
    ("primitive", "params"),
    [
        ("activation_patching", SWEEP),
        ("ablation", {**SWEEP, "each": True, "held": "0.0"}),
        ("path_patching", {"senders": [f"0.{h}@{-p}" for h in range(4) for p in range(1, 9)], "receivers": "1.0.v"}),
    ],
)
def test_a_tolerance_changes_no_effect_in_float32(gpt2, primitive, params):
    found, exact = (gpt2.run(primitive, ROWS[2:], **params, tolerance=tolerance) for tolerance in (0.02, 0))
    close(found["effects"], exact["effects"], 1e-5)
    assert (found["arithmetic"]["served"], found["arithmetic"]["error"]) == ("float32", 0)


def test_a_tolerance_is_refused_where_it_means_nothing(llama):
    assert "each" in refusal(llama.run, "ablation", ROWS, sites="0.0", tolerance=1).message
    assert refusal(llama.run, "activation_patching", ROWS, tolerance=-1).code == "bad_argument"


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_16_bit_models_small_effects_rise_above_its_rounding(lab, tmp_path, name):
    zoo.build(name).bfloat16().save_pretrained(tmp_path / "narrow")
    zoo.build(name).bfloat16().float().save_pretrained(tmp_path / "wide")
    oracle, session = Oracle(tmp_path / "wide"), Session(lab, tmp_path / "narrow", precision="bfloat16")
    sites = [f"mlp1.{neuron}" for neuron in range(32)]

    def change(row, site):
        patch = oracle.replacing([site], oracle.run(row["prompt"])[1])
        return oracle.logit_diff(row["corrupt"], row, patch) - oracle.logit_diff(row["corrupt"], row)

    expected = [[change(row, site) for row in ROWS[:2]] for site in sites]
    own, fine, own_again = (
        session.run("activation_patching", ROWS[:2], sites=sites, tolerance=each) for each in (0, 1, 0)
    )
    of_own, of_fine = (np.abs(np.subtract([*each["per_row"]["change"].values()], expected)) for each in (own, fine))
    assert of_fine.mean() < of_own.mean() / 10
    assert fine["arithmetic"]["served"] == "float32" and "rounding_noise" not in fine
    assert own_again["effects"] == own["effects"]


def test_a_16_bit_models_gap_is_in_float32_too_and_wide_layers_may_be_held(lab, tmp_path):
    zoo.build("llama", hidden_size=256).bfloat16().save_pretrained(tmp_path / "narrow")
    session = Session(lab, tmp_path / "narrow", precision="bfloat16")
    close(session.run("activation_patching", ROWS, sites="resid0", tolerance=0.001)["effects"]["resid0"], 1)
    held = session.run("activation_patching", ROWS, sites="resid0", held=["1.0", "1.1"], held_mode="zero", tolerance=1)
    close(held["effects"]["resid0"], 1)
