"""Each wrapper under test, and the plain PyTorch that the manual says it equals."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

import abreast

from helpers.steps import WARM_UP
from helpers.twins import sim

MEMBERS = 3


def state_of(model):
    """Parameters, buffers and gradients, by name."""
    parameters = dict(model.named_parameters())
    return parameters | dict(model.named_buffers()) | {f"{name}.grad": p.grad for name, p in parameters.items()}


def _stack(column):
    """A member with no gradient has a row of zeros, if another has one."""
    if (known := next((x for x in column if x is not None), None)) is None:
        return None
    return torch.stack([torch.zeros_like(known) if x is None else x for x in column])


@torch.enable_grad()
def _own_copies(x, y):
    """A member's copies of shared arguments. They overlap, and require gradients, as the arguments do."""
    if x is y:
        return [x.clone()] * 2
    if x.untyped_storage().data_ptr() != y.untyped_storage().data_ptr():
        return x.clone(), y.clone()
    if x._base is not None and x.requires_grad:
        raise ValueError("A copy of the base would take the gradient past the arguments.")
    base = (x if x._base is None else x._base).clone()
    copies = [base.as_strided(t.shape, t.stride(), t.storage_offset()) for t in (x, y)]
    return [own if t.requires_grad else own.detach() for own, t in zip(copies, (x, y), strict=True)]


class Unstacked:
    """A result that is the members' very tensors, where `torch.stack` gives a copy. The manual allows both."""

    def __init__(self, tensors):
        self.tensors = list(tensors)

    def __getattr__(self, name):
        if name.endswith("_") or name in ("retain_grad", "register_hook"):
            return lambda *args, **kwargs: [getattr(x, name)(*args, **kwargs) for x in self.tensors]
        if name == "grad":
            return _stack([x.grad for x in self.tensors])
        return Unstacked(x.data for x in self.tensors) if name == "data" else getattr(_stack(self.tensors), name)

    def __getitem__(self, index):
        return Unstacked(x[index] for x in self.tensors)

    def __mul__(self, other):
        return _stack(self.tensors) * other

    @classmethod
    def __torch_function__(cls, func, types, args, kwargs=None):
        if func is not torch.autograd.grad:
            return func(_stack(args[0].tensors), *args[1:], **kwargs or {})
        outputs, (result,) = args
        return (_stack(func(outputs, result.tensors, **kwargs)),)


def _loop_without_views(members, x, y):
    """Each member has tensors of its own, as a lone model has, and its writes are then carried back.

    `x[i]` is a view, and torch takes the hooks off a view when it is written to.
    """
    if x is not y and x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr():
        raise ValueError("Copies would not overlap as the arguments do.")
    copies = {id(whole): [row.clone() for row in whole] for whole in (x, y)}
    own = [copies[id(x)], copies[id(y)]]
    before = [[(row.data, row.grad_fn) for row in rows] for rows in own]
    results = [member(*rows) for member, *rows in zip(members, *own, strict=True)]
    for whole, rows, marks in zip((x, y), own, before, strict=True):
        if any(row.grad_fn is not node for row, (_, node) in zip(rows, marks, strict=True)):
            whole.copy_(torch.stack(rows))
        whole.data.copy_(torch.stack([memory for memory, _ in marks]))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def _loop(members, x, y, join, step=1):
    """Arguments with a leading axis stand for `abreast.each`."""
    if join is _loop_without_views:
        return join(members, x, y)
    if x.ndim == 2:
        results = [member(*_own_copies(x, y)) for member in members]
    else:
        turns = list(enumerate(members))[::step]
        results = [member(*([x[i]] * 2 if x is y else (x[i], y[i]))) for i, member in turns][::step]
    return tuple(map(join, zip(*results, strict=True)))


def _marked(x, y):
    return (x, y) if x.ndim == 2 else (abreast.each(x), abreast.each(y))


class Single(nn.Module):
    """One model, plain or wrapped. Like the classes below, it is what a program's caller gets as `model`."""

    def __init__(self, make, wrap=lambda net: net):
        super().__init__()
        self.model = wrap(make(0))

    def forward(self, x, y):
        return self.model(x, y)

    def state(self, attributes):
        net = getattr(self.model, "module", self.model)
        return state_of(self.model) | net.attributes(attributes) | {"count": net.count}


class Looped(nn.Module):
    def __init__(self, make, join, chosen=None, step=1, count=MEMBERS):
        super().__init__()
        self.members, self.join, self.step = nn.ModuleList(map(make, range(count))), join, step
        self.chosen = [self.members[i] for i in chosen or range(count)]

    def forward(self, x, y):
        return _loop(self.chosen, x, y, self.join, self.step)

    def state(self, attributes):
        states, kept = list(map(state_of, self.members)), [member.attributes(attributes) for member in self.chosen]
        if any(len({own.get(name) is None for own in kept}) > 1 for name in set().union(*kept)):
            raise ValueError("Only some members have set an attribute, so it cannot be stacked.")
        return {name: _stack([own[name] for own in column]) for column in (states, kept) for name in column[0]}


class Fused(nn.Module):
    def __init__(self, make, chosen=None, wrap=lambda ensemble: ensemble, **options):
        super().__init__()
        self.ensemble, self.chosen = wrap(abreast.Ensemble(list(map(make, range(MEMBERS))), **options)), chosen

    def called(self):
        return self.ensemble if self.chosen is None else self.ensemble.subset(self.chosen)

    def forward(self, x, y):
        return self.called()(*_marked(x, y))

    def state(self, attributes):
        return state_of(self.ensemble) | (self.called().attributes(attributes) if attributes else {})


class Dealt(Fused):
    def state(self, attributes):
        return abreast.gather(super().state(attributes))


class _Team(nn.Module):
    def __init__(self, members):
        super().__init__()
        self.inner = abreast.Ensemble(members)

    def forward(self, x, y):
        return self.inner(x, y)


class Nested(nn.Module):
    """Two members that each have an Ensemble of three, seen as six members."""

    def __init__(self, make, wrap=lambda ensemble: ensemble):
        super().__init__()
        self.ensemble = wrap(abreast.Ensemble(_Team(map(make, range(i, i + MEMBERS))) for i in (0, MEMBERS)))

    def forward(self, x, y):
        return tuple(result.flatten(0, 1).clone() for result in self.ensemble(x, y))

    def state(self, attributes):
        found = {name.removeprefix("inner."): x for name, x in state_of(self.ensemble).items()}
        found |= self.ensemble.inner.attributes(attributes) if attributes else {}
        return {name: x if x is None else x.flatten(0, 1) for name, x in found.items()}


class _WithWeights:
    """`net` with other weights. With `functional_call` they would be gone when a checkpoint or a hook needs them."""

    def __init__(self, net, weights):
        first = copy.copy(net.first)
        first._parameters = {name: weights[f"first.{name}"] for name in first._parameters}
        vars(self).update(net=net, first=first, gain=weights["gain"])

    def __getattr__(self, name):
        return getattr(self.net, name)

    def __setattr__(self, name, value):
        setattr(self.net, name, value)

    def __call__(self, x, y):
        return type(self.net).forward(self, x, y)


class WeightSets(nn.Module):
    """One model with several sets of some of its weights. The rest, and all its buffers, are shared.

    With `join` it is the plain loop.
    """

    NAMES = "first.weight", "first.bias", "gain"

    def __init__(self, make, join=None, step=1):
        super().__init__()
        self.net, self.join, self.step = make(0), join, step
        self.net.third.weight = nn.Parameter(self.net.third.weight.detach().clone())  # `_WithWeights` knows no ties.
        self.stacks = nn.ParameterList(torch.randn(MEMBERS, *self.net.get_parameter(n).shape) / 2 for n in self.NAMES)

    def forward(self, x, y):
        weights = dict(zip(self.NAMES, self.stacks, strict=True))
        if self.join is None:
            return abreast.call_each(self.net, weights, *_marked(x, y))
        members = [_WithWeights(self.net, {name: w[i] for name, w in weights.items()}) for i in range(MEMBERS)]
        return _loop(members, x, y, self.join, self.step)

    def state(self, attributes):
        # The hooks of all sets write to one attribute, in no promised order.
        attributes = [name for name in attributes if not name.startswith("caught")]
        return state_of(self) | self.net.attributes(attributes) | {"count": self.net.count}


@dataclass(frozen=True)
class Subject:
    #: Builds the wrapper from `make(seed)`, which gives a plain model.
    wrapped: Callable
    #: The same for each meaning that the manual allows. The wrapper must equal one of them.
    twins: list[Callable]
    #: Whether the `Work` of the wrapper, beside the twin's, was spread, fused or replayed.
    parallel: Callable
    device: str = "cpu"
    #: The arguments' axes before [ROWS, WIDTH].
    leading: tuple[int, ...] = ()
    #: Gives a context whose value counts FLOPs by device, if `parallel` needs them.
    meter: Callable = nullcontext
    longest: int = 6
    #: For a loop, the twin that takes the rows of `each` last to first.
    backwards: Callable | None = None
    #: For a loop, the twin whose members get no views of the arguments of `each`.
    without_views: Callable | None = None
    #: How often the caller runs, each time on new arguments and after a step of descent.
    rounds: int = 1
    #: What is done to the caller, as a function of `x` and `y`.
    around_caller: Callable = lambda caller: caller


def _simulated():
    import simdevices  # Not at the top, as the ranks of a job must have no simulated devices.

    return simdevices.record()


def _spread(wrap, parallel, **options):
    twins = [lambda make: Single(make).to("sim:0")]
    return Subject(partial(Single, wrap=wrap), twins, parallel, "sim:0", meter=_simulated, **options)


def _is_even(ours, plain):
    return 0 < max(ours.flops[device] for device in sim(3)) <= 0.55 * plain.flops["sim:0"]


def _is_on_several_devices(ours, plain):
    return sum(ours.flops[device] > 0 for device in sim(3)) > 1


def _data_parallel(**options):
    return _spread(lambda net: abreast.DataParallel(net, sim(3), **options), _is_even)


def _model_parallel(placement=None, recomputed=(), cuts=None, **options):
    def wrap(net):
        return abreast.ModelParallel(
            net, placement and abreast.Plan(placement, recompute=recomputed, cuts=cuts), **options
        )

    def is_staged(ours, plain):
        return _is_on_several_devices(ours, plain) and (ours.flops["sim:3"] > 0) == ("replicas" in options)

    return _spread(wrap, is_staged)


def _stacked(wrapped, twin, members_per_run=MEMBERS, **options):
    twins = [partial(twin, join=join) for join in (torch.stack, Unstacked)]
    options["backwards"] = partial(twin, join=torch.stack, step=-1)
    options["without_views"] = partial(twin, join=_loop_without_views) if options.get("leading") else None
    return Subject(wrapped, twins, lambda ours, plain: ours.runs * members_per_run <= plain.runs, **options)


def _around_an_ensemble(wrap, is_spread, **options):
    def twin(make, **how):
        return Looped(make, **how).to("sim:0")

    fused = _stacked(partial(Fused, wrap=wrap), twin, device="sim:0", meter=_simulated, **options)
    return replace(fused, parallel=lambda ours, plain: fused.parallel(ours, plain) and is_spread(ours, plain))


def _dealt(chosen=None, **options):
    def twin(make, **how):
        return Looped(make, chosen=chosen, **how).to("sim:0")

    wrapped = partial(Dealt, devices=sim(2), chosen=chosen)
    subject = _stacked(wrapped, twin, device="sim:0", meter=_simulated, **options)
    return replace(subject, parallel=_is_on_several_devices)


_compile = partial(abreast.compile, backend="eager")


def _compiled(name, kind, wrap, device="cpu", **options):
    """Subjects whose calls are compiled, and whose whole caller is. The twin is the same wrapper, run eagerly."""
    eager = partial(kind, wrap=wrap)
    calls = Subject(
        partial(kind, wrap=lambda net: _compile(wrap(net))),
        [eager],
        lambda ours, plain: ours.replays > 0,
        device,
        longest=3,
        rounds=WARM_UP + 1,
        **options,
    )
    steps = replace(calls, wrapped=partial(eager), around_caller=_compile)
    return {f"compile-{name}": calls, f"compile_step-{name}": steps}


_STAGES = {"": "sim:0", "second": "sim:1", "norm": "sim:1", "third": "sim:2"}
_SCATTERED = {"first": "sim:2", "second": "sim:0", "second.bias": "sim:1", "": "sim:1"}

SUBJECTS = {
    "DataParallel": _data_parallel(),
    "DataParallel-shard": _data_parallel(shard=True),
    "DataParallel-ungathered": _data_parallel(gather=False),
    "ModelParallel": _model_parallel(_STAGES),
    "ModelParallel-scattered": _model_parallel(_SCATTERED),
    "ModelParallel-automatic": _model_parallel(devices=sim(3)),
    "ModelParallel-recompute": _model_parallel(_STAGES, recomputed=["first", "second", "norm"]),
    "ModelParallel-microbatches": _model_parallel(_STAGES, microbatches=3),
    "ModelParallel-replicas": _model_parallel(_STAGES, recomputed=["second", "norm"], replicas=2, microbatches=2),
    "ModelParallel-cuts": _model_parallel(_STAGES, cuts={"first.weight": sim(3), "second.weight": sim(2)}),
    "Ensemble": _stacked(Fused, Looped),
    "Ensemble-each": _stacked(Fused, Looped, leading=(MEMBERS,)),
    "Ensemble-unfused": _stacked(partial(Fused, fuse=False), Looped, 1),
    "Ensemble-subset": _stacked(partial(Fused, chosen=[2, 0]), partial(Looped, chosen=[2, 0]), 2),
    "Ensemble-nested": _stacked(Nested, partial(Looped, count=2 * MEMBERS), 2 * MEMBERS),
    "DataParallel(Ensemble)": _around_an_ensemble(partial(abreast.DataParallel, device_ids=sim(3)), _is_even),
    "ModelParallel(Ensemble)": _around_an_ensemble(
        partial(abreast.ModelParallel, plan=_STAGES), _is_on_several_devices
    ),
    "call_each": _stacked(WeightSets, WeightSets),
    "call_each-each": _stacked(WeightSets, WeightSets, leading=(MEMBERS,)),
}

COMPILED = {
    **_compiled("plain", Single, lambda net: net),
    **_compiled("Ensemble", Fused, lambda ensemble: ensemble),
    **_compiled("Ensemble-each", Fused, lambda ensemble: ensemble, leading=(MEMBERS,)),
    **_compiled("DataParallel", Single, partial(abreast.DataParallel, device_ids=sim(2)), "sim:0"),
    **_compiled("ModelParallel", Single, partial(abreast.ModelParallel, plan=_STAGES), "sim:0"),
    **_compiled("DataParallel(Ensemble)", Fused, partial(abreast.DataParallel, device_ids=sim(2)), "sim:0"),
}
SUBJECTS |= COMPILED

#: Only the sweep runs these.
DEALT = {
    "Ensemble-dealt": _dealt(),
    "Ensemble-dealt-each": _dealt(leading=(MEMBERS,)),
    "Ensemble-dealt-subset": _dealt([2, 0]),
}

#: For each of two ranks, which have 4 and 3 of the rows.
ON_RANKS = Subject(
    partial(Single, wrap=abreast.DataParallel),
    [Single],
    lambda ours, plain: 0 < ours.flops["cpu"] <= 0.7 * plain.flops["cpu"],
    meter=abreast.explain,
)
