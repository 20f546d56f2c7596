"""Layers whose weight is cut on its first axis: by output rows or channels, or by vocabulary.

The weight never moves. The input goes to each part's device, and the results come back to the input's.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from abreast._devices import send
from abreast._ops.op import Op
from abreast._split.pieces import on_each, rowwise
from abreast._split.tensor import Split, on_one_slot


def is_cut_layer(op: Op) -> bool:
    """Whether `cut_layer` takes `op`, which is a linear layer, an embedding or a convolution."""
    weight = op["weight"]
    if not isinstance(weight, Split) or not weight.group.cuts_layers or weight.axis != 0:
        return False
    if op.name == "embedding":
        is_usual = op["max_norm"] is None and not op["scale_grad_by_freq"] and not op["sparse"] and weight.ndim == 2
        is_usual = is_usual and -len(weight) <= (op["padding_idx"] or 0) < len(weight)
    else:
        is_usual = op.name in ("linear", "conv1d", "conv2d", "conv3d") and op.get("groups", 1) == 1 and weight.ndim > 1
        is_usual = is_usual and (op["bias"] is None or op["bias"].shape == weight.shape[:1])
    return is_usual and weight.partition.runs == tuple(sorted(weight.partition.rows.items()))  # Its parts are in order.


def cut_layer(op: Op) -> Any:
    x, weight, bias = op.args[0], op["weight"], op.get("bias")
    names = {"linear": (), "embedding": ("padding_idx",)}.get(op.name, ("stride", "padding", "dilation"))
    weight.used, bias = True, bias.full_tensor() if isinstance(bias, Split) else bias
    rest = list(weight.pieces), bias, op.name, [op[name] for name in names]
    if not isinstance(x, Split):
        return in_parts(x, *rest)
    if x.axis is None:
        x.used = True
        return on_one_slot(x.group, x.slots[0], on_each(x, in_parts, *rest)[0])
    if x.group.cuts_layers or (op.name != "embedding" and x.axis >= x.ndim - weight.ndim + 1):  # It is not the batch.
        return in_parts(x.full_tensor(x.group.device_near(0, x.pieces)), *rest)
    return rowwise(op.like(in_parts, (x, *rest), {}))


def in_parts(
    x: Tensor,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    name: str,
    settings: Sequence[Any],
    inputs: Sequence[Tensor] = (),
) -> Tensor:
    """The layer `name` on plain tensors. It is one operation to the transform below, which must not move `parts`.

    A copy waits for the work of both its devices. So all copies go out before any kernel, and all come back after.
    That transform may pass `inputs`, the copies that it has of `x`.
    """
    if has_torch_function((x,)):
        return handle_torch_function(in_parts, (x,), x, parts, bias, name, settings, inputs=inputs)
    inputs = [send(own, part.device) for own, part in zip(inputs or [x] * len(parts), parts, strict=True)]
    sizes = [len(part) for part in parts]
    if name == "embedding":
        rows = pairwise(accumulate(sizes, initial=0))
        found = [_look_up(*each, sum(sizes), *settings) for each in zip(inputs, parts, rows, strict=True)]
        return sum((send(y, x.device) for y in found[1:]), send(found[0], x.device))
    biases = [None] * len(parts) if bias is None else list(map(send, bias.split(sizes), [p.device for p in parts]))
    results = [getattr(F, name)(*each, *settings) for each in zip(inputs, parts, biases, strict=True)]
    return torch.cat([send(y, x.device) for y in results], 1 - parts[0].ndim)


def _look_up(ids: Tensor, part: Tensor, rows: tuple[int, int], total: int, padding: int | None) -> Tensor:
    """Zeros for the ids that another part has. One that no part has is left for torch to refuse."""
    start, stop = rows
    elsewhere = ((ids < start) & (ids >= 0)) | ((ids >= stop) & (ids < total))
    own = padding % total - start if padding is not None and start <= padding % total < stop else None
    return F.embedding((ids - start).masked_fill(elsewhere, 0), part, own).masked_fill_(elsewhere.unsqueeze(-1), 0)
