"""Has the model fill in a table over tokens, for a rule whose output is memorised."""

from collections.abc import Sequence
from dataclasses import replace
from operator import eq

from glassbox.records.primitives import TableRecord
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import (
    MAJORITY,
    OBSERVED_ROWS,
    RESERVE_AFTER_RULE,
    SHOWN_ENTRIES,
)
from glassbox.scientist.rules.language import TOKEN
from glassbox.scientist.rules.printing import comment
from glassbox.scientist.rules.terms import Operation, Term
from glassbox.scientist.theory import Theory


def read_table(client: LabClient, theory: Theory, keys: Sequence[Term]) -> TableRecord | None:
    """Have the lab read the model's table over some keys, if each is a token at a place that every row has."""
    if any(key.operation != TOKEN for key in keys):
        return None
    positions = [theory.places.of(key.arguments[0]) for key in keys]
    if None in positions:
        return None
    params = dict(zip(("at", "by"), positions, strict=False)) | theory.places.program
    rows = client.rows(OBSERVED_ROWS)
    return client.try_to_run(TableRecord, reserve=RESERVE_AFTER_RULE, name="table", rows=rows, **params)


def with_memorised_table(client: LabClient, theory: Theory) -> Theory:
    """Have the model fill in a table over tokens, so that it covers those which no working row has."""
    keys = theory.rule.term.arguments
    if theory.rule.table is None:
        return theory
    record = read_table(client, theory, keys)
    if not record:
        return theory
    # An entry is one token, read in one prompt. That may not be what the rows show.
    entries = record.entries
    read = [entries.get(key[0]) for key in theory.rule.table]
    outputs = [
        entry.get(key[-1]) if isinstance(entry, dict) else entry
        for entry, key in zip(read, theory.rule.table, strict=True)
    ]
    if sum(map(eq, outputs, theory.rule.table.values())) < MAJORITY * len(outputs):
        return theory
    size = len(record.entries) * len(record.table.frames)
    examples = "; ".join(f"{token!r}: {entry!r}" for token, entry in list(record.entries.items())[:SHOWN_ENTRIES])
    remark = comment(
        f"The lookup {record.params['name']!r} is memorised. The lab reads each entry from the model, for one token in "
        f"a fixed prompt. The working rows need {size} entries, such as {examples}."
    )
    code = f'lookup("{record.params["name"]}", {{0}})' + ("[{1}]" if len(keys) > 1 else "")
    takes = tuple(key.result for key in keys)
    about = "what the model has memorised for {0}" + (" and {1}" if len(keys) > 1 else "")
    lookup = Operation("output", takes, code, None, "recall", about, 1, (remark,), keeps_all=len(keys) == 1)
    return replace(theory, rule=replace(theory.rule, term=lookup(*keys)), table=record)


def state_table(client: LabClient, table: TableRecord) -> None:
    client.write(
        "finding",
        f"A table of {{{table.id}.summary.size}} entries, read from the model in fixed prompts, gives its output on "
        f"{{{table.id}.summary.agreement:%}} of rows.",
    )
