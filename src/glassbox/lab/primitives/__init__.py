"""One file a primitive. Each one's docstring is its help, and gives its formula and sign."""

from glassbox.lab.primitive import Primitive
from glassbox.lab.primitives import (
    ablation,
    activation_patching,
    attention,
    attribution_patching,
    baseline,
    interchange,
    logit_attribution,
    logit_lens,
    tokens,
)

PRIMITIVES: dict[str, Primitive] = {
    module.PRIMITIVE.run.__name__: module.PRIMITIVE
    for module in (
        tokens,
        baseline,
        attribution_patching,
        activation_patching,
        ablation,
        logit_lens,
        logit_attribution,
        attention,
        interchange,
    )
}
