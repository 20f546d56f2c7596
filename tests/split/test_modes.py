"""Autocast, inference, randomness, compiled code and threads under DataParallel."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast

import simdevices
from helpers.parallel import Layer, check
from helpers.twins import assert_same, assert_same_state, assert_spread, probe, sim

# torch.compile reads .grad of its inputs, and hides the warning in a way that "error" defeats.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


def saved_bytes(run):
    """Bytes of the distinct storages that `run` saves for backward."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_grad_scaler(dtype):
    twin = nn.Sequential(nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5))
    model, twin = abreast.DataParallel(copy.deepcopy(twin), sim(4), gather=False), twin.to("sim:0")
    x, y, results = torch.randn(9, 3, 10, device="sim:0"), torch.randint(5, (9,), device="sim:0"), []
    for each in (model, twin):
        optimizer, scaler = torch.optim.SGD(each.parameters(), 0.1), torch.amp.GradScaler("sim", init_scale=16)
        with torch.autocast("sim", dtype):
            logits = each(x)
            loss = F.cross_entropy(logits, y)
            results.append(abreast.gather((logits, loss, logits.sum(), logits.mean(0), logits.var(0))))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert_same(*results, 4 * torch.finfo(dtype).eps)
    assert_same_state(model, twin, 4 * torch.finfo(dtype).eps)
    assert_same(model.module[1].running_var, twin[1].running_var, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm_saves_no_more_than_the_stock_layer(dtype):
    layer, x = nn.BatchNorm2d(4).to("sim:0"), torch.randn(8, 4, 64, 64, device="sim:0", dtype=dtype, requires_grad=True)
    model = abreast.DataParallel(copy.deepcopy(layer), sim(4))
    vectors = 40 * 4 * 4  # The statistics: some dozens of float32 vectors in all, however large the input.
    assert saved_bytes(lambda: model(x)) <= saved_bytes(lambda: layer(x)) + vectors * 2


def test_a_weight_in_a_loop_is_cast_and_saved_once():
    class Loop(nn.Linear):
        def forward(self, x, steps):
            for _ in range(steps):
                x = super().forward(x)
            return x

    model, x = abreast.DataParallel(Loop(256, 256), sim(4)), torch.randn(4, 256, requires_grad=True)
    with torch.autocast("sim", torch.bfloat16):
        once, often = saved_bytes(lambda: model(x, 1)), saved_bytes(lambda: model(x, 10))
    assert often - once == 9 * x.numel() * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, float64):
    def scribble(x):
        x.diagonal().add_(1)
        x.cumsum_(0)
        return x.T.contiguous().mul_(2).T + x

    twin = nn.Sequential(Layer(scribble), nn.BatchNorm1d(2))
    model = abreast.DataParallel(copy.deepcopy(twin), sim(4))
    with mode(), simdevices.record() as trace:
        x = torch.randn(8, 6)
        assert_same(model(x), twin(x))
        assert not model(x).requires_grad
        twin(x)
    assert_same_state(model, twin)
    assert_spread(trace, sim(4))
    model(torch.randn(8, 6)).sum().backward()


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8)])
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_encoder_zeroes_padding_as_its_fast_path_does(norm, holes):
    twin = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm).eval()
    for parameter in twin.parameters():
        nn.init.normal_(parameter, std=0.3)
    x, padding = torch.randn(7, 5, 8), torch.arange(5) >= torch.tensor([5, 1, 3, 2, 4, 4, 2])[:, None]
    padding[0, 2] = holes
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3))
    with torch.no_grad():
        assert_same(model(x, src_key_padding_mask=padding), twin(x, src_key_padding_mask=padding), 1e-5)


DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "dropout1d": lambda x: F.dropout1d(x[..., None])[..., 0],
    "randn_like": torch.randn_like,
    "in place": lambda x: x.clone().uniform_(),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "multinomial": lambda x: torch.multinomial(x, 64, replacement=True),
    "rsample": lambda x: torch.distributions.Normal(x, x).rsample(),
    "gumbel": F.gumbel_softmax,
    "rows": lambda x: torch.stack([F.dropout(row) for row in x]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[..., None]] * 3, dropout_p=0.5)[..., 0],
    "per_device": abreast.per_device(lambda x: x * torch.rand(x.shape, device=x.device)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_differ_between_rows_and_repeat_under_a_seed(name):
    model, x = abreast.DataParallel(Layer(lambda x: DRAWS[name](x * 0 + 1), 64, False), sim(4)), torch.ones(8, 64)
    torch.manual_seed(1)
    first, second = model(x), model(x)
    torch.manual_seed(1)
    assert torch.equal(model(x), first)
    assert len({tuple(row) for row in torch.cat([first, second]).tolist()}) == 16


def test_dropout_keeps_its_distribution():
    y = abreast.DataParallel(nn.Dropout(0.25), sim(3))(torch.ones(7, 4000))
    assert_same(y.unique(), torch.tensor([0, 4 / 3]), 1e-6)
    assert ((y == 0).float().mean(1) - 0.25).abs().max() < 0.03


def test_a_call_that_draws_nothing_leaves_the_generators_alone():
    model = abreast.DataParallel(nn.Sequential(nn.Dropout(0), abreast.per_device(nn.Tanh())), sim(3))
    before = torch.get_rng_state(), torch.sim.get_rng_state(1)
    model(torch.ones(7, 2))
    assert_same((torch.get_rng_state(), torch.sim.get_rng_state(1)), before)


def block():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh())


def centred(x):
    return x - x.mean(0)


@pytest.mark.parametrize("script", [lambda: torch.jit.script(block()), lambda: torch.jit.script(centred)])
def test_scripted_code_is_gathered(script, float64):
    twin, module = (torch.manual_seed(0) and Layer(script()) for _ in range(2))
    model, x = abreast.DataParallel(module, sim(4)), torch.randn(8, 6)
    with abreast.explain() as report:
        for each in (model, twin):
            probe(each(x)).backward()
    assert_same_state(model, twin)
    assert len(report.fallbacks) == 1


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("marked", [False, True])
def test_compiled_code_is_spread_and_compiled_only_if_marked(marked, fullgraph, float64):
    rows = []

    def backend(graph, inputs):
        return lambda *args: rows.append(len(graph(*args)[0])) or graph(*args)

    torch.compiler.reset()
    twin, x = Layer(block()), torch.randn(8, 6)
    module = copy.deepcopy(twin)
    compiled = torch.compile(module.function, backend=backend, dynamic=False, fullgraph=fullgraph)
    module.function = abreast.per_device(compiled) if marked else compiled
    model = abreast.DataParallel(module, sim(4))
    with simdevices.record() as trace:
        for each in (model, twin):
            probe(each(x)).backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, twin)))
    assert_spread(trace, sim(4))
    assert rows == ([2, 2, 2, 2] if marked else [])


def test_compiling_the_wrapper_changes_nothing(float64):
    result, x = check(Layer(centred), torch.randn(8, 6)), torch.randn(7, 6)
    assert_same(torch.compile(result.model, backend="eager")(x), result.twin(x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        assert x.data_ptr() and x.device == scale.device
        ctx.save_for_backward(x, scale)
        return x**3 * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return 3 * x**2 * scale * grad, (x**3 * grad).sum(0)


abreast.per_device(Cube)


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("kind", ["module", "script", "function", "Function", "in place"])
def test_per_device(kind, shard, float64):
    def build():
        torch.manual_seed(0)
        if kind in ("module", "script"):
            return Layer(abreast.per_device(torch.jit.script(block()) if kind == "script" else block()))
        if kind == "Function":
            model = Layer(lambda x: Cube.apply(x, model.first.bias))
            return model
        marked = abreast.per_device(lambda x: {"y": x.tanh_() if kind == "in place" else x.tanh()})
        return Layer(lambda x: marked(x)["y"] + x)

    model, twin, x = abreast.DataParallel(build(), sim(4), shard=shard), build(), torch.randn(8, 6)
    with abreast.explain() as report, simdevices.record() as trace:
        for each in (model, twin):
            probe(each(x)).backward()
    assert_same_state(model, twin)
    assert_spread(trace, sim(4))
    assert not report.fallbacks


def test_a_marked_module_can_be_pickled_and_copied(float64):
    module = pickle.loads(pickle.dumps(abreast.per_device(block())))
    assert list(module.state_dict()) == ["0.weight", "0.bias"]
    check(module, torch.randn(8, 6))


def test_per_device_does_not_guess_about_a_plain_tensor_of_the_batch_size(float64):
    marked = abreast.per_device(torch.mul)
    check(Layer(lambda x: marked(x, torch.arange(8.0, device=x.device)[:, None])), torch.randn(8, 6), slow=["mul"])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda: nn.Sequential(nn.BatchNorm1d(6)), "BatchNorm '0' mixes the rows"),
        (lambda: lambda x: (x, x.sum().item()), "a number that differs between devices"),
        (lambda: torch.sum, "must keep a row for each row"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), "changed its _u"),
    ],
)
def test_a_broken_promise_raises(code, message):
    with pytest.raises(RuntimeError, match=message):
        abreast.DataParallel(Layer(abreast.per_device(code())), sim(2))(torch.randn(8, 6))


def test_two_threads_call_two_wrappers(float64):
    def work(devices):
        twin = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
        model = abreast.DataParallel(copy.deepcopy(twin), devices)
        for x in torch.randn(20, len(devices) + 3, 6):
            for each in (model, twin):
                probe(each(x)).backward()
        assert_same_state(model, twin)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [[0, 1, 2], [2, 3]]))


def test_a_wrapper_inside_a_wrapper(float64):
    twin, x = Layer(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))), torch.randn(7, 6)
    module = copy.deepcopy(twin)
    module.function = abreast.DataParallel(module.function, [2, 3])
    model = abreast.DataParallel(module, sim(3))
    for each in (model, twin):
        probe(each(x)).backward()
    assert_same_state(model, twin)
    with pytest.raises(TypeError, match=r"Wrap its \.module"):
        abreast.DataParallel(model)
