"""What every split transform does: it finds the rule for an operation, and keeps replicas up to date."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast._autograd.copies import Copies
from abreast._devices import send
from abreast._dispatch.rules import Decline, Entry, decompose
from abreast._dispatch.stack import SPLIT, suspended
from abreast._dispatch.transform import Transform
from abreast._explain.report import user_line
from abreast._kernels.memory import PLAIN
from abreast._ops import families
from abreast._ops.op import Op
from abreast._split.buckets import Buckets, send_alone
from abreast._split.fallback import fallback
from abreast._split.fetching import Fetcher
from abreast._split.group import Group
from abreast._split.partition import Partition, even
from abreast._split.shards import run_across_shards
from abreast._split.tensor import Split, is_scattered
from abreast._split.writes import wrote

# In elements. Larger frozen weights get no snapshot: they may fill the device, and are unlikely to change.
_LARGEST_FROZEN = 2**20
_STEP_BY_STEP = Entry(decompose)
# Autocast lowers the operands of these on every kind of device.
_LOWERED = frozenset({*families.CONVOLUTIONS, *"linear matmul __matmul__ mm bmm addmm baddbmm".split()})
# These take the large weights, and never give a sparse gradient.
_DENSE = frozenset({*_LOWERED, *families.RNNS, "einsum", "_grouped_mm"})


class SplitBase(Transform):
    """Its caches last for one wrapped call. Outside a call, each operation gets a new transform."""

    level = SPLIT
    #: Whether the model's parameters are on several devices.
    sharded = False
    #: Those devices, home first, if an operation on parameters from several of them is to bring them together.
    shards: Sequence[torch.device] = ()
    #: All of the call's devices, home first.
    everyone: Sequence[torch.device] = ()
    #: Whether a split tensor is gathered as it becomes a buffer.
    gathers_buffers = False
    #: Whether one argument may have been computed from another.
    has_related_arguments = False
    #: Inside an autograd Function: the transform that applied it, which must hear of writes too.
    outer: SplitBase | None = None
    #: Makes and frees the copies of a sharded model's weights.
    fetcher: Fetcher | None = None

    def __init__(self) -> None:
        self.copies = Copies()
        self.buckets: Buckets | None = None
        #: By the storage of a caller's tensor: the `MirroredAliases` of each copy that the model has of it.
        self.arguments: dict[int, list[Any]] = {}
        #: By the storage of a plain copy, such as an argument that was moved: its `Mirror`.
        self.mirrors: dict[int, Any] = {}
        self._writes: list[int] | None = None
        #: Each error that plain PyTorch would not have raised, with the user's file and line.
        self.refused: list[tuple[str, tuple[str, int]]] = []
        #: Tensors known to hold 0, 1, 2 and so on, by storage.
        self.aranges: dict[int, Tensor] = {}
        #: Whether the user's code has made the host wait for a device, as `.item()` does. Only then may a rule wait
        #: too.
        self.waited = False

    def run_rule(self, op: Op) -> Any:
        """Run an operation on split tensors by its rule, or by the fallback if the rule declines."""
        given, op = op, op.respelled() if op.kwargs else op
        entry = Split.rules.get(op.func, _STEP_BY_STEP)
        applies = entry.always or is_scattered(op.args[0] if op.args else None) or any(map(is_scattered, op.tensors()))
        if applies and op.kwargs.get("out") is None:
            written = () if entry.always else op.written()
            try:
                result = entry.rule(op)
            except Decline:
                pass
            else:
                for tensor in written:
                    wrote(self, tensor)
                return self.without_copies(result, is_operator=True)
        return self.without_copies(fallback(given), is_operator=True)

    shelled = run_rule

    def run_plain(self, op: Op) -> Any:
        """Run an operation that has no split argument as it is, and note what it writes."""
        written = op.written()
        result = run_across_shards(op, written, self.shards, self.replica) if self.shards else op.run()
        for tensor in written:
            self.wrote(tensor, rebound=op.name == "data=")
        return self.without_copies(result, is_operator=True)

    def without_copies(self, result: Any, *, is_operator: bool = False) -> Any:
        """Return the `result` of an operation, and free the copies of the sharded weights that it has used."""
        if self.fetcher is not None:
            self.fetcher.free(result, self._lasting, is_operator=is_operator)
        return result

    def _lasting(self, weight: Tensor) -> Tensor:
        """What backward fetches a weight from. It has the values that the weight's own device reads."""
        if not _may_change_unseen(weight):
            return weight
        if weight.device not in self.copies.made_from(weight):  # It took no part, so the graph has no snapshot.
            weight = self.copies.get(weight, "detached", weight.detach)
        return self.copies.snapshot(weight)

    def caught(self, op: Op) -> Any:
        """Run an operation from C++. A copy comes back plain, as `torch.tensor(x)` may then set its `requires_grad`."""
        result = fallback(op)
        return result.full_tensor() if op.func is _torch.TO_COPY and isinstance(result, Split) else result

    def partition(self, group: Group, rows: int) -> Partition:
        """How to split an axis of `rows` that is not split yet."""
        return even(rows, group.size)

    def replica(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A plain tensor on `device`, to be read but not written."""
        source = tensor.device
        if source == device or (source.type == "cpu" and tensor.ndim == 0 and not tensor.requires_grad):
            return tensor
        if torch.is_inference_mode_enabled() and _torch.in_func_transform():
            return send(tensor, device)  # Torch can take no views here of a copy that the transform has recorded.
        if self.fetcher is not None and self.fetcher.serves(tensor) and _torch.is_eager():
            return self.fetcher.fetch(tensor, device)
        if self.buckets is not None:
            self.buckets.send_ahead(tensor, self.everyone, self.copies)
        return self.copies.on(tensor, device)

    def replicas(self, tensor: Tensor, devices: Sequence[torch.device], op: Op) -> list[Tensor]:
        """A replica on each of `devices`, for `op`.

        If the user then writes to `tensor.data`, the copies keep their old values. So the tensor's own device gets a
        snapshot, and backward finds the same values everywhere.
        """
        if self.fetcher is not None and (dtype := _autocast_dtype(tensor, devices, op)) and self.fetcher.serves(tensor):
            tensor = self.cast(tensor, dtype)  # Otherwise each device would save a cast of its own.
        if len(devices) > 2 and not tensor.is_cpu:
            self._pass_on(tensor, devices, op)
        found = [self.replica(tensor, device) for device in devices]
        if tensor.device not in devices or all(each is tensor for each in found) or not _may_change_unseen(tensor):
            return found
        if not tensor.requires_grad and not any(operand.requires_grad for operand in op.tensors()):
            return found
        return [self.copies.snapshot(tensor) if each is tensor else each for each in found]

    def _pass_on(self, tensor: Tensor, devices: Sequence[torch.device], op: Op) -> None:
        """Have each of `devices` hand `tensor` to the next, so that its own device need not send it to all."""
        is_fetched = self.fetcher is not None and self.fetcher.serves(tensor)
        if is_fetched or type(tensor) not in PLAIN or tensor.layout != torch.strided or not _torch.is_eager():
            return
        if self.buckets is not None:
            self.buckets.send_ahead(tensor, self.everyone, self.copies)
        source, made = tensor.device, self.copies.made_from(tensor)
        missing = [each for each in devices if each not in made and each != source and each.type == source.type]
        if len(missing := list(dict.fromkeys(missing))) > 1:
            send_alone(tensor, missing, self.everyone, self.copies, is_dense=op.name in _DENSE)

    def refusal(self, message: str) -> RuntimeError:
        """An error to raise where plain PyTorch has none. The call says so if the model catches it."""
        self.refused.append((message, user_line()))
        return RuntimeError(message)

    def on_pieces(self, op: Op) -> Any:
        """Run code that is marked `per_device`, on one slot's plain tensors."""
        with suspended(SPLIT):
            return op.run()

    def cast(self, replica: Tensor, dtype: torch.dtype) -> Tensor:
        """A replica, cast once. Autocast does that for leaves, but would cast and save a replica at each use."""
        return replica if replica.dtype == dtype else self.copies.get(replica, dtype, lambda: replica.to(dtype))

    def wrote(self, tensor: Tensor, origin: Any = None, rebound: bool = False) -> None:
        """Note a write to a plain tensor, and carry it to every mirror but `origin`. `rebound` means `.data =`."""
        storage = _torch.storage_id(tensor)
        owner: SplitBase | None = self
        while owner is not None:
            owner.copies.drop(tensor, rebound=rebound)
            owner.aranges.pop(storage, None)
            if owner._writes is not None:
                owner._writes.append(storage)
            mirror, alias_sets = owner.mirrors.get(storage), owner.arguments.get(storage, ())
            if mirror is not None or alias_sets:
                with torch.set_grad_enabled(torch.is_grad_enabled() and tensor.requires_grad):
                    if mirror is not None and mirror is not origin:
                        mirror.changed(self)
                    for aliases in alias_sets:
                        if aliases is not origin:
                            aliases.refresh(self)
            owner = owner.outer

    @contextmanager
    def noting_writes(self) -> Iterator[list[int]]:
        """Yields a list that gets the storage of each plain tensor that is written."""
        outer, self._writes = self._writes, []
        try:
            yield self._writes
        finally:
            self._writes = outer

    def is_arange(self, index: Tensor) -> bool:
        """Whether `index`, flattened, is known to be 0, 1, 2 and so on, without waiting for a device."""
        if index.device.type == "cpu":
            return torch.equal(index.flatten().long(), torch.arange(index.numel(), device="cpu"))
        known = self.aranges.get(_torch.storage_id(index))
        return known is not None and known.dtype == index.dtype and index.is_contiguous() and not index.storage_offset()


def _autocast_dtype(tensor: Tensor, devices: Sequence[torch.device], op: Op) -> torch.dtype | None:
    """The dtype that autocast would give `tensor` in `op` on all of `devices`, if that is sure and is not its own."""
    if op.name not in _LOWERED or tensor.dtype != torch.float32 or not _torch.is_eager():
        return None
    kind = tensor.device.type
    is_lowered = all(device.type == kind for device in devices) and _torch.has_autocast(kind)
    return torch.get_autocast_dtype(kind) if is_lowered and torch.is_autocast_enabled(kind) else None


def _may_change_unseen(tensor: Tensor) -> bool:
    """Whether backward may read a tensor that outlasts the call, and that is worth the memory of a snapshot."""
    if not torch.is_grad_enabled() or tensor.layout != torch.strided or _torch.view_base(tensor).grad_fn is not None:
        return False
    is_plain = type(tensor) in PLAIN and not tensor.is_inference() and _torch.is_eager()
    return is_plain and (tensor.requires_grad or tensor.numel() <= _LARGEST_FROZEN)
