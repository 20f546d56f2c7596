"""One attempt to run a function for several members at once. Until it is kept, it can be undone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.encoder import padding_zeroed
from abreast._members.arguments import Arguments
from abreast._members.differences import OwnNumbers, may_ask_for_type
from abreast._members.slices import Slices
from abreast._stacked.binding import Binding
from abreast._stacked.journal import Journal
from abreast._stacked.number_rules import NumbersTransform
from abreast._stacked.shared import SharedTensors
from abreast._stacked.tensor import Diverged
from abreast._stacked.transform import MembersTransform
from abreast._stacked.turns import BoundTransform
from abreast._state.contents import undo
from abreast._state.generators import generators_in_reach

#: Given a binding that has been entered, the function to call.
Finder = Callable[[Binding], Callable[..., Any]]
MakeTransform = Callable[..., MembersTransform]


class MemberSet(Protocol):
    """`count` members that share one tree of modules."""

    count: int
    modules: list[nn.Module]

    def fused(self) -> Binding:
        """The binding for a fused call."""

    def check(self, binding: Any) -> None:
        """Raise `Diverged` if what a fused call did to it cannot be kept."""

    def keep(self, binding: Any, call: MembersTransform) -> None:
        """Keep that."""

    def turns(self, slices: Slices) -> Iterator[Binding]:
        """The binding for each member's turn. After the last, it calls `slices.write_back` and keeps what they did."""


def called(call: BoundTransform, find: Finder, args: Any, kwargs: Any, simple: bool) -> Any:
    """The function's result, in terms of the real modules. `simple` arguments hold only tensors and numbers."""
    binding = call.binding
    with binding, binding.for_the_callers_checkpoint(), padding_zeroed(binding.modules, binding.inward):
        if not simple:
            args, kwargs = binding.inward((args, kwargs))
        function = find(binding)
        with call.active():
            result = function(*args, **kwargs)
            call.finish(result)
    return result if isinstance(result, Tensor) else binding.outward(result)


def is_recomputing() -> bool:
    """A checkpoint ends its recomputation by an exception. What the call has done until then must stay done."""
    return _torch.backward_task() != -1


class _Unstarted(Diverged):
    has_run = False


class Attempt:
    """Making one has no effect, though it may raise `Diverged`. Then `run` it, and either `keep` or `abandon` it."""

    def __init__(self, members: MemberSet, args: Any, kwargs: Any, transform: MakeTransform | None = None) -> None:
        shared = SharedTensors(members.count)
        arguments = Arguments(args, kwargs, members.count, shared.borrow)
        opened = arguments.opened()
        if arguments.differing:
            raise _Unstarted("the items of an abreast.each differ in shape or in kind", keys=arguments.kinds())
        if (consumed := arguments.consumed) is not None:
            raise Diverged(f"an argument is a {type(consumed).__name__}, which members must draw from in turn")
        binding = members.fused()
        if binding.code and any(map(_torch.has_old_backward_hooks, members.modules)):  # These hang on the last node.
            raise Diverged("a module has a backward hook, which must see one member's gradients")
        if arguments.has_numbers:
            if may_ask_for_type(binding.modules, binding.code):
                raise Diverged("the numbers in an abreast.each differ, and the code asks for the type of something")
            binding.has_numbers = True
        stacks = binding.stacks + arguments.stacks
        generators = generators_in_reach(binding.modules, binding.code)
        journal = Journal(stacks, stacks[0].device if stacks else CPU, generators)
        transform = transform or (NumbersTransform if binding.has_numbers else MembersTransform)
        self.members, self.arguments, self.binding, self.memories = members, arguments, binding, journal.memories
        self.call = transform(binding, shared, journal)
        self.call.given.update(map(id, stacks if binding.is_given else arguments.stacks))
        #: The mutable values among the arguments, and among the attributes, with what they held.
        self.opened = opened, binding.opened

    def run(self, find: Finder) -> Any:
        """The result, with stacked tensors."""
        arguments, binding = self.arguments, self.binding
        try:
            result = called(self.call, find, arguments.args, arguments.kwargs, arguments.simple)
        except Exception as error:
            self.call.check_together()  # The model may have caught `Diverged`, and raised this instead.
            if binding.has_numbers and isinstance(error, (TypeError, ValueError, KeyError, AssertionError)):
                raise Diverged(f"it raises {type(error).__name__}, perhaps as members differ in a number") from None
            if is_recomputing():
                self.members.check(binding)
            raise
        if not arguments.simple:
            arguments.check_lists(self.call.journal)
        if binding.has_numbers:
            arguments.check_numbers(self.opened[0])
            result = OwnNumbers(binding.modules)(result)
        self.members.check(binding)
        return result

    def keep(self) -> None:
        try:
            self.members.keep(self.binding, self.call)
        except BaseException as error:
            self._undo(error)
            raise
        finally:
            self.call.close()

    def abandon(self, error: BaseException) -> None:
        """`error` has ended the call."""
        if isinstance(error, Exception) and is_recomputing():
            return self.keep()
        try:
            self._undo(error)
        finally:
            self.call.close()

    def _undo(self, error: BaseException) -> None:
        self.binding.undo()
        if isinstance(error, Diverged):
            self.call.journal.undo()
            undo([*self.opened[0], *self.opened[1]])
