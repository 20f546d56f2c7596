"""Operands follow the weights, and the answer is one device's."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import abreast

import simdevices
from helpers.placement import APART, Net, check
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y, grad * x


class AddTo(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x)
        return x.add_(y)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, y):
        total.data.add_(y.sum(0))
        return y * 2

    @staticmethod
    def backward(ctx, grad):
        return None, grad * 2


def in_place_residual(m, x):
    h = m.a(x)
    h += m.b(h * 1)
    h += m.c(h * 1)
    return h


def write_after_copy(m, x):
    h = m.a(x)
    first = h + m.b(x)
    h[:, 0] = 5
    second = h + m.b(x)
    h.data[:, 1] = 7
    return first, second, h + m.b(x)


def write_through_view_as(m, x):
    h = m.a(x)
    h.view_as(m.b(x)).mul_(2)
    h.reshape_as(m.c(x))[0] = 1
    torch.broadcast_tensors(h, m.c(x))[0][1] = 2
    return h


def write_through_a_scalar_index(m, x):
    h = m.a(x)
    h[m.b(x).sum(1).argmax()].zero_()
    return h


def write_through_to(m, x):
    h, other = m.a(x), m.c(x)
    h.to(other.device).add_(1)
    h.to(other).mul_(2)
    h.type_as(other).add_(other)
    h.to(other.device, copy=True).zero_()
    return h


def fill_slices(m, x):
    out = torch.zeros(3, *x.shape, device=x.device)
    for i, layer in enumerate((m.a, m.b, m.c)):
        out[i] = layer(x)
    return out


def write_to_several(m, x):
    first, second = m.a(x).detach(), m.b(x).detach()
    torch._foreach_add_([first, second], [second * 1, first * 1])
    torch.add(first, m.c(x).detach(), out=second)
    return first + m.c(second)


def copy_first_without_gradient(m, x):
    h = m.a(x)
    with torch.no_grad():
        scale = m.b(h).mean()
    return m.b(h) * scale


def dirty_function(m, x):
    h = m.a(x)
    AddTo.apply(h, m.c(x))
    return h


def hidden_write(m, x):
    before = m.c(x) + m.total
    return before + Count.apply(m.total, m.c(x)) + m.total


def moving_average(m, x):
    h = m.c(m.a(x) + m.total)
    m.total.data = 0.9 * m.total + 0.1 * h.detach().mean(0)
    return h + m.total


def reassigned_buffer(m, x):
    m.total = m.total + m.c(x).detach().mean(0)
    return m.a(x) * m.total


def reentrant_result_used_inside(m, x):
    def region(h):
        h = m.a(h)
        return h, m.b(h)

    h, y = checkpoint(region, m.a(x), use_reentrant=True)
    return y + m.b(h)


def penalty(m, x):
    h = m.a(x)
    (grad,) = torch.autograd.grad(m.c(m.b(h).tanh()).sum(), h, create_graph=True)
    return grad.square()


def changes_its_input(m, x):
    x[0] = 3
    return m.b(m.a(x.relu_()))


PATTERNS = {
    "residual": lambda m, x: x + m.c(m.b(m.a(x)) + m.a(x)),
    "long skip": lambda m, x: torch.cat([(h := m.a(x)), m.c(m.b(h))], 1),
    "weight read without its module": lambda m, x: F.linear(m.c(m.a(x)), m.a.weight) @ m.b.weight.T,
    "layers called many times": lambda m, x: m.a(m.c(m.b(m.a(m.c(m.b(m.a(x))))))),
    "backwards order": lambda m, x: m.a(m.b(m.c(x))),
    "branch on data": lambda m, x: m.b(x) if m.a(x).sum() > m.c(x).sum() else m.c(x),
    "index from another device": lambda m, x: m.a(x)[m.c(x).argmax(0)] + m.c(x)[m.b(x)[:, 0].argsort()].sum(),
    "keywords": lambda m, x: torch.addcmul(input=m.a(x), tensor1=m.b(x), tensor2=m.c(x)),
    "penalty on all weights": lambda m, x: sum(p.square().sum() for p in m.parameters()),
    "device of the first parameter": lambda m, x: m.c(x).to(next(m.parameters()).device) + m.b(x),
    "function": lambda m, x: Product.apply(m.a(x), m.c(x)) + Product.apply(m.c(x), m.b.bias.expand(5, 4)),
    "checkpoint": lambda m, x: checkpoint(lambda h: m.c(m.b(h).tanh() + h).tanh(), m.a(x), use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(lambda h: m.c(m.b(h) * h), m.a(x), use_reentrant=True),
    "nested results": lambda m, x: {"a": [m.a(x), (m.b(x), 3)], "c": m.c(x)},
    **{
        function.__name__: function
        for function in (
            in_place_residual,
            write_after_copy,
            write_through_view_as,
            write_through_a_scalar_index,
            write_through_to,
            fill_slices,
            write_to_several,
            copy_first_without_gradient,
            dirty_function,
            hidden_write,
            moving_average,
            reassigned_buffer,
            reentrant_result_used_inside,
            penalty,
            changes_its_input,
        )
    },
}
PLANS = {
    "by hand": {"plan": APART},
    "cpu between": {"plan": {"": 0, "b": "cpu", "c": 1}},
    "recomputed": {"plan": abreast.Plan(APART, recompute=[""])},
    "measured": {"plan": None, "devices": sim(3)},
}


@pytest.mark.parametrize("options", PLANS.values(), ids=PLANS)
@pytest.mark.parametrize("function", PATTERNS.values(), ids=PATTERNS)
def test_matches_one_device(function, options):
    check(Net(function, total=nn.Buffer(torch.ones(4))), torch.randn(5, 4), steps=2, **options)


def test_each_layer_works_on_its_own_device():
    trace = check(Net(lambda m, x: m.c(m.b(m.a(x)))), torch.randn(5, 4))
    assert [trace.flops[device] for device in sim(3)] == [2 * 160, 3 * 160, 3 * 160]


@pytest.mark.parametrize("table", [nn.Buffer, nn.Parameter, lambda x: x.to("sim:0")])
def test_a_table_that_every_layer_reads_crosses_each_link_once(table):
    def forward(m, x):
        for layer in (m.a, m.b, m.b, m.c, m.c):
            x = layer(x) + m.table.to(x.device)
        return x

    model = abreast.ModelParallel(Net(forward, table=table(torch.randn(4))), APART)
    x = torch.randn(5, 4, device="sim:0")
    with simdevices.record() as trace:
        model(x)
    between = {link: count for link, count in trace.copies.items() if "cpu" not in link}
    assert between == {("sim:0", "sim:1"): 2, ("sim:1", "sim:2"): 1, ("sim:0", "sim:2"): 1, ("sim:2", "sim:0"): 1}


@pytest.mark.parametrize("device", ["cpu", "sim:0", "sim:2", "sim:7"])
def test_results_return_to_the_first_argument_so_that_the_loss_line_works(device):
    net = Net(lambda m, scale, x, shift: scale * m.c(m.b(m.a(x))) + shift)
    twin, model = copy.deepcopy(net), abreast.ModelParallel(net, APART)
    x, shift, labels = torch.randn(5, 4), torch.randn(4), torch.randint(4, (5,))
    ours = x.to(device).requires_grad_()
    F.cross_entropy(model(2, ours, shift.to("sim:5")), labels.to(device)).backward()
    theirs = x.detach().clone().requires_grad_()
    F.cross_entropy(twin(2, theirs, shift), labels).backward()
    assert_same(ours.grad, theirs.grad)
    assert_same_state(model, twin)


@pytest.mark.parametrize("plan", [APART, None])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.b(m.a(x)) + m.stray,
        lambda m, x: m.b(m.a(x)) + m.stray.to("sim:7"),
        lambda m, x: m.b(torch.ones(5, 4)),
    ],
)
def test_a_tensor_outside_the_plan_is_still_a_mismatch(function, plan):
    model = abreast.ModelParallel(Net(function, stray=torch.ones(4)), plan, devices=sim(3))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        model(torch.randn(5, 4))


def test_a_tied_head_is_one_parameter_and_works_where_the_plan_says():
    net = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    net[2].weight = net[0].weight
    trace = check(net, torch.randint(9, (5,)), plan={"0": 0, "1": 1, "2": 2})
    assert net[2].weight is net[0].weight
    assert net[0].weight.device == torch.device("sim:0")
    assert (trace.flops["sim:0"], trace.flops["sim:2"]) == (0, 3 * 2 * 5 * 4 * 9)


def test_a_named_module_without_weights_runs_where_the_plan_says():
    class Gram(nn.Module):
        def forward(self, x):
            x.flatten().mul_(2)
            return x @ x.T

    trace = check(Net(lambda m, x: (m.gram(h := m.a(x)), h), gram=Gram()), torch.randn(5, 4), plan={"": 0, "gram": 3})
    assert trace.flops["sim:3"] > 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_is_followed_by_its_input_and_state(kind):
    check(Net(lambda m, x: m.rnn(m.a(x), m.rnn(x)[1]), rnn=kind(4, 4)), torch.randn(6, 5, 4), plan={"": 0, "rnn": 1})


@pytest.mark.parametrize("plan", [{"": 0, "rnn": 1, "c": 2}, {"": "cpu", "rnn": 1}, None])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_rnn(kind, plan):
    def forward(m, x, lengths):
        packed = pack_padded_sequence(m.a(x), lengths, batch_first=True, enforce_sorted=False)
        return m.c(pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0]) * int(lengths.numpy().max())

    net = Net(forward, rnn=kind(4, 4, 2, batch_first=True))
    check(net, torch.randn(6, 5, 4), torch.tensor([2, 5, 1, 4, 3, 5]), plan=plan)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # From compiling the twin.
@pytest.mark.parametrize("plan", [{"": 0, "inner": 1}, None])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))),
        lambda: torch.compile(nn.Linear(4, 4), backend="eager"),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.BatchNorm1d(4, momentum=None),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
        lambda: abreast.Ensemble([nn.Linear(4, 4), nn.Linear(4, 4)]),
    ],
    ids=["scripted", "compiled", "weight norm", "spectral norm", "batch norm", "transformer", "ensemble"],
)
def test_special_children(make, plan):
    net = Net(lambda m, x: m.c(m.inner(m.a(x))), inner=make())
    twin = Net(net.function, inner=make())
    twin.load_state_dict(net.state_dict())
    model, x = abreast.ModelParallel(net, plan), torch.randn(5, 4)
    for each in (model, twin):
        probe(each(x)).backward()
    assert_same_state(model, twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_across_devices_repeats_its_dropout(reentrant):
    def region(m, h):
        return F.dropout(m.c(F.dropout(m.b(F.dropout(h)))))

    def gradients(forward):
        torch.manual_seed(1)
        model = abreast.ModelParallel(Net(forward), APART)
        probe(model(torch.randn(5, 4))).backward()
        return [p.grad for p in model.parameters()]

    plain = gradients(lambda m, x: region(m, m.a(x)))
    assert_same(gradients(lambda m, x: checkpoint(region, m, m.a(x), use_reentrant=reentrant)), plain)


def test_devices_draw_different_masks_that_repeat_under_a_seed():
    model = abreast.ModelParallel(Net(lambda m, x: [F.dropout(f(x)) == 0 for f in (m.a, m.b, m.c)]), APART)
    x = torch.randn(64, 4)
    runs = [(torch.manual_seed(3), model(x))[1] for _ in range(2)]
    assert_same(runs[0], runs[1])
    assert len({tuple(mask.flatten().tolist()) for mask in runs[0]}) == 3


@pytest.mark.parametrize("plan", [APART, None])
def test_hooks_fire_once_with_one_devices_values(plan):
    def logged(net):
        log = []
        net.b.register_forward_hook(lambda _, args, y: log.append(y.detach().cpu()))
        net.both.register_full_backward_hook(lambda _, into, out: log.extend(g.cpu() for g in (*into, *out)))
        net.c.weight.register_hook(lambda grad: log.append(grad.cpu()))
        return log

    net = Net(lambda m, x: m.both(m.c(m.b(x)), m.a(x)), both=nn.Bilinear(4, 4, 4))
    twin, x = copy.deepcopy(net), torch.randn(5, 4)
    ours, theirs = logged(net), logged(twin)
    probe(abreast.ModelParallel(net, plan)(x)).backward()
    probe(twin(x)).backward()
    assert_same(ours, theirs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["write_after_copy", "changes_its_input", "hidden_write", "write_through_to"])
def test_writes_are_seen_without_autograd(name, mode):
    net = Net(PATTERNS[name], total=nn.Buffer(torch.ones(4)))
    twin, model, x = copy.deepcopy(net), abreast.ModelParallel(net, APART), torch.randn(5, 4)
    with mode():
        ours, theirs = x.clone(), x.clone()
        assert_same((model(ours), ours), (twin(theirs), theirs))


def test_autocast_matches_one_device():
    net = Net(lambda m, x: checkpoint(lambda h: m.c(m.b(h)).softmax(1), m.a(x), use_reentrant=False)).float()
    twin, model, x = copy.deepcopy(net).to("sim:0"), abreast.ModelParallel(net, APART), torch.randn(5, 4).float()
    for each in (model, twin):
        with torch.autocast("sim", torch.bfloat16):
            y = each(x.to("sim:0"))
        probe(y).backward()
    assert_same_state(model, twin, 0)


def test_an_encoder_in_eval_mode_still_zeroes_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        y = abreast.ModelParallel(encoder, {"layers.0": 0, "layers.1": 1})(x, src_key_padding_mask=padding)
    assert y[0, 2].eq(0).all()
    assert y[1].ne(0).all()


def test_overlapping_arguments_that_are_written_are_refused():
    model, x = abreast.ModelParallel(Net(lambda m, x, y: m.a(x.add_(1)) + y), APART), torch.zeros(5, 4)
    with pytest.raises(RuntimeError, match="Two arguments share memory on cpu"):
        model(x, x[0])
    x = x.to("sim:0")
    assert_same(model(x, x[0]), model.a(x) + 1)


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"plan": abreast.Plan(APART, recompute=[""])}])
def test_a_step_leaves_nothing_behind_even_without_the_garbage_collector(options):
    model = abreast.ModelParallel(Net(PATTERNS["residual"]), **{"plan": APART, **options})
    x = torch.randn(5, 4, device="sim:0")
    gc.collect()
    before = [simdevices.memory_allocated(device) for device in sim(3)]
    gc.disable()
    try:
        result = model(x)
        result.sum().backward()
        result = weakref.ref(result)
        model(x)
        model.zero_grad()
        assert result() is None
        assert [simdevices.memory_allocated(device) for device in sim(3)] == before
    finally:
        gc.enable()
    assert not any("_compiled_call_impl" in vars(module) for module in model.module.modules())
