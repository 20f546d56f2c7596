"""A Python number that differs between members, as a fused call's code sees it."""

from __future__ import annotations

import dis
import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

from torch import Tensor

from abreast._dispatch.stack import in_members
from abreast._ops.op import Op
from abreast._ops.operands import ATOMS
from abreast._stacked.tensor import diverged
from abreast._state.contents import Closed, package_of

_ASKS_FOR_CLASS = frozenset({"isinstance", "__class__"})
_NUMBER_CLASSES = frozenset({"int", "float", "Integral"})


def is_number(value: Any) -> bool:
    """Whether `value` is an int or a float, or NumPy's float. A bool is a flag, and not a number."""
    kind = type(value)
    return kind is float or kind is int or (issubclass(kind, float) and package_of(value) == "numpy")


class _Kind(type):
    """For `type(x) == float`."""

    def __eq__(cls, other: object) -> bool:
        if other is float or other is int:
            raise diverged("the type is asked of a number in which members differ")
        return cls is other

    __hash__ = type.__hash__


class Numbers(Closed, metaclass=_Kind):
    """`of_members[i]` is member i's number. Code may ask for any usual name, such as `values`, so it has none.

    Arithmetic is Python's own, on each value. What must give a plain result, such as a comparison or `math.sqrt`,
    diverges unless all members get the same. It is no subclass of float, whose value C code would read unasked.
    """

    def __init__(self, values: Sequence[Any], name: str) -> None:
        self.of_members, self.taken_from = tuple(values), name

    def part(self, keys: Sequence[Hashable] | None = None) -> BaseException:
        """What to raise where members cannot go on as one. Those with equal `keys` still can."""
        if not in_members():
            return RuntimeError(
                f"This value stands for the numbers {list(self.of_members)}, one for each member, from "
                f"{self.taken_from}. It cannot be used after the call. Return it from the call, which gives a list."
            )
        reason = f"members differ in {self.taken_from}, and that steers Python"
        return diverged(reason, list(map(repr, self.of_members)) if keys is None else keys)

    def for_each(self, function: Callable[..., Any], *operands: Any, plain: bool = False) -> Any:
        """`function` of each member's `operands`: one value if all get the same, and else, unless `plain`, Numbers."""
        if any(type(x) is Numbers and len(x.of_members) != len(self.of_members) for x in operands):
            raise self.part(())
        try:
            results = [function(*number_of(operands, index)) for index in range(len(self.of_members))]
        except (ArithmeticError, ValueError):  # Perhaps in some members only.
            raise self.part() from None
        if not all(type(x) in ATOMS or getattr(x, "shape", None) == () for x in results):
            raise self.part()
        if len(set(keys := list(map(repr, results)))) == 1:
            return results[0]
        if plain or not all(map(is_number, results)):
            raise self.part(keys)
        return Numbers(results, self.taken_from)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. Torch's C code asks too, whenever it looks for tensors, so that must not diverge."""
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name == "__instancecheck__":
            frame = frame.f_back
        if (package := str(frame.f_globals.get("__name__")).partition(".")[0]) == "abreast":
            return Numbers
        kinds, code = list(map(type, self.of_members)), frame.f_code
        is_asked = not _ASKS_FOR_CLASS.isdisjoint(code.co_names)
        if package == "torch":  # Its Python mostly looks for tensors too.
            is_asked &= not _NUMBER_CLASSES.isdisjoint(code.co_names)
        if len(set(kinds)) > 1 and (is_asked or dis.opname[code.co_code[frame.f_lasti]] == "MATCH_CLASS"):
            raise self.part(kinds)
        return kinds[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not any(hasattr(value, name) for value in self.of_members):
            raise AttributeError(f"{type(self.of_members[0]).__name__!r} object has no attribute {name!r}")
        raise self.part()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            raise self.part()
        return self.for_each(ufunc, *inputs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """With this, torch hands the call to the transform, and does not refuse it. It gets here if none takes it."""
        raise numbers_in((args, kwargs))[0].part()

    def __repr__(self) -> str:
        return self.for_each(repr, self) if in_members() else f"one of {list(self.of_members)}"

    def __deepcopy__(self, memo: Any = None) -> Numbers:
        return self

    __copy__ = __deepcopy__

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.part()

    __hash__ = __array__ = __reduce_ex__ = _refuse


def _method(function: Callable[..., Any], *, reflected: bool = False, plain: bool = False) -> Callable[..., Any]:
    def method(self: Numbers, *others: Any) -> Any:
        if others and isinstance(others[0], Tensor):
            return NotImplemented
        return self.for_each(function, *((*others, self) if reflected else (self, *others)), plain=plain)

    return method


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift divmod".split():
    _function: Any = {"divmod": divmod, "pow": pow}.get(_name) or getattr(operator, f"__{_name}__")
    setattr(Numbers, f"__{_name}__", _method(_function))
    setattr(Numbers, f"__r{_name}__", _method(_function, reflected=True))
for _name in "lt le gt ge eq ne neg pos abs invert".split():
    setattr(Numbers, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Numbers, f"__{_function.__name__}__", _method(_function))
for _function in (bool, int, float, complex, format, operator.index):
    setattr(Numbers, f"__{_function.__name__}__", _method(_function, plain=True))


def numbers_in(value: Any) -> list[Numbers]:
    """The Numbers among an operator's arguments, at any depth of lists, tuples and dicts."""
    kind = type(value)
    if kind is tuple or kind is list or kind is dict:
        items = value.values() if kind is dict else value
        return [found for item in items if type(item) not in ATOMS for found in numbers_in(item)]
    return [value] if kind is Numbers else []


def number_of(value: Any, index: int) -> Any:
    """An operator's arguments, with member `index`'s numbers."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([number_of(item, index) for item in value])
    if kind is dict:
        return {key: number_of(item, index) for key, item in value.items()}
    return value.of_members[index] if kind is Numbers else value


def of_member(op: Op, index: int) -> Op:
    """`op`, with member `index`'s numbers."""
    if not numbers_in((op.args, op.kwargs)):
        return op
    return Op(op.func, number_of(op.args, index), number_of(op.kwargs, index), op.transform)
