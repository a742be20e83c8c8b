"""Writes a selector for where each head of the circuit attends, and tests those in place of the heads' attention."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from glassbox.core.sites import Head, Site, position_name
from glassbox.core.thresholds import BEYOND_MEAN_PATTERN, MIN_ATTENTION, RECOVERED_KL, SAME_OUTPUT
from glassbox.records.primitives import AttentionRecord, ReplacementRecord
from glassbox.scientist.carriers import tested, with_previous_tokens
from glassbox.scientist.circuits import Circuit, is_faithful
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import PATTERN_SCORE, RESERVE_AFTER_DETAIL, ROUNDS, ROWS
from glassbox.scientist.rules.language import AFTER_MATCH, AFTER_TWO_MATCHES, PREVIOUS_STEP
from glassbox.scientist.rules.printing import definitions, function, selector_body
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.theory import Selector, Theory

_MATCHING = "after_same_token"
_RELATIONS = {
    "previous_token": ("previous_token", "key.position == query.position - 1"),
    "itself": ("itself", "key.position == query.position"),
    "duplicate_token": ("same_token", "key.token == query.token and 0 < key.position < query.position"),
}


@dataclass(frozen=True)
class _Choice:
    """A head could attend by this selector, which accounts for this much of its attention."""

    name: str
    about: str
    lines: tuple[str, ...]
    weight: float
    definitions: tuple[str, ...] = ()
    is_at_end: bool = False
    reads_step: bool = False


def with_selectors(
    client: LabClient, theory: Theory, circuit: Circuit, attention: AttentionRecord
) -> tuple[Theory, Circuit]:
    """Return the theory with selectors, if they can stand in for the attention. Heads without one go, if they can."""
    if not theory.places.move_within_templates or not client.offers(ReplacementRecord):
        return theory, circuit
    client.say("Trying selectors in place of the attention")
    heads: list[Site] = [site for site in circuit.sites if isinstance(site, Head)]
    chosen = {head: _best_choices(theory, head, attention) for head in heads}
    for _ in range(ROUNDS):
        explained = {head.at(None) for head in heads if chosen[head]}
        rest = [site for site in circuit.sites if not isinstance(site, Head) or site.at(None) in explained]
        selecting = _selecting(client, theory, chosen)
        record = _replace(client, selecting, rest) if selecting.selectors else None
        if not record or not record.doubtful:
            break
        chosen = {
            head: [choice for choice in choices if (choice.name, head.stem) not in record.doubtful]
            for head, choices in chosen.items()
        }
    if not record:
        return theory, circuit

    id, summary = record.id, record.summary
    stands_in = summary.recovered >= RECOVERED_KL and summary.beyond_mean_pattern >= BEYOND_MEAN_PATTERN
    client.write(
        "finding",
        f"In place of the circuit's attention, the selectors recover {{{id}.summary.recovered}} of the KL, "
        f"and give the same output on {{{id}.summary.same_output}} of rows."
        + ("" if stands_in else " That is too little, or no more than the mean pattern does, so they are left out."),
    )
    if not stands_in:
        return theory, circuit
    may_explain = summary.same_output >= SAME_OUTPUT - (1 - SAME_OUTPUT)
    # Verification holds a step to the attention of the heads that read it, so selectors could cost it its confirmation.
    for name, alignment in selecting.alignments.items():
        selecting = tested(client, selecting, name)
        if alignment.is_confirmed and not (name in selecting.alignments and selecting.alignments[name].is_confirmed):
            return theory, circuit
    # Without those heads, the others may be needed at more positions.
    everywhere = {
        site.at(None): circuit.effects[site] for site in sorted(rest, key=lambda at: abs(circuit.effects[at]))
    }
    for effects in ({site: circuit.effects[site] for site in rest}, everywhere):
        if (
            len(rest) < len(circuit.sites)
            and may_explain
            and is_faithful(client, list(effects), **theory.places.program)
        ):
            circuit = replace(circuit, effects=effects)
            break
    return selecting, circuit


def _best_choices(theory: Theory, head: Site, attention: AttentionRecord) -> list[_Choice]:
    """Return the selector that gets most of a head's attention, if any gets some, and others that get a part."""
    choices = sorted(_choices(theory, head, attention), key=lambda choice: -choice.weight)
    notable = [
        choice for choice in choices if choice.weight >= (MIN_ATTENTION / 2 if choice is choices[0] else MIN_ATTENTION)
    ]
    # A head's lesser targets need not move with a step, so only its best selector may read one.
    plain = [choice for choice in notable[1:] if not choice.reads_step]
    return list({choice.name: choice for choice in (*notable[:1], *plain)}.values())


def _choices(theory: Theory, head: Site, attention: AttentionRecord) -> Iterator[_Choice]:
    assert attention.relations and attention.attends
    # The rule's places are read from the last token, even by a head that is kept at every position.
    relations, attends = attention.relations[head.name], attention.attends[head.at(head.position or -1).name]
    # Most tokens match nothing, so a mean over all queries understates a head that matches at the last one.
    at_end = attention.relations[head.at(head.position or -1).name]
    relations = relations | {each: max(relations[each], at_end[each]) for each in ("duplicate_token", "induction")}
    for relation, (name, test) in _RELATIONS.items():
        yield _Choice(name, "", (f"return {test}",), relations[relation])
    operations = {part.operation for part in theory.rule.term.parts()}
    needed: tuple[str, ...]
    if AFTER_TWO_MATCHES in operations:
        test, needed = "key.preceding[-1:] == [query.token.strip()]", ()
    else:
        test, needed = "key.previous == query.token.strip()", (PREVIOUS_STEP,)
    yield _Choice(_MATCHING, "", (f"return {test} and key.position < query.position",), relations["induction"], needed)

    places = theory.places
    for term in places.indices if head.position in (None, -1) else ():
        marked = theory.with_steps(term)
        lines = None if term.operation in (AFTER_MATCH, AFTER_TWO_MATCHES) else selector_body(marked)
        read = [theory.alignments.get(part.operation.name) for part in _read_steps(marked)]
        is_upstream = all(alignment and all(site.layer < head.layer for site in alignment.sites) for alignment in read)
        weight = attends.get(position_name(places.of(term) or 0), 0)
        # A faint head need not move with a step.
        can_select = lines and is_upstream and (weight >= PATTERN_SCORE or not read)
        if lines and can_select and places.of(term) != -1:
            about = f"A head attends to {places.names.about(term)}."
            yield _Choice(
                f"to_{places.names.of(term)}", about, tuple(lines), weight, tuple(definitions([term])), True, bool(read)
            )
        # A head that cannot see the step, or looks where no selector can, may attend to all tokens of a kind.
        kind = next((part for part in term.parts() if part.result == "positions" and not part.arguments), None)
        if kind and not can_select:
            test = kind.operation.code.format(i="key.position", token="key.token", end="query.position")
            name = f"to_any_{kind.operation.name}"
            yield _Choice(name, "", (f"return {test}",), weight, kind.operation.definitions, True)


def _read_steps(term: Term) -> list[Term]:
    if term.operation.is_step:
        return [term]
    return [step for argument in term.arguments for step in _read_steps(argument)]


def _selecting(client: LabClient, theory: Theory, chosen: Mapping[Site, list[_Choice]]) -> Theory:
    """Add the selectors, and the step that a matching one reads."""
    heads: dict[str, list[Site]] = defaultdict(list)
    for head, choices in chosen.items():
        for choice in choices:
            heads[choice.name].append(head.at(-1 if choice.is_at_end else None))
    selectors = {
        choice.name: Selector(
            function(choice.name, choice.about, choice.lines, "query, key"),
            list(dict.fromkeys(heads[choice.name])),
            choice.definitions,
        )
        for choices in chosen.values()
        for choice in choices
    }
    theory = replace(theory, selectors=selectors)
    if _MATCHING in selectors and selectors[_MATCHING].definitions and "previous" not in theory.alignments:
        return with_previous_tokens(client, theory, "previous", selectors[_MATCHING].heads)
    return theory


def _replace(client: LabClient, theory: Theory, circuit: list[Site]) -> ReplacementRecord | None:
    return client.try_to_run(
        ReplacementRecord,
        reserve=RESERVE_AFTER_DETAIL,
        predict=theory.source(circuit),
        selectors=theory.selector_heads,
        circuit=[site for site in circuit if isinstance(site, Head)],
        rows=client.rows(ROWS),
    )
