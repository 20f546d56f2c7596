"""Lets a model's Python run for measurement without changing the model, its arguments or any random state."""

from __future__ import annotations

import signal
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.stack import suspended
from abreast._explain import report
from abreast._placement.run.module_calls import cleanup, own_compiled_call
from abreast._state import seeds
from abreast._state.shadows import Shadows
from abreast._state.snapshot import Snapshot

# Torch's own hooks, which compute a module's weight. Unlike the user's hooks, they always run.
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def has_user_hooks(model: nn.Module) -> bool:
    """Whether any module has a hook that is not torch's own."""
    tables = (getattr(module, key) for module in model.modules() for key in _torch.CALL_HOOKS)
    return any(not isinstance(hook, _WEIGHT_HOOKS) for table in tables for hook in table.values())


@contextmanager
def unmeasured() -> Iterator[None]:
    """Run a block on the real tensors, outside the step that this thread is measuring."""
    stacks = _torch.mode_stacks()
    with cleanup(partial(_torch.set_mode_stacks, stacks)), suspended():
        _torch.set_mode_stacks(([], []))
        yield


@contextmanager
def _signals_unmeasured() -> Iterator[None]:
    """Run signal handlers `unmeasured`. One may interrupt the step to save a checkpoint, and needs the real weights."""
    numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    own = {n: h for n in numbers if callable(h := signal.getsignal(n)) and h is not signal.default_int_handler}
    ours = {number: unmeasured()(handler) for number, handler in own.items()}

    def put_back() -> None:
        for number, handler in own.items():
            if signal.getsignal(number) is ours[number]:
                signal.signal(number, handler)

    with cleanup(put_back):
        for number, handler in ours.items():
            signal.signal(number, handler)
        yield


@contextmanager
def sandbox(snapshot: Snapshot, device: torch.device) -> Iterator[None]:
    """Restore `snapshot` and all random state after a block. Tensors are not restored, so it must use stand-ins."""
    defaults, others = seeds.generators_of({CPU, device}), [(x, x.get_state()) for x in snapshot.torch_generators]

    def undo() -> None:
        snapshot.restore()
        seeds.set_generators(defaults)
        for generator, state in others:
            generator.set_state(state)

    with cleanup(undo), _signals_unmeasured(), cleanup(report.forgetting()), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real call will give them.
        yield


@contextmanager
def shadows_with_stand_ins(model: nn.Module, stand_in: Callable[[Tensor], Tensor], *, hooks: bool) -> Iterator[Shadows]:
    """Shadows with a stand-in for each parameter and buffer. Unless `hooks`, the user's hooks do not run on them."""
    shadows = Shadows.holding(model, stand_in)

    def discard() -> None:
        for module, shadow in shadows.pairs():
            if vars(shadow) is not vars(module) and not isinstance(module, torch.jit.ScriptModule):
                vars(shadow).clear()  # Its bound methods and hooks would keep the stand-ins in a cycle.
                object.__setattr__(shadow, "__dict__", vars(module))

    with cleanup(discard):
        for module in shadows.modules:
            state = vars(shadows.of(module))
            state[_torch.COMPILED_CALL] = shadows.inward(own_compiled_call(module))
            state["state_dict"] = module.state_dict  # The model may pass `self` to a thread that saves it.
            for key in _torch.CALL_HOOKS:
                kept = {k: x for k, x in getattr(module, key).items() if hooks or isinstance(x, _WEIGHT_HOOKS)}
                state[key] = OrderedDict((k, shadows.adapted(hook)) for k, hook in kept.items())
        yield shadows
