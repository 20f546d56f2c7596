"""Gradient hooks on a split tensor. Each fires once, with the gradient of the whole batch."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle

from abreast import _torch
from abreast._autograd.copies import recording
from abreast._autograd.originals import hook_parts
from abreast._autograd.passes import TOO_LATE, call_hooks, current_pass
from abreast._ops.op import Op
from abreast._split.backward import hook_across_shards, returning_plain
from abreast._split.gradients import Builder, JointIdentity, cut_like, gradient_builder
from abreast._split.partial_backward import is_needless
from abreast._split.pieces import always


@always("Tensor.register_hook")
def register_hook(op: Op) -> Any:
    x, hook = op.args
    if not x.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    if _torch.is_fsdp_hook(hook) and x.argument is None:  # It only needs to know that backward has come this far.
        return x.pieces[0].register_hook(hook)
    if (source := x.argument) is not None:
        return source.register_hook(returning_plain(hook, op.transform.shards))
    x.track_evenly()
    gradient, hook = gradient_builder(x), hook_across_shards(hook, op.transform.shards)
    if x.axis is None:
        return x.pieces[0].register_hook(
            lambda grad: None if is_needless(of_node=False) else _visit([hook], gradient, [grad])[0]
        )
    if x.hooks is None:
        if x.is_leaf:
            pieces = [piece for piece in x.pieces if piece.requires_grad]
            tracked = [piece.requires_grad for piece in x.pieces]
            return register_multi_grad_hook(pieces, partial(_observe, hook, gradient, tracked))
        x.hooks = OrderedDict()
        # Before any use, the pieces can be given one node, which calls the hooks. Later, a slower `Pass` must.
        is_early = not x.used and not x.retains_grad and x.aliases is None
        if is_early:
            with recording():
                joined = JointIdentity.apply(partial(_at_joint_node, x.hooks, gradient), *x.pieces)
            x.pieces = x.group.held(joined, x.slots)
        hook_parts(x.pieces, gradient, partial(cut_like, gradient), x.hooks).has_a_node = is_early
    handle = RemovableHandle(x.hooks)
    x.hooks[handle.id] = hook
    return handle


def _at_joint_node(hooks: dict[int, Any], gradient: Builder, grads: Sequence[Any]) -> Sequence[Any]:
    now = current_pass()
    return grads if now is not None and now.calls(hooks) else _visit(hooks.values(), gradient, grads)


def _visit(hooks: Iterable[Callable[..., Any]], gradient: Builder, grads: Sequence[Any]) -> Sequence[Any]:
    if (whole := gradient(grads)) is None:
        return grads
    whole, changed = call_hooks(list(hooks), whole)  # type: ignore[assignment]
    return cut_like(gradient, grads, whole) if changed else grads


def _observe(hook: Callable[..., Any], gradient: Builder, tracked: list[bool], grads: Sequence[Any]) -> None:
    """The hook of a split leaf. Some pieces' gradients are in `.grad` already, so it may not change them."""
    arrived = iter(grads)
    grad = gradient([next(arrived) if is_tracked else None for is_tracked in tracked])
    if grad is not None and call_hooks([hook], grad)[1]:
        raise RuntimeError(TOO_LATE)
