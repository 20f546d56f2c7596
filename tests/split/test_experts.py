"""Rows that indices pick stay on their devices, as in mixtures of experts. So do those of an instance norm."""

import copy

import pytest
import torch
from torch import nn

import abreast

from helpers.experts import STYLES, Mixture, by_assignment, by_mask, by_one_hot
from helpers.parallel import Layer, check, same_steps, step
from helpers.twins import assert_same, assert_same_state, sim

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


def test_mixtral():
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.MixtralConfig(**sizes, num_key_value_heads=2, experts_implementation="eager")
    model = transformers.MixtralModel(config)
    check(model, torch.randint(32, (8, 6)), devices=8, spread=1.15, tolerance=1e-5, use_cache=False)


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
