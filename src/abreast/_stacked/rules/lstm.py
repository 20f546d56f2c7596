"""One direction of one LSTM layer, with its backward pass written out: autograd's took half as long again.

The batch is the last axis, so that each gate is one run of memory. The hidden weight, the input weight and the bias
stand side by side in one matrix, so that a time step is one product, and no gates are kept for the whole sequence.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.shell import shell_among
from abreast._dispatch.stack import MEMBERS, runs_below

_sigmoid_backward = torch.ops.aten.sigmoid_backward.default
_tanh_backward = torch.ops.aten.tanh_backward.default
_SAVED_BY_STEP = 7


def _steps(xs: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, Tensor, tuple[Tensor, ...]]]:
    """Each step's h and c, and what its gradient needs. `xs` is [T, N, in, B], and `h` and `c` are [N, H, B]."""
    ones = h.new_ones(h.shape[0], 1, h.shape[2])
    for x in xs.unbind():
        inputs, before = torch.cat([h, x, ones], 1), c
        i, f, g, o = torch.bmm(weight, inputs).chunk(4, 1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = torch.addcmul(f * before, i, g)
        squashed = c.tanh()
        h = o * squashed
        yield h, c, (inputs, before, i, f, g, o, squashed)


def _by_autograd(*operands: Tensor) -> tuple[Tensor, Tensor]:
    hs = []
    for h, c, _ in _steps(*operands):
        hs.append(h)
        last = c
    return torch.stack(hs), last


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> tuple[Tensor, Tensor]:
        hs, cs, saved = zip(*_steps(*operands), strict=True)
        ctx.save_for_backward(*operands, *(tensor for step in saved for tensor in step))
        return torch.stack(hs), cs[-1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        xs, h, c, weight, *saved = ctx.saved_tensors
        with _torch.no_autocast():
            if not torch.is_grad_enabled():
                return _gradients(weight, saved, grads[0], grads[1], ctx.needs_input_grad)
            # For a gradient of the gradient, the steps are run again where autograd sees them.
            operands = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in (xs, h, c, weight)]
            return torch.autograd.grad(_by_autograd(*operands), operands, grads, create_graph=True)


def _gradients(weight: Tensor, saved: list[Tensor], of_hs: Tensor, of_c: Tensor, wanted: tuple[bool, ...]) -> Any:
    width = of_c.shape[1]
    back = weight[:, :, : -1 if wanted[0] else width].mT.contiguous()
    of_h, of_xs, of_weight = None, [], None
    for of_output in reversed(of_hs.contiguous().unbind()):
        inputs, before, i, f, g, o, squashed = saved[-_SAVED_BY_STEP:]
        del saved[-_SAVED_BY_STEP:]
        of_h = of_output if of_h is None else of_output + of_h
        of_c = _tanh_backward(of_h * o, squashed) + of_c
        gates = [
            _sigmoid_backward(of_c * g, i),
            _sigmoid_backward(of_c * before, f),
            _tanh_backward(of_c * i, g),
            _sigmoid_backward(of_h * squashed, o),
        ]
        of_gates, of_c = torch.cat(gates, 1), of_c * f
        of_h = torch.bmm(back, of_gates)
        if wanted[0]:
            of_xs.append(of_h[:, width:])
            of_h = of_h[:, :width]
        if wanted[3]:
            of_weight = torch.bmm(of_gates, inputs.mT) if of_weight is None else of_weight.baddbmm_(of_gates, inputs.mT)
    return torch.stack(of_xs[::-1]) if wanted[0] else None, of_h, of_c, of_weight


def suits(weights: list[Tensor]) -> bool:
    """Whether `sweep` can be used, and pays. A wide input is better mapped for all time steps at once."""
    w_ih, w_hh, *_ = weights
    # In half precision, the weight's gradient would be rounded at every time step.
    return len(weights) % 2 == 0 and w_ih.shape[2] <= 2 * w_hh.shape[2] and w_hh.dtype in (torch.float32, torch.float64)


def sweep(
    xs: Tensor, state: tuple[Tensor, ...], weights: list[Tensor], backwards: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """From `xs` [N, T, B, in] and a state of two [N, B, H], to the outputs [N, T, B, H] and the last state."""
    w_ih, w_hh, *biases = weights
    bias = biases[0] + biases[1] if biases else w_hh.new_zeros(w_hh.shape[:2])
    xs = xs.permute(1, 0, 3, 2)
    operands = (
        (xs.flip(0) if backwards else xs).contiguous(),
        *(each.mT.contiguous() for each in state),
        torch.cat([w_hh, w_ih, bias.unsqueeze(2)], 2),
    )
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    is_plain = not runs_below(MEMBERS) and not shell_among(operands)  # A Function would get them gathered.
    hs, c = (_Sweep.apply if tracked and is_plain and _torch.is_eager() else _by_autograd)(*operands)
    return (hs.flip(0) if backwards else hs).permute(1, 0, 3, 2), (hs[-1].mT, c.mT)
