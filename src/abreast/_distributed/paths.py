"""Finds and replaces values in a call's arguments by where they are, since one object may be in several places."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from torch import Tensor

from abreast._ops.operands import ATOMS
from abreast._split.arguments import Arguments, StandIn
from abreast._state.contents import container_parts, with_parts

#: A parameter's name, and the keys, fields and positions that lead on from it.
Path = tuple[Any, ...]


def text_of(path: Path) -> str:
    return "".join([str(path[0]), *(f"[{key!r}]" for key in path[1:])])


def find(
    parts: Mapping[Any, Any], is_wanted: Callable[[Path, Any], bool], path: Path = (), outer: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """The values in `parts` that are wanted. It looks into the containers that are not."""
    for key, value in parts.items():
        if type(value) in ATOMS or id(value) in outer:
            continue
        if is_wanted((*path, key), value):
            yield (*path, key), value
        elif not isinstance(value, Tensor):
            yield from find(container_parts(value) or {}, is_wanted, (*path, key), (*outer, id(value)))


def replaced(arguments: Arguments, changes: Mapping[Path, StandIn]) -> Arguments:
    """`arguments` with these stand-ins, inside copies of the containers that hold them."""
    if not changes:
        return arguments
    stand_ins, values = dict(changes), arguments.by_name()
    holders = {path[:end] for path in changes for end in range(1, len(path))}
    originals = dict(_along(holders, values, ()))
    for path in sorted(originals, key=len, reverse=True):
        parts = {inner[-1]: each.new for inner, each in stand_ins.items() if inner[:-1] == path}
        stand_ins[path] = StandIn(originals[path], with_parts(originals[path], parts))
    values |= {path[0]: each.new for path, each in stand_ins.items() if len(path) == 1}
    return arguments.with_values(values, list(stand_ins.values()))


def _along(paths: Container[Path], parts: Mapping[Any, Any], outer: Path) -> Iterator[tuple[Path, Any]]:
    """The containers at `paths`, which has every path that leads to one of its own."""
    for key, value in parts.items():
        if (path := (*outer, key)) in paths:
            yield path, value
            yield from _along(paths, container_parts(value) or {}, path)
