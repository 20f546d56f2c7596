"""Optimizers and clipping for an `Ensemble`, under which each member follows the path that it would alone."""

from abreast.optim._adam import Adam, AdamW
from abreast.optim._clip import clip_grad_norm_
from abreast.optim._per_member import PerMember
from abreast.optim._plateau import ReduceLROnPlateau
from abreast.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "PerMember", "ReduceLROnPlateau", "clip_grad_norm_"]
