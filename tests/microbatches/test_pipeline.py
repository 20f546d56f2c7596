"""Micro-batches overlap, and give the whole batch's answer."""

import contextlib
import copy
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import abreast
from abreast._dispatch.rules import Entry
from abreast._microbatches import schedule
from abreast._split.pieces import rowwise
from abreast._split.tensor import Split

import simdevices
from benchmarks.placement_replay import speed_up
from helpers.placement import APART, Net, Product, check, gpt2, mlp, peaks, twins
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


#: Plans for a Net, with the options that go with them.
LAYOUTS = {
    "3": {"microbatches": 3},
    "20": {"microbatches": 20},
    "7 mixed": {"plan": abreast.Plan({**APART, "rnn": "cpu"}, recompute=[""]), "microbatches": 7},
    "2 replicas": {"replicas": 2},
    "2 replicas of 2, recomputed": {"plan": abreast.Plan(APART, recompute=[""]), "replicas": 2, "microbatches": 2},
}
SLOW = "20", "7 mixed", "2 replicas"
each_layout = pytest.mark.parametrize(
    "options", [pytest.param(x, id=name, marks=[pytest.mark.sweep] * (name in SLOW)) for name, x in LAYOUTS.items()]
)


@each_layout
@pytest.mark.parametrize("function", EXACT.values(), ids=EXACT)
def test_equals_the_whole_batch(function, options):
    check(net(function), torch.randn(7, 4), torch.randint(4, (7, 3)), steps=2, **options)


def add_to_buffer(m, x):
    m.total += 1
    return m.a(x)


def add_in_a_dict(m, x):
    m.notes["sum"].add_(1)
    return m.a(x)


def contrastive(m, x):
    first, second = F.normalize(m.c(m.a(x))), F.normalize(m.c(m.a(x.flip(1))))
    return F.cross_entropy(first @ second.T, torch.arange(len(x), device=x.device))


def write_after_reading(m, x):
    scale = torch.ones(4, device=x.device)
    h = m.a(x) + scale
    scale.mul_(3)
    m.total += scale
    h = m.c(h + scale + m.total)
    m.total.data = m.total * 2
    return h


def write_through_numpy(m, x):
    scale = torch.ones((), device="cpu")
    h = m.a(x) + scale
    scale.numpy()[...] = 2
    h = m.c(h) + scale
    scale.numpy()[...] = 3
    return h


def write_to_a_row(m, x):
    h = m.b(m.a(x))
    last, left = h[-1], h[:, :2]
    left.mul_(2)
    return m.c(h) + last


def reuse_a_list(m, x):
    order = [1, 0]
    h = m.a(x).view(-1, 2, 2).sum(order[:1]).repeat(*[1, 2]).flip(dims := [1])
    dims[0] = order[0] = 0
    return m.c(h)


def hooked(m, x):
    (h := m.b(m.a(x))).register_hook(lambda grad: (grad - grad.mean(0)) * m.c.bias.detach())
    return m.c(h)


def stop_recording(m, x):
    h = m.a(x)
    with torch.no_grad():
        frozen = m.b(h)
    with torch.inference_mode():
        seen = m.b(h)
    return m.c(h * frozen + seen.clone())


def penalty(m, x):
    h = m.a(x)
    (grad,) = torch.autograd.grad(m.c(m.b(h).tanh()).square().sum(), h, create_graph=True)
    return grad.square().mean()


def jittered(m, x):
    matrices = torch.diag_embed(m.a(x).exp()) * (5.5 - torch.arange(7, device=x.device))[:, None, None]
    try:
        return m.c(torch.linalg.cholesky(matrices))
    except torch.linalg.LinAlgError:
        return m.c(matrices)


MIXING = {
    "BatchNorm": lambda m, x: m.c(m.norm(m.b(m.a(x))).relu_()),
    "BatchNorm without a module": lambda m, x: m.c(F.batch_norm(m.b(x), None, None, training=True)),
    "centred": lambda m, x: m.c(m.b(x) - m.a(x).mean(0)),
    "sum": lambda m, x: m.c(m.a(x)).sum(),
    "loss": lambda m, x: F.mse_loss(m.c(m.a(x)), x),
    "ignored labels": lambda m, x: F.cross_entropy(m.c(m.a(x)), (x[:, 0] > 0).long() - 1, ignore_index=-1),
    "contrastive": contrastive,
    "softmax": lambda m, x: m.c(m.a(x).softmax(0)),
    "no rule": lambda m, x: m.c(m.b(m.a(x)).roll(1, 0)),
    "other rows": lambda m, x: m.a(x) + m.b(x).flip(0),
    "one row": lambda m, x: m.c(m.a(x) + x[0]),
    "a loop over rows": lambda m, x: torch.stack([m.c(m.b(row)) for row in m.a(x)]),
    "first rows": lambda m, x: m.c(m.a(x)[:4]),
    "last rows": lambda m, x: m.c(m.a(x)[1:].view(-1, 2, 2).transpose(1, 2).reshape(-1, 4)),
    "selected rows": lambda m, x: m.c(m.a(x)[x[:, 0] > 0]),
    "a branch": lambda m, x: m.c(x) if (m.a(x) > 0).any() else m.b(x),
    "Function": lambda m, x: m.c(Product.apply(m.a(x), m.b(x))),
    "Function of the weights": lambda m, x: m.a(x) * Product.apply(m.a.bias, m.b.bias),
    "a marked function": lambda m, x: m.c(abreast.per_device(torch.mul)(m.a(x), m.b(x))),
    "a marked module": lambda m, x: m.c(abreast.per_device(m.b)(m.a(x))),
    "hook on the weights": lambda m, x: (scale := m.a.bias * 2).register_hook(torch.tanh) and m.c(m.a(x) * scale),
    "hook on the rows": hooked,
    "a counter": lambda m, x: m.c(m.a(x) * next(m.counter)),
    "a buffer": add_to_buffer,
    "a tensor in a dict": add_in_a_dict,
    "write after reading": write_after_reading,
    "write through NumPy": write_through_numpy,
    "write to a row": write_to_a_row,
    "a list that changes": reuse_a_list,
    "a write to a moved buffer": lambda m, x: m.c(x) + m.total.type_as(m.c.bias).add_(1),
    "grad mode": stop_recording,
    "gradient penalty": penalty,
    "a caught error of the last row": jittered,
    "C++ reads the rows": lambda m, x: m.c(m.a(x) + torch.asarray(m.b(x).detach(), copy=True)),
    "scripted": lambda m, x: m.c(m.script(m.a(x))),
}


@each_layout
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("name", MIXING)
def test_an_operation_that_mixes_rows_has_the_whole_batchs_answer(name, options):
    plain = net(MIXING[name])
    plain.counter = iter(range(1, 9))
    if name == "scripted":
        plain.script = torch.jit.script(nn.Linear(4, 4).requires_grad_(False))  # A copy would have no leaves.
    check(plain, torch.randn(7, 4), steps=2, **options)


def test_the_callers_checkpoint_finds_the_same_order_when_it_recomputes():
    x, (model, twin) = torch.randn(7, 4), twins(Net(lambda m, x: m.c(m.b(m.a(x).tanh()) * x)), microbatches=3)
    for each in (model, twin):
        probe(checkpoint(each, x, use_reentrant=False)).backward()
    assert_same_state(model, twin)


def test_forward_and_its_hooks_run_once():
    model, shapes = abreast.ModelParallel(Net(lambda m, x: m.c(m.b(m.a(x)))), APART, microbatches=4), []
    model.b.register_forward_hook(lambda _, args, y: shapes.append(y.shape))
    model.b.register_full_backward_hook(lambda _, inputs, outputs: shapes.append(outputs[0].shape))
    model(torch.randn(8, 4)).sum().backward()
    assert shapes == [(8, 4)] * 2


def test_queued_work_keeps_its_settings(monkeypatch):
    def forward(m, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            h = m.a(x)
        with torch.backends.cudnn.flags(enabled=False), torch.autograd.graph.save_on_cpu():
            h = m.b(h.float())
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            h = h * seen(h.detach())
        return m.c(h)

    @torch.library.custom_op("abreast_tests::seen", mutates_args=())
    def seen(x: torch.Tensor) -> torch.Tensor:
        flags.append(torch.backends.cuda.flash_sdp_enabled())
        return torch.ones_like(x)

    torch.set_default_dtype(torch.float32)
    monkeypatch.setitem(Split.rules, torch.ops.abreast_tests.seen.default, Entry(rowwise))
    flags, x, (model, twin) = [], torch.randn(8, 4, device="sim:0"), twins(Net(forward), microbatches=4)
    assert_same(model(x), twin.to("sim:0")(x), 1e-6)
    assert flags == [False] * 5
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_seed_that_forward_sets_holds_for_every_microbatch():
    def forward(m, x):
        masks = []
        for more in range(2):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)
                masks.append(F.dropout(m.b(x) * 0 + 1))
            m.c(F.dropout(x) if more else x)
        return masks

    first, second = abreast.ModelParallel(Net(forward), APART, microbatches=4)(torch.randn(64, 4))
    assert first.equal(second)
    assert len({tuple(part.flatten().tolist()) for part in first.chunk(4)}) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout_with_no_warning(reentrant):
    def region(m, h):
        return F.dropout(F.dropout(h * m.b.bias) * m.c.bias)

    plain = Net(lambda m, x: checkpoint(region, m, x * m.a.bias, use_reentrant=reentrant))
    model = abreast.ModelParallel(plain, APART, microbatches=4)
    for _ in range(2):
        (y := model(x := torch.ones(8, 4, requires_grad=True))).sum().backward()
        assert_same(x.grad, y)


def test_what_the_model_kept_before_it_raised_is_complete():
    def forward(m, x):
        m.kept = m.b(m.a(x))
        raise StopIteration

    x, (model, twin) = torch.randn(7, 4), twins(Net(forward), microbatches=3)
    for each in (model, twin):
        with pytest.raises(StopIteration):
            each(x)
    assert_same(abreast.gather(model.kept * model.c.bias), twin.kept * twin.c.bias)


def test_an_error_of_a_later_microbatch_cannot_be_swallowed():
    def forward(m, ids):
        h = m.embed(ids)
        with contextlib.suppress(IndexError):
            return h.sum()

    with pytest.raises(IndexError):
        abreast.ModelParallel(net(forward), APART, microbatches=2)(torch.tensor([0, 1, 2, 9]))


def test_another_thread_cannot_read_rows_that_are_yet_to_come():
    def forward(m, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sum, m.a(x)).result()

    with pytest.raises(RuntimeError, match="Only some micro-batches of this tensor have been computed"):
        abreast.ModelParallel(Net(forward), APART, microbatches=2)(torch.randn(4, 4))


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


def test_gpt2_overlaps_despite_its_mask_its_tied_head_and_its_loss():
    plain, ids = gpt2(8), torch.randint(64, (16, 16))
    mask = (torch.arange(16) < torch.randint(8, 17, (16, 1))).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    twin, model = copy.deepcopy(plain), abreast.ModelParallel(plain, devices=sim(4), microbatches=8)
    speed, stalls = replayed(model, lambda m: m(**{k: x.to("sim:0") for k, x in batch.items()}).loss.backward())
    for _ in range(2):
        twin(**batch).loss.backward()
    assert_same_state(model, twin, 1e-6)  # It takes its loss in float32.
    assert speed > 2.7
    assert not stalls


@pytest.mark.parametrize(
    ("operator", "how", "function"),
    [
        ("copy", "from sim:2 back to sim:0", lambda m, x: m.a(m.c(m.a(x)))),
        ("batch_norm", "the micro-batches wait for each other here", lambda m, x: m.c(m.b(m.norm(m.a(x))))),
        ("mean", "the micro-batches wait for each other here", lambda m, x: m.c((h := m.a(x)) - h.mean())),
    ],
)
def test_a_meeting_point_between_layers_is_reported(operator, how, function):
    model = abreast.ModelParallel(net(function), APART, microbatches=2)
    _, stalls = replayed(model, lambda m: m(torch.randn(4, 4)))
    assert [(each.operator, each.how, each.file) for each in stalls] == [
        (operator, f"{how}, which stalls the pipeline", __file__)
    ]


def test_a_meeting_point_before_or_after_all_layers_costs_nothing():
    plain = Net(lambda m, x: m.c(m.b(m.a(x / x.std()))).square().mean())
    model, x = abreast.ModelParallel(plain, APART, microbatches=8), torch.randn(64, 4, requires_grad=True)
    speed, stalls = replayed(model, lambda m: m(x).backward())
    assert speed == pytest.approx(3 * 8 / 10)
    assert not stalls


BLOCKS = {
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "marked Function": lambda block, x: Scale.apply(block(x), x),
    "dropout": lambda block, x: F.dropout(block(x)),
    "views and writes": lambda block, x: block(x.view(-1, 4, 4).mT.flatten(1))[:, None].squeeze(1).clone().T.mul_(2).T,
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_these_are_no_meeting_points(block):
    plain = Net(lambda m, x: functools.reduce(lambda h, layer: block(layer, h), m.layers, x), layers=mlp(4))
    model = abreast.ModelParallel(plain, {"": 0, **{f"layers.{i}": i for i in range(4)}}, microbatches=8)
    speed, stalls = replayed(model, lambda m: m(torch.randn(64, 16, requires_grad=True)).sum().backward())
    assert speed == pytest.approx(4 * 8 / 11)
    assert not stalls


def test_a_checkpoint_recomputes_one_microbatch_at_a_time():
    def block():
        return nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 4))

    plain = Net(lambda m, x: checkpoint(m.c, checkpoint(m.a, x, use_reentrant=False), use_reentrant=False))
    plain.a, plain.c = block(), block()
    model, x, found = abreast.ModelParallel(plain, APART, microbatches=8), torch.randn(1024, 4), []
    for _ in range(2):  # The first call runs torch's own checkpoint.
        with peaks() as peak:
            model(x).sum().backward()
        found.append(max(peak.values()))
    assert found[1] < found[0] / 2.5


def counting(m, h):
    m.calls += 1
    return m.b(h).tanh()


@pytest.mark.parametrize("region", [counting, lambda m, h: m.norm(h).tanh()], ids=["attribute", "BatchNorm"])
def test_a_checkpoint_with_an_effect_has_it_twice_as_on_one_device(region):
    def forward(m, x):
        with set_checkpoint_early_stop(False):
            return m.c(checkpoint(region, m, m.a(x), use_reentrant=False)) * m.calls

    plain = net(forward)
    plain.calls = 1
    check(plain, torch.randn(7, 4), microbatches=3, steps=3)


def test_weights_that_each_layer_computes_do_not_pile_up(monkeypatch):
    def forward(m, x):
        for scale in range(20):
            x = F.linear(x, m.wide.weight / (scale + 1))
        return x

    plain = Net(forward, wide=nn.Linear(64, 64))
    monkeypatch.setattr(schedule, "_MOST_KEPT", 2 * plain.wide.weight.nbytes)
    (model, twin), x = twins(plain, microbatches=2), torch.randn(4, 64)
    with torch.no_grad(), peaks() as peak:
        assert_same(model(x), twin(x))
    assert peak["sim:0"] < 4 * plain.wide.weight.nbytes


def test_inference_keeps_the_temporaries_of_one_microbatch():
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 4)) for _ in range(4)))
    model, x, found = abreast.ModelParallel(plain, {"": 0, "2": 1, "3": 1}), torch.randn(1024, 4), []
    for model.microbatches in (1, 8):
        with torch.no_grad(), peaks() as peak:
            model(x)
        found.append(max(peak.values()))
    assert found[1] < found[0] / 7
