"""Measures what the model does, row by row. A mean metric can hide that it mostly gets the answer wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

from glassbox.core.plan import Array, Plan, Top, Variant
from glassbox.core.tokenizer import Tokens
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.methods.choices import member_scores
from glassbox.experiments.running.context import ExperimentContext
from glassbox.experiments.running.metrics import Metric


@dataclass(frozen=True)
class Behavior:
    """This is what the model does under some variants. Each array is `[variant, row]`."""

    metric: Array
    kl: Array
    top: Array
    """This is the likeliest next token's id."""
    top1: Array
    """This says whether greedy decoding writes an answer."""
    prefers: Array
    """This says whether the answer is likelier than the wrong one. Without wrong answers, it is the same as `top1`."""
    choices: list[list[Tokens]]
    """This is the likeliest of the row's answers and wrong answers. Without wrong answers, it is empty."""


def measure_behavior(
    context: ExperimentContext, prompts: Prompts, variants: Sequence[Variant] = ((),), label: str = "baseline"
) -> Behavior:
    has_wrong_answers = all(row.wrongs for row in prompts.rows)
    metric = Metric(prompts.rows.metric, prompts)
    kl = Metric("kl", prompts)
    accuracy = Metric("accuracy", prompts)
    margin = Metric("logit_diff", prompts) if has_wrong_answers else accuracy
    reads = [Top(prompts.first, prompts.ends), metric.read, kl.read, accuracy.read, margin.read]
    top, of_metric, of_kl, of_accuracy, of_margin = context.run(Plan(prompts.sequences, reads, variants), label)
    return Behavior(
        metric=metric.values(of_metric),
        kl=kl.values(of_kl),
        top=top["token"][..., 0],
        top1=accuracy.values(of_accuracy) > 0,
        prefers=margin.values(of_margin) > 0,
        choices=_choices(prompts, margin, of_margin) if has_wrong_answers else [],
    )


def _choices(prompts: Prompts, margin: Metric, result: Array) -> list[list[Tokens]]:
    by_row = zip(prompts.rows, member_scores(prompts, margin, result), strict=True)
    chosen = [[(row.answers + row.wrongs)[best] for best in scores.argmax(1).tolist()] for row, scores in by_row]
    return [list(of_variant) for of_variant in zip(*chosen, strict=True)]
