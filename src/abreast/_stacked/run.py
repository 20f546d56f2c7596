"""Runs a function for all members: fused if it can be, and else member by member."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from abreast._core import gates
from abreast._core.devices import CPU
from abreast._core.encoder import padding_zeroed
from abreast._core.objects import undo
from abreast._core.report import note_fallback, warn_once
from abreast._stacked.arguments import Arguments, Result
from abreast._stacked.binding import Binding
from abreast._stacked.call import MemberCall, StackedCall
from abreast._stacked.journal import Journal
from abreast._stacked.lineage import Lineage
from abreast._stacked.objects import Merger
from abreast._stacked.slices import Slices
from abreast._stacked.tensor import Diverged


class Team(Protocol):
    """`count` members that share one module object."""

    count: int
    modules: list[Any]

    def together(self) -> Binding:
        """The module's state for a fused call."""

    def keep(self, binding: Binding, call: StackedCall) -> None:
        """Keep what a fused call did to that state. If this raises, it has kept nothing."""

    def apart(self, slices: Slices, turn: Callable[[int, Binding], None]) -> None:
        """Call `turn` for each member with its own state, then `slices.write_back`, and keep what the turns did."""


def run(team: Team, function: Callable[..., Any], args: Any, kwargs: Any, *, fuse: bool, advice: str) -> Any:
    """`function(*args, **kwargs)` in every member, with the results stacked. `advice` ends any warning."""
    gates.install()
    if fuse and team.count > 1:
        try:
            return _together(team, function, args, kwargs)
        except Diverged as error:
            reason, where = error.reason, error.where
        note_fallback("the whole call", f"ran member by member, because {reason}", where)
        warn_once(
            f"This call runs member by member, because {reason}. The fused attempt's tensor writes and random draws "
            f"were undone, but Python side effects before this line ran again. {advice}",
            where,
        )
    return apart(team, function, args, kwargs, Slices(team.count))


def _together(team: Team, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    lineage = Lineage(team.count)
    arguments = Arguments(args, kwargs, team.count, lineage.borrow)
    if arguments.differ:
        raise Diverged("the values in an abreast.each differ in more than the numbers in their tensors")
    if arguments.consumed is not None:
        raise Diverged(f"an argument is a {type(arguments.consumed).__name__}, which members must draw from in turn")
    binding = team.together()
    opened = arguments.opened() + binding.opened
    lasting = binding.lasting + arguments.stacks
    journal = Journal(lasting, lasting[0].device if lasting else CPU)
    call = StackedCall(binding, lineage, journal)
    try:
        with binding, padding_zeroed(team.modules), call.active():
            result = function(*arguments.args, **arguments.kwargs)
            call.finish(result)
        arguments.check_lists(journal)
        team.keep(binding, call)
    except Diverged:
        journal.undo()
        undo(opened)
        raise
    finally:
        call.attempting = False
        journal.close()
    arguments.finish()
    return Result(team.count, journal.memories)(result)


def apart(team: Team, function: Callable[..., Any], args: Any, kwargs: Any, slices: Slices) -> Any:
    """The plain loop."""
    gates.install()
    arguments = Arguments(args, kwargs, team.count)
    turns, results = [], []

    def turn(index: int, binding: Binding) -> None:
        args, kwargs = arguments.of_member(index, slices)
        with binding, MemberCall(binding).active():
            results.append(function(*args, **kwargs))
        turns.append((args, kwargs))

    team.apart(slices, turn)
    arguments.join(turns, slices)
    arguments.finish()
    merged = Merger(map(id, team.modules), by_leaf=True)(results)
    return Result(team.count, ())(merged)
