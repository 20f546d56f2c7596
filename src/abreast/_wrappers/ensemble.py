"""`Ensemble`: N models of one architecture, run as one."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import Device
from abreast._dispatch import gates
from abreast._dispatch.stack import MEMBERS, current_transform, suspended
from abreast._distributed.members import dealer_for
from abreast._distributed.sharded import refuse_member_copy
from abreast._members import attributes, checks, inner_call, loading, stacking, training, trunks
from abreast._members.attempts import Finder
from abreast._members.dealt.building import Staging
from abreast._members.dealt.call import DealtCall, RunBlock
from abreast._members.dealt.dealing import Dealing
from abreast._members.dealt.results import unjoined
from abreast._members.inner_state import INNER
from abreast._members.members import CallLock, Members
from abreast._members.objects import runs_later
from abreast._members.run import run
from abreast._stacked.binding import Binding
from abreast._state.modules import is_wrapper, modules_of
from abreast._state.overlays import without_overlays
from abreast._wrappers.base import Part, Path, Wrapper, descend, rename_versions, unwrap
from abreast._wrappers.member_attributes import MemberAttributes
from abreast._wrappers.member_edits import MemberEdits
from abreast.optim._population import never_replayed

_ADVICE = "Pass fuse=False to the Ensemble to skip the attempt."


class Ensemble(MemberAttributes, MemberEdits):
    """N modules of one architecture, run as one fused model that behaves as the loop over them does.

    `ensemble(x)` gives [N, *one member's result], and so does any other method or child of the members. Every member
    sees the same arguments, but for those marked by `abreast.each`. Parameters and buffers have the members' own names
    and, unless `shared`, the shape [N, *shape]. They are copies: the original modules are not used again, or trained.

    Args:
        members: The N modules.
        fuse: If False, every call is the plain loop over members.
        shared: The names of modules, parameters or buffers that are the same in all members, or "frozen" for all that
            does not train. The ensemble has one copy of them, with no member axis, and behaves as the loop over members
            that hold that very copy does. What depends only on them and on shared arguments is computed once.
        devices: Spread the members evenly over these. Under torchrun each rank takes one of them. With `devices`,
            `members` may be an iterator, or on `meta`. Results go to the first device.
    """

    _reserved = ("member", "load_member", "subset")
    _level = MEMBERS
    _total: int
    _indices: tuple[int, ...] | None
    _shared: list[Any]
    _fuse: bool
    _lock: CallLock
    _copied: Sequence[tuple[nn.Module, str]] = ()
    _dealing: Dealing | None = None

    def __init__(
        self,
        members: Iterable[nn.Module],
        *,
        fuse: bool = True,
        shared: Iterable[str] | str | None = None,
        devices: Iterable[Device] | None = None,
    ) -> None:
        if isinstance(members, (nn.Sequential, nn.ModuleDict, Mapping)) or not isinstance(members, Iterable):
            raise TypeError(
                f"An Ensemble takes a list of modules, but got a {type(members).__name__}. "
                "Write Ensemble([make_model() for _ in range(n)])."
            )
        shared = list(shared) if isinstance(shared, Iterator) else shared
        staging = None if devices is None else Staging(dealer_for(devices), members, shared)
        if staging is None:
            members = originals = [unwrap(member) for member in members]
        else:
            originals = list(map(unwrap, members)) if isinstance(members, Sized) else []
            with torch.inference_mode(False):
                for member in members:
                    staging.add(unwrap(member))
            members = staging.members
        if not members:
            raise ValueError("An Ensemble needs at least one member, but the list is empty.")
        for index, member in enumerate(members):
            checks.check_is_module(member, index)
        trunk = None if shared is None else trunks.Trunk(members, shared)
        checks.check(members, trunk.names if trunk else ())
        if trunk:
            trunk.check_alike()
        gates.install()
        with torch.inference_mode(False):
            stacked, objects = stacking.stack(members, trunk.marks if trunk else None)
        super().__init__(stacked)
        self._own(_total=len(members), _indices=None, _shared=objects, _fuse=fuse, _lock=CallLock())
        self._own(_copied=stacking.copied_tensors(members, stacked))
        if staging is not None:
            with torch.inference_mode(False):
                self._own(_dealing=staging.finish(self._members().stacks))
        self._lock.originals.update((id(p), p) for member in originals for p in member.parameters() if p.requires_grad)
        training.watch(stacked, originals)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _torch.is_module_proxy(cls):  # It would hand out the members' children bare, with whole stacks for weights.
            cls.__getattr__ = Wrapper.__getattr__  # type: ignore[method-assign]
            cls._modules = property(lambda self: self._wrapped._modules)  # type: ignore[assignment]

    def _members(self) -> Members:
        stacks = stacking.Stacks(
            self._wrapped, self._total, self._shared, self._copied, self._lock.originals, self._lock.shadows
        )
        return Members(stacks, self._indices)

    @property
    def _member_axes(self) -> int:  # type: ignore[override]
        return 1 + (self._wrapped._member_axes if is_wrapper(self._wrapped) else 0)

    @contextmanager
    def _held(self, action: str) -> Iterator[Members]:
        """The members, for an `action` other than a call."""
        with self._lock.held, without_overlays(self._wrapped):
            if self._level != INNER:
                yield self._members()
                return
            with inner_call.in_one_member(self, action) as members:
                yield members

    def _invoke(self, path: Path, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def find(binding: Binding) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = getattr(descend(root := binding.inward(self._wrapped), path), method)(*args, **kwargs)
                return attributes.TensorName.of(result, root) if method == "__getattribute__" else result

            return call

        with self._lock.held, without_overlays(self._wrapped):
            if self._level == INNER:
                result = inner_call.call(self, find, args, kwargs, _ADVICE)
            elif self._is_dealt():
                block = functools.partial(run, fuse=self._fuse, advice=_ADVICE, finish=unjoined)
                name = ".".join((*path, "forward" if method == "__call__" else method))
                result = self._dealt_call(name, block, find, args, kwargs)
            else:
                result = self._run(find, args, kwargs)
        if method == "__call__" and not path and self._lock.originals and torch.is_grad_enabled():
            self._lock.originals.clear()  # Looking for them costs time, and one call has shown what there is to find.
        return result if type(result) is Tensor else self._finished(result, method)

    def _is_dealt(self) -> bool:
        return self._dealing is not None and self._dealing.moved_to is None

    def _dealt_call(self, name: str, block: RunBlock, find: Finder, args: Any, kwargs: Any) -> Any:
        assert self._dealing is not None
        if _torch.is_exporting() or _torch.is_jit_tracing():
            raise RuntimeError("An Ensemble on several devices cannot be exported. Call to('cpu') on it first.")
        if not self._dealing.dealer.is_one_process:
            never_replayed("an Ensemble whose members are on several ranks")
        return DealtCall(self._dealing, self._members(), name, block, find).run(args, kwargs)

    def _run(self, find: Finder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _torch.is_exporting():
            with self._exported():
                return run(self._members(), find, args, kwargs, fuse=self._fuse, advice=_ADVICE)
        # `torch.jit.trace` requires that a second call give the very graph of the first.
        if self._indices is not None or not self._fuse or current_transform() is not None or _torch.is_jit_tracing():
            return run(self._members(), find, args, kwargs, fuse=self._fuse, advice=_ADVICE)
        last, self._lock.last = self._lock.last, None
        members = last if last is not None and last.can_repeat(self._wrapped) else self._members()
        result = run(members, find, args, kwargs, fuse=True, advice=_ADVICE)
        self._lock.last = members if members.may_repeat else None
        return result

    def _finished(self, result: Any, method: str) -> Any:
        """Outside a call the modules hold whole stacks, so a result must leave no way to run them."""
        if isinstance(result, attributes.TensorName):
            return descend(self._wrapped, result.path)
        if result is not self._wrapped and isinstance(result, nn.Module):
            for name, module in self._wrapped.named_modules():
                if module is result:
                    return Part(self, tuple(name.split(".")), module)
        if result is not self._wrapped and (culprit := runs_later(result, modules_of(self._wrapped))):
            raise TypeError(
                f"{'forward' if method == '__call__' else method} returned {culprit}, which would use the members' "
                "weights after the call has ended. Return tensors, or call it on each ensemble.member(i)."
            )
        return result

    # Single members

    def __len__(self) -> int:
        return self._total if self._indices is None else len(self._indices)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            f"ensemble[{index!r}] would look like the member itself, but members exist only as rows of the stacked "
            "weights. Use ensemble.member(i) for a copy, ensemble.load_member(i, source) to write one back, or "
            "ensemble.subset(indices) for a live view."
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "An Ensemble is not looped over: ensemble(x) runs all members. For copies of them, write "
            "[ensemble.member(i) for i in range(len(ensemble))]."
        )

    def _row(self, index: Any) -> int:
        """The row of the stacks that holds this ensemble's member `index`."""
        if isinstance(index, bool) or getattr(index, "dtype", None) is torch.bool or not hasattr(index, "__index__"):
            raise TypeError(f"A member is chosen by an int, but got {index!r}.")
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no member {index}: this ensemble has members 0 to {len(self) - 1}.")
        return index % self._total if self._indices is None else self._indices[index]

    def member(self, index: int) -> nn.Module:
        """An independent copy of one member, of its own class."""
        refuse_member_copy(self._wrapped)
        with self._held("copies a member") as members, suspended(), torch.inference_mode(False):
            self._agree("copies a member", row := self._row(index))
            member = stacking.extract(self._wrapped, members.stacks.shared, row)
            return member if self._dealing is None else self._dealing.with_its_trunk(member, row, self._total)

    def subset(self, indices: Iterable[int] | slice | Tensor) -> Ensemble:
        """A live view that computes only these members, in this order. Gradients and writes reach this ensemble.

        The view has this ensemble's parameters, with all N rows, and shares its training mode.
        """
        if isinstance(indices, slice):
            indices = range(len(self))[indices]
        if hasattr(indices, "tolist"):
            indices = indices.tolist()
        if not isinstance(indices, Iterable):
            raise TypeError(f"subset takes a list of members, but got {indices!r}. Write subset([{indices!r}]).")
        chosen = list(indices)
        if len(chosen) == len(self) and all(isinstance(flag, bool) for flag in chosen):
            chosen = [index for index, flag in enumerate(chosen) if flag]
        rows = tuple(map(self._row, chosen))
        if not rows or len(set(rows)) < len(rows):
            raise ValueError(f"A subset names at least one member, and each just once, but got {chosen}.")
        return self._view(rows)

    def requires_grad_(self, requires_grad: bool = True) -> Ensemble:
        self._warn_of_subset("requires_grad_")
        return super().requires_grad_(requires_grad)

    def _view(self, rows: tuple[int, ...] | None) -> Ensemble:
        view = object.__new__(type(_torch.behind_proxy(self)))
        view._own(**{**vars(self), "_indices": rows})
        vars(view).pop(_torch.COMPILED_CALL, None)  # It is bound to this ensemble, and would run all its members.
        return view

    def extra_repr(self) -> str:
        devices = f", devices={list(map(str, self._dealing.dealer.devices))}" if self._dealing else ""
        chosen = "" if self._indices is None else f" {list(self._indices)} of"
        return f"members:{chosen} {self._total}" + ("" if self._fuse else ", fuse=False") + devices

    # Moves, copies and checkpoints

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Ensemble:
        def convert(stack: Tensor) -> Tensor:
            """Flat, so that a memory format passes it by: stacks stay contiguous."""
            if stack.ndim not in (4, 5):
                return fn(stack)
            flat = stack.flatten()
            return stack if (converted := fn(flat)) is flat else converted.view(stack.shape)

        self._lock.last = None  # It would keep the old buffers alive.
        if self._dealing is None:
            return super()._apply(fn if getattr(fn, "only_moves", False) else convert, recurse)
        if getattr(fn, "only_moves", False):
            raise TypeError(
                "The Ensemble has devices of its own, and cannot be spread twice. Leave out its devices=, or the "
                "wrapper around it."
            )
        self._dealing.convert(self._members().stacks, convert, functools.partial(super()._apply, recurse=recurse))
        return self

    def _deal_again(self) -> None:
        if self._dealing is not None and self._is_dealt():
            self._dealing.place(self._members().stacks)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with suspended(), without_overlays(self._wrapped):  # A hook or a signal handler may save during a call.
            return super().state_dict(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Ensemble:
        new = memo[id(self)] = object.__new__(type(self))
        new._own(**copy.deepcopy(self.__getstate__(), memo))
        stacking.rebind_closures(self._wrapped, new._wrapped, new._shared)
        new._deal_again()
        training.watch(new._wrapped)
        return new

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._dealing is not None and self._is_dealt():
            self._dealing.restore(self._members().stacks)
        training.watch(self._wrapped)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """As `nn.Module.load_state_dict`. It also takes the keys of a ModuleList of the members."""
        result = super().load_state_dict(state_dict, *args, **kwargs)
        self._deal_again()  # With assign=True it has the checkpoint's own tensors.
        return result

    def _rename_keys(self, state: dict[str, Any], prefix: str) -> None:
        """Also stack the `0.`, `1.` keys of a ModuleList."""
        self._warn_of_subset("load_state_dict")  # Every way of loading passes here first.
        self._lock.last = None  # With assign=True it would keep the old weights alive.
        super()._rename_keys(state, prefix)
        if loading.stack_numbered_keys(self._wrapped, self._total, state, prefix):
            rename_versions(state, f"{prefix}0.", prefix)
        trunks.drop_member_axis(self._wrapped, self._total, state, prefix)
        if self._dealing is not None:
            self._dealing.before_loading(self._members().stacks, state, prefix)
