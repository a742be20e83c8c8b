"""Checkpoints as they are published: on the Hub, gated, in FP8 or MXFP4, and loaded a second time."""

import functools
import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import zoo
from support.hub import hub
from support.oracle import Oracle
from support.session import Session, close, pairs, refusal

from glassbox import Lab
from glassbox.backends.file_states import WeightFiles, file_states
from glassbox.backends.load import open_backend
from glassbox.backends.local import backend
from glassbox.backends.protocol import ModelSource
from glassbox.backends.registry import install_command

ROWS = pairs()
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def test_loading_shows_its_progress(tmp_path):
    zoo.build("llama").save_pretrained(tmp_path / "owner/model", max_shard_size="100KB")
    zoo.tokenizer(adds_bos=True).save_pretrained(tmp_path / "owner/model")
    heard = []
    with hub(tmp_path) as fetched:
        Session(Lab(tmp_path / "home", progress=lambda label, done: heard.append((label, done))), "owner/model")
    assert len(fetched) == len(set(fetched))
    for step in ("downloading file 2 of", "reading the weights", "fingerprint", "checking"):
        assert [done for label, done in heard if step in label][-1] == 1, step


def test_a_load_can_be_cancelled_from_its_progress(tmp_path, checkpoint):
    def cancel(label, done):
        if "reading" in label:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        Session(Lab(tmp_path, progress=cancel), checkpoint("llama"))


def test_a_gated_repository_names_the_licence_and_the_token(lab, tmp_path):
    (zoo.save("llama", tmp_path / "owner/model") / "gated").touch()
    with hub(tmp_path):
        message = refusal(Session, lab, "owner/model").message
    assert "licence" in message and "HF_TOKEN" in message


def test_the_fingerprint_is_taken_again_only_for_other_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("glassbox.backends.file_states._MIN_CACHED_BYTES", 0)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_, **__: tmp_path)
    hashed, hash = [], backend.weights_digest
    monkeypatch.setattr(backend, "weights_digest", lambda *given: hashed.append(hash(*given)) or hashed[-1])
    folder = zoo.save("llama", tmp_path / "model")

    def fingerprint(**options):
        return open_backend("local-full", ModelSource(str(folder), **options)).identity.weights

    assert [fingerprint(), fingerprint()] == hashed * 2
    assert fingerprint(precision="float16") == hashed[1] != hashed[0]
    before = (folder / "model.safetensors").stat()
    zoo.build("llama", seed=1).save_pretrained(folder)
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint() == hashed[2] != hashed[0]


def test_a_file_that_arrives_during_the_load_is_never_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("glassbox.backends.file_states._MIN_CACHED_BYTES", 0)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_, **__: tmp_path)
    (folder := tmp_path / "adapter").mkdir()
    for fingerprint in ("a" * 16, "b" * 16):
        files = WeightFiles([folder])
        (folder / "weights").write_text(fingerprint)
        assert files.fingerprint(lambda own=fingerprint: own) == fingerprint
        (folder / "weights").unlink()


def test_verifying_on_another_backend_keeps_the_revision(lab, tmp_path):
    zoo.save("llama", tmp_path / "owner/model")
    with hub(tmp_path):
        session = Session(lab, "owner/model", backend="local-4bit", revision="step1")
        session.verify(
            {"name": "rows", "rows": pairs((5,) * 20)}, "def predict(tokens, prompt): return 'a'", ["0.1"], rows=4
        )
        lab.verify_hypothesis(repeat="v1", backend="local-full", rows=4, investigation="test")
    assert "at step1" in lab.notebook_read(investigation="test")["other_models"][0]["provenance"]


def in_fp8(name, weight):
    """Returns what is stored, and the weight that it stands for."""
    if "_proj.weight" not in name:
        return {name: weight}, weight
    blocks = weight.unflatten(0, (-1, 8)).unflatten(-1, (-1, 8))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    packed = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {name: packed.reshape(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
    return stored, (packed.float() * scales).reshape(weight.shape)


def in_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    codes = torch.randint(16, weight.mT.unflatten(-1, (-1, 32)).shape, dtype=torch.uint8)
    scales = torch.randint(122, 125, codes.shape[:-1], dtype=torch.uint8)
    values = FP4[codes.long()] * 2.0 ** (scales[..., None].float() - 127)
    stored = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": scales}
    return stored, values.flatten(-2).mT.contiguous()


@pytest.mark.parametrize(
    ("name", "stored", "settings"),
    [
        ("qwen3", in_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}),
        ("gpt-oss", in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_weights_that_are_expanded_at_load_are_screening_all_the_same(lab, tmp_path, name, stored, settings):
    folder, twin = (zoo.save(name, tmp_path / each, intermediate_size=32) for each in ("packed", "twin"))
    converted = {key: stored(key, value) for key, value in load_file(twin / "model.safetensors").items()}
    save_file({key: value for key, (_, value) in converted.items()}, twin / "model.safetensors")
    save_file({k: v for parts, _ in converted.values() for k, v in parts.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))

    found = Session(lab, folder).run("baseline", ROWS)
    assert (found["grade"], found["precision"]) == ("screening", f"{settings['quant_method']} in float32")
    close(found["per_row"]["clean"], [Oracle(twin).logit_diff(row["prompt"], row) for row in ROWS])
    kind = transformers.FineGrainedFP8Config if settings["quant_method"] == "fp8" else transformers.Mxfp4Config
    in_memory = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=kind(dequantize=True)
    ).float()
    assert Session(lab, in_memory, "handed").loaded["grade"] == "screening"


def test_linear_attention_never_calls_a_kernel_that_needs_a_gpu(lab, monkeypatch):
    model = zoo.build("hybrid")
    family = sys.modules[type(model).__module__]

    @functools.wraps(family.torch_chunk_gated_delta_rule)
    def of_fla(*_, **__):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    expected = Session(lab, model, "without").run("baseline", ROWS)["per_row"]
    monkeypatch.setattr(family, "torch_chunk_gated_delta_rule", of_fla)
    assert Session(lab, model).run("baseline", ROWS)["per_row"] == expected
    assert family.torch_chunk_gated_delta_rule is of_fla


@pytest.mark.parametrize(
    "more",
    [
        {"num_kv_shared_layers": 1, "layer_types": ["sliding_attention", "full_attention", "full_attention"]},
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    ],
    ids=["shared keys", "experts"],
)
def test_gemma_4s_other_forms_keep_their_heads_and_mlps(lab, tmp_path, more):
    folder = zoo.save("gemma4-per-layer", tmp_path, **more)
    session, oracle = Session(lab, folder), Oracle(folder)
    assert set(session.loaded["withdrawn"]) == (set("qkv") if "num_kv_shared_layers" in more else set())
    for site in ("1.2", "2.1", "mlp1"):
        zeroed = [{name: 0 * value for name, value in oracle.run(row["prompt"])[1].items()} for row in ROWS]
        expected = [
            oracle.logit_diff(r["prompt"], r, oracle.replacing([site], z)) for r, z in zip(ROWS, zeroed, strict=True)
        ]
        close(session.run("ablation", ROWS, sites=[site], mode="zero")["per_row"]["ablated"], expected)
    direct = session.run("logit_attribution", ROWS)
    close(sum(direct["effects"].values()), direct["summary"]["total"])


def test_a_missing_extra_is_named_by_its_own_packages():
    assert install_command("4bit").endswith(' -m pip install "bitsandbytes>=0.50"')
    assert all("glassbox-lab" not in install_command(extra) for extra in ("gguf", "ndif", "lora", "ray", "sae"))


def test_other_contents_are_noticed_where_a_files_times_are_all_kept(tmp_path, monkeypatch):
    """Windows reports a file's time of creation in the place of its time of change."""
    (path := tmp_path / "weights").write_bytes(b"a" * 10**6)
    before, stat = file_states([path]), path.stat()
    path.write_bytes(b"b" * 10**6)
    monkeypatch.setattr(Path, "stat", lambda *_, **__: stat)
    assert file_states([path]) != before
