"""The table of every patch of torch and every global hook that abreast installs. `docs/patches.md` lists it for users.

Call a row with a callback where the patch is first needed, as in `reroute_backward(gate)`. Calling it again with the
same callback does nothing and is cheap. The row's `install` function says what the callback is given.
"""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

from abreast._torch import function_apply, reroutes, self_tests

#: On any other release, and on any nightly build, a patch runs its self-test as it is installed.
TESTED_VERSIONS = {"torch": ("2.11", "2.13", "2.14"), "torchmetrics": ("1.9",)}


@dataclass(eq=False)
class Patch:
    """A change to `library` that lasts for the life of the process. If it fails, it raises or else it warns."""

    target: str
    purpose: str
    install: Callable[..., Any]
    self_test: Callable[..., bool]
    raises: bool = True
    library: str = "torch"

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._installed: set[Any] = set()
        self._failure: Exception | None = None

    def __call__(self, *args: Any, **options: Any) -> None:
        """Install the patch, unless that has been done with these `args`. The last of them is the callback."""
        if args not in self._installed:
            with self._lock:
                if args not in self._installed:
                    self._add(args, options)
                    self._installed.add(args)

    def _add(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        version, tested = getattr(sys.modules[self.library], "__version__", ""), TESTED_VERSIONS[self.library]
        release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
        if self._failure is None:
            try:
                if self._installed or (release and release[1] in tested):
                    self.install(*args, **options)
                else:
                    self._install_and_test(args[:-1], args[-1], options)
                return
            except Exception as error:
                self._failure = error
        message = (
            f"abreast patches {self.target} so that {self.purpose}. That does not work in {self.library} {version} "
            f"({self._failure}), so results could be wrong. Install {self.library} {tested[-1]}, or a later abreast."
        )
        if self.raises:
            raise RuntimeError(message) from self._failure
        warnings.warn(message, stacklevel=3)

    def _install_and_test(self, args: tuple[Any, ...], callback: Any, options: dict[str, Any]) -> None:
        """The test has a thread of its own, away from the caller's modes. Only there does its probe get the calls."""
        probes: dict[int, Any] = {}

        def probe_or_callback(*args: Any, **kwargs: Any) -> Any:
            # `torch.compile` traces this in an optimizer's step, and cannot trace `get_ident`.
            return (probes.get(threading.get_ident(), callback) if probes else callback)(*args, **kwargs)

        self.install(*args, probe_or_callback, **options)
        try:
            with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
                warnings.simplefilter("ignore")  # Torch has deprecated some of what is patched.
                test = thread.submit(self.self_test, lambda probe: probes.update({threading.get_ident(): probe}), *args)
                if not test.result():
                    raise RuntimeError("a self-test finds that the patch has no effect")
        finally:
            probes.clear()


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
    "a split tensor that is assigned to a buffer is gathered first, and pruning a whole stack gives a warning",
    register_module_buffer_registration_hook,
    self_tests.buffer_registration,
)
on_parameter_registration = Patch(
    "the global hooks of `nn.Module.register_parameter`",
    "`weight_norm` and its kin give a warning if they would mix an ensemble's members",
    register_module_parameter_registration_hook,
    self_tests.parameter_registration,
    raises=False,
)
before_optimizer_step = Patch(
    "the global hooks of `Optimizer.step`",
    "an optimizer's state follows a weight that has moved, a step that mixes an ensemble's members is reported, and "
    "`abreast.compile` records a step",
    register_optimizer_step_pre_hook,
    self_tests.optimizer_step,
)
reroute_loaded_state = Patch(
    "`Optimizer._process_value_according_to_param_policy`",
    "loaded state for a weight that lies on several devices goes to those, and not all to the first",
    reroutes.loaded_state,
    self_tests.loaded_state,
    raises=False,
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
    raises=False,
)
reroute_collectives = Patch(
    "the collectives of `torch.distributed.ProcessGroup`",
    "a model's own collective does not count the whole batch once for each rank",
    reroutes.collectives,
    self_tests.collectives,
)
reroute_sync_batch_norm = Patch(
    "`nn.SyncBatchNorm.forward`",
    "inside a call it is plain BatchNorm, which has the whole batch's statistics there",
    reroutes.sync_batch_norm,
    self_tests.sync_batch_norm,
)
reroute_flatten_parameters = Patch(
    "`nn.RNNBase.flatten_parameters`",
    "an RNN does not move its weights on the GPU unseen or at every call, nor fail if they are on several devices",
    reroutes.flatten_parameters,
    self_tests.flatten_parameters,
)
watch_metric_updates = Patch(
    "`torchmetrics.Metric.__setattr__`",
    "abreast knows which metrics were updated inside a call, with all ranks' rows",
    reroutes.metric_updates,
    self_tests.metric_updates,
    raises=False,
    library="torchmetrics",
)
reroute_metric_sync = Patch(
    "`torchmetrics.Metric.sync`",
    "a metric that has seen all ranks' rows is not summed over the ranks again",
    reroutes.metric_sync,
    self_tests.metric_sync,
    raises=False,
    library="torchmetrics",
)
watch_dtensors = Patch(
    "`DTensor.data`, `DTensor.item` and `DTensor.__float__`",
    "assigning a sharded weight's `.data`, which torch ignores, raises, and reading one rank's part of a sum warns",
    reroutes.dtensor_losses,
    self_tests.dtensor_losses,
    raises=False,
)
