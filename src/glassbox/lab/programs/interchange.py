"""Interchange interventions (Geiger et al. 2021): does a set of sites carry a step of the program?

1. For each base row, find source prompts on which the step's value would change the program's output, and would not.
   Most are other rows, which differ from the base in everything at once, so that rival programs come apart.
2. Give the program's step its value on the source, and the model's sites their activations on the source.
3. The pair agrees if the model prefers the program's new output to its rivals: the base's output, the source's,
   and the row's answer and wrong answer.
4. Do the same at matched other sites. If they serve as well, the test says nothing about these.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassbox.core import stats
from glassbox.core.plan import Array, Donors, Plan, Scores, Top
from glassbox.core.sites import Site
from glassbox.core.stats import Estimate
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.rows import Example
from glassbox.lab.bench import Bench
from glassbox.lab.controls import matched_sets
from glassbox.lab.edits import Editor
from glassbox.lab.programs.sandbox import Failure, Input, Output, Sandbox
from glassbox.lab.prompts import Prompts

FEWEST_PAIRS = 16
"""Of each kind. Fewer cannot confirm anything."""

_TRIES = 12
_TWIN_EVERY = 4
_TWIN_AGREEMENT = 0.8
_CONTROLS = 3
_MANY_OUTPUTS = 8
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Interchange:
    """The share of pairs on which the model follows the program."""

    changed: Estimate | None = None
    unchanged: Estimate | None = None
    control: Estimate | None = None
    """At matched other sites, on the pairs that should change."""
    pairs: tuple[int, int] = (0, 0)
    untestable: str | None = None
    """Why the step cannot be put to the test."""
    fixes_output: bool = False
    """Whether the output follows from the step alone, as a verb's form does from its subject's number."""


@dataclass(frozen=True)
class _Source:
    example: Example
    value: Any
    output: Output


@dataclass(frozen=True)
class _Pair:
    base: _Source
    source: _Source
    expected: Output
    changes: bool


def program_input(example: Example, tokenizer: Tokenizer) -> Input:
    return Input([tokenizer.piece(token) for token in example.prompt], example.text)


def interchange(bench: Bench, sandbox: Sandbox, step: str, sites: Sequence[Site], seed: str) -> Interchange:
    generator = random.Random(seed)
    rows = [row for row in bench.rows if all(s.position is None or row.index(s.position) is not None for s in sites)]
    bases = _evaluated(bench, sandbox, step, rows)
    if not bases:
        return Interchange(untestable="the step fails on every row, or no row has its sites' positions")
    pairs = _pairs(bench, sandbox, step, sites, bases, generator)
    changes = np.array([pair.changes for pair in pairs], bool)
    counts = int(changes.sum()), int((~changes).sum())
    if not counts[0]:
        return Interchange(
            untestable="no other row's value of the step changes the output: predict does not use it, or rows share it"
        )
    fixes_output = bool(np.mean([pair.expected == pair.source.output for pair in pairs]) >= _NEARLY_ALL)
    if _is_the_output(bases, fixes_output):
        return Interchange(untestable="the step's value is simply the output")

    (agrees,) = _agreement(bench, pairs, [sites])
    others = matched_sets(bench, sites, _CONTROLS, generator, apart=True)
    control = _agreement(bench, [pair for pair in pairs if pair.changes], others) if others else None
    return Interchange(
        changed=stats.proportion(agrees[changes]),
        unchanged=stats.proportion(agrees[~changes]) if counts[1] else None,
        control=None if control is None else stats.proportion(control.mean(0)),
        pairs=counts,
        fixes_output=fixes_output,
    )


def _evaluated(bench: Bench, sandbox: Sandbox, step: str, examples: Sequence[Example]) -> list[_Source]:
    sources = []
    for example in examples:
        given = program_input(example, bench.backend.tokenizer)
        value, output = sandbox.step(step, given), sandbox.predict(given)
        if not isinstance(value, Failure) and not isinstance(output, Failure):
            sources.append(_Source(example, value, output))
    return sources


def _twins(bench: Bench, sandbox: Sandbox, step: str, bases: Sequence[_Source]) -> dict[int, list[_Source]]:
    """Corrupt prompts as sources, from the corruptions on which the program still describes the model."""
    tokenizer, twins = bench.backend.tokenizer, defaultdict(list)
    for name in bench.dataset.corruptions:
        examples = [
            base.example.model_copy(update={"prompt": ids, "text": tokenizer.decode(bench.dataset.key(ids))})
            for base in bases
            if len(ids := base.example.corrupt.get(name, ())) == len(base.example.prompt)
        ]
        if found := _evaluated(bench, sandbox, step, examples):
            tops = bench.top_tokens(Prompts([twin.example for twin in found], tails=False))[0].tolist()
            hits = sum(tokenizer.piece(top) in _members(twin.output) for top, twin in zip(tops, found, strict=True))
            for twin in found if hits >= _TWIN_AGREEMENT * len(examples) else ():
                twins[twin.example.row].append(twin)
    return twins


def _pairs(
    bench: Bench, sandbox: Sandbox, step: str, sites: Sequence[Site], bases: Sequence[_Source], generator: random.Random
) -> list[_Pair]:
    tokenizer, twins = bench.backend.tokenizer, _twins(bench, sandbox, step, bases)
    tops = bench.top_tokens(Prompts([base.example for base in bases], tails=False))[0].tolist()
    any_length = all(site.position is not None for site in sites)
    pairs: list[_Pair] = []
    for number, (base, top) in enumerate(zip(bases, tops, strict=True)):
        others = [other for other in bases if other.example.prompt != base.example.prompt]
        as_long = [other for other in others if len(other.example.prompt) == len(base.example.prompt)]
        alike = [other for other in as_long if other.example.template == base.example.template]
        pool = alike or as_long or others * any_length
        drawn, own = generator.sample(pool, min(len(pool), _TRIES)), twins[base.example.row]
        drawn += [other for other in pool if other.value == base.value][:1]  # Rare, if the step has many values.
        given = program_input(base.example, tokenizer)
        found: dict[bool, _Pair] = {}
        further = generator.sample(as_long, min(len(as_long), _TRIES)) if alike else []  # A template may fix the step.
        for source in (own + drawn if number % _TWIN_EVERY == 0 else drawn + own) + further:
            expected = sandbox.predict(given, step, source.value)
            if isinstance(expected, Failure) or not expected:
                continue
            # A set has changed only if it no longer holds what the model said.
            changes = expected != base.output and (isinstance(expected, str) or tokenizer.piece(top) not in expected)
            found.setdefault(changes, _Pair(base, source, expected, changes))
            if len(found) == 2:
                break
        pairs += found.values()
    return pairs


def _is_the_output(bases: Sequence[_Source], fixes_output: bool) -> bool:
    """Spelled like the output, or in step with it over more values than a feature of the prompt would have."""

    def bare(value: Any) -> str:
        return "".join(filter(str.isalnum, str(value))).lower()

    if np.mean([bare(base.value) == bare(base.output) for base in bases]) >= _NEARLY_ALL:
        return True
    return fixes_output and len({base.output for base in bases}) >= _MANY_OUTPUTS


def _members(output: Output) -> tuple[str, ...]:
    return (output,) if isinstance(output, str) else output


def _agreement(bench: Bench, pairs: Sequence[_Pair], site_sets: Sequence[Sequence[Site]]) -> Array:
    """`[set of sites, pair]`: whether the model follows the program."""
    tokenizer = bench.backend.tokenizer
    side = Prompts([pair.base.example for pair in pairs], tails=False)
    aligned = np.full((len(pairs), max(map(len, side.sequences))), -1)
    for row, pair in enumerate(pairs):
        base, source = pair.base.example, pair.source.example
        if len(base.prompt) == len(source.prompt):
            aligned[row, : len(base.prompt)] = range(len(base.prompt))
        for position in {site.position for site in site_sets[0] if site.position is not None}:
            aligned[row, base.index(position)] = source.index(position)
    donors = Donors([(pair.source.example.prompt,) for pair in pairs], range(len(pairs)), aligned)

    contests = [_contest(pair, tokenizer) for pair in pairs]
    rows = np.repeat(np.arange(len(pairs)), [max(1, len(tokens)) for tokens in contests])
    scores = Scores(rows, side.ends[rows], np.concatenate([tokens or (0,) for tokens in contests]), normalized=False)
    variants = [Editor(bench, side, donors).of(sites) for sites in site_sets]
    logits, top = bench.run(Plan(side.sequences, [scores, Top(side.first, side.ends)], variants), "interchange")
    agrees = np.zeros((len(site_sets), len(pairs)), bool)
    for row, (pair, tokens) in enumerate(zip(pairs, contests, strict=True)):
        if len(tokens) > 1:
            agrees[:, row] = logits[:, rows == row][:, 0] > logits[:, rows == row][:, 1:].max(1)
        else:
            agrees[:, row] = [tokenizer.piece(t) in _members(pair.expected) for t in top["token"][:, row, 0].tolist()]
    return agrees


def _contest(pair: _Pair, tokenizer: Tokenizer) -> Tokens:
    """The expected token and then its rivals. Without rivals, or for a set, the model's top token decides."""
    example = pair.base.example

    def token(text: Output) -> int | None:
        if not isinstance(text, str) or not (tokenizer.has_text or text.isdigit()):
            return None
        options = (*tokenizer.encode(text)[-1:], *tokenizer.encode(text.lstrip(" "))[-1:])
        return next((option for option in options if tokenizer.piece(option) == text), None)

    if (expected := token(pair.expected)) is None:
        return ()
    rivals = [token(pair.base.output), token(pair.source.output), *(ids[0] for ids in example.wrongs)]
    rivals += [ids[0] for ids in example.answers if pair.changes]
    return tuple(dict.fromkeys([expected, *(rival for rival in rivals if rival is not None)]))
