"""Where a model goes and in which precision: with real shapes and faked memory, and on simulated cards."""

import json
import re
import shlex
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import cards, zoo
from support.cards import GB
from support.plans import RandomPlans, same_results
from support.session import Session, close, pairs, refusal

from glassbox import Lab
from glassbox.backends import memory
from glassbox.backends.load import open_backend
from glassbox.backends.local.placement import Skeleton
from glassbox.backends.protocol import ModelSource
from glassbox.backends.tensors import SaeFormulas
from glassbox.core.architecture import HookPoint
from glassbox.core.sae import Sae

SHAPES = {
    "8b": ("llama", 128_256, 4096, 14_336, 32, {"num_attention_heads": 32, "num_key_value_heads": 8}),
    "27b": (
        "qwen3_5_text",
        *(248_320, 5120, 17_408, 64),
        {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48},
    ),
}


class Reached(BaseException):
    """The load has come as far as reading the weights, which these folders lack."""


@pytest.fixture
def loading(glassbox, tmp_path, monkeypatch):
    """Run a command on a real shape. Returns the arguments that transformers was given, or else the error."""
    given = {}

    def read(*_, **arguments):
        given.update(arguments)
        raise Reached

    def run(shape, *flags, command=("investigate",)):
        kind, vocabulary, width, inner, layers, more = SHAPES[shape]
        sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, dtype="bfloat16", **sizes, **more)
        config.save_pretrained(tmp_path / shape)
        given.clear()
        with suppress(Reached):
            return glassbox(*command, shape, "--task", "ioi", *flags).output
        return given

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", read)
    return run


@pytest.mark.parametrize("command", [("investigate",), ("atlas", "build")])
def test_an_8b_is_accepted_on_one_card_of_24_gb(loading, monkeypatch, command):
    cards.free_memory(monkeypatch, 23.5)
    given = loading("8b", command=command)
    assert (given["dtype"], given["device_map"]) == (torch.bfloat16, {"": "cuda:0"})
    assert loading("8b", "--device", "cpu", command=command)["dtype"] == torch.float32


def test_a_27b_in_4_bits_is_spread_over_two_cards_of_12_gb(loading, monkeypatch):
    cards.free_memory(monkeypatch, 11.7, 11.7)
    given = loading("27b", "--backend", "local-4bit")
    placed = given["device_map"]
    layers = [placed[f"model.layers.{layer}"] for layer in range(64)]
    assert (given["dtype"], given["quantization_config"].load_in_4bit) == (torch.bfloat16, True)
    assert (placed["model.embed_tokens"], placed["model.norm"], placed["lm_head"]) == ("cuda:0", "cuda:1", "cuda:1")
    assert layers == sorted(layers)
    assert 30 <= layers.count("cuda:0") <= 34


@pytest.mark.parametrize(
    ("shape", "free", "flags", "remedy"),
    [
        ("8b", [23.5], ["--precision", "float32"], "--precision bfloat16"),
        ("8b", [18.5], [], "--layout"),
        ("8b", [2], [], "--device cpu"),
        ("8b", [12, 12], ["--layout", '{"layers": {"cuda:0": 32}}'], "--layout"),
        ("27b", [23.5], [], "--backend local-4bit"),
    ],
)
def test_a_refusal_names_the_least_change_and_that_can_be_pasted(loading, monkeypatch, shape, free, flags, remedy):
    cards.free_memory(monkeypatch, *free)
    pasted, as_json = re.search(r": (--.*) \(in load_model: (.*)\)", loading(shape, *flags)).groups()
    assert pasted.startswith(remedy)
    assert [f"--{name}" for name in json.loads(as_json)] == shlex.split(pasted)[::2]
    assert "device_map" in dict(loading(shape, *flags, *shlex.split(pasted)))


def test_a_model_that_fits_nowhere(loading, monkeypatch):
    cards.free_memory(monkeypatch, 4, cpu=8)
    assert "GGUF file or ndif" in loading("27b")


@pytest.mark.parametrize("name", ["llama", "mixtral", "falcon-7b"])
def test_the_estimate_in_4_bits_is_what_is_then_held(tmp_path, name):
    inner = {"ffn_hidden_size": 64} if "falcon" in name else {"intermediate_size": 64, "head_dim": 16}
    folder = zoo.save(name, tmp_path, hidden_size=64, **inner)
    sizes = Skeleton(transformers.AutoConfig.from_pretrained(folder)).sizes("float32", four_bit=True)
    weights = list(open_backend("local-4bit", ModelSource(str(folder)))._model.parameters())
    scales = sum(weight.quant_state.absmax.nbytes for weight in weights if hasattr(weight, "quant_state"))
    assert scales
    assert sizes.embedding + sum(sizes.layers) + sizes.unembedding == scales + sum(each.nbytes for each in weights)


def test_auto_falls_back_to_16_bits_and_the_investigation_keeps_them(glassbox, tmp_path, monkeypatch):
    folder = tmp_path / "half"
    zoo.build("llama").to(torch.bfloat16).save_pretrained(folder)
    (tmp_path / "rows.json").write_text(json.dumps(pairs((5,) * 30)))
    command = "investigate", "half", "--data", "rows.json", "--name", "kept", "--budget", "0", "--json"
    with monkeypatch.context() as tight:
        cards.free_memory(tight, cpu=1.5 * (folder / "model.safetensors").stat().st_size / GB)
        assert "since float32 does not fit" in glassbox(*command, "--memory", "0.5").stderr
    report = json.loads(glassbox(*command).stdout)["report"]
    with Lab(tmp_path / "investigations") as lab:
        assert lab.run_experiment("tokens", "rows", investigation="kept")["precision"] == "bfloat16"

    entries = map(json.loads, (tmp_path / "investigations/kept/notebook.jsonl").read_text().splitlines())
    assert [entry["options"] for entry in entries if entry["kind"] == "model"] == [
        {"memory": 0.5, "precision": "bfloat16"}
    ] * 2
    assert "bfloat16" in (tmp_path / report).read_text("utf-8")
    assert "other weights" in glassbox(*command, "--precision", "float32").stdout


def test_the_atlas_runs_an_entry_again_when_float32_is_asked_for(glassbox, tmp_path, monkeypatch):
    zoo.build("llama").to(torch.bfloat16).save_pretrained(folder := tmp_path / "half")
    zoo.tokenizer(adds_bos=True).save_pretrained(folder)

    def built(*flags):
        (entry,) = json.loads(
            glassbox("atlas", "build", "half", "--task", "ioi", "--budget", "0", "--json", *flags).stdout
        )["entries"]
        return entry["precision"]

    with monkeypatch.context() as tight:
        cards.free_memory(tight, cpu=1.5 * (folder / "model.safetensors").stat().st_size / GB)
        assert built("--memory", "0.5") == "bfloat16"
    assert [built("--precision", "float32"), built()] == ["float32"] * 2


def test_an_investigation_in_float32_is_never_reopened_in_fewer_bits(lab, tmp_path, monkeypatch):
    zoo.build("llama").to(torch.bfloat16).save_pretrained(folder := tmp_path / "half")
    session = Session(lab, folder)
    assert session.run("baseline", pairs())["precision"] == "float32"
    lab.close()
    cards.free_memory(monkeypatch, cpu=1.5 * (folder / "model.safetensors").stat().st_size / GB)
    error = refusal(session.run, "baseline", pairs())
    assert (error.code, "bfloat16" in error.message) == ("out_of_memory", False)


SPLIT = {"layers": {"cuda:0": 1, "cuda:1": 2}}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma3-vision", SPLIT),
        ("gpt2", SPLIT),
        ("gpt-j", SPLIT | {"embedding": "cpu"}),
        ("llama", {"layers": {"cuda:0": 2, "cpu": 1}, "unembedding": "cuda:1"}),
    ],
)
@pytest.mark.slow
def test_a_model_on_several_devices_gives_what_it_does_on_one(lab, tmp_path, name, layout):
    folder = zoo.save(name, tmp_path / name)
    whole, reference = open_backend("local-full", ModelSource(str(folder))), Session(lab, folder, "whole")
    calls = [
        ("attribution_graph", pairs((6,)), {"nodes": 10}),
        ("attention", pairs(), {"score": "k_composition"}),
        ("attention", pairs((5, 7)), {"sites": ["1.2"], "score": "split", "key": -2}),
        ("edge_circuit", pairs((5, 5)), {"sizes": [0.2], "steps": 1}),
    ]
    expected = [reference.run(primitive, rows, **params)["effects"] for primitive, rows, params in calls]
    with cards.simulated(12, 12):
        split = open_backend("local-full", ModelSource(str(folder), layout=layout))
        assert (split.notes, split.architecture, split.stamp) == ([], whole.architecture, whole.stamp)
        assert not any(weight.is_meta for weight in split._model.parameters())
        assert {"cuda:0", "cuda:1"} <= set(split.device.split(", "))
        for seed in range(10):
            split._executor.fast = seed % 2 == 0
            same_results(split, whole, RandomPlans(seed, whole.architecture).plan())
        session = Session(lab, folder, layout=layout)
        for (primitive, rows, params), effects in zip(calls, expected, strict=True):
            close(session.run(primitive, rows, **params)["effects"], effects, 1e-3)


def test_the_simulated_cards_refuse_what_real_ones_do():
    with cards.simulated(12, 12), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2).to("cuda:1")


def test_closing_hands_the_gpus_memory_back(llama, monkeypatch):
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    llama.lab.close()
    assert emptied


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_cgroups_limit_bounds_the_free_memory(tmp_path, monkeypatch, line, folder, limit, usage, prefix):
    (tmp_path / folder / "step").mkdir(parents=True)
    stat = f"anon 100\n{prefix}active_file 30\n{prefix}inactive_file 20\n"
    for group, most in ((tmp_path / folder, "1000"), (tmp_path / folder / "step", "max")):
        for name, text in {limit: most, usage: "150", "memory.stat": stat}.items():
            (group / name).write_text(text)
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available_memory() == 1000 - 150 + 50


def test_a_card_that_cannot_be_reached_blocks_nothing(loading, monkeypatch):
    asked, broken = [], {0, 1}

    def mem_get_info(card):
        asked.append(card)
        if card in broken:
            raise RuntimeError("The NVIDIA driver on your system is too old")
        return 40 * GB, 40 * GB

    cards.free_memory(monkeypatch, 0, 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    assert (loading("8b", "--device", "cpu")["device_map"], asked) == ({"": "cpu"}, [])
    assert loading("8b")["device_map"] == {"": "cpu"}
    broken.remove(1)
    assert loading("8b")["device_map"] == {"": "cuda:1"}


def test_apples_memory_is_counted_once(loading, monkeypatch):
    """The 8B has 16.1 GB in 16 bits, of which its embedding has 1.1. So 18 GB hold it only if counted twice."""
    cards.free_memory(monkeypatch, cpu=18)
    monkeypatch.setattr("glassbox.backends.devices._has_mps", lambda: True)
    monkeypatch.setattr("glassbox.backends.devices.empty_caches", lambda: None)
    assert "This would fit, for screening results: --backend local-4bit" in loading("8b")


def test_a_remedy_is_quoted_for_cmd_on_windows(loading, monkeypatch):
    cards.free_memory(monkeypatch, 18.5)
    monkeypatch.setattr("glassbox.core.text.sys", SimpleNamespace(platform="win32"))
    assert '--layout "{\\"layers\\": {\\"cuda:0\\": 32}' in loading("8b")


def test_a_published_4_bit_checkpoint_may_keep_its_embedding_on_the_cpu(loading, monkeypatch):
    """transformers' own check of the environment says whether the arguments would do."""
    stored = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    monkeypatch.setitem(SHAPES["8b"][-1], "quantization_config", stored)
    cards.free_memory(monkeypatch, 6)
    given = loading("8b", *shlex.split(re.search(r": (--layout.*) \(in", loading("8b"))[1]))
    assert given["device_map"]["model.embed_tokens"] == "cpu"
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(given["config"].quantization_config)
    quantizer.validate_environment(device_map=given["device_map"])


def test_an_sae_is_uploaded_once_for_all_its_features():
    arrays = [np.ones(shape, np.float32) for shape in ((8, 4), (8, 4), 8, 8, 4)]
    sae = Sae(HookPoint("resid", 1), *arrays, k=2)
    with cards.simulated(12):
        first, second = (SaeFormulas(sae.select([feature]).data(), torch.device("cuda:0")) for feature in (0, 1))
        assert first._encoder is second._encoder and first._encoder.device.type == "cuda"
