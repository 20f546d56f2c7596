"""Losses, buffers and other state under DataParallel. Several steps show what one would hide."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import abreast

import simdevices
from helpers.parallel import Layer, check
from helpers.twins import assert_same, assert_same_state, assert_spread, probe, sim

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_ignored_rows_and_class_weights(loss, reduction, weighted):
    target, weight = torch.tensor([-100, -100, 1, -100, 5, 0, 2, 2]), torch.rand(6) if weighted else None
    model = Layer(lambda x, y, w: loss(x, y, w, reduction=reduction), then=False)
    check(model, torch.randn(8, 6), target, weight)


def test_all_rows_ignored():
    check(Layer(F.cross_entropy, then=False), torch.randn(8, 6), torch.full((8,), -100))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.temperature = nn.Linear(5, 4), nn.Linear(3, 4), nn.Parameter(torch.tensor(0.5))

    def forward(self, image, text):
        return F.normalize(self.image(image)), F.normalize(self.text(text))

    def loss(self, image, text):
        return contrast(*self(image, text), self.temperature)


def contrast(image, text, temperature):
    logits = image @ text.T / temperature
    labels = torch.arange(len(logits), device=logits.device)
    return F.cross_entropy(logits, labels) + F.cross_entropy(text @ image.T / temperature, labels)


def test_contrastive_loss_sees_the_whole_batch():
    check(Contrastive(), torch.randn(8, 5), torch.randn(8, 3), method="loss", slow=["matmul"])


@pytest.mark.parametrize("options", [{}, {"gather": False}, {"shard": True}], ids=str)
def test_temperature_used_outside_forward(options):
    twin, batch = Contrastive(), (torch.randn(7, 5), torch.randn(7, 3))
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3), **options)
    for each in (model, twin):
        contrast(*each(*batch), each.temperature).backward()
    assert_same_state(model, twin)


class Codebook(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.encoder = how, nn.Linear(6, 6)
        self.register_buffer("codes", torch.randn(5, 6))

    def forward(self, x):
        x = self.encoder(x)
        before = x @ self.codes.T
        chosen = F.one_hot(before.argmax(1), 5).type_as(x)
        update = 0.9 * self.codes + 0.1 * chosen.T @ x.detach()
        if self.how == "data":
            self.codes.data = update
        elif self.how == "data in place":
            self.codes.data.copy_(update)
        elif self.how == "reassigned":
            self.codes = update
        else:
            before = before.detach()
            self.codes.copy_(update)
        return before, x @ self.codes.T, F.embedding(before.argmax(1), self.codes)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(6, 6), 0
        self.register_buffer("previous", torch.zeros(8, 6))

    def forward(self, x):
        self.calls += 1
        self.hidden = self.linear(x + self.previous)
        self.previous = self.hidden.detach()
        return self.hidden * self.calls


class Odd(nn.Module):
    """ParameterList, a stored bound method, tied, frozen and unused weights, and `next(self.parameters())`."""

    def __init__(self):
        super().__init__()
        self.scales = nn.ParameterList([torch.randn(6), torch.randn(6)])
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.stored = self.helper

    def helper(self, x):
        return self.tied(self.frozen(x)) * (self.scales[0] + self.scales[1])

    def forward(self, x):
        return self.stored(self.first(x.to(next(self.parameters()).device)))


class SelfTraining(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
        self.optimizer = torch.optim.Adam(self.parameters(), 0.01, eps=0.1, fused=True)

    def forward(self, x):
        for _ in range(2):
            self.optimizer.zero_grad()
            (self.net(x) - x).square().mean().backward()
            self.optimizer.step()
        return self.net(x)


class Teacher(nn.Module):
    """Uses a weight under no_grad first, and with gradients afterwards."""

    def __init__(self):
        super().__init__()
        self.net, self.embedding = nn.Linear(6, 6), nn.Embedding(4, 6, max_norm=1.0)

    def forward(self, x):
        weight = self.net.weight * 2
        with torch.no_grad():
            target = self.net(x @ weight)
        return self.net(target @ weight) + self.embedding(x[:, :4].argmax(1))


MODELS = {
    **{f"codebook, {how}": lambda how=how: Codebook(how) for how in ("data", "data in place", "reassigned", "copy")},
    "batch norm": lambda: Layer(nn.BatchNorm1d(6)),
    "cumulative batch norm": lambda: Layer(nn.BatchNorm1d(6, momentum=None, affine=False)),
    "batch norm without buffers": lambda: Layer(nn.BatchNorm1d(6, track_running_stats=False)).eval(),
    "evaluated batch norm": lambda: Layer(nn.BatchNorm1d(6)).eval(),
    "sync batch norm": lambda: Layer(nn.SyncBatchNorm(6)),
    "spectral norm": lambda: Layer(parametrizations.spectral_norm(nn.Linear(6, 6))),
    "old spectral norm": lambda: Layer(nn.utils.spectral_norm(nn.Linear(6, 6))),
    "weight norm": lambda: Layer(parametrizations.weight_norm(nn.Linear(6, 6))),
    "attributes": Remembering,
    "odd parameters": Odd,
    "steps itself": SelfTraining,
    "no_grad first": Teacher,
}


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_matches_step_for_step(name, shard):
    twin, module = (torch.manual_seed(0) and MODELS[name]() for _ in range(2))
    model = abreast.DataParallel(module, sim(4), shard=shard)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, twin)]
    for _ in range(3):
        batches = torch.randn(2, 8, 6)
        with simdevices.record() as trace:
            for x in batches:  # Gradients accumulate.
                results = model(x), twin(x)
                assert_same(*results)
                for result in results:
                    probe(result).backward()
        assert_spread(trace, sim(4), 1.1 if "norm" not in name else 1.3)
        assert_same_state(model, twin)
        assert {type(buffer) for buffer in model.buffers()} <= {torch.Tensor}
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_an_attribute_set_in_forward_can_be_used_afterwards():
    result = check(Remembering(), torch.randn(8, 6))
    assert result.model.calls == 1
    assert_same(result.model.hidden.cpu(), result.twin.hidden)


def test_writes_between_calls_are_seen():
    result, x = check(nn.Linear(6, 2), torch.randn(8, 6)), torch.randn(8, 6)
    for each in (result.model, result.twin):
        each.weight.data.mul_(3)
    assert_same(result.model(x), result.twin(x))


def test_sparse_gradients_stay_sparse():
    twin, ids = nn.Embedding(9, 3, sparse=True), torch.randint(9, (7, 2))
    model = abreast.DataParallel(copy.deepcopy(twin), ["cpu", "cpu"])
    for each in (model, twin):
        probe(each(ids)).backward()
    assert model.weight.grad.is_sparse
    assert_same(model.weight.grad.to_dense(), twin.weight.grad.to_dense())


def test_lazy_modules():
    model, x = abreast.DataParallel(nn.Sequential(nn.LazyLinear(4), nn.LazyLinear(2)), sim(3)), torch.randn(7, 5)
    y = model(x)
    assert_same(y, model.module(x.to("sim:0")))


def test_batch_norm_is_stable_far_from_zero():
    x = torch.randn(9, 3, 50).add(1e4).float()
    exact = F.batch_norm(x.double(), None, None, training=True)
    y = abreast.DataParallel(nn.BatchNorm1d(3).float(), sim(4))(x)
    assert_same(y.double(), exact, 2e-3)  # A float32 near 1e4 is good to 1e-3. The naive formula gives NaN.
