"""Records what a release stores and offers, for the tests beside this file. Run it with that release's code:

    git worktree add ../release COMMIT
    PYTHONPATH=../release/src:tests python run.py python tests/release/pin.py COMMIT

It writes COMMIT.zip, a working folder with models, investigations, a ladder and an atlas, and COMMIT.txt, the public
names. Neither is ever written again: they are what users already have.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from release.public_names import ROOT, public_names
from support import planted, zoo
from support.saes import Sae
from support.session import pairs
from typer.testing import CliRunner

from glassbox import Lab
from glassbox.cli import app

HERE = Path(__file__).resolve().parent
LADDER = """
format = 1
question = "Does the pointer's mechanism hold?"
dataset = { path = "../pointer.json" }
predictions = [
  { name = "P1", claim = "It is right.", kind = "bound", primitive = "baseline", field = "top1", at_least = 0.9 },
  { name = "P2", claim = "It hands off.", kind = "hand_off", early = "0", at_least = 0.9, params = { rows = 16 } },
  { name = "P3", claim = "One head writes.", kind = "few_heads", count = 1, at_least = 0.4 },
]
rungs = [
  { name = "first", model = "../models/pointer", provenance = "Set by construction" },
  { name = "later", model = "../models/pointer", provenance = "The same", on_request = true },
]
"""
PROGRAM = """
def first(tokens, prompt):
    return tokens[0]

def predict(tokens, prompt):
    return first(tokens, prompt)
"""
EXPERIMENTS = [
    ("baseline", {}),
    ("text", {"generate": 2, "match": ["a"]}),
    ("direction", {"name": "contrast", "sites": ["resid1", "resid2"]}),
    ("sae", {"name": "small", "source": "models/sae", "site": "resid1"}),
    ("steering", {"direction": "contrast", "sites": "resid2", "strengths": [0.5], "generate": 2, "match": ["a"]}),
    ("activation_patching", {"sites": ["resid1:contrast", "resid1:small.3", "0.1->1.2.q", "L1H0@end", "mlp0.5"]}),
    ("activation_patching", {"sites": "mlps", "donor": "other"}),
    ("attribution_patching", {"sites": ["heads", "resid1:small.*@end"], "method": "integrated_gradients"}),
    ("path_patching", {"senders": "heads", "receivers": ["2.0.q", "mlp2"], "held": ["0.0"]}),
    ("edge_circuit", {"sizes": [0.1, 1]}),
    ("ablation", {"sites": ["resid1:small.3", "resid1:small.4"], "keep": True, "each": True}),
    ("ablation", {"sites": ["blocks.1.attn.hook_z.2", "freq1/10"], "mode": "zero"}),
    ("logit_lens", {}),
    ("logit_attribution", {}),
    ("attention", {"sites": ["1.0", "1.1"]}),
    ("attention", {"score": "induction"}),
    ("activations", {"sites": ["mlp1.3", "resid1:small.3"]}),
    ("probe", {"sites": ["resid1", "resid2"]}),
    ("fourier", {"period": 10}),
    ("compare", {"experiment": "e2"}),
]


def command(*arguments):
    result = CliRunner().invoke(app, list(arguments))
    assert result.exit_code == 0, result.output
    return result.stdout


def by_hand(model):
    """Calls all nine tools and every primitive. Returns each call with its reply."""
    calls = []
    lab = Lab()

    def call(tool, **arguments):
        calls.append({"tool": tool, "arguments": arguments, "reply": getattr(lab, tool)(**arguments)})

    here = {"investigation": "by-hand"}
    rows = {"name": "rows", "rows": pairs([8] * 40), "holdout": 0.6}
    call("list_models", folder="models")
    call("load_model", model="models/tiny", question="What does a random model do?", budget=60, **here)
    call("load_model", model="models/other", alias="other", **here)
    call("backend_capabilities", **here)
    call("run_experiment", primitive="tokens", dataset=rows, **here)
    for primitive, params in EXPERIMENTS:
        call("run_experiment", primitive=primitive, dataset="rows", params=params, **here)
    for circuit in (["resid2:contrast@end"], ["resid1:small.3", "resid1:small.4"]):
        claim = {"predict": PROGRAM, "circuit": circuit, "variables": {"first": circuit}}
        call("verify_hypothesis", dataset="rows", **claim, rows=6, **here)
    call("notebook_append", text="The metric is {e2.summary.clean}.", kind="finding", **here)
    call("get_plot", id="e2", format="csv", **here)
    call("notebook_read", **here)
    call("notebook_read", id="e2", **here)
    call("notebook_read", id="e2", field="per_row.clean", **here)
    call("notebook_read", id="d1", **here)
    call("write_report", **here)

    here = {"investigation": "planted"}
    rows = {"name": "rows", "path": "pointer.json"}
    step, sites = next(iter(model.variables.items()))
    call("load_model", model="models/pointer", **here)
    params = {"predict": model.program, "step": step, "sites": sites, "rows": 48}
    call("run_experiment", primitive="interchange", dataset=rows, params=params, **here)
    claim = {"predict": model.program, "circuit": model.circuit, "variables": model.variables}
    call("verify_hypothesis", dataset="rows", **claim, **here)
    return calls


def fill_working_folder():
    pointer = planted.pointer(Path("models/pointer"))
    Path("pointer.json").write_text(json.dumps(pointer.rows(280)))
    zoo.save("gpt2", Path("models/tiny"))
    zoo.save("gpt2", Path("models/other"), seed=1)
    Sae.random(32).save(Path("models/sae"))

    Path("calls.json").write_text(json.dumps(by_hand(pointer)))
    command("investigate", "models/pointer", "--data", "pointer.json", "--name", "scientist")
    command("atlas", "build", "models/tiny", "--task", "ioi")
    shutil.copy(ROOT / "atlas/atlas.json", "published-atlas.json")
    Path("ladder").mkdir()
    Path("ladder/pointer.toml").write_text(LADDER)
    command("ladder", "ladder/pointer.toml")


def pin(commit):
    with tempfile.TemporaryDirectory() as home:
        (HERE / f"{commit}.txt").write_text("".join(f"{name}\n" for name in sorted(public_names(home))), "utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        fill_working_folder()
        with zipfile.ZipFile(HERE / f"{commit}.zip", "x", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path().rglob("*.*")):
                if path.is_file() and path.suffix not in (".png", ".svg", ".html") and not path.name.startswith("."):
                    archive.write(path)


if __name__ == "__main__":
    pin(sys.argv[1])
