"""One call of a torch function, and what is known of its effects."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from abreast import _torch
from abreast._ops.operands import map_operands, tensors_in
from abreast._ops.over_rows import over_rows

T = TypeVar("T")

_IN_PLACE = """
    __setitem__ __set__ __delete__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__ module_load
""".split()
# Operators that update running statistics though their schemas deny it: where `running_mean` comes among the
# arguments, and the argument that turns the update on.
_STATISTICS: dict[str, tuple[int, str | None]] = {
    **dict.fromkeys("batch_norm native_batch_norm _batch_norm_impl_index".split(), (3, "training")),
    **dict.fromkeys("cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit".split(), (3, "training")),
    **dict.fromkeys("batch_norm_gather_stats batch_norm_gather_stats_with_counts".split(), (3, None)),
    "instance_norm": (3, "use_input_stats"),
    "batch_norm_update_stats": (1, None),
}
# Their schemas declare a write, but they only tell autograd or the allocator something.
_ONLY_MARKED = ("retain_grad", "record_stream")
_RANDOM = frozenset(
    """
    rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal poisson binomial
    uniform exponential geometric cauchy log_normal random _standard_gamma _sample_dirichlet gumbel_softmax
    kaiming_uniform fractional_max_pool2d fractional_max_pool3d
    fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices
    """.split()
)
_DROPOUTS = frozenset(
    """
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout native_dropout
    """.split()
)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}


def _by_function(compute: Callable[[Any], T]) -> Callable[[Any], T]:
    """A cache for facts about a function. It leaves out partials, which are made for one call and hold its tensors."""

    class Cache(dict[Any, Any]):
        def __missing__(self, func: Any) -> T:
            if len(self) >= 4096:
                self.clear()
            return compute(func) if type(func) is partial else self.setdefault(func, compute(func))

    return Cache().__getitem__


@_by_function
def name_of(func: Any) -> str:
    """`add_` for `Tensor.add_`, `T` for the getter of `Tensor.T`, and `data=` for the setter of `Tensor.data`."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        owner = func.__self__
        return getattr(owner, "fget", owner).__name__ + ("" if name == "__get__" else "=")
    return name


class Op:
    """A function with its arguments, and the transform that is running it: what every rule receives."""

    __slots__ = ("args", "func", "kwargs", "transform")

    def __init__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], transform: Any = None
    ) -> None:
        self.func, self.args, self.kwargs, self.transform = func, args, kwargs, transform

    def like(self, func: Any = None, args: tuple[Any, ...] | None = None, kwargs: dict[str, Any] | None = None) -> Op:
        """Another operation for the same transform. What is not given stays as it is."""
        args, kwargs = self.args if args is None else args, self.kwargs if kwargs is None else kwargs
        return Op(self.func if func is None else func, args, kwargs, self.transform)

    def mapped(self, function: Callable[[Any], Any]) -> Op:
        """The same call, with `function` applied to each tensor among its arguments."""
        return Op(self.func, map_operands(function, self.args), map_operands(function, self.kwargs), self.transform)

    @property
    def name(self) -> str:
        return name_of(self.func)

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        """An argument, whether it was given by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def replace(self, position: int, name: str, value: Any) -> Op:
        """The same call with one argument changed."""
        if position < len(self.args):
            return Op(
                self.func, (*self.args[:position], value, *self.args[position + 1 :]), self.kwargs, self.transform
            )
        return Op(self.func, self.args, {**self.kwargs, name: value}, self.transform)

    def respelled(self) -> Op:
        """The same call with its first operand by position, and torch's keywords in place of NumPy's."""
        kwargs = self.kwargs
        if not kwargs.keys().isdisjoint(_NUMPY_NAMES) and not hasattr(self.func, "__code__"):
            native: tuple[str, ...] = (
                ("x1", "x2") if self.name in ("cosine_similarity", "pairwise_distance", "cdist") else ()
            )
            native += ("x",) if self.args or self.name in ("vander", "linalg_vecdot", "linalg_vander") else ()
            native += ("axis",) if "quantize" in self.name else ()
            kwargs = {key if key in native else _NUMPY_NAMES.get(key, key): item for key, item in kwargs.items()}
        first = next((key for key in ("input", "tensors", "tensor") if key in kwargs), None)
        if self.args or first is None or self.name == "where":
            return Op(self.func, self.args, kwargs, self.transform)
        return self.like(args=(kwargs[first],), kwargs={key: item for key, item in kwargs.items() if key != first})

    def tensors(self) -> list[Tensor]:
        """Every tensor among the arguments, in order."""
        found = tensors_in(self.args)
        return found + tensors_in(self.kwargs) if self.kwargs else found

    def run(self, operand: Callable[[Any], Any] | None = None) -> Any:
        """Call the function, with `operand` applied to each tensor among its arguments."""
        if operand is None:
            return self.func(*self.args, **self.kwargs)
        if self.kwargs:
            return self.func(*map_operands(operand, self.args), **map_operands(operand, self.kwargs))
        return self.func(*map_operands(operand, self.args))

    def written(self) -> list[Tensor]:
        """The arguments that this call may change, in value or in metadata."""
        find = _writer(self.func)
        found = [] if find is None else tensors_in(find(self))
        if self.kwargs:
            if self.kwargs.get("inplace"):
                found.append(self.arg(0, "input"))
            if "out" in self.kwargs:
                found += tensors_in(self.kwargs["out"])
        return found

    def is_random(self) -> bool:
        """Whether this call draws random numbers."""
        name = _random_name(self.func)
        if name is None:
            return False
        if self.func is over_rows:
            return self.kwargs["random"]
        if name in _DROPOUTS:
            return self.arg(1, "p", 0.5) > 0 and bool(self.arg(2, "training", self.kwargs.get("train", True)))
        if name.startswith("rrelu"):
            return bool(self.arg(3 if name == "rrelu" else 4, "training", False))
        if name == "scaled_dot_product_attention":
            return self.arg(4, "dropout_p", 0) > 0
        if name == "multi_head_attention_forward":
            return self.arg(10, "dropout_p", 0) > 0 and bool(self.arg(13, "training", True))
        if name in _RECURRENT:
            packed = not isinstance(self.args[3], bool)
            layers, dropout, training = self.args[4 + packed : 7 + packed]
            return layers > 1 and dropout > 0 and training
        return True


@_by_function
def _random_name(func: Any) -> str | None:
    """The name of `func`'s out-of-place form; None if it never draws."""
    name = name_of(func).partition(".")[0].removesuffix("_")
    attends = func is over_rows or name in ("scaled_dot_product_attention", "multi_head_attention_forward")
    return name if name in (*_RANDOM, *_DROPOUTS, *_RECURRENT) or attends or name.startswith("rrelu") else None


def updates_statistics(func: Any) -> bool:
    """Whether `func` is a norm with running statistics. Autograd does not count its writes to those."""
    return getattr(func, "__name__", "").partition(".")[0] in _STATISTICS


@_by_function
def _writer(func: Any) -> Callable[[Op], Any] | None:
    """How to find what `func` writes to; None if only `out=` or `inplace=` make it write."""
    name = getattr(func, "__name__", "")
    in_python = hasattr(func, "__code__")
    if func is over_rows:
        return lambda op: op.kwargs["written"]
    if updates_statistics(func):
        first, flag = _STATISTICS[name.partition(".")[0]]
        first = 1 if in_python else first
        return lambda op: (
            (flag is None or op.arg(5, flag, True))
            and (op.arg(first, "running_mean"), op.arg(first + 1, "running_var"))
        )
    if _torch.is_dispatcher_op(func):
        return lambda op: _torch.written_by_schema(func, op.args, op.kwargs)
    if name in ("embedding", "embedding_bag") and in_python:
        return lambda op: op.kwargs.get("max_norm") is not None and op.arg(1, "weight")
    places = {} if in_python or name in _ONLY_MARKED else _torch.written_by_operator(name)
    if places.keys() - {0}:  # The name does not tell: observers, optimizers and loss scalers.
        return lambda op: [op.arg(position, keyword) for position, keyword in places.items()]
    if places or name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        return lambda op: op.args[0] if op.args else [op.kwargs.get(key) for key in ("input", "tensor", "self")]
    return None
