"""Runs a function for all members: fused if it can be, and else member by member."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch import gates
from abreast._dispatch.encoder import padding_zeroed
from abreast._explain.report import note_fallback, warn_once
from abreast._members.arguments import Arguments
from abreast._members.differences import OwnNumbers, may_ask_for_type
from abreast._members.export import ExportedMembers, ExportedSlices
from abreast._members.results import fused_result, joined_results
from abreast._members.slices import Slices
from abreast._stacked.binding import Binding
from abreast._stacked.journal import Journal
from abreast._stacked.number_rules import NumbersTransform
from abreast._stacked.shared import SharedTensors
from abreast._stacked.tensor import Diverged
from abreast._stacked.transform import MembersTransform
from abreast._stacked.turns import BoundTransform, OneMember
from abreast._state.contents import undo
from abreast._state.generators import generators_in_reach

#: Given a binding that has been entered, the function to call.
Finder = Callable[[Binding], Callable[..., Any]]


class MemberSet(Protocol):
    """`count` members that share one tree of modules."""

    count: int
    modules: list[nn.Module]

    def fused(self) -> Binding:
        """The binding for a fused call."""

    def keep(self, binding: Any, call: MembersTransform) -> None:
        """Keep what a fused call did to it. If this raises `Diverged`, it has kept nothing."""

    def turns(self, slices: Slices) -> Iterator[Binding]:
        """The binding for each member's turn. After the last, it calls `slices.write_back` and keeps what they did."""


def run(members: MemberSet, find: Finder, args: Any, kwargs: Any, *, fuse: bool, advice: str) -> Any:
    """Call the function that `find` gives in every member, and stack the results. `advice` ends any warning."""
    gates.install()
    exporting = _torch.is_exporting()
    if fuse and members.count > 1:
        try:
            return fused(members, find, args, kwargs, ExportedMembers if exporting else None)
        except Diverged as error:
            reason, where = error.reason, error.where
        note_fallback("the whole call", f"ran member by member, because {reason}", where)
        warn_once(
            f"This call runs member by member, because {reason}. The fused attempt's tensor writes and random draws "
            f"were undone, but Python side effects before this line ran again. {advice}",
            where,
        )
    if exporting:
        with (slices := ExportedSlices(members.count)).watching():
            return looped(members, find, args, kwargs, slices)
    return looped(members, find, args, kwargs, Slices(members.count))


def _called(call: BoundTransform, find: Finder, args: Any, kwargs: Any, simple: bool) -> Any:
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


def _is_recomputing() -> bool:
    """A checkpoint ends its recomputation by an exception. What the call has done until then must stay done."""
    return _torch.backward_task() != -1


def fused(
    members: MemberSet,
    find: Finder,
    args: Any,
    kwargs: Any,
    transform: Callable[..., MembersTransform] | None = None,
) -> Any:
    """The fused attempt. If it raises `Diverged`, it has been undone."""
    shared = SharedTensors(members.count)
    arguments = Arguments(args, kwargs, members.count, shared.borrow)
    if arguments.differ:
        raise Diverged("the values in an abreast.each differ in more than the numbers in their tensors")
    if arguments.consumed is not None:
        raise Diverged(f"an argument is a {type(arguments.consumed).__name__}, which members must draw from in turn")
    binding = members.fused()
    if binding.code and any(map(_torch.has_old_backward_hooks, members.modules)):  # These hang on the last node.
        raise Diverged("a module has a backward hook, which must see one member's gradients")
    if arguments.has_numbers:
        if may_ask_for_type(binding.modules, binding.code):
            raise Diverged("the numbers in an abreast.each differ, and the code asks for the type of something")
        binding.has_numbers = True
    transform = transform or (NumbersTransform if binding.has_numbers else MembersTransform)
    opened = arguments.opened() + binding.opened
    stacks = binding.stacks + arguments.stacks
    generators = generators_in_reach(binding.modules, binding.code)
    journal = Journal(stacks, stacks[0].device if stacks else CPU, generators)
    call, memories = transform(binding, shared, journal), journal.memories
    call.given.update(map(id, stacks if binding.is_given else arguments.stacks))
    is_kept = False
    try:
        try:
            result = _called(call, find, arguments.args, arguments.kwargs, arguments.simple)
        except Exception as error:
            call.check_together()  # The model may have caught `Diverged`, and raised this instead.
            if binding.has_numbers and isinstance(error, (TypeError, ValueError, KeyError, AssertionError)):
                raise Diverged(f"it raises {type(error).__name__}, perhaps as members differ in a number") from None
            if _is_recomputing():
                members.keep(binding, call)
                is_kept = True
            raise
        if not arguments.simple:
            arguments.check_lists(journal)
        if binding.has_numbers:
            arguments.check_numbers(opened)
            result = OwnNumbers(binding.modules)(result)
        members.keep(binding, call)
    except BaseException as error:
        if not is_kept:
            binding.undo()
        if isinstance(error, Diverged):
            journal.undo()
            undo(opened)
        raise
    finally:
        call.close()
    arguments.finish()
    return fused_result(result, members.count, memories)


def looped(members: MemberSet, find: Finder, args: Any, kwargs: Any, slices: Slices) -> Any:
    """The plain loop."""
    gates.install()
    arguments = Arguments(args, kwargs, members.count)
    arguments.opened()
    slices.expect(arguments.stacks)
    turns, results, bindings = [], [], members.turns(slices)
    try:
        for index, binding in enumerate(bindings):
            turns.append(arguments.of_member(index, slices))
            results.append(_called(OneMember(binding), find, *turns[-1], arguments.simple))
    except Exception:
        if _is_recomputing():
            list(bindings)  # The other members do nothing, and then all turns are kept.
        raise
    arguments.join(turns, slices)
    arguments.finish()
    return joined_results(results, map(id, members.modules))
