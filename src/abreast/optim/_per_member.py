"""Any optimizer for each member."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._devices import CPU
from abreast._dispatch.gather import gather
from abreast._dispatch.stack import MEMBERS, suspended
from abreast._distributed.sharded import refuse_member_copy
from abreast._members import stacking, training
from abreast._members.selection import Edit
from abreast._members.trunks import shared_tensors
from abreast._split.parameters import blocks_of, locate
from abreast._split.partition import even
from abreast._state.modules import is_wrapper
from abreast._torch.optimizer_hooks import load_with_hooks, saved_with_hooks
from abreast.optim import _per_member_state
from abreast.optim._closures import NoLoss, step_together
from abreast.optim._dealt import pieces_of
from abreast.optim._own_optimizers import GroupView, Make, OwnOptimizers, row_of, set_trained
from abreast.optim._population import Population
from abreast.optim._rows import drop_gradient, with_gradient
from abreast.optim._schedulers import warn_of_own_schedulers
from abreast.optim._state import Group
from abreast.optim._values import checked_like


class PerMember(Population):
    """Gives each member an optimizer of its own, of any kind, which sees that member's own shapes.

    The steps run member by member, so `Adam`, `AdamW` and `SGD` are faster. `param_groups` lists the groups of member
    0, then those of member 1, and so on, and a scheduler may be given this optimizer as a whole.

    Args:
        ensemble: An Ensemble, or a DataParallel or ModelParallel of one.
        make: Called as `make(member, i)`, and returns an optimizer of `member.parameters()`, or a list of optimizers
            that each have some. `member` shares the ensemble's weights, and is never run. `make` is called again,
            with the same `i`, when `select_members` copies that member or `load_member` starts it afresh.
    """

    _ensemble: Any
    _make: Make
    _own: list[OwnOptimizers]
    _stopped: list[int]
    #: The ensemble's stacked parameters, and the tensors that its members share, by name.
    _by_name: dict[str, Tensor]
    _shared: dict[str, Tensor]

    def __init__(self, ensemble: nn.Module, make: Make) -> None:
        inner: Any = ensemble
        while is_wrapper(inner) and inner._level < MEMBERS:
            inner = inner._wrapped
        if not is_wrapper(inner) or inner._level != MEMBERS:
            raise TypeError(f"PerMember takes the Ensemble itself, but got a {type(ensemble).__name__}.")
        if inner._indices is not None:
            raise ValueError("PerMember takes the whole Ensemble, not a subset. It steps only the members that ran.")
        if isinstance(make, type) or not callable(make):
            raise TypeError(
                f"make is a function of a member and its number, but got {make!r}. Write, for example, "
                "lambda member, i: torch.optim.Adafactor(member.parameters())."
            )
        refuse_member_copy(inner._wrapped)
        self._ensemble, self._make, self._stopped = inner, make, list[int]()
        self._shared = shared_tensors(inner._wrapped)
        self._by_name = {name: x for name, x in inner.named_parameters() if name not in self._shared}
        self._own = [self._made(row, row, {}) for row in range(len(inner))]
        # Torch sets up its hooks here. Schedulers read `defaults` to learn which hyperparameters there are.
        kinds = [each.defaults for own in self._own for each in own.optimizers]
        defaults = {key: x for key, x in kinds[0].items() if key != "fused" and all(key in each for each in kinds)}
        super().__setstate__({"defaults": defaults, "state": defaultdict(dict), "param_groups": []})
        self._arrange()
        training.optimizers.add(self)

    @property
    def optimizers(self) -> list[Any]:
        """What `make` has returned for each member."""
        return [own.made for own in self._own]

    def _made(self, row: int, origin: int, trained: dict[str, bool]) -> OwnOptimizers:
        with suspended(), torch.inference_mode(False):
            member = stacking.extract(self._ensemble._wrapped, self._ensemble._shared, row, alone=True)
        for name, tensor in (*member.named_parameters(), *member.named_buffers()):
            if name in self._shared and tensor is not self._shared[name]:  # N copies of a trunk would fill the device.
                tensor.data = self._shared[name].data
        set_trained(member, trained)
        return OwnOptimizers(self._make, member, origin, self._by_name, row)

    def _arrange(self) -> None:
        """Make the groups. Each stack is in the first that has one of its rows, as GradScaler must find it once."""
        left, groups = dict(self._by_name), list[Any]()
        for own in self._own:
            for optimizer, (_, *names) in zip(own.optimizers, own.layout(), strict=True):
                for place, held in enumerate(names):
                    groups.append(GroupView(optimizer, place, [left.pop(name) for name in held if name in left]))
        self.param_groups[:] = groups
        self._bound: list[Any] = []
        self._bind()

    def _bind(self) -> None:
        """`to` and `select_members` give the stacks other memory."""
        now: list[Any] = [(x.data_ptr(), x.dtype, x.device, x.shape) for x in pieces_of(list(self._by_name.values()))]
        now.append(len(self._own))
        if now != self._bound:
            for row, own in enumerate(self._own):
                own.bind(self._by_name, row)
            self._bound = now

    def add_param_group(self, param_group: Group) -> NoReturn:
        raise TypeError("The groups of a PerMember are those that make has chosen. Put all of them in make.")

    def _frozen(self) -> list[int]:
        return self._stopped

    def _set_frozen(self, members: list[int]) -> None:
        self._stopped = members

    def _groups_by_member(self, *, apart: bool = False) -> list[dict[int, Group]]:
        return [{place: self.param_groups[at] for place, at in enumerate(span)} for span in self._spans()]

    def _checked(self, group: Group, values: Group) -> Group:
        return {name: checked_like(name, value, group[name]) for name, value in values.items()}

    def _spans(self) -> list[range]:
        """Where each member's groups are among `param_groups`."""
        spans, start = [], 0
        for own in self._own:
            spans.append(range(start, start := start + sum(len(each.param_groups) for each in own.optimizers)))
        if start != len(self.param_groups):
            raise RuntimeError("A member's optimizer has gained or lost a group since it was made. Put all in make.")
        return spans

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step each member that has a gradient and is not frozen.

        For LBFGS, `closure` computes all members' gradients and returns their losses [N]. One call of it serves all.
        """
        everyone = [member for member in range(len(self._spans())) if member not in self._stopped]
        members = list(filter(self._is_here, everyone))
        try:
            if closure is not None and not all(_calls_once(x) for i in everyone for x in self._own[i].optimizers):
                return self._step_together(closure, members)
            loss = None if closure is None else torch.enable_grad()(closure)()
            if hasattr(self, "found_inf") and (finite := torch.no_grad()(self._unscale)()[0]) is not None:
                flags = finite.tolist()
                members = [member for member in members if flags[member]]
            for member in self._hand_out_gradients(members):
                self._step_member(member)
            return loss
        finally:
            torch.autograd.graph.increment_version(pieces_of(self._parameters()))

    def _is_here(self, member: int) -> bool:
        """Whether the member is this process's, and not another rank's."""
        return all(locate(stack, member) is not None for stack in islice(self._by_name.values(), 1))

    def _from_all(self, value: Any) -> list[Any]:
        """The `value` of each process that has members."""
        return [value] if (dealing := self._ensemble._dealing) is None else dealing.dealer.objects(value)

    def _step_member(self, member: int, *closure: Callable[[], Any]) -> None:
        own = self._own[member]
        try:
            own.step(*closure)
        finally:
            self._take_back(member)
            for _, parameter in own.parameters():
                parameter.grad = None

    def _take_back(self, member: int, *, gradients: bool = False) -> None:
        """Some optimizers assign to `.data`. Some, as SAM, also clear the `gradients` before they call the closure."""
        for name, parameter in self._own[member].parameters():
            if (stack := self._by_name.get(name)) is None:
                continue
            if parameter.data_ptr() != (row := row_of(stack, member)).data_ptr():
                parameter.data = row.copy_(parameter.data)
            if gradients and parameter.grad is None:
                drop_gradient(stack, member)

    def _hand_out_gradients(self, members: list[int]) -> list[int]:
        """Give these members' parameters their rows of the gradients. Returns the members that have any."""
        self._bind()
        having: dict[str, dict[int, tuple[Tensor, int]]] = {name: {} for name in self._by_name}
        for name, rows, piece in ((name, *block) for name, x in self._by_name.items() for block in blocks_of(x)):
            if piece.is_leaf and (grad := piece.grad) is not None:
                found, grad = with_gradient(piece, grad), grad.detach()
                found = found.nonzero().flatten().tolist() if isinstance(found, Tensor) else found
                having[name] |= {rows[at]: (grad, at) for at in (range(len(rows)) if found is None else found)}
        present = set().union(*having.values())
        for member in members:
            for name, parameter in self._own[member].parameters():
                if name in self._shared and self._shared[name].grad is not None:
                    raise RuntimeError(f"{name!r} is shared and now trains. Give it an optimizer of its own.")
                grad, at = having.get(name, {}).get(member, (None, 0))
                parameter.grad = None if grad is None else grad[at]
        return [member for member in members if member in present]

    def _step_together(self, closure: Callable[[], Any], members: list[int]) -> Any:
        count, results = len(self._own), list[Any]()

        def evaluate(waiting: list[int]) -> dict[int, Any]:
            self._from_all(True)
            return compute(waiting)

        def compute(waiting: list[int]) -> dict[int, Any]:
            done = sorted(set(range(count)).difference(waiting)) if results else []
            for member in waiting:
                self._take_back(member, gradients=True)
            with self._buffers_kept(done), torch.enable_grad():
                results.append(losses := closure())
            del results[1:]
            self._hand_out_gradients(waiting)
            fits = isinstance(losses, (list, tuple)) or (isinstance(losses, Tensor) and losses.ndim)
            fits = fits and len(losses) == count and all(torch.as_tensor(x).numel() == 1 for x in losses[:1])
            own = losses.detach() if isinstance(losses, Tensor) else losses
            return {member: own[member] if fits else NoLoss(losses, count) for member in waiting}

        self._hand_out_gradients(members)
        steps = {member: functools.partial(self._step_member, member) for member in members}
        step_together(steps, evaluate, {stack.device for stack in pieces_of(self._parameters())})
        while any(self._from_all(False)):  # Every rank calls the closure for as long as any member waits for it.
            compute([])
        return results[0] if results else torch.enable_grad()(closure)()

    @contextmanager
    def _buffers_kept(self, members: list[int]) -> Iterator[None]:
        """Members whose step has ended run again with the others, which must not move BatchNorm's statistics."""
        buffers = self._ensemble.named_buffers() if members else ()
        stacks = [(name, x) for name, x in buffers if name not in self._shared]
        before = [(name, i, row_of(x, i).clone()) for name, x in stacks for i in filter(self._is_here, members)]
        yield
        for name, member, row in before:
            if (now := row_of(self._ensemble.get_buffer(name), member)).shape == row.shape:
                now.copy_(row)

    def state_dict(self) -> dict[str, Any]:
        """`"state"` has, by member, a list with that of each of its optimizers. It also records who is frozen."""
        return saved_with_hooks(self, lambda: _per_member_state.saved(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """State that does not fit is refused, and the optimizer stays as it was."""
        load_with_hooks(self, state_dict, functools.partial(_per_member_state.load, self))

    def __reduce__(self) -> Any:
        return _restored, (self._ensemble, self._make, _per_member_state.saved(self))

    def _selected(self, indices: Sequence[int]) -> tuple[list[Edit], list[int]]:
        """For `select_members`: the edit to make after the ensemble's, and the old position of each new group."""
        self._bind()
        members, spans = [], self._spans()
        for place, index in enumerate(indices):
            members.append(old := self._own[index])
            if indices.index(index) < place:
                members[-1] = self._made(index, old.origin, old.trained)
                members[-1].load(old.state())

        warn_of_own_schedulers([x for i in set(indices) if indices.count(i) > 1 for x in self._own[i].optimizers])
        moving = self._moving(indices)

        def edit() -> None:
            self._own, self._stopped = members, [j for j, index in enumerate(indices) if index in self._stopped]
            self._arrange()
            for place, state in moving.items():
                members[place].load(state if self._is_here(place) else [{**each, "state": {}} for each in state])

        return [edit], [position for index in indices for position in spans[index]]

    def _moving(self, indices: Sequence[int]) -> dict[int, list[dict[str, Any]]]:
        """By its new place, the state of each member that is to be on another device."""
        if (dealing := self._ensemble._dealing) is None or dealing.moved_to is not None:
            return {}
        old, new = (even(count, dealing.dealer.size).owners for count in (len(self._own), len(indices)))
        places = [place for place, index in enumerate(indices) if old[index] != new[place]]
        states = {index: self._own[index].state() for index in filter(self._is_here, {indices[at] for at in places})}
        for theirs in () if dealing.dealer.is_one_process else self._from_all(gather(states, CPU)):
            states |= theirs
        return {place: states[indices[place]] for place in places}

    def _restarted(self, row: int) -> list[Edit]:
        """For `load_member`. Some optimizers make their state at once, so a new one shows what that is."""
        own = self._own[row]

        def edit() -> None:
            fresh = self._made(row, own.origin, own.trained).state()
            own.load([{**old, "state": new["state"]} for old, new in zip(own.state(), fresh, strict=True)])

        return [edit]


def _calls_once(optimizer: Optimizer) -> bool:
    """Whether its step is known to call a closure first, and then never again."""
    package = type(optimizer).__module__
    return package.startswith(("torch.optim.", "abreast.")) and not isinstance(optimizer, torch.optim.LBFGS)


def _restored(ensemble: nn.Module, make: Make, state: dict[str, Any]) -> PerMember:
    def make_again(member: nn.Module, row: int) -> Any:
        set_trained(member, state["members"][row]["trained"])
        return make(member, state["members"][row]["origin"])

    optimizer = PerMember(ensemble, make_again)
    optimizer._make = make
    for own, each in zip(optimizer._own, state["members"], strict=True):
        own.origin = each["origin"]
    optimizer.load_state_dict(state)
    return optimizer
