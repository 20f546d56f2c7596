"""Naming devices, and sending tensors between them."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch import Tensor, nn

from abreast import _torch

Device = int | str | torch.device
CPU = torch.device("cpu")
# CUDA stages an upload from ordinary memory before it returns. These kinds of device are not known to.
_UNSTAGED = ("cpu", "mps", "xpu")


def _accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def default_devices() -> list[torch.device]:
    """Every device of the accelerator, or else the CPU."""
    kind = _accelerator()
    return [torch.device(kind.type, i) for i in range(torch.accelerator.device_count())] if kind else [CPU]


def as_device(device: Device, *, present: bool = True) -> torch.device:
    """`device` as tensors report it. Unless `present` is False, it must be one of this machine's."""

    def refuse(reason: str) -> ValueError:
        known = ", ".join(repr(str(known)) for known in dict.fromkeys([*default_devices(), CPU]))
        return ValueError(f"The device {device!r} {reason}. Choose from {known}; a device may be repeated.")

    kind = _accelerator()
    if isinstance(device, bool) or not isinstance(device, (int, str, torch.device)):
        raise TypeError(f"A device is an int, a string such as 'cuda:0' or a torch.device, but got {device!r}.")
    try:
        found = torch.device(kind.type if kind else "cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise refuse("is unknown") from None
    if found.type == "cpu":
        return CPU
    here = kind is not None and found.type == kind.type
    if found.index is None:
        found = torch.device(found.type, torch.accelerator.current_device_index() if here else 0)
    if present and found not in default_devices():
        raise refuse("is not on this machine")
    return found


def as_devices(devices: Iterable[Device] | None, *, present: bool = True) -> list[torch.device]:
    """A list of devices as tensors report them; by default, `default_devices()`."""
    if devices is None:
        return default_devices()
    if isinstance(devices, (int, str, torch.device)):
        raise TypeError(f"Expected a list of devices, but got {devices!r}. Write [{devices!r}].")
    found = [as_device(device, present=present) for device in devices]
    if not found:
        raise ValueError("The list of devices is empty. Name at least one, or pass None for all of them.")
    return found


def made_current(device: torch.device) -> AbstractContextManager[None]:
    """A context in which `device` is the current one, on which custom kernels launch. The CPU changes nothing."""
    return torch.accelerator.device_index(device.index)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph, or its like on another accelerator, is recording the work on `device`."""
    ask = device.type != "cpu" and getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(ask and ask())


_link_tests = itertools.count()


def _arrives_intact(source: torch.device, target: torch.device) -> bool:
    # Each test has its own pattern, since the target may reuse memory that still holds the previous test's.
    pattern = torch.arange(1, 4097, dtype=torch.int32, device=CPU) + 4096 * next(_link_tests)
    return torch.equal(pattern.to(source).to(target).cpu(), pattern)


@cache
def link_works(first: torch.device, second: torch.device) -> bool:
    """Whether direct copies between two accelerators arrive, both ways. Some hosts silently deliver zeros."""
    if str(first) > str(second):
        return link_works(second, first)
    with _torch.no_interception():
        works = _arrives_intact(first, second) and _arrives_intact(second, first)
    if not works:
        warnings.warn(
            f"Direct copies between {first} and {second} arrive damaged, so abreast sends them through the host, which "
            "is slower. Turning off PCIe ACS or the IOMMU usually fixes the link.",
            RuntimeWarning,
            stacklevel=2,
        )
    return works


def send(tensor: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    """`tensor` on `device`, differentiably, over a link that has been tested."""
    source = tensor.device
    if source == device:
        return tensor.clone() if copy else tensor
    if source.type == device.type and not link_works(source, device):
        tensor = tensor.cpu()
    return tensor.to(device)


def send_each(parts: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """A copy of each part of one tensor on its own device. Uploads all begin before the host waits for any."""
    is_upload = parts[0].is_cpu and not any(device.type in _UNSTAGED for device in devices)
    if not is_upload or not _torch.is_eager() or _torch.is_watched() or _torch.is_recording():
        return [send(part, device, copy=True) for part, device in zip(parts, devices, strict=True)]
    copies = [part.to(device, non_blocking=True) for part, device in zip(parts, devices, strict=True)]
    # Other memory has been read by now. A device reads pinned memory later, when the caller may have written to it.
    for device in dict.fromkeys(devices) if parts[0].is_pinned() else ():
        torch.accelerator.current_stream(device).synchronize()
    return copies


def move(module: nn.Module, where: Callable[[Tensor], torch.device]) -> None:
    """Put each parameter and buffer on `where(tensor)`, with its gradient. Parameters stay the same objects."""
    moved: dict[int, tuple[Tensor, Tensor]] = {}  # A buffer that two modules share stays shared.
    owners = {id(p.grad): p for p in module.parameters() if p.grad is not None}

    def relocate(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return send(tensor, where(tensor))
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor, send(tensor, where(owners.get(id(tensor), tensor)))
        return moved[id(tensor)][1]

    relocate.only_moves = True  # type: ignore[attr-defined]  # So an Ensemble hands it the very tensors.
    try:
        module._apply(relocate)
    except KeyboardInterrupt:  # A model that is half moved cannot run by itself.
        module._apply(relocate)
        raise
