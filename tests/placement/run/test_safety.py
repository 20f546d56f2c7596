"""Threads, signals and Ctrl-C find the model whole, and nothing that abreast does to it goes unsaid."""

import contextlib
import copy
import gc
import itertools
import signal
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
from helpers.placement import APART, WAYS, Net, check, twins
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def _no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(report, "_warned", set())


@pytest.mark.parametrize("how", ["thread", "signal"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_saving_during_the_first_call_gives_the_real_model(how, microbatches, tmp_path):
    def save(*_):
        state = model.state_dict() if microbatches > 1 else net.state_dict()
        torch.save((state, model.training, len(model.b._forward_hooks)), tmp_path / f"{len(list(tmp_path.iterdir()))}")

    def forward(m, x):
        m.last = m.b(m.a(x)).detach()
        if how == "signal":
            signal.raise_signal(signal.SIGUSR1)
        else:
            (thread := threading.Thread(target=save)).start()
            thread.join()
        return m.c(m.last)

    net = Net(forward, last=nn.Buffer(torch.zeros(6, 4))).eval()
    net.b.register_forward_hook(lambda *_: None)
    before, model = (
        copy.deepcopy(net.state_dict()),
        abreast.ModelParallel(net, devices=sim(2), microbatches=microbatches),
    )
    previous = signal.signal(signal.SIGUSR1, save)
    try:
        with torch.no_grad():
            model(torch.randn(6, 4))
        assert signal.getsignal(signal.SIGUSR1) is save
    finally:
        signal.signal(signal.SIGUSR1, previous)
    saved = [torch.load(tmp_path / str(i), map_location="cpu") for i in range(1 + microbatches)]
    assert_same(saved[0], (before, False, 1))
    assert_same(saved[-1], (before if microbatches > 1 else net.state_dict(), False, 1))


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


def test_a_model_that_catches_the_dry_runs_error_is_planned_for_its_real_path():
    def forward(m, x):
        try:
            repeats = 100 if m.a(x).abs().max().item() > 0 else 1
        except:  # noqa: E722
            repeats = 1
        return m.b(x.repeat(1, repeats).view(-1, 4))

    x = torch.randn(64, 4)
    assert abreast.plan(Net(forward), x, devices=[0]).peak_bytes[0] > 100 * x.nbytes
    with pytest.raises(ValueError, match="caught an error, and may have taken another path"):
        abreast.plan(Net(forward).to("meta"), x, devices=[0])


def test_a_refusal_that_the_model_catches_is_raised_again():
    def forward(m, x):
        with contextlib.suppress(RuntimeError):
            m.a.weight.data = m.c.weight.data
        return m.a(x)

    with pytest.raises(RuntimeError, match=r"share the memory of 'c\.weight'"):
        abreast.ModelParallel(Net(forward), APART)(torch.randn(5, 4))


def test_a_model_that_tells_its_modules_from_their_shadows_is_measured():
    net = Net(lambda m, x: m.b(x) * m.scales[id(m.b)])
    net.scales = {id(net.b): 2}
    assert_same(abreast.ModelParallel(net, devices=sim(2))(x := torch.randn(5, 4)), net.b(x.to(net.b.bias.device)) * 2)
    assert [p.grad for p in net.parameters()] == [None] * 6


def test_a_checkpoint_around_the_first_call_sees_nothing_of_measuring():
    model, twin = twins(Net(lambda m, x: m.c(m.a(x).tanh()) / x.abs().max().item()), **WAYS["measured"])
    x = torch.randn(5, 4)
    for each in (model, twin):
        probe(checkpoint(each, x, use_reentrant=False)).backward()
    assert_same_state(model, twin)


def test_the_callers_checkpoint_recomputes_once_though_each_device_has_a_thread():
    def forward(m, x):
        runs.append(None)
        return m.a(x).tanh(), m.b(x).tanh(), m.c(x).tanh()

    runs, model = [], abreast.ModelParallel(Net(forward), APART)
    for _ in range(30):
        sum(y.sum() for y in checkpoint(model, torch.randn(7, 4), use_reentrant=False)).backward()
    assert len(runs) == 60


class Learner(nn.Sequential):
    def update(self, x, optimizer, schedule):
        optimizer.zero_grad()
        loss = self(x).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss


@pytest.mark.parametrize("is_passed", [False, True])
def test_the_first_call_may_be_a_whole_training_step(is_passed):
    def losses(wrap):
        class Closed(Learner):
            def update(self, x):
                return super().update(x, optimizer, schedule)

        torch.manual_seed(0)
        net = (Learner if is_passed else Closed)(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        schedule, model = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), wrap(net)
        return [model.update(x, *(optimizer, schedule) * is_passed) for x in torch.randn(3, 5, 4)], net.state_dict()

    assert_same(losses(lambda net: abreast.ModelParallel(net, devices=sim(2))), losses(lambda net: net))


MASKS = {}


def test_a_global_cache_keeps_nothing_from_measuring():
    def forward(m, x):
        if "mask" not in MASKS:
            MASKS["mask"] = torch.ones(5, 4, device=x.device).tril()
        return m.a(x) * MASKS["mask"]

    MASKS.clear()
    model, x = abreast.ModelParallel(Net(forward), devices=sim(2)), torch.randn(5, 4)
    assert_same(model(x), model.a(x).tril())


def counting():
    steps = 0

    def forward(m, x):
        nonlocal steps
        steps += 1
        return m.a(x) + torch.full_like(m.a.bias, steps)

    return Net(forward)


def popping():
    noises = list(torch.randn(9, 4))
    return Net(lambda m, x: m.a(x) + noises.pop().to(x.device))


def reading(noises):
    return Net(lambda m, x: m.a(x) + next(m.noises).to(x.device), noises=noises)


UNSEEN = {
    "steps": counting,
    "noises": popping,
    "noises, a generator": lambda: reading(x for x in torch.randn(9, 4)),
    "noises, a cycle": lambda: reading(itertools.cycle(torch.randn(9, 4))),
    "noises, a loader": lambda: reading(iter(torch.utils.data.DataLoader(torch.randn(9, 4)))),
}


@pytest.mark.parametrize("way", ["measured", "exact"])
@pytest.mark.parametrize(("name", "make"), UNSEEN.items(), ids=UNSEEN)
def test_state_that_cannot_be_put_back_is_named(name, make, way):
    model = abreast.ModelParallel(make(), **WAYS[way])
    with pytest.warns(RuntimeWarning, match=name.partition(",")[0]) as caught:
        model(torch.randn(6, 4))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("way", ["measured", "exact"])
def test_an_iterator_over_a_list_is_read_once(way):
    check(reading(iter(list(torch.randn(9, 4)))), torch.randn(6, 4), steps=2, **WAYS[way])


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


MEANS = {
    "loss": lambda m, x, y: F.cross_entropy(m.c(m.a(x)), y.abs()),
    "terms": lambda m, x, y: 2 * m.c(x).mean() + F.mse_loss(m.a(x), x) / 3 + m.b.weight.square().sum(),
    "number": lambda m, x, y: (m.c(x), m.c(x).mean().item()),
    "mean row": lambda m, x, y: m.c(x).mean(0),
}
NO_MEANS = {
    "sum": lambda m, x, y: F.mse_loss(m.c(x), x, reduction="sum"),
    "ignored labels": lambda m, x, y: F.cross_entropy(m.c(x), y, ignore_index=-1),
    "root": lambda m, x, y: m.c(x).square().mean().sqrt(),
    "largest": lambda m, x, y: m.c(x).max().item(),
    "selection": lambda m, x, y: m.c(x)[y >= 0].mean(),
    "count": lambda m, x, y: (y == 2).sum(),
}


@pytest.mark.parametrize("name", [*MEANS, *NO_MEANS])
def test_a_result_without_rows_is_the_whole_batchs_or_warns(name):
    x, y = torch.randn(8, 4), torch.tensor([0, 1, 2, -1, 0, 1, 2, 3])
    model, twin = twins(Net({**MEANS, **NO_MEANS}[name]), **WAYS["separate"])
    if name in MEANS:
        assert_same(model(x, y), twin(x, y))
    else:
        with pytest.warns(RuntimeWarning, match="not a plain mean over the rows"):
            model(x, y)


def test_backward_hooks_on_separate_microbatches_warn():
    model = abreast.ModelParallel(Net(lambda m, x: m.c(m.a(x))), **WAYS["separate"])
    model.c.register_full_backward_hook(lambda *_: None)
    with pytest.warns(RuntimeWarning, match="backward hooks run once for each micro-batch"):
        model(torch.randn(4, 4))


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


def test_what_separate_microbatches_put_in_an_argument_is_joined():
    def outcome(model):
        batch = {"x": x}
        return model(batch), batch

    x, (model, twin) = (
        torch.randn(5, 4),
        twins(Net(lambda m, b: b.update(y=m.c(b["x"])) or b["x"] * 2), **WAYS["separate"]),
    )
    assert_same(outcome(model), outcome(twin))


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
