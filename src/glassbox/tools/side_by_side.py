"""Runs an investigation's program beside its model, on the user's own prompts. Nothing is recorded or spent."""

from collections.abc import Sequence
from dataclasses import replace

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress
from glassbox.core.schema import Json, parse
from glassbox.data.dataset import Dataset, of_source
from glassbox.data.rows import Example, Row
from glassbox.data.sources import INLINE, Source, source_of
from glassbox.data.spec import DatasetSpec
from glassbox.execution.context import ExperimentContext
from glassbox.execution.datasets import resolve_dataset, tokenizing
from glassbox.execution.rows import Rows
from glassbox.experiments.runner import saved_artifacts
from glassbox.methods.model_output import ModelOutput, model_outputs, task_outputs, text_of
from glassbox.notebook.investigation import Investigation
from glassbox.programs.causal_model import compile_model
from glassbox.programs.outputs import Output, SetOutput, chosen_candidate, texts_of
from glassbox.programs.runner import running
from glassbox.programs.sandbox import Failure
from glassbox.programs.source import Program
from glassbox.records.base import Record, omitted_if_none
from glassbox.report.conclusion import conclusion_of
from glassbox.tools.models import Models

_INHERITED = {"bos", "chat", "system", "prefill", "mend", "space"}
"""The user's prompts are prepared as the investigation's were."""
_FEW_CANDIDATES = 8


class TriedRow(Record):
    prompt: str
    program: str | list[str] | None
    """None where the program abstains."""
    model: str | None
    exception: str | None = omitted_if_none()
    """What the program raised, if that is how it abstained."""
    problem: str | None = omitted_if_none()
    """Why the row could not be run, if it could not."""


class SideBySide(Record):
    agreement: float
    """An abstention counts as a miss, and a row that could not be run does not count."""
    rows: list[TriedRow]
    misses: list[int]
    """The indices of the rows on which the program makes a prediction that the model does not."""
    among: list[str] | None = omitted_if_none()
    """If the behavior is a choice among these outputs, `model` is that choice on rows that have no wrong answer."""


def side_by_side(investigation: Investigation, prompts: Sequence[str], of_file: Json, progress: Progress) -> SideBySide:
    """Try some prompts, and then the rows of a file. `of_file` has its `path`, if there is one, and how to read it."""
    attempt = conclusion_of(investigation).attempt
    if attempt is None:
        raise GlassboxError(
            "not_found", f"'{investigation.name}' has no program yet. Run glassbox investigate, or verify_hypothesis."
        )
    model = Models().context(investigation, attempt.model, progress)
    context = ExperimentContext(model, saved_artifacts(investigation))
    original = resolve_dataset(investigation, model.backend, attempt.dataset).working_rows()
    dataset = _dataset(context, original.dataset, prompts, of_file)

    among = task_outputs(original.with_examples(attempt.examples)) if original.dataset.spec.candidates else []
    among = among if len(among) <= _FEW_CANDIDATES else []
    choices = [row for row in dataset.working if row.answers and row.wrongs]
    bare = [row for row in dataset.working if not (row.answers and row.wrongs)]
    if among:
        bare = [row.model_copy(update={"answers": tuple(among[:1]), "wrongs": tuple(among[1:])}) for row in bare]

    found: dict[int, tuple[Output | None, ModelOutput]] = {}
    exceptions: dict[int, str] = {}
    with running(context, compile_model(context, Program(attempt.predict), {})) as runner:
        for examples, is_choice in ((choices, True), (bare, bool(among))):
            outputs = runner.outputs(examples)
            outcomes = zip(examples, runner.outcomes(examples), strict=True)
            exceptions |= {row.row: outcome.message for row, outcome in outcomes if isinstance(outcome, Failure)}
            said = model_outputs(
                context, _rows(original, examples, is_choice), texts_of(outputs), are_edited=not is_choice
            )
            found |= {row.row: pair for row, pair in zip(examples, zip(outputs, said, strict=True), strict=True)}

    problems = {row.row: row.reason for row in dataset.set_aside}
    rows = []
    for number, row in enumerate(dataset.rows):
        prompt = row.prompt if isinstance(row.prompt, str) else _shown(row.prompt)
        if number in found:
            program, says = _prediction(*found[number]), found[number][1].text
            rows.append(TriedRow(prompt=prompt, program=program, model=says, exception=exceptions.get(number)))
        else:
            rows.append(TriedRow(prompt=prompt, program=None, model=None, problem=problems[number]))
    hits = {number: _agrees(rows[number], output, said) for number, (output, said) in found.items() if output}
    return SideBySide(
        agreement=sum(hits.values()) / len(found),
        rows=rows,
        misses=sorted(number for number, agrees in hits.items() if not agrees),
        among=[text_of(tokens, context.tokenizer) for tokens in among] if among and bare else None,
    )


def _dataset(context: ExperimentContext, original: Dataset, prompts: Sequence[str], of_file: Json) -> Dataset:
    tokenizer = context.tokenizer
    inherited = _INHERITED - {"mend", "space"} if of_file.keys() & {"mend", "space"} else _INHERITED
    options = original.spec.model_dump(include=inherited, exclude_defaults=True) | of_file
    spec = parse(DatasetSpec, options | {"name": "tried", "holdout": 0}, "dataset", "bad_dataset")
    source = source_of(spec, tokenizer, context.architecture) if spec.path else Source([], INLINE)
    # Without a tokenizer, a token's text is its id.
    are_ids = not tokenizer.has_text and all(word.isdecimal() for prompt in prompts for word in prompt.split())
    rows = [*(Row(prompt=list(map(int, text.split())) if are_ids else text) for text in prompts), *source.rows]
    if any(isinstance(item, dict) for item in original.rows[0].prompt):
        rows = [
            row.model_copy(update={"prompt": [{"role": "user", "content": row.prompt}]})
            if isinstance(row.prompt, str)
            else row
            for row in rows
        ]
    broken = {number + len(prompts): reason for number, reason in source.broken.items()}
    return of_source(spec, replace(source, rows=rows, broken=broken), tokenizing(context.backend))


def _rows(original: Rows, examples: Sequence[Example], is_choice: bool) -> Rows:
    spec = original.dataset.spec.model_copy(update={"candidates": is_choice})
    return replace(original, dataset=original.dataset.model_copy(update={"spec": spec})).with_examples(examples)


def _prediction(output: Output | None, said: ModelOutput) -> str | list[str] | None:
    """In a choice, return the candidate that the program prefers, if it prefers one."""
    if output is None:
        return None
    if said.candidates:
        logits = {text: logit for text, logit in (output.logits or {}).items() if text in said.candidates.by_text}
        best = SetOutput(tuple(text for text, logit in logits.items() if logit == max(logits.values())))
        if chosen := chosen_candidate(best if logits else output, said.candidates):
            return max((text for text, tokens in said.candidates.by_text.items() if tokens == chosen), key=len)
    return output.dump()


def _agrees(row: TriedRow, output: Output, said: ModelOutput) -> bool:
    return row.program == row.model or (isinstance(row.program, list) and output.matches(said))


def _shown(prompt: Sequence[object]) -> str:
    return " ".join(str(item["content"] if isinstance(item, dict) else item) for item in prompt)
