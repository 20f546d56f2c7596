"""Runs code that is marked `per_device` on one device, and joins what it returns and assigns on all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import send
from abreast._dispatch.shell import Shell
from abreast._explain.report import warn_once
from abreast._ops.op import Op
from abreast._split.group import Group
from abreast._split.pieces import PieceRunner
from abreast._split.tensor import Split
from abreast._state.batch_axis import row_axes
from abreast._state.join import Column, Join
from abreast._state.modules import assign, differing
from abreast._state.objects import ResultMap
from abreast._state.shadows import Shadows
from abreast._state.tree import leaves
from abreast._state.variables import Missing

#: The attributes that a run on one device has assigned, by module and name.
Assigned = dict[tuple[nn.Module, str], Any]


@dataclass
class MarkedCall:
    """A call of marked code. `module` is None for a function, and `splits` are its split arguments."""

    op: Op
    name: str
    module: nn.Module | None
    splits: list[Split]

    def refuse(self, problem: str) -> NoReturn:
        raise self.op.transform.refusal(f"{self.name} is marked per_device, but {problem}")

    @contextmanager
    def shadow(self, replica: Callable[[Tensor], Tensor], group: Group, assigned: Assigned) -> Iterator[Any]:
        """Yields a shadow of the module that holds `replica(x)` for each tensor, or None if there is no module.

        Attributes that the block assigns go to `assigned`, and not to the module.
        """
        if self.module is None:
            yield None
            return
        shadows = Shadows.holding(self.module, replica)
        pairs = [(real, shadows.of(real)) for real in shadows.modules]
        state = [(own, key, x, _torch.version(x)) for _, own in pairs for key, x in _tensors_of(own).items()]
        pairs = [(real, vars(shadow)) for real, shadow in pairs if not isinstance(real, torch.jit.ScriptModule)]
        for _, own in pairs:  # Plain attributes, such as a cached mask or a weight that a hook has computed.
            tensors = {key: x for key, x in own.items() if isinstance(x, Tensor) and not isinstance(x, Shell)}
            own.update({key: replica(x) for key, x in tensors.items() if x.device in group.devices})
        before = [dict(own) for _, own in pairs]
        try:
            yield shadows.root
            for shadow, key, tensor, version in state:
                if _torch.version(tensor) != version or _tensors_of(shadow).get(key) is not tensor:
                    self.refuse(
                        f"changed its {key}, which each device would do from its own rows. Mark only the parts of it "
                        "that keep no state."
                    )
            changed = [differing(old, own) for (_, own), old in zip(pairs, before, strict=True)]
        finally:
            shadows.release()
        for (real, own), names in zip(pairs, changed, strict=True):
            assigned.update({(real, key): shadows.outward(own.get(key, Missing)) for key in names})

    def join_results(self, runner: PieceRunner, lead: Split, results: list[Any]) -> Any:
        """One result from those of the slots. Each tensor in it must have a row for each row of `lead`."""
        repair = "Work it out outside the marked code."

        def join(pieces: Column) -> Any:
            if not isinstance(first := pieces[0], Tensor):
                if isinstance(first, (int, float)) and len(set(map(repr, pieces))) > 1:
                    self.refuse(f"returned a number that differs between devices: {list(pieces)}. {repair}")
                return first
            if (axis := _row_axis(pieces, runner, lead)) is None:
                self.refuse(
                    f"from {runner.rows()} rows it returned shapes {[tuple(x.shape) for x in pieces]}. Each "
                    "result must keep a row for each row of the batch; reduce outside the marked code."
                )
            return runner.join(pieces, axis, self.splits)

        def mismatch(values: Column) -> NoReturn:
            self.refuse(f"returned a {type(values[0]).__name__} with other items on each device. {repair}")

        return Join(join, mismatch)(results)

    def join_attribute(self, runner: PieceRunner, lead: Split, key: str, values: list[Any]) -> Any:
        """An attribute with a row for each row is joined as a result is. Any other must be the same on all devices."""
        columns = [leaves(value, ResultMap) for value in values]
        is_regular = len(values) == len(runner.slots) and len(set(map(len, columns))) == 1 and columns[0]
        has_rows = is_regular and all(_row_axis(each, runner, lead) is not None for each in zip(*columns, strict=True))
        if has_rows and not (len(values) > 1 and _are_same(columns)):
            return self.join_results(runner, lead, values)
        if len({repr(value) for value in values if isinstance(value, (int, float))}) > 1 or not _are_same(columns):
            warn_once(
                f"{self.name} is marked per_device, but its {key} came out differently on each device, and the first "
                "one's is kept. Set it outside the marked code.",
                category=UserWarning,
            )
        return values[0]


def assign_all(runs: Sequence[Assigned], join: Callable[[str, list[Any]], Any]) -> None:
    """Set each attribute that some of `runs` assigned to `join(name, values)`."""
    for module, key in dict.fromkeys(chain.from_iterable(runs)):
        values = [run[module, key] for run in runs if (module, key) in run]
        assign(vars(module), key, Missing if values[0] is Missing else join(key, values))


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {key: x for table in _torch.own_tensors(module) for key, x in table.items() if x is not None}


def _row_axis(pieces: Sequence[Tensor], runner: PieceRunner, lead: Split) -> int | None:
    """The axis on which each of `pieces` has its slot's rows, if that is clear."""
    axes = row_axes([piece.shape for piece in pieces], runner.rows())
    if lead.axis in axes:
        return lead.axis
    # A rank has one piece, and one shape cannot show that the rows have moved to another axis.
    return axes[0] if len(axes) == 1 and lead.group.is_one_process else None


def _are_same(columns: list[list[Tensor]]) -> bool:
    return all(
        len(other) == len(columns[0])
        and all(x.shape == y.shape and x.equal(send(y, x.device)) for x, y in zip(columns[0], other, strict=True))
        for other in columns[1:]
    )
