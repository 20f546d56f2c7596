"""Ensembles, `call_each` and `functional` under a DataParallel whose devices are ranks."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import DataParallel, Ensemble, each
from abreast._members.arguments import Each
from abreast._state.tree import leaves

from helpers.composition import MEMBERS, TARGETS, B, Committee, Hypernetwork, N, members_of, rows, with_layers
from helpers.members import Model, loop, mlp, nets, stack
from helpers.ranks import on_every_rank, own, uneven
from helpers.twins import assert_same, fresh, probe

pytestmark = pytest.mark.ranks(2)
WAYS = pytest.mark.parametrize(("batch", "shard"), [(b, s) for b in ("whole", "local") for s in (False, True)])


def own_rows(value, counts, axis=0):
    """This rank's rows of an argument, or of its gradient."""
    if isinstance(value, Each):
        return each(own_rows(value[0], counts, 1) if torch.is_tensor(value[0]) else own_rows(value[0], counts))
    if isinstance(value, list):
        return [own_rows(item, counts) for item in value]
    if value is None or value.shape[axis] != B:
        return value
    return own(value.detach(), counts, axis).clone().requires_grad_(value.requires_grad)


def state(module):
    """Parameters, buffers and gradients by name, with FSDP's shards put together."""
    found = dict(module.named_buffers()) | dict(module.named_parameters())
    found |= {f"{name}.grad": p.grad for name, p in module.named_parameters() if p.grad is not None}
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in found.items()}


def check(model, twin, twins_state, args, counts=None, slow=()):
    """Two steps equal the twin's. With `counts`, the ranks pass that many rows each."""
    for _ in range(2):
        given, twins_args = fresh(args if counts is None else own_rows(args, counts)), fresh(args)
        probe(expected := twin(*twins_args)).backward()
        with abreast.explain() as report:
            actual = model(*given)
        probe(actual := abreast.gather(actual)).backward()
        assert_same(actual, expected)
        for x, whole in zip(leaves(given), leaves(twins_args), strict=True):
            if x.requires_grad:
                assert_same(
                    x.grad, whole.grad if x.shape == whole.shape else own(whole.grad, counts, whole.shape.index(B))
                )
        assert_same(state(model), twins_state())
        if slow is not None:
            assert {fallback.operator for fallback in report.fallbacks} == set(slow), report


def check_ensemble(members, args, batch, shard, fuse=True, counts=(2, B - 2), **options):
    model = DataParallel(Ensemble(members, fuse=fuse), batch=batch, shard=shard, gather=batch == "whole")
    counts = counts if batch == "local" else None
    check(model, partial(loop, members), lambda: stack(list(map(state, members))), args, counts, **options)


def check_model(twin, args, batch, shard, dims=None, counts=(2, B - 2), **options):
    model = DataParallel(copy.deepcopy(twin), batch=batch, shard=shard, gather=batch == "whole", dims=dims)
    check(model, twin, partial(state, twin), args, counts if batch == "local" else None, **options)


@WAYS
@pytest.mark.parametrize("name", MEMBERS)
def test_an_ensemble(name, batch, shard):
    if shard and name == "gradient":
        with pytest.raises(RuntimeError, match=r"FSDP2, which does not support grad\(\) inside a call"):
            check_ensemble(*members_of(name), batch, shard)
    else:
        check_ensemble(*members_of(name), batch, shard)


@WAYS
@pytest.mark.parametrize("name", ["cnn", "lstm", "narrow", "checkpoint"])
def test_an_ensemble_that_loops(name, batch, shard):
    check_ensemble(*members_of(name), batch, shard, fuse=False)


@pytest.mark.parametrize("name", ["cnn", "lstm", "narrow", "loss"])
def test_a_rank_with_no_rows(name):
    check_ensemble(*members_of(name), "local", False, counts=(0, B), slow=None)


@WAYS
def test_members_that_part_ways(batch, shard):
    def forward(self, x):
        hidden = self.norm(self.a(x))
        return self.a(hidden if hidden.amax() > -hidden.amin() else -hidden)

    members = [Model(forward, a=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)) for _ in range(8)]
    with pytest.warns(abreast.SlowPathWarning, match="member by member"):
        check_ensemble(members, [rows(4)], batch, shard, slow=None)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_training_on_plain_rows_with_a_rate_for_each_member(shared, shard):
    members, rates = nets(), [0.1, 0.02, 0.003]
    model = DataParallel(Ensemble(members), batch="local", shard=shard)
    optimizers = [torch.optim.SGD(m.parameters(), lr, momentum=0.9) for m, lr in zip(members, rates, strict=True)]
    optimizers.append(abreast.optim.SGD(model.parameters(), rates, momentum=0.9))
    for xs in torch.randn(2, N, 8, 4):
        mine = own(xs, (4, 4), 1)
        actual, expected = model(mine[0] if shared else each(mine)), loop(members, xs[0] if shared else each(xs))
        assert_same(actual, own(expected, (4, 4), 1))
        (actual.square().mean() + expected.square().mean()).backward()
        assert_same(state(model), stack(list(map(state, members))))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(state(model), stack(list(map(state, members))))


@WAYS
def test_subsets_children_and_single_members(batch, shard):
    members, x = nets(), rows(4)
    model = DataParallel(Ensemble(members), batch=batch, shard=shard, gather=False)
    given = x if batch == "whole" else own_rows(x, uneven(B))
    for call, twins in [
        (model.subset([2, 0]), [members[2], members[0]]),
        (model.subset([1]), [members[1]]),
        (model.encoder, [member.encoder for member in members]),
        (model.encoder[0], [member.encoder[0] for member in members]),
        (model, members),
    ]:
        actual, expected = abreast.gather(call(given)), loop(twins, x)
        assert_same(actual, expected)
        (probe(actual) + probe(expected)).backward()
    assert_same(state(model), stack(list(map(state, members))))
    if shard:
        for ensemble in (model, model.module):
            with pytest.raises(RuntimeError, match=r"does not support member\(\) or load_member"):
                ensemble.member(2)
        model.load_state_dict(Ensemble(members := nets()).state_dict())
        assert_same(abreast.gather(model(given)), loop(members, x))
    else:
        model.load_member(0, members[1])
        assert_same([model.member(i).state_dict() for i in (0, 2)], [members[i].state_dict() for i in (1, 2)])


@pytest.mark.parametrize("total", [N, 8])
def test_a_result_that_was_computed_whole_is_cut_along_the_batch_and_not_the_members(total):
    make = with_layers(lambda self, x: self.a.bias * torch.tensor(x.tolist()).sum(0).cumsum(0) * torch.ones(len(x), 1))
    members, x = [make() for _ in range(N)], rows(4)
    model, counts = DataParallel(Ensemble(members), batch="local"), (1, total - 1)
    with pytest.warns(abreast.SlowPathWarning, match="computed whole"), torch.no_grad():
        assert_same(model(own(x[:total], counts)), own(loop(members, x[:total]), counts, 1))


def test_members_may_not_index_by_a_ranks_own_rows():
    model = DataParallel(Ensemble(with_layers(lambda self, x, i: self.a(x)[i])() for _ in range(N)), batch="local")
    with pytest.raises(ValueError, match="each rank's own first row"):
        model(own(torch.randn(8, 4), (4, 4)), torch.tensor([2, 3, 0, 1]))


@pytest.mark.parametrize("kind", [abreast.optim.Adam, abreast.optim.AdamW])
@pytest.mark.parametrize("shard", [False, True])
def test_adam_and_clipping(kind, shard):
    members, rates, x = [mlp(4, 6, 2) for _ in range(N)], [0.1, 0.02, 0.003], rows(4)
    model, twin = DataParallel(Ensemble(members), shard=shard), Ensemble(members)
    for each_model in (model, twin):
        optimizer = kind(each_model.parameters(), rates)
        for call in (each_model, each_model if shard else each_model.subset([2, 0]), each_model):
            optimizer.zero_grad()
            probe(call(x)).backward()
            abreast.optim.clip_grad_norm_(each_model.parameters(), 0.5)
            optimizer.step()
    assert_same(state(model), state(twin))
    if shard:
        probe(model.subset([2, 0])(x)).backward()
        with pytest.raises(RuntimeError, match="only some members have a gradient"):
            kind(model.parameters(), rates).step()


def test_sharded_blocks_that_hold_an_ensemble_or_get_only_some_weights():
    def forward(self, x):
        votes = self.blocks[0](x) + self.blocks[1](x) + self.blocks[1].heads.subset([1, 0])(x).sum(0)
        weights = {"0.bias": self.blocks[2][0].bias + x}
        return votes, abreast.call_each(self.blocks[2], weights, each(x)), self.blocks[2](x)

    heads = Ensemble(nn.Linear(4, 4) for _ in range(N))
    holder = Model(lambda self, x: self.heads.subset([2, 0])(x).sum(0), heads=heads)
    blocks = nn.ModuleList([Ensemble(nn.Linear(4, 4) for _ in range(N)), holder, mlp(4, 4, 2)])
    with warnings.catch_warnings():  # FSDP fills caches in the block at first, which makes that call a loop.
        warnings.simplefilter("ignore", abreast.SlowPathWarning)
        check_model(Model(forward, blocks=blocks), [rows(4)], "whole", True, slow=None)


def test_members_and_ranks_draw_apart():
    member = with_layers(lambda self, x: (F.dropout(x), self.a(torch.randn(len(x), 4, device=x.device))))()
    results = DataParallel(Ensemble(copy.deepcopy(member) for _ in range(N)))(torch.ones(8, 64))
    assert [len(y.flatten(0, 1).unique(dim=0)) for y in results] == [N * 8] * 2
    assert_same(*on_every_rank([y.detach() for y in results]))


@WAYS
def test_an_ensemble_as_a_layer(batch, shard):
    check_model(Committee(), [rows(3, 6, 6)], batch, shard)


@WAYS
@pytest.mark.parametrize("name", TARGETS)
def test_call_each_on_split_weights(name, batch, shard):
    target, inputs, slow = TARGETS[name]
    slow = ["over_rows"] if name == "cnn" else slow  # BatchNorm's statistics for each task go to every rank.
    dims = {"x": None} if name == "shared input" else None
    check_model(Hypernetwork(target()), [rows(4), inputs()], batch, shard, dims, slow=slow)


def test_call_each_on_a_rank_with_no_weights():
    check_model(
        Hypernetwork(TARGETS["cnn"][0]()), [rows(4), rows(2, 3, 6, 6)], "local", False, counts=(0, B), slow=None
    )


@WAYS
@pytest.mark.parametrize(
    ("name", "input", "weight"), [("linear", (5,), (3, 5)), ("conv_transpose1d", (2, 4), (2, 3, 2))]
)
def test_functional_on_split_weights(name, input, weight, batch, shard):
    def forward(self, tasks, x):
        return getattr(abreast.functional, name)(x, self.make(tasks).view(-1, *weight))

    check_model(Model(forward, make=nn.Linear(4, torch.Size(weight).numel())), [rows(4), rows(*input)], batch, shard)
