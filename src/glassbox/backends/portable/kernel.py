"""Runs a job beside the model. It imports torch alone, because it is shipped to remote servers as source.

A job is part of a plan, as dicts and tensors; `jobs.py` writes it. The source runs go first and their activations stay
here, so only the reads travel back. The model is a *host*, which has these methods:

    forward(ids, points, visit, start)   run a pass that calls visit(point, value), and goes on with what that returns.
                                         It may leave out the layers before `start`
    logits(resid), norm(resid)           apply the final norm, with and without the unembedding
    writer(point)                        give the output projection behind some heads or neurons
    columns(tokens, like)                give some tokens' part of the unembedding
    lines(length)                        say how many prompts one pass may hold
    output(row)                          give the model's own logits after a row, to check the others by

At the hook point ("imposed", layer), a host passes zeros `[line, query, head, key]`. The heads for which something else
comes back must attend by that.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from glassbox.backends.reads import PADDING, Data, Readout
from glassbox.backends.tensors import FrozenNorm, OutputProjection, intervene, projected

HookPoint = tuple[str, int]
Activations = dict[HookPoint, Tensor]
Line = tuple[int, int]
"""A line of a batch is one variant on one row."""


def run_job(job: Data, host: Any, progress: Any = None) -> list[Tensor]:
    """Return one tensor `[variant, entry or row, ...]` for each of the job's reads."""
    if "output" in job:
        return [host.output(job["output"]).detach().float().cpu()[job["tokens"]]]
    source_means = [group_means(source, host) for source in job["sources"]]
    results = {}
    batches = list(batched(job, host))
    for number, lines in enumerate(batches):
        if progress:
            progress(number / len(batches))
        forward = Pass(job, source_means, lines, host)
        for index, where, values in forward.run(job["watch"], job["final"], forward.take_reads):
            if index not in results:
                shape = len(job["variants"]), job["reads"][index]["count"], *values.shape[1:]
                results[index] = torch.zeros(shape, device="cpu", dtype=torch.float32)
            results[index][where] = values.detach().float().cpu()
    return [results.get(index, torch.zeros(0)) for index in range(len(job["reads"]))]


def group_means(source: Data, host: Any) -> Activations:
    """Run some source runs, and return each group's mean activations as `[group, pos, d]`."""
    run, points = source["run"], source["points"]
    inner_means = [group_means(inner, host) for inner in run["sources"]]
    longest = max(map(len, run["rows"]))
    means = {}
    for lines in batched(run, host):
        forward = Pass(run, inner_means, lines, host)
        forward.run(points, max(points, key=order), None)
        for point in points:
            value = forward.seen[point].detach().float()
            if point not in means:
                means[point] = value.new_zeros(len(source["weights"]), longest, value.shape[-1])
            # Padding is garbage, and one group's must not reach another as NaN.
            value = torch.where(forward.inside.to(value.device)[..., None], value, 0)
            weights = source["weights"][:, forward.rows].to(value)
            means[point][:, : value.shape[1]] += torch.einsum("gl,lpd->gpd", weights, value)
    return means


def order(point: HookPoint) -> tuple[int, int]:
    kind, layer = point
    return layer, ("resid", "imposed", "pattern", "head", "attn", "mlp_in", "neuron", "mlp").index(kind)


def batched(run: Data, host: Any) -> Iterator[list[Line]]:
    """Yield batches of lines that start at one layer, with the longest rows first."""
    for start in sorted(set(run["starts"])):
        variants = [variant for variant, layer in enumerate(run["starts"]) if layer == start]
        lines = [(variant, row) for variant in variants for row in range(len(run["rows"]))]
        lines.sort(key=lambda line: -len(run["rows"][line[1]]))
        while lines:
            length = len(run["rows"][lines[0][1]])
            count = 1 if length > (run["short_context"] or length) else host.lines(length)
            yield lines[:count]
            lines = lines[count:]


class Pass:
    """Runs one forward pass. Tensors are `[line, pos, ...]`, padded on the right, where a causal model cannot look."""

    unembeds_columns = False

    def __init__(self, run: Data, source_means: list[Activations], lines: list[Line], host: Any) -> None:
        self.job = run
        self.host = host
        variants, self.rows = torch.tensor(lines).T
        self.seen: Activations = {}
        self._source_means = source_means
        self._start = run["starts"][lines[0][0]]

        sequences = [torch.tensor(run["rows"][row]) for _, row in lines]
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        self._ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        self.position = torch.arange(self._ids.shape[1]).expand_as(self._ids)
        self.inside = self.position < lengths[:, None]
        self.variant = torch.where(self.inside, variants[:, None], PADDING)
        # A resumed run has had the background interventions up to the residual stream that it starts from.
        done = order(("resid", self._start)) if self._start else (-1, 0)
        scheduled = [(background, self.inside) for background in run["held"] if order(background["point"]) > done]
        for variant in variants.unique().tolist():
            of_variant = self.variant == variant
            scheduled += [(intervention, of_variant) for intervention in run["variants"][variant]]
        self._interventions: dict[HookPoint, list[tuple[Data, Tensor]]] = {}
        for intervention, marked in scheduled:
            self._interventions.setdefault(intervention["point"], []).append((intervention, marked))

    def run(self, watch: list[HookPoint], last: HookPoint, finish: Callable[[], Any] | None) -> Any:
        """Return the result of `finish`, which is called at the last hook point while the host is still available."""
        watched = {*watch, last}
        for scheduled in self._interventions.values():
            watched.update(sender for intervention, _ in scheduled for sender, _, _ in intervention["senders"])
        first = ("resid", self._start)
        needs_gradients = self.job.get("objective") is not None
        points = watched | {point for point in self._interventions if order(point) <= order(last)}
        if self._start or needs_gradients:
            points.add(first)
        unvisited = set(points)
        finished = []

        def visit(point: HookPoint, value: Tensor) -> Tensor:
            unvisited.discard(point)
            if point == first and self._start:
                value = self.from_source(None, point).to(value)
            if point[0] == "imposed":
                padded = torch.nn.functional.pad(value, (0, self.job["longest"] - value.shape[-1]))
                return self._intervened(point, padded.flatten(2)).view_as(padded)[..., : value.shape[-1]]
            if point in self._interventions:
                value = self._intervened(point, value)
            if point == first and needs_gradients:
                value = value.detach().requires_grad_()
            if point in watched:
                self.seen[point] = value
            if point == last and finish and not unvisited:
                finished.append(finish())
            return value

        self.host.forward(self._ids, sorted(points, key=order), visit, self._start)
        if unvisited:
            raise LookupError(f"The forward pass never came to {min(unvisited)}.")
        return finished[0] if finished else None

    def at(self, table: Tensor) -> Tensor:
        """Return these lines' part of a `[row, pos]` table."""
        return table[self.rows, : self._ids.shape[1]]

    def from_source(self, source: int | None, point: HookPoint) -> Tensor:
        """Return each token's value in some source runs, or the base run. It is garbage where it is not aligned."""
        source = self.job["base"] if source is None else source
        positions = self.at(self.job["sources"][source]["aligned"]).clamp_min(0)
        groups = self.job["sources"][source]["group_of"][self.rows]
        return self._source_means[source][point][groups[:, None], positions]

    def is_aligned(self, source: int) -> Tensor:
        """Mark the tokens that have a counterpart in some source runs."""
        return self.at(self.job["sources"][source]["aligned"]) >= 0

    def take_reads(self) -> list[Any]:
        return list(Readout(self.job, self, self.seen[self.job["final"]]).take())

    def base(self, point: HookPoint) -> Tensor:
        return self.from_source(None, point)

    def logits(self, resid: Tensor) -> Tensor:
        return self.host.logits(resid).float()

    def columns(self, tokens: Tensor, entries: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        # A host may have to measure them, so it is asked for all of the job's tokens, which it remembers.
        columns, biases = self.host.columns(tuple(tokens.tolist()), like)
        return columns[entries], biases[entries]

    def frozen_norm(self, like: Tensor) -> FrozenNorm:
        return FrozenNorm(self.host.norm, like)

    def writer(self, point: HookPoint, value: Tensor) -> OutputProjection:
        return self.host.writer(point)

    def _intervened(self, point: HookPoint, value: Tensor) -> Tensor:
        value = value.clone(memory_format=torch.contiguous_format)
        source_values = {}
        for intervention, marked in self._interventions[point]:
            source = intervention["source"]  # This is the index of some source runs, a constant, or None.
            if intervention["where"] is not None:
                marked = marked & self.at(intervention["where"])
            if isinstance(source, int):
                marked = marked & self.is_aligned(source)
            lines, cells = marked.nonzero().T
            if not len(lines):
                continue
            if intervention["senders"]:
                value[lines, cells] += self._path_shift(intervention, lines, cells).to(value)
                continue

            if isinstance(source, int):
                key = source, intervention["origin"]
                if key not in source_values:
                    source_values[key] = self.from_source(*key)
                source = source_values[key][lines, cells]
            elif source is not None and source.ndim == 3:
                source = source[self.rows[lines], cells]
            intervene(value, lines, cells, source, **intervention["formula"])
        return value

    def _path_shift(self, patch: Data, lines: Tensor, cells: Tensor) -> Tensor:
        """Return what the senders write in the source runs, less what they write here."""
        changes = []
        for sender, units, n_units in patch["senders"]:
            source = self.from_source(patch["source"], sender)[lines, cells]
            base = self.seen[sender][lines, cells]
            if sender[0] == "head":
                projection = self.host.writer(sender)
                source = projection.by_unit(source.to(base), n_units)[:, units].sum(1)
                base = projection.by_unit(base, n_units)[:, units].sum(1)
            changes.append((source - base.to(source)).cpu())
        return projected(torch.stack(changes).sum(0), patch["basis"])
