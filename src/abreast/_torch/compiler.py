"""Torch's recorder, its compiler, and the checks that its own guards are made of."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext as DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from abreast._torch.inductor import keeps_its_errors as keeps_its_errors
from abreast._torch.inductor import with_kept_errors, writes_after_reads

_guards: Any = torch._C._dynamo.guards

#: A number that changes whenever the dict is written to.
dict_version: Callable[[Any], int] = _guards.dict_version
#: A tensor's two tables of gradient hooks. Each is None until it gets a hook.
hook_tables = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
#: Context manager: no dispatch mode is on, and torch does not know that there were any.
no_dispatch_modes = _disable_current_modes
#: The code that every backward pass runs.
BACKWARD_PASS = torch.autograd.graph._engine_run_backward.__code__
#: The key in `node.meta` that `label` sets.
LABEL = "abreast"
#: The operator behind `torch.tensor`, and the one behind `.item()`.
LIFT_FRESH, ITEM = torch.ops.aten.lift_fresh.default, torch.ops.aten._local_scalar_dense.default
#: The one behind `torch.equal`, and the one that raises the errors of `torch.linalg`.
EQUAL, CHECK_LINALG = torch.ops.aten.equal.default, torch.ops.aten._linalg_check_errors.default


def tensor_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells, in C++, whether other tensors have these classes, shapes, strides, dtypes, devices and `requires_grad`."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def settings_check() -> Callable[[], bool]:
    """Tells, in C++, whether grad mode, autocast, the default dtype, determinism and the like are still as now."""
    return _guards.GlobalStateGuard().check


def global_hook_tables() -> list[Any]:
    """The tables of the hooks that apply to all modules, or to all optimizers."""
    module: Any = torch.nn.modules.module
    optimizer: Any = __import__("torch.optim.optimizer", fromlist=["Optimizer"])
    tables = [module._global_forward_pre_hooks, module._global_forward_hooks]
    tables += [module._global_backward_pre_hooks, module._global_backward_hooks]
    return [*tables, optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks]


class WatchingMode(TorchDispatchMode):
    """The base of the modes under which `abreast.compile` looks at a function, or records it."""


def is_watched() -> bool:
    """Whether a `WatchingMode` is on. Code must then not read tensors' values only to save work."""
    count = torch._C._len_torch_dispatch_stack()
    return bool(count) and any(isinstance(torch._C._get_dispatch_stack_at(i), WatchingMode) for i in range(count))


def is_recording() -> bool:
    """Whether `record_graph` is running on this thread."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def label(tensors: Iterable[torch.Tensor], labels: Iterable[int]) -> None:
    """While `record_graph` runs, note a label on the node that has made each tensor, unless it has one."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    for tensor, each in zip(tensors, labels, strict=True):
        if (found := get_proxy_slot(tensor, get_proxy_mode().tracer, None)) is not None:  # type: ignore[union-attr]
            found.proxy.node.meta.setdefault(LABEL, each)


def record_graph(function: Callable[[], Sequence[torch.Tensor]]) -> torch.fx.GraphModule:
    """Run `function` on real tensors, and return the operators that ran. Tensors from outside become attributes."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx  # Slow to import.

    modes: list[Any] = []

    def run() -> Sequence[torch.Tensor]:
        modes.append(get_proxy_mode())
        return function()

    # Without a mode at hand, the recorder makes one to describe each tensor, which is most of its time.
    context = torch._guards.TracingContext(FakeTensorMode(allow_fallback_kernels=True))
    # What was given to `torch.compile` is recorded as the code that it is.
    with torch._guards.tracing(context), torch._dynamo.config.patch(error_on_nested_fx_trace=False):
        graph = make_fx(run, _error_on_data_dependent_ops=False)()
    vars(modes.pop().tracer).update(root=None, tensor_attrs={})  # It is in a cycle, and these hold the batch.
    return graph


def trace_graph(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """The operators that `function` runs on tensors like `inputs`, but without data."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda *inputs: function(*inputs), tracing_mode="fake")(*inputs)
    for node in graph.graph.nodes:
        node.meta.clear()  # The compiler would take up these fake tensors, and not its own.
    return graph


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """In a graph for Inductor: compute `tensor` once, and not again inside each loop that reads it."""
    from torch._inductor import inductor_prims

    return inductor_prims.force_stride_order(tensor, torch.empty_like(tensor).stride())


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[torch.Tensor], **options: Any) -> Callable[..., Any]:
    """`graph` compiled by Inductor for inputs like these, or read from Inductor's cache on disk."""
    from torch._inductor import standalone_compile

    patches = {"config_patches": options}
    with writes_after_reads():
        compiled = standalone_compile(graph, list(inputs), dynamic_shapes="from_example_inputs", options=patches)
    return with_kept_errors(compiled)


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False
