"""Hyperparameters that are one value, or one for each member."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast._explain.report import warn_once
from abreast._members import registry
from abreast._stacked.constants import constant

#: One number, or one for each member.
Values = float | Sequence[float] | Tensor
#: The same, ready for arithmetic: a number, or a tensor [N].
Operand = Any


def parse(name: str, values: Any, below: float = float("inf")) -> float | list[float]:
    """`values` as plain floats, each of which must be at least 0 and less than `below`."""
    values = values.tolist() if hasattr(values, "tolist") else values
    many = isinstance(values, Iterable) and not isinstance(values, str)
    items = [item.tolist() if hasattr(item, "tolist") else item for item in values] if many else [values]
    for item in items:
        if not isinstance(item, (int, float)) or not (0 <= item < below or item == below == float("inf")):
            limit = "" if below == float("inf") else f" and below {below}"
            raise ValueError(f"{name} must be at least 0{limit}, as one number or one a member, but got {item!r}.")
    return [float(item) for item in items] if many else float(items[0])


def checked_like(name: str, value: Any, old: Any) -> Any:
    """One member's new `value` for any optimizer's hyperparameter, of which only the `old` one says what it is."""
    if isinstance(old, (tuple, list)) and name == "betas":
        if not isinstance(betas := parse(name, value, below=1), list) or len(betas) != len(old):
            raise ValueError(f"One member's betas are {len(old)} numbers, but got {value!r}.")
        return tuple(betas)
    if not isinstance(old, (int, float, Tensor)) or value is None:
        return value
    if not isinstance(number := value.tolist() if hasattr(value, "tolist") else value, (int, float)):
        raise ValueError(f"One member has one {name}, but got {value!r}.")
    return parse(name, number) if name in ("lr", "initial_lr", "eps", "weight_decay", "momentum") else number


def member_count(tensors: Sequence[Tensor]) -> int | None:
    """The size of the leading axis, if all have the same."""
    sizes = {len(tensor) if tensor.ndim else None for tensor in tensors}
    return sizes.pop() if len(sizes) == 1 else None


def check_count(name: str, count: int, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.shape[:1] != (count,):
            raise ValueError(
                f"{name} is for {count} members, but a parameter has shape {list(tensor.shape)}. Pass "
                "ensemble.parameters(), whose leading axis counts the members, and one value for each. Other "
                "parameters need a group or an optimizer of their own."
            )


def warn_if_plain(name: str, tensors: list[Tensor], repair: str) -> None:
    """Warn of a tensor that is no ensemble's, whose first axis may be as long as a member axis by chance.

    Tensors that are no module's parameters and come without an ensemble's are weights for `call_each` or `functional`.
    """
    if torch.compiler.is_compiling():
        return
    plain = registry.outside_ensembles(tensors)
    alone = len(plain) == len(set(map(id, tensors)))
    for tensor in plain:
        if tensor.shape[:1] > (1,) and (isinstance(tensor, nn.Parameter) or not alone):
            warn_once(
                f"{name} treats the rows of a parameter of shape {list(tensor.shape)} as {len(tensor)} members, but it "
                "is not an Ensemble's. Give a plain parameter to torch's own optimizer and clipping. If it does have "
                f"a row for each member, as weights for call_each do, the result is right: {repair}.",
                category=UserWarning,
            )
            return


def check_kernel_choice(foreach: Any, fused: Any) -> None:
    """torch's two options are accepted, so that a line written for torch runs. The step chooses its own kernel."""
    for name, value in (("foreach", foreach), ("fused", fused)):
        if value not in (None, True, False):
            raise TypeError(f"{name} is True, False or None, but got {value!r}.")
    if foreach and fused:
        raise RuntimeError("fused and foreach cannot both be True, as in torch. Leave them out: neither is needed.")


def precise_dtype(device: torch.device) -> torch.dtype:
    """The dtype for arithmetic on hyperparameters, which torch's own optimizers do in Python."""
    return torch.float32 if device.type == "mps" else torch.float64


def as_operand(values: tuple[float, ...], device: torch.device) -> Operand:
    """The members' `values`, as one number if they are all the same."""
    if isinstance(values[0], (list, tuple)):
        raise TypeError(
            f"A parameter group holds one value, but was given {values[0]!r}. Pass a list when you make the optimizer: "
            "param_groups[i] is then member i's."
        )
    if values[0] == values[-1] and values.count(values[0]) == len(values):
        return float(values[0])
    return constant(values, device, precise_dtype(device))


def broadcast(value: Operand, like: Tensor) -> Any:
    """`value`, to broadcast over `like` [N, *shape] in its dtype."""
    if not isinstance(value, Tensor):
        return value
    value = value if value.dtype is torch.bool else value.to(like.dtype)
    return value.view(-1, *[1] * (like.ndim - 1)) if value.ndim else value


def add_scaled(tensor: Tensor, other: Tensor, factor: Operand) -> Tensor:
    """`tensor + factor * other`."""
    if isinstance(factor, Tensor):
        return torch.addcmul(tensor, other, broadcast(factor, other))
    return tensor.add(other, alpha=factor) if factor else tensor


def where_active(active: Tensor | None, value: Any, otherwise: float) -> Any:
    """`value` for the members that take this step, and `otherwise` for the rest."""
    if active is None:
        return value
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=precise_dtype(active.device), device=active.device)
    return torch.where(active, value, otherwise)


def masked(active: Tensor | None, tensor: Tensor) -> Tensor:
    """`tensor` with zeros for the members that sit this step out, whatever they held."""
    return tensor if active is None else torch.where(broadcast(active, tensor), tensor, 0)
