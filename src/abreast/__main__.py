"""`python -m abreast`: describes this installation, and checks each capability against plain PyTorch on its devices."""

from __future__ import annotations

import copy
import itertools
import platform
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import abreast
from abreast._devices import CPU, default_devices, link_works
from abreast._kernels import availability

Devices = list[torch.device]
#: What abreast gave, and what plain PyTorch did.
Results = tuple[list[Tensor], list[Tensor]]


def _dtype(devices: Devices) -> torch.dtype:
    return torch.float32 if devices[0].type == "mps" else torch.float64


def _network(devices: Devices) -> nn.Module:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 4 * 4, 8), nn.Linear(8, 2)
    return nn.Sequential(*layers).to(devices[0], _dtype(devices))


def _randn(devices: Devices, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=_dtype(devices), device=devices[0])


def _with_gradients(result: Tensor, parameters: Iterable[Tensor], buffers: Iterable[Tensor] = ()) -> list[Tensor]:
    return [result, *torch.autograd.grad(result.sin().sum(), list(parameters)), *buffers]


def _wrapped(devices: Devices, wrap: Callable[[nn.Module], nn.Module]) -> Results:
    plain, x = _network(devices), _randn(devices, 2 * len(devices) + 3, 3, 6, 6)
    ours, theirs = (
        _with_gradients(each(x), each.parameters(), each.buffers()) for each in (wrap(copy.deepcopy(plain)), plain)
    )
    return ours, theirs


def _data_parallel(devices: Devices) -> Results:
    return _wrapped(devices, lambda model: abreast.DataParallel(model, devices if len(devices) > 1 else devices * 2))


def _model_parallel(devices: Devices) -> Results:
    places = itertools.cycle(devices if len(devices) > 1 or devices[0].type == "mps" else [*devices, CPU])
    return _wrapped(devices, lambda model: abreast.ModelParallel(model, dict(zip("0145", places, strict=False))))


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


_CHECKS = {
    "DataParallel": _data_parallel,
    "Ensemble": _ensemble,
    "functional": _per_sample,
    "ModelParallel": _model_parallel,
}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(devices: Devices) -> Iterator[str]:
    yield f"abreast {_version('abreast')}, torch {torch.__version__}, triton {_version('triton')}"
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield "Devices:"
    yield f"  cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for device in (device for device in devices if device != CPU):
        name = getattr(torch.get_device_module(device), "get_device_name", None)
        yield f"  {device}: {name(device) if name else device.type}"
    pairs = list(itertools.combinations(devices, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        broken = [pair for pair in pairs if not link_works(*pair)]
    yield f"Links: {len(pairs) - len(broken)} of {len(pairs)} deliver intact" if pairs else "Links: none to test"
    yield from (f"  {first} to {second}: damaged, so copies go through the host" for first, second in broken)
    yield "Per-sample kernels:"
    for device in dict.fromkeys([CPU, devices[0]]):
        faults = availability(device)
        yield f"  {device.type}: {', '.join(name for name, fault in faults.items() if fault is None)}"
        yield from (f"    {name} is not available: {fault}" for name, fault in faults.items() if fault is not None)


def _passes(name: str, devices: Devices) -> bool:
    try:
        ours, theirs = ([x.detach().cpu().double() for x in side] for side in _CHECKS[name](devices))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9 if _dtype(devices) == torch.float64 else 1e-3)
    except Exception:
        print(f"  {name}: FAILED\n{traceback.format_exc()}")
        return False
    difference = max((a - b).abs().max().item() for a, b in zip(ours, theirs, strict=True))
    print(f"  {name}: ok, largest difference {difference:.0e}", flush=True)
    return True


def _main() -> int:
    torch.manual_seed(0)
    devices = default_devices()
    for line in _describe(devices):
        print(line, flush=True)
    print("Outputs, gradients and buffers against plain PyTorch:")
    failed = [name for name in _CHECKS if not _passes(name, devices)]
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(_main())
