"""The base of split and stacked tensors: it reports one shape, and holds plain tensors of another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from abreast import _torch
from abreast._dispatch.rules import Rules
from abreast._dispatch.stack import no_modes, thread
from abreast._ops.op import Op

S = TypeVar("S", bound="Shell")


#: The level of each subclass of Shell. A look-up here is the quickest way to tell them from other classes.
LEVELS: dict[type, int] = {}


def _is_on(kind: str) -> Any:
    return property(lambda self: self.device.type == kind)


class StandIn(Tensor):
    """The base of abreast's own tensor classes. The user's code takes them for plain tensors."""


class Shell(StandIn):
    """Operations are intercepted above autograd, so the graph holds only the plain parts and backward is torch's own.

    A subclass gives `level`, `idle`, `rules`, `parts`, `rebuilder`, `full_tensor` and `memory_owner`.
    """

    #: The level of the transform that runs operations on this tensor.
    level: ClassVar[int]
    #: Makes such a transform for a single operation, as the tensor may outlive the call that made it.
    idle: ClassVar[Callable[[], Any]]
    rules: ClassVar[Rules]
    #: The keys of an instance's `__dict__` that are abreast's, and not the user's.
    fields: ClassVar[frozenset[str]] = frozenset({"shape", "dtype", "device", "ndim"})

    # Instance attributes. They hide Tensor's own, which would report `meta` and cost a trip through the mode.
    shape: torch.Size = None  # type: ignore[assignment]
    dtype: torch.dtype = None  # type: ignore[assignment]
    device: torch.device = None  # type: ignore[assignment]
    ndim: int = 0

    def __init_subclass__(cls) -> None:
        LEVELS[cls] = cls.level

    @classmethod
    def transform(cls) -> Any:
        """The transform that operations on this tensor go to: the one that is running at its level, or an idle one."""
        for transform in thread.stack:
            if transform.level == cls.level:
                return transform
        return cls.idle()

    @classmethod
    def make(cls: type[S], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> S:
        """An instance that reports these. `gates.install()` must have run, as it has inside a wrapped call."""
        self = _torch.new_shell(cls, shape, None, dtype)
        self.shape, self.dtype, self.device, self.ndim = shape, dtype, device, len(shape)
        return self

    def become(self: S, other: S) -> S:
        """Take `other`'s place in every respect but identity, as `unsqueeze_` or `.data =` need."""
        if self.shape != other.shape or self.dtype != other.dtype:
            with _torch.no_interception(), _torch.no_dispatch():  # In inference mode, torch would ask the shell.
                Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update(vars(other))
        return self

    def parts(self) -> list[Tensor]:
        """The tensors that this one holds. They are plain, or shells of a lower level."""
        raise NotImplementedError

    def with_parts(self: S, parts: Sequence[Tensor]) -> S:
        """A tensor like this one that holds `parts`."""
        return self.rebuilder()(parts)

    def rebuilder(self: S) -> Callable[[Sequence[Tensor]], S]:
        """`with_parts`, as a function that does not keep this tensor's memory alive."""
        raise NotImplementedError

    def full_tensor(self, device: torch.device | None = None) -> Tensor:
        """What `abreast.gather` returns for this tensor."""
        raise NotImplementedError

    def memory_owner(self) -> Any:
        """A tensor whose memory this one stands for, or else an object that it has in common with its views."""
        raise NotImplementedError

    @classmethod
    def dispatch_op(cls, op: Op) -> Any:
        op.transform = cls.transform()
        return op.transform.shelled(op)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Torch comes here when no mode is on: outside a call, or inside a rule of the lowest transform."""
        if len(types) > 1 and any(LEVELS.get(kind, -1) > cls.level for kind in types):
            return NotImplemented
        return cls.dispatch_op(Op(func, args, kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """The last net, for C++ code that ignores `__torch_function__`. Autograd cannot record from down here."""
        op = Op(func, args, kwargs or {}, cls.transform())
        detaches = func is torch.ops.aten.detach.default
        if torch.is_grad_enabled() and not detaches and any(tensor.requires_grad for tensor in op.tensors()):
            raise RuntimeError(
                f"{func} received one of abreast's tensors from code that bypasses __torch_function__, such as "
                "torch.vmap, torch.func or a C++ extension, where its gradient would be lost. Pass it "
                "abreast.gather(x), or x.detach() if no gradient is wanted. In place of torch.func.grad, use "
                "torch.autograd.grad."
            )
        with _torch.below_dispatch(), no_modes():
            if detaches:
                return args[0].detach()
            if op.kwargs.get("device") == torch.device("meta"):  # C++ took the shell's device for the data's.
                op.kwargs["device"] = args[0].device
            return op.transform.caught(op)

    is_cpu, is_cuda, is_meta, is_mps, is_xpu = map(_is_on, ("cpu", "cuda", "meta", "mps", "xpu"))

    @property
    def requires_grad(self) -> bool:
        with _torch.no_interception():
            return any(part.requires_grad for part in self.parts())

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)  # `Size.numel` would fix a dynamic size.

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __hash__(self) -> int:
        return id(self)


def shell_among(tensors: Sequence[Tensor]) -> type[Shell] | None:
    """The class of the shell of the highest level among `tensors`."""
    kinds = [type(tensor) for tensor in tensors if isinstance(tensor, Shell)]
    return max(kinds, key=LEVELS.__getitem__) if kinds else None


def memory_of(tensor: Any) -> Any:
    """`tensor.untyped_storage()`, or an object that does as much for a shell: its views all have the same one."""
    while isinstance(tensor, Shell):
        tensor = tensor.memory_owner()
    return tensor.untyped_storage() if isinstance(tensor, Tensor) else tensor


def memory_id(tensor: Any) -> int:
    """`_torch.storage_id`, for shells too."""
    while isinstance(tensor, Shell):
        tensor = tensor.memory_owner()
    return _torch.storage_id(tensor) if isinstance(tensor, Tensor) else id(tensor)


def memory_ids(tensors: Sequence[Any]) -> list[int]:
    """`memory_id` of each."""
    return _torch.storage_ids(tensors) if LEVELS.keys().isdisjoint(map(type, tensors)) else [*map(memory_id, tensors)]


def version_of(tensor: Tensor) -> int:
    """`_torch.version`, for shells too."""
    return sum(map(version_of, tensor.parts())) if isinstance(tensor, Shell) else _torch.version(tensor)


def describe(op: Op) -> Any:
    """The rule for `families.DESCRIPTIONS`, which need no data."""
    return op.run(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Shell) else x)


def stand_in(value: Any) -> Any:
    """For a shell, an empty plain tensor with the dtype and device that it reports. Any other value as it is."""
    return torch.empty(0, dtype=value.dtype, device=value.device) if isinstance(value, Shell) else value


def with_stand_ins(op: Op) -> Op:
    """`x.to(other)` or its kin, with a `stand_in` for each argument but the first."""
    kwargs = op.kwargs and {name: stand_in(value) for name, value in op.kwargs.items()}
    return Op(op.func, (op.args[0], *map(stand_in, op.args[1:])), kwargs, op.transform)


def flatten(values: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
    """`values` with each shell's plain tensors in its place, and the function that puts such a list together again."""
    flat: list[Any] = []
    steps: list[tuple[int, int, Any]] = []
    for value in values:
        parts = value.parts() if isinstance(value, Shell) else [value]
        steps.append((len(flat), len(flat) + len(parts), value.rebuilder() if isinstance(value, Shell) else None))
        flat += parts

    def rebuild(flat: Sequence[Any]) -> list[Any]:
        return [flat[start] if build is None else build(flat[start:end]) for start, end, build in steps]

    if not any(isinstance(part, Shell) for part in flat):
        return flat, rebuild
    plain, rebuild_parts = flatten(flat)
    return plain, lambda plain: rebuild(rebuild_parts(plain))
