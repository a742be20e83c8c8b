"""Mean ablation, resample ablation and zero ablation: chooses what replaces the activation of an ablated site."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import SourceRuns
from glassbox.core.sites import Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.methods.patcher import Patcher

Mode = Literal["mean", "zero", "resample"]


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
            source = prompts.sources_from(Prompts.corrupt(prompts.rows))
            self.served = "each row's own corrupt prompt"
        elif mode == "mean":
            source, self.served = _means(prompts)
        self.source = source
        super().__init__(context, prompts, source)


def ablatable(rows: Rows, mode: Mode, positions: Iterable[Position]) -> Rows:
    """Return the rows on which these positions can be ablated in this way."""
    return rows.paired(positions) if mode == "resample" else rows.having(positions)


def held_sites(context: ExperimentContext, names: str | Sequence[str]) -> list[Site]:
    """Resolve the parameter `held`: the sites that stay ablated throughout an experiment."""
    sites = resolve_sites(context, names) if names else []
    for site in sites:
        if not site.can_be_held:
            raise GlassboxError("bad_site", f"'{site.name}' cannot be held. Hold heads, MLPs, neurons or directions.")
    return sites


def _means(prompts: Prompts) -> tuple[SourceRuns, str]:
    """Give each row the position-wise mean over its template's corrupt prompts, or over the closest group available."""
    rows = prompts.rows
    has_corrupt = any(map(rows.has_corrupt, rows))
    if has_corrupt:
        pool = [(row.template, rows.corrupt_prompt(row)) for row in rows if rows.has_corrupt(row)]
    else:
        pool = [(row.template, row.prompt) for row in rows]
        if len({prompt for _, prompt in pool}) < 2:
            raise GlassboxError(
                "bad_dataset", "A mean needs corrupt prompts, or two different prompts. Add rows, or use zero."
            )
    groups: dict[_GroupKey, list[Tokens]] = defaultdict(list)
    for template, prompt in pool:
        groups[_GroupKey(template, len(prompt))].append(prompt)
        groups[_GroupKey(None, len(prompt))].append(prompt)

    def nearest_group(template: str, prompt: Tokens) -> _GroupKey:
        usable = [key for key in groups if key.template in (template, None)]
        if not has_corrupt:
            # A mean of nothing but the row's own prompt would ablate nothing.
            usable = [key for key in usable if any(other != prompt for other in groups[key])]
        return min(usable, key=lambda key: (abs(key.length - len(prompt)), key.template is None))

    keys = [nearest_group(row.template, prompt) for row, prompt in zip(rows, prompts.prompts, strict=True)]
    used = {key: tuple(groups[key]) for key in keys}
    number_of = {key: number for number, key in enumerate(used)}
    source = prompts.sources_from_means(list(used.values()), [number_of[key] for key in keys])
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
        clauses.append(f"{stretched} rows took the mean of the nearest length, lined up from the end")
    if any(tail for tails in prompts.tails for tail in tails):
        clauses.append("an answer's later tokens took the mean at the prompt's last token")
    return "; ".join(clauses)
