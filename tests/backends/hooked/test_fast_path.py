"""The fast pass equals the plain one on random plans, and computes less."""

import functools

import numpy as np
import pytest
import torch
from support import zoo
from support.plans import RandomPlans, same_results
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from glassbox.backends.hooked import kernels
from glassbox.backends.hooked.load import checked_executor
from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Activations, Intervention, Plan, Scores, SourceRuns, Top

PLAIN_ONLY = {"hybrid", "hybrid-vision", "bloom", "gemma4-per-layer"}
FAST = [family for family in zoo.FAMILIES if family not in PLAIN_ONLY]


@functools.cache
def executors(family):
    """A fast one with little memory, so that it splits its work and evicts, and a plain one."""
    model = zoo.build(family)
    (fast, _), (plain, _) = checked_executor(model, 2**18), checked_executor(model, 2**28)
    plain.fast = False
    return fast, plain


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in zoo.FURTHER)) for name in FAST]
)
def test_random_plans(name):
    fast, plain = executors(name)
    for seed in range(25):
        plans = RandomPlans([seed, *name.encode()], fast.adapter.architecture)
        same_results(fast, plain, plans.plan() if seed % 5 else plans.around_circuits())


def operations(executor, plan):
    with FlopCounterMode(display=False) as counter:
        executor.run(plan)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox-parallel"])
def test_what_an_intervention_replaces_is_not_computed(name):
    executor, _ = checked_executor(zoo.build(name), 2**28)
    points = executor.adapter.architecture.points

    def cost(*variants):
        read = Scores(np.array([0]), np.array([11]), np.array([0]), normalized=False)
        return operations(executor, Plan([tuple(range(12))], [read], [(nudge, *each) for each in variants]))

    nudge = Intervention(HookPoint("resid", 0), None, weight=0.1)
    cost(no_heads := [Intervention(point, None) for point in points("head")])  # This fills the caches.
    whole, no_mlps = cost([]), [Intervention(point, None) for point in points("mlp")]
    assert cost(no_heads + no_mlps) < min(cost(no_heads), cost(no_mlps)) <= max(cost(no_heads), cost(no_mlps)) < whole


def test_a_cached_run_gives_its_activations_with_no_pass():
    executor, _ = checked_executor(zoo.build("llama"), 2**28)
    top = Plan([tuple(range(12))], [Top(np.array([0]), np.array([11]))])
    inside = Plan(top.rows, [Activations(HookPoint(kind, 2)) for kind in ("resid", "head", "mlp")])
    assert operations(executor, top) > operations(executor, top) > operations(executor, inside) == 0
    for plan in (top, inside, Plan(top.rows, [Activations(HookPoint(kind, 1)) for kind in ("pattern", "neuron")])):
        same_results(executor, executors("llama")[1], plan)


def test_the_self_check_gives_the_fast_path_to_the_families_that_allow_it(family):
    assert executors(family)[0].fast == (family in FAST)


def test_a_late_edit_computes_only_what_it_can_change():
    executor, _ = checked_executor(zoo.build("llama"), 2**28)
    row, twin = tuple(range(12)), (*range(9), 50, 51, 52)
    donors = SourceRuns([(twin,)], [0], np.arange(12)[None])
    plan = Plan([row], [Top(np.array([0]), np.array([11]))], [(Intervention(HookPoint("head", 1), donors, (0,)),)])
    executor.run(plan)
    before = executor.work
    executor.run(plan)
    assert executor.work - before == 3 * 2 + 1  # Three tokens in two layers, and the unedited run's last token.


@pytest.mark.parametrize("left_on", ["nothing", "a head", "a token", "a token without a source"])
def test_the_empty_circuit_computes_only_the_scored_token(left_on):
    executor, _ = checked_executor(zoo.build("llama"), 2**28)
    row, others = tuple(range(12)), np.arange(12) != 11
    aligned = np.where(others | (left_on != "a token without a source"), np.arange(12), -1)
    source = SourceRuns([(tuple(range(20, 32)),)], [0], aligned[None])
    *earlier, last = executor.adapter.architecture.points("head")
    units, where = (1, 2, 3) if left_on == "a head" else None, others[None] if left_on == "a token" else None
    variant = (*(Intervention(point, source) for point in earlier), Intervention(last, source, units, where))
    plan = Plan([row], [Top(np.array([0]), np.array([11]))], [variant])
    same_results(executor, executors("llama")[1], plan)
    before = executor.work
    executor.run(plan)
    assert executor.work - before == (1 if left_on == "nothing" else 12) * 3 + 1


def test_a_source_runs_no_further_than_the_activations_that_are_read():
    executor, _ = checked_executor(zoo.build("llama"), 2**28)
    row, other, head = tuple(range(12)), tuple(range(20, 32)), HookPoint("head", 0)
    patch = Intervention(head, SourceRuns([(other,)], [0], np.arange(12)[None]))
    same_results(executor, executors("llama")[1], Plan([row], [Activations(HookPoint("pattern", 1))], [(patch,)]))
    assert executor.cache.holds(other, {head}) and not executor.cache.holds(other, {HookPoint("head", 1)})
    same_results(executor, executors("llama")[1], Plan([other], [Top(np.array([0]), np.array([11]))]))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("name", "memory"), [("gpt2", 2**28), ("llama", 2**28), ("llama", 2**15)])
def test_onednn_gives_the_same_results_with_room_for_packed_weights_or_without(name, memory, monkeypatch):
    plain, used = executors(name)[1], []
    monkeypatch.setattr(kernels, "_MIN_PACKED_ENTRIES", 0)
    monkeypatch.setattr(kernels, "is_onednn_faster", lambda module, packs, tokens: used.append(packs) or True)
    packed, _ = checked_executor(plain.adapter.model, memory)
    assert used == [memory == 2**28] and packed.fast
    for seed in range(8):
        same_results(packed, plain, RandomPlans(seed, plain.adapter.architecture).plan())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("module", [torch.nn.Linear(40, 24), Conv1D(24, 40)])
def test_onednns_product_has_the_gradient_of_the_module_that_it_replaces(module):
    torch.manual_seed(0)
    x, upstream = torch.randn(3, 5, 40, requires_grad=True), torch.randn(5, 3, 24).transpose(0, 1)
    found, expected = kernels._by_onednn(module, packs=True)(x), module(x)
    assert torch.allclose(found, expected, atol=1e-4)
    assert torch.allclose(*(torch.autograd.grad(each, x, upstream)[0] for each in (found, expected)), atol=1e-4)


@pytest.mark.parametrize("name", FAST)
def test_a_run_that_opens_as_a_kept_one_computes_only_the_rest(name):
    executor, _ = checked_executor(zoo.build(name), 2**28)
    row, others = tuple(range(12)), [(*range(9), 50, 51, 52), tuple(range(7)), (*range(5), *range(40, 50))]
    executor.run(Plan([row], [Top(np.array([0]), np.array([11]))]))
    plan, before = Plan(others, [Top(np.arange(3), np.array([11, 6, 14]))]), executor.work
    same_results(executor, executors(name)[1], plan)
    assert executor.work - before == (3 + 1 + 10) * 3 + 3


def test_two_loads_take_the_same_product_when_the_timings_disagree(monkeypatch):
    timings = iter([True, False])
    monkeypatch.setattr(kernels, "_IS_FASTER", {})
    monkeypatch.setattr(kernels, "_time_onednn", lambda *_: next(timings))
    shapes = [(4, 8), (4, 8), (8, 8)]
    assert [kernels.is_onednn_faster(torch.nn.Linear(*shape), True, 16) for shape in shapes] == [True, True, False]
