"""`Program`: a recorded call, which runs in the place of the function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from abreast import _torch
from abreast._compile.arguments import Arguments
from abreast._compile.backends import Runner
from abreast._compile.branches import Condition
from abreast._compile.guards import Guards, sharing_of
from abreast._compile.obstacles import Obstacle
from abreast._compile.recorder import Recorder
from abreast._compile.results import Result
from abreast._stacked import absence

#: Runs the function eagerly, with these in the place of some argument tensors, by id. Gives its result's tensors.
Rerun = Callable[[dict[int, Tensor]], list[Tensor]]
_grad = attrgetter("grad")


class Given:
    """The tensors that a call begins with: those that the guards reach, the arguments, and the gradients of both."""

    __slots__ = ("arguments", "grads", "leaves", "tensors")

    def __init__(self, guards: Guards, arguments: Arguments) -> None:
        self.arguments, self.leaves = arguments, guards.leaves + arguments.tensors
        self.grads = [*map(_grad, guards.leaves), *[x.grad if x.is_leaf else None for x in arguments.tensors]]
        self.tensors = [*guards.tensors, *arguments.tensors, *[grad for grad in self.grads if grad is not None]]


class Program:
    """The graph of a dry run by `recorder`, with all that it takes to apply it to the next call's tensors.

    The pool is the given tensors and then the constants. A source is a position among the graph's outputs, followed by
    the pool.
    """

    #: Runs `graph`.
    run: Runner
    #: What its branches took for granted, and the given leaves that it tells to require a gradient.
    conditions: list[Condition]
    marked: list[int]

    def __init__(self, recorder: Recorder, guards: Guards, given: Given) -> None:
        self._guards, self._edits = guards, guards.edits
        self._hyperparameters, self._constants = recorder.hyperparameters, recorder.pool[len(given.tensors) :]
        self.written, self.dtypes, self.uses_offsets = sorted(recorder.written), recorder.dtypes, recorder.uses_offsets

    def note_outputs(self, result: Result, outputs: list[Tensor], given: Given, positions: dict[int, int]) -> None:
        """As the dry run ends, note where its result and its gradients come from. The pool is counted from the end."""
        size = len(given.tensors) + len(self._constants)
        sources = {key: position - size for key, position in positions.items()}
        sources |= {id(x): position for position, x in enumerate(outputs)}
        self._build, self.results = result.build, [sources[id(x)] for x in result.tensors]
        changed = {i: leaf.grad for i, leaf in enumerate(given.leaves) if leaf.grad is not given.grads[i]}
        self._assigned = [(i, None if grad is None else sources[id(grad)]) for i, grad in changed.items()]
        members = {i: absence.recorded_members(given.leaves[i]) for i in changed}
        self._present = [(i, found) for i, found in members.items() if found is not None]

    def take(
        self, graph: GraphModule, inputs: list[int], pool: list[Tensor], given: Given, uncounted: set[int]
    ) -> None:
        """`inputs` are positions in the `pool`. The dry run wrote to those in `uncounted` and left their versions."""
        self.graph, self.inputs, self._uncounted = graph, inputs, uncounted
        self._fixed, first_grad = len(self._guards.tensors), len(self._guards.tensors) + len(given.arguments.tensors)
        self._grads = [position for position in inputs if first_grad <= position < len(given.tensors)]
        if self._grads and any(absence.recorded_members(leaf) is not None for leaf in given.leaves):
            raise Obstacle("it adds to gradients that some members may lack, as after a subset's call")
        self._grads_are_alike = _torch.tensor_check([pool[position] for position in self._grads])
        #: The inputs that are other tensors at each call.
        self.changing = [position for position in inputs if self._fixed <= position < len(given.tensors)]
        self.first_constant = len(given.tensors)
        self._writes_to_changing = not set(self.changing).isdisjoint(self.written)  # Or to memory that one shares.
        self._written_memory = set(_torch.storage_ids([pool[position] for position in self.written]))
        self._layout = self._layout_of(pool)
        taken = [*self.results, *(source for _, source in self._assigned if source is not None)]
        old_grads = range(first_grad - len(pool), len(given.tensors) - len(pool))
        is_needed = self._grads or any(source in old_grads for source in taken)
        self._old_grads = None if is_needed else slice(first_grad, len(given.tensors))
        self.devices = {pool[position].device for position in inputs}

    def assigns_grad_of(self, indices: list[int]) -> bool:
        """Whether it sets the `.grad` of one of these among the given leaves."""
        return any(index in indices for index, _ in self._assigned)

    def use(self, backend: Callable[[GraphModule], Runner]) -> None:
        self.run = backend(self.graph)

    def trusted(self) -> Program:
        """Let go of what only its trial needed."""
        return self

    def _layout_of(self, pool: list[Tensor]) -> list[Any]:
        """How the inputs overlap what is written, and where they lie in their storages if that matters."""
        inputs = [pool[position] for position in self.inputs]
        sharing = sharing_of(inputs)
        owners = {owner for (owner, _), position in zip(sharing, self.inputs, strict=True) if position in self.written}
        offsets = [x.storage_offset() for x in inputs] if self.uses_offsets else []
        return [*(each if each[0] in owners else None for each in sharing), *offsets]

    def takes_its_branches(self, given: Given) -> bool:
        return not self.conditions or all(each.holds(given.tensors + self._constants) for each in self.conditions)

    def pool_for(self, given: Given) -> list[Tensor] | None:
        """None if the program does not fit this call, though the guards hold."""
        if self._edits != self._guards.edits:
            if not self._hyperparameters.refresh():
                return None
            self._edits = self._guards.edits
        pool = given.tensors + self._constants
        if self._grads and not self._grads_are_alike(*[pool[position] for position in self._grads]):
            return None
        memory = _torch.storage_ids([pool[position] for position in self.changing])
        is_apart = not (self._writes_to_changing or self.uses_offsets) and self._written_memory.isdisjoint(memory)
        return pool if is_apart or self._layout_of(pool) == self._layout else None

    def drop_old_grads(self, given: Given, pool: list[Any]) -> None:
        """As `zero_grad` does, free the gradients that the graph replaces before it makes the new ones."""
        if (old := self._old_grads) is not None:
            pool[old] = [None] * (old.stop - old.start)
            del given.tensors[old], given.grads[:]
            for index, _ in self._assigned:
                given.leaves[index].grad = None

    def uncounting(self, pool: list[Tensor]) -> list[Tensor]:
        """BatchNorm's writes do not count, so that an earlier call's backward pass can still run. A graph's would."""
        return [x.data if i in self._uncounted else x for i, x in enumerate(pool)] if self._uncounted else pool

    def outputs_for(self, pool: list[Tensor]) -> Sequence[Tensor]:
        with _torch.no_autocast():
            return self.run(*map(self.uncounting(pool).__getitem__, self.inputs))

    def __call__(self, given: Given, pool: list[Tensor], rerun: Rerun) -> Any:
        self.begin(given)
        return self.finish(given, [*self.outputs_for(pool), *pool])

    def begin(self, given: Given) -> None:
        for index in self.marked:
            given.leaves[index].requires_grad_()

    def finish(self, given: Given, sources: list[Tensor]) -> Any:
        """Assign the gradients, and return the result."""
        leaves = given.leaves
        for index, source in self._assigned:
            leaves[index].grad = None if source is None else sources[source]
        for index, members in self._present:
            absence.set_present(leaves[index], members)
        return self._build([sources[source] for source in self.results], given.arguments.values)
