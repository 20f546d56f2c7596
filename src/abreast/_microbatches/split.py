"""The split transform of exact micro-batches. It runs on top of the pipeline, which places the operations of its rules.

A micro-batch is a split tensor of which only its own piece is present. So the model sees the whole batch's shapes, and
whatever would need another piece raises. What the model computes without meeting a split tensor, such as a mask, is
computed whole, and alike in every micro-batch.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import CPU
from abreast._microbatches.one_piece import OnePiece
from abreast._microbatches.op_log import UNSEEN_STATE, OpLog
from abreast._microbatches.sliced_argument import SlicedArgument
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._placement.run import routing
from abreast._placement.run.placement import Placement
from abreast._split.backward import is_built_in
from abreast._split.opaque import is_per_device
from abreast._split.partition import even
from abreast._split.tensor import Split, from_pieces
from abreast._split.transform import SplitTransform
from abreast._state import seeds
from abreast._state.batch_axis import axis_of_derived
from abreast._state.tree import leaves

_HAS_A_SPLIT_RULE = routing.AUTOGRAD | {"arange", "data=", "grad="}


class MicrobatchSplit(SplitTransform):
    """One such transform runs all `count` micro-batches of a call, one after the other."""

    group: OnePiece
    #: The first argument, if each micro-batch gets its own rows of it.
    sliced: SlicedArgument | None = None

    def __init__(self, placement: Placement, count: int) -> None:
        super().__init__(OnePiece(placement.devices, count, 0), sharded=True)
        self.placement, self.rows, self.log = placement, even(0, count), OpLog()
        self.waited = True  # Let rules read indices from the device. It may stall, but there is no fallback here.
        #: The storages of whole tensors that were computed from the batch.
        self.from_batch = weakref.WeakSet[Any]()
        self._draws: list[tuple[seeds.Generators, Tensor | None]] = []
        self._drawn = self._depth = 0

    def start(self, slot: int) -> None:
        """The micro-batch `slot` begins."""
        self.group, self._drawn = OnePiece(self.placement.devices, self.group.size, slot), 0
        self.log.start()

    def backward_factory(self) -> Callable[[], MicrobatchSplit]:
        """A function that makes transforms like this one, for use in backward. It holds no tensor of the call."""
        names = "group", "rows", "from_batch", "_draws", "_drawn"
        state, aranges, placement = {name: getattr(self, name) for name in names}, dict(self.aranges), self.placement

        def make() -> MicrobatchSplit:
            transform = MicrobatchSplit(placement, state["group"].size)
            vars(transform).update(state, aranges=dict(aranges))
            return transform

        return make

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        return nullcontext  # The pipeline's context for recomputation makes a new split transform too.

    def shelled(self, op: Op) -> Any:
        if op.name == "retain_grad":
            self.group.refuse("retain_grad would keep one micro-batch's gradient", "Use register_hook")
        with self._running(op.name):
            if self.sliced is not None and op.args and self.sliced.is_given(op.args[0]):
                result = self.sliced.run(op, op.args[0].pieces[0], self.run_rule)
            else:
                result = self.run_rule(op)
        if not self._depth and isinstance(result, Split) and not self.log.agrees(op):
            self.group.refuse(f"{op.name} is not what the first micro-batch ran at this point", UNSEEN_STATE)
        return result

    @contextmanager
    def _running(self, name: str) -> Iterator[None]:
        """Record the outermost operation, so that an error names the user's call and not one that its rule makes."""
        group, outer = self.group, self.group.operation
        group.operation = outer if self._depth else name.strip("_")
        self._depth += 1
        try:
            yield
        finally:
            group.operation, self._depth = outer, self._depth - 1

    def plain(self, op: Op) -> Any:
        if op.name in routing.METADATA or self._depth:
            return op.run()
        operands, written = op.tensors(), op.written()
        with _torch.no_interception():
            self._refuse_repeated_effects(op, operands, written)
            rows = [x for x in operands if x.layout == torch.strided and x.untyped_storage() in self.from_batch]
        # Torch looks for split tensors among only some of the arguments.
        if op.name in _HAS_A_SPLIT_RULE or any(isinstance(x, Split) for x in operands):
            with self._running(op.name):
                return super().plain(op)
        enters_a_layer = rows and not written and any(map(self.placement.is_parameter, operands))
        if enters_a_layer and (split := self._split(rows[0])) is not None:
            return self.shelled(op.mapped(lambda x: split if x is rows[0] else x))
        with self._same_draws(op):
            result = op.run()
        with _torch.no_interception():
            made = tensors_in(result) if rows else ()
            self.from_batch.update(x.untyped_storage() for x in made if x.layout == torch.strided)
        for tensor in written:
            self.wrote(tensor, rebound=op.name == "data=")
        return result

    def _refuse_repeated_effects(self, op: Op, operands: list[Tensor], written: list[Tensor]) -> None:
        if op.name != "requires_grad_" and not all(map(self.log.is_first_to_write, written)):
            self.group.refuse_repeat(f"{op.name} changes a tensor that outlasts the call in place")
        if op.name == "backward" and not any(isinstance(x, Split) for x in operands):
            self.group.refuse_repeat("backward adds to the gradients")
        if op.name == "register_hook":
            self.group.refuse_repeat("A hook would see a part of the gradient of a tensor that has no rows")

    def _split(self, tensor: Tensor) -> Split | None:
        """This micro-batch's rows of a whole tensor that is about to enter a layer."""
        total = self.rows.total
        if (axis := axis_of_derived(tensor, total)) is not None:
            partition = self.rows
        elif tensor.ndim and len(tensor) and len(tensor) % total == 0:
            axis, partition = 0, self.rows.stretched(len(tensor) // total)
        else:
            return None
        with self._running("split"):
            return from_pieces(self.group, axis, partition, self.group.scatter(tensor, axis, partition, self))

    @contextmanager
    def _same_draws(self, op: Op) -> Iterator[None]:
        """Give every micro-batch the same numbers for a draw that is not split, such as noise on a weight."""
        if not op.is_random():
            yield
            return
        own = op.kwargs.get("generator")
        self._drawn += 1
        if self._drawn > len(self._draws):
            self._draws.append((seeds.generators_of({CPU, *self.placement.devices}), own and own.get_state()))
            yield
            return
        states, own_state = self._draws[self._drawn - 1]
        if own is not None:
            own.set_state(own_state)
        with seeds.drawing_from(states):
            yield

    def replica(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor  # The pipeline copies it to whichever device needs it.

    def cast(self, replica: Tensor, dtype: torch.dtype) -> Tensor:
        return replica  # It is the parameter itself, so autocast caches its cast.

    def opaque(self, op: Op, owner: Any) -> Any:
        if any(isinstance(x, Split) for x in op.tensors()):
            return super().opaque(op, owner)
        is_users = isinstance(owner, type) and not is_built_in(owner)
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in op.tensors())
        if is_users and tracked and not is_per_device(owner):
            self.group.refuse(
                f"The backward of {owner.__name__} would see a part of the gradient in each micro-batch",
                "Mark it with abreast.per_device if that backward is linear in the gradient",
            )

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            with self.listening():  # It may draw random numbers, or write to the model's state.
                return op.func(*args, **kwargs)

        return self.handed_down(op.like(intercepted), owner).run()

    def on_pieces(self, op: Op) -> Any:
        return super().on_pieces(self.handed_down(op, None))  # The pipeline copies its operands to one device.

    def nested(self, op: Op) -> Any:
        if any(isinstance(tensor, Split) for tensor in leaves((op.args, op.kwargs))):
            self.group.before_mixing("A wrapper inside ModelParallel")
        return super().nested(op)
