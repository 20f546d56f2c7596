"""Whatever changes between two steps takes effect."""

import array
import contextvars
import copy
import ctypes
import functools
import gc
import sys
import weakref
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import optim
from abreast._compile import function

from helpers.members import mlp
from helpers.steps import (
    WARM_UP,
    Twins,
    batch,
    cnn,
    counting_replays,
    each_once,
    ensemble,
    plain_step,
    slow_path_warnings,
    tiny,
)
from helpers.twins import assert_same

pytestmark = pytest.mark.usefixtures("float64")
SCALE, DATA = 1.0, None


def set_in_groups(**values):
    return lambda run: run.optimizer.param_groups[-1].update(values)


ADAMS = [lambda p: optim.AdamW(p, [0.1, 0.2, 0.3], weight_decay=0), lambda p: torch.optim.Adam(p, 0.1)]
SGDS = [lambda p: optim.SGD(p, [0.1, 0.2, 0.3], 0.9), lambda p: torch.optim.SGD(p, 0.1, 0.9)]
HAND_EDITS = [(kind, edit) for kind in ADAMS for edit in ({"lr": 0}, {"betas": (0.5, 0.6)}, {"eps": 0.1})]
HAND_EDITS += [(kind, {"weight_decay": 0.3}) for kind in ADAMS + SGDS]
HAND_EDITS += [(kind, {"momentum": 0.5, "dampening": 0.2, "lr": np.float64(0.05)}) for kind in SGDS]


@pytest.mark.parametrize(("optimizer", "values"), HAND_EDITS)
def test_a_hyperparameter_needs_no_new_recording(optimizer, values):
    twins = Twins(model=tiny(), optimizer=optimizer)
    assert twins.train(steps=4)
    twins.edit(set_in_groups(**values))
    assert twins.step(*batch())


@pytest.mark.parametrize("optimizer", ADAMS + SGDS)
def test_a_scheduler_needs_no_new_recording(optimizer):
    twins, replayed = Twins(model=tiny(), optimizer=optimizer), []
    twins.edit(lambda run: setattr(run, "scheduler", torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, 20)))
    for _ in range(WARM_UP + 3):
        replayed.append(twins.step(*batch()))
        twins.edit(lambda run: run.scheduler.step())
    assert all(replayed[WARM_UP - 1 :])


def test_momentum_that_is_turned_on():
    twins = Twins(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    assert twins.train()
    twins.edit(set_in_groups(momentum=0.9))
    assert twins.train()


def test_a_rate_that_becomes_a_tensor_and_a_number_again():
    twins = Twins(model=mlp(4, 2), optimizer=lambda parameters: torch.optim.Adam(parameters, torch.tensor(0.1)))
    for rate in (0.01, torch.tensor(0.2), 0.3):
        assert twins.train(steps=4)
        twins.edit(set_in_groups(lr=rate))
    assert twins.train()


class Scaled(nn.Module):
    gain = 1

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 2, bias=False), nn.BatchNorm1d(2, affine=False), nn.PReLU(), nn.ReLU())
        self.shift, self.sizes, self.act = 0, [1.0], torch.tanh
        self.config, self.table = SimpleNamespace(inner={"power": 1}), np.ones(2)
        self.register_buffer("offset", torch.zeros(2))

    @property
    def total(self):
        return sum(self.sizes)

    def forward(self, x):
        y = self.act(self.net(x)) * self.gain * self.total + self.shift + self.offset + getattr(self, "extra", 0)
        return y * self.config.inner["power"] * float(self.table[1])


def inside(run):
    return getattr(run.model, "_wrapped", run.model)


def reload(run):
    state = copy.deepcopy(run.optimizer.state_dict())
    for each in state["state"].values():
        each["momentum_buffer"].zero_()
    run.optimizer.load_state_dict(state)


def replace_data(run):
    weight = run.model.get_parameter("net.0.weight")
    weight.data = weight.data * 2


def hook_a_weight(run):
    run.model.get_parameter("net.2.weight").register_hook(lambda grad: grad * 3)


EDITS = {
    "eval": lambda run: run.model.eval(),
    "requires_grad": lambda run: run.model.get_parameter("net.0.weight").requires_grad_(False),
    "number": lambda run: setattr(run.model, "shift", 0.5),
    "new attribute": lambda run: setattr(run.model, "extra", 2),
    "hidden class attribute": lambda run: setattr(run.model, "gain", 3),
    "list": lambda run: inside(run).sizes.append(2.0),
    "item": lambda run: inside(run).sizes.__setitem__(0, 4.0),
    "function": lambda run: setattr(run.model, "act", torch.sin),
    "object": lambda run: inside(run).config.inner.update(power=2),
    "array": lambda run: inside(run).table.fill(2),
    "buffer": lambda run: setattr(run.model, "offset", run.model.offset + 1),
    "layer's attribute": lambda run: setattr(run.model.net[1], "momentum", 0.5),
    "child": lambda run: inside(run).net.__setitem__(3, nn.Tanh()),
    "hook": lambda run: inside(run).net[3].register_forward_hook(lambda module, args, y: y * 2),
    "weight's hook": hook_a_weight,
    "data": replace_data,
    "loaded weights": lambda run: run.model.load_state_dict({k: x * 2 for k, x in run.model.state_dict().items()}),
    "loaded optimizer": reload,
    "cleared optimizer": lambda run: run.optimizer.state.clear(),
    "new optimizer": lambda run: setattr(run, "optimizer", torch.optim.SGD(run.model.parameters(), 0.1)),
    "flag": set_in_groups(maximize=True),
    "gradients dropped": lambda run: run.model.zero_grad(),
}


@pytest.mark.parametrize(("name", "wrapper"), each_once(EDITS, ["plain", "Ensemble"]))
def test_an_edit_takes_effect_and_is_replayed_in_turn(name, wrapper):
    model = Scaled() if wrapper == "plain" else ensemble(Scaled)
    twins = Twins(model=model, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9))
    assert twins.train(steps=4)
    twins.edit(EDITS[name])
    assert twins.train(steps=5)


def test_frozen_members():
    twins = Twins(model=tiny())
    assert twins.train()
    twins.edit(lambda run: run.optimizer.freeze([1]))
    assert twins.train()


def test_members_that_are_chosen_anew_and_stepped_outside():
    def make_step(run):
        return lambda x, chosen: run.model.subset(chosen)(x).square().sum().backward()

    twins, replayed = Twins(make_step), []
    for chosen in [[0, 1], [2]] * WARM_UP:
        twins.edit(lambda run: run.optimizer.zero_grad())
        replayed.append(twins.step(batch()[0], chosen))
        twins.edit(lambda run: run.optimizer.step())
    assert all(replayed[-2:])


def test_shapes_modes_and_autocast_each_keep_their_recording():
    twins = Twins(model=ensemble(cnn).float(), optimizer=lambda p: optim.SGD(p, 0.01), tolerance=1e-6)
    for _ in range(WARM_UP):
        replayed = []
        for rows, training, autocast in [(5, True, False), (3, True, False), (5, False, False), (5, True, True)]:
            twins.edit(lambda run, training=training: run.model.train(training))
            with torch.autocast("cpu", enabled=autocast):
                replayed.append(twins.step(*(x.float() for x in batch(rows))))
    assert all(replayed)


def assert_follows(function, *edits, arguments=lambda: [torch.randn(3)]):
    """The compiled function equals the plain one before and after each edit, and is replayed each time."""
    compiled = abreast.compile(function, backend="eager")
    for edit in (lambda: None, *edits):
        edit()
        for _ in range(WARM_UP):
            given = arguments()
            with counting_replays() as replays:
                assert_same(compiled(*given), function(*given))
        assert replays() == 1


def scale_by_global(x):
    return x * SCALE


def test_globals_and_the_functions_that_they_name(monkeypatch):
    here = sys.modules[__name__]
    assert_follows(
        lambda x: F.relu(scale_by_global(x)),
        lambda: monkeypatch.setattr(here, "SCALE", 2.0),
        lambda: monkeypatch.setattr(here, "SCALE", -0.5),
        lambda: monkeypatch.setattr(here, "scale_by_global", torch.cos),
        lambda: monkeypatch.setattr(F, "relu", torch.exp),
    )


def test_closures_classes_and_names_that_are_computed(monkeypatch):
    class Settings:
        __slots__ = ("slot",)
        shared = 1

    number, settings, named = 1, Settings(), SimpleNamespace(layer0=1, layer1=2)
    settings.slot, variable = 1, contextvars.ContextVar("scale")
    cached = functools.cache(lambda: {"scale": 1})

    def function(x):
        layers = sum(getattr(named, f"layer{i}") for i in range(2))
        return (x > 0) * number * settings.slot * settings.shared * layers * variable.get(1) * cached()["scale"]

    def set_number(value):
        nonlocal number
        number = value

    assert_follows(
        function,
        lambda: set_number(1.0),  # It changes the dtype.
        lambda: setattr(settings, "slot", 2),
        lambda: setattr(Settings, "shared", 3),
        lambda: setattr(named, "layer1", 5),
        lambda: variable.set(7),
        lambda: cached().update(scale=11),
    )


def test_an_import_in_the_function_and_state_that_is_kept_in_c(monkeypatch):
    monkeypatch.setitem(sys.modules, "options", options := ModuleType("options"))
    options.scale, shared, numbers, view = (
        1,
        ctypes.c_double(1),
        array.array("d", [1]),
        MappingProxyType(table := {0: 1}),
    )

    def function(x):
        from options import scale

        return x * scale * shared.value * numbers[0] * view[0]

    assert_follows(
        function,
        lambda: setattr(options, "scale", 2),
        lambda: setattr(shared, "value", 3),
        lambda: numbers.__setitem__(0, 5),
        lambda: table.update({0: 7}),
    )


def test_a_numpy_number_is_a_value_and_a_default_device_is_a_setting():
    compiled = abreast.compile(lambda x, scale: x * scale + torch.ones(2), backend="eager")
    with counting_replays() as replays:
        for scale in [2] * WARM_UP + [3]:
            with torch.device("cpu"):
                assert_same(compiled(torch.ones(2), np.float32(scale)), torch.full((2,), scale + 1.0))
    assert replays() >= 2


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it of any argument.
def test_a_step_may_call_what_torch_has_compiled():
    def make_step(run):
        run.model.compile(backend="eager")
        return plain_step(run)

    twins = Twins(make_step, mlp(4, 2), lambda parameters: torch.optim.SGD(parameters, 0.1))
    assert twins.train()


def test_a_default_value_and_an_attribute_of_an_argument():
    def function(x, scale=1):
        return x * scale * x.unit

    def arguments():
        (x := torch.randn(3)).unit = units[-1]
        return [x]

    units = [1]
    assert_follows(
        function, lambda: setattr(function, "__defaults__", (2,)), lambda: units.append(3), arguments=arguments
    )


def test_super_reads_the_object():
    class Base:
        def apply(self, x):
            return x * self.scale

    class Derived(Base):
        @abreast.compile(backend="eager")
        def apply(self, x):
            return super().apply(x)

    scaler = Derived()
    with counting_replays() as replays:
        for scaler.scale in [2.0] * WARM_UP + [3.0]:
            assert_same(scaler.apply(torch.ones(2)), torch.full((2,), scaler.scale))
    assert replays()


def test_the_environment(monkeypatch):
    import os

    assert_follows(lambda x: x * int(os.environ.get("FACTOR", "1")), lambda: monkeypatch.setenv("FACTOR", "2"))


def test_a_global_batch_may_be_another_at_each_step(monkeypatch):
    compiled = abreast.compile(lambda: DATA.sum(), backend="eager")
    with counting_replays() as replays:
        for data in [*torch.randn(WARM_UP + 1, 3), torch.randn(4)]:
            monkeypatch.setattr(sys.modules[__name__], "DATA", data)
            assert_same(compiled(), data.sum())
    assert replays() == WARM_UP - 2


def test_arguments_that_come_to_share_memory():
    state = torch.zeros(3)

    def function(x, y):
        state.add_(1)
        return x.add_(y) + y

    compiled = abreast.compile(function, backend="eager")
    for _ in range(WARM_UP):
        compiled(torch.ones(3), torch.ones(3))
    x = torch.ones(3)
    assert_same(compiled(x, x), torch.full((3,), 4.0))
    assert_same(compiled(x, x[:]), torch.full((3,), 8.0))
    assert_same(compiled(torch.ones(3), state), 2 * state + 1)


def test_an_argument_that_is_also_a_global_is_not_taken_for_it():
    first = torch.randn(3)
    compiled = abreast.compile(lambda x: x - first, backend="eager")
    for _ in range(WARM_UP):
        compiled(first)
    assert_same(compiled(torch.zeros(3)), -first)


def test_a_number_that_changes_at_every_step_is_not_recorded_for_ever():
    compiled = abreast.compile(lambda x, beta: x * beta, backend="eager")
    with slow_path_warnings() as caught, pytest.MonkeyPatch.context() as patch:
        observed, observe = [], function.CompiledFunction._observe
        patch.setattr(function.CompiledFunction, "_observe", lambda *args: observed.append(0) or observe(*args))
        for step in range(300):
            assert_same(compiled(torch.ones(2), step / 7), torch.full((2,), step / 7))
    assert len(observed) < 50 and len(compiled._cases) <= function.MOST_CASES
    assert len(caught) == 1 and "different at every call. Pass a tensor" in str(caught[0].message)


def test_nor_is_one_that_changes_at_every_few_steps(monkeypatch):
    monkeypatch.setattr(function, "MOST_CASES", 2)
    compiled = abreast.compile(lambda x, beta: x * beta, backend="eager")
    with slow_path_warnings() as caught, counting_replays() as replays:
        for step in range(100):
            assert_same(compiled(torch.ones(2), step // 5), torch.full((2,), step // 5.0))
    assert 8 <= replays() <= 12 and len(caught) == 1 and "'beta' keeps changing" in str(caught[0].message)


def test_one_autocast_object_serves_every_step():
    autocast = torch.autocast("cpu")

    def product(x):
        with autocast:
            return x.float() @ x.float().t()

    assert_follows(product, lambda: setattr(autocast, "fast_dtype", torch.half), arguments=lambda: [torch.randn(3, 3)])


def test_loaded_state_does_not_keep_the_old_alive():
    run = SimpleNamespace(model=mlp(4, 2))
    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1, 0.9)
    step = abreast.compile(plain_step(run), backend="eager")
    for _ in range(WARM_UP):
        step(*batch())
    old = weakref.ref(next(iter(run.optimizer.state.values()))["momentum_buffer"])
    reload(run)
    step(*batch())
    gc.collect()
    assert old() is None


def test_an_argument_that_the_function_tells_to_require_a_gradient():
    def attack(x):
        x.requires_grad_()
        x.sin().sum().backward()

    compiled = abreast.compile(attack, backend="eager")
    with counting_replays() as replays:
        for _ in range(WARM_UP):
            compiled(x := torch.randn(3))
            assert x.requires_grad and torch.equal(x.grad, x.cos())
    assert replays()


def test_a_hook_on_an_argument_runs():
    compiled = abreast.compile(lambda x: x.sum().backward(), backend="eager")
    for _ in range(WARM_UP):
        compiled(torch.ones(3, requires_grad=True))
    (x := torch.ones(3, requires_grad=True)).register_hook(lambda grad: 2 * grad)
    compiled(x)
    assert_same(x.grad, torch.full((3,), 2.0))


def test_a_leaf_beside_an_argument_with_a_graph():
    compiled = abreast.compile(lambda x, y: (x.detach() * y).sum().backward(), backend="eager")
    with counting_replays() as replays:
        for _ in range(WARM_UP):
            compiled(x := torch.randn(3, requires_grad=True) * 2, y := torch.ones(3, requires_grad=True))
            assert_same(y.grad, x)
    assert replays()


@pytest.mark.parametrize(
    "change", [lambda x: x.unsqueeze_(0), lambda x: setattr(x, "data", x + 1), torch.Tensor.detach_]
)
def test_an_argument_whose_header_is_changed(change):
    compiled = abreast.compile(lambda x: (change(x), x * 2)[1], backend="eager")
    with slow_path_warnings() as caught:
        for values in torch.randn(WARM_UP, 3):
            x, twin = (values.clone().requires_grad_() * 1 for _ in range(2))
            assert_same((compiled(x), x), (change(twin), twin * 2, twin)[1:])
    assert len(caught) == 1 and "Do that to a clone" in str(caught[0].message)


def test_an_array_whose_dtype_has_no_buffer_format_is_guarded():
    def make_step(run):
        run.dates = np.array(["2020-01-01"], "datetime64[D]")
        return lambda x, y: run.model(x) * len(run.dates)

    twins = Twins(make_step)
    with torch.no_grad():
        assert twins.train()
        twins.edit(lambda run: run.dates.resize(2, refcheck=False))
        assert not twins.step(*batch())
