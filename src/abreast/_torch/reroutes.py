"""The code that installs each patch, except that of `Function.apply`. Only the table in `patches.py` calls it."""

from __future__ import annotations

import copy
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce, wraps
from typing import Any, NamedTuple

import torch

from abreast._torch.autograd import unused_input

_Gate = Callable[..., Any]


def scripts(gate: _Gate) -> None:
    """Send every call of scripted or traced code to `gate(script, call, args, kwargs)`."""
    for kind in (torch.ScriptFunction, torch.ScriptMethod):

        def call(self: Any, *args: Any, _stock: Any = kind.__call__, **kwargs: Any) -> Any:
            return gate(self, partial(_stock, self), args, kwargs)

        kind.__call__ = call  # type: ignore[method-assign]


def variable(gate: _Gate) -> None:
    """Send `Variable(data, ...)` to `gate(stock, data, ...)`."""
    stock = torch._C._LegacyVariableBase.__new__
    torch.autograd.Variable.__new__ = lambda cls, *args, **kwargs: gate(partial(stock, cls), *args, **kwargs)  # type: ignore[method-assign]


def checkpoint(gate: _Gate) -> None:
    """Send non-reentrant checkpoints to the generator `gate(start, function, args, kwargs)`.

    `start(function, args, kwargs)` is torch's own generator, which yields once, while the region first runs.
    """
    module: Any = importlib.import_module("torch.utils.checkpoint")
    # In torch 2.14, `checkpoint` calls this function directly, and not the one below.
    if newer := getattr(module, "_checkpoint_without_reentrant_generator_impl", None):
        module._checkpoint_without_reentrant_generator_impl = lambda function, args, kwargs, **settings: gate(
            partial(newer, **settings), function, args, kwargs
        )
        return
    stock = module._checkpoint_without_reentrant_generator
    settings = list(inspect.signature(stock).parameters).index("args") - 1

    def generator(function: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        def start(function: Any, inputs: Any, keywords: Any) -> Iterator[None]:
            return stock(function, *args[:settings], *inputs, **keywords)

        return gate(start, function, args[settings:], kwargs)

    module._checkpoint_without_reentrant_generator = generator


def compiled_code(when: Callable[[], bool]) -> None:
    """Make compiled functions run their Python source `when()`. Unlike `set_stance`, this can depend on the thread."""

    def patch(frames: Any) -> None:
        stock = frames._callback_from_stance
        frames._callback_from_stance = lambda callback: None if when() else stock(callback)
        # In torch 2.13, fullgraph=True raises if nothing was compiled, unless it finds a count already under way.
        if count := getattr(frames, "set_fullgraph_compiled_frame_count", None):
            frames.set_fullgraph_compiled_frame_count = lambda value: 0 if when() else count(value)

    # Dynamo takes seconds to import, which a program that compiles nothing should not pay.
    if "torch._dynamo" in sys.modules:
        patch(importlib.import_module("torch._dynamo.eval_frame"))
    else:
        sys.meta_path.insert(0, _AfterImport("torch._dynamo.eval_frame", patch))


class _AfterImport:
    """An entry of `sys.meta_path` that calls `then(module)` once the module `name` has been imported."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)))
        spec.loader = copy.copy(spec.loader)  # Other modules may share it.
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self._then(module))
        return spec


class Backward(NamedTuple):
    """A request to the autograd engine. It `accumulates` into `.grad`, or else returns the gradients of `inputs`."""

    roots: Sequence[Any]
    inputs: Sequence[Any]
    retain_graph: bool
    accumulates: bool


_backward_gates: list[_Gate] = []


def backward(gate: _Gate, *, innermost: bool = False) -> None:
    """Send each backward pass to `gate(run, request)`, where `run(request)` gives None for an unused input."""
    stock = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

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


def module_backward_hooks(wrap: _Gate) -> None:
    """Have each call of a module use `wrap(hook)` in place of each of its backward hooks and backward pre-hooks."""
    module: Any = torch.nn.Module
    hooks, pre_hooks = module._get_backward_hooks, module._get_backward_pre_hooks
    module._get_backward_hooks = lambda self: tuple([wrap(hook) for hook in kind] for kind in hooks(self))
    module._get_backward_pre_hooks = lambda self: [wrap(hook) for hook in pre_hooks(self)]


def _rewrap(decorated: Any, wrap: _Gate) -> None:
    """Replace the function inside a `@no_grad` decorator by `wrap(function)`. Earlier imports of it follow too."""
    inner = decorated.__wrapped__
    for cell in decorated.__closure__ or ():
        if cell.cell_contents is inner:
            cell.cell_contents = wrap(inner)


def grouping(kind: type, stand_in: Callable[[Any], Any]) -> None:
    """Have optimizers and clipping put each tensor of class `kind` in the group of `stand_in(tensor)`.

    The C++ function behind it must stay as it is, since `torch.compile` knows that one by its identity.
    """

    def rerouted(stock: _Gate) -> _Gate:
        def grouped(lists: Sequence[Sequence[Any]], with_indices: bool = False) -> Any:
            if torch.compiler.is_compiling() or not any(isinstance(x, kind) for tensors in lists for x in tensors):
                return stock(lists, with_indices)
            groups = stock([list(map(stand_in, tensors)) for tensors in lists], True)
            return {
                key: ([[tensors[i] for i in indices if tensors] for tensors in lists], indices if with_indices else [])
                for key, (_, indices) in groups.items()
            }

        return grouped

    _rewrap(importlib.import_module("torch.utils._foreach_utils")._group_tensors_by_device_and_dtype, rerouted)


def loaded_state(place: _Gate) -> None:
    """Have an optimizer load `place(parameter, value)` for each tensor of state, before it would move that."""
    stock = torch.optim.Optimizer._process_value_according_to_param_policy

    def process(parameter: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(parameter, place(parameter, value), *args, **kwargs)

    torch.optim.Optimizer._process_value_according_to_param_policy = staticmethod(process)  # type: ignore[assignment]


def norm_clipping(look: Callable[[list[torch.Tensor]], None]) -> None:
    """Show `look` the tensors that `get_total_norm` and `clip_grads_with_norm_` get, also from `clip_grad_norm_`."""

    def watched(stock: _Gate) -> _Gate:
        first = next(iter(inspect.signature(stock).parameters))

        def function(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.pop(first)
            tensors = [given] if isinstance(given, torch.Tensor) else list(given)
            look(tensors)
            return stock(tensors, *args[1:], **kwargs)

        return function

    for decorated in (torch.nn.utils.get_total_norm, torch.nn.utils.clip_grads_with_norm_):
        _rewrap(decorated, watched)


def collectives(names: Sequence[str], gate: _Gate) -> None:
    """Send those of these methods that ProcessGroup has to `gate(name, run, group, arguments)`.

    Every collective of `torch.distributed` ends in one, also where no mode sees it, as inside an autograd Function.
    """
    kind = torch.distributed.ProcessGroup

    def gated(name: str, stock: _Gate) -> _Gate:
        def method(group: Any, *args: Any, **kwargs: Any) -> Any:
            return gate(name, partial(stock, group, *args, **kwargs), group, (*args, *kwargs.values()))

        return method

    for name in filter(partial(hasattr, kind), names):
        setattr(kind, name, gated(name, getattr(kind, name)))


def sync_batch_norm(gate: _Gate) -> None:
    """Send the `forward(input)` of any SyncBatchNorm to `gate(stock, layer, input)`."""
    kind: Any = torch.nn.SyncBatchNorm
    stock = kind.forward
    kind.forward = wraps(stock)(lambda self, input: gate(stock, self, input))


def flatten_parameters(gate: _Gate) -> None:
    """Send any RNN's `flatten_parameters()` to `gate(stock, rnn)`."""
    kind: Any = torch.nn.RNNBase
    stock = kind.flatten_parameters
    kind.flatten_parameters = wraps(stock)(lambda self: gate(stock, self))


def metric_updates(kind: Any, look: _Gate) -> None:
    """Call `look(metric)` as any Metric's `update` begins. A model may update one that is none of its submodules."""
    stock = kind.__setattr__

    @wraps(stock)
    def __setattr__(metric: Any, name: str, value: Any) -> None:
        if name == "_update_count" and value:
            look(metric)
        stock(metric, name, value)

    kind.__setattr__ = __setattr__


def metric_sync(kind: Any, gate: _Gate) -> None:
    """Send the `sync(...)` of any torchmetrics Metric to `gate(stock, metric, ...)`."""
    stock = kind.sync
    kind.sync = wraps(stock)(lambda *args, **kwargs: gate(stock, *args, **kwargs))


def dtensor_losses(kind: Any, look: _Gate) -> None:
    """Call `look(tensor)` before a DTensor's value reaches Python, and `look(tensor, value)` before `.data = value`."""

    def watched(stock: _Gate) -> _Gate:
        def method(tensor: Any, *value: Any) -> Any:
            look(tensor, *value)
            return stock(tensor, *value)

        return method

    data: Any = torch.Tensor.data
    kind.item, kind.__float__ = watched(kind.item), watched(kind.__float__)
    kind.data = property(data.__get__, watched(data.__set__))
