"""The gradients that the user's code can look at outside a call.

Autograd gives a rank's rows the number of ranks times their true gradient, and a whole tensor this rank's share of it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import unserializable_hook

from abreast import _torch
from abreast._dispatch.shell import Shell
from abreast._distributed.group import RankGroup
from abreast._distributed.transform import RankTransform
from abreast._explain.report import user_line, warn_once
from abreast._state.tree import leaves

_REPAIR = "Pass gather=False to keep the rows split, which gives them their true gradient."
# Longer lists and dicts, such as a vocabulary, are not searched at each call.
_LONGEST = 1000


class _Latest:
    #: The latest backward pass for named inputs that has reached a call's result.
    named_pass = -1


def note_pass() -> None:
    """Told that backward has reached a call's result."""
    if _torch.backward_has_inputs():
        _Latest.named_pass = _torch.backward_task()


def is_named_pass() -> bool:
    """`_torch.backward_has_inputs`, which by itself is False in the hooks of an input at which `autograd.grad` ends."""
    return _torch.backward_has_inputs() or _Latest.named_pass == _torch.backward_task()


class _Lookout:
    """A tensor's gradient hook, which acts if anything else is looking at that gradient."""

    def __init__(self, tensor: Tensor, act: Callable[[Tensor], Tensor | None], is_asked: Callable[[], bool]) -> None:
        self.act, self.is_asked, self.tensor = act, is_asked, weakref.ref(tensor)
        _torch.register_first_hook(tensor, unserializable_hook(self))
        self.hooks = weakref.ref(_torch.hook_table(tensor))

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        tensor, hooks = self.tensor(), self.hooks() or {}
        is_seen = any(not isinstance(hook, _Lookout) and not _torch.is_fsdp_hook(hook) for hook in hooks.values())
        is_seen = is_seen or (tensor is not None and tensor.retains_grad)
        return self.act(grad) if grad is not None and (is_seen or self.is_asked()) else None


def users_of(tensors: Iterable[Tensor], ends: Callable[[Any], bool]) -> dict[Any, list[Any]]:
    """Each node of the graph behind `tensors`, as far as those that `ends` picks, with the nodes that use it."""
    users: dict[Any, list[Any]] = {tensor.grad_fn: [] for tensor in tensors if tensor.grad_fn}
    waiting = list(users)
    while waiting:
        node = waiting.pop()
        for parent, _ in () if ends(node) else node.next_functions:
            if parent is not None:
                waiting += [] if parent in users else [parent]
                users.setdefault(parent, []).append(node)
    return users


def settle_whole(model: nn.Module, results: list[Tensor], call: RankTransform) -> None:
    """Give their true gradients to the whole tensors that the pieces have used, and the model has returned or kept."""
    group = call.group
    returned = {id(y): y for y in results if y.grad_fn in call.own_nodes}
    kept = {id(x): x for x in _attributes(model) if id(x) not in returned and x.grad_fn in call.own_nodes}
    group.settle(list(returned.values()))
    for tensor in kept.values():  # That takes a collective, and most are weights that nobody looks at.
        _Lookout(tensor, group.settled, lambda: False)
    if not returned and not kept:
        return
    # `autograd.grad` may take a gradient before the tensor's hooks have seen it, so settle it where it comes from.
    edges = {(x.grad_fn, x.output_nr) for x in (*returned.values(), *kept.values())}
    for node in users_of(results, lambda node: _torch.node_number(node) < call.first_node):
        if found := {i for i, edge in enumerate(node.next_functions) if edge in edges}:
            node.register_hook(partial(_settle_edges, group, found))


def _settle_edges(group: RankGroup, edges: set[int], grads: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    if not _torch.backward_has_inputs():
        return None
    return tuple(group.settled(g) if i in edges and g is not None else g for i, g in enumerate(grads))


def _attributes(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        values = [value for name, value in vars(module).items() if name not in _torch.MODULE_STATE]
        values = [value for value in values if not isinstance(value, (list, dict)) or len(value) <= _LONGEST]
        yield from (x for x in leaves([values, _torch.own_tensors(module)[1]]) if not isinstance(x, Shell))


def warn_if_seen(rows: Tensor, ranks: int, is_own_pass: Callable[[], bool]) -> None:
    """Warn, in backward, if the gradient of plain rows that come from a model is looked at."""
    where = user_line()

    def warn(_: Tensor) -> None:
        if not is_own_pass():
            warn_once(
                f"With batch='local', the gradient that a hook, retain_grad or autograd.grad shows for a model's plain "
                f"rows is {ranks} times the whole batch's, as under DistributedDataParallel. {_REPAIR}",
                where,
                UserWarning,
            )

    _Lookout(rows, warn, lambda: is_named_pass() and not _torch.backward_has_inputs())


def warn_of_functions(nodes: Iterable[Any], ranks: int) -> None:
    """Warn of autograd Functions among the nodes between two calls."""
    for function in filter(None, map(_torch.function_of, nodes)):
        is_linear = function is CheckpointFunction or function.__module__.startswith(("abreast.", "torch._functorch."))
        if not is_linear and not _torch.is_fsdp_hook(function):
            warn_once(
                f"With batch='local', the backward of {function.__name__}, which is between two calls, gets {ranks} "
                f"times the whole batch's gradient. That is wrong unless it is linear in that gradient. {_REPAIR}",
                category=UserWarning,
            )
