"""The `cue_features` primitive: fits the features with which a program selects the cue and maps it to an answer."""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, zip_longest

import numpy as np
from pydantic import Field
from scipy.special import softmax

from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.site_names import ARTIFACT_NAME
from glassbox.core.tokenizer import joined
from glassbox.execution.artifact_files import as_tensor_file, digest_of_tensors, direction_path
from glassbox.execution.artifacts import Artifact
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Primitive, Result
from glassbox.experiments.primitives.information_flow import CueParams, cues_of
from glassbox.flow.answers import MAX_CLASSES, answer_classes, separate_answers
from glassbox.flow.observations import Observations, observe
from glassbox.flow.surrogate import Design, Fitter, Input, Linear, Surrogate
from glassbox.flow.wordings import wordings
from glassbox.methods.activations import normalized, tokens_alone
from glassbox.records.flow import AnswerClass, SavedReadout

_ROWS = 256
_MIN_PAIRS = 8
_SHOWN = 6
_IGNORED = 0.1
"""A token is passed over if it has less than this share of the highest weight in its prompt."""
_SCORE_DEPTH, _VALUE_DEPTH, _TOKEN_DEPTH = 1 / 2, 1 / 3, 1 / 6
"""The residual stream is read at these shares of the model's depth. Later layers already hold the answer."""


class CueFeatureParams(CueParams):
    name: str = Field(pattern=f"^{ARTIFACT_NAME}$", description="The readouts are saved as NAME.score and NAME.CLASS.")
    pairs: int = Field(96, ge=_MIN_PAIRS, description="How many rows get a cue, and some 80 variations.")
    score_only: bool = Field(False, description="Fit no classes, as when each cue has its own answer.")


def cue_features(context: ExperimentContext, rows: Rows, params: CueFeatureParams) -> Result:
    """Fits linear readouts with which a program can select the cue and map it to a class of answers.

    They are fitted to the model's outputs and measured cues, on the rows and on many rewordings. Add recency times the
    position to the score, and take the position with the highest or, if averages is true, the softmax-weighted mean
    over all. The class with the highest value wins; of two classes, only the first has a value, and wins above 0. A
    readout that is in_context is a feature, and any other a lookup. promote("NAME", CLASS) is a class's direction among
    the unembeddings. The effects are the accuracies on each kind of prompt, made from held-out working rows.
    """
    context.artifacts.require_new(params.name)
    rows = rows.with_metric("logprob").scorable()
    if not params.rows:
        rows = rows.with_examples(rows.examples[:_ROWS])
    classes = separate_answers(rows.examples) if params.score_only else answer_classes(context, rows.examples)
    if not classes:
        raise GlassboxError(
            "bad_dataset",
            f"The answers do not fall into 2 to {MAX_CLASSES} classes. If each cue has its own answer, set "
            "score_only, and use table.",
        )
    cues = cues_of(context, rows.with_examples(rows.examples[: params.pairs]), params)
    if len(cues.pairs) < _MIN_PAIRS:
        raise GlassboxError("bad_dataset", f"Only {len(cues.pairs)} rows have a cue, and {_MIN_PAIRS} must. Add rows.")

    is_spread = bool(cues.tried) and 2 * sum(len(pair.cue) > 1 for pair in cues.pairs) > len(cues.pairs)
    designs, final = _designs(context.architecture, params.score_only, is_spread), context.architecture.final
    inputs = {each for design in designs for each in (design.score, *design.values) if each}
    in_context, alone = (
        [each.point for each in sorted(inputs) if each.in_context == wanted] for wanted in (True, False)
    )
    observed = observe(context, wordings(context, rows, cues, random.Random(0)), classes, [*in_context, final])
    of_tokens = tokens_alone(context, alone, context.tokenizer.bos or 0, np.unique(observed.tokens).tolist())
    fitter = Fitter(observed, {point: normalized(values) for point, values in of_tokens.items()}, inputs)
    surrogate, validation = fitter.best(designs)

    piece = context.tokenizer.piece
    words = [list(map(piece, classes.members(number))) for number in range(classes.count) if surrogate.values]
    names = _names([of_class[0] for of_class in words])
    readouts, tensors = _readouts(surrogate, names)
    read, passed_over = _examples(observed, rows, *fitter.readings(surrogate), piece)
    if (default := fitter.default_class(surrogate)) is not None:
        read[default] = []
    described = [
        AnswerClass(name=name, words=of_class[:_SHOWN], size=len(of_class), cues=read[number])
        for number, (name, of_class) in enumerate(zip(names, words, strict=True))
    ]
    tensors |= {each.key: vector for each, vector in zip(described, _promoted(observed, final), strict=False)}
    data = as_tensor_file(tensors, context.backend.stamp.fingerprint)
    summary = {
        "classes": described,
        "readouts": readouts,
        "default": None if default is None else names[default],
        "recency": surrogate.recency,
        "averages": surrogate.averages,
        "reads": [word for turn in zip_longest(*read) for word in turn if word][:_SHOWN],
        "passes_over": passed_over,
        "accuracy": validation.mean,
        "finds_cue": validation.finds_cue,
        "prompts": len(observed.wordings),
    }
    effects = {kind: Estimate(accuracy, None) for kind, accuracy in validation.accuracy.items()}
    return Result(
        rows,
        summary,
        charts.bars("Agreement with the model", "held-out accuracy", effects),
        effects,
        details={"digest": digest_of_tensors(data)},
        notes=["The design was chosen on the prompts that measure it, so its accuracy is a little high."],
        files={direction_path(params.name): data},
        spent=sorted({rows.dataset.key(each.prompt) for each in observed.wordings} - rows.dataset.keys(rows)),
    )


def _designs(architecture: Architecture, score_only: bool, is_spread: bool) -> list[Design]:
    """List the designs from the simplest. One that reads a token alone says all that the token contributes."""
    token, value, score = (
        HookPoint("resid", min(architecture.n_layers - 1, max(1, round(depth * architecture.n_layers))))
        for depth in (_TOKEN_DEPTH, _VALUE_DEPTH, _SCORE_DEPTH)
    )
    of_token = Input(token, in_context=False)
    if score_only:
        return [Design(None, ()), Design(of_token, ()), Design(Input(score, in_context=True), ())]
    selecting = [Design(of_token, (of_token,)), Design(Input(score, in_context=True), (of_token,))]
    if is_spread:
        # A value in context would already hold the other tokens' evidence. Or they only agree, as in "these dogs are".
        return [*(design._replace(is_spread=True) for design in selecting), *selecting]
    with_context = (of_token, Input(value, in_context=True))
    last = [Design(None, (of_token,)), Design(None, with_context)]
    return [*last, *selecting, Design(Input(score, in_context=True), with_context)]


def _names(words: Sequence[str]) -> list[str]:
    """Name each class after its commonest word, or after the first character of that."""
    names: list[str] = []
    for word in words:
        spelled = (
            word.strip() if word.strip().isalnum() else unicodedata.name((word.strip() or word)[0], "newline").lower()
        )
        name = re.sub(r"\W+", "_", spelled)
        names.append(f"{name}_{len(names) + 1}" if name in (*names, "score") else name)
    return names


def _readouts(surrogate: Surrogate, names: Sequence[str]) -> tuple[list[SavedReadout], dict[str, Array]]:
    linears: list[tuple[str, Input, Linear]] = []
    if surrogate.design.score and surrogate.score:
        linears.append(("score", surrogate.design.score, surrogate.score))
    columns = np.array([[1, -1]]) if len(names) == 2 else np.eye(len(names))
    for source, (weights, bias) in zip(surrogate.design.values, surrogate.values, strict=True):
        linears += [
            (name, source, Linear(weights @ each, bias @ each)) for name, each in zip(names, columns, strict=False)
        ]
    readouts, tensors = [], {}
    for name, source, (weights, bias) in linears:
        readouts.append(
            SavedReadout(name=name, layer=source.point.layer, in_context=source.in_context, bias=bias.item())
        )
        tensors[readouts[-1].key] = weights.ravel()
    return readouts, tensors


def _promoted(observed: Observations, final: HookPoint) -> Array:
    """Return how each class's mean final activation on the rows differs from the mean of all classes."""
    is_row = np.array([each.kind == "rows" for each in observed.wordings])
    activations = observed.activations[final][observed.nodes[observed.distances == 0][is_row]]
    shares = softmax(observed.logits[is_row], axis=1)
    means: Array = (shares / shares.sum(0)).T @ activations
    return means - means.mean(0)


def _examples(
    observed: Observations, rows: Rows, attention: Array, values: Array, piece: Callable[[int], str]
) -> tuple[list[list[str]], list[str]]:
    """Return the rows' words that give each class most of its evidence, and the words that are passed over most."""
    read: list[Counter[str]] = [Counter() for _ in values.T]
    passed: Counter[str] = Counter()
    prompts = {row.prompt for row in rows}
    leads = np.ptp(np.sort(values)[:, -2:], axis=1) if len(read) > 1 else np.ones(len(values))
    for wording, start in zip(observed.wordings, observed.starts.tolist(), strict=True):
        if wording.prompt not in prompts:
            continue
        span = slice(start, start + len(wording.prompt))
        pieces = list(map(piece, wording.prompt))
        for word, weight, lead, value in zip(_words(pieces), attention[span], leads[span], values[span], strict=True):
            if weight >= _IGNORED * attention[span].max():
                read[value.argmax()][word] += weight * lead
            else:
                passed[word] += 1
    never_read = (word for word, _ in passed.most_common() if not any(word in each for each in read))
    return [[word for word, _ in each.most_common(_SHOWN)] for each in read], list(islice(never_read, _SHOWN))


def _words(pieces: Sequence[str]) -> list[str]:
    """Return the whole word that each token is a part of."""
    words: list[list[str]] = []
    for piece in pieces:
        if words and piece[:1].isalpha() and words[-1][-1][-1:].isalpha():
            words[-1].append(piece)
        else:
            words.append([piece])
    return [joined(word).strip() or joined(word) for word in words for _ in word]


PRIMITIVE = Primitive(
    cue_features,
    CueFeatureParams,
    needs=("activations",),
    example={"name": "cue", "places": 4},
    saves=lambda params: Artifact("readouts", params["name"]),
    spends_prompts=True,
    on_other_model=lambda params: params | {"name": "compared"},
)
