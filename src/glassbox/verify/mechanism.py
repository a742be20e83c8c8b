"""Whether the model computes the program's steps where the hypothesis says that it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.lab.bench import Bench
from glassbox.lab.programs.interchange import FEWEST_PAIRS, Interchange, interchange
from glassbox.lab.programs.sandbox import Sandbox

Status = Literal["confirmed", "refuted", "untested"]


@dataclass(frozen=True)
class Variable:
    name: str
    sites: Sequence[Site]
    claim: str
    """Identifies this step of this program at these sites, across attempts."""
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
                f"it needs {FEWEST_PAIRS} pairs that change the output and as many that do not, and has {found.pairs}",
            )
        if found.control and found.control.value >= threshold:
            return "untested", "other sites serve as well, so the test does not single these out"
        return "confirmed", "the model follows it under interchange"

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
    for name, sites in variables.items():
        places = sorted({(site.point, unit, str(site.position)) for site in sites for unit in site.units})
        claim = f"{sandbox.program.identity(name)} {' '.join(f'{p.kind}{p.layer}.{u}@{at}' for p, u, at in places)}"
        if outside := [site.name for site in sites if not _lies_in(site, circuit)]:
            found = Interchange(untestable=f"{outside[0]} is not in the circuit")
        else:
            found = interchange(bench, sandbox, name, sites, seed)
        refuted_in = [entry["id"] for entry in earlier if claim in entry["refuted"].values()]
        examined.append(Variable(name, sites, claim, found, refuted_in))
    return examined


def overall(variables: Sequence[Variable], threshold: float) -> Status:
    statuses = {variable.status(threshold)[0] for variable in variables}
    return "refuted" if "refuted" in statuses else "confirmed" if statuses == {"confirmed"} else "untested"


def _lies_in(site: Site, circuit: Sequence[Site]) -> bool:
    members = [each for each in circuit if each.point == site.point and each.position in (None, site.position)]
    return set(site.units) <= {unit for member in members for unit in member.units}
