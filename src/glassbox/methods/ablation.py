"""Mean ablation, resample ablation and zero ablation: chooses what replaces the activation of an ablated site."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import SourceRuns
from glassbox.core.sites import Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows, nearest_counterparts
from glassbox.execution.site_kinds import resolve_sites
from glassbox.methods.patcher import Patcher

Mode = Literal["mean", "zero", "resample"]

_NEARLY_ALL = 0.9


class _GroupKey(NamedTuple):
    """A mean is over prompts of one length, and of one template unless that is None."""

    template: str | None
    length: int


class Ablation(Patcher):
    """Ablates sites on some prompts. Their rows must come from `ablatable`."""

    def __init__(self, context: ExperimentContext, prompts: Prompts, mode: Mode) -> None:
        source = None
        self.served = "zeros"
        """A description, for the record, of what replaces an ablated site."""
        if mode == "resample":
            source = prompts.sources_from(Prompts.corrupt(prompts.rows), everywhere=True)
            self.served = "each row's own corrupt prompt"
        elif mode == "mean":
            source, self.served = _means(prompts)
        self.source = source
        super().__init__(context, prompts, source)


def ablatable(rows: Rows, mode: Mode, positions: Iterable[Position]) -> Rows:
    """Return the rows on which these positions can be ablated in this way."""
    rows = rows.having(positions)
    return rows.with_corrupt() if mode == "resample" else rows


def held_sites(context: ExperimentContext, names: str | Sequence[str]) -> list[Site]:
    """Resolve the parameter `held`: the sites that stay ablated throughout an experiment."""
    sites = resolve_sites(context, names) if names else []
    for site in sites:
        if not site.can_be_held:
            raise GlassboxError("bad_site", f"'{site.name}' cannot be held. Hold heads, MLPs, neurons or directions.")
    return sites


def _means(prompts: Prompts) -> tuple[SourceRuns, str]:
    """Give each row the position-wise mean over its template's corrupt prompts, or over the closest group available.

    A cue may change a prompt's length, so a mean over prompts of the row's own length could hold its answer. A row
    therefore takes the length of its corrupt prompt or, without one, the nearest at which the answers are mixed.
    """
    rows = prompts.rows
    has_corrupt = any(map(rows.has_corrupt, rows))
    pool = [row for row in rows if rows.has_corrupt(row) or not has_corrupt]
    if not has_corrupt and len({row.prompt for row in pool}) < 2:
        raise GlassboxError(
            "bad_dataset", "A mean needs corrupt prompts, or two different prompts. Add rows, or use zero."
        )

    def source_of(row: Example) -> Tokens:
        return rows.corrupt_prompt(row) if rows.has_corrupt(row) else row.prompt

    groups: dict[_GroupKey, list[Example]] = defaultdict(list)
    for row in pool:
        for template in (row.template, None):
            groups[_GroupKey(template, len(source_of(row)))].append(row)
    answers = {key: Counter(row.answers for row in group) for key, group in groups.items()}

    def nearest_group(row: Example) -> _GroupKey:
        usable = [key for key in groups if key.template in (row.template, None)]
        if not has_corrupt:
            # A mean of nothing but the row's own prompt would ablate nothing.
            usable = [key for key in usable if any(other.prompt != row.prompt for other in groups[key])]
            usable = [key for key in usable if answers[key][row.answers] < _NEARLY_ALL * len(groups[key])] or usable
        return min(usable, key=lambda key: (abs(key.length - len(source_of(row))), key.template is None))

    def aligned(row: Example, prompt: Tokens, length: int) -> list[int]:
        if prompt == row.prompt and length == len(source_of(row)):
            return nearest_counterparts(row, source_of(row))
        # Positions line up from the end, but the first token's outsized activation stays the first token's.
        return [0, *(max(index + length - len(prompt), min(1, length - 1)) for index in range(1, len(prompt)))]

    keys = list(map(nearest_group, rows))
    used = {key: tuple(map(source_of, groups[key])) for key in keys}
    number_of = {key: number for number, key in enumerate(used)}
    tables = [aligned(row, prompt, key.length) for row, prompt, key in zip(rows, prompts.prompts, keys, strict=True)]
    source = prompts.sources_from_groups(list(used.values()), [number_of[key] for key in keys], tables)
    return source, _describe_means(prompts, keys, source, has_corrupt)


def _describe_means(prompts: Prompts, keys: Sequence[_GroupKey], source: SourceRuns, has_corrupt: bool) -> str:
    pool = "the corrupt prompts" if has_corrupt else "the clean prompts, for want of corrupt ones"
    clauses = [f"the mean over {pool}, position by position, within each template"]
    single = sum(len(group) == 1 for group in source.groups)
    of_same_length = [key for key, prompt in zip(keys, prompts.prompts, strict=True) if key.length == len(prompt)]
    borrowed = sum(key.template is None for key in of_same_length)
    stretched = len(keys) - len(of_same_length)
    if single:
        clauses.append(f"{single} of these {len(source.groups)} means hold a single prompt")
    if borrowed:
        clauses.append(f"{borrowed} rows took the mean of other templates with their length")
    if stretched:
        clauses.append(f"{stretched} rows took the mean of another length, lined up from the end")
    if any(tail for tails in prompts.tails for tail in tails):
        clauses.append("an answer's later tokens took the mean at the prompt's last token")
    return "; ".join(clauses)
