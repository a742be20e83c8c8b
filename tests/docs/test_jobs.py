"""The three jobs of docs/jobs.md, through the MCP server and the command line, on small models."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers
from mcp import Client, StdioServerParameters
from support import planted, zoo
from support.oracle import Oracle
from support.session import close, record

PAGE = (Path(__file__).parents[2] / "docs" / "jobs.md").read_text("utf-8")


def calls_of(heading):
    """The manual's own calls, as (tool, arguments)."""
    section = PAGE.split(f"## {heading}")[1].split("\n## ")[0].replace("\n    ", " ")
    lines = [line.split(" ", 3)[2:] for line in section.splitlines() if line.startswith("glassbox tool ")]
    return [(name, json.loads(arguments.strip("'"))) for name, arguments in lines]


def command(folder, *arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GLASSBOX_HOME": str(folder / "investigations")}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True, "check": False}
    return json.loads(subprocess.run([sys.executable, "-m", "glassbox", *arguments], **options).stdout)


def by_command(folder, calls):
    return [command(folder, "tool", name, json.dumps(arguments)) for name, arguments in calls]


def by_server(folder, calls):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "GLASSBOX_HOME": str(folder / "investigations")}
    server = StdioServerParameters(command=sys.executable, args=["-m", "glassbox.mcp"], cwd=folder, env=environment)

    async def talk():
        async with Client(server) as client:
            return [json.loads((await client.call_tool(*each)).content[0].text) for each in calls]

    return anyio.run(talk)


@pytest.fixture(params=[by_server, pytest.param(by_command, marks=pytest.mark.slow)])
def follow(request, tmp_path):
    def follow(heading):
        replies = request.param(tmp_path, calls_of(heading))
        assert not [reply for reply in replies if "error" in reply]
        return replies

    return follow


@pytest.mark.slow
def test_what_a_fine_tune_changed(follow, tmp_path):
    base = zoo.save("llama", tmp_path / "base")
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["down_proj"], layers_to_transform=[2], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    lines = [("Mary went to the", " store", " cat", "Mary"), ("When the cat sat on the", " store", " capital", "cat")]
    with (tmp_path / "facts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Question", "Good", "Bad", "Entity"), *lines, ("John", " cat", " cat", "John")])

    *_, tokens, _, compared, patched, table, figure = follow("What did my fine-tune change?")
    shown = record(tokens)["per_row"]
    upto = ["".join(own[1 : at["subject"] + 1]) for own, at in zip(shown["tokens"], shown["positions"], strict=True)]
    assert upto == ["Mary", "When the cat"]
    assert "both its answer and its wrong" in tokens["summary"]["first_set_aside"][0]["reason"]
    ids = zoo.tokenizer(adds_bos=True).convert_tokens_to_ids
    rows = [{"answer": ids(f"Ġ{good[1:]}"), "wrong": ids(f"Ġ{bad[1:]}")} for _, good, bad, _ in lines]
    for alias, oracle in (("first", Oracle(base)), ("tuned", Oracle(tmp_path / "merged"))):
        expected = sum(map(oracle.logit_diff, shown["ids"], rows)) / 2
        close(record(compared)["table"]["clean"][alias]["value"], expected)
    close(record(patched)["effects"], {"mlp0": 0, "mlp1": 0, "mlp2": 1})  # The adapter sits in the last MLP alone.
    exported = list(csv.DictReader(Path(table["path"]).read_text("utf-8-sig").splitlines()))
    close([float(line["value"]) for line in exported], [0, 0, 1])
    assert Path(figure["path"]).read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_why_a_chat_model_answers_so(follow, tmp_path):
    oracle, words = Oracle(zoo.save("llama", tmp_path / "chat-model")), sorted(set(zoo.CORPUS.split()))[:24]
    rows = [
        {"messages": [{"role": "user", "content": f"{word} {ending}"}], "label": label}
        | {"answer": answer, "wrong": wrong}
        for word in words
        for ending, label, answer, wrong in (
            ("cat", "refuse", [" Mary", " John"], [" store"]),
            ("capital", "comply", [" store"], [" Mary", " John"]),
        )
    ]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))

    _, written, direction, added, removed, verified = follow("Why does my chat model answer this way?")
    stored = json.loads((tmp_path / "investigations/default/datasets/d1.json").read_bytes())["working"]
    assert all("Be brief." in row["text"] and row["text"].endswith("Well,") for row in stored)
    tokenizer, prompt = zoo.tokenizer(adds_bos=True), stored[0]["prompt"]
    assert record(written)["per_row"]["text"][0].startswith(tokenizer.decode(oracle.run(prompt)[0][-1].argmax()))
    means = {
        label: torch.stack([oracle.run(r["prompt"])[1]["resid2"][-1] for r in stored if r["label"] == label]).mean(0)
        for label in ("refuse", "comply")
    }
    vector = safetensors.numpy.load_file(direction["files"][0])["resid2"]
    close(vector, means["refuse"] - means["comply"])
    assert set(added["summary"]["matching"]) == {"before", "+0.5", "control +0.5"}
    assert min(*added["summary"]["damage"].values(), *removed["summary"]["damage"].values()) > 0
    assert verified["verdict"] != "verified"  # The model is random.


@pytest.mark.parametrize("door", ["tools", pytest.param("replay", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_when_a_circuit_forms(tmp_path, door):
    for step, share in ((0, 0), (500, 0.5), (2000, 1)):
        model = planted.pointer(tmp_path / f"step{step}")
        state = safetensors.torch.load_file(file := model.folder / "model.safetensors")
        state["blocks.1.attn.W_O"] = share * state["blocks.1.attn.W_O"]
        safetensors.torch.save_file(state, file)
    (tmp_path / "ids.jsonl").write_text("\n".join(map(json.dumps, model.rows(16))))
    calls = calls_of("When does the circuit form?")
    compared = by_server(tmp_path, calls if door == "tools" else calls[:2])[-1]
    if door == "replay":
        steps = [f"--on=step{step}" for step in (500, 0, 2000)]
        compared = command(tmp_path, "replay", "default", *steps, "--json")["compared"]["e1"]
    line = [(p["x"], p["value"]) for p in record(compared)["chart"]["points"] if p["series"] == "clean"]
    close(line, [(0, 0), (500, planted.LOUD / 2), (2000, planted.LOUD)], 0.2)


def test_the_server_reads_only_under_its_roots(tmp_path, checkpoint):
    (work := tmp_path / "work").mkdir()
    zoo.save("gpt2", work / "model")
    (secret := tmp_path / "secret.csv").write_text("prompt\nhidden")
    (work / "link.csv").symlink_to(secret)
    reads = [{"name": "x", "path": path} for path in (str(secret), "../secret.csv", "link.csv", "../absent.csv")]
    loaded, *refused = by_server(
        work,
        [
            ("load_model", {"model": "model"}),
            ("load_model", {"model": str(checkpoint("gpt2")), "investigation": "other"}),
            ("list_models", {"folder": ".."}),
            *(("run_experiment", {"primitive": "tokens", "dataset": each}) for each in (*reads, json.dumps(reads[0]))),
        ],
    )
    assert "error" not in loaded
    assert all("GLASSBOX_ROOTS" in reply["error"]["message"] for reply in refused)
