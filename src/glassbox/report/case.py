"""Holds one attempt together with all that a report says of it: its sentences, its evidence and its groups of sites."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from glassbox.core.errors import GlassboxError
from glassbox.core.site_names import parse_sites
from glassbox.core.sites import Site
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.sentences import Sentence, SentenceChecker
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import AlignmentRecord, InterchangeRecord
from glassbox.records.verification import VerificationRecord
from glassbox.report.prose import split_program


@dataclass(frozen=True)
class Case:
    investigation: Investigation
    attempt: VerificationRecord
    experiments: Sequence[ExperimentRecord]
    leads: bool

    def anchor(self, name: str) -> str:
        """The leading attempt has the plain anchors, and any other its id before them."""
        return name if self.leads else f"{self.attempt.id}-{name}"

    @cached_property
    def steps(self) -> list[str]:
        """List the steps, with those that were tied to sites first."""
        return list(dict.fromkeys([*self.attempt.variables, *self.attempt.causal_model.steps]))

    def step_key(self, step: str) -> str:
        """Return a step's anchor, which is also the key that lights it up."""
        return self.anchor(f"step-{self.steps.index(step) + 1}")

    @cached_property
    def helpers(self) -> list[str]:
        """List the steps that have no sites and do not lead to the output. Most only say where a site stands."""
        model = self.attempt.causal_model
        used = list(model.output_parents)
        for step in used:
            parents = model.steps[step].parents if step in model.steps else []
            used += [parent for parent in parents if parent not in used]
        return [step for step in self.steps if step not in used and step not in self.attempt.variables]

    @cached_property
    def _program(self) -> tuple[str, list[tuple[str | None, Sentence]]]:
        checker = SentenceChecker(self.investigation)
        code, passages = split_program(self.attempt.predict, checker.makes_claims)
        checked = zip(passages, checker.check(passages), strict=True)
        return code, [(passage.step, sentence) for passage, of_passage in checked for sentence in of_passage]

    @property
    def code(self) -> str:
        """Return the program without its claims."""
        return self._program[0]

    @property
    def sentences(self) -> list[tuple[str | None, Sentence]]:
        """List the claims, each with the function in which it stood."""
        return self._program[1]

    def docstring(self, function: str) -> str:
        """Return a function's docstring on one line, unless it makes claims, which need their standing beside them."""
        checker = SentenceChecker(self.investigation)
        for node in ast.parse(self.attempt.predict).body:
            if isinstance(node, ast.FunctionDef) and node.name == function:
                text = " ".join((ast.get_docstring(node) or "").split())
                return "" if checker.makes_claims(text) else text
        return ""

    def parsed(self, names: Sequence[str] | str) -> list[Site]:
        try:
            return parse_sites(names, self.investigation.model(self.attempt.model).architecture)
        except GlassboxError:
            return []

    def evidence_for(self, step: str) -> list[str]:
        """List the experiments that found or tested a step at just the sites that this attempt gives it."""
        result = self.attempt.variables.get(step)
        sites = set(self.parsed(result.sites)) if result else set()
        cites = []
        for experiment in self.experiments:
            if isinstance(experiment, InterchangeRecord):
                tried = experiment.params.get("sites") or []
            elif isinstance(experiment, AlignmentRecord):
                tried = experiment.summary.carriers or [experiment.summary.site or ""]
            else:
                continue
            is_of_step = experiment.params.get("step") == step and experiment.model == self.attempt.model
            if is_of_step and sites and set(self.parsed(tried)) == sites:
                cites.append(experiment.id)
        return cites[::-1]
