"""Tests by interchange interventions whether some sites carry a step of the program (Geiger et al. 2021).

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
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Plan, Read, Scores, SourceRuns, Top
from glassbox.core.sites import Site
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.rows import Example
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.controls import matched_sets
from glassbox.experiments.methods.patcher import Patcher
from glassbox.experiments.programs.sandbox import Failure, Output, Sandbox, program_input
from glassbox.experiments.running.context import ExperimentContext

FEWEST_PAIRS = 16
"""Fewer pairs of either kind cannot confirm anything."""

_SOURCES_TRIED = 12
_CORRUPT_FIRST_EVERY = 4
"""One base in this many tries its own corrupt prompts before other rows."""
_CORRUPT_AGREEMENT = 0.8
_CONTROLS = 3
_MANY_OUTPUTS = 8
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class InterchangeAccuracy:
    """These are the shares of pairs on which the model follows the program."""

    changed: Estimate | None = None
    """This is over the pairs whose output should change."""
    unchanged: Estimate | None = None
    control: Estimate | None = None
    """This is `changed` at matched other sites."""
    pairs: tuple[int, int] = (0, 0)
    """These count the pairs that should change, and the others."""
    untestable: str | None = None
    """This says why the step cannot be put to the test."""
    fixes_output: bool = False
    """If so, the output follows from the step alone, as a verb's form does from its subject's number."""


@dataclass(frozen=True)
class _ProgramRun:
    """This is a prompt, with the step's value and the program's output on it."""

    example: Example
    value: Any
    output: Output


@dataclass(frozen=True)
class _Pair:
    base: _ProgramRun
    source: _ProgramRun
    expected: Output
    """This is the program's output on the base, when the step has the source's value."""
    changes: bool


def interchange_accuracy(
    context: ExperimentContext, rows: Rows, sandbox: Sandbox, step: str, sites: Sequence[Site], seed: str
) -> InterchangeAccuracy:
    """Measure how often the model follows the program. The rows must have the sites' positions."""
    generator = random.Random(seed)
    finder = _PairFinder(context, rows, sandbox, step, generator)
    if not finder.bases:
        return InterchangeAccuracy(untestable="the step fails on every row, or no row has its sites' positions")
    pairs = finder.pairs(any_length=all(site.position is not None for site in sites))
    changing = [pair for pair in pairs if pair.changes]
    if not changing:
        return InterchangeAccuracy(
            untestable="no other row's value of the step changes the output: predict does not use it, or rows share it"
        )
    fixes_output = bool(np.mean([pair.expected == pair.source.output for pair in pairs]) >= _NEARLY_ALL)
    if _is_the_output(finder.bases, fixes_output):
        return InterchangeAccuracy(untestable="the step's value is simply the output")

    (follows,) = _model_follows(context, rows, pairs, [sites])
    changes = np.array([pair.changes for pair in pairs])
    controls = matched_sets(context, rows, sites, _CONTROLS, generator, disjoint=True)
    return InterchangeAccuracy(
        changed=stats.proportion(follows[changes]),
        unchanged=None if changes.all() else stats.proportion(follows[~changes]),
        control=stats.proportion(_model_follows(context, rows, changing, controls).mean(0)) if controls else None,
        pairs=(len(changing), len(pairs) - len(changing)),
        fixes_output=fixes_output,
    )


class _PairFinder:
    """Finds, for each base, one source that changes the program's output and one that does not."""

    def __init__(
        self, context: ExperimentContext, rows: Rows, sandbox: Sandbox, step: str, generator: random.Random
    ) -> None:
        self._context = context
        self._rows = rows
        self._sandbox = sandbox
        self._step = step
        self._generator = generator
        self.bases = self._run_program(rows.examples)

    def pairs(self, any_length: bool) -> list[_Pair]:
        """Return the pairs. `any_length` allows a source of another length, where no row has the base's."""
        corrupt_runs = self._corrupt_runs()
        pairs = []
        for number, (base, said) in enumerate(zip(self.bases, self._top_tokens(self.bases), strict=True)):
            nearest, further = self._other_rows(base, any_length)
            corrupt = corrupt_runs[base.example.row]
            sources = corrupt + nearest if number % _CORRUPT_FIRST_EVERY == 0 else nearest + corrupt
            pairs += self._one_of_each_kind(base, said, sources + further)
        return pairs

    def _other_rows(self, base: _ProgramRun, any_length: bool) -> tuple[list[_ProgramRun], list[_ProgramRun]]:
        """Draw sources from the rows most like the base. Also draw some of other templates, as one may fix the step."""
        others = [other for other in self.bases if other.example.prompt != base.example.prompt]
        same_length = [other for other in others if len(other.example.prompt) == len(base.example.prompt)]
        same_template = [other for other in same_length if other.example.template == base.example.template]
        pool = same_template or same_length
        if not pool and any_length:
            pool = others
        nearest = self._sample(pool)
        # If the step has many values, a sample would seldom hold the base's own.
        nearest += [other for other in pool if other.value == base.value][:1]
        return nearest, self._sample(same_length) if same_template else []

    def _sample(self, runs: list[_ProgramRun]) -> list[_ProgramRun]:
        return self._generator.sample(runs, min(len(runs), _SOURCES_TRIED))

    def _one_of_each_kind(self, base: _ProgramRun, said: str, sources: list[_ProgramRun]) -> list[_Pair]:
        given = program_input(base.example, self._context.tokenizer)
        by_kind: dict[bool, _Pair] = {}
        for source in sources:
            expected = self._sandbox.predict(given, self._step, source.value)
            if isinstance(expected, Failure) or not expected:
                continue
            # A set has changed only if it no longer holds what the model said.
            changes = expected != base.output and (isinstance(expected, str) or said not in expected)
            by_kind.setdefault(changes, _Pair(base, source, expected, changes))
            if len(by_kind) == 2:
                break
        return list(by_kind.values())

    def _corrupt_runs(self) -> dict[int, list[_ProgramRun]]:
        """Return each row's corrupt prompts, of the corruptions on which the program still describes the model."""
        dataset = self._rows.dataset
        by_row = defaultdict(list)
        for corruption in dataset.corruptions:
            examples = []
            for base in self.bases:
                ids = base.example.corrupt.get(corruption, ())
                if len(ids) == len(base.example.prompt):
                    text = self._context.tokenizer.decode(dataset.key(ids))
                    examples.append(base.example.model_copy(update={"prompt": ids, "text": text}))
            runs = self._run_program(examples)
            if not runs:
                continue
            hits = sum(said in _members(run.output) for said, run in zip(self._top_tokens(runs), runs, strict=True))
            if hits >= _CORRUPT_AGREEMENT * len(examples):
                for run in runs:
                    by_row[run.example.row].append(run)
        return by_row

    def _run_program(self, examples: Sequence[Example]) -> list[_ProgramRun]:
        """Run the step and the program on each example, and leave out those on which either fails."""
        runs = []
        for example in examples:
            given = program_input(example, self._context.tokenizer)
            value = self._sandbox.step(self._step, given)
            output = self._sandbox.predict(given)
            if not isinstance(value, Failure) and not isinstance(output, Failure):
                runs.append(_ProgramRun(example, value, output))
        return runs

    def _top_tokens(self, runs: Sequence[_ProgramRun]) -> list[str]:
        prompts = Prompts.clean(self._rows.with_examples(run.example for run in runs), tails=False)
        return list(map(self._context.tokenizer.piece, self._context.top_tokens(prompts)[0].tolist()))


def _is_the_output(bases: Sequence[_ProgramRun], fixes_output: bool) -> bool:
    """Say whether a step is spelled like the output, or fixes it over more values than a feature of a prompt has."""

    def bare(value: Any) -> str:
        return "".join(filter(str.isalnum, str(value))).lower()

    if np.mean([bare(base.value) == bare(base.output) for base in bases]) >= _NEARLY_ALL:
        return True
    return fixes_output and len({base.output for base in bases}) >= _MANY_OUTPUTS


def _members(output: Output) -> tuple[str, ...]:
    return (output,) if isinstance(output, str) else output


def _model_follows(
    context: ExperimentContext, rows: Rows, pairs: Sequence[_Pair], site_sets: Sequence[Sequence[Site]]
) -> Array:
    """Patch each set of sites from the pairs' sources, and say whether the model follows the program: `[set, pair]`."""
    tokenizer = context.tokenizer
    bases = Prompts.clean(rows.with_examples(pair.base.example for pair in pairs), tails=False)
    patcher = Patcher(context, bases, _source_runs(pairs, bases.longest, site_sets[0]))

    contests = [_contest(pair, tokenizer) for pair in pairs]
    # The read needs an entry for every pair, so one without a contest scores token 0.
    scored = [tokens or (0,) for tokens in contests]
    pair_of = np.repeat(np.arange(len(pairs)), list(map(len, scored)))
    reads: list[Read] = [
        Scores(pair_of, bases.ends[pair_of], np.concatenate(scored), normalized=False),
        Top(bases.first, bases.ends),
    ]
    logits, top = context.run(Plan(bases.sequences, reads, list(map(patcher.of, site_sets))), "interchange")

    follows = np.zeros((len(site_sets), len(pairs)), bool)
    for index, (pair, tokens) in enumerate(zip(pairs, contests, strict=True)):
        if len(tokens) > 1:
            contest = logits[:, pair_of == index]
            follows[:, index] = contest[:, 0] > contest[:, 1:].max(1)
        else:
            said = map(tokenizer.piece, top["token"][:, index, 0].tolist())
            follows[:, index] = [token in _members(pair.expected) for token in said]
    return follows


def _source_runs(pairs: Sequence[_Pair], longest: int, sites: Sequence[Site]) -> SourceRuns:
    """Line each source up with its base: by index if they are equally long, and at the sites' positions by name."""
    positions = {site.position for site in sites if site.position is not None}
    aligned = np.full((len(pairs), longest), -1)
    for row, pair in enumerate(pairs):
        base, source = pair.base.example, pair.source.example
        if len(base.prompt) == len(source.prompt):
            aligned[row, : len(base.prompt)] = range(len(base.prompt))
        for position in positions:
            aligned[row, base.index_of(position)] = source.index_of(position)
    return SourceRuns([(pair.source.example.prompt,) for pair in pairs], range(len(pairs)), aligned)


def _contest(pair: _Pair, tokenizer: Tokenizer) -> Tokens:
    """Return the expected token and then its rivals. Without rivals, or for a set, the model's top token decides."""
    expected = _token_of(pair.expected, tokenizer)
    if expected is None:
        return ()
    example = pair.base.example
    rivals = [_token_of(pair.base.output, tokenizer), _token_of(pair.source.output, tokenizer)]
    rivals += [ids[0] for ids in example.wrongs]
    if pair.changes:
        rivals += [ids[0] for ids in example.answers]
    return tuple(dict.fromkeys([expected, *(rival for rival in rivals if rival is not None)]))


def _token_of(output: Output, tokenizer: Tokenizer) -> int | None:
    if not isinstance(output, str) or not (tokenizer.has_text or output.isdigit()):
        return None
    options = (*tokenizer.encode(output)[-1:], *tokenizer.encode(output.lstrip(" "))[-1:])
    return next((option for option in options if tokenizer.piece(option) == output), None)
