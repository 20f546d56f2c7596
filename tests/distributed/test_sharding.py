"""`shard=True` is FSDP2."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.checkpoint import checkpoint

import abreast

from helpers.ranks import own, uneven
from helpers.twins import assert_same, probe
from helpers.users import padded_tokens, small_bert

pytestmark = pytest.mark.ranks(2, 3)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 6), nn.Linear(6, 3)
        self.blocks = nn.ModuleList([nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)])

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x).relu_()
        return self.head(x)

    def recomputed(self, x):
        return checkpoint(self.blocks[0], self.stem(x), use_reentrant=False)

    def borrowing(self, x):
        return F.linear(self.blocks[0](self.stem(x)), self.blocks[0].weight.t(), self.blocks[2].bias)

    def weights(self, x):
        penalty = sum(p.square().sum() for p in self.parameters())
        scaled = self.blocks[1].forward(self.stem(x)) * self.blocks[0].weight.norm()
        return scaled, penalty, self.head.bias, self.head.weight.detach(), self.blocks[2].bias

    @torch.no_grad()
    def shrink(self):
        self.head.weight.div_(2)

    def replace(self):
        self.blocks[0].bias.data = self.blocks[2].bias.data

    def slopes(self, x):
        return torch.autograd.grad(self(x).sum(), x)


def whole(tensors):
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in tensors.items()}


def assert_alike(model, twin):
    assert_same(whole(model.state_dict()), dict(twin.state_dict()))
    assert_same(*(whole({name: p.grad for name, p in each.named_parameters()}) for each in (model, twin)))


@pytest.mark.parametrize("mode", ["whole", "local", "empty"])
def test_any_method_and_child_trains_as_in_one_process(mode):
    twin = Blocks()
    model = abreast.DataParallel(copy.deepcopy(twin), shard=True, gather=False, batch=mode.replace("empty", "local"))
    model.to("cpu")
    assert model.stem.weight.to_local().shape == (6 // dist.get_world_size(), 4)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, twin)]
    for methods in (["forward"], ["forward", "recomputed"], ["stem"], ["borrowing"], ["forward"]):
        x = torch.randn(7, 4)
        rows = x if mode == "whole" else own(x, uneven(7, mode == "empty"))
        for each, optimizer, batch in zip((model, twin), optimizers, (rows, x), strict=True):
            optimizer.zero_grad()
            sum(getattr(each, method)(batch).square().mean() for method in methods).backward()
            optimizer.step()
            with torch.no_grad():
                each(batch)
        assert_alike(model, twin)
        assert all(hasattr(p, "full_tensor") for p in model.parameters())


@pytest.mark.sweep
def test_bert_with_tied_weights_and_accumulation():
    twin = small_bert("BertForMaskedLM")
    model = abreast.DataParallel(copy.deepcopy(twin), shard=True, batch="local")

    def step():
        tokens, mask = padded_tokens(7)
        batch = dict(input_ids=tokens, attention_mask=mask, labels=tokens.where(mask.bool(), -100))
        model(**{name: own(x, uneven()) for name, x in batch.items()}).loss.backward()
        twin(**batch).loss.backward()

    with model.no_sync():
        step()
    assert all(p.grad is None for p in model.parameters())
    step()
    assert_alike(model, twin)


def flatten_as_cudnn(rnn):
    """On CUDA an RNN moves its weights into one new buffer, where no mode and no version counter sees it."""
    weights = rnn._flat_weights
    if all(type(weight) is nn.Parameter for weight in weights):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for weight in weights:
                with torch.autograd._unsafe_preserve_version_counter(weight):
                    weight.set_(weight.clone())


def test_an_rnn_trains_though_cudnn_would_move_its_weights():
    with mock.patch.object(nn.RNNBase, "flatten_parameters", flatten_as_cudnn):
        twin, x = nn.GRU(3, 6, batch_first=True), torch.randn(7, 2, 3)
        model = abreast.DataParallel(copy.deepcopy(twin), shard=True)
        for each in (model, twin):
            optimizer = torch.optim.SGD(each.parameters(), 0.5)
            for _ in range(3):
                optimizer.zero_grad()
                probe(each(x)).backward()
                optimizer.step()
    assert_alike(model, twin)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_loads_into_the_plain_model_and_back(tmp_path):
    twin = Blocks()
    model = abreast.DataParallel(copy.deepcopy(twin), shard=True)
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    plain, again = Blocks(), abreast.DataParallel(Blocks(), shard=True)
    dcp.load(plain.state_dict(), checkpoint_id=tmp_path)
    assert_same(plain.state_dict(), twin.state_dict())
    dcp.load(state := get_model_state_dict(again), checkpoint_id=tmp_path)
    set_model_state_dict(again, state)
    x = torch.randn(7, 4)
    assert_same(again(x), twin(x))


def test_weights_that_are_loaded_whole_then_read_and_returned():
    twin, model, x = Blocks(), abreast.DataParallel(Blocks(), shard=True), torch.randn(7, 4)
    model.load_state_dict(twin.state_dict())
    with torch.inference_mode():
        assert_same(model(x), twin(x))
    results = model.weights(x), twin.weights(x)
    assert all(type(y) is torch.Tensor and y.untyped_storage().nbytes() for y in results[0])
    assert_same(*results)
    for result in results:
        probe(result).backward()
    assert_alike(model, twin)


def test_updates_that_fsdp_would_lose_are_refused():
    twin = Blocks()
    optimizer = torch.optim.SGD((module := copy.deepcopy(twin)).parameters())
    model = abreast.DataParallel(module, shard=True)
    with pytest.raises(RuntimeError, match="Build the optimizer afterwards"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="sharded already"):
        abreast.DataParallel(module, shard=True)
    for method in (model.shrink, model.replace):
        with pytest.raises(RuntimeError, match="writing to a parameter inside a call"):
            method()
    assert_alike(model, twin)


def test_what_fsdp_cannot_do_is_refused():
    model, x = abreast.DataParallel(Blocks(), shard=True), torch.randn(7, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="copying or pickling"):
        copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"gradient of a gradient.*shard=False"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"grad\(\) inside a call"):
        model.slopes(x)


def test_hooks_that_would_not_fire_and_named_parameters_are_refused():
    hooked, x = Blocks(), torch.randn(7, 4)
    hooked.head.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(RuntimeError, match=r"hooks on parameters, such as 'head.bias'.*after wrapping"):
        abreast.DataParallel(hooked, shard=True)
    model, seen = abreast.DataParallel(Blocks(), shard=True), []
    model.head.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.full_tensor()))
    model(x).sum().backward()
    assert_same(seen, [torch.full((3,), 7.0)])
    for parameter in model.head.parameters():  # One has a hook, and one has none.
        with pytest.raises(RuntimeError, match="parameters as the inputs of backward"):
            model(x).sum().backward(inputs=[parameter])
    loss = model(x).sum()
    model.stem.bias.register_hook(torch.tanh)
    for attempt in (lambda: model(x), loss.backward):
        with pytest.raises(RuntimeError, match=r"hooks on parameters, such as 'stem.bias'"):
            attempt()


def test_weights_that_have_moved_are_the_ones_that_run():
    """A trip to the host and back gives each parameter new memory."""
    twin, x = nn.Linear(4, 4), torch.randn(7, 4)
    model = abreast.DataParallel(copy.deepcopy(twin), shard=True)
    model(x)
    for each in (model, twin):
        each._apply(lambda tensor: tensor * 2)
    assert_same(model(x), twin(x))
