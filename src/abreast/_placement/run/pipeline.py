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
#: It is the forecast for the next one. A wrong forecast only costs time.
Needs = dict[int, set[torch.device]]


class _Fork(torch.autograd.Function):
    """The identity, with a token. Backward does not pass here until it has passed the token's `_Join`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=CPU), tensor.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, grad: Tensor | None) -> Tensor | None:
        return grad


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *tokens: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return grad, *(None for _ in ctx.needs_input_grad[1:])


class Pipeline(PlaceTransform):
    """A subclass's `run_function` cuts the batch, runs each part inside `microbatch`, and joins the results."""

    def __init__(self, placement: Placement, needs: Needs, stage: torch.device | None = None) -> None:
        super().__init__(placement)
        #: The device that the running micro-batch has reached.
        self.stage = stage or placement.devices[0]
        self._expected, self._needed = needs, Needs()
        self._made: list[weakref.ref[Tensor]] = []
        self._numbers: dict[int, int] = {}
        self._shared = 0  # The first so many of `_made` are weights and arguments, which all micro-batches use.
        self._tokens: list[Tensor] = []
        self._forked: dict[int, tuple[Tensor, Tensor]] = {}  # By id, each result of a `_Fork` and its input.
        self._joins: dict[int, tuple[Tensor, Sequence[Tensor], Callable[..., Any], Callable[..., Any]]] = {}

    def start(self, arguments: Any) -> None:
        """Send the weights and arguments that other devices will need, while all are idle."""
        self._number([*self.placement.tensors.values(), *leaves(arguments)])
        self._shared = len(self._made)
        for number, devices in self._expected.items():
            if number < self._shared and (tensor := self._made[number]()) is not None:
                for device in devices & self.ranks.keys() - {tensor.device}:
                    super().follow(tensor, device)

    @contextmanager
    def microbatch(self, arguments: Any) -> Iterator[None]:
        """Run one micro-batch, and make its needs the forecast for the next."""
        self.stage, self._needed = self.placement.devices[0], {}
        del self._made[self._shared :]
        self._number(leaves(arguments))
        yield
        self._expected.clear()
        self._expected.update(self._needed)

    def ordered_in_backward(self, results: Sequence[Tensor]) -> list[Tensor]:
        """A micro-batch's results, with a backward that waits for the next one's. Autograd would interleave them."""
        self._tokens, held = [], list(results)
        if self.ran_autograd or not torch.is_grad_enabled() or not _torch.is_eager():
            return held
        for index, tensor in enumerate(results):
            if tensor.requires_grad and not self.placement.is_parameter(tensor):
                with suspended():
                    token, held[index] = _Fork.apply(tensor)
                self._tokens.append(token)
                self._forked[id(held[index])] = held[index], tensor
        return held

    def join_parts(
        self, parts: Sequence[Tensor], join: Callable[..., Any], cut: Callable[..., Any], whole: Tensor | None = None
    ) -> Tensor:
        """The batch's tensor, from one of each micro-batch: `whole`, or by default `join(parts)`.

        `join` also makes its gradient from theirs, and `cut(gradient)` gives each its share.
        """
        whole = join([send(part, parts[0].device) for part in parts]) if whole is None else whole
        self._joins[id(whole)] = whole, parts, join, cut
        return whole

    def must_hand_out(self, result: Tensor, home: torch.device) -> bool:
        return result.device != home or id(result) in self._joins

    def hand_out(self, result: Tensor, home: torch.device) -> Tensor:
        if id(result) not in self._joins:
            return result if result.device == home else super().hand_out(result, home)
        _, parts, join, cut = self._joins[id(result)]
        sources = [self._forked.get(id(part), (None, part))[1] for part in parts]
        likes: list[dict[str, Any]] = [
            {"size": part.shape, "dtype": part.dtype, "device": part.device} for part in parts
        ]

        def gradient(grads: Sequence[Tensor | None]) -> Tensor:
            pairs = zip(grads, likes, strict=True)
            return join([send(torch.zeros(**like) if grad is None else grad, home) for grad, like in pairs])

        def shares(_: Any, grad: Tensor) -> list[Tensor]:
            return [send(share, like["device"]) for share, like in zip(cut(grad), likes, strict=True)]

        forks = [part.grad_fn for part in parts if id(part) in self._forked]
        return originals.stands_for(send(result, home), sources, gradient, shares, by_way_of=forks)

    def successor(self) -> Callable[[], Pipeline]:
        return partial(Pipeline, self.placement, {}, self.stage)

    def _number(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if self._number_of(tensor) is None:
                self._numbers[id(tensor)] = len(self._made)
                self._made.append(weakref.ref(tensor))

    def _number_of(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor), len(self._made))
        return number if number < len(self._made) and self._made[number]() is tensor else None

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
        """Join the last micro-batch's tokens to this one's first trainable weight, which its backward reaches last."""
        operands = op.tensors()
        weight = next((x for x in operands if x.requires_grad and self.placement.is_parameter(x)), None)
        if weight is None or len(operands) < 2 or op.name.endswith("=") or not _torch.is_eager():
            return op
        tokens, self._tokens = self._tokens, []
        with suspended():
            joined = _Join.apply(weight, *tokens)
        return op.mapped(lambda x: joined if x is weight else x)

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
            if self._shared <= number < len(self._made) and any(self.ranks.get(d, 0) >= rank for d in devices):
                tensor = self._made[number]()
                if tensor is not None and self.ranks.get(tensor.device, rank) < rank:
                    self._relay(tensor, device)

    def _relay(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Copy from the nearest stage that has it. Those further back are busy with later micro-batches."""
        between = self.placement.devices[self.ranks[tensor.device] + 1 : self.ranks[device]]
        nearest = next((x for d in reversed(between) if (x := self.copy_on(tensor, d)) is not None), tensor)
        return self.copied(tensor, device, nearest)

    def copy_on(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """The copy that `follow` has made on `device`, if any."""
        return self.copies.made_from(tensor).get(device)
