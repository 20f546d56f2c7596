"""For each patch, a few lines of plain PyTorch that tell whether the patch has its effect.

Each first calls `use(probe)`, which puts `probe` in place of the patch's callback. None draws a random number.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abreast._torch.tensors import new_shell

_Use = Callable[[Callable[..., Any]], None]


class _Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)


_early_alias = _Identity.apply  # Importing abreast patches nothing, so this is taken before the patch.


def _one() -> torch.Tensor:
    return torch.ones((), requires_grad=True)


def _plus_one(owner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return run(*args, **kwargs) + 1


def function_apply(use: _Use) -> bool:
    use(_plus_one)
    return all(y.item() == 2 and y.requires_grad for y in (_Identity.apply(_one()), _early_alias(_one())))


def scripts(use: _Use) -> bool:
    use(_plus_one)
    function, module = torch.jit.CompilationUnit("def f(x):\n  return x\n").f, torch.jit.script(torch.nn.Identity())
    return function(_one()).item() == module(_one()).item() == 2


def variable(use: _Use) -> bool:
    use(lambda stock, data: stock(data + 1))
    return torch.autograd.Variable(_one()).item() == 2


def checkpoint(use: _Use) -> bool:
    use(lambda start, function, args, kwargs: start(function, [args[0] + 1], kwargs))
    y = torch.utils.checkpoint.checkpoint(torch.sin, _one(), use_reentrant=False, preserve_rng_state=False)
    return y.grad_fn._saved_self.item() == 2  # Reading a saved tensor recomputes it, from the probe's argument.


def compiled_code(use: _Use) -> bool:
    use(lambda: True)
    # No tensors: in torch 2.11, compiling some on a thread that then ends can crash the next backward pass.
    return not torch.compile(lambda: torch.compiler.is_compiling(), backend="eager", fullgraph=True)()


def backward(use: _Use) -> bool:
    x, y = _one(), _one()
    use(lambda run, request: run(request._replace(inputs=(y,))))
    (x + 2 * y).backward()
    return x.grad is None and y.grad is not None and torch.autograd.grad(x + 3 * y, x)[0].item() == 3


def module_backward_hooks(use: _Use) -> bool:
    use(lambda hook: lambda module, grads, *_: (2 * grads[0],))
    module, x = torch.nn.Tanh(), torch.zeros((), requires_grad=True)
    module.register_full_backward_pre_hook(lambda *_: None)
    module.register_full_backward_hook(lambda *_: None)
    return torch.autograd.grad(module(x), x)[0].item() == 4


def buffer_registration(use: _Use) -> bool:
    use(lambda module, name, value: value + 1)
    module = torch.nn.Module()
    module.register_buffer("count", torch.zeros(()))
    module.count = module.get_buffer("count")
    return module.get_buffer("count").item() == 2


def parameter_registration(use: _Use) -> bool:
    seen = list[Any]()
    use(lambda module, name, value: seen.append(name))
    torch.nn.Module().weight = torch.nn.Parameter(torch.ones(()))
    return seen == ["weight"]


def optimizer_step(use: _Use) -> bool:
    use(lambda optimizer, args, kwargs: ((optimizer, lambda: 2), {}))
    return torch.optim.SGD([_one()]).step() == 2


def loaded_state(use: _Use) -> bool:
    use(lambda parameter, value: value + 1)
    optimizer = torch.optim.SGD([x := _one()])
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"momentum_buffer": torch.ones(())}}})
    return optimizer.state[x]["momentum_buffer"].item() == 2


def grouping(use: _Use, kind: type) -> bool:
    use(lambda tensor: torch.ones((), dtype=torch.float16))
    tensors: Any = [[new_shell(kind, (), None, torch.float32)]]
    return [dtype for _, dtype in torch.optim.Optimizer._group_tensors_by_device_and_dtype(tensors)] == [torch.float16]


def norm_clipping(use: _Use) -> bool:
    x, seen = _one(), list[Any]()
    use(seen.extend)
    x.grad = torch.ones(())
    torch.nn.utils.clip_grad_norm_(x, 1.0)
    return list(map(id, seen)) == [id(x.grad), id(x)]


def collectives(use: _Use, names: Sequence[str]) -> bool:
    use(lambda name, run, group, arguments: name)
    unconnected = torch.distributed.ProcessGroup(torch._C._distributed_c10d.HashStore(), 0, 1)
    return torch.distributed.all_reduce(torch.ones(1), group=unconnected, async_op=True) in names


def sync_batch_norm(use: _Use) -> bool:
    use(lambda stock, layer, x: x)
    return torch.nn.SyncBatchNorm(1).eval()(x := torch.ones(2, 1)) is x


def flatten_parameters(use: _Use) -> bool:
    seen = list[Any]()
    use(lambda stock, rnn: seen.append(rnn))
    return [torch.nn.RNN(1, 1, device="meta")] == seen


def metric_updates(use: _Use, kind: type) -> bool:
    metric, seen = sys.modules["torchmetrics"].SumMetric(), list[Any]()
    use(seen.append)
    metric.update(1.0)
    return len(seen) == 1


def metric_sync(use: _Use, kind: type) -> bool:
    metric, seen = sys.modules["torchmetrics"].SumMetric(sync_on_compute=False), list[Any]()
    use(lambda stock, metric, **_: seen.append(metric))
    metric.compute()
    return len(seen) == 1


def dtensor_losses(use: _Use, kind: type) -> bool:
    tensor: Any = new_shell(kind, (), None, torch.float32)
    use(lambda *_: 1 / 0)
    try:
        tensor.data = None
    except (ZeroDivisionError, TypeError) as error:
        return isinstance(error, ZeroDivisionError)
    return False
