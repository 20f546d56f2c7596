"""One module, bound to N sets of weights. All else that it holds is shared, as in a loop over the sets."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.stack import MEMBERS, suspended
from abreast._members.arguments import Each
from abreast._members.objects import is_consumed
from abreast._members.run import looped
from abreast._members.slices import Slices
from abreast._members.statistics import STATISTICS, is_updating, update_in_turn
from abreast._stacked.binding import Binding, is_derived, only_in_batch_norm
from abreast._stacked.numbers import Numbers
from abreast._stacked.shared import own_copies
from abreast._stacked.tensor import Diverged, Stacked, wrap
from abreast._stacked.transform import MembersTransform
from abreast._state.contents import changes, has_changed, refill
from abreast._state.generators import is_generator
from abreast._state.modules import (
    TENSOR_TABLES,
    assign,
    call_hooks,
    differing,
    modules_of,
    object_names,
    skip_flatten_parameters,
)
from abreast._state.objects import ObjectMap, find_in
from abreast._state.overlays import Overlay
from abreast._state.tree import TreeMap, leaves, map_tree
from abreast._state.variables import Missing


def match(module: nn.Module, weights: Mapping[str, Tensor]) -> tuple[int, dict[int, Tensor]]:
    """N, and the weights by the id of the tensor that each replaces. Raises unless they fit `module`."""
    if not isinstance(weights, Mapping) or not weights:
        raise ValueError(f"call_each needs a dict from parameter names to tensors [N, *shape], but got {weights!r}.")
    own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    found: dict[int, Tensor] = {}
    count = None
    for name, stack in weights.items():
        if name not in own:
            close = difflib.get_close_matches(str(name), own, n=1) or list(own)[:5]
            raise ValueError(f"{type(module).__name__} has no parameter or buffer {name!r}. Did you mean {close}?")
        if not isinstance(stack, Tensor):
            raise TypeError(
                f"The weights for {name!r} must be one tensor, but are a {type(stack).__name__}. Stack them."
            )
        count = stack.shape[0] if count is None and stack.ndim > own[name].ndim else count
        if stack.shape != (count, *own[name].shape):
            expected = ", ".join(map(str, ["N" if count is None else count, *own[name].shape]))
            raise ValueError(
                f"The weights for {name!r} must have shape [{expected}], but have {list(stack.shape)}. Leave out a "
                "weight that all share: the module's own is then used."
            )
        if found.setdefault(id(own[name]), stack) is not stack:
            raise ValueError(
                f"{name!r} is tied to another of the weights, but has other values. Give only one of them."
            )
    assert count is not None
    return count, found


class _Overlaid(Binding):
    """call_each's: the real modules run, under an overlay that has `given` for their tensors, by id.

    Other attributes are shared by all sets of weights, so the call assigns them on the real modules.
    """

    is_given = True

    def __init__(self, modules: list[nn.Module], given: Mapping[int, Tensor], norms: list[Any], count: int) -> None:
        super().__init__(modules)
        self.given, self.norms, self.count = given, norms, count
        statistics: list[Any] = [module._buffers[name] for module in norms for name in STATISTICS]
        #: Each set's own copy of the statistics of `norms`.
        self.copies = {id(x): wrap(own_copies(x, count)) for x in statistics}
        copies = ((self.copies[id(norm._buffers[name])], norm) for norm in norms for name in STATISTICS)
        self.watched = self.momenta = {id(copy): norm.momentum for copy, norm in copies}
        held = {**given, **self.copies}
        self.before = [{**vars(module), "_modules": module._modules.copy()} for module in modules]
        self.tables = [
            {key: {name: held.get(id(x), x) for name, x in getattr(module, key).items()} for key in TENSOR_TABLES}
            for module in modules
        ]
        self._initial = [{key: table.copy() for key, table in tables.items()} for tables in self.tables]
        self._overlay: Overlay | None = None

    def __enter__(self) -> None:
        super().__enter__()
        for module in self.modules:
            if isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = skip_flatten_parameters
        self._overlay = Overlay(None, zip(self.modules, self.tables, strict=True))
        self._overlay.__enter__()

    def __exit__(self, *exception: object) -> None:
        overlay, self._overlay = self._overlay, None
        if overlay is not None:
            overlay.__exit__()
            overlay.close()
        super().__exit__()
        for module, before in zip(self.modules, self.before, strict=True):
            for key in _torch.DERIVED_STATE if isinstance(module, nn.RNNBase) else ():
                assign(vars(module), key, before.get(key, Missing))

    def assigned_tensors(self) -> Iterator[tuple[nn.Module, str, str, Any]]:
        """The module, table, name and new value of each parameter or buffer that the call has assigned."""
        for module, tables, initial in zip(self.modules, self.tables, self._initial, strict=True):
            for key in TENSOR_TABLES:
                yield from ((module, key, *item) for item in changes(initial[key], tables[key]).items())

    def assigned_attributes(self) -> Iterator[tuple[nn.Module, str, Any]]:
        """The module, name and old value of each other attribute that the call has assigned."""
        for module, before in zip(self.modules, self.before, strict=True):
            yield from ((module, key, before.get(key, Missing)) for key in differing(before, vars(module)))

    def undo(self) -> None:
        for module, key, old in list(self.assigned_attributes()):
            assign(vars(module), key, old)
        for module, before in zip(self.modules, self.before, strict=True):
            refill(module._modules, before["_modules"])

    def keep(self, order: int = 1) -> None:
        """Leave the modules as the last set of weights has. With an `order` of -1, that is set 0."""
        for module in self.norms:
            stacks = [self.copies[id(module._buffers[name])].stack for name in STATISTICS]
            update_in_turn(module, module.momentum, stacks if order == 1 else [stack.flip(0) for stack in stacks])
        last = -1 if order == 1 else 0
        for module, key, name, new in list(self.assigned_tensors()):
            if id(getattr(module, key).get(name)) not in self.given:
                assign(getattr(module, key), name, new.stack[last] if type(new) is Stacked else new)
        for module, key, _ in list(self.assigned_attributes()):
            if type(new := vars(module).get(key)) is Stacked:
                vars(module)[key] = new.stack[last]

    def on_watched(self, name: str, key: int) -> None:
        only_in_batch_norm(name, self.momenta[key], "set of weights")

    def is_reached_from(self, value: Any) -> bool:
        own = set(map(id, self.modules))
        return bool(find_in(value, lambda item: id(item) in own))

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Backward reaches the last set of weights first, so a recomputed BatchNorm counts down."""
        if (overlay := self._overlay) is not None:  # The call itself has started this backward pass.
            with overlay:
                yield
            return
        with suspended(MEMBERS):
            again = _Overlaid(self.modules, self.given, self.norms, self.count)
        try:
            with again:
                yield
        finally:
            with suspended(MEMBERS):
                again.keep(order=-1)

    def close(self) -> None:
        super().close()
        self.before, self.tables, self._initial, self.copies = [], [], [], {}


class Weights:
    """`stacks` maps the id of a tensor of `root` to what replaces it. `root` changes only if it `keeps_writes`."""

    def __init__(self, root: nn.Module, count: int, stacks: dict[int, Tensor], *, keeps_writes: bool = True) -> None:
        self.count, self.modules, self.keeps_writes = count, modules_of(root), keeps_writes
        self._stacked = {key: wrap(stack) for key, stack in stacks.items()}

    def fused(self) -> Binding:
        objects = [vars(module)[name] for module in self.modules for name in object_names(vars(module))]
        if consumed := [value for value in objects if is_consumed(value) and not is_generator(value)]:
            raise Diverged(f"the module holds a {type(consumed[0]).__name__}, which each set must read in its turn")
        norms = [
            module
            for module in filter(is_updating, self.modules)
            if not any(id(module._buffers[name]) in self._stacked for name in STATISTICS)
        ]
        binding = _Overlaid(self.modules, self._stacked, norms, self.count)
        binding.stacks = [tensor.stack for tensor in self._stacked.values()]
        hooks = [hook for module in self.modules for table in call_hooks(vars(module)) for hook in table.values()]
        binding.code = objects + hooks
        # Only to see what the call does to the module's lists and dicts.
        walk = ObjectMap(lambda value: value, [(module, module) for module in self.modules])
        for value in objects:
            walk(value)
        binding.opened = walk.opened
        return binding

    def check(self, binding: _Overlaid) -> None:
        for value, parts in binding.opened:
            if has_changed(value, parts):
                raise Diverged(f"it changes a {type(value).__name__} of the module, which the next weights would see")
        names = [(module, name) for module, _, name, _ in binding.assigned_tensors()]
        for module, key, old in binding.assigned_attributes():
            carried = isinstance(old, (int, float, Tensor)) and not isinstance(old, bool)
            carried |= binding.has_numbers and bool(find_in(vars(module).get(key), lambda x: type(x) is Numbers))
            if not is_derived(module, key) and (carried or leaves(vars(module).get(key))):
                names.append((module, key))
        for module, name in names[:1]:
            raise Diverged(f"it assigns {type(module).__name__}.{name}, which the next weights would see")

    def keep(self, binding: _Overlaid, call: MembersTransform) -> None:
        binding.keep()

    def turns(self, slices: Slices) -> Iterator[Binding]:
        slices.expect(tensor.stack for tensor in self._stacked.values())
        for index in range(self.count):
            pick = slices.picker(index)
            given = {key: pick(tensor) for key, tensor in self._stacked.items()}
            if not self.keeps_writes:
                given = {id(x): x.clone() for m in self.modules for x in m._buffers.values() if x is not None} | given
            yield (binding := _Overlaid(self.modules, given, [], 1))
            binding.keep() if self.keeps_writes else binding.undo()
            binding.close()
        slices.write_back()


def _one_row(empty: Tensor) -> Tensor:
    return empty.sum(0, keepdim=True).to(empty.dtype) if empty.ndim and not len(empty) else empty


class _OneRow(TreeMap):
    def _map(self, value: Any) -> Any:
        return Each([map_tree(_one_row, value[0])]) if isinstance(value, Each) else super()._map(value)


def call_with_none(module: nn.Module, stacks: dict[int, Tensor], args: Any, kwargs: Any) -> Any:
    """For zero sets of weights, one call on zeros gives the shapes of the result, and keeps it in the graph."""
    args, kwargs = _OneRow(lambda tensor: tensor)((args, kwargs))
    zeros = Weights(module, 1, map_tree(_one_row, stacks), keeps_writes=False)
    return map_tree(lambda tensor: tensor[:0], looped(zeros, lambda _: module, args, kwargs, Slices(1)))
