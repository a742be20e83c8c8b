"""The commands that run a model."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from glassbox.cli import flags
from glassbox.cli.console import AsJson, Budget, Stored, finish, show, stored, working
from glassbox.cli.worker_client import call_through_worker
from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.notebook.folder import home_folder
from glassbox.notebook.investigation import Investigation
from glassbox.records.verification import headline
from glassbox.tools.call import call
from glassbox.tools.lab import TOOLS, Lab


def tool(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(TOOLS)}.")],
    arguments: Annotated[
        str, typer.Argument(help="A JSON object, @FILE that holds one, or - for standard input.")
    ] = "{}",
) -> None:
    """Call one of the nine tools, and print its reply as one JSON object.

    A worker keeps the model for the next call, and ends after ten idle minutes. GLASSBOX_WORKER=0 starts none.

    Example: glassbox tool load_model '{"investigation": "ioi", "model": "gpt2"}'
    """
    with working(as_json=True) as (progress, _), Lab(progress=progress) as lab:
        given = _arguments(arguments)
        reply = call_through_worker(name, given, progress) or call(lab, name, given)
    finish(reply, failed="error" in reply)


def investigate(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, a local folder, or a GGUF file.")],
    question: Annotated[str | None, typer.Argument(help="The behavior to explain, and the report's title.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Start from this one prompt, with no dataset.")] = None,
    answer: Annotated[str | None, typer.Option(help="The prompt's answer, if not the model's own.")] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Whether the prompt is a user's message. By default, if the model can chat.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="A built-in task, such as ioi.")] = None,
    data: flags.Data = None,
    candidates: flags.Candidates = False,
    split_by: flags.SplitBy = None,
    pair: flags.Pair = None,
    holdout: flags.Holdout = None,
    corruption: flags.Corruption = None,
    only_correct: flags.OnlyCorrect = None,
    bos: flags.Bos = None,
    columns: flags.Columns = None,
    mark: flags.Mark = None,
    system: flags.System = None,
    prefill: flags.Prefill = None,
    chat_option: flags.ChatOption = None,
    numbers: flags.Numbers = None,
    mend: flags.Mend = None,
    space: flags.Space = None,
    encoding: flags.Encoding = None,
    prompt_template: flags.PromptTemplate = None,
    blank: flags.Blank = None,
    choices: flags.Choices = None,
    choice_key: flags.ChoiceKey = None,
    separator: flags.Separator = None,
    count: flags.Count = None,
    seed: flags.Seed = None,
    backend: flags.Backend = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    memory: flags.Memory = None,
    layout: flags.Layout = None,
    revision: flags.Revision = None,
    name: Annotated[str | None, typer.Option(help="The investigation. An existing one is continued.")] = None,
    budget: Budget = 40,
    scientist: Annotated[str, typer.Option(help="builtin needs no account; claude runs Claude Code.")] = "builtin",
    as_json: AsJson = False,
) -> None:
    """Run a whole investigation, from the baseline to the report. Exits with 0 whatever the verdict.

    Examples: glassbox investigate gpt2 --prompt "1, 2, 3, 4,"; glassbox investigate gpt2 --task ioi
    """
    from glassbox.scientist import builtin, claude
    from glassbox.scientist.request import Request, investigation_name

    options = flags.given(precision=precision, device=device, memory=memory, layout=layout, revision=revision)
    request = Request(model, backend, task, data or None, candidates, split_by or (), pair, question, name, budget)
    request = replace(request, prompt=prompt, answer=answer, chat=chat, options=options)
    scientists = {"builtin": builtin.run, "claude": claude.run}
    with working(as_json, flags.with_flags) as (progress, say):
        if scientist not in scientists:
            raise GlassboxError("bad_argument", f"Unknown scientist '{scientist}'. {suggest(scientist, scientists)}")
        of_dataset = flags.given(
            holdout=holdout,
            corruption=corruption,
            only_correct=only_correct,
            bos=bos,
            columns=flags.pairs("--columns", columns),
            mark=flags.pairs("--mark", mark),
            system=system,
            prefill=prefill,
            chat=flags.pairs("--chat-option", chat_option, are_typed=True),
            numbers=numbers,
            mend=mend,
            space=space,
            encoding=encoding,
            prompt_template=prompt_template,
            blank=blank,
            choices=choices,
            choice_key=choice_key,
            separator=separator,
            count=count,
            seed=seed,
        )
        request = replace(request, dataset_options=of_dataset)
        with Investigation(home_folder(), investigation_name(request)).claimed():
            outcome = scientists[scientist](Lab(progress=progress), request, say)
    if as_json:
        finish(outcome.dump())
    report = outcome.report
    show(headline(report.verdict, report.mechanism, report.explains, report.steps))
    show(*(f"  {line}" for line in (f"Weights: {report.provenance}.", *map(flags.with_flags, report.caveats))))
    show(*([f"Next: {report.next}"] if report.next else []))
    show(f"Circuit: {', '.join(report.circuit) or 'none'}", f"Report: {report.report} and {report.html}")


def replay(
    investigation: Stored,
    tolerance: Annotated[
        float, typer.Option(min=0, help="How far a number may move, absolutely or relatively.")
    ] = 1e-3,
    on: Annotated[
        list[str] | None,
        typer.Option(help="Run the experiments on other weights instead, and plot each: a folder, or NAME@REVISION."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run every recorded experiment and verification again, and report those that differ. Exits with 1 if any does.

    Examples: glassbox replay gpt2-ioi; glassbox replay run --on checkpoint-100 --on checkpoint-200
    """
    from glassbox.tools.replay import replay, replay_on

    if on:
        with working(as_json) as (progress, _):
            comparisons = replay_on(stored(investigation), on, progress)
        if as_json:
            finish(comparisons.dump())
        show(*(f"{id}: {comparison.plot or comparison.error}" for id, comparison in comparisons.compared.items()))
        return

    with working(as_json) as (progress, _):
        outcome = replay(stored(investigation), tolerance, progress)
    differs = bool(outcome.differing or outcome.problems)
    if as_json:
        finish(outcome.dump(), failed=differs)
    show(*outcome.problems)
    for id, differences in outcome.differing.items():
        show(*(f"{id}: {difference}" for difference in differences))
    if outcome.older_method:
        show(
            f"An older version of the method recorded {listed(outcome.older_method)}. Replay runs the current one, so "
            "their numbers may differ. To reproduce them exactly, use the release that recorded them."
        )
    show(f"{outcome.replayed} experiments and attempts were run again, and {len(outcome.differing)} differ.")
    raise typer.Exit(int(differs))


def doctor(as_json: AsJson = False) -> None:
    """Try each backend and device, and say how to fix what does not work. Exits with 1 if a needed part fails.

    Example: glassbox doctor
    """
    from glassbox.tools.doctor import diagnose

    diagnoses = list(diagnose(home_folder()))
    failed = any(diagnosis.is_needed and not diagnosis.works for diagnosis in diagnoses)
    if as_json:
        finish(
            {diagnosis.part: {"works": diagnosis.works, "about": diagnosis.about} for diagnosis in diagnoses}, failed
        )
    show(*(f"{diagnosis.part:15}{'works' if diagnosis.works else 'no':7}{diagnosis.about}" for diagnosis in diagnoses))
    raise typer.Exit(int(failed))


def _arguments(given: str) -> Any:
    try:
        # Given bytes, json finds the encoding. Windows shells write UTF-16.
        if given == "-":
            return json.loads(sys.stdin.buffer.read())
        return json.loads(Path(given[1:]).read_bytes() if given.startswith("@") else given)
    except OSError as error:
        raise GlassboxError("bad_file", f"Cannot read '{given[1:]}': {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise GlassboxError(
            "bad_argument", f"The arguments are not JSON ({error}). If the shell ate the quotes, use @FILE or -."
        ) from None
