"""The worker keeps the model between real commands, is private, ends by itself, and is never needed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Client
from pathlib import Path

import psutil
import pytest

from glassbox.cli.worker_client import call_through_worker
from glassbox.tools.workers import private_folder, receive, send, stop_idle_workers

pytestmark = pytest.mark.skipif(os.name != "posix", reason="there is no worker on Windows")


@pytest.fixture(autouse=True)
def runtime(monkeypatch, tmp_path):
    """A short path, since a socket's is limited. Each test ends the workers that it has started."""
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.setenv("GLASSBOX_WORKER", "60")
    monkeypatch.delenv("GLASSBOX_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    yield folder
    for worker in workers():
        worker.kill()
    shutil.rmtree(folder)


def workers():
    """List the workers that have this test's folder."""
    processes = psutil.process_iter(["cmdline", "environ"])
    own = (
        each
        for each in processes
        if (each.info["environ"] or {}).get("XDG_RUNTIME_DIR") == os.environ["XDG_RUNTIME_DIR"]
    )
    return [each for each in own if "glassbox.cli.worker" in each.info["cmdline"]]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def command(name, **arguments):
    line = [sys.executable, "-m", "glassbox", "tool", name, json.dumps(arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def tool(name, **arguments):
    return json.loads(command(name, **arguments).communicate(timeout=120)[0])


def refused():
    """A call that a worker answers without loading anything."""
    return call_through_worker("load_model", {}, print)


def test_it_is_private_and_ends_when_idle(runtime, monkeypatch):
    monkeypatch.setenv("GLASSBOX_WORKER", "0.5")
    assert refused()["error"]["code"] == "bad_argument"
    (folder,) = runtime.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700 and len(workers()) == 1
    until(lambda: not workers())
    assert list(folder.iterdir()) == []


def test_without_a_private_folder_or_when_it_is_turned_off_there_is_none(runtime, monkeypatch, glassbox):
    folder = private_folder(makes=True)
    folder.chmod(0o755)
    assert refused() is None
    folder.rmdir()
    folder.symlink_to(runtime)
    assert refused() is None
    folder.unlink()
    monkeypatch.setenv("GLASSBOX_WORKER", "0")
    assert refused() is None and not workers()
    monkeypatch.setenv("GLASSBOX_WORKER", "off")
    assert "or 0 for none" in glassbox("tool", "load_model").stdout


def test_it_serves_only_commands_of_its_own_folder_and_environment_and_makes_way_for_a_load(monkeypatch, tmp_path):
    assert refused() == refused() and len(workers()) == 1
    monkeypatch.setenv("GLASSBOX_TRUST_CODE", "1")
    assert refused() and len(workers()) == 2
    monkeypatch.chdir(tmp_path.parent)
    assert refused() and len(workers()) == 3
    stop_idle_workers()
    until(lambda: not workers())


@pytest.mark.slow
def test_it_keeps_the_model_cancels_with_its_command_and_may_be_killed(plant, tmp_path):
    model = plant("pointer")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in model.rows(2000)))
    dataset = {"name": "rows", "path": "rows.jsonl"}
    assert tool("load_model", model=str(model.folder))["layers"] == 2
    (worker,) = workers()
    first = tool("run_experiment", primitive="baseline", dataset=dataset)
    assert workers() == [worker] and Path(first["plot"]).read_bytes().startswith(b"\x89PNG")

    def is_busy():
        (address,) = private_folder().glob("*.sock")
        with Client(str(address)) as connection:
            send(connection, name="load_model", arguments={})
            return receive(connection).get("busy")

    def long_call():
        params = {"sites": "heads", "positions": "each", "method": "integrated_gradients", "steps": 256}
        before = sum(worker.cpu_times()[:2])
        running = command("run_experiment", primitive="attribution_patching", dataset="rows", params=params)
        until(lambda: sum(worker.cpu_times()[:2]) > before + 1)
        return running

    running = long_call()
    assert is_busy() and refused() is None
    running.kill()
    running.communicate()
    until(lambda: not is_busy())
    assert tool("notebook_read")["budget"]["spent"] == 1

    running = long_call()
    worker.kill()
    assert json.loads(running.communicate()[0])["error"]["code"] == "crashed"
    second = tool("run_experiment", primitive="baseline", dataset="rows")
    assert (second["id"], second["summary"]["top1"]) == ("e2", first["summary"]["top1"])
