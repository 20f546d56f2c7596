"""Lets a model's Python run for measurement without changing the model, its arguments or any random state."""

from __future__ import annotations

import signal
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast._devices import CPU
from abreast._dispatch.stack import suspended
from abreast._placement.run.scopes import ending_with, ungated
from abreast._state import seeds
from abreast._state.shadows import Shadows
from abreast._state.snapshot import Snapshot


def _is_the_users(hook: Any) -> bool:
    """Torch's own hooks compute weights, as for spectral norm or pruning."""
    return not (getattr(hook, "__module__", None) or "").startswith("torch.nn.utils.")


def has_user_hooks(model: nn.Module) -> bool:
    """Whether any module has a hook that is not torch's own."""
    tables = (getattr(module, key) for module in model.modules() for key in _torch.CALL_HOOKS)
    return any(_is_the_users(hook) for table in tables for hook in table.values())


@contextmanager
def unobserved() -> Iterator[None]:
    """Run a block that is no part of the step being measured on this thread."""
    stacks = _torch.mode_stacks()
    with ending_with(partial(_torch.set_mode_stacks, stacks)), suspended():
        _torch.set_mode_stacks(([], []))
        yield


def _handle(handler: Callable[..., Any], *arguments: Any) -> None:
    with unobserved():
        handler(*arguments)


@contextmanager
def _signals_unobserved() -> Iterator[None]:
    """A signal's handler may interrupt the step to save a checkpoint, and must then get the real weights."""
    numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    own = {n: h for n in numbers if callable(h := signal.getsignal(n)) and h is not signal.default_int_handler}
    ours = {number: partial(_handle, handler) for number, handler in own.items()}

    def put_back() -> None:
        for number, handler in own.items():
            if signal.getsignal(number) is ours[number]:
                signal.signal(number, handler)

    with ending_with(put_back):
        for number, handler in ours.items():
            signal.signal(number, handler)
        yield


@contextmanager
def sandbox(snapshot: Snapshot, device: torch.device) -> Iterator[None]:
    """Afterwards, what is in `snapshot` and all random state are as before. The block must work on stand-ins."""
    defaults, others = seeds.generators_of({CPU, device}), [(x, x.get_state()) for x in snapshot.torch_generators]

    def undo() -> None:
        snapshot.restore()
        seeds.set_generators(defaults)
        for generator, state in others:
            generator.set_state(state)

    with ExitStack() as stack:
        stack.enter_context(ending_with(undo))
        stack.enter_context(_signals_unobserved())
        stack.enter_context(warnings.catch_warnings())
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

    with ending_with(discard):
        for module in shadows.modules:
            state = vars(shadows.of(module))
            state[_torch.COMPILED_CALL] = shadows.inward(ungated(module))
            state["state_dict"] = module.state_dict  # The model may hand itself to a thread that saves it.
            for key in _torch.CALL_HOOKS:
                kept = [(k, hook) for k, hook in getattr(module, key).items() if hooks or not _is_the_users(hook)]
                state[key] = OrderedDict((k, shadows.adapted(hook)) for k, hook in kept)
        yield shadows
