"""Carries out a job beside the model. It imports torch alone, because it is shipped to remote servers as source.

A job is part of a plan, as dicts and tensors; `jobs.py` writes it. Donors run first and stay here, and only the reads
go back. The model is a *host*, with:

    forward(ids, points, visit, start)   a pass that calls visit(point, value), and goes on with what that returns.
                                         It may leave out the layers before `start`
    logits(stream), norm(stream)         with and without the unembedding
    writer(point), columns(tokens, like) the output projection behind some heads or neurons; part of the unembedding
    lines(length)                        how many prompts a pass may hold
    output(row)                          the model's own logits after a row, to check the above by
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from glassbox.backends.tensors import Coder, FrozenNorm, moved, slope_terms

Data = dict[str, Any]
Point = tuple[str, int]
Kept = dict[Point, Tensor]
"""`[group, pos, d]`, by point."""
Line = tuple[int, int]
"""A variant on a row."""

FULL_LOGITS = 128
"""Positions whose whole vocabulary is held at once."""


def carry_out(job: Data, host: Any, pulse: Any = None) -> list[Tensor]:
    """For each read, `[variant, entry or row, ...]`."""
    if "output" in job:
        return [host.output(job["output"]).detach().float().cpu()[job["tokens"]]]
    kept, results = [keep(donors, host) for donors in job["donors"]], {}
    batches = list(batched(job, host))
    for number, lines in enumerate(batches):
        if pulse:
            pulse(number / len(batches))
        sweep = Pass(job, kept, lines, host)
        for index, where, values in sweep.run(job["watch"], job["final"], Readout(sweep).take):
            if index not in results:
                shape = len(job["variants"]), job["reads"][index]["count"], *values.shape[1:]
                results[index] = torch.zeros(shape, device="cpu", dtype=torch.float32)
            results[index][where] = values.detach().float().cpu()
    return [results.get(index, torch.zeros(0)) for index in range(len(job["reads"]))]


def keep(donors: Data, host: Any) -> Kept:
    """Each group's mean activations."""
    run, points, means = donors["run"], donors["points"], {}
    kept, longest = [keep(inner, host) for inner in run["donors"]], max(map(len, run["rows"]))
    for lines in batched(run, host):
        sweep = Pass(run, kept, lines, host)
        sweep.run(points, max(points, key=order), None)
        for point in points:
            value = sweep.seen[point].detach().float()
            if point not in means:
                means[point] = value.new_zeros(len(donors["shares"]), longest, value.shape[-1])
            # Padding is garbage, and one group's must not reach another as NaN.
            value = torch.where(sweep.inside.to(value.device)[..., None], value, 0)
            shares = donors["shares"][:, sweep.rows].to(value)
            means[point][:, : value.shape[1]] += torch.einsum("gl,lpd->gpd", shares, value)
    return means


def order(point: Point) -> tuple[int, int]:
    return point[1], ("resid", "pattern", "head", "attn", "mlp_in", "neuron", "mlp").index(point[0])


def batched(run: Data, host: Any) -> Iterator[list[Line]]:
    """Lines that start at one layer, longest first."""
    for start in sorted(set(run["starts"])):
        lines = [(v, r) for v, own in enumerate(run["starts"]) if own == start for r in range(len(run["rows"]))]
        lines.sort(key=lambda line: -len(run["rows"][line[1]]))
        while lines:
            count = host.lines(len(run["rows"][lines[0][1]]))
            yield lines[:count]
            lines = lines[count:]


class Pass:
    """One forward pass. Tensors are `[line, pos, ...]`, padded on the right, where a causal model cannot look."""

    def __init__(self, run: Data, kept: list[Kept], lines: list[Line], host: Any) -> None:
        self.job, self.host, self._kept = run, host, kept
        self.variants, self.rows = torch.tensor(lines).T
        sequences = [torch.tensor(run["rows"][row]) for _, row in lines]
        self._ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        self.inside = torch.arange(self._ids.shape[1]) < torch.tensor([len(each) for each in sequences])[:, None]
        self.seen: Kept = {}
        self._start = run["starts"][lines[0][0]]
        # A run that is resumed has had the held edits of the earlier layers, and of the stream that it starts from.
        done = order(("resid", self._start)) if self._start else (-1, 0)
        placed = [(edit, self.inside) for edit in run["held"] if order(edit["point"]) > done]
        for variant in self.variants.unique().tolist():
            placed += [(edit, self.inside & (self.variants == variant)[:, None]) for edit in run["variants"][variant]]
        self._edits: dict[Point, list[tuple[Data, Tensor]]] = {}
        for edit, mine in placed:
            self._edits.setdefault(edit["point"], []).append((edit, mine))

    def run(self, watch: list[Point], last: Point, finish: Callable[[], Any] | None) -> Any:
        """`finish` is called at the last point, while the host can still be asked."""
        senders = {sender for own in self._edits.values() for edit, _ in own for sender, _, _ in edit["senders"]}
        watched, first, finished = {*watch, *senders, last}, ("resid", self._start), []
        needs_gradients = self.job.get("objective") is not None
        points = {*watched, *(point for point in self._edits if order(point) <= order(last))}
        points |= {first} if self._start or needs_gradients else set()
        unvisited = set(points)

        def visit(point: Point, value: Tensor) -> Tensor:
            unvisited.discard(point)
            if point == first and self._start:
                value = self.donated(self.job["own"], point)[0].to(value)
            if point in self._edits:
                value = self._edited(point, value)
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
        """A `[row, pos]` table, for these lines."""
        return table[self.rows, : self._ids.shape[1]]

    def donated(self, donors: int, point: Point) -> tuple[Tensor, Tensor]:
        """The donors' value for each token, and whether it has one."""
        aligned, groups = self.at(self.job["donors"][donors]["aligned"]), self.job["donors"][donors]["group_of"]
        return self._kept[donors][point][groups[self.rows][:, None], aligned.clamp_min(0)], aligned >= 0

    def _edited(self, point: Point, value: Tensor) -> Tensor:
        value, donated = value.clone(memory_format=torch.contiguous_format), {}
        for edit, marked in self._edits[point]:
            source, count = edit["source"], edit["count"]
            marked = marked if edit["where"] is None else marked & self.at(edit["where"])
            if isinstance(source, int):
                marked = marked & (self.at(self.job["donors"][source]["aligned"]) >= 0)
            lines, slots = marked.nonzero().T
            if not len(lines):
                continue
            if edit["senders"]:
                value[lines, slots] += self._shift(edit, lines, slots).to(value)
                continue
            if isinstance(source, int):
                if (key := (source, edit["origin"])) not in donated:
                    donated[key] = self.donated(*key)[0]
                source = donated[key][lines, slots]
            elif source is None:
                source = torch.zeros(count)
            elif source.ndim == 3:
                source = source[self.rows[lines], slots]
            by_unit, units = value.view(*marked.shape, count, -1), torch.tensor(edit["units"])
            source = source.to(value).view(-1, count, source.shape[-1] // count)[:, units]
            index = lines[:, None], slots[:, None], units
            own = by_unit[index]
            if edit["features"]:
                coder = Coder(edit["features"], value.device)
                by_unit[index] = coder.moved(own, None if edit["source"] is None else source, edit["weight"])
            else:
                by_unit[index] = moved(own, source, edit["add"], edit["weight"], edit["basis"], edit["outside"])
        return value

    def _shift(self, edit: Data, lines: Tensor, slots: Tensor) -> Tensor:
        """What the senders write in the donors, less what they write here."""
        changes = []
        for sender, units, count in edit["senders"]:
            theirs, ours = self.donated(edit["source"], sender)[0][lines, slots], self.seen[sender][lines, slots]
            if sender[0] == "head":
                writer = self.host.writer(sender)
                theirs, ours = (writer.shares(each.to(ours), count)[:, units].sum(1) for each in (theirs, ours))
            changes.append((theirs - ours.to(theirs)).cpu())
        return torch.stack(changes).sum(0)


class Readout:
    def __init__(self, sweep: Pass) -> None:
        self._pass, self._job, self._host = sweep, sweep.job, sweep.host
        self._logits: dict[tuple[int, ...], Tensor] = {}

    def take(self) -> list[tuple[int, tuple[Tensor, Tensor], Tensor]]:
        """Each read's index, the variants and entries that this pass holds, and their values."""
        taken, sweep, gradients = [], self._pass, self._gradients()
        for index, read in enumerate(self._job["reads"]):
            if read["kind"] == "activations":
                taken.append((index, (sweep.variants, sweep.rows), self._activations(read)))
            elif read["kind"] == "direct":
                taken.append((index, (sweep.variants, sweep.rows), self._direct(read)))
            elif read["kind"] == "slope":
                taken.append((index, (sweep.variants, sweep.rows), self._slope(read, gradients[read["point"]])))
            else:
                taken += [(index, where, values) for where, values in self._outputs(read)]
        return taken

    def _outputs(self, read: Data) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor]]:
        sweep, final = self._pass, self._pass.seen[self._job["final"]]
        lines, entries = (sweep.rows[:, None] == read["rows"]).nonzero().T
        places, place_of = (lines * final.shape[1] + read["positions"][entries]).unique(return_inverse=True)
        for start in range(0, len(places), FULL_LOGITS):
            some, mine = places[start : start + FULL_LOGITS], (place_of >= start) & (place_of < start + FULL_LOGITS)
            if (key := tuple(some.tolist())) not in self._logits:
                self._logits = {key: self._host.logits(final.flatten(0, 1)[some]).float()}
            logits, token = self._logits[key], place_of[mine] - start
            if read["kind"] == "scores":
                values = (logits.log_softmax(-1) if read["normalized"] else logits)[
                    token, read["tokens"][entries[mine]]
                ]
            elif read["kind"] == "top":
                top = logits.log_softmax(-1).topk(read["k"])
                values = torch.stack([top.indices.float(), top.values], -1)[token]
            else:
                theirs = sweep.donated(read["reference"], self._job["final"])[0].flatten(0, 1)[some]
                reference = self._host.logits(theirs.to(final)).float().log_softmax(-1)
                values = (reference.exp() * (reference - logits.log_softmax(-1))).sum(-1)[token]
            yield (sweep.variants[lines[mine]], entries[mine]), values

    def _activations(self, read: Data) -> Tensor:
        sweep, longest = self._pass, self._job["longest"]
        value = sweep.seen[read["point"]].detach().float().cpu()
        if read["point"][0] == "pattern":
            value = torch.nn.functional.pad(value, (0, longest - value.shape[-1]))
        else:
            value = value.unflatten(-1, (read["units"], -1))
        if read["positions"] is not None:
            return value[torch.arange(len(value))[:, None], read["positions"][sweep.rows]]
        value = torch.where(sweep.inside[..., None, None], value, 0)
        return torch.nn.functional.pad(value, (0, 0, 0, 0, 0, longest - value.shape[1]))

    def _direct(self, read: Data) -> Tensor:
        sweep, along, final = self._pass, read["along"], self._pass.seen[self._job["final"]]
        mine = sweep.rows[:, None] == along["rows"]
        at = torch.arange(len(mine)), along["positions"][mine.int().argmax(1)]
        columns, biases = self._host.columns(tuple(along["tokens"].tolist()), final[0, 0])
        weights, norm = (mine * read["weights"]).to(columns), FrozenNorm(self._host.norm, final[0, 0])
        readout, value = weights @ columns, sweep.seen[read["point"]][at]
        direction = norm.pull(readout, final[at])
        if read["point"][0] in ("head", "neuron"):
            return self._host.writer(read["point"]).along(value, read["units"], direction)
        constant = readout.to(direction) @ norm.bias + (weights @ biases).to(direction)
        return torch.stack(
            [(value.to(direction) * direction).sum(-1), constant * (read["point"] == self._job["final"])], -1
        )

    def _gradients(self) -> Kept:
        if (objective := self._job["objective"]) is None:
            return {}
        total = sum((values * objective["weights"][at].to(values)).sum() for at, values in self._outputs(objective))
        points = list({read["point"] for read in self._job["reads"] if read["kind"] == "slope"})
        inputs = [self._pass.seen[point] for point in points]
        return dict(
            zip(points, torch.autograd.grad(torch.as_tensor(total), inputs, materialize_grads=True), strict=True)
        )

    def _slope(self, read: Data, gradient: Tensor) -> Tensor:
        sweep = self._pass
        theirs, aligned = sweep.donated(read["toward"], read["point"])
        own = sweep.donated(self._job["own"], read["point"])[0]
        gradient = gradient.to(own).unflatten(-1, (read["units"], -1))
        terms = slope_terms(gradient, own, theirs, read["basis"], read["features"])
        places = torch.stack([sweep.inside & aligned & (True if w is None else sweep.at(w)) for w in read["places"]], 1)
        return places.to(terms) @ terms
