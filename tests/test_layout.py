"""The source keeps to its architecture."""

import ast
import graphlib
import re
from pathlib import Path

import abreast

SOURCE = Path(abreast.__file__).parent
FILES = sorted(SOURCE.rglob("*.py"))
LAYERS = [
    {"_torch"},
    {"_devices", "_ops"},
    {"_explain"},
    {"_state"},
    {"_dispatch"},
    {"_autograd", "_loading"},
    {"_kernels"},
    {"functional"},
    {"_split", "_stacked", "_placement"},
    {"_distributed", "_members", "_microbatches"},
    {"optim"},
    {"_compile"},
    {"_wrappers"},
    {"_released", "integrations"},
    {"__init__"},
    {"__main__"},
]


def depth(part):
    return next(index for index, layer in enumerate(LAYERS) if part in layer)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from ([*name, "__init__"][1] for name in names if name[0] == "abreast")


def test_imports_point_one_way():
    for path in FILES:
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        assert [part for part in imported_parts(path) if part != own and depth(part) >= depth(own)] == [], path


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and those only for annotations do not. A package counts as its `__init__`."""
    names = {".".join(("abreast", *path.relative_to(SOURCE).with_suffix("").parts)): path for path in FILES}
    names = {name.removesuffix(".__init__"): path for name, path in names.items()}
    imports = {name: set(imported_modules(path, names)) for name, path in names.items()}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


def imported_modules(path, modules):
    for node in ast.walk(ast.parse(re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", path.read_text()))):
        if isinstance(node, ast.ImportFrom) and node.module in modules:
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in modules else node.module for name in inner)


def test_private_torch_names_are_in_one_folder():
    private = re.compile(
        r'(?<![".])\b(torch|dist|nn|F)(\.\w+)*\._[a-zA-Z]'
    )  # A name in a table of rules may be absent.
    assert {path.parent.name for path in FILES if private.search(path.read_text())} == {"_torch"}
