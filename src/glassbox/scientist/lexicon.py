"""Classifies a table over tokens as a few latent classes, as sequences, or as memorized facts.

The tokens are grouped by their effect on the model alone, never by their spelling.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import eq

from glassbox.records.primitives import TableRecord
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import (
    MAJORITY,
    NEARLY_ALL,
    OBSERVED_ROWS,
    RESERVE_AFTER_RULE,
    SHOWN_ENTRIES,
    SHOWN_TOKENS,
    SMALL_SET,
)
from glassbox.scientist.rules.language import TOKEN
from glassbox.scientist.rules.terms import Operation, Term
from glassbox.scientist.theory import Theory

Entry = str | Mapping[str, str]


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


def comment(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ")


class Classes:
    """Groups the tokens of a table that have the same entries. A class is named by its outputs."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.members: dict[str, list[str]] = defaultdict(list)
        self.outputs: dict[str, Entry] = {}
        for token, entry in entries.items():
            outputs = [entry] if isinstance(entry, str) else entry.values()
            name = "takes " + "/".join(output.strip() or repr(output) for output in outputs)
            name += "" if self.outputs.get(name, entry) == entry else f" ({entry!r})"
            self.members[name].append(token)
            self.outputs[name] = entry
        # A token alone in its class is a slip of the model, or a fact of its own.
        self._strays = [name for name, members in self.members.items() if len(members) == 1]
        self.are_latent = (
            1 < len(self.members) - len(self._strays) <= SMALL_SET
            and len(self._strays) <= (1 - NEARLY_ALL) * len(entries)
            and len(self.members) <= MAJORITY * len(entries)
        )

    def term(self, keys: Sequence[Term], lookup: str, is_table: bool) -> Term:
        """Return the output by way of the class, which a lookup reads from the table or from an activation."""
        shown = "; ".join(
            f"{name} ({', '.join(map(str.strip, of[:SHOWN_TOKENS]))})" for name, of in self.members.items()
        )
        lines = "".join(f"    {name!r}: {entry!r},\n" for name, entry in self.outputs.items())
        definitions = [f"OUTPUTS = {{\n{lines}}}"]
        if is_table:
            remark = (
                f"A token's class is memorised, and read from what the model says of it in a fixed prompt: {shown}."
            )
            code = "class_of({0})"
            definitions.append(
                "def class_of(token):\n"
                f'    return [name for name, entry in OUTPUTS.items() if entry == lookup("{lookup}", token)][0]'
            )
        else:
            remark = f"The lab reads a token's class from the model's activation for that token alone: {shown}."
            code = f'lookup("{lookup}", {{0}})'
        definitions[0] = f"{comment(remark)}\n{definitions[0]}"

        words = [re.sub(r"\W+", "_", name.removeprefix("takes ")).strip("_") for name in sorted(self.members)]
        name = "_or_".join(words) if len(words) == 2 and all(map(str.isidentifier, words)) else "{0}_class"
        of_token = Operation("token", ("token",), code, None, name, "the class of {0}", 1, tuple(definitions))
        code = "OUTPUTS[{0}]" + ("[{1}]" if len(keys) > 1 else "")
        takes = tuple(key.result for key in keys)
        about = "the word that goes with {0}" + (" and {1}" if len(keys) > 1 else "")
        output = Operation("output", takes, code, None, "answer", about, keeps_all=len(keys) == 1)
        return output(of_token(keys[0]), *keys[1:])
