"""The atlas: built, resumed and searched through each door."""

import json
import os
import sys
from pathlib import Path

import anyio
import pytest
import transformers
from mcp import Client, StdioServerParameters
from mcp.shared.exceptions import MCPError
from support import zoo

from glassbox.backends.tokenizers import HubTokenizer
from glassbox.core.architecture import Architecture
from glassbox.data.dataset import Model, build
from glassbox.data.spec import DatasetSpec, spec_from_task, tasks

COMMITTED = Path(__file__).parents[2] / "atlas" / "atlas.json"
STORED = json.loads(COMMITTED.read_bytes())["entries"]


def found(result):
    return [(entry["model"], entry["behavior"]) for entry in json.loads(result.stdout)["entries"]]


def members(entry):
    return {site.partition("@")[0] for site in entry["circuit"]}


def having(test):
    kept = [(entry["model"], entry["behavior"]) for entry in STORED if test(entry)]
    assert kept
    return kept


def test_negative_results_and_errors_are_entered_and_nothing_runs_twice_or_is_lost(glassbox):
    zoo.save("gpt2", Path("model"))
    command = "atlas", "build", "model/", "./missing", "--task", "ioi", "--json"
    first = glassbox(*command)
    entries = json.loads(first.stdout)["entries"]
    assert (first.exit_code, [entry["verdict"] for entry in entries]) == (1, ["failed", "not run"])
    assert "Cannot load" in entries[1]["caveats"][0]
    assert glassbox(*command).stdout == first.stdout
    assert Path("investigations", entries[0]["investigation"], "notebook.jsonl").read_text().count('"baseline"') == 1
    zoo.save("gpt2", Path("model"), seed=1)
    assert "is of other weights" in glassbox(*command).stdout
    assert entries[0] in json.loads(glassbox("atlas", "search", "--json").stdout)["entries"]
    assert Path("investigations/atlas.html").exists()
    assert "Did you mean 'ioi'" in glassbox("atlas", "build", "gpt2", "--task", "ioii").stderr


@pytest.mark.parametrize(
    ("arguments", "test"),
    [
        (["--site", "9.9"], lambda entry: "9.9" in members(entry)),
        (["--site", "L9H1"], lambda entry: "9.1" in members(entry)),
        (["Syntax", "--model", "pythia"], lambda entry: entry["area"] == "syntax" and "pythia" in entry["model"]),
        (["--verdict", "failed"], lambda entry: entry["verdict"] == "failed"),
    ],
)
def test_search(glassbox, arguments, test):
    assert found(glassbox("atlas", "search", "--index", str(COMMITTED), "--json", *arguments)) == having(test)


@pytest.mark.parametrize(
    ("text", "cause"), [("[1", "is no atlas"), ('{"format": 1}', "entries"), ('{"format": 2}', "Upgrade")]
)
def test_a_bad_index_is_refused_and_kept(glassbox, text, cause):
    Path("investigations").mkdir()
    (path := Path("investigations/atlas.json")).write_text(text)
    assert cause in glassbox("atlas", "build", "gpt2").stderr
    assert path.read_text() == text


def test_the_resource_which_a_blind_run_cannot_see(glassbox, monkeypatch):
    async def talk(**more):
        environment = {**os.environ, "GLASSBOX_HOME": str(COMMITTED.parent), **more}
        async with Client(
            StdioServerParameters(command=sys.executable, args=["-m", "glassbox.mcp"], env=environment)
        ) as client:
            listed = (await client.list_resources()).resources + (
                await client.list_resource_templates()
            ).resource_templates
            try:
                return len(listed), json.loads(
                    (await client.read_resource("glassbox://atlas?site=9.9")).contents[0].text
                )
            except MCPError as error:
                return len(listed), str(error)

    count, reply = anyio.run(talk)
    assert (count, [(e["model"], e["behavior"]) for e in reply["entries"]]) == (
        2,
        having(lambda e: "9.9" in members(e)),
    )
    count, reply = anyio.run(lambda: talk(GLASSBOX_ONLY="one"))
    assert (count, "blind" in reply) == (0, True)
    monkeypatch.setenv("GLASSBOX_ONLY", "one")
    assert "blind" in glassbox("atlas", "search", "--index", str(COMMITTED)).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_every_task_gives_enough_aligned_rows_with_each_tokenizer(model):
    tokenizer = HubTokenizer(transformers.AutoTokenizer.from_pretrained(model))
    # A task writes its own spaces, so the model is asked about no join.
    reader = Model(tokenizer, Architecture((), 8, 60_000, 60_000, 64, False), "", lambda pairs: [], list)
    for name in tasks():
        made = build(spec_from_task(DatasetSpec(name=name), name), reader)
        lined_up = [
            row
            for row in made.working
            if row.corrupt and {len(ids) for ids in row.corrupt.values()} == {len(row.prompt)}
        ]
        assert (len(made.sealed) >= 50, len(lined_up) >= 40, made.set_aside) == (True, True, []), name
