"""The table of every patch of torch and every global hook that abreast installs. `docs/patches.md` lists it for users.

Call a row with a callback where the patch is first needed, as in `reroute_backward(gate)`. Calling it again with the
same callback does nothing and is cheap. The row's `install` function says what the callback is given.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from abreast._torch import function_apply, reroutes, self_tests

#: On any other version of torch, each patch runs its self-test as it is installed.
TESTED_VERSIONS = ("2.11", "2.12", "2.13", "2.14")


@dataclass(eq=False)
class Patch:
    """A change to torch that lasts for the life of the process."""

    target: str
    purpose: str
    install: Callable[..., Any]
    self_test: Callable[..., Any]

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._ready: set[Any] = set()
        self._probes: dict[Any, threading.local] = {}

    def __call__(self, *args: Any, **options: Any) -> None:
        """Install the patch with the callback `args[-1]`, unless that has been done."""
        if args[-1] in self._ready:
            return
        with self._lock:
            if args[-1] in self._ready:
                return
            try:
                if ".".join(torch.__version__.split(".")[:2]) in TESTED_VERSIONS:
                    self.install(*args, **options)
                else:
                    self._install_and_test(args[:-1], args[-1], options)
            except Exception as error:
                raise RuntimeError(
                    f"abreast patches {self.target} so that {self.purpose}. That does not work in torch "
                    f"{torch.__version__} ({error}), so results could be wrong. Install torch {TESTED_VERSIONS[0]} to "
                    f"{TESTED_VERSIONS[-1]}, or a later abreast."
                ) from error
            self._ready.add(args[-1])

    def _install_and_test(self, args: tuple[Any, ...], callback: Any, options: dict[str, Any]) -> None:
        """The test has a thread of its own, away from the caller's modes. Only there does its probe get the calls."""
        if callback not in self._probes:  # After a test that failed, the patch is in place already.
            local = threading.local()
            self.install(*args, lambda *a, **k: getattr(local, "probe", callback)(*a, **k), **options)
            self._probes[callback] = local
        use = partial(setattr, self._probes[callback], "probe")
        with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
            warnings.simplefilter("ignore")
            if not thread.submit(self.self_test, use, *args, **options).result():
                raise RuntimeError("a self-test finds that the patch has no effect")


reroute_function_apply = Patch(
    "`torch.autograd.Function.apply`",
    "custom Functions get plain tensors, on one device, and keep their gradients",
    function_apply.reroute,
    self_tests.function_apply,
)
reroute_scripts = Patch(
    "`torch.ScriptFunction.__call__` and `torch.ScriptMethod.__call__`",
    "scripted and traced code gets plain tensors, on one device",
    reroutes.scripts,
    self_tests.scripts,
)
reroute_variable = Patch(
    "`torch.autograd.Variable.__new__`",
    "`Variable(x, requires_grad=True)` of a split or stacked tensor gets a gradient",
    reroutes.variable,
    self_tests.variable,
)
reroute_checkpoint = Patch(
    "`torch.utils.checkpoint` with `use_reentrant=False`",
    "a region is recomputed with the devices and members that it first ran with",
    reroutes.checkpoint,
    self_tests.checkpoint,
)
reroute_compiled_code = Patch(
    "`torch._dynamo.eval_frame`",
    "compiled code runs as Python inside a wrapper's call, where abreast sees each operation",
    reroutes.compiled_code,
    self_tests.compiled_code,
)
reroute_backward = Patch(
    "`torch.autograd._engine_run_backward`",
    "`backward` and `autograd.grad` treat a copy that abreast has made as the tensor that it stands for",
    reroutes.backward,
    self_tests.backward,
)
wrap_module_backward_hooks = Patch(
    "`nn.Module._get_backward_hooks` and `_get_backward_pre_hooks`",
    "a module's backward hooks may mix tensors that ModelParallel has put on different devices",
    reroutes.module_backward_hooks,
    self_tests.module_backward_hooks,
)
on_buffer_registration = Patch(
    "the global hooks of `nn.Module.register_buffer`",
    "a split tensor that is assigned to a buffer is gathered first",
    register_module_buffer_registration_hook,
    self_tests.buffer_registration,
)
before_optimizer_step = Patch(
    "the global hooks of `Optimizer.step`",
    "an optimizer's state follows a weight that has moved, and a step that mixes an ensemble's members is reported",
    register_optimizer_step_pre_hook,
    self_tests.optimizer_step,
)
reroute_grouping = Patch(
    "`torch.utils._foreach_utils._group_tensors_by_device_and_dtype`",
    "optimizers and clipping group a split tensor by the device that it reports",
    reroutes.grouping,
    self_tests.grouping,
)
watch_norm_clipping = Patch(
    "`nn.utils.get_total_norm` and `clip_grads_with_norm_`",
    "clipping all members of an ensemble by one norm gives a warning",
    reroutes.norm_clipping,
    self_tests.norm_clipping,
)
reroute_collectives = Patch(
    "the collectives of `torch.distributed.ProcessGroup`",
    "a model's own collective does not count the whole batch once for each rank",
    reroutes.collectives,
    self_tests.collectives,
)
watch_metric_updates = Patch(
    "`torchmetrics.Metric.__setattr__`",
    "abreast knows which metrics were updated inside a call, with all ranks' rows",
    reroutes.metric_updates,
    self_tests.metric_updates,
)
reroute_metric_sync = Patch(
    "`torchmetrics.Metric.sync`",
    "a metric that has seen all ranks' rows is not summed over the ranks again",
    reroutes.metric_sync,
    self_tests.metric_sync,
)
