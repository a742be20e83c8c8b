"""The built-in scientist's hold on one investigation: the tools, with a memory and an eye on the budget.

What the notebook already holds is read back, not run again. So a scientist that was stopped simply starts over.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.tools.lab import Lab

_KEPT_FOR_VERIFYING = 1


class Desk:
    def __init__(self, lab: Lab, investigation: str, dataset: Json, say: Say) -> None:
        self.say = say
        self._lab, self._name, self._dataset = lab, investigation, dataset
        first = lab.notebook_read(investigation=investigation)
        more = [lab.notebook_read(investigation=investigation, page=page) for page in range(2, first["pages"] + 1)]
        self._earlier = [entry for page in (first, *more) for entry in page["entries"]]
        self._left: int | None = first["budget"]["left"]
        model = first["model"]
        backend = lab.backend_capabilities(backend=model["backend"])["backends"][model["backend"]]
        self._offered = set(backend["primitives"])
        neurons = model["neurons"]
        self.neurons: list[int] = neurons if isinstance(neurons, list) else [neurons] * model["layers"]
        """In each layer."""

    def offers(self, primitive: str) -> bool:
        """Whether the backend has it, and has not refused it."""
        return primitive in self._offered

    def affords(self, experiments: int) -> bool:
        return self._left is None or self._left - _KEPT_FOR_VERIFYING >= experiments

    def tokens(self, rows: int) -> Json:
        """Free, and never read back: running it makes the lab check that the dataset's name still means these rows."""
        return self._lab.run_experiment("tokens", self._dataset, {"rows": rows}, investigation=self._name)

    def run(self, primitive: str, spare: int = 0, **params: Any) -> Json | None:
        """The reply, or None if the budget does not allow this experiment and `spare` more."""
        if earlier := self.recalled(primitive, params):
            return earlier
        if not self.affords(1 + spare):
            return None
        reply = self._lab.run_experiment(primitive, self._dataset, params, investigation=self._name)
        self._earlier.append({**reply, "kind": "experiment"})
        return self._spent(reply)

    def recalled(self, primitive: str, params: Json | None = None) -> Json | None:
        """The first such experiment that has run. Without `params`, any will do."""
        for entry in self._recall("experiment"):
            if entry["primitive"] == primitive and params in (None, self.read(entry["id"], "params")):
                return self._replayed(entry, "summary", "strongest", "notes")
        return None

    def attempt(self, primitive: str, spare: int = 0, **params: Any) -> Json | None:
        """As `run`, for an experiment that these rows or this model may not allow."""
        try:
            return self.run(primitive, spare, **params)
        except GlassboxError as error:
            if error.code not in ("bad_dataset", "bad_site", "bad_program", "unsupported"):
                raise
            if error.code == "unsupported" and f"cannot run {primitive}" in error.message:
                self._offered.discard(primitive)
            self.say(f"  {primitive} does not apply: {error.message}")
            return None

    def verify(self, predict: str, circuit: list[str], variables: dict[str, list[str]]) -> Json | None:
        for entry in self._recall("verification"):
            tested = {name: each["sites"] for name, each in self.read(entry["id"], "variables").items()}
            claim = self.read(entry["id"], "predict"), self.read(entry["id"], "circuit"), tested
            if claim == (predict, circuit, variables):
                return self._replayed(entry, "verdict", "mechanism", "checks", "rows")
        if self._left == 0:
            return None
        reply = self._lab.verify_hypothesis(
            self._dataset, predict, circuit, variables={**variables}, investigation=self._name
        )
        return self._spent(reply)

    def read(self, id: str, field: str) -> Any:
        """A whole field of a record, over however many pages."""
        first = self._lab.notebook_read(id, field, investigation=self._name)
        value = first["value"]
        for page in range(2, first.get("pages", 1) + 1):
            more = self._lab.notebook_read(id, field, page=page, investigation=self._name)["value"]
            value = value | more if isinstance(value, dict) else value + more
        return value

    def write(self, kind: Literal["note", "hypothesis", "finding"], text: str, cites: Sequence[str] = ()) -> None:
        opening = text.partition("{")[0]
        alike = [
            entry for entry in self._earlier if entry["kind"] == kind and set(cites) <= set(entry.get("cites", ()))
        ]
        texts = (self.read(entry["id"], "text") for entry in alike)
        written = next((earlier for earlier in texts if earlier.startswith(opening)), None)
        if written is None:
            written = self._lab.notebook_append(text, kind=kind, cites=list(cites), investigation=self._name)["text"]
        self.say(f"  {written.splitlines()[0]}")

    def _recall(self, kind: str) -> list[Json]:
        return [entry for entry in self._earlier if entry["kind"] == kind and entry["dataset"] == self._dataset["name"]]

    def _replayed(self, entry: Json, *fields: str) -> Json:
        return {"id": entry["id"], **{field: self.read(entry["id"], field) for field in fields}}

    def _spent(self, reply: Json) -> Json:
        self._left = reply["budget"]["left"]
        return reply


def quoted(reply: Json, sites: Iterable[str]) -> str:
    """Sites with references to their effects in an experiment, for a finding."""
    return ", ".join(
        f"{'head ' * site[0].isdigit()}{site.partition('@')[0]} ({{{reply['id']}.effects[{site}]}})" for site in sites
    )
