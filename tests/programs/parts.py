"""The model that a program fills in, and the names that its text may use."""

import torch
import torch.nn.functional as F  # noqa: F401
from torch import nn
from torch.autograd import Function, forward_ad, grad  # noqa: F401
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop  # noqa: F401

#: Neither two nor three devices share these rows evenly.
ROWS, WIDTH = 7, 4


class Net(nn.Module):
    """All but `forward`. The same `seed` gives the same weights."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.third = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.gain = nn.Parameter(torch.randn(WIDTH))
        for module in self, self.first, self.second, self.third:
            module.register_buffer("shift", torch.randn(WIDTH))
            module.register_buffer("seen", torch.zeros(WIDTH))
        self.register_buffer("memory", torch.randn(ROWS, WIDTH))
        self.count = 1

    def attributes(self, names):
        """What forward and its hooks have left in plain attributes."""
        found = {name: getattr(self, name, None) for name in names}
        retained = {name: x for name, x in found.items() if name.startswith("retained") and x is not None}
        return found | {f"{name}.grad": x.grad for name, x in retained.items()}


def hook(tensor, function):
    """`register_hook`, which in torch 2.13 segfaults on a view whose base was written since `grad_fn` was last read."""
    _ = tensor.grad_fn
    return tensor.register_hook(function)


def note(module, tensor):
    """A hook's record of what it saw. It is a sum, as the order of hooks is not promised."""
    module.seen.add_(tensor.detach().sin().sum(0))


def score(*tensors):
    """A scalar that weighs every element differently, so that a misplaced gradient shows."""
    total = 0
    for index, tensor in enumerate(tensors):
        weights = torch.arange(tensor.numel(), dtype=tensor.dtype).add(index + 1).sin().view(tensor.shape)
        total = total + (tensor * weights.to(tensor.device)).sum().cpu()
    return total


def backward(loss, retain_graph=True):
    if loss.requires_grad:
        loss.backward(retain_graph=retain_graph)


@torch.no_grad()
def descend(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter -= 0.1 * parameter.grad.tanh()
            parameter.grad = None


def saving_copies():
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


class SineIsCosine(TorchFunctionMode):
    """A user's mode, whose effect shows if it is skipped or applied twice."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.sin:
            args = (args[0] + torch.pi / 2,)
        return func(*args, **kwargs or {})


class Product(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y, (gradient * x).sum_to_size(y.shape)


class Reverse(Function):
    """Returns a view of its argument."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class NormalizeGradient(Function):
    """Its backward is not linear, and mixes rows."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + gradient.square().sum())


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Rerun(Function):
    """A home-made checkpoint: backward runs `function` again, and differentiates it by what it closes over."""

    @staticmethod
    def forward(ctx, function, x, *captured):
        ctx.function, ctx.captured = function, captured
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.function(x)
        return None, *grad(y, (x, *ctx.captured), gradient, allow_unused=True)
