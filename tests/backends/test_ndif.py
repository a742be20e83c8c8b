"""ndif, against the real server that `tests/ndif_server/serve.sh` starts. Nothing here contacts the public service."""

import json
import os
import socket
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters
from support import zoo
from support.plans import RandomPlans, same_results
from support.session import Session, close, refusal

from glassbox.backends.ndif.service import Service

GPT2 = "openai-community/gpt2"
PROMPTS = {"name": "pairs", "path": str(Path(__file__).parents[1] / "reference" / "ioi-16.jsonl"), "holdout": 0}
SWEEP = {"sites": ["5.5", "8.6", "9.9", "mlp0", "resid9@end"]}


@pytest.fixture
def dead_host():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def test_with_no_key_and_no_host_nothing_is_contacted(lab, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    assert "ndif" not in lab.list_models()
    assert "NDIF_API_KEY" in refusal(Session, lab, GPT2, backend="ndif").message


def test_a_dead_host(lab, monkeypatch, dead_host):
    monkeypatch.setenv("NDIF_HOST", dead_host)
    assert refusal(Session, lab, GPT2, backend="ndif").code == "unreachable"
    assert "does not answer" in lab.list_models()["ndif"]["error"]


def hosted(revision, state):
    key = "nnsight.modeling.transformers.TransformersModel:" + json.dumps({"repo_id": GPT2, "revision": revision})
    return {"repo_id": GPT2, "model_key": key, "application_state": state}


def test_the_main_revision_comes_before_another_that_is_running(monkeypatch):
    main, early, late = hosted(None, "COLD"), hosted("step1000", "RUNNING"), hosted("step2000", "RUNNING")
    service, listed = Service("http://127.0.0.1", ""), [early]
    monkeypatch.setattr(Service, "deployments", lambda _: listed)
    assert service.deployment("gpt2") == early
    listed.append(late)
    assert "one of: step1000, step2000" in refusal(service.deployment, "gpt2").message
    listed.append(main)
    assert (service.deployment("gpt2"), service.deployment(GPT2, "step2000")) == (main, late)


def test_a_busy_server_is_asked_again_for_its_status(monkeypatch):
    answers = [200, 429, 503]

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(answers.pop())
            self.end_headers()
            self.wfile.write(json.dumps({"deployments": [hosted(None, "RUNNING")]}).encode())

    monkeypatch.setattr("glassbox.backends.ndif.service._PAUSES", (0, 0))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert Service(f"http://127.0.0.1:{server.server_port}", "").overview()["models"][0]["revision"] == "main"
        server.shutdown()


def through_mcp(folder, key, *calls):
    """The replies. Afterwards, no file or stream may hold the key."""
    (folder / "temporary").mkdir()
    places = {
        "GLASSBOX_HOME": str(folder / "home"),
        "TMPDIR": str(folder / "temporary"),
        "XDG_CONFIG_HOME": str(folder),
    }
    environment = {**os.environ, **places, "NDIF_HOST": os.environ["GLASSBOX_TEST_NDIF"], "NDIF_API_KEY": key}
    command = ["-c", f"exec {sys.executable} -m glassbox.mcp 2> {folder}/errors"]
    heard = []

    async def hear(progress, total, message):
        heard.append(message)

    async def talk():
        async with Client(StdioServerParameters(command="sh", args=command, env=environment)) as client:
            return [await client.call_tool(name, arguments, progress_callback=hear) for name, arguments in calls]

    replies = [json.loads(result.content[0].text) for result in anyio.run(talk)]
    assert key not in json.dumps([replies, heard])
    assert not [path for path in folder.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
    return replies, heard


def load(model=GPT2, **options):
    return "load_model", {"model": model, "backend": "ndif", **options}


@pytest.mark.ndif
def test_it_matches_local_full_through_the_mcp_server_with_an_ordinary_key(lab, tmp_path):
    sweep = "run_experiment", {"primitive": "activation_patching", "dataset": PROMPTS, "params": SWEEP}
    calls = (
        ("list_models", {}),
        load("gpt2"),
        sweep,
        ("write_report", {}),
        load("nobody/nothing", investigation="other"),
    )
    (listed, loaded, reply, report, absent), heard = through_mcp(
        tmp_path, os.environ["GLASSBOX_TEST_ORDINARY_KEY"], *calls
    )
    assert not [each["error"] for each in (listed, loaded, reply, report) if "error" in each]
    assert listed["ndif"]["key_recognised"]
    assert [each["model"] for each in listed["ndif"]["models"] if each["state"] == "RUNNING"] == [GPT2]
    assert (loaded["precision"], reply["backend"], reply["grade"]) == ("float32", "ndif", "full")
    remote, local = (
        json.loads(Path(reply["record"]).read_text()),
        Session(lab, GPT2).run("activation_patching", PROMPTS, **SWEEP),
    )
    close(remote["effects"], local["effects"], 1e-3)
    close(remote["per_row"]["change"], local["per_row"]["change"], 1e-3)
    assert any("NDIF: running" in message for message in heard)
    assert "as NDIF serves it, at the revision main" in report["provenance"]
    assert (absent["error"]["code"], GPT2 in absent["error"]["message"]) == ("bad_model", True)


@pytest.mark.ndif
@pytest.mark.parametrize("key", ["33333333-3333-3333-3333-333333333333", "malformed-secret"])
def test_a_bad_key(tmp_path, key):
    (listed, loaded), _ = through_mcp(tmp_path, key, ("list_models", {}), load())
    assert (listed["ndif"]["key_recognised"], loaded["error"]["code"]) == (False, "bad_key")


@pytest.mark.ndif
def test_a_time_out_and_the_call_after_it(tmp_path):
    (late, loaded), _ = through_mcp(tmp_path, os.environ["GLASSBOX_TEST_ORDINARY_KEY"], load(timeout=0.001), load())
    assert (late["error"]["code"], loaded.get("layers")) == ("timeout", 12), loaded


@pytest.mark.ndif
def test_the_shipped_code_equals_local_full_on_every_family(family, monkeypatch):
    """In nnsight, without a server, since that hosts GPT-2 alone."""
    from glassbox.backends import ndif

    monkeypatch.setenv("NNSIGHT_CONFIG", str(Path(ndif.__file__).with_name("nnsight.yaml")))
    import nnsight

    from glassbox.backends.hooked.load import checked_executor
    from glassbox.backends.ndif.backend import weightless_adapter, wiring_of
    from glassbox.backends.ndif.host import RemoteHost
    from glassbox.backends.portable.backend import PortableExecutor
    from glassbox.backends.portable.kernel import run_job

    if family.startswith(("gemma4", "falcon")):
        pytest.skip("NDIF hides Gemma 4's scales, and cannot switch Falcon to attention that shows its patterns")
    hooked, _ = checked_executor(zoo.build(family), 2**28)
    adapter, model = weightless_adapter(zoo.build(family)), zoo.build(family)
    model.set_attn_implementation("eager")
    host = RemoteHost(nnsight.NNsight(model), wiring_of(adapter))
    staged = PortableExecutor(adapter.architecture, lambda job, _: run_job(job, host), 64, resumes=False)
    offered = replace(
        hooked.adapter.architecture, withdrawn=hooked.adapter.architecture.withdrawn | dict.fromkeys("qkv", "")
    )
    if ("mlp_in", 0) not in wiring_of(adapter)["hooks"]:
        offered.withdrawn["mlp_in"] = ""
    is_gated = "hybrid" in family or offered.has_sinks  # Its patterns cannot be imposed from outside.
    for seed in range(12):
        same_results(staged, hooked, RandomPlans(seed, offered, imposes=not is_gated).plan())
