"""Every layer with a fused rule, against the loop. None may fall back."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, rnn
from torch.utils._python_dispatch import TorchDispatchMode

import abreast
from abreast import each
from abreast._explain import report as reports
from abreast._state.tree import leaves, map_tree

from helpers.fallbacks import slow_paths
from helpers.members import Model, assert_members_match, check, loop, mlp, path_of, stack, watched
from helpers.twins import assert_same, probe

pytestmark = pytest.mark.usefixtures("float64")
N = 3


def scrambled(make):
    """Members whose every parameter differs, also those that start as ones and zeros."""
    members = [make() for _ in range(N)]
    for member in members:
        for parameter in member.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return members


def after_conv(*layers):
    return lambda: nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), *(layer() for layer in layers))


LAYERS = {
    "mlp": (lambda: mlp(4, 8, 2), (5, 4)),
    "linear on a vector": (lambda: nn.Linear(4, 2, bias=False), (4,)),
    "conv1d": (lambda: nn.Conv1d(2, 4, 3, stride=2, padding=1, groups=2), (3, 2, 9)),
    "conv2d, same, unbatched": (lambda: nn.Conv2d(2, 3, 3, padding="same", dilation=2), (2, 6, 6)),
    "conv2d, reflected": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (3, 2, 5, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 2, 2), (2, 2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2), (3, 2, 4, 4)),
    "batch norm": (lambda: nn.BatchNorm1d(4), (5, 4)),
    "batch norm, cumulative": (lambda: nn.BatchNorm1d(4, momentum=None), (5, 4, 3)),
    "batch norm, evaluating": (lambda: nn.BatchNorm2d(2).eval(), (3, 2, 4, 4)),
    "instance norm": (lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True), (3, 2, 4, 4)),
    "layer norm": (lambda: nn.LayerNorm([3, 4]), (2, 3, 4)),
    "rms norm": (lambda: nn.RMSNorm(4), (2, 3, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    "local response norm": (after_conv(lambda: nn.LocalResponseNorm(2)), (3, 2, 4, 4)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), (3, 2, 5)),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), (5, 4)),
    "older spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 3)), (5, 4)),
    "prelu": (lambda: nn.PReLU(4), (5, 4, 2)),
    "cnn": (
        after_conv(lambda: nn.BatchNorm2d(4), lambda: nn.ReLU(True), lambda: nn.MaxPool2d(2), nn.Flatten),
        (3, 2, 4, 4),
    ),
    "pools": (after_conv(lambda: nn.AvgPool2d(2, 1), lambda: nn.AdaptiveMaxPool2d(2, True)), (3, 2, 5, 5)),
    "upsampling": (after_conv(lambda: nn.Upsample(None, 2, "bilinear"), lambda: nn.PixelShuffle(2)), (3, 2, 3, 3)),
    "norms after conv": (after_conv(lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm2d(4)), (3, 2, 4, 4)),
    "lstm": (lambda: nn.LSTM(4, 5), (6, 2, 4)),
    "lstm, deep": (lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True), (2, 6, 4)),
    "lstm, projected": (lambda: nn.LSTM(4, 5, 2, proj_size=3, bias=False), (6, 4)),
    "gru": (lambda: nn.GRU(4, 5, 2, bidirectional=True), (6, 2, 4)),
    "rnn": (lambda: nn.RNN(4, 5, nonlinearity="relu"), (6, 2, 4)),
    "lstm cell": (lambda: nn.LSTMCell(4, 5), (2, 4)),
    "gru cell": (lambda: nn.GRUCell(4, 5, bias=False), (2, 4)),
    "rnn cell": (lambda: nn.RNNCell(4, 5), (4,)),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (2, 5, 4)),
}


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "each"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_fused_and_right(name, shared):
    make, shape = LAYERS[name]
    x = torch.randn(shape if shared else (N, *shape), requires_grad=True)
    check(scrambled(make), x if shared else each(x))


@pytest.mark.parametrize("name", LAYERS)
def test_the_plain_loop_is_right(name):
    make, shape = LAYERS[name]
    check(scrambled(make), each(torch.randn(N, *shape, requires_grad=True)), fuse=False)


@pytest.mark.parametrize("name", LAYERS)
def test_one_members_nan_stays_its_own(name):
    make, shape = LAYERS[name]
    ensemble = abreast.Ensemble(scrambled(make)).float()
    for parameter in ensemble.parameters():
        parameter.data[1] = torch.nan
    xs = torch.randn(N, *shape, dtype=torch.float32)
    xs[1] = torch.nan
    result = ensemble(each(xs))
    result = result[0] if isinstance(result, tuple) else result
    result.square().sum().backward()
    for tensor in (result, *ensemble.buffers(), *(parameter.grad for parameter in ensemble.parameters())):
        assert tensor[[0, 2]].isfinite().all()


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_gives_the_loops_dtypes(name):
    make, shape = LAYERS[name]
    members, x = [member.float() for member in scrambled(make)], torch.randn(shape, dtype=torch.float32)
    ensemble = abreast.Ensemble(members)
    with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(False, allow_tf32=None):
        assert_same(ensemble(x), loop(members, x), 0.1)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"max_norm": 0.5}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("shared", [True, False], ids=["shared", "each"])
def test_embedding(options, shared):
    ids = torch.randint(5, (N, 4, 6))
    check(scrambled(lambda: nn.Embedding(5, 3, **options)), ids[0] if shared else each(ids))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}, {"max_norm": 0.5}])
def test_embedding_bag(mode, options):
    def members():
        return scrambled(lambda: nn.EmbeddingBag(5, 3, mode=mode, **options))

    offsets = torch.tensor([[0, 2, 7], [0, 0, 7], [0, 5, 7]])
    weights = torch.randn(7, requires_grad=True) if mode == "sum" else None
    check(members(), each(torch.randint(5, (N, 4, 2))))
    check(members(), each(torch.randint(5, (N, 7))), each(offsets), weights)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_embedding_warns_once_that_its_gradient_is_dense(layer):
    members, ids = scrambled(lambda: layer(5, 3, sparse=True)), torch.randint(5, (4, 2))
    ensemble = abreast.Ensemble(members)
    with torch.no_grad():
        ensemble(ids)
    reports._warned.clear()
    with pytest.warns(UserWarning, match="SparseAdam.*sparse=False") as caught:
        results = [ensemble(ids) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    (probe(results[0]) + probe(loop(members, ids))).backward()
    assert_members_match(ensemble, members)


def test_a_padding_row_has_no_gradient_under_vmap():
    members, ids = scrambled(lambda: nn.Embedding(5, 3, padding_idx=2)), torch.arange(10).view(2, 5) % 5
    ensemble = abreast.Ensemble(members)
    (probe(torch.vmap(ensemble, out_dims=1)(ids)) + probe(loop(members, ids))).backward()
    assert_members_match(ensemble, members)


@pytest.mark.parametrize("bad", [5, -1])
def test_an_id_out_of_range_does_not_read_a_neighbours_table(bad):
    with pytest.raises(IndexError):
        watched(abreast.Ensemble(scrambled(lambda: nn.Embedding(5, 3))), each(torch.tensor([[0], [bad], [0]])))


@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_with_masks_of_each_members_own(need_weights):
    x, padding, mask = torch.randn(2, 5, 4), torch.rand(N, 2, 5) < 0.3, torch.rand(N, 5, 5) < 0.3
    padding[..., 0] = mask[..., 0] = False
    members = scrambled(lambda: nn.MultiheadAttention(4, 2, batch_first=True))
    check(members, x, x, x, key_padding_mask=each(padding), attn_mask=each(mask), need_weights=need_weights)


class CudasLimits(TorchDispatchMode):
    """Refuses what CUDA's kernels do not take, and counts the calls of each."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        sizes = ()
        if "flash_attention" in func.__name__ or "reflection_pad1d" in func.__name__:
            sizes = args[0].shape[: 2 if args[0].ndim > 2 else 1]
        elif func is torch.ops.aten.native_group_norm.default:
            sizes = args[6:7]
        assert all(size <= 65535 for size in sizes), (func, sizes)
        self.calls += bool(sizes)
        return func(*args, **(kwargs or {}))


def attend(x, mask=None):
    return F.scaled_dot_product_attention(x, x * 2, x, mask)


HALF = 2**15
TOO_LARGE = {
    "attention": (attend, (HALF, 1, 2, 1), 4),
    "attention, a shared mask": (lambda x: attend(x, torch.ones(2, 2).tril() > 0), (HALF, 1, 2, 1), 4),
    "attention, own masks": (lambda x: attend(x, x.detach().expand(-1, 1, 2, 2).mT), (HALF, 1, 2, 1), 4),
    "attention, no heads": (attend, (2 * HALF, 2, 1), 0),
    "reflection": (lambda x: F.pad(x, (1, 1), "reflect"), (HALF, 1, 2), 4),
    "group norm": (lambda x: F.group_norm(x, HALF, x[0, :, 0], x[1, :, 1]), (2, HALF, 3), 1),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_members_are_not_folded_into_an_axis_beyond_cudas_limit(name):
    function, shape, kernels = TOO_LARGE[name]
    members, x = [Model(lambda self, x: function(x)) for _ in range(N)], torch.randn(N, *shape, requires_grad=True)
    with CudasLimits() as limits, slow_paths() as report:
        actual = abreast.Ensemble(members)(each(x))
        grad = torch.autograd.grad(probe(actual), x)
    expected = loop(members, each(x))
    assert_same((actual, grad), (expected, torch.autograd.grad(probe(expected), x)), 1e-7)
    assert not report.fallbacks and limits.calls == kernels


# Torch has no forward mode for the norms of weights.
@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"weight norm", "spectral norm", "older spectral norm"}))
def test_forward_mode_by_weights_and_inputs(name):
    make, shape = LAYERS[name]
    members = scrambled(make)
    ensemble = abreast.Ensemble(members)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        primals = dict(ensemble.named_parameters()), torch.randn(N, *shape)
        weights, xs = map_tree(lambda x: forward_ad.make_dual(x, torch.randn_like(x)), primals)
        with slow_paths() as report:
            actual = functional_call(ensemble, weights, (each(xs),))
        own = [{key: weight[index] for key, weight in weights.items()} for index in range(N)]
        expected = stack([functional_call(*row) for row in zip(members, own, xs, strict=True)])
        assert_same(*([tuple(forward_ad.unpack_dual(y)) for y in leaves(result)] for result in (actual, expected)))
    assert not report.fallbacks


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_zeroes_padded_positions_as_its_fast_path_does():
    def make():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()

    padding = torch.arange(5) >= torch.tensor([[5, 2], [3, 5], [5, 4]])[..., None]
    with torch.no_grad():
        check(scrambled(make), torch.randn(2, 5, 4), src_key_padding_mask=each(padding), path=None)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_packed_sequences(layer):
    def forward(self, x, lengths):
        self.rnn.flatten_parameters()
        output, state = self.rnn(rnn.pack_padded_sequence(self.first(x), lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, True)[0], state

    members = scrambled(lambda: Model(forward, first=nn.Linear(2, 4), rnn=layer(4, 3, 2, bidirectional=True)))
    check(members, torch.randn(3, 5, 2), [2, 5, 3])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, [1.0, 2.0, 0.5]])
def test_losses(reduction, weight):
    def forward(self, x, labels):
        y, options = self.linear(x), {"reduction": reduction, "weight": weight and torch.tensor(weight)}
        return (
            F.cross_entropy(y, labels, ignore_index=1, label_smoothing=0.1, **options),
            F.cross_entropy(y, x.softmax(1), **options),
            F.mse_loss(y, x, reduction=reduction),
        )

    labels = torch.tensor([[0, 1, 2, 2], [1, 1, 1, 1], [2, 0, 0, 1]])
    check(scrambled(lambda: Model(forward, linear=nn.Linear(3, 3))), torch.randn(4, 3), each(labels))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x),
        lambda x: F.dropout(x, inplace=True),
        lambda x: F.dropout2d(x),
        lambda x: F.alpha_dropout(x, training=True),
        lambda x: torch.randn(x.shape),
        lambda x: torch.rand(*x.shape),
        lambda x: torch.randn_like(x),
        lambda x: torch.empty_like(x).bernoulli_(0.5),
        lambda x: x.new_empty(x.shape).normal_(),
        lambda x: torch.randint(100, x.shape),
        lambda x: torch.randperm(64),
        lambda x: torch.multinomial(x.flatten(1), 2),
        lambda x: torch.distributions.Normal(x, 1).rsample(),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_each_member_has_its_own_draw_from_shared_operands(draw):
    ensemble, x = abreast.Ensemble([Model(lambda self, x: draw(x)) for _ in range(N)]), torch.ones(8, 8, 2, 2)
    torch.manual_seed(1)
    result, report, _ = watched(ensemble, x)
    assert path_of(report) != "call loop"
    assert not torch.equal(result[0], result[1]) and not torch.equal(result[1], result[2])
    torch.manual_seed(1)
    assert torch.equal(ensemble(x), result)
    assert (x == 1).all()


def test_dropout_keeps_its_distribution_and_is_off_in_evaluation():
    ensemble, x = abreast.Ensemble([nn.Dropout(0.25) for _ in range(N)]), torch.ones(4000)
    result, report, _ = watched(ensemble, x)
    assert path_of(report) == "rules"
    assert ((result == 0).double().mean(1) - 0.25).abs().max() < 0.03
    assert torch.corrcoef(result).triu(1).abs().max() < 0.06
    assert (ensemble.eval()(x) == 1).all()


@pytest.mark.parametrize("bias", [True, False])
def test_lstm_with_a_given_state_and_gradients_of_gradients(bias):
    def forward(self, x, h, c):
        output, state = self.lstm(x, (h, c))
        flat = torch.cat([y.view(-1) for y in (output, *state)])
        if not self.twice:
            return flat
        return torch.autograd.grad(flat.sin().sum(), [x, h, c, *self.parameters()], create_graph=True)

    for twice in (False, True):
        members = scrambled(lambda t=twice: Model(forward, lstm=nn.LSTM(4, 3, 2, bias, bidirectional=True), twice=t))
        check(members, *(each(torch.randn(N, *s, requires_grad=True)) for s in [(5, 2, 4), (4, 2, 3), (4, 2, 3)]))


@pytest.mark.parametrize("sizes", [(5, 4, 2), (70, 16, 64), (70, 40, 30)], ids=["tiny", "narrow", "other"])
def test_each_way_to_run_a_linear_layer(sizes):
    batch, features, out = sizes
    check(scrambled(lambda: nn.Linear(features, out)), each(torch.randn(N, batch * 2, features, requires_grad=True)))


ITEMS = st.sampled_from([1, slice(None), slice(1, 3), None, Ellipsis, "shared", "own", "own column"])


@given(st.lists(ITEMS, min_size=1, max_size=4).filter(lambda items: items.count(Ellipsis) < 2), st.booleans())
def test_indexing(items, shared):
    def forward(self, x, own):
        ids = {"shared": torch.tensor([2, -1]), "own": own, "own column": own.view(2, 1)}
        return x[tuple(ids[item] if isinstance(item, str) else item for item in items)]

    x = torch.randn(N, 3, 4, 5, 3, requires_grad=True)
    check(
        [Model(forward) for _ in range(N)],
        x[0].detach() if shared else each(x),
        each(torch.randint(3, (N, 2))),
        calls=1,
    )
