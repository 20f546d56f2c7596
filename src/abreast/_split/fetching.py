"""Under `shard=True`: fetches each weight as an operation needs it, frees it soon after, and does so again in backward.

What an operation has saved of a copy is replaced by a `_Loan`, which knows how to make that copy again. A copy that is
kept in some other way, as by the user's saved-tensor hooks, only takes memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd import graph
from abreast._autograd.copies import Copies
from abreast._devices import CPU, send
from abreast._dispatch.shell import flatten
from abreast._state.tree import leaves

# Copies of this share of the model stay after their operation, so that a short loop fetches its weights once.
_KEPT = 1 / 16
# A tensor that is no parameter counts as a weight if it has this share of the model's bytes, as a computed weight has.
_LARGE = 1 / 1024
_FETCHED = "abreast.fetched"  # A key of `node.metadata`.


class _InGraph:
    """Lives for as long as one call's part of the autograd graph."""


_graphs: weakref.WeakSet[_InGraph] = weakref.WeakSet()


def _backward(run: Callable[..., Any], request: _torch.Backward) -> Any:
    """On one thread the devices go through the layers together, and their gradients are summed in a fixed order."""
    if not _graphs:
        return run(request)
    with torch.autograd.set_multithreading_enabled(False):
        return run(request)


class Fetcher:
    """Serves one call of a model of `size` bytes, whose batch is on `devices`."""

    def __init__(self, size: int, devices: Sequence[torch.device], copies: Copies) -> None:
        self.size, self.devices, self._copies = size, list(dict.fromkeys(devices)), copies
        self._in_graph = _InGraph()
        # The weights that have copies, by id, the least recently used first.
        self._held: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        # Each weight and copy that the running operation has been given, and the number of its first node.
        self._given: list[tuple[Tensor, Tensor]] = []
        self._first_node = 0

    def serves(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a weight. Vectors are too small to be worth a copy each, and travel in buckets."""
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.ndim < 2:
            return False
        return isinstance(_torch.view_base(tensor), nn.Parameter) or tensor.nbytes >= self.size * _LARGE

    def fetch(self, weight: Tensor, device: torch.device) -> Tensor:
        """`weight` on `device`. A parameter goes to all devices at once, since a copy waits for its source's work."""
        if device not in self._copies.made_from(weight):
            for target in self.devices if isinstance(weight, nn.Parameter) else [device]:
                node: Any = self._copies.on(weight, target).grad_fn
                if node is not None and target != weight.device:
                    node.metadata[_FETCHED] = self._mark()
        copy = self._copies.on(weight, device)
        self._held.pop(id(weight), None)
        self._held[id(weight)] = weakref.ref(weight), weight.nbytes
        if _torch.is_view(copy):  # It came in a bucket, before `.data =` made it a weight.
            return copy
        if not self._given:
            self._first_node = _torch.next_node_number()
        self._given.append((weight, copy))
        return copy

    def _mark(self) -> _InGraph:
        _torch.reroute_backward(_backward)
        _graphs.add(self._in_graph)
        return self._in_graph

    def free(self, result: Any, lasting: Callable[[Tensor], Tensor], *, is_operator: bool) -> None:
        """An operator, or else some of the user's code, has ended. Backward will fetch from `lasting(weight)`."""
        if not self._given:
            return
        given, self._given = self._given, []
        results, may_be_packed = flatten(leaves(result))[0], not is_operator or bool(_torch.saved_tensor_hooks())
        with _torch.no_interception():
            nodes = filterfalse(self._is_older, graph.walk([y.grad_fn for y in results], self._is_older))
            saved = [each for node in nodes for each in _torch.saved_by(node, may_be_packed=may_be_packed)]
            self._lend(saved, given, lasting)
        total = sum(size for _, size in self._held.values())
        while total > self.size * _KEPT:
            reference, size = self._held.pop(next(iter(self._held)))
            total -= size
            if (weight := reference()) is not None:
                self._copies.release(weight)

    def _is_older(self, node: Any) -> bool:
        return _torch.node_number(node) < self._first_node

    def _lend(self, slots: list[Any], given: list[tuple[Tensor, Tensor]], lasting: Callable[[Tensor], Tensor]) -> None:
        """Put a loan in the place of each of the `given` copies that the operation has saved, itself or as a view."""
        by_storage, loans = {_torch.storage_id(copy): (weight, copy) for weight, copy in given}, dict[int, _Loan]()
        for slot, saved in slots:
            weight, copy = by_storage.get(_torch.storage_id(saved), (None, None))
            if weight is None or copy is None or saved.dtype != copy.dtype or saved.is_conj() or saved.is_neg():
                continue
            if id(weight) not in loans:
                loans[id(weight)] = _Loan(weight, lasting(weight), copy.stride(), self._copies, self._mark())
            slot.register_hooks(partial(loans[id(weight)].pack, saved is copy), _Saved.unpack)


class _Loan:
    """The copies of one weight that one operation has saved. `source` has the values that backward is to read."""

    def __init__(self, weight: Tensor, source: Tensor, strides: Sequence[int], copies: Copies, mark: _InGraph) -> None:
        self._weight, self._copies, self._mark = weakref.ref(weight), weakref.ref(copies), mark
        # After `source.data = other`, a view that was saved still has the old memory.
        self._source, self._memory, self._strides = source, source.detach(), strides
        self._version, self._task = _torch.version(source), -1
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def pack(self, is_whole: bool, tensor: Tensor) -> _Saved:
        view = None if is_whole else (tensor.shape, tensor.stride(), tensor.storage_offset())
        saved = _Saved(self, tensor.device, view)
        self._saved.add(saved)
        return saved

    def fetch(self, wanted: _Saved) -> Tensor:
        """The tensor for `wanted`. In a backward pass, the operation's other nodes get theirs too, before any runs."""
        if (now := _torch.version(self._source)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"weight of shape {tuple(self._memory.shape)} is at version {now}; expected version {self._version} "
                "instead. Change the weight after backward, or run forward again."
            )
        task, made = _torch.backward_task(), dict[tuple[torch.device, bool], Tensor]()
        is_first, self._task = task not in (-1, self._task), task
        for saved in sorted(self._saved, key=lambda each: str(each.device)) if is_first else [wanted]:
            if (key := (saved.device, saved.view is None)) not in made:
                made[key] = self._copy(*key)
            saved.ready = saved.occasion(), made[key] if saved.view is None else made[key].as_strided(*saved.view)
        if is_first:
            _torch.after_backward(partial(_forget, self._saved))
        return wanted.unpack()

    def _copy(self, device: torch.device, is_whole: bool) -> Tensor:
        copy = send(self._source.detach() if is_whole else self._memory, device, copy=True)
        if not is_whole and copy.stride() != self._strides:
            copy = copy.new_empty_strided(copy.shape, self._strides).copy_(copy)
        if torch.is_grad_enabled() and (weight := self._weight()) is not None:  # This pass's own graph may save it.
            (self._copies() or Copies()).note_saved(weight, copy)
        return copy


class _Saved:
    """Stands for one tensor that a node has saved: a copy on `device`, or the `view` of one."""

    def __init__(self, loan: _Loan, device: torch.device, view: tuple[Any, ...] | None) -> None:
        self.loan, self.device, self.view = loan, device, view
        #: The tensor, from when it is fetched until it is read, after the `occasion` that it is good for.
        self.ready: tuple[Any, Tensor] | None = None

    def occasion(self) -> tuple[int, torch.Stream | None]:
        """The running pass, and the device's stream. A node that runs on another would not wait for the copy."""
        return _torch.backward_task(), None if self.device == CPU else torch.accelerator.current_stream(self.device)

    def unpack(self) -> Tensor:
        ready, self.ready = self.ready, None
        if ready is not None and ready[0] == self.occasion():
            return ready[1]
        with _torch.no_interception():
            return self.loan.fetch(self)


def _forget(unread: weakref.WeakSet[_Saved]) -> None:
    for saved in unread:
        saved.ready = None
