"""Ladders, on a planted model and on a tiny hybrid in the place of the large one."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
from support import gguf_writer, planted, twins, zoo
from support.oracle import Oracle
from support.session import close

from glassbox.atlas.ladder import read_ladder

SHIPPED = Path(__file__).parents[2] / "ladder"
LADDER = """
format = 1
question = "Does it <b>hold</b>?"
dataset = {{ path = "rows.json" }}
predictions = [
  {{ name = "accurate", claim = "So.", kind = "bound", primitive = "baseline", field = "top1", at_least = 0.9 }},
  {{ name = "moved", claim = "So.", kind = "hand_off", early = "0", at_least = 0.9 }},
  {{ name = "few", claim = "So.", kind = "few_heads", count = {count}, at_least = 0.9 }},
  {{ name="spare", claim="So.", kind="bound", primitive="ablation", sites_of="few", field="left", at_least = 0.7 }},
]
rungs = [
  {{ name = "planted", model = "model", provenance = "Set by construction" }},
  {{ name = "gone", model = "./nowhere", provenance = "Lost" }},
  {{ name = "large", model = "./nowhere", provenance = "Too large", on_request = true }},
]
"""


def cells(rung):
    line = next(line for line in Path("LADDER.md").read_text("utf-8").splitlines() if line.startswith(f"| {rung} |"))
    return line.strip("| ").split(" | ")[1:]


@pytest.fixture
def own(glassbox, plant):
    model = plant("pointer")
    shutil.copytree(model.folder, "model")
    Path("rows.json").write_text(json.dumps(model.rows(32)))
    Path("own.toml").write_text(LADDER.format(count=len(model.stages[-1])))
    return model


def test_a_ladder_of_ones_own(glassbox, own):
    result = glassbox("ladder", "own.toml")
    assert (result.exit_code, result.stdout.count("was not run")) == (1, 1)
    accurate, moved, few, spare = cells("planted")
    assert accurate.startswith("holds: 1.000")
    assert moved.startswith("FAILS: hand-off at resid")  # The last layer has still to fetch the answer.
    assert few.startswith("holds")
    assert set(re.findall(r"\d\.\d\b", few)) == set(own.stages[-1])
    assert spare.startswith("FAILS")  # Nothing backs those heads up.
    assert cells("gone") == cells("large") == ["not run"] * 4

    page = Path("LADDER.md").read_text("utf-8")
    planted.TASKS["pointer"](Path("model"), 1)
    assert "is of other weights" in glassbox("ladder", "own.toml", "--rung", "planted").stdout
    shutil.rmtree("model")
    assert glassbox("ladder", "own.toml", "--rung", "planted").exit_code == 0
    assert Path("LADDER.md").read_text("utf-8") == page
    for name, old, new in (("own.toml", "0.7", "-9"), ("own.toml", '"model"', '"other"'), ("rows.json", "1", "2")):
        Path(name).write_text((before := Path(name).read_text()).replace(old, new))
        assert "have changed since 'planted' ran" in glassbox("ladder", "own.toml").stderr
        Path(name).write_text(before)


def test_several_files_are_found_beside_the_ladder_and_registered(glassbox, own):
    Path("inner").mkdir()
    rows = own.rows(32)
    for name, part in (("a", rows[:16]), ("b", rows[16:])):
        Path(f"inner/{name}.json").write_text(json.dumps(part))
    text = Path("own.toml").read_text().replace('"rows.json"', '["a.json", "b.json"]').replace('"model"', '"../model"')
    Path("inner/own.toml").write_text(text)
    assert glassbox("ladder", "inner/own.toml", "--rung", "planted").exit_code == 0
    assert json.loads(Path("inner/runs/planted/records/e1.json").read_bytes())["rows"] == 32
    Path("inner/b.json").write_text(json.dumps(rows[17:]))
    assert "have changed since 'planted' ran" in glassbox("ladder", "inner/own.toml").stderr


def test_heads_are_ranked_on_the_rows_that_they_are_patched_on(glassbox, own):
    text = Path("own.toml").read_text().replace('"few_heads"', '"few_heads", params = { rows = 8 }')
    Path("own.toml").write_text(text)
    assert glassbox("ladder", "own.toml", "--rung", "planted").exit_code == 0
    cited = re.findall(r"\be\d+", cells("planted")[2])
    ranked, patched = (json.loads(Path(f"runs/planted/records/{id}.json").read_bytes()) for id in cited)
    assert ranked["rows"] == 8 and ranked["per_row"]["row"] == patched["per_row"]["row"]


def test_a_variable_is_sought_in_each_rung_and_may_be_added_later(glassbox, own):
    other = planted.TASKS["pointer"](Path("other"), 1)
    Path("rows.json").write_text(json.dumps(own.rows(96)))
    text = Path("own.toml").read_text().replace('"./nowhere", provenance = "Lost"', '"other", provenance = "Shuffled"')
    Path("own.toml").write_text(text)
    assert glassbox("ladder", "own.toml").exit_code == 0
    before = cells("planted")

    ((step, sites),) = own.variables.items()
    asked = f'claim="So.", kind="variable", found_in="planted", step="{step}", predict={json.dumps(own.program)}'
    added = f'  {{ name="there", {asked} }},\n  {{ name="first", sites="heads@0", {asked} }},\n]\nrungs'
    Path("own.toml").write_text(text.replace("]\nrungs", added))
    assert glassbox("ladder", "own.toml", "--rung", "planted").exit_code == 0
    assert cells("planted")[:4] == before
    assert cells("gone")[4:] == ["not run"] * 2
    assert glassbox("ladder", "own.toml").exit_code == 0
    for rung, carriers in (("planted", sites), ("gone", other.variables[step])):
        there, first = cells(rung)[4:]
        assert there.startswith("holds") and all(site in there for site in carriers)
        assert first.startswith("FAILS")
    assert sites != other.variables[step]
    assert "there was added after the earlier predictions had run on planted, gone" in Path("LADDER.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2", "Upgrade"),
        ("format = 1", "format =", "as TOML"),
        (", at_least = 0.7", "", "needs at_least or at_most"),
        ("at_least = 0.7", "at_least = 0.7, at_most = 0.6", "at_least is above at_most"),
        ('early = "0"', 'early = "0", params = { corruptoin = "abc" }', "Did you mean 'corruption'"),
        ("count = 1", "count = 1, params = { row = 8 }", "Did you mean 'rows'"),
        ('sites_of="few"', 'sites_of="moved"', "earlier prediction"),
        ('"baseline"', '"baselin"', "Did you mean 'baseline'"),
        ("on_request = true", 'options = { backend = "ndif" }', "sets backend itself"),
        ("on_request = true", "options = { revision = 2020-01-01 }", "cannot be"),
        ('"gone"', '"planted"', "one name"),
        ('provenance = "Lost"', 'provenence = "Lost"', "Did you mean 'provenance'"),
    ],
)
def test_a_bad_ladder(glassbox, old, new, cause):
    Path("own.toml").write_text(LADDER.format(count=1).replace(old, new))
    assert cause in glassbox("ladder", "own.toml").stderr


def test_the_committed_page_is_that_of_the_committed_notebooks(glassbox):
    shutil.copytree(SHIPPED, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.gguf", "*.md"))
    assert glassbox("ladder", "ioi.toml").exit_code == 0
    assert Path("LADDER.md").read_text("utf-8") == (SHIPPED / "LADDER.md").read_text("utf-8")


@pytest.mark.slow
def test_the_large_models_local_rungs_on_a_tiny_hybrid(glassbox):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = zoo.build("hybrid", vocab_size=len(tokenizer), **twins.AS_IN_LLAMA_CPP["hybrid"])
    shutil.copy(SHIPPED / "ioi.toml", ".")
    rungs = {rung.backend: rung for rung in read_ladder(Path("ioi.toml")).rungs if rung.on_request}
    gguf_writer.write(model, tokenizer, Path(rungs["local-gguf"].model))
    for each in (model, tokenizer):
        each.save_pretrained(rungs["local-4bit"].model)
    for backend in ("local-gguf", "local-4bit"):
        result = glassbox("ladder", "ioi.toml", "--rung", rungs[backend].name)
        assert result.exit_code == 0, result.output
        assert all(cell.startswith(("holds", "FAILS", "not measured")) for cell in cells(rungs[backend].name))
    records = Path("runs", rungs["local-gguf"].name, "records")
    tokens, baseline = (json.loads((records / f"e{n}.json").read_bytes())["per_row"] for n in (1, 2))
    answer, wrong = (tokenizer.encode(tokens[side][0][0][0])[0] for side in ("answer", "wrong"))
    expected = Oracle(rungs["local-4bit"].model).logit_diff(tokens["ids"][0], {"answer": answer, "wrong": wrong})
    close(baseline["clean"][0], expected, 1e-3)
