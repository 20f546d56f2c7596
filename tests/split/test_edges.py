"""Interrupts, threads, caught errors, forward mode and the other edges of a DataParallel call."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import abreast

import simdevices
from helpers.parallel import MODES, Program, same_steps
from helpers.twins import assert_same, assert_spread, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


def is_whole(model, own):
    """Whether the model has its own parameters, and only plain tensors."""
    state = model.state_dict(keep_vars=True)
    return all(state[name] is p for name, p in own.items()) and {type(x) for x in state.values()} <= {
        torch.Tensor,
        nn.Parameter,
    }


def stateful(net, x):
    net.kept = hidden = net.a(x).detach()
    return net.b(hidden)


@pytest.mark.parametrize("kind", ["module", "compiled"])
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # torch.compile reads it.
def test_another_thread_finds_the_model_whole_during_a_call(kind):
    def look(*_):
        thread = threading.Thread(target=lambda: seen.append(is_whole(model, own)))
        thread.start()
        thread.join()

    def backend(graph, _):
        return lambda *args: look() or graph(*args)

    module, seen = Program(stateful), []
    if kind == "module":
        module.b = nn.Sequential(module.b)
        module.b[0].register_forward_hook(look)
    else:
        torch.compiler.reset()
        module.b = torch.compile(module.b, backend=backend, dynamic=False)
    abreast.per_device(module.b)
    model = abreast.DataParallel(module, sim(3))
    own = dict(model.named_parameters())
    with torch.no_grad():
        model(torch.randn(6, 4))
    assert seen == [True] * 3


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.sweep)])
def test_an_interrupt_as_any_function_begins(stride):
    def interrupt(frame, *_):
        nonlocal left
        if frame.f_globals.get("__name__", "").startswith("abreast.") and (left := left - 1) == 0:
            raise KeyboardInterrupt

    twin, x = Program(stateful), torch.randn(4, 4)
    abreast.per_device(twin.b)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(2), shard=True)
    own, expected, left, start, tracer = dict(model.named_parameters()), twin(x), 0, 1 - stride, sys.gettrace()
    model(x)
    unraisable, sys.unraisablehook = sys.unraisablehook, lambda _: None  # Python drops an interrupt in a finalizer.
    try:
        while left <= 0:
            left = start = start + stride
            try:
                sys.settrace(interrupt)
                model(x)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            assert is_whole(model, own), start
            assert_same(model(x), expected)
    finally:
        sys.unraisablehook = unraisable
    assert start > 200 and torch.is_grad_enabled() and not torch.overrides.has_torch_function((x,))


@pytest.mark.parametrize("script", [False, True])
def test_several_threads_call_one_wrapper(script):
    def run(net, x):
        together.wait(10)
        return net.c(net.b(net.a(x)))

    twin, batches = Program(lambda net, x: net.c(net.b(net.a(x)))), torch.randn(3, 5, 7, 4)
    module, together = copy.deepcopy(twin), threading.Barrier(3)
    module.run, module.b = run, abreast.per_device(torch.jit.script(module.b) if script else module.b)
    model = abreast.DataParallel(module, sim(3), shard=True)

    def work(each, batches):
        return [(y := each(x), torch.autograd.grad(probe(y), list(each.parameters()))) for x in batches]

    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(work, [model] * 3, batches)), [work(twin, each) for each in batches])


class Noting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.last = super().forward(x) * self.table
        return self.last


def test_attributes_of_a_marked_module():
    twin = Program(lambda net, x: net.b(net.a(x)) + net.b.last)
    twin.b = abreast.per_device(Noting(4, 4))
    module = copy.deepcopy(twin)
    twin.b.table, module.b.table = torch.arange(4.0), torch.arange(4.0, device="sim:0")
    model, x = abreast.DataParallel(module, sim(3)), torch.randn(7, 4)
    assert_same(model(x), twin(x))
    assert module.b.calls == 1


def test_an_attribute_that_differs_between_devices_warns():
    class Summing(nn.Module):
        def forward(self, x):
            self.total = x.sum()
            return x

    with pytest.warns(UserWarning, match="its total came out differently"):
        abreast.DataParallel(abreast.per_device(Summing()), sim(3))(torch.randn(7, 4))


def test_a_marked_function_that_closes_over_weights():
    model = abreast.DataParallel(Program(lambda net, x: abreast.per_device(lambda y: net.a(y))(x)), sim(3))
    with pytest.raises(RuntimeError, match=r"failed on sim:1 with a tensor from sim:0.*mark the module"):
        model(torch.randn(7, 4))
    model.run = lambda net, x: abreast.per_device(lambda y: y.view(5, 5))(x)
    with pytest.raises(RuntimeError, match=r"^shape '\[5, 5\]' is invalid"):
        model(torch.randn(7, 4))


def test_an_error_that_the_model_catches_warns_at_its_line():
    def run(net, x):
        try:
            return x * bool(x.data_ptr())
        except RuntimeError:
            return x * 0

    with pytest.warns(UserWarning, match="caught an error from abreast.*has no data_ptr") as caught:
        abreast.DataParallel(Program(run), sim(3))(torch.randn(7, 4))
    assert (caught[0].filename, caught[0].lineno) == (__file__, run.__code__.co_firstlineno + 2)


def normalised(net, x):
    hidden = torch.nn.functional.batch_norm(net.a(x), None, None, net.b.bias, net.c.bias, training=True)
    hidden.diagonal().mul_(2)
    weight = net.b.weight * 1
    y = hidden @ weight
    weight.T[0].zero_()
    return y.tanh() + hidden @ weight


def by_duals(model, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))))


def by_dual_weights(model, x, _):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(p.detach(), p.detach().cos()) for name, p in model.named_parameters()}
        return tuple(forward_ad.unpack_dual(torch.func.functional_call(model, duals, x)))


def by_jvp(model, x, tangent):
    return torch.func.jvp(model, (x,), (tangent,))


@MODES
@pytest.mark.parametrize("derive", [by_duals, by_dual_weights, by_jvp])
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # Torch scripts its decompositions at their first use.
def test_forward_mode(derive, options):
    twin, (x, tangent) = Program(normalised), torch.randn(2, 9, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    with simdevices.record() as trace:
        actual = derive(model, x, tangent)
    assert_same(abreast.gather(actual), derive(twin, x, tangent))
    assert_spread(trace, sim(3))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_other_transforms_run_on_one_device(transform, monkeypatch):
    monkeypatch.setattr(abreast._explain.report, "_warned", set())
    twin, x = Program(lambda net, x: net.a(x).tanh() - x.mean(0)), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), ["cpu"] * 3, gather=False)
    with pytest.warns(UserWarning, match="torch.func cannot work on split tensors"):
        assert_same(transform(model)(x), transform(twin)(x))


@MODES
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_the_old_backward_hook_sees_the_whole_batch(options, monkeypatch):
    def run(model):
        seen = []
        model.b.register_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
        probe(model(x)).backward()
        return seen

    monkeypatch.setattr(abreast._explain.report, "_warned", set())
    twin, x = Program(lambda net, x: net.c(net.b(net.a(x)))), torch.randn(7, 4)
    with pytest.warns(UserWarning, match="Use register_full_backward_hook"):
        actual = run(abreast.DataParallel(copy.deepcopy(twin), sim(3), **options))
    assert_same(actual, run(twin))


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_and_optimizers_on_a_split_leaf(fused):
    plain, results = torch.randn(7, 4), []
    for x in (abreast.split(plain, sim(3)).requires_grad_(), plain.requires_grad_()):
        optimizer = torch.optim.Adam([x], 0.1, fused=fused)
        for _ in range(2):
            x.sin().sum().backward()
            norm = nn.utils.clip_grad_norm_([x], 0.1)
            optimizer.step()
        results.append(abreast.gather((x, x.grad, norm)))
    assert_same(*results)


@pytest.mark.parametrize(
    ("run", "operator"),
    [
        (lambda _, x: x.cpu(), "to"),
        (lambda _, x: x.tolist(), "tolist"),
        (lambda _, x: pickle.dumps(x), "reduce_ex"),
        (lambda _, x: x.add_(1), "a write to an alias"),
        (lambda net, x: setattr(net.kept, "data", x), "data="),
    ],
)
def test_explain_lists_a_gather_that_is_no_fallback(run, operator):
    with abreast.explain() as report:
        abreast.DataParallel(Program(run), sim(3))(torch.randn(7, 4))
    assert [(each.operator, each.line) for each in report.fallbacks] == [(operator, run.__code__.co_firstlineno)]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_rnn_is_sharded_as_one_block(kind):
    module = Program(lambda net, x: net.c(net.b(net.a(x)[0])[0]))
    module.a, module.b = (kind(4, 4, 2, batch_first=True) for _ in range(2))
    same_steps(module, torch.randn(7, 3, 4), shard=True)
    assert len({layer.weight_hh_l1.device for layer in (module.a, module.b)}) == 2


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: x @ weight)
    backward = staticmethod(lambda ctx, grad: (grad * 2, None))


@MODES
def test_nothing_waits_for_the_garbage_collector(options):
    def run(net, x, scale):
        hidden = net.a(x.unsqueeze_(1)[:, 0]) * scale.mul_(1)
        net.kept = hidden.detach()
        y = net.b(hidden)
        y.register_hook(torch.neg)
        hidden.register_hook(torch.neg)
        return Twice.apply(net.c(y), net.b.weight), hidden

    def step():
        x = torch.randn(7, 4)
        y, hidden = model(x, torch.ones(4))
        hidden.register_hook(torch.neg)
        hidden.retain_grad()
        torch.autograd.grad(y.sum(), [hidden, model.b.weight], retain_graph=True)
        y.sum().backward()
        return [weakref.ref(each) for each in (x, y, hidden)]

    module = Program(run)
    abreast.per_device(module.c)
    model = abreast.DataParallel(module, sim(3), **options)
    step()
    gc.disable()
    try:
        before, counts = list(map(torch.accelerator.memory_allocated, sim(3))), []
        for _ in range(2):
            assert not any(reference() is not None for _ in range(10) for reference in step())
            counts.append(len(gc.get_objects()))
        assert counts[1] - counts[0] < 10
        assert list(map(torch.accelerator.memory_allocated, sim(3))) == before
    finally:
        gc.enable()
