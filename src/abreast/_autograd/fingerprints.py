"""Notices writes that autograd does not, such as `weight.data.mul_(2)` between forward and backward.

A `Fingerprint` is a few sums of a tensor's values. A `Watch` has one compared as a backward pass begins, but only if
that pass differentiates the call that the watch belongs to. Other passes never wait for a device because of it.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import graph
from abreast._explain.report import warn_once


def is_readable(tensor: Tensor) -> bool:
    """Whether a `Fingerprint` can be taken."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return is_dense and not _torch.has_own_kernels(tensor) and not _torch.in_func_transform()


class Fingerprint:
    """The sum of each row of a tensor and, `with_norm`, its norm. Taking them does not make the host wait."""

    __slots__ = ("sums", "tensor", "with_norm")

    def __init__(self, tensor: Tensor, *, with_norm: bool = True) -> None:
        with _torch.no_interception():
            self.tensor, self.with_norm = tensor.detach(), with_norm
            self.sums = self.current_sums()

    def current_sums(self) -> Tensor:
        values = torch.view_as_real(self.tensor.resolve_conj()) if self.tensor.is_complex() else self.tensor
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        if not values.is_floating_point() or values.element_size() == 1:
            values = values.to(dtype)
        if self.tensor.ndim < 2:  # Without a norm, the sum of a vector says too little, so each element is a row.
            values = values.reshape(1, -1) if self.with_norm else values.reshape(-1, 1)
        rows = values.sum(tuple(range(1, values.ndim)), dtype=dtype)
        return torch.cat([rows, torch.linalg.vector_norm(values, dtype=dtype)[None]]) if self.with_norm else rows


def changed(prints: Iterable[Fingerprint]) -> list[Fingerprint]:
    """Those whose tensors have other values by now. It waits once for each device."""
    return _start_comparing(prints)()


def _start_comparing(prints: Iterable[Fingerprint]) -> Callable[[], list[Fingerprint]]:
    """Returns a function that gives what `changed` would now. That waits for no work that is queued after this call."""
    groups, started = defaultdict(list), []
    for each in prints:
        groups[each.sums.device].append(each)
    with _torch.no_interception():
        for device, group in groups.items():
            before, now = torch.cat([x.sums for x in group]), torch.cat([x.current_sums() for x in group])
            same, arrival = before.isclose(now, 0, 0, equal_nan=True), None
            if device.type != "cpu":
                same, arrival = same.to("cpu", non_blocking=True), torch.Event(device)
                arrival.record(torch.accelerator.current_stream(device))
            started.append((group, same, arrival))

    def finish() -> list[Fingerprint]:
        found = []
        with _torch.no_interception():
            for group, same, arrival in started:
                if arrival is not None and not arrival.query():
                    arrival.synchronize()
                if not same.all():
                    by_tensor = same.split([len(each.sums) for each in group])
                    found += [each for each, rows in zip(group, by_tensor, strict=True) if not rows.all()]
        return found

    return finish


_watches: dict[int, Watch] = {}  # By the id of the tensor, for as long as that lives.


class Watch:
    """Acts if `values` have changed when a backward pass begins that differentiates the call that made `tensor`."""

    #: Whether `on_change` must run before the pass does. If not, the host waits for the comparison only afterwards.
    acts_first = False

    def __init__(self, tensor: Tensor, values: Fingerprint) -> None:
        _torch.reroute_backward(_backward)
        self.tensor = weakref.ref(tensor, partial(_watches.pop, id(tensor)))
        self.values, self.version = values, _torch.version(values.tensor)
        #: The call's nodes have lower numbers than this.
        self.end: float = _torch.next_node_number()
        self.is_from_backward = _torch.backward_task() != -1
        _watches[id(tensor)] = self

    def is_in_pass(self, request: _torch.Backward) -> bool | None:
        """Whether the running pass differentiates the call, or None if the engine cannot tell."""
        return _will_reach(self.tensor(), request)

    def prepare(self, tensor: Tensor) -> bool:
        """Whether to compare. After a write that it can see, autograd raises by itself."""
        return _torch.version(self.values.tensor) == self.version

    def on_change(self, request: _torch.Backward) -> None:
        raise NotImplementedError


def _will_reach(tensor: Tensor | None, request: _torch.Backward) -> bool | None:
    """None for a frozen tensor, which has no node, and in a pass for named inputs, which skips nodes."""
    if tensor is None or not tensor.requires_grad or request.inputs:
        return None
    return _torch.will_run(_torch.edge_of(tensor)[0])


class _Alias(torch.autograd.Function):
    """The identity. Its result is not a view, so views of it keep it alive."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class _Weight(Watch):
    """For an alias of a weight that has copies on other devices. It lives for as long as autograd has saved it."""

    def on_change(self, request: _torch.Backward) -> None:
        # A pass frees the tensors that it has read, unless it retains the graph.
        if (alias := self.tensor()) is None or (request.retain_graph and _may_have_read(request, alias)):
            raise RuntimeError(
                f"A weight of shape {tuple(self.values.tensor.shape)} was changed between forward and backward, "
                "through .data or by a fused optimizer. Some devices still had its old values, so discard the "
                "gradients of this pass. Change the weight after backward, or run forward again."
            )


def _may_have_read(request: _torch.Backward, alias: Tensor) -> bool:
    return alias.grad_fn is None or alias.grad_fn in graph.walk(graph.nodes_of(request.roots))


def watched_alias(weight: Tensor) -> Tensor:
    """`weight`, with no copy. A backward pass that reads other values in it raises. Pass it to `end_call` later."""
    alias = _Alias.apply(weight)
    _Weight(alias, Fingerprint(alias, with_norm=False)).end = math.inf
    return alias


def end_call(alias: Tensor | None) -> None:
    """Note that the call that made `alias` has ended."""
    if (watch := _watches.get(id(alias))) is not None:
        watch.end = _torch.next_node_number()


def accept(alias: Tensor | None) -> None:
    """Take the present values of `alias` as the right ones, as the copies have followed a write."""
    if alias is not None and isinstance(watch := _watches.get(id(alias)), _Weight):
        watch.values, watch.version = Fingerprint(alias, with_norm=False), _torch.version(alias)


class _Result(Watch):
    """For a result that is a copy, where one device would have returned a parameter or a view."""

    def __init__(self, copy: Tensor) -> None:
        super().__init__(copy, Fingerprint(copy, with_norm=False))
        leaves = map(_torch.leaf_of, graph.first_parents(copy.grad_fn))
        self._leaf = next((weakref.ref(leaf) for leaf in leaves if leaf is not None), self.tensor)
        self._is_new = True

    def is_in_pass(self, request: _torch.Backward) -> bool | None:
        """The loss need not use the copy itself, as after `model.get_weight().data.zero_()`."""
        is_new, self._is_new = self._is_new, False
        if _torch.version(self.values.tensor) != self.version or _will_reach(self._leaf(), request):
            return True
        return None if is_new or request.inputs else False  # An old result must not cost a walk at every step.

    def prepare(self, tensor: Tensor) -> bool:
        """Any write matters, also `copy.data = other`. One that was moved or resized cannot be compared."""
        before = self.values.tensor
        if (tensor.device, tensor.shape, tensor.dtype) != (before.device, before.shape, before.dtype):
            return False
        self.values.tensor, self.version = tensor.detach(), _torch.version(tensor)
        return True

    def on_change(self, request: _torch.Backward) -> None:
        warn_once(
            f"A result of shape {tuple(self.values.tensor.shape)} was written to, but it is a copy of a sharded "
            "parameter or of a view, so the write acts as it would on a clone(). Write to the original instead.",
            category=UserWarning,
        )


def watch_result(copy: Tensor) -> None:
    """Have a backward pass through the model warn if the caller has written to `copy`, as the original misses that."""
    if is_readable(copy) and (_torch.is_eager() or (_torch.in_forward_mode() and not _torch.in_func_transform())):
        _Result(copy)


def _in_running_pass(watches: Sequence[Watch], request: _torch.Backward, *, is_nested: bool) -> list[Watch]:
    """Those whose calls the running pass differentiates."""
    answers = {watch: watch.is_in_pass(request) for watch in watches}
    found = [watch for watch in watches if answers[watch]]
    unknown = [watch for watch in watches if answers[watch] is None]
    if not unknown or is_nested:
        return found
    # A graph that was made after a call ended is not that call's. The walk ends at the first node that is old enough,
    # which is usually near the loss.
    oldest, first_end = math.inf, min(watch.end for watch in unknown)
    for node in graph.walk(graph.nodes_of(request.roots)):
        if (number := _torch.node_number(node)) < oldest and graph.parents(node):  # A leaf's node has no real number.
            oldest = number
            if oldest < first_end:
                break
    return found + [watch for watch in unknown if oldest < watch.end]


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    if not _watches or _torch.in_func_transform():
        return run(request)
    is_nested = _torch.backward_task() != -1
    # A reentrant checkpoint differentiates at once what it has just recomputed, so nothing can have changed.
    watches = [watch for watch in _watches.copy().values() if not (is_nested and watch.is_from_backward)]
    due: dict[Fingerprint, Watch] = {}
    comparisons: list[Callable[[], list[Fingerprint]]] = []
    # The watches may be of calls that have nothing to do with a step that abreast.compile is looking at.
    unrecorded: Any = _torch.no_dispatch_modes if _torch.is_watched() else nullcontext
    lock = threading.Lock()  # Roots on several devices start on several threads.

    def begin(_: Any) -> None:
        """The engine tells which nodes it will run only from inside the pass, so this is a hook on the roots."""
        with lock, _torch.no_interception(), unrecorded():
            if comparisons:
                return
            for watch in _in_running_pass(watches, request, is_nested=is_nested):
                if (tensor := watch.tensor()) is not None and watch.prepare(tensor):
                    due[watch.values] = watch
            comparisons.append(_start_comparing(values for values, watch in due.items() if not watch.acts_first))
            for values in changed(values for values, watch in due.items() if watch.acts_first):
                due[values].on_change(request)

    with ExitStack() as hooks:
        with _torch.no_interception():
            for node in graph.nodes_of(request.roots):
                hooks.enter_context(node.register_prehook(begin))
        grads = run(request)
    with unrecorded():
        for finish in comparisons:
            for values in finish():
                due[values].on_change(request)
    return grads
