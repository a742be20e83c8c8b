"""Explains GPT-2's choice of he or she by the features of a sparse autoencoder.

    python run.py --extra peers python demos/features.py [SAE]

SAE is a folder or a place on the Hub. Without one, sparsify trains a small one on the residual stream entering block
11, over the working rows of every built-in task. It knows such prompts alone, not language at large.
"""

import json
import sys
import tempfile
from pathlib import Path

from glassbox import Lab

MODEL, TASK, NAME = "openai-community/gpt2", "pronoun", "features"
PROGRAM = """\
def is_woman(tokens, prompt):
    name = next(token for token in tokens if token[:1] == " " and token[1:2].isupper())
    return lookup("pronouns", name) == " she"


def predict(tokens, prompt):
    return " she" if is_woman(tokens, prompt) else " he"
"""
FAITHFUL, LEFT = 0.85, 0.35


def record(reply: dict) -> dict:
    return json.loads(Path(reply["record"]).read_bytes())


def train(folder: Path) -> Path:
    import sparsify
    import torch
    import transformers

    with Lab(folder / "corpus") as lab:
        lab.load_model(MODEL)
        drawn = (record(lab.run_experiment("tokens", task)) for task in lab.backend_capabilities()["tasks"])
        prompts = [ids for each in drawn for ids in each["per_row"]["ids"]]
    model = transformers.AutoModel.from_pretrained(MODEL).requires_grad_(False)
    model.h, model.ln_f = model.h[:11], torch.nn.Identity()
    by_length = ([ids for ids in prompts if len(ids) == length] for length in {len(ids) for ids in prompts})
    streams = torch.cat([model(torch.tensor(own)).last_hidden_state[:, 1:].flatten(0, 1) for own in by_length])

    torch.manual_seed(0)
    sae = sparsify.Sae(streams.shape[1], sparsify.SaeConfig(num_latents=1024, k=24))
    sae.b_dec.data = streams.mean(0)
    optimizer = torch.optim.Adam(sae.parameters(), 2e-3)
    for _ in range(1000):
        sae(streams[torch.randint(len(streams), (256,))]).fvu.backward()
        optimizer.step()
        optimizer.zero_grad()
        sae.set_decoder_norm_to_unit_norm()
    sae.save_to_disk(folder / "h.10")
    return folder / "h.10"


def investigate(source: str) -> None:
    lab = Lab()
    lab.load_model(MODEL, investigation=NAME, question="Which SAE features choose between he and she?")

    def run(primitive: str, **params: object) -> dict:
        return record(lab.run_experiment(primitive, TASK, params, investigation=NAME))

    def find(text: str, found: dict) -> None:
        print(lab.notebook_append(text.replace("{.", f"{{{found['id']}."), kind="finding", investigation=NAME)["text"])

    loaded = run("sae", name="sae", source=source)
    find(
        "The SAE has {.summary.features} features, of which {.summary.active} fire on a token. They explain "
        "{.summary.explained:%} of the variance, and keep a logit difference of {.summary.spliced} of "
        "{.summary.clean}.",
        loaded,
    )
    site = loaded["summary"]["site"]
    screen = run("attribution_patching", sites=f"{site}:sae.*@end", method="integrated_gradients")
    find(f"The error term carries an estimated share of {{.effects[{site}:sae.error@end]}}.", screen)
    ranked = sorted((s for s in screen["effects"] if ".error" not in s), key=lambda s: -abs(screen["effects"][s]))
    for size in (2, 4, 8, 16, 32):
        circuit = ranked[:size]
        kept, without = (run("ablation", sites=circuit, keep=keep)["summary"] for keep in (True, False))
        if kept["share"] >= FAITHFUL and without["ablated"] - kept["empty"] <= LEFT * (kept["clean"] - kept["empty"]):
            break
    exact, shown = run("activation_patching", sites=circuit), run("activations", sites=circuit[:4])
    for feature in circuit[:4]:
        find(
            f"{feature} restores {{{exact['id']}.effects[{feature}]}}. It is largest after "
            f'"{{.top[{feature}][0].before}}", and promotes {{.summary.tokens[{feature}].promotes}}.',
            shown,
        )
    steered = run(
        "steering",
        direction=circuit[0].partition(":")[2].removesuffix("@end"),
        sites=f"{site}@end",
        match=[" she"],
        generate=1,
    )
    find(
        "The model says she on {.summary.matching[before].value:%} of rows; with the first feature added, on "
        "{.summary.matching[+0.4].value:%}; and with another feature, on {.summary.matching[control +0.4].value:%}.",
        steered,
    )
    run("table", at="person", name="pronouns")
    lab.verify_hypothesis(TASK, PROGRAM, circuit, variables={"is_woman": circuit}, investigation=NAME)
    report = lab.write_report(investigation=NAME)
    print(report["verdict"], *report["caveats"], report["report"], sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        investigate(sys.argv[1] if sys.argv[1:] else str(train(Path(scratch))))
