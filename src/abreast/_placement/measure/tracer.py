"""The call under which a step is measured. It gives each operation to the unit whose device would run it."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.transform import suspended
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._placement.measure.allocations import Ledger, nbytes_of
from abreast._placement.measure.dry_tensor import NeedsData, Phantom
from abreast._placement.measure.groups import Groups
from abreast._placement.measure.layer_drop import MOST_DRAWS, Luck, may_decide, value_for
from abreast._placement.plan.profile import CALLER, Loan, Region
from abreast._placement.run import routing
from abreast._placement.run.placement import is_sealed
from abreast._placement.run.scopes import ModuleTransform
from abreast._state.shadows import Shadows

_READS_MEMORY = frozenset({"data_ptr", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__"})


@dataclass
class _Running:
    """The operation under way. It gets a unit only when it runs a kernel, so that a look at a shape orders nothing."""

    op: Op
    operands: list[Tensor]
    replayable: bool
    unit: int | None = None
    loans: dict[int, Loan] = field(default_factory=dict)  # By block.


class _Saved:
    """Holds a double of a saved tensor. The original's life then shows how long all but autograd needs it."""

    def __init__(self, tensor: Tensor, loan: Loan | None) -> None:
        self.tensor, self.loan = tensor, loan


class Tracer(ModuleTransform):
    """`for_accelerator` says that the CPU stands in for one, and should choose kernels as that would."""

    def __init__(
        self, model: nn.Module, ledger: Ledger, shadows: Shadows, *, for_accelerator: bool, luck: Luck | None
    ) -> None:
        self.ledger, self.device, self.for_accelerator = ledger, ledger.device, for_accelerator
        self.profile, ledger.unit_now = ledger.profile, self._unit_now
        #: Whether the model has itself run a backward pass that cannot be run again.
        self.freed_a_graph = False
        #: Whether any error may be the dry run's fault, and a real run could tell.
        self.doubts_errors = False
        self._shadows, self._luck, self._steered = shadows, luck, 0
        self._caught: str | None = None  # An error that the model's real run would not meet.
        self.groups = Groups(model, self.ledger)
        self.names = {module: name for name, module in model.named_modules()}
        self._real = {shadow: module for module, shadow in shadows.pairs()}
        self._modules: list[nn.Module] = []
        self._running: _Running | None = None
        self._latest = 0  # The unit that a new tensor would most likely be made beside.
        self._nodes: list[int] = [0]  # Autograd nodes from this number on belong to...
        self._node_units: list[int] = [0]  # ...this unit.
        self._numbers: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._open_loans: list[Loan] = []

    def forget(self) -> None:
        """Let go of the stand-ins. Whatever the graph has saved refers to this call."""
        for parameter in self.groups.parameters.values():
            parameter.grad = None
        self.groups.parameters.clear()
        del self._shadows, self._real, self._running

    # Who does the work

    def _rank(self, tensor: Tensor) -> int:
        block = self.ledger.block_of(tensor)
        return 0 if block is None else max(self.groups.unit_of(block), 0)

    def _unit_now(self) -> int:
        running = self._running
        if running is None:
            node = _torch.running_node_number()
            return self._latest if node is None else self._node_units[bisect.bisect_right(self._nodes, node) - 1]
        if running.unit is None:
            op, operands = running.op, running.operands
            module = self._modules[-1] if self._modules else None
            self.groups.reach(operands, module, together=op.name not in routing.ARITHMETIC)
            if operands:
                self._latest = self._rank(
                    routing.leader(op, operands, op.written(), self._rank, self.groups.is_parameter)
                )
            running.unit = self._latest
            for tensor in operands:
                self._lend(tensor, running)
        return running.unit

    def _lend(self, tensor: Tensor, running: _Running) -> None:
        """A copy would stay until the tensor is dropped or the call ends."""
        block = self.ledger.block_of(tensor)
        if block is None:
            return
        known = self._numbers.get(id(tensor))
        if known is None or known[0]() is not tensor:
            known = self._numbers[id(tensor)] = weakref.ref(tensor), self.ledger.new_tensor_number()
        assert running.unit is not None
        loan = Loan(block, running.unit, known[1], nbytes_of(tensor), self.ledger.now, replayable=running.replayable)
        running.loans[block] = loan
        self.profile.loans.append(loan)
        self._open_loans.append(loan)
        self.ledger.when_gone(tensor, lambda: setattr(loan, "end", min(loan.end, self.ledger.now + 1)))

    def end_call(self) -> None:
        """The user's function has returned, and what follows is the caller's own work."""
        if self._caught is not None:
            raise NeedsData(f"the model caught an error, and may have taken another path: {self._caught}")
        if self.ledger.phantoms is not None:
            self.ledger.phantoms.all_values = False  # Backward rarely looks at them.
        for loan in self._open_loans:
            loan.end = min(loan.end, self.ledger.now + 1)
        self._open_loans.clear()
        self._latest = CALLER
        self._nodes.append(_torch.next_node_number())
        self._node_units.append(CALLER)

    # Saved tensors

    def _saving(self) -> AbstractContextManager[Any]:
        """Record what autograd saves in a block, and until when, unless the user's own checkpoint takes it."""
        if _torch.saved_tensor_hooks() is not None or _torch.in_func_transform():
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> _Saved:
        ledger, running = self.ledger, self._running
        with ledger.unrecorded():
            block = ledger.block_of(tensor)
            if block is None:
                return _Saved(tensor.detach(), None)
            unit = max(self._rank(tensor), 0) if running is None else self._unit_now()
            operand = None if running is None else running.loans.get(block)
            number, size = (
                (operand.tensor, operand.nbytes) if operand else (ledger.new_tensor_number(), nbytes_of(tensor))
            )
            replayable = running is not None and running.replayable
            loan = Loan(block, unit, number, size, ledger.now, keeps=True, replayable=replayable)
            self.profile.loans.append(loan)
            lasts = self.profile.blocks[block].kind == "weight"
            saved = _Saved(tensor.detach() if lasts else ledger.double(tensor), loan)
        ledger.when_gone(saved, lambda: setattr(loan, "end", ledger.now + 1))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.loan is not None and saved.loan.needed is None:
            saved.loan.needed = self.ledger.now
        return saved.tensor

    # Operations

    def _own(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Phantom) or self.ledger.block_of(tensor) is not None:
            return tensor
        if _torch.in_func_transform():  # It would take a new stand-in for one of its own tensors.
            return self.ledger.known_stand_in(tensor)
        return self.ledger.stand_in(tensor, CPU if tensor.device == CPU else self.device)

    def _prepared(self, op: Op) -> Op:
        """`op` on stand-ins that are on one device. A real mismatch is for the real call to report."""
        op = Op(op.func, *map_operands(self._own, (op.args, op.kwargs)))
        lengths = routing.lengths_of(op)
        if lengths is not None and lengths.device != CPU:
            op = op.replace(1, "", lengths := lengths.cpu())
        devices = {tensor.device for tensor in op.tensors() if tensor is not lengths and tensor.ndim}
        if len(devices) < 2 or op.name in routing.IN_PLACE_OF_OPERANDS:
            return op
        return Op(op.func, *map_operands(lambda x: x if x is lengths else x.to(self.device), (op.args, op.kwargs)))

    def _execute(self, op: Op) -> Any:
        name, phantoms = op.name, self.ledger.phantoms
        if phantoms is not None and (name in _READS_MEMORY or name == "tolist"):
            if name != "tolist" or (value := phantoms.value(op.args[0])) is None:
                raise NeedsData(f"{name} needs real values")
            with _torch.no_dispatch():
                return value.tolist()
        if name in routing.RNNS:
            if phantoms is not None and routing.lengths_of(op) is not None:
                raise NeedsData("a packed sequence needs real values")
            with _torch.unfused_rnns():
                return op.run()
        if self.for_accelerator and op.is_random():
            # The CPU keeps a dropout mask as floats, and has no fused attention with dropout.
            if name == "dropout" and not op.written():
                return torch.native_dropout(op.arg(0, "input"), op.arg(1, "p", 0.5), True)[0]
            if name == "scaled_dot_product_attention":
                return op.replace(4, "dropout_p", 0.0).run()
        return op.run()

    @contextmanager
    def _as_one(self, op: Op, operands: list[Tensor], replayable: bool) -> Iterator[None]:
        outer, first_node, first_block = self._running, _torch.next_node_number(), len(self.profile.blocks)
        running = self._running = outer or _Running(op, operands, replayable)
        try:
            with self._saving():
                yield
        finally:
            self._running = outer
        if outer is None:
            for block in self.profile.blocks[first_block:]:
                block.replayable = replayable
            if _torch.next_node_number() > first_node:
                self._nodes.append(first_node)
                self._node_units.append(
                    max(map(self._rank, operands), default=0) if running.unit is None else running.unit
                )

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """The model may catch an error that only measuring causes, and go on by another path."""
        try:
            yield
        except Exception as error:
            if self.doubts_errors or isinstance(error, (NeedsData, torch.OutOfMemoryError)):
                self._caught = self._caught or str(error)
            raise

    def plain(self, op: Op) -> Any:
        with self._noting_errors():
            return self._plain(self._prepared(op))

    def _plain(self, op: Op) -> Any:
        if op.name in routing.AUTOGRAD and op.func.__name__ not in ("__get__", "__set__"):
            self.profile.has_backward = True
            self.freed_a_graph |= not (op.kwargs.get("retain_graph") or op.kwargs.get("create_graph"))
            with suspended():
                return op.run()
        operands = op.tensors()
        if op.name == "device" and operands:  # Most likely for a tensor that is about to be made there.
            self._latest = self._rank(operands[0])
        with self._as_one(op, operands, routing.can_replay(op)):
            result = self._execute(op)
        with self.ledger.unrecorded():
            if (phantoms := self.ledger.phantoms) is not None and phantoms.all_values:
                phantoms.make_up(op, result)
            return self._steer(op, result) if may_decide(op, result) else result

    def _steer(self, op: Op, draw: Tensor) -> Tensor:
        self.profile.is_random = True
        if self._luck is not None:
            self._steered += 1
            if self._steered > MOST_DRAWS:
                raise NeedsData("the model draws until it gets another number")
            draw.detach().fill_(value_for(op, self._luck))
        return draw

    def _as_a_whole(self, op: Op, weights: Sequence[Tensor], context: Callable[[], Any]) -> Any:
        op = self._prepared(op)
        with self._as_one(op, [*op.tensors(), *weights], replayable=False), self._noting_errors(), context():
            return op.run()

    def opaque(self, op: Op, owner: Any) -> Any:
        return op.run() if _torch.is_backward_hook(owner) else self._as_a_whole(op, (), self.listening)

    def module(self, running: nn.Module, op: Op) -> Any:
        module, blocks, loans = self._real.get(running, running), len(self.profile.blocks), len(self.profile.loans)
        self._modules.append(module)
        try:
            if is_sealed(module):
                shadow = self._shadows.of(module)  # Its operations cannot be given stand-ins one by one.
                with _torch.no_modes():
                    weights = list(map(self.ledger.known_stand_in, (*module.parameters(), *module.buffers())))
                    return self._as_a_whole(
                        op if shadow is running else Op(shadow, op.args, op.kwargs), weights, nullcontext
                    )
            result = op.run()
        finally:
            self._modules.pop()
        if self.ledger.first_gradient is None and tensors_in(result) and module in self.names:
            made = range(blocks, len(self.profile.blocks)), range(loans, len(self.profile.loans))
            self.profile.regions.append(Region(self.names[module], *made))
        return result
