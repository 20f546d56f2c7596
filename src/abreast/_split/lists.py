"""What torch's optimizers, clipping and GradScaler need of split parameters: operators on lists, and state to match."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._devices import send
from abreast._ops.op import Op
from abreast._split.gradients import parts_like
from abreast._split.tensor import Split
from abreast._split.writes import wrote

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
LayOut = Callable[[Tensor, Tensor], Tensor]


def takes_lists(op: Op) -> bool:
    return op.name.startswith(("_foreach_", "_fused_", _UNSCALE)) and isinstance(op.args[0], (list, tuple))


def run(op: Op) -> Any:
    """Run an operator on lists item by item, and each item piece by piece."""
    if op.name == _UNSCALE:
        return _unscale(*op.args)
    if op.name in ("_foreach_norm", "_foreach_max"):
        norm = partial(torch.linalg.vector_norm, ord=op.get("ord", 2), dtype=op.kwargs.get("dtype"))
        return list(map(norm if op.name == "_foreach_norm" else torch.max, op.args[0]))
    results = [_run_item(op, index) for index in range(len(op.args[0]))]
    return op.args[0] if op.name.endswith("_") else tuple(results)


def _run_item(op: Op, index: int) -> Any:
    lead = op.args[0][index]
    pieces = lead.pieces if isinstance(lead, Split) else [lead]

    def parts(value: Any) -> list[Any]:
        """An argument, for each piece. Only lists of tensors or numbers for each item are as long as the first."""
        if isinstance(value, (list, tuple)) and len(value) == len(op.args[0]):
            return [[part] for part in parts(value[index])]
        if isinstance(value, Split) and value.axis is None and len(pieces) == 1:
            return [send(value.pieces[0], pieces[0].device)]
        if isinstance(value, Split) or (isinstance(value, Tensor) and value.ndim):
            return parts_like(op, lead, value if value.shape == lead.shape else value.expand(lead.shape))
        is_moved = isinstance(value, Tensor) and not value.is_cpu
        return [send(value, piece.device) if is_moved else value for piece in pieces]

    args, kwargs = list(map(parts, op.args)), {name: parts(value) for name, value in op.kwargs.items()}
    results = [
        op.func(*(column[place] for column in args), **{name: column[place] for name, column in kwargs.items()})
        for place in range(len(pieces))
    ]
    if op.name.endswith("_"):
        return wrote(op.transform, lead)
    return lead.with_parts([result[0] for result in results]) if isinstance(lead, Split) else results[0][0]


def _unscale(grads: list[Tensor], found: Tensor, factor: Tensor) -> None:
    flags: dict[torch.device, Tensor] = {}
    for piece in (piece for grad in grads for piece in (grad.pieces if isinstance(grad, Split) else [grad])):
        flag = flags.setdefault(piece.device, torch.zeros_like(found, device=piece.device))
        getattr(torch, _UNSCALE)([piece], flag, send(factor, piece.device))
    group = next(grad.group for grad in grads if isinstance(grad, Split))
    found.add_(send(group.total(list(flags.values())), found.device)).clamp_(max=1)


@cache
def install(kind: type[Split], lay_out: LayOut) -> None:
    """Keep optimizers' state for parameters of class `kind` where `lay_out(state, parameter)` puts it."""

    def fitted(parameter: Tensor, value: Any) -> Any:
        has_rows = isinstance(value, Tensor) and value.ndim and value.shape[:1] == parameter.shape[:1]
        is_concerned = has_rows and (isinstance(value, kind) or value.shape == parameter.shape)
        return lay_out(value, parameter) if is_concerned else value

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """The state may be from a pickle, or from before the parameters moved."""
        for parameter, state in () if torch.compiler.is_compiling() else optimizer.state.items():
            if isinstance(state, dict) and (isinstance(parameter, kind) or kind in map(type, state.values())):
                state.update({key: new for key, old in state.items() if (new := fitted(parameter, old)) is not old})

    _torch.reroute_loaded_state(fitted)
    _torch.before_optimizer_step(before_step)
