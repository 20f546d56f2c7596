"""Runs a call as micro-batches, in an order that lets the devices overlap.

The host issues each micro-batch through all stages before the next, and the devices work through their queues:

    stage 0   0 1 2 3 . . . . 3 2 1 0
    stage 1   . 0 1 2 3 . . 3 2 1 0 .
              forward       backward

A copy makes both devices wait for each other, so one at the wrong moment undoes the overlap. Hence, everything
crosses a cut together with the activation; new tensors are made on the current stage; results return after the last
micro-batch; and backward takes the micro-batches strictly in turn.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast._core.call import suspended
from abreast._core.devices import CPU, send
from abreast._core.op import Op
from abreast._core.report import note_fallback
from abreast._core.tree import leaves, map_operands, tensors_in
from abreast._placement.call import PlacedCall
from abreast._placement.seating import Seating

#: The devices that needed each tensor of a micro-batch, by its number in order of making. If stale, it only costs time.
Needs = dict[int, set[torch.device]]


class _Fork(torch.autograd.Function):
    """The identity, with a token. Backward does not pass here until it has passed the token's `_Join`."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=CPU), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class PipelineCall(PlacedCall):
    """A subclass's `whole` cuts the batch, runs each part inside `microbatch`, and joins the results."""

    def __init__(self, seating: Seating, needs: Needs) -> None:
        PlacedCall.__init__(self, seating)
        self.stage = seating.devices[0]
        self._expected, self._needed = needs, Needs()
        self._made: list[weakref.ref[Tensor]] = []
        self._numbers: dict[int, int] = {}
        self._lasting = 0  # So many of `_made` are weights and arguments, which outlast a micro-batch.
        self._token: Tensor | None = None

    def start(self, arguments: Any) -> None:
        """Send the weights and arguments that other devices will need, while all are idle."""
        self._number([*self.seating.tensors.values(), *leaves(arguments)])
        self._lasting = len(self._made)
        for number, devices in self._expected.items():
            if number < self._lasting and (tensor := self._made[number]()) is not None:
                for device in devices & self.ranks.keys() - {tensor.device}:
                    super().follow(tensor, device)

    @contextmanager
    def microbatch(self, arguments: Any) -> Iterator[None]:
        """Run one micro-batch. What it turns out to need where is taken as the forecast for the next."""
        self.stage, self._needed = self.seating.devices[0], {}
        del self._made[self._lasting :]
        self._number(leaves(arguments))
        yield
        self._expected.clear()
        self._expected.update(self._needed)

    def held_back(self, results: Sequence[Tensor]) -> list[Tensor]:
        """A micro-batch's results, whose backward waits for the next one's. Autograd's threads would mix them."""
        tracked = [tensor for tensor in results if tensor.requires_grad]
        self._token = None
        if not tracked or self.ran_autograd or not torch.is_grad_enabled():
            return list(results)
        with suspended():
            self._token, *forked = _Fork.apply(*tracked)
        return [forked.pop(0) if tensor.requires_grad else tensor for tensor in results]

    def successor(self) -> Callable[[], PipelineCall]:
        seating, stage = self.seating, self.stage

        def make() -> PipelineCall:
            call = PipelineCall(seating, {})
            call.stage = stage
            return call

        return make

    def _number(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if self._number_of(tensor) is None:
                self._numbers[id(tensor)] = len(self._made)
                self._made.append(weakref.ref(tensor))

    def _number_of(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor), len(self._made))
        return number if number < len(self._made) and self._made[number]() is tensor else None

    def execute(self, op: Op, written: Sequence[Tensor]) -> Any:
        if self._token is not None and not written and torch.is_grad_enabled():
            op = self._joined(op, self._token)
        first = self.seating.devices[0]
        if (
            op.kwargs
            and op.kwargs.get("device") == first != CPU
            and op.kwargs.get("generator") is None
            and op.name != "to"
        ):
            op = Op(op.func, op.args, {**op.kwargs, "device": self.stage})
        result = super().execute(op, written)
        self._number(tensors_in(result))
        return result

    def _joined(self, op: Op, token: Tensor) -> Op:
        """The first use of a trainable weight is the last thing that this micro-batch's backward reaches."""
        operands = op.tensors()
        weight = next((x for x in operands if x.requires_grad and self.is_parameter(x)), None)
        if weight is None or len(operands) < 2:
            return op
        self._token = None
        with suspended():
            joined = _Join.apply(weight, token)
        return Op(op.func, *map_operands(lambda x: joined if x is weight else x, (op.args, op.kwargs)))

    def follow(self, tensor: Tensor, device: torch.device) -> Tensor:
        if (number := self._number_of(tensor)) is not None:
            self._needed.setdefault(number, set()).add(device)
        if self.ranks[device] > self.ranks[self.stage]:
            self._advance(device)
        elif self._expected and self.copy_on(tensor, device) is None:
            way = "back to" if self.ranks[device] < self.ranks[tensor.device] else "late to"
            note_fallback("copy", f"from {tensor.device} {way} {device}, which stalls the pipeline")
        return self._relay(tensor, device)

    def _advance(self, device: torch.device) -> None:
        """Move on to the next stage, and take along all that it or a later one is expected to need."""
        self.stage, rank = device, self.ranks[device]
        for number, devices in self._expected.items():
            if self._lasting <= number < len(self._made) and any(self.ranks.get(d, 0) >= rank for d in devices):
                tensor = self._made[number]()
                if tensor is not None and self.ranks.get(tensor.device, rank) < rank:
                    self._relay(tensor, device)

    def _relay(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Copy from the nearest stage that has it. Those further back are busy with later micro-batches."""
        between = self.seating.devices[self.ranks[tensor.device] + 1 : self.ranks[device]]
        nearest = next((x for d in reversed(between) if (x := self.copy_on(tensor, d)) is not None), tensor)
        return self.copies.get(tensor, device, lambda: send(nearest, device))

    def copy_on(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """The copy that `follow` has made on `device`, if any."""
        return self.copies.made_from(tensor).get(device)
