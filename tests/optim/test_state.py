"""State that does not fit is refused, when it is loaded and before each step, and parameters must be stacks."""

import copy
import pickle

import pytest
import torch
from torch import nn

from abreast import Ensemble, optim, plan
from abreast._explain import report

from helpers.twins import assert_same

RATES = [0.1, 0.2, 0.3]
KINDS = {
    "torch's kernel": lambda parameters, count: optim.Adam(parameters),
    "our kernel": lambda parameters, count: optim.AdamW(parameters, [0.1 * (i + 1) for i in range(count)]),
    "sgd": lambda parameters, count: optim.SGD(parameters, 0.1, momentum=0.9),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _not_yet_warned(monkeypatch):
    monkeypatch.setattr(report, "_warned", set())


def stepped(make, count=3, width=4):
    ensemble = Ensemble(nn.Linear(2, width) for _ in range(count))
    optimizer = KINDS.get(make, make)(ensemble.parameters(), count)
    for parameter in ensemble.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return ensemble, optimizer


def moment(state):
    return "momentum_buffer" if "momentum_buffer" in state else "exp_avg_sq"


def assert_is_refused(optimizer, checkpoint, message):
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_same(optimizer.state_dict()["state"], before["state"], 0)
    optimizer.step()


@each_kind
@pytest.mark.parametrize("other", [{"count": 1}, {"count": 6}, {"width": 1}, {"width": 9}], ids=str)
def test_a_checkpoint_of_another_size(kind, other):
    message = r"has shape.*\[3, 4, 2\]"
    if kind == "our kernel" and "count" in other:
        message = f"groups is {other['count']}, but this optimizer's is 3.*same number of members"
    assert_is_refused(stepped(kind)[1], stepped(kind, **other)[1].state_dict(), message)


EDITS = {
    r"'step' has shape \[2\]": lambda groups, state: state.update(step=torch.ones(2)),
    r"'step' has shape \[3, 1\]": lambda groups, state: state.update(step=torch.ones(3, 1)),
    r"has shape \[4, 3\]": lambda groups, state: state.update({moment(state): torch.ones(4, 3)}),
    r"has shape \[4\]": lambda groups, state: state.update({moment(state): torch.ones(4)}),
    "must be a tensor": lambda groups, state: state.update({moment(state): 0.0}),
    r"members \[3\] are frozen": lambda groups, state: groups[0].update(frozen=[3]),
    r"members \[-1\] are frozen": lambda groups, state: groups[0].update(frozen=[-1]),
    "groups are for 1 members": lambda groups, state: groups[0].update(members=1),
}


@each_kind
@pytest.mark.parametrize("message", EDITS)
def test_edited_state_is_refused_wherever_it_comes_in(kind, message):
    ensemble, optimizer = stepped(kind)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    EDITS[message](checkpoint["param_groups"], checkpoint["state"][1])
    assert_is_refused(optimizer, checkpoint, f"cannot be loaded.*{message}.*new optimizer")

    EDITS[message](optimizer.param_groups, optimizer.state[ensemble.bias])
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickle.dumps(optimizer))
    assert_does_not_step(ensemble, optimizer, message)


def assert_does_not_step(ensemble, optimizer, message):
    """The fault is the bias's, so the weight, which comes first, shows whether anything was done."""
    before = copy.deepcopy([ensemble.weight.detach(), optimizer.state[ensemble.weight]])
    with pytest.raises(RuntimeError, match=f"cannot step.*{message}.*new optimizer"):
        optimizer.step()
    assert_same([ensemble.weight.detach(), optimizer.state[ensemble.weight]], before, 0)


CHANGES = {
    r"shape \[3, 400\]": lambda bias, state: setattr(bias, "data", torch.ones(3, 400)),
    "a gradient has shape": lambda bias, state: setattr(bias.grad, "data", torch.ones(3, 1)),
    "is on meta": lambda bias, state: state.update({moment(state): torch.ones(3, 4, device="meta")}),
    "must be dense": lambda bias, state: state.update({moment(state): torch.ones(3, 4).to_sparse()}),
    "memory of 'data'": lambda bias, state: bias.untyped_storage().resize_(0),
    "memory of 'grad'": lambda bias, state: bias.grad.untyped_storage().resize_(44),
    "memory of 'step'": lambda bias, state: state["step"].untyped_storage().resize_(0),
    "freed or shrunk": lambda bias, state: state[moment(state)].untyped_storage().resize_(44),
}


@each_kind
@pytest.mark.parametrize("message", CHANGES)
def test_tensors_that_change_between_steps(kind, message):
    ensemble, optimizer = stepped(kind)
    CHANGES[message](ensemble.bias, optimizer.state[ensemble.bias])
    assert_does_not_step(ensemble, optimizer, message)


def test_rates_for_another_number_of_members_and_moments_of_another_dtype():
    ensemble, optimizer = stepped("our kernel")
    optimizer.state[ensemble.bias]["exp_avg"] = torch.ones(3, 4, dtype=torch.float16)
    assert_does_not_step(ensemble, optimizer, "'exp_avg' is torch.float16")
    ensemble.bias.data = ensemble.bias.grad.data = torch.ones(6, 4)
    del optimizer.state[ensemble.bias]
    assert_does_not_step(ensemble, optimizer, r"groups are for 3 members.*\[6, 4\]")


@pytest.mark.parametrize(("name", "message"), [("SGD", "no 'eps'"), ("Adamax", "no 'exp_avg_sq'")])
def test_the_state_of_another_algorithm(name, message):
    other = stepped(lambda parameters, count: getattr(torch.optim, name)(parameters))[1]
    assert_is_refused(stepped("torch's kernel")[1], other.state_dict(), message)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("step", [torch.Tensor.double, int])
@pytest.mark.parametrize(("name", "settings"), [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9}), ("SGD", {})])
def test_training_goes_on_from_a_stock_optimizers_state(name, settings, step, dtype):
    theirs = nn.Parameter(torch.randn(3, 4, dtype=dtype))
    theirs.grad = torch.randn_like(theirs)
    (stock := getattr(torch.optim, name)([theirs], 0.1, **settings)).step()
    checkpoint, ours = copy.deepcopy((stock.state_dict(), theirs))
    del checkpoint["param_groups"][0]["maximize"]  # As an old torch saved it.
    for state in checkpoint["state"].values():
        state.update({key: step(value) for key, value in state.items() if key == "step"})
    for _ in range(2):
        (optimizer := getattr(optim, name)([ours])).load_state_dict(checkpoint)
        ours.grad = theirs.grad = torch.randn_like(theirs)
        optimizer.step()
        stock.step()
        checkpoint = optimizer.state_dict()
    torch.testing.assert_close(ours, theirs)


def test_a_dry_run_of_the_optimizer_leaves_nothing_behind():
    def make(parameters, count=3):
        return optim.Adam([{"params": parameters, "stacked": True}], [0.7, 0.07, 0.007])

    plan(Ensemble(nn.Linear(2, 4) for _ in range(3)), (torch.ones(1, 2),), devices=["cpu", "cpu"], optimizer=make)
    ensemble, optimizer = stepped(make)
    before = ensemble.bias.detach().clone()
    optimizer.step()
    assert_same((before - ensemble.bias).abs()[:, 0], torch.tensor([0.7, 0.07, 0.007]), 1e-5)


def scaled_step(groups):
    optimizer, scaler = optim.SGD(groups), torch.amp.GradScaler("cpu")
    scaler.scale(sum(parameter.sum() for parameter in groups[0]["params"])).backward()
    scaler.step(optimizer)


def add_after_freezing(groups):
    (optimizer := optim.SGD([torch.ones(3, requires_grad=True)])).freeze([0])
    optimizer.add_param_group(groups[0])


USES = {
    "rates": lambda groups: optim.Adam(groups, RATES),
    "freeze": lambda groups: optim.SGD(groups).freeze([0]),
    "later group": add_after_freezing,
    "scaler": scaled_step,
    "clip": lambda groups: optim.clip_grad_norm_(groups[0]["params"], 1.0, stacked=groups[0].get("stacked", False)),
}


@pytest.mark.parametrize("use", USES)
def test_a_plain_parameter_whose_first_axis_happens_to_count_the_members(use):
    ensemble = Ensemble(nn.Linear(2, 4) for _ in range(3))
    head, bare = nn.Linear(5, 3), torch.ones(3, 7, requires_grad=True)
    for parameters in ([*head.parameters()], [*ensemble.parameters(), bare]):
        USES[use]([{"params": parameters, "stacked": True}])
        with pytest.warns(UserWarning, match=r"shape \[3, [57]\] as 3 members.*not an Ensemble's.*stacked") as caught:
            USES[use]([{"params": parameters}])
        assert [warning.filename for warning in caught] == [__file__]
    for parameters in ([*ensemble.parameters()], [bare]):
        USES[use]([{"params": parameters}])


def test_a_tensor_attribute_of_the_members_is_a_stack_too():
    members = [nn.Linear(2, 4) for _ in range(3)]
    for index, member in enumerate(members):
        member.gain = torch.full((2,), float(index), requires_grad=True)
    ensemble = Ensemble(members)
    optimizer = optim.SGD([*ensemble.parameters(), ensemble.gain], RATES)
    ensemble.gain.sum().backward()
    optimizer.step()
    assert_same(ensemble.gain[:, 0], torch.arange(3) - torch.tensor(RATES), 1e-6)
