"""What a DataParallel keeps and does under torchrun."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU, Device
from abreast._dispatch.shell import flatten
from abreast._distributed import regions, sync_batch_norm
from abreast._distributed.agreement import agree
from abreast._distributed.checks import indices, lists
from abreast._distributed.checks.index_values import Origin, warn_of_shared
from abreast._distributed.checks.metrics import watch_metrics
from abreast._distributed.collectives import broadcast
from abreast._distributed.digests import checksums, digest
from abreast._distributed.draws import drawing_alike, states_of
from abreast._distributed.fsdp import FullyShard
from abreast._distributed.gradients import correct_whole_tensors
from abreast._distributed.group import RankGroup, ranks_of
from abreast._distributed.launch import connect, launched, own_device
from abreast._distributed.local_rows import join_rows, unscale_late
from abreast._distributed.padding import Fills, Padding
from abreast._distributed.paths import Path, replaced
from abreast._distributed.reducer import Reducer
from abreast._distributed.results import OwnResults
from abreast._distributed.samples import Samples
from abreast._distributed.saving import save_whole
from abreast._distributed.sharded import check_shardable, is_sharded
from abreast._distributed.transform import RankTransform
from abreast._distributed.undo import saved_state
from abreast._distributed.world import SECOND_TRY
from abreast._explain.report import warn_once
from abreast._split.arguments import Arguments
from abreast._split.call import Call
from abreast._split.partition import Partition
from abreast._split.tensor import Split
from abreast._state.modules import is_wrapper
from abreast._state.tree import leaves

# Comparing the ranks' weights takes a pass over them, so it is done at the first few calls and then now and again.
_FIRST_CALLS, _EVERY = 3, 100
# Seconds that a rank waits for the others to fail too. If they do not, the error is of its own rows.
_PATIENCE = 30.0


def check_batch(batch: str) -> None:
    if batch not in ("whole", "local"):
        raise ValueError(f"batch must be 'whole' or 'local', but got {batch!r}.")


def group_for(devices: Iterable[Device] | None) -> RankGroup | None:
    """The ranks of this job, on this rank's choice of `devices`; None outside a job."""
    if not launched():
        return None
    device = own_device(devices)
    return ranks_of(connect(device), device)


def own_devices(
    model: nn.Module, devices: list[torch.device], output: torch.device | None, *, are_named: bool, shard: bool
) -> tuple[list[torch.device], torch.device | None]:
    """A wrapper's devices and output device. A rank takes one device, unless it is alone and the user named them."""
    group = group_for(devices if are_named else None)
    if group is None or (group.size == 1 and are_named):
        return devices, output
    if group.size > 1 and shard:
        check_shardable(model)
    return [group.home], group.home if output in devices else output


class Ranks:
    """A DataParallel's state on one rank. All ranks must make theirs together, and then have the weights of rank 0."""

    transform_class = RankTransform

    def __init__(self, group: RankGroup, model: nn.Module, *, local: bool, shard: bool, pad: Fills) -> None:
        self.group, self.world, self.model, self.local = group, group.world, model, local
        self.world.latest_batch = "local" if local else "whole"
        #: Attributes that have been set on the wrapper since the last call.
        self.assigned: dict[str, Any] = {}
        # The kinds of call, the lists and the uses of indices that have passed their checks.
        self._checked: set[Any] = set()
        # What the calls so far have shown of padded lengths, and of lists among the arguments and the results.
        self._fills, self._axes = pad if local else {}, dict[Any, Any]()
        self.are_samples, self._list_lengths = dict[Path, bool](), dict[Path, int | None]()
        self._calls, self._kinds, self._is_lazy = 0, Counter[Any](), False
        self._known: list[nn.Parameter] = []
        self._broadcast_weights()
        sync_batch_norm.adapt(model, self.world.size)
        self.fsdp = FullyShard(model, self.world, group.home) if shard else None
        self.reducer = self.fsdp or Reducer(self.world)
        self._watch()

    def run_inside(self, shards: Any) -> None:
        """Parts of the model are sharded, and `shards` acts as one `FullyShard` for them all."""
        if isinstance(self.reducer, Reducer):  # FSDP takes no turns, so a bucket could overtake it on some ranks.
            self.fsdp, self.reducer.overlaps = shards, False

    def _state(self) -> dict[str, Tensor]:
        tensors = itertools.chain(self.model.named_parameters(), self.model.named_buffers())
        made = [
            (name, tensor) for name, tensor in tensors if not nn.parameter.is_lazy(tensor) and not is_sharded(tensor)
        ]
        return {f"{name}{i or ''}": part for name, tensor in made for i, part in enumerate(flatten([tensor])[0])}

    def _broadcast_weights(self) -> None:
        state = self._state()
        forms = {name: f"{x.dtype}{list(x.shape)}{', trained' * x.requires_grad}" for name, x in state.items()}
        arguments = Arguments(lambda: None, (), {}, 0, {})
        agree(self.world, f"wraps a {type(self.model).__name__}", arguments, local=None, assigned=forms)
        for tensor in state.values():
            broadcast(tensor, self.world, via=self.group.home)  # It may have yet to be placed.

    def _watch(self) -> list[nn.Parameter]:
        """Have the reducer follow the model. Returns the parameters of which every rank has a copy."""
        if isinstance(self.reducer, FullyShard):
            return []
        parameters = flatten(list(self.model.parameters()))[0]  # The parts of a weight that a plan has cut.
        parameters = [p for p in parameters if not is_sharded(p)]
        made = [p for p in parameters if not nn.parameter.is_lazy(p)]
        self._is_lazy = len(made) < len(parameters)
        self.reducer.watch(made)
        return made

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = self.reducer.syncing
        self.reducer.set_syncing(False)
        try:
            yield
        finally:
            self.reducer.set_syncing(before)

    def run(self, path: Sequence[str], call: Call) -> Any:
        """Run `call` on all ranks. `path` names its method, as in ("encoder", "forward")."""
        if self.fsdp is not None and path[-1] == "save_pretrained":
            return save_whole(self.world, call)
        if self.local and regions.innermost() is not None:
            raise RuntimeError(
                "A DataParallel with batch='local' was called inside another, where every plain tensor is the whole "
                "batch. Wrap only the outer model, or give the inner wrapper batch='whole'."
            )
        without_grad = [x for x in call.arguments.tensors if not x.requires_grad] if self.local else []
        try:
            result, transform = self._run_either_way(path, call)
        except Exception as error:
            self.world.report_error(error)
            raise
        if self._is_lazy:
            self._watch()
        parts = flatten(leaves(result))[0]
        for x in without_grad:
            if x.requires_grad and call.arguments.axis(x) is not None:
                unscale_late(x, parts, self.world)
        for part in parts:
            if part.grad_fn is not None:
                part.grad_fn.register_prehook(self._before_backward)
        if transform.weight_nodes:
            correct_whole_tensors(self.model, parts, self.group, transform.weight_nodes, transform.first_node)
        return result

    def _run_either_way(self, path: Sequence[str], call: Call) -> tuple[Any, RankTransform]:
        """Only the model can show what a list in doubt is. If it fails on one reading, the other is tried."""
        given, samples = call.arguments, Samples()
        modes = ["in eval mode"] * (not self.model.training) + ["under no_grad"] * (not torch.is_grad_enabled())
        what = " ".join([f"calls {type(self.model).__name__}.{'.'.join(path)}", *modes])
        if self.local:
            samples.choose(self.world, what, given, self._fills, self.are_samples)
        if not samples.in_doubt:
            return self._run(path, what, call, samples)
        restore = saved_state(self.model, path[-1], (given.args, given.kwargs), [CPU, self.group.home])
        try:
            return self._run(path, what, call, samples)
        except Exception as error:
            is_fault = isinstance(error, (torch.OutOfMemoryError, Warning)) or self.world.failed
            if is_fault or not self.world.all_reach(SECOND_TRY, _PATIENCE):
                raise
            restore()
            call.arguments = Arguments(given.function, given.args, given.kwargs, given.dim, given.dims)
            self.are_samples |= {each: each not in samples.lists for each in samples.in_doubt}
            try:
                return self._run_either_way(path, call)
            except Exception:
                for each in samples.in_doubt:
                    del self.are_samples[each]
                if samples.in_doubt.keys() <= samples.lists.keys():  # The first reading was the likely one.
                    raise error from None
                raise

    def _run(self, path: Sequence[str], what: str, call: Call, samples: Samples) -> tuple[Any, RankTransform]:
        self._kinds[kind := (*path, self.model.training, *_options(call.arguments))] += 1
        padding = Padding(self._fills, self.model, self._axes, kind, self._kinds[kind] <= _FIRST_CALLS)
        call.arguments, partitions, draws = self._joined(what, call.arguments, padding, samples)
        transform = self._transform(call.arguments, partitions)
        transform.made_sizes = padding.watcher(transform.rows)
        transform.read = set() if samples.in_doubt else None
        listed = list(samples.partitions().values()) if any(self.are_samples.values()) else None
        member_axes = self.model._member_axes if is_wrapper(self.model) else 0
        own = OwnResults(transform, member_axes, call.output, padding, listed, self._list_lengths)
        watch_metrics()
        with draws:
            result = transform.run(partial(call.run, transform, own if self.local and call.gather else None))
        samples.check_reads(call.arguments, transform.read or ())
        padding.hand_back()
        samples.warn_of_guesses(has_gathered=transform.has_gathered)
        return result, transform

    def _before_backward(self, _: Any) -> None:
        """Backward has reached a call's result."""
        if _torch.backward_has_inputs():
            self.world.pass_with_inputs = _torch.backward_task()
        if self.fsdp is not None:
            self.fsdp.begin()
        if self.fsdp is not self.reducer:
            self.reducer.begin()

    def _joined(
        self, what: str, arguments: Arguments, padding: Padding, samples: Samples
    ) -> tuple[Arguments, dict[int, Partition], Any]:
        """The arguments with lists joined and tensors padded, and what `_agree` returns."""
        aliases = padding.choose(replaced(arguments, samples.left_out()))
        rest = replaced(arguments, samples.left_out() | aliases)
        partitions, draws = self._agree(what, rest, padding)
        joined, tracked = samples.joined(self.group, rest)
        arguments = replaced(arguments, joined | aliases)
        arguments.ready |= tracked
        padding.pad(arguments, self.group.home)
        return arguments, partitions | samples.partitions(), draws

    def _agree(self, what: str, arguments: Arguments, padding: Padding) -> tuple[dict[int, Partition], Any]:
        """Compare the ranks' calls, weights and generators. Returns `agree`'s partitions, and the context for draws."""
        devices, parameters = [CPU, self.group.home], self._watch()
        self._calls += 1
        is_new, self._known = list(map(id, parameters)) != list(map(id, self._known)), parameters
        is_due = is_new or self._calls <= _FIRST_CALLS or self._calls % _EVERY == 0
        weights = digest(checksums(self._state().values() if is_due else ()))
        state = [self.world.serial, self.world.trail, weights, *states_of(devices)]
        assigned, self.assigned = self.assigned, {}
        partitions, columns = agree(
            self.world,
            what,
            arguments,
            local=self.local,
            state=[*state, *padding.shapes()],
            assigned=assigned,
            checked=self._checked,
            padded=padding.tensors,
        )
        serials, trails, all_weights, *generators = columns[: len(state)]
        self.world.check_trails(serials, trails)
        padding.learn(columns[len(state) :])
        if len(set(all_weights)) > 1:
            self._broadcast_weights()
            if not is_new:
                warn_once(
                    "The ranks' weights or buffers had come to differ, so all now have those of rank 0. Every rank "
                    "must take the same optimizer steps, with the same learning rate, and load the same checkpoints.",
                    category=UserWarning,
                )
        return partitions, drawing_alike(devices, generators)

    def _transform(self, arguments: Arguments, partitions: dict[int, Partition]) -> RankTransform:
        """The transform for a call. Under `batch="local"`, this also joins the arguments and sets up their checks."""
        world, dim, rows = self.world, arguments.dim, _batch(arguments, partitions) if self.local else None
        batch = arguments.batch if rows is None else rows.total
        transform = self.transform_class(self.group, world, batch, dim, rows, self.fsdp)
        if rows is None:
            return transform
        transform.sample_list = lists.check_arguments(arguments, partitions, rows, world, self._checked)
        names, in_entries = cache(arguments.names), arguments.in_entries()
        for x in arguments.tensors:
            are_integers = indices.are_integers(x)
            if (partition := partitions.get(id(x))) is None or (axis := arguments.axis(x)) is None:
                if type(x) is Tensor and x.ndim and are_integers and id(x) not in in_entries:
                    warn_of_shared(names()[id(x)], x, rows, self._checked)
                continue
            own = arguments.ready[id(x)] if id(x) in arguments.ready else arguments.move(x, self.group.home)
            arguments.ready[id(x)] = joined = join_rows(self.group, own, axis, partition)
            # A table of another length may have a column of indices among its floats, as a detector's targets do.
            if are_integers or (x.is_floating_point() and partition is not rows):
                name, passed = names()[id(x)], own if are_integers else None
                indices.set_origin(joined, Origin(name, world, list(partitions.values()), self._checked, passed))
                if are_integers and x.ndim == 1 and name not in self._checked:
                    transform.python_indices = indices.PythonIndices(rows, dim)
        return transform


def _batch(arguments: Arguments, partitions: dict[int, Partition]) -> Partition | None:
    """Who has which rows of the first tensor that has any, or else of the first joined list."""
    unnamed_first = sorted(arguments.tensors, key=lambda x: id(x) in arguments.named)
    splits = {id(x): x.group.by_rank(x.partition) for x in unnamed_first if isinstance(x, Split) and x.axis is not None}
    found = (partitions.get(id(x)) or splits.get(id(x)) for x in unnamed_first)
    return next((partition for partition in (*found, *partitions.values()) if isinstance(partition, Partition)), None)


def _options(arguments: Arguments) -> list[Any]:
    """What may decide which results a call has, as labels and `output_attentions` do."""
    values = [*enumerate(arguments.args), *sorted(arguments.kwargs.items())]
    return [(name, value is True) for name, value in values if value is not None]
