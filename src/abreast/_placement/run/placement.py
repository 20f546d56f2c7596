"""A plan applied to a model: the device of each parameter and buffer, and the modules that need watching."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.stack import PLACE
from abreast._placement.plan.plan import Plan
from abreast._state.modules import is_wrapper


def is_sealed(module: nn.Module) -> bool:
    """Whether the module's operations are hidden from a call, as scripted code's and a DataParallel's are."""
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
    unknown += [name for name in plan.recompute if name not in modules]
    if unknown:
        close = difflib.get_close_matches(unknown[0], known - {unknown[0]}, n=1)
        raise ValueError(
            f"The plan names {_some(unknown)}, which {type(model).__name__} does not have. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + "Use the names of named_modules(), or plan again for this model."
        )
    Placement(plan, model)


@dataclass
class ModulePlacement:
    """What holds while one module runs."""

    #: Where all its work is done. Only for a module that has no weights to follow, or is sealed.
    device: torch.device | None = None
    #: Tied weights that live elsewhere, by id, and the device where this module works on a copy of them.
    borrowed: dict[int, torch.device] = field(default_factory=dict)
    recompute: bool = False
    #: The device to make current as it starts. The user's own module may launch a custom kernel.
    current: torch.device | None = None


class Placement:
    """Where everything belongs. Made anew for each call, as modules and parameters may have been added or replaced."""

    def __init__(self, plan: Plan, model: nn.Module) -> None:
        self.model, self.devices = model, plan.devices
        self.modules: dict[nn.Module, None] = {}
        self.rooms: dict[nn.Module, ModulePlacement] = {}
        self.tensors: dict[str, Tensor] = {}
        self.parameters: set[int] = set()
        self._homes: dict[int, torch.device] = {}

        placement, inherited = plan.placement, dict[str, torch.device | None]()
        seats: list[tuple[nn.Module, Tensor, torch.device]] = []
        unseated: dict[str, Tensor] = {}
        recompute, is_torn = set(plan.recompute), False
        for prefix, module in model.named_modules(remove_duplicate=False):
            device = inherited[prefix] = placement.get(prefix) or inherited.get(prefix.rpartition(".")[0])
            self.modules[module] = None
            if prefix in recompute:
                self._room(module).recompute = True
            if prefix and prefix in placement and not [*module.parameters(), *module.buffers()]:
                self._room(module).device = device
            if is_sealed(module):
                self._room(module)
            is_users = not type(module).__module__.startswith("torch.")
            if is_users and prefix and prefix in placement:
                self._room(module).current = device
            for name, tensor, is_parameter in named_tensors(prefix, module):
                self.tensors[name] = tensor
                if is_parameter:
                    self.parameters.add(id(tensor))
                if seat := placement.get(name, device):
                    seats.append((module, tensor, seat))
                    if is_users and is_parameter:
                        self._room(module).current = seat
                    home = self._homes.setdefault(id(tensor), seat)
                    if seat != home:
                        is_torn = True
                        self._homes[id(tensor)] = min(home, seat, key=self.devices.index)
                elif is_parameter:
                    unseated[name] = tensor
        if missing := [name for name, tensor in unseated.items() if id(tensor) not in self._homes]:
            raise ValueError(
                f"The plan gives no device to {_some(missing)} of {type(model).__name__}. "
                "Name them or a module that holds them, add '' for all the rest, or plan again for this model."
            )
        if is_torn:
            self._lend(seats)
        self._check_sealed(model)

    def _room(self, module: nn.Module) -> ModulePlacement:
        return self.rooms.setdefault(module, ModulePlacement())

    def _lend(self, seats: list[tuple[nn.Module, Tensor, torch.device]]) -> None:
        """A tied weight lives on the first of its devices, and modules on the others borrow it."""
        at_home = {(module, id(tensor)) for module, tensor, seat in seats if seat == self.home(tensor)}
        for module, tensor, seat in seats:
            if (module, id(tensor)) not in at_home and id(tensor) in self.parameters:
                self._room(module).borrowed[id(tensor)] = seat

    def _check_sealed(self, model: nn.Module) -> None:
        for module in filter(is_sealed, self.rooms):
            homes = {self.home(tensor) for tensor in (*module.parameters(), *module.buffers())}
            if len(homes) > 1:
                name = next(name for name, each in model.named_modules() if each is module)
                raise ValueError(
                    f"The plan cuts through {name or type(model).__name__!r}, which is scripted or wrapped, and so "
                    f"runs as a whole. Put it on one device, not on {sorted(map(str, homes))}."
                )
            self.rooms[module].device = next(iter(homes), None)

    @cached_property
    def _storages(self) -> set[int]:
        return set(map(_torch.storage_id, self.tensors.values()))

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` is in the memory of a parameter or a buffer."""
        return _torch.storage_id(tensor) in self._storages

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the model's parameters, or a view of one."""
        return id(_torch.view_base(tensor)) in self.parameters or id(tensor) in self.parameters

    def home(self, tensor: Tensor) -> torch.device:
        """Where a parameter or buffer lives. A buffer that the plan leaves out is on the first device."""
        return self._homes.get(id(tensor), self.devices[0])
