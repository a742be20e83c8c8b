"""Writes a report's appendix: what each experiment asked, what rests on it, and its plot."""

import json
from collections.abc import Iterator, Mapping, Sequence

from glassbox.core.text import counted
from glassbox.records.entries import VerificationEntry
from glassbox.records.experiment import ExperimentRecord
from glassbox.report.blocks import Block, Item
from glassbox.report.words import estimate

_QUESTIONS = {
    "tokens": "How were the rows tokenized?",
    "baseline": "Does the model do the task?",
    "text": "What does the model write?",
    "family": "Which words matter, and which others can take their places?",
    "information_flow": "Which tokens decide the output, and what carries them to the logits?",
    "cue_features": "Which features select the cue, and map it to an answer?",
    "prompt_edits": "Which tokens of the prompt matter?",
    "table": "What does the model say for each token in one place?",
    "attribution_patching": "Which sites matter, by a gradient's estimate?",
    "activation_patching": "Which sites carry what tells the prompt from its counterfactual?",
    "causal_tracing": "Where does the subject's information travel?",
    "path_patching": "Which sites feed which?",
    "edge_circuit": "Which edges are enough for the task?",
    "attribution_graph": "Which nodes give one prompt its answer?",
    "ablation": "What is lost without some sites, or with only those?",
    "pruning": "Which sites are enough for the task?",
    "logit_lens": "At which layer does the answer appear?",
    "logit_attribution": "Which sites write the answer?",
    "attention": "Where do the heads attend, and what do they do with it?",
    "activations": "How active are the sites?",
    "probe": "Can the target be read from a site?",
    "direction": "Which direction separates the classes?",
    "sae": "What do the SAE's features stand for?",
    "steering": "What does adding or removing a direction do?",
    "fourier": "Which frequencies does the model use?",
    "program": "Which steps of the program can be tested?",
    "alignment": "Where does the model hold the step {step}?",
    "interchange": "Does the model follow the step {step} when its sites are changed?",
    "counterexamples": "On which prompts do the program and the model disagree?",
    "replacement": "Can the program stand in for the heads' attention?",
    "compare": "How does an experiment come out on other weights?",
}


def appendix(experiments: Sequence[ExperimentRecord], keys: Mapping[str, list[str]]) -> Iterator[Block]:
    """`keys` gives the steps and groups that cite each experiment, so that it lights up with them."""
    if experiments:
        yield Block("heading", "Appendix: every experiment", id="experiments")
    for experiment in experiments:
        question = _QUESTIONS.get(experiment.primitive, "").replace("{step}", str(experiment.params.get("step")))
        title = f"{experiment.id}: {experiment.primitive}"
        yield Block("subheading", title, id=experiment.id, keys=keys.get(experiment.id, ()))
        yield Block("text", f"{question} It ran on {ran_on(experiment)}".strip())
        lines = ["; ".join(f"{name} {estimate(value)}" for name, value in experiment.summary_estimates().items())]
        for value, group in (experiment.groups or {}).items():
            of_group = "; ".join(f"{name} {estimate(each)}" for name, each in group.summary.items())
            lines.append(f"With {experiment.params['by']} {value!r}, {counted(group.rows, 'row')}: {of_group}")
        if any(lines) or experiment.notes:
            yield Block("items", items=[Item(line) for line in (*lines, *experiment.notes) if line])
        yield Block("plot", experiment.primitive, id=experiment.id)
        params = {name: value for name, value in experiment.params.items() if name not in ("predict", "locate")}
        if params:
            yield Block("fold", "Parameters")
            yield Block("text", json.dumps(params, ensure_ascii=False))
            yield Block("unfold")


def ran_on(result: ExperimentRecord | VerificationEntry) -> str:
    model = f"{result.model}, " if result.model else ""
    return f"{counted(result.rows, 'row')} of {result.dataset} ({model}{result.backend}, {result.precision})."
