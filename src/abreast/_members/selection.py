"""Rearranges an ensemble's members in place: new member j is old member `indices[j]`.

All that can fail is done first, and gives a list of edits that only assign. So an error changes nothing.
"""

from __future__ import annotations

import gc
import signal
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, increment_version
from torch.nn.parallel import DistributedDataParallel

from abreast import _torch
from abreast._dispatch.shell import memory_id
from abreast._members.inner_state import with_wrappers
from abreast._members.objects import Merger, PerMember
from abreast._members.trunks import own_shared
from abreast._split.parameters import Dealt, blocks_of, dealt_from, leaf_like, rows_from, select
from abreast._split.partition import even
from abreast._stacked import absence
from abreast._stacked.tensor import Stacked, marks_of, wrap
from abreast._state.modules import MODULE_INTERNALS, TENSOR_TABLES, assign, modules_of, object_names
from abreast._state.objects import ObjectMap

Edit = Callable[[], Any]


def rows_of(stack: Tensor, indices: Sequence[int]) -> Tensor:
    return rows_from(stack, indices) if isinstance(stack, Dealt) else select(stack, indices).contiguous()


def with_gradients(stack: Tensor) -> list[int]:
    """The rows of a plain stack that have a gradient."""
    if not stack.is_leaf or stack.grad is None:
        return []
    mask = absence.present(stack, stack.grad.to_dense())
    return list(range(len(stack))) if mask is None else mask.nonzero().flatten().tolist()


class Selection:
    """The `edits` that rearrange the module `root`, which has `total` members and the `shared` objects."""

    def __init__(self, root: nn.Module, total: int, shared: list[Any], indices: Sequence[int]) -> None:
        self.total, self.indices = total, indices
        self.edits: list[Edit] = []
        #: By id, the tensors that get other rows and stay the same objects.
        self.stacks: dict[int, Tensor] = {}
        # By the id of their memory: stacks that an attribute may be a view of, and what is to hold their new rows.
        self._owners: dict[int, tuple[Tensor, Tensor]] = {}
        modules = modules_of(root)
        named = [pair for m in modules for table in TENSOR_TABLES for pair in getattr(m, table).items()]
        tensors = [x for _, x in named if x is not None]
        common = {id(x) for module in modules for x in own_shared(module)}
        for name, stack in named:
            if stack is not None and id(stack) not in common and id(stack) not in self.stacks:
                self._take(stack, name)
        self._known = [(x, x) for x in (*shared, *with_wrappers(root), *tensors)]
        self._copiers = [ObjectMap(_copy, self._known, copying=True, thorough=True) for _ in indices]
        self._take_attributes(modules)
        _refuse_ddp(self.stacks)

    def _take(self, stack: Tensor, name: str) -> None:
        if stack.shape[:1] != (self.total,):
            raise RuntimeError(
                f"The ensemble's {name!r} has shape {list(stack.shape)}, but must have a leading axis of {self.total}, "
                "one row a member. Stack the members' values."
            )
        self.stacks[id(stack)] = stack
        rows = rows_of(stack, self.indices)
        if isinstance(stack, Dealt):
            return self._take_dealt(stack, rows)
        # With the same memory, a compiled step goes on being replayed.
        in_place = len(rows) == len(stack) and stack.is_contiguous() and not stack.is_inference()
        self._owners.setdefault(memory_id(stack), (stack.data, stack.data if in_place else rows))
        had = set(with_gradients(stack))
        members = [place for place, index in enumerate(self.indices) if index in had]
        grad = rows_of(stack.grad.to_dense(), self.indices) if members else None  # type: ignore[union-attr]
        self.edits.append(partial(_replace, stack, rows, in_place, grad, members))

    def _take_dealt(self, stack: Dealt, rows: Any) -> None:
        """A slot keeps its piece, with any hooks on that. One that has had no member gets a new piece."""
        own = [block[row] for block, piece in blocks_of(stack) for row in with_gradients(piece)]
        had, old = set().union(*stack.group.objects(own)), dict(zip(stack.slots, stack.pieces, strict=True))
        grads: Any = None if had.isdisjoint(self.indices) else stack.grad if own else torch.zeros_like(stack.detach())
        grads, pieces = None if grads is None else rows_from(grads, self.indices).pieces, []
        for at, (slot, (block, values)) in enumerate(zip(rows.slots, blocks_of(rows), strict=True)):
            pieces.append(piece := old.pop(slot) if slot in old else leaf_like(values[:0].clone(), stack.pieces[0]))
            members = [place for place, row in enumerate(block) if self.indices[row] in had]
            in_place = len(rows) == len(stack) and piece.is_contiguous() and not piece.is_inference()
            self.edits.append(partial(_replace, piece, values, in_place, grads[at] if members else None, members))
        self.edits += [partial(_replace, piece, piece.detach()[:0].clone(), False, None, []) for piece in old.values()]
        if len(rows) != len(stack):
            self.edits.append(lambda: stack.become(dealt_from(stack.group, even(len(rows), stack.group.size), pieces)))

    def _take_attributes(self, modules: list[nn.Module]) -> None:
        mapper = ObjectMap(self._select, self._known, thorough=True)
        for state in map(vars, modules):
            tables = [(state, [name for name in object_names(state) if name not in MODULE_INTERNALS])]
            for table, keys in tables + [(state[key], list(state[key])) for key in _torch.CALL_HOOKS]:
                for key in keys:
                    if (new := mapper(table[key])) is not table[key]:
                        self.edits.append(partial(assign, table, key, new))

    def _select(self, value: Any) -> Any:
        if isinstance(value, PerMember):
            items = [
                value[index] if self.indices.index(index) == place else self._copiers[place](value[index])
                for place, index in enumerate(self.indices)
            ]
            # Members that are left with one value can run fused again.
            merged = Merger((id(x) for x, _ in self._known), None)(items)
            return PerMember(items) if isinstance(merged, PerMember) else merged
        if type(value) is not Stacked:
            return value
        new = wrap(self._stack_for(value.stack))
        vars(new).update(marks_of(value))
        return _torch.as_parameter(new) if isinstance(value, nn.Parameter) else new

    def _stack_for(self, stack: Tensor) -> Tensor:
        """A new tensor, as the user may hold the old. But an optimizer may hold a leaf, and a view must stay one."""
        if stack.is_leaf and stack.requires_grad and id(stack) not in self.stacks:
            self._take(stack, "attribute")
        if id(stack) in self.stacks:
            return stack
        if isinstance(stack, Dealt):
            return rows_of(stack, self.indices)
        old, new = self._owners.get(memory_id(stack), (None, stack))
        if old is not None and old.is_contiguous() and (old.dtype, old.stride(0)) == (stack.dtype, stack.stride(0)):
            offset = new.storage_offset() + stack.storage_offset() - old.storage_offset()
            return new.as_strided((len(new), *stack.shape[1:]), stack.stride(), offset)
        rows = rows_of(stack, self.indices)
        if stack.is_contiguous():
            self._owners.setdefault(memory_id(stack), (stack, rows))
        return rows


def _refuse_ddp(stacks: Container[int]) -> None:
    """DDP hangs on the nodes that `_replace` retires, and would stop averaging without a word."""

    def is_held() -> bool:
        kinds: Any = (DistributedDataParallel, *DistributedDataParallel.__subclasses__())
        wrappers = [x for x in gc.get_referrers(*kinds) if issubclass(type(x), kinds) and "reducer" in vars(x)]
        return any(id(parameter) in stacks for wrapper in wrappers for parameter in wrapper.parameters())

    if torch.distributed.is_available() and torch.distributed.is_initialized() and is_held():
        gc.collect()
        if is_held():
            raise RuntimeError(
                "select_members cannot change an Ensemble that is inside torch's DistributedDataParallel. Delete that "
                "wrapper first and make it again afterwards, or use abreast.DataParallel."
            )


def _copy(value: Any) -> Any:
    if isinstance(value, PerMember) or not isinstance(value, Tensor):
        return value
    copy = value.detach().clone().requires_grad_(value.requires_grad and value.is_leaf)
    return nn.Parameter(copy, value.requires_grad) if isinstance(value, nn.Parameter) else copy


def _replace(stack: Tensor, rows: Tensor, in_place: bool, grad: Tensor | None, members: list[int]) -> None:
    data = stack.data.copy_(rows) if in_place else rows
    if stack.is_leaf:
        stack.grad = None
    else:
        stack.detach_()
    if stack.requires_grad:
        # Old graphs keep the node that adds to `.grad`, and it knows the old shape. Another dtype gets a new node.
        get_gradient_edge(stack).node.register_prehook(_refuse_old_graph)
        stack.data = rows.new_empty(0, dtype=torch.float32 if rows.dtype is not torch.float32 else torch.float16)
    stack.data = data
    increment_version(stack)
    absence.forget(stack)
    if grad is not None:
        stack.grad = grad
        if len(members) < len(grad) or absence.recorded_members(stack) is not None:
            absence.set_present(stack, members)


def _refuse_old_graph(grads: Any) -> NoReturn:
    raise RuntimeError(
        "This backward pass is for a call from before select_members, so its gradients are of other members. Call "
        "backward first, or call the ensemble again."
    )


class LostMembers(Sequence[int]):
    """Takes the place of a subset's indices once the ensemble has another number of members."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> NoReturn:
        raise RuntimeError(
            "This subset was made before select_members changed the number of members, so its indices mean nothing "
            "now. Make it again."
        )


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of the block, so that no member is left with some of another's weights."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    caught: list[Any] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)


def views_of(lock: Any) -> Iterator[dict[str, Any]]:
    """The attributes of an ensemble and of each of its subsets, which all hold its `lock`."""
    return (x for x in gc.get_referrers(lock) if type(x) is dict and x.get("_lock") is lock and "_indices" in x)
