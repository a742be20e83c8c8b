"""Nothing is lost: to kills, other writers, a full disk, a move, or a stop in the middle of a sweep."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.session import Session, close, pairs, record, refusal

from glassbox import Lab
from glassbox.execution import sweeps
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.log import Log
from glassbox.records.entries import FiledEntry

KILLS, WRITERS = 200, 8


def write_forever(home, acknowledged):
    found, pipe = Investigation(home, "shared"), os.open(acknowledged, os.O_WRONLY | os.O_APPEND)
    while True:
        with found.writing() as writer:
            entry = writer.commit(FiledEntry(kind="experiment", by=os.getpid()), {"filler": "x" * 20_000})
        os.write(pipe, f"{entry.id} {os.getpid()}\n".encode())


@pytest.mark.skipif(os.name != "posix", reason="200 interpreters start too slowly without fork")
@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.slow
def test_eight_writers_and_200_kills_lose_no_acknowledged_entry(tmp_path):
    draw, context = random.Random(0), multiprocessing.get_context("fork")
    (acknowledged := tmp_path / "acknowledged").touch()

    def started():
        process = context.Process(target=write_forever, args=(tmp_path, acknowledged))
        process.start()
        return process

    writers = [started() for _ in range(WRITERS)]
    try:
        for _ in range(KILLS):
            time.sleep(draw.uniform(0, 0.03))
            writers[index := draw.randrange(WRITERS)].kill()
            writers[index].join()
            writers[index] = started()
    finally:
        for process in writers:
            process.kill()
            process.join()
    found = Investigation(tmp_path, "shared")
    contents, promised = found.log.read(), acknowledged.read_text().splitlines()
    assert len({line.split()[1] for line in promised}) >= WRITERS
    assert set(promised) <= {f"{entry['id']} {entry['by']}" for entry in contents.entries}
    assert [entry["id"] for entry in contents.entries] == [f"e{n + 1}" for n in range(len(contents.entries))]
    assert contents.problems == []
    assert all(found.stored_json(FiledEntry(**entry))["id"] == entry["id"] for entry in contents.entries)


@given(texts=st.lists(st.text(), min_size=1, max_size=4), share=st.floats(0, 1))
def test_a_notebook_cut_anywhere_keeps_its_whole_lines_and_goes_on(tmp_path_factory, texts, share):
    log = Log(tmp_path_factory.mktemp("log") / "notebook.jsonl")
    with log.writing() as writer:
        for text in texts:
            writer.append("note", {"text": text})
    data = log.path.read_bytes()
    log.path.write_bytes(data[: (cut := int(share * len(data)))])
    with log.writing() as writer:
        writer.append("note", {"text": "last"})
    assert [entry["text"] for entry in log.read().entries] == [*texts[: data[: cut + 1].count(b"\n")], "last"]
    assert log.read().problems == []


@pytest.mark.parametrize("writes", [0, 1])
def test_a_full_disk(gpt2, monkeypatch, writes):
    before, real, left = gpt2.run("baseline", pairs()), os.fsync, iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "Free some space" in refusal(gpt2.run, "baseline", pairs()).message
    overview = gpt2.lab.notebook_read(investigation="test")
    assert (overview["problems"], overview["budget"]["spent"]) == ([], 1)
    assert gpt2.run("baseline", pairs())["per_row"] == before["per_row"]


def test_a_zipped_folder_opens_elsewhere_and_a_missing_plot_is_drawn_again(gpt2, tmp_path):
    (file := tmp_path / "rows.json").write_text(json.dumps(pairs()))
    gpt2.run("baseline", {"name": "rows", "path": str(file)})
    gpt2.lab.write_report(investigation="test")
    files = [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert not [path for path in files if str(tmp_path.parent).encode() in path.read_bytes()]
    shutil.unpack_archive(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "home"), tmp_path / "far/away")
    shutil.rmtree(tmp_path / "far/away/test/plots")
    moved = Lab(tmp_path / "far/away")
    assert Path(moved.get_plot("e1", investigation="test")["path"]).exists()
    assert moved.notebook_read("e1", investigation="test") == gpt2.lab.notebook_read("e1", investigation="test")


def test_calls_at_once_give_what_they_give_in_turn(gpt2):
    asked = [{"sites": f"0.{head}", "mode": "resample"} for head in range(4)]
    in_turn = [gpt2.run("ablation", pairs(), **params)["per_row"] for params in asked]
    with ThreadPoolExecutor(4) as pool:
        at_once = list(pool.map(lambda params: gpt2.run("ablation", pairs(), **params), asked))
    assert [each["per_row"] for each in at_once] == in_turn
    assert len({each["id"] for each in at_once}) == 4


@pytest.fixture
def small_parts(monkeypatch):
    for name, value in {"_PART_TOKENS": 1, "_MIN_ROWS": 2, "_MIN_VARIANTS": 5, "_MIN_CHECKPOINT_SECONDS": -1}.items():
        monkeypatch.setattr(sweeps, name, value)


@pytest.mark.parametrize("metric", ["logit_diff", "kl", "accuracy"])
def test_a_sweep_in_parts_equals_the_whole(gpt2, request, metric):
    params = {"sites": ["heads", "mlp1@end", "0.1->1.2.k"], "held": ["0.3"], "each": True, "metric": metric}
    whole = gpt2.run("ablation", pairs(), **params)
    request.getfixturevalue("small_parts")
    close(gpt2.run("ablation", pairs(), **params)["effects"], whole["effects"])


def test_a_stopped_sweep_goes_on_from_its_finished_parts(checkpoint, tmp_path, small_parts):
    heard, limit = [], 0.6

    def progress(label, done):
        heard.append((label, done))
        if label.startswith("patching") and done > limit:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Session(Lab(tmp_path, progress=progress), checkpoint("gpt2")).run("activation_patching", pairs())
    assert "13 variants of 5 rows, at most" in next(label for label, done in heard if label.startswith("patching"))
    heard, limit = [], 2
    session = Session(Lab(tmp_path, progress=progress), checkpoint("gpt2"))
    resumed = session.run("activation_patching", pairs())
    assert min(done for label, done in heard if label.startswith("patching") and done) > 0.4
    assert not list(tmp_path.glob("*/.unfinished/*"))
    close(resumed["effects"], session.run("activation_patching", pairs())["effects"], 1e-6)


def test_a_stopped_sweeps_parts_do_not_serve_changed_code(checkpoint, tmp_path, small_parts, monkeypatch):
    def stop(label, done):
        if label.startswith("patching") and done > 0.6:
            raise KeyboardInterrupt

    package = shutil.copytree(Path(sweeps.__file__).parents[1], tmp_path / "package")
    assert sweeps.source_digest(package) == sweeps._SOURCE
    with pytest.raises(KeyboardInterrupt):
        Session(Lab(tmp_path, progress=stop), checkpoint("gpt2")).run("activation_patching", pairs())
    parts = list(tmp_path.glob("*/.unfinished/*/*.npy"))
    assert parts
    for part in parts:
        np.save(part, np.load(part)[..., ::-1])

    (package / "experiments/primitives/activation_patching.py").write_text("# Edited.")
    monkeypatch.setattr(sweeps, "_SOURCE", sweeps.source_digest(package))
    session = Session(Lab(tmp_path), checkpoint("gpt2"))
    first, second = (session.run("activation_patching", pairs()) for _ in range(2))
    close(first["per_row"]["clean"], second["per_row"]["clean"], 1e-6)
    close(first["effects"], second["effects"], 1e-6)


def test_a_call_that_returns_early_is_collected_and_charged_once(lab, checkpoint):
    session, gate = Session(lab, checkpoint("gpt2")), threading.Event()
    call = "baseline", session.dataset(pairs())
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: gate.wait() and None):
        assert [lab.run_experiment(*call, wait=0, investigation="test")["status"] for _ in "12"] == ["running"] * 2
        gate.set()
        reply = lab.run_experiment(*call, investigation="test")
    assert (reply["id"], reply["budget"]["spent"]) == ("e1", 1)
    assert record(reply)["per_row"] == session.run("baseline", pairs())["per_row"]


def test_a_memory_budget_changes_no_result(lab, checkpoint):
    roomy, tight = (Session(lab, checkpoint("gpt2"), f"m{n}", memory=memory) for n, memory in enumerate((1, 1e-4)))
    close(tight.run("activation_patching", pairs())["effects"], roomy.run("activation_patching", pairs())["effects"])


NESTED = json.loads("[" * 40 + "]" * 40)


@pytest.mark.parametrize(
    ("primitive", "dataset", "params", "cause"),
    [
        ("tokens", {"rows": [{"prompt": "a" * 2_000_000}]}, {}, "longer than 1,000,000"),
        ("tokens", {"rows": [{"prompt": NESTED}]}, {}, "nested over"),
        ("tokens", {"templates": ["{a}" * 2000], "slots": {"a": ["cat" * 100]}}, {}, "expands to over"),
        ("tokens", {"templates": ["{a}"], "slots": {"a": ["cat"]}, "count": 10**9}, {}, "less than or equal"),
        ("activation_patching", {"rows": pairs((60,))}, {"sites": "neurons", "positions": [*range(999)]}, "too large"),
    ],
)
def test_past_a_limit_the_refusal_is_clear(gpt2, primitive, dataset, params, cause):
    assert cause in refusal(gpt2.run, primitive, {"name": "large", "holdout": 0, **dataset}, **params).message


class Planting:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_runs_code_only_if_the_user_allows_it(lab, tmp_path, monkeypatch):
    torch.save({"embed.W_E": Planting(sign := tmp_path / "ran")}, tmp_path / "model.pt")
    (tmp_path / "config.json").write_text('{"n_layers": 1}')
    assert "GLASSBOX_TRUST_CODE" in refusal(Session, lab, tmp_path).message
    assert not sign.exists()
    monkeypatch.setenv("GLASSBOX_TRUST_CODE", "1")
    refusal(Session, lab, tmp_path)  # It is no model.
    assert sign.exists()
