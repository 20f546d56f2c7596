"""Gradients and aliases where pieces have histories of their own, or outlive their call."""

import copy

import pytest
import torch
from programs.parts import Reverse
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import abreast

from helpers.parallel import MODES, Program, same_steps
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


def same(forward, caller, **options):
    """Assert that `caller(model, x)` sees the same with and without the wrapper."""
    twin, x = Program(forward).to("sim:0"), torch.randn(7, 4).to("sim:0")
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    assert_same(*(abreast.gather(caller(each, x.clone().requires_grad_() * 1)) for each in (model, twin)))
    assert_same_state(model, twin)


def score(result):
    return probe(abreast.gather(result))


def test_an_operand_whose_rows_are_all_dropped_gets_zeros():
    same_steps(Program(lambda net, x: torch.cat([net.a(x)[3:], net.b(x)[:3]])[:3]), torch.randn(7, 4))


@MODES
def test_a_retained_gradient_survives_unsqueeze_(options):
    def forward(net, x):
        net.hidden = net.a(x)
        net.hidden.retain_grad()
        return net.b(net.hidden.unsqueeze_(1))

    same(forward, lambda model, x: (score(model(x)).backward(), model.hidden.grad)[1], **options)


@MODES
def test_a_recomputed_call_keeps_the_callers_argument(options):
    def forward(net, x):
        x.retain_grad()
        net.given = x
        return net.a(x).sin()

    def caller(model, x):
        score(checkpoint(model, x, use_reentrant=False, early_stop=False)).backward()
        return model.given.grad

    same(forward, caller, **options)


@MODES
@pytest.mark.parametrize("rows", [slice(None), 5], ids=["spread", "resident"])
def test_hooks_from_forward_come_before_those_on_the_result(rows, options):
    def forward(net, x):
        hidden = net.a(x)[rows] * 2
        hidden.register_hook(lambda g: g * 3)
        return hidden

    def caller(model, x):
        y = model(x)
        y.retain_grad()
        y.register_hook(torch.tanh)
        score(y).backward()
        return y.grad

    same(forward, caller, **options)


@MODES
def test_a_gradient_after_a_write_to_some_rows_leaves_out_earlier_uses(options):
    def forward(net, x):
        before = net.a(x.tanh())
        x[1:3] = before[3:5] * 2
        return before + x

    same(forward, lambda model, x: grad(score(model(x)), x), **options)


@MODES
def test_a_written_view_leads_to_its_base(options):
    same(lambda net, x: net.a(x.mul_(2).relu_()), lambda model, x: grad(score(model(x[1:])), x), **options)


def test_a_write_to_a_hooked_view_warns():
    x = (torch.randn(8, 4, requires_grad=True).to("sim:0") * 1)[1:]
    x.register_hook(torch.tanh)
    with pytest.warns(UserWarning, match="is a view and has a gradient hook"):
        abreast.DataParallel(Program(lambda net, x: net.a(x.add_(1))), sim(3))(x)


def test_a_pass_for_some_parameters_fires_no_other_hooks():
    def forward(net, x):
        fired = []
        with net.a.register_full_backward_hook(lambda *_: fired.append("module")):
            hidden = net.a(x)
        row = hidden[5] * 2
        row.register_hook(lambda _: fired.append("row"))
        return net.b(hidden + row), lambda: len(fired)

    def caller(model, x):
        y, count = model(x)
        found, first = grad(score(y), model.b.weight, retain_graph=True), count()
        score(y).backward()
        return found, first, count()

    same(forward, caller)


@MODES
@pytest.mark.parametrize("view", [lambda x: x[:, 1:], torch.diagonal])
def test_views_of_an_argument_stay_views_after_the_call(view, options):
    def forward(net, x):
        net.kept, net.part = x.detach(), x[:, 0]
        return view(x)

    def caller(model, x):
        y = model(x := x.detach())
        y.mul_(2)
        x.add_(1)
        model.part.neg_()
        return x, y, model.part

    same(forward, caller, **options)


def test_a_write_to_a_copy_that_outlives_its_call_warns():
    kept, x = [], torch.randn(7, 4)
    abreast.DataParallel(Program(lambda net, x: kept.append(x[:, 1:])), sim(3))(x)
    with pytest.warns(UserWarning, match="does not reach that argument"):
        kept[0].zero_()


def test_a_write_to_a_returned_sharded_parameter_warns():
    model = abreast.DataParallel(Program(lambda net, x: (net.b(x), net.a.weight)), sim(3), shard=True)
    assert model.a.weight.device != torch.device("sim:0")
    score(model(torch.randn(7, 4))).backward()
    y, weight = model(torch.randn(7, 4))
    weight.data.neg_()
    with pytest.warns(UserWarning, match="copy of a sharded parameter"):
        score(y).backward()


@MODES
def test_a_weight_that_each_call_rewrites(options):
    def forward(net, x):
        before = net.a(x)
        net.a.weight.data.mul_(0.5)
        return before + net.a(x)

    same(forward, lambda model, x: grad(score([model(x), model(x * 2)]), x), **options)


def test_inference_mode_inside_jvp():
    def forward(net, x):
        with torch.inference_mode():
            shift = net.a(x)
        return net.a(x + shift)

    same(forward, lambda model, x: torch.func.jvp(model, (x.detach(),), (x.detach().cos(),)))


def test_an_indexed_write_to_an_expanded_tensor_names_the_repair():
    def forward(net, x, prepare):
        wide = prepare(net.a(x)[:, :1].expand(7, 4))
        wide[[0, 5]] = 1.0
        return wide

    model = abreast.DataParallel(Program(forward), sim(3))
    with pytest.raises(RuntimeError, match=r"Call clone\(\) on it first"):
        model(torch.randn(7, 4), nn.Identity())
    assert model(torch.randn(7, 4), torch.clone)[5].tolist() == [1] * 4


def test_explain_lists_every_gather_and_no_slow_path():
    model = abreast.DataParallel(Program(lambda net, x: net.a(x)[:, : max(x.argmax(1).tolist()) * 0 + 2]), sim(3))
    with abreast.explain() as report:
        model(torch.randn(7, 4))
    assert {(file, shape): count for (file, _, shape), count in report.gathers.items()} == {
        (__file__, (7,)): 1,
        (__file__, (7, 2)): 1,
    }
    assert not report.fallbacks


def test_the_callers_checkpoint_recomputes_once_though_each_device_has_a_thread():
    def forward(net, x):
        runs.append(None)
        return net.b(net.a(x).sin()).sin()

    runs, model = [], abreast.DataParallel(Program(forward), sim(4))
    for _ in range(10):
        checkpoint(model, torch.randn(7, 4), use_reentrant=False).sum().backward()
    assert len(runs) == 20


def hooked_view(net, x):
    view = net.a(x)[:, 1:]
    view.register_hook(torch.tanh)
    return view


@pytest.mark.parametrize("forward", [hooked_view, lambda net, x: Reverse.apply(x)])
def test_a_write_to_a_view_that_came_as_a_copy_warns(forward):
    model, x = abreast.DataParallel(Program(forward), sim(3)), torch.randn(7, 4, requires_grad=True)
    model(x).sum().backward()
    y = model(x)
    y.data.neg_()
    with pytest.warns(UserWarning, match="acts as it would on a clone"):
        y.sum().backward()


@MODES
def test_a_hook_sees_all_rows_though_only_some_lead_to_the_input(options):
    def forward(net, x):
        hidden = net.b(x.detach())
        hidden[1:3] = net.a(x)[3:5]
        hidden.register_hook(lambda g: g / g.norm())
        return hidden

    def caller(model, x):
        score(model(x)).backward(inputs=[model.a.weight])
        return grad(score(model(x)), x)

    same(forward, caller, **options)
