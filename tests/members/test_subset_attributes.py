import cProfile
import pstats

import torch
from torch import nn

from abreast import Ensemble


class Scaled(nn.Linear):
    def __init__(self, alpha):
        super().__init__(2, 2)
        self.scaling = {"default": alpha}

    def forward(self, x):
        return super().forward(x) * self.scaling["default"]

    def double_from(self, least):
        if self.scaling["default"] >= least:
            self.scaling["default"] *= 2


def test_a_subsets_call_does_not_look_at_the_attributes_of_the_others():
    def calls(total):
        subset, x = Ensemble(map(Scaled, range(total))).subset([1, 2]), torch.randn(2)
        subset(x)
        (profile := cProfile.Profile()).runcall(subset, x)
        return pstats.Stats(profile).total_calls

    assert calls(4) > calls(104) - 100


def test_a_change_by_the_last_member_of_a_subset_is_kept():
    ensemble = Ensemble(map(Scaled, range(5)), fuse=False)
    ensemble.subset([1, 0, 3]).double_from(3)
    assert [ensemble.member(i).scaling["default"] for i in range(5)] == [0, 1, 2, 6, 4]
