"""Micro-batches with the whole batch's answer: a pipeline, with the split transform of `split.py` on top of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._dispatch.stack import SPLIT, no_modes, suspended
from abreast._explain.report import warn_once
from abreast._microbatches.op_log import UNSEEN_STATE
from abreast._microbatches.separate import joined
from abreast._microbatches.sliced_argument import SlicedArgument
from abreast._microbatches.split import MicrobatchSplit
from abreast._ops.op import Op
from abreast._placement.run import routing
from abreast._placement.run.call_io import CallIO
from abreast._placement.run.module_calls import cleanup
from abreast._placement.run.pipeline import Forecast, Pipeline
from abreast._placement.run.placement import Placement, is_opaque
from abreast._placement.run.shared import shared_state
from abreast._split.group import cut_up, put_together
from abreast._split.partition import even
from abreast._split.tensor import Split, from_pieces
from abreast._state.batch_axis import Batch
from abreast._state.contents import parts_of, refill
from abreast._state.snapshot import Snapshot
from abreast._state.tree import TreeMap, leaves

_REPEATED = (
    "forward runs once for each micro-batch, and abreast cannot put {} back in between, so the micro-batches may see "
    "other values than the whole batch would. Keep such state in an attribute of the model, or read it outside and "
    "pass the value in."
)


class ExactPipeline(Pipeline):
    """Runs the user's function once for each micro-batch, each time from the same state, and joins the results."""

    def __init__(
        self, placement: Placement, forecast: Forecast, split: MicrobatchSplit, stage: torch.device | None = None
    ) -> None:
        super().__init__(placement, forecast, stage)
        self.split = split
        self._persistent: dict[int, str] = {}  # The name of each tensor that outlasts a micro-batch, by storage.
        self._statistics: set[int] = set()  # The storages of BatchNorm's running statistics.

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), self.split.active():
            yield

    def run(self, func: Callable[..., Any], io: CallIO, output_device: torch.device) -> Any:
        with shared_state(self.placement.model).exclusive(self.placement.tensors):
            return super().run(func, io, output_device)

    def backward_factory(self) -> Callable[[], ExactPipeline]:
        placement, stage, split = self.placement, self.stage, self.split.backward_factory()
        return lambda: ExactPipeline(placement, {}, split(), stage)

    def plain(self, op: Op) -> Any:
        if op.name in routing.METADATA or (op.args and isinstance(op.args[0], Tensor) and op.args[0].is_meta):
            return op.run()
        for storage in map(_torch.storage_id, op.written()):
            if storage in self._statistics:
                norm = f"The BatchNorm with {self._persistent[storage]}, as batch_norm in training mode,"
                self.split.group.refuse_statistics(norm)
            if storage in self._persistent and op.name != "requires_grad_":
                self.split.group.refuse_repeat(f"{op.name} changes {self._persistent[storage]} in place")
        return super().plain(op)

    def module(self, module: nn.Module, op: Op) -> Any:
        if is_opaque(module) and any(isinstance(x, Split) for x in op.tensors()):
            return op.run()
        return super().module(module, op)

    def _prepare(self, arguments: Any) -> None:
        split, batch = self.split, Batch(arguments)
        with_rows = batch.with_rows()
        first, axis = with_rows[0]
        split.rows = even(first.shape[axis], split.group.size)
        # Integers stay whole until they enter a layer, so that the model may still look at masks and lengths.
        is_sliced = first.is_floating_point() and first.layout == torch.strided
        split.sliced = SlicedArgument(self, first, list(split.rows.rows.values()), axis) if is_sliced else None
        others = [tensor for tensor in batch.tensors if tensor is not first or not is_sliced]
        whole = with_rows[1:] if is_sliced else with_rows
        split.from_batch.update(x.untyped_storage() for x, _ in whole if x.layout == torch.strided)
        self._persistent = {_torch.storage_id(x): name for name, x in self._persistent_tensors(others)}
        norms = [module for module in self.placement.modules if isinstance(module, _torch.NormWithStatistics)]
        self._statistics = {_torch.storage_id(x) for norm in norms for x in norm.buffers(recurse=False)}
        self.start(arguments)

    def run_function(self, op: Op) -> Any:
        with no_modes():
            self._prepare((op.args, op.kwargs))
        method = getattr(op.func, "__name__", "forward")
        snapshot = Snapshot([self.placement.model, op.args, op.kwargs], method, lambda x: isinstance(x, Shell))
        results, changes, changed = [], [], None
        is_done, missed = False, set[str]()
        with cleanup(lambda: None if is_done else snapshot.restore()):
            for slot in range(self.split.group.size):
                if slot:
                    snapshot.restore(changed)
                    missed.update(snapshot.missed(logs=False))
                results.append(self._run_one(op, slot))
                changed = snapshot.changed()
                changes.append({id(each): (each, _keys_and_items(each)) for each, _ in changed})
                contents = [content for _, content in changes[-1].values()]
                self._refuse_new_weights(contents)
                self._order_in_backward([results[-1], contents])
            with no_modes(), suspended():
                # Tensors that the model has stored, such as a state for its next call, are joined like results.
                keys = [key for key in changes[-1] if all(key in each for each in changes)]
                stored = [[each[key][1] for each in changes] for key in keys]
                result, *contents = joined(list(zip(results, *stored, strict=True)), self._join)
                for tensor in _split_or_plain(contents):
                    self.new_output(tensor, tensor.device)  # So that the caller can ask for its gradient.
                if self.split.sliced is not None:
                    self.split.sliced.finish(self._join)
            for key, content in zip(keys, contents, strict=True):
                refill(changes[-1][key][0], dict(zip(*content, strict=True)))
            is_done = True
        if missed:
            warn_once(_REPEATED.format(", ".join(sorted(missed))), category=RuntimeWarning)
        return result

    def _run_one(self, op: Op, slot: int) -> Any:
        self.split.start(slot)
        group = self.split.group
        with no_modes():
            sliced, pairs = self.split.sliced, []
            if sliced is not None:
                pairs.append(sliced.take(slot, lambda piece: from_pieces(group, sliced.axis, self.split.rows, [piece])))
                if name := self._persistent.get(_torch.storage_id(sliced.tensor)):
                    self._persistent[_torch.storage_id(pairs[0][1])] = name
            input_map = TreeMap(lambda x: sliced.given[-1] if sliced is not None and x is sliced.tensor else x)
            args, kwargs = input_map((op.args, op.kwargs))
        with self.argument_copies.tracking(pairs), self.microbatch([piece for _, piece in pairs]):
            result = op.func(*args, **kwargs)
        if group.refusal is not None:  # The model caught this error, so it took a path that the whole batch would not.
            raise RuntimeError(group.refusal)
        if not self.split.log.is_complete():
            group.refuse("A micro-batch ran fewer operations than the first", UNSEEN_STATE)
        with no_modes():
            return input_map.write_back(lambda x: x)(result)

    def _join(self, column: Sequence[Any]) -> Any:
        first = column[0]
        if isinstance(first, Split):
            assert first.axis is not None
            layout: dict[str, Any] = {"axis": first.axis, "partition": first.partition}
            pieces = [x.pieces[0] for x in column]
            return self.join_parts(pieces, partial(put_together, **layout), partial(cut_up, **layout))
        if isinstance(first, Tensor) and all(x.grad_fn is not None for x in column):
            # Each micro-batch has computed the same value, and has a part of its gradient.
            count, whole = len(column), column[-1].clone()
            return self.join_parts(column, sum, lambda grad: [*[torch.zeros_like(grad)] * (count - 1), grad], whole)
        return column[-1]  # It has no batch axis, and is the same in every micro-batch.

    def _refuse_new_weights(self, contents: list[list[Any]]) -> None:
        layers = [x for _, items in contents for x in items if isinstance(x, nn.Module)]
        weights = [*(p for x in layers if x not in self.placement.modules for p in x.parameters()), *leaves(contents)]
        if any(isinstance(x, nn.Parameter) and not self.placement.is_parameter(x) for x in weights):
            self.split.group.refuse("The model makes new parameters in each micro-batch", "Let it make them beforehand")

    def _order_in_backward(self, outcome: Any) -> None:
        with no_modes():
            splits = [tensor for tensor in _split_or_plain(outcome) if isinstance(tensor, Split)]
            for x, piece in zip(splits, self.ordered_in_backward([x.pieces[0] for x in splits]), strict=True):
                x.pieces = [piece]

    def _persistent_tensors(self, arguments: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tensors that outlast a micro-batch, each with a name for errors."""
        yield from (("an argument", tensor) for tensor in arguments)
        for prefix, module in self.placement.model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and not isinstance(value, Split):
                    yield repr(f"{prefix}.{name}".lstrip(".")), value
        yield from ((repr(name), tensor) for name, tensor in self.placement.tensors.items())


def _split_or_plain(value: Any) -> list[Tensor]:
    """The tensors in `value`. A stacked tensor is replaced by the [N, ...] tensor that it holds."""
    return [part for x in leaves(value) for part in (x.parts() if isinstance(x, Shell) and x.level > SPLIT else [x])]


def _keys_and_items(value: Any) -> list[list[Any]]:
    """Two lists, which are joined by position. So the keys may differ between micro-batches, as a cache's do."""
    parts = parts_of(value) or {}
    return [list(parts), list(parts.values())]
