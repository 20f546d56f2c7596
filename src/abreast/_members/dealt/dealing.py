"""Where the tensors of an ensemble with `devices` lie, and what `to` and loading do to that."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._devices import CPU, as_devices, move, send
from abreast._explain.report import warn_once
from abreast._members import training, trunks
from abreast._members.dealt.replicas import Replicas, count_writes
from abreast._members.objects import DeepMap, PerMember, stacked_in
from abreast._members.stacking import Stacks
from abreast._split.parameters import Dealer, Dealt, deal, leaf_like, turn_into, whole
from abreast._split.partition import even
from abreast._stacked.tensor import Stacked
from abreast._state.modules import TENSOR_TABLES, modules_of, object_names

Convert = Callable[[Tensor], Tensor]


class Dealing:
    """What an ensemble and its subsets know of their devices."""

    def __init__(self, dealer: Dealer) -> None:
        self.dealer, self.replicas = dealer, Replicas()
        #: Where `to` has put all members, when that is not the kind of device that they are dealt over.
        self.moved_to: torch.device | None = None
        #: The name of a tensor that is still on `meta`, if there is one.
        self.lacking: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "replicas": Replicas()}

    def place(self, stacks: Stacks, *, allocate: bool = False) -> None:
        """Deal each stack that is not dealt, and put the trunk on the first device. `allocate` those on `meta` too."""

        def placed(x: Tensor, is_shared: bool) -> Tensor:
            if isinstance(x, Dealt) or (x.is_meta and not allocate):
                return x
            if not is_shared:
                return deal(x, self.dealer) if x.layout == torch.strided and x.shape[:1] == (stacks.total,) else x
            if x.device == home:
                return x
            return leaf_like(torch.empty_like(x, device=home) if x.is_meta else send(x.detach(), home), x)

        home, self.moved_to = self.dealer.home, None
        _replace(stacks, placed)
        self.place_own_tensors(stacks)
        for x in trunks.shared_tensors(stacks.root).values() if len(set(self.dealer.devices)) > 1 else ():
            count_writes(x)  # Before anyone can keep its `.data`.
        self.lacking = next(_on_meta(stacks.root), None)
        training.dealt_ensembles.add(stacks.root)

    def place_own_tensors(self, stacks: Stacks) -> None:
        """Bring each member its attributes' tensors that could not be stacked. An optimizer may hold a leaf."""
        modules, owners = modules_of(stacks.root), even(stacks.total, self.dealer.size).owners
        known = [(x, x) for x in (*stacks.shared, *modules)]

        def moved(device: torch.device, x: Tensor) -> Tensor:
            return x if type(x) is not Tensor or x.requires_grad or x.is_meta else send(x, device)

        for state in map(vars, modules):
            for name in (name for name in object_names(state) if isinstance(state[name], PerMember)):
                devices = [self.moved_to or self.dealer.devices[owner] for owner in owners]
                own = [DeepMap(partial(moved, at), known)(x) for x, at in zip(state[name], devices, strict=True)]
                if any(map(operator.is_not, own, state[name])):
                    state[name] = PerMember(own)

    def restore(self, stacks: Stacks) -> None:
        """After unpickling, which leaves the stacks whole, on the CPU."""
        try:
            as_devices(self.dealer.devices)
        except ValueError as error:
            warn_once(
                f"The Ensemble stays on the CPU, since it was saved with other devices. {error}", category=UserWarning
            )
            self.moved_to = CPU
            stacks.root.cpu()
        else:
            self.place(stacks)

    def with_its_trunk(self, member: nn.Module, row: int, total: int) -> nn.Module:
        """A copy of a member, with all of it on the device that has that member."""
        if self.moved_to is None and self.lacking is None:
            move(member, lambda _: self.dealer.devices[even(total, self.dealer.size).owners[row]])
        return member

    def align_trunk(self, root: nn.Module) -> None:
        """Give every process the trunk of the first."""
        for tensor in {id(x): x for x in trunks.shared_tensors(root).values()}.values():
            self.dealer.align(tensor)

    def convert(self, stacks: Stacks, fn: Convert, apply: Callable[[Convert], Any]) -> None:
        """Do `to` or its kin, by `apply`. A move to the kind of device that the members are on leaves them."""
        devices = self.dealer.devices
        main = next((device for device in devices if device.type != "cpu"), devices[0])
        target = fn(torch.empty(1, device=self.moved_to or main)).device
        self.replicas.clear()
        if target.type != main.type:
            _replace(stacks, lambda x, _: whole(x, target) if isinstance(x, Dealt) else x)
            self.moved_to = target
            self.place_own_tensors(stacks)
            apply(fn)
            return

        def by_pieces(x: Tensor) -> Tensor:
            if not isinstance(x, Dealt):
                return fn(x) if x.is_meta else send(fn(x), x.device)
            return x.with_parts([by_pieces(piece) for piece in x.pieces])

        # Torch raises here for a move from `meta`, and not for `to_empty`.
        self.place(stacks, allocate=any(_on_meta(stacks.root)) and not fn(torch.empty(1, device="meta")).is_meta)
        apply(by_pieces)

    def before_loading(self, stacks: Stacks, state: Mapping[str, Any], prefix: str) -> None:
        """Make room for a checkpoint's values, in members that were built on `meta`."""
        if self.moved_to is not None or self.lacking is None:
            return
        root = stacks.root
        named = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
        loaded = {id(x) for name, x in named if getattr(state.get(prefix + name), "shape", None) == x.shape}
        if missing := [name for name, x in named if x.is_meta and id(x) not in loaded]:
            raise RuntimeError(
                f"The members are on meta, and the checkpoint has no values for {missing[:3]}, or none of their "
                f"shape for {stacks.total} members. If it leaves them out, call ensemble.to_empty(device=...), set "
                "them, and then load."
            )
        self.place(stacks, allocate=True)

    def check_has_values(self) -> None:
        if self.lacking is not None:
            raise RuntimeError(
                f"The members' {self.lacking!r} is on meta, and has no values. Call ensemble.load_state_dict; or call "
                "ensemble.to_empty(device=...), and then fill the members with apply or load_member."
            )


def _on_meta(root: nn.Module) -> Iterator[str]:
    return (name for name, x in (*root.named_parameters(), *root.named_buffers()) if x.is_meta)


def _replace(stacks: Stacks, new: Callable[[Tensor, bool], Tensor]) -> None:
    """Put `new(x, is_shared)` in the place of each of the members' tensors. Parameters stay the same objects."""
    modules, made = modules_of(stacks.root), dict[int, tuple[Tensor, Tensor]]()

    def once(x: Tensor, is_shared: bool = False) -> Tensor:
        if id(x) not in made:
            other = new(x, is_shared)
            if other is not x and isinstance(x, nn.Parameter):
                turn_into(x, other)
            made[id(x)] = x, x if isinstance(x, nn.Parameter) else other
        return made[id(x)][1]

    with torch.inference_mode(False):
        for module in modules:
            shared = trunks.shared_names(module)
            for table in (getattr(module, key) for key in TENSOR_TABLES):
                table.update({name: once(x, name in shared) for name, x in table.items() if x is not None})
        attributes = [vars(module)[name] for module in modules for name in object_names(vars(module))]
        for x in stacked_in(attributes, [(value, value) for value in (*stacks.shared, *modules)])[0]:
            if type(x) is Stacked:
                x.hold(once(x.stack))
