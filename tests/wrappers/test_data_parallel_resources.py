"""Memory, traffic and waiting, on the simulated devices."""

import copy
import gc
from collections import Counter
from contextlib import ExitStack, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._state.tree import leaves

import simdevices
from helpers.architectures import StylePair, UNet
from helpers.parallel import Layer
from helpers.twins import assert_same, sim
from helpers.users import GeneratedWeights, padded_tokens, small_bert

DEVICES = sim(4)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def allocated():
    return [torch.accelerator.memory_allocated(device) for device in DEVICES]


def trainer(model, inputs, loss):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        value = loss(model(*inputs))
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def squares(y):
    return y.square().mean()


def heavy_weights():
    return nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(256, 256), nn.Tanh())))


def workload(name):
    if name == "generated weights":
        return GeneratedWeights(channels=16), (torch.randn(16, 3, 32, 32), torch.randn(16, 3, 32, 32)), squares
    if name == "weights":
        return heavy_weights(), (torch.randn(8, 256),), squares
    tokens = torch.randint(4000, (16, 64))
    model = nn.Sequential(nn.Embedding(4000, 8), nn.Linear(8, 4000))
    return model, (tokens,), lambda logits: F.cross_entropy(logits.flatten(0, 1), tokens.to(logits.device).flatten())


@pytest.mark.parametrize("name", ["generated weights", "logits", "weights"])
def test_no_device_is_much_fuller_than_the_mean(name, no_collector):
    before = allocated()
    module, inputs, loss = workload(name)
    step = trainer(abreast.DataParallel(module, DEVICES, gather=False, shard=True), inputs, loss)
    step()
    for device in DEVICES:
        torch.accelerator.reset_peak_memory_stats(device)
    step()
    peaks = [
        torch.accelerator.max_memory_allocated(device) - base for device, base in zip(DEVICES, before, strict=True)
    ]
    assert max(peaks) <= 1.15 * sum(peaks) / 4, peaks


def test_sharding_trains_a_model_whose_state_exceeds_one_device(no_collector, float64):
    twin, inputs = heavy_weights(), (torch.randn(9, 256),)
    state = 4 * sum(p.nbytes for p in twin.parameters())
    with ExitStack() as limits:
        for device, base in zip(DEVICES, allocated(), strict=True):
            limits.enter_context(simdevices.capacity(device, base + int(0.75 * state)))
        with pytest.raises(torch.OutOfMemoryError):
            trainer(abreast.DataParallel(copy.deepcopy(twin), DEVICES), inputs, squares)()
        gc.collect()
        model = abreast.DataParallel(copy.deepcopy(twin), DEVICES, shard=True)
        steps = trainer(model, inputs, squares), trainer(twin, inputs, squares)
        for _ in range(3):
            assert_same(*(step() for step in steps))
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("shard", [False, True])
def test_parameters_travel_no_more_than_they_must(shard):
    module = small_bert("BertForMaskedLM", hidden_size=64, num_hidden_layers=12, intermediate_size=256)
    model, (tokens, mask) = abreast.DataParallel(module, DEVICES, shard=shard, gather=False), padded_tokens(8)
    weights = sum(p.nbytes for p in model.parameters())
    model(tokens, mask, labels=tokens)  # Tests the links.
    with simdevices.record() as forward:
        loss = model(tokens, mask, labels=tokens).loss
    with simdevices.record() as backward:
        loss.backward()
    assert len(list(model.parameters())) > 200
    # A sharded matrix travels by itself, and backward fetches it again. Vectors still go in a few buckets.
    alone = shard * max(Counter(p.device for p in model.parameters() if p.ndim > 1).values())
    for trace, trips in ((forward, 1), (backward, 1 + shard)):
        links = [link for link in trace.copies if "cpu" not in link]
        assert sum(trace.copied_bytes[link] for link in links) <= 3.05 * trips * weights
        assert max(trace.copies[link] for link in links) <= 20 + trips * alone


def test_parameters_are_sent_ahead_of_their_use():
    model, x = abreast.DataParallel(heavy_weights(), DEVICES, gather=False), torch.randn(8, 256)
    with simdevices.record() as trace:
        model(x)
    ops = [event.op for event in trace.events]
    assert "copy" not in ops[ops.index("aten::addmm") :]


def on_device(*tensors):
    return [tensor.to(DEVICES[0]) for tensor in tensors]


def picking(x, labels):
    rows = torch.arange(len(x), device=x.device)
    x[rows, labels] = x[rows, labels] * 2
    return F.dropout(x)[torch.randperm(len(x), device=x.device)], F.cross_entropy(x, labels, x.new_ones(6))


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: small_bert("BertForMaskedLM"), lambda: [torch.randint(40, (7, 6))]),
        (UNet, lambda: [torch.randn(7, 3, 8, 8), torch.randint(5, (7, 8, 8))]),
        (StylePair, lambda: [torch.randn(7, 6), torch.randn(7, 1, 8, 8), torch.randn(7, 3, 8, 8)]),
        (lambda: Layer(picking, then=False), lambda: [torch.randn(7, 6), torch.randint(6, (7,))]),
    ],
)
def test_a_step_waits_for_the_host_no_more_than_on_one_device(build, inputs):
    def waits(model):
        step = trainer(model, on_device(*inputs()), lambda result: sum(y.sum() for y in leaves(result)))
        step()
        with simdevices.record() as trace:
            step()
        return sum(event.op == "synchronize" or "cpu" in (event.source, event.device) for event in trace.events)

    assert waits(abreast.DataParallel(build(), DEVICES)) <= waits(build().to(DEVICES[0]))


@pytest.mark.parametrize("steps", [120, pytest.param(1000, marks=pytest.mark.sweep)])
def test_memory_is_flat(steps, no_collector, monkeypatch):
    # Importing Lightning sets this. Each optimizer step of torch 2.11 then asks NVML, which leaves a ctypes cycle.
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)

    def body(x):
        x[0].zero_()
        return F.dropout(x) + x.diagonal().sum()

    module = nn.Sequential(Layer(body), nn.BatchNorm1d(2))
    step = trainer(abreast.DataParallel(module, sim(3), gather=False, shard=True), [torch.randn(7, 6)], squares)
    for _ in range(5):
        step()
    before, objects = allocated(), len(gc.get_objects())
    for _ in range(steps):
        step()
    assert len(gc.get_objects()) - objects < 100
    assert allocated() == before


def test_nothing_stays_on_the_devices_after_a_call_or_an_error(no_collector):
    def sometimes(x, fail):
        if fail:
            raise ValueError
        return x

    model = abreast.DataParallel(Layer(sometimes), DEVICES)
    before = allocated()
    model(torch.randn(8, 6), False)
    assert allocated() == before
    with suppress(ValueError):
        model(torch.randn(8, 6), True)
    assert allocated() == before


def test_one_device_adds_no_operation():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to("sim:2"), torch.randn(5, 4, device="sim:2")
    events = []
    for model in (module, abreast.DataParallel(module, [2])):
        with simdevices.record() as trace:
            model(x)
        events.append(trace.events)
    assert events[0] == events[1]


def test_the_first_device_holds_the_weights_once(no_collector):
    model, x = abreast.DataParallel(heavy_weights(), DEVICES), torch.randn(8, 256, requires_grad=True)
    weights, before = sum(p.nbytes for p in model.parameters()), allocated()[0]
    torch.accelerator.reset_peak_memory_stats(DEVICES[0])
    y = model(x)
    assert allocated()[0] - before < 0.15 * weights
    assert torch.accelerator.max_memory_allocated(DEVICES[0]) - before < 0.25 * weights  # A bucket passes through.
    with simdevices.record() as trace:
        y.sum().backward()
    assert not any(event.op == "synchronize" for event in trace.events)


def large_layer(**options):
    twin = nn.Linear(512, 512).double()
    return abreast.DataParallel(copy.deepcopy(twin), DEVICES, **options), twin


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("retain_graph", [False, True])
def test_backward_raises_if_a_large_weight_has_changed_unseen(shard, retain_graph, float64):
    model, _ = large_layer(shard=shard)
    y = model(torch.randn(7, 512, requires_grad=True))
    model.weight.data[3].neg_()
    with pytest.raises(RuntimeError, match=r"shape \(512, 512\) was changed between forward and backward"):
        y.sum().backward(retain_graph=retain_graph)


def test_a_large_weight_may_change_where_no_rows_would_disagree(float64):
    def run(model, layer):
        x = data.clone().requires_grad_()
        earlier, unsaved = model(x), model(data)
        model.weight.data.mul_(2)
        squares(unsaved).backward()
        squares(model(x)).backward(retain_graph=True)
        with layer.register_forward_hook(lambda module, args, out: module.weight.data.add_(1).sum() * 0 + out):
            squares(model(x)).backward()
        return earlier, x.grad, model.weight.grad

    data, (model, twin) = torch.randn(7, 512), large_layer()
    assert_same(run(model, model.module), run(twin, twin))
