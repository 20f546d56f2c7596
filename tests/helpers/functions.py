"""Custom Functions that are made of torch's operators, and models that apply them."""

import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint, detach_variable, get_device_states, set_device_states


class Product(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, scale):
        ctx.save_for_backward(x, weight, None)
        ctx.scale = scale
        return x.mm(weight.t()) * scale

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight, _ = ctx.saved_tensors
        return grad.mm(weight) * ctx.scale if ctx.needs_input_grad[0] else None, grad.t().mm(x) * ctx.scale, None


class Exp(Function):
    @staticmethod
    def forward(x):
        return x.exp(), x > 0, "a label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, grad, mask, _):
        return grad * ctx.saved_tensors[0] if mask is None else None


class Mixing(Function):
    """Its rows interact only in backward, so no look at its forward could tell."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return (grad - grad.mean(0)) / grad.norm() * len(grad)


class Total(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum(0)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(2, *ctx.shape) / 2


class ByGrad(Function):
    @staticmethod
    def forward(ctx, run, x, *weights):
        ctx.run, ctx.x, ctx.weights = run, x, weights
        return run(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.run(x.view_as(x))
        return None, *torch.autograd.grad(y, [x, *ctx.weights], grad, allow_unused=True)


class ByBackward(Function):
    @staticmethod
    def forward(ctx, run, x):
        ctx.run = run
        ctx.save_for_backward(x)
        return run(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.run(x), grad)
        return None, x.grad


class Block(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.how, self.first = apply, nn.Linear(4, 4)
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 4))

    def inner(self, x):
        return x + self.layers(x)

    def forward(self, x):
        return self.how(self, self.first(x))


class Reversible(Function):
    """It works its input out again from its result."""

    @staticmethod
    def forward(ctx, a, b, layer):
        ctx.results, ctx.layer = (a + layer(b), b.detach()), layer
        return ctx.results[0].clone(), b * 2

    @staticmethod
    def backward(ctx, first, second):
        b = ctx.results[1].detach()
        with torch.enable_grad():
            b.requires_grad = True
            ctx.layer(b).backward(first)
        return first, second * 2 + b.grad, None


class Normalised(Total):
    """A whole result, whose gradient is used in no linear way."""

    @staticmethod
    def backward(ctx, grad):
        return (grad / grad.norm()).expand(ctx.shape)


class Clips(ByBackward):
    """It reads the gradient that its own backward pass has given a weight."""

    @staticmethod
    def backward(ctx, grad):
        return None, ByBackward.backward(ctx, grad)[1] / ctx.run.weight.grad.norm()


class Stashing(Function):
    """A checkpoint that restores the generators, as those of other libraries do."""

    @staticmethod
    def forward(ctx, run, *args):
        ctx.run, ctx.host, ctx.devices = run, torch.get_rng_state(), get_device_states(*args)
        ctx.save_for_backward(*args)
        return run(*args)

    @staticmethod
    def backward(ctx, *grads):
        args = detach_variable(ctx.saved_tensors)
        with torch.random.fork_rng(ctx.devices[0], device_type=args[0].device.type), torch.enable_grad():
            torch.set_rng_state(ctx.host)
            if ctx.devices[0]:
                set_device_states(*ctx.devices, device_type=args[0].device.type)
            results = ctx.run(*args)
        torch.autograd.backward(results, grads)
        return None, *(x.grad for x in args)


PROGRAMS = {
    "weights": lambda m, x: Product.apply(Product.apply(x, m.a.weight, 2), m.b.weight, 3),
    "several results": lambda m, x: (lambda y, mask, label: m.b(y * mask) * len(label))(*Exp.apply(m.a(x))),
    "mixing": lambda m, x: m.b(Mixing.apply(m.a(x))),
    "a whole result": lambda m, x: m.b(x) * Total.apply(m.a(x)),
    "a whole result's gradient": lambda m, x: m.b(x) * Normalised.apply(m.a(x)).mul_(2),
    "reversible": lambda m, x: torch.mul(*Reversible.apply(m.a(x), m.c(x), m.b)),
    "a weight's gradient": lambda m, x: Clips.apply(m.b, m.a(x)),
    "whole arguments": lambda m, x: Stashing.apply(lambda h, s: (m.b(h) * s, h.mean(0)), m.a(x), m.c.bias.exp()),
    "in a checkpoint": lambda m, x: checkpoint(lambda h: m.b(Exp.apply(m.a(h))[0]), x, use_reentrant=False),
}
CHECKPOINTS = {
    "grad": lambda m, x: ByGrad.apply(m.inner, x, *m.layers.parameters()),
    "backward": lambda m, x: ByBackward.apply(m.layers, x),
}
