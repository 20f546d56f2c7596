"""The transform under which a step is measured. It assigns each operation to the layer whose device would run it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.stack import no_modes, suspended
from abreast._ops import families
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._placement.measure.allocations import Recorder, nbytes_of
from abreast._placement.measure.dry_tensor import DryTensor, NeedsData
from abreast._placement.measure.layer_drop import MOST_DRAWS, Extreme, may_decide, value_for
from abreast._placement.measure.layers import LayerOrder
from abreast._placement.measure.work import cuttable_weight
from abreast._placement.plan.profile import CALLER, NEVER, Allocation, Meeting, ModuleCall, Use, Work
from abreast._placement.run import routing
from abreast._placement.run.module_calls import ModuleTransform
from abreast._placement.run.placement import is_opaque
from abreast._state.shadows import Shadows

_READS_MEMORY = frozenset({"data_ptr", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__"})


@dataclass
class _Running:
    """The running operation. It gets a layer only when it runs a kernel, so `weight.shape` is not a first use."""

    op: Op
    operands: list[Tensor]
    replayable: bool
    #: Its weight, if that could be cut.
    cuttable: Tensor | None
    layer: int | None = None
    uses: dict[Allocation, Use] = field(default_factory=dict)


@dataclass(eq=False)
class _Saved:
    """Holds a copy of a saved tensor. The original is then freed as soon as nothing but autograd needs it."""

    tensor: Tensor
    use: Use | None


class Tracer(ModuleTransform):
    """`for_accelerator` says that the CPU stands in for one, and should choose kernels as that would."""

    def __init__(
        self, model: nn.Module, recorder: Recorder, shadows: Shadows, for_accelerator: bool, draws: Extreme | None
    ) -> None:
        self.recorder, self.profile, self.order = recorder, recorder.profile, LayerOrder(model, recorder)
        self.device, self.for_accelerator = recorder.device, for_accelerator
        self.forced_draws, self._forced = draws, 0
        #: Whether the model has itself run a backward pass that cannot be run again.
        self.freed_a_graph = False
        #: Whether a real run can be tried next. If so, this dry run is abandoned if the model catches any error.
        self.real_run_may_follow = False
        self._caught: str | None = None  # An error that measuring may have caused, and the model may have caught.
        self._names = {module: name for name, module in model.named_modules()}
        self._shadows, self._real = shadows, {shadow: module for module, shadow in shadows.pairs()}
        self._modules: list[nn.Module] = []
        self._running: _Running | None = None
        self._last_layer = 0  # The layer of the last operation. A tensor that is made from nothing is assigned to it.
        self._nodes = [(0, 0)]  # (first, layer): the autograd nodes from number `first` on belong to `layer`.
        self._first_uses = WeakIdKeyDictionary()  # By tensor.
        self._is_callers = False
        self._uncuttable: set[str] = set()
        recorder.current_layer = self._current_layer

    def release(self) -> None:
        """Drop the stand-ins, which would otherwise live as long as the graph's saved tensors, which refer to this."""
        for parameter in self.order.parameters.values():
            parameter.grad = None
        self.order.parameters.clear()
        del self._shadows, self._real, self._running

    # Which layer does the work

    def _current_layer(self) -> int:
        running, order = self._running, self.order
        if running is None:
            node = _torch.running_node_number()
            return self._last_layer if node is None else self._nodes[bisect.bisect(self._nodes, (node, NEVER)) - 1][1]
        if running.layer is None:
            op, operands = running.op, running.operands
            module = self._modules[-1] if self._modules else None
            order.note_use(operands, module, together=op.name not in routing.ARITHMETIC)
            if operands and not self._is_callers:
                deciding = routing.deciding_operand(op, operands, op.written(), order.layer_of, order.is_parameter)
                self._last_layer = order.layer_of(deciding)
            running.layer = self._last_layer
            for tensor in operands:
                if use := self.recorder.use(tensor, running.layer, replayable=running.replayable):
                    if use.allocation.kind == "weight" and tensor is not running.cuttable:
                        self._uncuttable.add(use.allocation.weight)
                    use.tensor = self._first_uses.setdefault(tensor, use).tensor
                    running.uses[use.allocation] = use
                    self.recorder.end_with(tensor, use)  # A copy lasts until the tensor is freed or the call ends.
        return running.layer

    def end_call(self) -> None:
        """The user's function has returned, and what follows is the caller's own work."""
        if self._caught is not None:
            raise NeedsData(f"the model caught an error, and may have taken another path: {self._caught}")
        if self.recorder.dry_run is not None:
            self.recorder.dry_run.all_values = False  # Backward rarely branches on values, so stop computing them.
        for use in self.profile.uses:
            if not use.keeps_alive:
                use.end = min(use.end, self.recorder.now + 1)
        self._last_layer = CALLER
        self._nodes.append((_torch.next_node_number(), CALLER))
        self.meet()
        for name in self._uncuttable:
            self.profile.cuttable.pop(name, None)

    # For a split transform above this one

    def meet(self, operation: str = "") -> None:
        """All pieces of the batch wait for each other here."""
        if self.recorder.backward_start == NEVER:
            module = self._names.get(self._modules[-1], "") if self._modules else ""
            self.recorder.log.meet(self.recorder.now, operation, module)

    def arguments_sent(self, tensors: Sequence[Tensor]) -> None:
        """The pieces of these arguments have gone straight to their devices, all at once."""
        sent = set(map(self.recorder.allocation_of, tensors))
        for use in self.profile.uses:
            use.nbytes *= use.allocation not in sent
        self.profile.meetings.append(Meeting(self.recorder.now + 1))

    @contextmanager
    def for_the_caller(self) -> Iterator[None]:
        """Count the operations of a block as running on the caller's device."""
        self._is_callers, self._last_layer = True, CALLER
        try:
            yield
        finally:
            self._is_callers = False

    # Saved tensors

    def _saving(self) -> AbstractContextManager[Any]:
        """Record what autograd saves in a block, and until when, unless the user's own checkpoint handles it."""
        if _torch.saved_tensor_hooks() is not None or _torch.in_func_transform():
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> _Saved:
        recorder, running = self.recorder, self._running
        with recorder.unrecorded():
            if (allocation := recorder.allocation_of(tensor)) is None:
                return _Saved(tensor.detach(), None)
            layer = self.order.layer_of(tensor) if running is None else self._current_layer()
            use = recorder.use(tensor, layer, keeps_alive=True, replayable=running is not None and running.replayable)
            assert use is not None
            if running is not None and (operand := running.uses.get(allocation)):
                use.tensor, use.nbytes = operand.tensor, operand.nbytes
            if allocation.kind == "weight":
                saved = _Saved(tensor.detach(), use)
            else:
                saved = _Saved(recorder.count_as(recorder.copy(tensor, tensor.device), allocation), use)
        recorder.end_with(saved, use)
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.use is not None and saved.use.unpacked is None:
            saved.use.unpacked = self.recorder.now
        return saved.tensor

    # Operations

    def stand_in(self, tensor: Tensor) -> Tensor:
        """What the step uses for `tensor`, which may be the user's own."""
        if isinstance(tensor, DryTensor) or self.recorder.allocation_of(tensor) is not None:
            return tensor
        if _torch.in_func_transform():  # A stand-in made inside `torch.func` would be invalid once that returns.
            return self.recorder.known_stand_in(tensor)
        return self.recorder.stand_in(tensor, CPU if tensor.device == CPU else self.device)

    def _prepared(self, op: Op) -> Op:
        """`op` on stand-ins, all on one device. If the model has a real device mismatch, the real call reports it."""
        op = op.mapped(self.stand_in)
        lengths = op.lengths()
        if lengths is not None and lengths.device != CPU:
            op = op.replace(**{families.LENGTHS[op.name]: (lengths := lengths.cpu())})
        devices = {tensor.device for tensor in op.tensors() if tensor is not lengths and tensor.ndim}
        if len(devices) < 2 or op.name in routing.NO_MOVES:
            return op
        return op.mapped(lambda x: x if x is lengths else x.to(self.device))

    def _execute(self, op: Op) -> Any:
        name, dry_run = op.name, self.recorder.dry_run
        if dry_run is not None and (name in _READS_MEMORY or name == "tolist"):
            if name != "tolist" or (value := dry_run.value(op.args[0])) is None:
                raise NeedsData(f"{name} needs real values")
            with _torch.no_dispatch():
                return value.tolist()
        if name in families.RNNS:
            if dry_run is not None and op.lengths() is not None:
                raise NeedsData("a packed sequence needs real values")
            with _torch.unfused_rnns():
                return op.run()
        if self.for_accelerator and op.is_random():
            # The CPU keeps a dropout mask as floats, and has no fused attention with dropout.
            if name == "dropout" and not op.written():
                return torch.native_dropout(op["input"], op["p"], True)[0]
            if name == "scaled_dot_product_attention":
                return op.replace(dropout_p=0.0).run()
        return op.run()

    def _layer_call(self, op: Op) -> tuple[Tensor | None, Work | None]:
        """If `op` is a layer whose weight could be cut: that weight, and what a cut would have to send."""
        weight = cuttable_weight(op)
        held = None if weight is None else self.recorder.allocation_of(weight)
        if weight is None or held is None or self.order.parameters.get(held) is not weight:
            return None, None
        self.profile.cuttable[held.weight] = len(weight)
        sent, is_lookup = nbytes_of(op["input"]), op.name == "embedding"
        return weight, Work(0, 0, weight=held.weight, input_bytes=sent, is_lookup=is_lookup)

    @contextmanager
    def _operation(self, op: Op, operands: list[Tensor], replayable: bool) -> Iterator[None]:
        """Count the kernels of a block as those of `op`, unless the block is inside another operation."""
        outer, first_node, first_new = self._running, _torch.next_node_number(), len(self.profile.allocations)
        weight, call = (None, None) if outer else self._layer_call(op)
        running = self._running = outer or _Running(op, operands, replayable, weight)
        logged = nullcontext() if outer else self.recorder.log.operation(self.recorder.held(operands), call)
        try:
            with logged, self._saving():
                yield
        finally:
            self._running = outer
        if outer is None:
            for allocation in self.profile.allocations[first_new:]:
                allocation.replayable = replayable
            if _torch.next_node_number() > first_node:
                layer = max(map(self.order.layer_of, operands), default=0) if running.layer is None else running.layer
                self._nodes.append((first_node, layer))

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """Remember an error that measuring may have caused, because the model may catch it and take another path."""
        try:
            yield
        except Exception as error:
            if self.real_run_may_follow or isinstance(error, (NeedsData, torch.OutOfMemoryError)):
                self._caught = self._caught or str(error)
            raise

    def plain(self, op: Op) -> Any:
        if self.recorder.is_scaffolding(op):
            return op.run()
        with self._noting_errors():
            return self._run_prepared(self._prepared(op))

    def _run_prepared(self, op: Op) -> Any:
        if routing.runs_autograd(op):
            self.profile.has_backward = True
            self.freed_a_graph |= not (op.kwargs.get("retain_graph") or op.kwargs.get("create_graph"))
            with suspended():
                return op.run()
        operands = op.tensors()
        if (
            op.name == "device" and operands and not self._is_callers
        ):  # As in `torch.zeros(n, device=x.device)`, whose result is made beside x.
            self._last_layer = self.order.layer_of(operands[0])
        with self._operation(op, operands, routing.can_replay(op)):
            result = self._execute(op)
        with self.recorder.unrecorded():
            if (dry_run := self.recorder.dry_run) is not None and dry_run.all_values:
                dry_run.fill_in(op, result)
            return self._force_draw(op, result) if may_decide(op, result) else result

    def _force_draw(self, op: Op, draw: Tensor) -> Tensor:
        self.profile.is_random = True
        if self.forced_draws is not None:
            self._forced += 1
            if self._forced > MOST_DRAWS:
                raise NeedsData("the model keeps drawing until it gets a different random number")
            draw.detach().fill_(value_for(op, self.forced_draws))
        return draw

    def _run_opaque(self, op: Op, weights: Sequence[Tensor], context: Callable[[], Any], pure: bool = False) -> Any:
        op = self._prepared(op)
        with self._operation(op, [*op.tensors(), *weights], replayable=pure), self._noting_errors(), context():
            return op.run()

    def opaque(self, op: Op, owner: Any) -> Any:
        if _torch.is_backward_hook(owner):
            return op.run()
        return self._run_opaque(op, (), self.listening, getattr(owner, "is_pure", False) is True)

    def module(self, running: nn.Module, op: Op) -> Any:
        module, start, first_use = self._real.get(running, running), self.recorder.now, len(self.profile.uses)
        self._modules.append(module)
        try:
            if is_opaque(module):
                shadow = self._shadows.of(module)  # Its operations cannot be given stand-ins one by one.
                with no_modes():
                    weights = list(map(self.recorder.known_stand_in, (*module.parameters(), *module.buffers())))
                    op = op if shadow is running else Op(shadow, op.args, op.kwargs)
                    return self._run_opaque(op, weights, nullcontext)
            result = op.run()
        finally:
            self._modules.pop()
        if self.recorder.backward_start == NEVER and tensors_in(result) and module in self._names:
            times, uses = range(start + 1, self.recorder.now + 1), range(first_use, len(self.profile.uses))
            self.profile.calls.append(ModuleCall(self._names[module], times, uses))
        return result
