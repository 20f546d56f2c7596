"""Members, and the comparison of a wrapped Ensemble of them with their loop on the CPU."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import Ensemble, each
from abreast._state.tree import leaves

from helpers.architectures import Transformer, UNet
from helpers.members import Model, assert_members_match, loop, mlp, watched
from helpers.twins import assert_same, assert_spread, fresh, probe

#: The members, and the rows of a batch. Four devices do not divide the rows evenly.
N, B = 3, 31


def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 4, 2),
        nn.GroupNorm(2, 4),
        nn.PReLU(4),
        nn.InstanceNorm2d(4, affine=True),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 2),
    )


def reader(cell):
    def forward(self, ids):
        return self.out(self.norm(self.rnn(self.embedding(ids))[0][:, -1]))

    parts = {"embedding": nn.Embedding(9, 4, padding_idx=0), "rnn": cell(4, 6, 2, batch_first=True)}
    return Model(forward, **parts, norm=nn.LayerNorm(6), out=nn.Linear(6, 2))


def with_layers(forward):
    return lambda: Model(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4))


def fills_a_tensor(self, x):
    out = torch.zeros_like(x)
    left = out[:, :2]
    x += self.b.bias
    out[:, 1:] = self.a(x)[:, 1:]
    return self.b(x) + self.c(out), left


def differentiates(self, x):
    hidden = self.a(x).tanh()
    (slope,) = torch.autograd.grad(self.b(hidden).tanh().sum(), hidden, create_graph=True)
    return self.c(slope)


def checkpoints(reentrant):
    return lambda self, x: self.c(checkpoint(lambda h: self.b(h).tanh(), self.a(x), use_reentrant=reentrant))


def takes_a_loss(self, x, labels):
    return F.cross_entropy(self.c(self.b(self.a(x))), labels, ignore_index=0)


def tied():
    model = with_layers(lambda self, x: self.c(self.b(self.a(x))))()
    model.c.weight = model.a.weight
    return model


def rows(*shape):
    return torch.randn(B, *shape, requires_grad=True)


def ids(*shape):
    return torch.randint(1, 4, (B, *shape))


#: By name: what makes a member, and what makes the arguments.
MEMBERS = {
    "wide": (lambda: mlp(64, 128, 128, 3), lambda: [rows(64)]),
    "narrow": (lambda: mlp(2, 8, 1), lambda: [each(torch.randn(N, B, 2, requires_grad=True))]),
    "listed": (lambda: mlp(4, 4, 2), lambda: [each([torch.randn(B, 4) for _ in range(N)])]),
    "cnn": (cnn, lambda: [rows(3, 6, 6)]),
    "unet": (UNet, lambda: [rows(3, 8, 8), ids(8, 8)]),
    "lstm": (lambda: reader(nn.LSTM), lambda: [ids(3)]),
    "gru": (lambda: reader(nn.GRU), lambda: [ids(3)]),
    "transformer": (lambda: Transformer(batch_first=True), lambda: [ids(3), ids(4)]),
    "writes": (with_layers(fills_a_tensor), lambda: [torch.randn(B, 4)]),
    "gradient": (with_layers(differentiates), lambda: [rows(4)]),
    "checkpoint": (with_layers(checkpoints(False)), lambda: [rows(4)]),
    "reentrant": (with_layers(checkpoints(True)), lambda: [rows(4)]),
    "loss": (with_layers(takes_a_loss), lambda: [rows(4), ids()]),
    "tied": (tied, lambda: [rows(4)]),
}


def members_of(name):
    make, arguments = MEMBERS[name]
    return [make() for _ in range(N)], arguments()


class Committee(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Conv2d(3, 3, 1), Ensemble(cnn() for _ in range(N))
        self.judges = Ensemble(mlp(2, 48, 1) for _ in range(N))

    def forward(self, x):
        votes = self.heads(self.trunk(x))
        return votes.mean(0), self.judges(each(votes)).min(0).values, self.judges.subset([1, 2])(votes[0])


class Hypernetwork(nn.Module):
    """Makes all the weights of `target` for each task."""

    def __init__(self, target):
        super().__init__()
        self.target = target
        self.makers = nn.ModuleList(nn.Linear(4, p.numel()) for p in target.parameters())

    def forward(self, tasks, x):
        pairs = zip(self.target.named_parameters(), self.makers, strict=True)
        weights = {name: p + 0.1 * make(tasks).view(-1, *p.shape) for (name, p), make in pairs}
        return abreast.call_each(self.target, weights, each(x) if len(x) == len(tasks) else x)


#: By name: what makes the target of a `Hypernetwork`, what makes its input, and its slow paths.
TARGETS = {
    "mlp": (lambda: mlp(4, 64, 2), lambda: rows(5, 4), []),
    "shared input": (lambda: mlp(4, 64, 2), lambda: torch.randn(5, 4), []),
    "cnn": (cnn, lambda: rows(2, 3, 6, 6), []),
    "lstm": (lambda: reader(nn.LSTM), lambda: torch.randint(9, (B, 2, 3)), []),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), lambda: rows(2, 3, 4), []),
    "no rule": (with_layers(lambda self, x: torch.cdist(self.a(x), self.b.weight)), lambda: rows(5, 4), ["cdist"]),
}


def check(model, members, *args, spread=(), slow=()):
    """Two steps of `model` equal the loop's, share their work among the devices `spread`, and take the `slow` paths."""
    import simdevices  # Not at the top: ranks use this module too, and would take a simulated device.

    for _ in range(2):
        given, expected_given = fresh(args), fresh(args)
        expected = loop(members, *expected_given)
        probe(expected).backward()
        with simdevices.record() as trace:
            actual, report, _ = watched(model, *given)
            probe(abreast.gather(actual)).backward()
        assert_same(abreast.gather(actual), expected)
        assert_same(*([x.grad for x in leaves(inputs)] for inputs in (given, expected_given)))
        assert_members_match(model, members)
        if slow is not None:
            assert {fallback.operator for fallback in report.fallbacks} == set(slow), report
        if spread:
            assert_spread(trace, spread, 1.15)
    return trace
