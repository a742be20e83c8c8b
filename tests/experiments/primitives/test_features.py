"""An SAE's features as sites, against the oracle."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.oracle import Oracle
from support.saes import Sae
from support.session import Session, close, pairs, record, refusal

from glassbox.notebook.investigation import Investigation
from glassbox.tools.call import call
from glassbox.tools.replay import replay

ROWS = pairs((7, 7, 7, 12, 12))


@pytest.fixture(scope="module")
def model(checkpoint):
    return Oracle(checkpoint("gpt2"))


@pytest.fixture(params=[0, 12], ids=["jumprelu", "topk"])
def sae(request, gpt2, tmp_path):
    made = Sae.random(32, k=request.param)
    source = made.save(tmp_path / ("h.0" if made.k else "scope-res/layer_0"))
    made.loaded = gpt2.run("sae", ROWS, name="s", source=source)
    return made


def stream(model, ids):
    return model.run(ids)[1]["resid1"]


def marked(length, *features):
    chosen = torch.zeros(length, 48, dtype=torch.bool)
    for at, feature in features:
        chosen[at, feature] = True
    return chosen


def test_loading_reports_sparsity_and_reconstruction(model, sae):
    read, summary = torch.cat([stream(model, row["prompt"])[1:] for row in ROWS]), sae.loaded["summary"]
    spliced = {"resid1": lambda x: torch.cat([x[:1], (x - sae.error(x))[1:]])}
    assert (summary["site"], summary["features"]) == ("resid1", 48)
    close(summary["active"], (sae.encode(read) > 0).sum(1).float().mean())
    close(summary["explained"], 1 - sae.error(read).square().sum() / (read - read.mean(0)).square().sum())
    close(sae.loaded["per_row"]["spliced"], [model.logit_diff(row["prompt"], row, spliced) for row in ROWS])


def test_patching_and_its_estimate(gpt2, model, sae):
    exact, estimated = (
        gpt2.run(primitive, ROWS, sites="resid1:s.*")["per_row"]["change"]
        for primitive in ("activation_patching", "attribution_patching")
    )
    for number, row in enumerate(ROWS):
        clean, corrupt = (stream(model, row[side]) for side in ("prompt", "corrupt"))
        steps = {str(f): (sae.encode(clean) - sae.encode(corrupt))[:, [f]] * sae.decoder[f] for f in range(6)}
        for name, step in (steps | {"error": sae.error(clean) - sae.error(corrupt)}).items():
            share = torch.zeros((), requires_grad=True)
            before, after = (
                model.logit_diff(row["corrupt"], row, {"resid1": lambda x, d=size * step: x + d}) for size in (share, 1)
            )
            close(exact[f"resid1:s.{name}"][number], (after - before).item())
            close(estimated[f"resid1:s.{name}"][number], torch.autograd.grad(before, share)[0])


@pytest.mark.parametrize("mode", ["zero", "resample", "mean"])
def test_ablation_keeps_the_error_term(gpt2, model, sae, mode):
    members = {
        "resid1:s.1": (slice(None), 1),
        "resid1:s.2@end": (-1, 2),
        "resid1:s.3@3": (3, 3),
        "resid1:s.4@-1": (-1, 4),
    }

    def expected(chosen):
        for row in ROWS:
            donors = [
                r["corrupt"] for r in ROWS if (len(r["prompt"]) == len(row["prompt"]) if mode == "mean" else r is row)
            ]
            values = torch.stack([sae.encode(stream(model, ids)) for ids in donors]).mean(0) * (mode != "zero")
            yield model.logit_diff(row["prompt"], row, {"resid1": sae.setting(chosen(len(row["prompt"])), values)})

    out = gpt2.run("ablation", ROWS, sites=list(members), mode=mode)
    close(out["per_row"]["ablated"], list(expected(lambda n: marked(n, *members.values()))))
    kept = gpt2.run("ablation", ROWS, sites=list(members), mode=mode, keep=True, each=True)
    close(kept["per_row"]["ablated"], list(expected(lambda n: ~marked(n, *members.values()))))
    close(kept["per_row"]["empty"], list(expected(lambda n: ~marked(n))))
    without_first = sum(expected(lambda n: ~marked(n, *list(members.values())[1:]))) / len(ROWS)
    close(kept["effects"]["resid1:s.1"], without_first - kept["summary"]["ablated"])


def test_examples_promoted_tokens_and_steering(gpt2, model, sae):
    found = gpt2.run("activations", ROWS, sites=["resid1:s.5"])
    sizes = [sae.encode(stream(model, row["prompt"]))[1:, 5] for row in ROWS]
    top = found["top"]["resid1:s.5"][0]
    close([top["size"], sizes[top["row"]][top["position"] - 1]], [torch.cat(sizes).max()] * 2)
    direction = sae.decoder[5]
    logits = model.model.lm_head.weight @ (model.model.transformer.ln_f.weight * (direction - direction.mean()))
    named = gpt2.run("tokens", [{"prompt": [logits.argmax().item(), logits.argmin().item()]}])["per_row"]["tokens"][0]
    assert [own[0] for own in found["summary"]["tokens"]["resid1:s.5"].values()] == named

    steered = gpt2.run(
        "steering", ROWS, direction="s.5", sites=["resid1"], strengths=[0.5], generate=0, neutral=["a b"]
    )
    added = 0.5 * steered["summary"]["stream_norm"]["resid1"] * direction / direction.norm()
    expected = [model.logit_diff(row["prompt"], row, {"resid1": lambda x: x + added}) for row in ROWS]
    close(steered["per_row"]["after"]["+0.5"], expected)


def test_the_investigation_keeps_its_own_copy(gpt2, sae, tmp_path):
    gpt2.run("ablation", ROWS, sites=["resid1:s.1"])
    shutil.rmtree(tmp_path / ("h.0" if sae.k else "scope-res"))
    investigation = Investigation(tmp_path / "home", gpt2.name)
    assert replay(investigation, 1e-6, lambda *_: None).differing == {}
    assert str(tmp_path) not in json.dumps([entry.dump() for entry in investigation.results()])
    assert gpt2.run("sae", ROWS, name="s")["summary"] == sae.loaded["summary"]
    (investigation.folder / "saes/s.safetensors").write_bytes(b"")
    assert refusal(gpt2.run, "ablation", ROWS, sites=["resid1:s.1"]).code == "damaged"


def test_a_circuit_of_features_is_verified_and_other_features_are_not(lab, plant, tmp_path):
    """24 of the features are the output's directions, and the rest are random."""
    planted = plant("pointer")
    outputs = torch.nn.functional.normalize(load_file(planted.folder / "model.safetensors")["unembed.W_U"].T)[:24]
    sae = Sae.random(outputs.shape[1], size=128)
    sae.encoder[:24], sae.decoder[:24], sae.bias[:24], sae.threshold[:24] = outputs, outputs, 0, 0
    sae.decoder[24:] -= sae.decoder[24:] @ outputs.T @ outputs
    session, rows = Session(lab, planted.folder), {"name": "rows", "rows": planted.rows(300)}
    session.run("sae", rows, name="s", source=sae.save(tmp_path / "sae"), site=f"resid{planted.layers}")
    right, wrong = (
        session.verify("rows", planted.program, [f"resid{planted.layers}:s.{n}@end" for n in features])
        for features in (range(24), range(24, 48))
    )
    assert (right["verdict"], wrong["checks"]["alone"]["passed"]) == ("verified", False)
    assert any("error term was left on" in caveat for caveat in record(right)["caveats"])


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"sites": "resid1:s.48"}, "resid1:s.0 to resid1:s.47"),
        ({"sites": "resid2:s.1"}, "resid1:s.0 to resid1:s.47"),
        ({"sites": "resid1:t.1"}, "No SAE 't'"),
        ({"sites": "resid1:s.error", "keep": True}, "always stays on"),
        ({"sites": ["mlp0", "mlp1:m.1"], "keep": True}, "whole MLPs or parts"),
        ({"sites": "0.1", "held": "resid1:s.1"}, "cannot be held"),
    ],
)
def test_bad_sites(gpt2, tmp_path, params, cause):
    gpt2.run("sae", ROWS, name="s", source=Sae.random(32).save(tmp_path / "s"), site="resid1")
    gpt2.run("sae", ROWS, name="m", source=Sae.random(32).save(tmp_path / "study-res/scope-mlp/layer_1"))
    assert cause in refusal(gpt2.run, "ablation", ROWS, **params).message


def test_bad_files(gpt2, tmp_path, monkeypatch):
    def load(source, **more):
        return refusal(gpt2.run, "sae", ROWS, name="s", source=str(source), **more).message

    unnamed = Sae.random(32, k=4).save(tmp_path / "unnamed")
    assert "Give site" in load(unnamed)
    assert "reads 16 numbers" in load(Sae.random(16).save(tmp_path / "narrow"), site="resid1")
    assert "holds none of" in load(tmp_path / "missing")
    for config, cause in (
        ('{"k": 4, "transcode": true}', "transcoder"),
        ('{"k": 99}', "k = 99"),
        ('{"k": 0}', "k = 0"),
        ("{", "Cannot read"),
    ):
        Path(unnamed, "cfg.json").write_text(config)
        assert cause in load(unnamed, site="resid1")
    asked = {"primitive": "sae", "dataset": "rows0", "params": {"name": "s", "source": unnamed}}
    monkeypatch.setenv("GLASSBOX_ROOTS", str(tmp_path / "home"))
    assert "outside the folders" in call(gpt2.lab, "run_experiment", asked)["error"]["message"]
    monkeypatch.setenv("GLASSBOX_ONLY", gpt2.name)
    assert "No file can be read" in call(gpt2.lab, "run_experiment", asked)["error"]["message"]
