"""A sweep with a tolerance stays within it, says how it was computed, and leaves the model as it was.

Which arithmetic is quicker depends on the machine, so these tests say which is. Its accuracy does not.
"""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from support import zoo
from support.oracle import Oracle
from support.session import Session, close, pairs, refusal

from glassbox.backends.hooked import differences
from glassbox.notebook.investigation import Investigation
from glassbox.tools.replay import replay

ROWS = pairs((7, 7, 9, 9, 12, 12))
SWEEP = {"sites": "heads", "positions": [-3, -2, -1]}
KINDS = ["bfloat16", pytest.param("int8", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="for CPUs"))]


@pytest.fixture
def quicker(monkeypatch):
    monkeypatch.setattr("glassbox.experiments.methods.tolerance._FEWEST_RUNS", 64)
    return lambda *kinds: monkeypatch.setattr("glassbox.backends.hooked.tolerant.quicker_kinds", lambda *_: [*kinds])


def errors(found, expected):
    return np.abs([found["effects"][site] - effect for site, effect in expected["effects"].items()])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "neox-parallel", "gemma2"])
def test_differences_in_fewer_bits_stay_within_the_tolerance(lab, checkpoint, quicker, name, kind):
    quicker(kind)
    session = Session(lab, checkpoint(name))
    exact = session.run("activation_patching", ROWS, **SWEEP)
    tolerance = abs(exact["strongest"][0]["effect"]) / 5  # A random model's gap may be small, and its effects large.
    found = session.run("activation_patching", ROWS, **SWEEP, tolerance=tolerance)
    assert "arithmetic" not in exact
    assert (found["arithmetic"]["served"], found["arithmetic"]["missed"]) == (kind, {})
    assert 0 < found["arithmetic"]["error"] < tolerance / 2 and 1e-6 < errors(found, exact).max() < tolerance
    strongest = exact["strongest"][0]["site"]
    close(found["effects"][strongest], exact["effects"][strongest], tolerance / 1000)
    assert f"computed in {kind}" in found["notes"][-1]


@pytest.mark.parametrize("kind", differences.PRODUCTS)
def test_the_error_is_a_share_of_the_change(kind):
    torch.manual_seed(0)
    linear = torch.nn.Linear(256, 64)
    changes, outputs = torch.randn(8, 256) * torch.logspace(-4, 3, 8)[:, None], torch.zeros(8, 64)
    expected = changes.double() @ linear.weight.detach().double().T
    found = differences.PRODUCTS[kind](linear)(changes.clone(), outputs)
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


@pytest.mark.parametrize(
    ("primitive", "params"),
    [
        ("ablation", {**SWEEP, "each": True, "held": "0.0"}),
        ("path_patching", {"senders": [f"0.{h}@{-p}" for h in range(4) for p in range(1, 9)], "receivers": "1.0.v"}),
    ],
)
def test_the_other_sweeps(gpt2, quicker, primitive, params):
    quicker("bfloat16")
    found, exact = (gpt2.run(primitive, ROWS[2:], **params, tolerance=tolerance) for tolerance in (0.02, 0))
    assert found["arithmetic"]["served"] == "bfloat16" and 0 < errors(found, exact).max() < 0.02


def test_a_miss_goes_on_to_finer_arithmetic_and_in_the_end_to_the_exact_sweep(gpt2, quicker, monkeypatch):
    quicker("int8", "bfloat16")
    monkeypatch.setitem(differences.PRODUCTS, "int8", lambda module: lambda changes, outputs: outputs)
    exact = gpt2.run("activation_patching", ROWS, **SWEEP)
    loose = abs(exact["strongest"][0]["effect"]) / 20
    finer, strict = (gpt2.run("activation_patching", ROWS, **SWEEP, tolerance=each) for each in (loose, 1e-7))
    assert (finer["arithmetic"]["served"], list(finer["arithmetic"]["missed"])) == ("bfloat16", ["int8"])
    assert (strict["arithmetic"]["served"], list(strict["arithmetic"]["missed"])) == ("float32", ["int8", "bfloat16"])
    close(strict["effects"], exact["effects"], 1e-5)


def test_where_nothing_is_gained_the_sweep_is_exact_and_says_why(gpt2, llama, quicker):
    quicker()
    assert (
        "no cheaper arithmetic is quicker" in gpt2.run("activation_patching", ROWS, **SWEEP, tolerance=1)["notes"][-1]
    )
    quicker("bfloat16")
    assert "fewer than 32 sites" in llama.run("activation_patching", ROWS, tolerance=1)["notes"][-1]
    assert "sites times rows" in llama.run("activation_patching", ROWS[:1], **SWEEP, tolerance=1)["notes"][-1]
    assert "each" in refusal(llama.run, "ablation", ROWS, sites="0.0", tolerance=1).message
    assert refusal(llama.run, "activation_patching", ROWS, tolerance=-1).code == "bad_argument"


def test_an_approximate_sweep_is_marked_in_its_exports_and_replays_with_other_arithmetic(gpt2, quicker, tmp_path):
    quicker("bfloat16")
    found = gpt2.run("activation_patching", ROWS, **SWEEP, tolerance=1, by="template")
    for format, mark in (("csv", "bfloat16"), ("svg", "approximate, by bfloat16")):
        assert mark in Path(gpt2.lab.get_plot(found["id"], format=format, investigation="test")["path"]).read_text(
            "utf-8"
        )
    quicker()
    assert replay(Investigation(tmp_path / "home", "test"), 1e-5, lambda *_: None).differing == {}


@pytest.mark.parametrize("kinds", [["bfloat16"], []])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_16_bit_models_small_effects_rise_above_its_rounding(lab, tmp_path, quicker, name, kinds):
    quicker(*kinds)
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
    assert fine["arithmetic"]["served"] == [*kinds, "float32"][0] and "rounding_noise" not in fine
    assert own_again["effects"] == own["effects"]


def test_a_16_bit_models_gap_is_in_float32_too_and_wide_layers_may_be_held(lab, tmp_path, quicker):
    quicker()
    zoo.build("llama", hidden_size=256).bfloat16().save_pretrained(tmp_path / "narrow")
    session = Session(lab, tmp_path / "narrow", precision="bfloat16")
    close(session.run("activation_patching", ROWS, sites="resid0", tolerance=0.001)["effects"]["resid0"], 1)
    held = session.run("activation_patching", ROWS, sites="resid0", held=["1.0", "1.1"], held_mode="zero", tolerance=1)
    close(held["effects"]["resid0"], 1)


def test_each_group_is_exported_with_its_own_arithmetic(gpt2, quicker):
    quicker("bfloat16")
    found = gpt2.run("activation_patching", ROWS[1:], **SWEEP, tolerance=100, by="template")
    path = gpt2.lab.get_plot(found["id"], format="csv", investigation="test")["path"]
    lines = csv.DictReader(Path(path).read_text("utf-8-sig").splitlines())
    served = {line["group"]: line["arithmetic"] for line in lines}
    assert served == {"": "bfloat16", "7 tokens": "float32", "9 tokens": "bfloat16", "12 tokens": "bfloat16"}
