"""Implements `promote("NAME", class_name)`, with which a program outputs an open class of words."""

import numpy as np

from glassbox.core.plan import Intervention, Plan, Scores
from glassbox.execution.context import ExperimentContext
from glassbox.programs.outputs import DirectionOutput


def promoted_classes(context: ExperimentContext, name: str) -> dict[str, DirectionOutput]:
    """Unembed each class's direction by putting it in the final residual stream, which needs no access to weights.

    The logits of the opposite direction are subtracted, so that the biases cancel.
    """
    classes, architecture = context.artifacts.promoted(name), context.architecture
    variants = [(Intervention(architecture.final, sign * direction),) for _, direction in classes for sign in (1, -1)]
    tokens = np.arange(architecture.d_vocab_out)
    read = Scores(0 * tokens, 0 * tokens, tokens, normalized=False)
    (logits,) = context.run(Plan([(0,)], [read], variants), "unembedding the classes")
    return {
        each.name: DirectionOutput(tuple(each.words), scores)
        for (each, _), scores in zip(classes, logits[::2] - logits[1::2], strict=True)
    }
