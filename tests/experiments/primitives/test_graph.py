"""The attribution graph, against the oracle."""

from contextlib import ExitStack

import pytest
import torch
from support.oracle import Oracle
from support.saes import Sae
from support.session import Session, close, pairs, refusal

ROW = pairs((6,))[0]
EVERY_NODE = 2000
WITH_BIASES = ("gpt2", "neox-parallel", "neox-sequential", "llama", "qwen2", "bloom", "opt", "gpt-neo", "gpt-j")
WITH_BIASES += ("falcon-7b", "falcon-40b", "qwen2-moe", "gpt-oss")
WITH_SOURCES = ("mixtral", "hybrid", "hybrid-vision", "bloom", "qwen2-moe", "gpt-oss", "gemma4-per-layer")


def centred(logits):
    return (logits[ROW["answer"]] - logits.mean()).item()


def zeroing(oracle, sites):
    seen = oracle.run(ROW["prompt"])[1]
    return oracle.replacing(sites, {name: torch.zeros_like(value) for name, value in seen.items()})


def test_the_scores_sum_to_the_logit_and_the_groups_are_really_ablated(session, oracle, family):
    found = session.run("attribution_graph", [ROW], nodes=EVERY_NODE)
    summary, graph = found["summary"], found["graph"]
    logits = oracle.run(ROW["prompt"])[0][-1]
    close(summary["logit"], centred(torch.atanh(logits / oracle.cap) * oracle.cap if oracle.cap else logits), 1e-3)
    close(sum(node["score"] for node in graph["nodes"]) + summary["scores"]["biases"], summary["logit"])
    if family not in WITH_BIASES:
        close(summary["scores"]["biases"], 0)
    if family not in WITH_BIASES + WITH_SOURCES:
        # With no bias, every path starts at an embedding, and every node's input comes from other nodes.
        close(sum(effect for site, effect in found["effects"].items() if site.startswith("resid0")), summary["logit"])
        close(summary["inputs_kept"], 1)
    assert any("No edge leads into" in note for note in found["notes"]) == (family in WITH_SOURCES)
    assert ("into attn" in str(found["notes"])) == (family in ("hybrid", "hybrid-vision", "bloom"))

    for number, group in list(enumerate(graph["groups"]))[::9]:
        sites = [node["site"] for node in graph["nodes"] if node["group"] == number]
        ablated = oracle.run(ROW["prompt"], zeroing(oracle, sites))[0][-1]
        close(group["test"]["lost"], centred(logits) - centred(ablated), 1e-3)
        close(group["test"]["probability"], ablated.softmax(-1)[ROW["answer"]])


def linear_logit(oracle, change):
    """Runs GPT-2 forwards, with the scales, patterns and ratios of the unchanged run."""
    norms = [module for module in oracle.model.modules() if isinstance(module, torch.nn.LayerNorm)]
    activations, inputs = [block.mlp.act for block in oracle.blocks], {}
    with ExitStack() as hooks:
        for module in norms + activations:
            hooks.enter_context(module.register_forward_hook(lambda m, a, out: inputs.update({m: (a[0], out)})))
        seen = oracle.run(ROW["prompt"], {"none": None})[1]

    def norm(module, args, _):
        scale = (inputs[module][0].var(-1, unbiased=False, keepdim=True) + module.eps).sqrt()
        return (args[0] - args[0].mean(-1, keepdim=True)) / scale * module.weight + module.bias

    patterns = {name: lambda _, value=value: value for name, value in seen.items() if name.startswith("pattern")}
    with ExitStack() as hooks:
        for module in norms:
            hooks.enter_context(module.register_forward_hook(norm))
        for module in activations:
            hooks.enter_context(module.register_forward_hook(lambda m, a, _: a[0] * inputs[m][1] / inputs[m][0]))
        return centred(oracle.run(ROW["prompt"], patterns | change)[0][-1])


def test_influences_and_edges_are_those_of_the_linear_model(gpt2, checkpoint):
    oracle, found = Oracle(checkpoint("gpt2")), gpt2.run("attribution_graph", [ROW], nodes=24)
    nodes, whole = found["graph"]["nodes"], linear_logit(oracle, {})
    assert len(nodes) == 24
    close(
        found["effects"], {n["site"]: whole - linear_logit(oracle, zeroing(oracle, [n["site"]])) for n in nodes}, 1e-3
    )
    kept = sum(node["score"] for node in nodes) + found["summary"]["scores"]["biases"]
    close(found["summary"]["explained"], kept / whole)

    # Between a head and a neuron of its own layer, the only path is the edge.
    ends = [(edge, nodes[edge["sender"]]["site"], nodes[edge["receiver"]]["site"]) for edge in found["graph"]["edges"]]
    direct = [(edge, one, other) for edge, one, other in ends if one[0].isdigit() and other.startswith(f"mlp{one[0]}.")]
    assert direct
    for edge, one, other in direct:
        without = [linear_logit(oracle, zeroing(oracle, sites)) for sites in ([one], [other], [one, other])]
        close(edge["value"], whole - without[0] - without[1] + without[2], 1e-3)


def test_a_loaded_saes_features_are_nodes(lab, checkpoint, tmp_path):
    session, oracle, sae = Session(lab, checkpoint("mistral")), Oracle(checkpoint("mistral")), Sae.random(32)
    plain = session.run("attribution_graph", [ROW], nodes=EVERY_NODE)
    session.run("sae", [ROW], name="s", source=sae.save(tmp_path / "scope-res/layer_0"))
    found = session.run("attribution_graph", [ROW], nodes=EVERY_NODE)
    at_sae = {site: effect for site, effect in found["effects"].items() if site.startswith("resid1:s.")}
    active = (sae.encode(oracle.run(ROW["prompt"])[1]["resid1"]) > 0).nonzero().tolist()
    assert {site for site in at_sae if "error" not in site} == {f"resid1:s.{unit}@{at}" for at, unit in active}
    close(sum(at_sae.values()), plain["summary"]["logit"])
    close(found["effects"], plain["effects"])
    close(found["summary"]["explained"], 1)
    sites = [node["site"] for node in found["graph"]["nodes"]]
    senders = {
        sites[edge["sender"]][:4] for edge in found["graph"]["edges"] if sites[edge["receiver"]].startswith("2.")
    }
    assert "resi" in senders and not any(sender.startswith(("0.", "mlp0")) for sender in senders)


def test_against_the_wrong_answer_and_with_examples(gpt2, checkpoint):
    found = gpt2.run("attribution_graph", [ROW], metric="logit_diff", nodes=30)
    close(found["summary"]["logit"], Oracle(checkpoint("gpt2")).logit_diff(ROW["prompt"], ROW))
    assert all(len(group["examples"]) == 3 and len(group["promotes"]) == 5 for group in found["graph"]["groups"])


@pytest.mark.parametrize("params", [{"metric": "kl"}, {"row": 7}, {"saes": ["none"]}])
def test_refusals(gpt2, params):
    assert refusal(gpt2.run, "attribution_graph", [ROW], **params).code in ("bad_argument", "bad_site")
