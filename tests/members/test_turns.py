"""What the turns of a loop share to save time must not show."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from abreast import Ensemble, compile, each

N = 5


class Tapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x, taps=False, saves=False):
        if taps:
            self.layer.register_forward_hook(lambda module, args, kwargs, y: y * 2, with_kwargs=True)
        if saves:
            torch.save(self.state_dict(), io.BytesIO())
        return self.layer(x)


@pytest.mark.parametrize("tapping", [{0}, {1}, {2}, {4}, {1, 3}, {0, 2, 3}, set(range(N))], ids=str)
def test_a_hook_from_one_turn_does_not_reach_the_turns_before_or_after(tapping):
    members, x = [Tapping() for _ in range(N)], torch.randn(3)
    ensemble, taps = Ensemble(copy.deepcopy(members), fuse=False), [index in tapping for index in range(N)]
    torch.testing.assert_close(
        ensemble(x, each(taps)), torch.stack([m(x, i in tapping) for i, m in enumerate(members)])
    )
    torch.testing.assert_close(ensemble(x), torch.stack([member(x) for member in members]))


@pytest.mark.parametrize("taps", [False, True])
def test_a_late_turn_cannot_save(taps):
    ensemble = Ensemble([Tapping() for _ in range(N)], fuse=False)
    with pytest.raises(RuntimeError, match="cannot save"):
        ensemble(torch.randn(3), each([False, taps, False, False, False]), each([False] * 4 + [True]))


@pytest.mark.parametrize("used", [N, N - 1])
def test_the_gradient_of_a_member_that_took_part_has_no_negative_zero(used):
    """Among ranks that would mark the member as absent."""

    class Scale(nn.Linear):
        def forward(self, x, is_used):
            return self.bias * x if is_used else x

    ensemble = Ensemble([Scale(3, 3) for _ in range(N)], fuse=False)
    ensemble(-torch.zeros(3), each([index < used for index in range(N)])).sum().backward()
    assert ensemble.bias.grad.signbit().tolist() == [[index >= used] * 3 for index in range(N)]


class Keeping(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.kept = {"scale": 0.5, "first": [], "second": [], "set": {1}, "array": np.zeros(2), "pair": ([0], 1)}

    def forward(self, x):
        return super().forward(x) * self.kept["scale"]

    def change(self, how, is_mine):
        if is_mine:
            how(self.kept)


def test_a_loop_that_only_reads_a_dict_is_compiled():
    members, x = [Keeping() for _ in range(N)], torch.randn(3)
    step = compile(Ensemble(members, fuse=False), backend="eager")
    with torch.no_grad():
        for _ in range(6):  # It would warn if it had to run eagerly.
            torch.testing.assert_close(step(x), torch.stack([member(x) for member in members]))


@pytest.mark.parametrize(
    "how",
    [
        lambda kept: kept.update(scale=2),
        lambda kept: kept.update(scale=kept.pop("scale")),
        lambda kept: kept.update(second=kept["first"]),
        lambda kept: kept["set"].add(2),
        lambda kept: kept["array"].fill(1),
        lambda kept: kept["pair"][0].append(1),
    ],
)
@pytest.mark.parametrize("changing", [{N - 1}, set(range(N))], ids=["last", "all"])
def test_any_change_inside_an_attribute_is_kept(how, changing):
    members = [Keeping() for _ in range(N)]
    ensemble = Ensemble(copy.deepcopy(members), fuse=False)
    ensemble.change(how, each([index in changing for index in range(N)]))
    for index, member in enumerate(members):
        member.change(how, index in changing)
        kept = ensemble.member(index).kept
        assert repr(kept) == repr(member.kept)
        if len(changing) == N:
            assert (kept["first"] is kept["second"]) == (member.kept["first"] is member.kept["second"])
