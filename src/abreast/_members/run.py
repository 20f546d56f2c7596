"""Runs a function for all members: fused if it can be, and else in groups or member by member."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from abreast import _torch
from abreast._dispatch import gates
from abreast._explain.report import note_fallback, warn_once
from abreast._members.arguments import Arguments
from abreast._members.attempts import Attempt, Finder, MakeTransform, MemberSet, called, is_recomputing
from abreast._members.export import ExportedMembers, ExportedSlices
from abreast._members.groups import grouped
from abreast._members.members import Members
from abreast._members.results import fused_result, joined_results
from abreast._members.slices import Slices
from abreast._stacked.tensor import Diverged
from abreast._stacked.turns import OneMember

#: Turns a result with stacked tensors into the caller's, as `fused_result` does.
Finish = Callable[[Any, int, Container[int]], Any]

_UNDONE = (
    "The fused attempt's tensor writes and random draws were undone, but Python side effects before this line ran "
    "again."
)


def run(
    members: MemberSet, find: Finder, args: Any, kwargs: Any, *, fuse: bool, advice: str, finish: Finish = fused_result
) -> Any:
    """Call the function that `find` gives in every member, and stack the results. `advice` ends any warning."""
    gates.install()
    exporting = _torch.is_exporting()
    if fuse and members.count > 1:
        try:
            return fused(members, find, args, kwargs, ExportedMembers if exporting else None, finish)
        except Diverged as error:
            reason, where, keys, has_run = error.reason, error.where, error.keys, error.has_run
        if keys and isinstance(members, Members):
            try:
                result, count = grouped(members, find, args, kwargs, keys)
            except Diverged:
                pass
            else:
                note_fallback("the whole call", f"ran in {count} groups, because {reason}", where)
                if has_run:
                    how = "in groups, which is faster than member by member but slower than all at once"
                    warn_once(f"This call runs {how}, because {reason}. {_UNDONE}", where)
                return finish(result, members.count, ())
        note_fallback("the whole call", f"ran member by member, because {reason}", where)
        warn_once(f"This call runs member by member, because {reason}. {_UNDONE} {advice}", where)
    if exporting:
        with (slices := ExportedSlices(members.count)).watching():
            return looped(members, find, args, kwargs, slices, finish)
    return looped(members, find, args, kwargs, Slices(members.count), finish)


def fused(
    members: MemberSet,
    find: Finder,
    args: Any,
    kwargs: Any,
    transform: MakeTransform | None = None,
    finish: Finish = fused_result,
) -> Any:
    """The fused attempt. If it raises `Diverged`, it has been undone."""
    attempt = Attempt(members, args, kwargs, transform)
    try:
        result = attempt.run(find)
    except BaseException as error:
        attempt.abandon(error)
        raise
    attempt.keep()
    attempt.arguments.finish()
    return finish(result, members.count, attempt.memories)


def looped(
    members: MemberSet, find: Finder, args: Any, kwargs: Any, slices: Slices, finish: Finish = fused_result
) -> Any:
    """The plain loop."""
    gates.install()
    arguments = Arguments(args, kwargs, members.count)
    arguments.opened()
    slices.expect(arguments.stacks)
    turns, results, bindings = [], [], members.turns(slices)
    try:
        for index, binding in enumerate(bindings):
            turns.append(arguments.of_member(index, slices))
            results.append(called(OneMember(binding), find, *turns[-1], arguments.simple))
    except Exception:
        if is_recomputing():
            list(bindings)  # The other members do nothing, and then all turns are kept.
        raise
    arguments.join(turns, slices)
    arguments.finish()
    return finish(joined_results(results, map(id, members.modules)), members.count, ())
