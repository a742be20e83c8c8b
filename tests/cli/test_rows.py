"""Every option of a dataset has a flag, and a remedy can be followed where it is shown."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from support import zoo

from glassbox.cli import app
from glassbox.data.spec import DatasetSpec
from glassbox.data.templates import TemplateOptions
from glassbox.notebook.investigation import Investigation

SUMS = [(f"{a} and {b} is", a + b, a + b + 1) for a in range(1, 11) for b in range(1, 13)]


@pytest.fixture
def investigate(glassbox, checkpoint):
    def investigate(*flags):
        result = glassbox("investigate", str(checkpoint("gpt2")), *flags, "--budget=2", "--json")
        return json.loads(result.stdout) | {"said": result.stderr}

    return investigate


def stored(outcome, id="d1"):
    return json.loads(Path(outcome["report"]).with_name("datasets").joinpath(f"{id}.json").read_bytes())


def test_every_option_has_a_flag():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["investigate"].params}
    assert DatasetSpec.model_fields.keys() - TemplateOptions.model_fields.keys() - flags == {"path", "rows"}


def test_the_flags_reach_the_dataset(investigate):
    Path("rows.csv").write_bytes("问,答,noun\n首都 cat is,7,cat\n".encode("gbk"))
    flags = "--encoding gbk --columns prompt=问 --numbers text --mark who=noun --holdout 0 --bos --no-mend --seed 3"
    outcome = investigate(
        "--data=rows.csv", *flags.split(), "--columns", '{"answer": "答"}', "--system=Hi", "--prefill=So"
    )
    (row,) = stored(outcome)["working"]
    assert (row["text"], list(row["positions"])) == ("<s>system: Hi\nuser: 首都 cat is\nassistant: So", ["who"])
    assert "NAME=VALUE" in investigate("--data=rows.csv", "--columns=prompt")["error"]["message"]
    assert "no option 'x'" in investigate("--task=ioi", "--system=Hi", "--chat-option=x=false")["error"]["message"]


@pytest.mark.parametrize(
    "data",
    [
        b"prompt,answer\n2 and 2 is ,4\n",
        b"my q,answer\nthe cat, sat\n",
        b"prompt,answer\ncaf\xe9, x",
        b"prompt,answers\nthe ,cat; mat",
        b"prompt,answer\nthe ___ sat,cat",
        b"prompt,A,B,answer\nthe ,cat,mat,B",
    ],
)
def test_a_remedy_is_a_flag_that_works(investigate, data):
    Path("rows.csv").write_bytes(data)
    message = investigate("--data=rows.csv", "--holdout=0")["error"]["message"]
    remedy = shlex.split(re.search(r"--\w+ ('[^']*'|[\w=]+)", message)[0])
    assert "error" not in investigate("--data=rows.csv", "--holdout=0", *remedy)


def test_numbers_in_doubt_are_refused_and_each_remedy_gets_its_own_investigation(investigate):
    Path("sums.json").write_text(
        json.dumps([dict(zip(("prompt", "answer", "wrong"), row, strict=True)) for row in SUMS])
    )
    in_doubt, as_ids, as_text = (
        investigate("--data=sums.json", *more) for more in ((), ["--numbers=ids"], ["--numbers=text", "--space"])
    )
    assert "2 is '!'" in in_doubt["error"]["message"] and "--numbers text" in in_doubt["error"]["message"]
    assert (stored(as_ids)["rows"][0]["answer"], stored(as_text)["rows"][0]["answer"]) == (2, "2")
    assert as_ids["investigation"] != as_text["investigation"]
    assert investigate("--data=sums.json", "--numbers=ids")["investigation"] == as_ids["investigation"]


def test_a_second_command_on_one_name_is_refused_until_the_first_ends(investigate):
    Path("rows.csv").write_text("prompt,answer\nthe cat, sat\n")
    with Investigation(Path("investigations"), "busy").claimed():
        assert "Another command" in investigate("--data=rows.csv", "--name=busy")["error"]["message"]
    assert "error" not in investigate("--data=rows.csv", "--name=busy", "--holdout=0")


def test_too_few_distinct_rows_are_named_at_the_start(glassbox, plant):
    model = plant("pointer")
    Path("rows.json").write_text(json.dumps(model.rows(1) * 128))
    result = glassbox("investigate", str(model.folder), "--data=rows.json", "--budget=2")
    assert result.stderr.index("Too few rows") < result.stderr.index("Running the baseline")
    assert "inconclusive" in result.stdout


def test_other_rows_under_one_name_do_not_get_the_earlier_verdict(glassbox, plant):
    model, outcomes = plant("pointer"), []
    rows = model.rows(160)
    for written in (rows, [row | {"answer": row["wrong"], "wrong": row["answer"]} for row in rows]):
        Path("rows.json").write_text(json.dumps(written))
        flags = ["--data=rows.json", "--name=both", "--numbers=ids", "--json"]
        outcomes.append(json.loads(glassbox("investigate", str(model.folder), *flags).stdout))
    assert [outcome["verdict"] for outcome in outcomes] == ["verified", "unverified"]
    assert outcomes[1]["circuit"] == [] and "on others" in outcomes[1]["caveats"][0]


def test_an_unclear_join_names_flags_that_work_for_a_file_and_for_one_prompt(glassbox, tmp_path):
    model = zoo.build("gpt2")
    model.transformer.wte.weight.zero_()  # Every token is then as likely as any other.
    model.save_pretrained(zoo.save("gpt2", tmp_path / "model"))
    Path("rows.csv").write_text("prompt,answer\nthe cat,a\n")
    for rows in (["--data=rows.csv", "--holdout=0"], ["--prompt=the cat", "--answer=a", "--no-chat"]):
        command = "investigate", "model", *rows, "--budget=0"
        flags = re.findall(r"use (--[\w-]+)", glassbox(*command).output)
        assert flags == ["--space", "--no-mend"]
        assert [glassbox(*command, flag).exit_code for flag in flags] == [0, 0]
