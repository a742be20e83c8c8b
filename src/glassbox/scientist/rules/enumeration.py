"""Builds terms from the cheapest up, on a sample of prompts. One that has the values of a cheaper one is left out.

The sample holds edited prompts and counterexamples, so terms that the working rows cannot tell apart both stay.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, product

from glassbox.scientist.constants import DEAREST, MOST, MOST_BYTES, MOST_SCORED, MOST_TERMS
from glassbox.scientist.rules.language import EARLIER_COPY, TOKEN, VALUE
from glassbox.scientist.rules.terms import NO_NUMBER, Batch, Operation, Term, Type, Values

Built = tuple[Term, Values]


class Enumerator:
    """The batch's first `working` prompts are working rows. A term must be defined on most of those."""

    def __init__(self, batch: Batch, working: int, operations: Sequence[Operation]) -> None:
        self._batch = batch
        self._working = working
        self._operations = operations
        self._known: dict[tuple[Type, int], list[Built]] = defaultdict(list)
        self._seen: set[tuple[Type, int]] = set()
        self._work = 0.0
        """This is the share of the search's bounds that has been used."""

    def of_cost(self, cost: int) -> Iterator[Built]:
        """Yield the new terms of a cost, after the cheaper ones. The operations share that cost's work by turns."""
        choices = {operation: self._arguments(operation, cost - operation.cost) for operation in self._operations}
        while choices and self._work < cost / DEAREST:
            for operation in list(choices):
                of_turn = list(islice(choices[operation], MOST_SCORED))
                if not of_turn:
                    del choices[operation]
                for arguments in of_turn:
                    yield from self._built(operation, arguments, cost)

    def _built(self, operation: Operation, arguments: Sequence[Built], cost: int) -> Iterator[Built]:
        assert operation.compute
        values = operation.compute(self._batch, *(values for _, values in arguments))
        self._work += max(1 / MOST_TERMS, values.nbytes / MOST_BYTES)
        signature = operation.result, hash(values.tobytes())
        if signature in self._seen:
            return
        self._seen.add(signature)
        if not self._is_useful(operation.result, values[: self._working]):
            return
        built = Term(operation, tuple(term for term, _ in arguments)), values
        self._known[operation.result, cost].append(built)
        yield built
        # Reading a position costs nothing more. A token's earlier copy holds nothing new.
        if operation.result == "position" and operation != EARLIER_COPY:
            yield from self._built(TOKEN, [built], cost)
            yield from self._built(VALUE, [built], cost)

    def _is_useful(self, result: Type, values: Values) -> bool:
        """A value that never varies says nothing, unless it is a place to read from."""
        if result == "positions":
            return bool(values[:, :-1].any(1).mean() >= MOST)
        defined = values[values != (-1 if result in ("position", "token") else NO_NUMBER)]
        return len(defined) > MOST * len(values) and (result == "position" or defined.min() < defined.max())

    def _arguments(self, operation: Operation, cost: int) -> Iterator[tuple[Built, ...]]:
        """Yield every choice of arguments that costs exactly this much. Cheap sets come first, and else even costs."""
        splits = [each for each in product(range(1, cost + 1), repeat=len(operation.takes)) if sum(each) == cost]
        if operation.takes[:1] != ("positions",):
            splits.sort(key=lambda each: max(each, default=0))
        for costs in splits:
            yield from product(*(self._known[each] for each in zip(operation.takes, costs, strict=True)))
