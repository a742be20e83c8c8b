"""Stands in for an MLP with a table: its mean output for each combination of the variables that are upstream of it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array, Intervention
from glassbox.core.sites import Site
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.activations import site_vectors
from glassbox.experiments.programs.causal_model import CausalModel
from glassbox.experiments.programs.runs import Run
from glassbox.experiments.running.context import ExperimentContext


class MlpTable:
    """This replaces one MLP's output at its position. It is fitted on some runs, with the MLP's output on each."""

    def __init__(self, site: Site, keys: list[str], runs: Sequence[Run], outputs: Array) -> None:
        self._site = site
        self.keys = keys
        by_key = defaultdict(list)
        for run, output in zip(runs, outputs, strict=True):
            by_key[self._key(run)].append(output)
        self._entries: dict[str, Array] = {key: np.mean(of_key, 0) for key, of_key in by_key.items()}
        self._mean: Array = outputs.mean(0)

    def intervention(self, prompts: Prompts, runs: Sequence[Run], use_keys: bool) -> Intervention:
        """Write the table's entries, or its mean alone. The mean also serves for values that no fitted row had."""
        entries = np.stack([self._entries.get(self._key(run), self._mean) if use_keys else self._mean for run in runs])
        source = np.broadcast_to(entries[prompts.row_of, None], (len(prompts.row_of), prompts.longest, len(self._mean)))
        return Intervention(self._site.point, source, where=prompts.mask(self._site.position))

    def _key(self, run: Run) -> str:
        return repr([run.values.get(name) for name in self.keys])


def fit_tables(
    context: ExperimentContext, rows: Rows, model: CausalModel, mlps: Sequence[Site], runs: Sequence[Run]
) -> list[MlpTable]:
    """Fit a table for each MLP, at its position or else at the last token. Those with the same rows share a pass."""
    sites = [mlp.at(-1) if mlp.position is None else mlp for mlp in mlps]
    sites_on: dict[tuple[int, ...], list[Site]] = defaultdict(list)
    for site in sites:
        assert site.position is not None
        having = (index for index, run in enumerate(runs) if run.example.index(site.position) is not None)
        sites_on[tuple(having)].append(site)
    tables = {}
    for indices, alike in sites_on.items():
        fitted_on = [runs[index] for index in indices]
        prompts = Prompts.clean(rows.with_examples(run.example for run in fitted_on), tails=False)
        for site, outputs in zip(alike, site_vectors(context, prompts, alike), strict=True):
            tables[site] = MlpTable(site, _upstream(context, model, site), fitted_on, outputs)
    return [tables[site] for site in sites]


def _upstream(context: ExperimentContext, model: CausalModel, mlp: Site) -> list[str]:
    reader = HookPoint("mlp_in", mlp.layer)
    return [
        variable.name
        for variable in model.tied
        if not variable.at_every_position
        and all(context.architecture.feeds(site.point, reader) for site in variable.sites)
    ]
