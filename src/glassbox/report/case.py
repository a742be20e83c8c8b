"""One verification attempt as a report shows it: its steps, its evidence, and the claims taken from
its program's docstrings and comments, each with its status.
"""

import ast
import inspect
import io
import tokenize
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from glassbox.core.errors import GlassboxError
from glassbox.core.site_names import parse_sites
from glassbox.core.sites import Site
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.sentences import Passage, Sentence, SentenceChecker
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import AlignmentRecord, InterchangeRecord
from glassbox.records.verification import VerificationRecord


class _Remark(NamedTuple):
    """A remark is a docstring or a comment. Its start and its end are each a line, from 0, and a column."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str


def split_program(source: str, makes_claims: Callable[[str], bool]) -> tuple[str, list[Passage]]:
    """Return the program without its opening docstring and without any remark that makes claims, and those."""
    tree = ast.parse(source)
    lines = source.split("\n")
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    remarks = sorted([*_docstrings(tree, lines), *_comments(source, lines)])
    taken = [
        remark
        for remark in remarks
        if makes_claims(remark.text) or (remark is remarks[0] and remark.text == ast.get_docstring(tree))
    ]
    for remark in reversed(taken):
        (first, start), (last, stop) = remark.start, remark.end
        rest = (lines[first][:start] + lines[last][stop:]).rstrip()
        lines[first : last + 1] = [rest] if rest else []

    def function_of(remark: _Remark) -> str | None:
        line = remark.start[0] + 1
        return next((node.name for node in functions if node.lineno <= line <= (node.end_lineno or 0)), None)

    return "\n".join(lines).strip("\n") + "\n", [Passage(remark.text, function_of(remark)) for remark in taken]


def _docstrings(tree: ast.Module, lines: list[str]) -> Iterator[_Remark]:
    def located(line: int | None, offset: int | None) -> tuple[int, int]:
        index = (line or 1) - 1
        return index, len(lines[index].encode()[:offset].decode())  # The parser counts bytes.

    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            start, end = located(node.lineno, node.col_offset), located(node.end_lineno, node.end_col_offset)
            yield _Remark(start, end, inspect.cleandoc(node.value.value))


def _comments(source: str, lines: list[str]) -> list[_Remark]:
    """List the comments. Those on successive lines of their own are one."""
    comments: list[_Remark] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            line, column = token.start[0] - 1, token.start[1]
            remark = _Remark((line, column), (line, token.end[1]), token.string.lstrip("#").strip())
            if comments and comments[-1].end[0] == line - 1 and not lines[line][:column].strip():
                earlier = comments.pop()
                remark = _Remark(earlier.start, remark.end, f"{earlier.text}\n{remark.text}")
            comments.append(remark)
    return comments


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
        """List the steps, with those that were aligned with sites first."""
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
        """Return a function's docstring on one line, unless it makes claims, which must be shown with their status."""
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
