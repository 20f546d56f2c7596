"""Dropout between an RNN's layers is torch's own, since cuDNN would set its own up again for each piece."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import abreast
from abreast._dispatch.stack import BOTTOM
from abreast._dispatch.transform import Transform
from abreast._ops import families

from helpers.parallel import check
from helpers.twins import sim


class Reads(nn.Module):
    def __init__(self, rnn, packs=False):
        super().__init__()
        self.rnn, self.packs = rnn, packs

    def forward(self, x):
        y, state = self.rnn(pack_padded_sequence(x, [4, 4, 3, 2, 2, 1], True) if self.packs else x)
        return pad_packed_sequence(y, True)[0] if self.packs else y, state


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("dropout", [1e-300, 1.0])  # Neither leaves anything to chance.
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {"bidirectional": True, "proj_size": 2}), (nn.GRU, {"bias": False})]
)
def test_it_is_the_stock_layer(kind, options, dropout, packs, float64):
    rnn = kind(3, 5, 3, batch_first=True, dropout=dropout, **options)
    check(Reads(rnn, packs), torch.randn(6, 4, 3), devices=2, spread=None)


class Dropouts(Transform):
    level = BOTTOM

    def __init__(self):
        self.rates = []

    def plain(self, op):
        self.rates += [op["dropout"]] if op.name in families.RNNS else []
        return op.run()


def test_pieces_draw_apart_and_no_rnn_kernel_draws():
    model = abreast.DataParallel(Reads(nn.GRU(3, 32, 2, batch_first=True, dropout=0.5)), sim(3))
    with (dropouts := Dropouts()).active():
        y, _ = model(torch.ones(3, 4, 3))
    assert dropouts.rates == [0] * 6 and len(y.cpu().unique(dim=0)) == 3
