"""Holds one file for each primitive. Its function's docstring is its help, and gives its formula and sign."""

from glassbox.experiments.primitive import Primitive
from glassbox.experiments.primitives import (
    ablation,
    activation_patching,
    activations,
    alignment,
    attention,
    attribution_patching,
    baseline,
    counterexamples,
    direction,
    edge_circuit,
    fourier,
    interchange,
    logit_attribution,
    logit_lens,
    path_patching,
    probe,
    program,
    prompt_edits,
    pruning,
    replacement,
    sae,
    steering,
    table,
    text,
    tokens,
)

SINGLE_EXPERIMENTS: dict[str, Primitive] = {
    module.PRIMITIVE.name: module.PRIMITIVE
    for module in (
        tokens,
        baseline,
        text,
        prompt_edits,
        table,
        attribution_patching,
        activation_patching,
        path_patching,
        edge_circuit,
        ablation,
        pruning,
        logit_lens,
        logit_attribution,
        attention,
        activations,
        probe,
        direction,
        sae,
        steering,
        fourier,
        program,
        alignment,
        interchange,
        counterexamples,
        replacement,
    )
}
"""These are all the primitives but `compare`, which repeats one of them."""
