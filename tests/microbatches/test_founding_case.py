"""The 18 GB video model on four 12 GB devices, at full size but without its arithmetic."""

import pytest
import torch
from video_model import VideoClassifier

import abreast

from benchmarks.hollow import Hollow
from benchmarks.placement_replay import speed_up
from helpers.placement import classify, peaks
from helpers.twins import sim


@pytest.mark.sweep
@pytest.mark.parametrize(("clips", "frames"), [(10, 16), (1, 160)])
def test_it_fits_and_is_three_times_as_fast_as_on_one_device(clips, frames):
    x = torch.empty(clips, frames, 3, 299, 299)
    with peaks(12e9):
        plain = VideoClassifier()
        model = abreast.ModelParallel(plain, abreast.plan(plain, x, devices=sim(4), memory="12GB", replicas="auto"))
        optimizer = torch.optim.Adam(model.parameters())
        with Hollow() as log:
            classify(model, x.to("sim:0")).backward()
            optimizer.step()
    assert speed_up(log.events) > 3
