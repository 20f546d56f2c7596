"""The ensembles that are timed, and one training step of each in every way that it can be written."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import abreast

from benchmarks.harness import DEVICE

RATE = 1e-3
#: Does one training step, and returns its loss.
Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Workload:
    """`count` members, each with its own batch of `shape`. An MLP also gives its `widths`."""

    count: int
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    widths: tuple[int, ...] = ()
    optimizer: bool = True


def mlps(count: int, batch: int, *widths: int) -> Workload:
    def make() -> nn.Module:
        return nn.Sequential(*[layer for i, o in pairwise(widths) for layer in (nn.Linear(i, o), nn.ReLU())][:-1])

    return Workload(count, make, (batch, widths[0]), widths)


def cnn() -> nn.Module:
    blocks = [
        layer
        for i, o in pairwise((1, 8, 16))
        for layer in (nn.Conv2d(i, o, 3, padding=1), nn.BatchNorm2d(o), nn.ReLU(), nn.MaxPool2d(2))
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16 * 7 * 7, 10))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, 32, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


def encoder() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True) for _ in range(2)))


WORKLOADS = {
    "tiny8": mlps(8, 16, 8, 32, 32, 1),
    "mlp32": mlps(32, 32, 16, 64, 64, 1),
    "mlp256": mlps(256, 32, 8, 32, 32, 1),
    "critics10": mlps(10, 256, 23, 256, 256, 1),
    "twins": mlps(2, 256, 23, 256, 256, 1),
    "cnn16": Workload(16, cnn, (32, 1, 28, 28)),
    "lstm32": Workload(32, Recurrent, (16, 20, 8), optimizer=False),
    "encoder8": Workload(8, encoder, (16, 32, 64)),
}


class Contenders:
    """Each public method builds a step from the same members and data.

    `abreast`, `compiled` and `jax` have a learning rate for each member. The others use torch's fused Adam with one
    rate, which is the cheapest optimizer there is.
    """

    def __init__(self, workload: Workload, device: torch.device = DEVICE) -> None:
        torch.manual_seed(0)
        self.workload = workload
        self.members = [workload.make().to(device) for _ in range(workload.count)]
        self.xs = torch.randn(workload.count, *workload.shape, device=device)
        with torch.no_grad():
            shape = copy.deepcopy(self.members[0])(self.xs[0]).shape
        self.ys = torch.randn(workload.count, *shape, device=device)
        # Different for each member, yet close enough to the others' one rate for the losses to be compared.
        self.rates = [RATE * (1 + 1e-6 * index) for index in range(workload.count)]

    def _step(self, forward: Callable[[], Tensor], parameters: list[Tensor], rates: list[float] | None = None) -> Step:
        optimizer = abreast.optim.Adam(parameters, rates) if rates else torch.optim.Adam(parameters, RATE, fused=True)

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = F.mse_loss(forward(), self.ys)
            loss.backward()
            if self.workload.optimizer:
                optimizer.step()
            return loss.detach()

        return step

    def abreast(self) -> Step:
        ensemble = abreast.Ensemble(self.members)
        return self._step(lambda: ensemble(abreast.each(self.xs)), list(ensemble.parameters()), self.rates)

    def compiled(self) -> Step:
        return abreast.compile(self.abreast())

    def abreast_stock_adam(self) -> Step:
        ensemble = abreast.Ensemble(self.members)
        return self._step(lambda: ensemble(abreast.each(self.xs)), list(ensemble.parameters()))

    def loop(self) -> Step:
        members = nn.ModuleList(copy.deepcopy(self.members))
        pairs = list(zip(members, self.xs, strict=True))
        return self._step(lambda: torch.stack([member(x) for member, x in pairs]), list(members.parameters()))

    def vmap(self, wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]] = lambda function: function) -> Step:
        parameters, buffers = torch.func.stack_module_state(self.members)
        template = copy.deepcopy(self.members[0]).to("meta")
        call = wrap(torch.vmap(lambda own, x: torch.func.functional_call(template, own, x)))
        return self._step(lambda: call((parameters, buffers), self.xs), list(parameters.values()))

    def compiled_vmap(self) -> Step:
        torch.compiler.reset()
        return self.vmap(torch.compile)

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        """An MLP's weights [N, in, out] and biases [N, 1, out]."""
        columns = zip(*(member[::2] for member in self.members), strict=True)
        return [
            (torch.stack([x.weight.detach().T for x in column]), torch.stack([x.bias.detach()[None] for x in column]))
            for column in columns
        ]

    def by_hand(self) -> Step:
        layers = [(weight.requires_grad_(), bias.requires_grad_()) for weight, bias in self._layers()]

        def forward() -> Tensor:
            x = self.xs
            for depth, (weight, bias) in enumerate(layers):
                x = torch.baddbmm(bias, x.relu() if depth else x, weight)
            return x

        return self._step(forward, [tensor for layer in layers for tensor in layer])

    def jax(self) -> Step:
        """The whole step under one `jit`, with its buffers donated and a learning rate for each member."""
        import jax
        from jax import numpy as jnp

        def array(tensor: Tensor) -> jax.Array:
            return jnp.array(tensor.cpu().numpy())

        def loss_of(layers, x, y):
            for depth, (weight, bias) in enumerate(layers):
                x = (jax.nn.relu(x) if depth else x) @ weight + bias
            return jnp.mean((x - y) ** 2)

        def update(state, x, y, rates):
            layers, mean, square, count = state
            loss, grads = jax.value_and_grad(loss_of)(layers, x, y)
            count += 1
            mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
            square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, grads)

            def adam(p, m, v):
                return p - rates * (m / (1 - 0.9**count)) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)

            return (jax.tree.map(adam, layers, mean, square), mean, square, count), loss

        layers = jax.tree.map(array, self._layers())
        state = (layers, jax.tree.map(jnp.zeros_like, layers), jax.tree.map(jnp.zeros_like, layers), jnp.zeros(()))
        data = array(self.xs), array(self.ys), jnp.array(self.rates)[:, None, None]
        compiled = jax.jit(update, donate_argnums=0)

        def step() -> Tensor:
            nonlocal state
            state, loss = compiled(state, *data)
            return jax.block_until_ready((state, loss))[1]

        return step
