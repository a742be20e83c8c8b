"""The package as a stranger gets it: each install in a new environment, outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters
from support import twins

ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "GLASSBOX_HOME")}


def run(*command, **more):
    return subprocess.run(
        list(map(str, command)), env=CLEAN, check=True, stdout=subprocess.PIPE, text=True, **more
    ).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "-w",
        folder := tmp_path_factory.mktemp("dist"),
        ROOT,
    )
    return next(folder.glob("*.whl"))


def installed(requirement):
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = Path("env", "Scripts" if os.name == "nt" else "bin", "python").absolute()
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--no-compile",
        "torch==2.13.0",
        requirement,
    )
    return python


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package(wheel):
    tracked = run("git", "ls-files", "glassbox", cwd=ROOT / "src").split()
    assert "glassbox/py.typed" in tracked
    assert set(tracked) <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_and_the_server(wheel, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = installed(wheel if source == "wheel" else f"git+{ROOT.as_uri()}").with_name("glassbox")
    outcome = json.loads(run(command, "investigate", "gpt2", "--task", "ioi", "--json"))
    assert outcome["mechanism"] == "confirmed" and {"8.6@end", "9.9@end"} <= set(outcome["circuit"])
    run(command, "install")
    assert "$ARGUMENTS" in Path(".claude/skills/investigate/SKILL.md").read_text("utf-8")

    async def talk():
        settings = json.loads(Path(".mcp.json").read_bytes())["mcpServers"]["glassbox"]
        async with Client(StdioServerParameters(**settings, env=CLEAN)) as client:
            reply = await client.call_tool("notebook_read", {"investigation": "gpt2-ioi"})
            return len((await client.list_tools()).tools), json.loads(reply.content[0].text)["verdict"]["verdict"]

    assert anyio.run(talk) == (9, outcome["verdict"])


@pytest.mark.long
@pytest.mark.parametrize("extra", ["gguf", "4bit", "lora", "ndif", "ray"])
def test_each_extra_alone(wheel, extra, tmp_path, monkeypatch, checkpoint):
    """Those that need a server are imported, and no more."""
    monkeypatch.chdir(tmp_path)
    python = installed(f"{wheel}[{extra}]")
    if module := {"ndif": "glassbox.backends.ndif.queue", "ray": "ray, glassbox.atlas.build"}.get(extra):
        assert run(python, "-c", f"import {module}; print('imported')") == "imported\n"
        return
    if extra == "lora":
        import peft
        import transformers

        base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))
        peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
            model := tmp_path / "lora"
        )
    else:
        model = (twins.gguf if extra == "gguf" else twins.four_bit)("llama", tmp_path)[0]
    calls = {
        "load_model": {"model": str(model), "backend": "local-full" if extra == "lora" else f"local-{extra}"},
        "run_experiment": {"primitive": "ablation", "params": {"sites": "0.1", "mode": "zero"}},
    }
    calls["run_experiment"]["dataset"] = {"name": "one", "rows": [{"prompt": [5, 6], "answer": 7}], "holdout": 0}
    replies = [json.loads(run(python, "-m", "glassbox", "tool", name, json.dumps(own))) for name, own in calls.items()]
    assert replies[1]["summary"]["change"] != 0
