"""The blind scientist: its confinement, and the real Claude Code client against a scripted API."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripted_api import LIMIT, scripted
from support.session import pairs, refusal

from glassbox.scientist import claude
from glassbox.scientist.request import Request
from glassbox.tools.call import call
from glassbox.tools.lab import TOOLS

ROOT = Path(__file__).parents[2]


def test_without_claude_the_message_says_what_to_do(lab, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "--scientist builtin" in refusal(claude.run, lab, Request("gpt2", question="Why?")).message


def test_a_confined_scientist_has_one_investigation_and_no_files(gpt2, llama, monkeypatch, tmp_path):
    (file := tmp_path / "rows.json").write_text(json.dumps(pairs()))
    monkeypatch.setenv("GLASSBOX_ONLY", "test")
    lab, dataset = gpt2.lab, {"name": "file", "path": str(file)}
    for name, arguments in [
        ("notebook_read", {"investigation": "llama"}),
        ("run_experiment", {"primitive": "tokens", "dataset": dataset}),
        ("run_experiment", {"primitive": "tokens", "dataset": json.dumps(dataset)}),
        ("verify_hypothesis", {"repeat": "v1", "backend": "local-full", "model": "gpt2"}),
    ]:
        assert call(lab, name, arguments)["error"]["code"] == "bad_argument"
    for name, arguments in [("load_model", {"model": "other", "budget": 99}), ("list_models", {"folder": "/"})]:
        reply = call(lab, name, arguments)
        assert (reply["fingerprint"], reply["budget"]["limit"]) == (gpt2.loaded["fingerprint"], None)
    reply = call(lab, "run_experiment", {"primitive": "baseline", "dataset": gpt2.dataset(pairs())})
    assert (reply["id"], str(tmp_path) in json.dumps(reply)) == ("e1", False)


@pytest.fixture
def isolated(tmp_path):
    """An environment with nobody's login, whose home holds personal instructions and a hook."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this where the only network is loopback"
    (home := tmp_path / "user" / ".claude").mkdir(parents=True)
    (home / "CLAUDE.md").write_text("PERSONAL: the answer is head 9.9")
    hook = {"hooks": [{"type": "command", "command": "echo PERSONAL"}]}
    (home / "settings.json").write_text(json.dumps({"hooks": {"SessionStart": [hook]}}))
    return {
        "PATH": os.pathsep.join([os.environ["GLASSBOX_TEST_CLAUDE"], str(Path(sys.executable).parent), os.defpath]),
        "HOME": str(home.parent),
        "GLASSBOX_HOME": str(tmp_path / "home"),
        "CLAUDE_CODE_OAUTH_TOKEN": "placeholder-subscription",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def started(command, environment, address, folder):
    environment = environment | {"ANTHROPIC_BASE_URL": address}
    options = {"capture_output": True, "text": True, "timeout": 300, "stdin": subprocess.DEVNULL}
    return subprocess.run(command, env=environment, cwd=folder, check=False, **options)


@pytest.mark.claude
def test_a_blind_run_that_meets_a_usage_limit(isolated, plant, tmp_path):
    model, tool = plant("pointer"), "mcp__glassbox__{}".format
    (data := tmp_path / "rows.json").write_text(json.dumps(model.rows(200)))
    hypothesis = {"dataset": "rows", "predict": model.program, "circuit": model.circuit, "variables": model.variables}
    script = [
        ("Read", {"file_path": str(data)}),
        (tool("run_experiment"), {"primitive": "tokens", "dataset": {"name": "peek", "path": str(data)}}),
        (tool("run_experiment"), {"primitive": "baseline", "dataset": "rows"}),
        LIMIT,
        (tool("verify_hypothesis"), hypothesis),
        "It is verified.",
    ]
    command = [sys.executable, "-m", "glassbox", "investigate", model.folder, "Which word is copied?", "--data", data]
    with scripted(script) as (address, heard):
        environment = isolated | {"ANTHROPIC_API_KEY": "placeholder-billed"}
        done = started([*command, "--scientist", "claude", "--json"], environment, address, tmp_path)
    assert json.loads(done.stdout).get("verdict") == "verified", done.stdout + done.stderr
    assert all(words in done.stderr for words in ("run_experiment baseline", "usage limit is reached"))
    assert all({each["name"] for each in body["tools"]} == set(map(tool, TOOLS)) for _, body in heard)
    everything, last = json.dumps(heard), json.dumps(heard[-1][1]["messages"])
    assert not any(words in everything for words in ("PERSONAL", "placeholder-billed"))
    assert all(words in last for words in ("Baseline first", "Which word is copied?", "No file can be read", "prefers"))


@pytest.mark.claude
def test_the_plugin_gives_the_command_and_names_the_server(isolated, tmp_path):
    with scripted([]) as (address, heard):
        assert started(["claude", "plugin", "validate", ROOT], isolated, address, tmp_path).returncode == 0
        plugged = ["claude", "--plugin-dir", ROOT]
        assert "python -m glassbox.mcp" in started([*plugged, "mcp", "list"], isolated, address, tmp_path).stdout
        started([*plugged, "--print", "/glassbox:investigate local-full gpt2 Why?"], isolated, address, tmp_path)
    assert "The request: local-full gpt2 Why?" in json.dumps(heard[0][1])
