"""`Heads`: for each place at which a function is cut, all that has been seen to run before it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType
from typing import Any

from abreast._compile.arguments import Arguments
from abreast._compile.bytecode import names_between, parameters_of
from abreast._compile.case import Args, Case, Kwargs
from abreast._compile.observer import Observer, Point
from abreast._compile.obstacles import Obstacle
from abreast._compile.reach import Reach
from abreast._compile.reads import Ran, Reads
from abreast._compile.tables import Place, Slot

#: The cut of a function that has no tail.
END = sys.maxsize


@dataclass
class Head:
    """All the code and the optimizers that have been seen to run before one cut."""

    ran: dict[int, Ran] = field(default_factory=dict)
    stepped: dict[int, Collection[str]] = field(default_factory=dict)


class Heads:
    """`code` is the function's own, if it is the user's."""

    def __init__(self, function: Any, code: CodeType | None) -> None:
        self._function, self._code, self.by_cut = function, code, {END: Head()}

    def reach(self, head: Head, arguments: Arguments) -> Reach:
        place = Place("an argument", None)
        roots = [(self._function, Place("the function", None)), *((value, place) for value in arguments.objects)]
        reach = Reach(Reads(head.ran.values()), roots, head.stepped)
        reach.let_go_of(arguments.objects)
        return reach

    def unused(self, cut: int, args: Args, kwargs: Kwargs) -> frozenset[Any]:
        """The positions and keywords of the arguments that nothing before `cut` mentions, such as a step number."""
        if (code := self._code) is None:
            return frozenset()
        names, used = parameters_of(code), names_between(code, 0, cut).variables
        named = code.co_argcount + code.co_kwonlyargcount
        starred = names[named] if code.co_flags & inspect.CO_VARARGS else None
        by_position = [i for i in range(len(args)) if (names[i] if i < code.co_argcount else starred) not in used]
        by_name = [key for key in kwargs if key in names[code.co_posonlyargcount : named] and key not in used]
        return frozenset((*by_position, *by_name))

    def cut_before_restless(
        self, case: Case, seen: Observer, restless: dict[Slot, Place], args: Args, kwargs: Kwargs
    ) -> Obstacle | None:
        """If only the last lines read what keeps changing, as `if step % 100 == 0` does, they are the tail."""
        found, code = None, self._code
        for slot, (name, where) in restless.items() if code else ():
            for point in reversed(case.points[: case.points.index(case.point) + 1]):
                if not case.can_be_cut_at(point):
                    break
                if slot[0] is None:
                    is_read = slot[1] in names_between(code, 0, point.offset).variables
                else:
                    arguments = Arguments(args, kwargs, self.unused(point.offset, args, kwargs))
                    is_read = self.reach(self.until(point, seen), arguments).has(slot)
                if not is_read:
                    if point.offset < case.cut:
                        found = Obstacle(f"{name} is different at every call", "changing", where)
                        case.cut_before(found, point.offset)
                    break
        return found

    def until(self, point: Point, seen: Observer) -> Head:
        ran = islice(seen.ran.items(), point.codes)
        stopped = {key: each._replace(stop=point.offset) if each.code is self._code else each for key, each in ran}
        return Head(stopped, dict(islice(seen.stepped.items(), point.optimizers)))

    def learn(self, cut: int, head: Head) -> bool:
        """Note what has run before `cut`. Says whether the guards that were made before the call cover it all."""
        known = self.by_cut.setdefault(cut, Head())
        is_known = head.ran.keys() <= known.ran.keys() and head.stepped.keys() <= known.stepped.keys()
        known.ran |= head.ran
        known.stepped |= head.stepped
        return is_known
