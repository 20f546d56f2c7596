"""What may be passed to a DataParallel call, and what comes back."""

from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import abreast

from helpers.parallel import Layer, check
from helpers.twins import assert_same, sim

pytestmark = pytest.mark.usefixtures("float64")


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, batch_first=True, sort=True):
        super().__init__()
        self.sort = sort
        self.rnn, self.out = kind(3, 5, 2, batch_first=batch_first, bidirectional=True), nn.Linear(10, 2)

    def forward(self, x, lengths):
        first = self.rnn.batch_first
        packed, state = self.rnn(pack_padded_sequence(x, lengths, first, enforce_sorted=not self.sort))
        padded, lengths = pad_packed_sequence(packed, first)
        return self.out(padded), state, lengths


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("container", [list, torch.tensor])
def test_padded_batch_with_lengths(kind, container):
    check(Tagger(kind), torch.randn(8, 7, 3, requires_grad=True), container([5, 2, 3, 4, 6, 1, 4, 3]))


def test_time_major_batch_with_sorted_lengths():
    model, x = Tagger(batch_first=False, sort=False), torch.randn(6, 7, 3, requires_grad=True)
    check(model, x, torch.tensor([6, 6, 5, 4, 4, 2, 1]), options={"dim": 1}, spread=1.8)


def test_packed_sequence():
    sequences = [torch.randn(length, 3) for length in (4, 5, 4, 6, 5, 5, 4, 5)]
    check(nn.GRU(3, 4), pack_sequence(sequences, enforce_sorted=False), slow=["index_select"])  # Of the last state.


@pytest.mark.parametrize("dims", [None, {"hx": 1}])
def test_rnn_state_with_the_batch_on_dim_1(dims):
    state = torch.randn(2, 8, 4, requires_grad=True), torch.randn(2, 8, 4, requires_grad=True)
    check(nn.LSTM(3, 4, 2, batch_first=True), torch.randn(8, 5, 3), state, options={"dims": dims})


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


class Attributes(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


Pair = namedtuple("Pair", "x name")


class Unpacking(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, *, batch):
        (inner,) = batch["items"]
        x, name = (inner["x"], inner["name"]) if isinstance(inner, (dict, UserDict)) else (inner.x, inner.name)
        assert name == "kept"
        return type(inner)(x=self.linear(x), name=name)


@pytest.mark.parametrize("kind", [Record, Pair, Attributes, OrderedDict, UserDict])
def test_containers_by_keyword(kind):
    batch = {"items": [kind(x=torch.randn(8, 3, requires_grad=True), name="kept")]}
    model = check(Unpacking(), batch=batch).model
    assert type(model(batch=batch)) is kind


def test_images_beside_captions():
    def weigh(x, captions):
        assert len(captions) == len(x)
        return x * torch.tensor([len(caption) for caption in captions], device=x.device)[:, None]

    check(Layer(weigh), torch.randn(8, 6), ["a" * i for i in range(8)])


def test_list_of_images_of_different_sizes():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 2, 3)

        def forward(self, images):
            return self.conv(torch.stack([F.pad(x, (0, 9 - x.shape[2], 0, 9 - x.shape[1])) for x in images]))

    images = [torch.randn(3, size, size + 1, requires_grad=True) for size in range(1, 9)]
    check(Detector(), images, slow=None)


class Image(torch.Tensor):
    def brightened(self):
        return self + 1


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is F.linear else result


def test_tensor_subclass_keeps_its_type_and_methods():
    def brighten(x):
        assert isinstance(x, Image)
        return x.brightened()

    x = torch.randn(8, 6).as_subclass(Image)
    assert type(check(Layer(brighten), x).model(x)) is Image


def test_subclass_that_redefines_operators_is_not_split():
    check(Layer(torch.tanh), torch.randn(8, 6).as_subclass(Doubling), spread=None, slow=["Doubling"])


@pytest.mark.parametrize("batch", [0, 1, 2, 3, 4, 5, 9])
def test_batch_sizes_under_batch_norm(batch):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Flatten(), nn.Linear(9, 2))
    result = check(model, torch.randn(batch, 2, 5, requires_grad=True), spread=None)
    assert sum(flops > 0 for flops in result.trace.flops.values()) == min(batch, 4)


def test_the_callee_may_change_containers():
    def remember(x, cache, same):
        assert cache is same
        cache["steps"].append(x.detach())
        cache["last"] = cache.pop("first") + 1
        return x

    first, steps = torch.zeros(8, 6), [torch.ones(8)]
    cache, model = {"first": first, "steps": steps}, abreast.DataParallel(Layer(remember), sim(3))
    model(torch.randn(8, 6), cache, cache)
    assert list(cache) == ["steps", "last"] and cache["steps"] is steps
    assert [(type(x), x.shape) for x in steps] == [(torch.Tensor, (8,)), (torch.Tensor, (8, 6))]
    assert steps[0].device.type == "cpu"
    assert_same(cache["last"], first + 1)


class Scribbler(nn.Module):
    def forward(self, x, alias, other):
        x[:, 0] += 1
        before = alias.clone()
        alias.mul_(2)
        other.add_(x.sum())
        return x * before[:, None], other


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_writes_reach_the_caller_and_overlapping_arguments(device):
    def run(model):
        x, other = torch.arange(21.0, device=device).view(7, 3), torch.zeros(2, device=device)
        return model(x, x[:, 0], other), x, other

    assert_same(run(abreast.DataParallel(Scribbler(), sim(3))), run(Scribbler()))


def test_results_go_to_the_output_device():
    model = abreast.DataParallel(Layer(lambda x: (x, x.sum(), {"row": x[6]}), then=False), [1, 2, 3], "sim:5")
    x, total, rest = model(torch.randn(7, 6))
    assert {(type(y), str(y.device)) for y in (x, total, rest["row"])} == {(torch.Tensor, "sim:5")}


def test_ungathered_results_can_be_differentiated_with_respect_to_each_other():
    module = Layer(lambda x: (x, x.sin() * x.mean(0)), then=False)
    x = torch.randn(7, 6)
    hidden, y = module(x)
    (expected,) = torch.autograd.grad(y.square().sum(), hidden)
    hidden, y = abreast.DataParallel(module, sim(3), gather=False)(x)
    assert_same(abreast.gather(torch.autograd.grad(y.square().sum(), hidden)[0]), expected)


def test_a_method_with_no_tensor_argument_is_spread():
    class Sampler(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

        def sample(self, count):
            return self.net(torch.arange(4.0 * count, device=next(self.parameters()).device).sin().view(count, 4))

    check(Sampler(), 8, method="sample")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (dict(device_ids=["sim:0", "gpu:1"]), ValueError, r"'gpu:1' is unknown. Choose from 'sim:0'"),
        (dict(device_ids=[0, 8]), ValueError, r"8 is not on this machine. Choose from"),
        (dict(device_ids=["cuda:0"]), ValueError, r"'cuda:0' is not on this machine"),
        (dict(device_ids=[]), ValueError, "empty. Name at least one"),
        (dict(device_ids="cpu"), TypeError, r"Write \['cpu'\]"),
        (dict(device_ids=[0.5]), TypeError, "got 0.5"),
        (dict(output_device="sim:9"), ValueError, "'sim:9' is not on this machine"),
        (dict(dims={"inputs": None}), ValueError, "dims names 'inputs'.*Choose from 'input'"),
        (dict(dims={"input": "0"}), TypeError, "an axis or None"),
        (dict(dim=[0]), TypeError, "use dims="),
        (dict(batch="global"), ValueError, "'whole' or 'local', but got 'global'"),
    ],
)
def test_bad_settings_raise_at_once_and_leave_the_model_alone(settings, error, message):
    module = nn.Linear(2, 2)
    with pytest.raises(error, match=message):
        abreast.DataParallel(module, **settings)
    assert module.weight.device.type == "cpu"


def test_an_axis_that_the_argument_lacks():
    with pytest.raises(ValueError, match=r"axis 2 for 'input', which has shape \(4, 2\). Give its batch axis"):
        abreast.DataParallel(nn.Linear(2, 2), sim(2), dims={"input": 2})(torch.ones(4, 2))


def test_a_class_is_not_a_model():
    with pytest.raises(TypeError, match="Pass an instance"):
        abreast.DataParallel(nn.Linear)


def test_an_exception_reaches_the_user_as_itself_and_the_next_call_works():
    failure = KeyError("mine")

    def sometimes(x, fail):
        if fail:
            raise failure
        return x

    result = check(Layer(sometimes), torch.randn(8, 6), False)
    with pytest.raises(KeyError) as caught:
        result.model(torch.randn(8, 6), True)
    assert caught.value is failure
    x = torch.randn(5, 6)
    assert_same(result.model(x, False), result.twin(x, False))
    assert type(F.linear(x, x)) is torch.Tensor
