"""A call of an ensemble whose members are dealt over ranks: each runs its own, and learns what the others' gave."""

from __future__ import annotations

import io
import pickle
import random
import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._devices import CPU
from abreast._distributed.collectives import as_bytes, stacked_once
from abreast._distributed.group import RankGroup
from abreast._distributed.member_gradients import Entering, Leaving, check_weights, level_afterwards
from abreast._explain.report import warn_once
from abreast._split.parameters import Dealt, Visit
from abreast._stacked.tensor import Stacked, stack_or_plain, wrap
from abreast._state import seeds
from abreast._state.generators import PythonStates
from abreast._state.variables import Missing

# How many calls of each ensemble's methods have been searched for a weight from outside it, and how many are to be.
_searched: weakref.WeakKeyDictionary[nn.Module, Counter[str]] = weakref.WeakKeyDictionary()
_SEARCHES = 3


class _Entered(dict[int, Tensor]):
    """It keeps the tensors whose ids are its keys. A checkpoint reads it in backward, when others could have those."""

    def __init__(self, tensors: Sequence[Tensor], entered: Sequence[Tensor]) -> None:
        super().__init__(zip(map(id, tensors), entered, strict=True))
        self.tensors = tensors


class RankVisit(Visit):
    """An error inside the block is raised by `exchanged`, on every rank."""

    def __init__(
        self, group: RankGroup, root: nn.Module, method: str, tensors: Sequence[Tensor], generator: Any
    ) -> None:
        self._group, self._world, self._root, self._method = group, group.world, root, method
        if torch.is_grad_enabled() and _searched.setdefault(root, Counter())[method] < _SEARCHES:
            self.leaves = []
        self._error: Exception | None = None
        tracked = list({id(x): x for x in tensors if x.requires_grad and torch.is_grad_enabled()}.values())
        anchor = torch.empty(0, device=group.home, requires_grad=True)
        *entered, self._anchor = Entering.apply(group.world, anchor, *tracked)
        self.entered = _Entered(tracked, entered)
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

    def check_weights(self, results: list[Tensor], stacks: list[Tensor]) -> None:
        pieces = [piece for x in self._root.parameters() if isinstance(x, Dealt) for piece in x.pieces]
        check_weights(results, [*stacks, *pieces, *(self.leaves or ())])
        _searched[self._root][self._method] += any(x.requires_grad for x in results)

    def exchanged(self, outcomes: list[Any], changes: list[Any], known: list[Any]) -> tuple[Any, Any]:
        results, state = _Packer(known), _Packer(known)
        error = self._error
        try:
            packed = None if error else (results.packed(outcomes), [state.packed_change(x) for x in changes])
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
        if self._anchor.grad_fn is not None:
            self._anchor.grad_fn.register_prehook(partial(level_afterwards, self._world, weakref.ref(self._root)))
        return everyone

    def leaving(self, result: Tensor) -> Tensor:
        return Leaving.apply(self._world, result, self._anchor) if result.requires_grad else result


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
            form = value.shape if is_of_all else x.shape, x.dtype, x.requires_grad, x.device.type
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
        number, is_stacked, shape, dtype, requires_grad, kind = name
        if number not in made:
            x = torch.empty(shape, dtype=dtype, device="meta" if parts is None else kind)
            if parts is not None:
                as_bytes(x).copy_(parts[number])
            x.requires_grad_(requires_grad)
            made[number] = wrap(x) if is_stacked else x
        return made[number]

    unpickler = pickle.Unpickler(io.BytesIO(data))
    unpickler.persistent_load = load  # type: ignore[method-assign]
    return unpickler.load()
