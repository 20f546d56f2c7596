"""Steps that some release of Inductor gets wrong when it is left alone."""

import pytest
from torch import nn

from helpers.steps import Twins, ensemble


@pytest.mark.sweep
def test_a_weight_is_stepped_after_the_backward_pass_has_read_it():
    model = ensemble(lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2)))
    assert Twins(model=model, backend="inductor", tolerance=1e-5).train()
