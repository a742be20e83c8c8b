"""Causal tracing: corrupts a subject with noise, and restores one activation at a time."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING, HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention, Variant
from glassbox.core.sites import component
from glassbox.core.tokenizer import Tokens, shared_prefix
from glassbox.data import positions
from glassbox.data.rows import Example
from glassbox.edits.token_edits import TokenEditor
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.sweeps import require_sweep_size
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result

Traced = Literal["resid", "attn", "mlp"]

_TITLES = {"resid": "The residual stream", "attn": "Attention", "mlp": "MLPs"}
_SAMPLED_TOKENS = 256
_PARTS = ("subject_first", "subject_middle", "subject_last", "next", "further", "end")
_MAX_NUMBERS = 2**28


class TracingParams(Params):
    subject: str | tuple[int, int] | None = Field(
        None,
        description="A position's name, a text in the prompts, or the first and last index. By default the position "
        "called subject, and else the tokens in which the corrupt prompt differs.",
    )
    kinds: list[Traced] = Field(["resid", "mlp", "attn"], min_length=1, description="Of resid, mlp and attn.")
    window: int | None = Field(
        None, ge=1, description="How many MLPs or attention layers are restored at once. By default a fifth of them."
    )
    noise: float = Field(3, gt=0, description="Its standard deviation, as a multiple of the token embeddings'.")
    samples: int = Field(10, ge=1, le=100, description="How many draws of the noise each row gets.")
    seed: int = Field(0, ge=0, description="Of the noise.")


def causal_tracing(context: ExperimentContext, rows: Rows, params: TracingParams) -> Result:
    """Adds Gaussian noise to the subject's embeddings, and restores one token's clean activation at a time (Meng et
    al. 2022, ROME). It needs no corrupt prompt. The effect is p(answer) restored - p(answer) noised. mlp5@3 means the
    window of MLPs around layer 5, at token 3. Several rows are lined up by the parts subject_first, subject_middle,
    subject_last, next, further and end, and a row's effect in a part is the mean over its tokens."""
    if params.metric not in (None, "logprob"):
        raise GlassboxError("bad_argument", "Causal tracing measures the answer's probability. Leave out metric.")
    if isinstance(params.subject, tuple) and 0 <= params.subject[1] < params.subject[0]:
        raise GlassboxError("bad_argument", "The subject's last index is before its first. Give the first first.")
    rows = rows.with_metric("logprob").scorable()
    subject_of = {row.row: _subject(context, rows, row, params.subject) for row in (*rows, *rows.spare)}
    rows = rows.where(
        lambda row: subject_of[row.row],
        "the subject was not found",
        "Give subject: a text in the prompts, a named position, or its first and last index.",
    )
    window = params.window or max(1, round(context.architecture.n_layers / 5))
    windows = {point: _window(context, point, window) for point in context.architecture.points(*params.kinds)}
    if not windows:
        raise GlassboxError("bad_site", f"This model has no {' or '.join(params.kinds)} to restore. Use resid.")
    require_sweep_size(len(windows) * params.samples * max(len(row.prompt) for row in rows), rows)

    spread = params.noise * _embedding_spread(context)
    generator = np.random.default_rng(params.seed)
    is_alone = len(rows) == 1 and params.by is None
    noised = []
    gains: dict[tuple[HookPoint, str], list[float | None]] = {}
    for number, row in enumerate(rows):
        subject = subject_of[row.row]
        noise = spread * generator.standard_normal((params.samples, len(subject), context.architecture.d_model))
        label = f"tracing row {number + 1} of {len(rows)}"
        base, restored = _trace(context, rows.with_examples([row] * params.samples), subject, noise, windows, label)
        noised.append(base)
        for part, indices in _parts(row, subject, is_alone).items():
            for point, by_token in zip(windows, restored, strict=True):
                gain = float(by_token[[index - subject.start for index in indices]].mean()) - base
                gains.setdefault((point, part), [None] * len(rows))[number] = gain

    order = sorted(gains, key=lambda key: (_PARTS.index(key[1]) if not is_alone else 0, key[0].order))
    names = {key: f"{component(key[0]).name}@{key[1]}" for key in order}
    effects = {names[key]: stats.mean([gain for gain in gains[key] if gain is not None]) for key in order}
    clean = np.exp(context.measure(Prompts.clean(rows))[0])
    panels = [
        charts.heatmap(
            _TITLES[kind] if kind == "resid" else f"{_TITLES[kind]}, {window} at a time",
            "position",
            "layer",
            "probability restored",
            {
                (str(point.layer), part): effects[names[point, part]].value
                for point, part in order
                if point.kind == kind
            },
        )
        for kind in dict.fromkeys(params.kinds)
        if context.architecture.points(kind)
    ]
    subjects = [context.tokenizer.decode([row.prompt[index] for index in subject_of[row.row]]) for row in rows]
    is_hurt = np.mean(noised) <= clean.mean() / 2
    return Result(
        rows,
        summary={
            "clean": stats.mean(clean),
            "noised": stats.mean(noised),
            "subject": subjects[0],
            "noise": spread,
            "window": window,
        },
        chart=charts.panels("Causal tracing", *panels),
        effects=effects,
        per_row={"clean": clean, "noised": noised, "subject": subjects},
        notes=[] if is_hurt else ["The noise leaves over half of the answer's probability, so little can be restored."],
    )


def _trace(
    context: ExperimentContext,
    copies: Rows,
    subject: range,
    noise: Array,
    windows: dict[HookPoint, list[HookPoint]],
    label: str,
) -> tuple[float, Array]:
    """Return one row's mean probability under noise, and with each window restored: `[window, token]`.

    The tokens start with the subject's first, since the noise reaches none before it.
    """
    prompts = Prompts.clean(copies)
    shape = len(prompts.sequences), prompts.longest, context.architecture.d_model
    if np.prod(shape) > _MAX_NUMBERS:
        raise GlassboxError("bad_argument", "The noise would take over 1 GB. Lower samples, or use shorter prompts.")
    added, where = np.zeros(shape, np.float32), np.zeros(shape[:2], bool)
    added[:, subject], where[:, subject] = noise[prompts.row_of], True
    held = (Intervention(EMBEDDING, added, where=where, operation="add"),)

    clean = prompts.sources_from(prompts)
    tokens = range(subject.start, len(copies[0].prompt))
    variants: list[Variant] = [
        tuple(Intervention(point, clean, where=prompts.mask(token)) for point in points)
        for points in windows.values()
        for token in tokens
    ]
    base, *restored = np.exp(context.measure(prompts, [(), *variants], held, label)).mean(1)
    return float(base), np.reshape(restored, (len(windows), len(tokens)))


def _window(context: ExperimentContext, centre: HookPoint, size: int) -> list[HookPoint]:
    """List the layers that are restored together. They are centred as in ROME, and cut off at the model's ends."""
    if centre.kind == "resid":
        return [centre]
    first = centre.layer - size // 2
    return [point for point in context.architecture.points(centre.kind) if first <= point.layer < first + size]


def _embedding_spread(context: ExperimentContext) -> float:
    """Return the standard deviation of some tokens' embeddings. All stand first, so position adds none to it."""
    size = context.architecture.d_vocab
    sample: list[Tokens] = [(token,) for token in range(0, size, max(1, size // _SAMPLED_TOKENS))]
    vectors = np.concatenate([of_some[EMBEDDING] for _, of_some in context.activations(sample, [EMBEDDING])])
    return float(np.sqrt(vectors.var(0, dtype=np.float64).mean()))


def _parts(row: Example, subject: range, is_alone: bool) -> dict[str, Sequence[int]]:
    """Divide the tokens from the subject on as ROME's averages do. A row alone keeps each token apart."""
    end = len(row.prompt) - 1
    if is_alone:
        return {str(index) if index < end else "end": [index] for index in range(subject.start, end + 1)}
    after = range(subject.stop, end)
    indices = subject[:1], subject[1:-1], subject[-1:], after[:1], after[1:], [end]
    return {part: of_part for part, of_part in zip(_PARTS, indices, strict=True) if of_part}


def _subject(context: ExperimentContext, rows: Rows, row: Example, given: str | tuple[int, int] | None) -> range:
    """Return the subject's tokens, which are none if the row lacks it."""
    length = len(row.prompt)
    if isinstance(given, tuple):
        is_inside = all(-length <= index < length for index in given)
        return range(given[0] % length, given[1] % length + 1) if is_inside else range(0)
    name = given or "subject"
    if name in row.positions:
        last = row.positions[name]
        marker = rows.dataset.rows[row.row].positions.get(name)
        if rows.dataset.spec.templates:
            varying = {slot.index for slot in TokenEditor(rows, context.tokenizer).every_slot(row)} - set(
                row.positions.values()
            )
            return range(max(index for index in range(last + 1) if index - 1 not in varying), last + 1)
        return _ending_at(context, row.prompt, last, marker) if isinstance(marker, str) else range(last, last + 1)
    if given:
        last = positions.find(context.tokenizer, given, row.prompt)
        return _ending_at(context, row.prompt, last, given) if last >= 0 else range(0)
    if not rows.has_corrupt(row):
        return range(0)
    corrupt = rows.corrupt_prompt(row)
    return range(shared_prefix(row.prompt, corrupt), length - shared_prefix(row.prompt[::-1], corrupt[::-1]))


def _ending_at(context: ExperimentContext, prompt: Tokens, last: int, text: str) -> range:
    """Return the fewest tokens that end at this one and hold the text."""
    holds = (
        first for first in range(last, -1, -1) if text.strip() in context.tokenizer.decode(prompt[first : last + 1])
    )
    return range(next(holds, last), last + 1)


PRIMITIVE = Primitive(
    causal_tracing, TracingParams, needs=("interventions", "activations"), example={"subject": [1, 2], "samples": 2}
)
