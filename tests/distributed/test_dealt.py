"""`devices=` under torchrun: each rank has a block of the members, and all get the loop's answer."""

import pickle
import tempfile
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import Ensemble

from helpers import dealt, dealt_habits
from helpers.members import loop, mlp, nets
from helpers.populations import Population, stock
from helpers.twins import assert_same

pytestmark = pytest.mark.ranks(3)
CPU = ["cpu"]
WEIGHT, LEAF = nn.Parameter(torch.ones(())), torch.ones((), requires_grad=True)


@pytest.mark.parametrize("name", [case.__name__ for case in dealt.CASES])
def test_the_loops_answer(name):
    getattr(dealt, name)(CPU)


def test_no_tensor_of_a_recomputation_is_taken_for_an_argument_that_has_gone():
    def region(x):
        return sum([x.new_full((4,), index) for index in range(500)]) * x

    members = dealt.models(lambda self, x: checkpoint(region, self.layer(x), use_reentrant=False).sin(), count=3)
    ensemble, x = Ensemble(members, devices=CPU), torch.randn(2, 4, requires_grad=True)
    found, expected = ensemble(argument := x.clone()), loop(members, x)
    reference = weakref.ref(argument)
    del argument
    assert reference() is not None  # Its id stands for it until then.
    assert_same(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)), 1e-6)


@pytest.mark.parametrize("name", [case.__name__ for case in dealt_habits.CASES])
def test_habits(name):
    getattr(dealt_habits, name)(CPU)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("AdamW", "PerMember") else pytest.mark.sweep) for x in dealt.OPTIMIZERS]
)
def test_members_come_and_go(name):
    dealt.members_come_and_go(CPU, name)


def test_a_rank_holds_its_own_members_and_sends_only_their_results():
    ensemble = Ensemble((nn.Linear(100, 100) for _ in range(7)), devices=CPU)
    optimizer = abreast.optim.Adam(ensemble.parameters())
    names = ("all_reduce", "broadcast", "all_to_all_single")
    with mock.patch.multiple(dist, **dict.fromkeys(names, mock.DEFAULT)) as collectives:
        ensemble(torch.ones(100)).sum().backward()
        optimizer.step()
    assert not any(collective.called for collective in collectives.values())
    held = [
        x.pieces[0].untyped_storage().nbytes() for x in (ensemble.weight, optimizer.state[ensemble.weight]["exp_avg"])
    ]
    assert held == [[3, 2, 2][dist.get_rank()] * 100 * 100 * 8] * 2


@pytest.mark.parametrize("name", ["AdamW", "PerMember"])
def test_a_run_resumes_from_a_distributed_checkpoint(name):
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        dealt.save_with_dcp(CPU, name, folder[0])
        dealt.resume_with_dcp(CPU, name, folder[0])
        with mock.patch("abreast._distributed.members.launched", bool):  # As one process, with other blocks.
            dealt.resume_with_dcp(CPU * 2, name, folder[0])
        dist.barrier()


def test_torchs_own_optimizer_resumes_by_get_state_dict():
    run = Population(stock("Adam", lr=0.01), devices=CPU)
    run.step(times=2)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        dcp.save(dict(enumerate(get_state_dict(run.model, run.optimizer))), checkpoint_id=folder[0])
        run.model = Ensemble([mlp(4, 3, 2) for _ in range(4)], devices=CPU)
        run.optimizer = run.make(run.model)
        dcp.load(
            state := dict(zip("01", get_state_dict(run.model, run.optimizer), strict=True)), checkpoint_id=folder[0]
        )
        set_state_dict(run.model, run.optimizer, model_state_dict=state["0"], optim_state_dict=state["1"])
        run.step()
        dist.barrier()


def test_a_compiled_step_runs_eagerly_and_says_why():
    run = Population(devices=CPU)
    step = abreast.compile(run.model, backend="eager")
    with pytest.warns(abreast.SlowPathWarning, match="whose members are on several ranks"):
        results = [step(x := torch.randn(2, 4)) for _ in range(3)]
    assert_same(results[-1], loop(run.members, x))


def test_ranks_that_disagree_all_raise():
    ensemble, rank = Population(devices=CPU).model, dist.get_rank()
    with pytest.raises(ValueError, match=r"Rank 0 calls forward with .* but rank 1 with .* seed all ranks alike"):
        ensemble(torch.full((2, 4), float(rank)))
    with pytest.raises(ValueError, match="Rank 0 selects members with"):
        ensemble.select_members([rank])
    with pytest.raises(RuntimeError, match="Rank 0 copies a member, but rank 1 calls forward"):
        ensemble(torch.ones(2, 4)) if rank else ensemble.member(0)
    with pytest.raises(ValueError, match="builds an Ensemble"):
        Ensemble([nn.Dropout(rank / 10)] * 3, devices=CPU)


def test_an_error_of_one_ranks_members_reaches_all():
    ensemble = Ensemble(dealt.models(lambda self, x, limit: x / (1 / limit)), devices=CPU, fuse=False)
    with pytest.raises((RuntimeError, ZeroDivisionError), match="division by zero"):
        ensemble(torch.ones(2), abreast.each([1] * 6 + [0]))
    assert ensemble(torch.ones(2), 1).shape == (7, 2)


def test_what_could_differ_between_ranks_is_refused():
    x = torch.randn(6, 4)
    with pytest.raises(RuntimeError, match=r"a parameter of shape \[\] that is not the ensemble's"):
        Ensemble(dealt.models(lambda self, x: self.layer(x) * WEIGHT), devices=CPU)(x)
    with pytest.warns(UserWarning, match=r"a tensor of shape \[\] that is not the ensemble's"):
        Ensemble(dealt.models(lambda self, x: self.layer(x) * LEAF), devices=CPU)(x)
    ensemble = Ensemble(nets(3), devices=CPU).eval()
    with pytest.warns(UserWarning, match="sees only the writes of its own members"):
        Ensemble(dealt.models(lambda self, x: x.data.zero_(), 3), devices=CPU)(abreast.each(ensemble.head.bias))
    with pytest.raises(RuntimeError, match="cannot transform a call of an Ensemble"):
        torch.func.vmap(ensemble)(x[None])
    with pytest.raises(RuntimeError, match="members of only some ranks"):
        torch.autograd.grad(ensemble.subset([0])(x).square().sum(), ensemble.head.bias, create_graph=True)
    members = nets(3)
    for member in members:
        member.encoder = members[0].encoder
    with pytest.raises(RuntimeError, match="its BatchNorm1d is in training mode"):
        Ensemble(members, shared=["encoder"], devices=CPU)(x)
    with pytest.raises(TypeError, match="Member 0's '0' is a SyncBatchNorm"):
        Ensemble([nn.Sequential(nn.SyncBatchNorm(2))], devices=CPU)
    with pytest.raises(RuntimeError, match=r"torch.distributed.checkpoint"):
        pickle.dumps(Ensemble(nets(3), devices=CPU).state_dict())
