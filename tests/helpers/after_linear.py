"""A model that is a linear layer and then any function, of its result and of a second argument."""

from torch import nn


class Of(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, x, other):
        return self.function(super().forward(x), other)
