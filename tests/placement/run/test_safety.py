"""Threads, signals and Ctrl-C find the model whole, and nothing that abreast does to it goes unsaid."""

import contextlib
import copy
import gc
import sys
import threading
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import _torch
from abreast._dispatch.stack import current_transform
from abreast._explain import report

import simdevices
from helpers.placement import APART, WAYS, Net, twins
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(report, "_warned", set())


def traced(call, stop=None):
    """Run `call`, with Ctrl-C as abreast's function number `stop` begins. Returns where each that began was called."""
    sites = []

    def trace(frame, event, argument):
        if frame.f_globals.get("__name__", "").startswith("abreast"):
            sites.append((frame.f_code, frame.f_lineno, frame.f_back.f_code, frame.f_back.f_lineno))
            if len(sites) - 1 == stop:
                raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
    return sites


def surroundings():
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.autograd.is_multithreading_enabled()
    hooks, filters = _torch.saved_tensor_hooks(), list(warnings.filters)
    return _torch.mode_stacks(), current_transform(), flags, simdevices.current_device(), hooks, filters


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C in a weak reference's callback.
@pytest.mark.parametrize("stride", [97, pytest.param(1, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_ctrl_c_leaves_the_model_whole(options, stride):
    def forward(m, x):
        m.calls += 1
        return m.c(m.b(m.a(x)))

    x, start = torch.randn(4, 4), Net(forward, calls=0).eval()
    start.b.register_forward_hook(lambda _, args, y: y * 2)
    expected = copy.deepcopy(start)(x)
    for _ in range(2):  # The first call fills caches.
        sites = traced(partial(abreast.ModelParallel(copy.deepcopy(start), **options), x))
    stops = sorted({site: number for number, site in enumerate(sites)}.values())
    assert len(stops) > 100
    # The first comparison imports modules, which add filters for warnings.
    assert_same(abreast.ModelParallel(copy.deepcopy(start), **options)(x), expected)
    before, names = surroundings(), [set(vars(module)) for module in start.modules()]
    for stop in stops[::stride]:
        model = abreast.ModelParallel(net := copy.deepcopy(start), **options)
        traced(partial(model, x), stop)
        assert surroundings() == before, sites[stop]
        assert [set(vars(module)) for module in net.modules()] == names, sites[stop]
        assert not any(module.training for module in net.modules())
        assert_same(net.state_dict(), start.state_dict())
        assert net.calls in (0, 1, 1 + (options.get("statistics") == "microbatch"))
        assert len({p.is_cpu for p in net.parameters()}) == 1
        assert_same(model(x), expected)


def test_a_model_is_measured_in_a_handler_of_ctrl_c():
    """The dry run fails at the branch, with the user's Ctrl-C as that error's context."""
    net, x = Net(lambda m, x: m.b(h) if (h := m.a(x)).abs().sum() > 0 else h), torch.randn(8, 4)
    expected = net(x)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert_same(abreast.ModelParallel(net, devices=sim(2))(x), expected)


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_several_threads_share_one_wrapper(options):
    def forward(m, x):
        h = m.a(x)
        together.wait(0.02)  # Let the others in.
        return m.c(m.b(h).tanh())

    def work(index):
        results[index] = model(batches[index])
        probe(results[index]).backward()

    together, batches, results = threading.Event(), torch.randn(3, 6, 4), [None] * 3
    model, twin = twins(Net(forward), **options)
    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = [twin(x) for x in batches]
    probe(expected).backward()
    assert_same(results, expected)
    assert_same_state(model, twin)


def test_a_refusal_that_the_model_catches_is_raised_again():
    def forward(m, x):
        with contextlib.suppress(RuntimeError):
            m.a.weight.data = m.c.weight.data
        return m.a(x)

    with pytest.raises(RuntimeError, match=r"share the memory of 'c\.weight'"):
        abreast.ModelParallel(Net(forward), APART)(torch.randn(5, 4))


def test_the_callers_checkpoint_recomputes_once_though_each_device_has_a_thread():
    def forward(m, x):
        runs.append(None)
        return m.a(x).tanh(), m.b(x).tanh(), m.c(x).tanh()

    runs, model = [], abreast.ModelParallel(Net(forward), APART)
    for _ in range(30):
        sum(y.sum() for y in checkpoint(model, torch.randn(7, 4), use_reentrant=False)).backward()
    assert len(runs) == 60


def test_what_a_hook_collects_from_microbatches_is_the_whole_batchs():
    def outcome(model, net):
        features = []
        net.a.register_forward_hook(lambda _, args, y: features.append(y))
        loss = probe([model(x), features])
        features[0].retain_grad()
        loss.backward()
        return features, features[0].grad, [p.grad for p in net.parameters()]

    x, (model, twin) = torch.randn(5, 4), twins(Net(lambda m, x: m.c(m.a(x))), microbatches=2)
    assert_same(outcome(model, model.module), outcome(twin, twin))


def test_restoring_only_a_gpus_generator_warns():
    model, x = abreast.ModelParallel(Net(lambda m, x: F.dropout(m.c(x))), APART), torch.randn(5, 4)
    host, device = torch.get_rng_state(), simdevices.get_rng_state(0)
    expected = model(x)
    torch.set_rng_state(host)
    simdevices.set_rng_state(device, 0)
    assert_same(model(x), expected)
    simdevices.set_rng_state(device, 0)
    with pytest.warns(RuntimeWarning, match="generator of sim:0 was set back, but the CPU's was not"):
        model(x)


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_memory_is_flat_without_the_collector(options):
    def forward(m, x):
        (h := m.a(x)).register_hook(lambda grad: grad * 2)
        return F.linear(m.c(m.b(h)), m.a.weight), m.b.bias, h

    def census():
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return tensors, [simdevices.memory_allocated(device) for device in sim(3)]

    model, counts = abreast.ModelParallel(Net(forward), **options), []
    gc.disable()
    try:
        for step in range(6):
            probe(model(torch.randn(4, 4))).backward()
            model(torch.randn(4, 4))
            counts += [census()] if step in (1, 5) else []
    finally:
        gc.enable()
    assert counts[0] == counts[1]


@torch.library.custom_op("abreast_tests::where_launched", mutates_args=())
def where_launched(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor([x.device.index, simdevices.current_device()])


class Launcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self):
        return torch.tensor([self.weight.device.index, simdevices.current_device()])


def test_custom_kernels_find_their_device_current():
    def forward(m, x):
        first, last = m.a(x).detach(), m.c(x).detach()
        out = torch.empty_like(m.b(x))
        raw = torch.tensor([out.device.index, simdevices.current_device()])
        return [raw, where_launched(last), where_launched(first), m.own()]

    result = abreast.ModelParallel(Net(forward, own=Launcher()), {**APART, "own": 3})(torch.randn(5, 4))
    assert [pair.tolist() for pair in result] == [[1, 1], [2, 2], [0, 0], [3, 3]]
    assert simdevices.current_device() == 0
