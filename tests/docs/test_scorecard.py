"""The kept runs open in this version, and the scorer can tell a right account from a wrong one."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from glassbox import Lab

score = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/score.py")))
RUNS = score.HERE / "runs"


def test_the_scorecard_is_that_of_the_kept_runs():
    assert score.scorecard() == (score.HERE / "SCORECARD.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("run", score.kept_runs(), ids=lambda run: run.name)
def test_a_kept_run_is_whole(run, tmp_path):
    shutil.copy(f"{run}.records.zip", tmp_path / "run.records.zip")
    lab = Lab(tmp_path)
    assert lab.notebook_read(investigation="run")["problems"] == []
    assert lab.write_report(investigation="run")["verdict"] == score.headline(score.Run(run))["Verdict"]


@pytest.mark.parametrize("task", ["addition", "induction", "ioi"])
def test_an_account_loses_by_the_truth_of_other_weights_and_without_its_findings(task):
    def found(run):
        return list(score.claims_of(run).values()).count("found")

    right, other, silent = (score.Run(RUNS / f"{task}.builtin") for _ in range(3))
    truth = score.Run(RUNS / f"{task}-{'disguised' if task == 'ioi' else 1}.builtin")
    other.classes, other.true, silent.findings = truth.classes, truth.true, []
    if task == "induction":  # Its heads of one kind are so many that another seed shares some.
        other.classes = dict(zip(right.classes, reversed(right.classes.values()), strict=True))
    assert max(found(other), found(silent)) <= 2 < found(right)
