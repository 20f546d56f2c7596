"""An exported Ensemble gives the loop's answers at any batch size, in torch and in ONNX Runtime."""

import copy
import io
import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim, ShapesCollection
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import abreast
from abreast import Ensemble, each
from abreast._explain import report

from helpers.members import Model, loop, mlp
from helpers.twins import assert_same
from helpers.users import small_bert

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.filterwarnings("ignore:The given buffer is not writable"),  # From `torch.export.load` in torch 2.11.
]

N, EXAMPLE = 3, 6
BATCHES = (1, 2, N, 9)


@pytest.fixture(autouse=True)
def _warns_again():
    report._warned.clear()


def rows(*shape):
    return lambda batch: (torch.randn(batch, *shape),)


def ids(batch):
    return (torch.randint(11, (batch, 5)),)


def ids_and_padding(batch):
    return *ids(batch), torch.arange(5) >= torch.randint(1, 6, (batch, 1))


def norm(kind, channels):
    layer = kind(channels)
    for tensor in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 1.5)
    return layer


def cnn():
    first = nn.Conv2d(2, 4, 3, padding=1), norm(nn.BatchNorm2d, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    second = nn.Conv2d(4, 4, 3, padding="same", groups=4), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.AvgPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Dropout(), nn.Linear(32, 3))


def residual():
    def forward(self, x):
        h = self.stem(x)
        h += self.block(h)
        h = torch.cat([h, F.interpolate(F.avg_pool2d(h, 2), scale_factor=2)], 1)
        return self.head(F.adaptive_avg_pool2d(h, 1).view(x.size(0), -1))

    block = nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(4), nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))
    return Model(forward, stem=nn.Conv2d(2, 4, 1, 2, bias=False), block=block, head=nn.Linear(8, 2))


def encoder():
    def forward(self, ids, padding):
        h = self.encoder(self.table(ids) + self.places[: ids.shape[1]], src_key_padding_mask=padding)
        return {"first": h[:, 0], "pooled": self.norm(h.mean(1))}

    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    table = nn.Embedding(11, 8, padding_idx=0)
    return Model(forward, table=table, places=torch.randn(7, 8), encoder=layers, norm=nn.LayerNorm(8))


def attention():
    def forward(self, x):
        h, weights = self.attention(x, x, x)
        q, k, v = self.qkv(h).view(x.shape[0], 5, 3, 2, 2).permute(2, 0, 3, 1, 4)
        by_hand = (q @ k.mT).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v, is_causal=True) + by_hand, weights

    return Model(forward, attention=nn.MultiheadAttention(4, 2, batch_first=True), qkv=nn.Linear(4, 12))


def bert():
    return Model(lambda self, ids, mask: dict(self.bert(ids, mask)), bert=small_bert(num_hidden_layers=1))


def recurrent(kind, **options):
    return lambda: Model(lambda self, x: self.rnn(x), rnn=kind(4, 3, batch_first=True, **options))


def with_layer(forward):
    def make():
        model = Model(forward, f=nn.Linear(4, 4), norm=norm(nn.BatchNorm1d, 4), calls=0, last=None, log=[])
        model.register_buffer("total", torch.randn(4))
        return model

    return make


def fills_zeros(self, x):
    result = x.new_zeros(x.shape[0], 5)
    result[:, 1:] = self.norm(self.f(x))
    return result


MODELS = {
    "mlp": (lambda: mlp(4, 16, 2), rows(4)),
    "cnn": (cnn, rows(2, 8, 8)),
    "encoder": (encoder, ids_and_padding),
    "lstm": (recurrent(nn.LSTM), rows(2, 4)),
    "gru": (recurrent(nn.GRU), rows(2, 4)),
    "residual": (residual, rows(2, 8, 8)),
    "attention": (attention, rows(5, 4)),
    "deep lstm": (recurrent(nn.LSTM, num_layers=2, bidirectional=True), rows(3, 4)),
    "deep gru": (recurrent(nn.GRU, num_layers=2, bidirectional=True), rows(3, 4)),
    "cell": (lambda: nn.GRUCell(4, 3), rows(4)),
    "one feature": (lambda: mlp(1, 1, 1), rows(1)),
    "tokens": (lambda: nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 2), nn.Softmax(-1)), ids),
    "bag": (lambda: nn.EmbeddingBag(11, 4), ids),
    "sound": (lambda: nn.Sequential(nn.Conv1d(2, 4, 2, dilation=2), nn.ConvTranspose1d(4, 2, 2, groups=2)), rows(2, 5)),
    "volume": (lambda: nn.Sequential(nn.Conv3d(1, 2, 2), nn.InstanceNorm3d(2), nn.MaxPool3d(2)), rows(1, 3, 3, 3)),
    "no rule": (with_layer(lambda self, x: torch.hstack([self.f(x), x]).norm(dim=1)), rows(4)),
    "loss": (with_layer(lambda self, x: F.mse_loss(self.f(x), x)), rows(4)),
    "bert": (bert, lambda batch: (*ids(batch), torch.arange(5) < torch.randint(1, 5, (batch, 1)))),
    "batch size": (with_layer(lambda self, x: self.f(x).reshape(x.numel()) / x.shape[0]), rows(4)),
}


def members_of(make):
    return [make().eval() for _ in range(N)]


def dynamic(module, args):
    """Every axis of the example's size is the batch. It has no upper limit."""
    shapes, batch = ShapesCollection(), Dim("batch")
    for tensor in tree_leaves(args):
        shapes[tensor] = {axis: batch for axis, size in enumerate(tensor.shape) if size == EXAMPLE}
    return shapes.dynamic_shapes(module, args)


def exported(module, args):
    """The program, after a trip through a file."""
    torch.export.save(torch.export.export(module, args, dynamic_shapes=dynamic(module, args)), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def in_torch(module, args):
    return exported(module, args).module()


def in_onnx(module, args):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.onnx|onnxscript|copyreg")
        model = torch.onnx.export(module, args, dynamic_shapes=dynamic(module, args), verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*args):
        feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), tree_leaves(args), strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


onnx_in_the_sweep = pytest.mark.parametrize("export", [in_torch, pytest.param(in_onnx, marks=pytest.mark.sweep)])


def each_model(*, torch, onnx):
    """Each model in each runtime. All but those that are named are left to the sweep."""
    cases = [
        pytest.param(name, export, marks=() if name in quick else pytest.mark.sweep)
        for export, quick in [(in_torch, torch), (in_onnx, onnx)]
        for name in MODELS
    ]
    return pytest.mark.parametrize(("name", "export"), cases)


def assert_serves(export, module, twin, inputs):
    with torch.no_grad():
        served = export(module, inputs(EXAMPLE))
        for args in map(inputs, BATCHES):
            expected = tree_leaves(twin(*args))
            assert_same(tree_leaves(served(*args)), expected, 2e-5)
            assert_same(tree_leaves(module(*args)), expected, 2e-5)


def own(inputs):
    return lambda batch: tuple(each(torch.stack(column)) for column in zip(*map(inputs, [batch] * N), strict=True))


@each_model(torch=["cnn", "encoder", "lstm", "gru"], onnx=["cnn"])
def test_models_with_a_shared_input(name, export):
    make, inputs = MODELS[name]
    members = members_of(make)
    assert_serves(export, Ensemble(members), lambda *args: loop(members, *args), inputs)


@each_model(torch=["mlp"], onnx=[])
def test_models_with_an_input_for_each_member(name, export):
    make, inputs = MODELS[name]
    members = members_of(make)
    assert_serves(export, Ensemble(members), lambda *args: loop(members, *args), own(inputs))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["lstm", "cnn", "encoder"])
def test_with_gradients_on(name):
    make, inputs = MODELS[name]
    ensemble, args = Ensemble(members_of(make)).subset([2, 0]), inputs(2)
    models = in_torch(ensemble, inputs(EXAMPLE)), ensemble
    for model in models:
        sum(y.square().sum() for y in tree_leaves(model(*args))).backward()
    assert_same(*({key: x.grad for key, x in model.named_parameters()} for model in models), 1e-3)


@pytest.mark.sweep
def test_cross_entropy():
    """Not in ONNX, where torch 2.13 gives an unreduced one the wrong shape."""
    members = members_of(with_layer(lambda self, x: F.cross_entropy(self.f(x), x.argmax(1))))
    assert_serves(in_torch, Ensemble(members), lambda x: loop(members, x), rows(4))


@pytest.mark.sweep
@torch.no_grad()
def test_an_encoder_with_a_dynamic_length():
    members, shapes = members_of(encoder), {0: Dim("batch"), 1: Dim("length", max=6)}
    by_name = {"args": (shapes, shapes)}  # These members take *args.
    program = torch.export.export(Ensemble(members), ids_and_padding(4), dynamic_shapes=by_name)
    args = [each[:, :3] for each in ids_and_padding(5)]
    assert_same(program.module()(*args), loop(members, *args), 2e-5)


class Shifted(nn.Linear):
    def forward(self, x, shift):
        return super().forward(x) + shift


@pytest.mark.parametrize("by_name", [False, True])
def test_dynamic_shapes_are_given_as_for_one_member(by_name):
    members, rows = members_of(lambda: Shifted(4, 2)), {0: Dim("batch")}
    shapes = {"shift": rows, "x": rows} if by_name else (rows, rows)
    example = (torch.randn(EXAMPLE, 4),), {"shift": torch.randn(EXAMPLE, 2)}
    program = torch.export.export(Ensemble(members), *example, dynamic_shapes=shapes)
    assert program.graph_signature.user_inputs == ("x", "shift")
    x, shift = torch.randn(2, 4), torch.randn(2, 2)
    assert_same(program.module()(x, shift=shift), loop(members, x, shift=shift), 2e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_shapes": {"x": {0: "batch"}, "shift": None}},
        pytest.param({"input_names": ["x", "shift"], "dynamic_axes": {"x": {0: "batch"}}}, marks=pytest.mark.sweep),
    ],
)
def test_onnx_inputs_have_the_members_names(options):
    members, x, shift = members_of(lambda: Shifted(4, 2)), torch.randn(2, 4), torch.randn(2)
    model = torch.onnx.export(Ensemble(members), rows(4)(EXAMPLE), kwargs={"shift": shift}, verbose=False, **options)
    session = onnxruntime.InferenceSession(model.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    (answer,) = session.run(None, {"x": x.numpy(), "shift": shift.numpy()})
    assert_same(torch.from_numpy(answer), loop(members, x, shift=shift), 2e-5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_does_not_fix_the_batch_in_a_view():
    members = members_of(lambda: Model(lambda self, x: self.f(x).view(x.size(0), -1), f=nn.Conv1d(2, 2, 1)))
    traced, (x,) = torch.jit.trace(Ensemble(members), rows(2, 2)(2), check_trace=False), rows(2, 2)(4)
    assert_same(traced(x), loop(members, x), 2e-5)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_the_first_call_passes_its_own_check():
    members, (x,) = members_of(lambda: nn.Linear(4, 2)), rows(4)(2)
    for traced in (Ensemble(members), Ensemble(members).forward):
        assert_same(torch.jit.trace(traced, x)(x), loop(members, x), 2e-5)


def test_an_example_that_is_expanded_does_not_make_members_share():
    members, (xs,) = members_of(cnn), own(rows(2, 8, 8))(4)
    served = in_torch(Ensemble(members), (each(torch.randn(EXAMPLE, 2, 8, 8).expand(N, -1, -1, -1, -1)),))
    assert_same(served(xs), loop(members, xs), 2e-5)


@pytest.mark.parametrize("name", ["cnn", pytest.param("encoder", marks=pytest.mark.sweep)])
def test_the_graph_has_only_stock_operators_and_does_not_grow_with_the_members(name):
    make, inputs = MODELS[name]
    graphs = [exported(Ensemble([make().eval() for _ in range(count)]), inputs(EXAMPLE)).graph for count in (2, 7)]
    assert len(graphs[0].nodes) == len(graphs[1].nodes)
    operators = {node.target for node in graphs[0].nodes if node.op == "call_function"}
    assert {each.namespace for each in operators if hasattr(each, "namespace")} == {"aten"}


class Committee(nn.Module):
    """Calls an ensemble in every way. The subset gives its modules a second name."""

    def __init__(self, members):
        super().__init__()
        self.trunk, self.heads = nn.Linear(4, 4), Ensemble(members)
        self.best = self.heads.subset([2, 0])

    def forward(self, x):
        h = self.trunk(x)
        own = self.heads(each(torch.stack([h, x, h + x])))
        some = self.best(h), self.heads.subset([1])(x)
        return {
            "mean": self.heads(h).mean(0),
            "own": own,
            "some": some,
            "child": self.heads.f(x),
            "n": self.heads.total,
        }


@onnx_in_the_sweep
def test_as_a_layer(export):
    committee = Committee(members_of(with_layer(lambda self, x: self.norm(self.f(x))))).eval()
    assert_serves(export, committee, copy.deepcopy(committee), rows(4))


@onnx_in_the_sweep
@pytest.mark.parametrize("fuse", [True, False])
def test_a_subset(export, fuse):
    members = members_of(lambda: nn.Sequential(nn.Linear(4, 4), norm(nn.BatchNorm1d, 4)))
    assert_serves(export, Ensemble(members, fuse=fuse).subset([2, 0]), lambda x: loop(members[::-2], x), rows(4))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_subset_writes_to_nothing(fuse):
    ensemble = Ensemble(members_of(lambda: norm(nn.BatchNorm1d, 4)), fuse=fuse)
    program = exported(ensemble.subset([2, 0]), rows(4)(EXAMPLE))
    assert not any(node.target._schema.is_mutable for node in program.graph.nodes if hasattr(node.target, "_schema"))


@pytest.mark.sweep
def test_an_ensemble_in_each_member():
    def agent():
        return Model(lambda self, x: self.critics(x).amin(0), critics=Ensemble([mlp(4, 5, 1), mlp(4, 5, 1)]))

    members = members_of(agent)
    assert_serves(in_torch, Ensemble(members), lambda x: loop(members, x), rows(4))


# Weights that come with the call


class Generated(nn.Module):
    """Each sample has weights of its own, so N is the batch."""

    def __init__(self):
        super().__init__()
        self.target = nn.Sequential(nn.Conv2d(2, 4, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
        self.again = self.target[0]
        self.makers = nn.ModuleList(nn.Linear(3, size) for size in (32, 32))

    def forward(self, codes, images):
        names = {"0.weight": (4, 2, 2, 2), "4.weight": (2, 16)}
        weights = {name: make(codes).unflatten(1, names[name]) for name, make in zip(names, self.makers, strict=True)}
        return abreast.call_each(self.target, weights, each(images))


@onnx_in_the_sweep
def test_call_each_with_a_dynamic_n(export):
    model = Generated().eval()
    assert_serves(export, model, copy.deepcopy(model), lambda n: (torch.randn(n, 3), torch.randn(n, 2, 2, 5, 5)))


@pytest.mark.sweep
@pytest.mark.parametrize("export", [in_torch, in_onnx])
def test_call_each_with_a_dynamic_batch(export):
    model = Generated().eval()
    assert_serves(export, model, copy.deepcopy(model), lambda n: (torch.randn(N, 3), torch.randn(N, n, 2, 5, 5)))


def per_sample(x, weight, bias):
    down = abreast.functional.conv2d(x, weight, bias, (2, 1), (1, 2), (1, 2), 2)
    up = abreast.functional.conv_transpose2d(down, weight, bias[0], (3, 1), (3, 0), (2, 1), 2, (1, 2))
    return down, up, abreast.functional.linear(up, weight[:, 0, 0, :, :1].expand(-1, -1, up.shape[-1]))


@pytest.mark.parametrize("is_n_dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_functional_in_onnx(is_n_dynamic):
    def inputs(size):
        count, samples = (size, 2) if is_n_dynamic else (2, size)
        return torch.randn(count, samples, 4, 5, 4), torch.randn(count, 4, 2, 3, 2), torch.randn(count, 4)

    assert_serves(in_onnx, Model(lambda self, *args: per_sample(*args)).eval(), per_sample, inputs)


# Members that diverge


def writes_to_its_input(self, x):
    return x.add_(self.total) + self.f(x)


def reads_a_number(self, x):
    return self.f(x) * self.total.sum().item()


def masks(self, x):
    h = self.f(x)
    return h[h > 0].sum() + h


def uses_its_own_number(self, x):
    return x * float(self.calls)


def branches(self, x):
    return self.f(x) if self.total.sum() > 0 else x


@onnx_in_the_sweep
@pytest.mark.parametrize("forward", [fills_zeros, writes_to_its_input, reads_a_number, masks, uses_its_own_number])
def test_members_that_cannot_be_fused_are_exported_one_by_one(forward, export):
    members = members_of(with_layer(forward))
    for index, member in enumerate(members):
        member.calls = index
    with pytest.warns(abreast.SlowPathWarning, match="member by member"):
        assert_serves(export, Ensemble(members), lambda x: loop(members, x), rows(4))


@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")
def test_a_branch_on_values_raises_as_in_a_lone_member():
    members, args = members_of(with_layer(branches)), rows(4)(EXAMPLE)
    ensemble = Ensemble(members)
    for model in (members[0], ensemble):
        with pytest.raises(RuntimeError, match="data-dependent"):
            torch.export.export(model, args)
    assert_same(ensemble(*args), loop(members, *args), 2e-5)


def test_a_write_to_one_of_two_arguments_that_overlap_warns():
    def served(forward):
        ensemble = Ensemble(members_of(with_layer(forward)), fuse=False)
        return in_torch(Model(lambda self, x: self.inner(x, x[:, :2]), inner=ensemble), rows(4)(EXAMPLE))

    served(lambda self, x, part: self.f(x)[:, :2] + part)
    with pytest.warns(UserWarning, match="same memory as another argument"):
        served(lambda self, x, part: x.add_(1)[:, :2] + part)


def test_a_member_that_fixes_the_batch_size_raises():
    ensemble = Ensemble(members_of(with_layer(lambda self, x: self.f(x) / len(self.f(x)))))
    with pytest.raises(RuntimeError, match="specialized it to be a constant"):
        exported(ensemble, rows(4)(EXAMPLE))


# State


def remembers(self, x):
    h = self.f(x) if self.last is None else self.f(x) + self.last
    self.calls, self.last, self.new = self.calls + 1, h, h
    self.log.append(h)
    return h * self.calls


@pytest.mark.parametrize("fuse", [True, False])
def test_the_ensemble_is_left_as_it_was(fuse):
    members = members_of(with_layer(remembers))
    ensemble = Ensemble(members, fuse=fuse)
    twice = Model(lambda self, x: (self.inner(x), self.inner(x), self.inner.last * self.inner.calls), inner=ensemble)
    twice.again = ensemble  # With two names for a module, torch traces through proxies.
    twin, parameters = copy.deepcopy(twice), list(ensemble.parameters())
    with pytest.warns(UserWarning, match="keep it in a buffer"):
        served, (x,) = in_torch(twice, rows(4)(EXAMPLE)), rows(4)(2)
    assert (ensemble.calls, ensemble.last, ensemble.log, hasattr(ensemble, "new")) == (0, None, [], False)
    assert all(old is new for old, new in zip(parameters, ensemble.parameters(), strict=True))
    assert_same([served(x), twice(x)], [twin(x)] * 2, 2e-5)


def test_calls_before_and_after_an_export_share_nothing_with_it():
    members, (x,) = members_of(lambda: mlp(4, 5, 2)), rows(4)(EXAMPLE)
    ensemble = Ensemble(members)
    ensemble(x)
    for model in (ensemble, Model(lambda self, x: ensemble(x))):  # In the second, its weights are constants.
        assert_same(in_torch(model, (x,))(x), loop(members, x), 2e-5)
        ensemble.zero_grad()
        ensemble(x).sum().backward()
        assert {type(parameter.grad) for parameter in ensemble.parameters()} == {torch.Tensor}


def updates_buffers(self, x):
    self.total = self.total * 0.5 + self.norm(self.f(x)).amax(0).detach()
    return x + self.total


def updates_and_diverges(self, x):
    self.total += 1
    return fills_zeros(self, x + self.total)


@pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")
@pytest.mark.parametrize("chosen", [None, [2, 0]])
@pytest.mark.parametrize("forward", [updates_buffers, updates_and_diverges])
def test_the_program_updates_its_own_buffers(forward, chosen):
    ensemble = Ensemble(members_of(with_layer(forward))).train()
    ensemble = ensemble if chosen is None else ensemble.subset(chosen)
    before = copy.deepcopy(ensemble.state_dict())
    served = in_torch(ensemble, rows(4)(EXAMPLE))
    assert_same(ensemble.state_dict(), before)
    for args in map(rows(4), (2, 5)):
        assert_same(served(*args), ensemble(*args), 2e-5)
    assert_same(dict(served.state_dict()), dict(ensemble.state_dict()), 2e-5)


def test_a_buffer_that_changes_shape_raises():
    def grows(self, x):
        self.total = torch.cat([self.total, self.f(x)[0]])
        return x

    ensemble = Ensemble(members_of(with_layer(grows)))
    with pytest.raises(RuntimeError, match=r"Model.total another shape or dtype than \[4\]"):
        torch.export.export(ensemble, rows(4)(2))
    assert ensemble.total.shape == (N, 4)


def test_assigning_to_data_raises():
    def assigns(self, x):
        self.total.data = self.f(x)[0]
        return x

    for fuse in (True, False):
        with pytest.raises(RuntimeError, match=r"Write tensor.copy_"):
            torch.export.export(Ensemble(members_of(with_layer(assigns)), fuse=fuse), rows(4)(2))


def test_dropout_draws_afresh_for_each_member_and_call():
    served = in_torch(Ensemble([nn.Dropout() for _ in range(N)]), rows(50)(EXAMPLE))
    masks = torch.cat([served(torch.ones(2, 50)) for _ in range(2)])
    assert len(masks.unique(dim=0)) == 2 * N
