"""Groups a behavior's answers into classes, such as singular and plural verbs, by how their logits vary together.

Only logit differences between words that compete in some row say anything about the behavior. So each word's logit is
taken relative to the mean of the words that it competes with, directly or through others.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from glassbox.core.plan import Array
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.methods.model_output import next_token_logits

MAX_CLASSES = 16
_SEPARATED = 0.95
"""The classes must tell a row's answer from its wrong answer in this share of the rows."""
_MIN_GAP = 0.15
_FEW_WORDS = 8
_ALIKE = 0.7
"""Among few words, two share a class only if their logits correlate this well."""


@dataclass(frozen=True)
class AnswerClasses:
    words: Array
    """The first token of every answer and wrong answer, with the commonest answers first."""
    class_of: Array
    weights: Array
    """`[word, class]` turns the words' logits into one logit for each class."""

    def members(self, number: int) -> list[int]:
        return list(self.words[self.class_of == number].tolist())

    @property
    def count(self) -> int:
        return int(self.weights.shape[1])


def answer_classes(context: ExperimentContext, examples: Sequence[Example]) -> AnswerClasses | None:
    """Cluster the words, and cut where the classes gain most in cohesion and also separate the rows' two sides.

    Return None if there is no such cut, as when each cue has its own answer.
    Without wrong answers, every answer competes with every other, and so needs a class of its own.
    A row whose two sides start with the same token is left out.
    """
    examples = [row for row in examples if not {each[0] for each in row.answers} & {each[0] for each in row.wrongs}]
    if not examples:
        return None
    answers = Counter(tokens[0] for row in examples for tokens in row.answers)
    words = list(dict.fromkeys([*dict(answers.most_common()), *(each[0] for row in examples for each in row.wrongs)]))
    index = {word: number for number, word in enumerate(words)}
    if not all(row.wrongs for row in examples):
        return separate_answers(examples) if 1 < len(answers) <= MAX_CLASSES else None

    contests = np.array([(index[a[0]], index[w[0]]) for row in examples for a in row.answers for w in row.wrongs])
    _, group = connected_components(coo_array((np.ones(len(contests)), contests.T), (len(words),) * 2), directed=False)
    is_rival = group[:, None] == group
    centering = np.eye(len(words)) - is_rival / is_rival.sum(0)
    prompts = [row.prompt for row in examples]
    profiles = (next_token_logits(context, prompts, np.tile(words, (len(prompts), 1))) @ centering).T
    if not profiles.std(1).all():
        return None

    tree = linkage(profiles, "average", metric="correlation")
    # With k classes, the words of the loosest one correlate by cohesion[k - 1].
    cohesion = np.append(1 - tree[::-1, 2], 1)
    least = int((cohesion < _ALIKE).sum()) + 1 if len(words) <= _FEW_WORDS else 2
    gaps = {}
    for count in range(max(2, least), min(MAX_CLASSES, len(words)) + 1):
        class_of = _cut(tree, count)
        if np.mean(class_of[contests[:, 0]] != class_of[contests[:, 1]]) >= _SEPARATED:
            gaps[count] = cohesion[count - 1] - cohesion[count - 2]
    count = max(gaps, key=gaps.__getitem__, default=0)
    is_natural = count == len(words) or gaps.get(count, 0) >= _MIN_GAP
    return _classes(words, _cut(tree, count), centering) if is_natural else None


def separate_answers(examples: Sequence[Example]) -> AnswerClasses:
    """Give every answer a class of its own."""
    words = list(dict.fromkeys(tokens[0] for row in examples for tokens in row.answers))
    return _classes(words, np.arange(len(words)), np.eye(len(words)))


def _cut(tree: Array, count: int) -> Array:
    class_of: Array = cut_tree(tree, count)[:, 0] if count <= len(tree) else np.arange(count)
    return class_of


def _classes(words: Sequence[int], class_of: Array, centering: Array) -> AnswerClasses:
    is_member = class_of[:, None] == np.arange(class_of.max() + 1)
    weights = centering @ (is_member / is_member.sum(0))
    return AnswerClasses(np.array(words), class_of, weights - weights.mean(1, keepdims=True))
