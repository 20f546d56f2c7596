"""Micro-batches overlap, and give the whole batch's answer or say why they cannot."""

import contextlib
import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from benchmarks.placement_replay import speed_up
from helpers.placement import APART, Net, Product, check, gpt2, mlp
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@abreast.per_device
class Scale(Product):
    pass


def recurrent(m, x, ids):
    h = torch.zeros(len(x), 4, device=x.device)
    for _ in range(3):
        h = m.c(m.a(x) + h).tanh()
    return h


def packed(m, x, ids):
    lengths = ids.max(1).values % 3 + 1
    data = pack_padded_sequence(m.a(m.embed(ids)), lengths.cpu(), batch_first=True, enforce_sorted=False)
    return m.c(pad_packed_sequence(m.rnn(data)[0], batch_first=True)[0])


def annealed(m, x, ids):
    m.steps = getattr(m, "steps", 0) + 1
    m.total = m.total + 1
    return m.c(m.a(x) * m.steps) * m.total


EXACT = {
    "a schedule kept in attributes": annealed,
    "skips": lambda m, x, ids: torch.cat([(h := m.a(x)), m.c(m.b(h)) + x], 1),
    "batch size as a number": lambda m, x, ids: m.c(m.a(x).view(7, 2, 2).flatten(1)) / len(x),
    "row number": lambda m, x, ids: m.c(m.a(x)) * torch.arange(len(x), device=x.device)[:, None],
    "one pick from each row": lambda m, x, ids: m.c(m.a(x))[torch.arange(len(x), device=x.device), ids[:, 0]],
    "loss for each row": lambda m, x, ids: F.cross_entropy(m.c(m.a(x)), ids[:, 0], reduction="none"),
    "loss written in Python": lambda m, x, ids: F.triplet_margin_with_distance_loss(
        m.a(x), m.b(x), m.c(x), reduction="none"
    ),
    "statistics of integers": lambda m, x, ids: m.c(m.embed(ids)) / (ids > 1).sum() if ids.any() else None,
    "rows flattened with time": lambda m, x, ids: m.c(m.embed(ids.flatten())),
    "time first": lambda m, x, ids: m.c(m.embed(ids.T)),
    "rnn state": lambda m, x, ids: m.rnn(m.a(m.embed(ids))),
    "reversed": lambda m, x, ids: m.c(m.a(x)).flip(0),
    "doubled": lambda m, x, ids: m.c(torch.cat([m.a(x), m.b(x)])),
    "result of the weights alone": lambda m, x, ids: (m.c(m.a(x)), m.b.weight.square().sum()),
    "unused result": lambda m, x, ids: (m.c(m.a(x)), m.b(x).detach(), 3),
    "input written": lambda m, x, ids: m.c(m.a(x.relu_())),
    "marked function": lambda m, x, ids: Scale.apply(m.a(x), m.c(x)),
    "marked function of the weights": lambda m, x, ids: m.a(x) * Scale.apply(m.a.bias, m.b.bias),
    "checkpoint": lambda m, x, ids: checkpoint(lambda h: m.c(m.b(h).tanh() * h), m.a(x), use_reentrant=False),
    "reentrant": lambda m, x, ids: checkpoint(lambda h: m.c(m.b(h).tanh() * h), m.a(x), use_reentrant=True),
    "norm in eval mode": lambda m, x, ids: m.c(m.norm.eval()(m.a(x))),
    "recurrent": recurrent,
    "packed": packed,
}


def net(function):
    extras = {"embed": nn.Embedding(4, 4), "rnn": nn.LSTM(4, 4, 2, batch_first=True), "norm": nn.BatchNorm1d(4)}
    return Net(function, total=nn.Buffer(torch.zeros(4)), notes={"sum": torch.zeros(1)}, **extras)


@pytest.mark.parametrize("plan", [APART, abreast.Plan({**APART, "rnn": "cpu"}, recompute=[""])], ids=["plain", "mixed"])
@pytest.mark.parametrize("count", [3, 7, 20])
@pytest.mark.parametrize("function", EXACT.values(), ids=EXACT)
def test_equals_the_whole_batch(function, count, plan):
    check(net(function), torch.randn(7, 4), torch.randint(4, (7, 3)), plan=plan, microbatches=count, steps=2)


def add_to_buffer(m, x):
    m.total += 1
    return m.a(x)


def add_in_a_dict(m, x):
    m.notes["sum"].add_(1)
    return m.a(x)


def centre_if_possible(m, x):
    with contextlib.suppress(RuntimeError):
        x = x - x.mean(0)
    return m.a(x)


def build_a_layer(m, x):
    m.new = nn.Linear(4, 4).to(x.device)
    return m.new(x)


MIXING = {
    "BatchNorm with 'norm.num_batches_tracked'": lambda m, x: m.c(m.norm(m.a(x))),
    "batch_norm takes statistics": lambda m, x: F.batch_norm(m.a(x), None, None, training=True),
    "mean mixes": lambda m, x: m.a(x) - m.a(x).mean(0),
    "sum mixes .* no batch axis": lambda m, x: m.c(m.a(x)).sum(),
    "mse_loss mixes": lambda m, x: F.mse_loss(m.a(x), x),
    "matmul mixes": lambda m, x: m.a(x) @ m.b(x).T,
    "softmax mixes": lambda m, x: m.a(x).softmax(0),
    "roll mixes": lambda m, x: m.a(x).roll(1, 0),
    "add mixes": lambda m, x: m.a(x) + m.b(x).flip(0),
    "taking one row": lambda m, x: m.a(x) + x[0],
    "getitem mixes": lambda m, x: m.a(x)[:2],
    "any mixes": lambda m, x: m.a(x) if (x > 0).any() else m.b(x),
    "changes 'total' in place": add_to_buffer,
    "changes a tensor that outlasts the call": add_in_a_dict,
    "mean mixes the rows": centre_if_possible,
    "retain_grad would keep": lambda m, x: m.a(x).retain_grad(),
}


@pytest.mark.parametrize(("message", "function"), MIXING.items(), ids=MIXING)
def test_mixing_rows_is_refused_by_name_and_changes_nothing(message, function):
    plain = net(function)
    twin, model = copy.deepcopy(plain), abreast.ModelParallel(plain, APART, microbatches=3)
    x = torch.randn(7, 4)
    with pytest.raises(RuntimeError, match=f"{message}.*test_pipeline.py.*statistics='microbatch'"):
        model(x)
    assert_same_state(model, twin)
    model.microbatches = 1
    assert_same(model(x), twin(x))


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("mul is not what the first micro-batch ran", lambda m, x: m.a(x) * next(m.counter)),
        ("ran fewer operations", lambda m, x: m.a(x) if next(m.counter) else m.a(x).tanh()),
        ("backward adds to the gradients", lambda m, x: m.a.weight.sum().backward()),
        ("backward of Product would see a part", lambda m, x: m.a(x) * Product.apply(m.a.bias, m.b.bias)),
        ("hook would see a part", lambda m, x: (m.a.bias * 2).register_hook(torch.tanh)),
        ("makes new parameters", build_a_layer),
    ],
)
def test_what_would_happen_once_for_each_microbatch_is_refused(message, function):
    plain = Net(function, counter=itertools.count())
    with pytest.raises(RuntimeError, match=f"{message}.*microbatches = 1"):
        abreast.ModelParallel(plain, APART, microbatches=2)(torch.randn(4, 4))
    assert [p.grad for p in plain.parameters()] == [None] * 6


def test_what_the_model_stores_is_the_whole_batchs():
    def forward(m, batch):
        m.notes["calls"] += 1
        h = m.c(m.a(batch["x"]) * m.notes["calls"] * m.numpy.random() * m.python.random() + m.carried)
        m.carried, batch["x"] = h.detach(), h * 2
        m.penalties.append(h.square())
        return h

    def outcome(wrap):
        torch.manual_seed(0)
        generators = {"numpy": np.random.default_rng(0), "python": random.Random(0)}
        plain = Net(forward, notes={"calls": 0}, carried=0, penalties=[], **generators)
        model, batches = wrap(plain), [{"x": torch.randn(7, 4)} for _ in range(2)]
        results = [model(batch) for batch in batches]
        probe([results, plain.penalties, batches]).backward()
        return results, batches, plain.penalties, plain.notes, [p.grad for p in plain.parameters()]

    assert_same(outcome(lambda m: abreast.ModelParallel(m, APART, microbatches=3)), outcome(lambda m: m))


def test_mixing_that_starts_later_is_refused_then():
    model = abreast.ModelParallel(Net(lambda m, x: m.a(x) - (x.mean(0) if m.late else 0), late=False), APART)
    model.microbatches = 2
    model(torch.randn(4, 4))
    model.late = True
    with pytest.raises(RuntimeError, match="mean mixes"):
        model(torch.randn(4, 4))


def test_opting_in_gives_each_microbatch_its_own_statistics():
    plain = net(lambda m, x, y, names: (h := m.c(m.norm(m.a(x))), F.mse_loss(h, y), len(names) == len(x)))
    twin = copy.deepcopy(plain)
    model = abreast.ModelParallel(plain, APART, microbatches=3, statistics="microbatch")
    x, y = torch.randn(8, 4), torch.randn(8, 4)
    result = model(x, y, list("abcdefgh"))
    rows = torch.cat([twin(*part, "")[0] for part in zip(x.split([3, 3, 2]), y.split([3, 3, 2]), strict=True)])
    expected = rows, F.mse_loss(rows, y), True
    assert_same(result, expected)
    probe(result).backward()
    probe(expected).backward()
    assert_same_state(model, twin)


@pytest.mark.parametrize("device", [0, 2])
def test_rows_draw_their_own_noise_and_share_the_weights(device):
    def forward(m, x):
        layer = m.c if device else m.a
        shared = torch.randn_like(layer.bias) + random.random() + torch.rand(1, generator=m.generator).item()
        return F.dropout(layer(x) * 0 + 1), layer(x) * 0 + shared, layer(x) * 0 + torch.randn(x.shape, device=x.device)

    model = abreast.ModelParallel(Net(forward, generator=torch.Generator()), APART, microbatches=4)
    masks, shared, noise = model(torch.randn(64, 4))
    assert len({tuple(part.flatten().tolist()) for part in masks.chunk(4)}) == 4
    assert len(shared.unique(dim=0)) == 1
    assert len(noise.unique()) == noise.numel()
    assert not model(torch.randn(64, 4))[1].equal(shared)


def test_results_inside_objects_are_joined():
    plain = Net(lambda m, x: torch.distributions.Normal(m.c(m.a(x)), m.c(x).exp(), validate_args=False))
    twin, x = copy.deepcopy(plain), torch.randn(5, 4)
    result, expected = abreast.ModelParallel(plain, APART, microbatches=2)(x), twin(x)
    assert_same((result.loc, result.scale), (expected.loc, expected.scale))


def test_second_derivatives_and_input_gradients():
    plain = Net(lambda m, x: m.c(m.b(m.a(x).tanh()).tanh()))
    twin, model, x = copy.deepcopy(plain), abreast.ModelParallel(plain, APART, microbatches=3), torch.randn(7, 4)
    for each in (model, twin):
        (grad,) = torch.autograd.grad(each(x.requires_grad_()).sum(), x, create_graph=True)
        grad.square().sum().backward()
    assert_same_state(model, twin)


def replayed(model, step):
    step(model)
    with simdevices.record() as trace, abreast.explain() as report:
        step(model)
    return speed_up(trace.events), report.fallbacks


@pytest.mark.parametrize("statistics", ["batch", "microbatch"])
def test_four_equal_stages_with_eight_microbatches_overlap(statistics):
    x = torch.randn(64, 16, device="sim:0", requires_grad=True)
    model = abreast.ModelParallel(mlp(8), {str(i): i // 2 for i in range(8)}, statistics=statistics)
    assert replayed(model, lambda m: m(x).sum().backward())[0] == pytest.approx(1)
    model.microbatches = 8
    speed, stalls = replayed(model, lambda m: m(x).sum().backward())
    assert speed > 2.75  # The most is 4 * 8 / 11.
    assert not stalls


def test_gpt2_overlaps_despite_its_mask_and_tied_head():
    plain, ids = gpt2(8), torch.randint(64, (16, 16))
    mask = (torch.arange(16) < torch.randint(8, 17, (16, 1))).long()
    twin, model = copy.deepcopy(plain), abreast.ModelParallel(plain, devices=sim(4), microbatches=8)
    speed, stalls = replayed(model, lambda m: m(ids.to("sim:0"), attention_mask=mask).logits.square().mean().backward())
    for _ in range(2):
        twin(ids, attention_mask=mask).logits.square().mean().backward()
    assert_same_state(model, twin)
    assert speed > 2.5
    assert not stalls


def test_a_copy_back_to_an_earlier_stage_is_reported():
    model = abreast.ModelParallel(Net(lambda m, x: m.a(m.c(m.a(x)))), APART, microbatches=2)
    with abreast.explain() as report:
        model(torch.randn(4, 4))
    assert [(each.how, each.file) for each in report.fallbacks] == [
        ("from sim:2 back to sim:0, which stalls the pipeline", __file__)
    ]
