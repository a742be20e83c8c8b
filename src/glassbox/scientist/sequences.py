"""Finds the sequences in a table whose outputs are keys again, and lines them up by intervention.

Each chain of the table is a *kind* of sequence. To learn which items of two kinds have the same *index*, the model is
given one kind's item with the subspace of kinds patched from another. What it then says has that index plus one.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from glassbox.records.primitives import PatchedOutput
from glassbox.scientist.constants import MAJORITY, MAX_SEQUENCE_GAP
from glassbox.scientist.observations import Observation
from glassbox.scientist.rules.kinds import marked
from glassbox.scientist.rules.language import LAST
from glassbox.scientist.rules.printing import function
from glassbox.scientist.rules.terms import Operation, Term

KIND, INDEX = "kind", "index"
_NUMERALS = "numerals"
_RUN = 3
"""The model is taken to count down where so many items descend."""
_AT_EVERY_POSITION = "tokens, prompt, position"


@dataclass(frozen=True)
class Sequences:
    chains: Mapping[str, Sequence[str]]
    starts: Mapping[str, int]
    """The index of each chain's first item."""
    cycles: Sequence[str] = ()
    """These chains begin again after their last item."""
    counts_down: bool = False
    """Whether the model continues a descending run downwards."""

    @classmethod
    def of(cls, table: Mapping[str, str], prompts: Sequence[Sequence[str]]) -> "Sequences | None":
        """Return None unless most outputs are keys, in several chains. One chain says no more than its table.

        Each prompt ends at its key, and earlier items may fill gaps.
        """
        if sum(output in table and output != key for key, output in table.items()) <= MAJORITY * len(table):
            return None
        following = dict(table)
        for gap in range(1, MAX_SEQUENCE_GAP + 1):
            for back in range(gap, min(map(len, prompts)), gap):
                links = [(prompt[-1 - back], prompt[-1 - back + gap]) for prompt in prompts]
                if sum(following.get(one) == other for one, other in links) <= MAJORITY * len(links):
                    break
                following = dict(links) | following

        chains, starts, taken = {}, {}, set()
        firsts = [item for item in following if item not in following.values()]
        for item in [*firsts, *following]:  # A cycle has no first item.
            chain = []
            while item is not None and item not in taken:
                chain.append(item)
                taken.add(item)
                item = following.get(item)  # type: ignore[assignment]
            counts = chain and all(each.strip().isdecimal() for each in chain)
            if counts and all(int(other) == int(one) + 1 for one, other in pairwise(chain)):
                chains[_NUMERALS], starts[_NUMERALS] = chain, int(chain[0])
            elif len(chain) > 1:
                name = ", ".join(each.strip() for each in chain[:2])
                chains[name], starts[name] = chain, 1
        if len(chains) < 2 or max(map(len, chains.values())) <= 2:  # Pairs, such as opposites, have no order.
            return None
        return cls(chains, starts, [name for name, chain in chains.items() if following.get(chain[-1]) == chain[0]])

    def _place(self, token: str) -> tuple[str, int] | None:
        if _NUMERALS in self.chains and token.strip().isdecimal():
            return _NUMERALS, int(token)
        places = ((name, chain.index(token)) for name, chain in self.chains.items() if token in chain)
        return next(((name, self.starts[name] + at) for name, at in places), None)

    def lined_up(self, outputs: Sequence[PatchedOutput], items: Mapping[int, str]) -> "Sequences":
        """Shift each chain by what most patches between it and a settled one say. `items` has each row's last."""
        votes: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
        for output in outputs:
            before, after = self._place(items.get(output.base, "")), self._place(output.said)
            if before and after and before[0] != after[0]:
                votes[before[0], after[0]][before[1] + 1 - after[1]] += 1
                votes[after[0], before[0]][after[1] - 1 - before[1]] += 1
        votes = {pair: counts for pair, counts in votes.items() if max(counts.values()) > MAJORITY * counts.total()}
        shifts = {_NUMERALS if _NUMERALS in self.chains else next(iter(self.chains)): 0}
        while links := [pair for pair in votes if pair[0] in shifts and pair[1] not in shifts]:
            settled, other = max(links, key=lambda pair: max(votes[pair].values()))
            shifts[other] = shifts[settled] + votes[settled, other].most_common(1)[0][0]
        return replace(self, starts={name: start + shifts.get(name, 0) for name, start in self.starts.items()})

    def with_direction(self, observations: Sequence[Observation]) -> "Sequences":
        """Find out from the prompts whose last items descend whether the model then counts down."""
        goes_down = []
        for row in observations:
            places = list(filter(None, map(self._place, row.tokens)))[-_RUN:]
            if len(places) == _RUN and all(one == (kind, index + 1) for one, (kind, index) in pairwise(places)):
                goes_down.append(self._place(row.said) == (places[-1][0], places[-1][1] - 1))
        return replace(self, counts_down=sum(goes_down) > MAJORITY * len(goes_down))

    @property
    def last_item(self) -> Term:
        lines = [
            f"    {name!r}: { {item: self.starts[name] + at for at, item in enumerate(chain)}!r},\n"
            for name, chain in self.chains.items()
            if name != _NUMERALS
        ]
        table = f"# These orders are memorised.\nSEQUENCES = {{\n{''.join(lines)}}}"
        body = self._of_numerals("token.strip().isdecimal()", f'"{_NUMERALS}"')
        body.append("return next((name for name, items in SEQUENCES.items() if token in items), None)")
        compute = partial(marked, test=lambda token: self._place(token) is not None)
        definitions = (table, function("kind_of", "", body, "token"))
        about = "item of a sequence"
        return LAST(Operation("positions", (), "kind_of({token})", compute, "item", about, 1, definitions)())

    @property
    def term(self) -> Term:
        """Return the item that follows the last one."""
        about = "The sequence that a token belongs to."
        steps = {KIND: function(KIND, about, ["return kind_of(tokens[position])"], _AT_EVERY_POSITION)}
        body = self._of_numerals("token.strip().isdecimal()", "int(token)")
        body.append("return SEQUENCES[kind_of(token)][token] if kind_of(token) else None")
        about = "A token's place in its sequence."
        steps[INDEX] = function(INDEX, about, ["token = tokens[position]", *body], _AT_EVERY_POSITION)

        body = [
            "if tokens[at + 1 : at + 2] and tokens[at + 1] in tokens[at + 2 :]:",
            "    return None  # The list goes on with something that is no known item.",
            "name, place = kind(tokens, prompt, at), index(tokens, prompt, at) + 1",
        ]
        if self.counts_down:
            body += [
                "earlier = [index(tokens, prompt, i) for i in range(at) if kind_of(tokens[i])]",
                "if earlier[-2:] == [place + 1, place]:",
                "    place -= 2  # The items descend.",
            ]
        space = '" " + ' if self.chains.get(_NUMERALS, [""])[0].startswith(" ") else ""
        body += self._of_numerals(f'name == "{_NUMERALS}"', f"{space}str(place)")
        if self.cycles:
            body += [
                f"if name in {list(self.cycles)!r}:",
                "    first = min(SEQUENCES[name].values())",
                "    place = first + (place - first) % len(SEQUENCES[name])",
            ]
        body.append("return next((item for item, its in SEQUENCES[name].items() if its == place), None)")
        definitions = (*steps.values(), function("following", "", body, "tokens, prompt, at"))
        about = "the item that follows {0}" + (", downwards if the items descend" if self.counts_down else "")
        code = "following(tokens, prompt, {0})"
        operation = Operation("output", ("position",), code, None, "successor", about, 1, definitions, tuple(steps))
        return operation(self.last_item)

    def _of_numerals(self, condition: str, value: str) -> list[str]:
        return [f"if {condition}:", f"    return {value}"] if _NUMERALS in self.chains else []
