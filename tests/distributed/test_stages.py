"""`DataParallel(ModelParallel(...))`: each rank is a replica of the stages, with one device's answer."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import DataParallel, ModelParallel, Plan

from helpers.ranks import on_every_rank, own, simulated_pool
from helpers.twins import assert_same, assert_same_state


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Embedding(9, 32), nn.Linear(32, 32, bias=False), nn.BatchNorm1d(32)
        self.more, self.head = nn.Linear(32, 32), nn.Linear(32, 9)
        self.head.weight = self.embed.weight

    def forward(self, ids, labels=None):
        h = self.embed(ids)
        y = self.head(self.more(self.norm(self.mix(h)) + h.mean(0)).tanh())
        return y if labels is None else (F.cross_entropy(y, labels, ignore_index=0), y)


class Shuffled(nn.Linear):
    def forward(self, x, order):
        return super().forward(x)[order]


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def plan_of(**more):
    a, b = 2 * dist.get_rank(), 2 * dist.get_rank() + 1
    cuts = {"mix.weight": [a, b]} if more.pop("cut", False) else {}
    return Plan({"embed": a, "mix": a, "norm": b, "more": b, "head": b}, cuts=cuts, **more)


def train(model, loss_of):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss)
    return losses


def trains_as_one_device(batch, way, microbatches):
    import simdevices

    twin, (ids, labels) = Classifier(), torch.randint(9, (2, 7))
    module = copy.deepcopy(twin) if dist.get_rank() == 0 else Classifier()
    plans = {"by hand": plan_of(), "recomputed": plan_of(recompute=[""]), "cut": plan_of(cut=True), "planned": None}
    model = DataParallel(ModelParallel(module, plans[way], microbatches=microbatches), batch=batch)
    given = [own(x, (2, 5)) for x in (ids, labels)] if batch == "local" else (ids, labels)
    with simdevices.record() as trace:
        losses = train(model, lambda m: m(*given)[0])
    assert_same(losses, train(twin, lambda m: m(ids, labels)[0]))
    assert_same_state(model, twin)
    expected = twin(ids)
    assert_same(model(given[0]), own(expected, (2, 5)) if batch == "local" else expected)
    used = {device for device, flops in trace.flops.items() if flops}
    assert len(used) > 1
    assert used <= {str(device) for device in model.plan.devices}
    assert not set.intersection(*on_every_rank(used))
    if batch == "whole":
        flops = on_every_rank(trace.flops.total())
        assert flops[0] * 3 == flops[1] * 4


def keeps_the_rows_split():
    twin, (ids, labels) = Classifier(), torch.randint(9, (2, 7))
    model = DataParallel(ModelParallel(copy.deepcopy(twin), plan_of(), microbatches=2), batch="local", gather=False)
    with abreast.explain() as report:
        targets = abreast.split(own(labels, (2, 5)), model.device_ids)
        losses = train(model, lambda m: F.cross_entropy(m(own(ids, (2, 5))), targets))
    assert_same(losses, train(twin, lambda m: F.cross_entropy(m(ids), labels)))
    assert_same_state(model, twin)
    assert not report.gathers


def ranks_draw_their_own_masks():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 16), nn.Dropout())
    plan = {"0": 2 * dist.get_rank(), "1": 2 * dist.get_rank() + 1}
    masks = DataParallel(ModelParallel(plain, plan, microbatches=2))(torch.randn(16, 4)) == 0
    assert len({tuple(part.flatten().tolist()) for part in masks.chunk(4)}) == 4


def overlaps_its_stages():
    import simdevices
    from benchmarks.placement_replay import speed_up

    plan = {str(i): 4 * dist.get_rank() + i for i in range(4)}
    model = DataParallel(
        ModelParallel(nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), plan, microbatches=8), batch="local"
    )
    x = (torch.randn(16, 4) + dist.get_rank()).to(f"sim:{plan['0']}").requires_grad_()
    with simdevices.record() as trace:
        model(x).square().mean().backward()
    # The copies to and from the host are those of `through_the_host`.
    assert speed_up([each for each in trace.events if "cpu" not in (each.source, each.device)]) == pytest.approx(
        32 / 11
    )


def shows_marked_code_the_true_gradient():
    def hooked(y):
        (y := y * 2).register_hook(torch.tanh)
        return y

    twin, x = nn.Sequential(nn.Linear(4, 4), Applies(hooked), nn.Linear(4, 4)), torch.randn(7, 4)
    abreast.per_device((plain := copy.deepcopy(twin))[1])
    model = DataParallel(ModelParallel(plain, {"": 2 * dist.get_rank(), "2": 2 * dist.get_rank() + 1}, microbatches=2))
    for each in (model, twin):
        each(x).square().sum().backward()
    assert_same_state(model, twin)


def says_what_it_cannot_do():
    ids, rank = torch.arange(6), dist.get_rank()
    shuffled = DataParallel(ModelParallel(Shuffled(4, 4), {"": rank}, microbatches=2), batch="local")
    with pytest.raises(ValueError, match=r"the model sees all 12 rows, of which the ranks have \[6, 6\]"):
        shuffled(torch.randn(6, 4) + rank, ids.flip(0))
    with pytest.raises(ValueError, match="Ranks 0 and 1 cut the model differently"):
        DataParallel(ModelParallel(Classifier(), plan_of() if rank else {"": 0}))(ids)
    with pytest.raises(ValueError, match="The ranks are the replicas"):
        DataParallel(ModelParallel(Classifier(), Plan({"": rank}, replica_devices=[[rank], [rank + 2]])))(ids)


@pytest.fixture(scope="module")
def on_ranks():
    pool = simulated_pool()
    yield lambda function, **arguments: pool.run(__file__, function.__name__, arguments)
    pool.close()


@pytest.mark.parametrize(("batch", "microbatches"), [("whole", 1), ("whole", 3), ("local", 1), ("local", 2)])
@pytest.mark.parametrize(
    "way", ["by hand", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("recomputed", "cut", "planned"))]
)
def test_training(way, batch, microbatches, on_ranks):
    on_ranks(trains_as_one_device, batch=batch, way=way, microbatches=microbatches)


@pytest.mark.parametrize(
    "function",
    [
        keeps_the_rows_split,
        ranks_draw_their_own_masks,
        overlaps_its_stages,
        shows_marked_code_the_true_gradient,
        says_what_it_cannot_do,
    ],
)
def test_on_two_ranks(function, on_ranks):
    on_ranks(function)


def test_in_one_process_it_is_the_inner_wrapper():
    twin, ids = Classifier().double(), torch.arange(6)
    model = DataParallel(ModelParallel(module := copy.deepcopy(twin), {"": 0, "more": 1, "head": 1}))
    model.microbatches = 2
    assert_same(copy.deepcopy(model.to("sim"))(ids), twin(ids))
    assert (model.module, model.microbatches, module.more.weight.device.index) == (module, 2, 1)
    assert not hasattr(module, "microbatches")
    with pytest.raises(ValueError, match="DataParallel takes no device_ids"):
        DataParallel(ModelParallel(twin), [0, 1])
