"""Replaces a memorised table by sequences, where it consists of them, and seeks their kind and index in a subspace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import MAX_DAS_RANK
from glassbox.scientist.observations import Observation
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.sequences import INDEX, KIND, Sequences
from glassbox.scientist.sites import alignment_of, find_subspace, layers_for_tokens, probe
from glassbox.scientist.theory import Theory


def sequences_of(theory: Theory, working: Sequence[Observation]) -> tuple[Sequences, dict[int, str]] | None:
    """Return the sequences that a rule's table consists of, if it does, and each row's key."""
    table = {key[0]: output for key, output in (theory.rule.table or {}).items() if len(key) == 1}
    if not theory.table or not table:
        return None
    at = theory.places.indices[theory.rule.term.arguments[0].arguments[0]]
    prompts = {row.row: row.tokens[: index + 1] for row, index in zip(working, at, strict=True)}
    sequences = Sequences.of(table, list(prompts.values()))
    return (sequences, {row: prompt[-1] for row, prompt in prompts.items()}) if sequences else None


def with_latent_variables(client: LabClient, theory: Theory, working: Sequence[Observation]) -> Theory:
    if found := sequences_of(theory, working):
        return _with_sequences(client, theory, *found)
    if theory.table:
        client.write(
            "finding",
            f"The output is memorised: a table of {{{theory.table.id}.summary.size}} entries, read in fixed prompts, "
            f"gives the model's output on {{{theory.table.id}.summary.agreement:%}} of rows.",
        )
    return theory


def _with_term(theory: Theory, term: Term) -> Theory:
    return replace(theory, rule=replace(theory.rule, term=term))


def _with_sequences(client: LabClient, theory: Theory, sequences: Sequences, items: Mapping[int, str]) -> Theory:
    memorised = theory.rule.term
    client.say(f"The table is {len(sequences.chains)} sequences")
    if len(sequences.chains) == 1:
        return _with_term(theory, sequences.term(memorised))
    guarded = replace(theory, rule=replace(theory.rule, fails=True))
    layers = layers_for_tokens(client)
    patched = probe(client, _with_term(guarded, sequences.term(memorised)).draft, KIND, layers[:1])
    if patched and patched.outputs:
        sequences = sequences.lined_up(patched.outputs, items)
    theory = _with_term(guarded, sequences.term(memorised))
    for name in (KIND, INDEX):
        values = len(sequences.chains) if name == KIND else max(map(len, sequences.chains.values()))
        alignment = alignment_of(
            client, find_subspace(client, theory.draft, name, layers, rank=min(values, MAX_DAS_RANK))
        )
        theory = theory.aligned(name, alignment) if alignment else theory
    return theory
