"""Things that people write in `forward`. Each is registered with the slowest path that a fused call may take."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from helpers.members import Model

N = 3


def members_of(forward):
    def make():
        model = Model(forward, f=nn.Linear(4, 4), g=nn.Linear(4, 4), conv=nn.Conv1d(5, 5, 1), norm=nn.BatchNorm1d(4))
        model.register_buffer("total", torch.randn(4))
        model.scale, model.features, model.state = nn.Parameter(torch.randn(())), torch.randn(4), None
        return model

    return [make() for _ in range(N)]


PATTERNS = {}


def pattern(path="rules"):
    def register(forward):
        PATTERNS[forward.__name__] = forward, path
        return forward

    return register


@pattern()
def writes_into_fresh_zeros(self, x):
    out = torch.zeros(2, 5, 4)
    earlier_view, row = out.transpose(0, 1)[1:], out[1]
    row += self.g(x)
    out[0] = self.f(x)
    out.data[0, 0] = 7
    return out, earlier_view


@pattern()
def accumulates_into_new_zeros(self, x):
    total = x.new_zeros(4)
    for row in self.f(x):
        total += row
    return total


@pattern()
def adds_to_its_input(self, x):
    first = x[0]
    x += self.f(x.clone())
    return x, first * 2


@pattern()
def writes_the_same_to_its_input(self, x):
    return self.f(x.mul_(2).relu_())


@pattern()
def writes_to_what_it_made_from_its_input(self, x):
    h = x.t() * 2
    h[1:].add_(self.f(x).t()[1:])
    return h.t().view(-1)


@pattern()
def writes_to_out(self, x):
    out = torch.empty(5, 4)
    torch.add(self.f(x).detach(), 1, out=out)
    return out


@pattern()
def reassigns_a_buffer(self, x):
    self.total = 0.9 * self.total + self.f(x).mean(0).detach()
    return x * self.total


@pattern()
def gives_a_buffer_a_shared_value_and_another_shape(self, x):
    self.total = torch.ones(2, 4)
    self.total[0] += self.f.bias.detach()
    return self.total.sum(0) * x


@pattern()
def writes_through_data(self, x):
    self.total.data = self.total * 2
    self.total.data.add_(x[0].detach())
    self.f.weight.data = self.f.weight.data.clamp(-0.2, 0.2)
    self.g.weight.data.mul_(0.5)
    return self.g(self.f(x)) + self.total


@pattern()
def carries_state_in_an_attribute(self, x):
    if self.state is None:
        self.state = [torch.zeros(4)]
    self.state[0] += self.f(x)[0].detach()
    self.features.mul_(2)
    return self.state[0] + self.features


@pattern()
def scalars_keep_their_place_in_type_promotion(self, x):
    x, scale = x.detach().float(), self.scale.detach()
    return scale * x, x[0, 0] * scale, scale.float() + torch.tensor(1.0), scale > x


@pattern()
def sums_parameters_of_one_row(self, x):
    return x[:1] + self.f.bias + self.g.bias, self.f(x[:1]) + self.g(x[:1])


@pattern()
def asks_about_its_parameters(self, x):
    first = next(self.parameters())
    assert isinstance(first, nn.Parameter) and first.device == x.device and self.f.weight.shape == (4, 4)
    return x.type_as(first).to(first) * sum(p.square().sum() for p in self.f.parameters())


@pattern()
def returns_what_it_holds(self, x):
    return {"weight": self.f.weight, "input": x, "constant": torch.arange(3), "size": len(x)}


@pattern()
def branches_alike(self, x):
    y = self.f(x)
    return y * 2 if y.isfinite().all() and (y * 0).sum().item() == 0 else y


@pattern()
def checkpoints(self, x):
    def region(h):
        out = torch.zeros(5, 4)
        out += self.norm(self.g(h))
        return out.tanh()

    self.norm.eval()
    return checkpoint(region, checkpoint(self.f, x, use_reentrant=False), use_reentrant=False)


@pattern()
def checkpoints_reentrantly(self, x):
    return checkpoint(lambda h: self.g(h).tanh(), self.f(x), use_reentrant=True)


@pattern()
def penalises_its_gradient(self, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(self.g(self.f(x).tanh()).sum(), x, create_graph=True)
    return slope.square().sum()


@pattern()
def hooks_a_gradient(self, x):
    y, h = self.f(x), x * 2
    y.register_hook(lambda grad: grad / grad.norm().item())
    h.register_hook(lambda grad: grad / grad.norm())
    return y * h


@pattern()
def trains_itself(self, x):
    self.zero_grad()
    offset = torch.zeros(4, requires_grad=True)
    self.f(x.detach() + offset).square().sum().backward()
    with torch.no_grad():
        self.f.weight -= 0.1 * self.f.weight.grad
    return offset.grad


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x - x.mean()

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad / grad.abs().max(), None


@pattern("operator loop")
def uses_a_custom_function(self, x, centre=Centre.apply):
    return centre(self.f(x), 2.0)


@pattern("operator loop")
def uses_a_custom_function_on_its_input(self, x):
    return self.f(Centre.apply(x, 2.0))


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x, *parameters):
        ctx.layer, ctx.x, ctx.parameters = layer, x.detach().requires_grad_(), parameters
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.layer(ctx.x), (ctx.x, *ctx.parameters), grad)


@pattern("call loop")
def has_a_checkpoint_of_its_own_making(self, x):
    return Recompute.apply(self.g, self.f(x), *self.g.parameters())


@pattern("operator loop")
def masks_as_many_in_each_member(self, x):
    y = self.f(x)
    return y[y == y.max()]


@pattern("vmap")
def uses_an_operator_with_no_rule(self, x):
    y = self.f(x)
    return torch.linalg.inv(self.g.weight), torch.cdist(y, x)


@pattern()
def views_what_a_convolution_gave(self, x):
    y = self.conv(torch.stack([x, x * 2]))
    assert y.is_contiguous()
    return y.view(2, -1).relu_()


@pattern("call loop")
def writes_through_a_view_of_what_a_convolution_gave(self, x):
    y = self.norm(self.f(x)) + 1
    y.view(-1).mul_(2)
    return y


@pattern("call loop")
def writes_through_an_index_of_its_own(self, x):
    y = self.f(x)
    y[y[:, 0].argmax()].zero_()
    return y


@pattern("call loop")
def branches_on_its_own_data(self, x):
    self.total += 1
    self.features.add_(1)
    self.g.bias.data = self.g.bias.data + 1
    x.mul_(2)
    y = self.norm(self.f(x))
    try:
        return self.g(y) if int(self.scale * 1e6) % 2 else y + self.features
    except Exception:
        return y


@pattern("call loop")
def loops_as_long_as_it_needs(self, x):
    y = self.f(x)
    while y.norm() > self.scale.abs() / 100:
        y = y / 1.1
    return y


@pattern("call loop")
def masks_by_its_own_data(self, x):
    y = self.f(x)
    return y[y > self.scale].sum()


@pattern("call loop")
def goes_through_numpy(self, x):
    return torch.from_numpy(np.sort(self.f(x).detach().numpy()))


@pattern("call loop")
def trains_itself_then_branches(self, x):
    self.f(x.detach()).sum().backward()
    return self.g(x) * self.scale.item()


@pattern("call loop")
def draws_from_a_fixed_generator(self, x):
    return self.f(x) @ torch.randn(4, 2, generator=torch.Generator().manual_seed(1))


@pattern("call loop")
def seeds_before_it_draws(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return F.dropout(self.f(x))
