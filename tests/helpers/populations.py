"""An ensemble under one optimizer, beside the loop over its members with a stock optimizer and scheduler each."""

import copy

import torch
from torch import nn

import abreast
from abreast import Ensemble, optim

from helpers.members import mlp, stack
from helpers.twins import assert_same

RATES = [0.1, 0.01, 0.02, 0.03]


def adamw(model, i=None):
    if i is None:
        return optim.AdamW(model.parameters(), RATES, weight_decay=RATES[::-1])
    return torch.optim.AdamW(model.parameters(), RATES[i], weight_decay=RATES[::-1][i])


def sgd(model, i=None):
    if i is None:
        return optim.SGD(model.parameters(), RATES, momentum=0.9, dampening=0.1)
    return torch.optim.SGD(model.parameters(), RATES[i], momentum=0.9, dampening=0.1)


def one_rate(model, i=None):
    return (optim if i is None else torch.optim).Adam(model.parameters(), 0.01, weight_decay=0.1, amsgrad=True)


def stock(name, **settings):
    return lambda model, i=None: getattr(torch.optim, name)(model.parameters(), **settings)


def per_member(make):
    return lambda model, i=None: optim.PerMember(model, make) if i is None else make(model, i)


adafactor = per_member(lambda member, i: torch.optim.Adafactor(member.parameters(), RATES[i]))


def normed(i):
    """A bias before BatchNorm has a gradient of mere rounding, which adaptive optimizers would blow up."""
    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))


def listed(made):
    return made if isinstance(made, list) else [made]


class Population:
    """`make(model)` gives the ensemble's optimizer, and `make(member, i)` a member's. So does `schedule`."""

    def __init__(self, make=adamw, member=lambda i: mlp(4, 3, 2), schedule=None, wrap=lambda x: x, **options):
        self.make, self.members, self.origins = make, [member(i) for i in range(4)], list(range(4))
        self.model = wrap(Ensemble(copy.deepcopy(self.members), **options))
        self.optimizer, self.optimizers = make(self.model), [make(m, i) for i, m in enumerate(self.members)]
        self.scheduler, self.schedule = schedule and schedule(self.optimizer), schedule
        self.schedulers = [schedule(each, i) for i, each in enumerate(self.optimizers)] if schedule else []
        self.frozen = set()

    def backward(self, chosen=None):
        """Returns the members' losses."""
        x, model = torch.randn(6, 4), self.model if chosen is None else self.model.subset(chosen)
        losses = model(x).cpu().sub(1).square().flatten(1).mean(1)
        losses.sum().backward()
        for index in range(len(self.members)) if chosen is None else chosen:
            self.members[index](x).sub(1).square().mean().backward()
        return losses.detach()

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)
        for member in self.members:
            member.zero_grad()

    def apply(self):
        self.optimizer.step()
        for index, made in enumerate(self.optimizers):
            for optimizer in () if index in self.frozen else listed(made):
                optimizer.step()
        self.check()

    def step(self, *passes, times=1):
        for _ in range(times):
            self.zero_grad()
            for chosen in passes or [None]:
                self.backward(chosen)
            self.apply()
            for scheduler in [self.scheduler, *self.schedulers] if self.schedule else ():
                scheduler.step(*[1.0] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))

    def check(self):
        assert_same(
            abreast.gather(dict(self.model.state_dict())), stack([dict(member.state_dict()) for member in self.members])
        )

    def select(self, indices, given=None):
        self.model.select_members(indices if given is None else given, self.optimizer)
        members = [copy.deepcopy(self.members[i]) for i in indices]
        self.origins = [self.origins[i] for i in indices]
        optimizers = list(map(self.make, members, self.origins))
        schedulers = list(map(self.schedule, optimizers, self.origins)) if self.schedule else []
        for j, i in enumerate(indices):
            for new, old in zip(members[j].parameters(), self.members[i].parameters(), strict=True):
                new.grad = copy.deepcopy(old.grad)
            pairs = list(zip(listed(optimizers[j]), listed(self.optimizers[i]), strict=True))
            for new, old in pairs + ([(schedulers[j], self.schedulers[i])] if schedulers else []):
                new.load_state_dict(copy.deepcopy(old.state_dict()))
        self.frozen = {j for j, i in enumerate(indices) if i in self.frozen}
        self.members, self.optimizers, self.schedulers = members, optimizers, schedulers
        self.check()

    def refill(self, index, source):
        self.model.load_member(index, source, optimizer=self.optimizer)
        self.members[index] = copy.deepcopy(source)
        self.optimizers[index] = self.make(self.members[index], self.origins[index])

    def freeze(self, indices):
        self.optimizer.freeze(indices)
        self.frozen |= set(indices)

    def unfreeze(self, indices):
        self.optimizer.unfreeze(indices)
        self.frozen -= set(indices)


WRAPS = {
    "split": lambda ensemble: abreast.DataParallel(ensemble, ["sim:0", "sim:1"]),
    "sharded": lambda ensemble: abreast.DataParallel(ensemble, ["sim:0", "sim:1"], shard=True),
    "placed": lambda ensemble: abreast.ModelParallel(ensemble, {"0": "sim:0", "1": "sim:0", "2": "sim:1"}),
}
