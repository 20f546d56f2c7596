"""Recurrent layers and their cells. Each time step is one batched product for all members."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from abreast import _torch
from abreast._dispatch.rules import require
from abreast._ops import families
from abreast._ops.op import Op
from abreast._stacked.rules import lstm
from abreast._stacked.rules.products import linear_of
from abreast._stacked.tensor import RULES, Stacked, count_of, is_folded, stack_of, wrap

State = tuple[Tensor, ...]
#: From the input's share of the gates [N, B, G], the state, and the hidden weight and bias, to the next state.
Cell = Callable[[Tensor, State, Tensor, Tensor | None], State]


def _lstm(gates: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    i, f, g, o = (gates + linear_of(state[0], weight, bias)).chunk(4, -1)
    memory = torch.addcmul(f.sigmoid() * state[1], i.sigmoid(), g.tanh())
    return o.sigmoid() * memory.tanh(), memory


def _gru(gates: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
    (gate_x, new_x), (gate_h, new_h) = gates.split(sizes, -1), linear_of(state[0], weight, bias).split(sizes, -1)
    reset, keep = (gate_x + gate_h).sigmoid().chunk(2, -1)
    return (torch.lerp(torch.addcmul(new_x, reset, new_h).tanh(), state[0], keep),)


def _elman(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda gates, state, weight, bias: (activation(gates + linear_of(state[0], weight, bias)),)


_CELLS: dict[str, Cell] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _elman(torch.tanh), "rnn_relu": _elman(torch.relu)}


def _fits(x: Tensor, state: Sequence[Tensor], batch: int) -> bool:
    """Autocast treats these layers differently on each device, and a state must not broadcast."""
    return not torch.is_autocast_enabled(x.device.type) and all(s.shape[-2] == batch for s in state)


@RULES.family(*families.RNN_CELLS)
def cell(op: Op) -> Any:
    x, hx = op["input"], op["hx"]
    count, state = count_of(*op.tensors()), [hx] if isinstance(hx, Tensor) else hx
    require(x.ndim == 2 and _fits(x, state, x.shape[0]))
    w_ih, w_hh, b_ih, b_hh = (stack_of(op[name], count) for name in ("w_ih", "w_hh", "b_ih", "b_hh"))
    gates = linear_of(stack_of(x, count), w_ih, b_ih)
    new = _CELLS[families.RNN_CELLS[op.name]](gates, tuple(stack_of(s, count) for s in state), w_hh, b_hh)
    return wrap(new[0]) if isinstance(hx, Tensor) else tuple(map(wrap, new))


def _sweep(
    kind: str, rows: Tensor, sizes: list[int], first: State, weights: list[Tensor], biased: bool, backwards: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. `rows` is [N, T, B, in], or packed as [N, sum(sizes), in], `sizes[t]` rows a step."""
    if rows.ndim == 4:
        if kind == "lstm" and lstm.suits(weights):
            return lstm.sweep(rows, first, weights, backwards)
        output, state = _sweep(kind, rows.flatten(1, 2), sizes, first, weights, biased, backwards)
        return output.unflatten(1, rows.shape[1:3]), state
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = rest[:2] if biased else (None, None)
    projection = rest[-1] if len(rest) % 2 else None
    steps = linear_of(rows, w_ih, b_ih).split(sizes, 1)
    state, outputs = first, []
    for gates in reversed(steps) if backwards else steps:
        size = gates.shape[1]
        whole = size == sizes[0]
        new = _CELLS[kind](gates, state if whole else tuple(s[:, :size] for s in state), w_hh, b_hh)
        if projection is not None:
            new = (linear_of(new[0], projection), new[1])
        outputs.append(new[0])
        state = new if whole else tuple(torch.cat([a, b[:, size:]], 1) for a, b in zip(new, state, strict=True))
    return torch.cat(outputs[::-1] if backwards else outputs, 1), state


@RULES.family(*families.RNNS)
def recurrent(op: Op) -> Any:
    x, hx, parameters, layers, batch_sizes = op["input"], op["hx"], op["params"], op["num_layers"], op.lengths()
    count, state = count_of(*op.tensors()), [hx] if isinstance(hx, Tensor) else hx
    rows, batch_first = stack_of(x, count), op.get("batch_first")
    rows = rows.transpose(1, 2) if batch_first else rows
    sizes = [rows.shape[2]] * rows.shape[1] if batch_sizes is None else batch_sizes.tolist()
    require(sizes and _fits(x, state, sizes[0]))
    directions = 1 + op["bidirectional"]
    each = len(parameters) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer:
            rows = F.dropout(rows, op["dropout"], op["train"])
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights = [stack_of(w, count) for w in parameters[index * each : (index + 1) * each]]
            first = tuple(stack_of(s, count)[:, index] for s in state)
            output, final = _sweep(op.name, rows, sizes, first, weights, op["has_biases"], index % directions == 1)
            outputs.append(output)
            finals.append(final)
        rows = torch.cat(outputs, -1) if directions > 1 else outputs[0]
    if batch_sizes is None and not is_folded(rows):  # As a lone member's, unless it is known not to be.
        rows = rows.contiguous()
    rows = rows.transpose(1, 2) if batch_first else rows
    return wrap(rows), *(wrap(torch.stack(column, 1)) for column in zip(*finals, strict=True))


@RULES.family(*_torch.PACKING)
def packing(op: Op) -> Any:
    """Members ride along as a feature axis. The lengths and batch sizes stay plain."""
    if type(op.lengths()) is Stacked:
        require(op.transform.attempting)
        raise op.transform.diverged("members pack sequences by lengths of their own")
    before, after = (2, 1) if op.func is _torch.PACKING[0] else (1, 2)
    result, sizes = op.run_on(op.args[0].stack.movedim(0, before))
    return wrap(result.movedim(after, 0).contiguous()), sizes
