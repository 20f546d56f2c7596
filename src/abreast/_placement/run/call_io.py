"""Finds and replaces the tensors among a call's arguments and results, which move to and from the plan's devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.fingerprints import watch_result
from abreast._autograd.views import reads_as, shows_its_gradient, view_like
from abreast._placement.run.batches import Arguments
from abreast._state.contents import is_object
from abreast._state.objects import ResultMap
from abreast._state.tree import Found, TreeMap, leaves

# The tensors that were moved inside a returned object. They are moved back if that object is passed to a later call.
_returned = WeakIdKeyDictionary()


class _InputMap(ResultMap):
    """An object may be a data set or a tokenizer, so of its tensors only those that `is_wanted` are mapped."""

    def __init__(self, function: Callable[[Tensor], Tensor], is_wanted: Callable[[Tensor], bool] | None) -> None:
        super().__init__(function)
        self._is_wanted = is_wanted

    def _map(self, value: Any) -> Any:
        if self._is_wanted is None:
            return TreeMap._map(self, value)
        is_skipped = isinstance(value, Tensor) and self.in_object and not self._is_wanted(value)
        return value if is_skipped else super()._map(value)


class _OutputMap(ResultMap):
    """Leaves the model's state where it is: objects that it holds, and caches that it says must not be moved."""

    def __init__(self, function: Callable[[Tensor], Tensor], known: Iterable[Any], model: nn.Module) -> None:
        super().__init__(function, known)
        self._model = model

    @cached_property
    def _held(self) -> set[int]:
        return {id(value) for module in self._model.modules() for value in vars(module).values()}

    @cached_property
    def _cache_keys(self) -> set[str]:
        """The keys of a transformers model's cache, which has a part for each layer and would overfill one device."""
        declared = (getattr(type(module), "_skip_keys_device_placement", None) for module in self._model.modules())
        return {key for keys in declared if keys for key in ([keys] if isinstance(keys, str) else keys)}

    def _map(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            mapped = self.function(value)
            if self.in_object and mapped is not value:
                _returned[mapped] = None
            return mapped
        for key, item in value.items() if isinstance(value, dict) else ():
            if is_object(item) and key in self._cache_keys:
                self._seen.setdefault(id(item), (item, item))
        return value if is_object(value) and id(value) in self._held else super()._map(value)


class CallIO:
    """The tensors that go into and come out of one call of `method`, a dotted name such as "encoder.__call__".

    Objects among the arguments are searched only if `forward` has no other tensors, since its batch must be in one.
    """

    def __init__(self, model: nn.Module, method: str, arguments: Arguments) -> None:
        self._model, self._arguments = model, arguments
        self.is_forward = method.rpartition(".")[2] in ("__call__", "forward")
        #: The tensors among the arguments.
        self.inputs = leaves(arguments)
        self._is_wanted: Callable[[Tensor], bool] | None = None
        if (self.is_forward and not self.inputs) or _returned:
            self._is_wanted = (lambda _: True) if self.is_forward and not self.inputs else _returned.__contains__
            self.map_inputs(found := Found())
            self.inputs = list(found)

    def map_inputs(self, function: Callable[[Tensor], Tensor]) -> Arguments:
        """The arguments, with `function` applied to each of `inputs`."""
        self._input_map = _InputMap(function, self._is_wanted)
        return self._input_map(self._arguments)

    def _output_map(self, function: Callable[[Tensor], Tensor]) -> _OutputMap:
        pairs = [(new, old) for old, new in self._input_map.pairs() if new is not old or is_object(old)]
        return _OutputMap(function, pairs, self._model)

    def outputs_in(self, result: Any) -> list[Tensor]:
        """The new tensors in `result`, and those that the model has put in the containers among its arguments."""
        self._output_map(found := Found())((result, [parts for _, parts in self._input_map.copies()]))
        return list(found)

    def note_returned(self, copy: Tensor) -> Tensor:
        """Return `copy`, which has left its stage inside an object. It moves back if the object is passed in."""
        _returned[copy] = None
        return copy

    def map_outputs(self, result: Any, function: Callable[[Tensor], Tensor]) -> Any:
        """Apply `function` to each of `outputs_in(result)`. Updates the caller's containers, and returns the result."""
        output_map = self._output_map(function)
        self._input_map.refill_originals(output_map)
        return output_map(result)


def _is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a span of memory, so that a copy has the same strides."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _lies_in(tensor: Tensor, base: Tensor) -> bool:
    """Whether the same view of a copy of `base` would give the values of `tensor`."""
    start = int(tensor.storage_offset() - base.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return type(tensor) is Tensor and reads_as(tensor, base) and start >= 0 and last < base.numel() and _is_dense(base)


def _gradient_is_used(view: Tensor, results: Sequence[Tensor]) -> bool:
    """Whether anything sees the gradient of `view` itself: a hook, a Function, or a result that comes from it."""
    if shows_its_gradient(view):
        return True
    node: graph.Node = view.grad_fn
    base = _torch.view_base(view).grad_fn
    if any(map(_torch.function_of, takewhile(lambda step: step is not base, graph.first_parents(node)))):
        return True
    others, first = [result.grad_fn for result in results if result is not view], _torch.node_number(node)
    return node in graph.walk(others, stop=lambda each: _torch.node_number(each) <= first)


def copy_results(
    results: Sequence[Tensor], moved_arguments: Sequence[tuple[Tensor, Tensor]], send: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    """`send` each result, by its id. Results that share memory, with each other or with an argument, still do after.

    `moved_arguments` pairs each of the caller's arguments with the copy of it that the model got.
    """
    groups, outputs = defaultdict(list), dict[int, Tensor]()
    has_tangents = _torch.in_forward_mode() and not _torch.in_func_transform()
    for result in results if _torch.is_eager() or has_tangents else ():
        if result.layout == torch.strided and not result.is_nested and result.numel():
            groups[_torch.storage_id(result)].append(result)
    arguments = {_torch.storage_id(copy): (source, copy) for source, copy in moved_arguments}
    for storage, group in groups.items():
        if storage in arguments:
            new_base, base = arguments[storage]
            if (new_base.shape, new_base.stride()) != (base.shape, base.stride()):
                continue
        else:
            bases = [*group, *map(_torch.view_base, group)] if len(group) > 1 else []
            bases.sort(key=lambda x: (not x.requires_grad, _torch.is_view(x)))
            if (found := next((x for x in bases if all(_lies_in(y, x) for y in group)), None)) is None:
                continue
            base, new_base = found, outputs.setdefault(id(found), send(found))
        for result in group:
            if result is base or not _lies_in(result, base):
                continue
            same_values = partial(view_like, result, new_base, start=int(base.storage_offset()))
            is_view = _torch.view_base(result) is base
            if not has_tangents and (not result.requires_grad or (is_view and not _gradient_is_used(result, results))):
                outputs[id(result)] = same_values(detached=not result.requires_grad)
            else:  # Its gradient or tangent is needed, so it gets its own node, and shares only the memory.
                outputs[id(result)] = send(result)
                outputs[id(result)].data = same_values(detached=True)
                if has_tangents and result.requires_grad:
                    watch_result(outputs[id(result)])
    return {id(result): outputs[id(result)] if id(result) in outputs else send(result) for result in results}
