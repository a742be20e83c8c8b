"""Takes a plan's reads (logits, activations, gradients, attributions) from a forward pass, on every backend.

A *row* is a prompt, and a *variant* is a set of interventions. A *line* is one sequence of the batch. It belongs to one
row, and may hold several variants end to end. A *cell* is one token of a line. An *entry* is one (row, position) at
which a read asks for the model's output.

This file and `tensors.py` depend on torch alone, because they are sent to remote servers as source. So a read arrives
as the dict that `core.plan.read_data` makes of it. The pass is any object with these members, whose tensors are
`[line, cell, ...]`:

    rows, variant, position          each line's row, and each cell's variant (or PADDING) and position in that row
    seen                             the watched hook points' values
    from_source(source, point)       each cell's value in some source runs, wherever `is_aligned(source)`.
                                     The source None is the base run
    base(point)                      the values from which a gradient attribution measures the change
    logits(resid)                    the final norm and the unembedding. With `unembeds_columns`, it also takes tokens
    columns(tokens, entries, like)   the rows and biases of the unembedding for `tokens[entries]`
    frozen_norm(like)                the final norm, as a `FrozenNorm`
    writer(point, value)             the `OutputProjection` behind some heads or neurons
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from glassbox.backends.tensors import SaeFormulas, projected

Data = dict[str, Any]
Cells = tuple[Tensor, Tensor]

PADDING = -1
_FULL_LOGITS = 64
"""How many positions are unembedded over the whole vocabulary at once."""


class Readout:
    """Reads one pass, whose last residual stream is `final`. The job gives `reads`, `objective` and `longest`."""

    def __init__(self, job: Data, forward: Any, final: Tensor) -> None:
        self._job, self._pass, self._final = job, forward, final
        self._last_logits: tuple[Tensor, Tensor] | None = None
        self._sender_changes: dict[Any, Tensor] = {}
        self._gradients = self._backward(job["objective"]) if job["objective"] else {}

    def take(self) -> Iterator[tuple[int, tuple[Any, Tensor], Tensor]]:
        """Yield (read's index, (variants, indices), values). The indices are entries or, inside the model, rows."""
        forward = self._pass
        variants = [variant for variant in forward.variant.unique().tolist() if variant != PADDING]
        for index, read in enumerate(self._job["reads"]):
            if "point" not in read:
                yield from ((index, where, values) for where, values in self._outputs(read))
                continue
            terms = self._attribution_terms(read) if read["kind"] == "GradientAttribution" else None
            for variant in variants:
                cells = forward.variant == variant
                lines = cells.any(1).nonzero()[:, 0]
                values = self.of_lines(read, lines, cells) if terms is None else self._summed(read, terms, cells)[lines]
                yield index, (variant, forward.rows[lines]), values

    def of_lines(self, read: Data, lines: Tensor, cells: Tensor) -> Tensor:
        """Take a read for one variant. `lines` lists the lines that hold it, and `cells` masks its tokens."""
        forward = self._pass
        if read["kind"] == "Activations":
            return self._activations(read, lines)
        if read["kind"] == "DirectLogitAttribution":
            return self._direct_attribution(read, lines)
        is_wanted = forward.position[lines, None] == read["positions"][forward.rows[lines], :, None]
        return self._gradients[read["point"]][lines[:, None], (is_wanted & cells[lines, None]).int().argmax(-1)]

    def _outputs(self, read: Data) -> Iterator[tuple[Cells, Tensor]]:
        """Yield the variants, entries and values of a read of the output. Entries at one token share its logits."""
        forward, longest = self._pass, self._job["longest"]
        keys, order = (read["rows"] * longest + read["positions"]).sort(stable=True)
        cell_keys = torch.where(forward.variant == PADDING, -1, forward.rows[:, None] * longest + forward.position)
        low, high = (torch.searchsorted(keys, cell_keys, right=right) for right in (False, True))
        every_line, every_cell = (high > low).nonzero().T
        needs_few_columns = forward.unembeds_columns and read["kind"] == "Scores" and not read["normalized"]
        step = max(1, len(every_line)) if needs_few_columns else _FULL_LOGITS
        for start in range(0, len(every_line), step):
            at = every_line[start : start + step], every_cell[start : start + step]
            # The sorted entries from `low` to `high` belong to a cell. `cell` gives each entry's index into `at`.
            counts = high[at] - low[at]
            cell = torch.repeat_interleave(counts)
            entries = order[(high[at] - counts.cumsum(0))[cell] + torch.arange(len(cell))]
            if needs_few_columns:
                columns, column = read["tokens"][entries].unique(return_inverse=True)
                values = forward.logits(self._final[at], columns)[cell, column]
            elif read["kind"] == "Scores":
                scores = self._logits(at).log_softmax(-1) if read["normalized"] else self._logits(at)
                values = scores[cell, read["tokens"][entries]]
            elif read["kind"] == "Top":
                top = self._logits(at).log_softmax(-1).topk(read["k"])
                values = torch.stack([top.indices.float(), top.values], -1)[cell]
            else:  # KL(reference || this run)
                resid = forward.from_source(read["reference"], self._job["final"])[at].to(self._final)
                tokens, token = cell_keys[at].unique(return_inverse=True)  # A token's variants share its reference.
                resid = resid.new_empty(len(tokens), resid.shape[-1]).index_copy(0, token.to(resid.device), resid)
                reference = forward.logits(resid).log_softmax(-1)[token]
                values = (reference.exp() * (reference - self._logits(at).log_softmax(-1))).sum(-1)[cell]
            yield (forward.variant[at][cell], entries), values

    def _logits(self, at: Cells) -> Tensor:
        """Unembed some cells. The last result is kept, since a plan's reads mostly want the same cells."""
        key = torch.stack(at)
        if not (self._last_logits and torch.equal(self._last_logits[0], key)):
            self._last_logits = key, self._pass.logits(self._final[at])
        return self._last_logits[1]

    def _activations(self, read: Data, lines: Tensor) -> Tensor:
        """The lines are whole rows here, so a cell is a position."""
        forward, longest = self._pass, self._job["longest"]
        value = forward.seen[read["point"]][lines].detach().float()
        if read["point"][0] == "pattern":
            value = torch.nn.functional.pad(value, (0, longest - value.shape[-1]))
        else:
            value = value.unflatten(-1, (read["units"], -1))
        if read["positions"] is not None:
            return value[torch.arange(len(lines))[:, None], read["positions"][forward.rows[lines]]]
        value[forward.variant[lines] == PADDING] = 0
        return torch.nn.functional.pad(value, (0, 0, 0, 0, 0, longest - value.shape[1]))

    def _direct_attribution(self, read: Data, lines: Tensor) -> Tensor:
        """Project each unit's output on the logit direction, pulled back through the frozen final norm.

        `along` names the logits, and `carried` is the factor by which later blocks scale the residual stream.
        """
        forward, along, like = self._pass, read["along"], self._final[0, 0]
        of_line = forward.rows[lines, None] == along["rows"]  # [line, entry]
        entries = of_line.any(0).nonzero()[:, 0]
        scored = lines, torch.where(of_line.any(1), along["positions"][of_line.int().argmax(1)], 0)
        columns, biases = forward.columns(along["tokens"], entries, like)
        weights = (of_line[:, entries] * read["weights"][entries]).to(columns)
        readout, norm = weights @ columns, forward.frozen_norm(like)
        direction = norm.pull(readout, self._final[scored]) * read["carried"]
        value = forward.seen[read["point"]][scored]
        if read["point"][0] in ("head", "neuron"):
            return forward.writer(read["point"], value).along(value, read["units"], direction)
        written = (value.to(direction) * direction).sum(-1)
        constant = torch.zeros_like(written)
        if read["point"] == self._job["final"]:
            constant = readout.to(direction) @ norm.bias + (weights @ biases).to(direction)
        return torch.stack([written, constant], -1)

    def _backward(self, objective: Data) -> dict[Any, Tensor]:
        total = sum((values * objective["weights"][at].to(values)).sum() for at, values in self._outputs(objective))
        reads = [read for read in self._job["reads"] if read["kind"] in ("GradientAttribution", "Gradients")]
        points = list({read["point"] for read in reads})
        inputs = [self._pass.seen[point] for point in points]
        retain = any(kind in ("q", "k", "v") for kind, _ in points)  # These are carried further back, head by head.
        gradients = torch.autograd.grad(torch.as_tensor(total), inputs, retain_graph=retain, materialize_grads=True)
        return dict(zip(points, gradients, strict=True))

    def gradient_by_unit(self, read: Data) -> Tensor:
        """Return the objective's gradient at a read's hook point, as `[line, cell, unit, d]`."""
        return self._gradients[read["point"]].float().unflatten(-1, (read["units"], -1))

    def _attribution_terms(self, read: Data) -> Tensor:
        """Return each token's part of a gradient attribution: `[line, cell, unit]`, and then any senders' units."""
        forward, gradient = self._pass, self.gradient_by_unit(read)
        if read["senders"]:
            by_sender = [
                carried * (gradient @ self._sender_change(read["toward"], sender, n_units).to(gradient).mT)
                for sender, n_units, carried in read["senders"]
            ]
            return torch.cat(by_sender, -1)
        base, source = forward.base(read["origin"]), forward.from_source(read["toward"], read["origin"])
        if read["features"]:
            sae, direction = SaeFormulas(read["features"], gradient.device), gradient.flatten(-2)
            terms = sae.along(source, direction) - sae.along(base, direction)
        else:
            change = projected((source - base).to(gradient), read["basis"])
            terms = (gradient * change.unflatten(-1, (-1, gradient.shape[-1]))).sum(-1)
        terms[~forward.is_aligned(read["toward"])] = 0
        return terms

    def _sender_change(self, source: Any, sender: Any, n_units: int) -> Tensor:
        """Return what a sender's units write in the source runs minus the base run, as `[line, cell, unit, d]`."""
        if (source, sender) not in self._sender_changes:
            forward = self._pass
            both = torch.stack([forward.from_source(source, sender), forward.from_source(None, sender)])
            is_head = sender[0] == "head"
            writes = forward.writer(sender, both).by_unit(both, n_units) if is_head else both.float().unsqueeze(-2)
            self._sender_changes[source, sender] = change = writes[0] - writes[1]
            change[~forward.is_aligned(source)] = 0
        return self._sender_changes[source, sender]

    def _summed(self, read: Data, terms: Tensor, cells: Tensor) -> Tensor:
        """Sum the marked cells' terms over the positions of each mask."""
        at = self._pass.rows[:, None], self._pass.position
        masks = torch.stack([cells if mask is None else cells & mask[at] for mask in read["masks"]], 1)
        return torch.einsum("lps,ls...->lp...", masks.to(terms), terms)
