"""What `Op` knows of a function's effects, against what the dispatcher knows."""

import inspect

import pytest
import torch
from torch.nn import functional as F

from abreast import _torch
from abreast._ops.op import Op

# Their schemas declare a write, but they change neither values nor metadata.
ONLY_MARKED = {"retain_grad", "record_stream"}


def overloads():
    """Each function that torch writes in C++, with each schema of the dispatcher's operator of that name."""
    functions = {getattr(space, name, None) for space in _torch.NAMESPACES.values() for name in dir_of(space)}
    for func in functions:
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{func.__name__}"):
            is_scripts = not torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
            if not is_scripts and not any(each.is_out for each in schema.arguments):
                yield func, schema


def dir_of(space):
    values = {name: inspect.getattr_static(space, name, None) for name in dir(space)}
    kinds = ("builtin_function_or_method", "method_descriptor", "staticmethod")
    return [name for name, value in values.items() if type(value).__name__ in kinds and not name.startswith("__")]


def test_every_write_that_the_dispatcher_knows_of_is_known():
    missed, writers = [], set()
    for func, schema in overloads():
        info = torch._C._SchemaInfo(schema)  # It also knows the norms, whose schemas deny their writes.
        args = {each.name: torch.ones(1) for each in schema.arguments if not each.kwarg_only}
        mutable = {name for name in args if info.is_mutable(name)} if func.__name__ not in ONLY_MARKED else set()
        for op in (Op(func, tuple(args.values()), {}), Op(func, (), args)):
            known = {name for name, x in args.items() if any(x is written for written in op.written())}
            if not mutable <= known:
                missed.append((str(schema), known))
        writers.update([func.__name__] if mutable else [])
    assert missed == []
    assert writers > {"add_", "batch_norm", "fused_moving_avg_obs_fake_quant", "rrelu_with_noise", "_foreach_mul_"}


@pytest.mark.parametrize("func", [torch.sort, torch.Tensor.sort, torch.add, torch.Tensor.retain_grad, F.linear])
def test_an_operator_that_only_reads_writes_nothing(func):
    assert Op(func, (torch.ones(1), torch.ones(1)), {}).written() == []


@pytest.mark.parametrize(
    "func", [torch.batch_norm, torch.ops.aten.native_batch_norm, torch.ops.aten.native_batch_norm.default]
)
@pytest.mark.parametrize("training", [True, False])
def test_statistics_are_written_only_in_training(func, training):
    x, mean, variance = torch.ones(2, 1), torch.zeros(1), torch.ones(1)
    written = Op(func, (x, None, None, mean, variance, training, 0.1, 1e-5), {}).written()
    assert list(map(id, written)) == [id(mean), id(variance)] * training
