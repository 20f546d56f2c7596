"""Operands follow the weights, and the answer is one device's."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

import abreast

import simdevices
from helpers.placement import APART, Net, check
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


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
    model(x)  # Tests the links.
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


class Rerun(torch.autograd.Function):
    """A home-made checkpoint, which saves generators as those of reversible networks do."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.states = function, x.detach(), (torch.get_rng_state(), *get_device_states(x))
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.random.fork_rng(ctx.states[1], device_type="sim"), torch.enable_grad():
            torch.set_rng_state(ctx.states[0])
            set_device_states(*ctx.states[1:], device_type="sim")
            ctx.function(ctx.x.requires_grad_()).backward(grad)
        return None, ctx.x.grad


@pytest.mark.parametrize("plan", [APART, {"": 1, "a": 1, "b": 0, "c": 0}, {"": 0, "a": 1, "b": 1, "c": 1}])
def test_a_function_that_runs_layers_again_in_backward_repeats_its_dropout(plan):
    def gradients(apply):
        torch.manual_seed(1)
        model = abreast.ModelParallel(
            Net(lambda m, x: apply(lambda h: F.dropout(m.c(F.dropout(m.b(h)))), m.a(x))), plan
        )
        probe(model(torch.randn(5, 4))).backward()
        return [p.grad for p in model.parameters()]

    assert_same(gradients(Rerun.apply), gradients(lambda function, h: function(h)))


def test_seeding_twice_draws_the_same_on_any_two_devices():
    def forward(m, x):
        return [(torch.manual_seed(1), torch.randn_like(layer(x)))[1] for layer in (m.a, m.c)]

    assert_same(*abreast.ModelParallel(Net(forward), APART)(torch.randn(5, 4)))


def test_a_draw_on_a_device_given_by_index_is_seeded_like_any_other():
    def forward(m, x):
        return [(torch.manual_seed(1), torch.randn(4, device=device))[1] for device in (0, "sim:0", 2)]

    first, *others = abreast.ModelParallel(Net(forward), APART)(torch.randn(5, 4))
    assert_same(others, [first, first])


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


def test_autocast_matches_one_device():
    net = Net(lambda m, x: checkpoint(lambda h: m.c(m.b(h)).softmax(1), m.a(x), use_reentrant=False)).float()
    twin, model, x = copy.deepcopy(net).to("sim:0"), abreast.ModelParallel(net, APART), torch.randn(5, 4).float()
    for each in (model, twin):
        with torch.autocast("sim", torch.bfloat16):
            y = each(x.to("sim:0"))
        probe(y).backward()
    assert_same_state(model, twin, 0)


@pytest.mark.parametrize("recompute", [[], [""]])
def test_the_cpu_follows_the_accelerators_autocast(recompute):
    net, x = Net(lambda m, x: m.c(m.b(m.a(x)))).float(), torch.randn(5, 4).float().to("sim:0")
    twin = copy.deepcopy(net).to("sim:0")
    model = abreast.ModelParallel(net, abreast.Plan({"": 0, "b": "cpu"}, recompute=recompute))
    for each in (model, twin):
        with torch.autocast("sim", torch.bfloat16):
            y = each(x)
        probe(y).backward()
    assert_same_state(model, twin, 0)


def test_sharing_memory_across_devices_is_refused():
    model = abreast.ModelParallel(Net(lambda m, x: setattr(m.a.weight, "data", m.c.weight.data)), APART)
    with pytest.raises(RuntimeError, match=r"share the memory of 'c.weight', on sim:2.*Use copy_"):
        model(torch.randn(5, 4))


def test_a_numpy_buffer_that_is_used_again_was_copied():
    def forward(m, x):
        staging, rows = np.zeros(4), []
        for value in (1, 2):
            staging[:] = value
            rows.append(torch.from_numpy(staging).to(m.a.weight.device))
        return torch.stack(rows)

    assert abreast.ModelParallel(Net(forward), {"": 0, "b": "cpu"})(torch.ones(1))[:, 0].tolist() == [1, 2]


def test_an_encoder_in_eval_mode_still_zeroes_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        y = abreast.ModelParallel(encoder, {"layers.0": 0, "layers.1": 1})(x, src_key_padding_mask=padding)
    assert y[0, 2].eq(0).all()
    assert y[1].ne(0).all()


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}, {"plan": abreast.Plan(APART, recompute=[""])}])
def test_a_step_leaves_nothing_behind_even_without_the_garbage_collector(options):
    model = abreast.ModelParallel(Net(lambda m, x: x + m.c(m.b(m.a(x)) + m.a(x))), **{"plan": APART, **options})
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
