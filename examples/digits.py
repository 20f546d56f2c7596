"""The handwritten digits that the examples train on.

Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository,
CC BY 4.0, as bundled with scikit-learn: 1,797 images of 8 x 8 pixels.
"""

from typing import NamedTuple

import torch
from sklearn.datasets import load_digits

CREDIT = "Handwritten digits by E. Alpaydin and C. Kaynak (UCI, CC BY 4.0), as bundled with scikit-learn."


class Digits(NamedTuple):
    images: torch.Tensor  # [B, 1, 8, 8], from 0 to 1
    labels: torch.Tensor  # [B]


def load(held_out: int = 360) -> tuple[Digits, Digits]:
    """The training and held-out sets, always divided in the same way."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images / 16, dtype=torch.get_default_dtype())[order, None]
    labels = torch.tensor(data.target)[order]
    return Digits(images[held_out:], labels[held_out:]), Digits(images[:held_out], labels[:held_out])
