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
from abreast._microbatches.cuts import Cut
from abreast._microbatches.op_log import UNSEEN_STATE
from abreast._microbatches.separate import joined
from abreast._microbatches.split import MicrobatchSplit
from abreast._ops.op import Op
from abreast._placement.run import routing
from abreast._placement.run.crossing import Crossing
from abreast._placement.run.pipeline import Needs, Pipeline
from abreast._placement.run.placement import Placement, is_sealed
from abreast._placement.run.scopes import ending_with
from abreast._placement.run.shared import shared_by_calls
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
    """Runs the user's function once for each micro-batch, each time from the same state, and joins the outcomes."""

    def __init__(self, placement: Placement, needs: Needs, count: int) -> None:
        super().__init__(placement, needs)
        self.split = MicrobatchSplit(placement, count)
        self._state: dict[int, str] = {}  # By storage, the name of what must not be written once for each micro-batch.
        self._statistics: set[int] = set()  # Those among them that belong to a BatchNorm.

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), self.split.active():
            yield

    def run(self, func: Callable[..., Any], crossing: Crossing, home: torch.device) -> Any:
        with shared_by_calls(self.placement.model).alone(self.placement):
            return super().run(func, crossing, home)

    def successor(self) -> Callable[[], ExactPipeline]:
        placement, stage, split = self.placement, self.stage, self.split.successor()

        def make() -> ExactPipeline:
            pipeline = ExactPipeline(placement, {}, 1)
            pipeline.stage, pipeline.split = stage, split()
            return pipeline

        return make

    def plain(self, op: Op) -> Any:
        if op.name in routing.METADATA or (op.args and isinstance(op.args[0], Tensor) and op.args[0].is_meta):
            return op.run()
        for storage in map(_torch.storage_id, op.written()):
            if storage in self._statistics:
                norm = f"The BatchNorm with {self._state[storage]}, as batch_norm in training mode,"
                self.split.group.refuse_statistics(norm)
            if storage in self._state and op.name != "requires_grad_":
                self.split.group.refuse_repeat(f"{op.name} changes {self._state[storage]} in place")
        return super().plain(op)

    def module(self, module: nn.Module, op: Op) -> Any:
        if is_sealed(module) and any(isinstance(x, Split) for x in op.tensors()):
            return op.run()
        return super().module(module, op)

    def _prepare(self, arguments: Any) -> None:
        split, batch = self.split, Batch(arguments)
        with_rows = batch.with_rows()
        first, axis = with_rows[0]
        split.rows = even(first.shape[axis], split.group.size)
        # Integers stay whole until they enter a layer, so that the model may still look at masks and lengths.
        is_cut = first.is_floating_point() and first.layout == torch.strided
        split.cut = Cut(self, first, list(split.rows.rows.values()), axis) if is_cut else None
        others = [tensor for tensor in batch.tensors if tensor is not first or not is_cut]
        whole = with_rows[1:] if is_cut else with_rows
        split.from_batch.update(x.untyped_storage() for x, _ in whole if x.layout == torch.strided)
        self._state = {_torch.storage_id(x): name for name, x in self._state_tensors(others)}
        norms = [module for module in self.placement.modules if isinstance(module, _torch.NormWithStatistics)]
        self._statistics = {_torch.storage_id(x) for norm in norms for x in norm.buffers(recurse=False)}
        self.start(arguments)

    def run_function(self, op: Op) -> Any:
        with no_modes():
            self._prepare((op.args, op.kwargs))
        method = getattr(op.func, "__name__", "forward")
        snapshot = Snapshot([self.placement.model, op.args, op.kwargs], method, lambda x: isinstance(x, Shell))
        results, changes = [], []
        is_done, missed = False, set[str]()
        with ending_with(lambda: None if is_done else snapshot.restore()):
            for slot in range(self.split.group.size):
                if slot:
                    snapshot.restore()
                    missed.update(snapshot.missed(logs=False))
                results.append(self._run_one(op, slot))
                changes.append({id(each): (each, _keys_and_items(each)) for each, _ in snapshot.changed()})
                contents = [content for _, content in changes[-1].values()]
                self._refuse_new_weights(contents)
                self._order_in_backward([results[-1], contents])
            with no_modes(), suspended():
                # What the model has stored, such as a state for its next call, is joined as its results are.
                keys = [key for key in changes[-1] if all(key in each for each in changes)]
                stored = [[each[key][1] for each in changes] for key in keys]
                result, *contents = joined(list(zip(results, *stored, strict=True)), self._join)
                for tensor in _split_or_plain(contents):
                    self.hand_out(tensor, tensor.device)  # The caller may ask for its gradient too.
                if self.split.cut is not None:
                    self.split.cut.finish(self._join)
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
            cut, pairs = self.split.cut, []
            if cut is not None:
                pairs.append(cut.take(slot, lambda piece: from_pieces(group, cut.axis, self.split.rows, [piece])))
                if name := self._state.get(_torch.storage_id(cut.tensor)):
                    self._state[_torch.storage_id(pairs[0][1])] = name
            inward = TreeMap(lambda x: cut.given[-1] if cut is not None and x is cut.tensor else x)
            args, kwargs = inward((op.args, op.kwargs))
        with self.argument_copies.tracking(pairs), self.microbatch([piece for _, piece in pairs]):
            result = op.func(*args, **kwargs)
        if group.refusal is not None:  # The model caught it, and took a path that the whole batch would not have.
            raise RuntimeError(group.refusal)
        if not self.split.log.is_complete():
            group.refuse("A micro-batch ran fewer operations than the first", UNSEEN_STATE)
        with no_modes():
            return inward.write_back(lambda x: x)(result)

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
        return column[-1]  # It was computed whole.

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

    def _state_tensors(self, arguments: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The tensors that outlast a micro-batch, each with a name for errors."""
        yield from (("an argument", tensor) for tensor in arguments)
        for prefix, module in self.placement.model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and not isinstance(value, Split):
                    yield repr(f"{prefix}.{name}".lstrip(".")), value
        yield from ((repr(name), tensor) for name, tensor in self.placement.tensors.items())


def _split_or_plain(value: Any) -> list[Tensor]:
    """The tensors in `value`, with its stack in the place of each stacked one."""
    return [part for x in leaves(value) for part in (x.parts() if isinstance(x, Shell) and x.level > SPLIT else [x])]


def _keys_and_items(value: Any) -> list[list[Any]]:
    """Lists are joined by position, so the keys may differ between micro-batches, as those of a cache do."""
    parts = parts_of(value) or {}
    return [list(parts), list(parts.values())]
