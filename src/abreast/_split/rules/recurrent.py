"""RNNs, their cells, and packed sequences. Each sequence stays on one slot, from packing to padding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast._devices import CPU
from abreast._ops.op import Op
from abreast._ops.operands import map_operands, tensors_in
from abreast._split.fallback import fallback
from abreast._split.group import Group
from abreast._split.partition import Partition
from abreast._split.pieces import Frame, Pieces, first_spread, leader, led_by
from abreast._split.rules.reductions import along
from abreast._split.tensor import Decline, Split, is_spread

rule = Split.rules.family

RECURRENT = "torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu"
CELLS = "torch.lstm_cell torch.gru_cell torch.rnn_tanh_cell torch.rnn_relu_cell"


class _Packing:
    """Packed data holds step 0 of every sequence, then step 1 of those that have one, and so on."""

    def __init__(self, op: Op, group: Group, owners: Sequence[int], batch_sizes: Tensor) -> None:
        steps = [owners[:size] for size in batch_sizes.tolist()]
        self.sequences = Frame(op, group, Partition.owned_by(owners))
        self.data = Frame(op, group, Partition.owned_by(slot for step in steps for slot in step))
        if self.sequences.has_empty_piece():
            raise Decline
        counts = [Counter(step) for step in steps]
        self.batch_sizes = [
            torch.tensor([count[slot] for count in counts if count[slot]], device=CPU) for slot in self.data.slots
        ]

    @classmethod
    def of(cls, op: Op, data: Split, batch_sizes: Tensor) -> _Packing:
        if data.axis != 0:
            raise Decline
        return cls(op, data.group, data.partition.owners[: int(batch_sizes[0])], batch_sizes)


def packed_partition(op: Op, group: Group, batch_sizes: Tensor) -> Partition:
    """A partition for packed data that deals the sequences out back and forth, as they come longest first."""
    turns = [*range(group.size), *reversed(range(group.size))]
    return _Packing(op, group, [turns[i % len(turns)] for i in range(int(batch_sizes[0]))], batch_sizes).data.partition


@rule(RECURRENT)
def recurrent(op: Op) -> Any:
    x = op.args[0]
    if isinstance(op.args[3], bool):
        axis, at = 0 if op.args[8] else 1, 1
        lead = leader(op, [x] if is_spread(x) else tensors_in(op.args[1]))
        if lead.axis != (axis if lead is x else 1):
            raise Decline
        steps = sequences = led_by(op, lead)[0]
        cut = op
    else:
        packing, axis, at = _Packing.of(op, first_spread(op)[0], op.args[1]), 0, 2
        steps, sequences = packing.data, packing.sequences
        cut = op.replace(1, "batch_sizes", Pieces(packing.batch_sizes))
    state = map_operands(lambda tensor: sequences.cut(tensor, 1), op.args[at])
    results = steps.run(cut.replace(0, "input", steps.cut(x, axis)).replace(at, "hx", state), random=op.is_random())
    output, *states = zip(*results, strict=True)
    return steps.join(output, axis), *(sequences.join(each, 1) for each in states)


@rule(CELLS)
def cell(op: Op) -> Any:
    frame, axis = led_by(op, leader(op, tensors_in(op.args[:2])))
    if axis != 0:
        raise Decline
    cut = frame.cut_all(op.like(op.func, op.args[:2], {}), 0).args
    return frame.result(op.like(args=(*cut, *op.args[2:])), 0)


@rule("sort")
def sort(op: Op) -> Any:
    """Along another axis than the split one."""
    x, _ = first_spread(op)
    lengths = x.argument
    if lengths is None or lengths.device != CPU or x.ndim > 1 or x.is_floating_point():
        return along(op)
    # Lengths from the CPU are sorted there, as they would be without the wrapper, and uploading the order waits.
    op.transform.waited = True
    return map_operands(lambda result: result.to(x.device), op.replace(0, "input", lengths).run())


def on_host(lengths: Tensor) -> Tensor:
    """The wrapper moves all arguments to the devices, but torch wants lengths on the CPU."""
    return lengths.full_tensor(CPU) if isinstance(lengths, Split) else lengths.cpu()


@Split.always.family("VF._pack_padded_sequence")
def pack(op: Op) -> Any:
    x, lengths, batch_first = op.args[0], on_host(op.args[1]), op.args[2]
    op = op.like(op.func, (x, lengths, batch_first), {})
    if not isinstance(x, Split):
        return op.run()
    sound = lengths.shape == (x.shape[not batch_first],) and len(lengths) and lengths[-1] > 0
    if x.axis != (0 if batch_first else 1) or not sound or (lengths[1:] > lengths[:-1]).any():
        return fallback(op)
    batch_sizes = (lengths > torch.arange(int(lengths[0]), device=CPU)[:, None]).sum(1)
    packing, owners = (
        _Packing(op, x.group, x.partition.owners, batch_sizes),
        torch.tensor(x.partition.owners, device=CPU),
    )
    pieces = zip(packing.sequences.cut(x, x.axis), x.slots, strict=True)
    data = [op.func(piece, lengths[owners == slot], batch_first)[0] for piece, slot in pieces]
    return packing.data.join(data, 0), batch_sizes


@rule("VF._pad_packed_sequence")
def pad(op: Op) -> Any:
    data, batch_sizes, batch_first, value, length = op.args
    packing = _Packing.of(op, first_spread(op)[0], batch_sizes)
    length = length if length > 0 else len(batch_sizes)
    if length < len(batch_sizes):
        raise Decline
    pieces = zip(packing.data.cut(data, 0), packing.batch_sizes, strict=True)
    padded = [op.func(piece, sizes, batch_first, value, length)[0] for piece, sizes in pieces]
    lengths = (batch_sizes > torch.arange(int(batch_sizes[0]), device=CPU)[:, None]).sum(1)
    return packing.sequences.join(padded, 0 if batch_first else 1), lengths
