"""Builds the interventions that patch or ablate sites of any kind, or the complement of a circuit."""

from collections.abc import Iterable, Sequence
from functools import cache

from glassbox.core.plan import Intervention, PathPatch, SourceRuns, Variant
from glassbox.core.sites import Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.site_kinds import by_kind


class Patcher:
    """Replaces sites' activations on some prompts with those of a source: other runs, or None for zero."""

    def __init__(self, context: ExperimentContext, prompts: Prompts, source: SourceRuns | None) -> None:
        self._prompts = prompts
        self._source = source
        self._kind = cache(lambda kind: kind(context))  # A kind caches what its variants share.

    def of(self, sites: Iterable[Site]) -> Variant:
        """Patch these sites."""
        interventions: list[Intervention | PathPatch] = []
        for kind, members in by_kind(sites).items():
            interventions += self._kind(kind).interventions(members, self._prompts, self._source)
        return tuple(interventions)

    def around(self, circuit: Sequence[Site]) -> Variant:
        """Patch the circuit's complement, so that the circuit runs alone."""
        return self.keeping(circuit, kept=circuit)

    def empty(self, circuit: Sequence[Site]) -> Variant:
        """Patch the circuit and its complement, which leaves the empty circuit."""
        return self.keeping(circuit, kept=[])

    def leave_one_out(self, circuit: Sequence[Site], alone: Variant) -> tuple[list[Variant], Variant]:
        """Return one variant for the circuit without each member, and the background interventions that they all need.

        `alone` is the result of `around`. As a background, it lets the backend share one base run between the variants.
        """
        if all(kind.ablations_compose for kind in by_kind(circuit)):
            return [self.of([member]) for member in circuit], alone
        return [self.keeping(circuit, [site for site in circuit if site != member]) for member in circuit], ()

    def keeping(self, circuit: Sequence[Site], kept: Sequence[Site]) -> Variant:
        """Patch everything of the circuit's kinds but some of its members."""
        kept_by_kind = by_kind(kept)
        interventions: list[Intervention | PathPatch] = []
        for kind, members in by_kind(circuit).items():
            spared = kept_by_kind.get(kind, [])
            interventions += self._kind(kind).complement(members, spared, self._prompts, self._source)
        return tuple(interventions)
