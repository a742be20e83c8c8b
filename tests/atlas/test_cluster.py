"""The atlas and a ladder on a real Ray cluster of two workers, one of which is killed midway.

Ray sends a usage report even when told not to, so the network must be loopback alone. `.ci/run` shows how.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.ray


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this in a network namespace of its own"
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks the clouds' metadata hosts.
    settings = {"USAGE_STATS_ENABLED": "0", "ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "AUTH_MODE": "disabled"}
    for name, value in settings.items():
        monkeypatch.setenv(f"RAY_{name}", value)
    monkeypatch.chdir(tmp_path)
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    made = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    try:
        made.workers = [made.add_node(num_cpus=1, **small) for _ in range(2)]
        yield made
    finally:
        made.shutdown()


def start(*arguments):
    environment = {**os.environ, "GLASSBOX_HOME": "home"}
    return subprocess.Popen([sys.executable, "-m", "glassbox", *arguments], env=environment, stdout=subprocess.PIPE)


def test_work_goes_on_when_a_worker_is_killed(cluster, checkpoint):
    tasks, model = ["addition", "capital", "ioi"], str(checkpoint("gpt2"))
    build = start("atlas", "build", model, *(f"--task={task}" for task in tasks), "--ray", cluster.address, "--json")
    while len(begun := list(Path("home").glob("*/notebook.jsonl"))) < 2:
        assert build.poll() is None
        time.sleep(0.02)
    assert not any(notebook.with_name("report.html").exists() for notebook in begun)
    raylet = psutil.Process(cluster.workers[0].all_processes["raylet"][0].process.pid)
    for process in (*raylet.children(recursive=True), raylet):
        process.kill()

    verdicts = ["failed"] * len(tasks)  # The weights are random.
    entries = json.loads(build.communicate(timeout=240)[0])["entries"]
    assert [(entry["behavior"], entry["verdict"]) for entry in entries] == list(zip(tasks, verdicts, strict=True))
    loads = [path.read_text().count('"kind": "model"') for path in Path("home").glob("*/notebook.jsonl")]
    assert sorted(loads) == [1, 1, 2]

    rungs = ", ".join(f'{{ name="{name}", model="{model}", provenance="Random" }}' for name in "ab")
    Path("ladder.toml").write_text(f"""
        format = 1
        question = "So?"
        dataset = {{ task = "ioi", count = 8 }}
        predictions = [{{ name="P", claim="So.", kind="bound", primitive="baseline", field="top1", at_most=0 }}]
        rungs = [{rungs}]
    """)
    assert start("ladder", "ladder.toml", "--ray", cluster.address).wait(120) == 0
    assert Path("LADDER.md").read_text("utf-8").count("| holds: 0.000") == 2
