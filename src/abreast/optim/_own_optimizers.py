"""One member's own optimizers, which see its rows of the stacks as ordinary parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._members.inner_state import with_wrappers
from abreast._split.parameters import locate
from abreast._state.modules import is_wrapper

Make = Callable[[Any, int], Optimizer | Sequence[Optimizer]]
_IS_DUE = "_abreast_is_due"


def _refuse_unless_due(optimizer: Optimizer, *_: Any) -> None:
    if _IS_DUE not in vars(optimizer):
        raise RuntimeError(
            f"A member's own {type(optimizer).__name__} has gradients only while its PerMember steps it. Call step and "
            "zero_grad on the PerMember."
        )


def row_of(stack: Tensor, member: int) -> Tensor:
    """One member's values, in the stack's own memory. Those of another rank's member are on `meta`."""
    found = locate(stack, member)
    return torch.empty(stack.shape[1:], dtype=stack.dtype, device="meta") if found is None else found[0].data[found[1]]


def set_trained(member: nn.Module, trained: Mapping[str, bool]) -> None:
    """Have `make` find each `requires_grad` as it was before, so that it chooses the same parameters."""
    for name, parameter in member.named_parameters():
        parameter.requires_grad_(trained.get(name, parameter.requires_grad))


class OwnOptimizers:
    """What `make(member, origin)` returns. `member` is a copy, whose parameters become rows of `stacks`, by name."""

    def __init__(self, make: Make, member: nn.Module, origin: int, stacks: Mapping[str, Tensor], row: int) -> None:
        self.member, self.origin = member, origin
        tensors = dict(member.named_parameters())
        self._tensors = {name: tensors[name] for name in stacks}
        self.trained = {name: tensor.requires_grad for name, tensor in self._tensors.items()}
        self.bind(stacks, row)
        self.made: Any = make(member, origin)
        self.optimizers: list[Any] = list(self.made) if isinstance(self.made, (list, tuple)) else [self.made]
        if not self.optimizers or not all(isinstance(each, Optimizer) for each in self.optimizers):
            raise TypeError(
                f"make must return an optimizer, or a list of them, but for member {origin} it returned {self.made!r}."
            )
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._check(stacks)
        for optimizer in self.optimizers:
            with suppress(AttributeError):  # One that wraps another may have no hooks.
                optimizer.register_step_pre_hook(_refuse_unless_due)
        for optimizer in () if any(map(is_wrapper, with_wrappers(member))) else self.optimizers:
            vars(optimizer)["_keeps_members_apart"] = True  # It has one member, so no step need look for others.

    def step(self, *closure: Callable[[], Any]) -> None:
        for optimizer in self.optimizers:
            vars(optimizer)[_IS_DUE] = True
            try:
                optimizer.step(*closure)
            finally:
                del vars(optimizer)[_IS_DUE]

    def _check(self, stacks: Container[str]) -> None:
        seen: set[int] = set()
        for parameter in (p for each in self.optimizers for group in each.param_groups for p in group["params"]):
            if (name := self._names.get(id(parameter))) is None:
                raise ValueError(
                    f"The optimizer for member {self.origin} holds a tensor of shape {list(parameter.shape)} that is "
                    "not that member's. Make it from the parameters of the module that make is given."
                )
            if name not in stacks and parameter.requires_grad:
                raise ValueError(
                    f"{name!r} is shared by all members and trains, so no member's optimizer can step it. Leave it out "
                    "in make, and give it an optimizer of its own."
                )
            if id(parameter) in seen:
                raise ValueError(f"Two optimizers of member {self.origin} hold {name!r}. Give it to one of them.")
            seen.add(id(parameter))

    def layout(self) -> list[list[Any]]:
        """For each optimizer: its class, and then the names of the parameters in each of its groups."""
        return [
            [type(each).__name__, *([self._names[id(p)] for p in group["params"]] for group in each.param_groups)]
            for each in self.optimizers
        ]

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Those that its optimizers hold, by name."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return ((self._names[id(p)], p) for group in groups for p in group["params"])

    def bind(self, stacks: Mapping[str, Tensor], row: int) -> None:
        for name, tensor in self._tensors.items():
            values = row_of(stacks[name], row)
            try:
                tensor.data = values
            except RuntimeError:  # Torch refuses that between most kinds of device.
                torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad))

    def shapes(self) -> list[list[int]]:
        return [list(parameter.shape) for _, parameter in self.parameters()]

    def state(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load(self, states: Sequence[dict[str, Any]]) -> None:
        """Torch would keep the very tensors, which the source goes on writing to."""
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(copy.deepcopy(state))


class GroupView(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[misc, metaclass]
    """A group of one member's optimizer, with `params` in the place of its own. Other keys read and write through.

    It is a dict that holds `params`, since the guards of a compiled step read a group as one.
    """

    def __init__(self, optimizer: Optimizer, place: int, params: list[Tensor]) -> None:
        dict.update(self, params=params)
        self._optimizer, self._place, self._params = optimizer, place, params

    @property
    def _group(self) -> dict[str, Any]:
        return self._optimizer.param_groups[self._place]  # Loading replaces the dict.

    def __getitem__(self, key: str) -> Any:
        return self._params if key == "params" else self._group[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise TypeError("The parameters of a PerMember are those that make has chosen. Make a new one.")
        self._group[key] = value

    def __delitem__(self, key: str) -> None:
        del self._group[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._group if key != "param_names")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)
