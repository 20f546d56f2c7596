"""Parameters and gradients pass from device to device on side streams, and the host's uploads overlap."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import simnccl
import torch
from simstreams import Streams
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import abreast
from abreast._autograd.copies import Copies
from abreast._split import buckets, nccl, relay

import simdevices
from helpers.members import Model
from helpers.twins import assert_same, assert_same_state, most_moved, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(relay, "PART", 1024)
    monkeypatch.setattr(relay, "LEAST", 1)
    monkeypatch.setattr(buckets, "_SMALLEST", 1)


@pytest.fixture(params=["collective", "copy"], ids=["NCCL", "copies"])
def route(request, monkeypatch):
    """The name of the steps that carry the weights."""
    if request.param == "copy":
        monkeypatch.delattr(simdevices, "nccl")
    nccl.works.cache_clear()
    yield request.param
    nccl.works.cache_clear()


class Deep(nn.Sequential):
    def __init__(self, between=lambda model, x: x):
        super().__init__(*(nn.Linear(16, 16) for _ in range(8)))
        self.between = between

    def forward(self, x):
        for index, layer in enumerate(self):
            x = layer(self.between(self, x) if index == 4 else x).tanh()
        return x


def model_devices(count):
    return tuple(map(torch.device, sim(count)))


def logged_step(module, devices=4, differentiate=lambda model, y: probe(y).backward(), **options):
    twin, x = copy.deepcopy(module), torch.randn(8, 16)
    model = abreast.DataParallel(module, sim(devices), **options)
    nccl.works(model_devices(devices))
    with Streams() as streams:
        ours = differentiate(model, model(x))
    assert_same(ours, differentiate(twin, twin(x)))
    assert_same_state(model, twin)
    return streams


def writes_weights(model, x):
    model[6].weight.data.mul_(2)
    with torch.no_grad():
        model[7].bias.add_(1)
    model[0].bias.data.add_(1)
    return x


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize(
    "between", [lambda model, x: x, writes_weights, lambda model, x: x[4:], lambda _, x: x.detach()]
)
def test_no_stream_races(between, shard, route):
    streams = logged_step(Deep(between), shard=shard)
    assert any(step.op in (route, "copy") and step.holds[0][1] for step in streams.steps)
    assert streams.faults() == []


def second_order(model, y):
    probe([grad.square() for grad in torch.autograd.grad(probe(y), model.parameters(), create_graph=True)]).backward()


def in_anomaly_mode(model, y):
    with torch.autograd.set_detect_anomaly(True):
        probe(y).backward()


@pytest.mark.parametrize(
    "differentiate",
    [second_order, in_anomaly_mode, lambda model, y: torch.autograd.grad(probe(y), [*model.parameters()][5:11:5])],
)
def test_other_kinds_of_backward(differentiate, route):
    assert logged_step(Deep(), 3, differentiate).faults() == []


@pytest.mark.parametrize("least", [1, 2**20])
@pytest.mark.parametrize("device", sim(3))
def test_gradients_are_packed_on_the_stream_that_computed_them(device, least, monkeypatch):
    monkeypatch.setattr(relay, "LEAST", least)
    twin, x, stream = Deep(), torch.randn(8, 16), torch.Stream(device)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), gather=False)
    with stream:
        loss = model(x).sum()
    with simdevices.record() as trace:
        loss.backward()
    twin(x).sum().backward()
    assert_same_state(model, twin)
    kernels = [event for event in trace.events if event.op in ("aten::mm", "aten::cat") and event.device == device]
    assert {event.stream for event in kernels} == {stream.stream_id}


def test_batched_gradients():
    twin, x, seeds = Deep(), torch.randn(8, 16), torch.randn(2, 8, 16)
    grads = [
        torch.autograd.grad(each(x).cpu(), list(each.parameters()), seeds, is_grads_batched=True)
        for each in (abreast.DataParallel(copy.deepcopy(twin), sim(3)), twin)
    ]
    assert_same(*grads)


@pytest.mark.parametrize("fault", ["races", "another stream may reuse"])
def test_the_check_finds_what_is_left_out(fault, route, monkeypatch):
    if fault == "races":
        monkeypatch.setattr(relay, "wait_for_sums", lambda device: None)
    else:
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    assert any(fault in each for each in logged_step(Deep()).faults())


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(8, 16, 16) / 4)

    def forward(self, x):
        for index in range(8):
            x = (x @ self.weights[index].T).tanh()
        return x


class Checkpointed(Deep):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        x = self[0](x)
        for layer in list(self)[1:]:
            x = checkpoint(lambda x, layer=layer: layer(x).tanh(), x, use_reentrant=self.reentrant)
        return x


#: With the models that a device sends and receives in a step. Recomputing needs the weights a second time.
WEIGHTS = {
    "plain": (Deep, 4),
    "computed": (lambda: nn.Sequential(*map(nn.utils.parametrizations.weight_norm, Deep())), 4),
    "sliced": (Sliced, 4),
    "recomputed": (lambda: Checkpointed(False), 6),
    "recomputed, reentrant": (lambda: Checkpointed(True), 6),
}


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("least", [1, 2**20])
def test_no_device_is_a_funnel(kind, least, route, monkeypatch):
    monkeypatch.setattr(relay, "LEAST", least)
    build, most = WEIGHTS[kind]
    twin, x = build(), torch.randn(9, 16)
    model = abreast.DataParallel(copy.deepcopy(twin), sim(8), gather=False)
    for _ in range(2):  # The first step tests the links, and shows which parameters the other devices need.
        with simdevices.record() as trace:
            model(x).sin().sum().backward()
        twin(x).sin().sum().backward()
    assert_same_state(model, twin)
    assert most_moved(trace) <= (most + 0.1) * sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("kind", list(WEIGHTS)[1:])
def test_no_stream_races_for_weights_outside_the_buckets(kind, route):
    assert logged_step(WEIGHTS[kind][0]()).faults() == []


def test_a_computed_weight_has_its_whole_gradient():
    def run(model, x):
        model.computed = model.weight * 2
        return x @ model.computed

    twin, x, grads = Model(run, weight=nn.Parameter(torch.randn(16, 16))), torch.randn(8, 16), []
    for model in (abreast.DataParallel(copy.deepcopy(twin), sim(4)), twin):
        grads.append(torch.autograd.grad(probe(model(x)), [model.computed, model.weight]))
    assert_same(*grads)


def test_a_parameter_that_is_first_needed_in_a_later_call():
    twin, x = Model(lambda model, x, i: model.heads[i](x), heads=Deep()), torch.randn(8, 16)
    model, sent = abreast.DataParallel(copy.deepcopy(twin), sim(4)), []
    for head in (0, 0, 1, 0):
        with simdevices.record() as trace:
            y = model(x, head)
        sent.append(trace.copied_bytes["sim:2", "sim:3"] // (17 * 16 * 8))
        assert_same(y, expected := twin(x, head))
        (probe(y) + probe(expected).to(y.device)).backward()
    assert_same_state(model, twin)
    assert sent[1:] == [1, 1, 2]


def test_gradients_leave_while_backward_goes_on(route):
    with torch.autograd.set_multithreading_enabled(False):
        steps = logged_step(Deep()).steps
    products = [at for at, step in enumerate(steps) if step.op == "mm"]
    during = steps[products[0] : products[-1]]
    sent = [step for step in during if step.op == "copy"]
    # Three links, and all layers but the first.
    assert sum(step.nbytes for step in sent) == 3 * 7 * 17 * 16 * 8
    assert all(number for step in sent for _, number in step.holds)
    assert not any(step.op == "wait" and step.holds[0][1] == 0 for step in during)


@pytest.mark.parametrize("route", ["collective"], indirect=True)
class TestNccl:
    @pytest.mark.parametrize("shard", [False, True])
    def test_a_model_has_one_communicator(self, shard, route):
        simnccl.communicators.clear()
        model = abreast.DataParallel(Deep(lambda model, x: x[1:]), sim(4), shard=shard)
        for rows in (8, 3, 4):
            model(torch.randn(rows, 16)).sum().backward()
        assert simnccl.communicators <= {model_devices(4)} and (shard or simnccl.communicators)

    def test_it_carries_dtypes_that_it_does_not_know(self, route):
        layer = nn.Linear(16, 16, dtype=torch.complex128)
        twin = Model(lambda model, x: model.layer(x + 1j * model.shift).abs(), layer=layer)
        twin.register_buffer("shift", torch.arange(16, dtype=torch.int16))
        assert "collective" in [step.op for step in logged_step(twin).steps]

    @pytest.mark.parametrize("fault", ["unhandled system error", "a copy was wrong"])
    def test_copies_take_over_if_it_fails(self, fault, route, monkeypatch):
        error = RuntimeError(fault) if "error" in fault else None
        monkeypatch.setattr(simnccl, "broadcast", mock.Mock(side_effect=error))
        with pytest.warns(RuntimeWarning, match=f"NCCL failed on sim:0, sim:1, sim:2, sim:3: {fault}.*--shm-size"):
            assert "collective" not in [step.op for step in logged_step(Deep()).steps]

    @pytest.mark.parametrize(("owner", "name"), [(nccl, "link_works"), (simnccl, "is_available")])
    def test_it_is_not_tried_over_a_broken_link_or_where_torch_lacks_it(self, owner, name, route, monkeypatch):
        simnccl.communicators.clear()
        monkeypatch.setattr(owner, name, lambda *args: False)
        assert logged_step(Deep()).faults() == [] and not simnccl.communicators

    def test_it_is_not_tried_if_launches_block(self, route, monkeypatch):
        monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
        assert "collective" not in [step.op for step in logged_step(Deep()).steps]

    def test_other_threads_use_copies(self, route):
        assert nccl.works(model_devices(4))
        with ThreadPoolExecutor(1) as pool:
            streams = pool.submit(logged_step, Deep()).result()
        assert "collective" not in [step.op for step in streams.steps] and streams.faults() == []

    def test_backward_uses_copies_also_to_recompute(self, route):
        model = abreast.DataParallel(Checkpointed(False), sim(4))
        loss = model(torch.randn(8, 16)).sum()
        with torch.autograd.set_multithreading_enabled(False), Streams() as streams:
            loss.backward()
        assert "collective" not in [step.op for step in streams.steps]


class ListsOfCopies(TorchDispatchMode):
    """Refuses the dtypes that CUDA's kernel lacks."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._foreach_copy_.default:
            assert args[0][0].dtype not in (torch.uint32, torch.float8_e8m0fnu)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.uint32, torch.float8_e8m0fnu])
def test_packed_and_block_scaled_weights(dtype):
    twin = Model(lambda model, x: model.layer(x) * model.scale.double(), layer=nn.Linear(16, 16))
    twin.register_buffer("scale", (2.0 ** torch.arange(16)).to(dtype))
    with ListsOfCopies():
        assert_same(abreast.DataParallel(copy.deepcopy(twin), sim(3))(x := torch.randn(8, 16)), twin(x))


def test_a_sparse_gradient_in_a_bucket():
    """The simulated devices have no sparse tensors, so numbered CPUs play the targets."""
    ours, targets, copies = [nn.Parameter(torch.randn(5, 3)) for _ in range(3)], ["cpu:1", "cpu:2"], Copies()
    theirs, targets = copy.deepcopy(ours), list(map(torch.device, targets))
    buckets._Parcel(ours, targets, targets, copies).unpack(copies)
    for index, target in enumerate(targets):
        for table, weight, _ in ([copies.made_from(each)[target] for each in ours], theirs):
            loss = probe(nn.functional.embedding(torch.tensor([index, 4]), table, sparse=True) @ weight.T)
            loss.backward(retain_graph=True)
    assert_same([each.grad for each in ours], [each.grad for each in theirs])


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default:
            self.blocking.append(not kwargs.get("non_blocking"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("pinned", [False, True])
def test_all_uploads_begin_before_the_host_waits(pinned):
    x = torch.randn(8, 3).pin_memory() if pinned else torch.randn(8, 3)
    with simdevices.record() as trace, Calls() as calls:
        split = abreast.split(x, sim(4))
    assert calls.blocking == [False] * 4
    assert [event.op for event in trace.events] == ["copy"] * 4 + ["synchronize"] * 4 * pinned
    assert_same(abreast.gather(split), x)
