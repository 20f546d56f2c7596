"""Watches torch's own optimizers and clipping, for the uses that would train an ensemble wrongly.

The hooks are installed with the first Ensemble. While none is alive, they return at once.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import _torch
from abreast._devices import is_capturing
from abreast._dispatch.stack import in_members
from abreast._explain.report import warn_once
from abreast._members import registry, whole_stacks
from abreast._members.inner_state import inner_ensembles
from abreast._split.parameters import Dealt, blocks_of
from abreast._stacked.absence import anyone_absent, present

_ELEMENTWISE = "SGD Adam AdamW SparseAdam Adamax NAdam RAdam RMSprop Adagrad Adadelta ASGD Rprop".split()
_ELEMENTWISE_STEPS = {inspect.unwrap(getattr(torch.optim, name).step) for name in _ELEMENTWISE}
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# From each ensemble's module that no optimizer has stepped yet to the members that it was made from.
_untrained: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Parameter]]] = weakref.WeakKeyDictionary()
# Set on an optimizer after its one warning, so that later steps need not look. Optimizers do not pickle it.
_WARNED = "_abreast_warned"
#: abreast's optimizers, and the others that have stepped while an Ensemble lived.
optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
#: The locks of the Ensembles inside members that have run a subset, or may have looped, with gradients on.
may_leave_out: weakref.WeakSet[Any] = weakref.WeakSet()
#: The modules of the ensembles that have `devices`.
dealt_ensembles: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch(stacked: nn.Module, members: Sequence[nn.Module] = ()) -> None:
    """Watch the training of an ensemble's module. `members` are the originals, if it has just been made from them."""
    _torch.before_optimizer_step(_before_step)
    _torch.watch_norm_clipping(_before_clipping)
    _torch.on_parameter_registration(whole_stacks.on_registration)
    _torch.on_buffer_registration(whole_stacks.on_registration)
    registry.register(stacked)
    if members:
        _untrained[stacked] = [weakref.ref(parameter) for member in members for parameter in member.parameters()]


@_torch.run_while_tracing
def _is_watching() -> bool:
    """Inside a member's own method, each member has its own parameters, so any tool is right."""
    return registry.any_ensemble() and not in_members()


def _before_clipping(tensors: list[Tensor]) -> None:
    """`tensors` are parameters or their gradients."""
    if _is_watching():
        # Compiled code is guarded by these identities, and a gradient's changes at every step.
        compiling = torch.compiler.is_compiling()
        _warn_of_clipping(*[id(tensor) for tensor in tensors if not compiling or isinstance(tensor, nn.Parameter)])


def _has_members(ids: Sequence[int]) -> bool:
    """Whether any of these is the id of an ensemble's parameter or of its gradient. A lone member cannot be mixed."""
    given = set(ids)
    parameters = (p for p in registry.stacked_parameters() if p.is_leaf)
    return any((id(p) in given or id(p.grad) in given) and p.shape[:1] > (1,) for p in parameters)


@_torch.run_while_tracing
def _warn_of_clipping(*ids: int) -> None:
    if _has_members(ids):
        warn_once(
            "torch.nn.utils.clip_grad_norm_, get_total_norm and clip_grads_with_norm_ use one norm for all members of "
            "an Ensemble, so each member's gradient, or NaN, changes the others'. Call abreast.optim.clip_grad_norm_, "
            "which clips each member by itself and returns their norms. Under Lightning, call it in "
            "configure_gradient_clipping, in place of gradient_clip_val.",
            category=UserWarning,
        )


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    if not _is_watching():
        return None
    compiling = torch.compiler.is_compiling()
    if not compiling and type(optimizer).__hash__ is not None:
        optimizers.add(optimizer)
    if not compiling and _untrained:
        _refuse_originals(optimizer)
    keeps_apart = getattr(optimizer, "_keeps_members_apart", False)
    if getattr(optimizer, _WARNED, False) or (keeps_apart and (compiling or not may_leave_out)):
        return None
    if not keeps_apart and not _is_elementwise(type(optimizer)):
        ids = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        if _warn_of_mixing(type(optimizer), *ids) and not compiling:
            setattr(optimizer, _WARNED, True)
        return None
    if compiling:
        return None
    # `args` begins with the optimizer. With a closure, as under Lightning, this step's gradients do not exist yet.
    if len(args) > 1 and args[1] is not None:
        return (args[0], functools.partial(_after_closure, optimizer, args[1]), *args[2:]), kwargs
    if kwargs.get("closure") is not None:
        return args, {**kwargs, "closure": functools.partial(_after_closure, optimizer, kwargs["closure"])}
    _warn_of_absent_members(optimizer)
    return None


def _refuse_originals(optimizer: Optimizer) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for stacked, references in list(_untrained.items()):
        originals = [parameter for reference in references if (parameter := reference()) is not None]
        used = not originals or any(parameter.grad is not None for parameter in originals)
        if used or any(id(parameter) in held for parameter in stacked.parameters()):
            _untrained.pop(stacked, None)
        elif any(id(p) in held for p in originals) and any(p.grad is not None for p in stacked.parameters()):
            raise RuntimeError(
                "This optimizer holds the parameters of the original members, which have no gradients: an Ensemble "
                "copies its members, and trains the copies. Make the optimizer from ensemble.parameters()."
            )


@_torch.run_while_tracing
def _is_elementwise(kind: type[Optimizer]) -> bool:
    """Whether its step is that of a stock optimizer that treats each element by itself. torch wraps every `step`."""
    return inspect.unwrap(kind.step) in _ELEMENTWISE_STEPS


@_torch.run_while_tracing
def _warn_of_mixing(kind: type[Optimizer], *ids: int) -> bool:
    """Returns whether the optimizer holds an ensemble's parameters."""
    if found := _has_members(ids):
        warn_once(
            f"{kind.__name__} holds the parameters of an Ensemble, and is not known to treat each element "
            "by itself. A norm or a mean over a whole parameter, as in Adafactor, LBFGS, Muon, LAMB and LARS, mixes "
            "the members. Use abreast.optim.SGD, Adam or AdamW, or abreast.optim.PerMember, which gives each member an "
            "optimizer of its own. If this one does treat each element by itself, and no subset is trained, the "
            "result is right.",
            category=UserWarning,
        )
    return found


def _after_closure(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    loss = closure()
    _warn_of_absent_members(optimizer)
    return loss


def _ignores_zeros(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether a gradient of zero is the same as none, in this step and in later ones."""
    is_our_sgd = "dampening" in getattr(optimizer, "_numbers", ())
    plain = is_our_sgd or isinstance(optimizer, (torch.optim.SGD, torch.optim.Adagrad))
    return plain and not any(group.get(name) for name in ("momentum", "weight_decay", "lr_decay"))


def _warn_of_absent_inner_members(optimizer: Optimizer) -> None:
    """Only the outermost members are counted in backward, so here a gradient of all zeros has to tell."""
    held = {id(p) for group in optimizer.param_groups if not _ignores_zeros(optimizer, group) for p in group["params"]}
    found = [
        p.grad.ne(0).reshape(*p.shape[:axes], -1).any(-1)
        for root in registry.roots()
        for ensemble, axes in inner_ensembles(root)
        if ensemble._lock in may_leave_out
        for p in ensemble.parameters()
        if id(p) in held and p.grad is not None and p.numel() and not is_capturing(p.device)
    ]
    if found and torch.stack([(has.any(-1) & ~has.all(-1)).any().to(found[0].device) for has in found]).any():
        warn_once(
            "Some members of an Ensemble inside a member seem to have taken no part in this step. "
            f"{type(optimizer).__name__} takes that for a gradient of zero, so its momentum, running averages or "
            "weight decay change them too. Train all of the inner members in each step, or use SGD without these.",
            category=UserWarning,
        )
        setattr(optimizer, _WARNED, True)


def _masks_of(parameter: Tensor) -> list[Tensor | None]:
    """Which members have a gradient, for each piece. Torch reads zeros for a piece that has none, if another has."""
    pieces = [piece for rows, piece in blocks_of(parameter) if rows] if isinstance(parameter, Dealt) else [parameter]
    masks = [present(piece, piece.grad) for piece in pieces if piece.grad is not None]
    is_partial = 0 < len(masks) < len(pieces) and any(parameter is other for other in registry.stacked_parameters())
    return [*masks, torch.zeros(1, dtype=torch.bool, device="cpu")] if is_partial else masks


def _warn_of_absent_members(optimizer: Optimizer) -> None:
    if may_leave_out:
        _warn_of_absent_inner_members(optimizer)
    if not (anyone_absent() or dealt_ensembles) or getattr(optimizer, "_keeps_members_apart", False):
        return
    groups = [group for group in optimizer.param_groups if not _ignores_zeros(optimizer, group)]
    found = [mask for group in groups for p in group["params"] for mask in _masks_of(p) if mask is not None]
    # One wait for the device, however many parameters there are.
    if found and not is_capturing(found[0].device) and not torch.cat([m.to(found[0].device) for m in found]).all():
        warn_once(
            f"Some members of an Ensemble took no part in this step, but {type(optimizer).__name__} takes that for a "
            "gradient of zero, so its momentum, running averages or weight decay change them too. Use "
            "abreast.optim.SGD, Adam or AdamW, which leave such members alone.",
            category=UserWarning,
        )
        setattr(optimizer, _WARNED, True)
