"""What the model does under some variants, row by row. A mean metric can hide that it mostly gets the answer wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.plan import Array, Plan, Top, Variant
from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench
from glassbox.lab.metrics import MetricName
from glassbox.lab.prompts import Prompts


@dataclass(frozen=True)
class Behavior:
    """Arrays are `[variant, row]`."""

    metric: Array
    kl: Array
    top: Array
    """The likeliest next token's id."""
    top1: Array
    prefers: Array
    """Whether the answer is likelier than the wrong one. The same as `top1` where rows have no wrong answer."""
    choices: list[list[Tokens]]
    """The likeliest of the row's answers and wrong answers. Empty where rows have no wrong answer."""


def behavior(bench: Bench, side: Prompts, variants: Sequence[Variant] = ((),), label: str = "baseline") -> Behavior:
    compares = all(row.wrongs for row in bench.rows)
    names: list[MetricName] = [bench.metric_name, "kl", "accuracy", "logit_diff" if compares else "accuracy"]
    metrics = [bench.metric(side, name) for name in names]
    reads = [Top(side.first, side.ends), *(metric.read for metric in metrics)]
    top, *results = bench.run(Plan(side.sequences, reads, variants), label)
    value, kl, top1, margin = (metric.values(result) for metric, result in zip(metrics, results, strict=True))
    choices = []
    if compares:
        members = [row.answers + row.wrongs for row in bench.rows]
        bounds = np.cumsum([len(own) for own in members])[:-1]
        for scores in metrics[-1].members(results[-1]):
            choices.append(
                [own[int(part.argmax())] for own, part in zip(members, np.split(scores, bounds), strict=True)]
            )
    return Behavior(value, kl, top["token"][..., 0], top1 > 0, margin > 0, choices)
