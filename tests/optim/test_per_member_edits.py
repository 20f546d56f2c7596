"""`PerMember`: checked hyperparameters, the hooks of its state dict, and copies of members."""

import copy

import pytest
import torch

from helpers.members import mlp
from helpers.populations import Population, per_member

pytestmark = pytest.mark.usefixtures("float64")
adam = per_member(lambda member, i: torch.optim.Adam([p for p in member.parameters() if p.requires_grad], 0.01))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"eps": 0.5, "lr": -1}, "lr must be at least 0"),
        ({"lr": [0.1, 0.2]}, "One member has one lr"),
        ({"betas": (0.9, 1.5)}, "betas must be at least 0 and below 1"),
        ({"betas": 0.9}, "betas are 2 numbers"),
    ],
)
def test_bad_hyperparameters_change_nothing(values, message):
    optimizer = Population(adam).optimizer
    before = optimizer.get_hyperparameters(1)
    with pytest.raises(ValueError, match=message):
        optimizer.set_hyperparameters(1, **values)
    assert optimizer.get_hyperparameters(1) == before
    optimizer.set_hyperparameters(1, lr=torch.tensor(0.5), betas=[0.5, 0.6], amsgrad=True)
    assert optimizer.get_hyperparameters(1) == before | {"lr": 0.5, "betas": (0.5, 0.6), "amsgrad": True}


def test_the_hooks_of_the_state_dict_run():
    optimizer, log = Population(adam).optimizer, []
    optimizer.register_state_dict_pre_hook(lambda _: log.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"inner": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["inner"])
    optimizer.register_load_state_dict_post_hook(lambda _: log.append("loaded"))
    optimizer.load_state_dict(state := optimizer.state_dict())
    assert list(state) == ["inner"] and log == ["saving", "loaded"]


def test_copies_after_a_layer_was_frozen():
    run = Population(adam)
    run.step()
    for model in (run.model, *run.members):
        model.get_submodule("0").requires_grad_(False)
    run.model.select_members([0, 0, 2, 3], run.optimizer)
    run.members[1], run.optimizers[1] = copy.deepcopy((run.members[0], run.optimizers[0]))
    run.refill(2, mlp(4, 3, 2))
    run.members[2].get_submodule("0").requires_grad_(False)
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer))
    run.step()
    for model in (run.model, *run.members):
        model.requires_grad_(True)
    run.step()


def test_a_scheduler_of_a_members_own_optimizer_warns_when_that_is_copied():
    run = Population(adam)
    schedulers = [torch.optim.lr_scheduler.StepLR(x, 1) for x in (run.optimizer, run.optimizer.optimizers[1])]
    run.model.select_members([0, 0, 1], run.optimizer)
    with pytest.warns(UserWarning, match="has a StepLR, which the member's copies do not get"):
        run.model.select_members([2, 2], run.optimizer)
    assert len(schedulers[0].base_lrs) == 2
