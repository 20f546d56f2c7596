"""`python -m abreast`: describes this installation, and checks each capability against plain PyTorch on its devices."""

from __future__ import annotations

import argparse
import copy
import itertools
import os
import platform
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import abreast
from abreast._devices import CPU, default_devices, link_works
from abreast._distributed.launch import launched, own_device
from abreast._kernels import availability
from abreast._split import nccl
from abreast._wrappers.speed_up import speed_ups

Devices = list[torch.device]
#: What abreast gave, and what plain PyTorch did.
Results = tuple[list[Tensor], list[Tensor]]
Check = Callable[[Devices], Results]


def _dtype(devices: Devices) -> torch.dtype:
    return torch.float32 if devices[0].type == "mps" else torch.float64


def _network(devices: Devices) -> nn.Module:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 4 * 4, 8), nn.Linear(8, 2)
    return nn.Sequential(*layers).to(devices[0], _dtype(devices))


def _randn(devices: Devices, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=_dtype(devices)).to(devices[0])  # All ranks draw the same.


def _with_gradients(result: Tensor, parameters: Iterable[Tensor], buffers: Iterable[Tensor] = ()) -> list[Tensor]:
    return [result, *torch.autograd.grad(result.sin().sum(), list(parameters)), *buffers]


def _after_backward(model: nn.Module, y: Tensor) -> list[Tensor]:
    y.sin().sum().backward()
    state = [*(p.grad for p in model.parameters()), *model.buffers()]
    return [y, *(getattr(each, "full_tensor", lambda each=each: each)() for each in state)]  # FSDP's are parts.


def _wrapped(plain: nn.Module, x: Tensor, wrap: Callable[[nn.Module], nn.Module]) -> Results:
    model = wrap(copy.deepcopy(plain))
    return _after_backward(model, model(x)), _after_backward(plain, plain(x))


def _rows(devices: Devices) -> int:
    return 2 * int(os.environ.get("WORLD_SIZE", len(devices))) + 3


def _split(devices: Devices, plain: nn.Module, *shape: int, dtype: Any = None, **options: Any) -> Results:
    spread = devices if len(devices) > 1 or launched() else devices * 2
    wrap, dtype = partial(abreast.DataParallel, device_ids=spread, **options), dtype or _dtype(devices)
    return _wrapped(plain.to(devices[0], dtype), _randn(devices, _rows(devices), *shape).to(dtype), wrap)


def _data_parallel(devices: Devices) -> Results:
    return _split(devices, _network(devices), 3, 6, 6)


def _sharded(devices: Devices) -> Results:
    return _split(devices, _network(devices), 3, 6, 6, shard=True)


def _large_weights(devices: Devices) -> Results:
    """These are large enough to travel on side streams."""
    return _split(devices, nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), 512)


class _Reader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 4, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.gru(self.lstm(x)[0])[0]


def _rnns(devices: Devices) -> Results:
    return _split(devices, _Reader(), 5, 3)


def _attention(devices: Devices) -> Results:
    """A GPU's fused kernels do not take float64."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return _split(devices, layer, 5, 16, dtype=torch.float32)


def _own_rows(devices: Devices) -> Results:
    """Each rank passes its own rows, and not all as many."""
    plain, x = _network(devices), _randn(devices, _rows(devices), 3, 6, 6)
    model = abreast.DataParallel(copy.deepcopy(plain), devices, batch="local", gather=False)
    own = x.tensor_split(int(os.environ["WORLD_SIZE"]))[int(os.environ["RANK"])]
    return _after_backward(model, abreast.gather(model(own))), _after_backward(plain, plain(x))


def _model_parallel(devices: Devices) -> Results:
    places = itertools.cycle(devices if len(devices) > 1 or devices[0].type == "mps" else [*devices, CPU])
    wrap = partial(abreast.ModelParallel, plan=dict(zip("0145", places, strict=False)))
    return _wrapped(_network(devices), _randn(devices, _rows(devices), 3, 6, 6), wrap)


def _compiled_step(devices: Devices, backend: str) -> Results:
    """The first few calls are eager, and the rest are replayed."""

    def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
        optimizer.zero_grad()
        model(x).sin().mean().backward()
        optimizer.step()

    def trained(model: nn.Module, run: Callable[..., None]) -> list[Tensor]:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in batches:
            run(model, optimizer, x.clone())
        return list(model.parameters())

    plain, batches = nn.Linear(4, 3).to(devices[0], _dtype(devices)), _randn(devices, 8, 5, 4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "abreast.compile")  # A step that runs eagerly would pass unchecked.
        ours = trained(copy.deepcopy(plain), abreast.compile(step, backend=backend))
    return ours, trained(plain, step)


def _ensemble(devices: Devices) -> Results:
    members, xs = [_network(devices) for _ in range(3)], _randn(devices, 3, 5, 3, 6, 6)
    ensemble = abreast.Ensemble(copy.deepcopy(members))
    alone = [_with_gradients(each(x), each.parameters(), each.buffers()) for each, x in zip(members, xs, strict=True)]
    fused = _with_gradients(ensemble(abreast.each(xs)), ensemble.parameters(), ensemble.buffers())
    return fused, [torch.stack(column) for column in zip(*alone, strict=True)]


def _per_sample(devices: Devices) -> Results:
    x, weight = operands = [_randn(devices, *shape).requires_grad_() for shape in ((5, 4, 6, 6), (5, 8, 4, 3, 3))]
    loop = torch.stack([F.conv2d(*pair, padding=1) for pair in zip(x, weight, strict=True)])
    return _with_gradients(abreast.functional.conv2d(x, weight, padding=1), operands), _with_gradients(loop, operands)


#: These also run over the ranks of a job.
_SPLIT_CHECKS: dict[str, Check] = {
    "DataParallel": _data_parallel,
    "DataParallel, sharded": _sharded,
    "DataParallel, large weights": _large_weights,
    "DataParallel, RNNs": _rnns,
    "DataParallel, attention": _attention,
}
_OTHER_CHECKS: dict[str, Check] = {"Ensemble": _ensemble, "functional": _per_sample, "ModelParallel": _model_parallel}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(devices: Devices) -> Iterator[str]:
    yield f"abreast {_version('abreast')}, torch {torch.__version__}, triton {_version('triton')}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield "Devices:"
    yield f"  cpu: {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    for device in (device for device in devices if device != CPU):
        name = getattr(torch.get_device_module(device), "get_device_name", None)
        yield f"  {device}: {name(device) if name else device.type}"
    pairs = list(itertools.combinations(devices, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        broken = [pair for pair in pairs if not link_works(*pair)]
    yield f"Links: {len(pairs) - len(broken)} of {len(pairs)} deliver intact" if pairs else "Links: none to test"
    yield from (f"  {first} to {second}: damaged, so copies go through the host" for first, second in broken)
    if pairs:
        yield f"Weights travel by {'NCCL' if nccl.works(tuple(devices)) else 'plain copies'}"
    yield "Per-sample kernels:"
    for device in dict.fromkeys([CPU, devices[0]]):
        faults = availability(device)
        yield f"  {device.type}: {', '.join(name for name, fault in faults.items() if fault is None)}"
        yield from (f"    {name} is not available: {fault}" for name, fault in faults.items() if fault is not None)


def _passes(name: str, check: Check, devices: Devices, say: Callable[[str], None]) -> bool:
    try:
        results = check(devices)
        ours, theirs = ([x.detach().cpu().double() for x in side] for side in results)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9 if results[1][0].dtype == torch.float64 else 1e-3)
    except Exception:
        print(f"  {name}: FAILED\n{traceback.format_exc()}")
        return False
    difference = max((a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True))
    say(f"  {name}: ok, largest difference {difference:.0e}")
    return True


def _main(arguments: Sequence[str] = ()) -> int:
    parser = argparse.ArgumentParser(prog="python -m abreast", description="Checks abreast against plain PyTorch.")
    parser.add_argument("--inductor", action="store_true", help="compile the recorded step too, which is slow")
    backend = "inductor" if parser.parse_args(arguments).inductor else "eager"
    torch.manual_seed(0)
    devices, checks = [own_device(None)] if launched() else default_devices(), dict(_SPLIT_CHECKS)
    say = partial(print, flush=True) if os.environ.get("RANK", "0") == "0" else lambda line: None
    for line in _describe(devices):
        say(line)
    if launched():
        say(f"Ranks: {os.environ['WORLD_SIZE']}")
        checks['DataParallel, batch="local"'] = _own_rows
    else:
        checks |= _OTHER_CHECKS | {f"A compiled step ({backend})": partial(_compiled_step, backend=backend)}
    say("Outputs, gradients and buffers against plain PyTorch:")
    failed = [name for name, check in checks.items() if not _passes(name, check, devices, say)]
    for line in speed_ups(devices) if len(devices) > 1 and not failed else ():
        say(line)
    if devices[0] == CPU:
        say("Torch finds no GPU, so these checks ran on the CPU alone.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
