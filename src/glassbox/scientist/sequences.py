"""Finds the sequences in a table whose outputs are keys again, and lines them up by intervention.

Each chain of the table is a *kind* of sequence. To learn which items of two kinds have the same *index*, the model is
given one kind's item with the subspace of kinds patched from another. What it then says has that index plus one.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from glassbox.records.primitives import PatchedOutput
from glassbox.scientist.constants import MAJORITY, MAX_SEQUENCE_GAP
from glassbox.scientist.lexicon import comment
from glassbox.scientist.rules.terms import Operation, Term

KIND, INDEX = "kind", "index"
_NUMERALS = "numerals"
_STEPS = """\
def kind_of(token):
    {numerals}return next((name for name, items in SEQUENCES.items() if token in items), None)


def kind(tokens, prompt, position):
    \"\"\"The sequence that a token belongs to.\"\"\"
    return kind_of(tokens[position])


def index(tokens, prompt, position):
    \"\"\"A token's place in its sequence, which is the same for like items of all kinds.\"\"\"
    token = tokens[position]
    {numeral_index}return SEQUENCES[kind_of(token)][token] if kind_of(token) else None


def item(of_kind, at):
    {numeral_item}places = SEQUENCES[of_kind]
    {cycles}return [token for token, place in places.items() if place == at][0]"""


@dataclass(frozen=True)
class Sequences:
    chains: Mapping[str, Sequence[str]]
    starts: Mapping[str, int]
    """The index of each chain's first item."""
    cycles: Sequence[str] = ()
    """These chains begin again after their last item."""

    @classmethod
    def of(cls, table: Mapping[str, str], prompts: Sequence[Sequence[str]]) -> "Sequences | None":
        """Return None unless most outputs are keys. Each prompt ends at its key, and earlier items may fill gaps."""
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
        if not chains or max(map(len, chains.values())) <= 2:  # Pairs, such as opposites, have no order.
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

    def term(self, memorised: Term) -> Term:
        """Return the next item. For a token of no known sequence, the memorised table serves."""
        (key,) = memorised.arguments
        remark = comment("These orders are memorised. A token of none of them is looked up in the table.")
        if len(self.chains) == 1:
            (chain,) = self.chains.values()
            code = f"SEQUENCE[SEQUENCE.index({{0}}) + 1] if {{0}} in SEQUENCE[:-1] else {memorised.operation.code}"
            definitions = (*memorised.operation.definitions, f"{remark}\nSEQUENCE = {list(chain)!r}")
            about = "the item that comes after {0}, in a memorised sequence"
            return replace(memorised.operation, code=code, name="successor", about=about, definitions=definitions)(key)

        lines = [
            f"    {name!r}: { {item: self.starts[name] + at for at, item in enumerate(chain)}!r},\n"
            for name, chain in self.chains.items()
            if name != _NUMERALS
        ]
        parts = dict.fromkeys(("numerals", "numeral_index", "numeral_item"), "")
        if _NUMERALS in self.chains:
            space = '" " + ' if self.chains[_NUMERALS][0].startswith(" ") else ""
            parts = {
                "numerals": f'if token.strip().isdecimal():\n        return "{_NUMERALS}"\n    ',
                "numeral_index": f'if kind_of(token) == "{_NUMERALS}":\n        return int(token)\n    ',
                "numeral_item": f'if of_kind == "{_NUMERALS}":\n        return {space}str(at)\n    ',
            }
        parts["cycles"] = ""
        if self.cycles:
            wrapped = "at = min(places.values()) + (at - min(places.values())) % len(places)"
            parts["cycles"] = f"if of_kind in {list(self.cycles)!r}:\n        {wrapped}\n    "
        code = "item(kind(tokens, prompt, {0}), index(tokens, prompt, {0}) + 1) if kind_of(tokens[{0}]) else "
        code += memorised.operation.code.format("tokens[{0}]")
        sequences = f"{remark}\nSEQUENCES = {{\n{''.join(lines)}}}"
        definitions = (*memorised.operation.definitions, sequences, _STEPS.format(**parts))
        about = "the item that comes after {0}, in its own sequence"
        operation = Operation("output", ("position",), code, None, "successor", about, 1, definitions)
        return replace(operation, token_steps=(KIND, INDEX))(*key.arguments)
