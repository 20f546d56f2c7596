"""A call of all members at once. It keeps what members share apart from what each has of its own."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abreast import _torch
from abreast._autograd import graph
from abreast._devices import CPU
from abreast._dispatch.shell import flatten, memory_id, memory_of
from abreast._dispatch.stack import MEMBERS, suspended
from abreast._explain.report import user_line
from abreast._ops.op import Op
from abreast._ops.operands import ATOMS, tensors_in
from abreast._ops.signatures import name_of
from abreast._stacked import fallback
from abreast._stacked.binding import Binding
from abreast._stacked.journal import Journal, torch_states
from abreast._stacked.rules.draws import draw
from abreast._stacked.shared import SharedTensors, is_ordinary
from abreast._stacked.tensor import REFUSALS, Diverged, Stacked, stack_or_plain
from abreast._stacked.turns import BoundTransform
from abreast._state.contents import package_of_class
from abreast._state.objects import find_in
from abreast._state.seeds import same_states, set_generators
from abreast._state.tree import leaves

# After these, a plain tensor's gradient is looked at, and each member has its own.
_WATCHES_GRADIENT = frozenset({"register_hook", "retain_grad"})
_NEEDS_OWN_GRADIENT = _WATCHES_GRADIENT | {"requires_grad_", "requires_grad="}
_NEEDS_THE_TENSOR = _WATCHES_GRADIENT | {"data="}
# Views that were taken before these keep the old shape, so they cannot be made again later.
RESHAPES = frozenset("unsqueeze_ squeeze_ t_ transpose_ swapaxes_ swapdims_ resize_ set_ data= detach_".split())
_EXPORTS = frozenset({"numpy", "__array__", "__dlpack__"})
_NEEDS_A_LOOK = _WATCHES_GRADIENT | _EXPORTS | {"backward", "grad"}
_WRITES_TO_COPY = "a member writes to a tensor or its view, such as conv(x).flatten(1), and the fused view is a copy"


class MembersTransform(BoundTransform):
    """While `attempting`, whatever cannot be done for all members at once raises `Diverged`, before its effect."""

    journal: Journal

    def __init__(self, binding: Binding, shared: SharedTensors, journal: Journal) -> None:
        super().__init__(binding)
        self.count, self.journal, self.shared = shared.count, journal, shared
        self.attempting = True
        #: The ids of the memory that operations have written to.
        self.written: set[int] = set()
        #: The ids of the stacks that the caller has passed.
        self.given: set[int] = set()
        self.ran_backward = False
        self._func_level = _torch.transform_level()
        self._needless_copies: WeakIdKeyDictionary | None = None
        self._drawn_to = journal.generators[CPU]
        self._hooks: list[tuple[Any, tuple[str, int]]] = []
        # A rule may copy where a lone member has a view, as for `conv(x).flatten()`. These are the storages that are
        # linked in that way, and those that have missed a write because of it. Reading one of the latter diverges.
        self._false_copies: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] | None = None
        self._stale: weakref.WeakSet[Any] | None = None

        for tensor in binding.statistics:
            shared.adopt(tensor)

    def recomputing(self) -> Callable[[], AbstractContextManager[Any]]:
        if self.binding.statistics:
            raise self.diverged("a checkpoint may run a shared BatchNorm again, which each member must do in its turn")
        return super().recomputing()

    def close(self) -> None:
        """The attempt is over. A checkpointed region keeps this call until backward, so let go of all else."""
        self.attempting, self._hooks, self.given = False, [], set()
        self.journal.close()
        self.binding.close()

    def diverged(
        self, reason: str, where: tuple[str, int] | None = None, keys: Sequence[Hashable] = ()
    ) -> BaseException:
        if not self.attempting:
            return super().diverged(reason)
        error = Diverged(reason, where, keys)
        self.divergence = self.divergence or (reason, error.where, keys)
        return error

    def check_counts(self, tensors: Iterable[Any]) -> None:
        if any(type(x) is Stacked and len(x.stack) != self.count for x in tensors):
            raise self.diverged(
                "a tensor gets into or out of an Ensemble inside a member by way of an object or a hook"
            )

    def check_together(self) -> None:
        """Diverge if the members have parted ways already."""
        if self.divergence is not None:
            raise Diverged(*self.divergence)

    def note_hook(self, hook: Any) -> None:
        if self.attempting:
            self._hooks.append((hook, user_line()))
            self.check_hooks()

    def check_hooks(self) -> None:
        """A tensor's hook runs once for each member, on plain tensors. Its closure may be filled after it is set."""
        for hook, where in self._hooks:
            if self._reaches_members(hook):
                raise self.diverged("a gradient hook uses the member, or tensors from its forward", where)

    def before_backward(self, roots: list[Tensor], inputs: list[Any] | None = None) -> None:
        self.check_hooks()
        for x in inputs or ():
            self.before_watching(x)
        if inputs is None and self.attempting:
            self.ran_backward = True
            for leaf in graph.leaves(y.grad_fn for y in flatten(roots)[0]):
                self.journal.before_gradient(leaf)

    def before_opaque(self, op: Op, name: str) -> None:
        """A Function gets copies of its tensors, and its backward runs after the call."""
        self.check_watched(op)
        self.check_counts(op.tensors())
        code = [
            value for value in (*op.args, *op.kwargs.values()) if type(value) not in ATOMS and not tensors_in(value)
        ]
        if code and (self._reaches_members(code) or find_in(code, lambda x: isinstance(x, Tensor) and x.requires_grad)):
            raise self.diverged(f"{name} is given the member, or a closure over its tensors")

    def _reaches_members(self, value: Any) -> bool:
        return self.binding.is_reached_from(value) or bool(find_in(value, lambda x: type(x) is Stacked))

    def plain(self, op: Op) -> Any:
        if _torch.transform_level() != self._func_level:
            return self._transformed(op)
        if op.args and type(op.args[0]) is Stacked and op.func in Stacked.rules:
            return self.shelled(op)  # `torch.as_tensor` and its kin do not report their argument's type.
        if self.binding.watched:
            self.check_watched(op)
        if self._stale:
            self.check_fresh(op.tensors())
        if (name := name_of(op.func)) in _NEEDS_A_LOOK or op.has_effects():
            if name in _EXPORTS:
                self.shared.give_up(op.args[0])
            if name == "backward" or (name == "grad" and (self.ran_backward or hasattr(op.func, "__code__"))):
                raise self.diverged("a gradient is taken of a tensor that all members share")
            random, written = op.is_random(), op.written()
            if written or name in _WATCHES_GRADIENT:
                if self._before_plain_write(op, written or [op.args[0]], random):
                    return self.shelled(op)
            elif random:
                with self.drawing(op):
                    return draw(op, self.count)
        try:
            result = op.func(*op.args, **op.kwargs)
        except REFUSALS:
            if Stacked in map(type, op.tensors()):
                raise self.diverged(f"{op.name} takes a member's tensor in a way that cannot be intercepted") from None
            raise
        if type(result) not in ATOMS and isinstance(result, (Tensor, tuple, list)):
            self.shared.note(op, result)
            if op.kwargs.get("requires_grad") and is_ordinary(result):
                self._own(result, op)
        return result

    def _transformed(self, op: Op) -> Any:
        """A `torch.func` transform hides the tensors that it is given, so only one on shared tensors can go ahead."""
        if op.is_random() or any(type(torch.func.debug_unwrap(x)) is Stacked for x in op.tensors()):
            raise self.diverged("a member uses a torch.func transform")
        return op.run()

    def _before_plain_write(self, op: Op, targets: list[Tensor], random: bool) -> bool:
        """Promote the targets, unless all members write the same to memory that is the call's. Says if it did."""
        name = op.name
        if not (random or name in _NEEDS_OWN_GRADIENT or name in RESHAPES):
            roots = [self.shared.root(target) for target in targets]
            if all(root is not None and not self.shared.is_borrowed(root) for root in roots):
                for target in targets:
                    self._mark_stale(target)
                return False
        for target in targets:
            if name in _NEEDS_OWN_GRADIENT and target.requires_grad and not _torch.is_newest(target):
                raise self.diverged(
                    f"{name} asks for each member's gradient of a tensor that they may have shared by now"
                )
            self._own(target, op)
        return True

    def _own(self, tensor: Tensor, op: Op) -> None:
        """Make `tensor` stacked."""
        if type(tensor) is not Stacked:
            root = self.shared.root(tensor)
            if root is None:
                if op.written() and op.name not in _NEEDS_OWN_GRADIENT:
                    self.binding.warn_if_shared(op.name, tensor)
                raise self.diverged(
                    f"{op.name} changes a tensor that all members share, which each must do in its turn"
                )
            if self.shared.is_aliased(root):
                raise self.diverged(f"{op.name} writes to an argument that shares its memory with another")
            self._mark_stale(root)
            self.shared.promote(root, lambda view: self.run_rule(op.like(view.func, view.args, view.kwargs)))

    @contextmanager
    def drawing(self, op: Op) -> Iterator[None]:
        """Members' draws are independent only while they all come from the global generator, left to itself."""
        if op.kwargs.get("generator") is not None:
            raise self.diverged(f"{op.name} draws from a generator of its own, which members must do in turn")
        self.check_generator()
        yield
        self.note_draws()

    def check_generator(self) -> None:
        if self.attempting and not same_states([torch.get_rng_state()], [self._drawn_to]):
            raise self.diverged(
                "the generator is seeded or drawn from out of sight, which each member must do for itself"
            )

    def finish(self, result: Any) -> None:
        """Diverge if anything has happened that shows only now."""
        self.check_together()
        with _torch.no_interception():
            super().finish(result)
            if self._hooks or self._stale:
                self.check_hooks()
                self.check_fresh([result, self.journal.stacks])
            self.check_generator()
        if self.journal.python.moved():
            raise self.diverged("it draws from the generator of Python or NumPy, which each member must do for itself")

    def shelled(self, op: Op) -> Any:
        if _torch.transform_level() != self._func_level:
            return self._transformed(op)
        if self.binding.watched:
            self.check_watched(op)
        if self._stale:
            self.check_fresh(op.tensors())
        if self.meets_other_counts:
            self.check_counts(op.tensors())
        if name_of(op.func) in _NEEDS_THE_TENSOR:
            self._before_marking(op)
        if not op.has_effects():
            return self.run_rule(op)
        for target in op.written():
            # C++ helpers, such as that of gradient clipping, take a shell's device for `meta`. A write from there is
            # silently dropped.
            if not target.is_meta and any(tensor.is_meta for tensor in op.tensors()):
                raise self.diverged(f"{op.name} is given a tensor that a helper of torch has sent to the wrong device")
            self._own(target, op)
            self.protect(target)
            self.written.add(memory_id(target))
            self._mark_stale(target)
        if not op.is_random():
            return self.run_rule(op)
        with self.drawing(op):
            return self.run_rule(op)

    def _before_marking(self, op: Op) -> None:
        """A member has a row of the caller's tensor, as in `xs[i]`. What it does to that object is its own affair."""
        x = op.args[0]
        if type(x) is Stacked and id(x.stack) in self.given:
            raise self.diverged(
                f"{op.name.rstrip('=')} would apply to the caller's whole tensor, and not to a member's row"
            )
        if op.name == "retain_grad" and self.binding.is_subset:
            raise self.diverged("a member of a subset retains a gradient")
        if op.name in _WATCHES_GRADIENT:
            self.before_watching(x)

    def protect(self, tensor: Any) -> None:
        if tensor.stack.stride(0) == 0 and tensor.stack.numel():
            raise self.diverged("members write to memory that they share")
        if self.attempting:
            self.journal.before_write(tensor.stack)

    def note_draws(self) -> None:
        self._drawn_to, self.has_drawn = torch.get_rng_state(), True

    def opaque(self, op: Op, owner: Any) -> Any:
        if Stacked in map(type, op.tensors()):
            return super().opaque(op, owner)
        if _torch.transform_level() != self._func_level:
            raise self.diverged("a member uses a torch.func transform")
        op = self.handed_down(op, owner)
        if isinstance(owner, type) and package_of_class(owner) == "abreast":  # It draws nothing, and is linear.
            with suspended(MEMBERS):
                return op.run()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in op.tensors()):
            return fallback.opaque(op, owner, self.count)  # Its backward need not be linear.
        # Such code may draw random numbers. One run shows whether it does, and serves all members if not.
        before = torch_states(self.journal.device)
        first = fallback.opaque(op, owner, 1)
        if same_states(before.values(), torch_states(self.journal.device).values()):
            result = fallback.only_member(first)
            self.shared.note(op, result)
            return result
        set_generators(before)
        return fallback.opaque(op, owner, self.count)

    def nested(self, op: Op) -> Any:
        raise self.diverged("a member calls another abreast wrapper")

    # Copies that stand for views

    def note_false_copy(self, copy: Tensor, source: Tensor) -> None:
        if self._false_copies is None:
            self._false_copies, self._stale = weakref.WeakKeyDictionary(), weakref.WeakSet()
        group = self._false_copies.setdefault(memory_of(source), weakref.WeakSet([memory_of(source)]))
        for memory in list(self._false_copies.get(memory_of(copy), [memory_of(copy)])):
            group.add(memory)
            self._false_copies[memory] = group

    def note_needless_copy(self, copy: Stacked) -> None:
        self._needless_copies = WeakIdKeyDictionary() if self._needless_copies is None else self._needless_copies
        self._needless_copies[copy] = True

    def before_watching(self, tensor: Tensor) -> None:
        if self._needless_copies and tensor in self._needless_copies:
            raise self.diverged("a member wants the gradient of x.contiguous(), which may be x itself in a lone member")

    def _mark_stale(self, written: Tensor) -> None:
        if self._false_copies and self._stale is not None and stack_or_plain(written).layout == torch.strided:
            memory = memory_of(written)
            for other in self._false_copies.get(memory, ()):
                if other is not memory:
                    self._stale.add(other)
                    if any(memory_of(x) is other for x in self.journal.stacks if x.layout == torch.strided):
                        raise self.diverged(_WRITES_TO_COPY)

    def check_fresh(self, tensors: Any) -> None:
        """Diverge if any of `tensors` has missed a write."""
        for tensor in leaves(tensors) if self._stale else ():
            if stack_or_plain(tensor).layout == torch.strided and memory_of(tensor) in self._stale:  # type: ignore[operator]
                raise self.diverged(_WRITES_TO_COPY)


def drawing_for_each(count: int) -> AbstractContextManager[None]:
    """A context, outside any call, in which each of `count` members has random draws of its own."""
    call = MembersTransform(Binding([]), SharedTensors(count), Journal([], CPU))
    call.attempting = False
    return call.active()
