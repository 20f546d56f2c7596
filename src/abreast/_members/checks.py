"""Whether modules can be stacked."""

from __future__ import annotations

import warnings
from collections.abc import Container, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from abreast import _torch
from abreast._dispatch.stack import MEMBERS
from abreast._explain.report import user_depth
from abreast._members import trunks
from abreast._members.objects import PerMember
from abreast._stacked.binding import is_derived
from abreast._stacked.overlaps import extent
from abreast._stacked.tensor import Stacked, marks_of
from abreast._state.modules import TENSOR_TABLES, call_hooks, is_constant, is_wrapper, modules_of
from abreast._state.objects import find_in


def _kind_of(module: nn.Module) -> str:
    if is_wrapper(module):
        return f"an Ensemble ({module.extra_repr()}), each {_kind_of(module._wrapped)}"
    kind = parametrize.type_before_parametrizations(module)
    return f"a {kind.__module__}.{kind.__qualname__}"


def _describe(member: nn.Module) -> dict[str, str]:
    """What members must have in common, by name."""
    found: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for path, module in member.named_modules(remove_duplicate=False):
        tensors = [
            (f"{path}.{name}".lstrip("."), x) for table in TENSOR_TABLES for name, x in getattr(module, table).items()
        ]
        for name, value in [(path, module), *tensors]:
            if value is None:
                found[name] = "None"
            elif first_names.setdefault(id(value), name) != name:
                found[name] = f"tied to {first_names[id(value)]!r}"
            elif value is module:
                found[name] = _kind_of(module)
            else:
                role = "buffer" if not isinstance(value, nn.Parameter) else "parameter"
                role = role if value.requires_grad or role == "buffer" else "frozen parameter"
                found[name] = f"a {role} of shape {list(value.shape)} and {value.dtype} on {value.device}"
                if marks := {key: x if is_constant(x) else id(x) for key, x in marks_of(value).items()}:
                    found[name] += f" with the attributes {dict(sorted(marks.items()))}"
    return found


def check_is_module(member: Any, index: int) -> None:
    if not isinstance(member, nn.Module):
        raise TypeError(f"Member {index} is {member!r}, but must be an nn.Module. Pass instances of your model.")


def check_member(member: nn.Module, index: int) -> None:
    """Raise if `member` could not be stacked with any others."""
    check_is_module(member, index)
    for path, module in member.named_modules():
        _check_module(module, f"member {index}" + (f"'s {path}" if path else ""))
    _check_tensors(member, f"member {index}")
    for name, parameter in member.named_parameters():
        if _torch.has_hooks(parameter):
            warnings.warn(
                f"The gradient hooks on the members' {name!r} are not stacked. Register them on the Ensemble's "
                "parameter, where they see a leading member axis.",
                stacklevel=user_depth(),
            )


def check(members: Sequence[nn.Module], shared: Container[str] = ()) -> None:
    """Raise unless `members` can be stacked. `shared` are the names of the tensors that will not be."""
    owners: dict[int, int] = {}
    for index, member in enumerate(members):
        check_member(member, index)
        for name, parameter in member.named_parameters():
            if parameter.requires_grad and name not in shared and owners.setdefault(id(parameter), index) != index:
                raise ValueError(
                    f"Members {owners[id(parameter)]} and {index} share the parameter {name!r}, and stacking would "
                    "give each its own. Pass copy.deepcopy(member) for each, or name the part that they share, as in "
                    f"shared={[name.partition('.')[0]]}."
                )
    expected = _describe(members[0])
    for index, member in enumerate(members[1:], 1):
        found = _describe(member)
        if list(found.items()) == list(expected.items()):
            continue
        detail = f"member {index} has its layers in another order than member 0"
        for name in [name for name in {**expected, **found} if expected.get(name) != found.get(name)][:1]:
            detail = f"{repr(name) if name else 'the model'} is {expected.get(name, 'missing')} in member 0, "
            detail += f"and {found.get(name, 'missing')} in member {index}"
        raise ValueError(
            f"An Ensemble's members must have one architecture, but {detail}. Make them alike, or build one Ensemble "
            "for each kind."
        )


def _check_inner(ensemble: Any, where: str) -> None:
    if ensemble._dealing is not None:
        raise ValueError(f"{where.capitalize()} is an Ensemble with devices. Give them to the outermost one instead.")
    if ensemble._indices is not None:
        raise ValueError(f"{where.capitalize()} is a subset. Keep the whole Ensemble, and take the subset in forward.")
    if any(trunks.MARK in vars(module) for module in modules_of(ensemble)):
        raise ValueError(
            f"{where.capitalize()} is an Ensemble with a shared trunk, which cannot be stacked again. Keep the trunk "
            "in the outer member, and pass its output to an Ensemble of the heads."
        )
    hooks = [hook for module in modules_of(ensemble) for table in call_hooks(vars(module)) for hook in table.values()]
    if any(call_hooks(vars(ensemble))) or find_in(hooks, lambda x: isinstance(x, (PerMember, Stacked))):
        raise ValueError(
            f"{where.capitalize()} is an Ensemble that has hooks of its own, or whose members differ in theirs. Remove "
            "them, and register them after stacking."
        )


def _check_module(module: nn.Module, where: str) -> None:
    if is_wrapper(module) and module._level >= MEMBERS:
        return _check_inner(module, where)
    if isinstance(module, torch.jit.ScriptModule) or "_modules" not in vars(module):
        then = ", and wrap the whole Ensemble instead" if is_wrapper(module) else ""
        raise TypeError(
            f"An Ensemble cannot stack {where}, of type {type(module).__name__}. "
            f"Pass the plain module that it was made from{then}."
        )
    for name, value in vars(module).items():
        held = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        if any(isinstance(item, torch.optim.Optimizer) for item in held):
            raise ValueError(
                f"{where.capitalize()} owns an optimizer, {name!r}, which would go on updating weights that the "
                "Ensemble does not use. Remove it, and make one optimizer from ensemble.parameters()."
            )
    if any(nn.parameter.is_lazy(x) for table in TENSOR_TABLES for x in getattr(module, table).values()):
        raise ValueError(f"{where.capitalize()} is lazy and has no weights yet. Call each member once, then stack.")


def _check_tensors(member: nn.Module, where: str) -> None:
    """Stacking copies each tensor into a plain one, which keeps neither a subclass nor a tie through memory."""
    named = dict([*member.named_parameters(), *member.named_buffers()])
    for name, tensor in named.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
            kind = type(tensor).__name__ if tensor.layout == torch.strided else f"{tensor.layout} tensor"
            raise TypeError(
                f"An Ensemble stacks plain, dense tensors, but {where}'s {name!r} is a {kind}. Convert it, or if all "
                "members have the same, pass it as an argument."
            )
    for path, module in member.named_modules():
        others = {name: x for name, x in vars(module).items() if type(x) is Tensor and not is_derived(module, name)}
        named.update({f"{path}.{name}".lstrip("."): x for name, x in others.items() if x.layout == torch.strided})
    distinct = {id(x): name for name, x in named.items() if x.numel() and not x.is_meta}.values()
    spans = sorted((_torch.storage_id(named[name]), *extent(named[name]), name) for name in distinct)
    for (memory, _, end, first), (other, start, _, second) in pairwise(spans):
        if memory == other and start < end:
            raise ValueError(
                f"In {where}, {first!r} and {second!r} are two tensors in one memory, and stacking would part them. "
                "Tie weights by using one Parameter twice, and take views of it in forward; or clone one of the two."
            )
