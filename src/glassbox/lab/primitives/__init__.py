"""One file a primitive. Each one's docstring is its help, and gives its formula and sign."""

from glassbox.lab.primitive import Primitive
from glassbox.lab.primitives import (
    ablation,
    activation_patching,
    activations,
    attention,
    attribution_patching,
    baseline,
    compare,
    direction,
    edge_circuit,
    fourier,
    interchange,
    logit_attribution,
    logit_lens,
    path_patching,
    probe,
    sae,
    steering,
    text,
    tokens,
)

PRIMITIVES: dict[str, Primitive] = {
    module.PRIMITIVE.run.__name__: module.PRIMITIVE
    for module in (
        tokens,
        baseline,
        text,
        attribution_patching,
        activation_patching,
        path_patching,
        edge_circuit,
        ablation,
        logit_lens,
        logit_attribution,
        attention,
        activations,
        probe,
        direction,
        sae,
        steering,
        fourier,
        interchange,
        compare,
    )
}
