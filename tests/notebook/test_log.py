import json
import subprocess
import sys

import pytest
from support.session import refusal

from glassbox.notebook.log import Log


@pytest.fixture
def path(lab, tmp_path):
    for text in ("one", "two", "three"):
        lab.notebook_append(text)
    return tmp_path / "home/default/notebook.jsonl"


def texts(lab):
    return [entry["text"] for entry in lab.notebook_read()["entries"]]


def test_each_line_is_one_object_with_a_format(lab, path):
    lab.notebook_append("a\nb\u2028c")
    entries = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    assert [(entry["id"], entry["format"]) for entry in entries] == [("n1", 1), ("n2", 1), ("n3", 1), ("n4", 1)]
    assert texts(lab)[-1] == "a\nb\u2028c"


def test_a_torn_last_line_is_kept_aside_and_the_rest_goes_on(lab, path):
    path.write_bytes(path.read_bytes() + b'{"format": 1, "id": "n4", "te')
    assert lab.notebook_append("four")["id"] == "n4"
    assert (texts(lab), lab.notebook_read()["problems"]) == (["one", "two", "three", "four"], [])
    assert b'"te' in path.with_suffix(".torn").read_bytes()


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda lines: [lines[0], lines[1].replace("two", "2"), lines[2]], "Entry n2 was changed"),
        (lambda lines: [lines[0], lines[2]], "one before it was removed"),
        (lambda lines: [lines[0], "garbage\n", *lines[1:]], "Line 2 of the notebook is damaged"),
    ],
)
def test_the_hash_chain_shows_what_was_changed(lab, path, spoil, problem):
    path.write_text("".join(spoil(path.read_text().splitlines(keepends=True))))
    assert problem in lab.notebook_read()["problems"][0]
    assert "three" in texts(lab)


def test_a_newer_format_asks_for_an_upgrade(lab, path):
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    assert "Upgrade glassbox" in refusal(lab.notebook_read).message


def test_processes_that_write_at_once_lose_nothing(lab, tmp_path):
    code = "import sys, glassbox; [glassbox.Lab(sys.argv[1]).notebook_append(f'{sys.argv[2]} {n}') for n in range(20)]"
    writers = [subprocess.Popen([sys.executable, "-c", code, str(tmp_path / "home"), name]) for name in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    notebook = lab.notebook_read()
    assert [entry["id"] for entry in notebook["entries"]] == [f"n{n + 1}" for n in range(80)]
    assert (len(set(texts(lab))), notebook["problems"]) == (80, [])


def test_an_entry_without_its_kinds_fields_is_a_problem_and_the_rest_opens(lab, path):
    with Log(path).writing() as log:
        log.append("experiment", {"primitive": "baseline"})
    overview = lab.notebook_read()
    assert texts(lab) == ["one", "two", "three"]
    assert [problem.startswith("Entry e1") for problem in overview["problems"]] == [True]
