"""Replaces a memorised table by latent variables, where the model is found to hold them in a subspace."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from glassbox.core.thresholds import Thresholds
from glassbox.scientist.carriers import alignment_of, find_subspace, layers_for_tokens, probe
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import MAX_DAS_RANK, NEARLY_ALL
from glassbox.scientist.lexicon import Classes, read_table
from glassbox.scientist.observations import Observation
from glassbox.scientist.rivals import counterexamples
from glassbox.scientist.rules.language import TOKEN
from glassbox.scientist.rules.outputs import table_of
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.sequences import INDEX, KIND, Sequences
from glassbox.scientist.theory import Theory
from glassbox.scientist.word_classes import read_from_activation, with_unseen_keys


def with_latent_variables(client: LabClient, theory: Theory, working: Sequence[Observation]) -> Theory:
    if theory.rule.term.operation.is_word_class:
        return _with_word_class(client, theory)
    if not theory.table or not theory.rule.table:
        return theory
    classes = Classes(theory.table.entries)
    if classes.are_latent:
        return _with_classes(client, theory, classes)
    table = {key[0]: output for key, output in theory.rule.table.items() if len(key) == 1}
    at = theory.places.indices[theory.rule.term.arguments[0].arguments[0]]
    prompts = {row.row: row.tokens[: index + 1] for row, index in zip(working, at, strict=True)}
    sequences = Sequences.of(table, list(prompts.values())) if table else None
    if sequences:
        return _with_sequences(client, theory, sequences, {row: prompt[-1] for row, prompt in prompts.items()})
    if theory.table.summary.agreement < Thresholds().agreement:
        text = "A table of the working rows gives the output, but the model's answer depends on the rest of the prompt"
        client.write(
            "finding", f"{text}: in a fixed one it agrees on {{{theory.table.id}.summary.agreement:%}} of rows."
        )
        return _with_term(theory, _seen_first(theory.rule.term, theory.rule.table))
    client.write(
        "finding",
        f"The output is memorised: a table of {{{theory.table.id}.summary.size}} entries, read in fixed prompts, gives "
        f"the model's output on {{{theory.table.id}.summary.agreement:%}} of rows.",
    )
    return theory


def _seen_first(lookup: Term, table: Mapping[tuple[Any, ...], str]) -> Term:
    """Print what the working rows show, and leave only the keys that they lack to the fixed prompt."""
    seen = table_of(lookup.arguments, table).operation
    key = "({0}, {1})" if len(lookup.arguments) > 1 else "{0}"
    code = f"{seen.code} if {key} in TABLE else {lookup.operation.code}"
    return replace(seen, code=code, definitions=(*seen.definitions, *lookup.operation.definitions))(*lookup.arguments)


def _with_term(theory: Theory, term: Term) -> Theory:
    return replace(theory, rule=replace(theory.rule, term=term))


def _with_classes(client: LabClient, theory: Theory, classes: Classes) -> Theory:
    assert theory.table
    client.write("finding", f"By their effect, the tokens fall into {{{theory.table.id}.summary.classes}} classes.")
    keys = theory.rule.term.arguments
    by_table = _with_term(theory, classes.term(keys, theory.table.params["name"], is_table=True))
    return _with_subspace(client, by_table, len(classes.members), partial(classes.term, keys, is_table=False))


def _with_word_class(client: LabClient, theory: Theory) -> Theory:
    term, table = theory.rule.term, theory.rule.table
    keys = term.arguments[0].arguments
    if not table or [key.operation for key in keys] != [TOKEN] or theory.places.of(keys[0].arguments[0]) is None:
        return theory
    if record := read_table(client, theory, keys):
        theory = _with_term(theory, with_unseen_keys(term, record.params["name"]))
    return _with_subspace(client, theory, len(set(table.values())), partial(read_from_activation, term, table=table))


def _with_subspace(client: LabClient, by_table: Theory, count: int, with_lookup: Callable[[str], Term]) -> Theory:
    """Read the class off the token's activation, if that holds for seen and unseen tokens. Else the table gives it."""
    of_token = by_table.rule.term.arguments[0]
    name = by_table.name_of(of_token)
    position = by_table.places.of(of_token.arguments[0].arguments[0])
    sites = [layer.at(position) for layer in layers_for_tokens(client)]
    found = find_subspace(client, by_table, name, sites, count - 1)
    alignment = alignment_of(client, found)
    if not found or not alignment:
        return by_table
    if found.lookup and not found.lookup.misread:
        by_activation = _with_term(by_table, with_lookup(found.params["name"]))
        attack = counterexamples(client, by_activation)
        if not attack or attack.summary.agreement >= NEARLY_ALL:
            return by_activation.aligned(name, alignment)
    return by_table.aligned(name, alignment)


def _with_sequences(client: LabClient, theory: Theory, sequences: Sequences, items: Mapping[int, str]) -> Theory:
    memorised = theory.rule.term
    client.say(f"The table is {len(sequences.chains)} sequences")
    if len(sequences.chains) == 1:
        return _with_term(theory, sequences.term(memorised))
    guarded = replace(theory, rule=replace(theory.rule, fails=True))
    layers = layers_for_tokens(client)
    patched = probe(client, _with_term(guarded, sequences.term(memorised)), KIND, layers[:1])
    if patched and patched.outputs:
        sequences = sequences.lined_up(patched.outputs, items)
    theory = _with_term(guarded, sequences.term(memorised))
    for name in (KIND, INDEX):
        values = len(sequences.chains) if name == KIND else max(map(len, sequences.chains.values()))
        alignment = alignment_of(client, find_subspace(client, theory, name, layers, rank=min(values, MAX_DAS_RANK)))
        theory = theory.aligned(name, alignment) if alignment else theory
    return theory
