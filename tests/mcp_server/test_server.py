"""The server, as a process on stdio, under the SDK's own client."""

import base64
import json
import os
import subprocess
import sys
import threading
from contextvars import ContextVar
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters

from glassbox.mcp import server

NINE = [
    "list_models",
    "load_model",
    "backend_capabilities",
    "run_experiment",
    "get_plot",
    "notebook_append",
    "notebook_read",
    "verify_hypothesis",
    "write_report",
]


def served(home, script):
    async def main():
        environment = {**os.environ, "GLASSBOX_HOME": str(home), "GLASSBOX_ROOTS": str(home.parent)}
        command = StdioServerParameters(command=sys.executable, args=["-m", "glassbox.mcp"], env=environment)
        async with Client(command) as client:
            return await script(client)

    return anyio.run(main)


async def call(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content[0].text
    return json.loads(result.content[0].text)


def test_a_whole_investigation_and_a_second_server_that_continues_it(tmp_path, plant):
    model, heard = plant("pointer"), []

    async def on_progress(progress, total, message):
        heard.append(progress)

    async def investigate(client):
        await call(client, "load_model", model=str(model.folder), budget=4, question="Which word is copied?")
        rows = {"name": "rows", "rows": model.rows(160)}
        baseline = await call(client, "run_experiment", primitive="baseline", dataset=rows)
        assert (baseline["summary"]["top1"], baseline["rows"], baseline["grade"]) == (1, 80, "full")

        # Some clients send an object as a string.
        arguments = {"primitive": "activation_patching", "dataset": "rows", "params": '{"direction": "noise"}'}
        result = await client.call_tool("run_experiment", arguments, progress_callback=on_progress)
        sweep = json.loads(result.content[0].text)
        circuit = [each["site"] for each in sweep["strongest"] if each["effect"] > 0.1]
        assert sorted(circuit) == sorted(model.circuit)
        assert len(result.content[0].text) < 4000

        image = (await client.call_tool("get_plot", {"id": sweep["id"]})).content[1]
        assert base64.b64decode(image.data).startswith(b"\x89PNG")
        slip = await call(client, "run_experiment", fails=True, primitive="baseline", datset="rows")
        assert "Did you mean 'dataset'?" in slip["error"]["message"]
        return circuit

    async def finish(client):
        notebook = await call(client, "notebook_read")
        assert [entry["primitive"] for entry in notebook["entries"]] == ["baseline", "activation_patching"]
        assert notebook["budget"] == {"limit": 4, "spent": 2, "left": 2}
        hypothesis = {"predict": model.program, "circuit": circuit, "variables": model.variables}
        verdict = await call(client, "verify_hypothesis", dataset="rows", **hypothesis)
        assert (verdict["verdict"], verdict["mechanism"]) == ("verified", "confirmed")
        await call(client, "notebook_append", text="It is right on {e1.summary.top1:%} of rows.", kind="finding")
        await call(client, "run_experiment", primitive="logit_lens", dataset="rows")
        spent = await call(client, "run_experiment", fails=True, primitive="logit_lens", dataset="rows")
        assert spent["error"]["code"] == "budget_spent"
        return await call(client, "write_report")

    circuit = served(tmp_path, investigate)
    assert len(heard) > 1
    assert heard == sorted(set(heard))
    report = Path(served(tmp_path, finish)["report"]).read_text("utf-8")
    assert "Verdict: verified. Mechanism: confirmed." in report
    assert "It is right on 100.0% of rows." in report


def test_the_tools_and_the_prompt_are_listed_as_clients_need_them(tmp_path):
    async def listing(client):
        prompt = await client.get_prompt("investigate", {"backend": "local-full", "model": "gpt2", "budget": "7"})
        return (await client.list_tools()).tools, prompt.messages[0].content.text

    tools, prompt = served(tmp_path, listing)
    assert [tool.name for tool in tools] == NINE
    for tool in tools:
        assert len(tool.description.encode()) < 2048
        assert not {"oneOf", "anyOf"} & tool.input_schema.keys()
        assert all(field.get("description") for field in tool.input_schema["properties"].values())
    assert "The request: local-full gpt2 budget=7" in prompt


def test_the_server_starts_without_a_model_runtime():
    """This is what keeps start-up short. benchmarks/startup.py times it."""
    code = "import sys, glassbox.mcp, glassbox.cli; print(*{'torch', 'transformers', 'scipy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


def test_claude_codes_command_is_the_prompts_text():
    root = Path(__file__).parents[2]
    shipped = (root / "src/glassbox/scientist/investigate.md").read_text("utf-8")
    assert (root / ".claude/skills/investigate/SKILL.md").read_text("utf-8") == shipped


def test_a_call_that_reports_nothing_still_sends_a_heartbeat(lab, monkeypatch):
    heard, enough = [], threading.Event()

    async def on_progress(progress, total, message):
        heard.append(progress)
        if len(heard) == 3:
            enough.set()

    async def main():
        async with Client(server.server(lab, ContextVar("reporter"))) as client:
            return await client.call_tool("list_models", {}, progress_callback=on_progress)

    monkeypatch.setattr(server, "_HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(server, "call", lambda *_: {"was_heard": enough.wait(60)})
    assert json.loads(anyio.run(main).content[0].text) == {"was_heard": True}
    assert heard[:3] == [1, 2, 3]
