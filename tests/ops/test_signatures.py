"""Arguments are found by torch's names for them, and the tables of facts name real operators."""

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F

from abreast._dispatch.rules import resolve
from abreast._ops import families
from abreast._ops import op as effects
from abreast._ops.op import Op
from abreast._ops.signatures import PACKED_RNN, PADDED_RNN, dim_parameters, name_of, signature_of
from abreast._torch import schemas_of

x, y = torch.ones(2, 3), torch.ones(2, 3)


def call(func, *args, **kwargs):
    return Op(func, args, kwargs)


@pytest.mark.parametrize(
    ("op", "name", "expected"),
    [
        (call(torch.conv2d, x, y, None, 1, 0, 1, 4), "groups", 4),
        (call(torch.conv2d, x, y, groups=4), "groups", 4),
        (call(torch.conv2d, x, y), "groups", 1),
        (call(torch.conv2d, x, y), "padding", (0, 0)),
        (call(torch.conv_transpose2d, x, y, None, 1, 0, 0, 1, 5), "dilation", 5),
        (call(torch.sum, input=x), "input", x),
        (call(torch.sort, x, stable=True, dim=0), "dim", 0),
        (call(torch.amax, x), "dim", None),
        (call(torch.var, x, 0, False), "unbiased", False),
        (call(torch.where, y, x, y), "input", x),
        (call(Tensor.where, x, y, y), "input", x),
        (call(Tensor.__mul__, x, 3), "other", 3),
        (call(Tensor.__pow__, x, 3), "exponent", 3),
        (call(Tensor.data.__set__, x, y), "value", y),
        (call(Tensor.split, x, 1), "dim", 0),
        (call(F.layer_norm, x, (3,)), "eps", 1e-5),
        (call(torch.ops.aten.mul.Scalar, x, 3), "other", 3),
    ],
)
def test_an_argument_is_found_however_it_is_passed(op, name, expected):
    for found in (op[name], op.get(name, "absent")):
        assert found is expected if isinstance(expected, Tensor) else found == expected
    assert op.replace(**{name: "new"})[name] == "new"


def test_a_name_that_the_function_lacks_is_an_error():
    op = call(torch.conv2d, x, y)
    assert op.get("output_padding", 0) == 0
    with pytest.raises(KeyError):
        op["output_padding"]
    with pytest.raises(KeyError):
        op.replace(output_padding=1)


def test_replace_keeps_the_way_of_passing_and_leaves_the_original():
    op = call(torch.topk, x, 2, largest=False)
    changed = op.replace(k=1, dim=0, largest=True)
    assert (changed.args[1:], changed.kwargs) == ((1,), {"dim": 0, "largest": True})
    assert (op.args[1:], op.kwargs) == ((2,), {"largest": False})


@pytest.mark.parametrize("op", [call(Tensor.view, x, 3, 2), call(Tensor.view, x, (3, 2)), call(torch.rand, 3, 2)])
def test_sizes_come_one_by_one_or_together(op):
    assert tuple(op.listed("size")) == (3, 2)


@pytest.mark.parametrize("name", families.RNNS)
def test_an_rnn_is_bound_by_its_overload(name):
    func, options = getattr(torch, name), ([], True, 2, 0.5, True, False)
    declared = [[each.name for each in schema.arguments[1:]] for schema in schemas_of(func)]
    assert declared == [list(PACKED_RNN)[1:], list(PADDED_RNN)[1:]]
    by_name = dict(zip(list(PADDED_RNN)[1:], (x, *options, False), strict=True))
    packed = call(func, x, y, x, *options)
    for op in (packed, call(func, x, x, *options, False), call(func, x, **by_name)):
        assert op["hx"] is x and op["num_layers"] == 2 and op.lengths() is (y if op is packed else None)
        assert op.is_random() and not op.replace(train=False).is_random()


def test_the_parameters_that_name_axes():
    assert dim_parameters(torch.transpose) == ("dim0", "dim1")
    assert dim_parameters(Tensor.unfold) == ("dimension",)
    assert dim_parameters(torch.relu) == ()


def test_every_function_that_torch_hands_over_has_a_signature():
    for functions in torch.overrides.get_overridable_functions().values():
        assert all("input" in signature_of(func) or name_of(func) in families.RNNS for func in functions)


def test_every_name_in_a_table_of_facts_is_one_of_torchs():
    tables = [value for key, value in vars(families).items() if key.isupper() and not isinstance(value, str)]
    tables += [effects._RANDOM, effects._UPDATE_STATISTICS, effects._SOMETIMES_RANDOM.keys() - {"over_rows"}]
    for name in {name for table in tables for name in table}:
        functions = resolve(name) + resolve(f"init.{name}_")
        assert functions or hasattr(torch.ops.aten, name), name
    for table in (families.LENGTHS, effects._SOMETIMES_RANDOM):
        for name, parameter in table.items():
            assert all(parameter in ("", *(signature_of(func) or PACKED_RNN)) for func in resolve(name)), name
