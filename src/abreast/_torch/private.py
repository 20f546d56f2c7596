"""Every private torch name that abreast uses. Checked on torch 2.11 to 2.14."""

from __future__ import annotations

import importlib
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, reduce, wraps
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils._pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

T = TypeVar("T")
C = TypeVar("C", bound=Callable[..., Any])
_META = torch.device("meta")
_FSDP = "torch.distributed.fsdp."

#: For each class in torch's pytree registry, its `flatten_fn` and `unflatten_fn`.
PYTREE_NODES = torch.utils._pytree.SUPPORTED_NODES

#: Context manager: neither modes nor subclasses see the calls inside.
no_interception = torch._C.DisableTorchFunction


#: The FLOPs of abreast's own dispatcher operators, given their arguments. torch's registry is slow to import.
OWN_FLOPS: dict[Any, Callable[..., int]] = {}


def flops_of(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """The FLOPs of one dispatcher operator, by torch's formulas; 0 where it has none."""
    from torch.utils.flop_counter import flop_registry  # Slow to import.

    if op in OWN_FLOPS:
        return OWN_FLOPS[op](*args)
    formula = flop_registry.get(getattr(op, "_overloadpacket", None))
    return 0 if formula is None else formula(*args, **kwargs, out_val=result)


#: The dispatcher's operators behind `Tensor.to`, and behind a `reshape` that has had to copy.
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default


def as_without_modes(op: Any, has_subclasses: bool) -> AbstractContextManager[Any]:
    """Inside a dispatch mode, the context in which the kernel of `op` does what it would do under no mode.

    Torch turns off all that lies above the mode. The calls that a kernel makes would then count no versions, ignore
    conjugate and negative views, and not be autocast. Only autograd, which has had its turn, must stay off.
    """
    stack, keys = ExitStack(), torch._C.DispatchKey
    is_custom = op.namespace not in ("aten", "prim")
    if is_custom and not has_subclasses and not torch._C._len_torch_dispatch_stack():
        stack.enter_context(torch.overrides.enable_reentrant_dispatch())
        stack.enter_context(no_dispatch())
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        return stack
    for key in (keys.Conjugate, keys.Negative, keys.ZeroTensor, *[keys.ADInplaceOrView] * is_custom):
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
    return stack


def makes_new_tensors(op: Any) -> bool:
    """Whether a dispatcher operator is neither a view nor in place."""
    return all(returned.alias_info is None for returned in op._schema.returns)


# Tensors


def new_shell(cls: type[T], shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype) -> T:
    """An instance of a Tensor subclass with no data. On `meta`, misuse is an error where it would be a segfault."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=_META)  # type: ignore[type-var]


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as that memory lives."""
    if torch._C._has_storage(tensor):
        return torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    inner = torch.func.debug_unwrap(tensor)  # A `torch.func` transform wraps each tensor in one with no storage.
    return id(tensor) if inner is tensor else storage_id(inner)


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes, but not those through `.data`, BatchNorm, fused optimizers or on inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether some elements are certainly one place in memory, as after `expand`."""
    return torch._debug_has_internal_overlap(tensor) == 1


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`copy_` for each pair, in few kernels."""
    torch._foreach_copy_(list(targets), list(sources))


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, torch.memory_format | None]:
    """The device, dtype and memory format that the arguments of `Tensor.to` ask for."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


def written_by_schema(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a `torch.ops` operator declares that it writes to. For a packet, any overload counts."""
    schemas = [op._schema] if hasattr(op, "_schema") else op._schemas.values()
    return [
        args[index] if index < len(args) and not argument.kwarg_only else kwargs.get(argument.name)
        for schema in schemas
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def written_by_operator(name: str) -> dict[int, str]:
    """The positions and keywords of the arguments, but for `out`, that some overload of `torch.<name>` writes to."""
    return {
        index: argument.name
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        # TorchScript has overloads of its own, such as a `sort` of lists.
        if torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write and not argument.kwarg_only
    }


def is_dispatcher_op(func: Any) -> bool:
    return isinstance(func, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


# Modules

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
NormWithStatistics = torch.nn.modules.batchnorm._NormBase


def script_method(module: Any, name: str) -> Any:
    """A scripted module's compiled method, even if an attribute hides it."""
    return module._c._get_method(name)


def blank_scripted(module: Any) -> Any:
    """A shallow copy of a scripted module, whose parameters, buffers and children are still to be assigned."""
    return module._replicate_for_data_parallel()


# Placement

#: Context manager: neither dispatch modes nor subclasses see the kernels inside.
no_dispatch = torch._C._DisableTorchDispatch

#: The `__torch_function__` of a subclass that has none.
no_torch_function = torch._C._disabled_torch_function_impl


def new_hollow(
    cls: type[T], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> T:
    """An instance of a Tensor subclass that is on `device` and has a storage with a size, but no memory."""
    hollow = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)  # type: ignore[type-var]
    torch._C._set_throw_on_mutable_data_ptr(hollow)  # type: ignore[arg-type]
    return hollow


def as_instance(cls: type[T], tensor: torch.Tensor) -> T:
    """An instance of a Tensor subclass that shares the memory of `tensor`, and not its graph."""
    return torch.Tensor._make_subclass(cls, tensor)  # type: ignore[type-var]


def has_own_kernels(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is of a subclass with a `__torch_dispatch__`, and so perhaps has no memory of its own."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def next_node_number() -> int:
    """The number of the next autograd node that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


def running_node() -> Any:
    """The autograd node that this thread is running, or whose hooks it is, if any."""
    return torch._C._current_autograd_node()


def running_node_number() -> int | None:
    """The number of the autograd node that this thread is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def own_tensors(module: torch.nn.Module) -> tuple[Any, Any]:
    """The tables, by name, of a module's own parameters and buffers. An entry may be None, and may be assigned."""
    return module._parameters, module._buffers


def uncompiled_call(module: torch.nn.Module) -> Callable[..., Any]:
    """What calling `module` runs, hooks included, if it has no `COMPILED_CALL`."""
    return _hook(module, "_call_impl")


def wrap_module_backward_hooks(wrap: Callable[[Any], Any]) -> None:
    """Have each call of a module use `wrap(hook)` in place of each of its backward hooks and backward pre-hooks."""
    module: Any = torch.nn.Module
    hooks, pre_hooks = _hook(module, "_get_backward_hooks"), _hook(module, "_get_backward_pre_hooks")
    module._get_backward_hooks = lambda self: tuple([wrap(hook) for hook in kind] for kind in hooks(self))
    module._get_backward_pre_hooks = lambda self: [wrap(hook) for hook in pre_hooks(self)]


#: Context manager, given a tensor: writes to it in the block leave its `version` as it was.
uncounted_writes = torch.autograd.grad_mode._unsafe_preserve_version_counter


@contextmanager
def no_transforms() -> Iterator[None]:
    """Run a block outside the `torch.func` transforms that the caller is in. Their tensors need `untransformed`."""
    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        yield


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


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The table of the hooks that `register_hook` has added. An entry may be assigned."""
    return tensor._backward_hooks or {}


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor that is like one of a transform: its value, or under `vmap` the first of its values."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        axis, tensor = functorch.maybe_get_bdim(tensor), functorch.get_unwrapped(tensor)
        tensor = tensor if axis < 0 else tensor.select(axis, 0)
    return tensor


def kernel_name(op: Any) -> str:
    """A dispatcher operator's name, such as `aten::add`, whatever its overload."""
    return op._schema.name


def in_ddp_forward() -> bool:
    """Whether a DistributedDataParallel is running its module."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def in_transform_other_than_jvp() -> bool:
    functorch = torch._C._functorch
    return any(level.key() != functorch.TransformType.Jvp for level in functorch.get_interpreter_stack() or ())


def is_backward_hook(function: Any) -> bool:
    """Whether `function` is the autograd Function that full backward hooks hang on. It does no work."""
    return function is torch.nn.modules._functions.BackwardHookFunction


@contextmanager
def unfused_rnns() -> Iterator[None]:
    """Have RNNs run step by step, and not in a library whose workspace a dry run cannot see."""
    before = torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before[0])
        torch._C._set_cudnn_enabled(before[1])


# Interception

#: Where rules look operators up by name.
NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "nn": torch._C._nn,
    "VF": torch._C._VariableFunctions,
    "special": torch.special,
    "linalg": torch.linalg,
    "fft": torch.fft,
    "autograd": torch.autograd,
    "init": torch.nn.init,
}


def never_compiled(function: C) -> C:
    """Decorator: `torch.compile` leaves the function, and all that it calls, alone."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


@contextmanager
def no_modes() -> Iterator[None]:
    """Take abreast's function mode off the stack, as torch does while a mode handles a call."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    others = [mode for mode in modes if not type(mode).__module__.startswith("abreast.")]
    for mode in reversed(others):
        torch.overrides._push_mode(mode)
    try:
        yield
    finally:
        for _ in others:
            torch.overrides._pop_mode()
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def mode_stacks() -> tuple[list[Any], list[Any]]:
    """This thread's function modes and dispatch modes, outermost first."""
    return (
        torch.overrides._get_current_function_mode_stack(),
        torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    )


def set_mode_stacks(stacks: tuple[list[Any], list[Any]]) -> None:
    """Make `mode_stacks` give `stacks` again."""
    for owner, now, wanted in zip((torch.overrides, torch.utils._python_dispatch), mode_stacks(), stacks, strict=True):
        shared = next((i for i, (a, b) in enumerate(zip(now, wanted, strict=False)) if a is not b), len(wanted))
        for _ in now[shared:]:
            owner._pop_mode()
        for mode in wanted[min(shared, len(now)) :]:
            owner._push_mode(mode)


#: Whether autograd may use a thread for each device.
is_multithreading_enabled = torch._C._is_multithreading_enabled


def labelled(name: str) -> AbstractContextManager[Any]:
    """Name a block in `torch.profiler`, at almost no cost while that is off."""
    return torch._C._profiler._RecordFunctionFast(name)


@contextmanager
def below_dispatch() -> Iterator[None]:
    """Inside `__torch_dispatch__`, let calls on plain tensors run as they do at the top."""
    keys = torch._C.DispatchKey
    with torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False):
        yield


def _hook(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise RuntimeError(
            f"abreast needs {name} from {getattr(owner, '__name__', owner)}, which torch {torch.__version__} lacks. "
            "Without it results could be wrong. Install torch 2.11 to 2.14, or a later abreast."
        )
    return getattr(owner, name)


def reroute_function_apply(gate: Callable[..., Any]) -> bool:
    """Send every `Function.apply` to `gate(function, apply, args, kwargs)`. Says if those bound earlier follow."""
    base = _hook(torch.autograd.function, "_SingleLevelFunction")
    # In torch 2.11, this is how a non-reentrant checkpoint keeps its inputs. It does no work, and torch needs its node.
    input_saver = getattr(importlib.import_module("torch.utils.checkpoint"), "_NoopSaveInputs", None)

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is input_saver:
            with no_interception():
                # The first input is a dummy that asks for the node. Torch made it under our mode, so it may be a shell.
                return super(base, cls).apply(torch.empty(0, requires_grad=True), *args[1:])
        return gate(cls, super(base, cls).apply, args, kwargs)

    base.apply = classmethod(apply)
    stock = vars(torch.autograd.Function)["apply"]
    if isinstance(stock, classmethod):
        return True

    # In torch 2.14, `Function.apply` is C++, and reaches the one above only under a `torch.func` transform.
    def outer_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        run = stock.__get__(None, cls)
        return run(*args, **kwargs) if in_func_transform() else gate(cls, run, args, kwargs)

    torch.autograd.Function.apply = classmethod(wraps(stock)(outer_apply))  # type: ignore[method-assign, assignment]
    return False


def reroute_scripts(gate: Callable[..., Any]) -> None:
    """Send every call of scripted or traced code to `gate(script, call, args, kwargs)`."""
    for name in ("ScriptFunction", "ScriptMethod"):
        kind = _hook(torch._C, name)

        def call(self: Any, *args: Any, _stock: Any = kind.__call__, **kwargs: Any) -> Any:
            return gate(self, partial(_stock, self), args, kwargs)

        kind.__call__ = call


def reroute_variable(gate: Callable[..., Any]) -> None:
    """Send `Variable(data, ...)` to `gate(stock, data, ...)`."""
    legacy = _hook(torch._C, "_LegacyVariableBase")
    torch.autograd.Variable.__new__ = lambda cls, *args, **kwargs: gate(partial(legacy.__new__, cls), *args, **kwargs)  # type: ignore[method-assign]


def reroute_checkpoint(gate: Callable[..., Iterator[None]]) -> None:
    """Send non-reentrant checkpoints to the generator `gate(start, function, args, kwargs)`.

    `start(function, args, kwargs)` is torch's own generator, which yields once, while the region first runs.
    """
    module = importlib.import_module("torch.utils.checkpoint")
    # In torch 2.14, `checkpoint` calls this one, and the older name is a shim that it passes by.
    if newer := getattr(module, "_checkpoint_without_reentrant_generator_impl", None):
        module._checkpoint_without_reentrant_generator_impl = (  # type: ignore[attr-defined]
            lambda function, args, kwargs, **settings: gate(partial(newer, **settings), function, args, kwargs)
        )
        return
    stock = _hook(module, "_checkpoint_without_reentrant_generator")
    settings = list(inspect.signature(stock).parameters).index("args") - 1

    def generator(function: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        def start(function: Any, inputs: Any, keywords: Any) -> Iterator[None]:
            return stock(function, *args[:settings], *inputs, **keywords)

        return gate(start, function, args[settings:], kwargs)

    module._checkpoint_without_reentrant_generator = generator  # type: ignore[attr-defined]


class Backward(NamedTuple):
    """A request to the autograd engine. It `accumulates` into `.grad`, or else returns the gradients of `inputs`."""

    roots: Sequence[Any]
    inputs: Sequence[Any]
    retain_graph: bool
    accumulates: bool


_backward_gates: list[Callable[..., Any]] = []


def reroute_backward(gate: Callable[..., Any], *, innermost: bool = False) -> None:
    """Send each backward pass to `gate(run, request)`, where `run(request)` gives None for an unused input."""
    stock = _hook(torch.autograd, "_engine_run_backward")

    def engine(roots: Any, seeds: Any, retain: bool, create: bool, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        settings = dict(zip(("allow_unreachable", "accumulate_grad"), args, strict=False), **kwargs)

        def run(request: Backward) -> Any:
            lenient = {} if request.inputs is inputs else {"allow_unreachable": True}
            return stock(request.roots, seeds, request.retain_graph, create, request.inputs, **settings | lenient)

        gated = reduce(lambda inner, gate: partial(gate, inner), _backward_gates, run)
        grads = gated(Backward(roots, inputs, retain, settings.get("accumulate_grad", False)))
        if not settings.get("allow_unreachable") and (unused := [i for i, g in enumerate(grads or ()) if g is None]):
            raise unused_input(unused[0])
        return grads

    _backward_gates.insert(0 if innermost else len(_backward_gates), gate)
    if _backward_gates == [gate]:
        torch.autograd._engine_run_backward = engine  # type: ignore[assignment, attr-defined]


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


def _rewrap(wrapper: Any, wrap: Callable[[Any], Any]) -> None:
    """Have a `no_grad` wrapper call `wrap(function)`. That also reaches aliases of it that were imported earlier."""
    inner = _hook(wrapper, "__wrapped__")
    for cell in wrapper.__closure__ or ():
        if cell.cell_contents is inner:
            cell.cell_contents = wrap(inner)


def reroute_grouping(kind: type, stand_in: Callable[[Any], Any]) -> None:
    """Have optimizers and clipping put each tensor of class `kind` in the group of `stand_in(tensor)`.

    The C++ function behind it must stay as it is, since `torch.compile` knows that one by its identity.
    """

    def rerouted(stock: Callable[..., Any]) -> Callable[..., Any]:
        def grouped(lists: Sequence[Sequence[Any]], with_indices: bool = False) -> Any:
            if torch.compiler.is_compiling() or not any(isinstance(x, kind) for tensors in lists for x in tensors):
                return stock(lists, with_indices)
            groups = stock([list(map(stand_in, tensors)) for tensors in lists], True)
            return {
                key: ([[tensors[i] for i in indices if tensors] for tensors in lists], indices if with_indices else [])
                for key, (_, indices) in groups.items()
            }

        return grouped

    _rewrap(
        _hook(importlib.import_module("torch.utils._foreach_utils"), "_group_tensors_by_device_and_dtype"), rerouted
    )


def unused_input(index: int) -> RuntimeError:
    """The engine's error for an input of `autograd.grad`."""
    return RuntimeError(
        f"The differentiated Tensor at index {index} appears to not have been used in the graph. "
        "Set allow_unused=True if this is the desired behavior."
    )


def edge_of(x: Any) -> tuple[Any, int]:
    """The node and output number of a tensor or a GradientEdge."""
    with torch.inference_mode(False):
        return torch.autograd.graph._get_grad_fn_or_grad_acc(x), x.output_nr


def set_hook_table(tensor: torch.Tensor, table: dict[int, Any]) -> None:
    """Have `register_hook` add to `table`. Autograd calls its hooks only after `attach_hook_table`.

    A tensor that has a table keeps it.
    """
    if tensor._backward_hooks is None:
        tensor._backward_hooks = table


def attach_hook_table(tensor: Any) -> None:
    if tensor.grad_fn is not None:
        tensor.grad_fn._register_hook_dict(tensor)


def hook_table_of_node(node: Any) -> dict[int, Any]:
    """The table that `node.register_hook` adds to."""
    with node.register_hook(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


def saved_tensor_hooks() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The innermost (pack, unpack) pair, or None where there is none."""
    return _hook(torch._C._autograd, "_top_saved_tensors_default_hooks")(True)


def run_compiled_code_eagerly(when: Callable[[], bool]) -> None:
    """Make compiled functions run their Python source `when()`. Unlike `set_stance`, this can depend on the thread."""
    frames = importlib.import_module("torch._dynamo.eval_frame")
    stock = _hook(frames, "_callback_from_stance")
    frames._callback_from_stance = lambda callback: None if when() else stock(callback)  # type: ignore[attr-defined]
    # In torch 2.13, fullgraph=True raises if nothing was compiled, unless it finds a count already under way.
    if count := getattr(frames, "set_fullgraph_compiled_frame_count", None):
        frames.set_fullgraph_compiled_frame_count = lambda value: 0 if when() else count(value)  # type: ignore[attr-defined]


# Stacked tensors and modules

#: What `pack_padded_sequence` and `pad_packed_sequence` call.
PACKING = (torch._pack_padded_sequence, torch._pad_packed_sequence)

#: The hooks that fire in a module's backward, and all that its call leads to.
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", *BACKWARD_HOOKS)
#: Every attribute that nn.Module gives itself, but `training`.
MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"training"}
#: Where `Module.compile` keeps the compiled call.
COMPILED_CALL = "_compiled_call_impl"
#: Attributes that torch derives from the others, and `rederive` makes again.
DERIVED_STATE = frozenset({"_flat_weights", "_flat_weight_refs", "flatten_parameters", COMPILED_CALL})


def rederive(module: torch.nn.Module) -> None:
    """Mend a module that was put together from another's attributes."""
    if isinstance(module, torch.nn.RNNBase):
        module._init_flat_weights()
    elif is_compiled(module):
        module._initialize()  # type: ignore[operator]


def has_old_backward_hooks(module: torch.nn.Module) -> bool:
    """Whether it has hooks from the deprecated `register_backward_hook`."""
    shared: Any = torch.nn.modules.module
    if shared._global_backward_hooks and shared._global_is_full_backward_hook is False:
        return True
    return bool(module._backward_hooks) and module._is_full_backward_hook is False


def is_compiled(module: torch.nn.Module) -> bool:
    return "dynamo_ctx" in vars(module)


def as_parameter(tensor: T) -> T:
    """Have `isinstance(tensor, nn.Parameter)` hold."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_history(tensor: torch.Tensor) -> bool:
    """Whether it requires a gradient. A view that was taken under `no_grad` says so too, but passes none on."""
    autograd: Any = torch._C._autograd
    without = (autograd.CreationMeta.NO_GRAD_MODE, autograd.CreationMeta.INFERENCE_MODE)
    return tensor.requires_grad and not (tensor._is_view() and autograd._get_creation_meta(tensor) in without)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange what two Python objects stand for in C++. Graphs that have saved either go on seeing the same values."""
    torch._C._swap_tensor_impl(first, second)


def is_newest(tensor: torch.Tensor) -> bool:
    """Whether autograd has recorded nothing on this thread since it made `tensor`, so that nothing has used it."""
    return tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() + 1 == next_node_number()


def is_higher_order(func: Any) -> bool:
    """Whether `func` is an operator that takes functions, as `torch.cond` does."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def swap_parametrizations(cache: dict[Any, Any]) -> dict[Any, Any]:
    """Have `parametrize.cached()` keep its weights in `cache`, and return where it kept them so far."""
    module: Any = torch.nn.utils.parametrize
    before, module._cache = module._cache, cache
    return before


#: How many `torch.func` transforms the caller is inside; None for none.
transform_level = torch._C._functorch.maybe_current_level


def storage_id_of(storage: torch.UntypedStorage) -> int:
    """`storage_id` of the tensors in `storage`."""
    return storage._cdata


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor into whose `.grad` a node of the autograd graph adds, if it does."""
    return getattr(node, "variable", None) if node.name() == "torch::autograd::AccumulateGrad" else None


@contextmanager
def vmap_without_loops() -> Iterator[None]:
    """Have `torch.vmap` raise for an operator that it has no rule for, where it would warn and loop."""
    functorch = torch._C._functorch
    before = functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined]
    functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(before)  # type: ignore[attr-defined]


# Ranks


def job_store() -> Any:
    """The store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def all_gather_single(target: torch.Tensor, source: torch.Tensor, group: Any) -> None:
    """torch 2.13 renames it."""
    stock = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    stock(target, source, group=group)


def reroute_collectives(names: Sequence[str], gate: Callable[..., Any]) -> None:
    """Send those of these methods that ProcessGroup has to `gate(name, run, group, arguments)`.

    Every collective of `torch.distributed` ends in one, also where no mode sees it, as inside an autograd Function.
    """
    kind = torch.distributed.ProcessGroup

    def gated(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        def method(group: Any, *args: Any, **kwargs: Any) -> Any:
            return gate(name, partial(stock, group, *args, **kwargs), group, (*args, *kwargs.values()))

        return method

    for name in filter(partial(hasattr, kind), names):
        setattr(kind, name, gated(name, getattr(kind, name)))


def objects_in_flight() -> list[Any]:
    """The object that `all_gather_object` or `gather_object` is sending, if this thread is in one."""
    codes = [
        inspect.unwrap(getattr(torch.distributed, name)).__code__ for name in ("all_gather_object", "gather_object")
    ]
    return [frame.f_locals["obj"] for frame, _ in traceback.walk_stack(None) if frame.f_code in codes]


def functional_collective(func: Any) -> str | None:
    """The name of `func`, if it is an operator of `torch.distributed._functional_collectives`."""
    if not is_dispatcher_op(func):
        return None
    space, _, name = getattr(func, "_overloadpacket", func)._qualified_op_name.partition("::")
    return name if space in ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional") else None


def function_of(node: Any) -> Any:
    """The autograd Function of which `node` is a step, if any."""
    return getattr(node, "_forward_cls", None)


def node_number(node: Any) -> int:
    """Counts up as a thread makes autograd nodes."""
    return node._sequence_nr()


#: A number for the backward pass that is running.
backward_task = torch._C._current_graph_task_id


def names_inputs() -> bool:
    """In a Function's backward: whether the pass is `autograd.grad`, or has `inputs=`."""
    return not torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(leaf: torch.Tensor) -> bool:
    """Whether the running backward pass adds to `leaf.grad`. It cannot see inside a reentrant checkpoint."""
    return will_run(torch.autograd.graph.get_gradient_edge(leaf).node)


def is_accumulating() -> bool:
    """In a leaf's hook: whether the gradient goes to `.grad`, and not to the caller of `autograd.grad`."""
    return will_run(torch._C._current_autograd_node())


def will_run(node: Any) -> bool:
    """Whether the running backward pass runs `node`, or returns the gradient that reaches it if it is no leaf's."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Torch refuses the question for an input of `autograd.grad`.
        return False


def register_first_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
    """`register_hook`, ahead of those that are there."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in list(hooks)[:-1]:  # Not `move_to_end`, which C++ does not see.
        hooks[key] = hooks.pop(key)
    return handle


def hook_table(tensor: torch.Tensor) -> Any:
    """The hooks that see the tensor's gradient before it is accumulated, by key; None before the first."""
    return tensor._backward_hooks


def hooks_of(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """Those that see its gradient, before or after it is accumulated."""
    return [*(tensor._backward_hooks or {}).values(), *(tensor._post_accumulate_grad_hooks or {}).values()]


def is_sharding_hook(hook: Any) -> bool:
    """Whether `hook` is one of the Functions or tensor hooks by which FSDP2 follows backward. They change nothing."""
    return (getattr(hook, "__module__", None) or "").startswith(_FSDP)


def in_sharding_hook() -> bool:
    """Whether FSDP2's own code is running."""
    return any(frame.f_globals.get("__name__", "").startswith(_FSDP) for frame, _ in traceback.walk_stack(None))


# Kernels

#: The shared library behind `torch._C`.
EXTENSION_FILE: str = torch._C.__file__
#: Context manager: autocast is off on every device.
no_autocast = torch._C._DisableAutocast
#: Whether the caller is inside a `torch.func` transform.
in_func_transform = torch._C._are_functorch_transforms_active
#: Context manager: the dispatcher passes autograd by.
below_autograd = torch._C._AutoDispatchBelowAutograd
#: Whether `torch.jit.trace` is recording.
is_jit_tracing = torch._C._is_tracing


def run_while_tracing(function: C) -> C:
    """Decorator: `torch.compile` calls the function once, as it traces, and keeps the result.

    It is what `torch.compiler.assume_constant_result` does, without its slow import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def has_autocast(kind: str) -> bool:
    """`torch.amp.is_autocast_available`, which `torch.compile` cannot trace in torch 2.11."""
    return torch.amp.is_autocast_available(kind)


def in_forward_mode() -> bool:
    """Whether tensors may have tangents."""
    return torch.autograd.forward_ad._current_level >= 0


def needs_stock_operators() -> bool:
    """Whether a transform is active that custom operators and Functions cannot serve.

    Nested forward modes silently get zeros from a Function's `jvp`, `functionalize` raises on any Function, and under
    `torch.compile` a custom operator's gradient is closed to `torch.func`.
    """
    if in_forward_mode():
        return True
    if not in_func_transform():
        return False
    functorch = torch._C._functorch
    return torch.compiler.is_compiling() or any(
        level.key() == functorch.TransformType.Functionalize for level in functorch.get_interpreter_stack()
    )


def is_eager() -> bool:
    """Whether this is eager code under no transform, where any autograd Function will do."""
    return not (in_func_transform() or needs_stock_operators() or is_jit_tracing())


def is_bare(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values lie at its address, and no dispatch mode wants to see what is done with them."""
    return (tensor.is_cpu or tensor.is_cuda) and not (
        torch._C._dispatch_isTensorSubclassLike(tensor) or tensor.is_neg() or tensor._is_zerotensor()
    )


def fused_adam(*lists: list[torch.Tensor], lr: float, betas: tuple[float, float], eps: float) -> None:
    """torch's Adam kernel. `lists` are parameters, gradients, counts of steps, and two moments or AMSGrad's three."""
    parameters, grads, steps, means, squares, *peaks = lists
    settings: dict[str, Any] = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps, "weight_decay": 0.0}
    torch._fused_adam_(
        parameters,
        grads,
        means,
        squares,
        peaks[0] if peaks else [],
        steps,
        amsgrad=bool(peaks),
        maximize=False,
        **settings,
    )


def watch_norm_clipping(look: Callable[[list[torch.Tensor]], None]) -> None:
    """Show `look` the tensors that `get_total_norm` and `clip_grads_with_norm_` get, also from `clip_grad_norm_`."""

    def watched(stock: Callable[..., Any]) -> Callable[..., Any]:
        first = next(iter(inspect.signature(stock).parameters))

        def function(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.pop(first)
            tensors = [given] if isinstance(given, torch.Tensor) else list(given)
            look(tensors)
            return stock(tensors, *args[1:], **kwargs)

        return function

    for wrapper in (torch.nn.utils.get_total_norm, torch.nn.utils.clip_grads_with_norm_):
        _rewrap(wrapper, watched)


#: `add_` and `addcmul_` over lists of tensors, in one call.
add_all, addcmul_all = torch._foreach_add_, torch._foreach_addcmul_


def wrap_backward(
    node: Any,
    function: Any,
    context: Callable[[], AbstractContextManager[Any]],
    finish: Callable[[Any], Any] = lambda grads: grads,
) -> None:
    """If `node` is a step of the autograd Function `function`, run its backward inside `context()`, then `finish`."""
    if function_of(node) is function:
        stock, reference = type(node).apply, weakref.ref(node)

        def apply(*grads: Any) -> Any:
            with context():
                grads = stock(reference(), *grads)
            return finish(grads)

        node.apply = apply
