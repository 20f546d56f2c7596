"""What a DataParallel keeps and does under torchrun."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast._devices import CPU, Device, send
from abreast._dispatch.shell import flatten
from abreast._dispatch.stack import current_transform
from abreast._distributed import indices, lists, places
from abreast._distributed.agreement import agree, names_of
from abreast._distributed.collectives import broadcast
from abreast._distributed.digests import checksums, digest
from abreast._distributed.doubts import Doubt
from abreast._distributed.draws import drawing_alike, states_of
from abreast._distributed.group import RankGroup, ranks_of
from abreast._distributed.index_checks import Origin, warn_of_shared
from abreast._distributed.local_rows import join_late, joined
from abreast._distributed.metrics import watch_metrics
from abreast._distributed.reducer import Reducer
from abreast._distributed.sharding import Shards, check_shardable, is_sharded
from abreast._distributed.shown import note_pass, settle_whole
from abreast._distributed.transform import RankTransform
from abreast._distributed.world import join, launched, own_device
from abreast._explain.report import warn_once
from abreast._split.arguments import Arguments
from abreast._split.partition import Partition
from abreast._split.scope import current_scope
from abreast._split.tensor import scattered
from abreast._split.transform import SplitTransform
from abreast._state.tree import leaves

# Comparing the ranks' weights takes a pass over them, so it is done at the first few calls and then now and again.
_FIRST_CALLS, _EVERY = 3, 100


def check_batch(batch: str) -> None:
    if batch not in ("whole", "local"):
        raise ValueError(f"batch must be 'whole' or 'local', but got {batch!r}.")


def check_model(model: nn.Module, *, shard: bool) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise TypeError(
                f"{name!r} is a SyncBatchNorm, which would count the batch once for each rank. Leave out "
                "convert_sync_batchnorm: under DataParallel, BatchNorm has the whole batch's statistics already."
            )
    if shard:
        check_shardable(model)


def group_for(devices: Iterable[Device] | None) -> RankGroup | None:
    """The ranks of this job, on this rank's choice of `devices`; None outside a job."""
    if not launched():
        return None
    device = own_device(devices)
    return ranks_of(join(device), device)


class Ranks:
    """Making one is a collective step, after which every rank has the weights of rank 0."""

    def __init__(self, group: RankGroup, model: nn.Module, *, local: bool, shard: bool) -> None:
        self.group, self.world, self.model, self.local = group, group.world, model, local
        self.world.batch = "local" if local else "whole"
        #: Attributes that have been set on the wrapper since the last call.
        self.assigned: dict[str, Any] = {}
        self._seen: set[int] = set()
        #: The lists and the uses of indices that have been seen not to be a rank's own.
        self._cleared: set[Any] = set()
        self._calls, self._is_lazy = 0, False
        self._known: list[nn.Parameter] = []
        self._same_weights()
        self.reducer: Reducer | Shards
        if shard:
            self.reducer = Shards(model, self.world, group.home)
        else:
            self.reducer = Reducer(self.world)
            self._watch()

    def _state(self) -> dict[str, Tensor]:
        tensors = itertools.chain(self.model.named_parameters(), self.model.named_buffers())
        return {name: tensor for name, tensor in tensors if not nn.parameter.is_lazy(tensor) and not is_sharded(tensor)}

    def _same_weights(self) -> None:
        state = self._state()
        forms = {name: f"{x.dtype}{list(x.shape)}{', trained' * x.requires_grad}" for name, x in state.items()}
        arguments = Arguments(lambda: None, (), {}, 0, {})
        agree(self.world, f"wraps a {type(self.model).__name__}", arguments, local=None, assigned=forms)
        for tensor in state.values():
            broadcast(tensor, self.world)

    def _watch(self) -> list[nn.Parameter]:
        """Have the reducer follow the model. Returns the parameters of which every rank has a copy."""
        if isinstance(self.reducer, Shards):
            return []
        parameters = list(self.model.parameters())
        made = [p for p in parameters if not nn.parameter.is_lazy(p)]
        self._is_lazy = len(made) < len(parameters)
        self.reducer.watch(made)
        return made

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.reducer.syncing = self.reducer.syncing, False
        try:
            yield
        finally:
            self.reducer.syncing = before

    def run(self, name: str, arguments: Arguments, body: Callable[[SplitTransform], Any]) -> Any:
        """Make the call `name`, of which `body` places the arguments, runs the model and returns the results."""
        if self.local and places.innermost() is not None:
            raise RuntimeError(
                "A DataParallel with batch='local' was called inside another, where every plain tensor is the whole "
                "batch. Wrap only the outer model, or give the inner wrapper batch='whole'."
            )
        untracked = [x for x in arguments.tensors if not x.requires_grad] if self.local else []
        try:
            call, draws = self._start(name, arguments)
            watch_metrics()
            with draws:
                result = call.perform(body)
        except Exception as error:
            self.world.blame(error)
            raise
        if self._is_lazy:
            self._watch()
        parts = flatten(leaves(result))[0]
        for x in untracked:
            if x.requires_grad and arguments.axis(x) is not None:
                join_late(x, parts, self.group.size)
        for part in parts:
            if part.grad_fn is not None:
                part.grad_fn.register_prehook(self._begin)
        if call.own_nodes:
            settle_whole(self.model, parts, call)
        return result

    def _begin(self, _: Any) -> None:
        """Backward has reached a call's result."""
        note_pass()
        self.reducer.begin()

    def _start(self, name: str, arguments: Arguments) -> tuple[RankTransform, AbstractContextManager[None]]:
        world, devices, fsdp = (
            self.world,
            [CPU, self.group.home],
            self.reducer if isinstance(self.reducer, Shards) else None,
        )
        parameters = self._watch()
        self._calls += 1
        modes = ["in eval mode"] * (not self.model.training) + ["under no_grad"] * (not torch.is_grad_enabled())
        what = " ".join([f"calls {type(self.model).__name__}{name}", *modes])
        is_new = len(parameters) != len(self._known) or any(map(lambda a, b: a is not b, parameters, self._known))
        is_due = is_new or self._calls <= _FIRST_CALLS or self._calls % _EVERY == 0
        self._known = parameters
        compared = self._state().values() if is_due else ()
        state = [digest(checksums(compared)), *states_of(devices)]
        assigned, self.assigned = self.assigned, {}
        partitions, states = agree(
            world, what, arguments, local=self.local, state=state, assigned=assigned, seen=self._seen
        )
        weights, *generators = zip(*states, strict=True)
        if len(set(weights)) > 1:
            self._same_weights()
            if not is_new:
                warn_once(
                    "The ranks' weights or buffers had come to differ, so all now have those of rank 0. Every rank "
                    "must take the same optimizer steps, with the same learning rate, and load the same checkpoints.",
                    category=UserWarning,
                )
        batch = _batch(arguments, partitions) if self.local else None
        call = RankTransform(self.group, arguments.batch if batch is None else batch.total, arguments.dim, batch, fsdp)
        if batch is not None:
            call.suspect = lists.suspect(arguments, partitions, batch, world.size, self._cleared)
            call.doubt = Doubt(batch, arguments.dim) if self._join(arguments, partitions, batch) else None
        return call, drawing_alike(devices, generators)

    def _join(self, arguments: Arguments, partitions: dict[int, Partition], batch: Partition) -> bool:
        """Make split tensors of the rank's own rows. Returns whether any is a vector of integers not yet cleared."""
        name_of, is_open = cache(partial(names_of, arguments)), False
        for x in arguments.tensors:
            if (partition := partitions.get(id(x))) is None:
                if type(x) is Tensor and x.ndim and indices.are_integers(x):
                    warn_of_shared(name_of()[id(x)], x, batch, self._cleared)
                continue
            rows, axis = arguments.move(x, self.group.home), arguments.axis(x)
            assert axis is not None
            arguments.ready[id(x)] = whole = joined(self.group, rows, axis, partition)
            # A table of another length may have a column of indices among its floats, as a detector's targets do.
            if indices.are_integers(x) or (x.is_floating_point() and partition is not batch):
                name, passed = name_of()[id(x)], rows if indices.are_integers(x) else None
                indices.mark(whole, Origin(name, self.world, (*partitions.values(),), self._cleared, passed))
                is_open |= passed is not None and x.ndim == 1 and name not in self._cleared
        return is_open


def _batch(arguments: Arguments, partitions: dict[int, Partition]) -> Partition | None:
    """Who has which rows of the first argument that has any."""
    unnamed_first = sorted(arguments.tensors, key=lambda x: id(x) in arguments.named)
    found = (partitions.get(id(x)) or getattr(x, "partition", None) for x in unnamed_first)
    return next((partition for partition in found if isinstance(partition, Partition)), None)


def split_over(group: RankGroup, tensor: Tensor, axis: int, batch: str | None) -> Tensor:
    """`abreast.split` in a job."""
    if current_transform() is None:  # Inside a call, every plain tensor is whole.
        arguments = Arguments(lambda tensor: None, (tensor,), {}, axis, {})
        local = (batch or group.world.batch) == "local"
        if partitions := agree(group.world, "calls abreast.split", arguments, local=local).partitions:
            rows, partition = send(tensor, group.home, copy=True), partitions[id(tensor)]
            origin = Origin("the tensor given to abreast.split", group.world, [partition], set(), rows)
            return indices.mark(joined(group, rows, axis, partition), origin if indices.are_integers(rows) else None)
    return scattered(group, tensor, axis, current_scope().partition(group, tensor.shape[axis]))
