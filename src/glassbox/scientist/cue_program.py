"""Writes the program that the features of `cue_features` amount to, with examples of their values."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from glassbox.core.sites import Site
from glassbox.records.flow import CUE, AnswerClass, CueFeaturesRecord
from glassbox.records.primitives import TableRecord
from glassbox.scientist.constants import SHOWN_ENTRIES
from glassbox.scientist.rules.outputs import COPIES, Readout
from glassbox.scientist.rules.printing import function

AT_CUE, AT_END = "cue_class", "answer_class"
"""The steps: the class where the cue stands, and at the last token."""
TOKEN_AT_END = "cue_token"


@dataclass(frozen=True)
class CueProgram(ABC):
    features: CueFeaturesRecord

    @property
    def selects(self) -> bool:
        """Return whether it selects one token, and that may be another than the last."""
        return not self.features.summary.averages and bool(self._readout("score"))

    @abstractmethod
    def source(self, sites: Sequence[Site] = (), step: str = "") -> str: ...

    def _pointer(self) -> str:
        select = f"return max(range(len(tokens)), key=lambda at: {self._score()})"
        return function(CUE, f"The position that the model reads. {self._score_in_words()}", [select])

    def _readout(self, name: str) -> str:
        """Write the code for a readout at the position `at`. It may have a part from the token and one from context."""
        saved = _quoted(f"{self.features.params['name']}.{name}")
        parts = (each for each in self.features.summary.readouts if each.name == name)
        return " + ".join(
            f"feature({saved}, at)" if each.in_context else f"lookup({saved}, tokens[at])" for each in parts
        )

    def _score(self) -> str:
        recency = self.features.summary.recency
        return f"{self._readout('score')} {'-' if recency < 0 else '+'} {abs(recency):.3f} * at"

    def _score_in_words(self) -> str:
        cues, passed = self.features.summary.reads, self.features.summary.passes_over
        return f"The score is high on {_listed(cues)}" + (f", and low on {_listed(passed)}." if passed else ".")


@dataclass(frozen=True)
class EntryProgram(CueProgram):
    """Selects the cue, and answers with a copy of it or with what the model has memorised for it."""

    output: Readout | TableRecord = COPIES[0]
    """How the cue's copy is spelled, or the table in which it is looked up."""

    def source(self, sites: Sequence[Site] = (), step: str = "") -> str:
        position = f"{CUE}(tokens, prompt)" if self.selects else "-1"
        read = function(TOKEN_AT_END, "The cue, as the last token holds it.", [f"return tokens[{position}]"])
        about, output = self._answer(f"{TOKEN_AT_END}(tokens, prompt)")
        if self.selects:
            about = f"Find the token that decides the answer, and {about} How the model finds it is not explained."
        else:
            about = f"Take the last token, and {about}"
        functions = [
            *([self._pointer()] if self.selects else []),
            read,
            function("predict", about, [f"return {output}"]),
        ]
        return "\n\n\n".join(functions) + "\n"

    def _answer(self, token: str) -> tuple[str, str]:
        """Return the output in words and as code."""
        if isinstance(self.output, Readout):
            return "copy it.", self.output.operation.code.format(token)
        entries, params = self.output.entries, self.output.params
        examples = "; ".join(f"{entry!r} for {key!r}" for key, entry in islice(entries.items(), SHOWN_ENTRIES))
        code = f"lookup({_quoted(params['name'])}, {token})"
        if "by" in params:
            about = "answer with what the model has memorised for it and the last token, as read in one prompt for each"
            return f"{about}: {examples}.", f"{code}[tokens[-1]]"
        return f"answer with what the model has memorised for it, as read in one fixed prompt: {examples}.", code


@dataclass(frozen=True)
class ClassProgram(CueProgram):
    """Selects the cue or sums over all tokens, and answers with a class of words."""

    is_choice: bool
    """Whether the model chooses between each row's candidates, and so need only rank the words."""

    @property
    def _classes(self) -> list[AnswerClass]:
        return self.features.summary.classes

    def source(self, sites: Sequence[Site] = (), step: str = "") -> str:
        if self.features.summary.averages:
            functions = ["import math", *self._summing()]
        else:
            functions = (
                [self._pointer(), self._mapping(AT_CUE, f"{CUE}(tokens, prompt)"), self._moving()]
                if self.selects
                else [self._mapping(AT_END, "len(tokens) - 1")]
            )
        return "\n\n\n".join([*functions, function("predict", self._summary(), [self._output()])]) + "\n"

    def _mapping(self, step: str, position: str) -> str:
        first, second, *others = self._classes
        lines = [f"return {_quoted(first.name)} if {self._readout(first.name)} > 0 else {_quoted(second.name)}"]
        if others:
            values = (f"    {_quoted(each.name)}: {self._readout(each.name)}," for each in self._classes)
            lines = ["values = {", *values, "}", "return max(values, key=values.get)"]
        return function(step, self._values_in_words(), [f"at = {position}", *lines])

    def _moving(self) -> str:
        return function(AT_END, "The same class, as the last token holds it.", [f"return {AT_CUE}(tokens, prompt)"])

    def _summing(self) -> list[str]:
        weights = [
            f"scores = [{self._score()} for at in range(len(tokens))]",
            "return list(enumerate(math.exp(score - max(scores)) for score in scores))",
        ]
        first, second, *others = self._classes
        totals = {}
        for each in self._classes:
            value = self._readout(each.name)
            totals[_quoted(each.name)] = (
                f"sum(weight * {f'({value})' if ' + ' in value else value} for at, weight in read)"
            )
        lines = [
            f"total = {totals[_quoted(first.name)]}",
            f"return {_quoted(first.name)} if total > 0 else {_quoted(second.name)}",
        ]
        if others:
            lines = ["totals = {", *(f"    {name}: {total}," for name, total in totals.items()), "}"]
            lines.append("return max(totals, key=totals.get)")
        return [
            function(
                "attention", f"How much the model reads each position. {self._score_in_words()}", weights, "tokens"
            ),
            function(
                AT_END,
                f"The class with the most evidence. {self._values_in_words()}",
                ["read = attention(tokens)", *lines],
            ),
        ]

    def _output(self) -> str:
        value = f"{AT_END}(tokens, prompt)"
        if self.is_choice and sum(each.size for each in self._classes) > 2:
            return f"return promote({_quoted(self.features.params['name'])}, {value})"
        words = ", ".join(f"{_quoted(each.name)}: {_quoted(each.words[0])}" for each in self._classes)
        return f"words = {{{words}}}\n    return words[{value}]"

    def _values_in_words(self) -> str:
        examples = "; ".join(f"{each.name!r} for {_listed(each.cues)}" for each in self._classes if each.cues)
        default = self.features.summary.default
        return f"It is {examples}{f'; and otherwise {default!r}' if default else ''}."

    def _summary(self) -> str:
        how = "Find the token that decides the answer" if self.selects else "Take the last token"
        if self.features.summary.averages:
            how = "Add up the evidence of the tokens, each by how much it is read"
        cases = [_case(each, _listed(each.cues[:2], "or")) for each in self._classes if each.cues][:SHOWN_ENTRIES]
        cases += [_case(each, "no such token") for each in self._classes if each.name == self.features.summary.default]
        return (
            f"{how}, and answer by its class: {'; '.join(cases)}. The classes and scores are linear features of the "
            "model's activations, so they cover other words too. How the model computes them is not explained."
        )


def _case(answers: AnswerClass, cues: str) -> str:
    words = _listed([word.strip() or word for word in answers.words[:2]])
    return f"{cues} calls for {f'words like {words}' if answers.size > 1 else words}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _listed(tokens: Sequence[str], conjunction: str = "and") -> str:
    *others, last = (repr(token) for token in tokens[:SHOWN_ENTRIES])
    return f"{', '.join(others)} {conjunction} {last}" if others else last
