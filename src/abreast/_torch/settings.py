"""The settings that decide how an operation runs, saved so that it can be run later as it would have run now."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from abreast._torch.autograd import no_saved_tensor_hooks, saved_tensor_hooks
from abreast._torch.modes import mode_stacks, set_mode_stacks

_C: Any = torch._C


def _old_spelling(get: Callable[[], Any]) -> Any:
    """Torch refuses to read these flags once a program has set their successors, `fp32_precision`."""
    try:
        return get()
    except RuntimeError:
        return None


_SWITCHES = "flash_sdp mem_efficient_sdp math_sdp cudnn_sdp overrideable_sdp".split()
# A getter and a setter for each. The old spellings come first, as setting one also sets its successor.
_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    *((getattr(_C, f"_get_{name}_enabled"), getattr(_C, f"_set_sdp_use_{name[:-4]}")) for name in _SWITCHES),
    *(
        (getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))
        for name in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled")
    ),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda both: _C._set_deterministic_algorithms(both[0], warn_only=both[1]),
    ),
    *(
        (partial(_old_spelling, getattr(_C, f"_get_{name}")), getattr(_C, f"_set_{name}"))
        for name in ("float32_matmul_precision", "cudnn_allow_tf32")
    ),
    *(
        (partial(_C._get_fp32_precision_getter, "cuda", op), partial(_C._set_fp32_precision_setter, "cuda", op))
        for op in ("matmul", "conv", "rnn")
    ),
]


def _set_flags(values: Sequence[Any]) -> None:
    for (get, set_), value in zip(_FLAGS, values, strict=True):
        if value is not None and get() != value:
            set_(value)


class Settings(NamedTuple):
    """Grad mode, the choice of kernels, modes, saved-tensor hooks and the dispatcher's state. Autocast is left out."""

    flags: list[Any]
    is_inference: bool
    modes: tuple[list[Any], list[Any]]
    hooks: Any
    dispatch_keys: tuple[int, int]

    @classmethod
    def now(cls) -> Settings:
        keys = _C._dispatch_tls_local_include_set().raw_repr(), _C._dispatch_tls_local_exclude_set().raw_repr()
        flags = [get() for get, _ in _FLAGS]
        return cls(flags, torch.is_inference_mode_enabled(), mode_stacks(), saved_tensor_hooks(), keys)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run a block under these settings. It may be inside `__torch_dispatch__`, where autograd is off."""
        before = Settings.now()
        with ExitStack() as stack:
            stack.callback(_set_flags, before.flags)
            stack.callback(set_mode_stacks, before.modes)
            set_mode_stacks(self.modes)
            if self.is_inference != before.is_inference:
                stack.enter_context(torch.inference_mode(self.is_inference))
            if self.hooks != before.hooks:
                stack.enter_context(no_saved_tensor_hooks())
                if self.hooks is not None:
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self.hooks))
            stack.enter_context(_C._ForceDispatchKeyGuard(*map(_C.DispatchKeySet.from_raw_repr, self.dispatch_keys)))
            stack.enter_context(_C._EnableTorchFunction())
            _set_flags(self.flags)
            yield
