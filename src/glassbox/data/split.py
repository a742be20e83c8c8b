"""Splits rows into working and held-out sets. It uses hashes of the prompts, so the same rows always split alike."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, depth_first_order

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example, label_text

_LARGEST_FAMILY = 0.1
"""Prompts linked by corruptions stay on one side, unless they are more than this share of all prompts."""
_SHORTEST_CHAIN = 5


def sealed_rows(
    examples: Sequence[Example], holdout: float, key: Callable[[Tokens], Tokens], keeps_chains: bool
) -> set[int]:
    """Choose the held-out rows. Rows that share a prompt, or are each other's corrupt prompts, stay together.

    The split is stratified by template. A linked group that is too large is divided into single prompts or, with
    `keeps_chains`, into chains, so that few rows lose their corrupt prompt.
    """
    by_prompt: dict[Tokens, list[Example]] = defaultdict(list)
    for example in sorted(examples, key=lambda example: _hash(key(example.prompt))):
        by_prompt[key(example.prompt)].append(example)
    number = {prompt: index for index, prompt in enumerate(by_prompt)}
    links = [
        (number[key(example.prompt)], number[key(corrupt)])
        for example in examples
        for corrupt in (example.prompt, *example.corrupt.values())
        if key(corrupt) in number
    ]
    graph = coo_array((np.ones(len(links)), np.array(links).T)).tocsr()
    _, labels = connected_components(graph, directed=False)
    largest = max(2, _LARGEST_FAMILY * len(labels))
    parts = np.zeros_like(labels)
    for label in np.flatnonzero(np.bincount(labels) > largest):
        chain = depth_first_order(graph, np.argmax(labels == label), directed=False, return_predecessors=False)
        length = min(max(_SHORTEST_CHAIN, int(largest)), len(chain) // 2) if keeps_chains else 1
        parts[chain] = np.arange(len(chain)) // length
    families: dict[tuple[int, int], list[Example]] = defaultdict(list)
    for prompt, label, part in zip(by_prompt, labels.tolist(), parts.tolist(), strict=True):
        families[label, part] += by_prompt[prompt]

    sealed: set[int] = set()
    passed = 0
    for family in sorted(families.values(), key=lambda family: family[0].template):
        passed += len(family)
        if len(sealed) + len(family) / 2 < holdout * passed:
            sealed.update(example.row for example in family)
    return sealed


def groups_of(example: Example, split_by: Sequence[str]) -> set[str]:
    """Return a row's groups. A token is one group wherever it stands, so a held-out name is held out everywhere."""
    groups = set()
    for name in split_by:
        if name == "template":
            groups.add(f"template {example.template}")
        elif name == "answer" and example.answers:
            groups.update(" ".join(map(str, answer)) for answer in example.answers)
        elif name.isidentifier() and example.index(name) is not None:
            groups.add(str(example.prompt[example.index_of(name)]))
        elif name in example.columns:
            groups.add(f"{name}: {label_text(example.columns[name])}")
        elif name == "label" and example.label is not None:
            groups.add(f"label: {label_text(example.label)}")
        else:
            remedy = suggest(name, ["template", "answer", "end", *example.positions, *example.columns])
            raise GlassboxError("bad_dataset", f"split_by: row {example.row} has no '{name}'. Fill it in. {remedy}")
    return groups


def sealed_groups(examples: Sequence[Example], holdout: float, split_by: Sequence[str]) -> list[str]:
    columns = [
        name for name in split_by if name == "label" or name in examples[0].columns.keys() - examples[0].positions
    ]
    of_tokens = [name for name in split_by if name not in ("template", *columns)]
    sealed = []
    for names in (["template"], of_tokens, *([name] for name in columns)):
        if names and names[0] in split_by:
            groups = sorted({group for example in examples for group in groups_of(example, names)}, key=_hash)
            if len(groups) < 2:
                raise GlassboxError(
                    "bad_dataset", f"All rows have the same {names[0]}. Split by something that varies."
                )
            count = round(holdout * len(groups))
            sealed += groups[: count if holdout in (0, 1) else min(max(1, count), len(groups) - 1)]
    return sealed


def _hash(tokens: Tokens | str) -> bytes:
    return hashlib.sha256(repr(tokens).encode()).digest()
