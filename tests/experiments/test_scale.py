"""What a model of many heads, or of few bits, needs: screens, narrowed edges, stored arrays and marks of noise."""

import csv
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import zoo
from support.session import Session, close, pairs, record, refusal

from glassbox.core.architecture import HookPoint
from glassbox.core.sites import component
from glassbox.methods import pruning
from glassbox.methods.screening import screen
from glassbox.notebook import arrays
from glassbox.notebook.investigation import Investigation
from glassbox.tools.replay import replay


def test_a_screen_finds_a_few_heads_among_a_thousand_in_few_interventions():
    heads = [component(HookPoint("head", layer), head) for layer in range(32) for head in range(32)]
    effects = {heads[5]: [1, 1], heads[700]: [0.5, -0.5], heads[701]: [0.2, 0.2], heads[1000]: [0.001, 0.001]}
    tried = []

    def effects_of(groups):
        tried.extend(groups)
        return np.array([np.sum([effects.get(head, [0, 0]) for head in group], 0) for group in groups])

    screened = screen(heads, effects_of, lambda strongest: 0.05 * strongest)
    assert screened.survivors == [heads[index] for index in (4, 5, 700, 701)]
    assert len(tried) == 32 + 2 * (4 + 4)
    close(sum(screened.weak.values()), effects[heads[1000]], 1e-9)


def test_a_screened_alignment_finds_the_same_carriers(lab, plant):
    model = plant("pointer")
    session, ((step, sites),) = Session(lab, model.folder), model.variables.items()
    asked = {"predict": model.program, "step": step, "sites": "heads@end", "together": True}
    whole, screened = (session.run("alignment", model.rows(64), **asked, screen=flag) for flag in (False, True))
    assert whole["summary"]["carriers"] == screened["summary"]["carriers"] == sites
    assert screened["effects"].keys() < whole["effects"].keys()
    assert "only in groups" in screened["notes"][-1]


@pytest.mark.parametrize("has_gradients", [True, False])
def test_pruning_by_bisection_and_by_groups_finds_a_planted_circuit(lab, plant, monkeypatch, has_gradients):
    model = plant("induction")
    session = Session(lab, model.folder)
    monkeypatch.setattr(pruning, "_EXACT_FLOPS", 0 if has_gradients else math.inf)
    by_steps = session.run("pruning", model.rows(32))["summary"]
    monkeypatch.setattr(pruning, "_MANY_PARTS", 2)
    monkeypatch.setattr(pruning, "_EXACT_FLOPS", 0)
    if not has_gradients:
        lab._models._opened[0].backend.offers -= {"gradients"}
    found = session.run("pruning", model.rows(32))["summary"]
    assert (found["circuit"], found["exact"]) == (by_steps["circuit"], False)
    assert {site.partition("@")[0] for site in found["circuit"]} >= {site.partition("@")[0] for site in model.circuit}


def test_pruning_does_not_run_the_circuits_that_the_gradient_rules_out(gpt2, monkeypatch):
    monkeypatch.setattr(pruning, "_EXACT_FLOPS", 0)
    executor, rows, circuits, works = gpt2.lab._models._opened[0].backend._executor, pairs((6,) * 8), [], []
    gpt2.run("ablation", rows, sites=["0.0"])  # This fills the cache.
    monkeypatch.setattr(pruning, "MIN_EFFECT", 10)  # Every part is weak, so most sets that are tried fail.
    for error in (pruning._GRADIENT_ERROR, 1e9):
        monkeypatch.setattr(pruning, "_GRADIENT_ERROR", error)
        before = executor.work
        circuits.append(gpt2.run("pruning", rows)["summary"])
        works.append(executor.work - before)
    assert all(abs(each["share"] - 1) <= 0.2 for each in circuits)
    assert works[0] < works[1]


def test_a_sweep_costs_no_more_for_each_row_when_the_cache_is_too_small_for_the_rows(lab, checkpoint, monkeypatch):
    monkeypatch.setattr("glassbox.execution.sweeps._ROW_TOKENS", 200)
    rows, works, records = pairs((12,) * 400), [], []
    for memory in (1, 0.005):  # The second holds the runs of about 80 prompts, and the outputs of 160.
        session = Session(lab, checkpoint("gpt2"), f"memory{memory}", memory=memory)
        executor = lab._models._opened[0].backend._executor
        before = executor.work
        records.append(session.run("activation_patching", rows, sites=["1.0", "1.1"]))
        works.append(executor.work - before)
    assert works[1] < 1.1 * works[0]
    for side in ("clean", "corrupt"):
        close(*(each["per_row"][side] for each in records))


def test_narrowed_edges_have_the_same_scores_and_their_circuit_is_what_ablation_measures(gpt2):
    rows, asked = pairs((5, 5, 7, 7)), {"sizes": [0.5], "steps": 1}
    whole, narrowed = (gpt2.run("edge_circuit", rows, **asked, heads=count) for count in (12, 5))
    assert len({edge.split("->")[0] for edge in narrowed["effects"] if edge[0].isdigit()}) == 5
    close(whole["effects"], narrowed["effects"], 1e-5)
    ((count, share),) = narrowed["summary"]["faithfulness"].items()
    strongest = sorted(narrowed["effects"], key=lambda edge: -abs(narrowed["effects"][edge]))[: int(count)]
    others = [row for row, scored in zip(rows, narrowed["per_row"]["scored"], strict=True) if not scored]
    close(gpt2.run("ablation", others, sites=strongest, mode="resample", keep=True)["summary"]["share"], share)


@pytest.mark.slow
def test_a_model_of_1024_heads_has_edges_and_rows_for_every_head(lab):
    shape = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 2}
    session, rows = Session(lab, zoo.build("llama", **shape)), pairs((3, 3))
    found = session.run("edge_circuit", rows, sizes=[0.1], steps=1, heads=32)
    assert "992 weakest heads" in str(found["notes"])
    assert len(session.run("attribution_patching", rows)["per_row"]["change"]) == 1024


def test_large_blocks_are_stored_as_arrays_and_read_back_whole(gpt2, tmp_path, monkeypatch):
    rows, lab = pairs(), gpt2.lab
    as_json = gpt2.run("attribution_patching", rows, sites="neurons")
    monkeypatch.setattr(arrays, "_LARGE", 100)
    reply = lab.run_experiment("attribution_patching", gpt2.dataset(rows), {"sites": "neurons"}, investigation="test")
    stored = record(reply)
    assert (as_json["format"], stored["format"], stored["per_row"]["change"]) == (1, 2, None)
    assert stored["effects"] == as_json["effects"]

    shutil.make_archive(tmp_path / "packed.records", "zip", tmp_path / "home/test")
    for investigation in (Investigation(tmp_path / "home", "test"), Investigation(tmp_path, "packed")):
        whole = investigation.record(investigation.entry(reply["id"])).dump()
        assert all(whole[key] == as_json[key] for key in ("effects", "effect_intervals", "per_row"))
    assert replay(Investigation(tmp_path / "home", "test"), 1e-6, lambda *_: None).differing == {}
    Path(reply["record"]).with_suffix(".npz").write_bytes(b"changed")
    assert refusal(lab.notebook_read, reply["id"], investigation="test").code == "damaged"


def test_effects_within_the_rounding_of_16_bits_are_marked(lab, tmp_path):
    zoo.build("llama").bfloat16().save_pretrained(folder := tmp_path / "model")
    rows, sites = pairs((7,) * 32), ["resid0", *(f"mlp2.{neuron}" for neuron in range(20)), "mlp0", "0.1"]
    full = Session(lab, folder, "full").run("activation_patching", rows, sites=sites)
    assert "rounding_noise" not in full and "within_noise" not in json.dumps(full)

    half = Session(lab, folder, precision="bfloat16").run("activation_patching", rows, sites=sites)
    noise = half["rounding_noise"]
    errors = {site: abs(half["effects"][site] - full["effects"][site]) for site in sites}
    assert noise / 10 < np.quantile(list(errors.values()), 0.9) < noise
    marked = {each["site"] for each in half["strongest"] if each.get("within_noise")}
    assert marked == {site for site in sites if abs(half["effects"][site]) <= noise}
    assert marked and "resid0" not in marked
    assert f"{len(marked)} of {len(sites)} effects are within the rounding noise of bfloat16" in str(half["notes"])
    with Path(lab.get_plot(half["id"], format="csv", investigation="test")["path"]).open() as table:
        assert sum(line["within_noise"] == "True" for line in csv.DictReader(table)) == len(marked)
