"""The transform of a DataParallel call. Beyond the rules, it splits plain batches and serves sharded parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import made_current
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._split.backward import is_built_in, opaque_on_splits, watched
from abreast._split.base import SplitBase
from abreast._split.exact_types import explaining_type_checks
from abreast._split.fallback import fallback
from abreast._split.fetching import Fetcher
from abreast._split.functions import run_split, way_to_run
from abreast._split.group import Group
from abreast._split.opaque import is_per_device
from abreast._split.orders import known_orders, note_order
from abreast._split.redraws import Redraws
from abreast._split.rules import plain
from abreast._split.tensor import Split, scattered
from abreast._split.writes import Mirror, MirroredAliases, moved, plain_buffer
from abreast._state.tree import leaves


class SplitTransform(SplitBase):
    """`batch` is the batch's size, if known, and `dim` its axis."""

    #: False if the call cannot work on split tensors. Everything then runs on the home device.
    splits = True
    #: Whether each rank has passed only its own rows, under `batch="local"`.
    has_local_rows = False
    #: Set if FSDP shards the model over ranks. It cannot serve a backward pass inside a call.
    fsdp: Any = None
    #: Set inside a Function that restores generators, unless home is the CPU.
    redraws: Redraws | None = None

    def __init__(self, group: Group, batch: int | None = None, dim: int = 0, sharded: bool = False) -> None:
        super().__init__()
        self.group, self.batch, self.dim, self.sharded = group, batch, dim, sharded
        self.everyone = group.devices
        #: Weak references to the indices that have an `Order`.
        self.ordered: list[Any] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """`active`, for a call or a recomputation. As the block ends, it drops its caches and mirrors."""
        _torch.on_buffer_registration(plain_buffer)
        self.shards, self.gathers_buffers = self.group.devices if self.sharded else (), True
        try:
            modules = self.buckets.modules if self.buckets else ()
            with made_current(self.group.home), explaining_type_checks(modules), self.active():
                yield
            self.copies.update_saved(counted_too=bool(_torch.saved_tensor_hooks()))
        finally:
            for aliases in (aliases for alias_sets in self.arguments.values() for aliases in alias_sets):
                if not isinstance(aliases, Mirror):
                    aliases.leave()
            self.arguments.clear()
            self.copies.clear()
            if self.buckets is not None:
                self.buckets.clear()
        for message, where in self.refused:
            caught = "The model caught an error from abreast, so it may have taken another path than on one device"
            warn_once(f"{caught}: {message}", where, UserWarning)

    def argument(self, tensor: Tensor, axis: int) -> Split:
        """The caller's tensor, split. For the length of the call, a write to either reaches the other."""
        x = scattered(self, self.group, tensor, axis, self.partition(self.group, tensor.shape[axis]))
        x.aliases = MirroredAliases(tensor, x.with_parts(x.pieces))
        self.arguments.setdefault(_torch.storage_id(tensor), []).append(x.aliases)
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            vars(x).update({name: value for name, value in vars(tensor).items() if not hasattr(x, name)})
        return x

    def accepts(self, rows: int) -> bool:
        """Whether to split an axis of `rows` of a batch that the model made itself."""
        return rows > 1 and self.splits

    def plain(self, op: Op) -> Any:
        entry = plain.rules.get(op.func)
        return self.run_plain(op) if entry is None else entry.rule(op)

    def run_rule(self, op: Op) -> Any:
        if self.redraws and op.is_random():
            with self.redraws.drawing(self.group.home):
                return super().run_rule(op)
        return super().run_rule(op)

    shelled = run_rule

    def opaque(self, op: Op, owner: Any) -> Any:
        if any(isinstance(x, Split) for x in op.tensors()):
            if way := way_to_run(op, owner):
                return run_split(op, owner, way)
            with self.redraws.drawing(self.group.home) if self.redraws and is_per_device(owner) else nullcontext():
                return self.without_copies(opaque_on_splits(op, owner))
        if self.group.is_one_process:
            op = watched(op, owner)
        devices = {x.device for x in op.tensors()} & {*self.shards} if self.shards and not is_built_in(owner) else ()
        if len(devices) > 1:
            return super().opaque(op.like(self._run_at_home, (op,), {}), owner)
        with made_current(*devices) if devices else nullcontext():
            return super().opaque(op, owner)

    def _run_at_home(self, op: Op) -> Any:
        """Run opaque code on sharded parameters, and carry over what it writes to their copies."""
        away = {id(x): x for x in op.tensors() if x.device in self.shards and x.device != self.group.home}
        copies = {key: moved(x, self.group.home) for key, x in away.items()}
        mirrors = [Mirror(away[key], copy) for key, copy in copies.items()]
        with self.noting_writes() as writes:
            result = op.run(lambda x: copies.get(id(x), x))
        for mirror, copy in zip(mirrors, copies.values(), strict=True):
            if mirror.catch_up(self, written=_torch.storage_id(copy) in writes):
                self.wrote(mirror.source)  # type: ignore[arg-type]
        return result

    def nested(self, op: Op) -> Any:
        if any(isinstance(tensor, Split) for tensor in leaves((op.args, op.kwargs))):
            return fallback(op, name="a wrapper inside DataParallel", opaque=True)
        return super().nested(op)

    def maker(self) -> Callable[[], SplitTransform]:
        """Makes transforms with this one's settings, and does not keep this one alive."""
        return partial(SplitTransform, self.group, self.batch, self.dim, self.sharded)

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        anew, waited, splits, aranges = self.maker(), self.waited, self.splits, dict(self.aranges)
        redraws, orders = self.redraws and Redraws(self.redraws.seen, is_forward=False), known_orders(self)
        fetching = self.fetcher and partial(Fetcher, self.fetcher.size, self.fetcher.devices)

        def again() -> AbstractContextManager[None]:
            transform = anew()
            transform.waited, transform.splits, transform.aranges = waited, splits, dict(aranges)
            transform.redraws = redraws
            for index, order in orders:
                note_order(transform, index, order)
            transform.fetcher = fetching(transform.copies) if fetching else None
            return transform.running()

        return again
