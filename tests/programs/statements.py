"""The tables that programs are drawn from. A new kind of statement is one more line.

In forward, `x` and `y` are the arguments and `a`, `b` and `c` are activations. Between statements all five are
[ROWS, WIDTH], so any statement may follow any other. `v` is a view of any shape. Other names come from `parts.py`.

A field such as `{t}` is drawn from `FIELDS`, once for each statement. `{n}` is a number that no other statement has.
`{body}` is any statement of forward, and `{pure}` is one from `COMPUTE`.
"""

_TENSORS = ["a", "a", "b", "b", "c", "x", "y"]
_LAYERS = ["self.first", "self.second", "self.third"]

FIELDS = {
    "t": _TENSORS,
    "u": _TENSORS,
    "w": _TENSORS,
    "layer": _LAYERS,
    "other": _LAYERS,
    "weight": ["self.gain", "self.first.bias", "self.second.weight", "self.third.weight", "self.norm.weight"],
    "vector": ["self.gain", "self.first.bias", "self.second.bias"],
    "buffer": ["self.shift", "self.second.shift", "self.norm.running_mean"],
    "reentrant": ["True", "False"],
    "result": ["p", "q"],
    "write": [".mul_(0.5)", ".add_(0.25)", ".clamp_(min=-0.3)", ".neg_()", ".fill_(0.7)"],
    "view": [
        *["[:, 1:3]", "[:, 0]", "[:, None]", ".view(-1, 2, 2)", ".chunk(2, 1)[1]", ".detach()", ".data", "[...]"],
        *["[2:6]", "[::2]", "[4]", "[-1, 1:]", ".view(-1)", ".view(WIDTH, ROWS)[1]", ".t()", ".diagonal()"],
    ],
    "alias": ["", "[:]", ".view(-1, WIDTH)", ".contiguous()", ".double()", ".t().t()", ".flatten(1)", ".detach()"],
    "mode": [
        *["torch.no_grad()", "torch.no_grad()", "torch.enable_grad()", "torch.inference_mode()"],
        *["SineIsCosine()", "saving_copies()"],
    ],
}

COMPUTE = [
    "{t} = {layer}({u})",
    "{t} = {layer}({u}.tanh())",
    "{t} = {t} + {layer}({u}.sin())",
    "{t} = F.linear({u} + 1, {layer}.weight.t(), {other}.bias)",
    "{t} = self.norm({u} + {w})",
    "{t} = {u}.sin() * {vector}",
    "{t} = {u} + {buffer}",
    "{t} = {u} * {w}.tanh()",
    "{t} = {u} - {w}.mean(0)",
    "{t} = {u}.cumsum(0) / 2",
    "{t} = ({u} @ {w}.t()).softmax(1) @ {w}",
    "{t} = torch.cat([{u}[3:], {w}[:3]])",
    "{t} = torch.stack([row * i for i, row in enumerate({u})]) / 4",
    "{t} = {u}.t().reshape(ROWS, WIDTH)",
    "{t} = {u}.reshape(-1, 2).flip(1).view(ROWS, WIDTH)",
]

VIEWS = [
    "{t} = {u}{alias}",
    "{t} = {u}.to({w}.device)",
    "{t} = {u}.type_as({layer}.weight)",
    "{t} = {u}[:, :1].expand(ROWS, WIDTH)",
    "{t} = {vector}.expand(ROWS, WIDTH)",
    "v = {t}{view}",
    "v = {buffer}[1:]",
    "{t} = {t} + v.sin().mean()",
    "v = {t}{view}\n{body}\n{u} = {u} + v.sin().mean()",
    "{t}.unsqueeze_(1)\n{t} = {t}[:, 0]",
    "{t}.unsqueeze_(0)\n{t}.mul_(2)\n{t}.squeeze_(0)",
    "{t}.t_()\n{t}[1].add_(1)\n{t}.t_()",
]

WRITES = [
    "{t}{write}",
    "v{write}",
    "{t}{view}{write}",
    "{t}.data{write}",
    "{t}.data = {u}.data * 0.5",
    "{t} = {t}.clone()\n{t}.detach_()",
    "{t} += {layer}({u}.tanh())",
    "{t}.mul_({vector}.detach() + 1)",
    "{t}.copy_({u} * 2)",
    "{t}[:, 1] = {u}[:, 2] * 2",
    "{t}[1:4] = {u}[3:6] * 2",
    "{t}[{u} > 0.2] = 0.5",
    "{t}[[0, 5]] += {vector}",
    "{t} = F.leaky_relu({u} + 0.1, 0.2, inplace=True)",
    "with torch.no_grad():\n    torch.add({u}, {w}, out={t})",
    "k{n} = {layer}({t} * 1)\n{t}{view}{write}\n{u} = k{n} + {layer}({t} * 1)",
    "k{n} = {t} + {vector}\n{t}{write}\n{u} = k{n} + ({t} + {vector})",
    # Fresh tensors.
    "k{n} = torch.zeros(ROWS, WIDTH, device={u}.device)\nk{n}[:, 1:] = {u}[:, :3]\n{t} = k{n}",
    "k{n} = {u}.new_ones(ROWS, WIDTH)\nk{n}[2:5] += {w}[:3]\n{t} = k{n}",
    "k{n} = torch.ones(ROWS, WIDTH, device={u}.device)\nv = k{n}{view}\nk{n}.add_({u})\n{t} = k{n} + v.sum()",
    "{t} = torch.empty_like({u}).copy_({w})",
]

STATE = [
    "{buffer}.mul_(0.9).add_({t}.detach().mean(0))",
    "{buffer}{write}",
    "{buffer}[1:3] = {t}.detach()[5, :2]",
    "{buffer}.data = {t}.data.mean(0)",
    "{buffer}.type_as({t}){write}",
    "{buffer} = {buffer} * 0.5 + {t}.detach().mean(0)",
    "{buffer} = {t}.tanh().mean(0).detach()\n{u} = {u} + {buffer}",
    "self.shift = {t}.tanh().mean(0)",
    "self.memory = {t}.detach()",
    "{t} = {t} + self.memory\nself.memory = {u}.detach() * 0.5",
    "self.count += 1\n{t} = {t} * self.count",
    "self.kept{n} = {t}",
    "self.kept{n} = v.clone()",
    "with torch.no_grad():\n    {weight}{write}",
    "with torch.no_grad():\n    {weight}.add_({t}.mean(0), alpha=0.1)",
    "{weight}.data{write}",
    "{weight}.data = {weight}.data * 0.5",
    "{weight}.type_as({t}).data{write}",
    "{weight}.data.to({t}.device){write}",
    "{weight}.to({t}).detach()[1:]{write}",
    "{t} = {layer}({u}.tanh()).detach()\n{layer}.weight.data{write}\n{t} = {layer}({t})",
]

HOOKS = [
    "hook({t}, lambda g: note(self, g))",
    "hook({t}, lambda g: setattr(self, 'caught{n}', g.clone()))",
    "hook({t}, lambda g: g * 2)",
    "hook({t}, lambda g: g / (1 + g.norm()))",
    "hook({t}, lambda g: g * 3).remove()",
    "hook(v, lambda g: g.tanh())",
    "k{n} = {u}.detach().cos()\nhook({t}, lambda g: g * k{n})",
    "hook({t}, lambda g: g @ {layer}.weight.detach())",
    "k{n} = {vector} * 2\nhook(k{n}, lambda g: g.tanh())\n{t} = {t} + k{n}",
    "k{n} = {u}.detach().clone().requires_grad_()\nm{n} = {layer}(k{n}).tanh()\n"
    "hook({t}, lambda g: g + grad(m{n}, k{n}, g, retain_graph=True)[0])",
    "{t}.retain_grad()\nself.retained{n} = {t}",
    "with {layer}.register_forward_hook(lambda module, args, out: out + args[0]):\n    {t} = {layer}({u} * 2)",
    "{t} = grad({layer}({u}).tanh().sum(), {u}, create_graph=True)[0]",
    "{t} = {t} + grad({u}.sin().sum(), {w}, retain_graph=True, materialize_grads=True)[0]",
    "{t} = {t} + grad({layer}({u}).sin().mean(), {layer}.bias, create_graph=True)[0]",
    "with torch.enable_grad():\n    k{n} = {u}.detach().requires_grad_()\n"
    "    {t} = grad({layer}(k{n}).sin().sum(), k{n})[0]",
]

FUNCTIONS = [
    "{t} = Product.apply({u}, {w} + 1)",
    "{t} = Product.apply({u} + 1, {vector})",
    "{t} = Reverse.apply({u})",
    "{t} = NormalizeGradient.apply({u})",
    "{t} = {u} + NormalizeGradient.apply({vector})",
    "{t} = DoubleInPlace.apply({u})",
    "DoubleInPlace.apply({t}{view})",
    "{t} = Rerun.apply({layer}, {u} + 1, *{layer}.parameters())",
    "k{n} = {w} * 2\n{t} = Rerun.apply(lambda z: {layer}(z + k{n}).sin(), {u} + 1, k{n}, *{layer}.parameters())",
    "{t} = checkpoint({layer}, {u}, use_reentrant={reentrant})",
    "k{n} = {w} + 1\n{t} = checkpoint(lambda z: {layer}(z * k{n}).sin(), {u} + 1, use_reentrant=False)",
    "def block{n}(a, b, c, x, y):\n    {pure}\n    return {layer}(a + b + c + x + y).sin()\n"
    "{t} = checkpoint(block{n}, a + 0, b + 0, c + 0, x + 0, y + 0, use_reentrant={reentrant})",
]

CONTROL = [
    "with {mode}:\n    {body}",
    "with {mode}:\n    {body}\n    {pure}",
    "with torch.no_grad():\n    k{n} = {layer}({u})\n{t} = {layer}({u} + k{n})",
    "with torch.inference_mode():\n    k{n} = {layer}({u})\n{t} = {layer}({u} + k{n})",
    "if {t}[3, 1] > 0.123:\n    {body}",
    "if {t}.mean().item() > 0.0123:\n    {body}\nelse:\n    {pure}",
    "if self.training:\n    {body}",
    "if {t}.requires_grad:\n    {body}",
    "for _ in range(2):\n    {body}",
    "try:\n    {body}\nexcept Exception:\n    {t} = {t} * 3",
    "try:\n    {t} = {t} / (1 + {u}.abs().max().item())\nexcept:\n    pass",
    "try:\n    {t} = {layer}({u}[:, :3])\nexcept RuntimeError:\n    {body}",
    "self.norm.eval()\n{t} = self.norm({u} + 1)\nself.norm.train(self.training)",
    "with forward_ad.dual_level():\n"
    "    {t} = forward_ad.unpack_dual({layer}(forward_ad.make_dual({u} + 1, {w} + 1)).sin()).tangent",
]

#: A table is drawn first, and then a line of it.
FORWARD = [COMPUTE, COMPUTE, VIEWS, WRITES, WRITES, STATE, HOOKS, FUNCTIONS, CONTROL]
START = ["a = self.first(x.tanh())", "b = self.second(y * 2)", "c = x + y", "v = a[:, 1:3]"]

# In the tables of which a program takes one line, the first is the simplest.

RETURN = [
    "return a, b",
    "return self.third(a + b.sin() + 2 * c), {t}",
    "return self.third(a + b.sin() + 2 * c), {t}",
    "return self.third(a + b.sin() + 2 * c), {t}{view}",
    "return self.third(a + b.sin() + 2 * c), {t}.square().mean()",
    "return self.third(a + b.sin() + 2 * c), v",
    "return self.third(a + b.sin() + 2 * c), {vector}",
    "return self.third(a + b.sin() + 2 * c), self.shift",
    "k = self.third(a + b.sin() + 2 * c)\nreturn k, k{alias}",
    "k = self.third(a + b.sin() + 2 * c)\nreturn k.sin(), k",
    "return x, self.third(a + b.sin() + 2 * c)",
]

#: What is done to the model before it is wrapped.
PREPARE = [
    "{layer}.register_forward_hook(lambda module, args, out: out * 2)",
    "{layer}.register_forward_hook(lambda module, args, out: out.add_(1))",
    "{layer}.register_forward_hook(lambda module, args, out: note(module, out))",
    "{layer}.register_forward_pre_hook(lambda module, args: args[0] + module.shift)",
    "{layer}.register_full_backward_hook(lambda module, into, out: note(module, out[0]))",
    "{layer}.register_full_backward_pre_hook(lambda module, out: (out[0] / (1 + out[0].norm()),))",
    "{layer}.requires_grad_(False)",
    "self.third.weight = self.first.weight",
    "self.norm.momentum = None",
]

# The caller's side. Tensors may have a leading axis of members here. `see` records a value for the comparison.

ARGUMENTS = [
    "x, y = x * 1, y * 1",
    "x, y = x * 1, y * 1",
    "x, y = x * 1, y.detach()",
    "x, y = x.detach(), y.detach()",
    "x = y = x * 1",
    "x = x * 1\ny = x[...]",
    "x = x * 1\ny = x.detach()",
    "x = x * 1\ny = x.sin() + y",
    "base = torch.cat([x, y], -2)\nx, y = base[..., :ROWS, :], base[..., 2 : ROWS + 2, :]",
    "base = torch.cat([x, y], -2).detach()\nx, y = base[..., :ROWS, :], base[..., 2 : ROWS + 2, :]",
    "x, y = x.mT.contiguous().mT, torch.cat([y, x], -1)[..., ::2]",
    "x = x * 1",
    "pass",
]

BEFORE = [
    "model.eval()",
    "hook(x, lambda g: g.tanh())",
    "with {mode}:\n    see(*model(x.clone(), y.clone()))",
    "backward(score(*model(x.clone(), y.clone())))\ndescend(model)",
    "see(*torch.func.jvp(lambda z: model(z * 1, y.detach() * 1)[0], (x.detach(),), (y.detach(),)))",
    "model.eval()\nsee(*model(x.clone(), y.clone()))\nmodel.train()",
]

CALL = [
    *["p, q = model(x, y)"] * 12,
    "with {mode}:\n    p, q = model(x, y)",
    "with {mode}:\n    p, q = model(x, y)",
    "with {mode}:\n    p, q = model(x, y)",
    # Which side effects an early stop skips depends on what is saved last, and that is not promised.
    # The results are copied, as PyTorch's backward never ends if a reentrant checkpoint returns a buffer that it reads.
    "with set_checkpoint_early_stop(False):\n"
    "    p, q = checkpoint(lambda x, y: tuple(r * 1 for r in model(x, y)), x, y, use_reentrant={reentrant})",
    "with forward_ad.dual_level():\n    p, q = model(forward_ad.make_dual(x * 1, y.detach().cos()), y)\n"
    "    see(forward_ad.unpack_dual(p).tangent)",
]

AFTER = [
    "{result}{write}",
    "{result}[..., 1:].mul_(2)",
    "{result}.data{write}",
    "x.detach(){write}",
    "see(*grad(score(p, q), {result}, retain_graph=True))",
    # A view that was taken under no_grad claims to require a gradient, though none can reach it.
    "assert {result}.grad_fn is not None or {result}._base is None\n"
    "{result}.retain_grad()\nbackward(score(p, q))\nsee({result}.grad)",
    "hook({result}, lambda g: g.tanh())",
    "see(*grad(score(p, q), x, retain_graph=True))",
    "loss += score(grad(score(p.sin(), q), x, create_graph=True)[0].square())",
    "loss += score(*model(y * 2, x * 2))",
    "backward(score({result}))",
    "backward(score(p, q))\ndescend(model)\np, q = model(x.detach() * 2, y.detach() * 2)",
]
