"""Whether the model computes the program's steps where the hypothesis says that it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from glassbox.core.schema import Json
from glassbox.core.sites import Edge, Position, Site
from glassbox.core.thresholds import Thresholds
from glassbox.lab.bench import Bench
from glassbox.lab.edits import placed
from glassbox.lab.programs.interchange import FEWEST_PAIRS, Interchange, interchange
from glassbox.lab.programs.sandbox import Sandbox

Status = Literal["confirmed", "refuted", "untested"]


@dataclass(frozen=True)
class Variable:
    name: str
    sites: Sequence[Site]
    claim: str
    """Identifies this step of this program at these sites of these weights, across attempts."""
    found: Interchange
    refuted_in: Sequence[str]
    """Earlier attempts that refuted the same claim. Asking again until it passes does not help."""

    def status(self, threshold: float) -> tuple[Status, str]:
        found = self.found
        if self.refuted_in:
            return "refuted", f"it was refuted in {', '.join(self.refuted_in)}"
        if found.untestable or found.changed is None:
            return "untested", found.untestable or ""
        shares = zip(("change", "stay"), (found.changed, found.unchanged), found.pairs, strict=True)
        for should, share, pairs in shares:
            if share and share.value < threshold and pairs >= FEWEST_PAIRS:
                return (
                    "refuted",
                    f"the model follows it on {share.value:.2f} of the pairs where the output should {should}",
                )
        if min(found.pairs) < FEWEST_PAIRS:
            return (
                "untested",
                f"it needs {FEWEST_PAIRS} pairs that change the output and as many that do not, and has {found.pairs}; "
                "ask for more rows",
            )
        if found.control and found.control.value >= threshold:
            return "untested", "other sites serve as well, so the test does not single these out"
        return "confirmed", "the model follows it under interchange"

    @property
    def is_refuted(self) -> bool:
        """At the default threshold, so that moving it neither hides a refutation nor makes one."""
        return self.status(Thresholds().mechanism)[0] == "refuted"

    def json(self, threshold: float) -> Json:
        status, reason = self.status(threshold)
        found = self.found
        return {
            "sites": [site.name for site in self.sites],
            "status": status,
            "reason": reason,
            "changed": found.changed,
            "unchanged": found.unchanged,
            "control": found.control,
            "pairs": found.pairs,
            "claim": self.claim,
        }


def examine(
    bench: Bench,
    sandbox: Sandbox,
    variables: Mapping[str, Sequence[Site]],
    circuit: Sequence[Site],
    earlier: Sequence[Json],
    seed: str,
) -> list[Variable]:
    """`earlier` holds the notebook's earlier attempts."""
    examined = []
    senders = [Site(s.part.sender, s.part.units, s.position) for s in circuit if isinstance(s.part, Edge)]
    members = placed([*circuit, *senders])
    for name, sites in variables.items():
        places = sorted(single.at(at).name for single, positions in placed(sites).items() for at in positions)
        claim = " ".join([bench.backend.stamp.fingerprint, sandbox.program.identity(name), *places])
        if outside := [site.name for site in sites if not _lies_in(site, members)]:
            found = Interchange(
                untestable=f"{outside[0]} is not in the circuit, whose members' outputs must carry a step"
            )
        else:
            found = interchange(bench, sandbox, name, sites, seed)
        refuted_in = [entry["id"] for entry in earlier if claim in entry["refuted"].values()]
        examined.append(Variable(name, sites, claim, found, refuted_in))
    return examined


def overall(variables: Sequence[Variable], threshold: float) -> Status:
    statuses = {variable.status(threshold)[0] for variable in variables}
    return "refuted" if "refuted" in statuses else "confirmed" if statuses == {"confirmed"} else "untested"


def _lies_in(site: Site, members: Mapping[Site, set[Position]]) -> bool:
    """A direction or a feature lies in a circuit that holds its whole site, too."""
    whole = [members.get(Site.of(site.point), set())] * (site.kind in ("direction", "feature"))
    return all({None, site.position} & members.get(single, set()).union(*whole) for single in site.singles())
