"""Writes a report's first screen: an example, the algorithm in words, and how far to trust each part of it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, repeat

from glassbox.core.text import counted, printable
from glassbox.core.thresholds import MIN_VERDICT_ROWS
from glassbox.programs.source import Program
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.one_prompt import FamilyRecord
from glassbox.records.primitives import BaselineRecord, TokensRecord
from glassbox.records.verification import UNVERIFIED, Check, VariableResult, VerificationRecord
from glassbox.report.blocks import Block, Item, Token
from glassbox.report.case import Case
from glassbox.report.conclusion import Conclusion
from glassbox.report.words import kinds_of, percent, place_of

SHOWN, FAILED, UNDECIDED, UNTESTED = "shown", "failed", "not shown", "not tested"

_MEANING = {
    "verified": "Every check passed on held-out rows, {precision}.",
    "screening-pass": "Every check passed, on quantized weights.",
    "relaxed-pass": "The checks passed only because a threshold was loosened.",
    "partial": "Some checks passed, but this account is not verified.",
    "failed": "This is a negative result.",
    UNVERIFIED: "No hypothesis was put to the test.",
}
_EXPLAINS = {
    "outputs": "The program gives the model's outputs and the circuit is faithful. It was not shown that the model "
    "works as the program does.",
    "variables": "The model computes the confirmed steps at their sites{shifted}. It was not "
    "shown how the circuit gets from one step to the next.",
    "circuit": "Every step is aligned with sites, and the program stands in for the attention of the circuit's heads.",
}
_ENOUGH_SHIFTED = 16
_SHOWN_TOKENS = 40
_LONGEST_SUMMARY = 600


def meaning_of(conclusion: Conclusion) -> str:
    attempt = conclusion.attempt
    precision = attempt.precision if attempt else ""
    worded = "at full precision" if precision == "float32" else f"in {precision}, on weights that are not quantized"
    meaning = _MEANING[conclusion.verdict].format(precision=worded)
    if attempt and attempt.rows < MIN_VERDICT_ROWS and attempt.verdict == "partial":
        meaning = "The rows were too few to decide."
    if not conclusion.explains:
        return meaning
    has_shifted_rows = attempt and attempt.shifted and attempt.shifted.agreement
    if attempt and attempt.checks.shifted and attempt.checks.shifted.inconclusive:
        has_shifted_rows = None
    shifted = ", and the program holds on shifted rows" if has_shifted_rows else ""
    return f"{meaning} {_EXPLAINS[conclusion.explains].format(shifted=shifted)}"


def example(tokens: Sequence[str], positions: Mapping[str, int], answer: str) -> Block:
    """Return a prompt with its named positions. Of a long one, the end is shown."""
    space = " " if all(token.isdecimal() for token in tokens) else ""  # Without a tokenizer, a token is its id.
    named = [
        Token(printable(space + token), ", ".join(name for name, at in positions.items() if at == index))
        for index, token in enumerate(tokens)
    ]
    return Block("example", answer, tokens=[Token("…"), *named[-_SHOWN_TOKENS:]] if named[_SHOWN_TOKENS:] else named)


def example_of(
    attempt: VerificationRecord | None, experiments: Sequence[ExperimentRecord], has_failed: bool = False
) -> Iterator[Block]:
    """Yield the attempt's example, or else a baseline's first row. Of a failed task, that is its first miss."""
    if attempt and attempt.walkthrough:
        walk = attempt.walkthrough
        answer = f"The model says {walk.says!r} ({percent(walk.probability)})."
        if walk.choice:
            answer = f"Of its choices, the model prefers {walk.choice!r}."
        yield example(walk.tokens, walk.positions, f"{answer} The program says {walk.predicted or 'nothing'}.")
        return
    for baseline in (each for each in experiments if isinstance(each, BaselineRecord)):
        outputs = dict(zip(baseline.per_row.row, baseline.per_row.choice or baseline.per_row.top, strict=True))
        for tokenized in (each for each in experiments if isinstance(each, TokensRecord)):
            table = tokenized.per_row
            indices = [index for index, row in enumerate(table.row) if row in outputs]
            if tokenized.dataset != baseline.dataset or not indices:
                continue
            misses = [index for index in indices if not _is_an_answer(outputs[table.row[index]], table.answer[index])]
            index = misses[0] if has_failed and misses else indices[0]
            answer = f"The model {'prefers' if baseline.per_row.choice else 'says'} {outputs[table.row[index]]!r}."
            if index in misses and table.answer[index]:
                answer += f" A right answer is {''.join(table.answer[index][0])!r}."
            yield example(table.tokens[index], table.positions[index], answer)
            return
    if attempt:
        yield example([attempt.per_row.text[0][-300:]], {}, f"The model says {attempt.per_row.said[0]!r}.")


def _is_an_answer(said: str, answers: Sequence[Sequence[str]]) -> bool:
    return any(said in (tokens[0], "".join(tokens)) for tokens in answers)


def in_words(case: Case) -> Iterator[Block]:
    """Yield the scientist's own summary of the program. Without one, the steps' docstrings serve."""
    text = case.docstring("predict")
    if not text:
        steps = [
            f"{step}: {about}" for step in case.steps if step not in case.helpers if (about := case.docstring(step))
        ]
        text = " ".join(["The scientist gave no summary of the program.", *steps])
    checks = case.attempt.checks
    label = "The algorithm, in the words of the automated scientist"
    if not checks.agreement.passed:
        label = "The automated scientist's attempt, which was not shown to give the model's answers"
    elif checks.shifted and not checks.shifted.passed:
        label = "A rule that fits the dataset, and is not the model's: it fails on altered prompts"
    elif checks.table and not checks.table.passed:
        label = "A table of the model's own answers. It does not say how the model arrives at them"
    elif case.attempt.explains in (None, "outputs"):
        label = "A rule that gives the model's answers. It was not shown that the model works this way"
    yield Block("lead", text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]}…", id=label)


def trust(case: Case) -> Block:
    """Say for the outputs, each step, the circuit and other prompts what was shown, and what was not tested."""
    items = [*_of_outputs(case), *(_of_step(case, step) for step in case.steps if step not in case.helpers)]
    if len(case.steps) == len(case.helpers):
        items.append(
            Item("The program has none, so nothing shows that the model works this way.", mark=UNTESTED, label="Steps")
        )
    return Block("trust", items=[*items, _of_circuit(case), *_of_attention(case), _of_scope(case)])


def _of_outputs(case: Case) -> Iterator[Item]:
    attempt, checks = case.attempt, case.attempt.checks
    link = case.anchor("checks")
    if not checks.behavior.passed:
        text = f"The model prefers the answer on {percent(checks.behavior.value)} of new prompts"
        if (checks.behavior.value or 0) >= checks.behavior.threshold:
            text += (
                f", but on {percent(checks.behavior.empty)} even with every part of the circuit's kinds switched off"
            )
        yield Item(f"{text}.", link=link, mark=_mark(checks.behavior), label="The task")
    agrees = list(compress(attempt.per_row.agrees, attempt.per_row.is_clear or repeat(True)))
    text = f"The program gives the model's answer on {sum(agrees)} of {len(agrees)} new prompts, which were held out."
    if checks.agreement.unclear_rows:
        text += f" On {checks.agreement.unclear_rows} more, the model has no clear preference."
    if checks.agreement.outcome == "FAILED" and sum(agrees) >= checks.agreement.threshold * len(agrees):
        text += " That fails all the same, beside a constant guess or the other rows that count."
    yield Item(text, link=link, mark=_mark(checks.agreement), label="Answers")
    for check, label, text in (
        (checks.size, "Logits", "The sizes of its logit differences overlap the model's by {}."),
        (checks.features, "Features", "Its answer comes from the token that decides it on {} of edits."),
        (checks.ignores, "Ignored", "What the model is said to ignore moves its logit difference by {}."),
    ):
        if check:
            yield Item(text.format(percent(check.value)), link=link, mark=_mark(check), label=label)
    if checks.table and not checks.table.passed:
        text = "The program looks up the model's own answers, and none of its steps is confirmed."
        yield Item(text, link=link, mark=FAILED, label="Table")

    shifted = attempt.shifted
    if shifted and shifted.agreement:
        hits, count = (sum(getattr(each, part) for each in shifted.by_shift.values()) for part in ("hits", "count"))
        text = f"The program is right on {hits} of {count} prompts that were built to break it."
        if abstained := sum(shifted.abstained.values()):
            text += f" It abstains on {abstained} more."
        if checks.shifted and checks.shifted.outcome != "passed":
            text += f" With {checks.shifted.part}, it is right on only {percent(checks.shifted.value)}."
        elif not shifted.passed:
            text += " It fails on some kind."
        is_undecided = count < _ENOUGH_SHIFTED or (checks.shifted and checks.shifted.inconclusive)
        mark = FAILED if not shifted.passed else UNDECIDED if is_undecided else SHOWN
        yield Item(text, link=case.anchor("steps"), mark=mark, label="Altered prompts")
    else:
        yield Item("None was tried, or the program abstained on all.", mark=UNTESTED, label="Altered prompts")


def _mark(*checks: Check) -> str:
    outcomes = {check.outcome for check in checks}
    return FAILED if "FAILED" in outcomes else UNDECIDED if "inconclusive" in outcomes else SHOWN


def _of_step(case: Case, step: str) -> Item:
    result, compiled = case.attempt.variables.get(step), case.attempt.causal_model
    status = compiled.steps[step].status
    about = case.docstring(step).rstrip(".")
    label = f"Step {step}" + (f" ({about})" if about and len(about) <= 100 else "")
    if result:
        text = _tested(result, place_of(case.parsed(result.needed)))
    else:
        text = "An earlier attempt refuted it." if status == "refuted" else "It was not located in the model."
    walked = case.attempt.walkthrough.steps if case.attempt.walkthrough else []
    value = next((each.value for each in walked if each.name == step), None)
    text = f"Here it is {value}. {text}" if value else text
    mark = {"confirmed": SHOWN, "refuted": FAILED}.get(status or "", UNDECIDED if result else UNTESTED)
    return Item(text, link=case.step_key(step) if result else "", keys=[case.step_key(step)], mark=mark, label=label)


def _tested(result: VariableResult, place: str) -> str:
    if result.status == "refuted":
        return f"It was sought at {place}: {result.reason}."
    if result.status == "untested":
        return f"It was sought at {place}, but the test could not show that they hold it."
    if not result.changed:
        return f"It is held by {place}. Given another value there, the heads that read it attend as the program says."
    share = percent(result.changed.value)
    return f"It is held by {place}. Given another value there, the model answers as predicted in {share} of trials."


def _of_circuit(case: Case) -> Item:
    checks = case.attempt.checks
    kinds = kinds_of(case.parsed(case.attempt.circuit)) or counted(len(case.attempt.circuit), "site")
    if checks.alone.value is None:
        text = f"It has {kinds}, and switching off all parts of those kinds does not hurt the behavior."
    else:
        left = percent(checks.ablated.value) if (checks.ablated.value or 0) > 0 else "none"
        text = f"Alone, {kinds} keep {percent(checks.alone.value)} of the behavior. Without them, {left} is left."
        other = case.attempt.evidence.other_ablation
        if (
            other
            and checks.alone.passed
            and not checks.alone.threshold <= other.alone.value <= checks.alone.upper_threshold
        ):
            share = percent(other.alone.value)
            text += f" With the rest switched off in a second way, which the verdict ignores, they keep {share}."
        text += "" if checks.control.passed else " They were not shown to beat random parts."
    mark = _mark(checks.alone, checks.ablated, checks.control)
    return Item(text, link=case.anchor("circuit"), mark=mark, label="Circuit")


def _of_attention(case: Case) -> Iterator[Item]:
    check, label = case.attempt.checks.replacement, "From step to step"
    if check is None:
        yield Item(
            "How the model gets from the prompt to any step, and from there to its answer.", mark=UNTESTED, label=label
        )
        return
    text = f"With the program deciding where the heads attend, {percent(check.same_output)} of answers stay the same."
    text += "" if check.passed else " The check asks for more."
    yield Item(text, link=case.anchor("steps"), mark=_mark(check), label=label)


def _of_scope(case: Case) -> Item:
    templates = len({example.template for example in case.attempt.examples})
    wordings = "this one wording" if templates == 1 else "the dataset's wordings"
    how = ", and how the MLPs or the tables compute their part" if Program(case.attempt.predict).lookups else ""
    is_grown = any(isinstance(record, FamilyRecord) and record.summary.found for record in case.experiments)
    unsure = ", those on which the model is unsure" if is_grown else ""
    return Item(
        f"Prompts unlike {wordings}{unsure}, and other models{how}.", link="limits", mark=UNTESTED, label="Beyond"
    )
