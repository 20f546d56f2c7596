"""Steps optimizers that call a closure as often as they like, as LBFGS does, with one call of it for all of them.

Each step runs on a thread of its own, only so that it can pause inside the closure. One thread runs at a time, and the
user's closure runs on the user's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any, NoReturn

import torch

#: A member's step, which is given the closure.
Step = Callable[[Callable[[], Any]], Any]


class NoLoss:
    """What a member's optimizer gets from a closure that does not return a loss for each member."""

    def __init__(self, result: Any, count: int) -> None:
        self._what = f"a tensor of shape {list(result.shape)}" if hasattr(result, "shape") else type(result).__name__
        self._count = count

    def __float__(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"This optimizer reads its member's loss, but the closure returned {self._what}. Have it call "
            f"losses.sum().backward(), and return losses, of shape [{self._count}]."
        )

    item = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __sub__ = __rsub__ = __float__


class _Stopped(BaseException):
    """Unwinds a paused step, after another has failed."""


class _Paused:
    """One step, which runs from `resume` until it next calls its closure."""

    def __init__(self, step: Step, streams: list[torch.Stream]) -> None:
        self._to_step: SimpleQueue[Any] = SimpleQueue()
        self._to_caller: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(step, streams), daemon=True)

    def _run(self, step: Step, streams: list[torch.Stream]) -> None:
        try:
            for stream in streams:
                torch.accelerator.set_stream(stream)
            step(self._closure)
        except BaseException as error:
            self._to_caller.put(error)
        else:
            self._to_caller.put(False)

    def _closure(self) -> Any:
        self._to_caller.put(True)
        if (loss := self._to_step.get()) is _Stopped:
            raise _Stopped
        return loss

    def resume(self, loss: Any = None) -> bool:
        """Says whether the step waits for another loss."""
        self._thread.start() if self._thread.ident is None else self._to_step.put(loss)
        if isinstance(outcome := self._to_caller.get(), BaseException):
            raise outcome
        return outcome

    def stop(self) -> None:
        if self._thread.ident is not None:
            self._to_step.put(_Stopped)
            self._thread.join()


def step_together(
    steps: Mapping[int, Step], evaluate: Callable[[list[int]], Mapping[int, Any]], devices: set[torch.device]
) -> None:
    """Run the members' `steps`. `evaluate` is given the members that wait, and returns the loss of each."""
    streams = [torch.accelerator.current_stream(device) for device in devices if device.type in ("cuda", "xpu")]
    paused = {member: _Paused(step, streams) for member, step in steps.items()}
    try:
        waiting = [member for member, step in paused.items() if step.resume()]
        while waiting:
            losses = evaluate(waiting)
            waiting = [member for member in waiting if paused[member].resume(losses[member])]
    finally:
        for step in paused.values():
            step.stop()
