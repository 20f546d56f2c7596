"""The models in the stored files. Pickles name these classes, so they keep their names and their behaviour."""

import torch
from torch import nn

import abreast


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def doubled(module, args, output):
    return output * 2


class Varied(nn.Module):
    """Members differ in a number, a tensor attribute, a hook and an attribute that only one has."""

    def __init__(self, index):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.layer.weight.no_decay = True
        self.gain, self.shift = 1.0 + index, torch.full((2,), float(index))
        if index == 1:
            self.extra = "only here"
            self.layer.register_forward_hook(doubled)

    def forward(self, x):
        self.last = self.layer(x).detach()
        return self.layer(x) * self.gain + self.shift

    def encode(self, x):
        return self.layer(x).tanh()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x)[0]


class PerSample(nn.Module):
    def forward(self, x, weight):
        return abreast.functional.conv2d(x, weight, padding=1)


def ensemble():
    return abreast.Ensemble([network() for _ in range(3)])


OPTIMIZERS = {
    "Adam": lambda parameters: abreast.optim.Adam(parameters, lr=0.01, betas=([0.9, 0.8, 0.7], 0.99), amsgrad=True),
    "AdamW": lambda parameters: abreast.optim.AdamW(parameters, lr=[0.1, 0.01, 0.001], weight_decay=[0.0, 0.1, 0.2]),
    "SGD": lambda parameters: abreast.optim.SGD(parameters, lr=0.1, momentum=0.9),
}


def train_step(model, optimizer, x):
    """The model's output after one more step."""
    optimizer.zero_grad()
    model(x).sin().sum().backward()
    optimizer.step()
    return model(x).detach()
