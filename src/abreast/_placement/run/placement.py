"""A plan applied to a model: the device of each parameter and buffer, and what holds while each module runs."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast import _torch
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import PLACE
from abreast._placement.plan.plan import Plan
from abreast._state.contents import package_of
from abreast._state.modules import is_wrapper


def is_opaque(module: nn.Module) -> bool:
    """Whether a transform cannot see the operations inside `module`: it is scripted, or a DataParallel, say."""
    return isinstance(module, torch.jit.ScriptModule) or (is_wrapper(module) and module._level <= PLACE)


def named_tensors(prefix: str, module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """A module's own parameters and buffers: the full name, the tensor and whether it is a parameter."""
    for table, is_parameter in zip(_torch.own_tensors(module), (True, False), strict=True):
        for name, tensor in table.items():
            if tensor is not None:
                yield f"{prefix}.{name}" if prefix else name, tensor, is_parameter


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def check_names(plan: Plan, model: nn.Module) -> None:
    """Raise unless each of the plan's names is the model's, and each parameter has a device."""
    modules = dict(model.named_modules(remove_duplicate=False))
    known = {*modules, *(name for item in modules.items() for name, _, _ in named_tensors(*item))}
    unknown = [name for name in plan.placement if name not in known]
    unknown += [name for name in plan.cuts if name not in known]
    unknown += [name for name in plan.recompute if name not in modules]
    if unknown:
        close = difflib.get_close_matches(unknown[0], known - {unknown[0]}, n=1)
        raise ValueError(
            f"The plan names {_some(unknown)}, which {type(model).__name__} does not have. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + "Use the names of named_modules(), or plan again for this model."
        )
    weights = {name: x for name, x in model.named_parameters(remove_duplicate=False) if not is_lazy(x) and x.ndim}
    if wrong := [name for name in plan.cuts if name not in weights]:
        raise ValueError(
            f"The plan cuts {_some(wrong)}, but only a parameter with an axis can be cut, as 'head.weight'."
        )
    Placement(plan, model)


@dataclass(eq=False)
class ModulePlacement:
    """What holds while one module runs."""

    #: Where all its work is done. Set only for a module that has no weights, or that `is_opaque`.
    device: torch.device | None = None
    #: For the id of each tied weight that lives on another device: the device where this module uses a copy of it.
    tied_weights: dict[int, torch.device] = field(default_factory=dict)
    #: For a layer with a cut weight: where its result is put together.
    parts_meet_on: torch.device | None = None
    recompute: bool = False
    #: The device to make current as it starts, because a module of the user's may launch a custom kernel.
    current_device: torch.device | None = None


class Placement:
    """Where everything belongs. Made anew for each call, as modules and parameters may have been added or replaced."""

    def __init__(self, plan: Plan, model: nn.Module, replicas: Sequence[Sequence[torch.device]] = ()) -> None:
        #: The stages of each replica. The weights live on those of the first, which are `devices`.
        self.replicas = tuple(map(tuple, replicas or plan.replica_devices))
        self.model, self.devices = model, list(self.replicas[0])
        rows = list(enumerate(self.replicas))[::-1]  # A device that replicas share counts for the first.
        self.replica_of = {device: replica for replica, stages in rows for device in stages}
        self.stage_of = {device: stage for _, stages in rows for stage, device in enumerate(stages)}
        for device in plan.all_devices:  # One that has only parts of cut weights counts for the first stage.
            self.replica_of.setdefault(device, 0)
            self.stage_of.setdefault(device, 0)
        self.device_types = sorted({"cpu", *(device.type for device in self.stage_of)})
        self.modules: dict[nn.Module, None] = {}
        #: Only the modules whose calls must be intercepted are here.
        self.by_module = defaultdict[nn.Module, ModulePlacement](ModulePlacement)
        #: The parameters and buffers by name, and the ids of the parameters.
        self.tensors: dict[str, Tensor] = {}
        self.parameters: set[int] = set()
        self._planned, self._recompute = dict(plan.placement), set(plan.recompute)
        self._device_by_id: dict[int, torch.device] = {}
        # Each name of a parameter, with its module and the device that the plan gives to that name.
        self._parameter_uses: dict[str, tuple[nn.Module, int, torch.device | None]] = {}
        self._opaque: dict[nn.Module, str] = {}
        self._add_module("", model, None)
        #: The devices of the parts of each cut weight, by its id.
        self.cuts = {
            id(weight): devices
            for name, devices in plan.cuts.items()
            if isinstance(weight := self.tensors.get(name), nn.Parameter) and len(set(devices[: len(weight)])) > 1
        }
        self._place_parameter_uses()
        self._place_opaque_modules()

    def _add_module(self, prefix: str, module: nn.Module, device: torch.device | None) -> bool:
        """Add `module`, whose parent is on `device`, and all below it. Returns whether it has parameters or buffers."""
        is_named, has_weights = prefix in self._planned, False
        device = self._planned[prefix] if is_named else device
        self.modules[module] = None
        if prefix in self._recompute:
            self.by_module[module].recompute = True
        if is_opaque(module):
            self._opaque.setdefault(module, prefix)
        is_users = package_of(module) != "torch"
        if is_users and prefix and is_named:
            self.by_module[module].current_device = device
        for name, tensor, is_parameter in named_tensors(prefix, module):
            key, planned, has_weights = id(tensor), self._planned.get(name, device), True
            self.tensors[name] = tensor
            if planned and (earlier := self._device_by_id.setdefault(key, planned)) != planned:
                self._device_by_id[key] = min(earlier, planned, key=self.devices.index)
            if is_parameter:
                self.parameters.add(key)
                self._parameter_uses[name] = module, key, planned
                if is_users and planned:
                    self.by_module[module].current_device = planned
        for name, child in _torch.own_children(module).items():
            if child is not None:
                has_weights |= self._add_module(f"{prefix}.{name}" if prefix else name, child, device)
        if prefix and is_named and not has_weights:
            self.by_module[module].device = device
        return has_weights

    def _place_parameter_uses(self) -> None:
        """A tied weight lives on the first of its devices, and modules on the others use a copy."""
        uses, actual = self._parameter_uses, self._device_by_id
        if missing := [name for name, (_, key, _) in uses.items() if key not in actual]:
            raise ValueError(
                f"The plan gives no device to {_some(missing)} of {type(self.model).__name__}. "
                "Name them or a module that holds them, add '' for all the rest, or plan again for this model."
            )
        local = {(module, key) for module, key, device in uses.values() if device == actual[key]}
        for module, key, device in uses.values():
            if key in self.cuts:
                self.by_module[module].parts_meet_on = None if _torch.own_children(module) else device
            elif device and (module, key) not in local:
                self.by_module[module].tied_weights[key] = device

    def _place_opaque_modules(self) -> None:
        for module, name in self._opaque.items():
            devices = {self.device_of(tensor) for tensor in (*module.parameters(), *module.buffers())}
            if len(devices) > 1:
                raise ValueError(
                    f"The plan cuts through {name or type(module).__name__!r}, which is scripted or wrapped, and so "
                    f"runs as a whole. Put it on one device, not on {sorted(map(str, devices))}."
                )
            self.by_module[module].device = next(iter(devices), None)

    @cached_property
    def _storages(self) -> set[int]:
        return set(map(_torch.storage_id, flatten(list(self.tensors.values()))[0]))

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is in the memory of a parameter or a buffer."""
        return _torch.storage_id(tensor) in self._storages

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the model's parameters, or a view of one."""
        return id(_torch.view_base(tensor)) in self.parameters or id(tensor) in self.parameters

    def device_of(self, tensor: Tensor) -> torch.device:
        """Where a parameter or buffer lives. A buffer that the plan leaves out is on the first device."""
        return self._device_by_id.get(id(tensor), self.devices[0])
