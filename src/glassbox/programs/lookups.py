"""Implements `lookup("NAME", token)`, with which a program reads a property of one token from the model.

A lookup covers words that no row had, and cannot see the rest of the prompt. There are three kinds:

- An *activation* lookup runs the token after one fixed opening token, and reads a saved subspace. It returns the class
  with the nearest mean or, for a real-valued step or a plain direction, a number.
- A *readout* lookup reads the same activation with a linear map that `cue_features` fitted.
- A *table* lookup puts the token in the blank of a fixed prompt that `table` saved, and returns the model's next token.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Protocol

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array
from glassbox.core.site_names import parse_sites
from glassbox.core.sites import component
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.methods.activations import normalized, tokens_alone
from glassbox.methods.model_output import likeliest_tokens
from glassbox.programs.features import direction_named
from glassbox.programs.values import are_real_numbers, step_value
from glassbox.records.primitives import Frame, SavedLookup, SavedTable


class Lookup(Protocol):
    def prepare(self, tokens: Iterable[int]) -> None:
        """Register the tokens of some prompts, before a program runs on them."""

    def read(self, pieces: Sequence[str]) -> bool:
        """Read the entries that a program asked for, and return whether any is new."""

    def entries(self, prompt: Tokens, is_forced: bool) -> dict[str, Any]:
        """Return what a program may look up on this prompt. A forced step may hold another prompt's token."""


def lookup_named(context: ExperimentContext, name: str) -> Lookup:
    opening = context.tokenizer.bos or 0
    if readout := context.artifacts.readout(name, in_context=False):
        return ActivationLookup(context, readout.point, opening, lambda values: readout.of(normalized(values)).tolist())
    saved = context.artifacts.lookup(name)
    if isinstance(saved, SavedTable):
        return TableLookup(context, saved)
    if saved:
        (site,) = parse_sites(saved.site, context.architecture)
        vectors = context.artifacts.vectors(name, site.point)
        return ActivationLookup(context, site.point, saved.opening, lambda values: _fitted(saved, values @ vectors.T))
    site, vector = direction_named(context, name)
    return ActivationLookup(context, site.point, opening, lambda values: (values @ vector).tolist())


def _fitted(saved: SavedLookup, coordinates: Array) -> list[Any]:
    if line := saved.line:
        return list((coordinates @ line[:-1] + line[-1]).tolist())
    return [saved.values[index] for index in _nearest(coordinates, np.array(saved.means))]


class ActivationLookup:
    """Reading a value costs only two tokens, so every token of the prompts is read in advance."""

    def __init__(
        self, context: ExperimentContext, point: HookPoint, opening: int, values_of: Callable[[Array], list[Any]]
    ) -> None:
        self._context = context
        self._point = point
        self._opening = opening
        self._values_of = values_of
        self._entries: dict[int, tuple[str, Any]] = {}
        self._asked: dict[str, Any] = {}

    def prepare(self, tokens: Iterable[int]) -> None:
        new = sorted(set(tokens) - self._entries.keys())
        if not new:
            return
        values = self._values_of(tokens_alone(self._context, [self._point], self._opening, new)[self._point])
        for token, value in zip(new, values, strict=True):
            self._entries[token] = self._context.tokenizer.piece(token), value

    def read(self, pieces: Sequence[str]) -> bool:
        wanted = set(pieces) - self._asked.keys()
        new = {piece: value for piece, value in self._entries.values() if piece in wanted} if wanted else {}
        self._asked |= new
        return bool(new)

    def entries(self, prompt: Tokens, is_forced: bool) -> dict[str, Any]:
        return (self._asked if is_forced else {}) | dict(self._entries[token] for token in prompt)


class TableLookup:
    """Reading an entry costs a whole prompt, so it is read only when a program asks for it."""

    def __init__(self, context: ExperimentContext, saved: SavedTable) -> None:
        self._context = context
        self._saved = saved
        self._pieces: dict[int, str] = {}
        self._values: dict[int, Any] = {}

    def prepare(self, tokens: Iterable[int]) -> None:
        self._pieces |= {token: self._context.tokenizer.piece(token) for token in set(tokens) - self._pieces.keys()}

    def read(self, pieces: Sequence[str]) -> bool:
        new = sorted(token for token, piece in self._pieces.items() if piece in pieces and token not in self._values)
        self._values.update(zip(new, read_table(self._context, self._saved, new), strict=True))
        return bool(new)

    def entries(self, prompt: Tokens, is_forced: bool) -> dict[str, Any]:
        """Return the entries, except that of a new token on the very prompt that produced it, where it could not be
        wrong.
        """
        frames = [frame for frame in self._saved.frames if len(frame.prompt) == len(prompt)]
        own = {prompt[frame.blank] for frame in frames if filled(frame, prompt[frame.blank]) == prompt}
        hidden = own.difference(self._saved.tokens)
        return {self._pieces[token]: value for token, value in self._values.items() if token not in hidden}


def fitted_lookup(
    context: ExperimentContext, opening: int, tokens_of: Mapping[Any, set[int]], bases: Mapping[HookPoint, Array]
) -> SavedLookup:
    """Fit a lookup in the subspace where it makes the smallest error, preferring the earliest."""
    tokens = [token for members in tokens_of.values() for token in sorted(members)]
    classes = np.repeat(np.arange(len(tokens_of)), list(map(len, tokens_of.values())))
    fits = []
    for point, activations in tokens_alone(context, list(bases), opening, tokens).items():
        coordinates, site = activations @ bases[point].T, component(point).name
        if are_real_numbers(list(map(step_value, tokens_of))):
            inputs, numbers = np.column_stack([coordinates, np.ones(len(tokens))]), np.array([*tokens_of])[classes]
            line = np.linalg.lstsq(inputs, numbers)[0]
            lookup = SavedLookup(site=site, opening=opening, values=[], means=[], line=line.tolist())
            fits.append((float(np.square(inputs @ line - numbers).sum()), lookup))
        else:
            means = np.array([coordinates[classes == number].mean(0) for number in range(len(tokens_of))])
            misread = list(map(context.tokenizer.piece, compress(tokens, _nearest(coordinates, means) != classes)))
            lookup = SavedLookup(site=site, opening=opening, values=[*tokens_of], means=means.tolist(), misread=misread)
            fits.append((len(misread), lookup))
    return min(fits, key=lambda fit: fit[0])[1]


def _nearest(coordinates: Array, means: Array) -> Array:
    return np.linalg.norm(coordinates[:, None] - means, axis=-1).argmin(1)


def filled(frame: Frame, token: int) -> Tokens:
    return (*frame.prompt[: frame.blank], token, *frame.prompt[frame.blank + 1 :])


def read_table(context: ExperimentContext, table: SavedTable, tokens: Sequence[int]) -> list[str | dict[str, str]]:
    """Return each token's entry: what the model says in the one frame, or in each frame by its key."""
    prompts = [filled(frame, token) for token in tokens for frame in table.frames]
    said = np.array([next(iter(top)) for top in likeliest_tokens(context, prompts, among=table.among)], int)
    keys = [frame.key for frame in table.frames if frame.key is not None]
    by_token = [
        list(map(context.tokenizer.piece, of_token)) for of_token in said.reshape(-1, len(table.frames)).tolist()
    ]
    return [dict(zip(keys, outputs, strict=True)) if keys else outputs[0] for outputs in by_token]
