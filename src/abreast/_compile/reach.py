"""Finds all the Python state that some code can have read: what its globals, closure and arguments lead to."""

from __future__ import annotations

import array
import contextvars
import ctypes
import functools
import gc
import io
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import _torch
from abreast._compile.obstacles import Obstacle
from abreast._compile.reads import Reads
from abreast._compile.tables import CLASS, Place, Slot, Table
from abreast._dispatch.shell import Shell
from abreast._members.dealt.replicas import Counted, Replicas
from abreast._state.contents import Closed, package_of, package_of_class, slots_of
from abreast._state.generators import is_generator
from abreast._state.modules import MODULE_INTERNALS, is_constant
from abreast._state.proxies import is_proxy, target_of
from abreast._state.variables import Missing, Variable

# Checking more than this at each call would cost more than a replay saves.
_MOST_OBJECTS, _MOST_BYTES = 200_000, 1 << 16
_IMMUTABLE = (str, bytes, int, float, complex, range, CodeType, BuiltinFunctionType)
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array.__mro__[1])  # The last is the base of all ctypes.
_VIEWS: Any = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_CACHE: type = type(functools.cache(len))


def _viewed(value: Any) -> Any:
    """What has the `nbytes`, `shape` and `tobytes` of a buffer. Some dtypes of NumPy's have no `memoryview`."""
    return value if hasattr(value, "dtype") else memoryview(value)


def _identity(reference: weakref.ref[Any]) -> int:
    return id(type(value := reference())) ^ id(getattr(value, "__dict__", None))


class Reach:
    """Walks from `roots` and from the globals in `reads`. Of an object's attributes, it follows only those in `reads`.

    `stepped` gives, by the id of each optimizer whose step is replayed, the hyperparameters that may change freely.
    """

    def __init__(self, reads: Reads, roots: Iterable[tuple[Any, Place]], stepped: dict[int, Collection[str]]) -> None:
        self.reads, self._stepped = reads, stepped
        self.tables: list[Table] = []
        #: Lists, sets and the like, and the cells of closures.
        self.collections: list[tuple[Any, Place]] = []
        self.cells: list[tuple[CellType, Place]] = []
        #: Other state, each part as a function that reads it.
        self.readers: list[tuple[Callable[[], Any], Place]] = []
        #: The objects whose attributes are among the tables.
        self.owners: list[Any] = []
        self.tensors: list[tuple[Tensor, Place]] = []
        self.generators: list[Any] = []
        #: Something that may have been read, and whose changes cannot be seen.
        self.obstacle: Obstacle | None = None
        #: By id, everything that was reached, and by how many ways.
        self.objects: dict[int, Any] = {}
        self.ways: dict[int, int] = {}
        self._waiting = deque(roots)
        self._waiting += [(table, Place("the hooks of all modules", None)) for table in _torch.global_hook_tables()]
        self._waiting += [(sys.modules[name], Place(name, None)) for name in reads.imports if name in sys.modules]
        for namespace, names in reads.globals.values():
            self._add_table(namespace, names, Place("a global", None))
        while self._waiting and len(self.objects) < _MOST_OBJECTS:
            value, place = self._waiting.popleft()
            if not is_constant(value):
                self.ways[id(value)] = self.ways.get(id(value), 0) + 1
                if id(value) not in self.objects:
                    self.objects[id(value)] = value
                    try:
                        self._visit(value, place)
                    except Exception as error:  # An object may do anything when it is asked for its attributes.
                        self._refuse(f"a {type(value).__name__} raised {error!r} as it was looked at, in", place)
        if self._waiting:
            self._refuse(f"it can reach over {_MOST_OBJECTS:,} Python objects, as by", self._waiting[-1][1])

    def let_go_of(self, values: Iterable[Any]) -> None:
        """Refer to these only weakly, so that the caller can free them. Their attributes are still kept."""
        for value in values:
            if type(value).__weakrefoffset__ and self.objects.get(id(value)) is not None:
                self.objects[id(value)] = None
                if any(owner is value for owner in self.owners):
                    self.owners = [owner for owner in self.owners if owner is not value]
                    self.readers.append((functools.partial(_identity, weakref.ref(value)), CLASS))

    def has(self, slot: Slot) -> bool:
        """Whether a change in `slot` would be noticed."""
        holder, key = slot
        if key is None:
            return holder in self.objects
        return any(id(x.table) == holder and key in x.items and key not in x.free for x in self.tables)

    def _refuse(self, reason: str, place: Place, kind: str = "other") -> None:
        self.obstacle = self.obstacle or Obstacle(f"{reason} {place.name}", kind, place.where)

    def place_of(self, table: Table, key: Any, *, exactly: bool = False) -> Place:
        """A name that the user's code mentions says more than the name of what holds it. `exactly` gives both."""
        lines = table.names if isinstance(table.names, dict) else self.reads.users_attributes
        if type(key) is str and key in lines:
            return Place(repr(key), lines[key])
        return (
            table.place._replace(name=f"{key!r} in {table.place.name}") if exactly and type(key) is str else table.place
        )

    def _add_table(self, table: Any, names: Collection[Any] | None, place: Place, free: Container[Any] = ()) -> None:
        self.tables.append(added := Table(table, names, place, free))
        followed = [(key, x) for key, x in added.items.items() if key not in free or isinstance(x, Tensor)]
        self._waiting += [(x, self.place_of(added, key)) for key, x in followed]

    def _follow(self, values: Iterable[Any], place: Place) -> None:
        self._waiting += [(value, place) for value in values]

    def _add_reader(self, reader: Callable[[], Any], place: Place) -> None:
        self.readers.append((reader, place))
        self._follow([reader()], place)

    def _visit(self, value: Any, place: Place) -> None:
        kind = type(value)
        if is_proxy(value):
            self._follow([target_of(value)], place)
        elif issubclass(kind, Closed):
            self._follow([getattr(value, "__wrapped__", None)], place)
        elif kind is Replicas:  # Each check brings them up to date.
            self._add_reader(value.current, place)
        elif issubclass(kind, Tensor):
            self._visit_tensor(value, place)
        elif issubclass(kind, type):
            for base in value.__mro__[:-1]:
                if package_of_class(base) not in ("abreast", "builtins") and self.objects.get(-id(base)) is None:
                    self.objects[-id(base)] = base
                    self._add_table(gc.get_referents(vars(base))[0], self._names_of(base), place)  # The real dict.
                    self.tables[-1].kind = base
        elif issubclass(kind, ModuleType):
            if (package := value.__name__.partition(".")[0]) != "abreast":
                is_open = self.reads.reflects and package == "__main__"
                self._add_table(vars(value), None if is_open else self.reads.users_attributes, place)
        elif not self._visit_code(value, place) and not issubclass(kind, _IMMUTABLE):
            self._visit_items(value, place)
            self._visit_attributes(value, place)

    def _visit_tensor(self, tensor: Tensor, place: Place) -> None:
        if isinstance(tensor, Shell):
            return self._follow(tensor.parts(), place)
        if type(tensor) not in (Tensor, nn.Parameter, Counted) or tensor.layout != torch.strided or tensor.is_nested:
            return self._refuse("it may read a sparse tensor, or one of a subclass, by", place)
        tensor.data_ptr()  # It raises for a tensor that has escaped from `torch.func`.
        self.tensors.append((tensor, place))
        self._follow(_torch.hook_tables(tensor), place)
        if isinstance(tensor, nn.Parameter) or vars(tensor):
            self._add_table(vars(tensor), self.reads.users_attributes, place)

    def _visit_code(self, value: Any, place: Place) -> bool:
        """Says whether `value` is code."""
        if isinstance(value, FunctionType):
            if (variables := self.reads.variables.get(id(value.__code__))) is not None:
                for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                    if name in variables and name != "__class__":
                        is_users = id(value.__globals__) in self.reads.globals
                        self._add_cell(cell, Place(repr(name), variables[name]) if is_users else place)
                self._follow([value.__defaults__, value.__kwdefaults__], place)
                if id(value.__globals__) in self.reads.globals:  # A notebook's autoreload replaces these.
                    names = (name for name in ("__code__", "__defaults__", "__kwdefaults__") if getattr(value, name))
                    self.readers += [(functools.partial(getattr, value, name), place) for name in names]
                    self._add_table(vars(value), self.reads.users_attributes, place)
            self._follow([vars(value).get("__wrapped__")], place)
        elif isinstance(value, (MethodType, staticmethod, classmethod)):
            self._follow([value.__func__, getattr(value, "__self__", None)], place)
        elif isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType):
            self._follow([value.__self__], place)  # As in `log = losses.append`.
        elif isinstance(value, functools.partial):
            self._follow([value.func, value.args, value.keywords], place)
        elif isinstance(value, property):
            self._follow([value.fget, value.fset], place)
        elif isinstance(value, weakref.ref):
            self._follow([value()], place)
        elif isinstance(value, _CACHE):  # It hands out objects without running code. The collector knows which.
            held = [x for each in gc.get_referents(value) for x in (each.values() if type(each) is dict else [each])]
            self._follow(held, place)
        else:
            return False
        return True

    def _add_cell(self, cell: CellType, place: Place) -> None:
        if id(cell) not in self.objects:
            self.objects[id(cell)] = cell
            if (value := Variable(cell, "cell_contents").value) is Missing:
                return self._add_reader(lambda: Variable(cell, "cell_contents").value, place)
            self.cells.append((cell, place))
            self._follow([value], place)

    def _visit_items(self, value: Any, place: Place) -> None:
        if isinstance(value, dict):
            self._add_table(value, None, place)
            self._follow(dict.keys(value), place)
            if isinstance(value, OrderedDict) and len(value) > 1:  # `move_to_end` does not count as a write.
                self.collections.append((value, place))
        elif isinstance(value, (list, deque, set, tuple, frozenset)):
            self.collections += [] if isinstance(value, (tuple, frozenset)) else [(value, place)]
            self._follow(value, place)
        elif is_generator(value):
            self.generators.append(value)
        elif isinstance(value, contextvars.ContextVar):
            self._add_reader(functools.partial(value.get, None), place)
        elif isinstance(value, _VIEWS):
            self._follow(gc.get_referents(value), place)
        elif isinstance(value, _BUFFERS) or hasattr(type(value), "__array_interface__"):
            if _viewed(value).nbytes > _MOST_BYTES:
                return self._refuse("it may read a large array by", place, "numpy")
            self.readers.append((lambda: (view := _viewed(value)).tobytes() + repr(view.shape).encode(), place))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._refuse("it may take items from the iterator", place, "call")
        elif isinstance(value, torch.jit.ScriptModule):
            self._refuse("it runs TorchScript, by", place)

    def _names_of(self, kind: type) -> Collection[str] | None:
        is_open = self.reads.reflects and package_of_class(kind) not in (*sys.stdlib_module_names, "torch")
        return None if is_open else self.reads.attributes

    def _visit_attributes(self, value: Any, place: Place) -> None:
        kind: type = type(value)
        names = self._names_of(kind)
        if package_of(value) in ("builtins", "collections") and not hasattr(value, "__dict__"):
            return
        if isinstance(value, Optimizer):
            names = self._visit_optimizer(value, place)
        elif isinstance(value, torch.autocast):  # The others hold the state that it has replaced for the moment.
            names = [name for name in vars(value) if not name.startswith("prev")]
        elif package_of(value) == "abreast" or (isinstance(value, nn.Module) and package_of(value) == "torch"):
            names = None
        elif isinstance(value, nn.Module) and names is not None:
            names = self._module_names
        elif package_of(value) in ("types", "argparse") and self.reads.reflects:
            names = None
        self._follow([kind], place)
        for slot in slots_of(kind):
            if names is None or slot.__name__ in names:
                self._add_reader(functools.partial(getattr, value, slot.__name__, Missing), place)
        if isinstance(getattr(value, "__dict__", None), dict) and (kind is not OrderedDict or vars(value)):
            self.owners.append(value)
            self._add_table(vars(value), names, place)

    @functools.cached_property
    def _module_names(self) -> set[str]:
        return {*self.reads.attributes, *MODULE_INTERNALS, "training", "_wrapped"}

    def _visit_optimizer(self, optimizer: Optimizer, place: Place) -> Collection[str]:
        """Returns the attributes to follow. `zero_grad` alone reads only the lists of parameters."""
        numbers, users = self._stepped.get(id(optimizer)), self.reads.users_attributes
        for group in () if "param_groups" in users else optimizer.param_groups:
            self.objects[id(group)] = group
            self._add_table(group, ["params"] if numbers is None else None, place, numbers or ())
        left_out = {"_opt_called", *(() if numbers is not None else ["state"])}
        return {*(self.reads.attributes - left_out), *users, "param_groups", *({"state"} - left_out)}
