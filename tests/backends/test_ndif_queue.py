"""Jobs on the real NDIF server, with faults put into what comes back from it."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
import transformers
from support import zoo
from support.plans import RandomPlans, same_results
from support.session import close, refusal
from transformers import AutoModelForCausalLM

from glassbox.backends.load import open_backend
from glassbox.backends.ndif.backend import Ndif
from glassbox.backends.ndif.service import Service
from glassbox.backends.protocol import ModelSource

pytestmark = pytest.mark.ndif

GPT2 = "openai-community/gpt2"
ROW, TOKENS = (464, 3290, 318), np.arange(0, 5000, 500)


def failure(description):
    return json.dumps({"id": "job", "status": "ERROR", "description": description})


PASSING = {
    "closed": "",
    "reset": ConnectionResetError(),
    "sandbox": failure("Traceback (most recent call last):\nTimeoutError: timed out waiting for the runner socket\n"),
    "evicted": failure("Replica was evicted while processing your request. Please try again later."),
    "preempted": failure("Your job was cancelled or preempted by the server."),
}


@pytest.fixture(autouse=True)
def server(monkeypatch):
    monkeypatch.setenv("NDIF_HOST", os.environ["GLASSBOX_TEST_NDIF"])
    monkeypatch.setenv("NDIF_API_KEY", os.environ["GLASSBOX_TEST_TRUSTED_KEY"])
    monkeypatch.setenv("NNSIGHT_CONFIG", "")  # The backend sets it, and this takes it back afterwards.


@pytest.fixture
def backend(monkeypatch):
    opened = Ndif(ModelSource(GPT2, withdrawn={}))
    monkeypatch.setattr("glassbox.backends.ndif.service._PAUSES", (0, 0))
    return opened


@pytest.fixture
def faults(monkeypatch):
    """Each fault in this list takes the place of one job's result."""
    import websocket

    waiting, receive = [], websocket.WebSocket.recv

    def faulty(connection):
        message = receive(connection)
        if waiting and (isinstance(message, bytes) or "COMPLETED" in message):
            message = waiting.pop(0)
        if isinstance(message, Exception):
            raise message
        return message

    monkeypatch.setattr(websocket.WebSocket, "recv", faulty)
    return waiting


@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
def test_a_job_outlives_two_passing_failures(backend, faults, fault):
    faults += [fault, fault]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(GPT2)(torch.tensor([ROW])).logits[0, -1, TOKENS]
    close(backend._untouched(ROW, TOKENS).ravel().tolist(), expected.tolist(), 1e-3)
    assert not faults


@pytest.mark.parametrize(
    ("fault", "words"), [(PASSING["sandbox"], "runner socket"), (failure("Request cancelled by operator."), "operator")]
)
def test_a_failure_of_the_service_is_not_blamed_on_the_model(backend, faults, fault, words):
    faults += [fault] * 3
    error = refusal(Ndif, ModelSource(GPT2))
    assert (error.code, words in error.message) == ("unreachable", True)


def test_a_job_too_large_for_the_server_is_never_sent(backend, monkeypatch):
    monkeypatch.setattr("glassbox.backends.ndif.queue._MAX_BYTES", 100)
    assert "smaller SAE" in refusal(backend._untouched, ROW, TOKENS).message


def test_a_vision_language_deployment_runs_its_text(tmp_path, monkeypatch):
    """The server deploys a model when a job first asks for it. Until then its status lacks it."""
    folder = zoo.save("gemma3-vision", tmp_path / "vision")
    tokenizer = zoo.tokenizer(adds_bos=True)
    tokenizer._set_model_specific_special_tokens({f"{name}_token": "</s>" for name in ("boi", "eoi", "image")})
    transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer).save_pretrained(folder)
    settings = {"repo_id": str(folder), "revision": None, "task": "image-text-to-text"}
    key = f"nnsight.modeling.transformers.TransformersModel:{json.dumps(settings)}"
    listed = Service.deployments
    monkeypatch.setattr(Service, "deployments", lambda self: [settings | {"model_key": key}, *listed(self)])

    remote, local = Ndif(ModelSource(str(folder))), open_backend("local-full", ModelSource(str(folder)))
    assert (remote.architecture.withdrawn.keys(), remote.stamp.precision) == (set("qkv"), "float32")
    for seed in range(4):
        same_results(remote, local, RandomPlans(seed, remote.architecture).plan())


def test_a_job_that_fails_by_itself_is_sent_once(backend, faults):
    faults += [failure("CUDA out of memory. Please try again.")] * 2
    assert (refusal(backend._untouched, ROW, TOKENS).code, len(faults)) == ("out_of_memory", 1)


def test_the_key_follows_no_redirect(backend, monkeypatch):
    asked = []

    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302)
            self.send_header("Location", f"ws://127.0.0.1:{self.server.server_port}/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirecting) as moved:
        threading.Thread(target=moved.serve_forever, daemon=True).start()
        monkeypatch.setattr(backend._queue, "_service", Service(f"http://127.0.0.1:{moved.server_port}", "secret"))
        error = refusal(backend._untouched, ROW, TOKENS)
        moved.shutdown()
    assert (error.code, set(asked)) == ("unreachable", {"/subscribe"})


def test_a_model_that_the_key_may_not_load_is_no_fault_of_the_key(backend, faults):
    faults.append(failure("Model is not pinned and hotswapping is not supported for this API key."))
    error = refusal(backend._untouched, ROW, TOKENS)
    assert (error.code, "pinned" in error.message) == ("bad_model", True)
