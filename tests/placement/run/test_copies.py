"""Where the user's code gets a copy on another device, the copy passes for the very tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast._explain import report

from helpers.placement import APART, WAYS, Net, check, twins
from helpers.twins import assert_same, assert_same_state, probe, sim

pytestmark = pytest.mark.usefixtures("float64")
WHOLE = {name: WAYS[name] for name in ("by hand", "recomputed", "measured")}


def each(options):
    return pytest.mark.parametrize("options", options.values(), ids=options)


class Adjoint(torch.autograd.Function):
    """Backward runs a closure again, and differentiates it by the tensors that it was told the closure uses."""

    @staticmethod
    def forward(ctx, closure, accumulates, x, *used):
        ctx.closure, ctx.accumulates = closure, accumulates
        ctx.save_for_backward(x, *used)
        return closure(x)

    @staticmethod
    def backward(ctx, grad):
        x, *used = ctx.saved_tensors
        with torch.enable_grad():
            y = ctx.closure(x := x.detach().requires_grad_())
        if not ctx.accumulates:
            return None, None, *torch.autograd.grad(y, (x, *used), grad)
        y.backward(grad, inputs=(x, *used))
        return None, None, x.grad, *(None for _ in used)


def with_a_context(m, x):
    context = m.a(x)
    return Adjoint.apply(lambda h: m.c(m.b(h) * context).tanh(), False, x, context, *m.b.parameters(), m.c.bias)


def accumulating(m, x):
    return Adjoint.apply(lambda h: m.c(m.b(h).tanh()), True, m.a(x), *m.b.parameters(), *m.c.parameters())


class Tally(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, y):
        ctx.total = total
        return y * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.total.add_(grad.sum(0))
        return None, grad * 2


class Fill(torch.autograd.Function):
    """Writes a row behind autograd's back and returns its argument, as Runge-Kutta solvers do."""

    @staticmethod
    def forward(ctx, scratch, row, index):
        ctx.index, scratch.data[index] = index, row
        return scratch

    @staticmethod
    def backward(ctx, grad):
        return grad, grad[ctx.index], None


def solver(m, x):
    first = stages = torch.zeros(3, *x.shape, device=x.device)
    for index in range(3):
        stages = Fill.apply(stages, m.c((stages[:index] * m.c.bias).sum(0) + x), index)
    return stages * m.c.bias, first + 1


def equilibrium(m, x):
    h = m.a(x)
    start = h.detach().requires_grad_()
    end = m.c(m.b(start)).tanh()
    h.register_hook(lambda grad: grad + torch.autograd.grad(end, start, grad, retain_graph=True)[0])
    return h


def hook_with_layers(m, x):
    h, gate = m.a(x), m.c(x).detach()
    h.register_hook(lambda grad: m.b(grad) * gate)
    return h


IN_BACKWARD = {
    "closure": with_a_context,
    "closure that accumulates": accumulating,
    "buffer written in backward": lambda m, x: Tally.apply(m.total, m.c(x)),
    "solver": solver,
    "equilibrium": equilibrium,
    "hook with layers": hook_with_layers,
}


@each(WHOLE)
@pytest.mark.parametrize("function", IN_BACKWARD.values(), ids=IN_BACKWARD)
def test_code_in_backward_finds_the_tensors_of_forward(function, options):
    check(Net(function, total=nn.Buffer(torch.ones(4))), torch.randn(5, 4), steps=2, **options)


def test_a_modules_backward_hooks_use_its_input_from_another_device():
    def outcome(model, net):
        inputs, samples = {}, []
        net.c.register_forward_hook(lambda layer, args, _: inputs.update({layer: args[0].detach()}))
        net.c.register_full_backward_pre_hook(lambda layer, out: (out[0] * net.a.bias,))
        net.c.register_full_backward_hook(
            lambda layer, _, out: samples.append(out[0][:, :, None] * inputs[layer][:, None])
        )
        net.c.register_full_backward_hook(lambda layer, into, out: (into[0] + out[0],))
        probe(model(x)).backward()
        return samples, [p.grad for p in net.parameters()]

    x, (model, twin) = torch.randn(5, 4), twins(Net(lambda m, x: m.c(m.a(x))))
    assert_same(outcome(model, model.module), outcome(twin, twin))


def by_grad(loss, w):
    return torch.autograd.grad(loss(), w)


def by_retain_grad(loss, w):
    w.retain_grad()
    for _ in range(2):
        loss().backward(retain_graph=True)
    return w.grad


def by_inputs(loss, w):
    loss().backward(inputs=[w])
    return w.grad


def by_hook(loss, w):
    seen = []
    w.register_hook(seen.append)
    loss().backward()
    return seen


def by_changing_hook(loss, w):
    w.register_hook(torch.tanh)
    loss().backward()


@each(WAYS)
@pytest.mark.parametrize("ask", [by_grad, by_retain_grad, by_inputs, by_hook, by_changing_hook])
@pytest.mark.parametrize("is_used", [False, True], ids=["apart", "one from the other"])
def test_a_result_has_its_whole_gradient(is_used, ask, options):
    def outcome(model):
        y, w = model(x)
        return ask(lambda: probe(y) + w.square().sum(), w), [p.grad for p in model.parameters()]

    x = torch.randn(5, 4)
    model, twin = twins(
        Net(lambda m, x: (m.c((w := m.b(m.a(x))) if is_used else (w := m.b(x), m.a(x))[1]), w)), **options
    )
    if is_used and ask is by_changing_hook and "microbatches" in options:
        with pytest.raises(RuntimeError, match="abreast cannot let this hook change the gradient"):
            outcome(model)
    else:
        assert_same(outcome(model), outcome(twin))


@pytest.mark.parametrize("ask", [by_grad, by_retain_grad, by_hook])
@pytest.mark.parametrize("asks_directly", [False, True])
def test_a_hook_from_forward_comes_before_what_the_caller_asks(asks_directly, ask):
    def forward(m, x):
        (w := m.b(m.a(x))).register_hook(lambda grad: grad.tanh() * m.a.bias)
        return m.c(w), w

    def outcome(model):
        y, w = model(x)
        answer = ask(lambda: w.square().sum() if asks_directly else probe(y), w)
        probe(model(x)[0]).backward()  # The hooked result is dropped at once.
        return answer, [p.grad for p in model.parameters()]

    x, (model, twin) = torch.randn(5, 4), twins(Net(forward))
    assert_same(outcome(model), outcome(twin))


def test_a_result_without_rows_has_its_gradient_from_every_microbatch():
    def outcome(model):
        y, scale = model(x)
        return torch.autograd.grad(probe(y) + scale.sum(), scale)

    x = torch.randn(5, 4)
    model, twin = twins(Net(lambda m, x: (m.c(x) * (scale := m.b.bias.exp()), scale)), microbatches=2)
    assert_same(outcome(model), outcome(twin))


def residual(m, x):
    x += m.a(x.tanh())
    x += m.c(x.tanh())
    return x


def through_data(m, x):
    x.type_as(m.c.weight).data.clamp_(-0.5, 0.5)
    return m.c(x + 1)


def without_gradient(m, x):
    with torch.no_grad():
        x[:, 0] = 1
    return m.c(x + 1)


def rebound(m, x):
    x.data = x.data * 2
    return m.c(x + 1)


WRITES = {
    "residual": residual,
    "through data": through_data,
    "without gradient": without_gradient,
    "rebound": rebound,
    "reshaped": lambda m, x: m.c(x.unsqueeze_(1) + 1),
    "reshaped and written": lambda m, x: m.c(x.unsqueeze_(1).mul_(2).transpose_(1, 2).mT + 1),
}


@each(WAYS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("function", WRITES.values(), ids=WRITES)
def test_what_is_done_to_an_argument_reaches_the_caller(function, mode, options):
    def outcome(model):
        leaf = start.clone().requires_grad_()
        with mode():
            x = leaf * 2
            alias, y = x.detach(), model(x)
        if y.requires_grad:
            probe([y, x.sin()]).backward()
        return x, alias, y, y is x, leaf.grad, [p.grad for p in model.parameters()]

    start, (model, twin) = torch.randn(5, 4), twins(Net(function), **options)
    assert_same(outcome(model), outcome(twin))


@each(WHOLE)
@pytest.mark.parametrize("is_view", [False, True])
def test_an_argument_that_was_written_has_the_gradient_of_its_new_value(is_view, options):
    def outcome(model):
        x = start * 1
        y = model(x[:, :4] if is_view else x)
        return torch.autograd.grad(probe(y) + x.sum(), (x, start))

    start = torch.randn(5, 6 if is_view else 4, requires_grad=True)
    model, twin = twins(Net(lambda m, x: m.c(x.mul_(3).sin())), **options)
    assert_same(outcome(model), outcome(twin))


@each(WHOLE)
def test_a_hook_on_an_argument_runs_after_the_callers(options):
    def outcome(model):
        (x := start * 1).register_hook(torch.tanh)
        return torch.autograd.grad(probe([model(x), x * 2]), start)

    start = torch.randn(5, 4, requires_grad=True)
    model, twin = twins(Net(lambda m, x: (x.register_hook(lambda grad: grad * m.b.bias), m.c(x))[1]), **options)
    assert_same(outcome(model), outcome(twin))


@each(WHOLE)
def test_a_write_to_an_argument_that_is_a_view_passes_its_hooks_by(options):
    def outcome(model):
        (x := (start * 1)[1:]).register_hook(torch.tanh)
        return torch.autograd.grad(probe(model(x)), start)

    start, (model, twin) = torch.randn(5, 4, requires_grad=True), twins(Net(residual), **options)
    assert_same(outcome(model), outcome(twin))


def test_a_parameter_that_is_returned_without_gradients_still_has_one():
    model = abreast.ModelParallel(Net(lambda m, x: m.c.bias), APART)
    with torch.inference_mode():
        bias = model(torch.ones(1))
    bias.sum().backward()
    assert model.c.bias.grad.eq(1).all()


@each(WAYS)
def test_an_argument_that_forward_makes_require_a_gradient_gets_one(options):
    def outcome(model):
        probe(model(x := start.clone())).backward()
        return x.grad

    start, (model, twin) = torch.randn(5, 4), twins(Net(lambda m, x: m.c(m.a(x) * x.requires_grad_())), **options)
    assert_same(outcome(model), outcome(twin))


@each(WHOLE)
def test_forward_reads_and_clears_the_gradient_of_its_argument(options):
    def attack(m, x):
        x.requires_grad = True
        m.c(m.a(x)).square().sum().backward()
        step = x.grad.sign()
        x.grad.mul_(2)
        return m.c(x + step), x.is_leaf

    def outcome(model):
        return model(x := start.clone()), x.grad

    start, (model, twin) = torch.randn(5, 4), twins(Net(attack), **options)
    assert_same(outcome(model), outcome(twin))


@pytest.mark.parametrize("statistics", ["whole", "microbatch"])
def test_arguments_that_share_memory_see_each_others_writes(statistics):
    def outcome(model):
        x = start.clone()
        return model(x, x[:, :1]), x

    options = {} if statistics == "whole" else {"microbatches": 2, "statistics": statistics}
    start, (model, twin) = torch.randn(5, 4), twins(Net(lambda m, x, y: m.c(x.add_(1) + y + y.mul_(2) + x)), **options)
    assert_same(outcome(model), outcome(twin))


def test_an_argument_that_the_model_also_holds_is_one_tensor():
    def forward(m, x):
        x.add_(1)
        before = m.b(m.kept) + m.b(m.total)
        m.kept.mul_(2)
        m.total.mul_(3)
        return before + m.b(x)

    model, twin = twins(Net(forward, total=nn.Buffer(torch.ones(4))), {"": 0, "b": 1, "total": 1})
    model.kept, twin.kept = torch.ones(4, device="sim:1"), torch.ones(4)
    with torch.no_grad():
        for name in ("kept", "total"):
            assert_same(*((each(getattr(each, name)), each.kept, each.total) for each in (model, twin)))


@pytest.mark.parametrize("statistics", ["batch", "microbatch"])
def test_microbatches_keep_the_rows_that_forward_saw(statistics):
    model, twin = twins(Net(lambda m, x: m.c(m.a(x))), microbatches=2, statistics=statistics)
    x = torch.randn(5, 4, device="sim:0")
    probe(twin(x.cpu())).backward()
    loss = probe(model(x))
    x.zero_()
    loss.backward()
    assert_same_state(model, twin)


CHANGES = {"in place": lambda w: w.data.clamp_(-0.1, 0.1), "rebound": lambda w: setattr(w, "data", w.data * 2)}


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "use", [F.linear, lambda h, w: h[:4] * w, lambda h, w: h @ w.T], ids=["layer", "product", "view"]
)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_tied_weight_that_changes_before_backward_does_so_on_every_device(change, use, trained):
    net = Net(lambda m, x: m.tied(m.b(m.a(m.c(x)))), tied=Net(lambda m, h: use(h, m.a.weight)))
    net.tied.a.weight = net.a.weight.requires_grad_(trained)
    x, (model, twin) = torch.randn(5, 4), twins(net, {"": 0, "b": 1, "tied": 1})
    for each in (model, twin):
        loss = probe(each(x))
        change(each.a.weight)
        loss.backward()
    assert_same_state(model, twin)


def test_a_recomputed_weight_that_changes_before_backward_is_refused():
    model = abreast.ModelParallel(Net(lambda m, x: m.b(m.a(x).tanh())), abreast.Plan(APART, recompute=[""]))
    loss = probe(model(torch.randn(5, 4)))
    model.a.weight.data.neg_()
    with pytest.raises(RuntimeError, match=r"abreast recomputes .* through \.data"):
        loss.backward()


ALIASES = {
    "view": lambda m, x: (y := m.c(x), y[1:].T),
    "detached": lambda m, x: (y := m.c(x), y.detach()),
    "overlapping parts": lambda m, x: ((y := m.c(x))[:3], y[2:]),
    "of the argument": lambda m, x: (x[1:], m.c(x + 1)),
}


@each(WHOLE)
@pytest.mark.parametrize("function", ALIASES.values(), ids=ALIASES)
def test_results_that_share_memory_still_do(function, options):
    def outcome(model):
        first, second = model(x := start * 1)
        first.mul_(2)
        return first, second, x, torch.autograd.grad(probe([first, second, x]), start)

    start, (model, twin) = torch.randn(5, 4, requires_grad=True), twins(Net(function), **options)
    assert_same(outcome(model), outcome(twin))


def test_a_view_that_the_model_uses_has_its_own_gradient():
    def outcome(model):
        results = model(x)
        return torch.autograd.grad(probe(results), results[:2])

    x, (model, twin) = torch.randn(5, 4), twins(Net(lambda m, x: (y := m.b(x), part := y[1:], m.c(part))))
    assert_same(outcome(model), outcome(twin))


@pytest.mark.parametrize("read", [lambda m: m(torch.ones(1)), lambda m: m.state_dict(), lambda m: list(m.buffers())])
def test_a_write_to_the_copy_of_a_returned_buffer_warns(read, monkeypatch):
    monkeypatch.setattr(report, "_warned", set())
    model = abreast.ModelParallel(Net(lambda m, x: m.total, total=nn.Buffer(torch.ones(4))), APART)
    model(torch.ones(1))
    model(torch.ones(1)).data.add_(1)
    with pytest.warns(RuntimeWarning, match="That copy was written to"):
        read(model)


@each(WHOLE)
def test_without_gradients_an_argument_still_requires_one_and_may_be_written(options):
    model, x = twins(Net(lambda m, x: (m.c(x.add_(1)), x.requires_grad)), **options)[0], torch.zeros(5, 4)
    with torch.no_grad():
        assert model(x.requires_grad_())[1]
    assert x.eq(1).all()


class Box:
    def __init__(self, content):
        self.content = content


@each(WAYS)
def test_a_result_in_any_class_comes_back_and_may_go_in_again(options):
    def forward(m, x, box=None):
        return Box([m.c(m.a(x) if box is None else box.content[0] * 2), torch.distributions.Normal(m.b(x), 1, False)])

    x, (model, twin) = torch.randn(5, 4), twins(Net(forward), **options)
    ours, theirs = model(x).content, twin(x).content
    assert_same((ours[0] + x, ours[1].log_prob(x)), (theirs[0] + x, theirs[1].log_prob(x)))
    model.microbatches = 1
    assert_same(model(x, model(x)).content[0] + x, twin(x, twin(x)).content[0] + x)


@each(WHOLE)
def test_a_batch_may_be_an_object(options):
    def forward(m, box):
        box.hidden = m.c(box.content)
        return box

    model, twin = twins(Net(forward), **options)
    ours = Box(torch.randn(5, 4))
    assert model(ours) is ours
    assert_same(ours.hidden + ours.content, twin(Box(ours.content)).hidden + ours.content)


def test_the_models_state_stays_where_it_is():
    class Cached(Net):
        _skip_keys_device_placement = "cache"

    def forward(m, x, given):
        m.own.content = given.content = m.c(x)
        return {"cache": Box(m.c(x)), "own": m.own, "given": given}

    model, given = abreast.ModelParallel(Cached(forward, own=Box(None)), APART), Box(None)
    result = model(torch.randn(5, 4), given)
    assert (result["own"], result["given"]) == (model.own, given)
    assert {str(box.content.device) for box in result.values()} == {"sim:2"}


@each(WAYS)
@pytest.mark.parametrize("how", ["func", "dual"])
def test_forward_mode(how, options):
    def outcome(model):
        if how == "func":
            return torch.func.jvp(model, (x,), (v,))
        with torch.autograd.forward_ad.dual_level():
            return tuple(torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, v))))

    (x, v), (model, twin) = torch.randn(2, 5, 4), twins(Net(lambda m, x: m.c(m.b(m.a(x).tanh()) * x)), **options)
    assert_same(outcome(model), outcome(twin))
    probe(model(x)).backward()
    probe(twin(x)).backward()
    assert_same_state(model, twin)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("options", [{}, {"microbatches": 2, "statistics": "microbatch"}, {"microbatches": 2}])
def test_sparse_state_arguments_and_gradients(layout, options):
    def forward(m, x, ids):
        return m.a(x @ torch.sparse.mm(m.graph, m.b.weight) + m.table(ids))

    def make():
        torch.manual_seed(0)
        graph = nn.Buffer(torch.eye(4).roll(1, 0).to_sparse(layout=layout))
        return Net(forward, graph=graph, table=nn.Embedding(9, 4, sparse=True))

    x, ids = torch.randn(7, 4).relu().to_sparse(layout=layout), torch.randint(9, (7,))
    model, twin = abreast.ModelParallel(make(), devices=["cpu", "cpu"], **options), make()
    results = [each(x, ids) for each in (model, twin)]
    for result in results:
        probe(result).backward()
    assert_same(*results)
    assert_same(*([each.b.weight.grad, each.table.weight.grad.to_dense()] for each in (model, twin)))


@pytest.mark.filterwarnings("ignore:.*(torch.ao.quantization is deprecated|reduce_range)")
@pytest.mark.parametrize(
    "plan", [None, {"": 0, "1": 1}, {"": 0, "1": 1, "1.activation_post_process": 0, "0.weight_fake_quant": 1}]
)
def test_observers_resize_and_update_their_buffers(plan):
    from torch.ao import quantization

    torch.set_default_dtype(torch.float32)  # Observers take no other.
    net = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    model, twin = twins(quantization.prepare_qat(net), plan, devices=sim(2))
    for x in torch.randn(2, 5, 4):
        for each in (model, twin):
            probe(each(x)).backward()
    assert_same_state(model, twin, 1e-6)
