"""Runs the model on some wordings, and keeps what a surrogate is fitted to: activations, class logits and cues.

Many prompts share a prefix. Each distinct prefix is a *node*, whose activations are those of its last token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Activations, Array, Plan, Read, Scores
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.flow.answers import AnswerClasses
from glassbox.flow.wordings import DECOYS, Wording
from glassbox.methods.activations import normalized

_VALUES_AT_A_TIME = 2**25
_USUAL_QUANTILE = 0.25
_OFF_TASK_NATS = 3.0
"""A prompt's weight falls by a factor of e for so many nats by which the answers are less likely than on the rows."""
_STILL_READ = 0.5
"""A cue labels a wording if changing it has this share of its median effect on the rows."""


@dataclass(frozen=True)
class Observations:
    """The arrays `nodes`, `distances` and `is_cue` list every position of every prompt, one prompt after another."""

    wordings: Sequence[Wording]
    logits: Array
    """`[prompt, class]`."""
    weights: Array
    """From 0 to 1: how far the model still expects one of the task's answers."""
    nodes: Array
    distances: Array
    """The number of tokens after a position."""
    is_cue: Array
    tokens: Array
    """Each node's last token."""
    activations: Mapping[HookPoint, Array]
    """`[node, d_model]`, normalized."""

    @property
    def starts(self) -> Array:
        return np.cumsum([0, *(len(each.prompt) for each in self.wordings)])[:-1]

    @property
    def prompt_of(self) -> Array:
        return np.repeat(np.arange(len(self.wordings)), [len(each.prompt) for each in self.wordings])


def observe(
    context: ExperimentContext, wordings: Sequence[Wording], classes: AnswerClasses, points: Sequence[HookPoint]
) -> Observations:
    mirrored = [
        Wording(each.counterfactual, each.row, each.kind, each.prompt) for each in wordings if each.counterfactual
    ]
    wordings = list({each.prompt: each for each in (*mirrored, *wordings)}.values())
    children: dict[tuple[int, int], int] = {}
    paths = []
    for wording in wordings:
        path = [-1]
        for token in wording.prompt:
            path.append(children.setdefault((path[-1], token), len(children)))
        paths.append(path[1:])
    parents = {parent for parent, _ in children}
    longest = {each.prompt: path for each, path in zip(wordings, paths, strict=True) if path[-1] not in parents}
    ends = [path[-1] for path in paths]
    activations, logprobs = _read(context, longest, len(children), set(ends), classes.words, points)

    logits, on_task = logprobs[ends] @ classes.weights, logsumexp(logprobs[ends], axis=1)
    is_row = np.array([each.kind == "rows" for each in wordings])
    weights = np.exp((on_task - np.quantile(on_task[is_row], _USUAL_QUANTILE)).clip(max=0) / _OFF_TASK_NATS)
    index = {each.prompt: number for number, each in enumerate(wordings)}
    others = [index.get(each.counterfactual, number) for number, each in enumerate(wordings)]
    gaps = np.ptp(logits - logits[others], axis=1)
    is_read = gaps >= _STILL_READ * np.median(gaps[is_row & (gaps > 0)])
    is_cue = [
        is_labelled and len(each.prompt) == len(each.counterfactual) and token != each.counterfactual[at]
        for each, is_labelled in zip(wordings, is_read.tolist(), strict=True)
        for at, token in enumerate(each.prompt)
    ]
    # A decoy that the model follows is just another cue. Only those that it passes over show how it selects.
    wordings = [
        replace(each, kind="rewordings") if each.kind == DECOYS and not is_labelled else each
        for each, is_labelled in zip(wordings, is_read.tolist(), strict=True)
    ]
    return Observations(
        wordings,
        logits,
        weights,
        nodes=np.concatenate(paths),
        distances=np.concatenate([np.arange(len(path))[::-1] for path in paths]),
        is_cue=np.array(is_cue),
        tokens=np.array([token for _, token in children]),
        activations=activations,
    )


def _read(
    context: ExperimentContext,
    paths: Mapping[Tokens, list[int]],
    count: int,
    ends: set[int],
    words: Array,
    points: Sequence[HookPoint],
) -> tuple[dict[HookPoint, Array], Array]:
    """Return every node's activations, and the words' log-probabilities after those that end a prompt."""
    width = context.architecture.d_model
    activations = {point: np.zeros((count, width), np.float16) for point in points}
    logprobs, waiting = np.zeros((count, len(words))), set(ends)
    sequences = sorted(paths, key=len)
    step = max(1, _VALUES_AT_A_TIME // (width * len(points) * len(sequences[-1])))
    for start in range(0, len(sequences), step):
        chunk = sequences[start : start + step]
        first = {node: (row, at) for row, each in enumerate(chunk) for at, node in enumerate(paths[each])}
        scored = sorted(waiting & first.keys())
        waiting -= first.keys()
        of_entry, at_entry = np.repeat([first[node] for node in scored], len(words), axis=0).T
        reads: list[Read] = [Scores(of_entry, at_entry, np.tile(words, len(scored))), *map(Activations, points)]
        label, done = "reading the wordings", start / len(sequences)
        scores, *values = context.run(Plan(chunk, reads, is_temporary=True), label, done, len(chunk) / len(sequences))
        logprobs[scored] = scores.reshape(len(scored), -1)
        rows, positions = np.array(list(first.values())).T
        for point, of_point in zip(points, values, strict=True):
            activations[point][list(first)] = normalized(of_point[0, rows, positions, 0])
    return activations, logprobs
