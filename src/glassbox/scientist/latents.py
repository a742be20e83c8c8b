"""Replaces a table by sequences, where it consists of them, and seeks their kind and index in a subspace."""

from collections.abc import Sequence
from operator import eq

from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import MAX_DAS_RANK, NEARLY_ALL
from glassbox.scientist.observations import Observation
from glassbox.scientist.places import Places
from glassbox.scientist.rules.fits import Rule
from glassbox.scientist.rules.language import TOKEN
from glassbox.scientist.sequences import INDEX, KIND, Sequences
from glassbox.scientist.sites import find_subspaces, layers_for_tokens, probe
from glassbox.scientist.theory import Theory


def with_sequences(theory: Theory, observations: Sequence[Observation]) -> Theory | None:
    """Return a theory of sequences, if the rule's table consists of them and its key is their last item."""
    key, *others = theory.rule.term.arguments
    at = theory.places.indices.get(key.arguments[0]) if theory.rule.table and key.operation == TOKEN else None
    if not at or others or not theory.rule.table:
        return None
    working = [row for row in observations if row.source == "working"]
    table = {item: output for (item,), output in theory.rule.table.items()}
    sequences = Sequences.of(table, [row.tokens[: index + 1] for row, index in zip(working, at, strict=True)])
    if not sequences:
        return None
    theory = _theory_of(sequences.with_direction(observations), working)
    last_items = theory.places.indices.get(theory.rule.term.arguments[0], ())
    return theory if sum(map(eq, at, last_items)) >= NEARLY_ALL * len(at) else None


def _theory_of(sequences: Sequences, working: Sequence[Observation]) -> Theory:
    term = sequences.term
    return Theory(Rule(term), Places([term], working), sequences=sequences)


def with_kind_and_index(client: LabClient, theory: Theory, working: Sequence[Observation]) -> Theory:
    """Line several sequences up by intervention, and align their two steps."""
    sequences, layers = theory.sequences, layers_for_tokens(client)
    if not sequences:
        return theory
    patched = probe(client, theory.draft, KIND, layers[:1])
    if patched and patched.outputs:
        at = theory.places.indices[theory.rule.term.arguments[0]]
        items = {row.row: row.tokens[index] for row, index in zip(working, at, strict=True)}
        theory = _theory_of(sequences.lined_up(patched.outputs, items), working)
    for name in (KIND, INDEX):
        values = len(sequences.chains) if name == KIND else max(map(len, sequences.chains.values()))
        found = find_subspaces(client, theory.draft, name, layers, rank=min(values, MAX_DAS_RANK))
        theory = theory.aligned(name, found[0]) if found else theory
    return theory
