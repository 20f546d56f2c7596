"""Autograd: the nodes of the graph, the backward pass that is running, and hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch

#: The `node_number` of the next autograd node that this thread makes.
next_node_number = torch._C._autograd._get_sequence_nr
#: The autograd node that this thread is running, or whose hooks it is running, if any.
running_node = torch._C._current_autograd_node
#: A number for the backward pass that is running, or -1 outside backward.
backward_task = torch._C._current_graph_task_id
#: Whether the backward pass that is running retains the graph.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


# The graph


def has_history(tensor: torch.Tensor) -> bool:
    """Whether it requires a gradient. A view that was taken under `no_grad` says so too, but passes none on."""
    autograd: Any = torch._C._autograd
    if not tensor.requires_grad or not tensor._is_view():
        return tensor.requires_grad
    kinds, kind = autograd.CreationMeta, autograd._get_creation_meta(tensor)
    if kind == kinds.IN_CUSTOM_FUNCTION and tensor._base is not None and tensor._base.requires_grad:
        with suppress(RuntimeError):  # It has a node, but its base has been written to.
            return tensor.grad_fn is not None
    return kind not in (kinds.NO_GRAD_MODE, kinds.INFERENCE_MODE)


def edge_of(x: Any) -> tuple[Any, int]:
    """The node and output number of a tensor or a GradientEdge."""
    with torch.inference_mode(False):
        return torch.autograd.graph._get_grad_fn_or_grad_acc(x), x.output_nr


def function_of(node: Any) -> Any:
    """The autograd Function of which `node` is a step, if any."""
    return getattr(node, "_forward_cls", None)


def is_compiled_graph(function: Any) -> bool:
    """Whether `function` is the autograd Function that `torch.compile` has made for a graph."""
    return hasattr(function, "_aot_id")


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor into whose `.grad` a node of the autograd graph adds, if it does."""
    return node.variable if type(node) is _AccumulateGrad else None


def read_saved_tensors(node: Any) -> None:
    """Raises as the node's backward would, if its saved tensors have been freed or changed."""
    for name in dir(node):
        if name.startswith("_raw_saved_") and name != "_raw_saved_tensors":
            getattr(node, name.removeprefix("_raw"))
    getattr(node, "saved_tensors", None)


def node_number(node: Any) -> int:
    """Counts up as a thread makes autograd nodes."""
    return node._sequence_nr()


def is_newest(tensor: torch.Tensor) -> bool:
    """Whether autograd has recorded nothing on this thread since it made `tensor`, so that nothing has used it."""
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() + 1 == next_node_number()


def wrap_backward(
    node: Any,
    function: Any,
    context: Callable[[], AbstractContextManager[Any]],
    finish: Callable[[Any], Any] = lambda grads: grads,
) -> None:
    """If `node` is a step of the autograd Function `function`, run its backward inside `context()`, then `finish`."""
    if function_of(node) is function:
        stock, reference = type(node).apply, weakref.ref(node)
        wrapped = vars(node).get("apply")  # By another transform, which needs its own context too.

        def apply(*grads: Any) -> Any:
            with context():
                grads = stock(reference(), *grads) if wrapped is None else wrapped(*grads)
            return finish(grads)

        node.apply = apply


@contextmanager
def passed_over(node: Any) -> Iterator[None]:
    """Have a step of an autograd Function hand on zeros, and not run its backward."""
    wanted = (parent._input_metadata[output] for parent, output in node.next_functions if parent is not None)
    blanks = [next(wanted) if needed else None for needed in node.needs_input_grad]
    own = vars(node).get("apply")
    node.apply = lambda *_: tuple(x and torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in blanks)
    try:
        yield
    finally:
        vars(node).pop("apply") if own is None else vars(node).update(apply=own)


# The running backward pass


def running_node_number() -> int | None:
    """The `node_number` of `running_node()`, if there is one."""
    node = running_node()
    return None if node is None else node._sequence_nr()


def backward_has_inputs() -> bool:
    """In a Function's backward: whether the pass is `autograd.grad(y, inputs)` or `y.backward(inputs=...)`."""
    return not torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Whether the running backward pass runs `node`, or returns the gradient that reaches it if it is no leaf's."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Torch refuses the question for an input of `autograd.grad`.
        return False


def will_accumulate(leaf: torch.Tensor) -> bool:
    """Whether the running backward pass adds to `leaf.grad`. It cannot see inside a reentrant checkpoint."""
    return will_run(torch.autograd.graph.get_gradient_edge(leaf).node)


def is_accumulating() -> bool:
    """In a leaf's hook: whether the gradient goes to `.grad`, and not to the caller of `autograd.grad`."""
    return will_run(running_node())


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def unused_input(index: int) -> RuntimeError:
    """The engine's error for an input of `autograd.grad`."""
    return RuntimeError(
        f"The differentiated Tensor at index {index} appears to not have been used in the graph. "
        "Set allow_unused=True if this is the desired behavior."
    )


# Hooks


def hook_table(tensor: torch.Tensor) -> Any:
    """The dict that `tensor.register_hook` adds to, or None before the first hook. An entry may be assigned."""
    return tensor._backward_hooks


def hooks_of(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """The hooks from `register_hook` and from `register_post_accumulate_grad_hook`."""
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether `hooks_of` would find any, without building the list."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def set_hook_table(tensor: torch.Tensor, table: dict[int, Any]) -> None:
    """Have `register_hook` add to `table`. Autograd calls its hooks only after `attach_hook_table`.

    A tensor that has a table keeps it.
    """
    if tensor._backward_hooks is None:
        tensor._backward_hooks = table


def attach_hook_table(tensor: Any) -> None:
    if tensor.grad_fn is not None:
        tensor.grad_fn._register_hook_dict(tensor)


def register_first_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
    """`register_hook`, ahead of those that are there."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in list(hooks)[:-1]:  # Not `move_to_end`, which C++ does not see.
        hooks[key] = hooks.pop(key)
    return handle


def hook_table_of_node(node: Any) -> dict[int, Any]:
    """The table that `node.register_hook` adds to."""
    with node.register_hook(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


def saved_tensor_hooks() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The innermost (pack, unpack) pair, or None where there is none."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@contextmanager
def no_saved_tensor_hooks() -> Iterator[None]:
    """Run a block outside the caller's `saved_tensors_hooks`, such as a checkpoint's."""
    autograd, outer = torch._C._autograd, []
    try:
        while (hooks := saved_tensor_hooks()) is not None:
            autograd._pop_saved_tensors_default_hooks()
            outer.append(hooks)
        yield
    finally:
        for hooks in reversed(outer):
            autograd._push_saved_tensors_default_hooks(*hooks)
