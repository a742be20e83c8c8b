"""The fast pass equals the plain one on random plans, and computes less."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import zoo
from support.bench import close

from glassbox.backends.hooked.selfcheck import checked_executor
from glassbox.core.architecture import EMBEDDING, QKV, Point
from glassbox.core.plan import Activations, Divergence, Donors, Edit, Objective, Plan, Reroute, Scores, Slope, Top

PLAIN_ONLY = {"hybrid", "hybrid-vision", "bloom"}
FAST = [family for family in zoo.FAMILIES if family not in PLAIN_ONLY]


@functools.cache
def executors(family):
    """A fast one with little memory, so that it splits its work and evicts, and a plain one."""
    model = zoo.build(family)
    (fast, _), (plain, _) = checked_executor(model, 2**18), checked_executor(model, 2**28)
    plain.fast = False
    return fast, plain


class RandomPlans:
    def __init__(self, seed, architecture):
        self.draw, self.architecture = np.random.default_rng(seed), architecture
        self.rows = [self.tokens(length) for length in self.draw.integers(1, 13, self.draw.integers(1, 5))]
        self.lengths = np.array([len(row) for row in self.rows])
        self.shape = len(self.rows), self.lengths.max()
        self.donors = [self.random_donors() for _ in range(2)]

    def pick(self, options):
        return options[self.draw.integers(len(options))]

    def tokens(self, count):
        return tuple(self.draw.integers(zoo.VOCABULARY, size=count).tolist())

    def random_donors(self, held=()):
        """Twins that share an opening with the row, means of several, and others of another length."""
        groups, aligned = [], np.full(self.shape, -1)
        for number, row in enumerate(self.rows):
            shared, length = self.draw.integers(len(row) + 1), len(row) + self.pick([0, 0, 2])
            groups.append(tuple(row[:shared] + self.tokens(length - shared) for _ in range(self.pick([1, 1, 3]))))
            aligned[number, : len(row)] = np.arange(len(row)) + (length - len(row)) * (np.arange(len(row)) >= shared)
        aligned[self.draw.random(self.shape) < self.pick([0, 0, 0.2])] = -1
        return Donors([group[:1] for group in groups] if held else groups, range(len(groups)), aligned, held)

    def where(self):
        last = np.arange(self.shape[1]) == self.lengths[:, None] - 1
        return self.pick([None, last, self.draw.random(self.shape) < 0.3])

    def units(self, point):
        count = self.architecture.units(point)
        return tuple(self.draw.choice(count, self.draw.integers(1, min(count, 3) + 1), replace=False).tolist())

    def edit(self):
        kind = self.pick(["resid", "head", "head", "attn", "neuron", "mlp", "mlp_in", *QKV])
        point, width = self.pick(self.architecture.points(kind) or [EMBEDDING]), self.architecture.width
        common = {"units": self.units(point), "where": self.where()}
        if point.kind in (*QKV, "mlp_in"):
            return self.reroute(point, **common)
        if point == self.architecture.final and self.draw.random() < 0.5:
            return self.reroute(point, **common)
        if point.kind in ("head", "neuron") or self.draw.random() < 0.5:
            return Edit(point, self.pick([None, *self.donors]), weight=self.pick([1, 1, 0.4]), **common)
        return Edit(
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
        return Reroute(point, self.pick(self.donors), tuple((s, self.units(s)) for s in sorted(senders)), **common)

    def plan(self):
        held = tuple(self.edit() for _ in range(self.pick([0, 0, 1, 2])))
        if held:
            self.donors.append(self.random_donors((Edit(Point("head", 0), None, (1,)),)))
        variants = [tuple(self.edit() for _ in range(self.draw.integers(4))) for _ in range(self.draw.integers(1, 6))]
        rows = np.arange(len(self.rows)).repeat(2)
        positions = self.pick([self.lengths[rows] - 1, self.draw.integers(self.lengths[rows])])
        scores = Scores(rows, positions, np.array(self.tokens(len(rows))), normalized=self.pick([False, True]))
        own = np.where(np.arange(self.shape[1]) < self.lengths[:, None], np.arange(self.shape[1]), -1)
        reads = [scores, Divergence(rows, positions, Donors([(r,) for r in self.rows], range(len(self.rows)), own))]
        match self.pick(["outputs", "outputs", "outputs", "activations", "slopes"]):
            case "activations":
                reads.append(Activations(self.pick(self.architecture.points("resid", "head", "pattern", "mlp"))))
            case "slopes":
                point = self.pick(self.architecture.points("resid", "head", "mlp"))
                objective = Objective(scores, self.draw.normal(size=(len(variants), len(rows))))
                return Plan(self.rows, [Slope(point, self.donors[0], (None, self.where()))], variants, held, objective)
        return Plan(self.rows, [*reads, Top(rows, positions)], variants, held)


@pytest.mark.parametrize("name", FAST)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_random_plans(name, seed):
    fast, plain = executors(name)
    plan = RandomPlans(seed, fast.anatomy.architecture).plan()
    for found, expected in zip(fast.run(plan), plain.run(plan), strict=True):
        close(*(each["logprob"] if each.dtype.names else each for each in (found, expected)))


def test_the_self_check_gives_the_fast_path_to_the_families_that_allow_it(family):
    assert executors(family)[0].fast == (family in FAST)


def test_a_late_edit_computes_only_what_it_can_change():
    executor, _ = checked_executor(zoo.build("llama"), 2**28)
    row, twin = tuple(range(12)), (*range(9), 50, 51, 52)
    donors = Donors([(twin,)], [0], np.arange(12)[None])
    plan = Plan([row], [Top(np.array([0]), np.array([11]))], [(Edit(Point("head", 1), donors, (0,)),)])
    executor.run(plan)
    before = executor.work
    executor.run(plan)
    assert executor.work - before == 3 * 2 + 1  # Three tokens in two layers, and the unedited run's last token.
