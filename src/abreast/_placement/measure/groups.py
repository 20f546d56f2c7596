"""Sorts a model's weights into units, in the order in which a step first uses them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from abreast._placement.measure.allocations import Ledger
from abreast._placement.plan.profile import Unit
from abreast._placement.run.placement import is_sealed, named_tensors


@dataclass(eq=False)
class _Group:
    """Weights that are never parted: those of a module without children, or else a single one."""

    module: nn.Module
    names: list[str] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    unit: int | None = None


class Groups:
    """A tied weight is in one group for each module that has it. Its memory goes to the first that is used."""

    def __init__(self, model: nn.Module, ledger: Ledger) -> None:
        self._ledger, self._profile = ledger, ledger.profile
        self._groups: dict[object, _Group] = {}
        self._holders: dict[int, list[_Group]] = {}  # By block.
        self._current: dict[int, int] = {}  # The unit that last used a block.
        #: The stand-in of each parameter, by block.
        self.parameters: dict[int, Tensor] = {}
        self._model = model

    def enter_weights(self) -> None:
        """Enter the stand-ins of the real model's weights in the ledger."""
        wholes: dict[str, nn.Module | None] = {}
        for prefix, module in self._model.named_modules(remove_duplicate=False):
            whole = wholes.get(prefix.rpartition(".")[0])
            is_leaf = not any(True for _ in module.children()) and not isinstance(
                module, (nn.ParameterList, nn.ParameterDict)
            )
            if whole is None and (is_sealed(module) or (is_leaf and prefix)):
                whole = module
            wholes[prefix] = whole
            for name, held, is_parameter in named_tensors(prefix, module):
                tensor = self._ledger.known_stand_in(held)
                block = self._ledger.block_of(tensor)
                if block is None:
                    block = self._ledger.add(tensor, 0, "weight")
                if is_parameter:
                    self.parameters[block] = tensor
                key = (module, block) if whole is None else whole
                group = self._groups.setdefault(key, _Group(module if whole is None else whole))
                group.names.append(name)
                if block not in group.blocks:
                    group.blocks.append(block)
                    self._holders.setdefault(block, []).append(group)
        self._profile.units.append(Unit([]))  # Work before the first weight is the first unit's.

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a parameter or a view of one."""
        return self._ledger.block_of(tensor) in self.parameters

    def unit_of(self, block: int) -> int:
        """Where a block is for the operation under way."""
        return self._current.get(block, self._profile.blocks[block].unit)

    def _seat(self, group: _Group, unit: int) -> None:
        group.unit = unit
        self._profile.units[unit].names += group.names
        for block in group.blocks:
            if block not in self._current:
                self._profile.blocks[block].unit = self._current[block] = unit

    def _new_unit(self) -> int:
        units = self._profile.units
        if units[-1].names:
            units.append(Unit([]))
        return len(units) - 1

    def reach(self, operands: Sequence[Tensor], module: nn.Module | None, *, together: bool) -> None:
        """Note the weights of an operation of `module`. If `together`, those that are new form one unit."""
        unit = None
        for tensor in operands:
            block = self._ledger.block_of(tensor)
            if block is None or block not in self._holders:
                continue
            holders = self._holders[block]
            own = next((group for group in holders if group.module is module and block in self.parameters), None)
            group = own or min(holders, key=lambda group: (group.unit is None, group.unit))
            if group.unit is None:
                unit = unit if together and unit is not None else self._new_unit()
                self._seat(group, unit)
            assert group.unit is not None
            self._current[block] = group.unit

    def seat_the_unused(self) -> int:
        """Weights that the step never touched come last, where they push nothing apart. Tied ones join their twin.

        Returns the number of such groups.
        """
        unused = [group for group in self._groups.values() if group.unit is None]
        for group in unused:
            tied = [self._profile.blocks[block].unit for block in group.blocks if block in self._current]
            self._seat(group, max(tied) if tied else self._new_unit())
        return len(unused)
