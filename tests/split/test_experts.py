"""Rows that indices pick stay on their devices, as in mixtures of experts. So do those of an instance norm."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from helpers import experts
from helpers.experts import (
    STYLES,
    WAYS_BACK,
    Mixture,
    Sorting,
    by_assignment,
    by_counts,
    by_groups,
    by_mask,
    by_one_hot,
)
from helpers.parallel import Layer, Program, check, same_steps, step
from helpers.twins import assert_same, assert_same_state, assert_spread, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("style", STYLES)
def test_every_device_runs_the_experts_on_its_own_tokens(style):
    run = check(Mixture(style), torch.randn(8, 5, 6, requires_grad=True), devices=8, spread=1.01)
    assert [shape for *_, shape in run.report.gathers if shape[-1] == 6] == [(8, 5, 6)]


@pytest.mark.parametrize("style", STYLES[:-1])
def test_experts_that_some_devices_or_all_leave_out(style):
    bias = torch.zeros(6, 1, 4)
    bias[:, :, 3], bias[:4, :, 0], bias[4:, :, 0], bias[2:4, :, 1] = -50, -50, 50, -50
    check(Mixture(style), torch.randn(6, 3, 6, requires_grad=True), bias, devices=3, spread=1.01)


@pytest.mark.parametrize("options", [{"shard": True}, {"dim": 1}])
def test_sharded_and_time_major(options):
    same_steps(Mixture(by_one_hot), torch.randn(5, 7, 6, requires_grad=True), **options)


@pytest.mark.parametrize("style", [by_one_hot, by_assignment, by_mask])
def test_micro_batches(style):
    twin, x = Mixture(style), torch.randn(7, 3, 6)
    model = abreast.ModelParallel(copy.deepcopy(twin), {"gate": "sim:0", "experts": "sim:1"}, microbatches=3)
    assert_same(step(model, [x], {}), step(twin, [x], {}))
    assert_same_state(model, twin)


def test_experts_with_a_capacity():
    check(Mixture(experts.with_capacity), torch.randn(7, 5, 6, requires_grad=True), devices=3, spread=None)


@pytest.mark.parametrize("run", [by_counts, by_groups])
@pytest.mark.parametrize("back", WAYS_BACK)
def test_tokens_that_are_sorted_by_expert_stay_on_their_devices(run, back):
    x, bias = torch.randn(8, 5, 8).float().requires_grad_(), torch.tensor([0, -50, 0, 0]).float()
    report = check(Sorting(run, back).float(), x, bias, spread=1.01, tolerance=1e-5).report
    assert [shape for *_, shape in report.gathers if shape[-1] == 8] == [(8, 5, 8)]


def reads(model, *args):
    """How often a step makes the host read from a device."""
    with simdevices.record() as trace:
        model(*args).sum().backward()
    return sum(event.op == "synchronize" or event.device == "cpu" for event in trace.events)


def by_index(m, x, ids, order):
    return x[order // 2].unsqueeze(1).bmm(m.weight[ids[order]]).squeeze(1) + m.bias[ids.sort().values]


def masked(x):
    return x.index_put((x > 0,), x.new_zeros(()))


def left_sorted(x):
    return x[x[:, 0].argmax(1).argsort()].cumsum(0)


def after_the_hosts_own_work(x):
    return x[x[:, 0, 0].argmax().expand(len(torch.ones(2).nonzero()))]


@pytest.mark.parametrize("last", [*WAYS_BACK, masked, after_the_hosts_own_work, left_sorted])
def test_the_host_does_not_wait_where_one_device_would_not(last):
    twin = Sorting(by_index, last) if last in WAYS_BACK else Layer(last, 8)
    model, x = abreast.DataParallel(copy.deepcopy(twin), sim(3)), torch.randn(7, 3, 8, device="sim:0")
    model(x)  # The first copy over a link tests it.
    assert reads(model, x) <= reads(twin.to("sim:0"), x)


def sorting(use):
    def run(h):
        ids = h.argmax(1)
        return use(h, ids, ids.argsort(stable=True))

    return Layer(run, then=False)


def rewritten(h, ids, order):
    rows, whole = h[order], order // 1
    order[0] = whole[1]
    return rows, h[order], h[whole], rows[order.argsort(stable=True)]


def filled_through_a_view(h, ids, order):
    out = torch.zeros_like(rows := h[order])
    first = out[:3]
    return out.index_copy_(0, order, rows), first


SORTED = {
    "slices": lambda h, ids, order: (h[order][1:5], h[order][-1], h[order].flip(0), h[order].flatten()),
    "beside others": lambda h, ids, order: (h[order] + h, torch.cat([h[order], h]), h[order].cumsum(0)),
    "again": lambda h, ids, order: (h[order][order], h[order][ids[order].argsort(stable=True, descending=True)]),
    "another tensor": lambda h, ids, order: (h.flip(0)[order], h[order // 2], h.index_add(0, order, h)),
    "no inverse": lambda h, ids, order: h[order][order.argsort(descending=True)],
    "a mask": lambda h, ids, order: h[order][ids[order] > 1],
    "written": rewritten,
    "a view": filled_through_a_view,
    "a checkpoint": lambda h, ids, order: checkpoint(lambda x: x[order].sin(), h, use_reentrant=False),
}


@pytest.mark.parametrize("name", SORTED)
def test_any_use_of_sorted_rows(name):
    model = sorting(SORTED[name])
    check(model.requires_grad_(name != "written"), torch.randn(7, 6), devices=3, spread=None, slow=None)


@pytest.mark.parametrize("name", ["slices", "beside others"])
def test_a_compiled_step_does_not_keep_an_order(name):
    twin = sorting(SORTED[name])
    model = abreast.compile(abreast.DataParallel(copy.deepcopy(twin), sim(3)))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", ".*eagerly")
        for x in (*torch.randn(7, 6).expand(4, 7, 6), *torch.randn(2, 7, 6)):
            assert_same(model(x), twin(x))


@pytest.mark.sweep
def test_a_step_with_sorted_tokens_is_replayed():
    twin = Sorting(by_index, experts.copied_back)
    model = abreast.compile(abreast.DataParallel(copy.deepcopy(twin), ["cpu", "cpu"]))
    with torch.no_grad():
        for x in torch.randn(6, 7, 3, 8):
            assert_same(model(x), twin(x))


@pytest.mark.parametrize("rows", [3, 7])
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_grouped_product_of_rows_that_no_sort_has_placed(rows, is_plain):
    def run(m, x):
        ends = torch.tensor([1, 1, rows], dtype=torch.int32, device=x.device)
        weights = torch.stack([m.a.weight, m.b.weight, m.c.weight])
        return nn.functional.grouped_mm(abreast.gather(x) if is_plain else x, weights, offs=ends).sin()

    x = torch.randn(rows, 4).float().requires_grad_()
    check(Program(run).float(), x, devices=3, spread=1.3, tolerance=1e-5)


def test_sorted_tokens_in_the_replicas_of_a_pipeline():
    twin, x = Sorting(by_groups, experts.copied_back).float(), torch.randn(8, 3, 8).float()
    plan = {"gate": "sim:0", "": "sim:1"}
    model = abreast.ModelParallel(copy.deepcopy(twin), plan, devices=sim(4), replicas=2, microbatches=2)
    with simdevices.record() as trace:
        results = step(model, [x], {})
    assert_same(results, step(twin, [x], {}), 1e-5)
    assert_same_state(model, twin, 1e-5)
    assert_spread(trace, ["sim:1", "sim:3"], 1.15)


SWEEP = pytest.mark.sweep


@pytest.mark.parametrize("how", ["eager", "grouped_mm", pytest.param("batched_mm", marks=SWEEP)])
@pytest.mark.parametrize(
    "name", ["Mixtral", pytest.param("Qwen2Moe", marks=SWEEP), pytest.param("GptOss", marks=SWEEP)]
)
def test_the_models_of_transformers(name, how):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    sizes |= dict(head_dim=8, num_key_value_heads=2, num_local_experts=6, num_experts=6, moe_intermediate_size=32)
    config = getattr(transformers, f"{name}Config")(**sizes, experts_implementation=how)
    model, ids = getattr(transformers, f"{name}ForCausalLM")(config).float(), torch.randint(32, (8, 6))
    options = dict(spread=1.15, tolerance=1e-5, use_cache=False, output_router_logits=True)
    with experts.counting_integers():
        check(copy.deepcopy(model), ids, labels=ids, **options)
        with torch.no_grad():
            check(model, ids, **options)


def after_waiting(function):
    return Layer(lambda h: function(h, torch.tensor([5, -1, 0, 5, 2], device=h.device) + 0 * len((h > 0).nonzero())))


PICKS = {
    "repeats and negatives": lambda h, rows: h[rows, rows % 3][:, None] + h[rows],
    "a split index": lambda h, rows: h[h[:, 0, 0].argsort().tolist()][h[:, 0].argmax(1), 1],
    "fill": lambda h, rows: h.index_fill(0, rows, h[0, 0, 0].item()),
    "a scalar": lambda h, rows: h.index_put((rows,), h.new_tensor(3.0)),
    "one row": lambda h, rows: h.index_add(0, rows[:1], h[rows[:1]]),
    "broadcast": lambda h, rows: h[rows[:, None], rows[None, :2] % 3],
}


@pytest.mark.parametrize("name", PICKS)
def test_any_index(name):
    check(
        after_waiting(PICKS[name]), torch.randn(7, 3, 6), devices=3, spread=None, slow=None if "split" in name else ()
    )


@pytest.mark.parametrize("pick", [lambda h, rows: h[rows + 2, 0], lambda h, rows: h.index_add(0, rows, h[rows])])
def test_a_bad_index_gets_torchs_error(pick):
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        abreast.DataParallel(after_waiting(pick), sim(3))(torch.randn(7, 3, 6))


def test_an_index_that_is_written_is_read_again():
    def twice(h, rows):
        first = h[rows]
        rows[0] = 1
        return first + h[rows]

    model, x = after_waiting(twice), torch.randn(7, 3, 6)
    with torch.no_grad():
        assert_same(abreast.DataParallel(copy.deepcopy(model), sim(3))(x), model(x))


@pytest.mark.parametrize("options", [{}, {"shard": True}])
def test_instance_norm_with_running_statistics(options):
    norm = nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
    model = nn.Sequential(nn.Conv1d(2, 3, 1), norm, nn.Conv1d(3, 3, 1), norm)
    check(model, torch.randn(7, 2, 5, requires_grad=True), devices=3, spread=None, options=options)
