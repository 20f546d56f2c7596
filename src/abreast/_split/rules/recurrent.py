"""RNNs, their cells, and packed sequences. Each sequence stays on one slot, from packing to padding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast._devices import CPU
from abreast._dispatch.rules import require
from abreast._ops import families
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._split.cudnn import in_blocks
from abreast._split.fallback import fallback
from abreast._split.group import Group
from abreast._split.later import unzipped
from abreast._split.partition import Partition
from abreast._split.pieces import PieceRunner, Pieces, always, first_scattered, leader, rule, runner_for
from abreast._split.rules.reductions import along
from abreast._split.tensor import Split, is_scattered


class _Packing:
    """Packed data holds step 0 of every sequence, then step 1 of those that have one, and so on."""

    def __init__(self, op: Op, group: Group, owners: Sequence[int], batch_sizes: Tensor) -> None:
        self.sequences = PieceRunner(op, group, Partition.owned_by(owners))
        self.data = PieceRunner(op, group, _packed(owners, batch_sizes))
        require(not self.sequences.has_empty_piece())
        counts = [Counter(owners[:size]) for size in batch_sizes.tolist()]
        self.batch_sizes = [
            torch.tensor([count[slot] for count in counts if count[slot]], device=CPU) for slot in self.data.slots
        ]

    @classmethod
    def of(cls, op: Op, batch_sizes: Tensor) -> _Packing:
        """The packing of the first argument, which is packed data."""
        data, axis = first_scattered(op)
        require(axis == 0)
        return cls(op, data.group, data.partition.owners[: int(batch_sizes[0])], batch_sizes)


def _packed(owners: Sequence[int], batch_sizes: Tensor) -> Partition:
    """The partition of packed data whose sequence i is on slot `owners[i]`."""
    return Partition.owned_by(slot for size in batch_sizes.tolist() for slot in owners[:size])


def packed_partition(group: Group, batch_sizes: Tensor) -> Partition:
    """A partition for packed data that deals the sequences out back and forth, as they come longest first."""
    turns = [*range(group.size), *reversed(range(group.size))]
    return _packed([turns[i % len(turns)] for i in range(int(batch_sizes[0]))], batch_sizes)


@rule(*families.RNNS)
def recurrent(op: Op) -> Any:
    x, hx, batch_sizes = op["input"], op["hx"], op.lengths()
    if batch_sizes is None:
        axis, lead = 0 if op["batch_first"] else 1, leader(op, [x] if is_scattered(x) else tensors_in(hx))
        require(lead.axis == (axis if lead is x else 1))
        steps = sequences = runner_for(op, lead)[0]
    else:
        axis, packing = 0, _Packing.of(op, batch_sizes)
        steps, sequences, op = packing.data, packing.sequences, op.replace(batch_sizes=Pieces(packing.batch_sizes))
    op = op.replace(input=steps.cut(x, axis), hx=map_operands(lambda tensor: sequences.cut(tensor, 1), hx))
    is_layered = (random := op.is_random()) and steps.group.home != CPU and not steps.group.staged
    if not steps.group.staged:
        op = op.replace(params=in_blocks(steps, op["params"], op["num_layers"] if is_layered else 1, op["has_biases"]))
    if is_layered:
        op = op.like(partial(_layer_by_layer, op.func))
    output, *states = unzipped(steps.run(op, random=random))
    return steps.join(output, axis), *(sequences.join(each, 1) for each in states)


def _layer_by_layer(func: Any, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """An RNN with plain dropout between its layers.

    Each piece's draws have a seed of their own. After each new seed, cuDNN would wait for the device and set up its
    dropout anew.
    """
    op = Op(func, args, kwargs)
    x, layers, weights, states = op["input"], op["num_layers"], op["params"], []
    each, directions = len(weights) // layers, 1 + op["bidirectional"]
    for layer in range(layers):
        hx = map_operands(partial(torch.narrow, dim=0, start=layer * directions, length=directions), op["hx"])
        x = torch.dropout(x, op["dropout"], True) if layer else x
        own = weights[layer * each : (layer + 1) * each]
        x, *state = op.replace(input=x, hx=hx, params=own, num_layers=1, dropout=0.0).run()
        states.append(state)
    return x, *map(torch.cat, zip(*states, strict=True))


@rule(*families.RNN_CELLS)
def cell(op: Op) -> Any:
    operands = op["input"], op["hx"]
    runner, axis = runner_for(op, leader(op, tensors_in(operands)))
    require(axis == 0)
    x, hx = map_operands(lambda tensor: runner.cut(tensor, 0), operands)
    return runner.result(op.replace(input=x, hx=hx), 0)


@rule("sort")
def sort(op: Op) -> Any:
    x, _ = first_scattered(op)
    lengths = x.argument
    if lengths is None or lengths.device != CPU or x.ndim > 1 or x.is_floating_point():
        return along(op)
    # Lengths that were passed on the CPU are sorted there, as without the wrapper. Uploading the order waits.
    op.transform.waited = True
    return map_operands(lambda result: result.to(x.device), op.run_on(lengths))


@always("VF._pack_padded_sequence")
def pack(op: Op) -> Any:
    x, lengths, batch_first = op["input"], op["lengths"], op["batch_first"]
    # The wrapper moves all arguments to the devices, but torch wants lengths on the CPU.
    lengths = lengths.full_tensor(CPU) if isinstance(lengths, Split) else lengths.cpu()
    op = op.like(op.func, (x, lengths, batch_first), {})
    if not isinstance(x, Split):
        return op.run()
    sound = lengths.shape == (x.shape[not batch_first],) and len(lengths) and lengths[-1] > 0
    if x.axis != (0 if batch_first else 1) or not sound or (lengths[1:] > lengths[:-1]).any():
        return fallback(op)
    batch_sizes = (lengths > torch.arange(int(lengths[0]), device=CPU)[:, None]).sum(1)
    packing = _Packing(op, x.group, x.partition.owners, batch_sizes)
    owners = torch.tensor(x.partition.owners, device=CPU)
    pieces = zip(packing.sequences.cut(x, x.axis), x.slots, strict=True)
    data = [op.func(piece, lengths[owners == slot], batch_first)[0] for piece, slot in pieces]
    return packing.data.join(data, 0), batch_sizes


@rule("VF._pad_packed_sequence")
def pad(op: Op) -> Any:
    data, batch_sizes, batch_first, value, length = op.args
    packing = _Packing.of(op, batch_sizes)
    length = length if length > 0 else len(batch_sizes)
    require(length >= len(batch_sizes))
    pieces = zip(packing.data.cut(data, 0), packing.batch_sizes, strict=True)
    padded = [op.func(piece, sizes, batch_first, value, length)[0] for piece, sizes in pieces]
    lengths = (batch_sizes > torch.arange(int(batch_sizes[0]), device=CPU)[:, None]).sum(1)
    return packing.sequences.join(padded, 0 if batch_first else 1), lengths
