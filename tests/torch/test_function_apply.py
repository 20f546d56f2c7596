"""`f = Fn.apply` goes through the patch, though it was taken before abreast's first use and wherever it is kept."""

import subprocess
import sys

import pytest

EARLY_ALIASES = """
import functools, gc, pytest, torch, abreast

class Centre(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x - x.mean())
    backward = staticmethod(lambda ctx, grad: grad * 3)

class WithSetup(Centre):
    forward = staticmethod(lambda x, scale=1: (x - x.mean()) * scale)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: (grad * 3, None))
    generate_vmap_rule = True

class Nested(Centre):
    forward = staticmethod(lambda ctx, x: centre(x))

class Untraceable(Centre):
    @staticmethod
    def forward(ctx, x):
        torch._dynamo.graph_break()
        return x - x.mean()

class Failing(Centre):
    forward = staticmethod(lambda ctx, x: 1 / 0)

class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.arange(4.0))

    def forward(self, x):
        return self.function(x + self.weight)

centre, with_setup, failing, untraceable = Centre.apply, WithSetup.apply, Failing.apply, Untraceable.apply
aliases = centre, with_setup, Nested.apply, functools.partial(Centre.apply)
if torch.__version__ >= "2.13":  # In torch 2.11, `apply` takes no keywords.
    aliases += (functools.partial(with_setup, scale=1),)
if USED_BEFORE:
    centre(torch.ones(1))
gc.freeze()
abreast.split(torch.ones(2), ["cpu", "cpu"])

class Late(Centre):
    setup_context = Centre.setup_context

def check(function, x):
    y = function()
    y.sum().backward()
    assert y.reshape(-1, 4).unique(dim=0).tolist() == [[-1.5, -0.5, 0.5, 1.5]] and x.grad.unique().tolist() == [3]
    x.grad = None

for alias in (*aliases, Centre.apply, WithSetup.apply, Late.apply):
    x = torch.arange(4.0, requires_grad=True)
    check(lambda: alias(x), x)
    check(lambda: abreast.gather(alias(abreast.split(x, ["cpu", "cpu"]))), x)
    ensemble = abreast.Ensemble([Model(alias), Model(alias)])
    check(lambda: ensemble(torch.ones(4)), ensemble.weight)
    model = abreast.DataParallel(Model(alias), ["cpu", "cpu"])
    check(lambda: model(torch.ones(4)), model.weight)

y = centre(x)
assert y.grad_fn.name() == "CentreBackward" and y.grad_fn.next_functions[0][0].variable is x
with torch.no_grad():
    assert not centre(x).requires_grad
for bad in (lambda: failing(x), lambda: with_setup(x, nonsense=1), lambda: centre()):
    with pytest.raises((ZeroDivisionError, TypeError)):
        bad()
    assert not torch._C._are_functorch_transforms_active()
    check(lambda: abreast.gather(centre(abreast.split(x, ["cpu", "cpu"]))), x)

for alias in (with_setup, WithSetup.apply):
    assert torch.vmap(torch.func.grad(lambda x: alias(x).sum()))(torch.ones(2, 4)).unique().tolist() == [3]
with pytest.raises(RuntimeError, match="setup_context"):
    torch.vmap(centre)(torch.ones(2, 4))

for alias in (centre, with_setup, Centre.apply):
    torch.compiler.reset()
    check(lambda: torch.compile(lambda x: alias(x), backend="eager", fullgraph=True)(x), x)
check(lambda: torch.compile(lambda x: untraceable(x), backend="eager")(x), x)
"""


@pytest.mark.parametrize("used_before", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_an_early_alias_keeps_its_gradient(used_before):
    subprocess.run([sys.executable, "-c", f"USED_BEFORE = {used_before}" + EARLY_ALIASES], check=True)
