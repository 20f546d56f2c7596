"""Each capability against its plain twin, on whatever the accelerator is. One device is enough.

`make test-gpu` runs these on real GPUs, where they meet streams, cuDNN and Triton. `make test` runs them on the
simulated devices, which shows only that the tests themselves work.
"""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import __main__ as self_check
from abreast._devices import default_devices
from abreast._kernels import availability
from abreast._split import nccl, relay
from abreast._wrappers import speed_up

from helpers.architectures import StylePair, UNet
from helpers.members import Model, check, mlp
from helpers.twins import assert_same, assert_same_state, probe
from helpers.users import GeneratedWeights, Generator, PrototypeTagger, TimeMajor, padded_tokens

GPUS = default_devices()[:4]
GPU = GPUS[0]
LAYOUTS = {"several": GPUS if len(GPUS) > 1 else [GPU] * 3, "with the CPU": [GPU, torch.device("cpu")]}
layouts = pytest.mark.parametrize("devices", LAYOUTS.values(), ids=LAYOUTS)
needs_cuda = pytest.mark.skipif(GPU.type != "cuda", reason="needs CUDA")
needs_several = pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
# cuDNN copies the weights of an RNN that are not in one block, and says so. Only its speed depends on that.
pytestmark = pytest.mark.filterwarnings("default:RNN module weights are not part of single contiguous chunk")

CASES = {
    "generated weights": lambda: (GeneratedWeights(), [*torch.randn(2, 7, 3, 6, 6)], 0),
    "generator": lambda: (Generator(), [7, torch.randn(7, 3, 16, 16), torch.randn(7, 6)], 0),
    "time-major": lambda: (TimeMajor(), [torch.randn(5, 7, 3)], 1),
    "prototypes": lambda: (PrototypeTagger(), [*padded_tokens(7), torch.randint(7, (7, 6)), torch.randn(7, 16)], 0),
    "U-Net": lambda: (UNet(), [torch.randn(7, 3, 14, 18), torch.randint(5, (7, 14, 18))], 0),
    "penalties": lambda: (StylePair(), [torch.randn(7, 6), torch.randn(7, 1, 8, 8), torch.randn(7, 3, 8, 8)], 0),
}


def assert_same_step(model, twin, args):
    results = [each(*abreast.gather(args, GPU)) for each in (model, twin)]
    assert_same(*results)
    for result in results:
        probe(result).backward()
    assert_same_state(model, twin)


def test_python_dash_m(capsys, monkeypatch):
    monkeypatch.setattr(speed_up, "SIZES", speed_up.Sizes(layers=1, width=64, rows=1, tokens=2, steps=1))
    assert self_check._main() == 0
    printed = capsys.readouterr().out
    assert printed.count(": ok") == 9 and str(GPU) in printed and "Links:" in printed and "cpu: direct" in printed
    assert "no GPU" not in printed and ("Weights travel by" in printed) == (len(GPUS) > 1)
    assert bool(re.search(r"abreast.DataParallel: [\d.]+x\n  nn.DataParallel: ", printed)) == (len(GPUS) > 1)


def test_python_dash_m_fails_on_a_wrong_answer(capsys, monkeypatch):
    stock = abreast.functional.conv2d
    monkeypatch.setattr(abreast.functional, "conv2d", lambda *args, **kwargs: stock(*args, **kwargs) * 1.01)
    monkeypatch.setattr(self_check, "_SPLIT_CHECKS", {})
    assert self_check._main() == 1
    assert "functional: FAILED" in capsys.readouterr().out


@layouts
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_data_parallel(case, shard, devices, float64):
    twin, args, dim = CASES[case]()
    assert_same_step(abreast.DataParallel(copy.deepcopy(twin), devices, dim=dim, shard=shard), twin.to(GPU), args)


@layouts
@pytest.mark.parametrize("reentrant", [False, True])
def test_pieces_draw_apart_and_a_checkpoint_repeats_them(reentrant, devices, float64):
    model = Model(lambda _, x: checkpoint(F.dropout, x, use_reentrant=reentrant))
    x = torch.ones(len(devices), 200, device=GPU, requires_grad=True)
    y = abreast.DataParallel(model, devices)(x)
    y.sum().backward()
    assert_same(x.grad, y)
    assert len(y.cpu().unique(dim=0)) == len(devices)


@needs_several
@pytest.mark.parametrize("route", ["NCCL", "copies"])
@pytest.mark.parametrize("habit", ["plain", "computed weights", "own stream"])
def test_weights_and_gradients_on_side_streams(habit, route, float64, monkeypatch):
    """Nothing waits for the devices between the steps, so a missing wait of a stream has every chance to show."""
    devices, is_real = default_devices() if GPU.type == "cuda" else GPUS, GPU.type == "cuda"
    if route == "copies":
        monkeypatch.setattr(nccl, "works", lambda devices: False)
    elif not nccl.works(tuple(devices)):
        pytest.skip("needs NCCL")
    sent, broadcast = [], nccl.broadcast
    monkeypatch.setattr(nccl, "broadcast", lambda vectors: sent.append(broadcast(vectors)))
    monkeypatch.setattr(relay, "PART", 2**18)
    twin, x = mlp(*[384] * (5 if is_real else 3)).to(GPU), torch.randn(len(devices), 384, device=GPU)
    for layer in twin[::2] if habit == "computed weights" else ():
        weight_norm(layer)
    model = abreast.DataParallel(copy.deepcopy(twin), devices)
    torch.accelerator.synchronize(GPU)
    with torch.Stream(GPU) if habit == "own stream" else torch.accelerator.current_stream(GPU):
        for each in (model, twin):
            optimizer = torch.optim.SGD(each.parameters(), 0.1)
            for _ in range(50 if is_real else 2):
                optimizer.zero_grad()
                each(x).square().mean().backward()
                optimizer.step()
        assert_same_state(model, twin)
    assert bool(sent) == (route == "NCCL")


@needs_cuda
@needs_several
def test_a_sparse_gradient_and_a_packed_weight(float64):
    twin = Model(lambda model, ids: F.embedding(ids, model.table, sparse=True) * model.scale.double())
    twin.table, twin.scale = nn.Parameter(torch.randn(2**15, 8)), nn.Buffer(torch.arange(8).to(torch.uint32))
    results, ids = [], torch.randint(2**15, (8, 3), device=GPU)
    for each in (abreast.DataParallel(copy.deepcopy(twin), GPUS), twin.to(GPU)):
        probe(y := each(ids)).backward()
        results.append([y, each.table.grad.is_sparse, each.table.grad.to_dense()])
    assert_same(*results)


@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 1.0])  # Neither leaves anything to chance.
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {"bidirectional": True, "proj_size": 3}), (nn.GRU, {"bias": False})]
)
def test_cudnn_reads_each_devices_weights_in_place(kind, options, dropout, shard, float64, monkeypatch):
    twin = kind(3, 5, 2, dropout=dropout, **options)
    model = abreast.DataParallel(copy.deepcopy(twin), LAYOUTS["several"], dim=1, shard=shard)
    x = torch.randn(4, 7, 3, device=GPU)
    twin.to(GPU)
    with monkeypatch.context() as patch:  # cuDNN's own dropout is not made for a rate of 1.
        patch.setattr(torch.backends.cudnn, "enabled", False)
        expected = twin(x)
    assert_same(actual := model(x), expected)
    (probe(actual) + probe(expected)).backward()
    assert_same_state(model, twin)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batch_norm_on_the_devices_own_kernels(dtype, affine, layout):
    twin = nn.BatchNorm2d(5, affine=affine).to(GPU)
    model, results = abreast.DataParallel(copy.deepcopy(twin), LAYOUTS["several"]), []
    x, grad = (each.contiguous(memory_format=layout) for each in torch.randn(2, 7, 5, 3, 4).to(GPU, dtype))
    for each, own in ((model, dtype), (twin, torch.float32)):
        y = each(given := x.to(own, copy=True).requires_grad_())
        y.backward(grad.to(own))
        results.append([y.float(), given.grad.float()])
    assert_same(*results, tolerance=max(torch.finfo(dtype).eps, 1e-5))
    assert_same_state(model, twin, tolerance=1e-4)


def test_autocast_with_a_gradient_scaler():
    twin, x = mlp(16, 32, 4).to(GPU), torch.randn(9, 16, device=GPU)
    model = abreast.DataParallel(copy.deepcopy(twin), LAYOUTS["several"])
    for each in (model, twin):
        optimizer, scaler = torch.optim.SGD(each.parameters(), 0.1), torch.amp.GradScaler(GPU.type, init_scale=64)
        with torch.autocast(GPU.type, torch.float16):
            y = each(x)
        assert y.dtype == torch.float16
        scaler.scale(y.float().square().mean()).backward()
        scaler.step(optimizer)
    assert_same_state(model, twin, tolerance=2e-3)


MEMBERS = {
    "mlp": (lambda: mlp(6, 8, 2), (5, 6)),
    "cnn": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)), (5, 3, 8, 8)),
    "lstm": (lambda: nn.LSTM(3, 4, 2, bidirectional=True), (6, 5, 3)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), (6, 5, 8)),
}


@pytest.mark.parametrize("kind", MEMBERS)
def test_ensemble(kind, float64):
    build, shape = MEMBERS[kind]
    check([build().to(GPU) for _ in range(3)], abreast.each(torch.randn(3, *shape, device=GPU)), path=None)


@needs_cuda
def test_a_fused_step_replays_from_a_cuda_graph():
    ensemble, x = abreast.Ensemble([mlp(6, 8, 2) for _ in range(3)]).to(GPU), torch.randn(5, 6, device=GPU)
    twin, side, graph = copy.deepcopy(ensemble), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ensemble(x).square().sum().backward()
    torch.cuda.current_stream().wait_stream(side)
    ensemble.zero_grad()
    with torch.cuda.graph(graph):
        ensemble(x).square().sum().backward()
    x.normal_()
    graph.replay()
    twin(x).square().sum().backward()
    assert_same_state(ensemble, twin, tolerance=1e-5)


@needs_cuda
def test_the_triton_kernels_pass_their_check():
    assert {*availability(GPU).values(), *availability(GPUS[-1]).values()} == {None}


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_each_per_sample_method(name, groups, float64):
    device = GPUS[-1]  # Of several, it is not the current one, on which Triton would launch by itself.
    x, weight = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 4, 7, 6), (3, 4, 4 // groups, 3, 2))
    )
    options = dict(stride=2, padding=1, groups=groups)
    expected = torch.stack([getattr(F, name)(*pair, **options) for pair in zip(x, weight, strict=True)])
    grads = torch.autograd.grad(probe(expected), (x, weight))
    for method in (None, *availability(device)):
        actual = getattr(abreast.functional, name)(x, weight, **options, method=method)
        assert_same((actual, torch.autograd.grad(probe(actual), (x, weight))), (expected, grads))


@layouts
@pytest.mark.parametrize("microbatches", [1, 3])
def test_model_parallel(microbatches, devices, float64):
    twin, x = mlp(6, 64, 64, 64, 2), torch.randn(7, 6)
    plan = {str(2 * index): devices[index % len(devices)] for index in range(4)}
    assert_same_step(abreast.ModelParallel(copy.deepcopy(twin), plan, microbatches=microbatches), twin.to(GPU), [x])


def test_model_parallel_plans_for_the_devices_present(float64):
    twin, args, _ = CASES["U-Net"]()
    assert_same_step(abreast.ModelParallel(copy.deepcopy(twin)), twin.to(GPU), args)
