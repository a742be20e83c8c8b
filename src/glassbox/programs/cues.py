"""Three tests that change one token, the *cue*, and see what follows from it.

- `read_from_the_cue`: do the heads that write the answer read it from the token that the program says?
- `answer_enters_at_the_cue`: do the program's features tell it about tokens, or simply give it the model's answer?
- `effect_of_ignored`: does the model ignore what the hypothesis says it ignores?
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.sites import component
from glassbox.core.stats import Ratio, Tally
from glassbox.data.rows import Example
from glassbox.edits.token_edits import TokenEditor, changed_positions
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows, counterparts
from glassbox.methods.model_output import likeliest_tokens
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import Pair, PairFinder, can_address
from glassbox.programs.runner import ProgramRunner, Run
from glassbox.programs.values import StepValue, step_value

_VALUES_TRIED = 4
_MAX_CUES = 4
_NEARLY_ALL = 0.9


def _counterfactuals(editor: TokenEditor, runner: ProgramRunner, base: Run, suits: Callable[[Run], bool]) -> list[Run]:
    """Return a suitable edit of each slot that has one or, if none has, the suitable corrupt prompts."""
    example, generator = base.example, random.Random(base.example.row)
    by_slot = [list(editor.renamings(example, slot, generator, _VALUES_TRIED)) for slot in editor.slots(example)]
    runner.prepare([edit for edits in by_slot for edit in edits])
    first = (next((run for edit in edits for run in runner.runs([edit]) if suits(run)), None) for edits in by_slot)
    found = [run for run in first if run]
    found = found or list(filter(suits, runner.runs([editor.corrupted(example, name) for name in example.corrupt])))
    return generator.sample(found, min(len(found), _MAX_CUES))


@dataclass(frozen=True)
class Reading:
    share: Ratio
    """The share of the heads' effect that they take from the cue's position."""
    is_one_token: bool
    """Whether the cue alone gives the step its value."""


def read_from_the_cue(finder: PairFinder) -> Reading:
    """Patch the residual stream at the cue where it enters the heads' first layer, with and without the heads frozen.

    The difference is the effect that passes from that position through those heads. Of several tokens that a step
    depends on, such as a pointer and its target, each row counts the one that the heads read most.
    """
    variable = finder.variable
    pairs: list[Pair] = []
    for base, said in zip(finder.bases, finder.top_tokens(finder.bases), strict=True):

        def changes(source: Run, base: Run = base, said: int = said) -> bool:
            pair = (
                can_address(variable, source) and finder.can_be_source(base, source) and finder.pair(base, source, said)
            )
            return bool(pair and pair.changes)

        sources = _counterfactuals(finder.editor, finder.runner, base, changes)
        pairs += filter(None, (finder.pair(base, source, said) for source in sources))
    if not pairs:
        return Reading(Ratio(), is_one_token=False)

    test = PairTest(finder.context, finder.rows, pairs, variable.positions)
    cues = [changed_positions(pair.base.example, pair.source.example.prompt) for pair in pairs]
    at_cue = np.array([np.isin(np.arange(test.prompts.longest), cue) for cue in cues])[test.prompts.row_of]
    stream = component(HookPoint("resid", min(site.layer for site in variable.sites)))
    from_cue = tuple(replace(patch, where=at_cue) for patch in test.patching.patch([stream]))
    variants = [test.patching.patch(variable.sites), from_cue, from_cue + test.patching.freeze(variable.sites)]
    whole, free, frozen = test.under(variants, "where the heads read").moved * test.signs
    best = list({pairs[index].base.example.row: index for index in np.argsort(free - frozen)}.values())

    values: dict[tuple[int, ...], list[StepValue]] = defaultdict(list)
    for index in best:
        runs = pairs[index].base, pairs[index].source
        for run, other in (runs, runs[::-1]):
            cue = changed_positions(run.example, other.example.prompt)
            values[tuple(dict.fromkeys(run.example.prompt[at] for at in cue))].append(run.value(variable.name))
    repeats = [value == of_cue[0] for of_cue in values.values() for value in of_cue[1:]]
    return Reading(Ratio.of((free - frozen)[best], whole[best]), not repeats or bool(np.mean(repeats) >= _NEARLY_ALL))


def answer_enters_at_the_cue(context: ExperimentContext, rows: Rows, runner: ProgramRunner) -> Tally:
    """Count the rows on which the program gives an edit's new answer with only the edited token's features renewed.

    A program that reads the answer off a later position, where the model has worked it out, gives the old one. The last
    token's features in the model's second half are never renewed, since there the model writes its answer.
    """
    editor, hits = TokenEditor(rows, context.tokenizer), []
    for base in runner.runs(rows.examples):

        def changes(run: Run, base: Run = base) -> bool:
            return run.output != base.output

        follows = []
        for run in _counterfactuals(editor, runner, base, changes):
            edited, prompt = run.example, base.example.prompt
            renewed, stale = set(changed_positions(edited, prompt)), counterparts(edited, prompt)
            features = {}
            for name, feature in runner.features.items():
                old, new = feature.values(prompt), feature.values(edited.prompt)
                features[name] = [value if at in renewed else old[stale[at]] for at, value in enumerate(new)]
                if 2 * feature.point.layer > context.architecture.n_layers:
                    features[name][-1] = old[-1]
            follows.append(runner.with_features(edited, features) == run.output)
        hits += [any(follows)] if follows else []
    return Tally.of(hits)


def effect_of_ignored(context: ExperimentContext, rows: Rows, runner: ProgramRunner, step: str) -> Ratio:
    """Edit rows so that a step changes and the program's output does not.

    Return how far that moves the model's logit difference, as a share of that difference. Without wrong answers, it is
    the difference between the two likeliest tokens. Nothing is measured if the output changes only with the step, since
    the step then contains what the model reads, as a name contains its gender.
    """
    editor, runs = TokenEditor(rows, context.tokenizer), runner.runs(rows.examples)

    def edits_where(step_changes: bool, output_changes: bool) -> Iterator[tuple[Example, Example]]:
        for base in runs:

            def suits(run: Run, base: Run = base) -> bool:
                differs = step_value(run.values.get(step)) != step_value(base.values.get(step))
                return (differs, run.output != base.output) == (step_changes, output_changes)

            yield from ((base.example, run.example) for run in _counterfactuals(editor, runner, base, suits)[:1])

    pairs = list(edits_where(step_changes=True, output_changes=False))
    if not pairs or not any(edits_where(step_changes=False, output_changes=True)):
        return Ratio()
    bases, edits = map(list, zip(*pairs, strict=True))
    if not all(row.answers and row.wrongs for row in bases):
        tops = likeliest_tokens(context, [row.prompt for row in bases], 2)
        sides = [{"answers": ((first,),), "wrongs": ((second,),)} for first, second in tops]
        bases, edits = (
            [row.model_copy(update=own) for row, own in zip(each, sides, strict=True)] for each in (bases, edits)
        )
    before, after = (
        context.measure(Prompts.clean(rows.with_examples(each).with_metric("logit_diff")))[0] for each in (bases, edits)
    )
    return Ratio.of(np.abs(after - before), np.abs(before))
