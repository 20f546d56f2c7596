"""Sorts a model's weights into the profile's layers, in the order in which a step first uses them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from abreast._placement.measure.allocations import Recorder
from abreast._placement.plan.profile import Allocation, Layer
from abreast._placement.run.placement import is_opaque, named_tensors


@dataclass(eq=False)
class _Group:
    """Weights that a plan never separates: those of a module without children, or else a single one."""

    module: nn.Module
    names: list[str] = field(default_factory=list)
    weights: list[Allocation] = field(default_factory=list)
    layer: int | None = None


class LayerOrder:
    """A tied weight is in one group for each module that has it. Its memory goes to the first that is used."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        """Record the stand-ins of the model's weights."""
        self._recorder, self._layers = recorder, recorder.profile.layers
        self._layers.append(Layer([]))  # Operations before the first use of a weight belong to this layer.
        self._groups: dict[object, _Group] = {}
        self._groups_of = defaultdict[Allocation | None, list[_Group]](list)
        self._last_user: dict[Allocation, int] = {}
        #: The stand-in of each parameter.
        self.parameters: dict[Allocation, Tensor] = {}

        owners: dict[str, nn.Module | None] = {}  # By name, the module whose one group has the weights below that name.
        for prefix, module in model.named_modules(remove_duplicate=False):
            owner = owners.get(prefix.rpartition(".")[0])
            is_leaf = not list(module.children()) and not isinstance(module, (nn.ParameterList, nn.ParameterDict))
            if owner is None and (is_opaque(module) or (is_leaf and prefix)):
                owner = module
            owners[prefix] = owner
            for name, real, is_parameter in named_tensors(prefix, module):
                tensor = recorder.known_stand_in(real)
                weight = recorder.allocation_of(tensor) or recorder.add(tensor, 0, "weight")
                weight.weight = weight.weight or name
                if is_parameter:
                    self.parameters[weight] = tensor
                key = (module, weight) if owner is None else owner
                group = self._groups.setdefault(key, _Group(module if owner is None else owner))
                group.names.append(name)
                if weight not in group.weights:
                    group.weights.append(weight)
                    self._groups_of[weight].append(group)

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a parameter or a view of one."""
        return self._recorder.allocation_of(tensor) in self.parameters

    def layer_of(self, tensor: Tensor) -> int:
        """The layer that holds `tensor`. Inputs are in the first, and a tied weight in the last that used it."""
        allocation = self._recorder.allocation_of(tensor)
        return 0 if allocation is None else max(self._last_user.get(allocation, allocation.layer), 0)

    def _assign(self, group: _Group, layer: int | None) -> int:
        """Put `group` in `layer`; by default, in a new one."""
        if layer is None:
            self._layers += [Layer([])] if self._layers[-1].names else []
            layer = len(self._layers) - 1
        group.layer = layer
        self._layers[layer].names += group.names
        for weight in group.weights:
            if weight not in self._last_user:
                weight.layer = self._last_user[weight] = layer
        return layer

    def note_use(self, operands: Sequence[Tensor], module: nn.Module | None, *, together: bool) -> None:
        """Note the weights of an operation of `module`. If `together`, those that are new form one layer."""
        layer = None
        for weight in map(self._recorder.allocation_of, operands):
            if weight is None or not (groups := self._groups_of.get(weight)):
                continue
            own = next((group for group in groups if group.module is module and weight in self.parameters), None)
            group = own or min(groups, key=lambda group: (group.layer is None, group.layer))
            if group.layer is None:
                group.layer = layer = self._assign(group, layer if together else None)
            self._last_user[weight] = group.layer

    def add_unused(self) -> int:
        """Put the groups that the step never used last, or with a weight that they are tied to. Returns how many."""
        unused = [group for group in self._groups.values() if group.layer is None]
        for group in unused:
            self._assign(group, max((x.layer for x in group.weights if x in self._last_user), default=None))
        return len(unused)
