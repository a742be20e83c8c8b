"""local-gguf, on the build in GLASSBOX_LLAMA_DIR or else the packaged one."""

import ctypes
import errno
from pathlib import Path

import gguf
import psutil
import pytest
from support import gguf_writer, twins, zoo
from support.oracle import Oracle
from support.plans import RandomPlans, same_results
from support.session import Session, close, pairs, refusal

from glassbox import Lab
from glassbox.backends.gguf.library import Library
from glassbox.backends.load import open_backend
from glassbox.backends.protocol import ModelSource
from glassbox.scientist.builtin import run
from glassbox.scientist.request import Request

ROWS = pairs()


def workers():
    return [each for each in psutil.Process().children() if "glassbox.backends.isolated" in each.cmdline()]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return twins.gguf("llama", tmp_path_factory.mktemp("gguf"))[0]


@pytest.mark.parametrize("name", ["llama", "hybrid"])
@pytest.mark.slow
def test_random_plans_equal_local_fulls(tmp_path, name):
    file, twin = twins.gguf(name, tmp_path)
    portable, hooked = (open_backend(b, ModelSource(str(m))) for b, m in (("local-gguf", file), ("local-full", twin)))
    for seed in range(40):
        same_results(portable, hooked, RandomPlans(seed, portable.architecture, gradients=False).plan(), 1e-3)


@pytest.mark.slow
def test_the_flow_and_its_features_need_no_gradients_or_weights(lab, tmp_path):
    file, twin = twins.gguf("llama", tmp_path)
    gguf, full = Session(lab, file, "gguf", backend="local-gguf"), Session(lab, twin, "full")
    rows = [{"prompt": row["prompt"], "answer": 5, "wrong": 6} for row in pairs((5,) * 48)]
    leads = full.run("baseline", rows)["per_row"]["clean"]
    rows = [row if lead > 0 else row | {"answer": 6, "wrong": 5} for row, lead in zip(rows, leads, strict=True)]
    flows = [session.run("information_flow", rows) for session in (gguf, full)]
    assert flows[0]["per_row"]["cue"] == flows[1]["per_row"]["cue"]
    close(flows[0]["summary"]["share"], flows[1]["summary"]["share"], 1e-2)

    source = 'def predict(tokens, prompt):\n    return promote("cue", CLASS)\n'
    name = gguf.run("cue_features", rows, name="cue", pairs=24)["summary"]["classes"][0]["name"]
    assert gguf.run("program", rows, predict=source.replace("CLASS", repr(name)))["summary"]["steps"] == {}


def test_any_part_of_a_split_file_opens_it_and_a_missing_one_is_named(lab, file, tmp_path):
    whole = Session(lab, file, "whole", backend="local-gguf").run("baseline", ROWS)
    twins.gguf("llama", tmp_path, parts=3)
    second = tmp_path / "llama-00002-of-00003.gguf"
    close(
        Session(lab, second, backend="local-gguf").run("baseline", ROWS)["per_row"]["clean"],
        whole["per_row"]["clean"],
        0,
    )
    assert [
        Path(each["model"]).name for each in lab.list_models(folder=str(tmp_path))["models"] if "backend" in each
    ] == ["llama-00001-of-00003.gguf"]
    (tmp_path / "llama-00003-of-00003.gguf").unlink()
    lab.close()
    assert "00003-of-00003.gguf' is missing" in refusal(Session, lab, second, "again", backend="local-gguf").message


def test_the_gguf_folder_feeds_list_models_and_load_model(lab, file, monkeypatch, tmp_path):
    monkeypatch.setenv("GLASSBOX_GGUF_DIR", str(file.parent))
    assert str(file) in [each["model"] for each in lab.list_models(folder=str(tmp_path))["models"]]
    loaded = Session(lab, file.name, backend="local-gguf", gpu_layers=0, tensor_split=[1, 1]).loaded
    assert (loaded["precision"], loaded["grade"], loaded["device"]) == ("float32", "full", "cpu")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-5000], "fetch it again"),
        (lambda data: data[:100], "fetch it again"),
        (lambda _: b"<html>", "not a GGUF"),
    ],
)
def test_a_damaged_file(lab, file, tmp_path, spoil, cause):
    (tmp_path / "bad.gguf").write_bytes(spoil(file.read_bytes()))
    error = refusal(Session, lab, tmp_path / "bad.gguf", backend="local-gguf")
    assert (error.code, cause in error.message) == ("bad_model", True), error.message


def test_a_folder_without_the_library_or_with_another(lab, file, tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSBOX_LLAMA_DIR", str(tmp_path))
    assert "holds no libllama" in refusal(Session, lab, file, backend="local-gguf").message
    (tmp_path / "libllama.so").write_text("not a library")
    assert "cannot be used" in refusal(Session, lab, file, backend="local-gguf").message


def test_parameters_in_a_layout_without_the_landmarks_are_refused():
    library = object.__new__(Library)
    library.path = Path("libllama.so")
    library.llama_model_default_params = library.llama_context_default_params = lambda: type(
        "Unknown", (), {"ints": (ctypes.c_int32 * 128)(*range(128))}
    )
    assert "laid out in a new way" in refusal(library.model_params, None, ()).message
    assert "laid out in a new way" in refusal(library.context_params, 1, 256, 256, 1, None).message


def test_a_file_that_makes_the_library_abort(lab, tmp_path, monkeypatch):
    sections = gguf.GGUFWriter.add_rope_dimension_sections
    monkeypatch.setattr(gguf.GGUFWriter, "add_rope_dimension_sections", lambda self, _: sections(self, [99, 0, 0, 0]))
    error = refusal(Session, lab, twins.gguf("hybrid", tmp_path)[0], backend="local-gguf")
    assert (error.code, "GGML_ASSERT" in error.message) == ("crashed", True)


def test_after_a_crash_the_lab_lives_on(tmp_path, file):
    doomed, others = [], set(workers())

    def crash(label, done):
        for worker in doomed:
            worker.kill()

    with Lab(tmp_path, progress=crash) as lab:
        session = Session(lab, file, backend="local-gguf")
        before = session.run("baseline", ROWS)["per_row"]
        doomed += set(workers()) - others
        assert refusal(session.run, "activation_patching", ROWS).code == "crashed"
        doomed.clear()
        assert session.run("baseline", ROWS)["per_row"] == before
    assert set(workers()) <= others


def test_what_it_lacks_is_an_error_that_names_another_backend(lab, file):
    session = Session(lab, file, backend="local-gguf")
    for primitive, params in (
        ("fourier", {"period": 5}),
        ("attention", {"score": "copy"}),
        ("path_patching", {"receivers": "1.0.q"}),
    ):
        assert "local-full" in refusal(session.run, primitive, ROWS, **params).message
    assert "local-gguf" in refusal(Session, lab, file, "other").message
    assert "precision does not apply" in refusal(Session, lab, file, backend="local-gguf", precision="float16").message


def test_quantized_rows_do_not_depend_on_their_neighbours(lab, tmp_path):
    session = Session(lab, twins.gguf("qwen2", tmp_path, "Q8_0")[0], backend="local-gguf")
    assert (session.loaded["precision"], session.loaded["grade"]) == ("Q8_0", "screening")
    found = session.run("activation_patching", ROWS * 3, sites=["resid1@0", "1.1"])["per_row"]
    close(found["clean"], found["clean"][: len(ROWS)] * 3, 0)
    close(found["change"]["resid1@0"], [0] * len(found["clean"]), 0)
    assert session.run("baseline", ROWS)["summary"]["noise_floor"] > 1e-3


@pytest.mark.long
def test_the_built_in_scientist_screens_ioi_and_one_call_confirms_its_circuit_in_full(lab, tmp_path):
    file = gguf_writer.convert("openai-community/gpt2", tmp_path / "gpt2-q8_0.gguf", "Q8_0")
    outcome = run(lab, Request(str(file), "local-gguf", task="ioi", name="ioi")).dump()
    assert outcome["mechanism"] == "confirmed"
    last = lab.notebook_read(investigation="ioi")["verdict"]["id"]
    again = lab.verify_hypothesis(repeat=last, model="openai-community/gpt2", backend="local-full", investigation="ioi")
    assert (again["grade"], again["circuit_passed"], again["mechanism"]) == ("full", True, "confirmed")


@pytest.mark.parametrize("device", ["cdua", "cuda:1"])
def test_a_device_is_never_ignored(lab, tmp_path, device):
    file, _ = twins.gguf("qwen2", tmp_path)
    assert "gpu_layers" in refusal(Session, lab, file, backend="local-gguf", device=device).message


def test_longrope_gives_each_row_the_angles_of_its_own_length(lab, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 256, "max_position_embeddings": 1024}
    oracle = Oracle(zoo.save("phi3", tmp_path / "twin", **settings))
    session = Session(lab, gguf_writer.write(oracle.model, None, tmp_path / "long.gguf"), backend="local-gguf")
    rows = pairs((300, 9, 256))
    close(session.run("baseline", rows)["per_row"]["clean"], [oracle.logit_diff(r["prompt"], r) for r in rows], 2e-3)


def test_a_write_to_a_worker_that_has_ended_is_a_crash_on_windows_too(lab, tmp_path, monkeypatch):
    backend = open_backend("local-gguf", ModelSource(str(twins.gguf("llama", tmp_path)[0])))
    backend._worker._process.kill()

    def send(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("glassbox.backends.isolated._send", send)
    assert refusal(backend.tokenizer.encode, "the cat").code == "crashed"
