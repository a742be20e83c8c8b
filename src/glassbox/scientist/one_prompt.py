"""Investigates from one prompt or a few: builds a family around them or, failing that, explains the prompt alone."""

import hashlib
import json

from glassbox.core.schema import Json
from glassbox.core.text import command_line
from glassbox.records.one_prompt import AttributionGraphRecord, CausalTracingRecord, FamilyRecord
from glassbox.records.primitives import ProgramRecord
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import FAMILY_HOLDOUT, TRACED_TOKENS
from glassbox.scientist.study import Hypothesis

_FAMILY = "families/family.jsonl"


def grow_family(client: LabClient, model: str, reserve: int) -> tuple[FamilyRecord | None, LabClient | None]:
    """Return the experiment, and a client for the family if one was found. The user is shown the family."""
    client.say("Finding which words matter, and growing a family of prompts")
    record = client.try_to_run(FamilyRecord, reserve=reserve)
    if not record:
        return None, None
    summary = record.summary
    client.say(f"  The answer to explain is {summary.answer!r}, after {summary.prompt!r}.")
    if summary.word:
        text = f"The model writes the word {summary.word!r}. Only its first token, {summary.answer!r}, is explained."
        client.write("finding", text.replace("{", "(").replace("}", ")"), [record.id])
    if summary.matter:
        words = ", ".join(map(repr, dict.fromkeys(summary.matter)))
        text = f"Another word in the place of one of these takes most of the answer's probability: {words}."
        client.write("note", text.replace("{", "(").replace("}", ")"), [record.id])
    for note in record.notes:
        client.say(f"  {note}")
    if not summary.found:
        return record, None

    for slot in summary.slots:
        values = f"{slot.values} values, such as {', '.join(slot.such_as[:4])}"
        client.say(f"  {' '.join(slot.words)!r} {slot.in_words}: {values}")
    for row in summary.examples:
        client.say(f"    {row.prompt!r} -> {row.answer!r}, against {row.wrong!r}; counterfactual {row.corrupt!r}")
    path = client.folder / _FAMILY
    name = f"{client.folder.name[:70]}-all"
    again = command_line(["glassbox", "investigate", model, "--data", str(path), "--no-mend", "--name", name])
    client.say(f"  All {summary.grown} rows are in {path}. Check or edit them; to investigate them in full, run:")
    client.say(f"    {again}")
    # An edited file is another dataset, so it needs another name.
    name = f"family-{hashlib.sha256(path.read_bytes()).hexdigest()[:6]}" if path.is_file() else "family"
    as_written = {"mend": False, "blank": "text"}
    return record, client.briefly_on({"name": name, "path": str(path), "holdout": FAMILY_HOLDOUT, **as_written})


def first_row(client: LabClient) -> Json:
    """Return the row of the prompt that the family was grown from."""
    with (client.folder / _FAMILY).open(encoding="utf-8") as rows:
        return dict(json.loads(rows.readline()))


def covers(hypothesis: Hypothesis, row: Json) -> bool:
    client = hypothesis.client.on_rows("first", [row])
    record = client.try_to_run(ProgramRecord, predict=hypothesis.program)
    is_covered = bool(record and record.summary.agreement)
    if not is_covered:
        client.write("note", "A program that fits other prompts of the family misses the one that was asked about.")
    return is_covered


def explain_alone(client: LabClient, family: FamilyRecord | None) -> None:
    """Draw the first prompt's attribution graph, and trace the words that matter most."""
    client.say("Explaining this prompt alone")
    shared = {"answer_token": family.summary.answer_token} if family and family.summary.answer_length > 1 else {}
    graph = client.try_to_run(AttributionGraphRecord, **shared) if client.offers(AttributionGraphRecord) else None
    if graph:
        text = f"The graph's kept nodes and the biases account for {{{graph.id}.summary.explained:%}} of the logit."
        client.write("finding", text)
    if not family or family.rows > 1:
        return
    first, last = family.summary.subject
    reached = client.longest + family.summary.answer_token - first
    samples = max(1, min(10, TRACED_TOKENS // reached**2))
    trace = client.try_to_run(CausalTracingRecord, subject=[first, last], samples=samples, **shared)
    if trace:
        text = (
            "Noise on the words that matter most takes the answer's probability from "
            f"{{{trace.id}.summary.clean:%}} to {{{trace.id}.summary.noised:%}}."
        )
        client.write("finding", text)
