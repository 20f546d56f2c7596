"""One call of a torch function, and what is known of its effects."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from abreast import _torch
from abreast._ops import families
from abreast._ops.operands import map_operands, tensors_in
from abreast._ops.over_rows import over_rows
from abreast._ops.signatures import PACKED_RNN, PADDED_RNN, Signature, cache_by_function, name_of, signature_of

_IN_PLACE = """
    __setitem__ __set__ __delete__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__ module_load
""".split()
# Operators that update running statistics though their schemas deny it.
_UPDATE_STATISTICS = """
    batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
    batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_update_stats instance_norm
""".split()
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
# Operators that draw unless their `training` is off, or the parameter that is given here is zero.
_SOMETIMES_RANDOM = {
    **dict.fromkeys("dropout alpha_dropout feature_dropout feature_alpha_dropout native_dropout".split(), "p"),
    **dict.fromkeys(families.CHANNEL_DROPOUTS, "p"),
    **dict.fromkeys(families.RNNS, "dropout"),
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), "dropout_p"),
    **dict.fromkeys(("rrelu", "rrelu_with_noise", "rrelu_with_noise_functional"), ""),
    "over_rows": "random",
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}


class Op:
    """A function with its arguments, and the transform that is running it: what every rule receives.

    Arguments go by torch's names for them, however they were passed: `op["weight"]`, `op.replace(groups=2)`. The first
    is `op.args[0]`, and those that a C function takes only by keyword are in `op.kwargs`.
    """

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

    def __getitem__(self, name: str) -> Any:
        """An argument, or else its default. It is a KeyError if the function has no such parameter."""
        position, default = (signature_of(self.func) or self._rnn_signature())[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def get(self, name: str, default: Any = None) -> Any:
        """An argument that the function need not have."""
        position, default = (signature_of(self.func) or self._rnn_signature()).get(name, (len(self.args), default))
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def listed(self, name: str) -> Sequence[Any]:
        """Sizes or axes that may come one by one: (2, 3) for both `x.view(2, 3)` and `x.view((2, 3))`."""
        values = self.args[signature_of(self.func)[name][0] :] or (self.kwargs.get(name),)
        return values[0] if isinstance(values[0], (tuple, list)) else values

    def replace(self, **changes: Any) -> Op:
        """The same call with some arguments changed."""
        signature, args, kwargs = signature_of(self.func) or self._rnn_signature(), [*self.args], {**self.kwargs}
        for name in changes:
            if (position := signature[name][0]) < len(args):
                args[position] = changes[name]
            else:
                kwargs[name] = changes[name]
        return Op(self.func, tuple(args), kwargs, self.transform)

    def _rnn_signature(self) -> Signature:
        is_packed = type(self.args[3]) is not bool if len(self.args) > 3 else "batch_first" not in self.kwargs
        return PACKED_RNN if is_packed else PADDED_RNN

    def lengths(self) -> Tensor | None:
        """The operand that must be on the CPU wherever the others are, if there is one. An RNN has one if packed."""
        name = families.LENGTHS.get(name_of(self.func))
        return value if name and isinstance(value := self.get(name), Tensor) else None

    def reduction(self) -> str | None:
        """A loss's `reduction`. None if one of the deprecated arguments overrides it."""
        return self["reduction"] if self.get("size_average") is None and self.get("reduce") is None else None

    def respelled(self) -> Op:
        """The same call with its first operand by position, and torch's keywords in place of NumPy's."""
        kwargs = self.kwargs
        if not kwargs.keys().isdisjoint(_NUMPY_NAMES) and not hasattr(self.func, "__code__"):
            own = signature_of(self.func)  # `x1` is torch's own word in `cosine_similarity`.
            kwargs = {key if key in own else _NUMPY_NAMES.get(key, key): item for key, item in kwargs.items()}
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

    def run_on(self, first: Any) -> Any:
        """Call the function, with `first` in the place of its first argument."""
        return self.func(first, *self.args[1:], **self.kwargs)

    def written(self) -> list[Tensor]:
        """The arguments that this call may change, in value or in metadata."""
        find = _writer(self.func)
        found = [] if find is None else tensors_in(find(self))
        if self.kwargs:
            if self.kwargs.get("inplace"):
                found.append(self["input"])
            if "out" in self.kwargs:
                found += tensors_in(self.kwargs["out"])
        return found

    def has_effects(self) -> bool:
        """Whether it may write or draw. It is quicker than `written` and `is_random`, and False for most calls."""
        return _may_have_effects(self.func) or "out" in self.kwargs or bool(self.kwargs.get("inplace"))

    def is_random(self) -> bool:
        """Whether this call draws random numbers."""
        name = _random_name(self.func)
        if name is None or name in _RANDOM:
            return name is not None
        is_on = self.get("training", self.get("train", True)) and self.get(_SOMETIMES_RANDOM[name], 1) > 0
        return bool(is_on) and (name not in families.RNNS or self["num_layers"] > 1)  # Its dropout is between layers.


def _operator_name(func: Any) -> str:
    """`add` for `torch.add`, and also for the overload `torch.ops.aten.add.Tensor`."""
    return name_of(func).partition(".")[0]


@cache_by_function
def _random_name(func: Any) -> str | None:
    """The name of `func`'s out-of-place form; None if it never draws."""
    name = _operator_name(func).removesuffix("_")
    return name if name in _RANDOM or name in _SOMETIMES_RANDOM else None


@cache_by_function
def _may_have_effects(func: Any) -> bool:
    return _writer(func) is not None or _random_name(func) is not None


def updates_statistics(func: Any) -> bool:
    """Whether `func` is a norm with running statistics. Autograd does not count its writes to those."""
    return _operator_name(func) in _UPDATE_STATISTICS


@cache_by_function
def _writer(func: Any) -> Callable[[Op], Any] | None:
    """How to find what `func` writes to; None if only `out=` or `inplace=` make it write."""
    name, in_python = getattr(func, "__name__", ""), hasattr(func, "__code__")
    if func is over_rows:
        return lambda op: op["written"]
    if updates_statistics(func):
        flag = "use_input_stats" if "use_input_stats" in signature_of(func) else "training"
        return lambda op: op.get(flag, True) and (op.get("running_mean"), op.get("running_var"))
    if name in ("embedding", "embedding_bag") and in_python:
        return lambda op: op.get("max_norm") is not None and op["weight"]
    places = [] if in_python or name in _ONLY_MARKED else _declared_writes(func)
    if _torch.is_dispatcher_op(func) or any(at for at, _ in places):  # Such as observers, optimizers and loss scalers.
        return lambda op: [op.args[at] if at < len(op.args) else op.kwargs.get(key) for at, key in places]
    if places or name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):  # Torch's mark for in place.
        return lambda op: op.args[0] if op.args else [op.kwargs.get(key) for key in ("input", "tensor", "self")]
    return None


def _declared_writes(func: Any) -> list[tuple[int, str]]:
    """The position and the name of each argument that a schema of `func` says it writes to.

    Outside `torch.ops`, those that go only by keyword are all passed as `out`, and are left out here.
    """
    places = {
        (sys.maxsize if each.kwarg_only else position, each.name)
        for schema in _torch.schemas_of(func)
        for position, each in enumerate(schema.arguments)
        if each.alias_info and each.alias_info.is_write and (not each.kwarg_only or _torch.is_dispatcher_op(func))
    }
    return sorted(places)
