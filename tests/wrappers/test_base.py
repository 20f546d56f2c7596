"""A wrapper looks like the model that it wraps. DataParallel stands for them all."""

import copy
import io
import pickle
import types

import pytest
import torch
from torch import nn

import abreast

import simdevices
from helpers.twins import assert_same, assert_spread, sim


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4)])
        self.scale, self.label = nn.Parameter(torch.ones(4)), "mine"
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, x):
        return self.layers[1](self.layers[0](x)) * self.scale

    def train(self, mode=True):
        super().train(mode)
        self.layers[1].eval()
        return self

    def relabelled(self, label):
        self.label = label
        return self

    def get_extra_state(self):
        return torch.tensor(len(self.label))

    def set_extra_state(self, state):
        self.label = "x" * int(state)


@pytest.fixture(params=[False, True], ids=["whole", "sharded"])
def model(request):
    return abreast.DataParallel(Model(), sim(4), shard=request.param)


def assert_runs_spread(call):
    with simdevices.record() as trace:
        result = call(torch.randn(8, 4))
    assert_spread(trace, sim(4))
    return result


def test_names_and_parameters_are_the_models_own():
    module = Model()
    names, parameters = [name for name, _ in module.named_modules()], dict(module.named_parameters())
    model = abreast.DataParallel(module, sim(4), shard=True)
    assert model.module is module
    assert [name for name, _ in model.named_modules()] == names
    assert list(model.state_dict()) == list(Model().state_dict())
    assert all(parameters.pop(name) is parameter for name, parameter in model.named_parameters()) and not parameters


def test_attributes_read_and_write_through(model):
    assert model.label == "mine" and "label" in dir(model)
    model.label, model.fresh = "changed", 3
    assert (model.module.label, model.module.fresh) == ("changed", 3)
    del model.fresh
    assert not hasattr(model, "fresh") and not hasattr(model.module, "fresh")
    assert model.relabelled("again") is model and model.label == "again"
    assert model.train() is model and model.training and not model.layers[1].training


def test_children_run_in_parallel_and_pass_for_themselves(model):
    first = model.layers[0]
    assert (
        isinstance(first, nn.Linear)
        and first == model.module.layers[0]
        and first.weight is model.module.layers[0].weight
    )
    assert len(model.layers) == 2 and first in model.layers and type(copy.deepcopy(first)) is nn.Linear
    for call in (first, first.forward, next(iter(model.layers)), model.get_submodule("layers.0"), model.forward):
        assert_runs_spread(call)


def test_a_new_child_is_moved_to_the_devices(model):
    model.layers[0] = nn.Linear(4, 4)
    model.scale = nn.Parameter(torch.ones(4))
    assert {p.device.type for p in model.parameters()} == {"sim"}
    assert_runs_spread(model)


def test_a_name_that_the_wrapper_hides_warns():
    module = Model()
    module.module = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="has its own module, which hides that of Model") as caught:
        model = abreast.DataParallel(module, sim(2))
    assert caught[0].filename == __file__ and model.module is module


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoints_of_the_plain_model_and_of_nn_data_parallel_load(model, prefix, inside):
    source = Model().relabelled("xx")
    state = source.state_dict(prefix="0." * inside + prefix)
    keys, places = list(state), [p.device for p in model.parameters()]
    (nn.Sequential(model) if inside else model).load_state_dict(state)
    assert_same(model.state_dict(), source.state_dict())
    assert list(state) == keys and [p.device for p in model.parameters()] == places


def test_a_checkpoint_loads_into_the_plain_model(model):
    file, plain = io.BytesIO(), Model()
    torch.save(model.state_dict(), file)
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(plain.state_dict(), model.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_still_spread(model, duplicate):
    other = duplicate(model)
    assert_runs_spread(other).sum().backward()
    assert all(p.grad is None for p in model.parameters()) and all(p.grad is not None for p in other.parameters())
    assert other.scale is other.module.scale


def test_a_habitual_move_leaves_it_spread(model):
    places = [p.device for p in model.parameters()]
    for move in (lambda: model.to("sim"), lambda: model.to("sim:2"), lambda: nn.Sequential(model).sim()):
        move()
        assert [p.device for p in model.parameters()] == places
    assert model.to("sim:1", torch.float64).scale.dtype == torch.float64
    assert_runs_spread(lambda x: model(x.double()))


def test_moving_to_the_cpu_and_back(model):
    places, x = [p.device for p in model.parameters()], torch.randn(8, 4)
    expected = model(x)
    assert {p.device.type for p in model.cpu().parameters()} == {"cpu"} == {model(x).device.type}
    assert_same(model(x), expected, 1e-5)
    assert [p.device for p in model.to("sim").parameters()] == places
    assert_runs_spread(model)


def test_it_replaces_nn_data_parallel_by_name():
    class Loss(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    twin, x = Loss(4, 4), torch.randn(7, 4)
    model = abreast.DataParallel(module=copy.deepcopy(twin), device_ids=[1, 2], output_device=2, dim=0)
    loss = model(x).mean()
    assert loss.device == torch.device("sim:2") and model.module.weight.device == torch.device("sim:1")
    assert_same(loss, twin(x), 1e-6)


def test_the_default_is_every_device():
    assert list(map(str, abreast.DataParallel(Model()).device_ids)) == sim(8)


def test_the_profiler_shows_the_wrappers_work(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        model(torch.randn(8, 4))
    assert "abreast.DataParallel" in {event.name for event in profile.events()}


def test_a_method_that_was_read_stays_itself_when_it_is_replaced():
    model = abreast.DataParallel(nn.Sequential(nn.Linear(2, 2)), ["cpu", "cpu"])
    model.scaled = types.MethodType(lambda self, x: 2 * x, model.module)
    old = model.scaled
    model.scaled = types.MethodType(lambda self, x: old(x) + 1, model.module)
    assert model.scaled(torch.ones(3)).tolist() == [3, 3, 3] and old(torch.ones(3)).tolist() == [2, 2, 2]
