"""Stacks members that arrive one at a time, so that no device ever holds more than its share of them."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast._devices import send
from abreast._members import checks, stacking, trunks
from abreast._members.dealt.dealing import Dealing
from abreast._members.objects import PerMember
from abreast._split.parameters import Dealer, dealt_from, leaf_like, rows_from, turn_into
from abreast._split.partition import Partition, even
from abreast._stacked.overlaps import same_values
from abreast._state.modules import TENSOR_TABLES, modules_of


def _is_plain(value: Any) -> bool:
    """Whether `value` is a number, or one for each member. Names and paths may well differ between ranks."""
    items = value if isinstance(value, PerMember) else [value]
    return all(isinstance(item, (int, float)) for item in items)


class Staging:
    """`members` are copies on `meta`, which can be stacked at no cost. `finish` then gives the stacks their values.

    Of an iterator's members the number is not known, so they wait on the slots in rotation.
    """

    def __init__(self, dealer: Dealer, given: Iterable[Any], shared: Iterable[str] | str | None) -> None:
        self._dealer, self._shared = dealer, shared
        self._blocks = even(len(given), dealer.size).owners if isinstance(given, Sized) else None
        self.members: list[nn.Module] = []
        self._owners: list[int] = []
        # What stands for each tensor of the user's; and by the id of that, its values if this process has any.
        self._stand_ins, self._values = WeakIdKeyDictionary(), dict[int, Tensor]()
        self._without_values: set[int] = set()
        self._trunk: dict[str, Tensor] = {}

    def add(self, member: nn.Module) -> None:
        index = len(self.members)
        checks.check_member(member, index)
        for name, module in () if self._dealer.is_one_process else member.named_modules():
            if isinstance(module, nn.SyncBatchNorm):
                raise TypeError(
                    f"Member {index}'s {name!r} is a SyncBatchNorm, which would mix the statistics of different ranks' "
                    "members. Leave out convert_sync_batchnorm: each member sees its whole batch."
                )
        self._owners.append(index % self._dealer.size if self._blocks is None else self._blocks[index])
        named = dict([*member.named_parameters(), *member.named_buffers()])
        if index == 0 and self._shared is not None:
            self._trunk = {x: named[x] for x in trunks.Trunk([member], self._shared).names if x in named}
        for name in self._trunk.keys() & named.keys():
            self._stand_ins.setdefault(named[name], self._for_trunk(named[name], self._trunk[name]))
        self.members.append(stacking.with_tensors(member, self._stand_in))

    def _for_trunk(self, tensor: Tensor, first: Tensor) -> Tensor:
        """A trunk keeps its values, so that it can be compared. Equal copies of it become one."""
        is_alike = (tensor.shape, tensor.dtype, tensor.requires_grad) == (first.shape, first.dtype, first.requires_grad)
        if tensor is first or (is_alike and (tensor.is_meta or same_values(tensor, send(first, tensor.device)))):
            return first
        return leaf_like(send(tensor.detach(), first.device), tensor)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor not in self._stand_ins:
            self._stand_ins[tensor] = leaf_like(torch.empty_like(tensor, device="meta"), tensor)
        stand_in, slot = self._stand_ins[tensor], self._owners[-1]
        if tensor.is_meta:
            self._without_values.add(id(stand_in))
        elif stand_in.is_meta and id(stand_in) not in self._values and self._dealer.holds(slot):
            device = tensor.device if self._blocks is not None else self._dealer.devices[slot]
            self._values[id(stand_in)] = send(tensor.detach(), device)
        return stand_in

    def finish(self, stacks: stacking.Stacks) -> Dealing:
        """`stacks` were made from `members`. A tensor that all of those had on `meta` stays there."""
        root, dealing, done = stacks.root, Dealing(self._dealer), set[int]()
        constants = [{key: x for key, x in vars(m).items() if _is_plain(x)} for m in modules_of(root)]
        self._dealer.agree("builds an Ensemble", (constants, [(name, x.shape) for name, x in root.named_parameters()]))
        for module, *own in zip(modules_of(root), *map(modules_of, self.members), strict=True):
            for table in TENSOR_TABLES:
                for name, stack in getattr(module, table).items():
                    if stack is not None and stack.is_meta and id(stack) not in done:
                        done.add(id(stack))
                        column = [getattr(each, table)[name] for each in own]
                        self._fill(stack, column, name, is_shared=name in trunks.shared_names(module))
        dealing.place(stacks)
        dealing.align_trunk(root)
        return dealing

    def _fill(self, stack: Tensor, column: list[Tensor], name: str, *, is_shared: bool) -> None:
        dealer, lacking = self._dealer, [id(x) in self._without_values for x in column]
        if all(lacking):
            return
        if any(lacking):
            raise ValueError(
                f"Member {lacking.index(True)} has its {name!r} on meta, but member {lacking.index(False)} has values "
                "for it. Build all members on meta, or none."
            )
        if is_shared:  # Another process gets the values of the first's.
            values = self._values.get(id(column[0]), torch.empty_like(column[0], device=dealer.home))
            return turn_into(stack, leaf_like(send(values, dealer.home, copy=True), stack))
        partition, pieces = Partition.owned_by(self._owners), []
        for slot in dealer.slots(partition):
            device = dealer.devices[slot]
            own = [x for x, owner in zip(column, self._owners, strict=True) if owner == slot]
            pieces.append(piece := torch.empty(len(own), *stack.shape[1:], dtype=stack.dtype, device=device))
            for row, x in zip(piece, own, strict=True):
                row.copy_(send(self._values[id(x)], device))
        for x in column:
            self._values.pop(id(x), None)
        dealt = dealt_from(dealer, partition, pieces)
        if partition is not even(len(column), dealer.size):
            dealt = rows_from(dealt, range(len(column)))
        turn_into(stack, leaf_like(dealt, stack))
