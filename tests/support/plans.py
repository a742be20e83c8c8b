"""Random plans of every kind of edit and read, to compare executors by."""

import numpy as np

from glassbox.core.architecture import EMBEDDING, QKV, HookPoint
from glassbox.core.plan import (
    Activations,
    DirectLogitAttribution,
    Divergence,
    GradientAttribution,
    Gradients,
    Intervention,
    Objective,
    PathPatch,
    Plan,
    Scores,
    SourceRuns,
    Top,
)
from support import zoo
from support.session import close


def same_results(one, other, plan, within=1e-4):
    for found, expected in zip(one.run(plan), other.run(plan), strict=True):
        close(*(each["logprob"] if each.dtype.names else each for each in (found, expected)), within)


class RandomPlans:
    def __init__(self, seed, architecture, gradients=True, imposes=True):
        self.imposes = imposes and architecture.points("pattern")
        self.kinds = ["outputs"] * 3 + ["activations", "direct"] + ["slopes", "gradients"] * gradients
        self.draw, self.architecture = np.random.default_rng(seed), architecture
        self.rows = [self.tokens(length) for length in self.draw.integers(1, 13, self.draw.integers(1, 5))]
        self.lengths = np.array([len(row) for row in self.rows])
        self.shape = len(self.rows), self.lengths.max()
        self.donors = [self.random_donors() for _ in range(2)]

    def pick(self, options):
        return options[self.draw.integers(len(options))]

    def tokens(self, count):
        return tuple(self.draw.integers(zoo.VOCABULARY, size=count).tolist())

    def random_donors(self, background=()):
        """Twins that share an opening with the row, means of several, and others of another length."""
        groups, aligned = [], np.full(self.shape, -1)
        for number, row in enumerate(self.rows):
            shared, length = self.draw.integers(len(row) + 1), len(row) + self.pick([0, 0, 2])
            groups.append(tuple(row[:shared] + self.tokens(length - shared) for _ in range(self.pick([1, 1, 3]))))
            aligned[number, : len(row)] = np.arange(len(row)) + (length - len(row)) * (np.arange(len(row)) >= shared)
        aligned[self.draw.random(self.shape) < self.pick([0, 0, 0.2])] = -1
        return SourceRuns(
            [group[:1] for group in groups] if background else groups, range(len(groups)), aligned, background
        )

    def where(self):
        last = np.arange(self.shape[1]) == self.lengths[:, None] - 1
        return self.pick([None, last, self.draw.random(self.shape) < 0.3])

    def units(self, point):
        count = self.architecture.units(point)
        return tuple(self.draw.choice(count, self.draw.integers(1, min(count, 3) + 1), replace=False).tolist())

    def edit(self):
        kind = self.pick(["resid", "head", "head", "attn", "neuron", "mlp", "mlp_in", *QKV])
        point, width = self.pick(self.architecture.points(kind) or [EMBEDDING]), self.architecture.d_model
        common = {"units": self.units(point), "where": self.where()}
        if point.kind in (*QKV, "mlp_in"):
            return self.reroute(point, **common)
        if point == self.architecture.final and self.draw.random() < 0.5:
            return self.reroute(point, **common)
        if point.kind in ("head", "neuron") or self.draw.random() < 0.5:
            source, weight = self.pick([None, *self.donors]), self.pick([1, 1, 0.4])
            # In a stream of zeros, the norms would blow rounding up into a signal.
            return Intervention(
                point, source, weight=0.4 if source is None and point.kind == "resid" else weight, **common
            )
        return Intervention(
            point,
            self.pick([self.draw.normal(size=width), self.draw.normal(size=(*self.shape, width)), *self.donors]),
            operation=self.pick(["add", "replace"]),
            basis=self.pick([None, np.linalg.qr(self.draw.normal(size=(width, 2))).Q.T]),
            outside=self.pick([False, True]),
            **common,
        )

    def reroute(self, point, **common):
        writers = [EMBEDDING, *self.architecture.points("head", "mlp")]
        feeding = [sender for sender in writers if self.architecture.feeds(sender, point)]
        senders = {self.pick(feeding) for _ in range(3)}
        basis = self.pick([None, None, np.linalg.qr(self.draw.normal(size=(self.architecture.d_model, 2))).Q.T])
        sent = tuple((sender, self.units(sender)) for sender in sorted(senders))
        return PathPatch(point, self.pick(self.donors), sent, basis=basis, **common)

    def imposed(self):
        """A random causal pattern for some heads of one layer."""
        point, (rows, longest) = self.pick(self.architecture.points("pattern")), self.shape
        pattern = np.tril(self.draw.random((rows, self.architecture.units(point), longest, longest)))
        pattern /= pattern.sum(-1, keepdims=True)
        return Intervention(point, pattern.swapaxes(1, 2).reshape(rows, longest, -1), self.units(point))

    def around_circuits(self):
        """Most heads and MLPs take one source's values, on rows that come twice, as they do around a circuit."""
        source, twice = self.pick([*self.donors, *self.donors, None]), np.tile(np.arange(len(self.rows)), 2)
        source = source and SourceRuns(source.groups, twice, source.aligned[twice])

        def around():
            for point in self.architecture.points("head", "mlp"):
                kept, where = self.pick([(), self.units(point)[:1]]), self.where()
                others = tuple(unit for unit in range(self.architecture.units(point)) if unit not in kept)
                yield from [Intervention(point, source, others)] if others else []
                yield from [Intervention(point, source, kept, ~where[twice])] if kept and where is not None else []

        background, variants = (), [(), tuple(around()), tuple(around())]
        if self.draw.random() < 0.5:
            background, variants = variants[1], [(), *((each,) for each in variants[2][:3])]
        rows = [self.rows[row] for row in twice]
        scores = Scores(np.arange(len(rows)), self.lengths[twice] - 1, np.array(self.tokens(len(rows))))
        if not source or self.draw.random() < 0.6:
            return Plan(rows, [scores], variants, background)
        reads = [GradientAttribution(point, source) for point in self.architecture.points("head", "mlp")]
        return Plan(rows, [scores, *reads], background=background, objective=Objective(scores, np.ones((1, len(rows)))))

    def plan(self):
        background = tuple(self.edit() for _ in range(self.pick([0, 0, 1, 2])))
        if background:
            self.donors.append(self.random_donors((Intervention(HookPoint("head", 0), None, (1,)),)))
        variants = [tuple(self.edit() for _ in range(self.draw.integers(4))) for _ in range(self.draw.integers(1, 6))]
        rows = np.arange(len(self.rows)).repeat(2)
        positions = self.pick([self.lengths[rows] - 1, self.draw.integers(self.lengths[rows])])
        scores = Scores(rows, positions, np.array(self.tokens(len(rows))), normalized=self.pick([False, True]))
        own = np.where(np.arange(self.shape[1]) < self.lengths[:, None], np.arange(self.shape[1]), -1)
        reads = [scores, Divergence(rows, positions, SourceRuns([(r,) for r in self.rows], range(len(self.rows)), own))]
        match self.pick(self.kinds):
            case "activations":
                reads.append(
                    Activations(self.pick(self.architecture.points("resid", "head", "pattern", "neuron", "mlp")))
                )
            case "outputs" if self.imposes and self.draw.random() < 0.4:
                variants = [
                    (*variant, self.imposed()) if number != 1 else variant for number, variant in enumerate(variants)
                ]
            case "gradients":
                read = Gradients(self.pick(self.architecture.points("resid", "attn", "mlp")), positions.reshape(-1, 2))
                objective = Objective(scores, self.draw.normal(size=(len(variants), len(rows))))
                return Plan(self.rows, [scores, read], variants, background, objective)
            case "direct":
                along = Scores(rows, self.lengths[rows] - 1, scores.tokens)
                point = self.pick(self.architecture.points("resid", "head", "neuron", "mlp"))
                reads.append(DirectLogitAttribution(point, along, self.draw.normal(size=len(rows))))
            case "slopes":
                point = self.pick(self.architecture.points("resid", "head", "mlp"))
                objective = Objective(scores, self.draw.normal(size=(len(variants), len(rows))))
                return Plan(
                    self.rows,
                    [GradientAttribution(point, self.donors[0], (None, self.where()))],
                    variants,
                    background,
                    objective,
                )
        return Plan(self.rows, [*reads, Top(rows, positions)], variants, background)
