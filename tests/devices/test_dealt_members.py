"""`Ensemble(devices=...)` against the loop, on whatever the accelerator is. One device is enough."""

import pytest
import torch

from abreast._devices import default_devices

from helpers import dealt

GPUS = default_devices()[:2]
LAYOUTS = {"several": (GPUS * 2)[:2], "with the CPU": [GPUS[0], torch.device("cpu")]}
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.parametrize("devices", LAYOUTS.values(), ids=LAYOUTS)]


@pytest.mark.parametrize("case", [dealt.results_gradients_and_buffers, dealt.a_trunk_that_trains, dealt.own_draws])
def test_the_loops_answer(case, devices):
    case(devices)


def test_members_train_and_change_their_device(devices):
    dealt.members_come_and_go(devices, "AdamW")
