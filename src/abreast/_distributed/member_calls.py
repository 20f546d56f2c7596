"""A call of an ensemble whose members are dealt over ranks: each runs its own, and learns what the others' gave."""

from __future__ import annotations

import io
import pickle
import random
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._autograd import graph
from abreast._devices import CPU, send
from abreast._distributed.collectives import as_bytes, own_share, stacked_once, summed_once
from abreast._distributed.group import RankGroup
from abreast._distributed.world import World
from abreast._explain.report import warn_once
from abreast._split.parameters import Dealt, Visit, blocks_of
from abreast._stacked import absence
from abreast._stacked.tensor import Stacked, stack_or_plain, wrap
from abreast._state import seeds
from abreast._state.generators import PythonStates
from abreast._state.variables import Missing

# How many calls of each ensemble have been searched for a weight from outside it, and how many are to be.
_searched: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_SEARCHES = 3


class _Entering(torch.autograd.Function):
    """The identity on what all members use. Backward sums the ranks' gradients. The last result leads to this node."""

    @staticmethod
    def forward(ctx: Any, world: World, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.world, ctx.forms = world, [(x.shape, x.dtype, x.device) for x in tensors]
        ctx.device = anchor.device
        return *(x.detach() for x in tensors), anchor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        flags = [0 if grad is None else 1 + grad.requires_grad for grad in grads[:-1]]
        columns = zip(*ctx.world.exchange(flags, "the gradients of what all members use"), strict=True) if flags else ()
        sums: list[Tensor | None] = []
        for grad, column, (shape, dtype, device) in zip(grads, columns, ctx.forms, strict=False):
            grad = torch.zeros(shape, dtype=dtype, device=device) if grad is None and any(column) else grad
            if grad is not None:
                grad = grad.to_dense() if grad.requires_grad or 2 not in column else grad.detach().requires_grad_()
                grad = send(summed_once(send(grad, ctx.device), ctx.world), device)
            sums.append(grad)
        return None, None, *sums


class _Leaving(torch.autograd.Function):
    """The identity on a whole result. Each rank's backward goes on to `_Entering`, even if none of its members ran."""

    @staticmethod
    def forward(ctx: Any, world: World, result: Tensor, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.world = world
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        return None, own_share(grad, ctx.world) if grad is not None and grad.requires_grad else grad, None


class RankVisit(Visit):
    """An error inside the block is raised by `exchanged`, on every rank."""

    def __init__(self, group: RankGroup, tensors: Sequence[Tensor], generator: Any) -> None:
        self._group, self._world = group, group.world
        self._error: Exception | None = None
        tracked = list({id(x): x for x in tensors if x.requires_grad and torch.is_grad_enabled()}.values())
        anchor = torch.empty(0, device=group.home, requires_grad=True)
        *entered, self._anchor = _Entering.apply(group.world, anchor, *tracked)
        self.entered = dict(zip(map(id, tracked), entered, strict=True))
        if generator is not None:
            warn_once(
                f"Under torchrun each rank's members draw from its own copy of the {type(generator).__name__} "
                "argument, so they get the same values as other ranks' members. Give each its own, with "
                "abreast.each([...]).",
                category=UserWarning,
            )

    def __enter__(self) -> RankVisit:
        """Each rank's members draw from streams of their own, and the ranks' own streams stay in step."""
        self._host, self._python, self._block = seeds.generators_of([CPU]), PythonStates(), ExitStack()
        self._block.enter_context(self._group.draws(self._world.rank))
        random.seed(seed := torch.initial_seed())
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(divmod(seed, 2**32))
        self._start = seeds.generators_of({CPU, self._group.home}), PythonStates()
        return self

    def __exit__(self, kind: Any, error: Any, _: Any) -> bool:
        states, python = self._start
        self._has_drawn = bool(python.moved()) or not seeds.same_states(
            states.values(), seeds.generators_of(states).values()
        )
        self._block.close()
        self._python.restore()
        self._error = error if isinstance(error, Exception) else None
        return self._error is not None

    def exchanged(self, outcomes: list[Any], changes: list[Any], known: list[Any], root: nn.Module) -> tuple[Any, Any]:
        results, state = _Packer(known), _Packer(known)
        error = self._error
        try:
            packed = (
                None if error else (results.packed(outcomes), [state.packed_change(x) for x in changes], not outcomes)
            )
            self._refuse_outside_weights(results.tensors, root)
        except Exception as raised:
            packed, error = None, raised
        sizes = [x.nbytes for x in results.tensors]
        message = error and f"{type(error).__name__}: {error}", packed, sizes, self._has_drawn
        messages = self._world.objects(message)
        for rank, (failure, *_) in enumerate(messages):
            if error or failure:
                raise error or RuntimeError(f"The members of rank {rank} raised {failure}")
        if not any(has_drawn for *_, has_drawn in messages):
            seeds.set_generators(self._host)
        own = torch.zeros(max(sum(sizes) for _, _, sizes, _ in messages), dtype=torch.uint8, device=self._group.home)
        for part, x in zip(own[: sum(sizes)].split(sizes), results.tensors, strict=False):
            part.copy_(as_bytes(x.detach()))
        everyone: tuple[list[Any], list[Any]] = [], []
        for rank, (row, (_, packed, sizes, _)) in enumerate(zip(stacked_once(own, self._world), messages, strict=True)):
            if rank != self._world.rank:
                parts = row[: sum(sizes)].split(sizes) if sizes else ()
                everyone[0].extend(_unpacked(packed[0], known, parts))
                everyone[1].extend(_unpacked(change, known, None) for change in packed[1])
            else:
                everyone[0].extend(outcomes)
                everyone[1].extend(changes)
        if any(packed[2] for _, packed, *_ in messages) and self._anchor.grad_fn is not None:
            level = partial(_level_gradients, self._world, weakref.ref(root))
            self._anchor.grad_fn.register_prehook(lambda _: _torch.after_backward(level))
        return everyone

    def _refuse_outside_weights(self, results: list[Tensor], root: nn.Module) -> None:
        nodes = [x.grad_fn for x in results if x.grad_fn is not None]
        if not nodes or _searched.setdefault(root, 0) >= _SEARCHES:
            return
        own = {id(piece) for parameter in root.parameters() for _, piece in blocks_of(parameter)}
        for node in graph.walk(nodes, lambda node: _torch.function_of(node) is _Entering):
            if isinstance(leaf := _torch.leaf_of(node), nn.Parameter) and id(leaf) not in own:
                raise RuntimeError(
                    f"The members use a parameter of shape {list(leaf.shape)} that is not the ensemble's, so under "
                    "torchrun its gradient would be that of one rank's members. Pass it as an argument, or make it a "
                    "part of the members and name it in shared=[...]."
                )
        _searched[root] += 1

    def leaving(self, result: Tensor) -> Tensor:
        return _Leaving.apply(self._world, result, self._anchor) if result.requires_grad else result


def _level_gradients(world: World, reference: weakref.ref[nn.Module]) -> None:
    """After a call in which some rank had no member. Code that asks for a `.grad` must take one path on all ranks."""
    root = reference()
    pieces = [x.pieces[0] for x in root.parameters() if isinstance(x, Dealt)] if root is not None else []
    flags = world.exchange([piece.grad is not None for piece in pieces], "the end of the ensemble's backward pass")
    for piece, column in zip(pieces, zip(*flags, strict=False), strict=False):
        if piece.grad is None and any(column):
            absence.give_empty_gradient(piece)


class OnAnotherRank:
    """Stands for a member's attribute that could not be sent here."""


class _Packer:
    """Pickles values without their `tensors`, and with each of `known` as its position."""

    def __init__(self, known: list[Any]) -> None:
        self._places = {id(value): place for place, value in enumerate([*known, Missing])}
        self.tensors: list[Tensor] = []
        self._forms: dict[int, Any] = {}

    def _name(self, value: Any) -> Any:
        if id(value) in self._places or not isinstance(value, Tensor):
            return self._places.get(id(value))
        if id(value) not in self._forms:
            x = stack_or_plain(value)
            is_of_all = type(value) is Stacked and isinstance(x, Dealt)  # It then stands for the member's own row.
            form = value.shape if is_of_all else x.shape, x.dtype, x.requires_grad, x.is_cpu
            self._forms[id(value)] = len(self.tensors), type(value) is Stacked and not is_of_all, *form
            self.tensors.append(x)
        return self._forms[id(value)]

    def packed(self, value: Any) -> bytes:
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = self._name  # type: ignore[method-assign]
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"Under torchrun the members' results go to all ranks, but one cannot be pickled: {error}. Return "
                "tensors, in lists, dicts or classes that can be imported."
            ) from error
        return file.getvalue()

    def packed_change(self, change: Any) -> bytes:
        try:
            return self.packed(change)
        except TypeError:
            return self.packed((*change[:-1], [OnAnotherRank()] * len(change[-1])))


def _unpacked(data: bytes, known: list[Any], parts: Sequence[Tensor] | None) -> Any:
    """`parts` are the bytes of the tensors. Without them, the tensors are on `meta`."""
    made: dict[int, Tensor] = {}

    def load(name: Any) -> Any:
        if isinstance(name, int):
            return known[name] if name < len(known) else Missing
        number, is_stacked, shape, dtype, requires_grad, is_cpu = name
        if number not in made:
            x = torch.empty(shape, dtype=dtype, device="meta" if parts is None else CPU if is_cpu else parts[0].device)
            if parts is not None:
                as_bytes(x).copy_(parts[number])
            x.requires_grad_(requires_grad)
            made[number] = wrap(x) if is_stacked else x
        return made[number]

    unpickler = pickle.Unpickler(io.BytesIO(data))
    unpickler.persistent_load = load  # type: ignore[method-assign]
    return unpickler.load()
