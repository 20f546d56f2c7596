"""Runs a call as micro-batches, in an order that lets the devices overlap.

The host issues each micro-batch through all stages before the next, and the devices work through their queues:

    stage 0   0 1 2 3 . . . . 3 2 1 0
    stage 1   . 0 1 2 3 . . 3 2 1 0 .
              forward       backward

A copy makes both devices wait for each other, so one at the wrong moment undoes the overlap. Therefore:
- everything crosses to the next stage together with the activation, and new tensors are made on the current stage;
- results return after the last micro-batch;
- backward takes the micro-batches strictly in turn.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd import originals
from abreast._devices import CPU, send
from abreast._dispatch.stack import suspended
from abreast._explain.report import note_fallback
from abreast._ops.op import Op
from abreast._ops.operands import tensors_in
from abreast._placement.run.placement import Placement
from abreast._placement.run.transform import PlaceTransform
from abreast._state.tree import leaves

#: The devices that needed each tensor of the last micro-batch, by the order in which the tensors were made.
#: The next micro-batch is expected to need the same. A wrong forecast only costs time.
Forecast = dict[int, set[torch.device]]


class _Fork(torch.autograd.Function):
    """Returns an empty token and its input. Its backward waits for that of the `_Join` that takes the token."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=CPU), tensor.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, grad: Tensor | None) -> Tensor | None:
        return grad


class _Join(torch.autograd.Function):
    """Returns its first input. The tokens only add edges to the graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *tokens: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *(None for _ in ctx.needs_input_grad[1:])


class Pipeline(PlaceTransform):
    """A subclass's `run_function` cuts the batch, runs each part inside `microbatch`, and joins the results."""

    def __init__(self, placement: Placement, forecast: Forecast, stage: torch.device | None = None) -> None:
        super().__init__(placement)
        #: The device that the running micro-batch has reached.
        self.stage = stage or placement.devices[0]
        self._forecast, self._needed = forecast, Forecast()
        self._tensors: list[weakref.ref[Tensor]] = []
        self._numbers: dict[int, int] = {}
        self._shared_count = 0  # `_tensors` begins with this many weights and arguments, shared by all micro-batches.
        self._tokens: list[Tensor] = []
        self._forked: dict[int, tuple[Tensor, Tensor]] = {}  # By id, each result of a `_Fork` and its input.
        self.joins: dict[int, tuple[Tensor, Sequence[Tensor], Callable[..., Any], Callable[..., Any]]] = {}

    def start(self, arguments: Any) -> None:
        """Send the weights and arguments that other devices will need, while all are idle."""
        self._number([*self.placement.tensors.values(), *leaves(arguments)])
        self._shared_count = len(self._tensors)
        for number, devices in self._forecast.items():
            if number < self._shared_count and (tensor := self._tensors[number]()) is not None:
                for device in devices & self.positions.keys() - {tensor.device}:
                    super().copy_to(tensor, device)

    @contextmanager
    def microbatch(self, arguments: Any) -> Iterator[None]:
        """Run one micro-batch, and make the copies that it needed the forecast for the next."""
        self.stage, self._needed = self.placement.devices[0], {}
        del self._tensors[self._shared_count :]
        self._number(leaves(arguments))
        yield
        self._forecast.clear()
        self._forecast.update(self._needed)

    def ordered_in_backward(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Aliases of `results` whose backward waits for the next micro-batch's. Autograd would interleave the two."""
        self._tokens, forked = [], list(results)
        if self.ran_autograd or not torch.is_grad_enabled() or not _torch.is_eager():
            return forked
        for index, tensor in enumerate(results):
            if tensor.requires_grad and not self.placement.is_parameter(tensor):
                with suspended():
                    token, forked[index] = _Fork.apply(tensor)
                self._tokens.append(token)
                self._forked[id(forked[index])] = forked[index], tensor
        return forked

    def join_parts(
        self, parts: Sequence[Tensor], join: Callable[..., Any], cut: Callable[..., Any], whole: Tensor | None = None
    ) -> Tensor:
        """The batch's tensor, from one of each micro-batch: `whole`, or by default `join(parts)`.

        `join` also makes its gradient from those of the parts, and `cut(gradient)` gives each part's share.
        """
        whole = join([send(part, parts[0].device) for part in parts]) if whole is None else whole
        self.joins[id(whole)] = whole, parts, join, cut
        return whole

    def new_output(self, result: Tensor, output_device: torch.device) -> Tensor:
        if id(result) not in self.joins:
            return result if result.device == output_device else super().new_output(result, output_device)
        _, parts, join, cut = self.joins[id(result)]
        sources = [self._forked.get(id(part), (None, part))[1] for part in parts]
        layouts = [(part.shape, part.dtype, part.device) for part in parts]  # The graph must not keep `parts` alive.

        def gradient(grads: Sequence[Tensor | None]) -> Tensor:
            zeros = [partial(torch.zeros, shape, dtype=dtype, device=device) for shape, dtype, device in layouts]
            return join([send(zero() if x is None else x, output_device) for x, zero in zip(grads, zeros, strict=True)])

        def shares(_: Any, grad: Tensor) -> list[Tensor]:
            return [send(share, device) for share, (_, _, device) in zip(cut(grad), layouts, strict=True)]

        forks = [part.grad_fn for part in parts if id(part) in self._forked]
        return originals.stands_for(send(result, output_device), sources, gradient, shares, by_way_of=forks)

    def backward_factory(self) -> Callable[[], Pipeline]:
        return partial(Pipeline, self.placement, {}, self.stage)

    def _number(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if self._number_of(tensor) is None:
                self._numbers[id(tensor)] = len(self._tensors)
                self._tensors.append(weakref.ref(tensor))

    def _number_of(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor), len(self._tensors))
        return number if number < len(self._tensors) and self._tensors[number]() is tensor else None

    def execute(self, op: Op, written: Sequence[Tensor]) -> Any:
        if self._tokens and not written and torch.is_grad_enabled():
            op = self._with_tokens(op)
        # A new tensor for the arguments' device, as in `torch.zeros(n, device=x.device)`, is made on the current stage.
        is_for_first = op.kwargs and op.kwargs.get("device") == self.placement.devices[0] != CPU
        if is_for_first and op.kwargs.get("generator") is None and op.name != "to":
            op = op.like(kwargs={**op.kwargs, "device": self.stage})
        result = super().execute(op, written)
        self._number(tensors_in(result))
        return result

    def _with_tokens(self, op: Op) -> Op:
        """Attach the last micro-batch's tokens to this one's first trainable weight, which backward reaches last."""
        operands = op.tensors()
        weight = next((x for x in operands if x.requires_grad and self.placement.is_parameter(x)), None)
        if weight is None or len(operands) < 2 or not _torch.is_eager():
            return op
        tokens, self._tokens = self._tokens, []
        with suspended():
            joined = _Join.apply(weight, *tokens)
        return op.mapped(lambda x: joined if x is weight else x)

    def copy_to(self, tensor: Tensor, device: torch.device) -> Tensor:
        if (number := self._number_of(tensor)) is not None:
            self._needed.setdefault(number, set()).add(device)
        if self.positions[device] > self.positions[self.stage]:
            self._advance(device)
        elif self._forecast and self._existing_copy(tensor, device) is None:
            way = "back to" if self.positions[device] < self.positions[tensor.device] else "late to"
            note_fallback("copy", f"from {tensor.device} {way} {device}, which stalls the pipeline")
        return self._copy_from_nearest(tensor, device)

    def _advance(self, device: torch.device) -> None:
        """Make `device` the current stage, and copy to it every tensor that it or a later stage is expected to need."""
        self.stage, position = device, self.positions[device]
        for number, devices in self._forecast.items():
            is_made = self._shared_count <= number < len(self._tensors)
            if is_made and any(self.positions.get(each, 0) >= position for each in devices):
                tensor = self._tensors[number]()
                if tensor is not None and self.positions.get(tensor.device, position) < position:
                    self._copy_from_nearest(tensor, device)

    def _copy_from_nearest(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Copy `tensor` from the nearest stage that has it. Earlier stages are busy with later micro-batches."""
        between = self.placement.devices[self.positions[tensor.device] + 1 : self.positions[device]]
        nearest = next((x for d in reversed(between) if (x := self._existing_copy(tensor, d)) is not None), tensor)
        return self.cached_copy(tensor, device, nearest)

    def _existing_copy(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """The copy that `copy_to` has made on `device`, if any."""
        return self.copies.made_from(tensor).get(device)
