"""What every backend must do. To try your own hardware and weights:

    python run.py test tests/backends/test_contract.py --backend local-4bit --model NAME --within 0.05

Without --twin, a full-precision checkpoint of the same function, only the tests that need no oracle run.
"""

import json
import os
import random
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from support import gguf_writer, twins
from support.oracle import Oracle
from support.saes import Sae
from support.session import Session, close, pairs, refusal

from glassbox import Lab

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
ROWS = [row | {"label": number % 2} for number, row in enumerate(pairs((3, 7, 12, 7)))]
FURTHER_GGUF = ("gemma2", "gemma3", "phi3", "olmo2", "neox-parallel", "neox-sequential", "mixtral", "qwen2-moe")
CASES = [
    ("local-full", "llama"),
    ("local-4bit", "llama"),
    ("local-4bit", "gpt2"),
    *(("local-gguf", family) for family in ("llama", "gpt2", "qwen2", "qwen3", "hybrid")),
    *(pytest.param(("local-gguf", family), marks=pytest.mark.slow) for family in FURTHER_GGUF),
    pytest.param(("local-gguf", SMOL), marks=pytest.mark.slow),
    pytest.param(("ndif", "ORDINARY"), marks=pytest.mark.ndif),
    pytest.param(("ndif", "TRUSTED"), marks=pytest.mark.ndif),
]


def pytest_generate_tests(metafunc):
    own = metafunc.config.getoption("model")
    cases = [(metafunc.config.getoption("backend"), own)] if own else CASES
    metafunc.parametrize("case", cases, indirect=True, scope="module", ids="-".join)


@dataclass
class Case:
    session: Session
    twin: object
    within: float

    def run(self, primitive, rows=ROWS, **params):
        return self.session.run(primitive, rows, **params)

    @property
    def oracle(self):
        return oracle_of(self.twin) if self.twin else pytest.skip("no twin was named")

    @property
    def last(self):
        return self.session.loaded["layers"] - 1


oracle_of = cache(Oracle)


@pytest.fixture(scope="module")
def case(request, checkpoint, tmp_path_factory):
    (backend, name), folder, option = request.param, tmp_path_factory.mktemp("case"), request.config.getoption
    options, within = {}, 1e-4
    with Lab(folder / "home") as lab, pytest.MonkeyPatch.context() as patch:
        if option("model"):
            model, twin, within, options = name, option("twin"), option("within"), json.loads(option("options"))
        elif backend == "ndif":
            patch.setenv("NDIF_HOST", os.environ["GLASSBOX_TEST_NDIF"])
            patch.setenv("NDIF_API_KEY", os.environ[f"GLASSBOX_TEST_{name}_KEY"])
            model, twin, within = GPT2, GPT2, 1e-3
        elif backend == "local-gguf":
            model, twin = (
                (gguf_writer.convert(name, folder / "smol.gguf"), name) if name == SMOL else twins.gguf(name, folder)
            )
            has_gelu = name.startswith(("gpt2", "gemma", "neox"))  # llama.cpp looks it up in a table of 16-bit floats.
            within = 1e-2 if has_gelu else 1e-3
        else:
            model, twin = twins.four_bit(name, folder) if backend == "local-4bit" else [checkpoint(name)] * 2
        yield Case(Session(lab, model, backend=backend, **options), twin, within)


def test_nothing_is_withdrawn_but_what_the_backend_lacks(case):
    assert set(case.session.loaded["withdrawn"]) <= set("qkv")


def test_rows_are_the_same_alone_and_together(case):
    order = random.Random(0).sample(range(len(ROWS)), len(ROWS))
    together = case.run("ablation", [ROWS[index] for index in order], sites=["1.1"], mode="resample")["per_row"]
    alone = case.run("ablation", ROWS[:1], sites=["1.1"], mode="resample")["per_row"]
    close(
        {key: together[key][order.index(0)] for key in together},
        {key: alone[key][0] for key in ("clean", "ablated")},
        case.within,
    )


def test_a_whole_stream_restores_everything_and_a_shared_prefix_nothing(case):
    found = case.run("activation_patching", sites=["resid0", "resid1", f"resid{case.last + 1}", "resid1@0"])["per_row"]
    gap = [clean - corrupt for clean, corrupt in zip(found["clean"], found["corrupt"], strict=True)]
    close(list(found["change"].values()), [gap, gap, gap, [0] * len(ROWS)], case.within)


def test_heads_make_up_their_sublayer_and_all_parts_the_logits(case):
    heads, whole = (case.run("ablation", sites=[s], mode="resample") for s in ("blocks.1.attn.hook_z", "attn1"))
    close(heads["per_row"]["ablated"], whole["per_row"]["ablated"], case.within)
    direct = case.run("logit_attribution")
    close(sum(direct["effects"].values()), direct["summary"]["total"], case.within)


def test_activation_patching(case):
    oracle, sites = case.oracle, ["0.1", "1.2@end", f"{case.last}.3", "attn0@1", "mlp1", f"mlp{case.last}", "resid1@-2"]
    sites += ["mlp0.5"] if oracle.layout["down"] else []
    found = case.run("activation_patching", sites=sites)["per_row"]
    close(found["clean"], [oracle.logit_diff(row["prompt"], row) for row in ROWS], case.within)
    for site in sites:
        patched = [
            oracle.logit_diff(r["corrupt"], r, oracle.replacing([site], oracle.run(r["prompt"])[1])) for r in ROWS
        ]
        close([a + b for a, b in zip(found["corrupt"], found["change"][site], strict=True)], patched, case.within)


def test_mean_ablation_with_other_sites_held(case):
    oracle, expected = case.oracle, []
    for row in ROWS:
        runs = [oracle.run(other["corrupt"])[1] for other in ROWS if len(other["prompt"]) == len(row["prompt"])]
        means = {name: torch.stack([run[name] for run in runs]).mean(0) for name in ("z0", "z1")}
        expected.append(oracle.logit_diff(row["prompt"], row, oracle.replacing(["0.2", "1.1"], means)))
    close(case.run("ablation", sites=["1.1"], held=["0.2"])["per_row"]["ablated"], expected, case.within)


@pytest.mark.parametrize("receiver", ["logits", "mlp1"])
def test_path_patching(case, receiver):
    oracle, expected = case.oracle, []
    for row in ROWS:
        clean, corrupt = (oracle.write("0.1", oracle.run(row[side])[1]) for side in ("prompt", "corrupt"))
        to_logits = {f"resid{oracle.depth}": lambda stream, shift=clean - corrupt: stream + shift}
        edits = (to_logits, None) if receiver == "logits" else (None, {"mlp1.in": clean - corrupt})
        expected.append(oracle.logit_diff(row["corrupt"], row, *edits) - oracle.logit_diff(row["corrupt"], row))
    close(
        case.run("path_patching", senders=["0.1"], receivers=[receiver])["per_row"]["change"]["0.1"],
        expected,
        case.within,
    )


def test_the_lens_patterns_and_sizes(case):
    runs = [(row, case.oracle.run(row["prompt"])[1]) for row in ROWS]
    lenses = [(row, case.oracle.unembed(seen["resid2"][-1])) for row, seen in runs]
    expected = [logits[row["answer"]] - logits[row["wrong"]] for row, logits in lenses]
    close(case.run("logit_lens", sites=["resid2"])["per_row"]["metric"]["resid2"], expected, case.within)
    looked = case.run("attention", sites=["1.3"], key=1)["per_row"]["attention"]["1.3"]
    close(looked, [seen["pattern1"][3, -1, 1] for _, seen in runs], case.within)
    if case.oracle.layout["down"]:
        sizes = case.run("activations", sites=["mlp1.4@end"])["per_row"]["size"]["mlp1.4@end"]
        close(sizes, [seen["neurons1"][-1, 4] for _, seen in runs], case.within)


def test_a_direction_steers_the_logits_and_the_text(case):
    oracle, ends = case.oracle, torch.stack([case.oracle.run(row["prompt"])[1]["resid1"][-1] for row in ROWS])
    case.run("direction", name="odd", sites=["resid1"])
    options = {"strengths": [0.5], "generate": 2, "examples": 1, "neutral": ["1 2 3"]}
    found = case.run("steering", direction="odd", sites=["resid1"], **options)
    vector = ends[1::2].mean(0) - ends[::2].mean(0)
    change = {"resid1": lambda x: x + 0.5 * found["summary"]["stream_norm"]["resid1"] * vector / vector.norm()}
    close(found["per_row"]["after"]["+0.5"], [oracle.logit_diff(r["prompt"], r, change) for r in ROWS], case.within)
    written = found["examples"][0]["ids"]["+0.5"]
    assert written == oracle.run(ROWS[0]["prompt"] + written[:1], change)[0][-2:].argmax(-1).tolist()


def test_an_saes_features_are_patched(case, tmp_path):
    oracle, sae, expected = case.oracle, Sae.random(case.session.loaded["width"], k=24), []
    case.run("sae", name="s", source=sae.save(tmp_path / "layers.0"))
    for row in ROWS:
        change = sae.setting(torch.arange(48) < 8, sae.encode(oracle.run(row["corrupt"])[1]["resid1"]))
        expected.append(oracle.logit_diff(row["prompt"], row, {"resid1": change}))
    found = case.run("ablation", sites=[f"resid1:s.{n}" for n in range(8)], mode="resample")
    close(found["per_row"]["ablated"], expected, case.within)


def test_gradients_are_right_or_the_error_names_a_backend_that_has_them(case):
    if case.session.loaded["backend"] == "local-gguf" or "trusted keys" in str(case.session.loaded["notes"]):
        assert "Use local-full or local-4bit" in refusal(case.run, "attribution_patching").message
        return
    oracle, expected = case.oracle, []
    for row in ROWS:
        clean, share = oracle.run(row["prompt"])[1], torch.zeros((), requires_grad=True)
        patch = oracle.replacing(["0.1"], clean)["z0"]
        value = oracle.logit_diff(row["corrupt"], row, {"z0": lambda z, s=share, p=patch: z + s * (p(z) - z)})
        expected.append(torch.autograd.grad(value, share)[0])
    close(case.run("attribution_patching", sites=["0.1"])["per_row"]["change"]["0.1"], expected, case.within)


def test_the_gradient_estimates_an_edge(case):
    if case.session.loaded["backend"] == "local-gguf" or "trusted keys" in str(case.session.loaded["notes"]):
        pytest.skip("no gradients")
    oracle, expected = case.oracle, []
    for row in ROWS:
        clean, corrupt = (oracle.write("0.1", oracle.run(row[side])[1]) for side in ("prompt", "corrupt"))
        share = torch.zeros((), requires_grad=True)
        value = oracle.logit_diff(row["corrupt"], row, None, {"mlp1.in": share * (clean - corrupt).detach()})
        expected.append(torch.autograd.grad(value, share)[0])
    (found,) = case.run("attribution_patching", sites=["0.1->mlp1"])["per_row"]["change"].values()
    close(found, expected, case.within)


def test_a_selector_stands_in_for_a_heads_attention(case):
    source = "def predict(tokens, prompt):\n    return 'a'\n"
    source += "def before(query, key):\n    return key.position == query.position - 1\n"
    found = case.run("replacement", predict=source, selectors={"before": ["1.2"]})
    gain, expected = found["gains"]["1.2"]["before"], []
    for row in found["per_row"]["row"]:
        ids = ROWS[row]["prompt"]
        pattern = gain * torch.eye(len(ids)).roll(-1, 1).tril()
        pattern[:, 0] += 1 - pattern.sum(1)
        expected.append(case.oracle.kl_with_attention(ids, "1.2", pattern))
    close(found["kl"]["program"]["value"], sum(expected) / len(expected), case.within)
    assert min(gain, *expected) > 0


def test_a_step_is_aligned_and_tested(case):
    """The step is a label that says which of two tokens the model prefers, so the last layer must carry it."""
    pieces = case.run("tokens", [{"prompt": list(range(64, 96))}])["per_row"]["tokens"][0]
    prompts = [[5, 100 + number, 300 - 7 * number] for number in range(36)]
    logits = torch.stack([case.oracle.run(prompt)[0][-1, 64:96] for prompt in prompts])
    wins = (logits[:, :, None] > logits[:, None]).float().mean(0)
    sides = divmod(int((wins - 0.5).abs().argmin()), len(pieces))
    rows = []
    for prompt, of_prompt in zip(prompts, logits, strict=True):
        answer, wrong = sorted(sides, key=lambda side: -of_prompt[side])
        rows.append({"prompt": prompt, "answer": 64 + answer, "wrong": 64 + wrong, "label": sides.index(answer)})
    source = f"def predict(tokens, prompt):\n    return {[pieces[side] for side in sides]}[label(tokens, prompt)]"
    dataset, last = case.session.dataset(rows, candidates=True), f"resid{case.last + 1}"

    found = case.run("alignment", dataset, predict=source, step="label", sites=[f"{last}@end"], name="side", das=False)
    assert (found["summary"]["method"], found["effects"][f"{last}@end"] > 0.9) == ("difference of means", True)
    tested = case.run("interchange", dataset, predict=source, step="label", sites=[f"{last}@end"])["summary"]
    assert (tested["status"], tested["changed"]) == ("untested", 1) and not tested["informative"]
    part = case.run("interchange", dataset, predict=source, step="label", sites=[f"{last}:side@end"])["summary"]
    assert part["changed"] > part["control"]


def test_text_is_tokenized_as_the_checkpoint_does(case, lab):
    rows = [{"prompt": "When Mary , John and 17 cafés met", "answer": " New York", "positions": {"name": "John"}}]
    if not case.twin or case.session.loaded["backend"] == "local-4bit":
        pytest.skip("there is no other tokenizer to compare with")
    reference = Session(lab, case.twin)
    if reference.run("tokens", ROWS)["per_row"]["tokens"][0][0].isdigit():
        pytest.skip("the model has no tokenizer")
    if case.twin != GPT2:
        rows.append({"prompt": [{"role": "user", "content": "Hello"}], "answer": " Tom"})
    assert case.run("tokens", rows)["per_row"] == reference.run("tokens", rows)["per_row"]
