"""Replaces a memorised table by latent variables, where the model is found to hold them in a subspace."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from glassbox.core.thresholds import SHIFTED_AGREEMENT
from glassbox.scientist.carriers import find_subspace, layers_for_tokens
from glassbox.scientist.client import LabClient
from glassbox.scientist.lexicon import Classes
from glassbox.scientist.observations import Observation
from glassbox.scientist.rivals import counterexamples
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.sequences import INDEX, KIND, Sequences
from glassbox.scientist.theory import Theory, Tie


def with_latent_variables(client: LabClient, theory: Theory, working: Sequence[Observation]) -> Theory:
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
    client.write(
        "finding",
        f"The output is memorised: a table of {{{theory.table.id}.summary.size}} entries, read in fixed prompts, gives "
        f"the model's output on {{{theory.table.id}.summary.agreement:%}} of rows.",
    )
    return theory


def _with_term(theory: Theory, term: Term) -> Theory:
    return replace(theory, rule=replace(theory.rule, term=term))


def _with_classes(client: LabClient, theory: Theory, classes: Classes) -> Theory:
    """The class must be readable off one token, unseen ones too. If not, the table stays, and is called memorised."""
    assert theory.table
    client.say(f"The tokens fall into {len(classes.members)} classes by their effect")
    keys = theory.rule.term.arguments
    listed = _with_term(theory, classes.term(keys, None))
    listed = replace(listed, rule=replace(listed.rule, fails=True))
    name = listed.name_of(listed.rule.term.arguments[0])
    position = theory.places.of(keys[0].arguments[0])
    best = None
    for layer in layers_for_tokens(client):
        found = find_subspace(client, listed, name, [layer.at(position)])
        if found and found.summary.lookup:
            read = _with_term(theory, classes.term(keys, found.params["name"]))
            tie = Tie(client.parsed([found.summary.site or ""]), found.id)
            attack = counterexamples(client, read)
            agreement = attack.summary.agreement if attack else 1
            if not best or agreement > best[0]:
                best = agreement, read.tied(read.name_of(read.rule.term.arguments[0]), tie)
            if agreement >= (1 + SHIFTED_AGREEMENT) / 2:
                break
    text = f"By their effect, the tokens fall into {{{theory.table.id}.summary.classes}} classes."
    client.write("finding", text if best else f"{text} No subspace was found to carry them, so the table is memorised.")
    return best[1] if best else theory


def _with_sequences(client: LabClient, theory: Theory, sequences: Sequences, items: Mapping[int, str]) -> Theory:
    memorised = theory.rule.term
    client.say(f"The table is {len(sequences.chains)} sequences")
    if len(sequences.chains) == 1:
        return _with_term(theory, sequences.term(memorised))
    guarded = replace(theory, rule=replace(theory.rule, fails=True))
    layers = layers_for_tokens(client)
    probe = find_subspace(client, _with_term(guarded, sequences.term(memorised)), KIND, layers[:1], is_probe=True)
    if probe and probe.outputs:
        sequences = sequences.lined_up(probe.outputs, items)
    theory = _with_term(guarded, sequences.term(memorised))
    for name in (KIND, INDEX):
        found = find_subspace(client, theory, name, layers)
        if found:
            theory = theory.tied(name, Tie(client.parsed([found.summary.site or ""]), found.id))
    return theory
