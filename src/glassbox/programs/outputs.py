"""The types of a program's output, and the one rule for whether an output matches the model.

`predict` returns a text, a dict of logits, a list of texts, or a direction among the unembeddings:

    " Mary"                     TextOutput
    {" is": 2.0, " are": -1}    TextOutput with logits, whose text is the token with the highest
    [" 42", " 43", " 44"]       SetOutput
    promote("cue", "plural")    DirectionOutput, which ranks the whole vocabulary
    None                        ABSTENTION, the empty set
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from glassbox.core.plan import Array
from glassbox.core.tokenizer import Tokens
from glassbox.methods.model_output import ForcedChoice, ModelOutput
from glassbox.programs.values import is_number


@dataclass(frozen=True)
class TextOutput:
    text: str
    logits: Mapping[str, float] | None = field(default=None, compare=False)
    """A graded program gives a logit for each token that it considers."""

    @property
    def members(self) -> tuple[str, ...]:
        return (self.text,) if self.text else ()

    def matches(self, said: ModelOutput) -> bool:
        return self.text in said.spellings

    def is_word_class(self, candidates: ForcedChoice | None) -> bool:
        return False

    def dump(self, limit: int | None = None) -> str:
        return self.text


@dataclass(frozen=True)
class SetOutput:
    """A set of answers, such as all later years, or a class of words, such as all plural nouns."""

    members: tuple[str, ...]
    text = None
    logits = None

    def matches(self, said: ModelOutput) -> bool:
        if self.is_word_class(said.candidates):
            return chosen_candidate(self, said.candidates) == said.tokens
        is_specific = len(self.members) <= said.max_set_size and said.wrong.isdisjoint(self.members)
        return is_specific and not said.spellings.isdisjoint(self.members)

    def is_word_class(self, candidates: ForcedChoice | None) -> bool:
        """In a forced choice, a set that is larger than the row's answers is a class. It may have any size."""
        return candidates is not None and len(self.members) > candidates.answer_count

    def dump(self, limit: int | None = None) -> list[str]:
        return list(self.members[:limit])


@dataclass(frozen=True)
class DirectionOutput:
    """An open class of words. In a forced choice, it prefers the candidate that lies furthest along its direction."""

    members: tuple[str, ...]
    """The class's commonest answers. Outside a forced choice, it predicts only the first."""
    scores: Array = field(compare=False, repr=False)
    """Each token's logit along the direction."""
    text = None
    logits = None

    def matches(self, said: ModelOutput) -> bool:
        if said.candidates:
            return chosen_candidate(self, said.candidates) == said.tokens
        return self.members[0] in said.spellings

    def is_word_class(self, candidates: ForcedChoice | None) -> bool:
        return candidates is not None

    def dump(self, limit: int | None = None) -> list[str]:
        return list(self.members[:limit])


Output = TextOutput | SetOutput | DirectionOutput
ABSTENTION = SetOutput(())


def parse_output(returned: Any) -> Output | None:
    """Return what `predict` returned as an output, or None if it is none of these forms."""
    if returned is None:
        return ABSTENTION
    if isinstance(returned, str):
        return TextOutput(returned)
    if not isinstance(returned, list | tuple | set | dict) or not all(isinstance(token, str) for token in returned):
        return None
    if not isinstance(returned, dict):
        return SetOutput(tuple(sorted(set(returned))))
    if returned and all(map(is_number, returned.values())):
        return TextOutput(max(returned, key=returned.__getitem__), returned)
    return None


def matches(output: Output | None, said: ModelOutput) -> bool:
    """Return whether a program's output matches the model's. None stands for a program that abstained or failed."""
    return output is not None and output.matches(said)


def chosen_candidate(output: Output, candidates: ForcedChoice | None) -> Tokens | None:
    """Return the one candidate that an output contains or ranks first. With none or several, it predicts nothing."""
    options = candidates.by_text if candidates else {}
    if isinstance(output, DirectionOutput) and options:
        best = max(output.scores[tokens[0]] for tokens in options.values())
        chosen = {tokens for tokens in options.values() if output.scores[tokens[0]] == best}
    else:
        chosen = {tokens for text, tokens in options.items() if text in output.members}
    return chosen.pop() if len(chosen) == 1 else None


def texts_of(outputs: Sequence[Output | None]) -> list[str | None]:
    return [output.text if output else None for output in outputs]
